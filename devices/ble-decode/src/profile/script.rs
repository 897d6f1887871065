//! The source of an operation that is a script. This crate has no interpreter, so it only keeps the text.

use crate::Selector;

/// Such a function checks that code compiles. Its error is a line of the file, and what is wrong there.
pub type Compile = fn(&Code) -> Result<(), (u64, String)>;

#[derive(Debug)]
pub struct Script {
    /// The profile's scripts share this code.
    pub library: Option<Code>,
    pub code: Code,
    /// It may write only to these, so that every grant is checked before the first write.
    pub writes: Vec<Selector>,
    /// These are subscribed to before it starts.
    pub receives: Vec<Selector>,
}

/// This is a piece of Lua source.
#[derive(Clone, Debug)]
pub struct Code {
    pub text: String,
    /// It starts at this line of its file.
    pub line: u64,
}
