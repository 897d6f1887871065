use bmahs_protocol::{Announce, Goodbye, Operation};

use super::*;
use crate::link::HelloError;

const HOME: &str = "tcp://10.0.0.1:9527";
const ELSEWHERE: &str = "tcp://10.0.0.2:9527";
const HOME_V6: &str = "tcp://[fd00::1]:9527";

/// A registry, a clock, and the devices that answer when it dials.
struct World {
    registry: Registry,
    now: Instant,
    devices: HashMap<Address, Hello>,
    dials: usize,
}

impl World {
    /// With a lamp that has announced itself at `HOME`.
    fn new() -> Self {
        let registry = Registry::new(Duration::from_secs(1800));
        let mut world = Self { registry, now: Instant::now(), devices: HashMap::new(), dials: 0 };
        world.plug(HOME, "first");
        world.announce(HOME, 5);
        world
    }

    /// With a lamp that also answers `ELSEWHERE`, and has announced that twice.
    fn with_two_addresses() -> Self {
        let mut world = Self::new();
        world.plug(ELSEWHERE, "first");
        world.announce(ELSEWHERE, 5);
        world.announce(ELSEWHERE, 5);
        assert_eq!(world.lamp(), Some((address(HOME), false)));
        world
    }

    /// With a lamp that is announced at `HOME`, but has given no hello there.
    fn only_announced() -> Self {
        let mut world = Self::new();
        world.goodbye(HOME);
        world.unplug(HOME);
        world.announce(HOME, 5);
        world
    }

    /// Devices with the same `instance` are one device.
    fn plug(&mut self, at: &str, instance: &str) {
        self.devices.insert(address(at), Hello { instance: instance.into(), ..hello("lamp") });
    }

    fn unplug(&mut self, at: &str) {
        self.devices.remove(&address(at));
    }

    fn announce(&mut self, at: &str, heartbeat: u64) {
        self.observe(&announce("lamp", heartbeat), at);
        self.work();
    }

    fn observe(&mut self, announce: &Announce, at: &str) {
        let address = address(at);
        self.registry.observe(Sighting { announce, sender: address.socket(), address }, self.now);
    }

    fn publish(&mut self, addresses: &[&str]) {
        let addresses: Vec<_> = addresses.iter().map(|at| address(at)).collect();
        self.registry.mdns_resolved(announce("lamp", 5), &addresses, self.now);
        self.work();
    }

    fn goodbye(&mut self, from: &str) {
        let goodbye = Goodbye { id: hello("lamp").id().clone(), ip: None, port: None };
        self.registry.goodbye(&goodbye, address(from).socket().unwrap().ip(), self.now);
        self.work();
    }

    fn wait(&mut self, seconds: u64) {
        self.now += Duration::from_secs(seconds);
        self.registry.tick(self.now);
        self.work();
    }

    fn refresh(&mut self) {
        self.registry.reread_all();
        self.work();
    }

    /// Does the jobs as the gateway does.
    fn work(&mut self) {
        while let Some(job) = self.registry.next_job(self.now) {
            self.dials += 1;
            let in_use = self.registry.get(&job.id).and_then(Entry::address).cloned().unwrap();
            let found = self.devices.get(&job.address).cloned();
            let error = found.is_none().then(|| HelloError::Unreachable("no answer".into()));
            match found {
                Some(hello) if job.address == in_use => self.registry.answered(&in_use, hello, self.now),
                Some(hello) => self.registry.contested(&job.address, hello, self.devices.get(&in_use), self.now),
                None => {}
            }
            self.registry.finish(&job, error.as_ref(), self.now);
        }
    }

    /// The lamp's address, and whether it has a twin.
    fn lamp(&self) -> Option<(Address, bool)> {
        self.registry.get("lamp").map(|entry| (entry.address().unwrap().clone(), entry.has_twin()))
    }
}

fn address(text: &str) -> Address {
    text.parse().unwrap()
}

