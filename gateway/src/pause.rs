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
use tokio::time::Instant;

use crate::{
    config::{Config, ConfigSource},
    polling, state,
};

const PAUSE_FILE: &str = "paused";
/// `resume` gives the file this name, so that a process learns even of a pause that fell between two of its looks.
const LIFTED_FILE: &str = "resumed";
/// The gateway, a waiting control and a running stream look for a pause this often.
pub(crate) const POLL: Duration = polling::BASE_INTERVAL;

pub struct Pause {
    /// These are the files in the process's own state directory, if the user has one.
    own_files: Option<PauseFiles>,
    /// A demo obeys the real pause in these files, but neither sets nor lifts it.
    real_files: Option<PauseFiles>,
    /// These are the files in the folders that the config file has named since the start, where `pause` now writes.
    moved_files: Mutex<Vec<PauseFiles>>,
    config_source: Option<ConfigSource>,
    /// The config file had this stamp when it was last looked at.
    config_stamp: Mutex<Option<FileStamp>>,
    /// This stands in for the file, within this process, if the file could not be made.
    is_on_without_file: AtomicBool,
    last_look: Mutex<LastLook>,
}

/// The paths of a pause in one state folder. They are made once, since every control looks at them.
#[derive(PartialEq)]
struct PauseFiles {
    paused: PathBuf,
    lifted: PathBuf,
}

/// What the latest look at the files found.
#[derive(Default)]
struct LastLook {
    is_on: bool,
    /// The latest pause was lifted at this time, according to its file.
    lifted: Option<SystemTime>,
    /// This process last noticed at this time that a pause had ended.
    ended: Option<Instant>,
}

/// Differs whenever a file has changed.
#[derive(PartialEq)]
struct FileStamp {
    length: u64,
    modified: SystemTime,
    /// A copy may keep the length and the time of the file that it replaces, but not its inode's number and time.
    #[cfg(unix)]
    inode: (u64, i64, i64),
}

impl Pause {
    pub fn new(config: &Config) -> Self {
        Self {
            own_files: config.state().ok().map(|dir| PauseFiles::in_folder(&dir)),
            real_files: config.real_state.as_deref().map(PauseFiles::in_folder),
            moved_files: Mutex::default(),
            config_source: config.source.clone(),
            config_stamp: Mutex::new(config.source.as_ref().and_then(|source| stamp(&source.file))),
            is_on_without_file: AtomicBool::new(false),
            last_look: Mutex::default(),
        }
    }

    /// Returns true if agents are paused. It looks each time, so that no control begins after `pause` has returned.
    pub fn is_on(&self) -> bool {
        self.notice_config_change();
        let mut last_look = self.last_look.lock();
        let is_on = self.is_on_without_file.load(Relaxed) || self.any_file_exists();
        let lifted = self.latest_lifted();
        if (last_look.is_on && !is_on) || lifted != last_look.lifted {
            last_look.ended = Some(Instant::now());
        }
        last_look.is_on = is_on;
        last_look.lifted = lifted;
        is_on
    }

    /// Returns the time for a call that is asked for now. A pause that has just ended is noticed first, so that it is
    /// not held against the call.
    pub fn now(&self) -> Instant {
        let last_look = self.last_look.lock();
        let may_have_ended = last_look.is_on || last_look.lifted != self.latest_lifted();
        drop(last_look);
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
        let last_look = self.last_look.lock();
        if last_look.is_on {
            return Err(refusal());
        }
        if last_look.ended.is_some_and(|ended| ended > asked) {
            let message = "The operator paused all control while this call waited, so it was not sent. \
                The pause is over. Ask the user before you call again.";
            return Err(Failure::gateway(GatewayReason::Paused, message));
        }
        Ok(())
    }

    /// Returns the time at which the latest pause was lifted, by whichever process.
    pub(crate) fn last_lifted(&self) -> Option<SystemTime> {
        self.last_look.lock().lifted
    }

    /// Keeps looking, so that a pause is noticed while no call runs. It never finishes.
    pub(crate) async fn watch(self: Arc<Self>) {
        // The file may have changed since the settings were read from it, and before its first stamp was taken.
        self.obey_configured_folder();
        loop {
            self.is_on();
            polling::next_poll(POLL).await;
        }
    }

    /// Returns the files of every folder that would pause this process. The caller has locked `moved_files`.
    fn files<'a>(&'a self, moved_files: &'a [PauseFiles]) -> impl Iterator<Item = &'a PauseFiles> {
        self.own_files.iter().chain(&self.real_files).chain(moved_files)
    }

    fn any_file_exists(&self) -> bool {
        self.files(&self.moved_files.lock()).any(|files| files.paused.exists())
    }

