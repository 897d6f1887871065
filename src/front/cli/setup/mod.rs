//! `setup`: what to give an MCP client, so that it starts this program.

mod apply;
mod client;
mod entry;
mod launch;
mod merge;
mod old_entry;
pub mod other_gateways;

use std::{path::PathBuf, process::ExitCode};

use bmahs_gateway::text;

pub use self::client::McpClient;
use self::launch::Launch;
use super::{CommandEnv, Exit, output};
use crate::config::{Secret, given_variables};

/// The server's name is short, because clients put it before each tool's name and limit the length of the two.
const SERVER_NAME: &str = "bmahs";
const POLICY_DOES_NOT_TRAVEL: &str = "this machine's policy does not hold on that gateway. Give the client's token \
                                      those limits there, with --allow and --deny of `token add`";

#[derive(clap::Args)]
pub struct SetupClient {
    /// With --apply there may be several
    #[arg(required = true, value_name = "CLIENT")]
    clients: Vec<McpClient>,
    /// Merge the entry into the client's file, and leave a backup
    #[arg(long)]
    apply: bool,
    /// The file to merge it into [default: the client's file for this user]
    #[arg(long, requires = "apply")]
    file: Option<PathBuf>,
    /// Only a token that is given here is passed on, not one from a variable or the file.
    #[arg(from_global)]
    token: Option<Secret>,
}

impl SetupClient {
    pub fn run(self, env: &CommandEnv) -> Exit {
        if self.clients.len() > 1 && (!self.apply || self.file.is_some()) {
            return Err("several clients go with --apply, and without --file".into());
        }
        let launch = Launch::new(env, self.token.clone())?;
        let exit = if self.apply { self.apply_to_each(&launch, env) } else { print(self.clients[0], &launch)? };
        if env.gateway.is_some() && self.token.is_none() {
            output::note("\nIf the gateway asks for a token, add --token, with one from `bmahs-mcp token add NAME`.");
        }
        if launch.leaves_policy_behind {
            output::note(format_args!("\nNote that {POLICY_DOES_NOT_TRAVEL}."));
        }
        let lost: Vec<_> = given_variables().map(|(name, _)| name).filter(|name| !launch.passes_on(name)).collect();
        if !lost.is_empty() {
            let lost = text::plain(&lost.join(", ")).into_owned();
            output::note(format_args!("\nThe client may not see {lost}. Put what it needs in the config file."));
        }
        Ok(exit)
    }

    /// Sets up each client. One whose file cannot be changed does not hold up the others.
    fn apply_to_each(&self, launch: &Launch, env: &CommandEnv) -> ExitCode {
        let mut exit = ExitCode::SUCCESS;
        for &client in &self.clients {
            match apply::run(client, self.file.as_deref(), launch, env) {
                Ok(report) => {
                    output::line(format_args!("{client}: {}", text::plain(&report)));
                }
                Err(error) => {
                    output::note(format_args!("bmahs-mcp: {client}: {}", text::plain(&error.to_string())));
                    exit = ExitCode::FAILURE;
                }
            }
        }
        exit
    }
}

fn print(client: McpClient, launch: &Launch) -> Exit {
    output::note(format_args!("{}\n", client.instruction()));
    output::line(client.render(&launch.entry_with_token(client))?.trim_end());
    Ok(ExitCode::SUCCESS)
}