fn hello(id: &str) -> Hello {
    Hello::new(id, "light", "Lamp", "A lamp.").operations([Operation::new("on", "Lights it.")])
}

fn announce(id: &str, heartbeat: u64) -> Announce {
    let Hello { identity, status, .. } = hello(id);
    Announce { identity, status, control: None, heartbeat: Duration::from_secs(heartbeat) }
}

fn announce_named(name: &str) -> Announce {
    let mut announce = announce("lamp", 5);
    announce.identity.name = name.into();
    announce
}

#[test]
fn promise_10_firmware_that_no_announce_told_of_is_checked_again() {
    let mut world = World::new();
    let trial = hello("lamp").operations([Operation::new("blink", "Blinks.")]);
    world.registry.answered(&address(HOME), trial, world.now);
    for _ in 0..3 {
        world.announce(HOME, 5);
    }
    assert_eq!((world.registry.get("lamp").unwrap().tools().count(), world.dials), (1, 3));
}

#[test]
fn promise_10_firmware_that_is_announced_while_a_move_is_checked_is_read_afterwards() {
    let mut world = World::new();
    world.unplug(HOME);
    world.plug(ELSEWHERE, "first");
    world.observe(&announce("lamp", 5), ELSEWHERE);
    let slow_check = world.registry.next_job(world.now).unwrap();
    world.registry.pin(&address(ELSEWHERE), world.devices[&address(ELSEWHERE)].clone(), world.now);

    let updated = hello("lamp").operations([Operation::new("blink", "Blinks.")]);
    let mut announced = announce("lamp", 5);
    announced.identity.capabilities.push("blink".into());
    world.devices.insert(address(ELSEWHERE), updated.clone());
    world.observe(&announced, ELSEWHERE);
    world.work();
    for _ in 0..10 {
        world.wait(1);
    }
    world.registry.finish(&slow_check, None, world.now);
    world.wait(5);
    assert_eq!(world.registry.get("lamp").unwrap().hello.as_ref().unwrap().operations, updated.operations);
}

#[test]
fn promise_10_the_first_announce_after_a_move_is_not_compared_with_one_from_before() {
    let mut world = World::only_announced();
    let trial = hello("lamp").operations([Operation::new("blink", "Blinks.")]);
    world.devices.insert(address(ELSEWHERE), trial);
    world.announce(ELSEWHERE, 5);
    assert_eq!(world.registry.get("lamp").unwrap().tools().count(), 2);

    world.plug(ELSEWHERE, "second");
    world.announce(ELSEWHERE, 5);
    assert_eq!(world.registry.get("lamp").unwrap().tools().count(), 1);
}

#[test]
fn promise_1_a_device_of_another_name_replaces_one_that_was_only_announced() {
    let mut world = World::only_announced();
    let link = world.registry.get("lamp").unwrap().link.clone();
    world.devices.insert(address(ELSEWHERE), Hello::new("lamp", "light", "Heater", "A heater."));
    world.announce(ELSEWHERE, 100);
    assert!(link.gone.is_cancelled());
    // It lives as long as its own heartbeat says.
    world.wait(200);
    assert_eq!(world.lamp(), Some((address(ELSEWHERE), false)));
}

#[test]
fn promise_10_a_device_expires_after_twelve_heartbeats_within_the_limits() {
    for (heartbeat, lifetime) in [(5, 60), (20, 240), (1000, 1800)] {
        let mut world = World::new();
        world.announce(HOME, heartbeat);
        world.wait(lifetime - 1);
        assert!(world.lamp().is_some(), "hb {heartbeat}");
        world.wait(1);
        assert!(world.lamp().is_none(), "hb {heartbeat}");
    }
}

#[test]
fn promise_10_a_device_in_mdns_lives_as_long_as_its_record() {
    let mut world = World::new();
    world.publish(&[HOME]);
    world.wait(3600);
    assert_eq!(world.lamp(), Some((address(HOME), false)));
    world.registry.mdns_removed(hello("lamp").id(), &[address(HOME)], world.now);
    world.wait(1);
    assert_eq!(world.lamp(), None);
}

