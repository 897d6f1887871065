//! Tests one device against the protocol's rules for devices.
//!
//! It reads the wire itself, because the gateway's parsers forgive what this must report. Each rule is a few
//! points, and a point that no stage has judged stays untested, however the run ends.

mod air;
mod answer;
mod config;
mod endpoint;
mod junit;
mod locate;
mod plan;
mod point;
mod probe;
mod report;
mod rules;
mod shape;
mod tap;
mod wire;

pub use config::{Config, FinishedCall, Network, Oversight};
pub use plan::{Chore, Permit, Plan};
pub use report::Report;

use self::{probe::Probe, rules::*};

/// Checks the device that `wanted`, an id or an address, names. After `stop` it gives the device back and reports
/// what it has. An error means that there was nothing to check.
pub async fn run(wanted: &str, plan: Plan, config: &Config, stop: impl Future<Output = ()>) -> Result<Report, String> {
    let mut stop = std::pin::pin!(stop);
    let found = tokio::select! {
        found = locate::find(wanted, &plan, config) => found?,
        () = &mut stop => return Ok(Report::new(wanted, point::Ledger::default(), None).interrupted(true)),
    };
    let ledger = point::Ledger::default();
    let Some(hello) = description::admit(&ledger, &found) else { return Ok(Report::new(wanted, ledger, None)) };
    let probe = Probe::new(found, hello, plan, config, ledger)?;
    let is_interrupted = tokio::select! {
        () = Box::pin(examine(&probe)) => false,
        () = stop => true,
    };
    let left_held = probe.leave().await;
    review(&probe);
    Ok(Report::of(probe).interrupted(is_interrupted).left_held(left_held))
}

async fn examine(probe: &Probe) {
    let reading = async {
        description::examine(probe).await;
        envelope::examine(probe).await;
    };
    // Whatever changes the holder causes announces, which would be taken for answers to queries.
    tokio::join!(reading, discovery::examine(probe), bonjour::examine(probe));
    discovery::dual_stack(probe).await;
    exclusive::examine(probe).await;
    last_wins::examine(probe).await;
    changes::examine(probe).await;
    methods::examine(probe).await;
    screen::examine(probe).await;
    media::examine(probe).await;
    let waiting = async {
        let unused = media::leave_unused(probe).await;
        exclusive::expiry(probe).await;
        media::expect_void(probe, unused).await;
    };
    tokio::join!(waiting, discovery::period(probe));
    lifecycle::follow_move(probe).await;
    lifecycle::follow_restart(probe).await;
}

/// The rules that hold for every message, whichever stage caused it.
fn review(probe: &Probe) {
    announces::review(probe);
    confirmation::review(probe);
    envelope::review(probe);
    errors::review(probe);
    methods::review(probe);
    privacy::review(probe);
    status::review(probe);
}
