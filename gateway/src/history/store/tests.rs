//! The store, as one process and as several use it.

use std::{collections::VecDeque, fs, path::Path, time::Duration};

use bmahs_source::history::{DAY, HOUR, Summary, TIERS};
use bmahs_sqlite::damaged_copies;
use jiff::tz::TimeZone;
use tempfile::TempDir;

use super::*;
use crate::history::{Cause, Chart, Entry, Kind, Periods, Query, SeriesName, Timing, Topic, figures};

/// Each test begins here, in seconds since 1970.
const START: i64 = 20_000 * DAY;
const PAGE_SIZE: usize = 4096;

/// Returns the moment that is so many milliseconds after the start.
fn time(millis: i64) -> Time {
    (START * 1000 + millis).into()
}

fn two_stores() -> (TempDir, Store, Store) {
    let folder = tempfile::tempdir().unwrap();
    let [first, second] = [(); 2].map(|()| Store::new(Some(folder.path().join("history.sqlite"))));
    (folder, first, second)
}

fn path(store: &Store) -> &Path {
    store.database.as_ref().unwrap().path()
}

fn batch(device: &str) -> DeviceBatch {
    let description = Description { names: vec![device.to_uppercase()], ..Description::default() };
    DeviceBatch {
        id: DeviceId::from_name(device),
        description,
        since: time(0),
        series: Vec::new(),
        topics: Vec::new(),
        watched: Vec::new(),
    }
}

/// Returns a batch with a value for some periods, each given by its distance from the start in seconds.
fn numbers(device: &str, values: impl IntoIterator<Item = (i64, f64)>) -> DeviceBatch {
    let mut periods = Periods::default();
    for (offset, value) in values {
        periods.add(START + offset, Summary::of(value, Duration::from_secs(300)));
    }
    let name = SeriesName { name: "level".into(), unit: String::new(), is_state: false };
    DeviceBatch { series: vec![(name, periods)], ..batch(device) }
}

fn entries(kind: Kind, name: &str, entries: impl IntoIterator<Item = Entry>) -> DeviceBatch {
    DeviceBatch { topics: vec![(Topic { kind, name: name.into() }, VecDeque::from_iter(entries))], ..batch("hall") }
}

fn reported(millis: i64, value: impl ToString) -> Entry {
    Entry::new(time(millis), value.to_string(), Cause::Device)
}

fn seen(millis: i64, value: bool) -> Entry {
    Entry { timing: Timing::FirstSeen, ..reported(millis, value) }
}

fn save(store: &mut Store, batch: DeviceBatch) {
    assert!(store.save(&[batch], time(1000)));
}

fn query(span: std::ops::Range<i64>) -> Query {
    Query { devices: vec![DeviceId::from_name("hall")], span, reading: None }
}

fn stored_entries(store: &mut Store) -> Vec<Entry> {
    let (export, _) = store.read(&[], time(0), |db| query(0..i64::MAX).export(db)).unwrap();
    export.entries.into_iter().map(|stored| stored.entry).collect()
}

/// Returns the minimum, mean and maximum from the start until so many seconds later.
fn level(store: &mut Store, unsaved: &[DeviceBatch], seconds: i64) -> Option<[f64; 3]> {
    let chart = Chart::new(START, START + seconds, 1, START + seconds, &TimeZone::UTC).unwrap();
    let (answer, _) = store.read(unsaved, time(0), |db| query(0..0).answer(db, Some(&chart), false)).unwrap();
    answer.curves.first().map(|shown| figures(&shown.curve.whole))
}

fn count(store: &mut Store, rows: &str) -> i64 {
    let select = format!("SELECT count(*) FROM (SELECT * FROM {rows} LIMIT -1)");
    store.read(&[], time(0), |db| Ok(db.query_row(&select, [], |row| row.get(0))?)).unwrap().0
}

fn periods_by_tier(store: &mut Store) -> [i64; 3] {
    TIERS.map(|tier| count(store, &format!("periods WHERE width = {}", tier.width)))
}

