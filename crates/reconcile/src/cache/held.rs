//! The forms in which a cache holds an object. As JSON it takes a third of the memory.

use std::{collections::VecDeque, sync::Arc};

use parking_lot::Mutex;

use super::Malformed;
use crate::Object;

/// A longer text is mostly data, which takes no more room once decoded.
const LONGEST_TEXT: usize = 16 << 10;
/// Enough for the passes that run at one time, each of which reads its objects more than once.
const RECENT: usize = 48;

pub(super) enum Held<K> {
    Decoded(Arc<K>),
    /// It is known to decode.
    Text(Arc<str>),
    Malformed(Arc<Malformed>),
}

impl<K> Held<K> {
    pub fn malformed(&self) -> Option<Arc<Malformed>> {
        match self {
            Self::Malformed(malformed) => Some(Arc::clone(malformed)),
            _ => None,
        }
    }
}

/// Chooses the form, and remembers what it has decoded lately.
pub(super) struct Decoder<K> {
    pub keeps_text: bool,
    recent: Mutex<VecDeque<(Arc<str>, Arc<K>)>>,
}

impl<K: Object> Decoder<K> {
    pub fn new(keeps_text: bool) -> Self {
        let recent = Mutex::default();
        Self { keeps_text, recent }
    }

    pub fn hold(&self, json: &str, object: Arc<K>) -> Held<K> {
        if !self.keeps_text || json.len() > LONGEST_TEXT {
            return Held::Decoded(object);
        }
        let text = Arc::from(json);
        self.remember(&text, object);
        Held::Text(text)
    }

    pub fn read(&self, held: &Held<K>) -> Option<Arc<K>> {
        let text = match held {
            Held::Decoded(object) => return Some(Arc::clone(object)),
            Held::Malformed(_) => return None,
            Held::Text(text) => text,
        };
        if let Some((_, object)) = (self.recent.lock().iter()).find(|it| Arc::ptr_eq(&it.0, text)) {
            return Some(Arc::clone(object));
        }
        let object = Arc::new(serde_json::from_str(text).ok()?);
        self.remember(text, Arc::clone(&object));
        Some(object)
    }

    fn remember(&self, text: &Arc<str>, object: Arc<K>) {
        let mut recent = self.recent.lock();
        recent.truncate(RECENT - 1);
        recent.push_front((Arc::clone(text), object));
    }
}
