use bmahs_ble::radio::sim::{Adapter, Fault};
use futures_util::future::join_all;
use serde_json::json;
use tokio::time::Instant;

use super::*;

fn ticking(number: u16) -> Peripheral {
    station(number).each_second(|it, seconds| it.set(TEMPERATURE, &(seconds as i16).to_le_bytes()))
}

#[tokio::test(start_paused = true)]
async fn calls_share_one_link_which_closes_when_idle() {
    let bench = Bench::new([station(1)], Settings::default()).await;
    assert!(join_all((0..20).map(|_| bench.read(1))).await.iter().all(Result::is_ok));
    pass(9).await;
    assert_eq!(bench.with(1, |it| (it.links, it.is_connected())), (1, true));
    pass(2).await;
    assert!(!bench.with(1, |it| it.is_connected()));

    bench.read(1).await.unwrap();
    bench.bridge.stop().await;
    assert_eq!(bench.with(1, |it| (it.links, it.is_connected())), (2, false));
}

/// The simulated radio refuses a connection while another is being made.
#[tokio::test(start_paused = true)]
async fn many_peripherals_are_dialled_in_turn_and_within_the_adapters_means() {
    let bench = Bench::new((1..=12).map(station), Settings::default()).await;
    let began = Instant::now();
    for outcome in join_all((1..=12).map(|number| bench.read(number))).await {
        outcome.unwrap();
    }
    assert!((1..=12).filter(|number| bench.with(*number, |it| it.is_connected())).count() <= 5);
    assert!(began.elapsed() < Duration::from_secs(10), "idle links made way");
}

