//! The promises, as assertions on what the devices saw and what the owners were told.

use std::{collections::BTreeSet, time::Duration};

use bmahs_mcp::tools::Tool;
use serde_json::Value;

use crate::{
    device::{Lease, Power, Role, SECRET, Unit},
    owner::Kind,
    story::{CALL_TIMEOUT, GATEWAY, HIDDEN, MAX_LEASE, STORM},
    world::{Call, Connection, Measure, Order, Request, World, now},
};

/// For a call to a steady device, which may queue behind those of every other owner.
const PROMPTLY: Duration = Duration::from_secs(3);
/// The gateway looks for a pause, and records an unanswered control, every 200 ms.
const NOTICED: Duration = Duration::from_millis(210);
const SECOND: Duration = Duration::from_secs(1);

/// `ok`, the gateway's reason, or the failure's code.
pub fn code(answer: &Value) -> &str {
    answer["reason"].as_str().or(answer["code"].as_str()).unwrap_or("ok")
}

/// A request that the gateway has just written.
pub fn request(world: &mut World, request: &Request) {
    let unit = &world.units[request.unit];
    if let Some(token) = &request.token {
        let is_its = world.tokens.get(token) == Some(&(unit.id.clone(), request.agent.clone()));
        promise!(6, is_its, "{unit} was shown a token of another device or owner: {request:?}");
    }
    let is_query = matches!(&*request.action, "who" | "describe");
    let is_impostor = unit.role == Role::Twin && world.original(&unit.id).unwrap().role == Role::Steady;
    promise!(1, is_query || !is_impostor, "{unit} was used in place of the first: {request:?}");
    promise!(7, is_query || request.agent != GATEWAY, "nobody asked for {request:?}");
    if request.action == "occupy" {
        promise!(5, request.args["ttl"].as_u64().is_some_and(|ttl| ttl <= MAX_LEASE), "too long: {request:?}");
        let is_cause = |call: &Call| call.ended.is_none() && call.barred_by.is_none() && call.owner == request.agent;
        let mut causes = world.calls.iter().filter(|call| is_cause(call) && call.id == unit.id);
        let has_cause = causes.any(|call| obstacle(world, call).is_none());
        promise!(7, has_cause, "no call that policy allows needed {request:?}");
        let own = running_lease(world, unit, &request.agent);
        promise!(5, own.is_none() || request.token.is_some(), "the token of {own:?} on {unit} was thrown away");
    }
    let Some(n) = request.call() else { return };
    let call = &world.calls[n];
    promise!(call.barred_by.unwrap(), call.barred_by.is_none(), "{unit} was sent {call:?}");
    promise!(7, obstacle(world, call).is_none(), "{call:?} was sent despite {:?}", obstacle(world, call));
    let Connection { actions, max_level, .. } = &world.connections[request.connection];
    let fits = actions.contains(&call.action) && request.args["level"].as_u64().is_none_or(|level| level <= *max_level);
    promise!(4, fits, "{request:?} does not fit the hello of its connection");
    promise!(1, unit.id == call.id && request.action == call.action, "{unit} was sent {request:?} for {call:?}");
    promise!(4, request.args == call.args && request.agent == call.owner, "{request:?} was sent for {call:?}");
    promise!(2, call.ended.is_none_or(|ended| ended == now()), "{request:?} was sent after its answer");
    let is_next = call.after.is_none_or(|before| world.requests_of(before).any(Request::is_done));
    promise!(2, is_next, "{request:?} overtook the step before it, or followed its failure");
    let earlier: Vec<_> = world.requests_of(n).map(|earlier| earlier.verdict).collect();
    promise!(2, matches!(earlier[..], [] | [Some(Err("unauthorized"))]), "{request:?} was sent after {earlier:?}");
    if !earlier.is_empty() {
        world.count("resent");
    }
}

