//! What happens to devices: restarts, power cuts, partitions, moves, new firmware and lies.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use bmahs_gateway::Gateway;
use bmahs_protocol::Datagram;
use serde_json::json;
use tokio::time::sleep;

use crate::{
    device::{Power, Role, Unit, merged},
    network::{self, Down, datagram, multicast},
    story::STORM,
    world::{World, chance, millis, now, pick, world},
};

const HEARTBEAT: Duration = Duration::from_secs(5);
/// The hosts that DHCP hands out. They are few, so that a device often gets one that another has just left.
const POOL: std::ops::Range<u8> = 10..26;

/// One device, through the storm.
struct Life {
    gateway: Arc<Gateway>,
    unit: usize,
}

pub async fn announce(gateway: Arc<Gateway>, unit: usize) {
    let (life, mut last) = (Life { gateway, unit }, None);
    sleep(millis(0..120)).await;
    loop {
        // Most of a run's time would go into writing and parsing the same heartbeat.
        let state = world().units[unit].changeable();
        last.take_if(|(known, _)| *known != state);
        let (_, announce) = last.get_or_insert_with(|| (state, datagram(&world().units[unit].datagram("announce"))));
        let Datagram::Announce(announce) = announce else { unreachable!() };
        life.send("announce", Datagram::Announce(announce.clone()));
        sleep(HEARTBEAT).await;
    }
}

/// Finishes with the storm, leaving the device in working order or switched off for good.
pub async fn befall(gateway: Arc<Gateway>, unit: usize) {
    let (life, role) = (Life { gateway, unit }, world().units[unit].role);
    // Some devices have a quiet life and some a wild one.
    let longest_peace = pick(&[4_000, 15_000, 40_000]);
    sleep(Duration::from_secs(1)).await;
    while pause(millis(0..longest_peace)).await {
        let is_off = world().units[unit].power == Power::Off;
        match role {
            Role::Steady => {}
            Role::Hostile => life.lie(),
            Role::Twin if is_off => life.boot().await,
            Role::Flaky | Role::Twin => life.suffer().await,
        }
    }
    if role == Role::Hostile || (role != Role::Steady && chance(20)) {
        life.switch_off();
    }
}

/// Now and then, cuts a device off just as a request sets out to it, which chance alone would seldom do.
pub fn ambush(world: &mut World, unit: usize) {
    let victim = &mut world.units[unit];
    if victim.role == Role::Flaky && now() < STORM && !victim.is_cut && chance(4) {
        tell!("{victim} is cut off");
        victim.is_cut = true;
        tokio::spawn(async move {
            pause(millis(0..12_000)).await;
            crate::world::world().units[unit].is_cut = false;
        });
    }
}

/// Now and then, gives a device other firmware just as a person is asked about a call to it.
pub fn update_during_question(world: &mut World, id: &str) {
    let Some(unit) = world.units.iter().position(|unit| unit.id == id) else { return };
    if world.units[unit].role == Role::Flaky && world.units[unit].power == Power::On && now() < STORM && chance(40) {
        crash(world, unit);
        let victim = &mut world.units[unit];
        tell!("{victim} restarts with new firmware");
        victim.change_firmware();
        victim.forget_lease();
        victim.epoch += 1;
        victim.boot = fastrand::u32(..);
    }
}

/// The program dies, and the host closes its connections.
fn crash(world: &World, unit: usize) {
    for connection in &world.connections {
        if (connection.unit, connection.epoch) == (unit, world.units[unit].epoch)
            && let Some(down) = &connection.down
        {
            let _ = down.send(Down::Close);
        }
    }
}

impl Life {
    async fn suffer(&self) {
        let outage = millis(0..pick(&[300, 3_000, 12_000, 75_000]));
        match fastrand::u8(..10) {
            0 => {
                self.crash();
                self.boot().await;
            }
            1 => {
                self.crash();
                self.change("gets new firmware", Unit::change_firmware);
                self.boot().await;
            }
            2 | 3 => {
                if chance(50) {
                    self.say("goodbye");
                    self.crash();
                }
                self.switch_off();
                pause(outage).await;
                self.boot().await;
            }
            4 => {
                self.change("is cut off", |unit| unit.is_cut = true);
                pause(outage).await;
                self.change("is reachable again", |unit| unit.is_cut = false);
            }
            5 => {
                self.change("becomes slow", |unit| unit.is_slow = true);
                pause(outage).await;
                self.change("is quick again", |unit| unit.is_slow = false);
            }
            6 => self.change("forgets its lease", Unit::forget_lease),
            // Some devices say goodbye when they lose their network, and keep their lease.
            7 => self.say("goodbye"),
            _ => {
                self.take_new_address();
                self.say("announce");
            }
        }
    }

