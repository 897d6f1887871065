//! `rules`: what happens later, or by itself.

use std::{process::ExitCode, time::Duration};

use bmahs_device::stop_signal;
use bmahs_gateway::text;
use bmahs_protocol::{Fields, fields};
use clap::{ArgGroup, Args, Subcommand};
use serde_json::Value;

use super::{
    CommandEnv, Exit,
    caller::{CallerOptions, is_ok},
    output::{self, cell},
};

/// A device that is not known yet may take this long to turn up.
const SEARCH_TIMEOUT: Duration = Duration::from_secs(4);

#[derive(Args)]
pub struct Rules {
    /// Print the result as JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    command: RulesCommand,
}

#[derive(Subcommand)]
enum RulesCommand {
    /// Show each rule with its maker, its next run and how its last run went
    List,
    /// Add a rule. Without a time or a trigger it is a scene
    Add(Box<Add>),
    /// Remove a rule
    Cancel { name: String },
    /// Make a rule's calls now
    Run { name: String },
}

#[derive(Args)]
#[command(group = ArgGroup::new("time").args(["delay", "at", "cron", "device"]))]
#[command(group = ArgGroup::new("trigger").args(["reading", "event"]).requires("device"))]
#[command(group = ArgGroup::new("condition").args(["above", "below", "equals"]).requires("reading"))]
struct Add {
    name: String,
    /// A call, such as "lamp brightness level=30"; may be repeated
    #[arg(long, required = true, value_name = "DEVICE ACTION [NAME=VALUE]...")]
    call: Vec<String>,
    /// Run once, after a duration such as 20m
    #[arg(long = "in", value_name = "DURATION")]
    delay: Option<String>,
    /// Run once, at a time such as 23:00
    #[arg(long, value_name = "TIME")]
    at: Option<String>,
    /// Run on a schedule such as "0 23 * * *"
    #[arg(long, value_name = "SCHEDULE")]
    cron: Option<String>,
    /// Watch this device
    #[arg(long, requires = "trigger")]
    device: Option<String>,
    /// Run when the device sends this event
    #[arg(long)]
    event: Option<String>,
    /// Watch this reading of the device
    #[arg(long, requires = "condition")]
    reading: Option<String>,
    /// Run when the reading rises above this
    #[arg(long, value_name = "NUMBER", allow_negative_numbers = true)]
    above: Option<String>,
    /// Run when the reading falls below this
    #[arg(long, value_name = "NUMBER", allow_negative_numbers = true)]
    below: Option<String>,
    /// Run when the reading becomes this
    #[arg(long, value_name = "VALUE", allow_negative_numbers = true)]
    equals: Option<String>,
    /// Run only once the condition has held for this long
    #[arg(long = "for", value_name = "DURATION", requires = "reading")]
    hold: Option<String>,
}

impl Rules {
    pub async fn run(self, env: CommandEnv) -> Exit {
        let args = match &self.command {
            RulesCommand::List => fields! { "action": "list" },
            RulesCommand::Add(add) => add.to_args()?,
            RulesCommand::Cancel { name } => fields! { "action": "cancel", "name": name },
            RulesCommand::Run { name } => fields! { "action": "run", "name": name },
        };
        let stop = stop_signal()?;
        let caller = env.caller(CallerOptions { search_timeout: SEARCH_TIMEOUT, ..CallerOptions::default() }).await?;
        let exit = caller.run_and_close(stop, async |context| {
            let result = caller.tool("bmahs_rules", args, context).await;
            self.print(&result);
            if is_ok(&result) { ExitCode::SUCCESS } else { ExitCode::FAILURE }
        });
        Ok(exit.await)
    }

    fn print(&self, result: &Fields) {
        if self.json {
            output::line(text::json(result, true));
            return;
        }
        if !is_ok(result) {
            print_failure(result);
            return;
        }
        let lines = match &self.command {
            RulesCommand::List => return print_list(result),
            RulesCommand::Add(_) => describe_added(result),
            RulesCommand::Cancel { name } => vec![format!("Cancelled {name:?}.")],
            RulesCommand::Run { name } => vec![format!("Ran {name:?}.")],
        };
        for line in lines {
            output::line(text::plain(&line));
        }
    }
}

