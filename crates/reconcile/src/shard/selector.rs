//! Kubernetes' label selectors, read from their text.

use std::{
    collections::{BTreeMap, BTreeSet},
    str::FromStr,
};

use hostel_api::name_syntax::{is_label_value, is_qualified_name};
use kube::core::{Expression, SelectorExt};

/// Requirements that must all hold, as `kubectl get -l` takes them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LabelSelector(BTreeSet<Expression>);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum SelectorError {
    #[error(
        "{0:?} is not a requirement; write KEY=VALUE, KEY!=VALUE, KEY in (A,B), KEY notin (A,B), KEY or !KEY, with commas between them"
    )]
    Requirement(String),
    #[error("{0:?} is not a label's key; write a name such as tier or example.com/tier")]
    Key(String),
    #[error(
        "{0:?} is not a label's value; write at most 63 letters and digits, with -, _ or . between them"
    )]
    Value(String),
}

impl LabelSelector {
    pub fn matches(&self, labels: Option<&BTreeMap<String, String>>) -> bool {
        let none = BTreeMap::new();
        let labels = labels.unwrap_or(&none);
        self.0.iter().all(|requirement| requirement.matches(labels))
    }
}

/// The same text for the same requirements, however they were ordered and spaced.
impl std::fmt::Display for LabelSelector {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let requirements: Vec<_> = self.0.iter().map(ToString::to_string).collect();
        f.write_str(&requirements.join(","))
    }
}

impl FromStr for LabelSelector {
    type Err = SelectorError;

    fn from_str(text: &str) -> Result<Self, SelectorError> {
        let mut in_list = false;
        let requirements = text.split(|c| {
            in_list = c == '(' || (in_list && c != ')');
            c == ',' && !in_list
        });
        (requirements.map(|text| requirement(text.trim())))
            .collect::<Result<_, _>>()
            .map(Self)
    }
}

fn requirement(text: &str) -> Result<Expression, SelectorError> {
    let unreadable = || SelectorError::Requirement(text.to_owned());
    if let Some((head, list)) = text.split_once('(') {
        let list = list.strip_suffix(')').ok_or_else(unreadable)?;
        let values = list.split(',').map(value).collect::<Result<_, _>>()?;
        return match head.split_whitespace().collect::<Vec<_>>()[..] {
            [name, "in"] => Ok(Expression::In(key(name)?, values)),
            [name, "notin"] => Ok(Expression::NotIn(key(name)?, values)),
            _ => Err(unreadable()),
        };
    }
    if let Some((name, wanted)) = text.split_once("!=") {
        Ok(Expression::NotEqual(key(name)?, value(wanted)?))
    } else if let Some((name, wanted)) = text.split_once("==").or(text.split_once('=')) {
        Ok(Expression::Equal(key(name)?, value(wanted)?))
    } else if let Some(name) = text.strip_prefix('!') {
        key(name).map(Expression::DoesNotExist)
    } else {
        key(text).map(Expression::Exists).map_err(|_| unreadable())
    }
}

fn key(text: &str) -> Result<String, SelectorError> {
    checked(text, is_qualified_name).map_err(SelectorError::Key)
}

fn value(text: &str) -> Result<String, SelectorError> {
    checked(text, is_label_value).map_err(SelectorError::Value)
}

fn checked(text: &str, is_valid: fn(&str) -> bool) -> Result<String, String> {
    let text = text.trim().to_owned();
    if is_valid(&text) { Ok(text) } else { Err(text) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_selects_as_it_does_in_kubectl() {
        let labels = [("tier", "gold"), ("example.com/zone", "")];
        let labels = BTreeMap::from(labels.map(|(key, value)| (key.to_owned(), value.to_owned())));
        for (text, with_labels, without) in [
            ("tier=gold", true, false),
            (" tier == gold , example.com/zone= ", true, false),
            ("tier!=gold", false, true),
            ("tier in (silver, gold),example.com/zone", true, false),
            ("tier notin(silver,tin),!owner", true, true),
            ("tier,owner", false, false),
        ] {
            let selector: LabelSelector = text.parse().unwrap();
            let selected = (selector.matches(Some(&labels)), selector.matches(None));
            assert_eq!(selected, (with_labels, without), "{text}");
            assert_eq!(selector.to_string().parse(), Ok(selector));
        }
    }

    #[test]
    fn an_error_quotes_the_part_at_fault() {
        for (text, expected) in [
            ("", SelectorError::Requirement(String::new())),
            ("a=b,", SelectorError::Requirement(String::new())),
            ("a in (b,c", SelectorError::Requirement("a in (b,c".into())),
            ("a of (b)", SelectorError::Requirement("a of (b)".into())),
            ("a in b", SelectorError::Requirement("a in b".into())),
            ("a=b,size>2", SelectorError::Requirement("size>2".into())),
            ("-a=b", SelectorError::Key("-a".into())),
            ("a=b c", SelectorError::Value("b c".into())),
        ] {
            assert_eq!(text.parse::<LabelSelector>(), Err(expected), "{text}");
        }
    }
}
