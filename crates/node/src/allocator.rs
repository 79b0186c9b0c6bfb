//! Settings of glibc's allocator for a process that runs for months.

/// Call it before any thread is started.
#[cfg(target_env = "gnu")]
pub fn configure() {
    use nix::libc::{M_ARENA_MAX, M_MMAP_THRESHOLD, M_TRIM_THRESHOLD, mallopt};

    let settings = [
        // The heap does not reuse the aligned blocks that gzip takes, so each use would keep its
        // 47 or 330 KiB. Mapped blocks go back to the kernel, as do the pages of a list.
        (M_MMAP_THRESHOLD, 40 << 10),
        // What one thread frees is of no use to another in an arena of its own.
        (M_ARENA_MAX, 1),
        (M_TRIM_THRESHOLD, 1 << 20),
    ];
    for (parameter, value) in settings {
        #[allow(unsafe_code)]
        // SAFETY: the call takes two integers, and no other thread is allocating yet.
        unsafe {
            mallopt(parameter, value);
        }
    }
}

#[cfg(not(target_env = "gnu"))]
pub fn configure() {}
