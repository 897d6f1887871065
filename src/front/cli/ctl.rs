//! `ctl`: one action on one device.

use std::{process::ExitCode, time::Duration};

use bmahs_device::{Context, Progress, stop_signal};
use bmahs_protocol::{Failure, Operation, Token, common, ttl};

use super::{AGENT, Exit, INTERRUPTED, Setup, USAGE, output};
use crate::{
    config::Setting,
    link::Peer,
    session::{Args, Intent, Report, Session, Terms},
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
    pub async fn run(self, mut setup: Setup) -> Exit {
        let (args, token) = self.pairs()?;
        let config = &mut setup.config;
        if self.ttl.is_some_and(|ttl| ttl < ttl::MIN) {
            return Err(format!("--ttl must be at least {} seconds", ttl::MIN).into());
        }
        config.auto_occupy = true;
        config.auto_occupy_ttl = self.ttl.unwrap_or(config.auto_occupy_ttl).min(config.max_lease);
        config.call_timeout = self.timeout.unwrap_or(config.call_timeout);

        let (stop, gateway) = (stop_signal()?, setup.start()?);
        let wait = Duration::from_secs(self.wait.unwrap_or(0).into());
        let terms = Terms { search: SEARCH, wait, is_given_tokens: token.is_some(), ..super::approval::terms() };
        let session = Session::new(&gateway, AGENT, terms);
        let (progress, messages) = Progress::channel();
        let context = session.context(progress);
        let mut acting = Box::pin(self.act(&session, &args, token, &context));
        let exit = tokio::select! {
            exit = &mut acting => exit,
            never = output::narrate(messages) => never,
            () = stop => {
                // The call still says whether it had been sent.
                context.cancel.cancel();
                let _ = tokio::time::timeout(Duration::from_millis(500), &mut acting).await;
                ExitCode::from(INTERRUPTED)
            }
        };
        drop(acting);
        session.close().await;
        gateway.stop().await;
        Ok(exit)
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

    async fn act(&self, session: &Session, args: &Pairs, token: Option<Token>, context: &Context) -> ExitCode {
        let action = self.action.as_deref().unwrap_or(common::DESCRIBE);
        let fail = |failure| print(Report::new(action, Err(failure)), None);
        let peer = match session.resolve(&self.device, context).await {
            Ok(peer) if self.action.is_some() => peer,
            Ok(peer) => return list(session, &peer, context).await.unwrap_or_else(fail),
            Err(failure) => return fail(failure),
        };
        if let Some(token) = &token {
            session.take_back(&peer, token.clone());
        }
        let report = session.call(&peer, action, Args::Text(args), Intent::Any, context).await;
        if action == common::RELEASE && report.outcome.as_ref().is_err_and(|failure| failure.code.name() == "no-token")
        {
            output::note("To release an exclusive device, give the token that was printed: --arg token=...");
            return ExitCode::from(USAGE);
        }
        // A lease that the user brought stays theirs. One that replaced it, because it had ended, does not.
        let is_asked_for = (self.no_release || action == common::OCCUPY) && !context.cancel.is_cancelled();
        let kept = session.hand_over(&peer, |held| is_asked_for || Some(held) == token.as_ref());
        print(report, kept.filter(|_| is_asked_for))
    }
}

fn print(report: Report, token: Option<Token>) -> ExitCode {
    let exit = if report.outcome.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE };
    let mut fields = report.into_fields();
    fields.extend(token.map(|token| ("token".to_owned(), token.expose().into())));
    output::line(text::json(&fields, true));
    exit
}

async fn list(session: &Session, peer: &Peer, context: &Context) -> Result<ExitCode, Failure> {
    let hello = peer.hello(&context.cancel).await?;
    let identity = &hello.identity;
    let heading = format!("{} ({}, {}): {}", identity.name, identity.id, identity.occupancy.name(), identity.summary);
    output::line(text::brief(&heading, 1000));
    let rows = |operation: &Operation| {
        let marks = [
            session.policy.is_read_only(&peer.id, operation).then_some(" (read-only)"),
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
    let offered = hello.operations.iter().filter(|operation| session.policy.offers(&hello, &operation.name));
    output::table(["ACTION", "ARGUMENT", "MEANING"], offered.flat_map(rows));
    Ok(ExitCode::SUCCESS)
}
