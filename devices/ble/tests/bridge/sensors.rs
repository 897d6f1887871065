use bmahs_ble::{PeripheralSettings, radio::sim::Adapter};
use futures_util::StreamExt;
use serde_json::json;
use tokio::time::Instant;

use super::*;

fn stored(folder: &tempfile::TempDir) -> Settings {
    Settings { store: Some(folder.path().join("ble.sqlite")), ..Settings::default() }
}

fn configured(number: u16, settings: PeripheralSettings) -> Settings {
    Settings { peripherals: [(address(number), settings)].into(), ..Settings::default() }
}

#[tokio::test(start_paused = true)]
async fn an_advertised_reading_comes_from_memory_with_its_unit_and_age() {
    let bench = Bench::new([thermometer(1), Peripheral::new(address(2), "Someone's phone")], Settings::default()).await;
    assert_eq!(bench.ids(), [id(1)]);
    let began = Instant::now();
    let reading = &bench.read(1).await.unwrap()["readings"]["temperature"];
    assert_eq!((&reading["value"], &reading["unit"]), (&json!(25.06), &json!("°C")));
    assert!(reading["age_s"].is_number());
    assert_eq!((began.elapsed(), bench.with(1, |it| it.links)), (Duration::ZERO, 0));

    let hello = bench.host(&id(1)).hello();
    assert_eq!(hello.identity.name, "Thermometer 1");
    assert!(hello.identity.summary.contains("reports temperature"), "{}", hello.identity.summary);
    let read = hello.operation("read").unwrap();
    assert!(read.read_only && read.description.contains("temperature (°C)"));
}

#[tokio::test(start_paused = true)]
async fn a_standard_service_makes_a_device_without_a_connection() {
    let bench = Bench::new([station(1)], Settings::default()).await;
    assert_eq!((bench.ids(), bench.with(1, |it| it.links)), (vec![id(1)], 0));
    assert!(bench.host(&id(1)).hello().identity.summary.contains("may report temperature, humidity"));
    assert_eq!(bench.read(1).await.unwrap()["readings"]["temperature"]["value"], 21.5);

    bench.with(1, |it| it.set(TEMPERATURE, &[0x00, 0x80]));
    let cached = bench.call(&id(1), "read", json!({"max_age": 3600})).await.unwrap();
    assert_eq!(cached["readings"]["temperature"]["value"], 21.5);
    assert_eq!(bench.read(1).await.unwrap()["readings"]["temperature"]["value"], Value::Null);
}

#[tokio::test(start_paused = true)]
async fn every_peripheral_of_the_demo_answers() {
    let bench = Bench::on(Sim::house(), Settings::default()).await;
    let read = async |id: &str| bench.call(id, "read", json!({})).await.unwrap();
    assert_eq!(bench.ids().len(), 6);
    assert_eq!(read("ble-c2de00000001").await["readings"]["temperature"]["value"], 21.5);
    assert_eq!(read("ble-c2de00000002").await["readings"]["door"]["value"], false);
    assert_eq!(read("ble-c2de00000003").await["readings"]["humidity"]["value"], 68.5);
    let heart = read("ble-c2de00000004").await;
    assert!((62..=72).contains(&heart["readings"]["heart_rate"]["value"].as_u64().unwrap()), "{heart}");
    assert_eq!(heart["readings"]["battery"]["value"], 87);
    assert_eq!(bench.host("ble-c2de00000004").hello().identity.model, "Demo HR-1");
    assert_eq!(read("ble-c2de00000005").await["readings"]["position"]["value"], 100);
}

