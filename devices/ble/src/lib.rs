//! Bluetooth LE peripherals as BMAHS devices.
//!
//! ```text
//! radio (real or simulated)     > central (scanner, links, guard) > fleet (who is a device; the store) > Roster
//!                                                                     |
//!                                                    device (decoders, profile, readings), adapter
//! ```
//!
//! A [`Bridge`] ties these together, and is the [`Provider`](bmahs_device::Provider) that a gateway starts.

mod bridge;
mod central;
mod clock;
mod device;
mod fleet;
mod folder;
mod history;
mod meaning;
mod point;
mod record;
mod settings;
mod store;
mod text;

pub mod adapter;
pub mod authoring;
pub mod blea;
pub mod evidence;
pub mod guard;
pub mod payload;
pub mod problem;
pub mod profile;
pub mod radio;
pub mod replay;
pub mod wanted;
pub mod workflow;

pub use bridge::Bridge;
pub use clock::Time;
pub use settings::{PeripheralSettings, Settings};

/// The id of the device that stands for the adapter.
pub const ADAPTER_ID: &str = "ble";
/// The `source` of every device from here.
pub const SOURCE: &str = "ble";
