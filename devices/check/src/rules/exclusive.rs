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
    exchange::{Exchange, MADE_UP_TOKEN, RawRequest},
    json::{
        JsonType::{Bool, Text, Unsigned},
        ReadFields,
    },
    point::{CheckResult, NotPassed, Point, ensure, points},
    probe::Probe,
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
const RENEWAL_DELAY: Duration = Duration::from_millis(2200);
/// The check waits this much longer than a lease, because devices look at their leases only about once a second.
const EXPIRY_MARGIN: Duration = Duration::from_secs(2);
/// These points belong to other rules, but need a lease.
const OTHER_POINTS_WHILE_HELD: &[&Point] =
    &[status::HOLDER, status::NO_REGISTER, changes::SURVIVES_DISCONNECT, privacy::TOKENS];

/// One wrong way to get at a device that is held.
#[derive(Clone, Copy)]
enum Intrusion {
    MissingToken,
    WrongToken,
    StolenToken,
    Takeover,
}

pub async fn examine(probe: &Probe) {
    status::look_for_other_users(probe).await;
    if !probe.hello.is_exclusive() {
        return probe.skip(POINTS, NotPassed::not_applicable("The device is last-wins."));
    }
    if probe.dialect() < Dialect::V1_1 {
        probe.skip(&[SAYS_OCCUPIED], NotPassed::not_applicable("This dialect does not say which code is right."));
    }
    let has_methods = probe.judge(LEASE_METHODS, &probe.raw_hello.transcript, || {
        ensure!(probe.lists(OCCUPY) && probe.lists(RELEASE), "`occupy` or `release` is not listed.");
        Ok(())
    });
    if !has_methods {
        probe.leases.lock().why_off_limits = Some("Without `occupy` and `release` it could not be given back.".into());
    }
    let mut remaining = [POINTS, OTHER_POINTS_WHILE_HELD].concat();
    remaining.retain(|point| *point != LEASE_METHODS);
    if let Err(why) = probe.may_hold() {
        return probe.skip(&remaining, why);
    }
    remaining.retain(|point| *point != OCCUPIES);
    if let Err(why) = examine_occupy(probe).await {
        return probe.skip(&remaining, why);
    }
    examine_queries_while_held(probe).await;
    examine_intrusions(probe).await;
    examine_release(probe).await;
    examine_first_control(probe).await;
    probe.release_all().await;
}

pub async fn examine_expiry(probe: &Probe) {
    if probe.hello.is_exclusive() {
        probe.skip_on_error(&[CONTROL_RENEWS, EXPIRES, screen::ENDS_ON_EXPIRY], wait_out_lease(probe).await);
    }
}

/// Takes the shortest lease, renews it with a control, and lets it run out.
async fn wait_out_lease(probe: &Probe) -> CheckResult {
    probe.may_wait()?;
    probe.ensure_held(Duration::ZERO).await?;
    let viewer = probe.require(&[screen::ENDS_ON_EXPIRY], screen::open_viewer(probe).await);
    let until = probe.occupy(ttl::MIN).await.result_or_skip()?.at("until").as_u64();
    (probe.plan.tell_user)("Waiting for a lease to run out...");
    if let Some(control) = probe.require(&[CONTROL_RENEWS], probe.plain_control()) {
        sleep(RENEWAL_DELAY).await;
        let done = probe.send_as_holder(control).await;
        let who = probe.query(WHO).await;
        probe.judge(CONTROL_RENEWS, &done.transcript_with(&who), || {
            done.result_or_skip()?;
            let both = until.zip(who.result_or_skip()?.at("until").as_u64());
            let (before, after) = both.ok_or_else(|| NotPassed::untested("It does not show `until`."))?;
            ensure!(after > before, "`until` was {before}, and is {after} after a control two seconds later.");
            Ok(())
        });
    }
    // Nothing is asked meanwhile, in case a query renews the lease.
    sleep(Duration::from_secs(ttl::MIN.into()) + EXPIRY_MARGIN).await;
    if let Some(viewer) = viewer {
        screen::expect_end(probe, screen::ENDS_ON_EXPIRY, &viewer, "its lease ran out").await;
    }
    let who = probe.query(WHO).await;
    let has_expired = probe.judge(EXPIRES, &who.transcript, || {
        ensure!(!probe.is_ours(who.result_or_skip()?.text("holder")), "A lease of 10 seconds still held after 12.");
        Ok(())
    });
    if has_expired {
        probe.leases.lock().forget_tokens();
    }
    Ok(())
}

