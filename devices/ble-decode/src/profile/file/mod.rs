//! The keys of a profile's front matter, and the checks that turn them into a [`Profile`].

mod argument;
mod error;
mod operation;
mod step;

use std::{collections::HashSet, path::Path};

use bmahs_protocol::common;
use hashlink::LinkedHashMap;
use serde::{
    Deserialize,
    de::{DeserializeOwned, IgnoredAny},
};
use serde_json::Value;
use serde_saphyr::Spanned;

use super::{
    Alternatives, Code, Command, Compile, Origin, Profile, Source, Text,
    rule::{Payload, Rule, RuleKeys, Services},
    spec::{Hints, SPEC_KEYS, TYPED_KEYS},
};
use crate::{Field, Selector, Type};
use error::{FileError, check_each, check_item, require};
use operation::{OperationKeys, SharedByScripts};

const VERSION: u32 = 1;
/// Every peripheral has or may have these operations.
const RESERVED_OPERATIONS: [&str; 4] = ["read", "watch", "history", "manual"];
const MAX_OPERATIONS: usize = 128;

type List<T> = Vec<Spanned<T>>;

pub fn parse(file: &Path, text: &str, compile: Compile) -> Result<Profile, FileError> {
    let text = text.strip_prefix('\u{feff}').unwrap_or(text).replace("\r\n", "\n").replace('\r', "\n");
    let (front_matter, manual) = split_front_matter(&text)?;
    let given_keys: LinkedHashMap<String, IgnoredAny> = parse_yaml(front_matter)?;
    let is_typed_key = |key: &String| TYPED_KEYS.iter().any(|typed| key.eq_ignore_ascii_case(typed));
    let is_spec = !given_keys.keys().any(is_typed_key);
    let keys: ProfileKeys =
        if is_spec { parse_yaml::<SpecKeys>(front_matter)?.into() } else { parse_yaml(front_matter)? };
    let mut profile = keys.check(file, &text, manual.trim(), compile)?;
    if profile.rules.is_empty() {
        profile.rules = parse_yaml::<Hints>(front_matter)?.rules();
    }
    if is_spec {
        let ignored = given_keys.keys().filter(|key| !SPEC_KEYS.contains(&key.as_str()));
        profile.ignored = Some(ignored.cloned().collect());
    }
    Ok(profile)
}

/// Returns the front matter and the rest. The front matter begins where the file does, so that its line numbers are
/// those of the file.
fn split_front_matter(text: &str) -> Result<(&str, &str), FileError> {
    let is_fence = |line: &str| line.trim_end() == "---";
    let mut lines = text.split_inclusive('\n');
    let first_line = lines.find(|line| !line.trim().is_empty());
    if !first_line.is_some_and(is_fence) {
        return Err(FileError::at(1, "a profile starts with a line `---`, then its YAML, then another `---`"));
    }
    if !lines.any(is_fence) {
        return Err(FileError::at(1, "the front matter has no closing `---`"));
    }
    let rest_length: usize = lines.map(str::len).sum();
    let (fenced, rest) = text.split_at(text.len() - rest_length);
    Ok((fenced.trim_end().trim_end_matches("---"), rest))
}

/// Parses the front matter. An error that has no line of its own gets that of the opening `---`.
fn parse_yaml<T: DeserializeOwned>(front_matter: &str) -> Result<T, FileError> {
    crate::yaml::parse(front_matter, true).map_err(|(line, message)| {
        let blank_start = &front_matter[..front_matter.len() - front_matter.trim_start().len()];
        let opening_line = blank_start.lines().count() as u64 + 1;
        FileError::at(line.unwrap_or(opening_line), message)
    })
}

