//! The entry that a client's file has already, and whether a new one would drop a limit that it sets.

use std::path::Path;

use bmahs_gateway::config::{Setting, expand_home};
use bmahs_protocol::Fields;
use clap::ArgMatches;
use serde_json::Value;

use super::entry::{CA_VARIABLE, CONNECT, Entry, TOKEN_FILE_FLAG, TOKEN_VARIABLE};
use crate::{
    config::location::CONFIG_HOME_VARIABLE,
    front::{cli, remote::GatewayUrl},
};

const PROGRAM: &str = "bmahs-mcp";
/// These only fetch a package and start it. Any other command may set a policy that we cannot see.
const LAUNCHERS: [&str; 3] = ["uvx", "pipx", "npx"];
const LAUNCHER_WORDS: [&str; 3] = ["run", "-y", "--yes"];
/// Each of these keys gives a token to a gateway that the client reaches over HTTP.
pub const HTTP_TOKEN_KEYS: [&str; 4] = ["headers", "http_headers", "env_http_headers", "bearer_token_env_var"];
/// These keys give the program variables whose values are not in the entry.
const OUTSIDE_VARIABLE_KEYS: [&str; 2] = ["envFile", "env_vars"];
/// These variables choose the config file.
const CONFIG_VARIABLES: [&str; 3] = ["BMAHS_CONFIG", CONFIG_HOME_VARIABLE, "HOME"];
/// These variables limit nothing. A user may have set any other to keep this one client away from something.
const HARMLESS_PREFIXES: [&str; 4] = ["BMAHS_GATEWAY_", "BMAHS_LOG_LEVEL", "BMAHS_STATE_DIR", "BMAHS_AGENT_ID"];

pub struct OldEntry<'a> {
    fields: &'a Fields,
    pub flags: Flags,
}

/// What an entry's arguments say.
pub struct Flags {
    config: Option<String>,
    /// This is the URL of `connect`, in the one spelling that `setup` gives it.
    pub gateway: Option<String>,
    /// This is the flag that gives a token, with its value.
    pub token: Option<[String; 2]>,
}

impl<'a> OldEntry<'a> {
    /// Fails for an entry that does more than start this program as `setup` would. `program` is our own path.
    pub fn read(fields: &'a Fields, program: &str) -> Result<Self, String> {
        let args = fields.get("args").and_then(Value::as_array).into_iter().flatten();
        let args: Vec<_> = args.filter_map(Value::as_str).collect();
        let command = fields.get("command").and_then(Value::as_str).unwrap_or(program);
        let own_args = if command == program { Some(&args[..]) } else { own_args(command, &args) };
        match own_args.and_then(Flags::parse) {
            Some(flags) => Ok(Self { fields, flags }),
            // The command is not quoted, since it may hold a token.
            None => Err("its entry has a command of your own, which may set limits that would be lost. \
                         Change the entry by hand, or remove it"
                .into()),
        }
    }

    /// Returns true if the entry reaches a gateway by its URL.
    pub fn is_remote(&self) -> bool {
        self.flags.gateway.is_some() || self.fields.contains_key("url")
    }

    /// Refuses a `new` entry under which the client could do more. `flags` are those of `new`.
    pub fn check_no_limit_is_lost(&self, new: &Entry, flags: &Flags) -> Result<(), String> {
        self.check_config_stays(new, flags)?;
        self.check_gateway_stays(flags)?;
        for (name, value) in &new.variables {
            if *name != CA_VARIABLE && self.variable(name).is_some_and(|old| old != value) {
                return Err(format!("its entry has another {name} than this shell. Set the same, or remove the entry"));
            }
        }
        if flags.gateway.is_some()
            && self.flags.gateway.is_none()
            && let Some(source) = self.source_of_own_settings(new)
        {
            return Err(format!(
                "its entry has settings of its own in {source}, and those do not hold on a shared gateway. \
                 Give its token those limits, with --allow and --deny of `token add`, and remove the entry"
            ));
        }
        Ok(())
    }

    fn check_config_stays(&self, new: &Entry, flags: &Flags) -> Result<(), String> {
        let is_new_file =
            |old: &str| flags.config.as_deref().is_some_and(|file| expand_home(Path::new(old)) == Path::new(file));
        if let Some(file) = &self.flags.config {
            if is_new_file(file) {
                return Ok(());
            }
            return Err(format!(
                "its entry has `--config {file}`, whose policy would be lost. Pass that again, or remove the entry"
            ));
        }
        if flags.config.is_none() || self.variable("BMAHS_CONFIG").is_some_and(is_new_file) {
            return Ok(());
        }
        match self.source_of_own_config(new) {
            Some(source) => Err(format!(
                "its entry may choose its config file by {source}, and --config would override that. Remove the entry first"
            )),
            None => Ok(()),
        }
    }

