//! Finding errors in what containerd and the kubelet print.

use super::{
    member,
    problems::{Problems, Source},
};

/// The error in a line of klog, logrus or a Go panic, if the line is one.
pub(super) fn error_in(line: &str) -> Option<String> {
    let is_klog_error = line.strip_prefix(['E', 'F']).is_some_and(|rest| {
        let date = rest.split(' ').next().unwrap_or_default();
        date.len() == 4 && date.bytes().all(|digit| digit.is_ascii_digit())
    });
    let text = if is_klog_error {
        let (_, entry) = line.split_once("] ")?;
        field(entry, " err=").unwrap_or(entry)
    } else if line.contains(" level=fatal ") {
        field(line, " error=").or_else(|| field(line, " msg="))?
    } else {
        (line.strip_prefix("panic: ")).or_else(|| line.strip_prefix("containerd: "))?
    };
    Some(text.replace("\\\"", "\"").replace("\\n", " "))
}

/// The quoted value after `key`, still escaped.
fn field<'a>(line: &'a str, key: &str) -> Option<&'a str> {
    let value = line.split_once(key)?.1.strip_prefix('"')?;
    let mut is_escaped = false;
    let end = value.find(|c| {
        let ends = c == '"' && !is_escaped;
        is_escaped = c == '\\' && !is_escaped;
        ends
    });
    // A line that was cut short has no closing quote.
    Some(&value[..end.unwrap_or(value.len())])
}

/// Notes the failures that a kubelet retries without ending.
pub(super) fn follow_kubelet(line: &str, problems: &Problems) {
    if line.contains("\"Successfully registered node\"") {
        problems.resolve(Source::Certificate);
        problems.resolve(Source::Registration);
    }
    let (source, what) = if line.contains("Failed while requesting a signed certificate") {
        (Source::Certificate, "the kubelet gets no certificate")
    } else if line.contains("\"Unable to register node with API server") {
        (Source::Registration, "the kubelet cannot register the Node")
    } else {
        return;
    };
    // Until it has its certificate, a kubelet tries to register without one.
    let is_early = source == Source::Registration && !member::has_certificate();
    if let Some(error) = error_in(line).filter(|_| !is_early) {
        problems.note(source, format!("{what}: {error}"));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn only_errors_are_found_and_without_their_time() {
        for (line, error) in [
            (
                r#"E0102 03:04:05.6 7 run.go:72] "command failed" err="no \"a\"" node="b""#,
                Some(r#"no "a""#),
            ),
            ("F0102 03:04:05.6 7 a.go:1] gave up", Some("gave up")),
            (r#"time="1" level=fatal msg="no socket""#, Some("no socket")),
            ("panic: no such gate", Some("no such gate")),
            (r#"I0102 03:04:05.6 7 a.go:1] "retry" err="busy""#, None),
            ("Flag --a] is deprecated", None),
        ] {
            assert_eq!(error_in(line).as_deref(), error);
        }
    }

    proptest! {
        #![proptest_config(hostel_testkit::proptest_config(64))]

        #[test]
        fn an_error_is_found_whole_wherever_its_quotes_are(error in "[a-zé\"\\] =]{0,40}") {
            let line = format!("E0102 03:04:05.6 7 a.go:1] \"failed\" err={error:?} node=\"a\"");
            prop_assert_eq!(error_in(&line), Some(error));
        }
    }
}
