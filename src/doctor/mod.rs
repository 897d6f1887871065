//! Why a device cannot be seen: this machine's settings, networks and radio, and what answers on them.

mod devices;
mod finding;
mod mdns;
mod network;
mod remedy;
mod rules;
mod settings;

#[cfg(feature = "ble")]
pub mod bluetooth;

pub use devices::{found, statics};
pub use finding::{Finding, Report, Status, Topic};
pub use network::{interfaces, listen};
pub use remedy::Cause;
pub use rules::unmatched;
pub use settings::{in_force, set_aside, state};