#[test]
fn promise_10_a_goodbye_counts_only_from_the_device() {
    let mut world = World::new();
    world.goodbye(ELSEWHERE);
    assert!(world.lamp().is_some());
    world.goodbye(HOME);
    assert!(world.lamp().is_none());
}

#[test]
fn promise_10_a_move_is_seen_in_an_mdns_record_that_still_lists_the_old_address() {
    let mut world = World::new();
    world.unplug(HOME);
    world.plug(ELSEWHERE, "first");
    world.publish(&[HOME, ELSEWHERE]);
    assert_eq!(world.lamp(), Some((address(ELSEWHERE), false)));
}

#[test]
fn promise_10_a_device_heard_only_on_its_other_network_is_reached_there() {
    let mut world = World::new();
    world.plug(ELSEWHERE, "first");
    world.announce(ELSEWHERE, 5);
    world.unplug(HOME);
    for expected in [HOME, ELSEWHERE] {
        world.wait(5);
        world.announce(ELSEWHERE, 5);
        assert_eq!(world.lamp(), Some((address(expected), false)));
    }
}

#[test]
fn promise_1_a_twin_gets_the_id_only_when_the_first_has_expired() {
    let mut world = World::new();
    world.plug(ELSEWHERE, "second");
    world.announce(ELSEWHERE, 5);
    world.unplug(HOME);
    for _ in 0..12 {
        world.refresh();
        assert_eq!(world.lamp(), Some((address(HOME), true)));
        world.wait(5);
        world.announce(ELSEWHERE, 5);
    }
    assert_eq!(world.lamp(), Some((address(ELSEWHERE), false)));
}

#[test]
fn promise_1_a_twin_at_a_second_address_of_the_device_is_found_out_by_its_announce() {
    let mut world = World::with_two_addresses();
    world.plug(ELSEWHERE, "twin");
    world.observe(&announce_named("Twin"), ELSEWHERE);
    world.work();
    assert_eq!(world.lamp(), Some((address(HOME), true)));
}

#[test]
fn promise_1_an_identical_twin_at_a_second_address_is_found_out_by_the_silence_before_it() {
    let mut world = World::with_two_addresses();
    world.plug(ELSEWHERE, "twin");
    for _ in 0..4 {
        world.wait(5);
        world.announce(HOME, 5);
    }
    world.announce(ELSEWHERE, 5);
    assert_eq!(world.lamp(), Some((address(HOME), true)));

    // Devices say goodbye twice, and the second must not be taken for the lamp's.
    world.goodbye(ELSEWHERE);
    world.goodbye(ELSEWHERE);
    assert_eq!(world.lamp(), Some((address(HOME), false)));
}

#[test]
fn promise_1_a_refresh_finds_out_a_twin_at_a_second_address() {
    let mut world = World::with_two_addresses();
    world.plug(ELSEWHERE, "twin");
    world.refresh();
    assert_eq!(world.lamp(), Some((address(HOME), true)));
}

#[test]
fn promise_1_a_known_twin_does_not_take_over_by_moving_while_the_first_is_silent() {
    let mut world = World::new();
    world.plug(ELSEWHERE, "twin");
    world.announce(ELSEWHERE, 5);
    world.unplug(HOME);
    world.plug(HOME_V6, "twin");
    world.announce(HOME_V6, 5);
    assert_eq!(world.lamp(), Some((address(HOME), true)));
}

#[test]
fn promise_1_twins_that_swap_addresses_are_told_from_a_restart() {
    let mut world = World::new();
    world.plug(ELSEWHERE, "twin");
    world.announce(ELSEWHERE, 5);
    for (at_home, is_replaced) in [("restarted", false), ("twin", true), ("restarted", true)] {
        world.wait(1);
        world.plug(HOME, at_home);
        world.refresh();
        let replaced_at = world.registry.get("lamp").unwrap().replaced_at;
        assert_eq!(replaced_at == Some(world.now), is_replaced, "{at_home}");
    }
}

