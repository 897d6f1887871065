//! The operations on all that the adapter hears: `scan` and `doctor`.

use std::{cmp::Reverse, time::Duration};

use bmahs_ble::{
    central::{RadioState, Status},
    device::tidy_name,
    radio::Sighting,
    record::seconds,
};
use bmahs_ble_decode::{DecodeError, brief_uuid, recognise};
use bmahs_protocol::{Arg, Fields, Kind, Operation, fields};
use serde_json::Value;
use tokio::time::sleep_until;

use super::{Op, Reply, Request, args::optional_uuid};
use crate::{blea, decode, problem::Problem, results::Advertiser};

const SCAN_DURATION: Duration = Duration::from_secs(5);
const DOCTOR_DURATION: Duration = Duration::from_secs(1);
const DEFAULT_LIMIT: usize = 30;

pub fn ops() -> Vec<Op> {
    let seconds = |default: Duration| {
        let seconds = Arg::number("seconds", "How long to have listened.");
        seconds.unit("s").range(0..=50).defaults_to(default.as_secs())
    };
    let scan = Operation::new("scan", "Lists the peripherals heard lately, strongest first, strangers too.")
        .arg(seconds(SCAN_DURATION))
        .arg(Arg::string("name_contains", "Part of a name.").optional())
        .arg(Arg::string("service", "An advertised UUID.").optional())
        .arg(Arg::int("limit", "How many.").range(1..=2048).defaults_to(DEFAULT_LIMIT))
        .arg(Arg::string("after", "With `full`: go on after this address.").optional())
        .result("Those with an id are devices. Other actions of `ble` inspect or add the rest.")
        .returns(Arg::new("peripherals", Kind::Array, "Each with its address and what it advertises."))
        .returns(Arg::int("left_out", "How many more were heard."));
    let doctor = Operation::new("doctor", "Says whether Bluetooth works here, and if not, why.")
        .arg(seconds(DOCTOR_DURATION))
        .result("The adapter is scanning.")
        .returns(Arg::int("devices_observed", "How many peripherals it hears."));
    vec![
        Op::new(scan.read_only(), |it| Box::pin(run_scan(it))).with_full_arg(),
        Op::new(doctor.read_only(), |it| Box::pin(run_doctor(it))).with_full_arg(),
    ]
}

/// The scan never stops, so this waits only until it has run for long enough.
async fn listen(request: &Request, default: Duration) -> Result<(), Problem> {
    let end = request.fleet.central.ready().await? + request.seconds("seconds").unwrap_or(default);
    request.context.progress.report("Listening for Bluetooth LE peripherals");
    sleep_until(end).await;
    Ok(())
}

async fn run_scan(request: &Request) -> Reply {
    let call = &request.call;
    let service = optional_uuid(request, "service")?;
    let name = call.optional::<String>("name_contains")?;
    let after = call.optional::<String>("after")?;
    let limit = call.optional("limit")?.unwrap_or(DEFAULT_LIMIT);
    let fragment = name.as_deref().unwrap_or_default().to_lowercase();
    listen(request, SCAN_DURATION).await?;
    let mut found = request.heard_lately(|sighting| {
        let has_fragment = |name: &str| name.to_lowercase().contains(&fragment);
        (has_fragment(sighting.name()) || request.given_name(sighting.address).is_some_and(|name| has_fragment(&name)))
            && after.as_ref().is_none_or(|after| sighting.address.to_string() > after.to_uppercase())
            && service.is_none_or(|it| sighting.advertises(it))
    });
    let left_out = found.len().saturating_sub(limit);
    if !request.wants_full() {
        found.sort_by_key(|neighbour| (Reverse(neighbour.sighting.rssi), neighbour.sighting.address));
        let shown: Vec<_> =
            found.iter().take(limit).map(|neighbour| brief_entry(request, &neighbour.sighting)).collect();
        return Ok(with_radios(request, fields! { "left_out": left_out, "peripherals": shown }));
    }
    found.sort_by_key(|neighbour| neighbour.sighting.address);
    let devices: Vec<_> = found.iter().take(limit).map(|neighbour| full_entry(request, &neighbour.sighting)).collect();
    let service = call.optional::<String>("service")?;
    let result = blea::scan(name.as_deref(), service.as_deref(), &devices, Some(left_out), request.began.elapsed());
    Ok(with_radios(request, result))
}