#[test]
fn a_question_sees_what_is_unsaved_and_writes_nothing() {
    let (_folder, mut store, _) = two_stores();
    assert_eq!(level(&mut store, &[numbers("hall", [(0, 10.0)])], HOUR), Some([10.0; 3]));
    assert!(!path(&store).exists());

    save(&mut store, numbers("hall", [(0, 10.0)]));
    let saved = fs::read(path(&store)).unwrap();
    assert_eq!(level(&mut store, &[numbers("hall", [(300, 20.0)])], HOUR), Some([10.0, 15.0, 20.0]));
    assert_eq!(fs::read(path(&store)).unwrap(), saved);
    #[cfg(unix)]
    assert_eq!(std::os::unix::fs::MetadataExt::mode(&path(&store).metadata().unwrap()) & 0o777, 0o600);
}

#[test]
fn time_that_two_processes_both_heard_counts_once_in_every_tier() {
    let (_folder, mut first, mut second) = two_stores();
    save(&mut first, numbers("hall", [(0, 10.0), (300, 20.0), (HOUR, 30.0)]));
    save(&mut second, numbers("hall", [(0, 10.0)]));
    for seconds in [2 * HOUR, 10 * DAY, 100 * DAY] {
        assert_eq!(level(&mut first, &[], seconds), Some([10.0, 20.0, 30.0]), "{seconds}");
    }
}

#[test]
fn old_periods_make_room_and_live_on_in_coarser_tiers() {
    let (_folder, mut store, _) = two_stores();
    save(&mut store, numbers("hall", (0..4 * DAY).step_by(300).map(|offset| (offset, (offset / DAY) as f64))));
    assert_eq!(periods_by_tier(&mut store), [3 * 288 + 1, 96, 16]);
    assert_eq!(level(&mut store, &[], 4 * DAY), Some([0.0, 1.5, 3.0]));
}

#[test]
fn a_clock_that_leaps_ahead_costs_one_period_and_two_entries() {
    let (_folder, mut store, _) = two_stores();
    save(&mut store, numbers("hall", (0..DAY).step_by(300).map(|offset| (offset, 1.0))));
    save(&mut store, entries(Kind::Event, "press", (0..10).map(|second| reported(second * 1000, "{}"))));
    let leap = 9000 * DAY;
    let after_the_leap = [numbers("hall", [(leap, 5.0)]), entries(Kind::Event, "press", [reported(leap * 1000, "{}")])];
    assert!(store.save(&after_the_leap, time(leap * 1000)));
    assert_eq!(periods_by_tier(&mut store), [288, 24, 4]);
    assert_eq!(stored_entries(&mut store).len(), 9);
}

#[test]
fn what_two_processes_both_saw_is_stored_once_whichever_saves_first() {
    let ann = Cause::Actor(Arc::new(bmahs_source::Actor { agent_id: "ann".into(), ..Default::default() }));
    let by_ann = Entry { cause: ann.clone(), ..reported(60_020, true) };
    let ours = [
        entries(Kind::State, "on", [seen(0, false), by_ann, reported(60_500, false)]),
        entries(Kind::Event, "press", [reported(90_000, "{}"), reported(90_400, "{}")]),
    ];
    let theirs = [
        entries(Kind::State, "on", [seen(5000, false), reported(60_000, true), reported(60_510, false)]),
        entries(Kind::Event, "press", [reported(90_010, "{}"), reported(90_390, "{}"), reported(90_900, "{}")]),
    ];
    for order in [[&ours, &theirs], [&theirs, &ours]] {
        let (_folder, mut first, mut second) = two_stores();
        assert!(first.save(order[0], time(0)) && second.save(order[1], time(0)));
        let stored = stored_entries(&mut first);
        let values: Vec<_> = stored.iter().map(|entry| &*entry.value).collect();
        assert_eq!(values, ["false", "true", "false", "{}", "{}", "{}"]);
        assert_eq!((stored[0].at, &stored[1].cause), (time(0), &ann));
    }
}

