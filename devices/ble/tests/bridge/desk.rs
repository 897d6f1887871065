//! The Idasen desk, which must stop whenever its call ends early.

use std::sync::atomic::{AtomicBool, Ordering};

use bmahs_device::{LastCheck, protocol::Code};
use serde_json::json;

use super::{
    conversations::{Case, virtual_peripheral},
    *,
};

/// Starts a bench with a desk at 72 cm. Each target that it is sent moves it by what `step` says for its position.
async fn bench_with_desk(step: impl Fn(u16) -> i16 + Send + Sync + 'static) -> Bench {
    let description = virtual_peripheral("IKEA Idasen");
    let target_uuid = description.uuid("target");
    let position_uuid = description.uuid("position");
    let position = Mutex::new(1000u16);
    let desk = description.build(&Case::default()).on_write(move |desk, uuid, value| {
        if uuid == target_uuid {
            let mut position = position.lock();
            let speed = if position.to_le_bytes() == value { 0 } else { step(*position) };
            *position = position.wrapping_add_signed(speed);
            desk.set(position_uuid, &[position.to_le_bytes(), speed.to_le_bytes()].concat());
        }
        Ok(())
    });
    let bench = Bench::new([desk], description.settings()).await;
    // The paused clock has to be far ahead of the real one, or a slow machine would look like a held-up move.
    pass(120).await;
    bench
}

async fn raise(bench: &Bench, context: Context) -> Result<Value, Failure> {
    let args = json!({"height": 100});
    bench.host(&id(1)).call("move", args.as_object().unwrap(), None, context).await.outcome.map(Value::Object)
}

fn context() -> Context {
    Context::new("test", Duration::from_secs(30))
}

fn writes(bench: &Bench) -> Vec<String> {
    bench.with(1, |it| it.writes.iter().map(|(_, value)| hex::encode(value)).collect())
}

async fn until_moving(bench: &Bench) {
    until("it moves", || writes(bench).len() > 10).await;
}

/// Checks that the last thing which the desk ever gets is the command to stop.
async fn assert_stopped(bench: &Bench, result: Result<Value, Failure>, reason: &str) {
    let failure = result.unwrap_err();
    assert_eq!(failure.code, Code::OutcomeUnknown);
    assert!(failure.message.contains(reason) && failure.message.contains("It was told to stop"), "{failure}");
    let at_the_end = writes(bench);
    assert_eq!(at_the_end[at_the_end.len() - 3..], ["d80e", "ff00", "0180"]);
    pass(30).await;
    assert_eq!(writes(bench), at_the_end);
}

#[tokio::test(start_paused = true)]
async fn it_is_driven_until_it_has_arrived() {
    let bench = bench_with_desk(|_| 40).await;
    let result = raise(&bench, context()).await.unwrap();
    assert_eq!(result["readings"]["height"], json!({"value": 100.0, "unit": "cm"}));
}

#[tokio::test(start_paused = true)]
async fn it_stops_on_a_cancel() {
    let bench = bench_with_desk(|_| 40).await;
    let context = context();
    let cancel = context.cancel.clone();
    let (result, ()) = tokio::join!(raise(&bench, context), async {
        until_moving(&bench).await;
        cancel.cancel();
    });
    assert_stopped(&bench, result, "the call was stopped").await;
}

