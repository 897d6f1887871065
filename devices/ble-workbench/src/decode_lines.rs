//! The `ble decode` command: JSON lines in, JSON lines out.

use std::{
    collections::BTreeMap,
    io::{self, BufRead, Read, Write},
};

use bmahs_ble::{Settings, Time, device::PeripheralState, record::PeripheralRecord};
use bmahs_ble_decode::{
    Address, Advertisement, DecodeError, Decoded, KeyError,
    gatt::{self, PresentationFormat},
    parse_company, parse_hex, parse_uuid,
};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use uuid::Uuid;

/// A line may have this many bytes. The longest advertisement takes about 3,300 hex digits.
pub const MAX_LINE: usize = 64 * 1024;

/// Answers every line that is not blank with one line: `format` and `readings`, or `error`. Each stands alone.
///
/// An advertisement is decoded as a gateway with these settings would decode its first packet from that peripheral.
pub fn decode_lines(mut input: impl BufRead, mut output: impl Write, settings: &Settings) -> io::Result<()> {
    let mut line = Vec::new();
    loop {
        line.clear();
        if input.by_ref().take(MAX_LINE as u64 + 1).read_until(b'\n', &mut line)? == 0 {
            return Ok(());
        }
        let text = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line).trim_ascii();
        let answer = if line.len() > MAX_LINE && !line.ends_with(b"\n") {
            input.skip_until(b'\n')?;
            Err(format!("the line is longer than {MAX_LINE} bytes").into())
        } else if text.is_empty() {
            continue;
        } else {
            answer(text, settings)
        };
        let answer = answer.unwrap_or_else(|error| json!({ "error": error.to_string() }));
        output.write_all(format!("{answer}\n").as_bytes())?;
        output.flush()?;
    }
}

/// This is the `format` of readings that only a profile gives.
const PROFILE: &str = "profile";

type Fallible<T> = Result<T, Box<dyn std::error::Error>>;

#[derive(Deserialize)]
#[serde(expecting = "an object that holds an advertisement or a characteristic")]
struct Line {
    address: Option<String>,
    local_name: Option<String>,
    service_uuids: Option<Vec<String>>,
    service_data: Option<BTreeMap<String, String>>,
    manufacturer_data: Option<BTreeMap<String, String>>,
    // This has no type, because serde would quote a key of the wrong type in its error.
    key: Option<Value>,
    characteristic: Option<String>,
    value: Option<String>,
    presentation_format: Option<String>,
}

fn answer(text: &[u8], settings: &Settings) -> Fallible<Value> {
    let text = str::from_utf8(text).map_err(|_| "the line is not UTF-8")?;
    let line: Line = serde_json::from_str(text).map_err(|error| format!("bad JSON: {error}"))?;
    match &line.characteristic {
        Some(uuid) => characteristic(uuid, &line, settings),
        None => advertisement(&line, settings),
    }
}

fn characteristic(uuid: &str, line: &Line, settings: &Settings) -> Fallible<Value> {
    let uuid = parse_uuid(uuid).ok_or("`characteristic` is not a UUID")?;
    let value = bytes("value", line.value.as_deref().ok_or("a characteristic needs a `value`")?)?;
    if let Some(profile) = peripheral(line, settings)?.0.profile()
        && let Some(source) = profile.sources.iter().find(|source| source.characteristic.uuid == uuid)
    {
        let decoded = Decoded::from_fields(&source.fields, &value)?;
        return Ok(json!({ "format": PROFILE, "profile": profile.name, "readings": readings(decoded) }));
    }
    let descriptor = line.presentation_format.as_deref().map(|text| bytes("presentation_format", text)).transpose()?;
    let presentation = descriptor.as_deref().map(PresentationFormat::parse).transpose()?;
    let decoded = gatt::decode(uuid, &value, presentation.as_ref())?;
    let format = gatt::characteristic(uuid).map_or("presentation_format", gatt::Characteristic::label);
    Ok(json!({ "format": format!("sig_{format}"), "readings": readings(decoded) }))
}

fn advertisement(line: &Line, settings: &Settings) -> Fallible<Value> {
    if line.service_data.is_none() && line.manufacturer_data.is_none() {
        return Err("expected `service_data`, `manufacturer_data` or `characteristic`".into());
    }
    let (mut state, advertisement) = peripheral(line, settings)?;
    let decoded = state.decode(&advertisement, Time::now());
    if let Some(problem) = state.problem() {
        return Err(problem.clone().into());
    }
    let identity = state.identity().filter(|it| it.is_sensor() || state.profile().is_none());
    let mut answer = match (identity, state.profile()) {
        (Some(identity), _) => json!({ "format": identity.format, "model": identity.model, "type": identity.kind }),
        (None, Some(profile)) => json!({ "format": PROFILE, "model": profile.name, "type": profile.kind }),
        (None, None) => return Err(DecodeError::Unknown.into()),
    };
    if let Some(profile) = state.profile() {
        answer["profile"] = profile.name.as_str().into();
    }
    answer["readings"] = readings(decoded).into();
    Ok(answer)
}

/// Returns the peripheral that the line describes, with its settings and its profile, and what it advertises.
fn peripheral(line: &Line, settings: &Settings) -> Fallible<(PeripheralState, Advertisement)> {
    let address = match &line.address {
        Some(text) => text.parse().map_err(|_| "`address` is not six hex bytes")?,
        None => Address::Platform(Uuid::nil()),
    };
    let uuid = |text: &str| parse_uuid(text).ok_or(format!("{text:?} is not a UUID"));
    let mut advertisement =
        Advertisement { address: address.mac(), local_name: line.local_name.clone(), ..Advertisement::default() };
    for text in line.service_uuids.iter().flatten() {
        advertisement.service_uuids.push(uuid(text)?);
    }
    for (id, data) in line.service_data.iter().flatten() {
        advertisement.service_data.insert(uuid(id)?, bytes("service_data", data)?);
    }
    for (id, data) in line.manufacturer_data.iter().flatten() {
        advertisement.manufacturer_data.insert(parse_company(id)?, bytes("manufacturer_data", data)?);
    }
    let mut own = settings.peripherals.get(&address).cloned().unwrap_or_default();
    if let Some(key) = &line.key {
        own.key = Some(key.as_str().ok_or(KeyError)?.parse()?);
    }
    let mut state = PeripheralState::new(PeripheralRecord::new(address), own, &settings.profiles);
    state.reconsider(&advertisement, &settings.profiles);
    Ok((state, advertisement))
}

fn readings(decoded: Decoded) -> Map<String, Value> {
    let mut all = Map::new();
    for reading in &decoded.readings {
        let mut entry = json!({ "value": reading.value });
        if let Some(unit) = &reading.unit
            && !reading.value.is_null()
        {
            entry["unit"] = json!(unit);
        }
        all.insert(reading.name.to_string(), entry);
    }
    for event in decoded.events {
        let entry = all.entry(event.name).or_insert(json!({}));
        entry["event"] = json!(event.event);
        for (name, value) in event.details {
            entry[name] = value;
        }
    }
    all
}

fn bytes(place: &str, text: &str) -> Fallible<Vec<u8>> {
    Ok(parse_hex(text).ok_or_else(|| format!("`{place}` is not hex: give two digits a byte"))?)
}