#[test]
fn each_change_has_its_own_cause_in_whatever_order_two_processes_save() {
    let by = |name: &str, millis, value: bool| {
        let actor = bmahs_source::Actor { agent_id: name.into(), ..Default::default() };
        Entry { cause: Cause::Actor(Arc::new(actor)), ..reported(millis, value) }
    };
    // Neither process sees the other's controls, so each takes some of its own for mere confirmations.
    let confirming = |entry: Entry| Entry { timing: Timing::After(time(0)), ..entry };
    let anns = [seen(0, false), by("ann", 1000, true), confirming(by("ann", 9000, true)), by("ann", 20_000, false)];
    let bobs = [seen(10, false), reported(4000, true), by("bob", 5000, false), confirming(by("bob", 12_000, false))];
    let expected = [(0, ""), (1000, "ann"), (5000, "bob"), (9000, "ann"), (12_000, "bob")];
    for order in (0..256u32).filter(|order| order.count_ones() == 4) {
        let (_folder, first, second) = two_stores();
        let mut processes = [(first, anns.iter()), (second, bobs.iter())];
        for turn in 0..8 {
            let (store, unsaved) = &mut processes[((order >> turn) & 1) as usize];
            save(store, entries(Kind::State, "on", unsaved.next().cloned()));
        }
        let mut causes = Vec::new();
        for entry in stored_entries(&mut processes[0].0) {
            let name = if let Cause::Actor(actor) = entry.cause { actor.agent_id.clone() } else { String::new() };
            causes.push((entry.at, name));
        }
        assert_eq!(causes, expected.map(|(millis, name)| (time(millis), name.to_owned())), "{order:08b}");
    }
}

#[test]
fn a_spell_is_blind_only_if_no_process_watched() {
    let (_folder, mut first, mut second) = two_stores();
    let watching = |from: i64, to: i64| DeviceBatch { watched: vec![time(from)..time(to)], ..batch("hall") };
    save(&mut first, entries(Kind::State, "door", [seen(0, false)]));
    save(&mut first, watching(0, 60_000));
    save(&mut first, watching(200_000, 300_000));
    save(&mut second, watching(30_000, 100_000));
    let span = 0..time(400_000).millis();
    let (answer, _) = first.read(&[], time(0), |db| query(span.clone()).answer(db, None, false)).unwrap();
    let blind = [(100_000, 200_000), (300_000, 400_000)].map(|(from, to)| time(from).millis()..time(to).millis());
    assert_eq!((&answer.all_blind[..], &answer.blind[0].1[..]), (&blind[..], &blind[..]));

    first.erase("hall", time(500)).unwrap();
    assert_eq!(count(&mut first, "watches"), 0);
}

#[test]
fn a_change_back_is_kept_although_it_was_saved_before_the_change() {
    let (_folder, mut first, mut second) = two_stores();
    save(&mut first, entries(Kind::State, "on", [seen(0, false)]));
    save(&mut second, entries(Kind::State, "on", [seen(20_000, false)]));
    save(&mut first, entries(Kind::State, "on", [reported(10_000, true)]));
    let change_back = Entry { timing: Timing::After(time(10_000)), ..reported(20_000, false) };
    assert_eq!(stored_entries(&mut first)[1..], [reported(10_000, true), change_back]);
}

#[test]
fn a_change_while_no_gateway_ran_is_placed_between_the_two_sightings() {
    let (_folder, mut before, mut after) = two_stores();
    save(&mut before, entries(Kind::State, "door", [seen(0, false), seen(50_000, false)]));
    save(&mut after, entries(Kind::State, "door", [seen(900_000, true)]));
    let noticed = Entry { timing: Timing::After(time(50_000)), ..reported(900_000, true) };
    assert_eq!(stored_entries(&mut after), [seen(0, false), noticed]);

    // A process that heard it happen knows better.
    save(&mut before, entries(Kind::State, "door", [reported(700_000, true)]));
    assert_eq!(stored_entries(&mut after), [seen(0, false), reported(700_000, true)]);
}

