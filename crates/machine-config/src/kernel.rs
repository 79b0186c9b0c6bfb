//! Kernel arguments.

/// The arguments in `text`, or why it cannot go on a command line.
pub(crate) fn split_arguments(text: &str) -> Result<Vec<String>, &'static str> {
    let arguments = hostel_api::kernel_line::split(text, |c| c.is_ascii_whitespace());
    if text.matches('"').count() % 2 == 1 {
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
