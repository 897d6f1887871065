//! Which changes a device has to make known, and which events must change nothing.

use std::time::Duration;

use bmahs_protocol::common::WHO;
use tokio::time::{Instant, sleep};

use super::bonjour;
use crate::{
    json::ReadFields,
    listener::{DiscoveryLog, Listener},
    point::{CheckResult, NotPassed, ensure, points},
    probe::Probe,
};

points! {
    5 Must ANNOUNCES_CHANGES "Announce at once when the holder changes."
    5 Must TXT_FOLLOWS "Register the Bonjour record again when one of its values changes."
    18 Must SURVIVES_DISCONNECT "Keep the holder and its lease when a connection closes."
}

/// An announce has to follow a change within this time. Heartbeats are too far apart to end two such waits in a row.
const ANNOUNCE_TIMEOUT: Duration = Duration::from_millis(1500);
/// This many hits or misses decide, since one datagram may be lost and one heartbeat may come by chance.
const DECISIVE_COUNT: u8 = 2;

/// One of the two changes of holder that the check makes in turn.
#[derive(Clone, Copy, PartialEq)]
enum HolderChange {
    /// The main agent becomes the holder.
    Take,
    /// The main agent releases an exclusive device, or its rival takes over a last-wins one.
    GiveUp,
}

/// Counts how often an announce did and did not follow one kind of change.
#[derive(Default)]
struct Tally {
    hits: u8,
    misses: u8,
}

pub async fn examine(probe: &Probe) {
    if let Err(why) = may_change_holder(probe) {
        return probe.skip(&[ANNOUNCES_CHANGES, TXT_FOLLOWS], why);
    }
    if let Some(listener) = probe.require(&[ANNOUNCES_CHANGES], probe.active_listener()) {
        probe.skip_on_error(&[ANNOUNCES_CHANGES], examine_announces(probe, listener).await);
    }
    if let Some(listener) = probe.require(&[TXT_FOLLOWS], bonjour::listener_with_record(probe)) {
        examine_txt(probe, listener).await;
    }
    probe.release_all().await;
}

/// Closes the connection on which the main agent became the holder, and asks for the holder on another.
///
/// Returns false if the agent has lost the device by that.
pub(super) async fn survives_disconnect(probe: &Probe) -> bool {
    let before = probe.query(WHO).await;
    if !before.result().is_ok_and(|who| who.text("holder") == probe.agent) {
        probe.skip(&[SURVIVES_DISCONNECT], NotPassed::untested("`who` did not show the holder to begin with."));
        return true;
    }
    let reconnected = probe.reconnect().await;
    // The device may notice the close a moment after it has greeted the next connection.
    sleep(Duration::from_millis(100)).await;
    let after = probe.query(WHO).await;
    probe.judge(SURVIVES_DISCONNECT, &before.transcript_with(&after), || {
        reconnected.map_err(NotPassed::into_skip)?;
        ensure!(
            after.result_or_skip()?.text("holder") == probe.agent,
            "The holder was gone after its connection closed."
        );
        Ok(())
    })
}

fn may_change_holder(probe: &Probe) -> CheckResult {
    if !probe.hello.is_exclusive() {
        probe.plain_control()?;
    }
    probe.may_hold()
}

/// Makes the change and returns the new holder, which is empty after a release.
async fn change_holder(probe: &Probe, change: HolderChange) -> CheckResult<&str> {
    let holder = if !probe.hello.is_exclusive() {
        let agent = if change == HolderChange::Take { &probe.agent } else { &probe.rival };
        probe.send(probe.plain_control()?.by(agent)).await.result_or_skip()?;
        agent.as_str()
    } else if change == HolderChange::Take {
        probe.ensure_held(Duration::ZERO).await?;
        &probe.agent
    } else {
        probe.release_all().await;
        ""
    };
    let who = probe.query(WHO).await;
    if who.result_or_skip()?.text("holder") != holder {
        return Err(NotPassed::untested("The holder could not be changed."));
    }
    Ok(holder)
}

async fn examine_announces(probe: &Probe, listener: &Listener) -> CheckResult {
    change_holder(probe, HolderChange::GiveUp).await?;
    let mut taken = Tally::default();
    let mut given_up = Tally::default();
    loop {
        for change in [HolderChange::Take, HolderChange::GiveUp] {
            let start = Instant::now();
            let holder = change_holder(probe, change).await?;
            let showing_holder = |log: &DiscoveryLog| {
                log.since(start, "announce").find(|announce| announce.fields.text("holder") == holder).cloned()
            };
            let tally = if change == HolderChange::Take { &mut taken } else { &mut given_up };
            if let Some(announce) = listener.wait_for(ANNOUNCE_TIMEOUT, showing_holder).await {
                tally.hits += 1;
                if taken.hits >= DECISIVE_COUNT && given_up.hits >= DECISIVE_COUNT {
                    probe.pass(ANNOUNCES_CHANGES, announce.transcript());
                    return Ok(());
                }
            } else {
                tally.misses += 1;
                if tally.misses == DECISIVE_COUNT {
                    let what = if holder.is_empty() { "a release" } else { "a new holder" };
                    let seconds = ANNOUNCE_TIMEOUT.as_secs_f64();
                    probe.fault(
                        ANNOUNCES_CHANGES,
                        &[],
                        format!("No announce followed {what} within {seconds:.1} s, twice."),
                    );
                    return Ok(());
                }
            }
        }
    }
}

async fn examine_txt(probe: &Probe, listener: &Listener) {
    let is_exclusive = probe.hello.is_exclusive();
    let key = if is_exclusive { "busy" } else { "holder" };
    for (change, busy) in [(HolderChange::Take, "1"), (HolderChange::GiveUp, "0")] {
        let Some(holder) = probe.require(&[TXT_FOLLOWS], change_holder(probe, change).await) else { return };
        let expected = if is_exclusive { busy } else { holder };
        let updated = listener.wait_for_record(probe.plan.timeout, |record| record.txt.text(key) == expected).await;
        let Some(newest) = listener.read(|log| log.records.back().cloned()) else { return };
        let has_followed = probe.judge(TXT_FOLLOWS, newest.transcript(), || match updated? {
            Some(_) => Ok(()),
            None if newest.txt.has(key) => {
                Err(NotPassed::Fault(format!("`{key}` in the record did not become {expected:?}.")))
            }
            None => Err(NotPassed::Untested(format!("Its record leaves out `{key}`, the only value that changed."))),
        });
        if !has_followed {
            return;
        }
    }
}
