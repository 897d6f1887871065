//! `ctl`: one action on one device.

use std::{process::ExitCode, time::Duration};

use bmahs_device::stop_signal;
use bmahs_protocol::{Fields, Hello, Operation, Token, common, ttl};

use super::{
    Exit, Setup, USAGE,
    caller::{Hold, is_ok},
    output,
};
use crate::{
    config::Setting,
    session::{Args, Report},
    text,
    tools::argument_notes,
};

const SEARCH: Duration = Duration::from_secs(4);

type Pairs = Vec<(String, String)>;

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
    pub async fn run(self, setup: Setup) -> Exit {
        let (args, token) = self.pairs()?;
        if self.ttl.is_some_and(|ttl| ttl < ttl::MIN) {
            return Err(format!("--ttl must be at least {} seconds", ttl::MIN).into());
        }
        let Self { device, action, ttl, no_release: keep, timeout, wait, .. } = self;
        let hold = Hold { ttl, wait: wait.unwrap_or(0), timeout, keep, token, search: SEARCH };
        let (stop, caller) = (stop_signal()?, setup.caller(hold)?);
        let exit = caller.attend(stop, async |context| match &action {
            Some(action) => print(caller.call(&device, action, Args::Text(&args), context).await),
            None => match caller.menu(&device, context).await {
                Ok(hello) => list(&hello),
                Err(failure) => print(Report::new(common::DESCRIBE, Err(failure)).into_fields()),
            },
        });
        Ok(exit.await)
    }

    fn pairs(&self) -> Result<(Pairs, Option<Token>), String> {
        let mut pairs = Pairs::new();
        for arg in &self.args {
            let pair =
                arg.split_once('=').map(|(name, value)| (name.trim(), value)).filter(|(name, _)| !name.is_empty());
            let (name, value) = pair.ok_or("each --arg has the form NAME=VALUE")?;
            if pairs.iter().any(|(earlier, _)| earlier == name) {
                return Err(format!("--arg {name} is given twice"));
            }
            pairs.push((name.to_owned(), value.to_owned()));
        }
        let token = pairs.extract_if(.., |(name, _)| name == "token").next().filter(|(_, secret)| !secret.is_empty());
        Ok((pairs, token.map(|(_, secret)| Token::new(&secret))))
    }
}

fn print(result: Fields) -> ExitCode {
    let says = |key, text: &str| result.get(key).is_some_and(|value| value == text);
    if says("action", common::RELEASE) && says("code", "no-token") {
        output::note("To release an exclusive device, give the token that was printed: --arg token=...");
        return ExitCode::from(USAGE);
    }
    output::line(text::json(&result, true));
    if is_ok(&result) { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn list(hello: &Hello) -> ExitCode {
    let identity = &hello.identity;
    let heading = format!("{} ({}, {}): {}", identity.name, identity.id, identity.occupancy.name(), identity.summary);
    output::line(text::brief(&heading, 1000));
    let rows = |operation: &Operation| {
        let marks = [
            operation.read_only.then_some(" (read-only)"),
            hello.security.confirmation(&operation.name).map(|_| " (needs confirmation at the device)"),
        ];
        let meaning = marks.into_iter().flatten().fold(operation.description.clone(), |all, mark| all + mark);
        let args = operation.args.iter().map(|arg| {
            let usage =
                if arg.required { format!("--arg {}=...", arg.name) } else { format!("[--arg {}=...]", arg.name) };
            [String::new(), usage, format!("{} Takes {}. {}", arg.description, arg.expectation(), argument_notes(arg))]
        });
        std::iter::once([operation.name.clone(), String::new(), meaning]).chain(args).collect::<Vec<_>>()
    };
    output::table(["ACTION", "ARGUMENT", "MEANING"], hello.operations.iter().flat_map(rows));
    ExitCode::SUCCESS
}
