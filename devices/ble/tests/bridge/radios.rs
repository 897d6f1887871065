//! Several radios that hear the same peripherals.

use bmahs_ble::{
    central::Central,
    radio::{
        NamedRadio,
        esphome::{Proxy, ProxySettings},
        sim::{Adapter, Fault},
    },
};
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
    start_with(first.clone(), vec![named("first", &first), named("second", second)], settings).await
}

async fn start_with(sim: Sim, radios: Vec<NamedRadio>, settings: Settings) -> Bench {
    let bridge = Bridge::with_radios(radios, settings, tokio::runtime::Handle::current());
    Bench::start(sim, bridge.with_adapter(Workbench::default())).await
}

fn named(name: &str, sim: &Sim) -> NamedRadio {
    NamedRadio::new(name, Arc::new(sim.clone()))
}

/// Returns how many events of that name the peripheral has sent since the last call.
fn count_events(bench: &Bench, number: u16, name: &str) -> usize {
    let mut receivers = bench.listed.1.lock();
    let events = receivers.get_mut(&id(number)).unwrap();
    std::iter::from_fn(|| events.try_recv().ok()).filter(|event| event.name == name).count()
}

fn heard_by(bench: &Bench, number: u16) -> String {
    bench.hosted(&id(number)).device.unwrap().heard_by().unwrap().radio
}

async fn radio_states(bench: &Bench) -> Value {
    bench.call("ble", "scan", json!({"seconds": 0})).await.unwrap()["radios"].take()
}

fn may_pair() -> Settings {
    let mut settings = Settings::default();
    settings.guard.pairing.everywhere = true;
    settings
}

/// Puts the peripheral near one radio and far from the other, and waits until both have heard it there.
async fn place(number: u16, near: &Sim, far: &Sim) {
    near.set_rssi(address(number), STRONG);
    far.set_rssi(address(number), WEAK);
    pass(2).await;
}

