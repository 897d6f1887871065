//! YAML, with mistakes told by line.

use serde::de::DeserializeOwned;
use serde_saphyr::{Error, UserMessageFormatter};

/// A flaw is the number of the line to blame, if there is one, and what is wrong.
pub type Flaw = (Option<u64>, String);

/// Parses a document. With `strict_booleans`, words such as `on` and `no` are text.
pub fn parse<T: DeserializeOwned>(text: &str, strict_booleans: bool) -> Result<T, Flaw> {
    let options = serde_saphyr::options! { strict_booleans: strict_booleans, with_snippet: false };
    serde_saphyr::from_str_with_options(text, options).map_err(|error| {
        let line = error.location().map(|location| location.line());
        (line, explain(&error, text))
    })
}

/// Says what is wrong with `text`, in words for whoever wrote it.
fn explain(error: &Error, text: &str) -> String {
    let message = match error {
        Error::NullIntoString { .. } => "a value is missing".into(),
        Error::InvalidScalar { ty: "boolean", .. } => "expected true or false".into(),
        Error::InvalidScalar { ty, .. } => format!("expected a number that fits {ty}, without quotes"),
        _ => error.render_with_formatter(&UserMessageFormatter),
    };
    let what = message.rsplit_once(" at line ").map_or(&*message, |(what, _)| what);
    // Text that is pasted from a page often has these, and they look like spaces.
    match text.lines().position(|line| line.contains('\u{a0}')) {
        Some(index) => format!("{what}; line {} has a no-break space, which YAML does not take for a space", index + 1),
        None => what.to_owned(),
    }
}
