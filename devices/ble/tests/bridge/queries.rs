//! Operations that write, and that their profile declares to be reads.

use bmahs_ble::{
    PeripheralSettings,
    profile::{ProfilePaths, Profiles},
};
use bmahs_device::{Grants, fields, protocol::Code};
use serde_json::json;

use super::*;

const COMMAND: Uuid = uuid16(0xfff2);
const REPLY: Uuid = uuid16(0xfff3);
const QUERY: u8 = 0xa0;
const HUMIDIFIER: &str = "---
kind: ble-protocol
name: Humidifier
match: [{ service: fff0 }]
operations:
  - name: status
    description: Asks for its state.
    read_only: true
    steps:
      - { write: fff2, value: a0 }
      - { receive: fff3, timeout: 1, keep: true, fields: [{ name: level, type: u8 }] }
  - name: set
    description: Sets the level.
    args: [{ name: level, type: u8, description: The level. }]
    steps: [{ write: fff2, value: 'a1 {level}' }]
---
";

/// It answers a query with the level that was last set, or 3. At level 0 it does not answer.
fn humidifier() -> Peripheral {
    let level = Mutex::new(3);
    Peripheral::new(address(1), "Humidifier")
        .advertised_service(uuid16(0xfff0))
        .characteristic(COMMAND, WRITE, &[])
        .characteristic(REPLY, NOTIFY, &[])
        .on_write(move |this, _, bytes| {
            let mut level = level.lock();
            match bytes {
                [QUERY] if *level != 0 => this.set(REPLY, &[*level]),
                [0xa1, new] => *level = *new,
                _ => {}
            }
            Ok(())
        })
}

fn installed(text: &str) -> Settings {
    let profiles = [bmahs_ble::profile::parse(Path::new("humidifier.md"), text).unwrap()].into_iter().collect();
    Settings { profiles, ..Settings::default() }
}

fn queries(bench: &Bench) -> usize {
    bench.with(1, |it| it.writes.iter().filter(|(_, bytes)| *bytes == [QUERY]).count())
}

#[tokio::test(start_paused = true)]
async fn an_installed_query_is_a_read_and_needs_no_grant() {
    let bench = Bench::new([humidifier()], installed(HUMIDIFIER)).await;
    assert_eq!(bench.read(1).await.unwrap()["readings"]["level"]["value"], 3);
    let hello = bench.host(&id(1)).hello();
    assert!(hello.operations.iter().any(|operation| operation.name == "status" && operation.read_only));
    assert!(bench.actions(1).contains(&"history".into()));

    let context = Context { grants: Grants::Network, ..Context::new("anyone", Duration::from_secs(30)) };
    let status = bench.host(&id(1)).call("status", &fields! {}, None, context).await.outcome.unwrap();
    assert_eq!(Value::from(status), json!({"readings": {"level": {"value": 3}}}));
    assert_eq!(bench.call(&id(1), "set", json!({"level": 1})).await.unwrap_err().code, Code::Denied);
    assert_eq!(bench.with(1, |it| it.writes.len()), 2);
}

#[tokio::test(start_paused = true)]
async fn a_script_can_be_a_query() {
    let steps = &HUMIDIFIER[HUMIDIFIER.find("    steps:").unwrap()..HUMIDIFIER.find("  - name: set").unwrap()];
    let script = "    writes: [fff2]
    receives: [fff3]
    script: keep('level', exchange('fff2', unhex('a0'), 'fff3'):byte())
";
    let bench = Bench::new([humidifier()], installed(&HUMIDIFIER.replace(steps, script))).await;
    assert_eq!(bench.read(1).await.unwrap()["readings"]["level"]["value"], 3);
}

#[tokio::test(start_paused = true)]
async fn a_query_is_polled_and_asked_again_after_a_control() {
    let mut settings = installed(HUMIDIFIER);
    settings.guard.writes.grant(address(1), Grant::Whole);
    let polled = PeripheralSettings { read_every: Some(Duration::from_secs(60)), ..Default::default() };
    settings.peripherals.insert(address(1), polled);
    let bench = Bench::new([humidifier()], settings).await;
    pass(100).await;
    assert_eq!(bench.read(1).await.unwrap()["readings"]["level"]["value"], 3);
    assert_eq!(queries(&bench), 2);

    bench.call(&id(1), "set", json!({"level": 7})).await.unwrap();
    assert_eq!(bench.read(1).await.unwrap()["readings"]["level"]["value"], 7);

    // Silence after a query leaves nothing in doubt.
    bench.call(&id(1), "set", json!({"level": 0})).await.unwrap();
    assert_eq!(bench.call(&id(1), "status", json!({})).await.unwrap_err().code, Code::Offline);
    assert_eq!(bench.read(1).await.unwrap_err().code, Code::Offline);
}

#[tokio::test(start_paused = true)]
async fn a_ban_on_writes_stops_a_query_too() {
    let mut settings = installed(HUMIDIFIER);
    settings.guard.writes.grant(address(1), Grant::Only(Vec::new()));
    let bench = Bench::new([humidifier()], settings).await;
    for action in ["read", "status"] {
        assert_eq!(bench.call(&id(1), action, json!({})).await.unwrap_err().code, Code::Denied);
    }
    assert_eq!(queries(&bench), 0);
}

#[tokio::test]
async fn a_drafts_query_never_counts() {
    let folder = tempfile::tempdir().unwrap();
    let paths = ProfilePaths { drafts: Some(folder.path().into()), ..ProfilePaths::default() };
    let settings = Settings { profiles: Profiles::load(paths).unwrap(), ..Settings::default() };
    let bench = Bench::new([humidifier()], settings).await;
    bench.call("ble", "scan", json!({"seconds": 0.1})).await.unwrap();
    bench.call("ble", "profile_save", json!({"text": HUMIDIFIER})).await.unwrap();
    assert_eq!(bench.actions(1), ["status", "set"]);
    let hello = bench.host(&id(1)).hello();
    assert!(hello.operations.iter().any(|operation| operation.name == "status" && !operation.read_only));
    assert_eq!(bench.call(&id(1), "status", json!({})).await.unwrap_err().code, Code::Denied);
    assert_eq!(queries(&bench), 0);
}

#[test]
fn a_query_cannot_carry_the_callers_own_bytes() {
    let free = HUMIDIFIER
        .replace("type: u8, description: The level. }]", "type: hex, description: Bytes. }]\n    read_only: true");
    let error = bmahs_ble::profile::parse(Path::new("humidifier.md"), &free).unwrap_err();
    assert!(error.message.contains("cannot take free"), "{error}");
}
