//! The values of single fields and flags.

use std::collections::BTreeMap;

use hostel_api::{
    duration,
    name_syntax::{is_dns_label, is_label_value, is_qualified_name, is_subdomain},
    names::control_plane_namespace,
    pause::Pause,
    quantity::Quantity,
    version::Release,
};
use hostel_reconcile::{Filter, LabelSelector, fuzzing::selects};
use hostel_tuned::{CpuList, limits};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use crate::input::{text, texts};

pub fn quantity(input: &[u8]) -> Option<()> {
    let text = text(input)?;
    let quantity: Quantity = text.parse().ok()?;
    let millis = quantity.millis();
    if millis < u64::MAX {
        assert_eq!(format!("{millis}m").parse(), Ok(quantity));
        assert_eq!(quantity.units(), millis.div_ceil(1000));
        if let Ok(number) = text.parse::<f64>() {
            assert!((millis as f64 - number * 1000.0).abs() <= 1.0 + number * 1e-9);
        }
    }
    Some(())
}

pub fn duration(input: &[u8]) -> Option<()> {
    let text = text(input)?;
    let once = duration::parse(text).ok()?;
    assert_eq!(duration::parse(&format!("{}ns", once.as_nanos())), Ok(once));
    if let Ok(twice) = duration::parse(&text.repeat(2)) {
        assert_eq!(twice, once * 2);
    }
    Some(())
}

pub fn version(input: &[u8]) -> Option<()> {
    let text = text(input)?;
    let version = text.parse::<Release>().ok()?.version;
    assert!(text.ends_with(&version.to_string()), "it has one spelling");
    assert_eq!(version.to_string().parse(), Ok(version));
    Some(())
}

pub fn names(input: &[u8]) -> Option<()> {
    let [namespace, name] = texts(input)?;
    let pool = hostel_scaler::pool_name(name, &[namespace], 15);
    assert!(is_dns_label(&pool) && pool.len() <= 15, "{pool}");
    assert!(!is_qualified_name(name) || (name.is_ascii() && name.len() <= 253 + 1 + 63));
    (is_dns_label(namespace) && is_subdomain(name)).then(|| {
        assert!(is_subdomain(namespace) && is_label_value(namespace));
        let derived = control_plane_namespace(namespace, name);
        assert!(is_dns_label(&derived), "{derived}");
    })
}

/// A selector, and the key and value of a label.
pub fn selector(input: &[u8]) -> Option<()> {
    let [text, key, value] = texts(input)?;
    let meta = ObjectMeta {
        labels: Some(BTreeMap::from([(key.to_owned(), value.to_owned())])),
        ..ObjectMeta::default()
    };
    let selector: LabelSelector = text.parse().ok()?;
    let written = selector.to_string();
    assert_eq!(written.parse().as_ref(), Ok(&selector));
    // Caches read the simplest selectors by themselves.
    if let Some(selected) = selects(&Filter::labels(written), &meta) {
        assert_eq!(selected, selector.matches(meta.labels.as_ref()));
    }
    Some(())
}

pub fn pause(input: &[u8]) -> Option<()> {
    let (text, now) = (text(input)?, Timestamp::UNIX_EPOCH);
    let pause = Pause::of(Some(text), now);
    if let Pause::On(Some(end)) = pause {
        assert_eq!(Pause::of(Some(&end.to_string()), now), pause);
        assert_eq!(Pause::of(Some(text), end), Pause::Off);
    }
    (pause != Pause::Invalid).then_some(())
}

pub fn cpu_list(input: &[u8]) -> Option<()> {
    let cpus: CpuList = text(input)?.parse().ok()?;
    assert!(cpus.iter().is_sorted_by(|one, next| one < next));
    assert!(cpus.iter().all(|cpu| cpu < limits::CPUS));
    assert_eq!(cpus.to_string().parse().as_ref(), Ok(&cpus));
    let mask = cpus.mask();
    let digits = mask.chars().filter_map(|digit| digit.to_digit(16));
    assert_eq!(
        digits.map(u32::count_ones).sum::<u32>() as usize,
        cpus.len()
    );
    Some(())
}
