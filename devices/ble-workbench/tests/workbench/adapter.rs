use serde_json::json;

use super::*;

fn gadget(number: u16) -> Peripheral {
    Peripheral::new(address(number), "Gadget")
        .service(uuid16(0xbb00))
        .characteristic(uuid16(0xbb01), READ | WRITE, &[0x2c, 0x01])
        .descriptor(uuid16(0x2901), b"Set point")
        .descriptor(uuid16(0x2904), &[0x0e, 0xff, 0x2f, 0x27, 1, 0, 0])
        .characteristic(uuid16(0xbb02), READ | WRITE, &[0xbe, 0xef])
        .characteristic(uuid16(0xbb02), READ | WRITE, &[0x01])
}

#[tokio::test(start_paused = true)]
async fn a_scan_shows_strangers_and_says_which_are_devices() {
    let mut near = gadget(2);
    near.sighting.rssi = Some(-30);
    let bench = Bench::new([thermometer(1), near, station(3)], Settings::default()).await;
    let scan = async |args| bench.call("ble", "scan", args).await.unwrap();
    let all = scan(json!({"limit": 2})).await;
    let [stranger, known] = [0, 1].map(|index| &all["peripherals"][index]);
    assert_eq!((&stranger["address"], &stranger["id"]), (&json!("C2:00:00:00:00:02"), &Value::Null));
    assert_eq!((&known["id"], &known["service_data"]), (&json!(id(1)), &json!({"fcd2": "4002ca09"})));
    assert_eq!(all["left_out"], 1);
    assert_eq!(scan(json!({"name_contains": "GADG"})).await["peripherals"].as_array().unwrap().len(), 1);
    assert_eq!(scan(json!({"service": "0x181A"})).await["peripherals"][0]["name"], "Station 3");
    assert!((1..=3).all(|number| bench.with(number, |it| it.links) == 0));
}

#[tokio::test(start_paused = true)]
async fn an_added_peripheral_gets_operations_from_its_table_but_no_grant() {
    let bench = Bench::new([gadget(1), gadget(2)], granting(&[1])).await;
    let add = async |args| bench.call("ble", "add", args).await;
    assert_eq!(
        add(json!({"peripheral": "gadget"})).await.unwrap_err().extra["candidates"].as_array().unwrap().len(),
        2
    );
    assert_eq!(add(json!({"peripheral": id(9)})).await.unwrap_err().code.name(), "offline");
    assert!(bench.ids().is_empty());

    assert_eq!(add(json!({"peripheral": "c2:00:00:00:00:01"})).await.unwrap()["name"], "Gadget");
    assert_eq!(bench.actions(1), ["read", "watch", "write_set_point", "write_value_bb02", "write_value_bb02_1"]);
    bench.call(&id(1), "write_set_point", json!({"value": 21.5})).await.unwrap();
    let write_hex = async || bench.call(&id(1), "write_value_bb02_1", json!({"hex": "02"})).await;
    assert_eq!(write_hex().await.unwrap_err().code.name(), "denied");
    let mut guard = granting(&[1]).guard;
    guard.raw = guard.writes.clone();
    bench.bridge.reconfigure(guard, Default::default(), Default::default()).await;
    write_hex().await.unwrap();
    let readings = &bench.read(1).await.unwrap()["readings"];
    assert_eq!((&readings["set_point"]["value"], &readings["set_point"]["unit"]), (&json!(21.5), &json!("°C")));
    assert_eq!((&readings["value_bb02"]["value"], &readings["value_bb02_1"]["value"]), (&json!("beef"), &json!("02")));

    add(json!({"peripheral": id(2)})).await.unwrap();
    assert_eq!(bench.call(&id(2), "write_set_point", json!({"value": 1})).await.unwrap_err().code.name(), "denied");
}

#[tokio::test(start_paused = true)]
async fn bytes_made_for_old_firmware_are_not_sent_to_new() {
    let bench = Bench::new([gadget(1)], granting(&[1])).await;
    bench.call("ble", "add", json!({"peripheral": id(1)})).await.unwrap();
    let updated =
        Peripheral::new(address(1), "Gadget").service(uuid16(0xbb00)).characteristic(uuid16(0xbb01), WRITE, &[]);
    bench.sim.add(
        updated.descriptor(uuid16(0x2901), b"Set point").descriptor(uuid16(0x2904), &[0x0e, 0, 0x2f, 0x27, 1, 0, 0]),
    );
    let failure = bench.call(&id(1), "write_set_point", json!({"value": 21})).await.unwrap_err();
    assert!(failure.message.contains("table has changed"), "{failure}");
    assert_eq!(bench.with(1, |it| it.writes.len()), 0);
}

#[tokio::test]
async fn adding_and_forgetting_last_and_reach_other_processes() {
    let folder = tempfile::tempdir().unwrap();
    let start = async || {
        let settings = Settings { store: Some(folder.path().join("ble.sqlite")), ..Settings::default() };
        Bench::new([gadget(1), thermometer(2)], settings).await
    };
    let (running, command) = (start().await, start().await);
    command.call("ble", "add", json!({"peripheral": "Gadget"})).await.unwrap();
    command.call("ble", "forget", json!({"peripheral": "thermometer 2"})).await.unwrap();
    until("the other has followed", || running.ids() == [id(1)]).await;
    running.bridge.stop().await;

    let later = start().await;
    assert_eq!(later.ids(), [id(1)], "the thermometer is still advertising");
    assert!(later.actions(1).contains(&"write_set_point".into()));
    later.call("ble", "add", json!({"peripheral": id(2)})).await.unwrap();
    assert_eq!(later.read(2).await.unwrap()["readings"]["temperature"]["value"], 25.06);
    assert_eq!(later.with(2, |it| it.links), 0);
}

#[tokio::test]
async fn the_configuration_outranks_forgetting() {
    let folder = tempfile::tempdir().unwrap();
    let plain = Settings { store: Some(folder.path().join("ble.sqlite")), ..Settings::default() };
    let naming = Settings { peripherals: [(address(1), Default::default())].into(), ..plain.clone() };
    let forget = async |bench: &Bench| bench.call("ble", "forget", json!({"peripheral": id(1)})).await;
    forget(&Bench::new([thermometer(1)], plain).await).await.unwrap();

    let bench = Bench::new([thermometer(1)], naming.clone()).await;
    assert_eq!(forget(&bench).await.unwrap_err().code.name(), "denied");
    bench.bridge.stop().await;
    assert_eq!(Bench::new([], naming).await.read(1).await.unwrap()["readings"]["temperature"]["value"], 25.06);
}
