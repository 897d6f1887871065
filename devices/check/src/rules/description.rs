//! What a device says of itself: its hello and the common methods.

use bmahs_protocol::{Address, DeviceId, Dialect, Fields, Hello, common, fields};
use serde_json::Value;

use super::{declarations, endpoints, security};
use crate::{
    answer::Ask,
    locate::Found,
    point::{Judged, Ledger, Miss, ensure, points},
    probe::{Probe, Shown},
    shape::{Read, Shape::*},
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

/// Judges the first line. Without a hello that shows the expected id, nothing at all is sent.
pub fn admit(ledger: &Ledger, found: &Found) -> Option<Hello> {
    let (wire, said) = (&found.wire, &found.wire.said);
    ledger.judge(FIRST_LINE, said, || match wire.greeting.as_ref().map_err(Miss::clone)?.flaw {
        Some(flaw) => Err(Miss::Broken(format!("The hello {flaw}."))),
        None => Ok(()),
    });
    let greeting = wire.greeting.as_ref().ok()?;
    let id = greeting.fields.at("id");
    ledger.judge(ID, said, || {
        let conforms = DeviceId::parse(greeting.fields.text("id")).is_ok_and(|id| id.conforms());
        ensure!(conforms, "The hello's `id` is {id}.");
        Ok(())
    });
    if let Some(wanted) = &found.id {
        let is_same = ledger.judge(SAME_IDENTITY, said, || {
            ensure!(id == wanted, "It was announced as {wanted:?}, but the hello at {} says {id}.", wire.peer);
            Ok(())
        });
        is_same.then_some(())?;
    }
    let mut flat = greeting.fields.clone();
    flat.extend(fields! { "action": "hello" });
    match Hello::parse(Value::from(flat).to_string().as_bytes()) {
        Ok(hello) => Some(Hello { dialect: greeting.dialect, ..hello }),
        Err(why) => {
            ledger.fault(HELLO_FIELDS, said, format!("The hello cannot be used: {why}."));
            None
        }
    }
}

pub async fn examine(probe: &Probe) {
    let (hello, dialect) = (&*probe.greeting, probe.dialect());
    judge_hello(probe, hello);
    declarations::judge(probe, hello);
    security::judge(probe, hello);
    endpoints::judge(probe);

    // Nothing says which methods the legacy dialect demands.
    let mut queries = QUERIES.to_vec();
    queries.extend((dialect < Dialect::V1_1).then_some(common::REGISTER));
    queries.retain(|action| dialect > Dialect::Legacy || *action == common::DESCRIBE || probe.lists(action));
    let mut model = hello.fields.text("model").to_owned();
    for action in queries {
        probe.judge(COMMON_LISTED, &hello.said, || {
            ensure!(probe.lists(action), "`{action}` is not listed.");
            Ok(())
        });
        let answer = probe.query(action).await;
        if action == common::REGISTER {
            continue;
        }
        probe.judge(COMMON_ANSWERED, &answer.said, || answer.result().map(drop));
        let dependent: &[_] = match action {
            common::DESCRIBE => &[COMMON_FIELDS, SAME_OPERATIONS, SAME_CONSTRAINT],
            common::WHO => &[COMMON_FIELDS, WHO_IS_BRIEF],
            _ => &[COMMON_FIELDS],
        };
        let Some(result) = probe.given(dependent, answer.result()) else { continue };
        model += result.text("model");
        judge_result(probe, action, &Shown { place: answer.name(), fields: result.clone(), said: answer.said.clone() });
    }
    probe.judge(MODEL, &hello.said, || {
        ensure!(!model.trim().is_empty(), "No `model` is given.");
        Ok(())
    });

    for action in QUERIES.into_iter().filter(|action| probe.lists(action)) {
        let asked = probe.ask(Ask::new(action).by(&probe.agents[1])).await;
        let who = probe.query(common::WHO).await;
        probe.judge(LEAVES_HOLDER, &[&asked.said[..], &who.said].concat(), || {
            asked.granted()?;
            ensure!(!probe.is_ours(who.granted()?.text("holder")), "After `{action}`, its caller was the holder.");
            Ok(())
        });
    }
}

pub(super) fn same_identity(probe: &Probe, place: &str, fields: &Fields) -> Judged {
    for key in ["id", "type", "service"].into_iter().filter(|key| fields.has(key)) {
        let (first, here) = (probe.greeting.fields.at(key), fields.at(key));
        ensure!(first == here, "`{key}` is {first} in the hello, but {here} in {place}.");
    }
    Ok(())
}

fn judge_hello(probe: &Probe, hello: &Shown) {
    let (fields, said, dialect) = (&hello.fields, &hello.said, probe.dialect());
    probe.judge(HELLO_FIELDS, said, || {
        let mut wanted = ["id", "type", "service", "name", "summary", "state"].map(|key| (key, Text)).to_vec();
        wanted.push(("operations", List));
        if dialect > Dialect::Legacy {
            wanted.extend([("protocol", Text), ("capabilities", Texts), ("security", Object), ("busy", Flag)]);
            wanted.push((if dialect == Dialect::V1_0 { "event" } else { "control" }, Text));
        }
        fields.expect("the hello", &wanted)?;
        let is_address = fields.text("control").parse::<Address>().is_ok();
        ensure!(is_address || dialect < Dialect::V1_1, "`control` is not of the form tcp://host:port.");
        Ok(())
    });
    probe.judge(HELLO_EVENT, said, || fields.expect("the hello", &[("event", Text)]));
    probe.judge(TYPE, said, || {
        let (kind, service) = (fields.text("type"), fields.text("service"));
        let is_word = kind.starts_with(|c: char| c.is_ascii_lowercase())
            && kind.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || "-_".contains(c));
        ensure!(is_word, "`type` is {}.", fields.at("type"));
        let major = service.strip_prefix(kind).and_then(|rest| rest.strip_prefix('/'));
        ensure!(major.is_some_and(|major| major.parse::<u32>().is_ok()), "`service` is {}.", fields.at("service"));
        Ok(())
    });
    probe.judge(NAMES, said, || {
        fields.expect("the hello", &[("name", Text), ("summary", Text)])?;
        let (name, summary) = (fields.text("name"), fields.text("summary"));
        let is_code =
            name == fields.text("model") && name.contains(|c: char| c.is_ascii_digit()) && !name.contains(' ');
        ensure!(!is_code, "`name` is only the model code {name:?}.");
        let repeated = ["id", "type", "service", "model"].into_iter().find(|key| fields.text(key) == summary);
        repeated.map_or(Ok(()), |key| Err(Miss::Broken(format!("`summary` only repeats `{key}`."))))
    });
    probe.judge(CONSTRAINT, said, || {
        let key = if dialect == Dialect::V1_2 { "constraint" } else { "hint" };
        fields.expect("the hello", &[(key, Text)])?;
        ensure!(fields.text(key) != fields.text("summary"), "`{key}` is a copy of `summary`.");
        Ok(())
    });
}

