//! Captures and workflows on a live link, and the replay radio.

use std::fs;

use bmahs_ble::radio::sim::Fault;
use bmahs_ble_workbench::{
    evidence::{Files, Recording},
    replay::Replay,
};
use serde_json::json;
use tempfile::TempDir;

use super::*;

const POLICY: &str = "policy: {allow_write: true, confirm_device: 'C2:00:00:00:00:01'}";
const READ_STEP: &str = "{id: read, action: read, characteristic: aa01}";
const WRITE_STEP: &str =
    "{id: write, action: write, characteristic: aa01, value: {hex: '01'}, dangerous: true, requires: [read]}";

struct Desk {
    bench: Bench,
    folder: TempDir,
}

impl Desk {
    async fn new(peripherals: impl IntoIterator<Item = Peripheral>, is_granted: bool) -> Self {
        let folder = TempDir::new().unwrap();
        let files = Files {
            captures: Some(folder.path().join("captures")),
            workflows: Some(folder.path().into()),
            takes_paths: false,
        };
        let mut settings = Settings::default();
        settings.guard.raw.everywhere = is_granted;
        let sim = Sim::default();
        for peripheral in peripherals {
            sim.add(peripheral);
        }
        let bridge = Bridge::on_runtime(Arc::new(sim.clone()), settings, tokio::runtime::Handle::current());
        Self { bench: Bench::start(sim, bridge.with_adapter(Workbench { files })).await, folder }
    }

    /// The run's result, whether it passed or not.
    async fn workflow(&self, action: &str, policy: &str, steps: &[&str]) -> Value {
        let text = format!("name: Test\ndevice: {}\n{policy}\nsteps: [{}]", address(1), steps.join(", "));
        fs::write(self.folder.path().join("test.yaml"), text).unwrap();
        let outcome = self.bench.call("ble", action, json!({"workflow": "test", "full": true})).await;
        outcome.unwrap_or_else(|failure| failure.extra.get("result").unwrap_or_else(|| panic!("{failure:?}")).clone())
    }

    async fn capture(&self, file: &str) -> Result<Value, Failure> {
        self.bench.call("ble", "capture", json!({"peripheral": address(1), "file": file, "seconds": 3})).await
    }

    fn writes(&self) -> usize {
        self.bench.with(1, |it| it.writes.len())
    }
}