/// Returns the sighting as a proxy gives it that may be so many seconds behind.
fn lagging(sighting: Sighting, seconds: u64) -> Sighting {
    Sighting { not_before: Some(bmahs_ble::Time::now().earlier_by(Duration::from_secs(seconds))), ..sighting }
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

#[tokio::test]
async fn the_radios_thread_may_pause_for_proxies_but_not_beside_an_adapter() {
    let can_be_paced = |radios| {
        let Settings { guard, bonds, .. } = Settings::default();
        Central::new(radios, guard, bonds, tokio::runtime::Handle::current()).can_be_paced()
    };
    let settings = ProxySettings { address: "127.0.0.1".parse().unwrap(), key: None, mac: None };
    let proxy = || NamedRadio::new("proxy", Arc::new(Proxy::new(settings.clone())));
    assert!(can_be_paced(vec![proxy()]));
    assert!(!can_be_paced(vec![proxy(), named("adapter", &Sim::default())]));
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
    assert_eq!(count_events(&bench, 1, "button"), 3);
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
    let (bench, second) = two_radios([station(1)], may_pair()).await;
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

#[tokio::test(start_paused = true)]
async fn a_press_without_a_number_is_one_event_however_late_two_more_radios_bring_it() {
    let first = Sim::default();
    let [second, third] = [first.another_radio(), first.another_radio()];
    let radios = vec![named("first", &first), named("second", &second), named("third", &third)];
    let bench = start_with(first, radios, Settings::default()).await;
    let press = || bthome(1, &[0x44, 0x3a, 1]);
    for _ in 0..3 {
        for (radio, lag, pause) in [(&bench.sim, 0, 3), (&second, 3, 4), (&third, 7, 3)] {
            assert!(radio.advertise(lagging(press(), lag)));
            pass(pause).await;
        }
    }
    assert_eq!(count_events(&bench, 1, "button"), 3);
}

#[tokio::test(start_paused = true)]
async fn a_button_that_is_carried_to_another_radio_still_counts() {
    let (bench, second) = two_radios([thermometer(2)], Settings::default()).await;
    for radio in [&bench.sim, &second, &bench.sim] {
        pass(5).await;
        assert!(radio.advertise(lagging(bthome(1, &[0x44, 0x3a, 1]), 1)));
    }
    pass(1).await;
    assert_eq!(count_events(&bench, 1, "button"), 3);
}

#[tokio::test(start_paused = true)]
async fn the_backlog_of_a_stalled_radio_neither_opens_a_closed_door_nor_makes_it_younger() {
    let (bench, second) = two_radios([], Settings::default()).await;
    let door = |is_open| bthome(1, &[0x44, 0x1a, is_open]);
    for radio in [&bench.sim, &second] {
        assert!(radio.advertise(door(0)));
    }
    for is_open in [1, 0] {
        pass(5).await;
        assert!(bench.sim.advertise(door(is_open)));
    }
    pass(30).await;
    for is_open in [1, 0] {
        assert!(second.advertise(lagging(door(is_open), 40)));
        sleep(Duration::from_millis(100)).await;
        let reading = bench.read(1).await.unwrap()["readings"]["door"].take();
        assert!(reading["value"] == false && reading["age_s"].as_f64() >= Some(30.0), "{reading}");
    }

    // Once it has caught up, what only it hears is news again.
    pass(3).await;
    assert!(second.advertise(door(1)));
    pass(1).await;
    assert_eq!(bench.read(1).await.unwrap()["readings"]["door"]["value"], true);
}

#[tokio::test(start_paused = true)]
async fn a_peripheral_says_which_radio_hears_it_best_and_moves_when_that_dies() {
    let (bench, second) = two_radios([thermometer(1)], Settings::default()).await;
    place(1, &second, &bench.sim).await;
    assert_eq!(heard_by(&bench, 1), "second");
    let scan = bench.call("ble", "scan", json!({"seconds": 0})).await.unwrap();
    assert_eq!([&scan["peripherals"][0]["radio"], &scan["peripherals"][0]["rssi"]], [&json!("second"), &json!(STRONG)]);

    second.set_adapter(Adapter::Off);
    pass(4).await;
    assert_eq!(heard_by(&bench, 1), "first");
    let radios = radio_states(&bench).await;
    assert_eq!([&radios[0]["state"], &radios[1]["state"]], ["scanning", "down"]);
}

#[tokio::test(start_paused = true)]
async fn a_dead_radio_is_missed_only_by_those_that_depend_on_it() {
    let first = Sim::default();
    let second = first.another_radio();
    let [only_first, only_second, both] = [1, 2, 3];
    for number in [only_first, only_second, both] {
        first.add(thermometer(number));
    }
    second.set_rssi(address(only_first), Sim::OUT_OF_RANGE);
    first.set_rssi(address(only_second), Sim::OUT_OF_RANGE);
    let bench = start(first, &second, Settings::default()).await;
    pass(2).await;
    let have_missed = || [only_first, only_second, both].map(|number| count_events(&bench, number, "missed") > 0);
    second.set_adapter(Adapter::Off);
    pass(4).await;
    assert_eq!(have_missed(), [false, true, true]);
    pass(4).await;
    assert_eq!(have_missed(), [false, true, false]);
    assert!(bench.read(only_second).await.unwrap()["note"].as_str().unwrap().contains("switched off"));
    assert_eq!(bench.read(both).await.unwrap()["note"], Value::Null);
}

#[tokio::test(start_paused = true)]
async fn a_write_under_way_when_its_radio_hangs_is_in_doubt_and_is_not_sent_through_the_other() {
    let (bench, second) = two_radios([plug(1).advertising_while_connected()], granting(&[1])).await;
    place(1, &bench.sim, &second).await;
    switch_on(&bench, 1).await.unwrap();
    bench.with(1, |it| it.fault = Some(Fault::Mute));
    let (outcome, ()) = tokio::join!(switch_on(&bench, 1), async {
        pass(1).await;
        bench.sim.set_adapter(Adapter::Off);
        bench.with(1, |it| it.fault = None);
    });
    assert_eq!(outcome.unwrap_err().code, Code::OutcomeUnknown);
    pass(60).await;
    assert_eq!(bench.with(1, |it| it.writes.len()), 1);
    switch_on(&bench, 1).await.unwrap();
    assert!(second.has_link(address(1)));
}

#[tokio::test(start_paused = true)]
async fn a_radio_that_has_just_hung_costs_a_call_no_more_than_a_question() {
    let (bench, second) = two_radios([station(1), station(2)], Settings::default()).await;
    place(1, &bench.sim, &second).await;
    place(2, &second, &bench.sim).await;
    bench.sim.set_adapter(Adapter::Hung);
    let began = tokio::time::Instant::now();
    for outcome in join_all([bench.read(1), bench.read(2)]).await {
        outcome.unwrap();
    }
    // The clock is the test's own, so this does not depend on the machine.
    assert!(began.elapsed() < Duration::from_secs(3));
    assert!(second.has_link(address(1)) && second.has_link(address(2)));
}

#[tokio::test(start_paused = true)]
async fn a_newcomer_is_dialled_by_the_nearer_radio_even_if_the_other_reports_it_first() {
    let (bench, second) = two_radios([], Settings::default()).await;
    bench.sim.set_rssi(address(1), WEAK);
    second.set_rssi(address(1), STRONG);
    sleep(Duration::from_millis(500)).await;
    bench.sim.add(station(1));
    assert!(bench.sim.advertise(station(1).sighting));
    until("it is a device", || bench.ids() == [id(1)]).await;
    bench.read(1).await.unwrap();
    assert!(second.has_link(address(1)));
}

#[tokio::test(start_paused = true)]
async fn a_proxy_takes_no_more_links_than_it_has_slots_and_one_without_any_is_never_dialled() {
    let (bench, second) = two_radios((1..=3).map(station), Settings::default()).await;
    bench.sim.imitate_proxy(0);
    second.imitate_proxy(2);
    for number in 1..=3 {
        place(number, &bench.sim, &second).await;
    }
    for number in 1..=3 {
        bench.read(number).await.unwrap();
        assert!(second.has_link(address(number)));
        assert!((1..=3).filter(|number| second.has_link(address(*number))).count() <= 2);
        if number == 1 {
            let radios = radio_states(&bench).await;
            assert_eq!([&radios[0]["slots"], &radios[1]["free_slots"], &radios[1]["slots"]], [0, 1, 2]);
        }
    }

    second.set_rssi(address(1), Sim::OUT_OF_RANGE);
    pass(90).await;
    assert!(bench.read(1).await.unwrap_err().message.contains("cannot connect"));
}

#[tokio::test(start_paused = true)]
async fn a_bonded_peripheral_stays_on_its_radio_across_a_restart_until_it_is_unpaired() {
    for is_proxy in [false, true] {
        let settings = may_pair();
        let (bench, second) = two_radios([station(1)], settings.clone()).await;
        if is_proxy {
            second.imitate_proxy(3);
        }
        place(1, &second, &bench.sim).await;
        let peripheral = json!({"peripheral": id(1)});
        bench.call("ble", "pair", peripheral.clone()).await.unwrap();
        bench.bridge.stop().await;

        let bench = start(bench.sim, &second, settings).await;
        place(1, &bench.sim, &second).await;
        bench.read(1).await.unwrap();
        assert!(second.has_link(address(1)));
        assert_eq!(second.resumed_bonds(), 1);

        if is_proxy {
            second.set_adapter(Adapter::Off);
            pass(2).await;
            assert!(bench.read(1).await.unwrap_err().message.contains("paired with the radio \"second\""));
            second.set_adapter(Adapter::On);
            pass(30).await;
        }
        assert_eq!(bench.call("ble", "unpair", peripheral).await.unwrap()["changed"], true);
        pass(2).await;
        bench.read(1).await.unwrap();
        assert!(bench.sim.has_link(address(1)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_machine_with_only_proxies_does_not_miss_its_adapter() {
    let adapter = Sim::default();
    let proxy = adapter.another_radio();
    adapter.set_adapter(Adapter::Off);
    adapter.add(thermometer(1));
    let mut settings = Settings::default();
    settings.peripherals.insert(address(2), Default::default());
    let radios = vec![NamedRadio::adapter(Arc::new(adapter.clone())), named("hall", &proxy)];
    let bench = start_with(adapter, radios, settings).await;
    let watched = bench.call(&id(1), "watch", json!({"seconds": 5})).await.unwrap();
    assert_eq!(watched["note"], Value::Null);
    assert_eq!([1, 2].map(|number| count_events(&bench, number, "missed")), [0, 0]);
    let radios = radio_states(&bench).await;
    assert_eq!(radios, json!([{"name": "hall", "backend": "sim", "state": "scanning", "free_slots": 5, "slots": 5}]));
}

#[tokio::test(start_paused = true)]
async fn radios_come_and_go_while_the_others_keep_their_links() {
    let first = Sim::default();
    let second = first.another_radio();
    first.add(station(1));
    first.add(station(2));
    first.set_rssi(address(2), Sim::OUT_OF_RANGE);
    let staying = named("first", &first);
    let bench = start_with(first, vec![staying.clone()], Settings::default()).await;
    bench.read(1).await.unwrap();

    bench.bridge.set_radios(vec![staying.clone(), named("second", &second)]).await;
    until("the new radio has heard it", || bench.ids().contains(&id(2))).await;
    bench.read(2).await.unwrap();
    bench.bridge.set_radios(vec![staying]).await;
    assert!(second.is_closed() && !second.has_link(address(2)));
    assert!(!bench.sim.is_closed() && bench.sim.has_link(address(1)));
    bench.bridge.stop().await;
    assert!(bench.sim.is_closed());
}

#[tokio::test(start_paused = true)]
async fn a_late_copy_of_an_encrypted_packet_is_no_replay() {
    let mut settings = Settings::default();
    settings.peripherals.entry(address(1)).or_default().key = "000102030405060708090a0b0c0d0e0f".parse().ok();
    let (bench, second) = two_radios([], settings).await;
    // These have the counters 1 and 2, and a battery at 91 and 92 %.
    let [older, newer] =
        ["410b170100000032acff78", "41d4b0020000001b3211df"].map(|packet| bthome(1, &hex::decode(packet).unwrap()));
    for (radio, packet, lag) in [(&bench.sim, &older, 0), (&bench.sim, &newer, 0), (&second, &older, 6)] {
        assert!(radio.advertise(lagging(packet.clone(), lag)));
        pass(3).await;
    }
    let result = bench.read(1).await.unwrap();
    assert!(result["readings"]["battery"]["value"] == 92 && result["note"].is_null(), "{result}");

    // The radio that brought it first cannot be late with it, so this one is a recording.
    assert!(bench.sim.advertise(older));
    pass(1).await;
    assert!(bench.read(1).await.unwrap()["note"].as_str().unwrap().contains("was not used"));
}

#[tokio::test(start_paused = true)]
async fn what_a_system_goes_on_listing_does_not_look_new_after_a_proxys_packet() {
    // This thermometer puts hundredths of a degree in the company id.
    let listing = |ids: &[u16]| {
        let manufacturer_data = ids.iter().map(|id| (*id, vec![0x94, 0x11, 0, 0, 0, 0x50, 8])).collect();
        let local_name = Some("sps".into());
        Sighting::new(address(1), Advertisement { local_name, manufacturer_data, ..Default::default() })
    };
    let (bench, proxy) = two_radios([], Settings::default()).await;
    for (radio, ids) in [(&bench.sim, &[2000][..]), (&proxy, &[2100]), (&bench.sim, &[2000, 2100])] {
        assert!(radio.advertise(listing(ids)));
        pass(3).await;
    }
    assert_eq!(bench.read(1).await.unwrap()["readings"]["temperature"]["value"], 21.0);
}

#[tokio::test(start_paused = true)]
async fn a_packet_that_a_lagging_radio_brings_after_a_later_one_is_missed_and_undoes_nothing() {
    let (bench, second) = two_radios([], Settings::default()).await;
    let door = |packet_id, is_open| bthome(1, &[0x44, 0x00, packet_id, 0x1a, is_open]);
    assert!(bench.sim.advertise(door(3, 0)));
    pass(2).await;
    assert_eq!(count_events(&bench, 1, "missed"), 0);
    assert!(second.advertise(lagging(door(2, 1), 3)));
    pass(1).await;
    assert_eq!(count_events(&bench, 1, "missed"), 1);
    assert_eq!(bench.read(1).await.unwrap()["readings"]["door"]["value"], false);
}

#[tokio::test(start_paused = true)]
async fn a_call_names_the_fault_of_the_only_radio_that_heard_the_peripheral() {
    let (bench, second) = two_radios([], Settings::default()).await;
    bench.sim.set_rssi(address(1), Sim::OUT_OF_RANGE);
    bench.sim.add(station(1));
    pass(2).await;
    second.set_adapter(Adapter::Off);
    pass(90).await;
    let failure = bench.read(1).await.unwrap_err();
    assert!(failure.message.contains("switched off"), "{failure}");
}

#[tokio::test(start_paused = true)]
async fn unpairing_waits_for_the_radio_that_has_the_bond() {
    let (bench, second) = two_radios([station(1)], may_pair()).await;
    second.imitate_proxy(3);
    place(1, &second, &bench.sim).await;
    let peripheral = json!({"peripheral": id(1)});
    bench.call("ble", "pair", peripheral.clone()).await.unwrap();
    second.set_adapter(Adapter::Off);
    pass(40).await;
    let failure = bench.call("ble", "unpair", peripheral.clone()).await.unwrap_err();
    assert!(failure.message.contains("paired with the radio \"second\""), "{failure}");
    second.set_adapter(Adapter::On);
    assert_eq!(bench.call("ble", "unpair", peripheral).await.unwrap()["changed"], true);
}

#[tokio::test(start_paused = true)]
async fn late_copies_do_not_join_presses_that_the_prompt_radio_tells_apart() {
    let (bench, second) = two_radios([], Settings::default()).await;
    let press = || bthome(1, &[0x44, 0x3a, 1]);
    for _ in 0..6 {
        assert!(bench.sim.advertise(press()));
        sleep(Duration::from_millis(1500)).await;
        assert!(second.advertise(lagging(press(), 2)));
        sleep(Duration::from_millis(1500)).await;
    }
    assert_eq!(count_events(&bench, 1, "button"), 6);
}

#[tokio::test(start_paused = true)]
async fn a_door_whose_radio_is_down_says_so() {
    let (bench, second) = two_radios([], Settings::default()).await;
    assert!(second.advertise(bthome(1, &[0x44, 0x1a, 0])));
    pass(1).await;
    let trouble = || bench.hosted(&id(1)).device.unwrap().trouble();
    assert_eq!(trouble(), None);
    second.set_adapter(Adapter::Off);
    pass(4).await;
    assert!(trouble().unwrap().advice.contains("switched off"));
    second.set_adapter(Adapter::On);
    pass(30).await;
    assert_eq!(trouble(), None);
}
