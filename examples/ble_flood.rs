//! Measures memory, and calls to a LAN device, while the simulated radio hears a crowd. It uses loopback only.
//!
//! Every advertisement is a valid BTHome packet, which is the costly case, and every address is replaced each 10 s.

use std::{
    error::Error,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use bmahs_ble::{
    Bridge, Settings,
    radio::{Sighting, sim::Sim},
};
use bmahs_ble_decode::{Address, Advertisement, uuid16};
use bmahs_ble_workbench::Workbench;
use bmahs_demo::House;
use bmahs_device::{Fields, Progress, Publisher, Reach};
use bmahs_gateway::owner::Owner;
use bmahs_gateway::{
    Gateway,
    config::{Config, LiveConfig},
    session::{CallArgs, CallTarget, Intent, SessionOptions},
};
use bmahs_mcp::config::FullConfig;

const RATE: u32 = 10_000;
const ADDRESSES: u32 = 5_000;
const ROUND: Duration = Duration::from_secs(10);

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let publisher = Publisher::start(Reach::Loopback).await?;
    let hosts = House::hosts(None);
    let light = hosts.iter().find(|host| &**host.hello().id() == "demo-light").ok_or("the demo has no light")?;
    let (address, _) = publisher.publish(light.clone(), 0)?;
    let sim = Sim::default();
    let state = tempfile::tempdir()?;
    let settings = Settings { store: Some(state.path().join("ble.sqlite")), ..Settings::default() };
    let config = Config { discovery: false, ..Config::default() };
    let live = LiveConfig { static_devices: vec![address], ..FullConfig::default().live };
    let bridge = Bridge::new(vec![bmahs_ble::radio::NamedRadio::adapter(Arc::new(sim.clone()))], settings)?
        .with_adapter(Workbench::default());
    let gateway = Gateway::start(config, live, vec![Arc::new(bridge)]);
    let session = Owner::new(&gateway, "flood", SessionOptions::default()).session;

    println!("advertisements/s  median call  99th percentile  resident");
    for round in 0..5 {
        let sim = sim.clone();
        let rate = if round == 0 { 0 } else { RATE };
        let flood = thread::spawn(move || advertise(&sim, round, rate));
        let args = Fields::new();
        let mut times = Vec::new();
        while !flood.is_finished() {
            let began = Instant::now();
            let context = session.context(Progress::default());
            session
                .call(CallTarget::Named("demo-light"), "status", CallArgs::Json(&args), Intent::Any, &context)
                .await
                .outcome?;
            times.push(began.elapsed());
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        let achieved = flood.join().map_err(|_| "the flood failed")? / ROUND.as_secs();
        times.sort();
        let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
        let resident = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap_or("unknown").trim();
        let median = times[times.len() / 2];
        let percentile_99 = times[times.len() * 99 / 100];
        println!("{achieved:>16}  {median:>11.0?}  {percentile_99:>15.0?}  {resident}");
    }
    gateway.stop().await;
    Ok(())
}

/// Advertises `rate` times a second for one round. Returns how many advertisements the radio took.
fn advertise(sim: &Sim, round: u8, rate: u32) -> u64 {
    let began = Instant::now();
    let mut sent = 0;
    let mut taken = 0;
    while began.elapsed() < ROUND {
        while f64::from(sent) < began.elapsed().as_secs_f64() * f64::from(rate) {
            let [_, a, b, c] = (sent % ADDRESSES).to_be_bytes();
            let turn = (sent / ADDRESSES) as u8;
            let service_data = [(uuid16(0xfcd2), vec![0x40, 0x00, turn, 0x02, turn, 0x09])].into();
            let advertisement = Advertisement { service_data, ..Advertisement::default() };
            let address = Address::Mac([0xc2, 0, round, a, b, c]);
            if sim.advertise(Sighting::new(address, advertisement)) {
                taken += 1;
            }
            sent += 1;
        }
        thread::sleep(Duration::from_millis(1));
    }
    taken
}