/// These are the keys of a spec that mean something here. It may have any others.
#[derive(Deserialize)]
struct SpecKeys {
    kind: Spanned<String>,
    name: Spanned<String>,
    #[serde(default)]
    summary: Value,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ProfileKeys {
    kind: Spanned<String>,
    version: Option<Spanned<u32>>,
    name: Spanned<String>,
    #[serde(rename = "type")]
    device_type: Option<Spanned<String>>,
    summary: Option<String>,
    #[serde(default)]
    generic: bool,
    #[serde(default, rename = "match")]
    rules: List<RuleKeys>,
    #[serde(default)]
    advertisement: List<BroadcastKeys>,
    #[serde(default)]
    readings: List<SourceKeys>,
    #[serde(default)]
    operations: List<OperationKeys>,
    library: Option<Spanned<String>>,
    #[serde(default)]
    writes: Vec<Alternatives>,
    #[serde(default)]
    receives: Vec<Alternatives>,
    #[serde(default)]
    keeps: List<KeptKeys>,
    #[serde(default, rename = "device_name_contains")]
    _name_hint: IgnoredAny,
    #[serde(default, rename = "service_uuids")]
    _service_hint: IgnoredAny,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct BroadcastKeys {
    service_data: Option<Services>,
    manufacturer: Option<u16>,
    fields: List<Field>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct SourceKeys {
    characteristic: Selector,
    fields: List<Field>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct KeptKeys {
    name: String,
    unit: Option<String>,
}

impl From<SpecKeys> for ProfileKeys {
    fn from(SpecKeys { kind, name, summary }: SpecKeys) -> Self {
        Self {
            kind,
            name,
            summary: summary.as_str().map(Into::into),
            version: None,
            device_type: None,
            rules: Vec::new(),
            advertisement: Vec::new(),
            readings: Vec::new(),
            operations: Vec::new(),
            generic: false,
            library: None,
            writes: Vec::new(),
            receives: Vec::new(),
            keeps: Vec::new(),
            _name_hint: IgnoredAny,
            _service_hint: IgnoredAny,
        }
    }
}

impl ProfileKeys {
    fn check(self, file: &Path, text: &str, manual: &str, compile: Compile) -> Result<Profile, FileError> {
        require(&self.kind, self.kind.value == "ble-protocol", "`kind` must be ble-protocol")?;
        if let Some(version) = &self.version {
            require(version, version.value == VERSION, "this program reads profiles of version 1 only")?;
        }
        let name = self.name.value.trim().to_owned();
        require(&self.name, !name.is_empty(), "`name` must not be empty")?;
        require(&self.name, self.operations.len() <= MAX_OPERATIONS, "a profile may have 128 operations at most")?;
        let shared = SharedByScripts {
            library: self.library.map(|text| check_code(text, compile)).transpose()?,
            writes: self.writes,
            receives: self.receives,
            keeps: check_each(self.keeps, KeptKeys::check)?,
        };
        let kind = match self.device_type {
            Some(kind) => check_item(kind, |kind| Ok(check_name(kind)?))?,
            None => "peripheral".into(),
        };
        let summary = match self.summary {
            Some(summary) => summary.trim().into(),
            None => format!("A Bluetooth LE peripheral: {name}."),
        };
        Ok(Profile {
            name,
            kind,
            summary,
            manual: manual.into(),
            origin: Origin::Installed,
            file: file.into(),
            ignored: None,
            text: Text(text.into()),
            rules: check_each(self.rules, |keys| Ok(Rule::try_from(keys)?))?,
            broadcasts: check_each(self.advertisement, BroadcastKeys::check)?,
            sources: check_each(self.readings, SourceKeys::check)?,
            commands: check_operations(self.operations, &shared, compile)?,
            keeps: shared.keeps,
            is_generic: self.generic,
        })
    }
}

impl BroadcastKeys {
    fn check(self) -> Result<(Payload, Vec<Field>), FileError> {
        let Some(payload) = Payload::new(self.service_data, self.manufacturer)? else {
            return Err("give `service_data` or `manufacturer`".into());
        };
        Ok((payload, check_fields(self.fields)?))
    }
}

impl SourceKeys {
    fn check(self) -> Result<Source, FileError> {
        Ok(Source { characteristic: self.characteristic, fields: check_fields(self.fields)? })
    }
}

impl KeptKeys {
    fn check(self) -> Result<Field, FileError> {
        let name = check_name(self.name)?.into();
        Ok(Field { name, unit: self.unit.map(Into::into), ..Field::new("", 0, Type::F64, "") })
    }
}

fn check_operations(
    list: List<OperationKeys>,
    shared: &SharedByScripts,
    compile: Compile,
) -> Result<Vec<Command>, FileError> {
    let mut names = HashSet::new();
    check_each(list, |keys| {
        let is_reserved = RESERVED_OPERATIONS.contains(&&*keys.name) || common::contains(&keys.name);
        if is_reserved || !names.insert(keys.name.clone()) {
            return Err(format!("there is already an operation called `{}`", keys.name).into());
        }
        keys.check(shared, compile)
    })
}

fn check_code(text: Spanned<String>, compile: Compile) -> Result<Code, FileError> {
    let code = Code { line: text.defined.line(), text: text.value };
    compile(&code).map_err(|(line, message)| FileError::at(line, message))?;
    Ok(code)
}

fn check_fields(list: List<Field>) -> Result<Vec<Field>, FileError> {
    let mut names = HashSet::new();
    check_each(list, |field| {
        field.check().map_err(|error| error.to_string())?;
        let name = check_name(field.name.to_string())?;
        if !names.insert(name) {
            return Err(format!("there is already a field called `{}`", field.name).into());
        }
        Ok(field)
    })
}

/// Returns the text if it can name an operation, an argument or a reading.
pub fn check_name(text: String) -> Result<String, String> {
    let is_plain = text.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'));
    if is_plain && text.len() <= 40 && text.starts_with(|c: char| c.is_ascii_lowercase()) {
        return Ok(text);
    }
    Err(format!("{text:?} is not a usable name: use up to 40 lower-case letters, digits and `_`, a letter first"))
}
