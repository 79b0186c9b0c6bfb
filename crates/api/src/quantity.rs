//! Kubernetes resource quantities (`500m`, `1.5Gi`, `2e3`) as integers.

use std::str::FromStr;

/// An amount that is not negative, in thousandths, rounded up as Kubernetes does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Quantity(u128);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a quantity; write one like 500m, 2 or 4Gi")]
pub struct QuantityError(String);

impl Quantity {
    /// Thousandths, as CPUs are counted.
    pub fn millis(self) -> u64 {
        u64::try_from(self.0).unwrap_or(u64::MAX)
    }

    /// Whole units such as bytes, rounded up.
    pub fn units(self) -> u64 {
        u64::try_from(self.0.div_ceil(1000)).unwrap_or(u64::MAX)
    }
}

impl FromStr for Quantity {
    type Err = QuantityError;

    fn from_str(text: &str) -> Result<Self, QuantityError> {
        thousandths(text.strip_prefix('+').unwrap_or(text))
            .map(Self)
            .ok_or_else(|| QuantityError(text.to_owned()))
    }
}

fn thousandths(text: &str) -> Option<u128> {
    let end = text
        .find(|c: char| !c.is_ascii_digit() && c != '.')
        .unwrap_or(text.len());
    let (number, suffix) = text.split_at(end);
    let (digits, divisor) = decimal(number)?;
    let position = |units: &[&str]| {
        units
            .iter()
            .zip(0_i32..)
            .find(|(unit, _)| **unit == suffix)
            .map(|(_, at)| at)
    };
    let (bits, exponent) = if let Some(at) = position(&["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]) {
        (10 * at, 0)
    } else if let Some(at) = position(&["n", "u", "m", "", "k", "M", "G", "T", "P", "E"]) {
        (0, 3 * (at - 3))
    } else {
        (0, suffix.strip_prefix(['e', 'E'])?.parse().ok()?)
    };
    let power = 10_u128.checked_pow(exponent.unsigned_abs())?;
    let digits = digits.checked_mul(1000 << bits)?;
    if exponent < 0 {
        Some(digits.div_ceil(divisor.checked_mul(power)?))
    } else {
        Some(digits.checked_mul(power)?.div_ceil(divisor))
    }
}

/// Digits with at most one point, as a fraction: `1.25` is `(125, 100)`.
pub(crate) fn decimal(number: &str) -> Option<(u128, u128)> {
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let divisor = 10_u128.checked_pow(u32::try_from(fraction.len()).ok()?)?;
    Some((format!("{whole}{fraction}").parse().ok()?, divisor))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn suffixes_scale() {
        let cases = [
            ("500m", 500),
            ("2", 2000),
            ("1.5Ki", 1_536_000),
            ("2e3", 2_000_000),
            ("1k", 1_000_000),
            ("1n", 1),
        ];
        for (text, millis) in cases {
            assert_eq!(text.parse::<Quantity>().unwrap().millis(), millis, "{text}");
        }
        assert_eq!("1Ei".parse::<Quantity>().unwrap().units(), 1 << 60);
    }

    #[test]
    fn other_text_is_refused() {
        for text in ["", "-1", "1K", "1 Gi", "Gi", "1e", "1e99", "1.2.3"] {
            assert!(text.parse::<Quantity>().is_err(), "{text}");
        }
    }
}
