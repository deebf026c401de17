//! Keeps page faults out of the way: on a virtual machine they can cost as much as the arithmetic.

use rayon::prelude::*;

const PAGE: usize = 4096;
/// Less than this is not worth handing to another thread.
const PAGES_PER_THREAD: usize = 256;

/// Makes malloc reuse large blocks. By default it maps each one afresh. Call it before any thread starts.
pub fn reuse_freed() {
    #[cfg(target_env = "gnu")]
    // Only the main arena can hold a block above 64 MiB. Trimming it would undo `touch_ahead`.
    for (setting, value) in
        [(libc::M_ARENA_MAX, 1), (libc::M_MMAP_MAX, 0), (libc::M_TRIM_THRESHOLD, i32::MAX)]
    {
        // SAFETY: `mallopt` takes two integers, and changes only how later requests are served.
        unsafe { libc::mallopt(setting, value) };
    }
}

/// One fault then brings 2 MiB. A kernel that has no such pages refuses, which does no harm.
#[cfg(target_os = "linux")]
fn prefer_huge_pages(block: &mut [std::mem::MaybeUninit<u8>]) {
    let before = block.as_ptr().align_offset(PAGE);
    let pages = &mut block[before..];
    // SAFETY: the range lies within the block and starts on a page. This advice changes no contents.
    unsafe { libc::madvise(pages.as_mut_ptr().cast(), pages.len(), libc::MADV_HUGEPAGE) };
}

/// Faults a block in on every thread and frees it, for a single-threaded copy that is about to allocate.
pub fn touch_ahead(bytes: usize) {
    if bytes > PAGE * PAGES_PER_THREAD {
        // The extra page leaves room for the next owner's header.
        let mut block = Box::<[u8]>::new_uninit_slice(bytes + PAGE);
        #[cfg(target_os = "linux")]
        prefer_huge_pages(&mut block);
        block.par_chunks_mut(PAGE).with_min_len(PAGES_PER_THREAD).for_each(|page| {
            std::hint::black_box(page[0].write(0));
        });
    }
}
