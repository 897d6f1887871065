//! Bluetooth LE peripherals as BMAHS devices.
//!
//! ```text
//! radio (real or simulated) > station (one for each radio) > central (queues, guard, who hears what)
//!     > fleet (who is a device; the store) > device (decoders, profile, readings) > Roster
//! ```
//!
//! A [`Bridge`] ties these together, and is the [`Provider`](bmahs_source::Provider) that a gateway starts.
//! The modules `central`, `fleet` and `device` are public so that an [`AdapterDevice`] can work through them.

mod bonds;
mod bridge;
mod pacing;
mod past;
mod settings;
mod station;

pub mod central;
pub mod characteristic;
pub mod device;
pub mod fleet;
pub mod folder;
pub mod guard;
pub mod profile;
pub mod radio;
pub mod record;
pub mod store;
pub mod text;

use bmahs_source::clock;
pub use bonds::BondStore;
pub use bridge::{AdapterDevice, Bridge};
pub use clock::Time;
pub use past::SimulatedPast;
pub use settings::{PeripheralSettings, Settings};

/// The id of the device that stands for the adapter.
pub const ADAPTER_ID: &str = "ble";
/// The `source` of every device from here.
pub const SOURCE: &str = "ble";
