//! From a GATT table to named readings.

use std::collections::{HashMap, HashSet};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{
    central::Connection,
    decode::{
        DecodeError, Decoded, Field, Type,
        gatt::{self, PresentationFormat, USER_DESCRIPTION},
        uuid16,
    },
    radio::{Characteristic, Error, Handle, Properties, Selector, Service, Table, brief_uuid},
};

const DEVICE_INFORMATION: Uuid = uuid16(0x180a);
/// Generic Access and Generic Attribute belong to the Bluetooth stack, not to the product.
const HOUSEKEEPING: [Uuid; 2] = [uuid16(0x1800), uuid16(0x1801)];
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

pub async fn survey(connection: &mut Connection) -> Result<Vec<Point>, Error> {
    let labels = read_labels(connection).await?;
    Ok(points(connection.table(), &labels))
}

/// Returns true if a service has no characteristics while some that were `known` are missing. That is how Windows
/// shows a discovery that failed, and it must not pass for new firmware.
pub fn is_incomplete(table: &Table, known: &[Point]) -> bool {
    let is_empty = |service: &Service| service.characteristics.is_empty() && !HOUSEKEEPING.contains(&service.uuid);
    table.services.iter().any(is_empty) && known.iter().any(|point| table.find(&point.selector).is_err())
}

/// The descriptors that name a value or give its format, but only where the UUID is not enough: each costs a round trip.
pub async fn read_labels(connection: &mut Connection) -> Result<HashMap<Handle, Vec<u8>>, Error> {
    let (table, mut labels) = (connection.table().clone(), HashMap::new());
    let (characteristics, givers) = offered(&table);
    for characteristic in characteristics {
        let is_shared = standard_readings(characteristic.uuid).iter().any(|(name, _)| givers[name] > 1);
        let wanted: &[Uuid] = match gatt::characteristic(characteristic.uuid) {
            None => &[USER_DESCRIPTION, gatt::PRESENTATION_FORMAT],
            Some(_) if is_shared => &[USER_DESCRIPTION],
            Some(_) => &[],
        };
        for uuid in wanted {
            let Some(descriptor) = characteristic.descriptor(*uuid) else { continue };
            match connection.read(descriptor.handle).await {
                Err(error) if error.is_refusal() => {}
                outcome => _ = labels.insert(descriptor.handle, outcome?),
            }
        }
    }
    Ok(labels)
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

fn standard_readings(uuid: Uuid) -> Vec<(&'static str, Option<&'static str>)> {
    gatt::characteristic(uuid).map(gatt::Characteristic::readings).unwrap_or_default()
}

/// The product's characteristics, and how many of them give each standard reading.
fn offered(table: &Table) -> (Vec<&Characteristic>, HashMap<&'static str, usize>) {
    let wanted = table.characteristics().filter(|characteristic| !HOUSEKEEPING.contains(&characteristic.service));
    let (characteristics, mut givers) = (wanted.take(MAX_POINTS).collect::<Vec<_>>(), HashMap::new());
    for (name, _) in characteristics.iter().flat_map(|characteristic| standard_readings(characteristic.uuid)) {
        *givers.entry(name).or_default() += 1;
    }
    (characteristics, givers)
}

/// A peripheral's words as a name that is safe in any tool or key.
pub fn slug(text: &str) -> Option<String> {
    let words: Vec<_> = text.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty()).collect();
    let slug = format!("{:.32}", words.join("_").to_ascii_lowercase());
    (!slug.is_empty()).then_some(slug)
}

fn unique(name: &str, taken: &mut HashSet<String>) -> String {
    let numbered = (1..).map(|number| format!("{name}_{number}"));
    let mut candidates = std::iter::once(name.to_owned()).chain(numbered);
    candidates.find(|candidate| taken.insert(candidate.clone())).expect("numbers do not run out")
}
