//! What a device says of itself: its hello and the common methods.

use bmahs_protocol::{Address, DeviceId, Dialect, Fields, Hello, common, fields};
use serde_json::Value;

use super::{declarations, endpoints, security};
use crate::{
    exchange::RawRequest,
    json::{
        JsonType::{Bool, List, Object, Text, Texts},
        ReadFields,
    },
    locate::LocatedDevice,
    point::{CheckResult, NotPassed, Observations, ensure, points},
    probe::{Probe, PublicMessage},
};

points! {
    1 Must ID "Give an `id` of 1 to 63 ASCII letters, digits and dashes."
    1 Must SAME_IDENTITY "Give the same `id`, `type` and `service` in announces, hellos and the common methods."
    1 Must TYPE "Give a lower-case English word as `type`, and `<type>/<major version>` as `service`."
    1 Must NAMES "Give a `name` and a `summary` that a person can read, not a repeat of a code."
    1 Should MODEL "Give a `model`, in the hello or in `info`."
    8 Must FIRST_LINE "Write the hello as soon as a client connects: one line of UTF-8 JSON, in 1.2 a notification."
    8 Must HELLO_FIELDS "Put `protocol`, `id`, `type`, `service`, `name`, `summary`, `capabilities`, `operations`, \
        `security`, `state`, `busy` and `control` in the hello. 1.0 needs `event`, and may leave out `control`."
    8 Should HELLO_EVENT "Put the latest transition in the hello as `event`."
    8 Should DECLARES_EVENTS "If the device sends events, put `notifications`: [\"event\"] in the hello. Without that, \
        the gateway does not listen."
    10 Must COMMON_LISTED "List `describe`, `info` and `who` in `operations`; in 1.0 also `register`."
    10 Must COMMON_ANSWERED "Answer the common methods without a token, and from 1.1 on without an `agent`."
    10 Must COMMON_FIELDS "Return `id`, `type`, `service`, `name` and `state` from all three, `summary` from `info` \
        and `describe`, and `operations` and `security` from `describe`."
    10 Must SAME_OPERATIONS "List the same methods in `describe` as in the hello."
    10 Should WHO_IS_BRIEF "Return `streams` from `who`, and neither `operations` nor `security`."
    10 Must LEAVES_HOLDER "Never make the caller of `describe`, `info` or `who` the holder."
    14 Should CONSTRAINT "Give a `constraint` (before 1.2: `hint`), one sentence on correct use that is not the \
        summary."
    14 Should SAME_CONSTRAINT "Give the same advice in the hello and in `describe`."
}

pub(super) const QUERIES: [&str; 3] = [common::DESCRIBE, common::INFO, common::WHO];

/// Judges the first line, and returns it if it is a usable hello with the expected id. Otherwise nothing may be sent.
pub fn read_hello(observations: &Observations, device: &LocatedDevice) -> Option<Hello> {
    let connection = &device.connection;
    let transcript = &connection.hello_transcript;
    observations.judge(FIRST_LINE, transcript, || match connection.hello.as_ref()?.flaw {
        Some(flaw) => Err(NotPassed::Fault(format!("The hello {flaw}."))),
        None => Ok(()),
    });
    let raw_hello = connection.hello.as_ref().ok()?;
    let id = raw_hello.fields.at("id");
    observations.judge(ID, transcript, || {
        let conforms = DeviceId::parse(raw_hello.fields.text("id")).is_ok_and(|id| id.conforms());
        ensure!(conforms, "The hello's `id` is {id}.");
        Ok(())
    });
    if let Some(wanted) = &device.expected_id {
        let is_same = observations.judge(SAME_IDENTITY, transcript, || {
            ensure!(id == wanted, "It was announced as {wanted:?}, but the hello at {} says {id}.", connection.address);
            Ok(())
        });
        if !is_same {
            return None;
        }
    }
    let mut flat = raw_hello.fields.clone();
    flat.extend(fields! { "action": "hello" });
    match Hello::parse(Value::from(flat).to_string().as_bytes()) {
        Ok(hello) => Some(Hello { dialect: raw_hello.dialect, ..hello }),
        Err(why) => {
            observations.fault(HELLO_FIELDS, transcript, format!("The hello cannot be used: {why}."));
            None
        }
    }
}