#[tokio::test(start_paused = true)]
async fn repeated_characteristics_each_get_their_own_reading() {
    let label = uuid16(0x2901);
    let two = station(1).descriptor(label, b"Indoor").characteristic(TEMPERATURE, READ, &(-300i16).to_le_bytes());
    let bench = Bench::new([two.descriptor(label, b"Outdoor temperature\0")], Settings::default()).await;
    let readings = &bench.read(1).await.unwrap()["readings"];
    assert_eq!(readings["temperature_indoor"]["value"], 21.5);
    assert_eq!(readings["outdoor_temperature"]["value"], -3.0);
    assert_eq!(readings.as_object().unwrap().len(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_button_press_is_one_event_however_often_it_is_sent() {
    let bench = Bench::new([], Settings::default()).await;
    bench.sim.advertise(bthome(1, &[0x44, 0x00, 1, 0x01, 90]));
    until("it is a device", || !bench.ids().is_empty()).await;
    let mut events = bench.host(&id(1)).events();
    let presses = async {
        for packet_id in [2, 2, 2, 3] {
            pass(1).await;
            bench.sim.advertise(bthome(1, &[0x44, 0x00, packet_id, 0x3a, 0x01]));
        }
    };
    let device = id(1);
    let (watched, ()) = tokio::join!(bench.call(&device, "watch", json!({"seconds": 6})), presses);
    let updates = watched.unwrap()["updates"].as_array().unwrap().clone();
    assert_eq!(updates.iter().filter(|update| update["events"]["button"]["event"] == "press").count(), 2);
    let buttons = std::iter::from_fn(|| events.try_recv().ok()).filter(|event| event.name == "button");
    assert_eq!(buttons.map(|event| event.fields["what"].clone()).collect::<Vec<_>>(), ["press", "press"]);
    assert_eq!(bench.read(1).await.unwrap()["events"]["button"]["event"], "press");
}

#[tokio::test]
async fn a_silent_sensor_and_its_reading_survive_a_restart() {
    let folder = tempfile::tempdir().unwrap();
    let first = Bench::new([], stored(&folder)).await;
    first.sim.advertise(bthome(1, &[0x44, 0x1a, 0x01]));
    until("it is a device", || !first.ids().is_empty()).await;
    first.bridge.stop().await;
    drop(first);

    let sim = Sim::default();
    sim.set_adapter(Adapter::Off);
    let second = Bench::on(sim, stored(&folder)).await;
    let result = second.read(1).await.unwrap();
    assert_eq!(result["readings"]["door"]["value"], true);
    assert!(result["note"].as_str().unwrap().contains("switched off"), "{result}");
}

#[tokio::test]
async fn a_store_that_cannot_be_used_does_not_stop_readings() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::create_dir(folder.path().join("ble.sqlite")).unwrap();
    let bench = Bench::new([thermometer(1)], stored(&folder)).await;
    assert_eq!(bench.read(1).await.unwrap()["readings"]["temperature"]["value"], 25.06);
    bench.call("ble", "forget", json!({"peripheral": id(1)})).await.unwrap_err();
    assert_eq!(bench.ids(), [id(1)]);
}

#[tokio::test(start_paused = true)]
async fn a_sensor_not_heard_yet_says_so_after_a_short_wait() {
    let settings = configured(1, PeripheralSettings::default());
    let bench = Bench::new([], settings).await;
    let failure = bench.read(1).await.unwrap_err();
    assert!(failure.retryable && failure.message.contains("not been heard yet"), "{failure}");

    let (read, ()) = tokio::join!(bench.read(1), async {
        pass(2).await;
        bench.sim.add(thermometer(1));
    });
    assert_eq!(read.unwrap()["readings"]["temperature"]["value"], 25.06);
}

#[tokio::test(start_paused = true)]
async fn a_sensor_with_a_key_takes_no_plaintext_and_one_without_asks_for_it() {
    let key = Some("00112233445566778899aabbccddeeff".parse().unwrap());
    let encrypted = Peripheral::new(address(2), "").service_data(BTHOME, &[0x41, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11]);
    let bench =
        Bench::new([thermometer(1), encrypted], configured(1, PeripheralSettings { key, ..Default::default() })).await;
    assert!(bench.read(1).await.unwrap_err().message.contains("unencrypted"));
    let asked = bench.read(2).await.unwrap_err().message;
    assert!(asked.contains(&format!("`bmahs-mcp device set {} --key`", id(2))), "{asked}");
}

#[tokio::test(start_paused = true)]
async fn only_a_device_with_an_interval_is_polled() {
    let read_every = Some(Duration::from_secs(300));
    let bench =
        Bench::new([station(1), station(2)], configured(1, PeripheralSettings { read_every, ..Default::default() }))
            .await;
    pass(60).await;
    assert_eq!(bench.with(1, |it| (it.links, it.is_connected())), (1, false));
    assert_eq!(bench.read(1).await.unwrap()["readings"]["temperature"]["value"], 21.5);
    assert_eq!((bench.with(1, |it| it.links), bench.with(2, |it| it.links)), (1, 0));
    pass(600).await;
    assert_eq!(bench.with(1, |it| it.links), 3);
}

#[tokio::test(start_paused = true)]
async fn a_cold_call_listens_only_until_its_device_is_heard() {
    let bench = Bench::new([], Settings::default()).await;
    let began = Instant::now();
    tokio::join!(bench.bridge.look_for(" station 1 "), async {
        sleep(Duration::from_millis(1500)).await;
        bench.sim.add(station(1));
    });
    assert_eq!((bench.ids(), began.elapsed().as_secs()), (vec![id(1)], 2));

    let began = Instant::now();
    bench.bridge.look_for(&id(2)).await;
    assert_eq!(began.elapsed().as_secs(), 10);

    let began = Instant::now();
    bench.bridge.look_for("Kitchen lihgt").await;
    assert_eq!(began.elapsed(), Duration::ZERO, "by now a name would have been heard");

    bench.sim.set_adapter(Adapter::Off);
    pass(5).await;
    let began = Instant::now();
    bench.bridge.look_for(&id(2)).await;
    assert_eq!(began.elapsed(), Duration::ZERO);
}

/// The worked example of the BTHome specification.
#[tokio::test]
async fn an_encrypted_sensor_is_read_with_its_key_which_is_never_stored() {
    const KEY: &str = "231d39c1d7cc1ab1aee224cd096db932";
    let (folder, address) = (tempfile::tempdir().unwrap(), "54:48:E6:8F:80:A5".parse::<Address>().unwrap());
    let sensor =
        Peripheral::new(address, "").service_data(BTHOME, &hex::decode("41a47266c95f730011223378237214").unwrap());
    let peripherals = [(address, PeripheralSettings { key: KEY.parse().ok(), ..Default::default() })].into();
    let bench = Bench::new([sensor], Settings { peripherals, ..stored(&folder) }).await;
    let result = bench.call(&address.device_id(), "read", json!({})).await.unwrap();
    assert_eq!(result["readings"]["humidity"]["value"], 50.55);

    bench.bridge.stop().await;
    let file = std::fs::read(folder.path().join("ble.sqlite")).unwrap();
    let holds = |bytes: &[u8]| file.windows(bytes.len()).any(|window| window == bytes);
    assert!(holds(b"50.55") && !holds(KEY.as_bytes()) && !holds(&hex::decode(KEY).unwrap()) && !holds(b"35,29,57"));
}

#[tokio::test(start_paused = true)]
async fn a_change_of_settings_starts_and_stops_polling_and_brings_and_takes_devices() {
    let bench = Bench::new([station(1)], Settings::default()).await;
    let polled = PeripheralSettings { read_every: Some(Duration::from_secs(100)), ..Default::default() };
    let both = [(address(1), polled), (address(2), PeripheralSettings::default())];
    bench.bridge.reconfigure(Default::default(), both.into(), Default::default()).await;
    pass(150).await;
    assert_eq!((bench.ids(), bench.with(1, |it| it.links)), (vec![id(1), id(2)], 2));
    bench.bridge.reconfigure(Default::default(), Default::default(), Default::default()).await;
    pass(500).await;
    assert_eq!((bench.ids(), bench.with(1, |it| it.links)), (vec![id(1)], 2));
}

#[tokio::test(start_paused = true)]
async fn no_press_of_a_burst_is_lost_in_silence() {
    let bench = Bench::new([], Settings::default()).await;
    bench.sim.advertise(bthome(1, &[0x44, 0x00, 0, 0x01, 90]));
    until("it is a device", || !bench.ids().is_empty()).await;
    let mut events = bmahs_device::follow(bench.host(&id(1)).events());
    let mut burst = async |count: u8| {
        for number in 0..count {
            assert!(bench.sim.advertise(bthome(1, &[0x44, 0x3a, 1 + number % 2])));
        }
        events.by_ref().take_until(pass(1)).map(|event| event.name).collect::<Vec<_>>().await
    };
    assert_eq!(burst(50).await, ["button"; 50]);
    assert!(burst(200).await.contains(&"missed".into()));
}

#[tokio::test]
async fn a_configured_sensor_is_kept_where_no_other_may_be() {
    let folder = tempfile::tempdir().unwrap();
    let settings = Settings { store: stored(&folder).store, max_devices: 0, ..configured(1, Default::default()) };
    Bench::new([thermometer(1)], settings.clone()).await.bridge.stop().await;
    assert_eq!(Bench::new([], settings).await.read(1).await.unwrap()["readings"]["temperature"]["value"], 25.06);
}

#[tokio::test(start_paused = true)]
async fn a_scan_says_what_an_encrypted_sensor_lacks() {
    let key = "000102030405060708090a0b0c0d0e0f".parse().ok();
    let sealed = |number| thermometer(number).service_data(BTHOME, &[0x41; 12]);
    let settings = configured(2, PeripheralSettings { key, ..Default::default() });
    let bench = Bench::new([sealed(1), sealed(2), thermometer(3)], settings).await;
    let scan = bench.call("ble", "scan", json!({})).await.unwrap();
    let said: Vec<_> = scan["peripherals"].as_array().unwrap().iter().map(|it| &it["encrypted"]).collect();
    assert_eq!(json!(said), json!(["needs a key", "its key is wrong", null]));
}

#[tokio::test(start_paused = true)]
async fn a_key_is_tried_on_the_sensors_packets_without_changing_the_sensor() {
    let packet = hex::decode("414abdf4010000e8e61443").unwrap();
    let sealed = Peripheral::new(address(1), "").service_data(BTHOME, &packet);
    let bench = Bench::new([sealed, thermometer(2)], Settings::default()).await;
    let trial = async |number, byte: &str| bench.bridge.try_key(&id(number), &byte.repeat(16)).await;
    assert_eq!(trial(1, "11").await.unwrap(), Some(bmahs_source::KeyTrial::Fits));
    assert!(trial(1, "22").await.unwrap_err().message.contains("does not fit"));
    assert!(trial(2, "11").await.unwrap_err().message.contains("not encrypted"));
    assert_eq!(trial(3, "11").await.unwrap(), Some(bmahs_source::KeyTrial::Untried));

    let failure = bench.read(1).await.unwrap_err();
    assert!(failure.message.contains(&format!("`bmahs-mcp device set {} --key`", id(1))), "{failure}");
}