/// Takes and renews a lease. It succeeds if the check holds the device afterwards.
async fn examine_occupy(probe: &Probe) -> CheckResult {
    let agent = &probe.agent;
    let first = probe.send(RawRequest::new(OCCUPY).by(agent)).await;
    status::judge_no_register(probe, &first);
    if first.is_refused_as(&["occupied", "busy", "offline", "denied"]) {
        probe.skip_on_error(&[OCCUPIES], first.result());
        return first.result_or_skip().map(drop);
    }
    probe.judge(OCCUPIES, &first.transcript, || {
        let mut wanted = vec![("state", Text), ("holder", Text), ("until", Unsigned), ("lease_security", Unsigned)];
        wanted.extend([("token", Text), ("event", Text)]);
        if probe.dialect() >= Dialect::V1_1 {
            wanted.push(("busy", Bool));
        }
        first.result()?.expect("`occupy`", &wanted)?;
        ensure!(first.result()?.text("holder") == agent, "`occupy` names another holder than its caller.");
        Ok(())
    });
    first.result_or_skip()?;
    let token = probe.token().ok_or_else(|| NotPassed::untested("`occupy` gave no token."))?;
    probe.judge(TOKEN_LENGTH, &first.transcript, || {
        let digits = token.chars().filter(char::is_ascii_hexdigit).count();
        ensure!(digits >= 16 || token.len() >= 22, "The token has only {} characters.", token.chars().count());
        Ok(())
    });
    probe.judge(TTL, &first.transcript, || expect_lease_length(&first, ttl::DEFAULT));

    let seconds = 45.min(probe.config.max_lease);
    let renewal = probe.occupy(seconds).await;
    probe.judge(TTL, &renewal.transcript, || expect_lease_length(&renewal, seconds));
    probe.judge(RENEWS, &renewal.transcript, || {
        renewal.result()?;
        ensure!(renewal.token().is_none_or(|new| new == token), "The renewal gave a new token.");
        Ok(())
    });
    // Too long a `ttl` is never tried: a device that clamped it would be held for ever.
    let short = probe.send_as_holder(RawRequest::new(OCCUPY).with_arg("ttl", ttl::MIN - 1)).await;
    probe.judge(TTL, &short.transcript, || short.expect_refusal("A `ttl` of 9", &["bad-arg"]));
    probe.ensure_held(Duration::ZERO).await
}

fn expect_lease_length(exchange: &Exchange, seconds: u32) -> CheckResult {
    let granted = exchange.result_or_skip()?.at("lease_security").as_u64();
    let granted = granted.ok_or_else(|| NotPassed::untested("It does not show `lease_security`."))?;
    ensure!(granted == u64::from(seconds), "It granted {granted} seconds instead of {seconds}.");
    Ok(())
}

async fn examine_queries_while_held(probe: &Probe) {
    for action in QUERIES.into_iter().filter(|action| probe.lists(action)) {
        let exchange = probe.send(RawRequest::new(action).by(&probe.rival)).await;
        probe.judge(OPEN_WHILE_HELD, &exchange.transcript, || exchange.result().map(drop));
        if action == WHO
            && let Ok(who) = exchange.result()
        {
            probe.judge(OCCUPIES, &exchange.transcript, || {
                who.expect("`who`", &[("until", Unsigned), ("lease_security", Unsigned)])
            });
        }
    }
    if changes::survives_disconnect(probe).await {
        status::expect_holder(probe, Some(&probe.agent)).await;
        privacy::pass_unless_leaked(probe, privacy::TOKENS);
    } else {
        probe.skip(
            &[status::HOLDER, privacy::TOKENS],
            NotPassed::untested("The lease does not outlast its connection."),
        );
    }
}

/// Tries each intrusion with `occupy`, with `release` and with a control, if one is allowed.
async fn examine_intrusions(probe: &Probe) {
    let mut requests = vec![RawRequest::new(OCCUPY), RawRequest::new(RELEASE)];
    if let Some(control) =
        probe.require(&[NEEDS_TOKEN, TOKEN_IS_BOUND, NO_TAKEOVER, SAYS_OCCUPIED], probe.plain_control())
    {
        requests.push(control);
    }
    for request in requests {
        for intrusion in Intrusion::ALL {
            try_intrusion(probe, request.clone(), intrusion).await;
        }
    }
}

