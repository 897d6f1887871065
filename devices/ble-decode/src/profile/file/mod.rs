//! The keys of a profile's front matter, and the checks that turn them into a [`Profile`].

mod operation;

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
    Code, Compile, Origin, Profile, Source, Text,
    rule::{Payload, Rule, RuleKeys, Services},
    spec::{Hints, SPEC_KEYS, TYPED_KEYS},
};
use crate::{Field, Selector};
use operation::OperationKeys;

const VERSION: u32 = 1;
/// Operations that every peripheral has or may have.
const RESERVED_OPERATIONS: [&str; 4] = ["read", "watch", "history", "manual"];
const MAX_OPERATIONS: usize = 128;

/// A line, and what is wrong there.
type Fault = (u64, String);
type List<T> = Vec<Spanned<T>>;

pub fn parse(file: &Path, text: &str, compile: Compile) -> Result<Profile, Fault> {
    let text = &text.strip_prefix('\u{feff}').unwrap_or(text).replace("\r\n", "\n").replace('\r', "\n");
    let mut lines = text.split_inclusive('\n');
    let is_fence = |line: &&str| line.trim_end() == "---";
    if !lines.find(|line| !line.trim().is_empty()).is_some_and(|line| is_fence(&line)) {
        return Err((1, "a profile starts with a line `---`, then its YAML, then another `---`".into()));
    }
    lines.find(is_fence).ok_or((1, "the front matter has no closing `---`".into()))?;
    let manual: String = lines.collect();
    // Parsed from the start of the file, so that its line numbers are the file's.
    let front = text[..text.len() - manual.len()].trim_end().trim_end_matches("---");
    let given: Vec<_> = yaml::<LinkedHashMap<String, IgnoredAny>>(front)?.into_iter().map(|(key, _)| key).collect();
    let is_spec = !given.iter().any(|key| TYPED_KEYS.iter().any(|typed| key.eq_ignore_ascii_case(typed)));
    let keys = if is_spec { yaml::<SpecKeys>(front)?.into() } else { yaml::<ProfileKeys>(front)? };
    let mut profile = keys.check(file, text, manual.trim(), compile)?;
    if profile.rules.is_empty() {
        profile.rules = yaml::<Hints>(front)?.rules();
    }
    profile.ignored = is_spec.then(|| given.into_iter().filter(|key| !SPEC_KEYS.contains(&&**key)).collect());
    Ok(profile)
}

fn yaml<T: DeserializeOwned>(front: &str) -> Result<T, Fault> {
    let opening = || front[..front.len() - front.trim_start().len()].lines().count() as u64 + 1;
    crate::yaml::parse(front, true).map_err(|(line, message)| (line.unwrap_or_else(opening), message))
}

/// Its other keys are its author's own business.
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
    #[serde(default, rename = "match")]
    rules: List<RuleKeys>,
    #[serde(default)]
    advertisement: List<BroadcastKeys>,
    #[serde(default)]
    readings: List<SourceKeys>,
    #[serde(default)]
    operations: List<OperationKeys>,
    library: Option<Spanned<String>>,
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
            library: None,
            _name_hint: IgnoredAny,
            _service_hint: IgnoredAny,
        }
    }
}

impl ProfileKeys {
    fn check(self, file: &Path, text: &str, manual: &str, compile: Compile) -> Result<Profile, Fault> {
        require(&self.kind, self.kind.value == "ble-protocol", "`kind` must be ble-protocol")?;
        if let Some(version) = &self.version {
            require(version, version.value == VERSION, "this program reads profiles of version 1 only")?;
        }
        let name = self.name.value.trim().to_owned();
        require(&self.name, !name.is_empty(), "`name` must not be empty")?;
        require(&self.name, self.operations.len() <= MAX_OPERATIONS, "a profile may have 128 operations at most")?;
        let library = self.library.map(|text| code(text, compile)).transpose()?;
        let mut names = HashSet::new();
        Ok(Profile {
            kind: self.device_type.map_or(Ok("peripheral".into()), |kind| at(kind, |kind| Ok(word(kind)?)))?,
            summary: self
                .summary
                .map_or_else(|| format!("A Bluetooth LE peripheral: {name}."), |text| text.trim().into()),
            name,
            manual: manual.into(),
            origin: Origin::Installed,
            file: file.into(),
            ignored: None,
            text: Text(text.into()),
            rules: each(self.rules, |keys| Ok(Rule::try_from(keys)?))?,
            broadcasts: each(self.advertisement, |keys| {
                let payload = Payload::new(keys.service_data, keys.manufacturer)?;
                Ok((payload.ok_or("give `service_data` or `manufacturer`")?, fields(keys.fields)?))
            })?,
            sources: each(self.readings, |keys| {
                Ok(Source { characteristic: keys.characteristic, fields: fields(keys.fields)? })
            })?,
            commands: each(self.operations, |keys| {
                let taken = RESERVED_OPERATIONS.contains(&&*keys.name) || common::contains(&keys.name);
                if taken || !names.insert(keys.name.clone()) {
                    return Err(format!("there is already an operation called `{}`", keys.name).into());
                }
                keys.check(library.as_ref(), compile)
            })?,
        })
    }
}

/// A fault that may not know its line yet.
struct Complaint(Option<u64>, String);

impl From<String> for Complaint {
    fn from(message: String) -> Self {
        Self(None, message)
    }
}

impl From<&str> for Complaint {
    fn from(message: &str) -> Self {
        Self(None, message.into())
    }
}

impl From<Fault> for Complaint {
    fn from((line, message): Fault) -> Self {
        Self(Some(line), message)
    }
}

/// Checks an item. A complaint gets the item's line, unless it has a more exact one.
fn at<T, U>(item: Spanned<T>, check: impl FnOnce(T) -> Result<U, Complaint>) -> Result<U, Fault> {
    check(item.value).map_err(|Complaint(line, message)| (line.unwrap_or(item.referenced.line()), message))
}

fn each<T, U>(list: List<T>, mut check: impl FnMut(T) -> Result<U, Complaint>) -> Result<Vec<U>, Fault> {
    list.into_iter().map(|item| at(item, &mut check)).collect()
}

fn require<T>(place: &Spanned<T>, holds: bool, message: &str) -> Result<(), Fault> {
    if holds { Ok(()) } else { Err((place.referenced.line(), message.into())) }
}

fn code(text: Spanned<String>, compile: Compile) -> Result<Code, Fault> {
    let code = Code { line: text.defined.line(), text: text.value };
    compile(&code)?;
    Ok(code)
}

fn fields(list: List<Field>) -> Result<Vec<Field>, Fault> {
    let mut names = HashSet::new();
    each(list, |field| {
        field.check().map_err(|error| error.to_string())?;
        if !names.insert(word(field.name.to_string())?) {
            return Err(format!("there is already a field called `{}`", field.name).into());
        }
        Ok(field)
    })
}

/// Returns the text if it can name an operation, an argument or a reading.
pub fn word(text: String) -> Result<String, String> {
    let plain = text.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'));
    if plain && text.len() <= 40 && text.starts_with(|c: char| c.is_ascii_lowercase()) {
        return Ok(text);
    }
    Err(format!("{text:?} is not a usable name: use up to 40 lower-case letters, digits and `_`, a letter first"))
}
