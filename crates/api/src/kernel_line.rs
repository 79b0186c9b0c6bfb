//! A kernel's command line.

/// Splits as the kernel does: at spaces outside double quotes, which are kept.
pub fn split(line: &str, is_space: impl Fn(char) -> bool) -> Vec<String> {
    let mut quoted = false;
    let words = line.split(|c: char| {
        quoted ^= c == '"';
        !quoted && is_space(c)
    });
    words
        .filter(|word| !word.is_empty())
        .map(str::to_owned)
        .collect()
}
