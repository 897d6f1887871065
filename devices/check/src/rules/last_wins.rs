//! Devices that obey whoever comes last.

use bmahs_protocol::{Envelope, common::WHO};

use super::{changes, privacy, status};
use crate::{
    answer::{Answer, Ask},
    point::{Miss, ensure, points},
    probe::Probe,
    shape::Read,
};

points! {
    16 Must OBEYS_ALL "Carry out every agent's control at once, without `occupy` and whatever token it brings."
    16 Must SETS_HOLDER "Make the sender of each control the holder; without an `agent` that is `anonymous`."
    16 Must NO_TOKEN "Issue no token."
    16 Must IN_ORDER "Carry out controls in the order in which they arrive."
}

pub async fn examine(probe: &Probe) {
    if probe.hello.is_exclusive() {
        return probe.skip(POINTS, Miss::exempt("The device is exclusive."));
    }
    probe.skip(&[privacy::TOKENS], Miss::exempt("A last-wins device has no tokens."));
    let is_flat = probe.dialect().envelope() == Envelope::Flat;
    if is_flat {
        probe.skip(&[IN_ORDER], Miss::exempt("The flat dialects send one request at a time."));
    }
    let points = [POINTS, &[status::HOLDER, status::NO_REGISTER, changes::SURVIVES_DISCONNECT]].concat();
    let allowed = probe.control().and_then(|control| probe.may_hold().map(|()| control));
    let Some(control) = probe.given(&points, allowed) else { return };
    let [first, second] = &probe.agents;

    let opening = probe.ask(control.clone().by(first)).await;
    status::judge_unregistered(probe, &opening);
    judge(probe, &opening, first).await;
    let Some(_) = probe.given(&points, opening.result()) else { return };
    judge(probe, &probe.ask(control.clone()).await, "anonymous").await;
    judge(probe, &probe.ask(control.clone().by(second).token(Some("0123456789abcdef"))).await, second).await;
    if !is_flat {
        in_order(probe, &control).await;
    }

    if probe.ask(control.by(first)).await.result().is_ok() {
        if changes::disconnect(probe).await {
            status::expect_holder(probe, Some(first)).await;
        } else {
            probe.skip(&[status::HOLDER], Miss::unseen("The holder does not outlast its connection."));
        }
    }
}

async fn judge(probe: &Probe, answer: &Answer, holder: &str) {
    probe.judge(OBEYS_ALL, &answer.said, || match answer.code().as_deref() {
        Some("occupied" | "unauthorized") => answer.result().map(drop),
        _ => answer.granted().map(drop),
    });
    probe.judge(NO_TOKEN, &answer.said, || {
        ensure!(!answer.granted()?.has("token"), "The result of {} has a token.", answer.name());
        Ok(())
    });
    let who = probe.query(WHO).await;
    probe.judge(SETS_HOLDER, &[&answer.said[..], &who.said].concat(), || {
        answer.granted()?;
        let shown = who.granted()?.text("holder");
        ensure!(shown == holder, "After a control by {holder:?}, the holder is {shown:?}.");
        Ok(())
    });
}

async fn in_order(probe: &Probe, control: &Ask) {
    let lines = probe.agents.each_ref().map(|agent| probe.line(&control.clone().by(agent)).0);
    let answers = probe.pipeline(control.clone(), &lines.join("\n"), None, lines.len()).await;
    let who = probe.query(WHO).await;
    probe.judge(IN_ORDER, &[answers.last().map_or(&[][..], |last| &last.said), &who.said].concat(), || {
        answers.iter().try_for_each(|answer| answer.granted().map(drop))?;
        match who.granted()?.text("holder") {
            holder if holder == probe.agents[1] => Ok(()),
            holder if holder == probe.agents[0] => {
                Err(Miss::broken("Of two controls sent together, the first came last."))
            }
            _ => Err(Miss::unseen("The holder does not show which control came last.")),
        }
    });
}
