//! Turns Bluetooth LE bytes into named readings. Nothing here touches a radio, a clock or a file.
//!
//! - [`recognise`] tells cheaply, and without state, whether an [`Advertisement`] is of a known format.
//! - A [`Sensor`] decodes the advertisements of one peripheral, holding its key and what it has already heard.
//! - [`gatt`] decodes standard characteristics and names UUIDs.
//! - A [`Field`] is the layout of one value; the built-in formats and profiles share it.
//! - [`profile`] reads the files that describe other peripherals, and tells which peripherals each is for.

mod address;
mod advert;
mod advertisement;
mod field;
pub mod gatt;
mod identity;
mod key;
mod key_trust;
mod memory;
mod number;
pub mod profile;
mod reading;
mod selector;
mod sensor;
#[cfg(test)]
mod tests;
pub mod yaml;

pub use address::{Address, AddressError};
pub use advertisement::{Advertisement, parse_company, parse_hex, parse_uuid, short_uuid, uuid16};
pub use field::{Endian, Field, FieldError, MAX_VALUE, Type};
pub use identity::Identity;
pub use key::{Key, KeyError};
pub use memory::Memory;
pub use reading::{DecodeError, Decoded, Event, PACKET_ID, Reading};
pub use selector::{Selector, brief_uuid, read_uuid};
pub use sensor::{Sensor, SensorReport, recognise};