#[test]
fn promise_12_a_claim_that_keeps_failing_is_tried_ever_more_rarely_until_the_device_falls_silent() {
    let mut world = World::new();
    let before = world.dials;
    for _ in 0..24 {
        world.announce(HOME, 5);
        world.announce(ELSEWHERE, 5);
        world.wait(5);
    }
    assert_eq!(world.dials - before, 7);

    world.unplug(HOME);
    world.plug(ELSEWHERE, "first");
    world.wait(5);
    world.announce(ELSEWHERE, 5);
    assert_eq!(world.lamp(), Some((address(ELSEWHERE), false)));
}

#[test]
fn promise_1_devices_of_two_names_are_twins_even_if_both_hellos_give_one_address() {
    let mut world = World::new();
    for (at, name) in [(HOME, "Lamp"), (ELSEWHERE, "Twin")] {
        let hello = Hello { control: Some(address(HOME)), ..Hello::new("lamp", "light", name, "A lamp.") };
        world.devices.insert(address(at), hello);
    }
    world.announce(ELSEWHERE, 5);
    assert_eq!(world.lamp(), Some((address(HOME), true)));
}

#[test]
fn promise_12_announces_that_differ_between_two_addresses_cause_no_dials() {
    let mut world = World::with_two_addresses();
    let dials_in_a_heartbeat = |world: &mut World| {
        let before = world.dials;
        world.observe(&announce_named("La"), ELSEWHERE);
        world.announce(HOME, 5);
        world.wait(5);
        world.dials - before
    };
    assert_eq!([(); 3].map(|()| dials_in_a_heartbeat(&mut world)), [1, 0, 0]);
}

#[test]
fn promise_12_an_address_that_the_hello_names_is_never_dialled_to_prove_it() {
    let mut world = World::new();
    world.devices.insert(address(HOME), Hello { control: Some(address(ELSEWHERE)), ..hello("lamp") });
    world.refresh();
    world.announce(ELSEWHERE, 5);
    world.announce(ELSEWHERE, 5);
    let before = world.dials;
    for _ in 0..3 {
        world.observe(&announce_named("Renamed"), ELSEWHERE);
        world.announce(HOME, 5);
        world.wait(5);
    }
    assert_eq!(world.dials - before, 1, "only the hello is read again");
}

#[test]
fn promise_1_a_conflict_ends_when_the_twin_falls_silent() {
    let mut world = World::new();
    world.announce(HOME, 100);
    world.plug(ELSEWHERE, "second");
    world.announce(ELSEWHERE, 5);
    assert_eq!(world.lamp(), Some((address(HOME), true)));
    world.wait(60);
    assert_eq!(world.lamp(), Some((address(HOME), false)));
}

#[test]
fn promise_1_an_address_in_an_mdns_record_is_not_taken_for_the_same_device() {
    for (twin, announces) in [(ELSEWHERE, false), (HOME_V6, true)] {
        let mut world = World::new();
        world.plug(twin, "second");
        world.publish(&[HOME, twin]);
        if announces {
            world.announce(twin, 5);
        }
        assert_eq!(world.lamp(), Some((address(HOME), true)), "{twin}");
    }
}

#[test]
fn promise_1_a_twin_does_not_take_over_by_its_ipv6_address() {
    let mut world = World::new();
    let twin = [ELSEWHERE, "tcp://[fd00::2]:9527"];
    for at in &twin {
        world.plug(at, "second");
    }
    world.publish(&[HOME, twin[0], twin[1]]);
    world.unplug(HOME);
    world.refresh();
    assert_eq!(world.lamp(), Some((address(HOME), true)));
}

