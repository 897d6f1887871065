//! What the user lets a check do, and how long it waits.

use std::{str::FromStr, time::Duration};

/// What all of a check's agent ids start with.
pub const AGENT: &str = "bmahs-mcp-check";

pub struct Plan {
    pub may_occupy: bool,
    pub may_call: Vec<Permit>,
    pub may_view: bool,
    pub may_stream: bool,
    /// Whether to sit through the protocol's timers.
    pub slow: bool,
    pub chores: Vec<Chore>,
    /// For anything that a device should do at once.
    pub patience: Duration,
    /// Tells the user what to do, or what takes so long.
    pub say: fn(&str),
}

/// An action that may be carried out, with its arguments: `brightness:level=40`.
#[derive(Clone, Debug, PartialEq)]
pub struct Permit {
    pub action: String,
    pub args: Vec<(String, String)>,
}

/// Something that only a person can do to the device.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Chore {
    /// You stop the device and start it again
    Restart,
    /// You give the device another address
    Move,
}

impl Plan {
    /// A control occupies an exclusive device anyway, so each permission includes that one.
    pub(crate) fn may_hold(&self) -> bool {
        self.may_occupy || self.may_view || self.may_stream || !self.may_call.is_empty()
    }
}

impl FromStr for Permit {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const FORM: &str = "the form is ACTION or ACTION:NAME=VALUE,NAME=VALUE";
        let (action, pairs) = text.split_once(':').unwrap_or((text, ""));
        let mut args = Vec::<(String, String)>::new();
        for part in pairs.split(',').filter(|_| !pairs.is_empty()) {
            match part.split_once('=') {
                Some((name, value)) => args.push((name.trim().to_owned(), value.to_owned())),
                // A comma inside a value.
                None => args.last_mut().ok_or(FORM)?.1.extend([",", part]),
            }
        }
        let action = action.trim().to_owned();
        if action.is_empty() { Err(FORM) } else { Ok(Self { action, args }) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_may_hold_commas_and_colons() {
        let permit: Permit = "show:message=Back at 6:30, love,size=2".parse().unwrap();
        let args = [("message", "Back at 6:30, love"), ("size", "2")].map(|(name, value)| (name.into(), value.into()));
        assert_eq!(permit, Permit { action: "show".into(), args: args.into() });
        assert!("on".parse::<Permit>().unwrap().args.is_empty());
        assert!("on:40".parse::<Permit>().is_err() && ":level=1".parse::<Permit>().is_err());
    }
}
