//! One run: a storm of faults and calls, a calm in which everything must come right, and the end.

use std::{
    io::{Read, Seek},
    path::Path,
    sync::Arc,
    time::Duration,
};

use bmahs_gateway::Gateway;
use bmahs_mcp::config::FullConfig;
use futures_util::future::join_all;
use serde_json::{Value, json};
use tokio::{runtime::Handle, task::JoinSet, time::sleep};

use crate::{
    device::{Power, Role, Unit},
    judge, network,
    operator::Operator,
    owner::{self, Kind, Owner},
    trouble,
    world::{chance, now, world},
};

pub const END: &str = "the end";
pub const STORM: Duration = Duration::from_secs(90);
pub const CALL_TIMEOUT: Duration = Duration::from_secs(5);
pub const MAX_LEASE: u64 = 100;
pub const GATEWAY: &str = "gateway";
/// The operator hides this device.
pub const HIDDEN: &str = "nursery";
/// It has no `set`, so an owner that may only `set` must not learn of it.
pub const UNSEEN: &str = "vault";
pub const NAMESAKES: &str = "Ceiling lamp";
/// The first devices of the cast, which get most of the calls.
pub const MAIN_CAST: usize = 5;
/// Three heartbeats.
const RECOVERY: Duration = Duration::from_secs(15);
/// Time for the longest lease to be given back, and for a silent device to be forgotten.
const CALM: Duration = Duration::from_secs(MAX_LEASE + 5);
const QUIET: Duration = Duration::from_secs(25);

pub async fn play() {
    let (state, mut log) = (tempfile::tempdir().unwrap(), tempfile::tempfile().unwrap());
    let subscriber = tracing_subscriber::fmt().with_max_level(tracing::Level::TRACE);
    subscriber.with_writer(Arc::new(log.try_clone().unwrap())).init();
    world().units = cast();
    let fixed = chance(30).then(|| world().units[fastrand::usize(..MAIN_CAST)].address);
    world().fixed = fixed;
    let settings = settings(state.path(), fixed.map(|address| format!("tcp://{address}")).as_deref());
    let config: FullConfig = serde_json::from_value(settings.clone()).unwrap();
    let gateway = Gateway::start_with(
        config.fixed,
        config.live,
        Vec::new(),
        Box::new(|address| Box::pin(network::connect(address))),
    );
    let (units, mut background) = (world().units.len(), JoinSet::new());
    for unit in 0..units {
        background.spawn(trouble::announce(gateway.clone(), unit));
    }
    let watcher = Arc::new(Owner::new(&gateway, &config.tools, "watcher".into(), Kind::Full));
    background.spawn(follow_events(watcher.clone()));
    background.spawn(async {
        loop {
            sleep(Duration::from_millis(500)).await;
            judge::leases(&world());
        }
    });

    // Until both namesakes have answered the first query, their name looks unique.
    sleep(Duration::from_millis(130)).await;
    let troubles = join_all((0..units).map(|unit| tokio::spawn(trouble::befall(gateway.clone(), unit))));
    let seats = join_all(
        (0..fastrand::usize(2..6)).map(|seat| tokio::spawn(owner::seat(gateway.clone(), config.tools.clone(), seat))),
    );
    let operator = Operator { gateway: gateway.clone(), settings, pause_file: state.path().join("paused") };
    tokio::join!(troubles, operator.work());
    world().is_calm = true;
    let owners: Vec<_> = seats.await.into_iter().map(Result::unwrap).collect();

    tell!("the calm begins");
    sleep(RECOVERY).await;
    let listed = watcher.devices().await;
    judge::early_list(&world(), &listed);
    sleep(CALM).await;
    let quiet = now();
    sleep(QUIET).await;
    judge::gentleness(&world(), quiet);
    judge::late_releases(&world());
    let listed = watcher.devices().await;
    judge::list(&world(), &listed);
    for unit in &mut world().units {
        unit.forget_lease();
    }
    for entry in &listed {
        let id = entry["id"].as_str().unwrap();
        let is_there = |unit: &Unit| unit.id == id && entry["control"] == format!("tcp://{}", unit.address);
        if world().units.iter().any(|unit| is_there(unit) && unit.power == Power::On) {
            let answer = watcher.plainly(id, "move").await;
            promise!(10, answer["ok"] == true, "{id} is listed and in order, but: {answer}");
        }
    }

    join_all(owners.iter().chain([&*watcher]).map(Owner::leave)).await;
    promise!(5, world().units.iter().all(|unit| unit.lease().is_none()), "a lease outlived the last owner");
    background.shutdown().await;
    gateway.stop().await;
    drop((owners, watcher));
    sleep(Duration::from_secs(60)).await;
    assert_eq!(Handle::current().metrics().num_alive_tasks(), 0, "a task outlived the gateway");
    assert_eq!(Arc::strong_count(&gateway), 1, "something still holds the gateway");

    let mut text = String::new();
    log.rewind().and_then(|()| log.read_to_string(&mut text)).unwrap();
    judge::log(&text);
    judge::audit(&world(), &std::fs::read_to_string(state.path().join("audit-000001.jsonl")).unwrap());
    for (what, count) in &world().tally {
        println!("tally {what} {count}");
    }
    println!("{END}");
}

