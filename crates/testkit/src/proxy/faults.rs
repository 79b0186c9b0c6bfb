//! Which request meets which fault.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

use http::Method;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    /// Answered 429, and not passed on.
    Throttled,
    /// Answered 500 or 503, and not passed on.
    ServerError,
    /// Answered 409, and not passed on. Never a deletion, for which 409 means that the object is gone.
    Conflict,
    /// The connection is closed, and the request not passed on.
    Reset,
    /// Neither passed on nor ever answered. It strikes once each time that it is asked for.
    Silence,
    SlowRequest,
    /// The reply is out of date when it comes.
    SlowReply,
    /// The write is done, and answered 500.
    LostReply,
    /// The write is done, and the connection closed.
    CutReply,
    /// Answered 504 at once, and done a little later.
    LateWrite,
    /// The connection is closed in the middle of an event.
    CutWatch,
    /// The watch ends in good order, before an event.
    EndedWatch,
    /// The watch ends with 410: its resource version is too old.
    ExpiredWatch,
    /// An event is late, and so are those behind it.
    LaggingWatch,
}

impl Fault {
    /// All but [`Fault::Silence`], which costs a client's whole time limit.
    pub const QUICK: [Self; 13] = [
        Self::Throttled,
        Self::ServerError,
        Self::Conflict,
        Self::Reset,
        Self::SlowRequest,
        Self::SlowReply,
        Self::LostReply,
        Self::CutReply,
        Self::LateWrite,
        Self::CutWatch,
        Self::EndedWatch,
        Self::ExpiredWatch,
        Self::LaggingWatch,
    ];

    fn strikes(self, occasion: Occasion) -> bool {
        match self {
            Self::CutWatch | Self::EndedWatch | Self::ExpiredWatch | Self::LaggingWatch => {
                occasion == Occasion::WatchEvent
            }
            Self::Conflict => matches!(occasion, Occasion::Creation | Occasion::Update),
            Self::LostReply | Self::CutReply | Self::LateWrite => {
                !matches!(occasion, Occasion::Read | Occasion::WatchEvent)
            }
            Self::Throttled
            | Self::ServerError
            | Self::Reset
            | Self::Silence
            | Self::SlowRequest
            | Self::SlowReply => occasion != Occasion::WatchEvent,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Occasion {
    Read,
    Creation,
    Update,
    Deletion,
    WatchEvent,
}

impl Occasion {
    fn of(method: &Method) -> Self {
        match *method {
            Method::GET => Self::Read,
            Method::DELETE => Self::Deletion,
            Method::POST => Self::Creation,
            _ => Self::Update,
        }
    }

    fn one_in(self) -> usize {
        match self {
            // Few, and the ones that double or leak something when they are mishandled.
            Self::Creation | Self::Deletion => 2,
            Self::Update => 6,
            // Many, and a client backs off from a watch that keeps breaking.
            Self::Read | Self::WatchEvent => 12,
        }
    }
}

/// The same numbers for the same seed.
pub struct Dice(StdRng);

impl Dice {
    pub fn new(seed: u64) -> Self {
        Self(StdRng::seed_from_u64(seed))
    }

    /// A number from 1 to `most`.
    pub fn roll(&mut self, most: usize) -> usize {
        self.0.random_range(1..=most)
    }

    /// From one to `most` milliseconds.
    pub fn millis(&mut self, most: u64) -> Duration {
        Duration::from_millis(self.0.random_range(1..=most))
    }
}

/// Deals faults like cards, so that even a short run meets every kind.
pub(super) struct Dealer {
    seed: u64,
    kinds: Vec<Fault>,
    /// Each with dice of its own, so that timing does not change the order of its faults.
    decks: HashMap<Occasion, (Dice, Vec<Fault>)>,
    /// The collections in which something has been created since the faults were chosen.
    created_in: HashSet<String>,
    pub dice: Dice,
    pub dealt: BTreeMap<Fault, usize>,
}

impl Dealer {
    pub fn new(seed: u64) -> Self {
        Self {
            seed,
            kinds: Vec::new(),
            decks: HashMap::new(),
            created_in: HashSet::new(),
            dice: Dice::new(seed),
            dealt: BTreeMap::new(),
        }
    }

    pub fn play_with(&mut self, kinds: &[Fault]) {
        self.kinds = kinds.to_vec();
        self.created_in.clear();
    }

    /// The first creation of each kind always loses its reply: chance alone would often spare a kind.
    pub fn deal_request(&mut self, method: &Method, path: &str) -> Option<Fault> {
        let occasion = Occasion::of(method);
        if occasion == Occasion::Creation
            && self.kinds.contains(&Fault::LostReply)
            && self.created_in.insert(path.to_owned())
        {
            *self.dealt.entry(Fault::LostReply).or_default() += 1;
            return Some(Fault::LostReply);
        }
        self.deal(occasion)
    }

    pub fn deal(&mut self, occasion: Occasion) -> Option<Fault> {
        let new = || (Dice::new(self.seed << 3 | occasion as u64), Vec::new());
        let (dice, deck) = self.decks.entry(occasion).or_insert_with(new);
        if self.kinds.is_empty() || dice.roll(occasion.one_in()) > 1 {
            return None;
        }
        deck.retain(|kind| self.kinds.contains(kind));
        if deck.is_empty() {
            deck.extend(self.kinds.iter().filter(|kind| kind.strikes(occasion)));
            deck.shuffle(&mut dice.0);
        }
        let fault = deck.pop()?;
        if fault == Fault::Silence {
            self.kinds.retain(|kind| *kind != fault);
        }
        *self.dealt.entry(fault).or_default() += 1;
        Some(fault)
    }
}
