//! Amounts of CPU, memory and whatever else nodes offer.

use std::{collections::BTreeMap, fmt};

use k8s_openapi::apimachinery::pkg::api::resource::Quantity as Text;

use crate::quantity::Quantity;

pub const CPU: &str = "cpu";
pub const MEMORY: &str = "memory";
pub const GPU: &str = "nvidia.com/gpu";
pub const STORAGE: &str = "ephemeral-storage";
pub const PODS: &str = "pods";
pub const HUGE_PAGES: &str = "hugepages-";

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the amount of {resource:.253}, {text:.40}, is not a quantity such as 500m, 2 or 4Gi")]
pub struct BadQuantity {
    resource: String,
    text: String,
}

/// CPU in thousandths and everything else in whole units, by resource name.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Resources(BTreeMap<String, u64>);

impl Resources {
    pub fn parse(amounts: &BTreeMap<String, Text>) -> Result<Self, BadQuantity> {
        let mut resources = Self::default();
        for (name, Text(text)) in amounts {
            let amount = amount_of(name, text).ok_or_else(|| BadQuantity {
                resource: name.clone(),
                text: text.clone(),
            })?;
            resources.set(name, amount);
        }
        Ok(resources)
    }

    /// As a Node's status has them.
    pub fn quantities(&self) -> BTreeMap<String, Text> {
        let quantity = |(name, amount): (&str, u64)| (name.to_owned(), Text(written(name, amount)));
        self.iter().map(quantity).collect()
    }

    pub fn get(&self, name: &str) -> u64 {
        self.0.get(name).copied().unwrap_or_default()
    }

    /// Zero is not stored, so that equal amounts compare equal.
    pub fn set(&mut self, name: &str, amount: u64) {
        if amount == 0 {
            self.0.remove(name);
        } else if let Some(held) = self.0.get_mut(name) {
            *held = amount;
        } else {
            self.0.insert(name.to_owned(), amount);
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, u64)> {
        self.0.iter().map(|(name, amount)| (name.as_str(), *amount))
    }

    pub fn add(&mut self, other: &Self) {
        for (name, amount) in other.iter() {
            self.set(name, self.get(name).saturating_add(amount));
        }
    }

    pub fn reduce(&mut self, name: &str, amount: u64) {
        self.set(name, self.get(name).saturating_sub(amount));
    }

    pub fn subtract(&mut self, other: &Self) {
        other
            .iter()
            .for_each(|(name, amount)| self.reduce(name, amount));
    }

    pub fn covers(&self, other: &Self) -> bool {
        other.iter().all(|(name, amount)| self.get(name) >= amount)
    }

    pub fn retain(&mut self, keep: impl Fn(&str, u64) -> bool) {
        self.0.retain(|name, amount| keep(name, *amount));
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Its extended resources, GPUs included.
    pub fn devices(&self) -> Self {
        self.iter().filter(|(name, _)| is_device(name)).collect()
    }

    pub fn raise_to(&mut self, other: &Self) {
        for (name, amount) in other.iter() {
            self.set(name, self.get(name).max(amount));
        }
    }
}

impl<'a> FromIterator<(&'a str, u64)> for Resources {
    fn from_iter<I: IntoIterator<Item = (&'a str, u64)>>(amounts: I) -> Self {
        let mut resources = Self::default();
        for (name, amount) in amounts {
            resources.set(name, amount);
        }
        resources
    }
}

impl fmt::Display for Resources {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = self
            .iter()
            .map(|(name, amount)| format!("{name}={}", written(name, amount)));
        f.write_str(&Vec::from_iter(parts).join(", "))
    }
}

pub(super) fn is_device(name: &str) -> bool {
    name.contains('/')
}

pub fn amount_of(name: &str, text: &str) -> Option<u64> {
    let quantity: Quantity = text.parse().ok()?;
    Some(match name {
        CPU => quantity.millis(),
        _ => quantity.units(),
    })
}

/// An amount as a manifest would have it.
pub fn written(name: &str, amount: u64) -> String {
    let units: &[(u64, &str)] = match name {
        _ if amount == 0 => &[],
        CPU => &[(1000, ""), (1, "m")],
        _ if [MEMORY, STORAGE].contains(&name) || name.starts_with(HUGE_PAGES) => {
            &[(1 << 30, "Gi"), (1 << 20, "Mi"), (1 << 10, "Ki")]
        }
        _ => &[],
    };
    match units.iter().find(|(unit, _)| amount.is_multiple_of(*unit)) {
        Some((unit, suffix)) => format!("{}{suffix}", amount / unit),
        None => amount.to_string(),
    }
}
