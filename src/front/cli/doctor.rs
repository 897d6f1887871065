//! `doctor`: why can't I see my device?

use std::{io, process::ExitCode, sync::Arc, time::Duration};

use bmahs_device::lan::Lan;
use bmahs_gateway::{
    config::{Config, Setting},
    owner::Owner,
    rules::Role,
    session::SessionOptions,
    text,
};
use tokio::sync::watch;

use super::{AGENT, CommandEnv, Exit, caller::CallerOptions, output};
use crate::{
    config::{ConfigError, FullConfig},
    doctor::{self, Cause, DoctorReport, Finding, Severity, Topic},
};

/// The Bluetooth adapter listens for no longer than this.
const MAX_LISTEN_TIME: Duration = Duration::from_secs(50);

#[derive(clap::Args)]
pub struct Doctor {
    /// How long to listen
    #[arg(long, default_value = "3", value_parser = parse_seconds)]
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
    /// Keeps `error` for the report, and returns settings to go on with.
    ///
    /// The operator's own settings might forbid the network, so these do.
    pub fn fallback_config(&mut self, error: ConfigError) -> FullConfig {
        self.bad_settings = Some(error);
        FullConfig { fixed: Config { discovery: false, ..Config::default() }, ..FullConfig::default() }
    }

    pub async fn run(self, env: CommandEnv) -> Exit {
        let findings = if let Some(error) = &self.bad_settings {
            let lan = Lan::watch().await?;
            let mut findings = vec![Topic::Settings.problem(Cause::BadSettings, error)];
            findings.extend(doctor::interfaces::check(&lan.borrow(), &env.config));
            findings
        } else if env.gateway.is_some() {
            vec![check_shared_gateway(env).await]
        } else {
            self.check_this_machine(env).await
        };
        let report = DoctorReport::new(findings);
        output::line(if self.json { text::json(&report, true) } else { report.to_string() });
        Ok(if report.ok { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }

    async fn check_this_machine(&self, mut env: CommandEnv) -> Vec<Finding> {
        let lan = Lan::watch().await;
        let mut findings = check_without_sending(&env, &lan);
        #[cfg(feature = "ble")]
        let running_radios = check_running_radios(&mut env, &mut findings).await;
        let may_dial = env.config.discovery || self.dial;
        let leaves_devices_out = env.demo || (!may_dial && !env.live.static_devices.is_empty());
        if may_dial {
            findings.extend(doctor::devices::check_static(&env.live.static_devices).await);
        } else {
            for address in &env.live.static_devices {
                findings.push(Topic::Static.note(Cause::NotDialled, format_args!("{address} was not tried")));
            }
            env.leave_the_lan();
        }

        // The adapter answers only when it has listened.
        env.config.call_timeout += self.seconds;
        #[cfg(feature = "ble")]
        let ble = env.ble.clone();
        // The rest uses a real gateway, so that what is found is what a model would be shown.
        let gateway = match env.start(Role::Command) {
            Ok(gateway) => gateway,
            Err(error) => {
                findings.push(Topic::Settings.problem(Cause::BadSettings, error));
                return findings;
            }
        };
        let session = Owner::new(&gateway, AGENT, SessionOptions::default()).session;
        let multicast = async {
            match lan {
                Ok(lan) if gateway.config.discovery => {
                    doctor::multicast::check(lan, &gateway.config, self.seconds).await
                }
                _ => Vec::new(),
            }
        };
        #[cfg(feature = "ble")]
        let bluetooth = async {
            let own = doctor::bluetooth::check(&session, &ble, self.seconds.as_secs_f64()).await;
            running_radios.unwrap_or(own)
        };
        #[cfg(not(feature = "ble"))]
        let bluetooth = async { Vec::new() };
        let (multicast, bluetooth) = tokio::join!(multicast, bluetooth);
        findings.extend(multicast);
        findings.extend(bluetooth);

        let if_no_device = if may_dial { Severity::Problem } else { Severity::Note };
        findings.extend(doctor::devices::check_found(&gateway, &session, if_no_device).await);
        let if_unmatched = if leaves_devices_out { Severity::Note } else { Severity::Problem };
        findings.extend(doctor::rules::check(&gateway, if_unmatched));
        session.close().await;
        gateway.stop().await;
        findings
    }
}

/// Checks the settings, the state folder and the interfaces.
fn check_without_sending(env: &CommandEnv, lan: &io::Result<watch::Receiver<Arc<Lan>>>) -> Vec<Finding> {
    let config = &env.config;
    let mut findings = doctor::settings::in_force(config);
    #[cfg(feature = "ble")]
    findings.extend(doctor::bluetooth::misnamed_profiles(config, &env.ble));
    if env.demo {
        findings.push(Topic::Settings.note(Cause::Demo, "The demo stores nothing, and uses no network"));
        return findings;
    }
    findings.push(doctor::settings::check_state(config));
    findings.extend(doctor::settings::damaged_stores(config));
    match lan {
        Ok(lan) => findings.extend(doctor::interfaces::check(&lan.borrow(), config)),
        Err(error) => findings.push(Topic::Interfaces.problem(Cause::NoNetwork, error)),
    }
    if !config.discovery {
        findings.push(Topic::Multicast.note(Cause::DiscoveryOff, "It is turned off, and so is mDNS"));
    }
    findings
}

/// Asks the running gateway about its radios if there are proxies, since only it can use those. Then this process
/// leaves them alone.
#[cfg(feature = "ble")]
async fn check_running_radios(env: &mut CommandEnv, findings: &mut Vec<Finding>) -> Option<Vec<Finding>> {
    use bmahs_gateway::session::CallArgs;

    match doctor::bluetooth::uses_proxies(&env.config, &env.ble) {
        Ok(true) => {}
        Ok(false) => return None,
        Err(finding) => findings.push(finding),
    }
    let caller = env.running_caller().await?;
    let args = bmahs_protocol::fields! { "full": true };
    let context = caller.context(bmahs_device::Progress::default());
    let mut report = caller.call(bmahs_ble::ADAPTER_ID, "doctor", CallArgs::Json(&args), &context).await;
    caller.close().await;
    // A failure has the result inside it.
    if let Some(serde_json::Value::Object(result)) = report.shift_remove("result") {
        report = result;
    }
    let radios = doctor::bluetooth::report_radios(report)?;
    env.ble.live.proxies = crate::config::proxies::ConfiguredProxies::NONE;
    Some(radios)
}

async fn check_shared_gateway(env: CommandEnv) -> Finding {
    let caller = match env.caller(CallerOptions::default()).await {
        Ok(caller) => caller,
        Err(error) => return Topic::Gateway.problem(Cause::GatewayUnreachable, error),
    };
    let devices = caller.devices("*", false).await;
    caller.close().await;
    match devices.map(|devices| devices.len()) {
        Ok(0) => Topic::Gateway.problem(Cause::GatewayEmpty, "It answers, but shows you no device"),
        Ok(count) => Topic::Gateway.ok(format_args!("It answers. Devices that it shows you: {count}")),
        Err(failure) => Topic::Gateway.problem(Cause::GatewayUnreachable, failure.message),
    }
}

fn parse_seconds(text: &str) -> Result<Duration, String> {
    let duration = Duration::from_text(text)?;
    if duration > MAX_LISTEN_TIME { Err("expected 50 seconds at most".into()) } else { Ok(duration) }
}
