//! Whether some process has a file open for writing.

use std::path::Path;

/// Linux refuses a read lease on such a file. Where it grants no leases at all, the answer is no.
#[cfg(target_os = "linux")]
pub fn is_being_written(path: &Path) -> bool {
    use std::os::fd::AsRawFd;
    const F_SETSIG: libc::c_int = 10;

    let Ok(file) = std::fs::File::open(path) else { return false };
    // SAFETY: both calls take integers, and the descriptor is open. The lease ends with `file`. A writer that
    // comes before then raises SIGURG, which is ignored, in place of SIGIO, which would end the process.
    let is_refused = unsafe {
        libc::fcntl(file.as_raw_fd(), F_SETSIG, libc::SIGURG) == 0
            && libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, libc::F_RDLCK) != 0
    };
    is_refused && std::io::Error::last_os_error().kind() == std::io::ErrorKind::WouldBlock
}

/// No other system tells.
#[cfg(not(target_os = "linux"))]
pub fn is_being_written(_: &Path) -> bool {
    false
}
