//! The history of peripherals, which a gateway keeps.

use std::fs;

use bmahs_ble::radio::sim::{Adapter, Fault};
use bmahs_device::Progress;
use bmahs_gateway::{
    Gateway,
    config::{Config, LiveConfig},
    history::{Cause, Export, Kind, Query, Timing},
    owner::Owner,
    session::{CallArgs, CallTarget, Intent, Session, SessionOptions},
};
use serde_json::json;
use tempfile::{TempDir, tempdir};

use super::*;

/// The first release wrote this in 75 seconds with the simulated house, whose door opened once.
const RELEASED: &[u8] = include_bytes!("../data/ble-format-1-history.sqlite");

/// A gateway with a bridge on the simulated radio.
struct Home {
    sim: Sim,
    session: Arc<Session>,
}

impl Home {
    async fn start(state: &TempDir, peripherals: impl IntoIterator<Item = Peripheral>) -> Self {
        let sim = Sim::default();
        for peripheral in peripherals {
            sim.add(peripheral);
        }
        let settings = Settings { store: Some(state.path().join("ble.sqlite")), ..Settings::default() };
        let bridge = Bridge::on_runtime(Arc::new(sim.clone()), settings, tokio::runtime::Handle::current());
        let bridge = Arc::new(bridge.with_adapter(Workbench::default()));
        let gateway = Gateway::start(Config::confined(state.path()), LiveConfig::default(), vec![bridge.clone()]);
        bridge.ready().await;
        Self { sim, session: Owner::new(&gateway, "ann", SessionOptions::default()).session }
    }

    async fn call_as(&self, is_operator: bool, device: &str, action: &str, args: Value) -> Result<Value, Failure> {
        let mut context = self.session.context(Progress::default());
        context.scope_mut().is_operator = is_operator;
        let args = CallArgs::Json(args.as_object().unwrap());
        self.session
            .call(CallTarget::Named(device), action, args, Intent::Any, &context)
            .await
            .outcome
            .map(Value::Object)
    }

    async fn call(&self, device: &str, action: &str, args: Value) -> Value {
        self.call_as(false, device, action, args).await.unwrap()
    }

    async fn history(&self, number: u16, args: Value) -> Value {
        self.call(&id(number), "history", args).await
    }

    async fn export(&self, device: &str) -> Export {
        let query = Query { devices: vec![DeviceId::from_name(device)], span: 0..i64::MAX, reading: None };
        self.session.gateway.directory.history.export(query).await.unwrap().0
    }

    async fn stop(self) {
        self.session.gateway.stop().await;
    }
}

fn figures(reading: &Value) -> [f64; 3] {
    ["min", "mean", "max"].map(|key| reading[key].as_f64().unwrap_or_else(|| panic!("no {key} in {reading}")))
}

/// Returns a packet of a door that speaks only when it moves.
fn door(number: u16, is_open: bool) -> Sighting {
    bthome(number, &[0x44, 0x1a, is_open.into()])
}

/// Advertises 10 °C.
fn cold_thermometer() -> Peripheral {
    thermometer(1).service_data(BTHOME, &[0x40, 0x02, 0xe8, 0x03])
}

#[tokio::test(start_paused = true)]
async fn a_mean_is_over_time_and_not_over_packets() {
    let state = tempdir().unwrap();
    let home = Home::start(&state, []).await;
    pass(1).await;
    home.sim.advertise(door(1, false));
    pass(2700).await;
    for _ in 0..100 {
        home.sim.advertise(door(1, true));
    }
    pass(900).await;
    let result = home.history(1, json!({})).await;
    let [min, mean, max] = figures(&result["readings"]["door"]);
    assert!((min, max) == (0.0, 1.0) && (mean - 0.25).abs() < 0.011, "{mean}");
    assert_eq!(result["readings"]["door"]["means"], "1 is open, 0 is closed");
    assert_eq!(home.call(&id(1), "read", json!({})).await["readings"]["door"]["means"], "open");
}

