//! Programs have static shapes. A real count is rounded up to a bucket, so that few are compiled.

/// For tokens and merge groups: 64, 128, 192 and so on, with at most a sixteenth wasted past 2,048.
pub fn rows(count: usize) -> usize {
    count.max(1).next_multiple_of((count.next_power_of_two() / 32).max(64))
}

/// For windows, and for more than a few frames.
pub fn segments(count: usize) -> usize {
    count.max(1).next_multiple_of((count.next_power_of_two() / 16).max(8))
}
