//! Devices that obey whoever comes last.

use bmahs_protocol::{Envelope, common::WHO};

use super::{changes, privacy, status};
use crate::{
    exchange::{Exchange, MADE_UP_TOKEN, RawRequest},
    json::ReadFields,
    point::{NotPassed, ensure, points},
    probe::Probe,
};

points! {
    16 Must OBEYS_ALL "Carry out every agent's control at once, without `occupy` and whatever token it brings."
    16 Must SETS_HOLDER "Make the sender of each control the holder; without an `agent` that is `anonymous`."
    16 Must NO_TOKEN "Issue no token."
    16 Must IN_ORDER "Carry out controls in the order in which they arrive."
}

pub async fn examine(probe: &Probe) {
    if probe.hello.is_exclusive() {
        return probe.skip(POINTS, NotPassed::not_applicable("The device is exclusive."));
    }
    probe.skip(&[privacy::TOKENS], NotPassed::not_applicable("A last-wins device has no tokens."));
    let is_flat = probe.dialect().envelope() == Envelope::Flat;
    if is_flat {
        probe.skip(&[IN_ORDER], NotPassed::not_applicable("The flat dialects send one request at a time."));
    }
    let points = [POINTS, &[status::HOLDER, status::NO_REGISTER, changes::SURVIVES_DISCONNECT]].concat();
    let Some(control) = probe.require(&points, probe.plain_control()) else { return };
    if let Err(why) = probe.may_hold() {
        return probe.skip(&points, why);
    }

    let first = probe.send(control.clone().by(&probe.agent)).await;
    status::judge_no_register(probe, &first);
    judge_control(probe, &first, &probe.agent).await;
    if let Err(why) = first.result() {
        return probe.skip(&points, why);
    }
    let anonymous = probe.send(control.clone()).await;
    judge_control(probe, &anonymous, "anonymous").await;
    let rivals = probe.send(control.clone().by(&probe.rival).with_token(Some(MADE_UP_TOKEN))).await;
    judge_control(probe, &rivals, &probe.rival).await;
    if !is_flat {
        examine_order(probe, &control).await;
    }

    let last = probe.send(control.by(&probe.agent)).await;
    if last.result().is_ok() {
        if changes::survives_disconnect(probe).await {
            status::expect_holder(probe, Some(&probe.agent)).await;
        } else {
            probe.skip(&[status::HOLDER], NotPassed::untested("The holder does not outlast its connection."));
        }
    }
}

/// Judges a control that should have made `holder` the holder.
async fn judge_control(probe: &Probe, exchange: &Exchange, holder: &str) {
    probe.judge(OBEYS_ALL, &exchange.transcript, || match exchange.code().as_deref() {
        Some("occupied" | "unauthorized") => exchange.result().map(drop),
        _ => exchange.result_or_skip().map(drop),
    });
    probe.judge(NO_TOKEN, &exchange.transcript, || {
        ensure!(!exchange.result_or_skip()?.has("token"), "The result of {} has a token.", exchange.name());
        Ok(())
    });
    let who = probe.query(WHO).await;
    probe.judge(SETS_HOLDER, &exchange.transcript_with(&who), || {
        exchange.result_or_skip()?;
        let shown = who.result_or_skip()?.text("holder");
        ensure!(shown == holder, "After a control by {holder:?}, the holder is {shown:?}.");
        Ok(())
    });
}

async fn examine_order(probe: &Probe, control: &RawRequest) {
    let (first, _) = probe.encode(&control.clone().by(&probe.agent));
    let (second, _) = probe.encode(&control.clone().by(&probe.rival));
    let exchanges = probe.pipeline(control.clone(), &format!("{first}\n{second}"), None, 2).await;
    let who = probe.query(WHO).await;
    let transcript = exchanges.last().map(|last| last.transcript_with(&who)).unwrap_or_default();
    probe.judge(IN_ORDER, &transcript, || {
        for exchange in &exchanges {
            exchange.result_or_skip()?;
        }
        let holder = who.result_or_skip()?.text("holder");
        ensure!(holder != probe.agent, "Of two controls sent together, the first came last.");
        if holder != probe.rival {
            return Err(NotPassed::untested("The holder does not show which control came last."));
        }
        Ok(())
    });
}
