//! The store on a damaged file.

use std::{fs, path::Path, thread};

use bmahs_sqlite::{damaged_copies, repair};

use super::{
    tests::{record, two_stores},
    *,
};
use crate::folder::create_private_dir;

const PAGE_SIZE: usize = 4096;

type Damage = fn(&mut Vec<u8>);

fn lamp() -> PeripheralRecord {
    PeripheralRecord {
        choice: Choice::Added { name: Some("Lamp".into()), is_named_by_agent: false },
        ..record(1, 21.0, 1000)
    }
}

fn neighbour() -> PeripheralRecord {
    PeripheralRecord::forgotten(record(2, 0.0, 0).address)
}

/// Stores two choices and three days of history as an earlier version kept it, and returns the file's bytes.
fn populate(store: &mut Store) -> Vec<u8> {
    store.choose(&lamp()).unwrap();
    store.choose(&neighbour()).unwrap();
    let history = "INSERT INTO series VALUES (1, '02:00:00:00:00:01', 'level', '');
        WITH RECURSIVE starts (start) AS (SELECT 1728000000 UNION ALL SELECT start + 300 FROM starts LIMIT 948)
        INSERT INTO history SELECT 300, start, 1, start + 0.1, start + 0.1, start + 0.1, 300000 FROM starts";
    store.transact(Mode::Write, |db| Ok(db.execute_batch(history)?)).unwrap();
    fs::read(store.database.path()).unwrap()
}

/// Reads every period, as the move to the gateway would.
fn count_periods(store: &mut Store) -> i64 {
    let count = |db: &Connection| Ok(db.query_row("SELECT count(mean) FROM history", [], |row| row.get(0))?);
    store.transact(Mode::Read, count).unwrap()
}

fn copies(path: &Path) -> Vec<Vec<u8>> {
    damaged_copies(path).iter().map(|copy| fs::read(copy).unwrap()).collect()
}

#[test]
fn a_file_with_nothing_to_save_is_set_aside_and_the_store_works_again() {
    for bytes in [Vec::new(), vec![0; 5 * PAGE_SIZE], b"S".to_vec(), b"not a database, but somebody's notes".to_vec()] {
        let (_folder, mut store, mut other) = two_stores(10);
        create_private_dir(store.database.path().parent().unwrap()).unwrap();
        fs::write(store.database.path(), &bytes).unwrap();
        assert_eq!(store.changes().unwrap(), []);
        store.choose(&lamp()).unwrap();
        assert_eq!(other.changes().unwrap(), [lamp()]);
        assert_eq!(copies(store.database.path()), [bytes]);
        assert!(other.database.last_damage().is_some());
    }
}

#[test]
fn only_what_was_on_the_damaged_pages_is_lost() {
    // Each damage, and the most periods that it may cost. A page holds about 90.
    let damages: [(Damage, i64); 4] = [
        (|bytes| bytes[..PAGE_SIZE].fill(0), 0),
        (|bytes| bytes[12 * PAGE_SIZE..13 * PAGE_SIZE].fill(0), 100),
        (|bytes| bytes[9 * PAGE_SIZE..11 * PAGE_SIZE].fill(0xff), 200),
        (|bytes| bytes.truncate(bytes.len() - 2 * PAGE_SIZE - 100), 300),
    ];
    for (damage, most_lost) in damages {
        let (_folder, mut before, mut after) = two_stores(10);
        let mut bytes = populate(&mut before);
        let whole = count_periods(&mut before);
        damage(&mut bytes);
        fs::write(after.database.path(), &bytes).unwrap();
        let kept = count_periods(&mut after);
        assert!(kept >= whole - most_lost, "{kept} of {whole}");
        assert_eq!(after.changes().unwrap(), [lamp(), neighbour()]);
        assert_eq!(copies(after.database.path()), [bytes]);
    }
}

#[test]
fn a_record_that_cannot_be_understood_keeps_its_name() {
    let (_folder, mut before, mut after) = two_stores(10);
    populate(&mut before);
    Connection::open(before.database.path())
        .unwrap()
        .execute("UPDATE peripherals SET description = '{\"na'", [])
        .unwrap();
    assert_eq!(after.changes().unwrap(), [lamp(), neighbour()]);
}

#[test]
fn a_running_process_puts_back_the_choices_that_it_knows_whoever_repairs_the_file() {
    for is_first_to_notice in [true, false] {
        let (_folder, mut running, mut command) = two_stores(10);
        populate(&mut running);
        fs::write(running.database.path(), "").unwrap();
        if !is_first_to_notice {
            assert_eq!(command.changes().unwrap(), []);
        }
        running.save(&[lamp()]).unwrap();
        assert!(running.take_replaced());
        assert_eq!(command.changes().unwrap(), [lamp(), neighbour()]);
        assert_eq!(copies(running.database.path()).len(), 1);
    }
}

#[cfg(unix)]
#[test]
fn a_file_that_is_deleted_under_a_running_process_is_made_again() {
    let (_folder, mut running, mut command) = two_stores(10);
    populate(&mut running);
    fs::remove_file(running.database.path()).unwrap();
    running.save(&[record(1, 22.0, 2000)]).unwrap();
    assert_eq!(command.changes().unwrap()[0].choice, lamp().choice);
    assert_eq!(command.database.last_damage(), None);
}

#[test]
fn processes_that_start_together_make_one_file_and_repair_it_once() {
    for is_damaged in [false, true] {
        let (_folder, mut store, _) = two_stores(10);
        if is_damaged {
            create_private_dir(store.database.path().parent().unwrap()).unwrap();
            fs::write(store.database.path(), [0; PAGE_SIZE]).unwrap();
        }
        thread::scope(|scope| {
            for number in 0..4 {
                let mut own = Store::new(store.database.path().to_owned(), 10);
                scope.spawn(move || own.save(&[record(number, 0.0, 1)]).unwrap());
            }
        });
        assert_eq!(store.changes().unwrap().len(), 4);
        assert_eq!(copies(store.database.path()).len(), usize::from(is_damaged));
    }
}

#[test]
fn a_repair_survives_random_damage() {
    let (_folder, mut store, _) = two_stores(10);
    let sound = populate(&mut store);
    let mut random = fastrand::Rng::with_seed(3);
    for round in 0..40 {
        let mut bytes = sound.clone();
        for _ in 0..random.usize(1..40) {
            // The header is spared, since it might then claim a newer format.
            let at = random.usize(100..bytes.len() - 8);
            random.fill(&mut bytes[at..at + 8]);
        }
        fs::write(store.database.path(), bytes).unwrap();
        repair(store.database.path(), &format::FORMAT).unwrap_or_else(|error| panic!("round {round}: {error}"));
        let mut after = Store::new(store.database.path().to_owned(), 10);
        after.changes().unwrap();
        after.choose(&lamp()).unwrap();
    }
}
