use bmahs_ble::radio::sim::{Adapter, Fault};
use serde_json::json;

use super::*;

async fn history(bench: &Bench, args: Value) -> Value {
    bench.call(&id(1), "history", args).await.unwrap()
}

fn figures(reading: &Value) -> [f64; 3] {
    ["min", "mean", "max"].map(|key| reading[key].as_f64().unwrap_or_else(|| panic!("no {key} in {reading}")))
}

#[tokio::test(start_paused = true)]
async fn a_mean_is_over_time_and_not_over_packets() {
    // A door that speaks only when it moves, and repeats itself a hundred times as it opens.
    let (bench, door) = (Bench::new([], Settings::default()).await, |open| bthome(1, &[0x44, 0x1a, open]));
    pass(1).await;
    bench.sim.advertise(door(0));
    pass(2700).await;
    for _ in 0..100 {
        bench.sim.advertise(door(1));
    }
    pass(900).await;
    let [min, mean, max] = figures(&history(&bench, json!({})).await["readings"]["door"]);
    assert!((min, max) == (0.0, 1.0) && (mean - 0.25).abs() < 0.011, "{mean}");
}

#[tokio::test(start_paused = true)]
async fn nothing_is_recorded_of_a_silent_sensor_or_while_the_radio_is_down() {
    let bench = Bench::new([thermometer(1)], Settings::default()).await;
    bench.sim.advertise(bthome(2, &[0x44, 0x1a, 1]));
    pass(60).await;
    bench.with(1, |it| it.fault = Some(Fault::Away));
    pass(3600).await;
    let recent = async |number| bench.call(&id(number), "history", json!({"since": "30m"})).await.unwrap();
    assert!(recent(1).await["note"].as_str().unwrap().starts_with("Nothing was recorded"));
    assert_eq!(figures(&recent(2).await["readings"]["door"]), [1.0; 3]);
    assert_eq!(figures(&history(&bench, json!({})).await["readings"]["temperature"]), [25.06; 3]);

    // The door may have closed unheard.
    bench.sim.set_adapter(Adapter::Off);
    pass(60).await;
    bench.sim.set_adapter(Adapter::On);
    pass(3600).await;
    assert_eq!(recent(2).await["readings"], json!({}));
}

#[tokio::test]
async fn history_outlives_the_process_and_joins_what_is_not_saved_yet() {
    let folder = tempfile::tempdir().unwrap();
    let settings = || Settings { store: Some(folder.path().join("ble.sqlite")), ..Settings::default() };
    let first = Bench::new([thermometer(1)], settings()).await;
    first.read(1).await.unwrap();
    first.bridge.stop().await;
    drop(first);
    let second = Bench::new([thermometer(1).service_data(BTHOME, &[0x40, 0x02, 0xe8, 0x03])], settings()).await;
    let result = history(&second, json!({"since": "1h", "reading": "Temperature"})).await;
    let [min, _, max] = figures(&result["readings"]["temperature"]);
    assert_eq!((min, max, &result["readings"]["temperature"]["unit"]), (10.0, 25.06, &json!("°C")));
}

#[tokio::test(start_paused = true)]
async fn a_question_that_cannot_be_answered_says_why() {
    let bench = Bench::new([thermometer(1)], Settings::default()).await;
    let questions = [
        (json!({"since": "last night"}), "such as 12h"),
        (json!({"since": "1h", "until": "2h"}), "before `until`"),
        (json!({"since": "3000-01-01"}), "in the past"),
        (json!({"reading": "warmth"}), "No reading of that name"),
        (json!({"points": 201}), "200"),
    ];
    for (args, words) in questions {
        let failure = bench.call(&id(1), "history", args).await.unwrap_err();
        assert!(failure.code.name() == "bad-arg" && failure.message.contains(words), "{failure:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_door_says_which_way_round_it_is() {
    let bench = Bench::new([], Settings::default()).await;
    pass(1).await;
    bench.sim.advertise(bthome(1, &[0x44, 0x1a, 0]));
    pass(5).await;
    assert_eq!(bench.read(1).await.unwrap()["readings"]["door"]["means"], "closed");
    assert_eq!(history(&bench, json!({})).await["readings"]["door"]["means"], "1 is open, 0 is closed");
}