fn judge_result(probe: &Probe, action: &str, result: &Shown) {
    let (Shown { place, fields, said }, hello) = (result, &probe.greeting.fields);
    probe.judge(SAME_IDENTITY, said, || same_identity(probe, place, fields));
    probe.judge(COMMON_FIELDS, said, || {
        let mut wanted = ["id", "type", "service", "name", "state"].map(|key| (key, Text)).to_vec();
        wanted.extend((action != common::WHO).then_some(("summary", Text)));
        if action == common::DESCRIBE {
            wanted.extend([("operations", List), ("security", Object)]);
        }
        fields.expect(place, &wanted)
    });
    security::judge_mode(probe, place, fields, said);
    if action == common::WHO {
        probe.judge(WHO_IS_BRIEF, said, || {
            ensure!(!fields.has("operations") && !fields.has("security"), "`who` holds the whole description.");
            fields.expect(place, &[("streams", List)])
        });
    }
    if action != common::DESCRIBE {
        return;
    }
    security::judge(probe, result);
    endpoints::judge_described(probe, result);
    probe.judge(SAME_OPERATIONS, said, || {
        let names = |fields: &Fields| {
            let mut names: Vec<_> = fields.list("operations").iter().map(|op| op.text("name").to_owned()).collect();
            names.sort();
            names.join(", ")
        };
        ensure!(names(hello) == names(fields), "The hello lists {}; `describe` lists {}.", names(hello), names(fields));
        Ok(())
    });
    probe.judge(SAME_CONSTRAINT, said, || {
        let key = ["constraint", "hint"].into_iter().find(|key| hello.has(key) || fields.has(key));
        let key = key.ok_or_else(|| Miss::exempt("It gives no advice."))?;
        ensure!(hello.at(key) == fields.at(key), "`{key}` is {}, then {}.", hello.at(key), fields.at(key));
        Ok(())
    });
}
