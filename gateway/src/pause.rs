//! The operator's stop for all agents: an empty file in the state directory, so that every process obeys it.
//!
//! It has no content, so a full disk cannot refuse it and no reader finds half of one.

#[cfg(unix)]
use std::os::unix::fs::MetadataExt;
use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, SystemTime},
};

use bmahs_protocol::{Failure, GatewayReason};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use crate::{
    config::{Config, ConfigSource},
    state,
};

const FILE: &str = "paused";
/// `resume` gives the file this name, so that a process learns even of a pause that fell between two of its looks.
const LIFTED: &str = "resumed";
/// How often the gateway, a waiting control or a running stream looks for a pause.
pub(crate) const POLL: Duration = Duration::from_millis(200);

pub struct Pause {
    /// `None` for a user with no state directory.
    own: Option<PathBuf>,
    /// A demo obeys the real pause, but neither sets nor lifts it.
    real: Option<PathBuf>,
    /// The files in the folders that the config file has named since the start, which is where `pause` now writes.
    moved: Mutex<Vec<PathBuf>>,
    config_source: Option<ConfigSource>,
    /// The config file as it was when it was last looked at.
    config_stamp: Mutex<Option<Stamp>>,
    /// Stands in for the file, in this process, where that cannot be made.
    is_unwritten: AtomicBool,
    seen: Mutex<Seen>,
}

/// What the latest look found.
#[derive(Default)]
struct Seen {
    is_on: bool,
    /// When the latest of the lifted pauses was made, by its file.
    lifted: Option<SystemTime>,
    /// When this process last noticed that a pause had ended.
    ended: Option<Instant>,
}

/// Differs whenever a file has changed.
#[derive(PartialEq)]
struct Stamp {
    length: u64,
    modified: SystemTime,
    /// A copy may keep the length and the time of the file that it replaces, but never this time of its inode.
    #[cfg(unix)]
    status_changed: (i64, i64),
}

impl Pause {
    pub fn new(config: &Config) -> Self {
        let [own, real] = [config.state().ok(), config.real_state.clone()].map(|dir| Some(dir?.join(FILE)));
        let config_stamp = Mutex::new(config.source.as_ref().and_then(|source| stamp(&source.file)));
        Self {
            own,
            real,
            moved: Mutex::default(),
            config_source: config.source.clone(),
            config_stamp,
            is_unwritten: AtomicBool::new(false),
            seen: Mutex::default(),
        }
    }

    /// It looks each time, so that no control begins after `pause` has returned.
    pub fn is_on(&self) -> bool {
        self.notice_config_change();
        let mut seen = self.seen.lock();
        let mut is_on = self.is_unwritten.load(Relaxed);
        is_on |= self.own.iter().chain(&self.real).chain(self.moved.lock().iter()).any(|file| file.exists());
        let lifted = self.latest_lifted();
        if (seen.is_on && !is_on) || lifted != seen.lifted {
            seen.ended = Some(Instant::now());
        }
        seen.is_on = is_on;
        seen.lifted = lifted;
        is_on
    }

    /// Returns the time for a call that is asked for now. A pause that has just ended is noticed first, so that it is
    /// not held against the call.
    pub fn now(&self) -> Instant {
        let seen = self.seen.lock();
        let may_have_ended = seen.is_on || seen.lifted != self.latest_lifted();
        drop(seen);
        if may_have_ended {
            self.is_on();
        }
        Instant::now()
    }

    /// Refuses a control that was `asked` for before or during a pause, whether or not that has ended since.
    pub fn check(&self, asked: Instant) -> Result<(), Failure> {
        self.is_on();
        self.check_as_last_seen(asked)
    }

    /// Does what [`check`](Self::check) does without a look at the files, so it can be late by one [`POLL`].
    pub fn check_as_last_seen(&self, asked: Instant) -> Result<(), Failure> {
        let seen = self.seen.lock();
        if seen.is_on {
            return Err(refusal());
        }
        if seen.ended.is_some_and(|ended| ended > asked) {
            let message = "The operator paused all control while this call waited, so it was not sent. \
                The pause is over. Ask the user before you call again.";
            return Err(Failure::gateway(GatewayReason::Paused, message));
        }
        Ok(())
    }

