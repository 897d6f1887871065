//! Gives names to the characteristics of a GATT table, and to the readings that they hold.

use std::collections::{HashMap, HashSet};

use bmahs_ble_decode::{
    DecodeError, Decoded, Field, Selector, Type, brief_uuid,
    gatt::{self, PRESENTATION_FORMAT, PresentationFormat, USER_DESCRIPTION},
    uuid16,
};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{
    radio::{Characteristic, Handle, Properties, Table},
    text::slug,
};

const GENERIC_ACCESS: Uuid = uuid16(0x1800);
const GENERIC_ATTRIBUTE: Uuid = uuid16(0x1801);
const DEVICE_INFORMATION: Uuid = uuid16(0x180a);
/// These services belong to the Bluetooth stack, and not to the product.
pub(crate) const STACK_SERVICES: [Uuid; 2] = [GENERIC_ACCESS, GENERIC_ATTRIBUTE];
const MAX_CHARACTERISTICS: usize = 64;

/// A characteristic, with what its UUID and descriptors say about it. Its fields are part of the store's format.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NamedCharacteristic {
    pub selector: Selector,
    pub properties: Properties,
    /// No other characteristic of the peripheral has this name.
    pub name: String,
    /// It says what the peripheral is, and not what it measures.
    #[serde(rename = "about")]
    pub is_device_info: bool,
    /// These are the bytes of its Presentation Format descriptor.
    format: Option<Vec<u8>>,
    /// This maps each reading that another characteristic gives too, to what it is called here.
    renamed: HashMap<String, String>,
}

/// The characteristics that belong to the product, and not to its Bluetooth stack.
pub(crate) struct ProductCharacteristics<'a> {
    pub characteristics: Vec<&'a Characteristic>,
    /// This counts how many of them give each standard reading.
    reading_counts: HashMap<&'static str, usize>,
}

/// Names the product's characteristics. `descriptors` has the values of the descriptors that were read.
pub fn name_characteristics(table: &Table, descriptors: &HashMap<Handle, Vec<u8>>) -> Vec<NamedCharacteristic> {
    let product = ProductCharacteristics::of(table);
    // A custom characteristic may not take the name of a standard reading.
    let mut taken: HashSet<String> = product.reading_counts.keys().map(|name| name.to_string()).collect();
    let mut named = Vec::new();
    for characteristic in &product.characteristics {
        let descriptor = |uuid| descriptors.get(&characteristic.descriptor(uuid)?.handle);
        let label = descriptor(USER_DESCRIPTION).and_then(|text| slug(&String::from_utf8_lossy(text)));

        let mut renamed = HashMap::new();
        for reading in product.shared_readings(characteristic.uuid) {
            let name = labelled_reading_name(reading, label.as_deref());
            renamed.insert(reading.to_owned(), take_unique_name(&name, &mut taken));
        }

        let is_standard = gatt::characteristic(characteristic.uuid).is_some();
        let name = if is_standard {
            // It needs a name only for its write operation, and must leave the plain one to its readings.
            format!("{}_value", name_by_uuid(characteristic.uuid))
        } else {
            label.unwrap_or_else(|| name_by_uuid(characteristic.uuid))
        };
        let format = match descriptor(PRESENTATION_FORMAT) {
            Some(bytes) if !is_standard && PresentationFormat::parse(bytes).is_ok() => Some(bytes.clone()),
            _ => None,
        };
        named.push(NamedCharacteristic {
            selector: table.selector(characteristic),
            properties: characteristic.properties,
            name: take_unique_name(&name, &mut taken),
            is_device_info: characteristic.service == DEVICE_INFORMATION,
            format,
            renamed,
        });
    }
    named
}

impl NamedCharacteristic {
    pub fn is_standard(&self) -> bool {
        gatt::characteristic(self.selector.uuid).is_some()
    }

    /// Returns true if its value means something to us, and is not just bytes.
    pub fn is_understood(&self) -> bool {
        self.is_standard() || self.format.is_some()
    }

    /// Returns the layout by which it is written. Unless it is standard, it is read by that too.
    pub fn field(&self) -> Field {
        let field = match self.format.as_deref().map(PresentationFormat::parse) {
            Some(Ok(format)) => format.field().clone(),
            _ => Field::new("", 0, Type::Hex, ""),
        };
        Field { name: self.name.clone().into(), ..field }
    }

    pub fn decode(&self, value: &[u8]) -> Result<Decoded, DecodeError> {
        if !self.is_standard() {
            return Decoded::from_fields(&[self.field()], value);
        }
        let mut decoded = gatt::decode(self.selector.uuid, value, None)?;
        for reading in &mut decoded.readings {
            if let Some(name) = self.renamed.get(&*reading.name) {
                reading.name = name.clone().into();
            }
        }
        Ok(decoded)
    }

    /// Returns the name and unit of each reading that it can give.
    pub fn readings(&self) -> Vec<(String, Option<String>)> {
        if !self.is_standard() {
            return vec![(self.name.clone(), self.field().unit.map(Into::into))];
        }
        let mut readings = Vec::new();
        for (name, unit) in standard_readings(self.selector.uuid) {
            let name = self.renamed.get(name).map_or(name, String::as_str);
            readings.push((name.to_owned(), unit.map(str::to_owned)));
        }
        readings
    }

    /// Returns the name and unit of its first reading. Only that one is certain, since the rest depend on its flags.
    pub(crate) fn main_reading(&self) -> Option<(String, Option<String>)> {
        self.readings().into_iter().next()
    }
}

impl<'a> ProductCharacteristics<'a> {
    pub fn of(table: &'a Table) -> Self {
        let own = table.characteristics().filter(|characteristic| !STACK_SERVICES.contains(&characteristic.service));
        let characteristics: Vec<_> = own.take(MAX_CHARACTERISTICS).collect();
        let mut reading_counts = HashMap::new();
        for characteristic in &characteristics {
            for (name, _) in standard_readings(characteristic.uuid) {
                *reading_counts.entry(name).or_default() += 1;
            }
        }
        Self { characteristics, reading_counts }
    }

    /// Returns the readings of one of these characteristics that another gives too.
    pub fn shared_readings(&self, uuid: Uuid) -> Vec<&'static str> {
        let names = standard_readings(uuid).into_iter().map(|(name, _)| name);
        names.filter(|name| self.reading_counts[name] > 1).collect()
    }
}

fn standard_readings(uuid: Uuid) -> Vec<(&'static str, Option<&'static str>)> {
    gatt::characteristic(uuid).map(gatt::Characteristic::readings).unwrap_or_default()
}

/// Returns a name that tells a reading from its namesakes by the label of its characteristic.
fn labelled_reading_name(reading: &str, label: Option<&str>) -> String {
    match label {
        Some(label) if label.contains(reading) => label.to_owned(),
        Some(label) => format!("{reading}_{label}"),
        None => reading.to_owned(),
    }
}

fn name_by_uuid(uuid: Uuid) -> String {
    gatt::name(uuid).and_then(slug).unwrap_or_else(|| format!("value_{:.8}", brief_uuid(uuid)))
}

/// Returns the name, with a number after it if it is taken, and marks the result as taken.
fn take_unique_name(name: &str, taken: &mut HashSet<String>) -> String {
    let mut candidate = name.to_owned();
    let mut number = 0;
    while taken.contains(&candidate) {
        number += 1;
        candidate = format!("{name}_{number}");
    }
    taken.insert(candidate.clone());
    candidate
}
