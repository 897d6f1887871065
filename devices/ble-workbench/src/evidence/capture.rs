//! What a capture holds. Every UUID in it has its one canonical spelling.

use std::{
    collections::BTreeMap,
    fs::File,
    io::BufReader,
    path::{Path, PathBuf},
    sync::Arc,
};

use bmahs_ble::radio::Sighting;
use bmahs_ble_decode::{Address, Advertisement, parse_company, parse_uuid};
use bmahs_protocol::Fields;
use jiff::Timestamp;
use serde::{Deserialize, Deserializer, de::Error};
use serde_json::Value;

use super::{
    canonical,
    files::flawed,
    read::{self, Spelt},
    redact::STAND_IN,
};
use crate::{
    problem::Problem,
    results::{self, Advertiser},
};

#[derive(Debug, Default)]
pub struct Capture {
    pub path: PathBuf,
    pub id: String,
    pub status: String,
    pub device: Device,
    /// None if the capture ended before the GATT table was read.
    pub services: Option<Vec<Attribute>>,
    pub reads: Vec<Read>,
    pub notifications: Vec<Note>,
    pub errors: Vec<Incident>,
    pub subscriptions: Vec<Subscribed>,
    pub cleanup: Option<Cleanup>,
}

/// An advertisement. Each key must be there, though some may be null.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct Device {
    /// An address, unless it is redacted.
    #[serde(deserialize_with = "word")]
    pub identifier: String,
    #[serde(deserialize_with = "Option::deserialize")]
    pub name: Option<String>,
    #[serde(deserialize_with = "Option::deserialize")]
    pub local_name: Option<String>,
    #[serde(deserialize_with = "Option::deserialize")]
    pub rssi: Option<i16>,
    #[serde(deserialize_with = "Option::deserialize")]
    pub tx_power: Option<i16>,
    #[serde(deserialize_with = "names")]
    pub service_uuids: Vec<String>,
    #[serde(deserialize_with = "by_company")]
    pub manufacturer_data: BTreeMap<u16, Vec<u8>>,
    #[serde(deserialize_with = "by_service")]
    pub service_data: BTreeMap<String, Vec<u8>>,
}

/// A service, a characteristic or a descriptor.
#[derive(Debug, Deserialize)]
pub struct Attribute {
    #[serde(deserialize_with = "name")]
    pub uuid: String,
    pub uuid_namespace: Option<String>,
    pub handle: Option<i64>,
    pub description: Option<String>,
    #[serde(default, deserialize_with = "names")]
    pub properties: Vec<String>,
    #[serde(default)]
    pub characteristics: Vec<Attribute>,
    #[serde(default)]
    pub descriptors: Vec<Attribute>,
    /// Our captures have it for the descriptors that name a value or give its format.
    #[serde(default, deserialize_with = "some_bytes")]
    pub value: Option<Vec<u8>>,
}

#[derive(Debug)]
pub struct Read {
    pub characteristic: String,
    pub outcome: Result<Vec<u8>, Problem>,
}

#[derive(Debug)]
pub struct Note {
    pub at: Timestamp,
    /// As the file spells it.
    pub timestamp: Box<str>,
    pub characteristic: Arc<str>,
    pub value: Box<[u8]>,
}

/// Something that failed during the capture.
#[derive(Debug, Deserialize)]
pub struct Incident {
    #[serde(deserialize_with = "word")]
    pub operation: String,
    #[serde(default, deserialize_with = "some_name")]
    pub characteristic: Option<String>,
    pub error: Problem,
}

#[derive(Debug, Deserialize)]
pub struct Subscribed {
    #[serde(deserialize_with = "name")]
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
    pub fn load(path: &Path) -> Result<Self, Problem> {
        let path = std::path::absolute(path).unwrap_or_else(|_| path.into());
        let file = File::open(&path).map_err(|error| (None, error.to_string()));
        let capture = file.and_then(|file| read::read(BufReader::with_capacity(1 << 16, file)));
        Ok(Self { path: path.clone(), ..capture.map_err(|flaw| flawed("capture", &path, flaw))? })
    }
}

impl Device {
    /// A stand-in, if the capture does not tell it.
    pub fn address(&self) -> Address {
        self.identifier.parse().unwrap_or(Address::Mac(STAND_IN))
    }

    /// Empty if it has none.
    pub fn shown_name(&self) -> &str {
        self.local_name.as_deref().or(self.name.as_deref()).unwrap_or_default()
    }

    pub fn advertisement(&self) -> Advertisement {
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
    pub fn advertiser(&self) -> Advertiser {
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

impl<'de> Deserialize<'de> for Problem {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let error = Fields::deserialize(deserializer)?;
        let says = |key| error.get(key).and_then(Value::as_str).is_some_and(|text| !text.is_empty());
        if says("reason") && says("message") && error.get("exit_code").is_some_and(Value::is_i64) {
            return Ok(Self::from_fields(&error));
        }
        Err(D::Error::custom("an error needs a `reason`, a `message` and a whole `exit_code`"))
    }
}

fn word<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    let text = Some(String::deserialize(deserializer)?).filter(|text| !text.is_empty());
    text.ok_or_else(|| D::Error::custom("a name is empty"))
}

fn name<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    Ok(canonical(&word(deserializer)?))
}

fn some_name<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<String>, D::Error> {
    Ok(Option::<String>::deserialize(deserializer)?.as_deref().map(canonical))
}

fn names<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    Ok(Vec::<String>::deserialize(deserializer)?.iter().map(|text| canonical(text)).collect())
}

fn some_bytes<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Vec<u8>>, D::Error> {
    Option::<Spelt>::deserialize(deserializer)?.map(|spelt| spelt.bytes()).transpose().map_err(D::Error::custom)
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
    let entries = BTreeMap::<String, Spelt>::deserialize(deserializer)?;
    let entries = entries.iter().map(|(text, spelt)| Ok((key(text)?, spelt.bytes()?)));
    entries.collect::<Result<_, String>>().map_err(D::Error::custom)
}
