//! Tests one device against the protocol's rules for devices.
//!
//! The check reads the device's bytes itself, because the gateway's parsers forgive what a check must report. Each rule
//! is made of a few points. A point that no stage has judged stays untested, however the run ends.

mod config;
mod connection;
mod endpoint;
mod examples;
mod exchange;
mod json;
mod junit;
mod listener;
mod locate;
mod monitor;
mod plan;
mod point;
mod probe;
mod redact;
mod report;
mod rules;

use bmahs_protocol::common;
pub use config::{CheckConfig, FinishedCall, Network, Oversight};
pub use plan::{AllowedCall, CheckPlan, ManualStep};
pub use report::CheckReport;

use self::{
    point::Observations,
    probe::Probe,
    rules::{
        announces, bonjour, changes, confirmation, description, discovery, envelope, errors, exclusive, last_wins,
        lifecycle, media, methods, privacy, screen, status,
    },
};

/// Checks the device that `wanted` names, by its id or by its address.
///
/// When `stop` finishes, the check gives the device back and reports what it has seen so far. An error means that
/// there was nothing to check.
pub async fn run(
    wanted: &str,
    plan: CheckPlan,
    config: &CheckConfig,
    stop: impl Future<Output = ()>,
) -> Result<CheckReport, String> {
    let mut stop = std::pin::pin!(stop);
    let observations = Observations::default();
    let device = tokio::select! {
        device = locate::find(wanted, &plan, config) => device?,
        () = &mut stop => return Ok(CheckReport::without_hello(wanted, &observations).interrupted(true)),
    };
    let Some(hello) = description::read_hello(&observations, &device) else {
        return Ok(CheckReport::without_hello(wanted, &observations));
    };
    let probe = Probe::new(device, hello, plan, config, observations)?;
    let is_interrupted = tokio::select! {
        () = Box::pin(examine(&probe)) => false,
        () = stop => true,
    };
    let left_held = probe.clean_up().await;
    review(&probe);
    Ok(CheckReport::of(&probe).interrupted(is_interrupted).left_held(left_held))
}

/// Runs the stages that talk to the device.
async fn examine(probe: &Probe) {
    let reading = async {
        description::examine(probe).await;
        envelope::examine(probe).await;
    };
    // Only stages that read may run beside discovery. A change of holder causes announces, which would be taken for
    // answers to queries.
    tokio::join!(reading, discovery::examine(probe), bonjour::examine(probe));
    discovery::examine_dual_stack(probe).await;
    exclusive::examine(probe).await;
    last_wins::examine(probe).await;
    changes::examine(probe).await;
    methods::examine(probe).await;
    screen::examine(probe).await;
    media::examine(probe).await;
    let waiting = async {
        let unused = media::open_unused(probe).await;
        exclusive::examine_expiry(probe).await;
        if let Some(unused) = unused {
            media::expect_void(probe, unused).await;
        }
    };
    tokio::join!(waiting, discovery::examine_period(probe));
    // An event that came during the waits is read with the next reply.
    probe.query(common::WHO).await;
    lifecycle::follow_move(probe).await;
    lifecycle::follow_restart(probe).await;
}

/// Judges the rules that hold for every message, whichever stage caused it.
fn review(probe: &Probe) {
    announces::review(probe);
    confirmation::review(probe);
    description::review(probe);
    envelope::review(probe);
    errors::review(probe);
    methods::review(probe);
    privacy::review(probe);
    status::review(probe);
}
