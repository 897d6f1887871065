//! Profiles: Markdown files whose front matter makes a kind of peripheral into a typed device.

mod bytes;
mod command;
mod file;
mod rule;

use std::{
    fmt, fs, io,
    path::{Path, PathBuf},
    sync::Arc,
};

pub use command::{Command, Output, argument_for, encode_argument};

use crate::{
    decode::{Advertisement, Field, Reading},
    radio::{Address, Selector},
};

const SHIPPED: [(&str, &str); 4] = [
    ("switchbot-bot.md", include_str!("../../profiles/switchbot-bot.md")),
    ("switchbot-curtain.md", include_str!("../../profiles/switchbot-curtain.md")),
    ("mi-flora.md", include_str!("../../profiles/mi-flora.md")),
    // Last, because many products offer this service beside their own.
    ("nordic-uart.md", include_str!("../../profiles/nordic-uart.md")),
];
const MAX_FILE: u64 = 1 << 20;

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
    rules: Vec<rule::Rule>,
    broadcasts: Vec<(rule::Payload, Vec<Field>)>,
}

/// A characteristic that holds readings.
#[derive(Debug)]
pub struct Source {
    pub characteristic: Selector,
    pub fields: Vec<Field>,
}

/// Profiles in order of precedence.
#[derive(Clone, Debug, Default)]
pub struct Profiles(Vec<Arc<Profile>>);

#[derive(Debug, PartialEq)]
pub struct ProfileError {
    pub file: PathBuf,
    /// Counted from 1; none if the fault is with the whole file.
    pub line: Option<u64>,
    pub message: String,
}

impl Profile {
    /// `file` is only for error messages.
    pub fn parse(file: &Path, text: &str) -> Result<Self, ProfileError> {
        file::parse(text).map_err(|(line, message)| ProfileError { file: file.into(), line: Some(line), message })
    }

    pub fn load(file: &Path) -> Result<Self, ProfileError> {
        if fs::metadata(file).map_err(|error| ProfileError::whole(file, error))?.len() > MAX_FILE {
            return Err(ProfileError::whole(file, "a profile may be 1 MiB at most"));
        }
        Self::parse(file, &fs::read_to_string(file).map_err(|error| ProfileError::whole(file, error))?)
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
}

impl Profiles {
    /// Loads each file, and the `.md` files of each folder in the order of their names. Earlier ones come first.
    pub fn load(paths: &[PathBuf]) -> Result<Self, ProfileError> {
        let mut loaded: Vec<(PathBuf, Profile)> = Vec::new();
        for path in paths {
            for file in files(path).map_err(|error| ProfileError::whole(path, error))? {
                if loaded.iter().any(|(earlier, _)| *earlier == file) {
                    continue;
                }
                let profile = Profile::load(&file)?;
                if let Some((first, _)) = loaded.iter().find(|(_, other)| other.is_called(&profile.name)) {
                    let clash = format!("{} already has the name {:?}", first.display(), profile.name);
                    return Err(ProfileError::whole(&file, clash));
                }
                loaded.push((file, profile));
            }
        }
        Ok(loaded.into_iter().map(|(_, profile)| profile).collect())
    }

    /// Adds the shipped profiles, after these and unless one of these has the same name.
    pub fn with_shipped(mut self) -> Self {
        for (file, text) in SHIPPED {
            let profile = Profile::parse(file.as_ref(), text).expect("a test parses every shipped profile");
            if self.named(&profile.name).is_none() {
                self.0.push(Arc::new(profile));
            }
        }
        self
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<Profile>> {
        self.0.iter()
    }

    pub fn named(&self, name: &str) -> Option<&Arc<Profile>> {
        self.iter().find(|profile| profile.is_called(name))
    }

    /// The first that matches. `current` counts as matching, since a peripheral does not say everything in each packet.
    pub fn choose(
        &self,
        address: Address,
        advertisement: &Advertisement,
        current: Option<&Arc<Profile>>,
    ) -> Option<&Arc<Profile>> {
        self.iter().find(|profile| {
            current.is_some_and(|it| Arc::ptr_eq(it, profile)) || profile.matches(address, advertisement)
        })
    }
}

impl Profile {
    fn is_called(&self, name: &str) -> bool {
        self.name.eq_ignore_ascii_case(name.trim())
    }
}

impl FromIterator<Profile> for Profiles {
    fn from_iter<T: IntoIterator<Item = Profile>>(profiles: T) -> Self {
        Self(profiles.into_iter().map(Arc::new).collect())
    }
}

impl ProfileError {
    fn whole(file: &Path, message: impl ToString) -> Self {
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

fn files(path: &Path) -> io::Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    let mut files = fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    // Editors and macOS leave hidden files beside the real ones.
    files.retain(|file| {
        let name = file.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        name.ends_with(".md") && !name.starts_with('.') && name != "readme.md"
    });
    files.sort();
    Ok(files)
}
