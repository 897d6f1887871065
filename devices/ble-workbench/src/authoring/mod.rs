//! Help in writing a profile: its first version, and a trial of it on a capture.

mod check;
mod sketch;

pub use check::{Finding, Verdict, check};
pub use sketch::sketch;
