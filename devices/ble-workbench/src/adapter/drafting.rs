//! The operations that make a profile: sketch it, check it, and save it as a draft.

use std::{collections::HashMap, sync::Arc};

use bmahs_ble::{device::read_descriptors, profile::DraftError, text::sentence};
use bmahs_ble_decode::profile::Profile;
use bmahs_protocol::{Arg, Kind, Operation, fields};

use super::{
    Op, Reply, Request, blocking,
    evidence::check_may_read,
    profiles::{current_profiles, describe, describe_with_devices, find_profile, name_arg},
};
use crate::{
    authoring::{self, Verdict, sketch},
    blea,
    evidence::{Folder, Recording},
    problem::{Problem, Reason},
};

/// A sketch shows the values of at most this many characteristics.
const MAX_SAMPLES: usize = 32;

pub fn ops() -> Vec<Op> {
    let text = || Arg::string("text", "The whole profile: Markdown with YAML front matter.");
    let capture = || Arg::string("capture", "The name of a capture.").optional();
    let new = Operation::new("profile_new", "Sketches a profile, which makes a peripheral a device with typed tools.")
        .arg(Request::peripheral_arg().optional())
        .arg(capture())
        .arg(name_arg().optional())
        .any_of(["peripheral", "capture"])
        .result("Nothing is saved. Improve the text, whose comments explain the format, and give it to profile_save.")
        .returns(text())
        .read_only();
    let check =
        Operation::new("profile_check", "Checks a profile for mistakes, and tries it on a capture if given one.")
            .arg(text().optional())
            .arg(name_arg().optional())
            .arg(capture())
            .any_of(["text", "name"])
            .result("It fails if any finding does. An untested part needs the peripheral itself.")
            .returns(Arg::new("findings", Kind::Array, "Each with its verdict, the part of the profile, and a detail."))
            .read_only();
    let save = Operation::new("profile_save", "Saves a profile from profile_new as a draft. Its tools appear at once.")
        .arg(text())
        .result("A draft grants nothing: its writes need the grant of raw writes, and its scripts do not run.")
        .returns(Arg::new("devices", Kind::Array, "The ids of the devices that now have its operations."));
    let discard = Operation::new("profile_discard", "Deletes a draft, with all its versions.")
        .arg(name_arg())
        .result("Its tools are gone.")
        .returns(name_arg());
    vec![
        Op::new(new, |it| Box::pin(run_new(it))).with_timeout_arg(),
        Op::new(check, |it| Box::pin(run_check(it))),
        Op::new(save, |it| Box::pin(run_save(it))),
        Op::new(discard, |it| Box::pin(run_discard(it))),
    ]
}

async fn run_new(request: &Request) -> Reply {
    let name = request.call.optional::<String>("name")?;
    check_not_both(request, "peripheral", "capture")?;
    if let Some(recording) = load_recording(request).await? {
        let sighting = recording.capture.device.sighting();
        let text = sketch(name.as_deref(), &sighting, &recording.table, &recorded_values(&recording));
        return Ok(fields! { "text": text });
    }

    let target = request.target().await?;
    let mut connection = target.open().await?;
    let table = connection.table().clone();
    let mut values = read_descriptors(&mut connection).await?;
    for characteristic in table.characteristics().filter(|it| it.properties.readable()).take(MAX_SAMPLES) {
        match connection.read(characteristic.handle).await {
            Ok(value) => _ = values.insert(characteristic.handle, value),
            Err(error) if error.is_refusal() => {}
            // The values are only examples, so the sketch goes without the rest.
            Err(_) => break,
        }
    }
    Ok(fields! { "text": sketch(name.as_deref(), &target.sighting, &table, &values) })
}

/// Returns a value for each characteristic and descriptor that has one: what was read, or else the first notification.
fn recorded_values(recording: &Recording) -> HashMap<bmahs_ble::radio::Handle, Vec<u8>> {
    let mut values = HashMap::new();
    for characteristic in recording.table.characteristics() {
        let descriptors = characteristic.descriptors.iter().map(|descriptor| descriptor.handle);
        for handle in descriptors.chain([characteristic.handle]) {
            if let Some(value) = recording.read_at(handle).ok().or_else(|| recording.notified_at(handle).next()) {
                values.insert(handle, value.to_vec());
            }
        }
    }
    values
}

async fn run_check(request: &Request) -> Reply {
    check_not_both(request, "text", "name")?;
    let profile = match request.call.optional::<String>("name")? {
        Some(name) => find_profile(&*current_profiles(request).await, &name)?.clone(),
        None => Arc::new(parse_text(request).await?),
    };
    let mut result = describe(&profile);
    let findings = match load_recording(request).await? {
        Some(recording) => blocking(move || Ok(authoring::check(&profile, &recording))).await?,
        None => Vec::new(),
    };
    result.extend(fields! { "operation": "profile_check", "findings": findings });
    if let Some(failed) = findings.iter().find(|finding| finding.verdict == Verdict::Fail) {
        let message = format!("The profile does not fit the capture, first at {}: {}.", failed.part, failed.detail);
        blea::put_failure(&mut result, &Problem::new(Reason::AssertionFailed, message));
    }
    Ok(result)
}

async fn run_save(request: &Request) -> Reply {
    let draft = parse_text(request).await?;
    let name = draft.name.clone();
    // The result tells which devices get it, so the radio is waited for. A draft can be saved without one too.
    _ = request.fleet.central.ready().await;
    request.fleet.change_profiles(move |profiles| profiles.save_draft(&draft)).await?;
    let profiles = request.fleet.profiles();
    let mut result = describe_with_devices(request, find_profile(&profiles, &name)?);
    if result["devices"].as_array().is_some_and(Vec::is_empty) {
        let note = "No device has it yet: no rule holds for a peripheral nearby, or the peripheral was forgotten, is a \
                    known sensor, or has an installed profile.";
        result.insert("note".into(), note.into());
    }
    Ok(result)
}

async fn run_discard(request: &Request) -> Reply {
    let name: String = request.call.get("name")?;
    let result = fields! { "name": name };
    request.fleet.change_profiles(move |profiles| profiles.discard_draft(&name)).await?;
    Ok(result)
}

async fn parse_text(request: &Request) -> Result<Profile, Problem> {
    let text: String = request.call.get("text")?;
    blocking(move || Ok(bmahs_ble::profile::parse("text".as_ref(), &text))).await?.map_err(|error| {
        let line = error.line.unwrap_or(1);
        Problem::config(format!("The profile has a mistake at line {line}: {}.", error.message)).with("line", line)
    })
}

async fn load_recording(request: &Request) -> Result<Option<Recording>, Problem> {
    let Some(name) = request.call.optional::<String>("capture")? else { return Ok(None) };
    let path = request.files.existing(Folder::Captures, &name)?;
    let recording = blocking(move || Recording::load(&path, 0.0)).await?;
    check_may_read(request, &recording.capture)?;
    Ok(Some(recording))
}

fn check_not_both(request: &Request, first: &str, second: &str) -> Result<(), Problem> {
    let args = request.call.args();
    if args.contains_key(first) && args.contains_key(second) {
        return Err(Problem::config(format!("Give `{first}` or `{second}`, not both.")));
    }
    Ok(())
}

impl From<DraftError> for Problem {
    fn from(error: DraftError) -> Self {
        let reason = if matches!(error, DraftError::Io(_)) { Reason::UnexpectedError } else { Reason::ConfigError };
        Self::new(reason, sentence(error))
    }
}