async fn try_intrusion(probe: &Probe, request: RawRequest, intrusion: Intrusion) {
    let point = intrusion.point();
    // An earlier intrusion that succeeded may have changed the token or ended the lease.
    if let Err(why) = probe.ensure_held(Duration::ZERO).await {
        return probe.skip(&[point], why);
    }
    let exchange = probe.send(intrusion.apply(probe, request)).await;
    let action = exchange.request.action.as_str();
    let codes = intrusion.expected_codes(action);
    probe.judge(point, &exchange.transcript, || {
        exchange.expect_refusal(&format!("`{action}` {}", intrusion.description()), codes)?;
        if codes == ["occupied"]
            && let Some(details) = exchange.details()
        {
            details.expect("the refusal", &[("holder", Text), ("until", Unsigned)])?;
        }
        Ok(())
    });
    let is_rivals_control = point == NO_TAKEOVER && action != OCCUPY && action != RELEASE;
    if is_rivals_control && probe.dialect() >= Dialect::V1_1 && exchange.code().is_some() {
        probe.judge(SAYS_OCCUPIED, &exchange.transcript, || {
            exchange.expect_refusal("Another agent's control", &["occupied"])
        });
    }
    if exchange.result().is_ok() {
        probe.release_all().await;
    }
}

impl Intrusion {
    const ALL: [Self; 4] = [Self::MissingToken, Self::WrongToken, Self::StolenToken, Self::Takeover];

    fn point(self) -> &'static Point {
        match self {
            Self::MissingToken | Self::WrongToken => NEEDS_TOKEN,
            Self::StolenToken => TOKEN_IS_BOUND,
            Self::Takeover => NO_TAKEOVER,
        }
    }

    fn description(self) -> &'static str {
        match self {
            Self::MissingToken => "by the holder without its token",
            Self::WrongToken => "with a wrong token",
            Self::StolenToken => "by another agent with the holder's token",
            Self::Takeover => "by another agent",
        }
    }

    /// Gives `request` the agent and the token of this intrusion.
    fn apply(self, probe: &Probe, request: RawRequest) -> RawRequest {
        match self {
            Self::MissingToken => request.by(&probe.agent),
            Self::WrongToken => request.by(&probe.agent).with_token(Some(MADE_UP_TOKEN)),
            Self::StolenToken => request.by(&probe.rival).with_token(probe.token().as_deref()),
            Self::Takeover => request.by(&probe.rival),
        }
    }

    fn expected_codes(self, action: &str) -> &'static [&'static str] {
        match self {
            Self::MissingToken | Self::WrongToken => &["unauthorized"],
            Self::Takeover if action == OCCUPY => &["occupied"],
            Self::StolenToken | Self::Takeover => &["unauthorized", "occupied"],
        }
    }
}

async fn examine_release(probe: &Probe) {
    if let Err(why) = probe.ensure_held(Duration::ZERO).await {
        return probe.skip(&[RELEASES, TOKEN_DIES], why);
    }
    let old_token = probe.token();
    let exchange = probe.send_as_holder(RawRequest::new(RELEASE)).await;
    probe.judge(RELEASES, &exchange.transcript, || {
        let mut wanted = vec![("state", Text), ("event", Text)];
        if probe.dialect() >= Dialect::V1_1 {
            wanted.push(("busy", Bool));
        }
        exchange.result()?.expect("`release`", &wanted)?;
        exchange.result()?.expect_one_of("`release`", "event", &["release"])
    });
    if let Err(why) = exchange.result() {
        return probe.skip(&[TOKEN_DIES], why);
    }
    status::expect_holder(probe, None).await;
    if let Some(control) = probe.require(&[TOKEN_DIES], probe.plain_control()) {
        let late = probe.send(control.by(&probe.agent).with_token(old_token.as_deref())).await;
        probe.judge(TOKEN_DIES, &late.transcript, || {
            late.expect_refusal("A control with a released token", &["unauthorized"])
        });
    }
    let again = probe.occupy(ttl::DEFAULT).await;
    probe.judge(TOKEN_DIES, &again.transcript, || {
        again.result_or_skip()?;
        ensure!(again.token() != old_token.as_deref(), "A new lease has the token of the one before.");
        Ok(())
    });
}

async fn examine_first_control(probe: &Probe) {
    let Some(control) = probe.require(&[FIRST_CONTROL, ECHOES_TOKEN], probe.plain_control()) else { return };
    let held = probe.send_as_holder(control.clone()).await;
    let echoes = probe.judge(ECHOES_TOKEN, &held.transcript, || {
        held.result_or_skip()?;
        ensure!(held.token().is_some(), "The result of {} has no token.", held.name());
        Ok(())
    });
    // If the result brought no token, nothing could end the lease that it began.
    if !echoes {
        return probe.skip(&[FIRST_CONTROL], NotPassed::untested("Its results carry no token, so it could stay held."));
    }
    probe.release_all().await;
    let first = probe.send(control.by(&probe.agent)).await;
    let who = probe.query(WHO).await;
    probe.judge(FIRST_CONTROL, &first.transcript_with(&who), || {
        first.result()?;
        ensure!(first.token().is_some(), "The first control gave no token.");
        ensure!(who.result_or_skip()?.text("holder") == probe.agent, "The first control did not occupy the device.");
        Ok(())
    });
}
