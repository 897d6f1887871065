//! A gateway with a simulated radio, for what neither shows alone.

use std::path::Path;

use bmahs_ble::radio::{
    Properties,
    sim::{Fault, Peripheral},
};
use bmahs_ble_decode::{parse_uuid, uuid16};
use bmahs_device::Progress;
use bmahs_gateway::{
    Gateway,
    batch::BatchStep,
    owner::Owner,
    rules::{NewRule, Role, Rules, RulesOptions},
    session::{CallArgs, CallTarget, Intent, Session, SessionOptions},
    wait::{self, EventFilter},
};
use bmahs_protocol::{Fields, fields};

use super::*;
use crate::config::FullConfig;

/// Returns the events called `name` that come within some seconds.
async fn wait(session: &Session, devices: &[&str], name: &str) -> Vec<Fields> {
    let devices = devices.iter().map(|id| id.to_string()).collect();
    let wanted = EventFilter { devices, name: Some(name.into()), ..EventFilter::default() };
    wait::events(session, &wanted, None, Duration::from_secs(8), &session.context(Progress::default()))
        .await
        .unwrap()
        .events
}

fn start(sim: &Sim, scratch: &Path) -> Arc<Session> {
    start_with(sim, scratch, Settings::default())
}

fn start_with(sim: &Sim, scratch: &Path, settings: Settings) -> Arc<Session> {
    let bridge = Bridge::on_runtime(Arc::new(sim.clone()), settings, tokio::runtime::Handle::current());
    let gateway = Gateway::start(Config::confined(scratch), FullConfig::default().live, vec![Arc::new(bridge)]);
    Owner::new(&gateway, "ann", SessionOptions::default()).session
}

#[tokio::test(start_paused = true)]
async fn a_configured_peripheral_is_listened_for_before_its_control_is_refused() {
    let scratch = tempfile::tempdir().unwrap();
    let sim = Sim::default();
    let [curtain, absent] = [1, 2].map(|last| Address::Mac([0xc2, 0, 0, 0, 0, last]));
    let settings = Settings {
        profiles: Profiles::load(ProfilePaths::default()).unwrap(),
        peripherals: [curtain, absent].map(|address| (address, PeripheralSettings::default())).into(),
        ..Settings::default()
    };
    let session = start_with(&sim, scratch.path(), settings);
    let context = session.context(Progress::default());
    let stop = async |address: Address| {
        let args = CallArgs::Json(&Fields::new());
        session
            .call(CallTarget::Named(&address.device_id()), "stop", args, Intent::Any, &context)
            .await
            .outcome
            .unwrap_err()
    };
    let (refusal, ()) = tokio::join!(stop(curtain), async {
        tokio::time::sleep(Duration::from_secs(2)).await;
        sim.add(Peripheral::new(curtain, "Curtain"));
        tokio::time::sleep(Duration::from_secs(2)).await;
        sim.add(Peripheral::new(curtain, "Curtain").service_data(uuid16(0xfd3d), &[b'c', 0xc0, 80, 0, 0x51, 0]));
    });
    assert_eq!(refusal.code.name(), "denied", "it has the control, and lacks only the grant");
    assert!(stop(absent).await.message.contains("not been heard yet"));
}

#[tokio::test(start_paused = true)]
async fn the_press_that_makes_a_button_a_device_is_an_event_too() {
    let scratch = tempfile::tempdir().unwrap();
    let sim = Sim::default();
    let session = start(&sim, scratch.path());
    let button = Peripheral::new(Address::Mac([0xc2; 6]), "Bell").service_data(uuid16(0xfcd2), &[0x44, 0x3a, 1]);
    let (events, ()) = tokio::join!(wait(&session, &[], "button"), async {
        tokio::time::sleep(Duration::from_secs(2)).await;
        assert!(sim.advertise(button.sighting));
    });
    assert_eq!(events[0]["data"]["what"], "press");
}

#[tokio::test(start_paused = true)]
async fn a_wait_that_names_no_device_says_that_it_missed_a_suspension_even_as_it_wakes() {
    let scratch = tempfile::tempdir().unwrap();
    let session = start(&Sim::house(), scratch.path());
    assert!(wait(&session, &[], "never sent").await.is_empty());
    let (events, ()) = tokio::join!(wait(&session, &[], "never sent"), async {
        tokio::time::sleep(Duration::from_secs(2)).await;
        tokio::time::advance(Duration::from_secs(70)).await;
    });
    assert!(events[0]["event"] == "missed" && events[0]["devices"][0].is_string(), "{events:?}");
}

