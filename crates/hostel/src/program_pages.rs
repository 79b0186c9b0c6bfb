//! Lets a long-running process unmap the parts of the program that only its start needed.

use std::ffi::{c_int, c_void};

use nix::{
    libc::{MADV_DONTNEED, PF_W, PT_LOAD, dl_iterate_phdr, dl_phdr_info, madvise},
    unistd::{SysconfVar, sysconf},
};

/// Relocations and the code for flags and definitions are megabytes that are never read again.
/// What is still in use comes back from the page cache.
pub fn release() {
    #[allow(unsafe_code)]
    // SAFETY: the callback has the signature that the call asks for, and takes no data.
    unsafe {
        dl_iterate_phdr(Some(release_first), std::ptr::null_mut());
    }
}

/// The first object is the program itself, and any result but 0 ends the walk.
#[allow(unsafe_code)]
unsafe extern "C" fn release_first(object: *mut dl_phdr_info, _: usize, _: *mut c_void) -> c_int {
    let Ok(Some(page)) = sysconf(SysconfVar::PAGE_SIZE) else {
        return 1;
    };
    let page = page as usize;
    // SAFETY: the loader passes a valid record, which has that many headers.
    let (base, segments) = unsafe {
        let object = &*object;
        let segments = std::slice::from_raw_parts(object.dlpi_phdr, object.dlpi_phnum.into());
        (object.dlpi_addr as usize, segments)
    };
    for segment in segments {
        let start = base + segment.p_vaddr as usize;
        let end = (start + segment.p_filesz as usize) / page * page;
        let start = start.next_multiple_of(page);
        if segment.p_type == PT_LOAD && segment.p_flags & PF_W == 0 && start < end {
            // SAFETY: these whole pages were never writable, so they read the same afterwards.
            unsafe { madvise(start as *mut c_void, end - start, MADV_DONTNEED) };
        }
    }
    1
}

#[cfg(test)]
mod tests {
    static UNUSED_AFTERWARDS: [u8; 8 << 20] = [7; 8 << 20];

    fn mapped_kib() -> usize {
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let kib = |name| {
            let line = status.lines().find_map(|line| line.strip_prefix(name));
            let number = line.unwrap().split_whitespace().next().unwrap();
            number.parse::<usize>().unwrap()
        };
        kib("RssFile:") + kib("RssShmem:")
    }

    #[test]
    fn released_pages_are_unmapped_and_read_the_same() {
        let is_whole =
            || (std::hint::black_box(&UNUSED_AFTERWARDS).chunks(4096)).all(|it| it[0] == 7);
        assert!(is_whole());
        let before = mapped_kib();
        super::release();
        assert!(mapped_kib() < before);
        assert!(is_whole());
    }
}
