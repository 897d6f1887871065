use bmahs_ble::{
    PeripheralSettings,
    profile::{ProfilePaths, Profiles},
};

use super::*;

fn parse(text: &str) -> Result<Profile, String> {
    bmahs_ble::profile::parse(Path::new("plug.md"), text).map_err(|error| error.to_string())
}

#[test]
fn a_folder_gives_its_profiles_and_refuses_two_of_one_name() {
    let folder = tempfile::tempdir().unwrap();
    let write = |name, text: &str| std::fs::write(folder.path().join(name), text).unwrap();
    let load = || Profiles::load(ProfilePaths { named: vec![folder.path().into()], ..ProfilePaths::default() });
    write("Plug.MD", PLUG);
    write("uart.md", &PLUG.replace("name: Plug", "name: nordic uart"));
    for name in ["README.md", "._Plug.md", "notes.txt"] {
        write(name, "not a profile");
    }
    let profiles = load().unwrap();
    let names: Vec<_> = profiles.iter().map(|profile| &*profile.name).collect();
    assert_eq!(names[..2], ["Plug", "nordic uart"]);
    assert!(names.contains(&"SwitchBot Bot") && !names.contains(&"Nordic UART"));

    write("copy.md", PLUG);
    let error = load().unwrap_err().to_string();
    assert!(error.contains("copy.md") && error.contains("Plug.MD"), "{error}");
}

#[test]
fn every_profile_in_the_manual_loads() {
    let manual = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/ble-profiles.md")).unwrap();
    let examples: Vec<_> = manual.split("```markdown").skip(1).map(|rest| rest.split("```").next().unwrap()).collect();
    assert!(!examples.is_empty());
    for example in examples {
        parse(example).unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn the_operator_can_give_a_profile_to_a_peripheral_that_no_rule_matches() {
    let shy = Peripheral::new(address(1), "").service(uuid16(0xaa00)).characteristic(SWITCH, READ | WRITE, &[1]);
    let mut settings = granting(&[]);
    settings.peripherals.insert(address(1), PeripheralSettings { profile: Some("plug".into()), ..Default::default() });
    let bench = Bench::new([shy], settings).await;
    assert_eq!(bench.actions(1), ["read", "watch", "history", "switch", "run_for"]);
    assert_eq!(bench.read(1).await.unwrap()["readings"]["on"]["value"], true);
}

#[tokio::test]
async fn a_stored_peripheral_keeps_its_profile_only_while_the_rules_still_match() {
    let folder = tempfile::tempdir().unwrap();
    let start = async |rule: &str, peripherals: Vec<Peripheral>| {
        let profiles = [parse(&PLUG.replace("service: aa00", rule)).unwrap()].into_iter().collect();
        let store = Some(folder.path().join("ble.sqlite"));
        Bench::new(peripherals, Settings { profiles, store, ..Settings::default() }).await
    };
    let broad = "service_data: aa00";
    start(broad, vec![plug(1).service_data(uuid16(0xaa00), &[7])]).await.bridge.stop().await;
    assert!(start(broad, vec![]).await.actions(1).contains(&"switch".into()));
    assert!(start("service_data: aa00, starts_with: '08'", vec![]).await.ids().is_empty());
}

#[test]
fn a_profile_with_the_wrong_ending_is_named_and_stops_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let paths = ProfilePaths { usual: Some(folder.path().into()), ..ProfilePaths::default() };
    let empty = Profiles::load(paths.clone()).unwrap();
    for name in ["plug.md.txt", "plug.md.bak", "README.txt"] {
        std::fs::write(folder.path().join(name), PLUG).unwrap();
    }
    assert!(empty.is_stale());
    let profiles = Profiles::load(paths).unwrap();
    assert!(profiles.named("Plug").is_none() && !profiles.is_stale());
    let [warning] = &profiles.misnamed[..] else { panic!("{:?}", profiles.misnamed) };
    assert!(warning.to_string().contains("plug.md.txt: not read as a profile"), "{warning}");
}
