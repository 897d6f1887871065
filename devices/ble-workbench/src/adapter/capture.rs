//! The operation `capture`. It never writes or pairs.

use std::{path::Path, time::Duration};

use bmahs_ble::radio::{Characteristic, Error, Table};
use bmahs_ble_decode::gatt::{PRESENTATION_FORMAT, USER_DESCRIPTION};
use bmahs_protocol::{Arg, Fields, fields};
use serde_json::Value;

use super::{
    Op, Reply, Request, Span, Target,
    evidence::blocking,
    gatt::{on_peripheral, uuid_of},
};
use crate::{
    blea,
    evidence::{MAX_EVENTS, Parameters, Writer},
    problem::{Problem, Reason},
};

const MAX_READS: usize = 128;
/// The descriptors that name a value and give its format. A profile can be drafted from them.
const TELLING: [uuid::Uuid; 2] = [USER_DESCRIPTION, PRESENTATION_FORMAT];
/// Leaves room in a file for a read and two errors on every attribute.
const MAX_NOTIFICATIONS: usize = MAX_EVENTS as usize - 200_000;
/// What a summary keeps of the result of `observe`.
const OBSERVATION: [&str; 9] = [
    "status",
    "selection",
    "subscription_summary",
    "subscriptions",
    "sample_duration_seconds",
    "notification_count",
    "notification_counts",
    "cleanup",
    "dropped",
];

