//! From a GATT table to named readings.

use std::collections::{HashMap, HashSet};

use bmahs_ble_decode::{
    DecodeError, Decoded, Field, Selector, Type, brief_uuid,
    gatt::{self, PresentationFormat, USER_DESCRIPTION},
    uuid16,
};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{
    radio::{Characteristic, Handle, Properties, Table},
    text::slug,
};

const DEVICE_INFORMATION: Uuid = uuid16(0x180a);
/// Generic Access and Generic Attribute belong to the Bluetooth stack, not to the product.
pub(crate) const HOUSEKEEPING: [Uuid; 2] = [uuid16(0x1800), uuid16(0x1801)];
const MAX_POINTS: usize = 64;

/// A characteristic, with what its UUID and descriptors say about it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Point {
    pub selector: Selector,
    pub properties: Properties,
    /// Unique within the peripheral.
    pub name: String,
    /// It says what the peripheral is, and not what it measures.
    pub about: bool,
    /// The bytes of its Presentation Format.
    format: Option<Vec<u8>>,
    /// Readings that another characteristic gives too, and what they are called here.
    renamed: HashMap<String, String>,
}

/// `labels` has the values of descriptors.
pub fn points(table: &Table, labels: &HashMap<Handle, Vec<u8>>) -> Vec<Point> {
    let (characteristics, givers) = offered(table);
    // A custom characteristic may not take the name of a standard reading.
    let mut taken: HashSet<_> = givers.keys().map(|name| name.to_string()).collect();
    let mut points = Vec::new();
    for characteristic in characteristics {
        let standard = gatt::characteristic(characteristic.uuid).is_some();
        let readings = standard_readings(characteristic.uuid).into_iter();
        let shared: Vec<_> = readings.map(|(name, _)| name).filter(|name| givers[name] > 1).collect();
        let descriptor = |uuid| labels.get(&characteristic.descriptor(uuid)?.handle);
        let label = descriptor(USER_DESCRIPTION).and_then(|text| slug(&String::from_utf8_lossy(text)));
        let format = descriptor(gatt::PRESENTATION_FORMAT).filter(|_| !standard).cloned();
        let mut rename = |reading: &str| match &label {
            Some(label) if label.contains(reading) => unique(label, &mut taken),
            Some(label) => unique(&format!("{reading}_{label}"), &mut taken),
            None => unique(reading, &mut taken),
        };
        let renamed = shared.into_iter().map(|reading| (reading.to_owned(), rename(reading))).collect();
        let name = label.filter(|_| !standard).or_else(|| slug(gatt::name(characteristic.uuid)?));
        let name = name.unwrap_or_else(|| format!("value_{:.8}", brief_uuid(characteristic.uuid)));
        // A standard one needs a name only for its write operation, and must leave the plain one to its readings.
        let name = unique(&if standard { format!("{name}_value") } else { name }, &mut taken);
        points.push(Point {
            selector: table.selector(characteristic),
            properties: characteristic.properties,
            name,
            about: characteristic.service == DEVICE_INFORMATION,
            format: format.filter(|format| PresentationFormat::parse(format).is_ok()),
            renamed,
        });
    }
    points
}

impl Point {
    /// Whether its value means something to us, and is not just bytes.
    pub fn is_understood(&self) -> bool {
        self.is_standard() || self.format.is_some()
    }

    /// How it is written; and read, unless it is standard.
    pub fn field(&self) -> Field {
        let format = self.format.as_deref().and_then(|format| PresentationFormat::parse(format).ok());
        let field = format.map_or(Field::new("", 0, Type::Hex, ""), |format| format.field().clone());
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

    /// The name and unit of each reading that it can give.
    pub fn readings(&self) -> Vec<(String, Option<String>)> {
        if !self.is_standard() {
            return vec![(self.name.clone(), self.field().unit.map(Into::into))];
        }
        let named = |name: &str| self.renamed.get(name).map_or(name, String::as_str).to_owned();
        standard_readings(self.selector.uuid)
            .into_iter()
            .map(|(name, unit)| (named(name), unit.map(Into::into)))
            .collect()
    }

    pub fn is_standard(&self) -> bool {
        gatt::characteristic(self.selector.uuid).is_some()
    }
}

pub(crate) fn standard_readings(uuid: Uuid) -> Vec<(&'static str, Option<&'static str>)> {
    gatt::characteristic(uuid).map(gatt::Characteristic::readings).unwrap_or_default()
}

/// The product's characteristics, and how many of them give each standard reading.
pub(crate) fn offered(table: &Table) -> (Vec<&Characteristic>, HashMap<&'static str, usize>) {
    let wanted = table.characteristics().filter(|characteristic| !HOUSEKEEPING.contains(&characteristic.service));
    let (characteristics, mut givers) = (wanted.take(MAX_POINTS).collect::<Vec<_>>(), HashMap::new());
    for (name, _) in characteristics.iter().flat_map(|characteristic| standard_readings(characteristic.uuid)) {
        *givers.entry(name).or_default() += 1;
    }
    (characteristics, givers)
}

fn unique(name: &str, taken: &mut HashSet<String>) -> String {
    let numbered = (1..).map(|number| format!("{name}_{number}"));
    let mut candidates = std::iter::once(name.to_owned()).chain(numbered);
    candidates.find(|candidate| taken.insert(candidate.clone())).expect("numbers do not run out")
}
