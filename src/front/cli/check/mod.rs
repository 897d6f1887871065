//! `check`: one device against the protocol.

mod oversight;

use std::{path::PathBuf, process::ExitCode, time::Duration};

use bmahs_check::{AllowedCall, CheckPlan, ManualStep};
use bmahs_demo::House;
use bmahs_device::{Publisher, Reach, stop_signal};
use bmahs_gateway::{config::Setting, text};

use super::{CommandEnv, Exit, INTERRUPTED, output};
use oversight::OperatorSettings;

#[derive(clap::Args)]
pub struct Check {
    /// The device's exact id, or its address: tcp://host:port
    device: String,
    /// It may occupy and release the device. Each other --allow flag includes this one
    #[arg(long)]
    allow_occupy: bool,
    /// It may carry out this action, several times and with wrong arguments too. Repeat it for more actions
    #[arg(long, value_name = "ACTION[:NAME=VALUE,...]")]
    allow_call: Vec<AllowedCall>,
    /// It may start and stop the stream of the screen
    #[arg(long)]
    allow_screen: bool,
    /// It may open every media endpoint, microphones and cameras included. It keeps and plays nothing
    #[arg(long)]
    allow_streams: bool,
    /// Also wait out the announce period, a lease and an unused stream, side by side: about 15 seconds
    #[arg(long)]
    slow: bool,
    /// At the end, ask you to do this to the device, and watch
    #[arg(long = "await", value_name = "WHAT", value_delimiter = ',')]
    manual_steps: Vec<ManualStep>,
    /// How long to wait for anything that the device should do at once
    #[arg(long, value_name = "SECONDS", default_value = "5", value_parser = Duration::from_text)]
    timeout: Duration,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    /// Also write it to this file as JUnit XML
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
    /// Show what was sent and received for every point, not only the broken ones
    #[arg(long, short, conflicts_with = "json")]
    verbose: bool,
}

impl Check {
    pub async fn run(self, mut env: CommandEnv) -> Exit {
        let stop = stop_signal()?;
        // The check speaks TCP, so the demo devices get ports that only this machine can reach.
        let publisher = Publisher::start(Reach::Loopback).await?;
        if env.demo {
            for host in House::hosts(None) {
                let (address, _) = publisher.publish(host, 0)?;
                env.live.static_devices.push(address);
            }
        }
        let plan = CheckPlan {
            may_occupy: self.allow_occupy,
            may_call: self.allow_call,
            may_view: self.allow_screen,
            may_stream: self.allow_streams,
            slow: self.slow,
            manual_steps: self.manual_steps,
            timeout: self.timeout,
            tell_user: |message| output::note(text::plain(message)),
        };
        let operator = OperatorSettings::new(env.config, env.live)?;
        let report = bmahs_check::run(&self.device, plan, &operator.check_config(), stop).await?;
        operator.close().await;
        output::line(if self.json { text::json(&report, true) } else { report.to_text(self.verbose) });
        if let Some(file) = self.junit {
            let mut xml = Vec::new();
            report.write_junit(&mut xml)?;
            std::fs::write(&file, xml).map_err(|error| format!("cannot write {}: {error}", file.display()))?;
        }
        if report.interrupted {
            return Ok(ExitCode::from(INTERRUPTED));
        }
        Ok(if report.ok { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}