#[tokio::test(start_paused = true)]
async fn a_workflow_writes_only_past_every_guard() {
    let (granted, ungranted) = (Desk::new([plug(1)], true).await, Desk::new([plug(1)], false).await);
    let failing = "{id: read, action: read, characteristic: aa01, expect: {equals_hex: ff}, continue_on_failure: true}";
    for (desk, action, policy, first) in [
        (&ungranted, "run", POLICY, READ_STEP),
        (&granted, "verify", POLICY, READ_STEP),
        (&granted, "run", "", READ_STEP),
        (&granted, "run", &POLICY.replace("true", "false"), READ_STEP),
        (&granted, "run", &POLICY.replace(":01", ":02"), READ_STEP),
        (&granted, "run", "policy: {allow_write: true, confirm_device: Plug 1}", READ_STEP),
        (&granted, "run", POLICY, failing),
    ] {
        let result = desk.workflow(action, policy, &[first, WRITE_STEP]).await;
        assert_eq!((&result["steps"][1]["reason"], desk.writes()), (&json!("guard_denied"), 0), "{action} {policy}");
    }
    assert_eq!(granted.workflow("run", POLICY, &[READ_STEP, WRITE_STEP]).await["ok"], true);
    assert_eq!(granted.writes(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_pass_in_the_last_round_lets_no_write_through() {
    let desk = Desk::new([plug(1)], true).await;
    let is_off =
        "{id: read, action: read, characteristic: aa01, expect: {equals_hex: '00'}, continue_on_failure: true}";
    let repeat = format!("{{id: all, action: repeat, times: 3, steps: [{is_off}, {WRITE_STEP}]}}");
    let result = desk.workflow("run", POLICY, &[&repeat]).await;
    assert_eq!((&result["exit_code"], &result["steps"][3]["round"], desk.writes()), (&json!(3), &json!([2]), 1));
    assert_eq!(result["steps"][4]["message"], "its step read[2] failed");
}

#[tokio::test(start_paused = true)]
async fn a_write_in_doubt_is_not_repeated() {
    let desk = Desk::new([plug(1)], true).await;
    desk.bench.with(1, |it| it.fault = Some(Fault::DropAfterWrite));
    let result = desk.workflow("run", POLICY, &[READ_STEP, WRITE_STEP]).await;
    assert_eq!((&result["steps"][1]["details"]["outcome_unknown"], desk.writes()), (&json!(true), 1));
}

#[tokio::test(start_paused = true)]
async fn a_link_that_falls_fails_a_step_unless_the_workflow_reconnects() {
    let restarting = || {
        plug(1).each_second(|it, second| {
            if second == 3 {
                it.drop_link();
            }
        })
    };
    let sleep = "{id: sleep, action: sleep, duration: 6}";
    let desk = Desk::new([restarting()], true).await;
    let result = desk.workflow("run", POLICY, &[READ_STEP, sleep, WRITE_STEP]).await;
    assert_eq!((&result["failed_step"], &result["exit_code"], desk.writes()), (&json!("write"), &json!(6), 0));

    let desk = Desk::new([restarting()], true).await;
    let (again, once_more) = ("{id: again, action: reconnect}", "{id: more, action: reconnect, duration: 1}");
    assert_eq!(desk.workflow("run", POLICY, &[READ_STEP, sleep, again, once_more, WRITE_STEP]).await["ok"], true);
    assert_eq!(desk.bench.with(1, |it| it.links), 3);
}

#[tokio::test(start_paused = true)]
async fn waiting_ends_when_the_value_comes_or_the_time_is_up() {
    for from in ["read", "notification"] {
        let counter = plug(1).each_second(|it, second| it.set(SWITCH, &[second as u8]));
        let desk = Desk::new([counter], false).await;
        let wait = |hex| {
            format!(
                "{{id: w{hex}, action: wait_until, from: {from}, characteristic: aa01, timeout: 8, expect: {{equals_hex: '{hex}'}}}}"
            )
        };
        let result = desk.workflow("verify", "", &[&wait("05"), &wait("ff")]).await;
        assert_eq!((&result["steps"][0]["data"]["hex"], &result["failed_step"]), (&json!("05"), &json!("wff")));
        assert!(result["steps"][1]["message"].as_str().unwrap().starts_with("after 8 s, still expected"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_beacon_is_tested_without_a_link() {
    let warming = thermometer(1).each_second(|it, second| {
        it.sighting.advertisement.service_data.insert(BTHOME, vec![0x40, 0x02, 0, second as u8]);
    });
    let desk = Desk::new([warming], false).await;
    let wait = "{id: warm, action: wait_until, from: advertisement, expect: {values: {temperature: {min: 10}}}}";
    let result = desk.workflow("verify", "", &[wait]).await;
    assert!(result["ok"] == true && result["steps"][0]["decoded"]["temperature"]["value"].as_f64() >= Some(10.0));
    assert_eq!(desk.bench.with(1, |it| it.links), 0);
}

#[tokio::test(start_paused = true)]
async fn over_mcp_a_file_is_a_bare_name_and_is_never_overwritten() {
    let desk = Desk::new([plug(1)], true).await;
    assert_eq!(desk.capture("first").await.unwrap()["output"], "first.blea.jsonl");
    let outside = desk.folder.path().join("outside.blea.jsonl");
    for name in ["first", "first.blea.jsonl", "../outside", "a/b", "a\\b", ".hidden", "", outside.to_str().unwrap()] {
        assert_eq!(desk.capture(name).await.unwrap_err().code.name(), "bad-arg", "{name}");
    }
    let path = desk.folder.path().join("captures/first.blea.jsonl");
    assert!(desk.bench.call("ble", "diff", json!({"before": path, "after": "first"})).await.is_err());
    assert!(desk.bench.call("ble", "verify", json!({"workflow": "../test.yaml"})).await.is_err());
    assert_eq!(desk.bench.call("ble", "files", json!({})).await.unwrap()["captures"], json!(["first.blea.jsonl"]));
    assert_eq!((outside.exists(), desk.writes()), (false, 0));
}

#[tokio::test(start_paused = true)]
async fn a_capture_is_a_device_behind_the_replay_radio() {
    let original = station(1).each_second(|it, second| it.set(TEMPERATURE, &[second as u8, 0]));
    let desk = Desk::new([original.characteristic(SWITCH, READ | WRITE, &[7]).protected()], false).await;
    assert_eq!(desk.capture("station").await.unwrap()["status"], "complete_with_failures");
    let recording = Recording::load(&desk.folder.path().join("captures/station.blea.jsonl"), 1.0).unwrap();
    let recorded: Vec<_> = recording.capture.notifications.iter().map(|note| json!(hex::encode(&note.value))).collect();
    assert!(recorded.len() >= 2);
    let refusal = recording.capture.reads[1].outcome.clone().unwrap_err().to_string();

    let mut settings = Settings::default();
    settings.guard.raw.everywhere = true;
    let bridge = Bridge::on_runtime(Arc::new(Replay::new(recording)), settings, tokio::runtime::Handle::current());
    let replay = Bench::start(Sim::default(), bridge.with_adapter(Workbench::default())).await;
    assert_eq!(replay.read(1).await.unwrap()["readings"]["temperature"]["unit"], "°C");
    let on = |characteristic| json!({"peripheral": "Station 1", "characteristic": characteristic});
    let heard = replay.call("ble", "subscribe", on("2a6e")).await.unwrap();
    assert_eq!(
        heard["notifications"].as_array().unwrap().iter().map(|it| it["data"]["hex"].clone()).collect::<Vec<_>>(),
        recorded
    );
    assert_eq!(replay.call("ble", "read", on("aa01")).await.unwrap_err().message, refusal);
    let write = json!({"peripheral": "Station 1", "characteristic": "aa01", "hex": "01"});
    assert_eq!(replay.call("ble", "write", write).await.unwrap_err().code.name(), "denied");
}

#[tokio::test(start_paused = true)]
async fn a_capture_knows_a_value_that_needs_pairing_without_a_second_link() {
    let shy = plug(1).characteristic(uuid16(0xaa03), READ, &[7]).protected().each_second(|it, _| {
        if it.links > 0 && !it.is_connected() {
            it.fault = Some(Fault::Away);
        }
    });
    let desk = Desk::new([shy], false).await;
    let args = json!({"peripheral": address(1), "file": "shy", "seconds": 0, "timeout": 2});
    desk.bench.call("ble", "capture", args).await.unwrap();
    let recording = Recording::load(&desk.folder.path().join("captures/shy.blea.jsonl"), 0.0).unwrap();
    assert_eq!(recording.capture.reads[1].outcome.as_ref().unwrap_err().reason(), "permission_denied");
}

#[tokio::test(start_paused = true)]
async fn a_read_does_not_hide_a_link_that_died_in_silence() {
    let dying = plug(1).each_second(|it, second| {
        it.fault = (second >= 3 && it.links == 1 && it.is_connected()).then_some(Fault::Mute);
    });
    let steps =
        [READ_STEP, "{id: sleep, action: sleep, duration: 6}", "{id: last, action: read, characteristic: aa01}"];
    let result = Desk::new([dying], false).await.workflow("verify", "", &steps).await;
    assert_eq!((&result["failed_step"], &result["exit_code"]), (&json!("last"), &json!(6)), "{result}");
}

#[tokio::test(start_paused = true)]
async fn redaction_hides_the_peripheral_and_not_which_of_two_characteristics_is_meant() {
    let desk = Desk::new([plug(1).characteristic(SWITCH, READ, &[])], false).await;
    let args = json!({"peripheral": "Plug 1", "file": "twins", "seconds": 0, "redact_identifiers": true});
    desk.bench.call("ble", "capture", args).await.unwrap();
    let text = fs::read_to_string(desk.folder.path().join("captures/twins.blea.jsonl")).unwrap();
    assert!(text.contains(r#""selector":"aa01#2""#) && text.contains(r#""selector":"id:redacted:device-1""#), "{text}");
}
