use serde_json::json;

use super::*;

#[tokio::test(start_paused = true)]
async fn rotating_addresses_take_few_places_and_beacons_on_them_none() {
    let bench = Bench::new([], Settings::default()).await;
    let beacon: Vec<u8> = [0x02, 0x15].into_iter().chain([7; 21]).collect();
    for number in 1..=300 {
        let advertisement = match number {
            ..=150 => Advertisement { manufacturer_data: [(0x004c, beacon.clone())].into(), ..Default::default() },
            _ => Advertisement { service_uuids: vec![uuid16(0x180d)], ..Default::default() },
        };
        bench.sim.advertise(Sighting { rotating: true, ..Sighting::new(address(number), advertisement) });
    }
    bench.sim.add(thermometer(999));
    pass(5).await;
    assert_eq!(bench.ids(), (151..=166).chain([999]).map(id).collect::<Vec<_>>());
    pass(16 * 60).await;
    assert_eq!(bench.ids(), [id(999)]);
}

#[tokio::test(start_paused = true)]
async fn made_up_sensors_push_out_no_working_one_and_hide_none_that_is_asked_for() {
    let bench = Bench::new([thermometer(1)], Settings { max_devices: 20, ..Settings::default() }).await;
    for number in 100..3000 {
        bench.sim.advertise(bthome(number, &[0x40, 0x01, 50]));
    }
    pass(5).await;
    bench.sim.add(thermometer(2));
    pass(5).await;
    assert_eq!((bench.ids().len(), bench.ids().contains(&id(2))), (20, false));
    bench.bridge.look_for("Thermometer 2").await;
    for number in [1, 2] {
        assert_eq!(bench.read(number).await.unwrap()["readings"]["temperature"]["value"], 25.06);
    }
}

#[tokio::test(start_paused = true)]
async fn toothbrushes_leave_room_for_other_devices() {
    let bench = Bench::new([], Settings { max_devices: 10, ..Settings::default() }).await;
    for number in 100..140 {
        let mut brush = bthome(number, &[]);
        brush.advertisement.service_data.clear();
        brush.advertisement.manufacturer_data.insert(0x00dc, vec![6, 50, 0, 3, 0, 0, 9, 0, 1, 0, 4]);
        bench.sim.advertise(brush);
    }
    pass(5).await;
    assert_eq!(bench.ids().len(), 5);
    bench.sim.add(thermometer(1));
    pass(5).await;
    assert!(bench.ids().contains(&id(1)));
}

#[tokio::test(start_paused = true)]
async fn a_passer_by_makes_room_for_a_newcomer_and_a_door_contact_never_does() {
    let bench = Bench::new([], Settings { max_devices: 2, ..Settings::default() }).await;
    bench.sim.advertise(bthome(1, &[0x44, 0x1a, 0x00]));
    bench.sim.advertise(bthome(2, &[0x40, 0x01, 50]));
    pass(3600).await;
    assert_eq!(bench.ids(), [id(1), id(2)], "nothing is dropped while no room is needed");
    assert!(bench.read(1).await.unwrap()["readings"]["door"]["age_s"].as_f64().unwrap() > 3500.0);
    bench.sim.add(thermometer(3));
    until("the newcomer is in", || bench.ids() == [id(1), id(3)]).await;
}

/// On its own thread, as in the gateway.
#[tokio::test]
async fn calls_are_answered_throughout_a_flood() {
    let sim = Sim::default();
    sim.add(station(1));
    let bench = Bench::start(
        sim.clone(),
        Bridge::new(vec![bmahs_ble::radio::NamedRadio::adapter(Arc::new(sim.clone()))], Settings::default())
            .unwrap()
            .with_adapter(Workbench::default()),
    )
    .await;
    let flood = std::thread::spawn(move || {
        for count in 0..20_000 {
            while !sim.advertise(bthome(100 + count % 5000, &[0x40, 0x00, (count / 5000) as u8, 0x01, 50])) {
                std::thread::sleep(Duration::from_millis(1));
            }
        }
    });
    loop {
        assert_eq!(bench.read(1).await.unwrap()["readings"]["temperature"]["value"], 21.5);
        if flood.is_finished() {
            break;
        }
        sleep(Duration::from_millis(20)).await;
    }
    let scan = bench.call("ble", "scan", json!({"seconds": 0, "limit": 1})).await.unwrap();
    assert!(scan["left_out"].as_u64().unwrap() < 2048);
    assert_eq!(bench.ids().len(), 256);
}
