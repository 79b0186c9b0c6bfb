//! Sets of CPUs, in the kernel's notation and in TuneD's looser one.

use std::fmt;
use std::str::FromStr;

use crate::limits;
use crate::problem::quote;

/// CPU numbers in ascending order. It prints as ranges: `0-3,8`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CpuList(Vec<u32>);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CpuListError {
    #[error("{} is not a CPU number or a range such as 2-5", quote(.0))]
    Malformed(String),
    #[error("CPUs are numbered below {}", limits::CPUS)]
    TooLarge,
}

impl CpuList {
    pub fn iter(&self) -> impl Iterator<Item = u32> + '_ {
        self.0.iter().copied()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn shared_with(&self, other: &Self) -> Self {
        Self(
            self.iter()
                .filter(|cpu| other.0.binary_search(cpu).is_ok())
                .collect(),
        )
    }

    pub fn without(&self, other: &Self) -> Self {
        Self(
            self.iter()
                .filter(|cpu| other.0.binary_search(cpu).is_err())
                .collect(),
        )
    }

    /// Every CPU by itself, after `prefix`: `cpu1,cpu2`.
    pub fn unpacked(&self, prefix: &str) -> String {
        self.iter()
            .map(|cpu| format!("{prefix}{cpu}"))
            .collect::<Vec<_>>()
            .join(",")
    }

    /// The bit mask in groups of eight hex digits, as sysfs takes it.
    pub fn mask(&self) -> String {
        let words = self.0.last().map_or(1, |last| last / 32 + 1);
        let mut groups = vec![0_u32; words as usize];
        for cpu in self.iter() {
            groups[(cpu / 32) as usize] |= 1 << (cpu % 32);
        }
        groups
            .iter()
            .rev()
            .map(|group| format!("{group:08x}"))
            .collect::<Vec<_>>()
            .join(",")
    }

    pub(crate) fn from_mask(mask: &str) -> Result<Self, CpuListError> {
        let digits = mask.trim().to_ascii_lowercase().replace(',', "");
        let digits = digits.strip_prefix("0x").unwrap_or(&digits);
        let mut cpus = Vec::new();
        for (place, digit) in (0_u32..).zip(digits.chars().rev()) {
            let bits = digit
                .to_digit(16)
                .ok_or_else(|| CpuListError::Malformed(mask.to_owned()))?;
            cpus.extend(
                (0..4)
                    .filter(|bit| bits >> bit & 1 == 1)
                    .map(|bit| place * 4 + bit),
            );
        }
        if cpus.last().is_some_and(|&last| last >= limits::CPUS) {
            return Err(CpuListError::TooLarge);
        }
        Ok(Self(cpus))
    }

    /// TuneD's notation, which adds `^` and `!` exclusions and `0x` masks that run up to `,,`.
    pub(crate) fn from_tuned(text: &str) -> Result<Self, CpuListError> {
        let (mut wanted, mut excluded) = (Vec::new(), Vec::new());
        let mut items = text.trim_matches(['"', '\'']).split(',');
        while let Some(item) = items.next() {
            if item.starts_with("0x") || item.starts_with("0X") {
                let rest: String = items
                    .by_ref()
                    .take_while(|group| !group.is_empty())
                    .collect();
                wanted.extend(
                    Self::from_mask(&format!("{item}{rest}"))?
                        .iter()
                        .map(|cpu| (cpu, cpu)),
                );
            } else if let Some(item) = item.strip_prefix(['^', '!']) {
                excluded.push(range(item)?);
            } else if !item.is_empty() {
                wanted.push(range(item)?);
            }
        }
        Ok(Self::from_ranges(wanted).without(&Self::from_ranges(excluded)))
    }

    // Sorted first, so that many overlapping ranges cost no more than one.
    fn from_ranges(mut ranges: Vec<(u32, u32)>) -> Self {
        ranges.sort_unstable();
        let mut cpus: Vec<u32> = Vec::new();
        for (first, last) in ranges {
            let next = cpus.last().map_or(0, |cpu| cpu + 1);
            cpus.extend(first.max(next)..=last);
        }
        Self(cpus)
    }
}

fn range(item: &str) -> Result<(u32, u32), CpuListError> {
    let number = |text: &str| match text.trim().parse::<u64>() {
        Ok(cpu) if cpu < u64::from(limits::CPUS) => Ok(cpu as u32),
        Ok(_) => Err(CpuListError::TooLarge),
        Err(_) => Err(CpuListError::Malformed(item.to_owned())),
    };
    let (first, last) = item.split_once('-').unwrap_or((item, item));
    Ok((number(first)?, number(last)?))
}

/// The kernel's notation: numbers and ascending ranges.
impl FromStr for CpuList {
    type Err = CpuListError;

    fn from_str(text: &str) -> Result<Self, CpuListError> {
        if text.trim().is_empty() {
            return Ok(Self::default());
        }
        let ascending = |item: &str| match range(item)? {
            (first, last) if first > last => Err(CpuListError::Malformed(item.to_owned())),
            range => Ok(range),
        };
        Ok(Self::from_ranges(
            text.split(',').map(ascending).collect::<Result<_, _>>()?,
        ))
    }
}

/// Numbers that no CPU can have are left out.
impl FromIterator<u32> for CpuList {
    fn from_iter<I: IntoIterator<Item = u32>>(cpus: I) -> Self {
        let possible = cpus.into_iter().filter(|&cpu| cpu < limits::CPUS);
        Self::from_ranges(possible.map(|cpu| (cpu, cpu)).collect())
    }
}

impl fmt::Display for CpuList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let runs = self.0.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            alone => alone.iter().map(u32::to_string).collect(),
        });
        f.write_str(&runs.collect::<Vec<_>>().join(","))
    }
}