fn cast() -> Vec<Unit> {
    let steady = ["lamp", "lock"].map(|id| (id, Role::Steady));
    let flaky = ["blind", "heater", "pump", UNSEEN].map(|id| (id, Role::Flaky));
    let others = [("hall", Role::Steady), ("porch", Role::Steady), (HIDDEN, Role::Steady), ("rogue", Role::Hostile)];
    let twins = ["lamp", "lock", "blind", "heater"].into_iter().filter(|_| chance(30)).map(|id| (id, Role::Twin));
    let all = steady.into_iter().chain(flaky).chain(others).chain(twins);
    let mut units: Vec<_> = all.zip(10..).map(|((id, role), host)| Unit::new(id, role, host)).collect();
    for unit in &mut units {
        match &*unit.id {
            "hall" | "porch" => unit.name = NAMESAKES.into(),
            UNSEEN => unit.actions.retain(|action| *action != "set"),
            _ => {}
        }
        let Unit { is_flat, is_exclusive, mints_anew, never_expires, .. } = unit;
        let traits = format!("flat {is_flat}, exclusive {is_exclusive}, mints {mints_anew}, lasting {never_expires}");
        tell!("{unit}: {traits}");
    }
    units
}

fn settings(state: &Path, fixed: Option<&str>) -> Value {
    let settings = json!({
        "agent_id": GATEWAY, "discovery": false, "state_dir": state, "static_devices": Vec::from_iter(fixed),
        "call_timeout": CALL_TIMEOUT.as_secs(), "auto_occupy_ttl": fastrand::u8(10..30), "max_lease": MAX_LEASE,
        "max_tools": fastrand::u8(5..50), "tool_deny": ["*__unlock"], "approve": [],
        "devices": { HIDDEN: { "hidden": true } },
    });
    tell!("static device: {fixed:?}; leases of {} s", settings["auto_occupy_ttl"]);
    settings
}

/// Reads every event, as a model that follows the cursor would.
async fn follow_events(watcher: Arc<Owner>) {
    let mut cursor = json!("0");
    loop {
        let context = watcher.toolbox.session().context(Default::default());
        let args = json!({ "cursor": cursor });
        let page = watcher.toolbox.call("bmahs_wait", args.as_object().unwrap(), &context).await.unwrap().fields;
        let Some(events) = page.get("events") else { return };
        for event in events.as_array().unwrap() {
            let (what, id) = (event["event"].as_str().unwrap(), event["device"].as_str().unwrap_or_default());
            tell!("the gateway says of {id}: {what}");
            judge::no_secret(&event.to_string(), "a wait");
            let world = &mut *world();
            let is_steady = world.original(id).is_some_and(|unit| unit.role == Role::Steady);
            promise!(8, !(is_steady && matches!(what, "left" | "moved")), "{id} is in order, but: {event}");
            world.count(what);
            world.delistings.extend((what == "left").then(|| (id.to_owned(), now())));
        }
        cursor = page["cursor"].clone();
    }
}
