//! Translates a proxy's GATT tables and error codes.

use uuid::Uuid;

use super::{advertisements::uuid32, messages::GattService};
use crate::radio::{Characteristic, Descriptor, Error, Handle, Properties, Service, Table};

/// This is several times what the largest peripherals have.
const MAX_ATTRIBUTES: usize = 2048;
pub const NOT_CONNECTED: i32 = -1;
pub const INVALID_HANDLE: i32 = 1;

/// A table comes in several messages.
#[derive(Default)]
pub struct PartialTable {
    table: Table,
    attributes: usize,
}

impl PartialTable {
    /// Adds services. Returns `None` if one is malformed, or the table has become too large.
    pub fn add(&mut self, services: Vec<GattService>) -> Option<()> {
        for given in services {
            let (service, handle) = self.attribute(&given.uuid, given.short_uuid, given.handle)?;
            let mut characteristics = Vec::new();
            for given in given.characteristics {
                let mut descriptors = Vec::new();
                for given in given.descriptors {
                    let (uuid, handle) = self.attribute(&given.uuid, given.short_uuid, given.handle)?;
                    descriptors.push(Descriptor { uuid, handle });
                }
                let (uuid, handle) = self.attribute(&given.uuid, given.short_uuid, given.handle)?;
                let properties = Properties(given.properties as u8);
                characteristics.push(Characteristic { service, uuid, handle, properties, descriptors });
            }
            self.table.services.push(Service { uuid: service, handle, characteristics });
        }
        Some(())
    }

    pub fn finish(self) -> Table {
        self.table
    }

    fn attribute(&mut self, halves: &[u64], short: u32, handle: u32) -> Option<(Uuid, Handle)> {
        self.attributes += 1;
        let uuid = match *halves {
            _ if self.attributes > MAX_ATTRIBUTES => return None,
            [high, low] => Uuid::from_u64_pair(high, low),
            [] => uuid32(short),
            _ => return None,
        };
        Some((uuid, handle.try_into().ok()?))
    }
}

/// Classifies the failure of a request. Only a code that the peripheral gave shows that the request had no effect.
pub fn request_error(code: i32) -> Error {
    let reason = match code {
        NOT_CONNECTED => return Error::Lost,
        INVALID_HANDLE => "invalid handle",
        0x02 => "read not permitted",
        0x03 => "write not permitted",
        0x06 => "request not supported",
        0x08 => "not authorized",
        0x0d => "invalid length",
        0x13 => "value not allowed",
        0x04..=0x12 | 0xfc..=0xff => "error",
        // A peripheral's own codes begin at 0x80, but so do those of the proxy's stack, and the two look alike.
        _ => return Error::Failed(format!("the proxy reports error {code}")),
    };
    Error::from_att(code as u8, format!("{reason} (ATT code {code:#04x})"))
}

/// Explains why a proxy did not connect.
pub fn connect_error(code: i32) -> Error {
    match code {
        0 => Error::Failed("the proxy did not connect, most likely because it has no free slot".into()),
        _ => Error::Failed(format!("the proxy could not connect to the peripheral (error {code:#04x})")),
    }
}