    fn crash(&self) {
        crash(&world(), self.unit);
    }

    fn switch_off(&self) {
        self.change("loses power", |unit| (unit.power, unit.epoch) = (Power::Off, unit.epoch + 1));
    }

    async fn boot(&self) {
        let address = world().units[self.unit].address;
        let is_taken = |(index, unit): (usize, &Unit)| index != self.unit && unit.address == address;
        if world().units.iter().enumerate().any(is_taken) {
            self.take_new_address();
        }
        self.change("restarts", |unit| {
            (unit.power, unit.epoch, unit.boot) = (Power::Booting, unit.epoch + 1, fastrand::u32(..));
            unit.forget_lease();
        });
        pause(millis(0..2500)).await;
        self.change("is up", |unit| unit.power = Power::On);
        self.say("announce");
    }

    fn take_new_address(&self) {
        let is_free = |address: &SocketAddr| {
            let world = world();
            // At an address that the operator has named, a twin would rightly be preferred to the first.
            (world.units[self.unit].role != Role::Twin || world.fixed != Some(*address))
                && world.units.iter().all(|unit| unit.address != *address || unit.power == Power::Off)
        };
        let address = pick(&POOL.map(network::address).filter(is_free).collect::<Vec<_>>());
        self.change("moves", |unit| (unit.address, unit.epoch) = (address, unit.epoch + 1));
    }

    /// Sends datagrams in another device's name, or in names that it makes up.
    fn lie(&self) {
        let (own, victim, announce) = {
            let world = world();
            let victim = &world.units[fastrand::usize(..world.units.len())];
            (world.units[self.unit].address, victim.address, victim.datagram("announce"))
        };
        let (kind, nowhere) = (fastrand::u8(..3), network::address(200));
        let far = ["198.51.100.7:9527", "127.0.0.1:9527", "192.0.2.1:9527"].map(|far| far.parse().unwrap());
        let control = format!("tcp://{}", pick(&[own, victim, nowhere, pick(&far)]));
        let lies = match kind {
            0 => vec![json!({ "kind": "goodbye" })],
            // The victim's own address with its own id would be no lie.
            1 => vec![json!({ "control": format!("tcp://{}", pick(&[own, nowhere, pick(&far)])) })],
            _ => (0..12)
                .map(|_| json!({ "id": format!("made-up-{}", fastrand::u8(..)), "name": "", "control": control }))
                .collect(),
        };
        tell!("a lie about {}: {}", announce["id"], lies[0]);
        for lie in lies {
            multicast(&self.gateway, own, datagram(&merged(announce.clone(), lie)));
        }
    }

    fn say(&self, kind: &str) {
        let message = world().units[self.unit].datagram(kind);
        self.send(kind, datagram(&message));
    }

    fn send(&self, kind: &str, datagram: Datagram) {
        let from = {
            let world = world();
            let unit = &world.units[self.unit];
            let is_troubled = unit.role != Role::Steady && !world.is_calm;
            if unit.power != Power::On || unit.is_cut || (is_troubled && chance(15)) {
                return;
            }
            if is_troubled {
                tell!("{unit} sends its {kind}");
            }
            unit.address
        };
        multicast(&self.gateway, from, datagram);
    }

    fn change(&self, what: &str, change: impl FnOnce(&mut Unit)) {
        let unit = &mut world().units[self.unit];
        change(unit);
        tell!("{unit} {what}");
    }
}

/// Sleeps for `length` or to the end of the storm, and says whether that is still on.
pub async fn pause(length: Duration) -> bool {
    sleep(length.min(STORM.saturating_sub(now()))).await;
    now() < STORM
}