impl Add {
    fn to_args(&self) -> Result<Fields, String> {
        let mut when = fields! {
            "in": self.delay, "at": self.at, "cron": self.cron, "device": self.device, "event": self.event,
            "reading": self.reading, "above": self.above, "below": self.below, "equals": self.equals, "for": self.hold,
        };
        if when.values().any(|value| value == "") {
            return Err("a time or a trigger cannot be empty".into());
        }
        when.retain(|_, value| !value.is_null());
        let calls = self.call.iter().map(|call| parse_call(call)).collect::<Result<Vec<_>, _>>()?;
        Ok(fields! { "action": "add", "name": self.name, "when": when, "calls": calls })
    }
}

/// Every value stays a text here. The gateway gives it the type that its action declares.
fn parse_call(text: &str) -> Result<Fields, String> {
    let form = || "each --call has the form \"DEVICE ACTION [NAME=VALUE]...\", with quotes round spaces".to_owned();
    let words = shlex::split(text).ok_or_else(form)?;
    let [device, action, pairs @ ..] = &words[..] else { return Err(form()) };
    let mut args = Fields::new();
    for pair in pairs {
        let (name, value) = pair.split_once('=').ok_or_else(form)?;
        if args.insert(name.to_owned(), value.into()).is_some() {
            return Err(format!("{name} is given twice in one --call"));
        }
    }
    Ok(fields! { "device": device, "action": action, "args": args })
}

fn describe_added(result: &Fields) -> Vec<String> {
    let mut lines = vec![format!("Added {:?}. It runs {}:", cell(result, "added"), cell(result, "when"))];
    lines.extend(texts(result, "calls").map(|call| format!("  {call}")));
    if result.contains_key("next") {
        lines.push(format!("It is next due at {}.", cell(result, "next")));
    }
    if result.contains_key("note") {
        lines.push(cell(result, "note"));
    }
    lines
}

fn print_list(result: &Fields) {
    let rules: Vec<_> = objects(result, "rules").collect();
    if rules.is_empty() {
        output::line("There are no rules.");
    } else {
        let row = |rule: &&Fields| {
            let calls = texts(rule, "calls").collect::<Vec<_>>().join("; ");
            let last = rule.get("last").and_then(Value::as_object);
            let last = last.map_or("-".into(), |run| format!("{} {}", cell(run, "outcome"), cell(run, "at")));
            [cell(rule, "name"), cell(rule, "when"), calls, cell(rule, "maker"), cell(rule, "next"), last]
        };
        output::table(["NAME", "WHEN", "CALLS", "MAKER", "NEXT", "LAST"], rules.iter().map(row));
    }
    for rule in rules {
        let mut runs = ["problem", "last"].into_iter().filter_map(|key| rule.get(key)?.as_object());
        if let Some(run) = runs.find(|run| run.contains_key("why")) {
            let [outcome, at, why] = ["outcome", "at", "why"].map(|key| cell(run, key));
            output::line(text::plain(&format!("{:?}: {outcome} at {at}. {why}", cell(rule, "name"))));
        }
    }
    for damage in texts(result, "damaged") {
        output::note(text::plain(damage));
    }
}

fn print_failure(result: &Fields) {
    output::note(format_args!("bmahs-mcp: {}", text::plain(&cell(result, "error"))));
    for candidate in texts(result, "candidates") {
        output::note(format_args!("  {}", text::plain(candidate)));
    }
    for call in objects(result, "results").filter(|call| !is_ok(call)) {
        let [device, action, error] = ["device", "action", "error"].map(|key| cell(call, key));
        output::note(text::plain(&format!("  {device} {action}: {error}")));
    }
}

fn items<'a>(fields: &'a Fields, key: &str) -> impl Iterator<Item = &'a Value> {
    fields.get(key).and_then(Value::as_array).into_iter().flatten()
}

fn texts<'a>(fields: &'a Fields, key: &str) -> impl Iterator<Item = &'a str> {
    items(fields, key).filter_map(Value::as_str)
}

fn objects<'a>(fields: &'a Fields, key: &str) -> impl Iterator<Item = &'a Fields> {
    items(fields, key).filter_map(Value::as_object)
}
