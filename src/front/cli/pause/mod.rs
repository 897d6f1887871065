//! `pause` and `resume`: stop and restart all control, by this user's gateways or by a shared one.

mod health;

use std::process::ExitCode;

use self::health::Health;
use super::{AGENT, Exit, Setup, output};
use crate::{
    audit::Audit,
    config::FrontConfig,
    front::remote::{GatewayUrl, Remote},
    pause::Pause,
    text,
};

/// `doubt` says why the state folder in the settings may be the wrong one.
pub async fn run(setup: &Setup, is_on: bool, doubt: Option<String>) -> Exit {
    if setup.demo {
        return Err("leave out --demo: the pause is real, and a demo obeys it too".into());
    }
    match &setup.gateway {
        Some(url) => change_remote(url, &setup.front, is_on).await,
        None => change_local(setup, is_on, doubt).await,
    }
}

async fn change_remote(url: &GatewayUrl, config: &FrontConfig, is_on: bool) -> Exit {
    let remote = Remote::new(url.clone(), config, AGENT)?;
    remote.set_paused(is_on).await.map_err(|error| format!("cannot {}: {error}", verb(is_on)))?;
    report(is_on, &format!("The gateway at {url} lets"));
    Ok(ExitCode::SUCCESS)
}

async fn change_local(setup: &Setup, is_on: bool, doubt: Option<String>) -> Exit {
    let config = &setup.config;
    let pause = Pause::new(config);
    let changed = if is_on { pause.set() } else { pause.lift() };
    changed.map_err(|error| format!("cannot {}: {error}", verb(is_on)))?;
    let folder = config.state()?.to_string_lossy().into_owned();
    let outcome = confirm(&setup.front, is_on, doubt, &folder).await;
    if outcome.is_ok() {
        report(is_on, &format!("Gateways that keep their state in {} let", text::plain(&folder)));
    }
    if config.audit {
        let audit = Audit::new(config, setup.live.devices.peripheral_ids())?;
        audit.deed(AGENT, verb(is_on), Default::default());
        audit.close().await;
    }
    outcome?;
    Ok(ExitCode::SUCCESS)
}

/// Fails if a gateway may not have followed. A service that runs as another user has a state folder of its own.
async fn confirm(config: &FrontConfig, is_on: bool, doubt: Option<String>, folder: &str) -> Result<(), String> {
    let verb = verb(is_on);
    let reached = format!("This reached only the gateways that keep their state in {folder}.");
    for (origin, health) in health::of_local_gateways(config).await {
        let state = match health {
            Health::Answered { is_paused } if is_paused == is_on => continue,
            Health::Answered { is_paused: false } => "is NOT paused, and agents can still control devices through it",
            Health::Answered { is_paused: true } => "is still paused",
            Health::Unknown if is_on => "does not say whether it is paused, so agents may still control devices",
            Health::Unknown => continue,
        };
        return Err(format!(
            "the gateway at {origin} {state}. {reached} Run `bmahs-mcp {verb} --gateway {origin}` with an \
             operator's token, or use its console, or run `bmahs-mcp {verb}` as the user that it runs as."
        ));
    }
    match doubt {
        Some(doubt) => Err(format!(
            "agents may still control devices, because the state folder is not known ({doubt}). {reached} If yours \
             is another, put it in BMAHS_STATE_DIR and run this again."
        )),
        None => Ok(()),
    }
}

fn report(is_on: bool, gateways_let: &str) {
    if is_on {
        output::line(format_args!("Paused. {gateways_let} agents only read, until `bmahs-mcp resume`."));
    } else {
        output::line(format_args!("Resumed. {gateways_let} agents control devices."));
    }
}

fn verb(is_on: bool) -> &'static str {
    if is_on { "pause" } else { "resume" }
}
