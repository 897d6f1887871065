//! The operation `capture`. It never writes or pairs.

use std::{collections::BTreeMap, time::Duration};

use bmahs_ble::radio::Table;
use bmahs_ble_decode::gatt::{PRESENTATION_FORMAT, USER_DESCRIPTION};
use bmahs_protocol::{Arg, Fields};

use super::{
    ListenLimit, Op, Reply, Request, Target,
    args::{on_peripheral, optional_uuid},
    blocking,
};
use crate::{
    blea,
    evidence::{Aborted, Completed, MAX_EVENTS, Parameters, Writer},
    problem::{Problem, Reason},
    results::{Advertiser, Data, Label, Outline},
};

const MAX_READS: usize = 128;
/// These descriptors name a value and give its format. A profile can be drafted from them.
const CAPTURED_DESCRIPTORS: [uuid::Uuid; 2] = [USER_DESCRIPTION, PRESENTATION_FORMAT];
/// This limit leaves room in a file for a read and two errors on every attribute.
const MAX_NOTIFICATIONS: usize = MAX_EVENTS as usize - 200_000;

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
    let extra_time = |it: &Request| it.seconds("seconds").unwrap_or_default() + it.timeout() * 24;
    vec![Op::new(capture, |it| Box::pin(run(it))).with_extra_time(extra_time).with_timeout_arg().with_full_arg()]
}

async fn run(request: &Request) -> Reply {
    let call = &request.call;
    let files = &request.files;
    let service = optional_uuid(request, "service")?;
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
    let backend = request.fleet.central.backend();
    let address = request.address().await.ok();
    let mut writer = Writer::start(&path, files.takes_paths, parameters.clone(), backend, address)?;
    let outcome = match discover(request, service).await {
        Ok(target) => record(&target, &parameters, &mut writer).await,
        Err(problem) => Err(Aborted { stage: "discover", problem }),
    };
    let mut result = blocking(move || writer.finish(outcome)).await?;
    if !files.takes_paths && !result["output"].is_null() {
        result["output"] = path.file_name().unwrap_or_default().to_string_lossy().into();
    }
    blea::put_duration(&mut result, request.began.elapsed());
    Ok(result)
}

/// Finds the peripheral, which must advertise `service` if one is given.
async fn discover(request: &Request, service: Option<uuid::Uuid>) -> Result<Target, Problem> {
    let target = request.target().await?;
    if let Some(uuid) = service
        && !target.sighting.advertises(uuid)
    {
        return Err(Problem::new(Reason::DeviceUnavailable, format!("The peripheral does not advertise {uuid}.")));
    }
    Ok(target)
}

/// Records the advertisement, the GATT table, the reads and the notifications.
async fn record(target: &Target, parameters: &Parameters, writer: &mut Writer) -> Result<Completed, Aborted> {
    writer.advertisement(blea::device(&Advertiser::from(&target.sighting)));
    let table = target.table().await.map_err(|problem| Aborted { stage: "connect", problem })?;
    writer.profile(blea::profile(&outline_with_descriptors(target, &table).await));

    let mut readable: Vec<_> = table.characteristics().filter(|it| it.properties.readable()).collect();
    readable.sort_by_key(|it| (it.uuid, it.handle));
    let record_read = |label: Label, read: Result<Data, Problem>| {
        let value = read.map(|data| blea::bytes(&data.bytes));
        writer.read(&label.name(), value.as_ref());
    };
    target.read_page(&table, &readable, parameters.read_offset, parameters.max_reads, record_read).await;

    let duration = Duration::from_secs_f64(parameters.observe_duration);
    let observation = match observe(target, ListenLimit { duration, count: Some(MAX_NOTIFICATIONS) }, writer).await {
        Ok(observation) => Some(observation),
        Err(problem) => {
            writer.error("observe", None, problem);
            None
        }
    };
    Ok(Completed { readable: readable.len(), observation })
}

/// Returns the table with the values of its captured descriptors. Once one cannot be read, the rest are not waited for.
async fn outline_with_descriptors(target: &Target, table: &Table) -> Outline {
    let mut outline = Outline::from(table);
    let outlined = outline.services.iter_mut().flat_map(|service| &mut service.characteristics);
    for (characteristic, outlined) in table.characteristics().zip(outlined) {
        for descriptor in &mut outlined.descriptors {
            let uuid = descriptor.attribute.uuid;
            if !CAPTURED_DESCRIPTORS.contains(&uuid) {
                continue;
            }
            let Ok(connection) = target.open().await else { return outline };
            let selector = table.selector(characteristic);
            let Ok(data) = target.read_value(connection, &selector, Some(uuid)).await else { return outline };
            descriptor.value = Some(data.bytes);
        }
    }
    outline
}

/// Records notifications up to the limit, and returns what the capture's summary says of that.
async fn observe(target: &Target, limit: ListenLimit, writer: &mut Writer) -> Result<Fields, Problem> {
    let (start, mut listening) = target.start_observe(&[]).await?;
    let mut observation = start.body;
    for (label, outcome) in &mut observation.subscriptions {
        *label = Label::named(&label.name());
        if let Err(problem) = outcome {
            writer.error("subscribe", Some(&label.characteristic), problem);
        }
    }

    target.progress.report(format!("Recording notifications for {} s", limit.duration.as_secs_f64()));
    let mut counts = BTreeMap::<String, usize>::new();
    let heard = listening.run(limit, |notification| {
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
    Ok(blea::observed(&observation, limit.duration, &ending, &counts, !gaps.is_empty()))
}
