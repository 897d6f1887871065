//! `pause` and `resume`: stop and restart all control, by this user's gateways or by a shared one.

mod health;

use std::process::ExitCode;

use self::health::GatewayHealth;
use bmahs_gateway::{audit::Audit, pause::Pause, text};
use serde_json::json;

use super::{AGENT, CommandEnv, Exit, output};
use crate::{
    config::FrontConfig,
    front::remote::{GatewayUrl, HttpRemote},
};

#[derive(Clone, Copy, PartialEq)]
pub enum PauseChange {
    Pause,
    Resume,
}

/// Pauses or resumes. `state_doubt` says why the state folder in the settings may be the wrong one.
pub async fn run(env: &CommandEnv, change: PauseChange, state_doubt: Option<String>) -> Exit {
    if env.demo {
        return Err("leave out --demo: the pause is real, and a demo obeys it too".into());
    }
    match &env.gateway {
        Some(url) => change_remote(url, &env.front, change).await,
        None => change_local(env, change, state_doubt).await,
    }
}

async fn change_remote(url: &GatewayUrl, config: &FrontConfig, change: PauseChange) -> Exit {
    let remote = HttpRemote::new(url.clone(), config, AGENT)?;
    let changed = remote.post_to_console("pause", &json!({ "paused": change == PauseChange::Pause })).await;
    changed.map_err(|error| format!("cannot {}: {error}", change.verb()))?;
    change.print_done(&format!("The gateway at {url} lets"));
    Ok(ExitCode::SUCCESS)
}

async fn change_local(env: &CommandEnv, change: PauseChange, state_doubt: Option<String>) -> Exit {
    let config = &env.config;
    let pause = Pause::new(config);
    let changed = match change {
        PauseChange::Pause => pause.set(),
        PauseChange::Resume => pause.lift(),
    };
    changed.map_err(|error| format!("cannot {}: {error}", change.verb()))?;
    let folder = config.state()?.to_string_lossy().into_owned();
    let confirmed = confirm(&env.front, change, state_doubt, &folder).await;
    if confirmed.is_ok() {
        change.print_done(&format!("Gateways that keep their state in {} let", text::plain(&folder)));
    }
    if config.audit {
        let audit = Audit::new(config, env.live.devices.peripheral_ids())?;
        audit.deed(AGENT, change.verb(), Default::default());
        audit.close().await;
    }
    confirmed?;
    Ok(ExitCode::SUCCESS)
}

/// Fails if a gateway may not have followed. One of another user or machine has a state folder of its own.
async fn confirm(
    config: &FrontConfig,
    change: PauseChange,
    state_doubt: Option<String>,
    folder: &str,
) -> Result<(), String> {
    let verb = change.verb();
    let should_be_paused = change == PauseChange::Pause;
    let reached = format!("This reached only the gateways that keep their state in {folder}.");
    let (local, of_clients) = tokio::join!(health::of_local_gateways(config), health::of_clients_gateways());
    for (origin, health) in local.into_iter().chain(of_clients) {
        let state = match health {
            GatewayHealth::Answered { is_paused } if is_paused == should_be_paused => continue,
            GatewayHealth::Answered { is_paused: false } => {
                "is NOT paused, and agents can still control devices through it"
            }
            GatewayHealth::Answered { is_paused: true } => "is still paused",
            GatewayHealth::Unknown if should_be_paused => {
                "does not say whether it is paused, so agents may still control devices"
            }
            GatewayHealth::Unknown => continue,
        };
        return Err(format!(
            "the gateway at {origin} {state}. {reached} Run `bmahs-mcp {verb} --gateway {origin}` with an \
             operator's token, or use its console, or run `bmahs-mcp {verb}` as the user that it runs as."
        ));
    }
    match state_doubt {
        Some(doubt) => Err(format!(
            "agents may still control devices, because the state folder is not known ({doubt}). {reached} If yours \
             is another, put it in BMAHS_STATE_DIR and run this again."
        )),
        None => Ok(()),
    }
}

impl PauseChange {
    fn verb(self) -> &'static str {
        match self {
            Self::Pause => "pause",
            Self::Resume => "resume",
        }
    }

    /// Says that the change was made. `gateways_let` is the subject and verb for the gateways that it reached.
    fn print_done(self, gateways_let: &str) {
        output::line(match self {
            Self::Pause => format!("Paused. {gateways_let} agents only read, until you resume."),
            Self::Resume => format!("Resumed. {gateways_let} agents control devices."),
        });
    }
}
