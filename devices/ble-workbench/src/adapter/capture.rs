//! The operation `capture`. It never writes or pairs.

use std::{collections::BTreeMap, path::Path, time::Duration};

use bmahs_ble::radio::Table;
use bmahs_ble_decode::gatt::{PRESENTATION_FORMAT, USER_DESCRIPTION};
use bmahs_protocol::{Arg, Fields};

use super::{
    Op, Reply, Request, Span, Target,
    evidence::blocking,
    gatt::{on_peripheral, uuid_of},
};
use crate::{
    blea,
    evidence::{MAX_EVENTS, Parameters, Writer},
    problem::{Problem, Reason},
    results::{Advertiser, Data, Label, Outline},
};

const MAX_READS: usize = 128;
/// The descriptors that name a value and give its format. A profile can be drafted from them.
const TELLING: [uuid::Uuid; 2] = [USER_DESCRIPTION, PRESENTATION_FORMAT];
/// Leaves room in a file for a read and two errors on every attribute.
const MAX_NOTIFICATIONS: usize = MAX_EVENTS as usize - 200_000;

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
    writer.advertisement(blea::device(&Advertiser::from(&target.sighting)));
    let table = target.table().await.map_err(|problem| ("connect", problem))?;
    writer.profile(blea::profile(&described(target, &table).await));

    let mut readable: Vec<_> = table.characteristics().filter(|it| it.properties.readable()).collect();
    readable.sort_by_key(|it| (it.uuid, it.handle));
    let take = |label: Label, read: Result<Data, Problem>| {
        let value = read.map(|data| blea::bytes(&data.bytes));
        writer.read(&label.name(), value.as_ref());
    };
    target.read_page(&table, &readable, asked.read_offset, asked.max_reads, take).await;
    let span = Span { duration: Duration::from_secs_f64(asked.observe_duration), count: Some(MAX_NOTIFICATIONS) };
    let observed = observe(target, span, writer).await.inspect_err(|problem| writer.error("observe", None, problem));
    Ok((readable.len(), observed.ok()))
}

/// The table, with the values of its telling descriptors. Once one cannot be had, the rest are not waited for.
async fn described(target: &Target, table: &Table) -> Outline {
    let mut outline = Outline::from(table);
    let outlined = outline.services.iter_mut().flat_map(|service| &mut service.characteristics);
    'reading: for (characteristic, outlined) in table.characteristics().zip(outlined) {
        for descriptor in &mut outlined.descriptors {
            let uuid = descriptor.attribute.uuid;
            if !TELLING.contains(&uuid) {
                continue;
            }
            let Ok(connection) = target.open().await else { break 'reading };
            match target.value(connection, &table.selector(characteristic), Some(uuid)).await {
                Ok(data) => descriptor.value = Some(data.bytes),
                Err(_) => break 'reading,
            }
        }
    }
    outline
}

/// Records notifications for the span, and returns what the capture's summary says of that.
async fn observe(target: &Target, span: Span, writer: &mut Writer) -> Result<Fields, Problem> {
    let (start, mut listening) = target.start_observe(&[]).await?;
    let mut observation = start.body;
    for (label, outcome) in &mut observation.subscriptions {
        *label = Label::named(&label.name());
        if let Err(problem) = outcome {
            writer.error("subscribe", Some(&label.characteristic), problem);
        }
    }

    target.progress.report(format!("Recording notifications for {} s", span.duration.as_secs_f64()));
    let mut counts = BTreeMap::<String, usize>::new();
    let heard = listening.run(span, |notification| {
        let name = notification.label.name();
        writer.notification(&blea::timestamp(notification.at).into(), &name, &blea::bytes(&notification.data.bytes));
        *counts.entry(name).or_default() += 1;
    });
    let cut_short = heard.await.err();
    let ending = listening.stop(cut_short).await;
    for problem in &ending.cleanup.errors {
        writer.error("unsubscribe", problem.detail("characteristic").and_then(|name| name.as_str()), problem);
    }

    let missing = |why: &str| Problem::new(Reason::ProtocolError, format!("Notifications are missing: {why}."));
    let mut gaps = Vec::from_iter(ending.cut_short.clone());
    if ending.dropped > 0 {
        gaps.push(missing("they came faster than they could be saved"));
    }
    if counts.values().sum::<usize>() == MAX_NOTIFICATIONS {
        gaps.push(missing("the file is full"));
    }
    for gap in &gaps {
        writer.error("observe", None, gap);
    }
    Ok(blea::observed(&observation, span.duration, &ending, &counts, !gaps.is_empty()))
}