    fn check_gateway_stays(&self, flags: &Flags) -> Result<(), String> {
        let is_remote = self.is_remote();
        if is_remote && flags.gateway.is_none() {
            return Err("its entry reaches a shared gateway, whose limits would be lost. \
                        Pass --gateway again, or remove the entry"
                .into());
        }
        // Only `connect` can carry a token over, and only to the gateway that it is for.
        let has_http_token = HTTP_TOKEN_KEYS.iter().any(|key| self.fields.contains_key(*key));
        let may_have_own_token =
            self.flags.token.is_some() || self.variable(TOKEN_VARIABLE).is_some() || self.outside_variables().is_some();
        let loses_token = has_http_token || (may_have_own_token && self.flags.gateway != flags.gateway);
        if is_remote && loses_token && flags.token.is_none() {
            return Err(
                "its entry has a token, whose limits would be lost. Pass --token too, or remove the entry".into()
            );
        }
        Ok(())
    }

    /// Returns what gives this client settings that an entry from `setup` alone would lack.
    fn source_of_own_settings(&self, new: &Entry) -> Option<&str> {
        let is_harmless = |name: &str| HARMLESS_PREFIXES.iter().any(|prefix| name.starts_with(prefix));
        for (name, _) in self.variables() {
            if name.starts_with("BMAHS_") && !is_harmless(name) {
                return Some(name);
            }
        }
        self.flags.config.as_deref().or_else(|| self.source_of_own_config(new))
    }

    /// Returns the variable or key by which this client may have another config file than this shell.
    fn source_of_own_config(&self, new: &Entry) -> Option<&str> {
        for (name, value) in self.variables() {
            let is_from_setup = new.variables.iter().any(|(ours, our_value)| *ours == name && our_value == value);
            if CONFIG_VARIABLES.contains(&name) && !is_from_setup {
                return Some(name);
            }
        }
        self.outside_variables()
    }

    fn outside_variables(&self) -> Option<&'static str> {
        OUTSIDE_VARIABLE_KEYS.into_iter().find(|key| self.fields.contains_key(*key))
    }

    fn variable(&self, wanted: &str) -> Option<&str> {
        self.variables().find(|(name, _)| *name == wanted).map(|(_, value)| value)
    }

    /// Returns the entry's variables. An empty one counts as unset, and one that is no text as set.
    fn variables(&self) -> impl Iterator<Item = (&str, &str)> {
        let variables = self.fields.get("env").and_then(Value::as_object).into_iter().flatten();
        let set = variables.filter(|(_, value)| *value != "");
        set.map(|(name, value)| (name.as_str(), value.as_str().unwrap_or_default()))
    }
}

impl Flags {
    /// Reads arguments by the program's own grammar. Returns `None` unless they are those of `serve` or `connect`.
    pub fn parse(args: &[impl AsRef<str>]) -> Option<Self> {
        let words = [PROGRAM].into_iter().chain(args.iter().map(AsRef::as_ref));
        let matches = cli::command().try_get_matches_from(words).ok()?;
        let mut flags = Self { config: text_of(&matches, "config"), gateway: None, token: None };
        match matches.subcommand() {
            None | Some(("serve", _)) => {}
            Some((CONNECT, connect)) => {
                flags.gateway = Some(GatewayUrl::from_text(&text_of(connect, "url")?).ok()?.to_string());
                if let Some(file) = text_of(connect, "token_file") {
                    flags.token = Some([TOKEN_FILE_FLAG.into(), file]);
                } else if let Some(token) = text_of(connect, "token") {
                    flags.token = Some(["--token".into(), token]);
                }
            }
            Some(_) => return None,
        }
        Some(flags)
    }
}

/// Returns the arguments that reach this program, or `None` if `command` starts something else.
fn own_args<'a>(command: &str, args: &'a [&'a str]) -> Option<&'a [&'a str]> {
    let file_name = Path::new(command).file_name()?.to_str()?;
    let name = file_name.trim_end_matches(".exe");
    if name == PROGRAM {
        return Some(args);
    }
    if !LAUNCHERS.contains(&name) {
        return None;
    }
    let position = args.iter().position(|arg| !LAUNCHER_WORDS.contains(arg))?;
    let package = args[position].split(['@', '=']).next()?;
    if package == PROGRAM { Some(&args[position + 1..]) } else { None }
}

fn text_of(matches: &ArgMatches, id: &str) -> Option<String> {
    Some(matches.get_raw(id)?.next()?.to_string_lossy().into_owned())
}
