//! The scalars of a workflow, with their variables filled in.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, HashSet},
    fmt::Display,
    str::FromStr,
    time::Duration,
};

use bmahs_ble_decode::yaml::Flaw;
use serde_saphyr::Spanned;

use super::NamedSelector;
use crate::payload::Payload;

const MAX_DURATION: Duration = Duration::from_secs(24 * 3600);
/// Variables may stand for this many bytes in one file, counting each use.
const MAX_FILLED: usize = 16 << 20;

/// A scalar is kept as it was typed, so that `0102` stays hex and a variable can stand for a number.
pub type Scalar = Spanned<String>;

/// This fills in `${name}`. That happens after the YAML is parsed, so a value cannot add a key or a step.
pub struct Variables {
    values: BTreeMap<String, String>,
    used: RefCell<HashSet<String>>,
    filled: Cell<usize>,
}

/// Reports a mistake at the line of a scalar.
pub fn flaw(at: &Scalar, message: impl Display) -> Flaw {
    (Some(at.referenced.line()), message.to_string())
}

impl Variables {
    pub fn new(values: BTreeMap<String, String>) -> Self {
        Self { values, used: RefCell::default(), filled: Cell::new(0) }
    }

    pub fn was_used(&self, name: &str) -> bool {
        self.used.borrow().contains(name)
    }

    /// Returns the scalar with its variables filled in.
    pub fn text(&self, scalar: &Scalar) -> Result<String, Flaw> {
        let mut filled = String::new();
        let mut rest = scalar.value.as_str();
        while let Some((before, after)) = rest.split_once("${") {
            if let Some(before) = before.strip_suffix('$') {
                filled.extend([before, "${"]);
                rest = after;
                continue;
            }
            let escape = "For those characters themselves, write $${";
            let (name, after) =
                after.split_once('}').ok_or_else(|| flaw(scalar, format!("${{ has no }}. {escape}")))?;
            let unset =
                || flaw(scalar, format!("the variable {name:?} has no value: give --var {name}=VALUE. {escape}"));
            let value = self.values.get(name).ok_or_else(unset)?;
            self.filled.update(|bytes| bytes + value.len());
            if self.filled.get() > MAX_FILLED {
                return Err(flaw(scalar, "its variables fill in more than 16 MiB"));
            }
            filled.extend([before, value]);
            self.used.borrow_mut().insert(name.into());
            rest = after;
        }
        Ok(filled + rest)
    }

    pub fn parse<T: FromStr>(&self, scalar: &Scalar, what: &str) -> Result<T, Flaw> {
        let text = self.text(scalar)?;
        text.trim().parse().map_err(|_| flaw(scalar, format!("{text:?} is not {what}")))
    }

    pub fn hex(&self, scalar: &Scalar) -> Result<Vec<u8>, Flaw> {
        let payload = Payload { hex: Some(self.text(scalar)?), ..Payload::default() };
        payload.bytes().map_err(|problem| flaw(scalar, problem))
    }

    pub fn count(&self, scalar: &Scalar) -> Result<usize, Flaw> {
        self.parse(scalar, "a count")
    }

    pub fn non_empty(&self, scalar: &Scalar, key: &str) -> Result<String, Flaw> {
        let text = self.text(scalar)?;
        if text.trim().is_empty() {
            return Err(flaw(scalar, format!("`{key}` must not be empty")));
        }
        Ok(text)
    }

    pub fn seconds(&self, scalar: Option<Scalar>, default: f64) -> Result<Duration, Flaw> {
        let Some(scalar) = scalar else { return Ok(Duration::from_secs_f64(default)) };
        match Duration::try_from_secs_f64(self.parse(&scalar, "a number of seconds")?) {
            Ok(duration) if duration <= MAX_DURATION => Ok(duration),
            _ => Err(flaw(&scalar, format!("a time must be 0 to {} seconds", MAX_DURATION.as_secs()))),
        }
    }

    pub fn characteristic(&self, scalar: &Scalar) -> Result<NamedSelector, Flaw> {
        let text = self.text(scalar)?;
        Ok(NamedSelector { selector: text.parse().map_err(|message| flaw(scalar, message))?, text })
    }
}