/// The stage at which a capture ended, and why.
type Ended = (&'static str, Problem);

pub fn ops() -> Vec<Op> {
    let about = "Saves a peripheral's advertisement, GATT table, values and notifications, for `diff` and `replay`.";
    let capture = on_peripheral("capture", about)
        .arg(Arg::string("file", "A new name in the captures folder.").example("before-update"))
        .arg(Arg::number("seconds", "How long to record notifications.").unit("s").range(0..=86_400).defaults_to(10))
        .arg(Arg::string("service", "Fail unless it advertises this service UUID.").optional())
        .arg(Arg::int("max_reads", "The most characteristics to read.").range(1..=65535).defaults_to(MAX_READS))
        .arg(Arg::int("read_offset", "How many to skip.").range(0..=65535).defaults_to(0))
        .arg(Arg::bool("redact_identifiers", "Leave its address out of the file, even inside values.").optional())
        .result("The file is saved. With the status complete_with_failures, it records some errors too.")
        .returns(Arg::string("output", "The file's name."));
    let lasts = |it: &Request| it.seconds("seconds").unwrap_or_default() + it.timeout() * 24;
    vec![Op::new(capture, |it| Box::pin(run(it))).lasting(lasts).timed().shaped()]
}

async fn run(request: &Request) -> Reply {
    let (call, files, service) = (&request.call, &request.files, uuid_of(request, "service")?);
    let parameters = Parameters {
        selector: call.get("peripheral")?,
        service_uuid: service.map(|uuid| uuid.to_string()),
        max_reads: call.optional("max_reads")?.unwrap_or(MAX_READS),
        read_offset: call.optional("read_offset")?.unwrap_or(0),
        observe_duration: call.optional("seconds")?.unwrap_or(10.0),
        timeout: request.timeout().as_secs_f64(),
        redact_identifiers: request.flag("redact_identifiers"),
    };
    let path = files.new_capture(&call.get::<String>("file")?)?;
    let (backend, address) = (request.fleet.central.backend(), request.address().await.ok());
    let mut writer = Writer::start(&path, files.takes_paths, parameters.clone(), backend, address)?;
    let found = request.target().await.and_then(|target| match service {
        Some(uuid) if !target.sighting.advertises(uuid) => {
            Err(Problem::new(Reason::DeviceUnavailable, format!("The peripheral does not advertise {uuid}.")))
        }
        _ => Ok(target),
    });
    let outcome = match found {
        Ok(target) => record(&target, &parameters, &mut writer).await,
        Err(problem) => Err(("discover", problem)),
    };
    let mut result = blocking(move || writer.finish(outcome)).await?;
    if !files.takes_paths && !result["output"].is_null() {
        result["output"] = Path::file_name(&path).unwrap_or_default().to_string_lossy().into();
    }
    result.insert("duration_ms".into(), blea::millis(request.began.elapsed()).into());
    Ok(result)
}

/// Gives the number of readable characteristics, and what was observed.
async fn record(target: &Target, asked: &Parameters, writer: &mut Writer) -> Result<(usize, Option<Fields>), Ended> {
    writer.advertisement(blea::device(&target.sighting));
    let table = target.table().await.map_err(|problem| ("connect", problem))?;
    writer.profile(described(target, &table).await);

    let mut readable: Vec<_> = table.characteristics().filter(|it| it.properties.readable()).collect();
    readable.sort_by_key(|it| (it.uuid, it.handle));
    let take = |it: &Characteristic, read: Reply| writer.read(&name(&table, it), read.as_ref().map(|it| &it["data"]));
    target.read_page(&table, &readable, asked.read_offset, asked.max_reads, take).await;
    let span = Span { duration: Duration::from_secs_f64(asked.observe_duration), count: Some(MAX_NOTIFICATIONS) };
    let observed = observe(target, span, writer).await.inspect_err(|problem| writer.error("observe", None, problem));
    Ok((readable.len(), observed.ok()))
}

/// The table, with the values of its telling descriptors. Once one cannot be had, the rest are not waited for.
async fn described(target: &Target, table: &Table) -> Fields {
    let mut profile = blea::profile(table);
    for (service, owner) in table.services.iter().enumerate() {
        for (place, characteristic) in owner.characteristics.iter().enumerate() {
            for (index, descriptor) in characteristic.descriptors.iter().enumerate() {
                if !TELLING.contains(&descriptor.uuid) {
                    continue;
                }
                let Ok(connection) = target.open().await else { return profile };
                let selector = table.selector(characteristic);
                let Ok(mut read) = target.value(connection, &selector, Some(descriptor.uuid)).await else {
                    return profile;
                };
                profile["services"][service]["characteristics"][place]["descriptors"][index]["value"] =
                    read["data"].take();
            }
        }
    }
    profile
}

async fn observe(target: &Target, span: Span, writer: &mut Writer) -> Reply {
    let mut listening = target.start_observe(&[]).await?;
    let mut result = listening.head_for(span);
    for subscription in result["subscriptions"].as_array_mut().into_iter().flatten().filter_map(Value::as_object_mut) {
        let name = name_in(subscription);
        subscription.get("error").into_iter().for_each(|error| writer.error("subscribe", Some(&name), error));
        subscription.shift_remove("selector");
        subscription["characteristic"] = name.into();
    }
    target.progress.report(format!("Recording notifications for {} s", span.duration.as_secs_f64()));
    let mut counts = std::collections::BTreeMap::<String, usize>::new();
    let heard = listening.run(span, |note| {
        let name = name_in(&note);
        writer.notification(&note["timestamp"], &name, &note["data"]);
        *counts.entry(name).or_default() += 1;
    });
    let cut_short: Option<Error> = heard.await.err();
    let mut ending = listening.stop(cut_short).await;
    for error in ending["cleanup"]["errors"].as_array().into_iter().flatten() {
        writer.error("unsubscribe", error["details"]["characteristic"].as_str(), error);
    }
    let count: usize = counts.values().sum();
    let gap = |why: &str| {
        Some(Problem::new(Reason::ProtocolError, format!("Notifications are missing: {why}.")).to_fields().into())
    };
    let gaps = [
        ending.shift_remove("error"),
        ending.get("dropped").and_then(|_| gap("they came faster than they could be saved")),
        (count == MAX_NOTIFICATIONS).then(|| gap("the file is full")).flatten(),
    ];
    for error in gaps.into_iter().flatten() {
        writer.error("observe", None, error);
        result["status"] = "complete_with_failures".into();
    }
    blea::put_ending(&mut result, ending);
    result.extend(fields! { "notification_count": count, "notification_counts": counts });
    result.retain(|key, _| OBSERVATION.contains(&&**key));
    Ok(result)
}

/// BLEA cannot replay two reads of one UUID, and takes `UUID#2` for another.
fn name(table: &Table, characteristic: &Characteristic) -> String {
    let number = table.selector(characteristic).instance.map(|number| format!("#{number}"));
    format!("{}{}", characteristic.uuid, number.unwrap_or_default())
}

fn name_in(item: &Fields) -> String {
    let text = |key| item.get(key).and_then(Value::as_str).unwrap_or_default();
    let number = text("selector").find('#').map_or("", |start| &text("selector")[start..]);
    format!("{}{number}", text("characteristic"))
}
