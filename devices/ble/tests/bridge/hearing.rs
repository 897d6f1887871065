//! When something was heard, and when nothing could be.

use bmahs_ble::radio::sim::Adapter;
use serde_json::json;

use super::*;

const PRESS: &[u8] = &[0x44, 0x3a, 1];

fn names(events: &mut Receiver<Event>) -> Vec<String> {
    std::iter::from_fn(|| events.try_recv().ok()).map(|event| event.name).collect()
}

#[tokio::test(start_paused = true)]
async fn a_sensor_that_is_added_long_after_its_last_packet_shows_that_age() {
    let bench = Bench::new([], Settings { max_devices: 0, ..Settings::default() }).await;
    bench.sim.advertise(bthome(1, &[0x40, 0x02, 0xca, 0x09]));
    pass(1800).await;
    bench.sim.advertise(Sighting::new(address(1), Advertisement::default()));
    pass(1800).await;
    bench.call("ble", "add", json!({"peripheral": id(1)})).await.unwrap();
    let result = bench.read(1).await.unwrap();
    assert!(result["readings"]["temperature"]["age_s"].as_f64().unwrap() >= 3599.0, "{result}");
    assert!(result["note"].as_str().unwrap().contains("silent for"), "{result}");
}

#[tokio::test(start_paused = true)]
async fn an_old_press_of_a_button_that_was_turned_away_is_no_event() {
    let bench = Bench::new([], Settings { max_devices: 0, ..Settings::default() }).await;
    bench.sim.advertise(bthome(1, PRESS));
    pass(3600).await;
    bench.bridge.look_for(&id(1)).await;
    let mut events = bench.listed.1.lock().remove(&id(1)).unwrap();
    let result = bench.read(1).await.unwrap();
    assert!(result["events"]["button"]["age_s"].as_f64().unwrap() >= 3599.0, "{result}");
    assert!(!names(&mut events).contains(&"button".to_owned()));
}

#[tokio::test(start_paused = true)]
async fn making_a_link_is_a_gap_for_those_that_broadcast_and_a_quiet_time_is_none() {
    let bench = Bench::new([thermometer(1), station(2)], Settings::default()).await;
    let mut events = [1, 2].map(|number| bench.host(&id(number)).events());
    let mut have_gaps = || events.each_mut().map(|events| names(events).contains(&"missed".to_owned()));
    pass(600).await;
    assert_eq!(have_gaps(), [false, false]);
    let watched = async { bench.call(&id(1), "watch", json!({"seconds": 3})).await.unwrap() };
    let (watched, read) = tokio::join!(watched, async {
        pass(1).await;
        bench.read(2).await
    });
    read.unwrap();
    assert!(watched["note"].as_str().unwrap().contains("could not hear"), "{watched}");
    assert_eq!(have_gaps(), [true, false]);
    pass(600).await;
    assert_eq!(have_gaps(), [false, false]);
}

#[tokio::test(start_paused = true)]
async fn a_button_in_a_silent_house_has_no_gap_but_a_dead_scan_is_one() {
    let bench = Bench::new([], Settings::default()).await;
    bench.sim.advertise(bthome(1, PRESS));
    pass(1).await;
    let mut events = bench.host(&id(1)).events();
    pass(3600).await;
    assert_eq!(names(&mut events), [""; 0]);

    bench.sim.set_adapter(Adapter::Deaf);
    bench.sim.add(thermometer(2));
    pass(130).await;
    assert_eq!(names(&mut events), ["missed"]);
}

#[tokio::test(start_paused = true)]
async fn a_suspension_is_a_gap_and_what_waited_through_it_is_old() {
    let bench = Bench::new([], Settings::default()).await;
    bench.sim.advertise(bthome(1, &[0x44, 0x1a, 0]));
    pass(5).await;
    let mut events = bench.host(&id(1)).events();
    // The system keeps a packet for a process that is stopped.
    let suspension = tokio::time::advance(Duration::from_secs(70));
    tokio::join!(biased; suspension, async { bench.sim.advertise(bthome(1, &[0x44, 0x1a, 1, 0x3a, 1])) });
    pass(2).await;
    let mut heard = names(&mut events);
    heard.dedup();
    assert_eq!(heard, ["missed"]);
    let door = bench.read(1).await.unwrap()["readings"]["door"].take();
    assert!(door["value"] == true && door["age_s"].as_f64().unwrap() >= 70.0, "{door}");
}

#[tokio::test(start_paused = true)]
async fn a_beacon_on_macos_is_a_passer_by() {
    let bench = Bench::new([], Settings::default()).await;
    let data = [&[0x02, 0x15][..], &[7; 20], &[0xc5]].concat();
    let beacon = Advertisement { manufacturer_data: [(0x004c, data)].into(), ..Default::default() };
    bench.sim.advertise(Sighting::new(Address::Platform(Uuid::from_u128(1)), beacon.clone()));
    bench.sim.advertise(Sighting::new(address(1), beacon));
    pass(1).await;
    assert_eq!(bench.ids(), [id(1)]);
}

#[tokio::test(start_paused = true)]
async fn presses_without_a_number_are_heard_through_a_controller_that_hides_equal_packets() {
    let bench = Bench::new([], Settings::default()).await;
    bench.sim.filter_duplicates();
    for _ in 0..10 {
        for _ in 0..5 {
            bench.sim.advertise(bthome(1, PRESS));
            sleep(Duration::from_millis(100)).await;
        }
        pass(3).await;
    }
    let mut events = bench.listed.1.lock().remove(&id(1)).unwrap();
    assert_eq!(names(&mut events), ["button"; 10]);
}

#[tokio::test(start_paused = true)]
async fn data_that_the_system_remembers_shows_what_a_peripheral_is_and_gives_no_reading() {
    let bench = Bench::new([], Settings::default()).await;
    bench.sim.remember(bthome(1, &[0x40, 0x02, 0xca, 0x09]));
    pass(1).await;
    assert_eq!(bench.ids(), [id(1)]);
    assert!(bench.read(1).await.unwrap_err().message.contains("has not sent a reading yet"));
    bench.call("ble", "forget", json!({"peripheral": id(1)})).await.unwrap();
    bench.call("ble", "add", json!({"peripheral": id(1)})).await.expect("it is not dialled");
}

#[tokio::test(start_paused = true)]
async fn a_name_that_is_first_heard_late_still_waits_for_its_namesake() {
    let bench = Bench::new([], Settings::default()).await;
    pass(3).await;
    bench.sim.advertise(bthome(1, PRESS));
    sleep(Duration::from_millis(10)).await;
    let (heard_by_then, ()) = tokio::join!(
        async {
            bench.bridge.namesakes_heard().await;
            bench.ids().len()
        },
        async {
            sleep(Duration::from_millis(500)).await;
            bench.sim.advertise(bthome(2, PRESS));
        }
    );
    assert_eq!(heard_by_then, 2);
}