#[tokio::test(start_paused = true)]
async fn nothing_is_recorded_of_a_silent_sensor_or_while_the_radio_is_down() {
    let state = tempdir().unwrap();
    let home = Home::start(&state, [thermometer(1)]).await;
    home.sim.advertise(door(2, true));
    pass(60).await;
    home.sim.with(address(1), |it| it.fault = Some(Fault::Away));
    pass(3600).await;
    let recent = async |number| home.history(number, json!({"since": "30m"})).await;
    assert!(recent(1).await["note"].as_str().unwrap().starts_with("Nothing was recorded"));
    assert_eq!(figures(&recent(2).await["readings"]["door"]), [1.0; 3]);
    assert_eq!(figures(&home.history(1, json!({})).await["readings"]["temperature"]), [25.06; 3]);

    // The door may have closed unheard.
    home.sim.set_adapter(Adapter::Off);
    pass(60).await;
    home.sim.set_adapter(Adapter::On);
    pass(3600).await;
    assert_eq!(recent(2).await["readings"], json!({}));
}

#[tokio::test(start_paused = true)]
async fn a_change_has_an_exact_time_only_if_the_radio_was_up_throughout() {
    let state = tempdir().unwrap();
    let home = Home::start(&state, []).await;
    for is_open in [false, true] {
        pass(600).await;
        home.sim.advertise(door(1, is_open));
    }
    pass(1).await;
    home.sim.set_adapter(Adapter::Off);
    pass(60).await;
    home.sim.set_adapter(Adapter::On);
    pass(60).await;
    home.sim.advertise(door(1, false));
    pass(1).await;

    let entries: Vec<_> = home.export(&id(1)).await.entries.into_iter().map(|stored| stored.entry).collect();
    let timings: Vec<_> = entries.iter().map(|entry| (&*entry.value, entry.timing)).collect();
    assert_eq!(
        timings,
        [("false", Timing::FirstSeen), ("true", Timing::Exact), ("false", Timing::After(entries[1].at))]
    );
    assert!(entries.iter().all(|entry| entry.cause == Cause::Device));
}

#[tokio::test]
async fn history_outlives_the_process_and_joins_what_is_not_saved_yet() {
    let state = tempdir().unwrap();
    let first = Home::start(&state, [thermometer(1)]).await;
    first.call(&id(1), "read", json!({})).await;
    first.stop().await;
    let second = Home::start(&state, [cold_thermometer()]).await;
    second.call("ble", "scan", json!({"seconds": 0.1})).await;
    let result = second.history(1, json!({"since": "1h", "reading": "Temperature"})).await;
    let [min, _, max] = figures(&result["readings"]["temperature"]);
    assert_eq!((min, max, &result["readings"]["temperature"]["unit"]), (10.0, 25.06, &json!("°C")));
    assert_eq!(result["columns"], json!(["start", "min", "mean", "max"]));
}

#[tokio::test(start_paused = true)]
async fn a_passer_by_leaves_nothing_on_disk() {
    let state = tempdir().unwrap();
    let home = Home::start(&state, [thermometer(1)]).await;
    pass(400).await;
    assert_eq!(home.export(&id(1)).await.series.len(), 1);
    home.stop().await;
    assert!(!state.path().join("history.sqlite").exists());
}

#[tokio::test(start_paused = true)]
async fn a_question_that_cannot_be_answered_says_why() {
    let state = tempdir().unwrap();
    let home = Home::start(&state, [thermometer(1)]).await;
    let questions = [
        (json!({"since": "a while ago"}), "such as 12h"),
        (json!({"since": "1h", "until": "2h"}), "before `until`"),
        (json!({"since": "3000-01-01"}), "in the past"),
        (json!({"reading": "warmth"}), "No reading of that name"),
        (json!({"points": 201}), "200"),
    ];
    for (args, words) in questions {
        let failure = home.call_as(false, &id(1), "history", args).await.unwrap_err();
        assert!(failure.code.name() == "bad-arg" && failure.message.contains(words), "{failure:?}");
    }
}