#[tokio::test(start_paused = true)]
async fn a_wait_says_that_it_missed_the_time_without_a_link() {
    const STRAP: &str = "ble-c2de00000004";
    let scratch = tempfile::tempdir().unwrap();
    let sim = Sim::house();
    let session = start(&sim, scratch.path());
    assert!(wait(&session, &[STRAP], "never sent").await.is_empty());
    sim.with(STRAP.parse().unwrap(), |strap| {
        strap.fault = Some(Fault::Away);
        strap.drop_link();
    });
    for _ in 0..2 {
        let events = wait(&session, &[STRAP], "never sent").await;
        assert!(events[0]["event"] == "missed" && events[0]["devices"][0] == STRAP, "{events:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn promise_1_a_curtain_is_not_chosen_by_name_before_its_namesake_can_be_heard() {
    is_not_chosen_before_its_namesake(0xfd3d, &[b'c', 0xc0, 80, 0, 0x51, 0]).await;
}

#[tokio::test(start_paused = true)]
async fn promise_1_nor_is_a_sensor() {
    is_not_chosen_before_its_namesake(0xfcd2, &[0x40, 0x02, 0xca, 0x09]).await;
}

async fn is_not_chosen_before_its_namesake(service: u16, data: &'static [u8]) {
    let namesake = move |number| {
        Peripheral::new(Address::Mac([0xc2, 0, 0, 0, 0, number]), "Hall").service_data(uuid16(service), data)
    };
    let scratch = tempfile::tempdir().unwrap();
    let sim = Sim::default();
    sim.add(namesake(1));
    let settings = Settings { profiles: Profiles::load(Default::default()).unwrap(), ..Settings::default() };
    let session = start_with(&sim, scratch.path(), settings);
    tokio::spawn(async move {
        tokio::time::sleep(Duration::from_millis(600)).await;
        sim.add(namesake(2));
    });
    let refusal = session.resolve("Hall", &session.context(Progress::default())).await.err().unwrap();
    assert!(refusal.message.starts_with("2 devices are named"), "{refusal}");
}

/// Returns an Idasen desk that rises by a tenth of a millimetre each time that it is sent a target.
fn slow_desk(address: Address) -> Peripheral {
    let uuid = |number: u8| parse_uuid(&format!("99fa00{number:02x}-338a-1024-8a49-009c0215f78a")).unwrap();
    let [commands, controller, position, target] = [0x02, 0x11, 0x21, 0x31].map(uuid);
    let mut desk = Peripheral::new(address, "Desk").advertised_service(uuid(0x01));
    for writable in [commands, controller, target] {
        desk = desk.characteristic(writable, Properties::WRITE | Properties::NOTIFY, &[]);
    }
    let desk = desk.characteristic(position, Properties::READ | Properties::NOTIFY, &[0, 0, 0, 0]);
    desk.on_write(move |desk, written, _| {
        if written == target {
            desk.set(position, &[desk.writes.len() as u8, 0, 1, 0]);
        }
        Ok(())
    })
}

#[tokio::test(start_paused = true)]
async fn a_rule_that_stops_a_desk_does_not_wait_for_the_rule_that_moves_it() {
    let scratch = tempfile::tempdir().unwrap();
    let [desk, button] = [1, 2].map(|last| Address::Mac([0xc2, 0, 0, 0, 0, last]));
    let sending = |number, event| {
        Peripheral::new(button, "Button").service_data(uuid16(0xfcd2), &[0x44, 0x00, number, 0x3a, event])
    };
    let sim = Sim::default();
    sim.add(slow_desk(desk));
    let mut settings = Settings { profiles: Profiles::load(Default::default()).unwrap(), ..Settings::default() };
    settings.guard.writes.everywhere = true;
    let session = start_with(&sim, scratch.path(), settings);
    let gateway = &session.gateway;
    let options = crate::rules::options(&gateway.config, &FullConfig::default().front, scratch.path(), Role::Lasting);
    // A gateway that is off the LAN would otherwise leave the rules to another.
    Rules::start(gateway, RulesOptions { role: Role::Lasting, ..options.unwrap() }).unwrap();
    let rules = Rules::of(gateway).unwrap();
    // The paused clock has to be far ahead of the real one, or a slow machine would look like a held-up move.
    tokio::time::sleep(Duration::from_secs(120)).await;
    let context = session.context(Progress::default());
    assert!(sim.advertise(sending(0, 0).sighting));

    for (event, action, args) in [("press", "move", fields! { "height": 120 }), ("double_press", "stop", fields! {})] {
        let when = fields! { "device": button.device_id(), "event": event };
        let calls = vec![BatchStep { device: desk.device_id(), action: action.into(), args }];
        rules.add(&session, NewRule { name: action.into(), when, calls }, &context).await.unwrap();
    }
    assert!(sim.advertise(sending(1, 1).sighting));
    let stopped_move = async {
        while sim.with(desk, |desk| desk.writes.len()) < 10 {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        assert!(sim.advertise(sending(2, 2).sighting));
        loop {
            if let Some(problem) = rules.problems(&session).await.pop() {
                return problem;
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    let problem = tokio::time::timeout(Duration::from_secs(60), stopped_move).await.unwrap();
    assert!(problem.contains("`stop` was called"), "{problem}");
    tokio::time::sleep(Duration::from_secs(5)).await;
    let writes: Vec<_> = sim.with(desk, |desk| desk.writes.iter().map(|(_, value)| hex::encode(value)).collect());
    assert_eq!(writes[writes.len() - 4..], ["ff00", "0180", "ff00", "0180"], "the move stops it, and so does the rule");
}
