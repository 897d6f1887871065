//! A door sensor that speaks only of changes, across restarts and stalls of the gateway.

use std::{
    fs,
    path::Path,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use bmahs_device::{Context, Device, Progress, async_trait};
use bmahs_gateway::{
    Gateway,
    batch::BatchStep,
    config::{Config, LiveConfig},
    owner::Owner,
    rules::{NewRule, Role, Rules},
    session::SessionOptions,
};
use bmahs_protocol::{Call, Hello, Operation, Outcome, fields};
use bmahs_source::{
    Hosted, Listing, LocalDevice, Provider, ReportedValue, Roster, ValueReport, ValueSink, clock::Time,
};
use tokio::time::sleep;

use super::truth::{MINUTE, SharedTruth};

#[derive(Default)]
struct Door {
    sink: OnceLock<Arc<dyn ValueSink>>,
    chimes: AtomicUsize,
}

struct Hall(Arc<Door>);

#[tokio::test(start_paused = true)]
async fn its_first_opening_after_a_restart_runs_the_rule_and_a_repeat_of_the_last_does_not() {
    let state = tempfile::tempdir().unwrap();
    let truth = SharedTruth::new();
    // Each is what the door says while one gateway runs, and how often the rule then runs.
    let cases: [(&[bool], usize); 3] = [(&[true, true], 1), (&[true, false], 0), (&[true], 1)];
    for (number, (reports, runs)) in cases.into_iter().enumerate() {
        let door = Arc::new(Door::default());
        let gateway = start_gateway(state.path(), &truth, &door);
        // What a source has saved of a sensor may be out of date.
        door.report(false, Time::from(0));
        if number == 0 {
            add_rule(&gateway).await;
        }
        for is_open in reports {
            sleep(Duration::from_secs(1)).await;
            door.report(*is_open, Time::now());
        }
        sleep(Duration::from_secs(1)).await;
        gateway.stop().await;
        assert_eq!(door.chimes.load(Relaxed), runs, "gateway {number}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_opening_is_not_acted_on_again_after_a_kill_before_the_rule_was_saved() {
    let state = tempfile::tempdir().unwrap();
    let truth = SharedTruth::new();
    let door = Arc::new(Door::default());
    let gateway = start_gateway(state.path(), &truth, &door);
    door.report(false, Time::now());
    add_rule(&gateway).await;
    sleep(Duration::from_secs(1)).await;
    let mut files = fs::read_dir(state.path().join("rules")).unwrap().map(|entry| entry.unwrap().path());
    let file = files.find(|file| file.extension() == Some("json".as_ref())).unwrap();
    let before_the_run = fs::read(&file).unwrap();
    door.report(true, Time::now());
    sleep(Duration::from_secs(1)).await;
    gateway.stop().await;
    assert_eq!(door.chimes.load(Relaxed), 1);
    fs::write(&file, before_the_run).unwrap();

    let door = Arc::new(Door::default());
    let _gateway = start_gateway(state.path(), &truth, &door);
    sleep(Duration::from_secs(1)).await;
    for (is_open, runs) in [(true, 0), (false, 0), (true, 1)] {
        door.report(is_open, Time::now());
        sleep(Duration::from_secs(1)).await;
        assert_eq!(door.chimes.load(Relaxed), runs);
    }
}

#[tokio::test(start_paused = true)]
async fn a_report_that_has_waited_out_a_long_stall_is_missed() {
    let state = tempfile::tempdir().unwrap();
    let truth = SharedTruth::new();
    let door = Arc::new(Door::default());
    let gateway = start_gateway(state.path(), &truth, &door);
    door.report(false, Time::now());
    add_rule(&gateway).await;
    for (stall, runs) in [(6 * MINUTE, 0), (0, 1), (MINUTE, 2)] {
        truth.lock().skipped += stall;
        door.report(true, Time::now());
        sleep(Duration::from_secs(3)).await;
        door.report(false, Time::now());
        assert_eq!(door.chimes.load(Relaxed), runs, "after {stall} ms");
    }
    assert!(problems(&gateway).await[0].contains("missed"));
}

#[tokio::test(start_paused = true)]
async fn a_trigger_whose_device_is_not_found_becomes_a_problem() {
    let state = tempfile::tempdir().unwrap();
    let truth = SharedTruth::new();
    let door = Arc::new(Door::default());
    let gateway = start_gateway(state.path(), &truth, &door);
    door.report(false, Time::now());
    add_rule(&gateway).await;
    sleep(Duration::from_secs(130)).await;
    assert!(problems(&gateway).await.is_empty());
    gateway.stop().await;

    let config = Config { audit: false, ..Config::confined(state.path()) };
    let without_door = Gateway::start(config, LiveConfig::default(), Vec::new());
    Rules::start(&without_door, truth.rules_options(Role::Lasting)).unwrap();
    sleep(Duration::from_secs(130)).await;
    assert!(problems(&without_door).await[0].contains("could not watch door"));
}

async fn problems(gateway: &Arc<Gateway>) -> Vec<String> {
    let session = Owner::new(gateway, "ann", SessionOptions::default()).session;
    Rules::of(gateway).unwrap().problems(&session).await
}

fn start_gateway(state_dir: &Path, truth: &SharedTruth, door: &Arc<Door>) -> Arc<Gateway> {
    let config = Config { audit: false, ..Config::confined(state_dir) };
    let gateway = Gateway::start(config, LiveConfig::default(), vec![Arc::new(Hall(door.clone()))]);

    Rules::start(&gateway, truth.rules_options(Role::Lasting)).unwrap();
    gateway
}

async fn add_rule(gateway: &Arc<Gateway>) {
    let session = Owner::new(gateway, "ann", SessionOptions::default()).session;
    let chime = BatchStep { device: "door".into(), action: "chime".into(), args: fields! {} };
    let when = fields! { "device": "door", "reading": "open", "equals": true };
    let new = NewRule { name: "visitor".into(), when, calls: vec![chime] };
    Rules::of(gateway).unwrap().add(&session, new, &session.context(Progress::default())).await.unwrap();
}

impl Door {
    fn report(&self, is_open: bool, measured: Time) {
        let is_doubtful = measured.is_restored();
        let value = ReportedValue { name: "open", unit: "", value: &is_open.into(), measured, is_doubtful };
        let lifetime = Some(Duration::from_secs(24 * 3600));
        self.sink.get().unwrap().report(&ValueReport { values: vec![value], lifetime, announces_changes: true });
    }
}

impl Provider for Hall {
    fn start(&self, roster: Arc<dyn Roster>) {
        roster.add(Hosted::new(self.0.clone()), Listing::default());
    }
}

#[async_trait]
impl Device for Door {
    fn hello(&self) -> Hello {
        Hello::new("door", "contact_sensor", "Door", "Sleeps.").operations([Operation::new("chime", "Is counted.")])
    }

    async fn call(&self, _: Call, _: Context) -> Outcome {
        self.chimes.fetch_add(1, Relaxed);
        Ok(fields! {})
    }
}

impl LocalDevice for Door {
    fn report_values_to(&self, sink: Arc<dyn ValueSink>) {
        self.sink.get_or_init(|| sink);
    }
}
