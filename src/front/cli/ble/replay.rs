//! `ble replay`.

use std::{
    io::{self, Write},
    path::{Path, PathBuf},
    time::Duration,
};

use bmahs_ble_workbench::{
    blea::{self, Document, parsed::Listening},
    evidence::{Query, Recording},
    problem::Problem,
    results::ReplayedNotification,
};
use bmahs_gateway::text;
use serde::Serialize;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep_until};

use super::{
    flags::{CharacteristicFlag, CharacteristicsFlag, Filters, Page},
    front::{Format, Front},
    gatt, listen, scan, show,
    stdout::{self, Stdout, print_json},
    workflow,
};
use crate::front::cli::{Exit, INTERRUPTED, output, serve};

#[derive(clap::Args)]
pub struct Replay {
    /// The capture
    evidence: PathBuf,
    /// How many times faster than they were recorded notifications come; 0 is at once
    #[arg(long, value_name = "FACTOR", default_value_t = 0.0, allow_negative_numbers = true)]
    speed: f64,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Show the advertisement
    Scan {
        /// Ignored, since there is nothing to wait for
        #[arg(long, value_name = "SECONDS")]
        timeout: Option<f64>,
        #[command(flatten)]
        filters: Filters,
    },
    /// Show the GATT table
    Inspect(PeripheralFlags),
    /// Show every value that was read
    Probe {
        #[command(flatten)]
        peripheral: PeripheralFlags,
        #[command(flatten)]
        page: Page,
    },
    /// Show one value
    Read {
        #[command(flatten)]
        peripheral: PeripheralFlags,
        #[command(flatten)]
        which: CharacteristicFlag,
    },
    /// Print the notifications of one characteristic
    Subscribe {
        #[command(flatten)]
        peripheral: PeripheralFlags,
        #[command(flatten)]
        which: CharacteristicFlag,
        #[command(flatten)]
        listen: ListenFlags,
    },
    /// Print the notifications of every characteristic
    Observe {
        #[command(flatten)]
        peripheral: PeripheralFlags,
        #[command(flatten)]
        which: CharacteristicsFlag,
        #[command(flatten)]
        listen: ListenFlags,
    },
    /// Run a workflow, whose writes are refused
    Run(workflow::Flags),
    /// Speak MCP on standard input and output, with the capture as the only peripheral
    Mcp,
}

#[derive(Default, clap::Args)]
struct PeripheralFlags {
    /// Fail unless the capture is of this peripheral
    #[arg(long, value_name = "SELECTOR")]
    device: Option<String>,
    /// Only repeated in the result
    #[arg(long, value_name = "SECONDS")]
    timeout: Option<f64>,
}

#[derive(clap::Args)]
struct ListenFlags {
    /// How much of the recording, from its first notification
    #[arg(long, value_name = "SECONDS", default_value_t = 10.0, allow_negative_numbers = true)]
    duration: f64,
}

/// This is one line of `--jsonl`.
#[derive(Serialize)]
struct Event<T> {
    r#type: &'static str,
    #[serde(flatten)]
    content: T,
}

impl Replay {
    pub async fn run(self, mut front: Front) -> Exit {
        let (peripheral, query) = match self.command {
            Command::Scan { filters: Filters { name_contains, service }, .. } => {
                (PeripheralFlags::default(), Query::Scan { name_contains, service })
            }
            Command::Inspect(peripheral) => (peripheral, Query::Inspect),
            Command::Probe { peripheral, page } => {
                let offset = count(page.read_offset)?;
                let limit = count(page.max_reads)?;
                (peripheral, Query::Probe { offset, limit, with_profile: !page.no_include_profile })
            }
            Command::Read { peripheral, which } => (peripheral, Query::Read(which.characteristic)),
            Command::Subscribe { peripheral, which, listen } => {
                (peripheral, Query::Subscribe(which.characteristic, seconds(listen.duration)?))
            }
            Command::Observe { peripheral, which, listen } => {
                (peripheral, Query::Observe(which.characteristics, seconds(listen.duration)?))
            }
            Command::Run(flags) => return run_workflow(&self.evidence, self.speed, &flags, front.format).await,
            Command::Mcp => {
                front.env.ble.fixed.radio.replay = Some((self.evidence, self.speed));
                front.env.gateway = None;
                front.env.tools.workbench_tools = true;
                return serve(front.env).await;
            }
        };
        let recording = Recording::load(&self.evidence, self.speed)?;
        if let Some(selector) = &peripheral.device {
            recording.check_selector(selector)?;
        }
        let document = recording.answer(&query, seconds(peripheral.timeout.unwrap_or(10.0))?)?;
        interruptible(play(&recording, document, front.format, |result| show_answer(&query, result))).await
    }
}

