//! Tools for exploring Bluetooth LE peripherals, for the command line and for a model alike.
//!
//! - [`adapter`] is the device `ble`, whose operations are the tools. A bridge is given it as a [`Workbench`].
//! - [`evidence`] reads, writes and compares captures, and [`replay`] is a radio that plays one.
//! - [`workflow`] runs a file of steps on a peripheral or on a capture.
//! - [`authoring`] sketches a profile, and tries one on a capture.
//! - [`results`] are what a peripheral or a capture answers, and [`blea`] writes them as JSON.

mod meaning;

pub mod adapter;
pub mod authoring;
pub mod blea;
pub mod evidence;
pub mod payload;
pub mod problem;
pub mod replay;
pub mod results;
pub mod wanted;
pub mod workflow;

pub use adapter::Workbench;