#[test]
fn promise_8_a_flood_pushes_out_only_its_own_entries_in_the_file_and_in_an_answer() {
    let (_folder, mut store, _) = two_stores();
    save(&mut store, entries(Kind::State, "door", [reported(0, true), reported(1, false)]));
    let flood = (10..timeline::MAX_ENTRIES_PER_TOPIC + 50).map(|millis| reported(millis, millis));
    save(&mut store, entries(Kind::Control, "set", flood));
    assert_eq!(count(&mut store, "entries"), timeline::MAX_ENTRIES_PER_TOPIC + 2);

    let (answer, _) = store.read(&[], time(0), |db| query(0..i64::MAX).answer(db, None, true)).unwrap();
    assert_eq!((answer.entries.len(), answer.entries_left_out), (50, 9952));
    assert_eq!(answer.entries[0].entry, reported(0, true));

    store.database.as_mut().unwrap().transact(Mode::Write, |db| timeline::trim_to(db, 100)).unwrap();
    let stored = stored_entries(&mut store);
    assert_eq!((stored.len(), &stored[0]), (100, &reported(0, true)));
}

#[test]
fn a_door_that_last_opened_long_ago_says_when() {
    let (_folder, mut store, _) = two_stores();
    save(&mut store, entries(Kind::State, "door", [seen(0, false), reported(5000, true), reported(9000, false)]));
    let much_later = time(300 * DAY * 1000).millis();
    let (answer, _) = store.read(&[], time(0), |db| query(much_later..i64::MAX).answer(db, None, false)).unwrap();
    let earlier: Vec<_> = answer.earlier_entries.into_iter().map(|shown| shown.entry).collect();
    assert_eq!(earlier, [reported(5000, true), reported(9000, false)]);
}

#[test]
fn promise_8_made_up_devices_make_room_and_never_push_out_one_that_lives_here() {
    let (_folder, mut store, _) = two_stores();
    save(&mut store, numbers("hall", [(-2 * DAY, 1.0), (0, 1.0)]));
    let made_up: Vec<_> = (0..writer::MAX_SERIES).map(|number| numbers(&format!("n{number}"), [(0, 1.0)])).collect();
    assert!(store.save(&made_up, time(0)));
    let newcomer = [numbers("porch", [(0, 1.0)])];
    assert_eq!(store.read(&newcomer, time(0), |_| Ok(())).unwrap().1, [Caveat::Full]);

    assert!(store.save(&newcomer, time(2 * HOUR * 1000)));
    assert_eq!(count(&mut store, "series WHERE device IN ('hall', 'porch')"), 2);
    assert_eq!([count(&mut store, "series"), count(&mut store, "devices")], [writer::MAX_SERIES; 2]);
}

#[test]
fn erasing_also_drops_what_another_process_had_not_saved_yet() {
    let (_folder, mut first, mut second) = two_stores();
    save(&mut first, numbers("hall", [(0, 1.0)]));
    save(&mut first, entries(Kind::Event, "press", [reported(0, "{}")]));
    second.erase("hall", time(500)).unwrap();
    save(&mut first, numbers("hall", [(300, 2.0)]));
    assert_eq!(["periods", "entries", "devices"].map(|table| count(&mut first, table)), [0; 3]);

    save(&mut first, entries(Kind::Event, "press", [reported(400, "1"), reported(550, "2")]));
    assert_eq!(stored_entries(&mut first), [reported(550, "2")]);

    save(&mut first, DeviceBatch { since: time(600), ..numbers("hall", [(600, 3.0)]) });
    assert_eq!(level(&mut first, &[], HOUR), Some([3.0; 3]));
}

/// Stores three days of numbers and a thousand entries, and returns the file's bytes.
fn populate(store: &mut Store) -> Vec<u8> {
    save(store, numbers("hall", (0..3 * DAY).step_by(300).map(|offset| (offset, 0.1 + offset as f64))));
    save(store, entries(Kind::Control, "set", (0..1000).map(|millis| reported(millis, millis))));
    fs::read(path(store)).unwrap()
}

