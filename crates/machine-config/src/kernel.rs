//! Kernel arguments.

/// Splits `text` as the kernel does: at white space outside double quotes.
pub(crate) fn split_arguments(text: &str) -> Result<Vec<String>, &'static str> {
    let mut quoted = false;
    let arguments: Vec<String> = text
        .split(|c: char| {
            quoted ^= c == '"';
            !quoted && c.is_ascii_whitespace()
        })
        .filter(|argument| !argument.is_empty())
        .map(str::to_owned)
        .collect();
    if quoted {
        Err("a double quote is not closed")
    } else if arguments
        .iter()
        .any(|argument| argument.chars().any(char::is_control))
    {
        Err("must not contain control characters")
    } else {
        Ok(arguments)
    }
}