    /// Returns the time at which the latest pause was lifted, according to the files.
    fn latest_lifted(&self) -> Option<SystemTime> {
        let made_at = |files: &PauseFiles| fs::metadata(&files.lifted).ok()?.modified().ok();
        self.files(&self.moved_files.lock()).filter_map(made_at).max()
    }

    /// Reads the config file again if it has changed. A reload would be too late for a `pause` right after an edit.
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
        let files = PauseFiles::in_folder(&folder);
        let mut moved_files = self.moved_files.lock();
        if !self.files(&moved_files).any(|known| *known == files) {
            moved_files.push(files);
        }
    }

    /// Pauses all agents. After an error this process is paused, and others are not.
    pub fn set(&self) -> io::Result<()> {
        let written = self.change_own_files(|files| File::create(&files.paused)?.sync_all());
        self.is_on_without_file.store(written.is_err(), Relaxed);
        self.last_look.lock().is_on = true;
        written
    }

    /// Lets agents control devices again.
    pub fn lift(&self) -> io::Result<()> {
        self.is_on_without_file.store(false, Relaxed);
        if self.own_files.as_ref().is_some_and(|files| files.paused.exists()) {
            self.change_own_files(PauseFiles::mark_lifted)?;
        }
        let is_demo = self.real_files.is_some();
        if !is_demo {
            for files in self.moved_files.lock().iter() {
                if files.paused.exists() {
                    files.mark_lifted()?;
                }
            }
        }
        if self.is_on() {
            return Err(io::Error::other("a demo cannot lift the real pause; run `bmahs-mcp resume`"));
        }
        Ok(())
    }

    /// Makes a change that outlasts a power cut. An error names the file.
    fn change_own_files(&self, change: impl FnOnce(&PauseFiles) -> io::Result<()>) -> io::Result<()> {
        let no_directory = || io::Error::other("there is no state directory; set BMAHS_STATE_DIR");
        let files = self.own_files.as_ref().ok_or_else(no_directory)?;
        let dir = files.paused.parent().ok_or_else(no_directory)?;
        let name_the_file = |error| io::Error::other(format!("{}: {error}", files.paused.display()));
        state::create_dir(dir).map_err(name_the_file)?;
        change(files).map_err(name_the_file)?;
        state::sync_dir(dir).map_err(name_the_file)
    }
}

impl PauseFiles {
    fn in_folder(folder: &Path) -> Self {
        Self { paused: folder.join(PAUSE_FILE), lifted: folder.join(LIFTED_FILE) }
    }

    /// Renames the file of a pause, or else removes it. A full disk may have no room even for a new name, and must not
    /// keep agents paused.
    fn mark_lifted(&self) -> io::Result<()> {
        // A rule that is late goes by this time, to tell whether it was due during the pause.
        if let Ok(file) = File::options().write(true).open(&self.paused) {
            let _ = file.set_modified(SystemTime::now());
        }
        fs::rename(&self.paused, &self.lifted).or_else(|_| fs::remove_file(&self.paused))
    }
}

fn stamp(file: &Path) -> Option<FileStamp> {
    let metadata = fs::metadata(file).ok()?;
    Some(FileStamp {
        length: metadata.len(),
        modified: metadata.modified().ok()?,
        #[cfg(unix)]
        inode: (metadata.ino(), metadata.ctime(), metadata.ctime_nsec()),
    })
}

/// Returns the failure of a control that is asked for during a pause.
pub(crate) fn refusal() -> Failure {
    let message = "The operator has paused all control, so nothing was sent. Reading still works. \
        Tell the user, and do not look for another way: only the operator can resume.";
    Failure::gateway(GatewayReason::Paused, message)
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    #[test]
    fn a_new_state_folder_is_obeyed_even_if_the_config_file_keeps_its_length_and_its_time() {
        let scratch = tempfile::tempdir().unwrap();
        let file = scratch.path().join("config");
        let name_folder = |name: &str| {
            fs::write(&file, name).unwrap();
            File::options().write(true).open(&file).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
            Config::confined(&scratch.path().join(name))
        };
        let read_state_dir = |file: &Path| Ok(file.with_file_name(fs::read_to_string(file)?));
        let source = ConfigSource { file: file.clone(), text: String::new(), read_state_dir };
        let running = Pause::new(&Config { source: Some(source), ..name_folder("old") });
        assert!(!running.is_on());

        // The old file is kept, so that the new one has another inode.
        fs::rename(&file, scratch.path().join("backup")).unwrap();
        Pause::new(&name_folder("new")).set().unwrap();
        assert!(running.is_on());
    }
}
