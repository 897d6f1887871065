//! What a capture holds. Every UUID in it has its one canonical spelling.

use std::{
    collections::BTreeMap,
    fs::File,
    io::BufReader,
    path::{Path, PathBuf},
};

use bmahs_ble::radio::Sighting;
use bmahs_ble_decode::{Address, Advertisement, parse_company, parse_uuid};
use serde::{Deserialize, Deserializer, de::Error};

use super::{
    canonical,
    files::unusable_file,
    read::{self, EncodedBytes},
    redact::PLACEHOLDER_ADDRESS,
};
use crate::{
    problem::Problem,
    results::{self, Advertiser, RecordedNotification},
};

/// A capture is what one evidence file holds.
#[derive(Debug, Default)]
pub struct Capture {
    pub path: PathBuf,
    pub id: String,
    pub status: String,
    pub device: Device,
    /// This is `None` if the capture ended before the GATT table was read.
    pub(crate) services: Option<Vec<Attribute>>,
    pub reads: Vec<Read>,
    pub notifications: Vec<RecordedNotification>,
    pub(crate) errors: Vec<RecordedError>,
    pub(crate) subscriptions: Vec<Subscribed>,
    pub(crate) cleanup: Option<Cleanup>,
}

/// This is the captured advertisement. Each key must be there, though some may be null.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct Device {
    /// This is an address, unless it is redacted.
    #[serde(deserialize_with = "non_empty")]
    pub identifier: String,
    #[serde(deserialize_with = "Option::deserialize")]
    pub name: Option<String>,
    #[serde(deserialize_with = "Option::deserialize")]
    pub local_name: Option<String>,
    #[serde(deserialize_with = "Option::deserialize")]
    pub rssi: Option<i16>,
    #[serde(deserialize_with = "Option::deserialize")]
    pub tx_power: Option<i16>,
    #[serde(deserialize_with = "canonical_names")]
    pub service_uuids: Vec<String>,
    #[serde(deserialize_with = "by_company")]
    pub manufacturer_data: BTreeMap<u16, Vec<u8>>,
    #[serde(deserialize_with = "by_service")]
    pub service_data: BTreeMap<String, Vec<u8>>,
}

/// An attribute is a service, a characteristic or a descriptor.
#[derive(Debug, Deserialize)]
pub struct Attribute {
    #[serde(deserialize_with = "canonical_name")]
    pub uuid: String,
    pub uuid_namespace: Option<String>,
    pub handle: Option<i64>,
    pub description: Option<String>,
    #[serde(default, deserialize_with = "canonical_names")]
    pub properties: Vec<String>,
    #[serde(default)]
    pub characteristics: Vec<Attribute>,
    #[serde(default)]
    pub descriptors: Vec<Attribute>,
    /// Our captures have it for the descriptors that name a value or give its format.
    #[serde(default, deserialize_with = "optional_bytes")]
    pub value: Option<Vec<u8>>,
}

#[derive(Debug)]
pub struct Read {
    pub characteristic: String,
    pub outcome: Result<Vec<u8>, Problem>,
}

/// This is something that failed during the capture.
#[derive(Debug, Deserialize)]
pub struct RecordedError {
    #[serde(deserialize_with = "non_empty")]
    pub operation: String,
    #[serde(default, deserialize_with = "optional_canonical_name")]
    pub characteristic: Option<String>,
    pub error: Problem,
}

#[derive(Debug, Deserialize)]
pub struct Subscribed {
    #[serde(deserialize_with = "canonical_name")]
    pub characteristic: String,
    pub ok: bool,
    pub error: Option<Problem>,
}

#[derive(Debug, Deserialize)]
pub struct Cleanup {
    ok: bool,
    started_count: usize,
    stopped_count: usize,
    failure_count: usize,
    errors: Vec<Problem>,
}