    /// Keeps looking, so that a pause is noticed while no call runs. It never finishes.
    pub(crate) async fn watch(self: Arc<Self>) {
        // The file may have changed since the settings were read from it, and before its first stamp was taken.
        self.obey_configured_folder();
        loop {
            self.is_on();
            sleep(POLL).await;
        }
    }

    fn latest_lifted(&self) -> Option<SystemTime> {
        let made = |file: &PathBuf| fs::metadata(file.with_file_name(LIFTED)).ok()?.modified().ok();
        self.own.iter().chain(&self.real).chain(self.moved.lock().iter()).filter_map(made).max()
    }

    /// The next reload would be too late for a `pause` that comes right after an edit.
    fn notice_config_change(&self) {
        let Some(source) = &self.config_source else { return };
        let mut last_stamp = self.config_stamp.lock();
        let new_stamp = stamp(&source.file);
        if *last_stamp != new_stamp {
            *last_stamp = new_stamp;
            self.obey_configured_folder();
        }
    }

    /// Obeys a pause in the state folder that the config file names now, although a running gateway keeps its own.
    fn obey_configured_folder(&self) {
        let Some(source) = &self.config_source else { return };
        let Ok(folder) = (source.read_state_dir)(&source.file) else { return };
        let file = folder.join(FILE);
        let mut moved = self.moved.lock();
        if !self.own.iter().chain(&self.real).chain(moved.iter()).any(|known| *known == file) {
            moved.push(file);
        }
    }

    /// After an error this process is paused, and others are not.
    pub fn set(&self) -> io::Result<()> {
        let written = self.change(|file| File::create(file)?.sync_all());
        self.is_unwritten.store(written.is_err(), Relaxed);
        self.seen.lock().is_on = true;
        written
    }

    pub fn lift(&self) -> io::Result<()> {
        self.is_unwritten.store(false, Relaxed);
        if self.own.as_ref().is_some_and(|file| file.exists()) {
            self.change(|file| retire(file))?;
        }
        let is_demo = self.real.is_some();
        for file in self.moved.lock().iter() {
            if !is_demo && file.exists() {
                retire(file)?;
            }
        }
        if self.is_on() {
            return Err(io::Error::other("a demo cannot lift the real pause; run `bmahs-mcp resume`"));
        }
        Ok(())
    }

    fn change(&self, change: impl FnOnce(&PathBuf) -> io::Result<()>) -> io::Result<()> {
        let place = self.own.as_ref().and_then(|file| Some((file.parent()?, file)));
        let (dir, file) = place.ok_or_else(|| io::Error::other("there is no state directory; set BMAHS_STATE_DIR"))?;
        let changed = state::create_dir(dir).and_then(|()| change(file)).and_then(|()| state::sync_dir(dir));
        changed.map_err(|error| io::Error::other(format!("{}: {error}", file.display())))
    }
}

fn stamp(file: &Path) -> Option<Stamp> {
    let metadata = fs::metadata(file).ok()?;
    Some(Stamp {
        length: metadata.len(),
        modified: metadata.modified().ok()?,
        #[cfg(unix)]
        status_changed: (metadata.ctime(), metadata.ctime_nsec()),
    })
}

/// A full disk may have no room even for a new name, and must not keep agents paused.
fn retire(file: &Path) -> io::Result<()> {
    fs::rename(file, file.with_file_name(LIFTED)).or_else(|_| fs::remove_file(file))
}

pub(crate) fn refusal() -> Failure {
    let message = "The operator has paused all control, so nothing was sent. Reading still works. \
        Tell the user, and do not look for another way: only the operator can resume.";
    Failure::gateway(GatewayReason::Paused, message)
}