#[tokio::test(start_paused = true)]
async fn a_read_survives_a_lost_link_and_a_dead_one_ends_in_time() {
    let bench = Bench::new([station(1)], Settings::default()).await;
    bench.read(1).await.unwrap();
    bench.with(1, Peripheral::drop_link);
    bench.read(1).await.unwrap();

    bench.with(1, |it| it.fault = Some(Fault::Mute));
    let failure = bench.read(1).await.unwrap_err();
    assert_eq!(
        (failure.code.name(), &failure.extra["last_readings"]["temperature"]["value"]),
        ("offline", &json!(21.5))
    );
    bench.with(1, |it| it.fault = None);
    bench.read(1).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_peripheral_that_has_left_holds_up_no_other() {
    let bench = Bench::new([station(1), station(2)], Settings::default()).await;
    bench.with(1, |it| it.fault = Some(Fault::Away));
    pass(120).await;
    let began = Instant::now();
    let (gone, waited) = tokio::join!(bench.read(1), async {
        bench.read(2).await.unwrap();
        began.elapsed()
    });
    assert!(gone.unwrap_err().message.contains("not heard"));
    assert!(waited < Duration::from_secs(1));
}

#[tokio::test(start_paused = true)]
async fn a_peripheral_that_connects_and_says_nothing_soon_gives_way() {
    let bench = Bench::new([station(1), station(2)], Settings::default()).await;
    bench.with(1, |it| it.fault = Some(Fault::Mute));
    let began = Instant::now();
    let (mute, waited) = tokio::join!(bench.read(1), async {
        pass(1).await;
        bench.read(2).await.unwrap();
        began.elapsed()
    });
    assert_eq!(mute.unwrap_err().code.name(), "offline");
    assert!(waited < Duration::from_secs(4));
    assert!(!bench.with(1, |it| it.is_connected()));
}

#[tokio::test(start_paused = true)]
async fn a_caller_that_gives_up_leaves_no_link_open() {
    let bench = Bench::new([station(1)], Settings::default()).await;
    tokio::time::timeout(Duration::from_millis(1), bench.read(1)).await.unwrap_err();
    pass(15).await;
    assert_eq!(bench.with(1, |it| (it.links, it.is_connected())), (1, false));
}

#[tokio::test(start_paused = true)]
async fn a_protected_value_asks_for_pairing_and_the_others_are_still_read() {
    let partly = station(2).protected().characteristic(uuid16(0x2a6f), READ, &5000u16.to_le_bytes());
    let bench = Bench::new([station(1).protected(), partly], Settings::default()).await;
    let began = Instant::now();
    assert_eq!(bench.read(1).await.unwrap_err().code.name(), "needs-pairing");
    assert!(began.elapsed() < Duration::from_secs(8));

    for _ in 0..2 {
        let result = bench.read(2).await.unwrap();
        assert_eq!(result["readings"]["humidity"]["value"], 50.0);
        assert!(result["note"].as_str().unwrap().contains("pairing"), "{result}");
    }
    assert_eq!(bench.with(2, |it| it.links), 2);

    bench.sim.add(station(1));
    bench.read(1).await.expect("once it is paired");
}

#[tokio::test(start_paused = true)]
async fn new_firmware_brings_a_new_table_and_a_new_hello() {
    let bench = Bench::new([station(1)], Settings::default()).await;
    bench.read(1).await.unwrap();
    // Humidity now has the handle that temperature had.
    let updated = Peripheral::new(address(1), "Station 1").advertised_service(uuid16(0x181a));
    let updated = updated.characteristic(uuid16(0x2a6f), READ, &5000u16.to_le_bytes());
    bench.sim.add(updated.characteristic(TEMPERATURE, READ, &1900i16.to_le_bytes()));

    let readings = &bench.read(1).await.unwrap()["readings"];
    assert_eq!((&readings["temperature"]["value"], &readings["humidity"]["value"]), (&json!(19.0), &json!(50.0)));
    assert!(bench.host(&id(1)).hello().operation("read").unwrap().description.contains("humidity (%)"));
}

#[tokio::test(start_paused = true)]
async fn a_watch_outlives_a_lost_link_and_lets_other_calls_through() {
    let bench = Bench::new([ticking(1)], Settings::default()).await;
    let device = id(1);
    let (watched, ()) = tokio::join!(bench.call(&device, "watch", json!({"seconds": 20})), async {
        pass(3).await;
        let began = Instant::now();
        bench.read(1).await.unwrap();
        assert_eq!(began.elapsed(), Duration::ZERO);
        bench.with(1, Peripheral::drop_link);
    });
    let watched = watched.unwrap();
    assert!(watched["updates"].as_array().unwrap().len() >= 17, "{watched}");
    assert!(watched["note"].as_str().unwrap().contains("made again"));
    pass(1).await;
    assert!(!bench.with(1, |it| it.is_notifying()));

    let two = bench.call(&device, "watch", json!({"count": 2})).await.unwrap();
    assert_eq!(two["updates"][1]["readings"]["temperature"]["unit"], "°C");
    assert_eq!(two["updates"].as_array().unwrap().len(), 2);
}

#[tokio::test(start_paused = true)]
async fn an_adapter_that_goes_off_or_hangs_is_reported_and_taken_up_again() {
    let bench = Bench::new([station(1)], Settings::default()).await;
    let adapter_is_listed = || bench.listed.0.lock()["ble"].1.only != Some(&[]);
    for fault in [Adapter::Off, Adapter::Hung] {
        bench.read(1).await.unwrap();
        assert!(adapter_is_listed());
        bench.sim.set_adapter(fault);
        assert_eq!(bench.read(1).await.unwrap_err().code.name(), "offline");
        until("the adapter is no longer listed", || !adapter_is_listed()).await;
        bench.sim.set_adapter(Adapter::On);
        until("the adapter is listed again", adapter_is_listed).await;
    }
    bench.read(1).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_scan_that_dies_without_a_word_is_restarted() {
    let bench = Bench::new([thermometer(1)], Settings::default()).await;
    bench.sim.set_adapter(Adapter::Deaf);
    bench.sim.add(thermometer(2));
    pass(5).await;
    assert_eq!(bench.ids(), [id(1)]);
    until("the newcomer is heard", || bench.ids().len() == 2).await;
}

#[tokio::test(start_paused = true)]
async fn a_listener_is_told_for_as_long_as_there_is_no_link_or_no_radio() {
    let bench = Bench::new([ticking(1), thermometer(2)], Settings::default()).await;
    let hosts = [1, 2].map(|number| bench.host(&id(number)));
    let mut events = hosts.each_ref().map(|host| host.events());
    let mut gaps_within = async |seconds| {
        pass(seconds).await;
        events.each_mut().map(|events| {
            let all: Vec<_> = std::iter::from_fn(|| events.try_recv().ok()).collect();
            all.iter().any(|event| event.name == "missed" && event.fields["gap"] == true)
        })
    };
    let listeners = hosts.each_ref().map(|host| host.listen());
    assert_eq!(gaps_within(1).await, [false, true], "the scan pauses for the link");
    assert_eq!(gaps_within(10).await, [false, false]);
    bench.with(1, |it| {
        it.fault = Some(Fault::Away);
        it.drop_link();
    });
    for _ in 0..5 {
        assert!(gaps_within(2).await[0]);
    }
    bench.sim.set_adapter(Adapter::Off);
    assert_eq!(gaps_within(10).await, [true, true]);

    bench.sim.set_adapter(Adapter::On);
    bench.with(1, |it| it.fault = None);
    gaps_within(30).await;
    assert_eq!(gaps_within(10).await, [false, false]);
    drop(listeners);
    assert_eq!(gaps_within(1).await, [true, false]);
}

#[tokio::test(start_paused = true)]
async fn notifications_of_one_value_do_not_make_the_others_pass_for_new() {
    let humidity = uuid16(0x2a6f);
    let bench = Bench::new([ticking(1).characteristic(humidity, READ, &[100, 0])], Settings::default()).await;
    let read = async |max_age| {
        bench.call(&id(1), "read", json!({"max_age": max_age})).await.unwrap()["readings"]["humidity"]["value"].take()
    };
    assert_eq!(read(0).await, 1.0);
    bench.with(1, |it| it.set(humidity, &[200, 0]));
    let _listener = bench.host(&id(1)).listen();
    pass(100).await;
    assert_eq!([read(3600).await, read(60).await], [1.0, 2.0]);
}

#[tokio::test(start_paused = true)]
async fn a_link_that_falls_during_discovery_or_times_out_is_tried_again() {
    let bench = Bench::new([station(1), station(2)], Settings::default()).await;
    bench.with(1, |it| it.fault = Some(Fault::DropNextRequest));
    bench.read(1).await.unwrap();
    assert_eq!(bench.with(1, |it| it.links), 2);

    bench.with(2, |it| it.fault = Some(Fault::Away));
    let (read, ()) = tokio::join!(bench.read(2), async {
        pass(5).await;
        bench.with(2, |it| it.fault = None);
    });
    read.unwrap();
}

/// That is how Windows shows a service that it could not open.
#[tokio::test(start_paused = true)]
async fn a_service_that_has_lost_its_characteristics_is_no_new_firmware() {
    let bench = Bench::new([station(1)], Settings::default()).await;
    bench.read(1).await.unwrap();
    let before = bench.host(&id(1)).hello();
    bench.sim.add(Peripheral::new(address(1), "Station 1").advertised_service(uuid16(0x181a)));
    assert_eq!(bench.read(1).await.unwrap_err().code.name(), "offline");
    assert_eq!(bench.host(&id(1)).hello(), before);
}