pub async fn examine(probe: &Probe) {
    let hello = &*probe.raw_hello;
    judge_hello(probe, hello);
    declarations::judge(probe, hello);
    security::judge(probe, hello);
    endpoints::judge(probe);
    examine_common_methods(probe).await;
    examine_holder_after_queries(probe).await;
}

pub fn review(probe: &Probe) {
    if probe.hello.notifies {
        return probe.pass(DECLARES_EVENTS, &probe.raw_hello.transcript);
    }
    match probe.history.lock().exchanges.iter().find_map(|exchange| exchange.event.clone()) {
        Some(event) => probe.fault(DECLARES_EVENTS, &[event], "It sent an event, but its hello declares none."),
        None => probe.skip(&[DECLARES_EVENTS], NotPassed::not_applicable("It declares no events, and sent none.")),
    }
}

async fn examine_common_methods(probe: &Probe) {
    let hello = &*probe.raw_hello;
    let mut queries = QUERIES.to_vec();
    if probe.dialect() < Dialect::V1_1 {
        queries.push(common::REGISTER);
    }
    if probe.dialect() == Dialect::Legacy {
        // Nothing says which methods the legacy dialect demands.
        queries.retain(|action| *action == common::DESCRIBE || probe.lists(action));
    }
    let gives_model = |fields: &Fields| !fields.text("model").trim().is_empty();
    let mut has_model = gives_model(&hello.fields);
    for action in queries {
        probe.judge(COMMON_LISTED, &hello.transcript, || {
            ensure!(probe.lists(action), "`{action}` is not listed.");
            Ok(())
        });
        let exchange = probe.query(action).await;
        if action == common::REGISTER {
            continue;
        }
        probe.judge(COMMON_ANSWERED, &exchange.transcript, || exchange.result().map(drop));
        let dependent: &[_] = match action {
            common::DESCRIBE => &[COMMON_FIELDS, SAME_OPERATIONS, SAME_CONSTRAINT],
            common::WHO => &[COMMON_FIELDS, WHO_IS_BRIEF],
            _ => &[COMMON_FIELDS],
        };
        if let Some(result) = probe.require(dependent, exchange.result()) {
            has_model |= gives_model(result);
            judge_result(probe, action, &PublicMessage::result(&exchange, result));
        }
    }
    probe.judge(MODEL, &hello.transcript, || {
        ensure!(has_model, "No `model` is given.");
        Ok(())
    });
}

async fn examine_holder_after_queries(probe: &Probe) {
    for action in QUERIES.into_iter().filter(|action| probe.lists(action)) {
        let query = probe.send(RawRequest::new(action).by(&probe.rival)).await;
        let who = probe.query(common::WHO).await;
        probe.judge(LEAVES_HOLDER, &query.transcript_with(&who), || {
            query.result_or_skip()?;
            let holder = who.result_or_skip()?.text("holder");
            ensure!(!probe.is_ours(holder), "After `{action}`, its caller was the holder.");
            Ok(())
        });
    }
}

pub(super) fn same_identity(probe: &Probe, place: &str, fields: &Fields) -> CheckResult {
    for key in ["id", "type", "service"].into_iter().filter(|key| fields.has(key)) {
        let first = probe.raw_hello.fields.at(key);
        let here = fields.at(key);
        ensure!(first == here, "`{key}` is {first} in the hello, but {here} in {place}.");
    }
    Ok(())
}