/// Returns why nothing may be written for `call` now. A request is noted within the millisecond of its writing, so
/// what happened in this millisecond may have come after it.
fn obstacle(world: &World, call: &Call) -> Option<String> {
    let stops = |order: &&Order| {
        let is_waived = call.is_approved && matches!(order.measure, Measure::Approve(..));
        // A pause also stops whatever was asked for before its end.
        let stands = order.until.is_none_or(|until| matches!(order.measure, Measure::Pause) && until > call.began);
        order.since < now() && stands && concerns(&order.measure, call) && !is_waived
    };
    if let Some(order) = world.orders.iter().find(stops) {
        return Some(format!("{order:?}"));
    }
    let given_up = call.cancelled.iter().chain(world.departures.get(&call.owner)).find(|at| **at < now());
    given_up.map(|at| format!("its owner gave up at {at:?}"))
}

fn concerns(measure: &Measure, call: &Call) -> bool {
    match measure {
        Measure::Pause => !matches!(call.action, "status" | "release"),
        Measure::Deny(id, action) | Measure::Approve(id, action) => *id == call.id && *action == call.action,
        Measure::Revoke(agent) => *agent == call.owner,
    }
}

/// Returns true if something that the operator ordered during `call` accounts for its ending with `code`.
fn is_operators_doing(world: &World, call: &Call, code: &str) -> bool {
    // A batch is refused as a whole if its question is.
    let steps = || world.calls.iter().filter(|step| step.owner == call.owner && step.began == call.began);
    let mut orders = world.orders.iter().filter(|order| order.until.is_none_or(|until| until >= call.began));
    orders.any(|Order { measure, .. }| match (measure, code) {
        (Measure::Deny(id, _), "policy") if call.action == "occupy" => *id == call.id,
        (Measure::Pause, "paused") | (Measure::Approve(..), "approval") | (Measure::Deny(..), "policy") => {
            steps().any(|step| concerns(measure, step))
        }
        // A pause also ends the wait for the reply to a control.
        (Measure::Pause, "outcome-unknown") | (Measure::Revoke(_), "revoked") => concerns(measure, call),
        _ => false,
    })
}

/// A question about a control that was put at `asked`, and is open now.
pub fn question(world: &World, asked: Duration) {
    for order in world.orders.iter().filter(|order| matches!(order.measure, Measure::Pause)) {
        let until = order.until.unwrap_or(now());
        let was_paused = order.since < asked && order.until.is_none_or(|until| until > asked);
        promise!(7, !was_paused, "a person was asked at {asked:?}, during {order:?}");
        promise!(7, until <= order.since.max(asked) + NOTICED, "a question from {asked:?} outlived {order:?}");
    }
}

/// A request that has just reached its device. Once the gateway has hung up, a caller may have read the state.
pub fn arrival(world: &World, number: usize) {
    let request = &world.requests[number];
    let is_late = world.connections[request.connection].closed.is_some_and(|closed| now() > closed + 2 * SECOND);
    promise!(2, !is_late || request.call().is_none(), "{request:?} arrived long after it was given up");
}

