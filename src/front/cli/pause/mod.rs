//! `pause` and `resume`: stop and restart all control, by this user's gateways or by a shared one.

use std::process::ExitCode;

use super::{AGENT, Exit, Setup, output};
use crate::{audit::Audit, config::Config, pause::Pause, text};

/// `doubt` says why the state folder in the settings may be the wrong one.
pub async fn run(setup: &Setup, is_on: bool, doubt: Option<String>) -> Exit {
    if setup.demo {
        return Err("leave out --demo: the pause is real, and a demo obeys it too".into());
    }
    change_local(&setup.config, is_on, doubt).await
}

async fn change_local(config: &Config, is_on: bool, doubt: Option<String>) -> Exit {
    let pause = Pause::new(config);
    let changed = if is_on { pause.set() } else { pause.lift() };
    changed.map_err(|error| format!("cannot {}: {error}", verb(is_on)))?;
    let folder = config.state()?.to_string_lossy().into_owned();
    let outcome = confirm(doubt, &folder);
    if outcome.is_ok() {
        report(is_on, &format!("Gateways that keep their state in {} let", text::plain(&folder)));
    }
    if config.audit {
        let audit = Audit::new(config)?;
        audit.deed(AGENT, verb(is_on), Default::default());
        audit.flush().await;
    }
    outcome?;
    Ok(ExitCode::SUCCESS)
}

/// Fails if a gateway may not have followed. A service that runs as another user has a state folder of its own.
fn confirm(doubt: Option<String>, folder: &str) -> Result<(), String> {
    let reached = format!("This reached only the gateways that keep their state in {folder}.");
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
