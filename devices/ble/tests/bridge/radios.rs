//! Two radios that hear the same peripherals.

use bmahs_ble::radio::sim::{Adapter, Fault};
use bmahs_device::Code;
use futures_util::future::join_all;
use serde_json::json;

use super::*;

const STRONG: i16 = -50;
const WEAK: i16 = -80;

/// The bench's own radio is the first, and the other is returned beside it.
async fn two_radios(peripherals: impl IntoIterator<Item = Peripheral>, settings: Settings) -> (Bench, Sim) {
    let first = Sim::default();
    let second = first.another_radio();
    for peripheral in peripherals {
        first.add(peripheral);
    }
    (start(first, &second, settings).await, second)
}

async fn start(first: Sim, second: &Sim, settings: Settings) -> Bench {
    let runtime = tokio::runtime::Handle::current();
    let bridge = Bridge::with_radios(vec![Arc::new(first.clone()), Arc::new(second.clone())], settings, runtime);
    Bench::start(first, bridge.with_adapter(Workbench::default())).await
}

/// Puts the peripheral near one radio and far from the other, and waits until both have heard it there.
async fn place(number: u16, near: &Sim, far: &Sim) {
    near.set_rssi(address(number), STRONG);
    far.set_rssi(address(number), WEAK);
    pass(2).await;
}

async fn switch_on(bench: &Bench, number: u16) -> Result<Value, Failure> {
    bench.call(&id(number), "switch", json!({"on": true})).await
}

#[tokio::test(start_paused = true)]
async fn a_peripheral_that_both_radios_hear_is_one_device_with_one_queue() {
    let profile = PLUG.replace("{ write: aa02", "{ wait: 3 }, { write: aa02");
    let profiles = [bmahs_ble::profile::parse(Path::new("plug.md"), &profile).unwrap()].into_iter().collect();
    let plug = plug(1).advertising_while_connected();
    let (bench, second) = two_radios([plug], Settings { profiles, ..granting(&[1]) }).await;
    place(1, &bench.sim, &second).await;
    assert_eq!(bench.ids(), [id(1)]);

    // While the first call waits between its writes, the second radio becomes the better one.
    let device = id(1);
    let (earlier, later) = tokio::join!(bench.call(&device, "run_for", json!({"hours": 1})), async {
        place(1, &second, &bench.sim).await;
        bench.call(&device, "switch", json!({"on": false})).await
    });
    earlier.unwrap();
    later.unwrap();
    assert_eq!(bench.with(1, |it| it.writes.clone()), [(SWITCH, vec![1]), (TIMER, vec![2]), (SWITCH, vec![0])]);
    assert_eq!(bench.with(1, |it| it.links), 1);
}

