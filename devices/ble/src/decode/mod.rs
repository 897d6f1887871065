//! Turns Bluetooth LE bytes into named readings. Nothing here touches a radio, a clock or a file.
//!
//! - [`recognise`] tells cheaply, and without state, whether an [`Advertisement`] is of a known format.
//! - A [`Sensor`] decodes the advertisements of one peripheral, holding its key and what it has already heard.
//! - [`gatt`] decodes standard characteristics and names UUIDs.
//! - A [`Field`] is the layout of one value; the built-in formats and profiles share it.

mod advert;
mod advertisement;
mod field;
pub mod gatt;
mod memory;
mod number;
mod reading;
mod sensor;
#[cfg(test)]
mod tests;

pub use advertisement::{Advertisement, parse_company, parse_hex, parse_uuid, short_uuid, uuid16};
pub use field::{Endian, Field, FieldError, MAX_VALUE, Type};
pub use memory::Memory;
pub use reading::{DecodeError, Decoded, Event, Reading};
pub use sensor::{Heard, Identity, Key, KeyError, Sensor, recognise};