#[tokio::test]
async fn an_agents_forgetting_keeps_the_history_and_the_operators_erases_it() {
    let state = tempdir().unwrap();
    let peripheral = json!({"peripheral": id(1)});
    let first = Home::start(&state, [thermometer(1)]).await;
    first.call("ble", "scan", json!({"seconds": 0.1})).await;
    first.call("ble", "forget", peripheral.clone()).await;
    first.stop().await;

    let second = Home::start(&state, [cold_thermometer()]).await;
    second.call("ble", "add", peripheral.clone()).await;
    assert_eq!(second.history(1, json!({})).await["readings"]["temperature"]["max"], 25.06);
    second.call_as(true, "ble", "forget", peripheral).await.unwrap();
    second.stop().await;

    let export = Home::start(&state, []).await.export(&id(1)).await;
    assert!(export.series.is_empty() && export.entries.is_empty(), "{export:?}");
}

#[tokio::test(start_paused = true)]
async fn a_press_is_on_the_timeline() {
    let state = tempdir().unwrap();
    let home = Home::start(&state, []).await;
    pass(1).await;
    home.sim.advertise(bthome(1, &[0x44, 0x3a, 1]));
    pass(1).await;
    let [press] = &home.export(&id(1)).await.entries[..] else { panic!("there is not exactly one entry") };
    assert_eq!(
        (press.topic.kind, &*press.topic.name, &*press.entry.value),
        (Kind::Event, "button", r#"{"what":"press"}"#)
    );
}

/// Returns each period in a store of the first release, in the words of [`moved_periods`].
fn old_periods(file: &Path) -> Vec<String> {
    let db = rusqlite::Connection::open(file).unwrap();
    let select =
        "SELECT address, name, unit, width, start, min, mean, max, weight FROM history JOIN series ON series = id";
    let mut select = db.prepare(select).unwrap();
    let rows = select.query_map([], |row| {
        let (address, name, unit, width, start, min, mean, max, weight): (
            String,
            String,
            String,
            i64,
            i64,
            f64,
            f64,
            f64,
            i64,
        ) = row.try_into()?;
        let device = address.parse::<Address>().unwrap().device_id();
        Ok(format!("{device} {name} {unit} {width} {start} {min} {mean} {max} {weight}"))
    });
    let mut periods: Vec<_> = rows.unwrap().map(Result::unwrap).collect();
    periods.sort();
    periods
}

async fn moved_periods(home: &Home) -> Vec<String> {
    let mut moved = Vec::new();
    for device in home.session.gateway.directory.history.devices().await.unwrap().keys() {
        for (_, series, periods) in home.export(device).await.series {
            assert_eq!(series.is_state, series.name == "door");
            for period in periods {
                let bmahs_source::history::Summary { min, mean, max, weight } = period.summary;
                let (name, unit) = (&series.name, &series.unit);
                moved.push(format!(
                    "{device} {name} {unit} {} {} {min} {mean} {max} {weight}",
                    period.width, period.start
                ));
            }
        }
    }
    moved.sort();
    moved
}

#[tokio::test]
async fn the_history_of_the_first_release_moves_whole_and_once() {
    let mut headless = RELEASED.to_vec();
    headless[..4096].fill(0);
    for bytes in [RELEASED, &headless] {
        let state = tempdir().unwrap();
        let old_file = state.path().join("ble.sqlite");
        fs::write(&old_file, RELEASED).unwrap();
        let expected = old_periods(&old_file);
        assert!(expected.iter().any(|period| period.contains(" door ")), "{expected:?}");

        // The second round is as if the first had died before it emptied the old tables.
        for _ in 0..2 {
            fs::write(&old_file, bytes).unwrap();
            let home = Home::start(&state, []).await;
            assert_eq!(moved_periods(&home).await, expected);
            let devices = home.session.gateway.directory.history.devices().await.unwrap();
            assert_eq!(devices["ble-c2de00000002"].name(), "Back door");
            home.stop().await;
            assert_eq!(old_periods(&old_file), Vec::<String>::new());
        }
    }
}
