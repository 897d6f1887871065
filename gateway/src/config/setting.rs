//! The types of settings. Each is read in one way, from a variable or from TOML.

use std::{
    fmt::Debug,
    net::Ipv4Addr,
    path::{Path, PathBuf},
    time::Duration,
};

use bmahs_device::Reach;
use bmahs_protocol::Address;
use serde::{Deserialize, Deserializer, de::Error};
use toml::Value;
use tracing::level_filters::LevelFilter;

/// A duration is at most this long, so that adding it to a time cannot overflow.
const MAX_SECONDS: f64 = 1e8;
const SHORTEST_INTERVAL: Duration = Duration::from_secs(1);
/// This explains the usual cause of a control character or a bad escape in a path.
pub const BACKSLASH_HINT: &str =
    r"between double quotes a backslash begins an escape, so put a Windows path in single quotes, as in 'C:\Users\me'";

/// A type that a setting can have.
pub trait Setting: Sized {
    /// This is true if the value must never be shown.
    const IS_SECRET: bool = false;

    /// Reads the text of a variable, or a single value in the file. The error says what was expected.
    fn from_text(text: &str) -> Result<Self, String>;

    /// Reads a list in the file.
    fn from_items(_items: Vec<String>) -> Result<Self, String> {
        Err("expected one value, not a list".into())
    }

    /// Reads a value in the file. Only a setting that takes tables needs more than this.
    fn from_value(value: Value) -> Result<Self, String> {
        from_value(value)
    }

    /// Makes the relative paths in the value start from `folder`.
    fn anchor(&mut self, _folder: &Path) {}
}

/// A [`Setting`] of any type, as the code that reads the file and the variables sees it. An error leaves it unchanged.
pub trait AnySetting: Debug {
    fn set_from_text(&mut self, text: &str) -> Result<(), String>;

    fn set_from_toml(&mut self, value: Value) -> Result<(), String>;

    /// Makes the relative paths in the value start from `folder`.
    fn anchor_paths(&mut self, folder: &Path);
}

/// The time between two readings, which is a second or more.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Interval(pub Duration);

impl<T: Setting + Debug> AnySetting for T {
    fn set_from_text(&mut self, text: &str) -> Result<(), String> {
        *self = T::from_text(text)?;
        Ok(())
    }

    fn set_from_toml(&mut self, value: Value) -> Result<(), String> {
        *self = T::from_value(value)?;
        Ok(())
    }

    fn anchor_paths(&mut self, folder: &Path) {
        self.anchor(folder);
    }
}

/// Replaces a leading `~` with the home folder. No shell expands a path in a file or in a client's configuration.
pub fn expand_home(path: &Path) -> PathBuf {
    if let Ok(rest) = path.strip_prefix("~")
        && let Some(home) = dirs::home_dir()
    {
        return home.join(rest);
    }
    path.to_owned()
}

/// Reads a field of a table as a [`Setting`], for serde's `deserialize_with`.
pub fn from_toml<'de, D: Deserializer<'de>, T: Setting>(deserializer: D) -> Result<T, D::Error> {
    from_value(Value::deserialize(deserializer)?).map_err(D::Error::custom)
}

pub(super) fn from_value<T: Setting>(value: Value) -> Result<T, String> {
    match value {
        Value::Array(values) => {
            let items = values.into_iter().map(scalar_text).collect::<Result<_, _>>()?;
            T::from_items(items)
        }
        value => T::from_text(&scalar_text(value)?),
    }
}

/// Returns the text that a variable would hold for the same value.
fn scalar_text(value: Value) -> Result<String, String> {
    match value {
        Value::String(text) => Ok(text.trim().to_owned()),
        Value::Integer(number) => Ok(number.to_string()),
        Value::Float(number) => Ok(number.to_string()),
        Value::Boolean(flag) => Ok(flag.to_string()),
        other => Err(format!("expected text, a number or a boolean, not a {}", other.type_str())),
    }
}

impl<T: Setting> Setting for Vec<T> {
    const IS_SECRET: bool = T::IS_SECRET;

    fn from_text(text: &str) -> Result<Self, String> {
        let items = text.split([',', ';']).map(str::trim).filter(|item| !item.is_empty());
        items.map(T::from_text).collect()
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
            return Err(format!("the path has a control character; {BACKSLASH_HINT}"));
        }
        Ok(expand_home(Path::new(text)))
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
        match text.parse() {
            Ok(seconds) if seconds > 0.0 && seconds <= MAX_SECONDS => Ok(Self::from_secs_f64(seconds)),
            _ => Err(format!("expected a positive number of seconds, not {text:?}")),
        }
    }
}

impl Setting for Interval {
    fn from_text(text: &str) -> Result<Self, String> {
        let interval = Duration::from_text(text)?;
        if interval < SHORTEST_INTERVAL { Err("expected 1 second or more".into()) } else { Ok(Self(interval)) }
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