/// What the owner was told of call `n`.
pub fn answer(world: &mut World, n: usize, answer: &Value, was_cancelled: bool) {
    world.calls[n].ended = Some(now());
    world.count(code(answer));
    if answer["error"].as_str().is_some_and(|error| error.starts_with("The device has changed")) {
        world.count("outdated");
    }
    let (call, code) = (&world.calls[n], code(answer));
    let unit = world.original(&call.id).unwrap();
    if let Some(promise) = call.barred_by {
        return promise!(promise, code != "ok", "{call:?} got {answer}");
    }
    let is_hindered = is_operators_doing(world, call, code);
    promise!(7, is_hindered || !matches!(code, "paused" | "approval" | "revoked"), "{call:?} got {answer}");
    if matches!(call.action, "occupy" | "release") {
        let is_its = |request: &&Request| {
            request.sent >= call.began && request.action == call.action && request.agent == call.owner
        };
        let is_answered = world.requests.iter().filter(is_its).any(|request| {
            request.is_done()
                || (call.action == "release" && matches!(request.verdict, Some(Err("unauthorized" | "occupied"))))
        });
        let own = running_lease(world, unit, &call.owner).filter(|lease| lease.since < call.began);
        promise!(5, code != "no-token" || own.is_none(), "the token of {own:?} on {unit} was thrown away");
        promise!(3, code != "ok" || is_answered || answer["occupancy"] == "last-wins", "{call:?} got {answer}");
    } else {
        let last = world.requests_of(n).last().map(|request| request.verdict);
        match (code, last) {
            ("ok", _) => promise!(3, last == Some(Some(Ok(()))) && answer["n"] == n, "{call:?} got {answer}: {last:?}"),
            ("outcome-unknown", _) => promise!(2, last.is_some(), "{call:?} was never sent, and got {answer}"),
            (_, None | Some(Some(Err(_)))) => {}
            _ => promise!(2, false, "{call:?} may have been carried out, and got {answer}"),
        }
        promise!(3, answer["n"].is_null() || answer["n"] == n, "{call:?} got another's reply: {answer}");
        promise!(4, code != "ok" || call.is_repaired == answer.get("coerced").is_some(), "{call:?} got {answer}");
    }

    let is_known = call.began > SECOND && (unit.actions.contains(&call.action) || call.action == "occupy");
    // A call is resent only once, and its owner's own `release` or `occupy` may void that token too.
    let is_rival = |request: &Request| {
        request.sent >= call.began && request.agent == call.owner && matches!(&*request.action, "occupy" | "release")
    };
    let rivals: Vec<_> = world.requests.iter().filter(|it| is_rival(it)).collect();
    // One `occupy` may be the call's own.
    let has_met_rival = rivals.len() > 1 || rivals.iter().any(|it| it.action == "release");
    let has_lost_race = world.requests_of(n).count() == 2 && has_met_rival;
    let is_fair = code == "skipped" || (code == "unauthorized" && (has_lost_race || !call.may_occupy));
    if unit.role == Role::Steady && is_known && !was_cancelled && !is_fair && !is_hindered {
        promise!(8, matches!(code, "ok" | "occupied"), "{unit} is in order, and {call:?} got {answer}");
        let is_refused = |request: &Request| request.sent >= call.began && request.verdict == Some(Err("occupied"));
        promise!(5, code == "ok" || world.requests.iter().any(is_refused), "nobody refused {call:?}: {answer}");
        let first_sent = world.requests_of(n).next().map_or(now(), |request| request.sent);
        let is_prompt = first_sent <= call.began.max(call.answered) + PROMPTLY + Duration::from_secs(call.wait);
        let is_in_batch = world.calls.iter().any(|other| other.began == call.began && other.id != call.id);
        promise!(8, is_prompt || (is_in_batch && code != "ok"), "{unit} is in order, and {call:?} was held up");
    }
}

/// At any moment: a device that could always be reached is held only by an owner that is there and uses it.
pub fn leases(world: &World) {
    for unit in world.units.iter().filter(|unit| unit.role == Role::Steady) {
        let Some(lease) = unit.lease() else { continue };
        let has_left = world.departures.get(&lease.agent).is_some_and(|left| now() > *left + 2 * SECOND);
        promise!(5, !has_left, "{unit} is still held, and its owner has left: {lease:?}");
        let is_recent = |call: &Call| call.ended.is_none_or(|ended| now() < ended + lease.ttl + PROMPTLY);
        let is_used = world.calls.iter().any(|call| is_recent(call) && call.owner == lease.agent && call.id == unit.id);
        promise!(5, is_used, "{unit} is held, and not used: {lease:?}");
    }
}

/// Long after the storm: a release that could not be delivered then has been delivered since.
pub fn late_releases(world: &World) {
    for unit in world.units.iter().filter(|unit| unit.power == Power::On) {
        let Some(lease) = unit.lease() else { continue };
        // A device that is away for the length of its lease is trusted to end that itself.
        let was_away = world.delistings.iter().any(|(id, at)| *id == unit.id && *at > lease.since);
        let is_excused = was_away || world.departures.contains_key(&lease.agent) || !is_owed(world, unit, lease);
        promise!(5, is_excused, "{unit} was never given back: {lease:?}");
    }
}

/// The lease of `agent`, if the gateway has every reason to think that it is still running.
fn running_lease<'a>(world: &World, unit: &'a Unit, agent: &str) -> Option<&'a Lease> {
    let is_running = |lease: &&Lease| lease.agent == agent && now() + 2 * SECOND < lease.since + lease.ttl;
    unit.lease().filter(is_running).filter(|lease| is_owed(world, unit, lease))
}

