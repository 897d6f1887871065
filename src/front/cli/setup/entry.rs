//! Our entry among a client's servers, and what is kept of the entry that it replaces.

use bmahs_protocol::{Fields, fields};
use serde_json::Value;

pub const CONNECT: &str = "connect";
pub const CONFIG_FLAG: &str = "--config";
pub const TOKEN_VARIABLE: &str = "BMAHS_GATEWAY_TOKEN";
pub const CA_VARIABLE: &str = "BMAHS_GATEWAY_CA";
/// These keys make a client use HTTP, so they cannot stand beside a command.
const HTTP_KEYS: [&str; 6] = ["type", "url", "headers", "http_headers", "env_http_headers", "bearer_token_env_var"];
/// A user may have set these variables to keep this one client away from something.
const LIMIT_PREFIXES: [&str; 3] = ["BMAHS_TOOL_", "BMAHS_APPROV", "BMAHS_CONFIG"];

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
        self.check_no_limit_is_lost(old)?;
        let mut kept = old.clone();
        kept.retain(|key, _| !HTTP_KEYS.contains(&key.as_str()));
        let is_same_gateway = gateway_in(&args_of(old)) == gateway_in(&self.args);
        if !is_same_gateway && let Some(Value::Object(variables)) = kept.get_mut("env") {
            // One gateway's token must not be sent to another.
            variables.retain(|name, _| name != TOKEN_VARIABLE && name != CA_VARIABLE);
        }
        Ok(self.merged_into(kept, is_typed))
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

    /// Refuses to replace an entry whose own policy would then no longer hold.
    fn check_no_limit_is_lost(&self, old: &Fields) -> Result<(), String> {
        let old_args = args_of(old);
        let old_config = config_in(&old_args);
        if let Some(file) = old_config
            && config_in(&self.args).is_none()
        {
            return Err(format!(
                "its entry has `--config {file}`, whose policy would be lost. Pass --config again, or remove the entry"
            ));
        }
        let moves_to_a_gateway = gateway_in(&self.args).is_some() && gateway_in(&old_args).is_none();
        if !moves_to_a_gateway {
            return Ok(());
        }
        let mut variables = old.get("env").and_then(Value::as_object).into_iter().flat_map(Fields::keys);
        let variable = variables.find(|name| LIMIT_PREFIXES.iter().any(|prefix| name.starts_with(prefix)));
        match variable.map(String::as_str).or(old_config) {
            Some(limit) => Err(format!(
                "its entry has settings of its own in {limit}, and those do not hold on a shared gateway. \
                 Give its token those limits, with --allow and --deny of `token add`, and remove the entry"
            )),
            None => Ok(()),
        }
    }
}

fn args_of(entry: &Fields) -> Vec<String> {
    let args = entry.get("args").and_then(Value::as_array).into_iter().flatten();
    args.filter_map(Value::as_str).map(String::from).collect()
}

fn gateway_in(args: &[String]) -> Option<&str> {
    word_after(args, CONNECT)
}

fn config_in(args: &[String]) -> Option<&str> {
    word_after(args, CONFIG_FLAG).or_else(|| args.iter().find_map(|arg| arg.strip_prefix("--config=")))
}

fn word_after<'a>(args: &'a [String], word: &str) -> Option<&'a str> {
    let position = args.iter().position(|arg| arg == word)?;
    args.get(position + 1).map(String::as_str)
}