fn with_radios(request: &Request, mut result: Fields) -> Fields {
    result.insert("radios".into(), request.fleet.central.radios().into_iter().map(radio_entry).collect());
    result
}

fn radio_entry(radio: RadioState) -> Fields {
    let mut shown = fields! { "name": radio.label.name, "room": radio.label.room, "backend": radio.backend };
    shown.extend(match radio.status {
        Status::Starting => fields! { "state": "starting" },
        Status::Scanning(_) => {
            fields! { "state": "scanning", "free_slots": radio.slots.free, "slots": radio.slots.limit }
        }
        Status::Down(error) => fields! { "state": "down", "problem": error.cause() },
    });
    shown.retain(|_, value| !value.is_null());
    shown
}

fn full_entry(request: &Request, sighting: &Sighting) -> Fields {
    let mut shown = blea::device(&Advertiser::from(&visible_part(request, sighting)));
    shown.extend(known_facts(request, sighting));
    shown
}

fn brief_entry(request: &Request, sighting: &Sighting) -> Fields {
    let advertisement = visible_part(request, sighting).advertisement;
    let services = advertisement.service_data.iter().map(|(uuid, data)| (brief_uuid(*uuid), hex::encode(data).into()));
    let makers =
        advertisement.manufacturer_data.iter().map(|(id, data)| (format!("{id:#06x}"), hex::encode(data).into()));
    let mut shown = fields! {
        "address": sighting.address,
        "name": tidy_name(sighting.name()),
        "rssi": sighting.rssi,
        "age_s": sighting.at.map(|at| seconds(at.elapsed())),
        "services": advertisement.service_uuids.iter().copied().map(brief_uuid).collect::<Vec<_>>(),
        "service_data": services.collect::<Fields>(),
        "manufacturer_data": makers.collect::<Fields>(),
    };
    shown.extend(known_facts(request, sighting));
    shown
}

/// Returns what the gateway knows of a peripheral, beyond what it advertises.
fn known_facts(request: &Request, sighting: &Sighting) -> Fields {
    let fleet = &request.fleet;
    let mut known = fields! {
        "id": fleet.member(sighting.address).map(|_| sighting.address.device_id()),
        "given_name": request.given_name(sighting.address),
        "radio": fleet.central.label_of(sighting.radio).map(|label| label.name),
        "recognised": fleet.recognise(sighting),
        "forgotten": fleet.is_forgotten(sighting.address),
        "rotating_address": sighting.rotating,
    };
    known.retain(|_, value| !matches!(value, Value::Null | Value::Bool(false)));
    if recognise(&sighting.advertisement).is_some_and(|identity| identity.encrypted) {
        known.insert("encrypted".into(), key_status(request, sighting).into());
    }
    if request.may_read(sighting) {
        blea::put_decoded(&mut known, decode::advertisement(&sighting.advertisement).as_ref());
    }
    known
}

/// Says whether the gateway can decrypt what a peripheral advertises.
fn key_status(request: &Request, sighting: &Sighting) -> &'static str {
    let Some(member) = request.fleet.member(sighting.address) else { return "needs a key" };
    member.read_state(|state| match state.problem() {
        _ if state.settings().key.is_none() => "needs a key",
        Some(DecodeError::WrongKey) => "its key is wrong",
        Some(DecodeError::NeedsAddress) => "needs its address",
        _ => "has its key",
    })
}

/// Returns as much of a sighting as the caller may be shown.
fn visible_part(request: &Request, sighting: &Sighting) -> Sighting {
    if request.may_read(sighting) { sighting.clone() } else { sighting.without_data() }
}

async fn run_doctor(request: &Request) -> Reply {
    let problem = listen(request, DOCTOR_DURATION).await.err();
    request.fleet.central.all_started().await;
    let heard = request.heard_lately(|_| true).len();
    let result = blea::doctor(request.fleet.central.backend(), problem.as_ref(), heard, request.began.elapsed());
    Ok(with_radios(request, result))
}
