//! The types of settings. Each is read in one way, from a variable or from TOML.

use std::{
    net::Ipv4Addr,
    path::{Path, PathBuf},
    time::Duration,
};

use bmahs_device::Reach;
use bmahs_protocol::Address;
use serde::{Deserialize, Deserializer, de::Error};
use toml::Value;
use tracing::level_filters::LevelFilter;

use super::{ConflictPolicy, error::BACKSLASHES};
use crate::text::unify;

const ROOM: &str = "room:";

pub trait Setting: Sized {
    /// Whether its value must never be shown.
    const IS_SECRET: bool = false;

    /// The error says what was expected.
    fn from_text(text: &str) -> Result<Self, String>;

    fn from_items(_items: Vec<String>) -> Result<Self, String> {
        Err("expected one value, not a list".into())
    }

    /// Makes the relative paths in the value start from `folder`.
    fn anchor(&mut self, _folder: &Path) {}
}

/// A shell-style pattern that ignores case.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Glob {
    text: String,
    /// The library itself ignores case only in ASCII.
    unified: glob::Pattern,
}

impl Glob {
    pub fn literal(text: &str) -> Self {
        Self::new(glob::Pattern::escape(text)).expect("an escaped pattern is valid")
    }

    fn new(text: String) -> Result<Self, glob::PatternError> {
        Ok(Self { unified: glob::Pattern::new(&unify(&text))?, text })
    }

    /// Returns the text by which a pattern names a room.
    pub fn room_name(room: &str) -> String {
        format!("{ROOM}{room}")
    }

    pub fn is_room(&self) -> bool {
        self.text.starts_with(ROOM)
    }

    /// Returns true if it has the form `DEVICE__ACTION`.
    pub fn names_device(&self) -> bool {
        self.text.contains("__")
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }

    /// Whether it is `name` itself, written out.
    pub fn spells(&self, name: &str) -> bool {
        self.unified.as_str().eq_ignore_ascii_case(&unify(name))
    }

    pub fn has_wildcard(&self) -> bool {
        self.text.contains(['*', '?', '['])
    }

    /// Returns true if it is `DEVICE__PATTERN`, where the device's name is written out and has brackets that a pattern
    /// would take for a set.
    pub fn matches_under_bracketed(&self, device: &str, action: &str) -> bool {
        if !device.contains('[') {
            return false;
        }
        let Some((own_device, own_action)) = self.unified.as_str().rsplit_once("__") else { return false };
        own_device.eq_ignore_ascii_case(&unify(device))
            && Self::new(own_action.to_owned()).is_ok_and(|glob| glob.matches(action))
    }

    /// For `DEVICE__ACTION`, the pattern for all of that device's operations.
    pub fn device_part(&self) -> Option<Self> {
        let (device, _) = self.as_str().split_once("__")?;
        Self::from_text(&format!("{device}__*")).ok()
    }

    pub fn matches(&self, text: &str) -> bool {
        self.unified
            .matches_with(&unify(text), glob::MatchOptions { case_sensitive: false, ..glob::MatchOptions::new() })
    }
}

/// With a leading `~` as the home folder. No shell expands a path in a file or in a client's configuration.
pub(super) fn at_home(path: &Path) -> PathBuf {
    path.strip_prefix("~").ok().and_then(|rest| Some(dirs::home_dir()?.join(rest))).unwrap_or_else(|| path.into())
}

pub(super) fn from_toml<'de, D: Deserializer<'de>, T: Setting>(deserializer: D) -> Result<T, D::Error> {
    let text = |value| match value {
        Value::String(text) => Ok(text.trim().to_owned()),
        Value::Integer(number) => Ok(number.to_string()),
        Value::Float(number) => Ok(number.to_string()),
        Value::Boolean(flag) => Ok(flag.to_string()),
        other => Err(format!("expected text, a number or a boolean, not a {}", other.type_str())),
    };
    match Value::deserialize(deserializer)? {
        Value::Array(items) => items.into_iter().map(text).collect::<Result<_, _>>().and_then(T::from_items),
        value => text(value).and_then(|text| T::from_text(&text)),
    }
    .map_err(D::Error::custom)
}

impl<T: Setting> Setting for Vec<T> {
    const IS_SECRET: bool = T::IS_SECRET;

    fn from_text(text: &str) -> Result<Self, String> {
        Self::from_items(
            text.split([',', ';']).map(str::trim).filter(|item| !item.is_empty()).map(Into::into).collect(),
        )
    }

