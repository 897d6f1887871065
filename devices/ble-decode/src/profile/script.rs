//! The source of an operation that is a script. This crate has no interpreter, so it only keeps the text.

use crate::Selector;

/// Checks that code compiles. The error is a line of the file, and what is wrong there.
pub type Compile = fn(&Code) -> Result<(), (u64, String)>;

#[derive(Debug)]
pub struct Script {
    /// The code that the profile's scripts share.
    pub library: Option<Code>,
    pub code: Code,
    /// It may write only to these, so that every grant is checked before the first write.
    pub writes: Vec<Selector>,
    /// These are subscribed to before it starts.
    pub receives: Vec<Selector>,
}

/// Lua source.
#[derive(Clone, Debug)]
pub struct Code {
    pub text: String,
    /// The line of its file at which it starts.
    pub line: u64,
}
