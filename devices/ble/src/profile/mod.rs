//! Profiles at work: which are in force, and the running of their steps and scripts on a link.
//!
//! The format of their files is in [`bmahs_ble_decode::profile`].

mod dialogue;
mod drafts;
mod library;
mod load;
mod script;
mod steps;

use bmahs_ble_decode::Reading;
use bmahs_protocol::Fields;

pub use drafts::DraftError;
pub use library::{Places, Profiles};
pub use load::{load, parse};
pub(crate) use script::Invocation;
pub(crate) use steps::run_steps;

/// What an operation of a profile gave.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Output {
    pub results: Fields,
    /// To be remembered as the device's readings.
    pub readings: Vec<Reading>,
    /// Whether the peripheral answered after the last write; none if nothing was written.
    pub confirmed: Option<bool>,
}
