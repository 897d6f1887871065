//! Leases and tokens.

use std::time::Duration;

use bmahs_protocol::{
    Dialect,
    common::{OCCUPY, RELEASE, WHO},
    ttl,
};
use tokio::time::sleep;

use super::{changes, description::QUERIES, privacy, screen, status};
use crate::{
    answer::{Answer, Ask},
    point::{Judged, Miss, Point, ensure, points},
    probe::Probe,
    shape::{Read, Shape::*},
};

points! {
    17 Must LEASE_METHODS "List `occupy` and `release`."
    17 Must OCCUPIES "Answer `occupy` on an idle device with `state`, `event`, `busy`, `holder`, `until`, \
        `lease_security` and `token`, and show `until` and `lease_security` in `who` meanwhile."
    17 Should TOKEN_LENGTH "Make a token of 16 or more hexadecimal digits."
    17 Must TTL "Grant the `ttl` that is asked for, 60 seconds without one, and refuse one under 10 as `bad-arg`."
    17 Must RENEWS "When the holder calls `occupy` with its token, renew the lease and keep the token."
    17 Must NEEDS_TOKEN "Refuse the holder as `unauthorized` when its token is missing or wrong."
    17 Must TOKEN_IS_BOUND "Refuse a token that comes under another `agent`."
    17 Must NO_TAKEOVER "Refuse other agents while the device is held; their `occupy` as `occupied`, with `holder` and \
        `until`."
    17 Should SAYS_OCCUPIED "Refuse another agent's control as `occupied`, so that it knows to wait."
    17 Must RELEASES "Answer the holder's `release` with `state`, `event` \"release\" and `busy`."
    17 Must TOKEN_DIES "Never accept or issue a token again once it is released."
    17 Must FIRST_CONTROL "Let a control without a token occupy an idle device."
    17 Should ECHOES_TOKEN "Return the token with the result of each of the holder's controls."
    17 Must CONTROL_RENEWS "Restart the lease at each of the holder's controls."
    17 Must EXPIRES "End a lease when its time is up."
    10 Must OPEN_WHILE_HELD "Answer the common methods for everyone while the device is held."
}

/// `until` is in whole seconds, so a restart of the lease shows only after this long.
const VISIBLE: Duration = Duration::from_millis(2200);
/// Devices look at their leases about once a second.
const LATE: Duration = Duration::from_secs(2);

pub async fn examine(probe: &Probe) {
    status::note_use(probe).await;
    if !probe.hello.is_exclusive() {
        return probe.skip(POINTS, Miss::exempt("The device is last-wins."));
    }
    if probe.dialect() < Dialect::V1_1 {
        probe.skip(&[SAYS_OCCUPIED], Miss::exempt("This dialect does not say which code is right."));
    }
    let has_methods = probe.judge(LEASE_METHODS, &probe.greeting.said, || {
        ensure!(probe.lists(OCCUPY) && probe.lists(RELEASE), "`occupy` or `release` is not listed.");
        Ok(())
    });
    if !has_methods {
        probe.leases.lock().in_use = Some("Without `occupy` and `release` it could not be given back.".into());
    }
    let Some(()) = probe.given(&[&POINTS[1..], WHILE_HELD].concat(), probe.may_hold()) else { return };
    let took = take(probe).await;
    let Some(()) = probe.given(&[&POINTS[2..], WHILE_HELD].concat(), took) else { return };
    watch_held(probe).await;
    intrude(probe).await;
    release(probe).await;
    first_control(probe).await;
    probe.let_go().await;
}

/// Points of other rules that need a lease.
const WHILE_HELD: &[&Point] = &[status::HOLDER, status::NO_REGISTER, changes::SURVIVES_DISCONNECT, privacy::TOKENS];

