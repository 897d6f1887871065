//! `token`: who may use the shared gateway.

use std::process::ExitCode;

use bmahs_device::unix_time;
use bmahs_gateway::{
    config::{Glob, Setting, devices::Devices},
    text,
};
use bmahs_protocol::fields;
use jiff::Timestamp;
use serde::Serialize;

use super::{CommandEnv, Exit, invitation::Invitation, output};
use crate::{
    access::{Grants, Named, Store, Tokens},
    config::check_pattern,
};

#[derive(clap::Subcommand)]
pub enum TokenCommand {
    /// Make a token and print it, once. From then on `http` lets nobody in without one
    Add {
        /// What devices and the audit trail will call its holder
        name: String,
        /// Allow only operations that change nothing
        #[arg(long)]
        read_only: bool,
        /// Allow only what matches: a tool name, an action, a device id or room:NAME
        #[arg(long, value_name = "GLOB", value_parser = not_empty)]
        allow: Vec<String>,
        /// Refuse what matches, even if it is allowed
        #[arg(long, value_name = "GLOB", value_parser = not_empty)]
        deny: Vec<String>,
        /// Make it for a person, to sign in to the console with. MCP does not accept it
        #[arg(long, conflicts_with_all = ["read_only", "allow", "deny"])]
        operator: bool,
    },
    /// Show the tokens and OAuth grants, with their rights
    List {
        #[arg(long)]
        json: bool,
    },
    /// End a token or an OAuth grant, with its sessions and leases
    Revoke { name: String },
}

/// A token or an OAuth grant, as `token list` shows it.
#[derive(Serialize)]
struct ListedToken {
    name: String,
    kind: &'static str,
    read_only: bool,
    allow: Vec<String>,
    deny: Vec<String>,
    issued: String,
}

impl TokenCommand {
    pub async fn run(self, env: &CommandEnv) -> Exit {
        if env.demo {
            return Err("leave out --demo: tokens are real, and a demo gateway asks for them too".into());
        }
        let dir = env.config.state()?;
        let tokens = Store::<Tokens>::new(&dir);
        let grants = Store::<Grants>::new(&dir);
        match self {
            Self::Add { name, operator: true, .. } => {
                let secret = tokens.update(|tokens| tokens.add_operator(&name))?;
                print_secret(&name, secret.expose())?;
                output::note(
                    "It is not shown again. Sign in to the console with it, and give it to no agent.\n\
                     From now on each MCP client needs a token too: `bmahs-mcp token add NAME`.",
                );
                if let Some(invitation) = Invitation::of_running_gateway(&dir).await {
                    output::note(invitation.for_operator());
                }
            }
            Self::Add { name, read_only, allow, deny, operator: false } => {
                let mut live = env.live.clone();
                live.load_stored(&env.config)?;
                let allow = checked_patterns("--allow", &allow, &live.devices)?;
                let deny = checked_patterns("--deny", &deny, &live.devices)?;
                let secret = tokens.update(|tokens| tokens.add(&name, read_only, allow, deny))?;
                print_secret(&name, secret.expose())?;
                output::note("It is not shown again. Clients send it as `Authorization: Bearer TOKEN`.");
                if let Some(invitation) = Invitation::of_running_gateway(&dir).await {
                    output::note(invitation.for_client(&name, &secret));
                }
            }
            Self::List { json } => {
                let listed = list(&tokens.read()?.unwrap_or_default(), &grants.read()?.unwrap_or_default());
                print_list(&listed, json);
            }
            // Only a grant's name has a dot.
            Self::Revoke { name } if name.contains('.') => grants.update(|grants| grants.revoke(&name))?,
            Self::Revoke { name } => tokens.update(|tokens| tokens.revoke(&name))?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

impl ListedToken {
    /// Makes an entry that has the rights of the token `rights_of`, or else no limits.
    fn new(name: &str, kind: &'static str, issued: u64, rights_of: Option<&Named>) -> Self {
        Self {
            name: name.to_owned(),
            kind,
            read_only: rights_of.is_some_and(|token| token.read_only),
            allow: rights_of.map(|token| token.allow.clone()).unwrap_or_default(),
            deny: rights_of.map(|token| token.deny.clone()).unwrap_or_default(),
            issued: Timestamp::from_second(issued.cast_signed()).unwrap_or_default().to_string(),
        }
    }

    fn table_row(&self) -> [String; 6] {
        let rights = if self.read_only { "read-only" } else { "control" };
        [
            self.name.clone(),
            self.kind.into(),
            rights.into(),
            self.allow.join(","),
            self.deny.join(","),
            self.issued.clone(),
        ]
    }
}

/// Returns all the patterns that were given with `flag`, if each of them is valid.
fn checked_patterns(flag: &str, given: &[String], devices: &Devices) -> Result<Vec<String>, String> {
    let mut patterns = Vec::new();
    for text in given {
        if devices.has_name_with_comma_in(text) {
            return Err(format!("{flag}: {text:?} would be split inside a name or a room. Write ? for its , or ;"));
        }
        patterns.extend(Vec::<String>::from_text(text)?);
    }
    for pattern in &patterns {
        let glob = Glob::from_text(pattern)?;
        check_pattern(flag, &glob, devices).map_err(|problem| format!("{flag}: {problem}"))?;
    }
    Ok(patterns)
}

fn print_secret(name: &str, secret: &str) -> Result<(), String> {
    if output::line(secret) {
        Ok(())
    } else {
        Err(format!("the token could not be printed; revoke {name} and add it again"))
    }
}

fn list(tokens: &Tokens, grants: &Grants) -> Vec<ListedToken> {
    let mut listed = Vec::new();
    for token in &tokens.tokens {
        listed.push(ListedToken::new(&token.name, "token", token.created, Some(token)));
    }
    for token in &tokens.operators {
        listed.push(ListedToken::new(&token.name, "operator", token.created, None));
    }
    for grant in grants.grants.iter().filter(|grant| grant.is_current(unix_time())) {
        // A grant has the rights of the token that approved it, and ends with that token.
        let approver = tokens.tokens.iter().find(|token| token.hash == grant.approver);
        if approver.is_some() || grant.by_shared {
            listed.push(ListedToken::new(&grant.name, "oauth", grant.issued(), approver));
        }
    }
    listed
}

fn print_list(listed: &[ListedToken], json: bool) {
    if json {
        output::line(text::json(&fields! { "tokens": listed }, true));
    } else if listed.is_empty() {
        output::note("There is no token. Make one with `bmahs-mcp token add NAME`.");
    } else {
        output::table(["NAME", "KIND", "RIGHTS", "ALLOW", "DENY", "ISSUED"], listed.iter().map(ListedToken::table_row));
    }
}

/// Refuses a flag without a pattern. An empty `--allow "$UNSET"` must not make a token that may do everything.
fn not_empty(text: &str) -> Result<String, String> {
    if Vec::<String>::from_text(text)?.is_empty() { Err("expected a pattern".into()) } else { Ok(text.into()) }
}