fn judge_hello(probe: &Probe, hello: &PublicMessage) {
    let PublicMessage { fields, transcript, .. } = hello;
    let dialect = probe.dialect();
    probe.judge(HELLO_FIELDS, transcript, || {
        let mut wanted = ["id", "type", "service", "name", "summary", "state"].map(|key| (key, Text)).to_vec();
        wanted.push(("operations", List));
        if dialect > Dialect::Legacy {
            wanted.extend([("protocol", Text), ("capabilities", Texts), ("security", Object), ("busy", Bool)]);
            wanted.push((if dialect == Dialect::V1_0 { "event" } else { "control" }, Text));
        }
        fields.expect("the hello", &wanted)?;
        let is_address = fields.text("control").parse::<Address>().is_ok();
        ensure!(is_address || dialect < Dialect::V1_1, "`control` is not of the form tcp://host:port.");
        Ok(())
    });
    probe.judge(HELLO_EVENT, transcript, || fields.expect("the hello", &[("event", Text)]));
    probe.judge(TYPE, transcript, || {
        let kind = fields.text("type");
        let service = fields.text("service");
        let is_word = kind.starts_with(|c: char| c.is_ascii_lowercase())
            && kind.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || "-_".contains(c));
        ensure!(is_word, "`type` is {}.", fields.at("type"));
        let major = service.strip_prefix(kind).and_then(|rest| rest.strip_prefix('/'));
        ensure!(major.is_some_and(|major| major.parse::<u32>().is_ok()), "`service` is {}.", fields.at("service"));
        Ok(())
    });
    probe.judge(NAMES, transcript, || {
        fields.expect("the hello", &[("name", Text), ("summary", Text)])?;
        let name = fields.text("name");
        let is_code =
            name == fields.text("model") && name.contains(|c: char| c.is_ascii_digit()) && !name.contains(' ');
        ensure!(!is_code, "`name` is only the model code {name:?}.");
        for key in ["id", "type", "service", "model"] {
            ensure!(fields.text(key) != fields.text("summary"), "`summary` only repeats `{key}`.");
        }
        Ok(())
    });
    probe.judge(CONSTRAINT, transcript, || {
        let key = if dialect == Dialect::V1_2 { "constraint" } else { "hint" };
        fields.expect("the hello", &[(key, Text)])?;
        ensure!(fields.text(key) != fields.text("summary"), "`{key}` is a copy of `summary`.");
        Ok(())
    });
}

fn judge_result(probe: &Probe, action: &str, result: &PublicMessage) {
    let PublicMessage { place, fields, transcript } = result;
    probe.judge(SAME_IDENTITY, transcript, || same_identity(probe, place, fields));
    probe.judge(COMMON_FIELDS, transcript, || {
        let mut wanted = ["id", "type", "service", "name", "state"].map(|key| (key, Text)).to_vec();
        if action != common::WHO {
            wanted.push(("summary", Text));
        }
        if action == common::DESCRIBE {
            wanted.extend([("operations", List), ("security", Object)]);
        }
        fields.expect(place, &wanted)
    });
    security::judge_mode(probe, place, fields, transcript);
    if action == common::WHO {
        probe.judge(WHO_IS_BRIEF, transcript, || {
            ensure!(!fields.has("operations") && !fields.has("security"), "`who` holds the whole description.");
            fields.expect(place, &[("streams", List)])
        });
    }
    if action == common::DESCRIBE {
        judge_describe(probe, result);
    }
}

fn judge_describe(probe: &Probe, result: &PublicMessage) {
    let PublicMessage { fields, transcript, .. } = result;
    let hello = &probe.raw_hello.fields;
    security::judge(probe, result);
    endpoints::judge_described(probe, result);
    probe.judge(SAME_OPERATIONS, transcript, || {
        let names = |fields: &Fields| {
            let mut names: Vec<_> = fields.list("operations").iter().map(|op| op.text("name").to_owned()).collect();
            names.sort();
            names.join(", ")
        };
        ensure!(names(hello) == names(fields), "The hello lists {}; `describe` lists {}.", names(hello), names(fields));
        Ok(())
    });
    probe.judge(SAME_CONSTRAINT, transcript, || {
        let key = ["constraint", "hint"].into_iter().find(|key| hello.has(key) || fields.has(key));
        let key = key.ok_or_else(|| NotPassed::not_applicable("It gives no advice."))?;
        ensure!(hello.at(key) == fields.at(key), "`{key}` is {}, then {}.", hello.at(key), fields.at(key));
        Ok(())
    });
}
