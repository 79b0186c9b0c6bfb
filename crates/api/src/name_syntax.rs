//! Kubernetes' rules for names and label keys.

/// The name of most kinds of object.
pub fn is_subdomain(name: &str) -> bool {
    let lowercase = !name.contains(|c: char| c.is_ascii_uppercase());
    name.len() <= 253 && lowercase && name.split('.').all(|part| is_word(part, "-"))
}

/// The name of a namespace, or one part of a host name.
pub fn is_dns_label(name: &str) -> bool {
    name.len() <= 63 && !name.contains('.') && is_subdomain(name)
}

/// The key of a label or a taint.
pub fn is_qualified_name(key: &str) -> bool {
    let (prefix, name) = key
        .split_once('/')
        .map_or((None, key), |(prefix, name)| (Some(prefix), name));
    prefix.is_none_or(is_subdomain) && !name.is_empty() && is_label_value(name)
}

pub fn is_label_value(value: &str) -> bool {
    value.is_empty() || (value.len() <= 63 && is_word(value, "-_."))
}

/// Letters and digits, with `inner` allowed between them.
fn is_word(text: &str, inner: &str) -> bool {
    let plain = |c: char| c.is_ascii_alphanumeric();
    text.starts_with(plain)
        && text.ends_with(plain)
        && text.chars().all(|c| plain(c) || inner.contains(c))
}
