//! The single demands that make up a rule, and what has been seen of each.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
use serde::Serialize;

/// A point keeps at most this many different faults, and as many reasons for being untested.
const MAX_REASONS: usize = 8;

#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Point {
    pub rule: u8,
    pub level: Level,
    pub name: &'static str,
    /// The demand is worded as an instruction, so that it also says how to fix a fault.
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
            false => return Err($crate::point::NotPassed::Fault(format!($($fault)*))),
        }
    };
}

pub(crate) use {ensure, points};

/// The result of judging a point, or of a step that a point needs. `Ok` means that the device was seen to comply.
pub type CheckResult<T = ()> = Result<T, NotPassed>;

/// The reason why a point did not pass.
#[derive(Clone, Debug)]
pub enum NotPassed {
    /// The device did this wrong.
    Fault(String),
    /// The point could not be observed, for this reason.
    Untested(String),
    /// The point does not apply, for this reason.
    NotApplicable(String),
}

/// One line or datagram as it was on the wire, or a note of what happened to a stream. Secrets are still in it.
#[derive(Clone, Debug)]
pub struct TranscriptLine {
    pub is_sent: bool,
    pub text: Arc<str>,
}

/// All that a run has seen of each point.
#[derive(Default)]
pub struct Observations(Mutex<HashMap<&'static Point, PointObservations>>);

#[derive(Default)]
pub struct PointObservations {
    pub has_passed: bool,
    pub faults: Vec<String>,
    pub why_untested: Vec<String>,
    pub why_not_applicable: Option<String>,
    /// This is the transcript of the first fault, or else of the first judgement that had one.
    pub transcript: Vec<TranscriptLine>,
}

impl NotPassed {
    pub fn fault(fault: impl Into<String>) -> Self {
        Self::Fault(fault.into())
    }

    pub fn untested(why: impl Into<String>) -> Self {
        Self::Untested(why.into())
    }

    pub fn not_applicable(why: impl Into<String>) -> Self {
        Self::NotApplicable(why.into())
    }

    /// Turns a fault into a reason to skip, for a point that only depends on the step that went wrong.
    pub fn into_skip(self) -> Self {
        match self {
            Self::Fault(fault) => Self::Untested(format!("An earlier step failed: {fault}")),
            other => other,
        }
    }
}

/// Lets `?` pass on the error of a result that is only borrowed.
impl From<&NotPassed> for NotPassed {
    fn from(why: &NotPassed) -> Self {
        why.clone()
    }
}

impl TranscriptLine {
    pub fn sent(text: &str) -> Self {
        Self { is_sent: true, text: text.into() }
    }

    pub fn received(text: &str) -> Self {
        Self { is_sent: false, text: text.into() }
    }
}

impl Observations {
    /// Records a judgement of `point`, and returns true if it passed this time.
    ///
    /// A point may be judged many times, and its worst result counts.
    pub fn judge(
        &self,
        point: &'static Point,
        transcript: &[TranscriptLine],
        judgement: impl FnOnce() -> CheckResult,
    ) -> bool {
        let result = judgement();
        let has_passed = result.is_ok();
        let is_fault = matches!(result, Err(NotPassed::Fault(_)));
        let mut points = self.0.lock();
        let observed = points.entry(point).or_default();
        if observed.faults.is_empty() && (is_fault || observed.transcript.is_empty()) {
            observed.transcript = transcript.to_vec();
        }
        match result {
            Ok(()) => observed.has_passed = true,
            Err(NotPassed::Fault(fault)) => add_reason(&mut observed.faults, fault),
            Err(NotPassed::Untested(why)) => add_reason(&mut observed.why_untested, why),
            Err(NotPassed::NotApplicable(why)) => observed.why_not_applicable = Some(why),
        }
        has_passed
    }

    pub fn pass(&self, point: &'static Point, transcript: &[TranscriptLine]) {
        self.judge(point, transcript, || Ok(()));
    }

    pub fn fault(&self, point: &'static Point, transcript: &[TranscriptLine], fault: impl Into<String>) {
        self.judge(point, transcript, || Err(NotPassed::fault(fault)));
    }

    /// Records why `points` are not judged. One that is known not to apply stays so.
    pub fn skip(&self, points: &[&'static Point], why: NotPassed) {
        let why = why.into_skip();
        for point in points {
            let may_apply = self.0.lock().get(point).is_none_or(|observed| observed.why_not_applicable.is_none());
            if may_apply {
                self.judge(point, &[], || Err(why.clone()));
            }
        }
    }

    /// Skips `points` if a step that they need has failed.
    pub fn skip_on_error<T>(&self, points: &[&'static Point], step: CheckResult<T>) {
        self.require(points, step);
    }

    /// Returns the value of a step that `points` need. If the step has failed, it skips them and returns `None`.
    pub fn require<T>(&self, points: &[&'static Point], step: CheckResult<T>) -> Option<T> {
        match step {
            Ok(value) => Some(value),
            Err(why) => {
                self.skip(points, why);
                None
            }
        }
    }

    pub fn take(&self, point: &'static Point) -> PointObservations {
        self.0.lock().remove(point).unwrap_or_default()
    }
}

fn add_reason(reasons: &mut Vec<String>, reason: String) {
    if reasons.len() < MAX_REASONS && !reasons.contains(&reason) {
        reasons.push(reason);
    }
}