fn seconds(seconds: f64) -> Result<Duration, Problem> {
    Duration::try_from_secs_f64(seconds).map_err(|_| Problem::config("A time must be 0 or more."))
}

fn count(count: i64) -> Result<usize, Problem> {
    usize::try_from(count).map_err(|_| Problem::config("A count must be 0 or more."))
}

async fn run_workflow(evidence: &Path, speed: f64, flags: &workflow::Flags, format: Format) -> Exit {
    flags.report_start()?;
    let recording = flags.report_if_failed(Recording::load(evidence, speed))?;
    let workflow = flags.report_if_failed(flags.load())?;
    let playing = async {
        let document = blea::workflow(&flags.report_if_failed(workflow.replay(&recording).await)?);
        // The report takes a copy of every step, so that is made only if one is asked for.
        if flags.junit.is_some() {
            flags.report(&document.truncated(0))?;
        }
        play(&recording, document, format, |result| show::parsed(result, workflow::show_run)).await
    };
    interruptible(playing).await
}

/// Lets Ctrl-C end `work`. A signal that comes while nothing is waited for ends the process by itself.
async fn interruptible(work: impl Future<Output = Exit>) -> Exit {
    tokio::select! {
        biased;
        exit = work => exit,
        Ok(()) = tokio::signal::ctrl_c() => Ok(INTERRUPTED.into()),
    }
}

/// Prints each notification when it is due, and then the result. `show` prints that for a person.
async fn play(recording: &Recording, mut document: Document<'_>, format: Format, show: impl FnOnce(&Value)) -> Exit {
    let began = Instant::now();
    let out = &mut stdout::buffered();
    if format == Format::Text {
        output::note(text::plain(&format!("Replaying {}", recording.capture.path.display())));
    }
    let status = document.exit_code();
    let printing = async {
        for notification in document.notifications.iter().flatten() {
            if let Some(due) = recording.due(notification.recorded) {
                out.flush()?;
                sleep_until(began + due).await;
            }
            print_notification(out, notification, format)?;
        }
        if recording.speed > 0.0 {
            document.set_duration(began.elapsed());
        }
        document.fields.extend(recording.provenance());
        print_result(out, &document, format, show)
    };
    stdout::exit(printing.await, status)
}

fn print_notification(out: &mut Stdout, notification: &ReplayedNotification, format: Format) -> io::Result<()> {
    match format {
        Format::Json => Ok(()),
        Format::Lines => print_json(out, &Event { r#type: "notification", content: notification }),
        Format::Text => writeln!(out, "{}", text::plain(listen::notification_line(&json!(notification)).trim_end())),
    }
}

fn print_result(out: &mut Stdout, document: &Document, format: Format, show: impl FnOnce(&Value)) -> io::Result<()> {
    match format {
        Format::Json => print_json(out, document)?,
        Format::Lines => {
            for device in document.devices() {
                print_json(out, &Event { r#type: "device", content: device })?;
            }
            print_json(out, &Event { r#type: "result", content: document })?;
        }
        Format::Text => {
            out.flush()?;
            show(&document.truncated(0).into());
        }
    }
    out.flush()
}

fn show_answer(query: &Query, result: &Value) {
    match query {
        Query::Scan { .. } => show::parsed(result, scan::show_scan),
        Query::Inspect => show::parsed(result, gatt::show_table),
        Query::Probe { .. } => show::parsed(result, gatt::show_probe),
        Query::Read(_) => show::parsed(result, gatt::show_read),
        Query::Subscribe(..) | Query::Observe(..) => show::parsed(result, |result: Listening| {
            listen::show_refused(&result);
            listen::show_ending(&result);
        }),
    }
}
