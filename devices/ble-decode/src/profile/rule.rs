//! Which peripherals a profile is for.

use std::fmt;

use serde::Deserialize;
use uuid::Uuid;
use wildmatch::WildMatch;

use super::{
    Hex,
    index::{IndexKey, initial},
};
use crate::{Address, Advertisement, brief_uuid, read_uuid};

/// A peripheral matches a rule if it meets every condition that the rule gives.
#[derive(Debug)]
pub struct Rule {
    address: Option<Address>,
    name: Option<WildMatch>,
    service: Option<Uuid>,
    payload: Option<Payload>,
    /// This has each byte that the payload must start with, and the bits of it that count.
    start: Vec<(u8, u8)>,
}

/// A payload is one run of bytes in an advertisement.
#[derive(Debug)]
pub enum Payload {
    /// This is the data of the first of these services that is there.
    Service(Vec<Uuid>),
    Manufacturer(u16),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RuleKeys {
    address: Option<Address>,
    name: Option<String>,
    service: Option<ShortUuid>,
    service_data: Option<Services>,
    manufacturer: Option<u16>,
    starts_with: Option<Hex>,
    mask: Option<Hex>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
pub struct ShortUuid(Uuid);

/// This is written as one UUID, or as several with `or` between them.
#[derive(Deserialize)]
#[serde(try_from = "String")]
pub struct Services(Vec<Uuid>);

impl Rule {
    const EMPTY: Self = Self { address: None, name: None, service: None, payload: None, start: Vec::new() };

    pub(super) fn by_name(pattern: &str) -> Self {
        Self { name: Some(WildMatch::new_case_insensitive(pattern)), ..Self::EMPTY }
    }

    pub(super) fn by_service(service: Uuid) -> Self {
        Self { service: Some(service), ..Self::EMPTY }
    }

    pub(super) fn is_by_payload(&self) -> bool {
        self.payload.is_some()
    }

    /// Returns keys of which an advertisement must have one for this rule to hold.
    pub(super) fn index_keys(&self) -> Vec<IndexKey> {
        match (&self.payload, self.service) {
            (Some(Payload::Service(uuids)), _) => uuids.iter().copied().map(IndexKey::ServiceData).collect(),
            (Some(Payload::Manufacturer(company)), _) => vec![IndexKey::Company(*company)],
            (None, Some(service)) => vec![IndexKey::Service(service)],
            (None, None) => match self.name.as_ref().and_then(|pattern| initial(&pattern.to_string())) {
                Some('*' | '?') | None => vec![IndexKey::Any],
                Some(letter) => vec![IndexKey::Initial(letter)],
            },
        }
    }

    pub(super) fn matches(&self, address: Address, advertisement: &Advertisement) -> bool {
        self.address.is_none_or(|wanted| wanted == address)
            && self.service.is_none_or(|service| advertisement.service_uuids.contains(&service))
            && self.matches_payload(advertisement)
            && self.matches_name(advertisement)
    }

    fn matches_payload(&self, advertisement: &Advertisement) -> bool {
        let Some(payload) = &self.payload else { return true };
        let Some(data) = payload.of(advertisement) else { return false };
        data.len() >= self.start.len()
            && self.start.iter().zip(data).all(|((wanted, mask), byte)| wanted & mask == byte & mask)
    }

    fn matches_name(&self, advertisement: &Advertisement) -> bool {
        let Some(pattern) = &self.name else { return true };
        advertisement.local_name.as_ref().is_some_and(|name| pattern.matches(name.trim()))
    }
}

impl Payload {
    pub(super) fn new(service_data: Option<Services>, manufacturer: Option<u16>) -> Result<Option<Self>, &'static str> {
        match (service_data, manufacturer) {
            (Some(_), Some(_)) => Err("give `service_data` or `manufacturer`, not both"),
            (Some(Services(uuids)), None) => Ok(Some(Self::Service(uuids))),
            (None, company) => Ok(company.map(Self::Manufacturer)),
        }
    }

    /// Returns these bytes of the advertisement, if it has them.
    pub fn of<'a>(&self, advertisement: &'a Advertisement) -> Option<&'a [u8]> {
        let data = match self {
            Self::Service(uuids) => uuids.iter().find_map(|uuid| advertisement.service_data.get(uuid))?,
            Self::Manufacturer(company) => advertisement.manufacturer_data.get(company)?,
        };
        Some(data)
    }
}

impl fmt::Display for Payload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Service(uuids) => {
                f.write_str(&uuids.iter().copied().map(brief_uuid).collect::<Vec<_>>().join(" or "))
            }
            Self::Manufacturer(company) => write!(f, "{company:#06x}"),
        }
    }
}

impl TryFrom<RuleKeys> for Rule {
    type Error = &'static str;

    fn try_from(keys: RuleKeys) -> Result<Self, &'static str> {
        let payload = Payload::new(keys.service_data, keys.manufacturer)?;
        let start = keys.starts_with.map(|hex| hex.0).unwrap_or_default();
        let mask = keys.mask.map_or_else(|| vec![0xff; start.len()], |hex| hex.0);
        if payload.is_none() && !start.is_empty() {
            return Err("`starts_with` needs `service_data` or `manufacturer`");
        }
        if mask.len() != start.len() {
            return Err("`mask` must be as long as `starts_with`");
        }
        if payload.is_none() && keys.address.is_none() && keys.name.is_none() && keys.service.is_none() {
            return Err("an empty rule would match every peripheral");
        }
        Ok(Self {
            address: keys.address,
            name: keys.name.map(|pattern| WildMatch::new_case_insensitive(pattern.trim())),
            service: keys.service.map(|service| service.0),
            payload,
            start: start.into_iter().zip(mask).collect(),
        })
    }
}

impl TryFrom<String> for ShortUuid {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        read_uuid(&text).map(Self)
    }
}

impl TryFrom<String> for Services {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.split(" or ").map(read_uuid).collect::<Result<_, _>>().map(Self)
    }
}
