//! The past of every device: numbers as a bounded series, and states, events and controls as a timeline.
//!
//! Whatever happens goes into the [`UnsavedHistory`], which costs a call little. A task moves that to `history.sqlite`
//! now and then, on another thread. Nothing here applies policy, so whoever shows history must first ask whether the
//! owner may read its device.

mod chart;
mod coverage;
mod entry;
mod operation;
mod query;
mod reading;
pub(crate) mod redact;
mod store;
mod unsaved;

use std::{collections::BTreeMap, io, path::PathBuf, sync::Arc, time::Duration};

use bmahs_protocol::{Code, DeviceId, Failure};
use bmahs_source::{
    clock::{self, Time},
    history::{ACTION, Archive, HistoryAccess},
};
use bmahs_sqlite::Error;
pub use chart::{Chart, Curve, Periods, figures};
pub use entry::{Description, Entry, Kind, Timing, Topic};
use jiff::{Timestamp, ZonedDateTime, tz::TimeZone};
use parking_lot::Mutex;
pub use query::{Answer, DeviceCurve, DeviceEntry, Export, Query};
pub use reading::SeriesName;
use rusqlite::Connection;
use store::Store;
pub use store::series::Period;
pub use store::watches::Spell;
use tokio::{
    task::spawn_blocking,
    time::{Instant, sleep_until, timeout_at},
};
use unsaved::Scope;
pub use unsaved::UnsavedHistory;

pub use crate::values::Cause;
use crate::{config::Config, values::READ_ACTIONS};

/// A result can give this as the reason why it is empty.
pub const NOTHING_RECORDED: &str =
    "Nothing was recorded in that span. History grows only while a gateway runs and hears the device, or reads it.";

const NUMBERS_SAVE_INTERVAL: Duration = Duration::from_secs(300);
/// An entry waits this long for others to share its write.
const TIMELINE_SAVE_DELAY: Duration = Duration::from_secs(2);
/// However busy the house is, the file is written no more often than this on average, which spares a memory card.
const MIN_SAVE_INTERVAL: Duration = Duration::from_secs(30);
/// After a quiet time this many saves may come sooner, so that other processes soon learn who has caused a change.
const SAVE_BURST: u32 = 10;
/// A device has a history of this many readings at most.
const MAX_NAMES_PER_DEVICE: usize = 32;

/// Describes a device that is present.
pub type Describer = Box<dyn Fn(&str) -> Option<Description> + Send + Sync>;

pub struct History {
    pub unsaved: Arc<UnsavedHistory>,
    /// Only blocking threads take this lock. While it is held, nothing moves from memory to the file.
    store: Mutex<Store>,
    writer_id: i32,
    describe: Describer,
    /// The state folder is deleted when the process ends.
    is_temporary: bool,
}

/// A reason why an answer may be incomplete.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Caveat {
    /// The file was found damaged at this time.
    Damaged(Time),
    Unreadable,
    Unwritable,
    Full,
    /// At this time an entry was last dropped, since memory or the file had no room for it.
    Overwhelmed(Time),
}

impl History {
    /// Makes a history, which touches no file until it has to.
    pub fn new(
        config: &Config,
        unsaved: Arc<UnsavedHistory>,
        archives: Vec<Arc<dyn Archive>>,
        describe: Describer,
    ) -> Self {
        let mut store = Store::new(file_path(config));
        store.archives = archives;
        Self {
            unsaved,
            writer_id: store.writer_id,
            store: Mutex::new(store),
            describe,
            is_temporary: config.real_state.is_some(),
        }
    }

    pub fn access_for_sources(self: &Arc<Self>) -> Arc<dyn HistoryAccess> {
        Arc::new(operation::SourceAccess(self.clone()))
    }

    /// Returns true if the caller that an entry names was one of this process.
    pub fn is_own(&self, entry: &Entry) -> bool {
        entry.writer == Some(self.writer_id)
    }

    /// Returns every device that has a history, whether it is present or not.
    pub async fn devices(self: &Arc<Self>) -> Result<BTreeMap<DeviceId, Description>, Failure> {
        let (stored, _) = self.read(Vec::new(), store::devices).await?;
        self.describe_all(&self.unsaved.ids());
        Ok(stored.into_iter().chain(self.unsaved.descriptions()).collect())
    }

    /// Answers a question, with curves if there is a `chart`. An overview has nothing from before its span.
    pub async fn answer(
        self: &Arc<Self>,
        query: Query,
        chart: Option<Chart>,
        is_overview: bool,
    ) -> Result<(Answer, Vec<Caveat>), Failure> {
        self.read(query.devices.clone(), move |db| query.answer(db, chart.as_ref(), is_overview)).await
    }

    pub async fn export(self: &Arc<Self>, query: Query) -> Result<(Export, Vec<Caveat>), Failure> {
        self.read(query.devices.clone(), move |db| query.export(db)).await
    }

    /// Returns the latest `limit` entries of the query's devices and span that `is_wanted` accepts, newest first.
    pub async fn latest(
        self: &Arc<Self>,
        query: Query,
        limit: usize,
        is_wanted: impl Fn(&DeviceEntry) -> bool + Send + 'static,
    ) -> Result<(Vec<DeviceEntry>, Vec<Caveat>), Failure> {
        self.read(query.devices.clone(), move |db| query.latest(db, limit, &is_wanted)).await
    }

