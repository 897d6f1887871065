//! Our entry among a client's servers, and what is kept of the entry that it replaces.

use bmahs_gateway::config::Setting;
use bmahs_protocol::{Fields, fields};
use serde_json::Value;

use crate::front::remote::GatewayUrl;

pub const CONNECT: &str = "connect";
pub const CONFIG_FLAG: &str = "--config";
pub const TOKEN_FILE_FLAG: &str = "--token-file";
pub const TOKEN_VARIABLE: &str = "BMAHS_GATEWAY_TOKEN";
pub const CA_VARIABLE: &str = "BMAHS_GATEWAY_CA";
/// These keys make a client use HTTP, so they cannot stand beside a command.
const HTTP_KEYS: [&str; 6] = ["type", "url", "headers", "http_headers", "env_http_headers", "bearer_token_env_var"];
/// Each of these keys, and each of these flags, gives a gateway a token.
const TOKEN_KEYS: [&str; 4] = ["headers", "http_headers", "env_http_headers", "bearer_token_env_var"];
const TOKEN_FLAGS: [&str; 2] = [TOKEN_FILE_FLAG, "--token"];
/// These variables limit nothing. A user may have set any other to keep this one client away from something.
const HARMLESS_PREFIXES: [&str; 4] = ["BMAHS_GATEWAY_", "BMAHS_LOG_LEVEL", "BMAHS_STATE_DIR", "BMAHS_AGENT_ID"];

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
        let old_args = args_of(old);
        let mut entry = self.clone();
        let mut dropped_variables = Vec::new();
        if gateway_in(&old_args) != gateway_in(&self.args) {
            // One gateway's token must not be sent to another.
            dropped_variables.extend([TOKEN_VARIABLE, CA_VARIABLE]);
        } else if token_flag_in(&self.args).is_some() {
            dropped_variables.push(TOKEN_VARIABLE);
        } else if let Some(flag_and_value) = token_flag_in(&old_args) {
            // Someone who has only moved the program need not have the token at hand.
            entry.args.extend(flag_and_value.map(String::from));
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

    /// Refuses to replace an entry whose own policy would then no longer hold.
    fn check_no_limit_is_lost(&self, old: &Fields) -> Result<(), String> {
        let old_args = args_of(old);
        let old_config = value_of(&old_args, CONFIG_FLAG);
        if let Some(file) = old_config
            && value_of(&self.args, CONFIG_FLAG).is_none()
        {
            return Err(format!(
                "its entry has `--config {file}`, whose policy would be lost. Pass --config again, or remove the entry"
            ));
        }
        let variables = variables_of(old);
        if gateway_in(&self.args).is_none() {
            let has_token = token_flag_in(&old_args).is_some()
                || variables.contains(&TOKEN_VARIABLE)
                || TOKEN_KEYS.iter().any(|key| old.contains_key(*key));
            if has_token {
                return Err("its entry reaches a gateway with a token, whose limits would be lost. \
                            Pass --gateway again, or remove the entry"
                    .into());
            }
            return Ok(());
        }
        if gateway_in(&old_args).is_some() {
            return Ok(());
        }
        let is_harmless = |name: &str| HARMLESS_PREFIXES.iter().any(|prefix| name.starts_with(prefix));
        let variable = variables.into_iter().find(|name| name.starts_with("BMAHS_") && !is_harmless(name));
        match variable.or(old_config) {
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

/// Returns the names of the entry's variables. An empty one counts as unset.
fn variables_of(entry: &Fields) -> Vec<&str> {
    let variables = entry.get("env").and_then(Value::as_object).into_iter().flatten();
    variables.filter(|(_, value)| *value != "").map(|(name, _)| name.as_str()).collect()
}

/// Returns the URL that comes after `connect`, in the one spelling that `setup` gives it.
fn gateway_in(args: &[String]) -> Option<String> {
    let mut after_connect = args.iter().skip_while(|arg| *arg != CONNECT);
    let url = after_connect.find_map(|arg| GatewayUrl::from_text(arg).ok())?;
    Some(url.to_string())
}

/// Returns the flag that gives a token, with its value.
fn token_flag_in(args: &[String]) -> Option<[&str; 2]> {
    TOKEN_FLAGS.into_iter().find_map(|flag| Some([flag, value_of(args, flag)?]))
}

/// Returns the value of `flag`, be it in the next word or after `=`.
fn value_of<'a>(args: &'a [String], flag: &str) -> Option<&'a str> {
    match args.iter().position(|arg| arg == flag) {
        Some(position) => args.get(position + 1).map(String::as_str),
        None => args.iter().find_map(|arg| arg.strip_prefix(flag)?.strip_prefix('=')),
    }
}
