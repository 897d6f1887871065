//! Profiles: Markdown files whose front matter makes a kind of peripheral into a typed device.

mod bytes;
mod command;
mod file;
mod rule;
mod script;
mod spec;

use std::{
    fmt,
    path::{Path, PathBuf},
};

use serde::Serialize;

pub use bytes::{Hex, Template};
pub use command::{Command, Parameter, Patience, Reply, ReplyError, Step, argument_for, encode_argument};
pub use file::word;
pub use rule::{Payload, Rule};
pub use script::{Code, Compile, Script};

use crate::{Address, Advertisement, Field, Reading, Selector};

/// The most bytes that a profile may have.
pub const MAX_FILE: u64 = 1 << 20;

#[derive(Debug)]
pub struct Profile {
    pub name: String,
    /// The device type word.
    pub kind: String,
    pub summary: String,
    /// The body of the file, for the model to read.
    pub manual: String,
    /// What `read` and `watch` connect for.
    pub sources: Vec<Source>,
    pub commands: Vec<Command>,
    pub origin: Origin,
    pub file: PathBuf,
    /// The keys of a spec that mean nothing here; none if it is not a spec.
    pub ignored: Option<Vec<String>>,
    text: Text,
    /// It is for the peripherals for which one of these holds.
    pub rules: Vec<Rule>,
    /// The fields that it takes from each payload of an advertisement.
    pub broadcasts: Vec<(Payload, Vec<Field>)>,
}

/// A characteristic that holds readings.
#[derive(Debug)]
pub struct Source {
    pub characteristic: Selector,
    pub fields: Vec<Field>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Origin {
    /// The operator's own.
    Installed,
    Shipped,
    /// Saved through an operation, so perhaps by a model.
    Draft,
}

/// The whole file, which is too long to print.
struct Text(String);

#[derive(Clone, Debug, PartialEq)]
pub struct ProfileError {
    pub file: PathBuf,
    /// Counted from 1; none if the fault is with the whole file.
    pub line: Option<u64>,
    pub message: String,
}

impl Profile {
    /// Reads the text of a profile. `file` only names it in errors, and `compile` judges each of its scripts.
    pub fn parse(file: &Path, text: &str, compile: Compile) -> Result<Self, ProfileError> {
        if text.len() as u64 > MAX_FILE {
            return Err(ProfileError::too_large(file));
        }
        file::parse(file, text, compile).map_err(|(line, message)| ProfileError {
            file: file.into(),
            line: Some(line),
            message,
        })
    }

    pub fn text(&self) -> &str {
        &self.text.0
    }

    /// Whether it is only for reading, as ble-mcp-server's specs are.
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
        linked.chain(self.queries().flat_map(Command::kept_fields)).chain(self.advertised_fields())
    }

    /// A fingerprint of those fields, if it has any.
    pub fn layout(&self) -> Option<u32> {
        let fields: Vec<_> = self.reading_fields().collect();
        let json = serde_json::to_vec(&fields).ok().filter(|_| !fields.is_empty())?;
        Some(crc::Crc::<u32>::new(&crc::CRC_32_ISCSI).checksum(&json))
    }

    pub fn matches(&self, address: Address, advertisement: &Advertisement) -> bool {
        self.rules.iter().any(|rule| rule.holds(address, advertisement))
    }

    /// The fields that it takes from advertisements.
    pub fn advertised_fields(&self) -> impl Iterator<Item = &Field> {
        self.broadcasts.iter().flat_map(|(_, fields)| fields)
    }

    /// Leaves out fields that the packet is too short for, as that of older firmware may be.
    pub fn decode(&self, advertisement: &Advertisement) -> Vec<Reading> {
        let present = self.broadcasts.iter().filter_map(|(payload, fields)| Some((payload.of(advertisement)?, fields)));
        present.flat_map(|(data, fields)| fields.iter().filter_map(|field| field.reading(data).ok())).collect()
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
    /// A draft must not change what such a sensor reports. Nor may a shipped profile that goes by a service alone,
    /// since sensors such as the RuuviTag offer a serial port beside their real work.
    pub fn yields_to_sensors(&self) -> bool {
        match self.origin {
            Origin::Installed => false,
            Origin::Shipped => self.rules.iter().all(Rule::is_by_service_alone),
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
