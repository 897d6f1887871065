//! Tools for exploring Bluetooth LE peripherals, for the command line and for a model alike.
//!
//! - [`Workbench`] gives a bridge the device `ble`, whose operations are the tools.
//! - [`evidence`] reads, writes and compares captures, and [`replay`] is a radio that plays one.
//! - [`workflow`] runs a file of steps on a peripheral or on a capture.
//! - [`authoring`] sketches a profile, and tries one on a capture.
//! - [`results`] are what a peripheral, a capture or a workflow gives, and [`blea`] writes them as JSON.
//! - [`decode_lines()`] is the command `ble decode`.

mod adapter;
mod decode;
mod decode_lines;

pub mod authoring;
pub mod blea;
pub mod evidence;
pub mod payload;
pub mod problem;
pub mod replay;
pub mod results;
pub mod selector;
pub mod workflow;

pub use adapter::Workbench;
pub use decode_lines::{MAX_LINE, decode_lines};
