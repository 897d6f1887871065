//! `doctor`: why can't I see my device?

use std::{process::ExitCode, time::Duration};

use bmahs_device::lan::Lan;

use super::{AGENT, Exit, Setup, caller::Hold, output};
use crate::{
    config::{Config, ConfigError, FullConfig, Setting},
    doctor::{self, Cause, Finding, Report, Status, Topic},
    session::{Session, SessionOptions},
    text,
};

#[derive(clap::Args)]
pub struct Doctor {
    /// How long to listen
    #[arg(long, default_value = "3", value_parser = seconds)]
    seconds: Duration,
    /// Connect to the static devices even though discovery is off
    #[arg(long)]
    dial: bool,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    #[arg(skip)]
    bad_settings: Option<ConfigError>,
}

impl Doctor {
    /// Settings to go on with. The operator's may forbid the network, so these do.
    pub fn despite(&mut self, error: ConfigError) -> FullConfig {
        self.bad_settings = Some(error);
        FullConfig { fixed: Config { discovery: false, ..Config::default() }, ..FullConfig::default() }
    }

    pub async fn run(self, setup: Setup) -> Exit {
        let report = Report::new(match &self.bad_settings {
            Some(error) => {
                let interfaces = doctor::interfaces(&Lan::watch().await?.borrow(), &setup.config);
                [Topic::Settings.problem(Cause::BadSettings, error)].into_iter().chain(interfaces).collect()
            }
            None if setup.gateway.is_some() => vec![ask_gateway(setup).await],
            None => self.examine(setup).await,
        });
        output::line(if self.json { text::json(&report, true) } else { report.to_string() });
        Ok(if report.ok { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }

    async fn examine(&self, mut setup: Setup) -> Vec<Finding> {
        let mut findings = doctor::in_force(&setup.config);
        #[cfg(feature = "ble")]
        findings.extend(doctor::bluetooth::misnamed_profiles(&setup.config, &setup.ble));
        let (lan, is_quiet) = (Lan::watch().await, !setup.config.discovery && !self.dial);
        if setup.demo {
            findings.push(Topic::Settings.note(Cause::Demo, "The demo stores nothing, and uses no network"));
        } else {
            findings.push(doctor::state(&setup.config));
            findings.extend(doctor::set_aside(&setup.config));
            match &lan {
                Ok(lan) => findings.extend(doctor::interfaces(&lan.borrow(), &setup.config)),
                Err(error) => findings.push(Topic::Interfaces.problem(Cause::NoNetwork, error)),
            }
            let off = || Topic::Multicast.note(Cause::DiscoveryOff, "It is turned off, and so is mDNS");
            findings.extend((!setup.config.discovery).then(off));
        }
        let is_partial = setup.demo || (is_quiet && !setup.live.static_devices.is_empty());
        if is_quiet {
            let skipped = |address| Topic::Static.note(Cause::NotDialled, format_args!("{address} was not tried"));
            findings.extend(setup.live.static_devices.iter().map(skipped));
            setup.leave_the_lan();
        }
        findings.extend(doctor::statics(&setup.live.static_devices).await);

        // The adapter answers only when it has listened.
        setup.config.call_timeout += self.seconds;
        #[cfg(feature = "ble")]
        let ble = setup.ble.clone();
        // A real gateway, so that what is found is what a model would be shown.
        let gateway = match setup.start() {
            Ok(gateway) => gateway,
            Err(error) => {
                return findings.into_iter().chain([Topic::Settings.problem(Cause::BadSettings, error)]).collect();
            }
        };
        let session = Session::new(&gateway, AGENT, SessionOptions::default());
        let on_lan = async {
            match lan {
                Ok(lan) if gateway.config.discovery => doctor::listen(lan, &gateway.config, self.seconds).await,
                _ => Vec::new(),
            }
        };
        #[cfg(feature = "ble")]
        let on_air = async { Some(doctor::bluetooth::check(&session, &ble, self.seconds.as_secs_f64()).await) };
        #[cfg(not(feature = "ble"))]
        let on_air = async { None };
        let (on_lan, on_air) = tokio::join!(on_lan, on_air);
        findings.extend(on_lan.into_iter().chain(on_air));
        findings.extend(doctor::found(&session, if is_quiet { Status::Note } else { Status::Problem }).await);
        findings.extend(doctor::unmatched(&gateway, if is_partial { Status::Note } else { Status::Problem }));
        session.close().await;
        gateway.stop().await;
        findings
    }
}

async fn ask_gateway(setup: Setup) -> Finding {
    let devices = match setup.caller(Hold::default()) {
        Ok(caller) => {
            let devices = caller.devices("*").await;
            caller.close().await;
            devices.map_err(|failure| failure.message)
        }
        Err(error) => Err(error.to_string()),
    };
    match devices.map(|devices| devices.len()) {
        Ok(0) => Topic::Gateway.problem(Cause::GatewayEmpty, "It answers, but shows you no device"),
        Ok(count) => Topic::Gateway.ok(format_args!("It answers. Devices that it shows you: {count}")),
        Err(why) => Topic::Gateway.problem(Cause::GatewayUnreachable, why),
    }
}

/// The adapter listens for no longer.
fn seconds(text: &str) -> Result<Duration, String> {
    let span = Duration::from_text(text)?;
    if span > Duration::from_secs(50) { Err("expected 50 seconds at most".into()) } else { Ok(span) }
}
