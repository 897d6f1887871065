//! A profile's file. Its scripts are compiled, and not run.

use bmahs_ble::profile::Profiles;
use bmahs_ble_decode::{Advertisement, profile::Command};
use bmahs_ble_workbench::authoring;
use bmahs_protocol::{Arg, Fields, Hello, Kind};
use serde_json::Value;

use crate::samples::{self, RECORDING};

pub fn run(input: &[u8]) -> bool {
    let Ok(text) = str::from_utf8(input) else { return false };
    let parse = |text| bmahs_ble::profile::parse("profile.md".as_ref(), text);
    let profile = match parse(text) {
        Ok(profile) => profile,
        Err(error) => {
            assert!(error.line.is_some_and(|line| (1..=text.split(['\n', '\r']).count() as u64).contains(&line)));
            return false;
        }
    };
    if let Some(saved) = samples::from_windows(text) {
        assert_eq!(parse(&saved).unwrap().text(), profile.text());
    }
    let operations = profile.commands.iter().map(|command| command.operation.clone());
    let line = Hello::new("a", &profile.kind, &profile.name, "").operations(operations).to_line(Fields::new());
    assert_eq!(Hello::parse(line.as_bytes()).unwrap().operations.len(), profile.commands.len());
    for command in &profile.commands {
        check(command);
    }

    let data = input[input.len().saturating_sub(24)..].to_vec();
    for field in profile.reading_fields() {
        let _ = field.decode(&data);
    }
    let sent = Advertisement { manufacturer_data: [(0x0969, data)].into(), ..Advertisement::default() };
    assert!(profile.decode(&sent).len() <= profile.advertised_fields().count());
    assert!(!authoring::check(&profile, &RECORDING).is_empty());
    true
}

/// Checks that at either end of every range, an operation makes writes that Bluetooth can carry, or refuses.
fn check(command: &Command) {
    let ends: [fn(&Arg) -> Option<Value>; 2] =
        [|arg| arg.min.clone().map(Value::from), |arg| arg.max.clone().map(Value::from)];
    for end in ends {
        let other = |arg: &Arg| if arg.kind == Kind::Bool { true.into() } else { "01".into() };
        let value = |arg: &Arg| arg.choices.first().cloned().or(end(arg)).or(Some(other(arg)));
        let Ok(call) = command.operation.bind(&command.operation.fill(value)) else { continue };
        let writes = command.encode(&call).unwrap_or_default();
        assert!(writes.iter().all(|write| (1..=512).contains(&write.len())));
        assert!(!command.operation.read_only || command.is_query || (writes.is_empty() && command.script.is_none()));
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let mut seeds = samples::examples(include_str!("../../docs/ble-profiles.md"), "markdown");
    seeds.extend(Profiles::default().iter().map(|shipped| shipped.text().into()));
    seeds.push(include_bytes!("../../tests/rig/plug.md").into());
    seeds.push(
        b"---\nkind: ble-protocol\nname: Spec\ndevice_name_contains: [Heart, 7]\nservice_uuids: 180d\n---\n".into(),
    );
    seeds
}
