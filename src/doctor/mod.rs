//! Finds out why a device cannot be seen, from this machine's settings, networks and radio, and what answers on them.

#[cfg(feature = "ble")]
pub mod bluetooth;
pub mod devices;
mod finding;
pub mod interfaces;
mod mdns;
pub mod multicast;
mod remedy;
pub mod rules;
pub mod settings;

pub use finding::{DoctorReport, Finding, Severity, Topic};
pub use remedy::Cause;
