//! `ble run`.

use std::{fs, path::PathBuf};

use bmahs_ble_workbench::{
    blea::{
        self,
        parsed::{Step, WorkflowRun},
    },
    problem::{Problem, Reason},
    selector::PeripheralSelector,
    workflow::{Overrides, Workflow, WorkflowText, junit},
};
use bmahs_protocol::{Fields, fields};

use super::{
    front::{Adapter, Front},
    show,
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
        let mut file = flags.workflow.clone();
        if front.env.gateway.is_none() {
            let source = flags.report_if_failed(WorkflowText::read(file.as_ref()))?;
            let workflow = flags.report_if_failed(source.parse(&flags.overrides()))?;
            file = front.input_argument(&file, || Ok(source.text.as_bytes()))?;
            timeout = Some(workflow.timeout.as_secs_f64());
            if self.allow_write
                && let Some(confirmed) = &workflow.confirm_device
                && let Ok(PeripheralSelector::Address(address)) = confirmed.parse()
            {
                front.options.raw_write_grant = Some(address.device_id());
            }
        }
        let Overrides { device, vars } = flags.overrides();
        let args = fields! {
            "workflow": file,
            "peripheral": device,
            "vars": vars,
            "timeout": timeout,
            "full": true,
        };
        let action = if self.allow_write { "run" } else { "verify" };
        let work = async |adapter: &Adapter<'_>| {
            let mut result = adapter.call(action, args).await;
            if let Some(fields) = result.as_object_mut()
                && let Err(problem) = flags.report(fields)
            {
                blea::put_failure(fields, &problem);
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
        if let Some(path) = &self.junit
            && path.is_file()
            && let Ok(old) = fs::read(path)
            && old.trim_ascii().first().is_some_and(|first| *first != b'<')
        {
            return Err(Problem::config("--junit names a file that is not a report, and would overwrite it."));
        }
        self.report(&Problem::new(Reason::UnexpectedError, "The run did not finish.").to_fields())
    }

    /// Passes on an outcome that a run needs before it can start. A failure is written to the report first.
    pub fn report_if_failed<T>(&self, outcome: Result<T, Problem>) -> Result<T, Problem> {
        if let Err(problem) = &outcome {
            self.report(&problem.to_fields())?;
        }
        outcome
    }

    /// Writes the JUnit report, if one is asked for.
    pub fn report(&self, result: &Fields) -> Result<(), Problem> {
        let Some(path) = &self.junit else { return Ok(()) };
        let mut report = Vec::new();
        let unwritable =
            |error| Problem::config(format!("The report cannot be written to {}: {error}.", path.display()));
        junit::write(&mut report, &self.workflow, result).map_err(unwritable)?;
        fs::write(path, report).map_err(unwritable)
    }

    fn overrides(&self) -> Overrides {
        Overrides { device: self.device.clone(), vars: self.vars.iter().cloned().collect() }
    }
}

pub fn show_run(run: WorkflowRun) {
    let mark = |is_ok| if is_ok { "PASS" } else { "FAIL" };
    show::line(format!("[{}] {}", mark(run.ok), show::or_dash(run.name)));
    for step in &run.steps {
        show::line(format!("  [{}] {} ({})  {}", mark(step.ok), step.label(), step.action, step_detail(step)));
    }
    for id in &run.not_reached {
        show::line(format!("  [SKIP] {id}"));
    }
}

/// Returns why a step failed, or else what it saw.
fn step_detail(step: &Step) -> String {
    if let Some(message) = &step.message {
        return message.clone();
    }
    if let Some(count) = step.notification_count {
        return format!("notifications: {count}");
    }
    match step.data.as_ref().or(step.read_back.as_ref()) {
        Some(bytes) => show::value(bytes, step.decoded.as_ref()),
        None => String::new(),
    }
}

fn assignment(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.into(), value.into())).ok_or("expected NAME=VALUE")
}
