//! Which changes a device has to make known, and which events must change nothing.

use std::time::Duration;

use bmahs_protocol::common::WHO;
use tokio::time::{Instant, sleep};

use super::bonjour;
use crate::{
    air::{Air, Log},
    point::{Judged, Miss, ensure, points},
    probe::Probe,
    shape::Read,
};

points! {
    5 Must ANNOUNCES_CHANGES "Announce at once when the holder changes."
    5 Must TXT_FOLLOWS "Register the Bonjour record again when one of its values changes."
    18 Must SURVIVES_DISCONNECT "Keep the holder and its lease when a connection closes."
}

/// Short enough that two in a row cannot both be ended by heartbeats.
const AT_ONCE: Duration = Duration::from_millis(1500);
/// One datagram may be lost and one heartbeat may come by chance, so the first to this many decides.
const DECISIVE: u8 = 2;

pub async fn examine(probe: &Probe) {
    let needed = || {
        if !probe.hello.is_exclusive() {
            probe.control()?;
        }
        probe.may_hold()
    };
    let Some(()) = probe.given(&[ANNOUNCES_CHANGES, TXT_FOLLOWS], needed()) else { return };
    if let Some(air) = probe.given(&[ANNOUNCES_CHANGES], probe.on_air()) {
        announces(probe, air).await;
    }
    if let Some(air) = probe.given(&[TXT_FOLLOWS], bonjour::registered(probe)) {
        txt(probe, air).await;
    }
    probe.let_go().await;
}

/// Closes the connection on which the first agent became the holder, and asks on another. False if that lost it the
/// device.
pub(super) async fn disconnect(probe: &Probe) -> bool {
    let before = probe.query(WHO).await;
    if !before.result().is_ok_and(|who| who.text("holder") == probe.agents[0]) {
        probe.skip(&[SURVIVES_DISCONNECT], Miss::unseen("`who` did not show the holder to begin with."));
        return true;
    }
    let reconnected = probe.reconnect().await;
    // The device may notice the close a moment after it has greeted the next connection.
    sleep(Duration::from_millis(100)).await;
    let after = probe.query(WHO).await;
    probe.judge(SURVIVES_DISCONNECT, &[&before.said[..], &after.said].concat(), || {
        reconnected.map_err(Miss::excused)?;
        ensure!(after.granted()?.text("holder") == probe.agents[0], "The holder was gone after its connection closed.");
        Ok(())
    })
}

/// Turn 0 makes the first agent the holder, and turn 1 ends that. Returns the new holder.
async fn change(probe: &Probe, turn: usize) -> Judged<&str> {
    match (probe.hello.is_exclusive(), turn) {
        (true, 0) => probe.hold(Duration::ZERO).await?,
        (true, _) => probe.let_go().await,
        (false, _) => _ = probe.ask(probe.control()?.by(&probe.agents[turn])).await.granted()?,
    }
    let holder = if probe.hello.is_exclusive() && turn == 1 { "" } else { &probe.agents[turn] };
    let is_changed = probe.query(WHO).await.granted()?.text("holder") == holder;
    if is_changed { Ok(holder) } else { Err(Miss::unseen("The holder could not be changed.")) }
}

async fn announces(probe: &Probe, air: &Air) {
    let Some(_) = probe.given(&[ANNOUNCES_CHANGES], change(probe, 1).await) else { return };
    let (mut hits, mut misses) = ([0; 2], [0; 2]);
    for turn in [0, 1].into_iter().cycle() {
        let start = Instant::now();
        let Some(holder) = probe.given(&[ANNOUNCES_CHANGES], change(probe, turn).await) else { return };
        let shows =
            |log: &Log| log.since(start, "announce").find(|heard| heard.fields.text("holder") == holder).cloned();
        let heard = air.until(AT_ONCE, shows).await;
        let tally = if heard.is_some() { &mut hits } else { &mut misses };
        tally[turn] += 1;
        if misses[turn] == DECISIVE {
            let what = if holder.is_empty() { "a release" } else { "a new holder" };
            let fault = format!("No announce followed {what} within {:.1} s, twice.", AT_ONCE.as_secs_f64());
            return probe.fault(ANNOUNCES_CHANGES, &[], fault);
        }
        if let Some(heard) = heard.filter(|_| hits.iter().all(|hits| *hits >= DECISIVE)) {
            return probe.pass(ANNOUNCES_CHANGES, heard.evidence());
        }
    }
}

async fn txt(probe: &Probe, air: &Air) {
    let (is_exclusive, last) = (probe.hello.is_exclusive(), || air.read(|log| log.records.back().cloned()));
    let key = if is_exclusive { "busy" } else { "holder" };
    for turn in [0, 1] {
        let Some(holder) = probe.given(&[TXT_FOLLOWS], change(probe, turn).await) else { return };
        let due = if is_exclusive { ["1", "0"][turn] } else { holder };
        let followed = air.record(probe.plan.patience, |record| record.txt.text(key) == due).await;
        let Some(record) = last() else { return };
        let has_followed = probe.judge(TXT_FOLLOWS, record.evidence(), || match followed? {
            Some(_) => Ok(()),
            None if record.txt.has(key) => Err(Miss::Broken(format!("`{key}` in the record did not become {due:?}."))),
            None => Err(Miss::Unseen(format!("Its record leaves out `{key}`, the only value that changed."))),
        });
        if !has_followed {
            return;
        }
    }
}