fn count_rows(store: &mut Store) -> i64 {
    let (export, _) = store.read(&[], time(0), |db| query(0..i64::MAX).export(db)).unwrap();
    (export.entries.len() + export.series.iter().map(|(_, _, periods)| periods.len()).sum::<usize>()) as i64
}

#[test]
fn only_what_was_on_the_damaged_pages_is_lost() {
    type Damage = fn(&mut Vec<u8>);
    // Each has a damage, and the most rows that it may cost. A page holds up to 150.
    let damages: [(Damage, i64); 2] =
        [(|bytes| bytes[..PAGE_SIZE].fill(0), 0), (|bytes| bytes.truncate(bytes.len() - 2 * PAGE_SIZE - 100), 450)];
    for (damage, most_lost) in damages {
        let (_folder, mut before, mut after) = two_stores();
        let mut bytes = populate(&mut before);
        let whole = count_rows(&mut before);
        damage(&mut bytes);
        fs::write(path(&after), &bytes).unwrap();
        let kept = count_rows(&mut after);
        assert!(kept >= whole - most_lost, "{kept} of {whole}");
        assert_eq!(damaged_copies(path(&after)).len(), 1);
        let (devices, caveats) = after.read(&[], time(0), devices).unwrap();
        assert!(devices.len() == 1 && matches!(caveats[..], [Caveat::Damaged(_)]), "{caveats:?}");
    }
}

#[test]
fn no_single_page_costs_more_than_its_own_rows() {
    let (_folder, mut store, _) = two_stores();
    let sound = populate(&mut store);
    let whole = count_rows(&mut store);
    for page in 0..sound.len() / PAGE_SIZE {
        let (_folder, mut after, _) = two_stores();
        let mut bytes = sound.clone();
        bytes[page * PAGE_SIZE..][..PAGE_SIZE].fill(0);
        fs::write(path(&after), bytes).unwrap();
        bmahs_sqlite::repair(path(&after), &FORMAT).unwrap();
        let kept = count_rows(&mut after);
        assert!((whole - 200..=whole).contains(&kept), "page {page}: {kept} of {whole}");
        let (devices, _) = after.read(&[], time(0), devices).unwrap();
        assert_eq!(devices[0].1.names, ["HALL"], "page {page}");
        assert_eq!(count(&mut after, &format!("topics WHERE first = {}", time(0).millis())), 1, "page {page}");
    }
}

#[test]
fn the_store_works_again_after_random_damage() {
    let (_folder, mut store, _) = two_stores();
    let sound = populate(&mut store);
    let mut random = fastrand::Rng::with_seed(3);
    for round in 0..25 {
        let mut bytes = sound.clone();
        for _ in 0..random.usize(1..40) {
            // The header is spared, since it might then claim a newer format.
            let at = random.usize(100..bytes.len() - 8);
            random.fill(&mut bytes[at..at + 8]);
        }
        fs::write(path(&store), bytes).unwrap();
        let mut after = Store::new(Some(path(&store).to_owned()));
        count_rows(&mut after);
        let new = [numbers("hall", [(0, 1.0)]), entries(Kind::State, "door", [reported(7, true)])];
        assert!(after.save(&new, time(1000)), "round {round}: {:?}", after.last_warning);
    }
}

#[test]
fn a_file_from_a_newer_program_is_left_alone_and_memory_still_answers() {
    let (_folder, mut first, mut second) = two_stores();
    save(&mut first, numbers("hall", [(0, 1.0)]));
    Connection::open(path(&first)).unwrap().pragma_update(None, "user_version", 99).unwrap();
    let before = fs::read(path(&first)).unwrap();
    let unsaved = [numbers("hall", [(0, 2.0)])];
    assert!(!second.save(&unsaved, time(0)));
    assert_eq!(level(&mut second, &unsaved, HOUR), Some([2.0; 3]));
    assert_eq!(second.read(&unsaved, time(0), |_| Ok(())).unwrap().1, [Caveat::Unreadable]);
    assert_eq!(fs::read(path(&first)).unwrap(), before);
}
