"""What Rust calls."""