#[test]
fn promise_12_an_ipv6_address_in_mdns_is_dialled_only_when_needed() {
    let mut world = World::new();
    world.plug(HOME_V6, "first");
    for _ in 0..3 {
        world.publish(&[HOME, HOME_V6]);
        world.wait(5);
    }
    assert_eq!(world.dials, 1);
    world.unplug(HOME);
    world.refresh();
    assert_eq!(world.lamp(), Some((address(HOME_V6), false)));
}

#[test]
fn promise_12_an_address_that_works_without_announcing_is_read_once_not_polled() {
    let mut world = World::new();
    world.plug(ELSEWHERE, "first");
    world.announce(ELSEWHERE, 5);
    let before = world.dials;
    for _ in 0..100 {
        world.wait(5);
        world.announce(ELSEWHERE, 5);
    }
    assert_eq!((world.dials - before, world.lamp()), (1, Some((address(HOME), false))));
}

#[test]
fn promise_8_a_full_registry_forgets_the_oldest_that_never_said_hello() {
    let mut world = World::new();
    for number in 0..MAX_DEVICES {
        world.observe(&announce(&format!("ghost-{number}"), 5), ELSEWHERE);
    }
    assert_eq!(world.registry.visible().count(), MAX_DEVICES);
    assert_eq!(["lamp", "ghost-0", "ghost-1"].map(|id| world.registry.get(id).is_some()), [true, false, true]);
}

#[test]
fn an_announce_does_not_stand_in_for_a_hello_that_is_to_be_read_again() {
    let mut world = World::new();
    world.registry.reread_all();
    world.observe(&announce("lamp", 5), HOME);
    assert!(!world.registry.get("lamp").unwrap().is_current());
    world.work();
    assert!(world.registry.get("lamp").unwrap().is_current());
}

#[test]
fn promise_8_little_is_kept_of_a_wordy_announce() {
    let (mut world, long) = (World::new(), "x".repeat(2000));
    let mut wordy = announce("ghost", 5);
    (wordy.identity.name, wordy.status.holder) = (long.clone(), Some(long));
    wordy.identity.capabilities = vec!["a".into(); 1000];
    world.observe(&wordy, ELSEWHERE);
    let ghost = world.registry.get("ghost").unwrap();
    assert_eq!((ghost.identity().name.len(), ghost.identity().capabilities.len()), (600, 0));
    assert_eq!(ghost.status.holder.as_deref(), Some("…"));
}

#[tokio::test]
async fn promise_10_a_hosted_device_arrives_and_leaves_when_it_is_shown_and_hidden() {
    let mut registry = Registry::default();
    let host = Host::new(Adapter);
    for is_shown in [false, false, true, true, false] {
        let listing = Listing { only: (!is_shown).then_some(&[]), ..Listing::default() };
        registry.host(host.clone().into(), listing, Instant::now());
    }
    registry.remove(hello("adapter").id(), "stopped");
    let events: Vec<_> = registry.journal.from(0).map(|(_, record)| record.event).collect();
    assert_eq!(events, [Happening::Arrived, Happening::Left]);
}

struct Adapter;

#[bmahs_device::async_trait]
impl bmahs_device::Device for Adapter {
    fn hello(&self) -> Hello {
        hello("adapter")
    }

    async fn call(&self, _: bmahs_device::Call, _: bmahs_device::Context) -> bmahs_device::Outcome {
        Ok(Fields::new())
    }
}

#[test]
fn a_device_that_is_back_from_an_outage_does_not_wait_out_the_delay_of_its_failures() {
    let mut world = World::new();
    world.unplug(HOME);
    for _ in 0..10 {
        world.refresh();
    }
    world.wait(40);
    // The dial that its first announce brings about fails too.
    world.announce(HOME, 5);
    world.plug(HOME, "first");
    world.wait(5);
    world.announce(HOME, 5);
    assert_eq!(world.registry.get("lamp").unwrap().fault, None);
}