impl Capture {
    /// Reads and checks an evidence file.
    pub(super) fn load(path: &Path) -> Result<Self, Problem> {
        let path = std::path::absolute(path).unwrap_or_else(|_| path.into());
        let unusable = |flaw| unusable_file("capture", &path, flaw);
        let file = File::open(&path).map_err(|error| unusable((None, error.to_string())))?;
        let capture = read::read(BufReader::with_capacity(1 << 16, file)).map_err(unusable)?;
        Ok(Self { path, ..capture })
    }
}

impl Device {
    /// Returns its address, or a placeholder if the capture does not tell it.
    pub fn address(&self) -> Address {
        self.identifier.parse().unwrap_or(Address::Mac(PLACEHOLDER_ADDRESS))
    }

    /// Returns its name, which is empty if it has none.
    pub(crate) fn shown_name(&self) -> &str {
        self.local_name.as_deref().or(self.name.as_deref()).unwrap_or_default()
    }

    pub(crate) fn advertisement(&self) -> Advertisement {
        let data = self.service_data.iter().filter_map(|(uuid, data)| Some((parse_uuid(uuid)?, data.clone())));
        Advertisement {
            address: self.address().mac(),
            local_name: self.local_name.clone().or(self.name.clone()),
            service_uuids: self.service_uuids.iter().filter_map(|uuid| parse_uuid(uuid)).collect(),
            service_data: data.collect(),
            manufacturer_data: self.manufacturer_data.clone(),
        }
    }

    pub fn sighting(&self) -> Sighting {
        Sighting { rssi: self.rssi, tx_power: self.tx_power, ..Sighting::new(self.address(), self.advertisement()) }
    }

    /// Returns it as a result shows it, with the capture's own spellings.
    pub(crate) fn advertiser(&self) -> Advertiser {
        let Self { identifier, name, local_name, rssi, tx_power, service_uuids, manufacturer_data, service_data } =
            self.clone();
        Advertiser { identifier, name, local_name, rssi, tx_power, service_uuids, manufacturer_data, service_data }
    }
}

impl Cleanup {
    pub(super) fn to_result(&self) -> results::Cleanup {
        results::Cleanup { started: self.started_count, errors: self.errors.clone() }
    }

    pub(super) fn adds_up(&self) -> bool {
        self.stopped_count.checked_add(self.failure_count) == Some(self.started_count)
            && self.failure_count == self.errors.len()
            && self.ok == self.errors.is_empty()
    }
}

fn non_empty<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    let text = String::deserialize(deserializer)?;
    if text.is_empty() {
        return Err(D::Error::custom("a name is empty"));
    }
    Ok(text)
}

fn canonical_name<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    Ok(canonical(&non_empty(deserializer)?))
}

fn optional_canonical_name<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<String>, D::Error> {
    Ok(Option::<String>::deserialize(deserializer)?.as_deref().map(canonical))
}

fn canonical_names<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    Ok(Vec::<String>::deserialize(deserializer)?.iter().map(|text| canonical(text)).collect())
}

fn optional_bytes<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Vec<u8>>, D::Error> {
    match Option::<EncodedBytes>::deserialize(deserializer)? {
        Some(encoded) => Ok(Some(encoded.bytes().map_err(D::Error::custom)?)),
        None => Ok(None),
    }
}

fn by_company<'de, D: Deserializer<'de>>(deserializer: D) -> Result<BTreeMap<u16, Vec<u8>>, D::Error> {
    keyed(deserializer, parse_company)
}

fn by_service<'de, D: Deserializer<'de>>(deserializer: D) -> Result<BTreeMap<String, Vec<u8>>, D::Error> {
    keyed(deserializer, |uuid| Ok(canonical(uuid)))
}

fn keyed<'de, D: Deserializer<'de>, K: Ord>(
    deserializer: D,
    key: fn(&str) -> Result<K, String>,
) -> Result<BTreeMap<K, Vec<u8>>, D::Error> {
    let mut values = BTreeMap::new();
    for (text, encoded) in BTreeMap::<String, EncodedBytes>::deserialize(deserializer)? {
        values.insert(key(&text).map_err(D::Error::custom)?, encoded.bytes().map_err(D::Error::custom)?);
    }
    Ok(values)
}
