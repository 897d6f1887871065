//! `ctl`: one action on one device.

use std::{process::ExitCode, time::Duration};

use bmahs_device::stop_signal;
use bmahs_gateway::{
    config::Setting,
    session::{CallArgs, CallReport},
    text,
};
use bmahs_protocol::{Fields, Hello, common, ttl};

use super::{
    CommandEnv, Exit, USAGE,
    caller::{CallerOptions, is_ok},
    output,
};
use crate::tools::argument_notes;

/// A device that is not known yet may take this long to turn up.
const SEARCH_TIMEOUT: Duration = Duration::from_secs(4);

type TextArgs = Vec<(String, String)>;

#[derive(clap::Args)]
pub struct Ctl {
    /// The device's exact id or name
    device: String,
    /// Leave it out to list the device's actions
    action: Option<String>,
    /// An argument, which gets the type that the action declares. `token=...` uses a lease that was kept
    #[arg(long = "arg", value_name = "NAME=VALUE", requires = "action")]
    args: Vec<String>,
    /// The length of the lease on an exclusive device
    #[arg(long, value_name = "SECONDS")]
    ttl: Option<u32>,
    /// Keep the lease afterwards, and print its token
    #[arg(long)]
    no_release: bool,
    /// How long to wait for the device's reply [default: 30]
    #[arg(long, value_name = "SECONDS", value_parser = Duration::from_text)]
    timeout: Option<Duration>,
    /// How long to wait for a device that another agent holds
    #[arg(long, value_name = "SECONDS")]
    wait: Option<u32>,
}

impl Ctl {
    pub async fn run(self, env: CommandEnv) -> Exit {
        let mut args = parse_args(&self.args)?;
        let token = take_token(&mut args);
        if self.ttl.is_some_and(|ttl| ttl < ttl::MIN) {
            return Err(format!("--ttl must be at least {} seconds", ttl::MIN).into());
        }
        let options = CallerOptions {
            ttl: self.ttl,
            wait: Duration::from_secs(self.wait.unwrap_or(0).into()),
            timeout: self.timeout,
            keep: self.no_release,
            token,
            search_timeout: SEARCH_TIMEOUT,
            needs_own_id: env.live.devices.peripheral_ids().is_adapter(&self.device),
            ..CallerOptions::default()
        };
        let stop = stop_signal()?;
        let caller = env.caller(options).await?;
        let exit = caller.run_and_close(stop, async |context| match &self.action {
            Some(action) => print_result(&caller.call(&self.device, action, CallArgs::Text(&args), context).await),
            None => match caller.describe(&self.device, context).await {
                Ok(hello) => print_actions(&hello),
                Err(failure) => print_result(&CallReport::new(common::DESCRIBE, Err(failure)).into_fields()),
            },
        });
        Ok(exit.await)
    }
}

fn parse_args(given: &[String]) -> Result<TextArgs, String> {
    let mut args = TextArgs::new();
    for arg in given {
        let (name, value) = arg.split_once('=').unwrap_or_default();
        let name = name.trim();
        if name.is_empty() {
            return Err("each --arg has the form NAME=VALUE".into());
        }
        if args.iter().any(|(earlier, _)| earlier == name) {
            return Err(format!("--arg {name} is given twice"));
        }
        args.push((name.to_owned(), value.to_owned()));
    }
    Ok(args)
}

/// Removes the argument `token`, and returns it unless it is empty.
fn take_token(args: &mut TextArgs) -> Option<String> {
    let position = args.iter().position(|(name, _)| name == "token")?;
    let (_, secret) = args.remove(position);
    if secret.is_empty() { None } else { Some(secret) }
}

fn print_result(result: &Fields) -> ExitCode {
    let has = |key, text: &str| result.get(key).is_some_and(|value| value == text);
    if has("action", common::RELEASE) && has("code", "no-token") {
        output::note("To release an exclusive device, give the token that was printed: --arg token=...");
        return ExitCode::from(USAGE);
    }
    let shown = text::json(result, true);
    // Without its token, nobody could give the device back.
    if !output::line(&shown) && result.contains_key("token") {
        output::note(shown);
    }
    if is_ok(result) { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// Prints a row for each action, and below it one for each of its arguments.
fn print_actions(hello: &Hello) -> ExitCode {
    let identity = &hello.identity;
    let heading = format!("{} ({}, {}): {}", identity.name, identity.id, identity.occupancy.name(), identity.summary);
    output::line(text::brief(&heading, 1000));
    let mut rows = Vec::new();
    for operation in hello.operations.iter() {
        let mut meaning = operation.description.clone();
        if operation.read_only {
            meaning += " (read-only)";
        }
        if hello.security.confirmation(&operation.name).is_some() {
            meaning += " (needs confirmation at the device)";
        }
        rows.push([operation.name.clone(), String::new(), meaning]);
        for arg in &operation.args {
            let usage =
                if arg.required { format!("--arg {}=...", arg.name) } else { format!("[--arg {}=...]", arg.name) };
            let meaning = format!("{} Takes {}. {}", arg.description, arg.expectation(), argument_notes(arg));
            rows.push([String::new(), usage, meaning]);
        }
    }
    output::table(["ACTION", "ARGUMENT", "MEANING"], rows);
    ExitCode::SUCCESS
}
