//! Taking turns with other processes, and stopping when the gateway says so.

use std::sync::atomic::{AtomicBool, Ordering};

use bmahs_device::{LastCheck, protocol::Code};
use serde_json::json;

use super::*;

const PULSE: &str = "---
kind: ble-protocol
name: Plug
match: [{ service: aa00 }]
operations:
  - name: pulse
    description: Switches it on for five seconds.
    steps: [{ write: aa01, value: '01' }, { wait: 5 }, { write: aa01, value: '00' }]
---
";

async fn pulsing_plug() -> Bench {
    let profiles = [bmahs_ble::profile::parse(Path::new("plug.md"), PULSE).unwrap()].into_iter().collect();
    Bench::new([plug(1)], Settings { profiles, ..granting(&[1]) }).await
}

#[tokio::test(start_paused = true)]
async fn a_call_waits_for_another_process_and_then_says_which_has_the_peripheral() {
    let bench = Bench::new([station(1)], Settings::default()).await;
    bench.with(1, |it| it.claimed_by = Some(4711));
    let refusal = bench.read(1).await.unwrap_err();
    assert!(refusal.code == Code::Busy && refusal.message.contains("(process 4711)"), "{refusal}");
    let refusal = bench.call("ble", "inspect", json!({"peripheral": id(1), "timeout": 2})).await.unwrap_err();
    assert!(refusal.message.contains("(process 4711)"), "{refusal}");
    assert_eq!(bench.with(1, |it| it.links), 0);

    let (read, ()) = tokio::join!(bench.read(1), async {
        pass(5).await;
        bench.with(1, |it| it.claimed_by = None);
    });
    read.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_link_goes_to_a_waiting_process_as_soon_as_its_operation_has_ended() {
    let bench = pulsing_plug().await;
    bench.with(1, |it| it.wanted_elsewhere = true);
    bench.call(&id(1), "pulse", json!({})).await.unwrap();
    pass(1).await;
    assert_eq!(bench.with(1, |it| (it.writes.len(), it.links, it.is_connected())), (2, 1, false));
}

#[tokio::test(start_paused = true)]
async fn a_subscription_keeps_its_link_from_a_waiting_process() {
    let bench = Bench::new([station(1)], Settings::default()).await;
    bench.with(1, |it| it.wanted_elsewhere = true);
    let watched = bench.call(&id(1), "watch", json!({"seconds": 20})).await.unwrap();
    assert_eq!((watched.get("note"), bench.with(1, |it| it.links)), (None, 1));
}

#[tokio::test(start_paused = true)]
async fn the_last_check_comes_after_the_wait_for_the_peripheral_and_before_each_write() {
    let bench = pulsing_plug().await;
    let is_paused = Arc::new(AtomicBool::new(false));
    let refusal = Failure::new(Code::Denied, "Paused.");
    let pulse_and_pause = async || {
        let (paused, refusal) = (is_paused.clone(), refusal.clone());
        let check = move || if paused.load(Ordering::Relaxed) { Err(refusal.clone()) } else { Ok(()) };
        let context = Context { last_check: LastCheck::new(check), ..Context::new("test", Duration::from_secs(30)) };
        is_paused.store(false, Ordering::Relaxed);
        let (host, args) = (bench.host(&id(1)), Default::default());
        let (reply, ()) = tokio::join!(host.call("pulse", &args, None, context), async {
            pass(2).await;
            is_paused.store(true, Ordering::Relaxed);
            bench.with(1, |it| it.claimed_by = None);
        });
        reply.outcome.unwrap_err()
    };
    bench.with(1, |it| it.claimed_by = Some(4711));
    assert_eq!(pulse_and_pause().await, refusal);
    assert_eq!(bench.with(1, |it| it.writes.len()), 0);

    assert_eq!(pulse_and_pause().await.code, Code::OutcomeUnknown);
    assert_eq!(bench.with(1, |it| it.writes.len()), 1);
}

#[tokio::test(start_paused = true)]
async fn calls_that_follow_one_another_do_not_keep_a_waiting_process_out() {
    let profile = PULSE.replace("{ wait: 5 }", "{ wait: 1 }, { receive: aa01 }");
    let profiles = [bmahs_ble::profile::parse(Path::new("plug.md"), &profile).unwrap()].into_iter().collect();
    let bench = Bench::new([plug(1)], Settings { profiles, ..granting(&[1]) }).await;
    bench.with(1, |it| it.wanted_elsewhere = true);
    for _ in 0..3 {
        bench.call(&id(1), "pulse", json!({})).await.unwrap();
    }
    assert_eq!(bench.with(1, |it| it.links), 3);
}

#[tokio::test(start_paused = true)]
async fn a_peripheral_that_another_process_only_listened_for_is_not_dialled_unheard() {
    let bench = Bench::new([station(1), thermometer(2)], Settings::default()).await;
    bench.with(1, |it| it.fault = Some(bmahs_ble::radio::sim::Fault::Away));
    pass(120).await;
    bench.with(1, |it| it.claimed_by = Some(4711));
    let (read, ()) = tokio::join!(bench.read(1), async {
        pass(5).await;
        bench.with(1, |it| it.claimed_by = None);
    });
    assert!(read.unwrap_err().message.contains("not heard"));
}
