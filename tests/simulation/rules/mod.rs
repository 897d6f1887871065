//! Rules in several gateways on one state folder, through restarts, kills, reboots and jumps of the clock.
//!
//! `BMAHS_SEEDS=0..1000 cargo test --workspace --test simulation rules` runs those seeds, and
//! `BMAHS_SEEDS=7 cargo test --workspace --test simulation rules::tell -- --ignored --nocapture` tells the story of one.

mod door;
mod house;
mod story;
mod truth;

use crate::{QUICK_SET, play_all, play_here, seeds, story::END};

const TELL: &str = "rules::tell";

#[test]
fn no_rule_runs_twice_early_in_a_pause_or_beyond_its_rights() {
    let tally = play_all(TELL);
    // Rules that never ran would keep every promise.
    if seeds().count() >= QUICK_SET.count() {
        let runs = ["timer", "date", "schedule", "event", "reading"];
        for what in runs.into_iter().chain(["late", "paused", "interrupted", "revoked", "denied"]) {
            assert!(tally.contains_key(what), "no seed came to {what:?}");
        }
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_seed_repeats_exactly() {
    crate::assert_repeats(TELL);
}

#[test]
#[ignore = "the other tests run it, in a process for each seed"]
fn tell() {
    play_here(async || {
        let truth = story::play().await;
        let truth = truth.lock();
        println!("{}", truth.story.join("\n"));
        assert!(truth.faults.is_empty(), "{}", truth.faults.join("; "));
        for (what, count) in &truth.tally {
            println!("tally {what} {count}");
        }
        println!("{END}");
    });
}
