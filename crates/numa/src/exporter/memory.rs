//! Keeping the exporter small, although it is a part of a large program.

use std::ops::Range;

/// Unmaps the code that starting up has touched, most of which never runs again: the command line,
/// the loader, certificates. What does run again is mapped anew from the page cache.
pub(super) fn shed_code() {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap_or_default();
    for code in maps.lines().filter_map(code_of_a_file) {
        // SAFETY: the pages are a file's and were never writable, so they come back as they were.
        #[allow(unsafe_code)]
        unsafe {
            libc::madvise(
                code.start as *mut libc::c_void,
                code.len(),
                libc::MADV_DONTNEED,
            );
        }
    }
}

fn code_of_a_file(line: &str) -> Option<Range<usize>> {
    let (range, rest) = line.split_once(" r-xp ")?;
    let (start, end) = range.split_once('-')?;
    let address = |hex| usize::from_str_radix(hex, 16).ok();
    let is_file = rest.split_whitespace().nth(3)?.starts_with('/');
    is_file.then_some(address(start)?..address(end)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_can_be_read_again_is_shed() {
        assert_eq!(
            code_of_a_file("1000-3000 r-xp 00001000 fe:00 7   /bin/hostel"),
            Some(0x1000..0x3000)
        );
        for line in [
            "1000-3000 r--p 00001000 fe:00 7   /bin/hostel",
            "1000-3000 r-xp 00000000 00:00 0   [vdso]",
            "1000-3000 r-xp 00000000 00:00 0",
        ] {
            assert_eq!(code_of_a_file(line), None);
        }
    }
}