pub async fn expiry(probe: &Probe) {
    if !probe.hello.is_exclusive() {
        return;
    }
    let lease = async {
        probe.slow()?;
        probe.hold(Duration::ZERO).await?;
        let viewer = screen::watch_for_expiry(probe).await;
        let answer = probe.occupy(ttl::MIN).await;
        Ok((answer.granted()?.at("until").as_u64(), viewer))
    };
    let Some((until, viewer)) = probe.given(&[CONTROL_RENEWS, EXPIRES, screen::ENDS_ON_EXPIRY], lease.await) else {
        return;
    };
    (probe.plan.say)("Waiting for a lease to run out...");
    if let Some(control) = probe.given(&[CONTROL_RENEWS], probe.control()) {
        sleep(VISIBLE).await;
        let (done, who) = (probe.ask(probe.as_holder(control)).await, probe.query(WHO).await);
        probe.judge(CONTROL_RENEWS, &[&done.said[..], &who.said].concat(), || {
            done.granted()?;
            let both = until.zip(who.granted()?.at("until").as_u64());
            let (before, after) = both.ok_or_else(|| Miss::unseen("It does not show `until`."))?;
            ensure!(after > before, "`until` was {before}, and is {after} after a control two seconds later.");
            Ok(())
        });
    }
    // Nothing is asked meanwhile, in case a query renews the lease.
    sleep(Duration::from_secs(ttl::MIN.into()) + LATE).await;
    if let Some(viewer) = viewer {
        screen::expect_end(probe, screen::ENDS_ON_EXPIRY, &viewer, "its lease ran out").await;
    }
    let who = probe.query(WHO).await;
    let has_expired = probe.judge(EXPIRES, &who.said, || {
        ensure!(!probe.is_ours(who.granted()?.text("holder")), "A lease of 10 seconds still held after 12.");
        Ok(())
    });
    if has_expired {
        probe.leases.lock().forget();
    }
}

async fn take(probe: &Probe) -> Judged {
    let agent = &probe.agents[0];
    let first = probe.ask(Ask::new(OCCUPY).by(agent)).await;
    status::judge_unregistered(probe, &first);
    if first.code().is_some_and(|code| matches!(&*code, "occupied" | "busy" | "offline" | "denied")) {
        probe.given(&[OCCUPIES], first.result());
        return first.granted().map(drop);
    }
    probe.judge(OCCUPIES, &first.said, || {
        let mut wanted = vec![("state", Text), ("holder", Text), ("until", Whole), ("lease_security", Whole)];
        wanted.extend([("token", Text), ("event", Text)]);
        wanted.extend((probe.dialect() >= Dialect::V1_1).then_some(("busy", Flag)));
        first.result()?.expect("`occupy`", &wanted)?;
        ensure!(first.result()?.text("holder") == agent, "`occupy` names another holder than its caller.");
        Ok(())
    });
    first.granted()?;
    let token = probe.token().ok_or_else(|| Miss::unseen("`occupy` gave no token."))?;
    probe.judge(TOKEN_LENGTH, &first.said, || {
        let digits = token.chars().filter(char::is_ascii_hexdigit).count();
        ensure!(digits >= 16 || token.len() >= 22, "The token has only {} characters.", token.chars().count());
        Ok(())
    });
    probe.judge(TTL, &first.said, || expect_length(&first, ttl::DEFAULT));

    let seconds = 45.min(probe.config.max_lease);
    let renewal = probe.occupy(seconds).await;
    probe.judge(TTL, &renewal.said, || expect_length(&renewal, seconds));
    probe.judge(RENEWS, &renewal.said, || {
        renewal.result()?;
        ensure!(renewal.token().is_none_or(|new| new == token), "The renewal gave a new token.");
        Ok(())
    });
    // Too long a one is never tried: a device that clamped it would be held for ever.
    let short = probe.ask(probe.as_holder(Ask::new(OCCUPY).with("ttl", ttl::MIN - 1))).await;
    probe.judge(TTL, &short.said, || short.expect_refusal("A `ttl` of 9", &["bad-arg"]));
    probe.hold(Duration::ZERO).await
}

fn expect_length(answer: &Answer, seconds: u32) -> Judged {
    let granted = answer.granted()?.at("lease_security").as_u64();
    let granted = granted.ok_or_else(|| Miss::unseen("It does not show `lease_security`."))?;
    ensure!(granted == u64::from(seconds), "It granted {granted} seconds instead of {seconds}.");
    Ok(())
}

async fn watch_held(probe: &Probe) {
    for action in QUERIES.into_iter().filter(|action| probe.lists(action)) {
        let answer = probe.ask(Ask::new(action).by(&probe.agents[1])).await;
        probe.judge(OPEN_WHILE_HELD, &answer.said, || answer.result().map(drop));
        if let Some(who) = answer.result().ok().filter(|_| action == WHO) {
            probe.judge(OCCUPIES, &answer.said, || who.expect("`who`", &[("until", Whole), ("lease_security", Whole)]));
        }
    }
    if changes::disconnect(probe).await {
        status::expect_holder(probe, Some(&probe.agents[0])).await;
        privacy::note_shown(probe, privacy::TOKENS);
    } else {
        probe.skip(&[status::HOLDER, privacy::TOKENS], Miss::unseen("The lease does not outlast its connection."));
    }
}

