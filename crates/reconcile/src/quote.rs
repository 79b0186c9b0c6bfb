//! Makes text from a node or a hosted cluster fit for a status.

const MAX_BYTES: usize = 320;
const REDACTED: &str = "[redacted]";
/// A run of letters and digits this long is a key or a digest, and no word.
const KEY_LENGTH: usize = 24;
/// Within a word, what follows one of these is dropped.
const SECRET_AFTER: [&str; 4] = ["password=", "secret=", "token=", "eyj"];

/// Messages can come from a hosted cluster's nodes, and must not steer the terminal.
pub fn one_line(text: &str) -> String {
    text.replace(char::is_control, " ")
}

/// One line of bounded length, without control characters or anything shaped like a credential.
pub fn quote(text: &str) -> String {
    // A PEM block spans words, so nothing after its start is kept.
    let text = text.split("-----BEGIN").next().unwrap_or_default();
    let words = text.split(|c: char| c.is_whitespace() || c.is_control());
    let (mut line, mut follows_scheme) = (String::new(), false);
    for word in words.filter(|word| !word.is_empty()) {
        if !line.is_empty() {
            line.push(' ');
        }
        match follows_scheme {
            true => line.push_str(REDACTED),
            false => line.push_str(&without_keys(&without_values(&without_user(word)))),
        }
        follows_scheme = word.ends_with("Bearer") || word.ends_with("Basic");
        if line.len() > MAX_BYTES {
            line.truncate(line.floor_char_boundary(MAX_BYTES - "...".len()));
            return line + "...";
        }
    }
    line
}

/// Drops the user and password of a URL.
fn without_user(word: &str) -> String {
    let url = word.split_once("://");
    match url.and_then(|(scheme, rest)| Some((scheme, rest.rsplit_once('@')?.1))) {
        Some((scheme, host)) => format!("{scheme}://{host}"),
        None => word.to_owned(),
    }
}

fn without_values(word: &str) -> String {
    let lower = word.to_ascii_lowercase();
    let ends = (SECRET_AFTER.iter()).filter_map(|key| Some(lower.find(key)? + key.len()));
    match ends.min() {
        Some(end) => format!("{}{REDACTED}", &word[..end]),
        None => word.to_owned(),
    }
}

fn without_keys(word: &str) -> String {
    let is_separator = |c: char| !c.is_ascii_alphanumeric() && c != '+';
    let (mut kept, mut previous) = (String::new(), "");
    for piece in word.split_inclusive(is_separator) {
        let run = piece.trim_end_matches(is_separator);
        let is_key = run.len() >= KEY_LENGTH && run.contains(|c: char| c.is_ascii_digit());
        // A bootstrap token is 6 characters, a dot and 16 more.
        let is_bootstrap_secret = run.len() == 16 && previous.len() == 7 && previous.ends_with('.');
        kept.push_str(if is_key || is_bootstrap_secret {
            REDACTED
        } else {
            run
        });
        kept.push_str(&piece[run.len()..]);
        previous = piece;
    }
    kept
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn credentials_go_and_the_cause_stays() {
        for (text, quoted) in [
            (
                "proxy \"http://ann:p/w@d@proxy:3128\" is down",
                "proxy \"http://proxy:3128\" is down",
            ),
            ("bad abcdef.0123456789abcdef!", "bad abcdef.[redacted]!"),
            (
                "sent \"Bearer abc\" twice",
                "sent \"Bearer [redacted] twice",
            ),
            ("GET /a?Token=abc failed", "GET /a?Token=[redacted] failed"),
            ("as eyJhbGci.e30.c2ln", "as eyJ[redacted]"),
            ("key:c2VjcmV0c2VjcmV0c2VjcmV0MTIz", "key:[redacted]"),
            ("got\n\u{1b}-----BEGIN PRIVATE KEY-----\nabc", "got"),
        ] {
            assert_eq!(quote(text), quoted);
        }
        let plain = "imageGCHighThresholdPercent of i-0123456789abcdef0 is not in /etc/a.json";
        assert_eq!(quote(plain), plain);
    }

    proptest! {
        #![proptest_config(hostel_testkit::proptest_config(64))]

        #[test]
        fn any_text_becomes_a_short_line_without_its_bootstrap_token(
            before in "(?s).{0,200}",
            token in "[a-z0-9]{6}\\.[a-z0-9]{16}",
            after in "(?s).{0,200}",
        ) {
            let quoted = quote(&format!("{before}\"{token}\"{after}"));
            prop_assert!(quoted.len() <= MAX_BYTES && !quoted.contains(char::is_control));
            prop_assert!(!quoted.contains(&token[7..]));
        }
    }
}