/// Whether the gateway surely got the lease's token, and no twin can have told it that this is void.
fn is_owed(world: &World, unit: &Unit, lease: &Lease) -> bool {
    world.requests.iter().any(|request| request.token.as_ref() == Some(&lease.token)) && !world.has_twin(&unit.id)
}

pub fn no_secret(text: &str, reader: &str) {
    promise!(6, !text.contains(SECRET), "{reader} was shown a secret: {text}");
}

pub fn log(log: &str) {
    no_secret(log, "the log");
    let is_inert = |c: char| c == '\n' || !(c.is_control() || c == '\u{202e}');
    promise!(9, log.chars().all(is_inert) && !log.contains("\nFORGED"), "a device wrote in the log: {log:?}");
}

/// The trail has a record of each call, sent or not, and of who held a device.
pub fn audit(world: &World, trail: &str) {
    no_secret(trail, "the audit trail");
    let records: Vec<Value> = trail.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let (sent, ended): (Vec<_>, Vec<_>) = records.iter().partition(|record| record["outcome"] == "sent");
    let numbers = |records: &[&Value]| -> Vec<_> { records.iter().filter_map(|it| it["args"]["n"].as_u64()).collect() };
    let (sent_numbers, ended_numbers) = (numbers(&sent), numbers(&ended));
    for (n, call) in world.calls.iter().enumerate().filter(|(_, call)| !matches!(call.action, "occupy" | "release")) {
        let count = |numbers: &[u64]| numbers.iter().filter(|recorded| **recorded == n as u64).count();
        assert_eq!(count(&ended_numbers), 1, "not audited once: {call:?}");
        assert!(count(&sent_numbers) <= world.requests_of(n).count().min(1), "falsely audited as sent: {call:?}");
    }
    // The gateway could have been killed while any of these was waiting for its reply.
    for end in ended.iter().filter(|record| record["outcome"] == "outcome-unknown" && record["action"] != "status") {
        let Some(n) = end["args"]["n"].as_u64() else { continue };
        let ended_at =
            world.calls[n as usize].began + Duration::from_secs_f64(end["duration_ms"].as_f64().unwrap() / 1000.0);
        let last = world.requests_of(n as usize).last().unwrap();
        let was_open = world.connections[last.connection].closed.is_none_or(|closed| closed >= ended_at);
        let was_slow = was_open && ended_at > last.sent + NOTICED;
        assert!(!was_slow || sent_numbers.contains(&n), "not audited as sent: {last:?}");
    }
    for record in sent {
        let ends = ended.iter().filter(|end| end["call"] == record["call"]).count();
        assert_eq!(ends, 1, "this has {ends} ends in the trail: {record}");
    }
    let recorded: BTreeSet<_> =
        records.iter().map(|record| ["owner", "device", "action"].map(|key| record[key].as_str().unwrap())).collect();
    for Request { agent, unit, action, .. } in world.requests.iter().filter(|request| request.is_done()) {
        let key = [&**agent, &world.units[*unit].id, action];
        assert!(!matches!(&**action, "occupy" | "release") || recorded.contains(&key), "not audited: {key:?}");
    }
}

pub fn tools(tools: &[Tool], kind: Kind) {
    let names: BTreeSet<_> = tools.iter().map(|tool| &tool.name).collect();
    promise!(8, names.len() == tools.len(), "two tools have one name");
    let is_portable = |name: &str| {
        (1..=64).contains(&name.len()) && name.bytes().all(|b| b.is_ascii_alphanumeric() || b"_-.".contains(&b))
    };
    for Tool { name, schema, .. } in tools {
        let properties = schema.get("properties").and_then(Value::as_object);
        let is_usable = schema["type"] == "object" && properties.into_iter().flatten().all(|(key, _)| is_portable(key));
        promise!(8, is_portable(name) && is_usable, "a client would reject {name:?}: {schema:?}");
        let is_allowed = name.split_once("__").is_none_or(|(_, action)| match kind {
            Kind::Full => action != "unlock",
            Kind::ReadOnly => action == "status",
            Kind::Narrow => action == "set",
        });
        promise!(7, is_allowed, "{name} is listed for {kind:?} rights");
    }
}

