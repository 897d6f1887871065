//! The source of an operation that is a script. This crate has no interpreter, so it only keeps the text.

use serde::Deserialize;

use super::Hex;
use crate::{Field, Selector};

/// Such a function checks that code compiles. Its error is a line of the file, and what is wrong there.
pub type Compile = fn(&Code) -> Result<(), (u64, String)>;

#[derive(Debug)]
pub struct Script {
    /// The profile's scripts share this code.
    pub library: Option<Code>,
    pub code: Code,
    /// It may write only to these, so that every grant is checked before the first write.
    pub writes: Vec<Alternatives>,
    /// These are subscribed to before it starts.
    pub receives: Vec<Alternatives>,
    /// These are sent if it ends early after a write, so that what it set in motion stops.
    pub on_abort: Vec<AbortWrite>,
    /// These give their units to the readings that it keeps.
    pub keeps: Vec<Field>,
}

/// Models of one family may have the same characteristic under different UUIDs, which are written with `or` between
/// them. The first that the peripheral has is used. The list is never empty.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct Alternatives(Vec<Selector>);

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AbortWrite {
    pub write: Selector,
    pub value: Hex,
}

/// This is a piece of Lua source.
#[derive(Clone, Debug)]
pub struct Code {
    pub text: String,
    /// It starts at this line of its file.
    pub line: u64,
}

impl Alternatives {
    /// Returns the first, which is what a script calls whichever is used.
    pub fn name(&self) -> Selector {
        self.0[0]
    }

    /// Returns the first that the peripheral has. If it has none, this is the very first, for an error to name.
    pub fn choose(&self, is_present: impl Fn(&Selector) -> bool) -> Selector {
        self.0.iter().copied().find(is_present).unwrap_or(self.name())
    }
}

impl TryFrom<String> for Alternatives {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.split(" or ").map(str::parse).collect::<Result<_, _>>().map(Self)
    }
}
