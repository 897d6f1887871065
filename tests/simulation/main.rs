//! Owners and devices on a faulty network, around the real gateway, on a clock that is only simulated.
//!
//! `BMAHS_SEEDS=0..5000 cargo test --workspace --test simulation every_promise` runs those seeds, and
//! `BMAHS_SEEDS=7 cargo test --workspace --test simulation one_seed -- --ignored --nocapture` tells the story of one.

#[macro_use]
mod world;

mod device;
#[cfg(target_os = "linux")]
mod entropy;
mod judge;
mod network;
mod operator;
mod owner;
mod rules;
mod story;
mod trouble;

use std::{
    collections::BTreeMap,
    env,
    ops::Range,
    process::{self, Command},
    thread,
};

use parking_lot::Mutex;

const SEEDS: &str = "BMAHS_SEEDS";
const ONE_SEED: &str = "one_seed";
const QUICK_SET: Range<u64> = 0..40;

#[test]
fn every_promise_holds_under_every_seed() {
    let tally = play_all(ONE_SEED);
    // A run in which nothing goes wrong, or nothing works, would keep every promise.
    if seeds().count() >= QUICK_SET.count() {
        let answers = ["ok", "outcome-unknown", "unreachable", "cancelled", "occupied", "skipped", "policy", "bad-arg"];
        let oversight = ["paused", "approval", "approved", "revoked", "outdated"];
        for what in
            answers.into_iter().chain(oversight).chain(["resent", "moved", "left", "conflict", "changed", "reported"])
        {
            assert!(tally.contains_key(what), "no seed came to {what:?}");
        }
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_seed_repeats_exactly() {
    assert_repeats(ONE_SEED);
}

#[test]
#[ignore = "the other tests run it, in a process for each seed"]
fn one_seed() {
    play_here(story::play);
}

/// Has the ignored `test` play each seed, and returns how often each thing happened in all of them.
fn play_all(test: &str) -> BTreeMap<String, u64> {
    let waiting = Mutex::new(seeds());
    let broken = Mutex::new(Vec::new());
    let tally = Mutex::new(BTreeMap::new());
    let next = || waiting.lock().next();
    let work = || {
        while let Some(seed) = next() {
            match play(test, seed) {
                Ok(story) => {
                    for (what, count) in story.lines().filter_map(|line| line.strip_prefix("tally ")?.rsplit_once(' '))
                    {
                        *tally.lock().entry(what.to_owned()).or_insert(0) += count.parse::<u64>().unwrap();
                    }
                }
                Err(why) => broken.lock().push(format!("seed {seed}: {why}")),
            }
        }
    };
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().unwrap().get() {
            scope.spawn(work);
        }
    });
    let broken = broken.into_inner();
    let tally = tally.into_inner();
    println!("{tally:#?}");
    assert!(broken.is_empty(), "{} of {} seeds failed:\n{}", broken.len(), seeds().count(), broken.join("\n"));
    tally
}

#[cfg(target_os = "linux")]
fn assert_repeats(test: &str) {
    let story = |seed| play(test, seed).unwrap();
    let first = story(1);
    assert!(first == story(1) && first != story(2));
}

/// Plays the first of the seeds in this process.
fn play_here<F: Future<Output = ()>>(story: impl FnOnce() -> F + Send + 'static) {
    // A panic in a task would otherwise end only that task.
    std::panic::set_hook(Box::new(|panic| {
        eprintln!("{} ({})", panic.payload_as_str().unwrap_or_default(), panic.location().unwrap());
        process::exit(1);
    }));
    // A new thread draws new keys for its hash maps, and those then come from the seed.
    let playing = thread::spawn(|| {
        fastrand::seed(seeds().start);
        #[cfg(target_os = "linux")]
        entropy::seed(fastrand::u64(..));
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
        runtime.block_on(story());
    });
    playing.join().unwrap();
}

/// Returns the story of a seed, or what went wrong in it. tokio's choice among ready branches depends on how many
/// runtimes the process has had, so each seed gets a process of its own.
fn play(test: &str, seed: u64) -> Result<String, String> {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args([test, "--exact", "--ignored", "--nocapture"]).env(SEEDS, seed.to_string());
    let output = command.output().unwrap();
    let story = String::from_utf8_lossy(&output.stdout);
    let why = String::from_utf8_lossy(&output.stderr);
    let (story, _) = story.split_once(story::END).filter(|_| output.status.success()).ok_or(why.trim())?;
    Ok(story.into())
}

fn seeds() -> Range<u64> {
    let Ok(text) = env::var(SEEDS) else { return QUICK_SET };
    let number =
        |text: &str| text.parse().unwrap_or_else(|_| panic!("{SEEDS} is one seed, or a range such as 0..5000"));
    text.split_once("..").map_or_else(|| number(&text)..number(&text) + 1, |(from, to)| number(from)..number(to))
}