#[tokio::test(start_paused = true)]
async fn stop_ends_the_move_that_runs_and_one_that_waits_but_not_a_later_one() {
    let bench = bench_with_desk(|_| 40).await;
    let (running, waiting, stopped) = tokio::join!(raise(&bench, context()), raise(&bench, context()), async {
        until_moving(&bench).await;
        bench.call(&id(1), "stop", json!({})).await
    });
    stopped.unwrap();
    let (running, waiting) = (running.unwrap_err(), waiting.unwrap_err());
    assert!(
        running.message.contains("`stop` was called") && running.message.contains("It was told to stop"),
        "{running}"
    );
    assert!(waiting.message.contains("`stop` was called") && waiting.code != Code::OutcomeUnknown, "{waiting}");
    pass(30).await;
    let sent = writes(&bench);
    assert_eq!(sent[sent.len() - 5..], ["d80e", "ff00", "0180", "ff00", "0180"]);
    raise(&bench, context()).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_move_that_was_asked_for_before_a_stop_does_not_start_wherever_it_has_waited() {
    let bench = bench_with_desk(|_| 40).await;
    let held_up = context();
    pass(1).await;
    bench.call(&id(1), "stop", json!({})).await.unwrap();
    assert!(raise(&bench, held_up).await.unwrap_err().message.contains("`stop` was called"));
    assert_eq!(writes(&bench), ["ff00", "0180"]);
}

#[tokio::test(start_paused = true)]
async fn one_request_can_stop_a_move_and_begin_another() {
    let bench = bench_with_desk(|_| 40).await;
    let (first, second) = tokio::join!(raise(&bench, context()), async {
        until_moving(&bench).await;
        let batch = context();
        pass(1).await;
        bench.host(&id(1)).call("stop", &Default::default(), None, batch.clone()).await.outcome.unwrap();
        raise(&bench, batch).await
    });
    assert!(first.is_err() && second.is_ok(), "{first:?} {second:?}");
}

#[tokio::test(start_paused = true)]
async fn it_stops_on_a_pause() {
    let bench = bench_with_desk(|_| 40).await;
    let is_paused = Arc::new(AtomicBool::new(false));
    let pause = is_paused.clone();
    let last_check = LastCheck::new(move || {
        if is_paused.load(Ordering::Relaxed) { Err(Failure::new(Code::Denied, "Paused.")) } else { Ok(()) }
    });
    let (result, ()) = tokio::join!(raise(&bench, Context { last_check, ..context() }), async {
        until_moving(&bench).await;
        pause.store(true, Ordering::Relaxed);
    });
    assert_stopped(&bench, result, "the call was stopped").await;
}

#[tokio::test(start_paused = true)]
async fn it_stops_before_the_call_runs_out_of_time() {
    let bench = bench_with_desk(|_| 1).await;
    assert_stopped(&bench, raise(&bench, context()).await, "finishing the operation").await;
}

#[tokio::test(start_paused = true)]
async fn it_is_not_driven_into_an_obstacle() {
    let stuck = bench_with_desk(|position| if position < 2000 { 40 } else { 0 }).await;
    assert_stopped(&stuck, raise(&stuck, context()).await, "stood still at 82.0 cm").await;
    let backing_away = bench_with_desk(|position| if position < 2000 { 40 } else { -100 }).await;
    assert_stopped(&backing_away, raise(&backing_away, context()).await, "turned back at 81.0 cm").await;
}

#[tokio::test(start_paused = true)]
async fn a_move_that_waits_does_not_push_into_the_obstacle_again() {
    let bench = bench_with_desk(|position| if position < 2000 { 40 } else { 0 }).await;
    let (first, second) = tokio::join!(raise(&bench, context()), raise(&bench, context()));
    assert_stopped(&bench, first, "stood still").await;
    assert!(second.unwrap_err().message.contains("cut short"));
    assert_eq!(writes(&bench).iter().filter(|write| *write == "fe00").count(), 1);
}

#[tokio::test(start_paused = true)]
async fn it_is_not_started_again_after_a_short_halt() {
    let has_halted = AtomicBool::new(false);
    let halts_once = move |position| if position == 2000 && !has_halted.swap(true, Ordering::Relaxed) { 0 } else { 40 };
    let bench = bench_with_desk(halts_once).await;
    assert_stopped(&bench, raise(&bench, context()).await, "stood still at 82.0 cm").await;
}

#[tokio::test(start_paused = true)]
async fn it_is_not_started_again_after_the_gateway_was_held_up() {
    let bench = bench_with_desk(|_| 40).await;
    let (result, ()) = tokio::join!(raise(&bench, context()), async {
        until_moving(&bench).await;
        tokio::time::advance(Duration::from_secs(3)).await;
    });
    assert_stopped(&bench, result, "held up").await;
}

#[tokio::test(start_paused = true)]
async fn it_stops_when_the_grant_is_taken_back() {
    let bench = bench_with_desk(|_| 40).await;
    let (result, ()) = tokio::join!(raise(&bench, context()), async {
        until_moving(&bench).await;
        bench.bridge.reconfigure(Default::default(), Default::default(), Default::default()).await;
    });
    assert_stopped(&bench, result, "the call was stopped").await;
    assert_eq!(raise(&bench, context()).await.unwrap_err().code, Code::Denied);
}

#[tokio::test(start_paused = true)]
async fn it_is_not_driven_again_after_a_lost_link() {
    let bench = bench_with_desk(|_| 40).await;
    let (result, before) = tokio::join!(raise(&bench, context()), async {
        until_moving(&bench).await;
        bench.with(1, Peripheral::drop_link);
        writes(&bench)
    });
    assert_eq!(result.unwrap_err().code, Code::OutcomeUnknown);
    pass(30).await;
    assert_eq!((writes(&bench), bench.with(1, |it| it.links)), (before, 1));
}

#[tokio::test(start_paused = true)]
async fn nothing_is_sent_to_a_desk_that_was_never_started() {
    let bench = bench_with_desk(|_| 40).await;
    let last_check = LastCheck::new(|| Err(Failure::new(Code::Denied, "Paused.")));
    assert_eq!(raise(&bench, Context { last_check, ..context() }).await.unwrap_err().code, Code::Denied);
    assert_eq!(writes(&bench), [""; 0]);
}
