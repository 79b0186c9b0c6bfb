//! The memory that the caches of one untrusted server may take together.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

/// What a JSON object takes once it is a struct or a map, however short its text.
const BYTES_OF_AN_OBJECT: usize = 256;
/// The same for a field or an element of a list.
const BYTES_OF_A_VALUE: usize = 32;

pub(crate) struct Budget {
    limit: usize,
    used: AtomicUsize,
}

/// One object's part of a [`Budget`], given back when it is dropped.
pub(super) struct Share {
    budget: Arc<Budget>,
    bytes: usize,
}

impl Budget {
    pub fn new(limit: usize) -> Arc<Self> {
        let used = AtomicUsize::new(0);
        Arc::new(Self { limit, used })
    }

    /// Room for `json` once it is decoded. It is granted even if there is none; see [`Share::fits`].
    pub(super) fn take(self: &Arc<Self>, json: &str) -> Share {
        let weight = |byte| match byte {
            b'{' => BYTES_OF_AN_OBJECT,
            b',' => BYTES_OF_A_VALUE,
            _ => 1,
        };
        let bytes = json.bytes().map(weight).sum();
        self.used.fetch_add(bytes, Ordering::Relaxed);
        let budget = Arc::clone(self);
        Share { budget, bytes }
    }
}

impl Share {
    /// Whether the budget is kept once the share that this one replaces has been given back.
    pub fn fits(&self, replaced: Option<&Self>) -> bool {
        let used = self.budget.used.load(Ordering::Relaxed);
        used.saturating_sub(replaced.map_or(0, |share| share.bytes)) <= self.budget.limit
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.budget.used.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}
