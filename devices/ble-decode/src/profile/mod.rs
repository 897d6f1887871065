//! Profiles: Markdown files whose front matter makes a kind of peripheral into a typed device.

mod bytes;
mod command;
mod file;
mod index;
mod rule;
mod script;
mod spec;

use std::{
    fmt,
    path::{Path, PathBuf},
};

use serde::Serialize;

pub use bytes::{Hex, Template};
pub use command::{Command, Parameter, ReceiveOptions, Reply, ReplyError, Step, argument_for, encode_argument};
pub use file::check_name;
pub use index::RuleIndex;
pub use rule::{Payload, Rule};
pub use script::{AbortWrite, Alternatives, Code, Compile, Script};

use crate::{Address, Advertisement, Field, Reading, Selector, advert::CHECKSUM};

/// A profile may have this many bytes at most.
pub const MAX_FILE_SIZE: u64 = 1 << 20;

#[derive(Debug)]
pub struct Profile {
    pub name: String,
    /// This is the device type word.
    pub kind: String,
    pub summary: String,
    /// This is the body of the file, for the model to read.
    pub manual: String,
    /// `read` and `watch` connect for these.
    pub sources: Vec<Source>,
    /// These are the readings that its scripts keep. Only their names and units mean anything.
    pub keeps: Vec<Field>,
    pub commands: Vec<Command>,
    /// It describes a service that many products offer beside their real work.
    pub is_generic: bool,
    pub origin: Origin,
    pub file: PathBuf,
    /// For a spec, these are its keys that mean nothing here. Any other profile has `None`.
    pub ignored: Option<Vec<String>>,
    text: Text,
    /// The profile is for the peripherals that match one of these.
    pub rules: Vec<Rule>,
    /// It takes these fields from each payload of an advertisement.
    pub broadcasts: Vec<(Payload, Vec<Field>)>,
}

/// A source is a characteristic that holds readings.
#[derive(Debug)]
pub struct Source {
    pub characteristic: Selector,
    pub fields: Vec<Field>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Origin {
    /// The operator has installed it.
    Installed,
    /// It is a part of this program.
    Shipped,
    /// It was saved through an operation, so perhaps by a model.
    Draft,
}

/// This holds the whole file, which is too long to print.
struct Text(String);

#[derive(Clone, Debug, PartialEq)]
pub struct ProfileError {
    pub file: PathBuf,
    /// Lines count from 1. There is none if the fault is with the whole file.
    pub line: Option<u64>,
    pub message: String,
}

impl Profile {
    /// Reads the text of a profile. `file` only names it in errors, and `compile` judges each of its scripts.
    pub fn parse(file: &Path, text: &str, compile: Compile) -> Result<Self, ProfileError> {
        if text.len() as u64 > MAX_FILE_SIZE {
            return Err(ProfileError::too_large(file));
        }
        file::parse(file, text, compile).map_err(|error| ProfileError {
            file: file.into(),
            line: error.line,
            message: error.message,
        })
    }

    /// Reads only the keys up to the end of `match`, which is far quicker than reading all. The result serves to choose
    /// the profile, if those keys include `name` and any `generic`.
    pub fn parse_outline(file: &Path, text: &str) -> Result<Self, ProfileError> {
        let mut head = String::new();
        let mut is_in_rules = false;
        for line in text.lines() {
            if is_in_rules && !line.starts_with(' ') {
                break;
            }
            is_in_rules |= line.starts_with("match:");
            head.extend([line, "\n"]);
        }
        Self::parse(file, &(head + "---"), |_| Ok(()))
    }

    pub fn text(&self) -> &str {
        &self.text.0
    }

    /// Returns true if it is only a document to read, as ble-mcp-server's specs are.
    pub fn is_spec(&self) -> bool {
        self.ignored.is_some()
    }

    pub fn is_draft(&self) -> bool {
        self.origin == Origin::Draft
    }

    pub fn command(&self, action: &str) -> Option<&Command> {
        self.commands.iter().find(|command| command.operation.name == action)
    }

    pub fn has_scripts(&self) -> bool {
        self.commands.iter().any(|command| command.script.is_some())
    }

    /// Returns the queries that `read` runs.
    pub fn queries(&self) -> impl Iterator<Item = &Command> {
        self.commands.iter().filter(|command| command.serves_read())
    }

    /// Returns true if `read` has to connect for its readings.
    pub fn is_read_over_link(&self) -> bool {
        !self.sources.is_empty() || self.queries().next().is_some()
    }

    /// Returns the fields that `read` gives.
    pub fn reading_fields(&self) -> impl Iterator<Item = &Field> {
        let linked = self.sources.iter().flat_map(|source| &source.fields);
        linked.chain(self.queries().flat_map(Command::kept_fields)).chain(&self.keeps).chain(self.advertised_fields())
    }

    /// Returns a fingerprint of the fields that `read` gives, if there are any.
    pub fn layout_fingerprint(&self) -> Option<u32> {
        let fields: Vec<_> = self.reading_fields().collect();
        if fields.is_empty() {
            return None;
        }
        Some(CHECKSUM.checksum(&serde_json::to_vec(&fields).ok()?))
    }

    pub fn matches(&self, address: Address, advertisement: &Advertisement) -> bool {
        self.rules.iter().any(|rule| rule.matches(address, advertisement))
    }

    /// Returns the fields that it takes from advertisements.
    pub fn advertised_fields(&self) -> impl Iterator<Item = &Field> {
        self.broadcasts.iter().flat_map(|(_, fields)| fields)
    }

    /// Decodes an advertisement. It leaves out fields that the packet is too short for, as that of older firmware may
    /// be.
    pub fn decode(&self, advertisement: &Advertisement) -> Vec<Reading> {
        let mut readings = Vec::new();
        for (payload, fields) in &self.broadcasts {
            if let Some(data) = payload.of(advertisement) {
                readings.extend(fields.iter().filter_map(|field| field.reading(data).ok()));
            }
        }
        readings
    }

    /// Sets where it came from. A draft's own word that an operation changes nothing never counts.
    pub fn with_origin(mut self, origin: Origin) -> Self {
        if origin == Origin::Draft {
            for command in &mut self.commands {
                command.distrust();
            }
        }
        Self { origin, ..self }
    }

    /// Returns true if its rules do not apply to a peripheral that sends a known sensor's advertisement.
    ///
    /// A draft must not change what such a sensor reports. Nor may a generic profile, since sensors such as the
    /// RuuviTag offer a serial port beside their real work. A shipped one must know the maker's data to apply to one.
    pub fn yields_to_sensors(&self) -> bool {
        match self.origin {
            _ if self.is_generic => true,
            Origin::Installed => false,
            Origin::Shipped => !self.rules.iter().any(Rule::is_by_payload),
            Origin::Draft => !self.is_spec(),
        }
    }

    /// Returns true if this is its name, but for case and outer spaces.
    pub fn is_called(&self, name: &str) -> bool {
        self.name.eq_ignore_ascii_case(name.trim())
    }
}

impl fmt::Debug for Text {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}

impl ProfileError {
    pub fn too_large(file: &Path) -> Self {
        Self::whole(file, "a profile may be 1 MiB at most")
    }

    /// Makes an error for which no one line is to blame.
    pub fn whole(file: &Path, message: impl ToString) -> Self {
        Self { file: file.into(), line: None, message: message.to_string() }
    }
}

impl fmt::Display for ProfileError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let line = self.line.map(|line| format!(":{line}")).unwrap_or_default();
        write!(f, "{}{line}: {}", self.file.display(), self.message)
    }
}

impl std::error::Error for ProfileError {}
