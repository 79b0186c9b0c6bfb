//! The annotations that make a Service's load balancer on AWS one that nodes can reach.

use std::collections::BTreeMap;

const PREFIX: &str = "service.beta.kubernetes.io/aws-load-balancer-";

/// A network load balancer that faces the internet. Without these, AWS's cloud controller makes a
/// classic one, which ends idle watches, and its load balancer controller makes an internal one.
const DEFAULTS: [(&str, &str); 3] = [
    ("type", "nlb"),
    ("scheme", "internet-facing"),
    ("cross-zone-load-balancing-enabled", "true"),
];

type Annotations = BTreeMap<String, String>;

/// Adds the defaults that `chosen` leaves open. A Service that exists has the annotations `live`, and
/// gets no default that it lacks: another kind of load balancer would have another address.
pub fn with_aws_defaults(mut chosen: Annotations, live: Option<&Annotations>) -> Annotations {
    let is_internal = chosen
        .get(&format!("{PREFIX}internal"))
        .is_some_and(|it| it != "false");
    for (name, default) in DEFAULTS
        .into_iter()
        .filter(|(name, _)| !is_internal || *name != "scheme")
    {
        let key = format!("{PREFIX}{name}");
        if let Some(value) = live.map_or(Some(default), |it| it.get(&key).map(String::as_str)) {
            chosen.entry(key).or_insert_with(|| value.to_owned());
        }
    }
    chosen
}

#[cfg(test)]
mod tests {
    use super::*;

    fn named(pairs: &[(&str, &str)]) -> Annotations {
        pairs
            .iter()
            .map(|(name, value)| (format!("{PREFIX}{name}"), (*value).to_owned()))
            .collect()
    }

    #[test]
    fn only_a_new_service_gets_the_defaults_and_the_user_has_the_last_word() {
        let new = with_aws_defaults(named(&[]), None);
        assert_eq!(new, named(&DEFAULTS));
        assert_eq!(with_aws_defaults(named(&[]), Some(&new)), new);
        assert_eq!(with_aws_defaults(named(&[]), Some(&named(&[]))), named(&[]));
        let chosen = [("internal", "true"), ("type", "external"), DEFAULTS[2]];
        assert_eq!(with_aws_defaults(named(&chosen[..2]), None), named(&chosen));
    }
}
