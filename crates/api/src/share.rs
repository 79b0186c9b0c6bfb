//! Budgets that are given as a number or as a percentage.

use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

#[derive(Clone, Copy)]
pub enum Rounding {
    Up,
    Down,
}

/// A number, or a percentage of `total`.
pub fn scaled(value: &IntOrString, total: usize, rounding: Rounding) -> Result<usize, String> {
    let text = match value {
        IntOrString::Int(number) => {
            return usize::try_from(*number).map_err(|_| format!("{number} is negative"));
        }
        IntOrString::String(text) => text,
    };
    let percent = text
        .strip_suffix('%')
        .and_then(|digits| digits.parse::<u32>().ok());
    let percent =
        percent.ok_or_else(|| format!("{text:?} is not a number or a percentage such as 25%"))?;
    let hundredths = total.saturating_mul(percent as usize);
    Ok(match rounding {
        Rounding::Up => hundredths.div_ceil(100),
        Rounding::Down => hundredths / 100,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentages_round_as_asked_and_nonsense_is_refused() {
        let text = |text: &str| IntOrString::String(text.to_owned());
        assert_eq!(scaled(&text("25%"), 5, Rounding::Up), Ok(2));
        assert_eq!(scaled(&text("25%"), 5, Rounding::Down), Ok(1));
        assert_eq!(scaled(&IntOrString::Int(7), 5, Rounding::Down), Ok(7));
        assert_eq!(scaled(&text("70000%"), 1, Rounding::Up), Ok(700));
        for bad in [
            text("25"),
            text("-1%"),
            text("%"),
            text("99999999999%"),
            IntOrString::Int(-1),
        ] {
            assert!(scaled(&bad, 5, Rounding::Up).is_err(), "{bad:?}");
        }
    }
}
