//! `token`: who may use the shared gateway.

use std::{
    process::ExitCode,
    time::{Duration, UNIX_EPOCH},
};

use bmahs_device::unix_time;
use bmahs_protocol::{Fields, fields};

use super::{Exit, Setup, output};
use crate::{
    access::{Grants, Named, Store, Tokens},
    config::{Glob, Setting, check_pattern},
    text,
};

#[derive(clap::Subcommand)]
pub enum Token {
    /// Make a token and print it, once. From then on `http` lets nobody in without one
    Add {
        /// What devices and the audit trail will call its holder
        name: String,
        /// Allow only operations that change nothing
        #[arg(long)]
        read_only: bool,
        /// Allow only what matches: a tool name, an action, a device id or room:NAME
        #[arg(long, value_name = "GLOB", value_parser = patterns)]
        allow: Vec<Patterns>,
        /// Refuse what matches, even if it is allowed
        #[arg(long, value_name = "GLOB", value_parser = patterns)]
        deny: Vec<Patterns>,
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

/// One flag's patterns. As in `BMAHS_TOOL_DENY`, commas separate them.
type Patterns = Vec<String>;

impl Token {
    pub fn run(self, setup: &Setup) -> Exit {
        if setup.demo {
            return Err("leave out --demo: tokens are real, and a demo gateway asks for them too".into());
        }
        let dir = setup.config.state()?;
        let (tokens, grants) = (Store::<Tokens>::new(&dir), Store::<Grants>::new(&dir));
        match self {
            Self::Add { name, read_only, allow, deny, operator } => {
                for (list, patterns) in [("--allow", &allow), ("--deny", &deny)] {
                    for pattern in patterns.iter().flatten() {
                        check_pattern(list, &Glob::from_text(pattern)?, &setup.live.devices)
                            .map_err(|problem| format!("{list}: {problem}"))?;
                    }
                }
                let secret = tokens.update(|tokens| match operator {
                    true => tokens.add_operator(&name),
                    false => tokens.add(&name, read_only, allow.concat(), deny.concat()),
                })?;
                if !output::line(secret.expose()) {
                    return Err(format!("the token could not be printed; revoke {name} and add it again").into());
                }
                output::note(match operator {
                    true => {
                        "It is not shown again. Sign in to the console with it, and give it to no agent.\n\
                        From now on each MCP client needs a token too: `bmahs-mcp token add NAME`."
                    }
                    false => "It is not shown again. Clients send it as `Authorization: Bearer TOKEN`.",
                });
            }
            Self::List { json } => list(&tokens.read()?.unwrap_or_default(), &grants.read()?.unwrap_or_default(), json),
            // Only a grant's name has a dot.
            Self::Revoke { name } if name.contains('.') => grants.update(|grants| grants.revoke(&name))?,
            Self::Revoke { name } => tokens.update(|tokens| tokens.revoke(&name))?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn list(tokens: &Tokens, grants: &Grants, json: bool) {
    let entry = |name: &str, kind: &str, issued: u64, token: Option<&Named>| {
        let (allow, deny) = token.map_or((&[][..], &[][..]), |token| (&token.allow, &token.deny));
        let read_only = token.is_some_and(|token| token.read_only);
        let issued = humantime::format_rfc3339(UNIX_EPOCH + Duration::from_secs(issued)).to_string();
        fields! { "name": name, "kind": kind, "read_only": read_only, "allow": allow, "deny": deny, "issued": issued }
    };
    let mut entries: Vec<_> =
        tokens.tokens.iter().map(|token| entry(&token.name, "token", token.created, Some(token))).collect();
    entries.extend(tokens.operators.iter().map(|token| entry(&token.name, "operator", token.created, None)));
    for grant in grants.grants.iter().filter(|grant| grant.is_current(unix_time())) {
        let approver = tokens.tokens.iter().find(|token| token.hash == grant.approver);
        if approver.is_some() || grant.by_shared {
            entries.push(entry(&grant.name, "oauth", grant.issued(), approver));
        }
    }
    if json {
        output::line(text::json(&fields! { "tokens": entries }, true));
    } else if entries.is_empty() {
        output::note("There is no token. Make one with `bmahs-mcp token add NAME`.");
    } else {
        let row = |entry: &Fields| {
            let cell = |key| match entry[key].as_array() {
                Some(items) => items.iter().filter_map(|item| item.as_str()).collect::<Vec<_>>().join(","),
                None => entry[key].as_str().unwrap_or_default().to_owned(),
            };
            let rights = if entry["read_only"] == true { "read-only" } else { "control" };
            [cell("name"), cell("kind"), rights.to_owned(), cell("allow"), cell("deny"), cell("issued")]
        };
        output::table(["NAME", "KIND", "RIGHTS", "ALLOW", "DENY", "ISSUED"], entries.iter().map(row));
    }
}

/// An empty `--allow "$UNSET"` must not make a token that may do everything.
fn patterns(text: &str) -> Result<Patterns, String> {
    Some(Patterns::from_text(text)?).filter(|patterns| !patterns.is_empty()).ok_or("expected a pattern".into())
}
