//! Profiles at work: which are in force, and the running of their steps and scripts on a link.
//!
//! The format of their files is in [`bmahs_ble_decode::profile`].

mod command;
mod dialogue;
mod drafts;
mod library;
mod load;
mod paths;
mod script;
mod shipped;
mod steps;

use bmahs_ble_decode::Reading;
use bmahs_protocol::Fields;

pub(crate) use command::PreparedCommand;
pub use drafts::DraftError;
pub use library::Profiles;
pub use load::{load, parse};
pub use paths::ProfilePaths;
pub(crate) use script::ScriptInputs;

/// What an operation of a profile gave.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct CommandOutput {
    pub results: Fields,
    /// These are to be remembered as the device's readings.
    pub readings: Vec<Reading>,
    /// This says whether the peripheral answered after the last write. It is `None` if nothing was written.
    pub confirmed: Option<bool>,
}

impl CommandOutput {
    /// Notes that the peripheral has sent something, which confirms the last write if there was one.
    fn note_answer(&mut self) {
        if self.confirmed.is_some() {
            self.confirmed = Some(true);
        }
    }
}
