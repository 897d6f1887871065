//! A peripheral's GATT table: its services, their characteristics, and the descriptors of those.

use bmahs_ble_decode::{Selector, brief_uuid};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::Error;

/// A handle names an attribute for the life of one link. UUIDs cannot, since a table may repeat them.
pub type Handle = u16;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Table {
    pub services: Vec<Service>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Service {
    pub uuid: Uuid,
    pub handle: Handle,
    pub characteristics: Vec<Characteristic>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Characteristic {
    pub service: Uuid,
    pub uuid: Uuid,
    pub handle: Handle,
    pub properties: Properties,
    pub descriptors: Vec<Descriptor>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Descriptor {
    pub uuid: Uuid,
    pub handle: Handle,
}

/// These are the property bits of a characteristic's declaration (Core specification, volume 3, part G, 3.3.1.1).
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Properties(pub u8);

impl Table {
    pub fn characteristics(&self) -> impl Iterator<Item = &Characteristic> {
        self.services.iter().flat_map(|service| &service.characteristics)
    }

    /// Fails if there is no service. Every peripheral has some, so such a table is what a failed discovery left.
    pub(super) fn check_not_empty(&self) -> Result<(), Error> {
        if self.services.is_empty() { Err(Error::Lost) } else { Ok(()) }
    }

    /// Returns the one characteristic that is meant. A selector that fits several is refused, never guessed at.
    pub fn find(&self, selector: &Selector) -> Result<&Characteristic, Error> {
        let fitting = self.all_fitting(selector);
        let found = match selector.instance {
            Some(instance) => instance.checked_sub(1).and_then(|index| fitting.get(index)),
            None if fitting.len() > 1 => {
                let count = fitting.len();
                return Err(Error::NoSuchAttribute(format!(
                    "the peripheral has {count} characteristics {selector}: say which, from {selector}#1 to #{count}"
                )));
            }
            None => fitting.first(),
        };
        found.copied().ok_or_else(|| Error::NoSuchAttribute(format!("the peripheral has no characteristic {selector}")))
    }

    /// Returns the shortest selector that finds this characteristic.
    pub fn selector(&self, characteristic: &Characteristic) -> Selector {
        let plain = Selector::from(characteristic.uuid);
        let with_same_uuid = self.all_fitting(&plain);
        if with_same_uuid.len() <= 1 {
            return plain;
        }
        let index = with_same_uuid.iter().position(|other| other.handle == characteristic.handle);
        Selector { instance: index.map(|index| index + 1), ..plain }
    }

    /// Returns the characteristics with the selector's UUID and service, whichever instance it names.
    fn all_fitting(&self, selector: &Selector) -> Vec<&Characteristic> {
        self.characteristics().filter(|candidate| candidate.fits(selector)).collect()
    }
}

impl Service {
    /// Adds a characteristic that has no descriptors yet.
    pub(super) fn add_characteristic(&mut self, uuid: Uuid, handle: Handle, properties: Properties) {
        let descriptors = Vec::new();
        self.characteristics.push(Characteristic { service: self.uuid, uuid, handle, properties, descriptors });
    }
}

impl Characteristic {
    fn fits(&self, selector: &Selector) -> bool {
        selector.uuid == self.uuid && selector.service.is_none_or(|service| service == self.service)
    }

    pub fn descriptor(&self, uuid: Uuid) -> Option<&Descriptor> {
        self.descriptors.iter().find(|descriptor| descriptor.uuid == uuid)
    }

    pub fn require_descriptor(&self, uuid: Uuid) -> Result<&Descriptor, Error> {
        self.descriptor(uuid).ok_or_else(|| {
            let owner = brief_uuid(self.uuid);
            let wanted = brief_uuid(uuid);
            Error::NoSuchAttribute(format!("characteristic {owner} has no descriptor {wanted}"))
        })
    }
}

impl Properties {
    pub const READ: u8 = 0x02;
    pub const WRITE_WITHOUT_RESPONSE: u8 = 0x04;
    pub const WRITE: u8 = 0x08;
    pub const NOTIFY: u8 = 0x10;
    pub const INDICATE: u8 = 0x20;

    /// These are the names of the bits, from the lowest up, as BlueZ and BLEA write them.
    pub const NAMES: [&str; 8] = [
        "broadcast",
        "read",
        "write-without-response",
        "write",
        "notify",
        "indicate",
        "authenticated-signed-writes",
        "extended-properties",
    ];

    /// Sets the bits with these names, and passes over a name that stands for none.
    pub fn from_names(names: &[String]) -> Self {
        let mut bits = 0;
        for (position, known) in Self::NAMES.iter().enumerate() {
            if names.iter().any(|name| name == known) {
                bits |= 1 << position;
            }
        }
        Self(bits)
    }

    /// Returns true if at least one of `bits` is set.
    pub fn any(self, bits: u8) -> bool {
        self.0 & bits != 0
    }

    pub fn readable(self) -> bool {
        self.any(Self::READ)
    }

    pub fn writable(self) -> bool {
        self.any(Self::WRITE | Self::WRITE_WITHOUT_RESPONSE)
    }

    pub fn subscribable(self) -> bool {
        self.any(Self::NOTIFY | Self::INDICATE)
    }
}

#[cfg(test)]
mod tests {
    use bmahs_ble_decode::uuid16;

    use super::*;

    fn table() -> Table {
        let service = |uuid, handle: Handle, count| Service {
            uuid: uuid16(uuid),
            handle,
            characteristics: (1..=count)
                .map(|offset| Characteristic {
                    service: uuid16(uuid),
                    uuid: uuid16(0x2a6e),
                    handle: handle + offset,
                    properties: Properties(Properties::READ),
                    descriptors: Vec::new(),
                })
                .collect(),
        };
        Table { services: vec![service(0x181a, 10, 2), service(0x1809, 20, 1)] }
    }

    #[test]
    fn a_repeated_uuid_is_never_guessed_at() {
        let table = table();
        let find = |text: &str| table.find(&text.parse().unwrap()).map(|found| found.handle);
        assert!(find("2a6e").unwrap_err().to_string().contains("2a6e#1 to #3"));
        assert!(find("181a/2a6e").is_err());
        assert_eq!(find("181a/2A6E#2"), Ok(12));
        assert_eq!(find("1809/2a6e"), Ok(21));
        assert!(find("2a6e#4").is_err());
        assert!("2a6e#0".parse::<Selector>().is_err());
    }

    #[test]
    fn every_characteristic_has_a_selector_that_finds_it() {
        let table = table();
        for characteristic in table.characteristics() {
            let text = table.selector(characteristic).to_string();
            assert_eq!(table.find(&text.parse().unwrap()), Ok(characteristic));
        }
    }
}