    fn from_items(items: Vec<String>) -> Result<Self, String> {
        items.iter().map(|item| T::from_text(item)).collect()
    }

    fn anchor(&mut self, folder: &Path) {
        for item in self {
            item.anchor(folder);
        }
    }
}

impl<T: Setting> Setting for Option<T> {
    const IS_SECRET: bool = T::IS_SECRET;

    fn from_text(text: &str) -> Result<Self, String> {
        T::from_text(text).map(Some)
    }

    fn anchor(&mut self, folder: &Path) {
        if let Some(value) = self {
            value.anchor(folder);
        }
    }
}

impl Setting for String {
    fn from_text(text: &str) -> Result<Self, String> {
        if text.is_empty() { Err("expected some text".into()) } else { Ok(text.into()) }
    }
}

impl Setting for PathBuf {
    fn from_text(text: &str) -> Result<Self, String> {
        if text.is_empty() {
            return Err("expected a path".into());
        }
        // TOML reads "D:\temp\new" without complaint, as a path with a tab and a line break.
        if text.contains(char::is_control) {
            return Err(format!("the path has a control character; {BACKSLASHES}"));
        }
        Ok(at_home(Path::new(text)))
    }

    fn anchor(&mut self, folder: &Path) {
        *self = folder.join(&*self).components().collect();
    }
}

impl Setting for bool {
    fn from_text(text: &str) -> Result<Self, String> {
        match &*text.to_ascii_lowercase() {
            "on" | "1" | "true" | "yes" => Ok(true),
            off if Reach::is_off(off) => Ok(false),
            _ => Err(format!("expected on or off, not {text:?}")),
        }
    }
}

impl Setting for u16 {
    fn from_text(text: &str) -> Result<Self, String> {
        text.parse().map_err(|_| format!("expected a whole number up to 65535, not {text:?}"))
    }
}

impl Setting for u32 {
    fn from_text(text: &str) -> Result<Self, String> {
        text.parse().map_err(|_| format!("expected a whole number, not {text:?}"))
    }
}

impl Setting for Duration {
    fn from_text(text: &str) -> Result<Self, String> {
        let seconds = text.parse().ok().filter(|seconds| *seconds > 0.0 && *seconds <= 1e8);
        seconds.map(Self::from_secs_f64).ok_or_else(|| format!("expected a positive number of seconds, not {text:?}"))
    }
}

impl Setting for Ipv4Addr {
    fn from_text(text: &str) -> Result<Self, String> {
        text.parse().map_err(|_| format!("expected an IPv4 address of this machine, not {text:?}"))
    }
}

impl Setting for Address {
    fn from_text(text: &str) -> Result<Self, String> {
        text.parse().map_err(|error| format!("{error}, not {text:?}"))
    }
}

impl Setting for Glob {
    fn from_text(text: &str) -> Result<Self, String> {
        // To the library `**` is about folders, and to a shell's `case` it is `*`.
        let mut single: Vec<char> = text.chars().collect();
        single.dedup_by(|a, b| *a == '*' && *b == '*');
        let single = String::from_iter(single);
        // Spaces around the parts are never meant, and would make a rule miss.
        let mut tidy = single.split("__").map(str::trim).collect::<Vec<_>>().join("__");
        if let Some((prefix, room)) = tidy.split_once(':')
            && prefix.trim_end().eq_ignore_ascii_case("room")
        {
            tidy = Self::room_name(room.trim_start());
        }
        Self::new(tidy).map_err(|error| format!("{text:?} is not a pattern: {}", error.msg))
    }
}

impl Setting for ConflictPolicy {
    fn from_text(text: &str) -> Result<Self, String> {
        match &*text.to_ascii_lowercase() {
            "warn" => Ok(Self::Warn),
            "isolate" => Ok(Self::Isolate),
            "off" => Ok(Self::Off),
            _ => Err(format!("expected warn, isolate or off, not {text:?}")),
        }
    }
}

impl Setting for LevelFilter {
    fn from_text(text: &str) -> Result<Self, String> {
        match &*text.to_ascii_lowercase() {
            "notset" | "trace" => Ok(Self::TRACE),
            "debug" => Ok(Self::DEBUG),
            "info" => Ok(Self::INFO),
            "warn" | "warning" => Ok(Self::WARN),
            "error" | "critical" | "fatal" => Ok(Self::ERROR),
            "off" => Ok(Self::OFF),
            _ => Err(format!("expected debug, info, warning, error or off, not {text:?}")),
        }
    }
}
