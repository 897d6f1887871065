//! The single demands that make up a rule, and what has been seen of each.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
use serde::Serialize;

/// How many different faults or gaps of one point are kept.
const MAX_NOTES: usize = 8;

#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Point {
    pub rule: u8,
    pub level: Level,
    pub name: &'static str,
    /// An instruction, so that it also says how to fix a fault.
    pub demand: &'static str,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Must,
    Should,
}

/// Declares each point as a constant, and all of them as `POINTS`.
macro_rules! points {
    ($($rule:literal $level:ident $name:ident $demand:literal)*) => {
        $(pub(super) const $name: &$crate::point::Point = &$crate::point::Point {
            rule: $rule,
            level: $crate::point::Level::$level,
            name: stringify!($name),
            demand: $demand,
        };)*
        pub(super) const POINTS: &[&$crate::point::Point] = &[$($name),*];
    };
}

/// Ends a judgement with a fault unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($fault:tt)*) => {
        match $condition {
            true => {}
            false => return Err($crate::point::Miss::Broken(format!($($fault)*))),
        }
    };
}

pub(crate) use {ensure, points};

/// `Ok` means that the device was seen to comply.
pub type Judged<T = ()> = Result<T, Miss>;

#[derive(Clone, Debug)]
pub enum Miss {
    /// What the device did wrong.
    Broken(String),
    /// Why it could not be observed.
    Unseen(String),
    /// Why it does not apply.
    Exempt(String),
}

/// One line or datagram as it was on the wire, or a note of what happened to a stream. Secrets are still in it.
#[derive(Clone, Debug)]
pub struct Said {
    pub is_ours: bool,
    pub text: Arc<str>,
}

#[derive(Default)]
pub struct Ledger(Mutex<HashMap<&'static Point, Entry>>);

#[derive(Default)]
pub struct Entry {
    pub has_held: bool,
    pub faults: Vec<String>,
    pub gaps: Vec<String>,
    pub exemption: Option<String>,
    /// Of the first fault, or else of the first judgement.
    pub evidence: Vec<Said>,
}

impl Miss {
    pub fn broken(fault: impl Into<String>) -> Self {
        Self::Broken(fault.into())
    }

    pub fn unseen(why: impl Into<String>) -> Self {
        Self::Unseen(why.into())
    }

    pub fn exempt(why: impl Into<String>) -> Self {
        Self::Exempt(why.into())
    }

    /// For the points that only depend on what went wrong.
    pub fn excused(self) -> Self {
        match self {
            Self::Broken(fault) => Self::Unseen(format!("An earlier step failed: {fault}")),
            other => other,
        }
    }
}

impl Said {
    pub fn sent(text: &str) -> Self {
        Self { is_ours: true, text: text.into() }
    }

    pub fn received(text: &str) -> Self {
        Self { is_ours: false, text: text.into() }
    }
}

impl Ledger {
    /// A point may be judged many times, and its worst result counts. Says whether it held this time.
    pub fn judge(&self, point: &'static Point, evidence: &[Said], judgement: impl FnOnce() -> Judged) -> bool {
        let judged = judgement();
        let mut entries = self.0.lock();
        let entry = entries.entry(point).or_default();
        if entry.faults.is_empty() && (entry.evidence.is_empty() || matches!(judged, Err(Miss::Broken(_)))) {
            entry.evidence = evidence.to_vec();
        }
        let (notes, note) = match judged {
            Ok(()) => {
                entry.has_held = true;
                return true;
            }
            Err(Miss::Exempt(why)) => {
                entry.exemption = Some(why);
                return false;
            }
            Err(Miss::Broken(fault)) => (&mut entry.faults, fault),
            Err(Miss::Unseen(why)) => (&mut entry.gaps, why),
        };
        if notes.len() < MAX_NOTES && !notes.contains(&note) {
            notes.push(note);
        }
        false
    }

    pub fn pass(&self, point: &'static Point, evidence: &[Said]) {
        self.judge(point, evidence, || Ok(()));
    }

    pub fn fault(&self, point: &'static Point, evidence: &[Said], fault: impl Into<String>) {
        self.judge(point, evidence, || Err(Miss::broken(fault)));
    }

    /// Records why `points` are not judged. One that is known not to apply stays so.
    pub fn skip(&self, points: &[&'static Point], why: Miss) {
        let why = why.excused();
        for point in points {
            if self.0.lock().get(point).is_none_or(|entry| entry.exemption.is_none()) {
                self.judge(point, &[], || Err(why.clone()));
            }
        }
    }

    /// Passes on what `points` need, or skips them.
    pub fn given<T>(&self, points: &[&'static Point], needed: Judged<T>) -> Option<T> {
        needed.map_err(|why| self.skip(points, why)).ok()
    }

    pub fn take(&self, point: &'static Point) -> Entry {
        self.0.lock().remove(point).unwrap_or_default()
    }
}