#[tokio::test(start_paused = true)]
async fn a_press_that_both_radios_hear_is_one_event() {
    let (bench, second) = two_radios([], Settings::default()).await;
    pass(1).await;
    for packet_id in 1..=3 {
        for radio in [&bench.sim, &second] {
            assert!(radio.advertise(bthome(1, &[0x44, 0x00, packet_id, 0x3a, 1])));
        }
        pass(1).await;
    }
    let mut events = bench.listed.1.lock().remove(&id(1)).unwrap();
    let presses = std::iter::from_fn(|| events.try_recv().ok()).filter(|event| event.name == "button");
    assert_eq!(presses.count(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_link_goes_through_the_radio_that_hears_best_and_is_closed_through_it() {
    let (bench, second) = two_radios([station(1)], Settings::default()).await;
    for (near, far) in [(&second, &bench.sim), (&bench.sim, &second)] {
        place(1, near, far).await;
        bench.read(1).await.unwrap();
        assert!(near.has_link(address(1)));
        until("the idle link is closed", || !bench.with(1, |it| it.is_connected())).await;
    }
    assert_eq!(bench.with(1, |it| it.links), 2);
}

#[tokio::test(start_paused = true)]
async fn a_radio_without_a_free_slot_is_passed_over() {
    let (bench, second) = two_radios((1..=6).map(station), Settings::default()).await;
    for number in 1..=6 {
        place(number, &bench.sim, &second).await;
    }
    for number in 1..=6 {
        bench.read(number).await.unwrap();
    }
    assert!((1..=5).all(|number| bench.sim.has_link(address(number))));
    assert!(second.has_link(address(6)));
}

#[tokio::test(start_paused = true)]
async fn making_a_link_on_one_radio_does_not_stop_the_scan_of_the_other() {
    let (bench, second) = two_radios([station(1)], Settings::default()).await;
    place(1, &bench.sim, &second).await;
    // The attempt goes unanswered, so the first radio's scan stays paused for as long as it may.
    bench.with(1, |it| it.fault = Some(Fault::Away));
    let meanwhile = async {
        until("the first radio has paused its scan", || !bench.sim.is_scanning()).await;
        assert!(second.is_scanning());
        bench.sim.add(thermometer(2));
        until("the newcomer is heard", || bench.ids().contains(&id(2))).await;
        assert!(!bench.sim.is_scanning());
    };
    tokio::select! {
        outcome = bench.read(1) => panic!("the read ended before the newcomer was heard: {outcome:?}"),
        () = meanwhile => {}
    }
}

#[tokio::test(start_paused = true)]
async fn each_write_arrives_once_and_one_in_doubt_is_not_repeated_through_the_other_radio() {
    let (bench, second) = two_radios([plug(1)], granting(&[1])).await;
    place(1, &second, &bench.sim).await;
    for outcome in join_all((0..3).map(|_| switch_on(&bench, 1))).await {
        outcome.unwrap();
    }
    assert_eq!(bench.with(1, |it| it.writes.len()), 3);

    bench.with(1, |it| it.fault = Some(Fault::DropAfterWrite));
    assert_eq!(switch_on(&bench, 1).await.unwrap_err().code, Code::OutcomeUnknown);
    pass(60).await;
    assert_eq!(bench.with(1, |it| (it.writes.len(), it.links)), (4, 1));
}

#[tokio::test(start_paused = true)]
async fn a_peripheral_moves_to_the_other_radio_when_its_own_goes_off() {
    let (bench, second) = two_radios([plug(1)], granting(&[1])).await;
    place(1, &bench.sim, &second).await;
    switch_on(&bench, 1).await.unwrap();
    bench.sim.set_adapter(Adapter::Off);
    pass(1).await;
    switch_on(&bench, 1).await.unwrap();
    assert!(second.has_link(address(1)));
    assert_eq!(bench.with(1, |it| it.writes.len()), 2);
}

#[tokio::test(start_paused = true)]
async fn one_radio_that_works_is_enough_from_the_start() {
    for fault in [Adapter::Off, Adapter::Hung] {
        let first = Sim::default();
        let second = first.another_radio();
        first.add(station(1));
        first.set_adapter(fault);
        let bench = start(first, &second, Settings::default()).await;
        bench.read(1).await.unwrap();
        assert!(second.has_link(address(1)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_search_does_not_keep_reopening_a_radio_that_is_off_while_another_scans() {
    let (bench, second) = two_radios([thermometer(1)], Settings::default()).await;
    second.set_adapter(Adapter::Off);
    // By then it is tried only every 30 s, which is longer than a search.
    pass(120).await;
    let attempts_before = second.scan_attempts();
    bench.bridge.look_for(&id(2)).await;
    assert!(second.scan_attempts() <= attempts_before + 1);
}

#[tokio::test(start_paused = true)]
async fn a_bond_is_made_through_the_links_radio_and_is_found_there_again() {
    let mut settings = Settings::default();
    settings.guard.pairing.everywhere = true;
    let (bench, second) = two_radios([station(1)], settings).await;
    place(1, &second, &bench.sim).await;
    bench.call("ble", "pair", json!({"peripheral": id(1)})).await.unwrap();
    assert!(second.has_bond(address(1)));

    bench.call("ble", "disconnect", json!({"peripheral": id(1)})).await.unwrap();
    assert!(!second.has_link(address(1)));
    place(1, &bench.sim, &second).await;
    let unpaired = bench.call("ble", "unpair", json!({"peripheral": id(1)})).await.unwrap();
    assert_eq!(unpaired["changed"], true);
    assert!(!second.has_bond(address(1)));
}
