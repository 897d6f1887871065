//! Bytes as a profile writes them.

use std::str::FromStr;

use serde::Deserialize;

use crate::parse_hex;

/// These are bytes in any spelling that [`parse_hex`] reads.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub struct Hex(pub Vec<u8>);

/// A template is hex with arguments in it, such as `57 0f {position}`. In `{a|b}`, masked arguments share their bytes.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Template(pub(super) Vec<Part>);

#[derive(Clone, Debug, PartialEq)]
pub enum Part {
    Bytes(Vec<u8>),
    Arguments(Vec<String>),
}

impl Template {
    pub(super) fn arguments(&self) -> impl Iterator<Item = &String> {
        self.0.iter().flat_map(|part| match part {
            Part::Arguments(names) => &names[..],
            Part::Bytes(_) => &[],
        })
    }
}

impl FromStr for Hex {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        parse_hex(text).map(Self).ok_or_else(|| format!("{:?} is not hex: give two digits a byte", text.trim()))
    }
}

impl TryFrom<String> for Hex {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let hex: Self = text.parse()?;
        if hex.0.is_empty() {
            return Err("give at least one byte".into());
        }
        Ok(hex)
    }
}

impl TryFrom<String> for Template {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let mut parts = Vec::new();
        let mut rest = text.as_str();
        while let Some((bytes, after)) = rest.split_once('{') {
            let (names, after) = after.split_once('}').ok_or("a `{` is not closed")?;
            parts.push(Part::Bytes(bytes.parse::<Hex>()?.0));
            parts.push(Part::Arguments(names.split('|').map(|name| name.trim().to_owned()).collect()));
            rest = after;
        }
        parts.push(Part::Bytes(rest.parse::<Hex>()?.0));
        parts.retain(|part| *part != Part::Bytes(Vec::new()));
        if parts.is_empty() { Err("give at least one byte".into()) } else { Ok(Self(parts)) }
    }
}
