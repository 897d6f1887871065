//! The patterns by which the operator names devices, rooms and actions.

use super::Setting;
use crate::text::unify;

const ROOM_PREFIX: &str = "room:";

/// A shell-style pattern that ignores case.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Glob {
    text: String,
    /// This is made from the text after [`unify`], since the library itself ignores case only in ASCII.
    unified: glob::Pattern,
}

impl Glob {
    /// Returns the pattern that fits only `text`.
    pub fn literal(text: &str) -> Self {
        Self::new(glob::Pattern::escape(text)).expect("an escaped pattern is valid")
    }

    fn new(text: String) -> Result<Self, glob::PatternError> {
        Ok(Self { unified: glob::Pattern::new(&unify(&text))?, text })
    }

    /// Returns the text by which a pattern names a room.
    pub fn room_name(room: &str) -> String {
        format!("{ROOM_PREFIX}{room}")
    }

    pub fn is_room(&self) -> bool {
        self.text.starts_with(ROOM_PREFIX)
    }

    /// Returns true if it has the form `DEVICE__ACTION`.
    pub fn names_device(&self) -> bool {
        self.text.contains("__")
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }

    /// Returns true if it is `name` itself, written out.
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

    /// Returns the pattern for all of the device's operations, if this one is `DEVICE__ACTION`.
    pub fn device_part(&self) -> Option<Self> {
        let (device, _) = self.as_str().split_once("__")?;
        Self::from_text(&format!("{device}__*")).ok()
    }

    pub fn matches(&self, text: &str) -> bool {
        let options = glob::MatchOptions { case_sensitive: false, ..glob::MatchOptions::new() };
        self.unified.matches_with(&unify(text), options)
    }
}

impl Setting for Glob {
    fn from_text(text: &str) -> Result<Self, String> {
        Self::new(tidy(text)).map_err(|error| format!("{text:?} is not a pattern: {}", error.msg))
    }
}

/// Returns a pattern as the operator must have meant it.
fn tidy(pattern: &str) -> String {
    // To the library `**` is about folders, and to a shell's `case` it is `*`.
    let mut chars: Vec<char> = pattern.chars().collect();
    chars.dedup_by(|a, b| *a == '*' && *b == '*');
    let pattern = String::from_iter(chars);

    // Spaces around the parts are never meant, and would make a rule miss.
    let parts: Vec<_> = pattern.split("__").map(str::trim).collect();
    let pattern = parts.join("__");

    match pattern.split_once(':') {
        Some((prefix, room)) if prefix.trim_end().eq_ignore_ascii_case("room") => Glob::room_name(room.trim_start()),
        _ => pattern,
    }
}
