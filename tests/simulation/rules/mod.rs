//! Rules in several gateways on one state folder, through restarts, kills, reboots and jumps of the clock.
//!
//! `BMAHS_SEEDS=0..1000 cargo test --workspace --test simulation rules` runs those seeds. With `--nocapture` it prints
//! the story of each that fails.

mod house;
mod story;
mod truth;

use std::{collections::BTreeMap, thread};

use parking_lot::Mutex;

use crate::{QUICK_SET, seeds};

#[test]
fn no_rule_runs_twice_early_in_a_pause_or_beyond_its_rights() {
    let waiting = Mutex::new(seeds());
    let faults = Mutex::new(Vec::new());
    let tally = Mutex::new(BTreeMap::<_, usize>::new());
    let next_seed = || waiting.lock().next();
    let work = || {
        while let Some(seed) = next_seed() {
            fastrand::seed(seed);
            let runtime =
                tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
            let truth = runtime.block_on(story::play());
            let truth = truth.lock();
            if !truth.faults.is_empty() {
                println!("seed {seed}:\n{}", truth.story.join("\n"));
                faults.lock().push(format!("seed {seed}: {}", truth.faults.join("; ")));
            }
            for (what, count) in &truth.tally {
                *tally.lock().entry(what.clone()).or_default() += count;
            }
        }
    };
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().unwrap().get() {
            scope.spawn(work);
        }
    });
    let faults = faults.into_inner();
    let tally = tally.into_inner();
    println!("{tally:#?}");
    assert!(faults.is_empty(), "{} of {} seeds failed:\n{}", faults.len(), seeds().count(), faults.join("\n"));
    // Rules that never ran would keep every promise.
    if seeds().count() >= QUICK_SET.count() {
        let runs = ["timer", "date", "schedule", "event", "reading"];
        for what in runs.into_iter().chain(["late", "paused", "interrupted", "revoked", "denied"]) {
            assert!(tally.contains_key(what), "no seed came to {what:?}");
        }
    }
}
