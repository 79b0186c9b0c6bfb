//! Durations as Kubernetes APIs write them: `90s`, `1h30m`, `1.5h`.

use std::time::Duration;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a duration; write one like 90s, 10m or 1h30m")]
pub struct DurationError(String);

/// Parses a duration that is not negative.
pub fn parse(text: &str) -> Result<Duration, DurationError> {
    let terms = text.strip_prefix('+').unwrap_or(text);
    if terms == "0" {
        return Ok(Duration::ZERO);
    }
    sum(terms).ok_or_else(|| DurationError(text.to_owned()))
}

fn sum(mut rest: &str) -> Option<Duration> {
    let numeric = |c: char| c.is_ascii_digit() || c == '.';
    let mut nanoseconds = 0_i64;
    loop {
        let (number, tail) = rest.split_at(rest.find(|c| !numeric(c))?);
        let (unit, tail) = tail.split_at(tail.find(numeric).unwrap_or(tail.len()));
        let scale = match unit {
            "ns" => 1,
            "us" | "µs" | "μs" => 1_000,
            "ms" => 1_000_000,
            "s" => 1_000_000_000,
            "m" => 60_000_000_000,
            "h" => 3_600_000_000_000,
            _ => return None,
        };
        let (digits, divisor) = crate::quantity::decimal(number)?;
        let term = i64::try_from(digits.checked_mul(scale)? / divisor).ok()?;
        nanoseconds = nanoseconds.checked_add(term)?;
        if tail.is_empty() {
            return Some(Duration::from_nanos(nanoseconds.unsigned_abs()));
        }
        rest = tail;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn terms_add_up() {
        for (text, milliseconds) in [
            ("0", 0),
            ("90s", 90_000),
            ("1h30m", 5_400_000),
            (".5s1ms", 501),
        ] {
            assert_eq!(parse(text), Ok(Duration::from_millis(milliseconds)));
        }
    }

    #[test]
    fn other_text_is_refused() {
        for text in [
            "",
            "5",
            "-1s",
            "1d",
            "s",
            "1..2s",
            ".s",
            "1s5",
            "9999999999h",
        ] {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}
