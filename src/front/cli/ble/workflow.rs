//! `ble run`.

use std::{fs, path::PathBuf};

use bmahs_ble_workbench::{
    problem::{Problem, Reason},
    wanted::Wanted,
    workflow::{Overrides, Workflow, junit},
};
use bmahs_protocol::{Fields, fields};
use serde_json::Value;

use super::{
    front::{Adapter, Front},
    show::{self, cell, items},
};
use crate::front::cli::Exit;

#[derive(clap::Args)]
pub struct Run {
    #[command(flatten)]
    flags: Flags,
    /// Grant writes to the peripheral that the workflow's policy confirms
    #[arg(long)]
    allow_write: bool,
}

#[derive(clap::Args)]
pub struct Flags {
    /// The YAML file
    workflow: String,
    /// The peripheral, in place of the file's
    #[arg(long, value_name = "SELECTOR")]
    device: Option<String>,
    /// Set a variable; it can be repeated
    #[arg(long = "var", value_name = "NAME=VALUE", value_parser = assignment)]
    vars: Vec<(String, String)>,
    /// Write a JUnit report there
    #[arg(long, value_name = "FILE")]
    pub junit: Option<PathBuf>,
}

impl Run {
    pub async fn run(self, mut front: Front) -> Exit {
        let flags = &self.flags;
        flags.report_start()?;
        // A shared gateway has the file itself, and goes by its own grants.
        let mut timeout = None;
        if front.env.gateway.is_none() {
            let workflow = flags.reported(flags.load())?;
            timeout = Some(workflow.timeout.as_secs_f64());
            let confirmed = workflow.confirm_device.filter(|_| self.allow_write);
            if let Some(Ok(Wanted::Address(address))) = confirmed.map(|text| text.parse()) {
                front.env.ble.live.allow_raw_writes.add(address);
            }
            front.env.ble.fixed.takes_paths = true;
        }
        let Overrides { device, vars } = flags.overrides();
        let args = fields! { "workflow": flags.workflow, "peripheral": device, "vars": vars, "timeout": timeout, "full": true };
        let work = async |adapter: &Adapter<'_>| {
            let mut result = adapter.call(if self.allow_write { "run" } else { "verify" }, args).await;
            if let Some(fields) = result.as_object_mut()
                && let Err(problem) = flags.report(fields)
            {
                problem.fail(fields);
            }
            result
        };
        front.work(work, show_run).await
    }
}

impl Flags {
    pub fn load(&self) -> Result<Workflow, Problem> {
        Workflow::load(self.workflow.as_ref(), &self.overrides())
    }

    /// Finds a bad path before any step has run, and leaves no earlier pass behind if this run is killed.
    pub fn report_start(&self) -> Result<(), Problem> {
        let is_other = |old: Vec<u8>| old.trim_ascii().first().is_some_and(|first| *first != b'<');
        if self.junit.as_ref().is_some_and(|path| path.is_file() && fs::read(path).is_ok_and(is_other)) {
            return Err(Problem::config("--junit names a file that is not a report, and would overwrite it."));
        }
        self.report(&Problem::new(Reason::UnexpectedError, "The run did not finish.").to_fields())
    }

    /// Passes on what has to succeed before a run can start.
    pub fn reported<T>(&self, outcome: Result<T, Problem>) -> Result<T, Problem> {
        outcome.or_else(|problem| self.report(&problem.to_fields()).and(Err(problem)))
    }

    pub fn report(&self, result: &Fields) -> Result<(), Problem> {
        let Some(path) = &self.junit else { return Ok(()) };
        let mut report = Vec::new();
        let built = junit::write(&mut report, &self.workflow, result);
        built
            .and_then(|()| fs::write(path, report))
            .map_err(|error| Problem::config(format!("The report cannot be written to {}: {error}.", path.display())))
    }

    fn overrides(&self) -> Overrides {
        Overrides { device: self.device.clone(), vars: self.vars.iter().cloned().collect() }
    }
}

pub fn show_run(result: &Value) {
    let mark = |result: &Value| if result["ok"] == true { "PASS" } else { "FAIL" };
    show::line(format!("[{}] {}", mark(result), cell(&result["name"])));
    for step in items(&result["steps"]) {
        let label = step.as_object().map(junit::label).unwrap_or_default();
        let saw = match (step.get("message"), step.get("notification_count")) {
            (Some(message), _) => cell(message),
            (_, Some(count)) => format!("notifications: {count}"),
            _ => ["data", "read_back"]
                .iter()
                .filter(|key| step[key].is_object())
                .map(|key| show::value(step, key))
                .collect(),
        };
        show::line(format!("  [{}] {label} ({})  {saw}", mark(step), cell(&step["action"])));
    }
    items(&result["not_reached"]).iter().for_each(|id| _ = show::line(format!("  [SKIP] {}", cell(id))));
}

fn assignment(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.into(), value.into())).ok_or("expected NAME=VALUE")
}
