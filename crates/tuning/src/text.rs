//! Wording shared by conditions and reports.

/// Text from a node or a profile, made fit for one line of a status.
pub(crate) fn printable(text: &str, max_bytes: usize) -> String {
    let mut line = text.trim().replace(char::is_control, " ");
    if line.len() > max_bytes {
        line.truncate(line.floor_char_boundary(max_bytes - 3));
        line.push_str("...");
    }
    line
}

/// The first few of `items`, and how many more there are.
pub(crate) fn some_of(items: &[impl AsRef<str>], separator: &str) -> String {
    const SHOWN: usize = 5;
    let shown: Vec<&str> = items.iter().take(SHOWN).map(AsRef::as_ref).collect();
    match items.len().saturating_sub(SHOWN) {
        0 => shown.join(separator),
        more => format!("{}{separator}and {more} more", shown.join(separator)),
    }
}

/// `node a` or `nodes a, b`.
pub(crate) fn nodes(names: &[&str]) -> String {
    format!(
        "node{} {}",
        if names.len() == 1 { "" } else { "s" },
        some_of(names, ", ")
    )
}