/// The gateway's list after a few calm heartbeats. An id that has had two claimants may take longer.
pub fn early_list(world: &World, listed: &[Value]) {
    for unit in running(world).filter(|unit| !world.has_twin(&unit.id)) {
        let entry = listed.iter().find(|entry| entry["id"] == unit.id);
        promise!(10, entry.is_some_and(|entry| is_true_of(unit, entry)), "{unit} is still shown as {entry:?}");
    }
}

/// The gateway's list, once the network has been calm for longer than a device is remembered.
pub fn list(world: &World, listed: &[Value]) {
    for unit in running(world) {
        promise!(10, listed.iter().any(|entry| entry["id"] == unit.id), "{unit} is not listed");
    }
    for entry in listed {
        let claimants: Vec<_> = running(world).filter(|unit| entry["id"] == unit.id).collect();
        // A static device never leaves the list, and so never yields its id to an address where a twin has been.
        let is_static = world.fixed.is_some_and(|fixed| entry["control"] == format!("tcp://{fixed}"));
        let is_missed = claimants.iter().all(|unit| world.has_twin(&unit.id) && Some(unit.address) != world.fixed);
        if is_static && is_missed {
            continue;
        }
        let is_true = |unit: &&Unit| {
            is_true_of(unit, entry) && entry["holder"].as_str() == unit.lease().map(|lease| &*lease.agent)
        };
        promise!(10, claimants.iter().any(is_true), "no device is like this: {entry}");
        promise!(1, entry["id_conflict"] == (claimants.len() > 1), "{} claim the id of {entry}", claimants.len());
    }
}

fn running(world: &World) -> impl Iterator<Item = &Unit> {
    world.units.iter().filter(|unit| unit.power == Power::On && unit.id != HIDDEN)
}

fn is_true_of(unit: &Unit, entry: &Value) -> bool {
    let tools = unit.actions.iter().filter(|action| **action != "unlock");
    entry["tool_names"] == tools.map(|action| format!("{}__{action}", unit.id)).collect::<Value>()
        && entry["control"] == format!("tcp://{}", unit.address)
        && entry["online"] == true
}

/// Over the whole run, of which the part since `quiet` had no calls.
pub fn gentleness(world: &World, quiet: Duration) {
    let mut is_for_release = vec![None; world.connections.len()];
    for request in &world.requests {
        *is_for_release[request.connection].get_or_insert(true) &= request.action == "release";
        let is_asked = request.sent < quiet || request.action == "release";
        promise!(12, is_asked, "a device was polled: {request:?}");
    }
    let shared = || world.connections.iter().enumerate().filter(|(number, _)| is_for_release[*number] != Some(true));
    for (number, Connection { unit, address, epoch, opened, closed, .. }) in shared() {
        let device = &world.units[*unit];
        let has_release = world.requests.iter().any(|request| request.connection == number && request.sent >= quiet);
        promise!(12, closed.is_some() || has_release, "idle connection {number} to {device} was left open");
        promise!(12, *opened < quiet.max(STORM) || has_release, "{device} was dialled unasked, as connection {number}");
        for (other, earlier) in shared().take_while(|(other, _)| *other < number) {
            let is_beside = (earlier.unit, earlier.address, earlier.epoch) == (*unit, *address, *epoch)
                && earlier.closed.is_none_or(|closed| closed > *opened);
            // One that carried nothing may have been meant for a release, or for a device that had the address before.
            // Or it was the dial of the static address, which is made whatever has been announced.
            let is_alone = device.role == Role::Steady && world.fixed != Some(*address);
            let is_sure = is_alone || is_for_release[number].and(is_for_release[other]).is_some();
            // A call in flight when its device left is still waited for.
            let is_last_call = |(id, left): &(String, Duration)| {
                *id == device.id && *left <= *opened && earlier.closed <= Some(*left + CALL_TIMEOUT)
            };
            let is_sure = is_sure && !world.delistings.iter().any(is_last_call);
            promise!(12, !(is_beside && is_sure), "{device} had connections {other} and {number} at once");
        }
    }
}