/// Tries each wrong way in, with `occupy`, `release` and any control that is allowed.
async fn intrude(probe: &Probe) {
    let [holder, rival] = &probe.agents;
    let control = probe.given(&[NEEDS_TOKEN, TOKEN_IS_BOUND, NO_TAKEOVER, SAYS_OCCUPIED], probe.control());
    let (strict, either): (&[_], &[_]) = (&["unauthorized"], &["unauthorized", "occupied"]);
    for ask in [Some(Ask::new(OCCUPY)), Some(Ask::new(RELEASE)), control].into_iter().flatten() {
        let action = ask.action.clone();
        let ways = [
            (NEEDS_TOKEN, "by the holder without its token", holder, strict),
            (NEEDS_TOKEN, "with a wrong token", holder, strict),
            (TOKEN_IS_BOUND, "by another agent with the holder's token", rival, either),
            (NO_TAKEOVER, "by another agent", rival, if action == OCCUPY { &["occupied"] } else { either }),
        ];
        for (way, (point, how, agent, codes)) in ways.into_iter().enumerate() {
            // An intrusion that succeeded may have changed the token or ended the lease.
            let Some(()) = probe.given(&[point], probe.hold(Duration::ZERO).await) else { continue };
            let token = [None, Some("0123456789abcdef".into()), probe.token(), None][way].clone();
            let answer = probe.ask(ask.clone().by(agent).token(token.as_deref())).await;
            probe.judge(point, &answer.said, || {
                answer.expect_refusal(&format!("`{action}` {how}"), codes)?;
                let details = answer.details().filter(|_| codes == ["occupied"]);
                details.map_or(Ok(()), |details| details.expect("the refusal", &[("holder", Text), ("until", Whole)]))
            });
            let is_control = point == NO_TAKEOVER && ![OCCUPY, RELEASE].contains(&&*action);
            if is_control && probe.dialect() >= Dialect::V1_1 && answer.code().is_some() {
                probe.judge(SAYS_OCCUPIED, &answer.said, || {
                    answer.expect_refusal("Another agent's control", &["occupied"])
                });
            }
            if answer.result().is_ok() {
                probe.let_go().await;
            }
        }
    }
}

async fn release(probe: &Probe) {
    let Some(()) = probe.given(&[RELEASES, TOKEN_DIES], probe.hold(Duration::ZERO).await) else { return };
    let (agent, old) = (&probe.agents[0], probe.token());
    let answer = probe.ask(probe.as_holder(Ask::new(RELEASE))).await;
    probe.judge(RELEASES, &answer.said, || {
        let all = [("state", Text), ("event", Text), ("busy", Flag)];
        answer.result()?.expect("`release`", &all[..if probe.dialect() < Dialect::V1_1 { 2 } else { 3 }])?;
        answer.result()?.expect_one_of("`release`", "event", &["release"])
    });
    let Some(_) = probe.given(&[TOKEN_DIES], answer.result()) else { return };
    status::expect_holder(probe, None).await;
    if let Some(control) = probe.given(&[TOKEN_DIES], probe.control()) {
        let late = probe.ask(control.by(agent).token(old.as_deref())).await;
        probe.judge(TOKEN_DIES, &late.said, || {
            late.expect_refusal("A control with a released token", &["unauthorized"])
        });
    }
    let again = probe.occupy(ttl::DEFAULT).await;
    probe.judge(TOKEN_DIES, &again.said, || {
        again.granted()?;
        ensure!(again.token() != old.as_deref(), "A new lease has the token of the one before.");
        Ok(())
    });
}

async fn first_control(probe: &Probe) {
    let Some(control) = probe.given(&[FIRST_CONTROL, ECHOES_TOKEN], probe.control()) else { return };
    let held = probe.ask(probe.as_holder(control.clone())).await;
    let echoes = probe.judge(ECHOES_TOKEN, &held.said, || {
        held.granted()?;
        ensure!(held.token().is_some(), "The result of {} has no token.", held.name());
        Ok(())
    });
    // If the result brought no token, nothing could end the lease that it began.
    let is_safe = if echoes { Ok(()) } else { Err(Miss::unseen("Its results carry no token, so it could stay held.")) };
    let Some(()) = probe.given(&[FIRST_CONTROL], is_safe) else { return };
    probe.let_go().await;
    let (first, who) = (probe.ask(control.by(&probe.agents[0])).await, probe.query(WHO).await);
    probe.judge(FIRST_CONTROL, &[&first.said[..], &who.said].concat(), || {
        first.result()?;
        ensure!(first.token().is_some(), "The first control gave no token.");
        ensure!(who.granted()?.text("holder") == probe.agents[0], "The first control did not occupy the device.");
        Ok(())
    });
}