    /// Erases all that is kept of a device, in every process.
    pub async fn erase(self: &Arc<Self>, device: &str) -> io::Result<()> {
        let history = self.clone();
        let device = device.to_owned();
        let erasing = spawn_blocking(move || {
            let mut store = history.store.lock();
            store.erase(&device, Time::now()).map_err(io::Error::other)?;
            history.unsaved.erase(&device);
            Ok(())
        });
        erasing.await?
    }

    /// Saves the timeline soon after it has grown, and the numbers at intervals. It never finishes.
    pub async fn keep_saving(self: Arc<Self>) {
        let mut numbers_due = Instant::now() + NUMBERS_SAVE_INTERVAL;
        // At one save for each interval, those that have been made so far would last until this time.
        let mut spent_until = Instant::now();
        loop {
            if timeout_at(numbers_due, self.unsaved.new_entries.notified()).await.is_ok() {
                let spent = spent_until.saturating_duration_since(Instant::now());
                let delay = spent.saturating_sub(SAVE_BURST * MIN_SAVE_INTERVAL).max(TIMELINE_SAVE_DELAY);
                let timeline_due = Instant::now() + delay;
                sleep_until(timeline_due.min(numbers_due)).await;
            }
            let scope = if Instant::now() >= numbers_due { Scope::Everything } else { Scope::Timeline };
            if scope == Scope::Everything {
                numbers_due = Instant::now() + NUMBERS_SAVE_INTERVAL;
            }
            self.save(scope, scope == Scope::Everything).await;
            spent_until = spent_until.max(Instant::now()) + MIN_SAVE_INTERVAL;
        }
    }

    /// Saves all that is unsaved, as the process ends.
    pub async fn close(self: &Arc<Self>) {
        if !self.is_temporary {
            self.save(Scope::Everything, false).await;
        }
    }

    async fn save(self: &Arc<Self>, scope: Scope, imports_archives: bool) {
        self.unsaved.prepare_save(Time::now());
        let ids = self.unsaved.ids();
        if ids.is_empty() {
            return;
        }
        self.describe_all(&ids);
        let history = self.clone();
        let saving = spawn_blocking(move || {
            let mut store = history.store.lock();
            // What happens before the machine knows the date stays in memory, where it can still be given the right one.
            if store.has_file() && clock::is_set() {
                if imports_archives {
                    store.import_archives(Time::now());
                }
                let batches = history.unsaved.take(scope, Time::now());
                if !batches.is_empty() && !store.save(&batches, Time::now()) {
                    history.unsaved.restore(batches);
                }
            }
            history.unsaved.prune(store.has_file(), Time::now());
        });
        if let Err(error) = saving.await {
            tracing::error!("history could not be saved: {error}");
        }
    }

    /// Lets `look` see the file on another thread, with what is unsaved of `devices` added for it alone.
    async fn read<T: Send + 'static>(
        self: &Arc<Self>,
        devices: Vec<DeviceId>,
        look: impl Fn(&Connection) -> Result<T, Error> + Send + 'static,
    ) -> Result<(T, Vec<Caveat>), Failure> {
        self.describe_all(&devices);
        let history = self.clone();
        let reading = spawn_blocking(move || {
            let mut store = history.store.lock();
            store.import_archives(Time::now());
            let unsaved = history.unsaved.copy(&devices, Time::now());
            let (result, mut caveats) = store.read(&unsaved, Time::now(), look)?;
            caveats.extend(history.unsaved.last_dropped().max(store.last_refusal).map(Caveat::Overwhelmed));
            Ok::<_, Error>((result, caveats))
        });
        let outcome = reading.await.unwrap_or_else(|panic| Err(io::Error::from(panic).into()));
        outcome.map_err(|error| {
            tracing::warn!("history could not be read: {error}");
            Failure::new(Code::InternalError, "The history could not be read. The gateway's log says why.")
        })
    }

    fn describe_all(&self, ids: &[DeviceId]) {
        for id in ids {
            self.unsaved.describe(id, || (self.describe)(id));
        }
    }
}

impl Caveat {
    /// Returns a sentence for each caveat that matters to a span which begins at `since`.
    pub fn sentences(caveats: &[Self], since: Time) -> Vec<String> {
        let mut sentences = Vec::new();
        for caveat in caveats {
            sentences.push(match caveat {
                Self::Damaged(time) | Self::Overwhelmed(time) if *time < since => continue,
                Self::Overwhelmed(_) => {
                    "Too many devices or kinds of event were active, so some entries were not kept.".into()
                }
                Self::Damaged(time) => {
                    let time = time.to_local_string();
                    format!("The stored history was found damaged at {time}, so some from before may be missing.")
                }
                Self::Unreadable => "The stored history cannot be read, so this has only what is in memory.".into(),
                Self::Unwritable => "The history cannot be written, so the latest is missing.".into(),
                Self::Full => "The history is full, and some readings or events found no room.".into(),
            });
        }
        sentences
    }
}

/// Returns true if an owner needs this action, where a device has it, to see the device's history.
pub fn is_guarding_action(action: &str) -> bool {
    action == ACTION || READ_ACTIONS.contains(&action)
}

/// Returns the present, in the gateway's time zone.
pub fn local_now() -> ZonedDateTime {
    Timestamp::from_millisecond(Time::now().millis()).unwrap_or_default().to_zoned_datetime(TimeZone::system())
}

fn file_path(config: &Config) -> Option<PathBuf> {
    if !config.history {
        return None;
    }
    let name = if config.is_simulation { "history-sim.sqlite" } else { "history.sqlite" };
    match config.state() {
        Ok(folder) => Some(folder.join(name)),
        Err(error) => {
            tracing::warn!("history is kept only in memory: {error}");
            None
        }
    }
}
