//! `ble replay`.

use std::{
    io::{self, Write},
    path::PathBuf,
    time::Duration,
};

use bmahs_ble_workbench::{
    blea,
    evidence::{Answer, Query, Recording, Shown},
    problem::Problem,
};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep_until};

use super::{
    evidence::{Out, exit, out, print_json},
    flags::{Filters, Page, Several, Which},
    front::{Format, Front},
    gatt, listen, scan, show, workflow,
};
use crate::{
    front::cli::{Exit, INTERRUPTED, output, serve},
    text,
};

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
    Inspect(On),
    /// Show every value that was read
    Probe {
        #[command(flatten)]
        on: On,
        #[command(flatten)]
        page: Page,
    },
    /// Show one value
    Read {
        #[command(flatten)]
        on: On,
        #[command(flatten)]
        which: Which,
    },
    /// Print the notifications of one characteristic
    Subscribe {
        #[command(flatten)]
        on: On,
        #[command(flatten)]
        which: Which,
        #[command(flatten)]
        span: Span,
    },
    /// Print the notifications of every characteristic
    Observe {
        #[command(flatten)]
        on: On,
        #[command(flatten)]
        which: Several,
        #[command(flatten)]
        span: Span,
    },
    /// Run a workflow, whose writes are refused
    Run(workflow::Flags),
    /// Speak MCP on standard input and output, with the capture as the only peripheral
    Mcp,
}

#[derive(Default, clap::Args)]
struct On {
    /// Fail unless the capture is of this peripheral
    #[arg(long, value_name = "SELECTOR")]
    device: Option<String>,
    /// Only repeated in the result
    #[arg(long, value_name = "SECONDS")]
    timeout: Option<f64>,
}

#[derive(clap::Args)]
struct Span {
    /// How much of the recording, from its first notification
    #[arg(long, value_name = "SECONDS", default_value_t = 10.0, allow_negative_numbers = true)]
    duration: f64,
}

#[derive(Serialize)]
struct Typed<T> {
    r#type: &'static str,
    #[serde(flatten)]
    line: T,
}

impl Replay {
    pub async fn run(self, mut front: Front) -> Exit {
        let seconds =
            |seconds| Duration::try_from_secs_f64(seconds).map_err(|_| Problem::config("A time must be 0 or more."));
        let count = |count: i64| usize::try_from(count).map_err(|_| Problem::config("A count must be 0 or more."));
        let (load, format) = (|| Recording::load(&self.evidence, self.speed), front.format);
        let (on, query, show): (_, _, fn(&Value)) = match self.command {
            Command::Scan { filters: Filters { name_contains, service }, .. } => {
                (On::default(), Query::Scan { name_contains, service }, scan::show_scan)
            }
            Command::Inspect(on) => (on, Query::Inspect, show::tree),
            Command::Probe { on, page: Page { max_reads, read_offset, no_include_profile, .. } } => {
                let (offset, limit) = (count(read_offset)?, count(max_reads)?);
                (on, Query::Probe { offset, limit, with_profile: !no_include_profile }, gatt::show_probe)
            }
            Command::Read { on, which: Which { characteristic } } => (on, Query::Read(characteristic), gatt::show_read),
            Command::Subscribe { on, which: Which { characteristic }, span } => {
                (on, Query::Subscribe(characteristic, seconds(span.duration)?), show_heard)
            }
            Command::Observe { on, which: Several { characteristics }, span } => {
                (on, Query::Observe(characteristics, seconds(span.duration)?), show_heard)
            }
            Command::Run(flags) => {
                flags.report_start()?;
                let recording = flags.reported(load())?;
                let workflow = flags.reported(flags.load())?;
                let playing = async {
                    let answer = flags.reported(workflow.replay(&recording).await)?;
                    // An outline is a copy of every step.
                    if flags.junit.is_some() {
                        flags.report(&answer.outline(0))?;
                    }
                    play(&recording, answer, format, workflow::show_run).await
                };
                return interruptible(playing).await;
            }
            Command::Mcp => {
                (front.env.ble.fixed.radio.replay, front.env.gateway) = (Some((self.evidence, self.speed)), None);
                return serve(front.env).await;
            }
        };
        let recording = load()?;
        on.device.iter().try_for_each(|selector| recording.select(selector))?;
        let answer = recording.answer(&query, seconds(on.timeout.unwrap_or(10.0))?)?;
        interruptible(play(&recording, answer, format, show)).await
    }
}

/// A signal that comes while nothing is waited for ends the process by itself.
async fn interruptible(work: impl Future<Output = Exit>) -> Exit {
    tokio::select! {
        biased;
        exit = work => exit,
        Ok(()) = tokio::signal::ctrl_c() => Ok(INTERRUPTED.into()),
    }
}

async fn play(recording: &Recording, mut answer: Answer<'_>, format: Format, show: fn(&Value)) -> Exit {
    let (began, out) = (Instant::now(), &mut out());
    if format == Format::Text {
        output::note(text::plain(&format!("Replaying {}", recording.capture.path.display())));
    }
    let status = answer.fields["exit_code"].as_u64().and_then(|status| status.try_into().ok()).unwrap_or(1);
    let printing = async {
        for shown in answer.notifications.iter().flatten() {
            if let Some(due) = recording.due(shown.note) {
                out.flush()?;
                sleep_until(began + due).await;
            }
            print_notification(out, shown, format)?;
        }
        if let Some(duration) = answer.fields.get_mut("duration_ms").filter(|_| recording.speed > 0.0) {
            *duration = blea::millis(began.elapsed()).into();
        }
        answer.fields.extend(recording.provenance());
        match format {
            Format::Json => print_json(out, &answer)?,
            Format::Lines => {
                let mut devices = answer.fields.get("devices").map(show::items).into_iter().flatten();
                devices.try_for_each(|line| print_json(out, &Typed { r#type: "device", line }))?;
                print_json(out, &Typed { r#type: "result", line: &answer })?;
            }
            Format::Text => out.flush().map(|()| show(&answer.outline(0).into()))?,
        }
        out.flush()
    };
    exit(printing.await, status)
}

fn print_notification(out: &mut Out, shown: &Shown, format: Format) -> io::Result<()> {
    match format {
        Format::Json => Ok(()),
        Format::Lines => print_json(out, &Typed { r#type: "notification", line: shown }),
        Format::Text => writeln!(out, "{}", text::plain(listen::one_line(&json!(shown)).trim_end())),
    }
}

fn show_heard(result: &Value) {
    listen::show_refused(result);
    listen::show_ending(result);
}
