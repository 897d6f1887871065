//! What the user lets a check do, and how long it waits.

use std::{str::FromStr, time::Duration};

/// All of a check's agent ids start with this.
pub const AGENT_PREFIX: &str = "bmahs-mcp-check";

pub struct CheckPlan {
    pub may_occupy: bool,
    pub may_call: Vec<AllowedCall>,
    pub may_view: bool,
    pub may_stream: bool,
    /// The check may wait for the protocol's timers to run out.
    pub slow: bool,
    pub manual_steps: Vec<ManualStep>,
    /// The check waits this long for anything that a device should do at once.
    pub timeout: Duration,
    /// Tells the user what to do, or what takes so long.
    pub tell_user: fn(&str),
}

/// An action that may be carried out, with its arguments: `brightness:level=40`.
#[derive(Clone, Debug, PartialEq)]
pub struct AllowedCall {
    pub action: String,
    pub args: Vec<(String, String)>,
}

/// Something that only a person can do to the device.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
#[allow(clippy::doc_paragraphs_missing_punctuation, reason = "the variants' comments are the text of --help")]
pub enum ManualStep {
    /// You stop the device and start it again
    Restart,
    /// You give the device another address
    Move,
}

impl CheckPlan {
    /// Returns true if the check may occupy the device.
    ///
    /// A control occupies an exclusive device anyway, so every other permission includes this one.
    pub(crate) fn may_hold(&self) -> bool {
        self.may_occupy || self.may_view || self.may_stream || !self.may_call.is_empty()
    }
}

impl FromStr for AllowedCall {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const FORM: &str = "the form is ACTION or ACTION:NAME=VALUE,NAME=VALUE";
        let (action, pairs) = text.split_once(':').unwrap_or((text, ""));
        let mut call = Self { action: action.trim().to_owned(), args: Vec::new() };
        if call.action.is_empty() {
            return Err(FORM);
        }
        if pairs.is_empty() {
            return Ok(call);
        }
        for part in pairs.split(',') {
            if let Some((name, value)) = part.split_once('=') {
                call.args.push((name.trim().to_owned(), value.to_owned()));
            } else {
                // The comma was part of the previous value.
                let (_, value) = call.args.last_mut().ok_or(FORM)?;
                value.push(',');
                value.push_str(part);
            }
        }
        Ok(call)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_may_hold_commas_and_colons() {
        let call: AllowedCall = "show:message=Back at 6:30, love,size=2".parse().unwrap();
        let args = [("message", "Back at 6:30, love"), ("size", "2")].map(|(name, value)| (name.into(), value.into()));
        assert_eq!(call, AllowedCall { action: "show".into(), args: args.into() });
        assert!("on".parse::<AllowedCall>().unwrap().args.is_empty());
        assert!("on:40".parse::<AllowedCall>().is_err() && ":level=1".parse::<AllowedCall>().is_err());
    }
}
