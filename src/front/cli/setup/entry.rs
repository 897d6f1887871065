//! Our entry among a client's servers, and what is kept of the entry that it replaces.

use bmahs_protocol::{Fields, fields};
use serde_json::Value;

use super::old_entry::{Flags, HTTP_TOKEN_KEYS, OldEntry};

pub const CONNECT: &str = "connect";
pub const CONFIG_FLAG: &str = "--config";
pub const TOKEN_FILE_FLAG: &str = "--token-file";
pub const TOKEN_VARIABLE: &str = "BMAHS_GATEWAY_TOKEN";
pub const CA_VARIABLE: &str = "BMAHS_GATEWAY_CA";
/// These keys make a client use HTTP, so they cannot stand beside a command.
const HTTP_KEYS: [&str; 2] = ["type", "url"];

#[derive(Clone)]
pub struct Entry {
    pub command: String,
    pub args: Vec<String>,
    pub variables: Vec<(&'static str, String)>,
}

impl Entry {
    pub fn new(command: String) -> Self {
        Self { command, args: Vec::new(), variables: Vec::new() }
    }

    /// Returns the entry as a client's file has it. `is_typed` says whether the client wants `"type": "stdio"`.
    pub fn to_fields(&self, is_typed: bool) -> Fields {
        self.merged_into(Fields::new(), is_typed)
    }

    /// Returns what becomes of an `old` entry. The keys and variables that the user has added to it stay.
    pub fn replacing(&self, old: &Fields, is_typed: bool) -> Result<Fields, String> {
        let flags = Flags::parse(&self.args).ok_or("the new entry would not start the program")?;
        let old_entry = OldEntry::read(old, &self.command)?;
        old_entry.check_no_limit_is_lost(self, &flags)?;

        let mut kept = old.clone();
        kept.retain(|key, _| !HTTP_KEYS.contains(&key.as_str()) && !HTTP_TOKEN_KEYS.contains(&key.as_str()));
        let mut entry = self.clone();
        let mut dropped_variables = Vec::new();
        if old_entry.flags.gateway != flags.gateway {
            // One gateway's token must not be sent to another.
            dropped_variables.extend([TOKEN_VARIABLE, CA_VARIABLE]);
        } else if flags.token.is_some() {
            dropped_variables.push(TOKEN_VARIABLE);
        } else if let Some(flag_and_value) = old_entry.flags.token {
            // Someone who has only moved the program need not have the token at hand.
            entry.args.extend(flag_and_value);
        }
        if let Some(Value::Object(variables)) = kept.get_mut("env") {
            variables.retain(|name, _| !dropped_variables.contains(&name.as_str()));
        }
        Ok(entry.merged_into(kept, is_typed))
    }

    fn merged_into(&self, mut entry: Fields, is_typed: bool) -> Fields {
        if is_typed {
            entry.insert("type".into(), "stdio".into());
        }
        entry.extend(fields! { "command": self.command, "args": self.args });
        let mut variables = entry.get("env").and_then(Value::as_object).cloned().unwrap_or_default();
        for (name, value) in &self.variables {
            variables.insert((*name).into(), value.as_str().into());
        }
        if !variables.is_empty() || entry.contains_key("env") {
            entry.insert("env".into(), variables.into());
        }
        entry
    }
}
