//! The folder of rules, which every gateway of a state folder shares.
//!
//! Each rule has a file of its own, so damage costs one rule, and a run rewrites only that rule. A writer holds the
//! folder's lock, and first changes the file `revision`, by which other processes notice that there is news.

use std::{
    collections::{BTreeMap, HashMap},
    fs::{self, File, TryLockError},
    io::{self, ErrorKind},
    path::{Path, PathBuf},
    sync::Arc,
    time::SystemTime,
};

use bmahs_device::random_hex;
use parking_lot::Mutex;
use tokio::task::{spawn_blocking, yield_now};

use super::rule::Rule;
use crate::state::{self, FileStamp};

const FOLDER: &str = "rules";
const REVISION_FILE: &str = "revision";
const WRITER_LOCK: &str = "writer.lock";
/// This holds an empty file for each trigger that has fired and has not been armed again.
const SPENT_FOLDER: &str = "spent";

pub(super) struct RuleStore {
    dir: PathBuf,
    /// This is locked for as long as files are read or written, and so only on a blocking thread.
    stamps: Mutex<HashMap<String, FileStamp>>,
    /// This is `None` until the folder has been looked at.
    latest: Mutex<Option<Arc<Snapshot>>>,
    blocks: bool,
}

/// What the folder held at one time.
#[derive(Clone, Default)]
pub(super) struct Snapshot {
    pub rules: BTreeMap<String, Arc<Rule>>,
    /// This has the id of each file that cannot be read, and why. Such a file is left as it is.
    pub damaged: BTreeMap<String, String>,
    /// This is `None` while there is no folder.
    revision: Option<Revision>,
}

/// Differs after any write. The folder's time alone is too coarse, but it shows a file that a person has removed.
#[derive(Clone, PartialEq)]
struct Revision {
    modified: SystemTime,
    mark: Vec<u8>,
}

/// Frees its lock when it is dropped. Closing the file would not, while a child process that is starting has a copy.
pub(super) struct HeldLock(File);

/// Changes the folder, under its lock.
pub(super) struct Writer<'a> {
    dir: &'a Path,
    stamps: &'a mut HashMap<String, FileStamp>,
    pub snapshot: Snapshot,
}

impl RuleStore {
    /// Makes a store that touches no file yet. If it `blocks`, it uses no other thread.
    pub fn new(state_dir: &Path, blocks: bool) -> Arc<Self> {
        Arc::new(Self { dir: state_dir.join(FOLDER), stamps: Mutex::default(), latest: Mutex::default(), blocks })
    }

    /// Returns what was last read, without a look at the disk.
    pub fn latest(&self) -> Option<Arc<Snapshot>> {
        self.latest.lock().clone()
    }

    /// Returns what the folder holds now. While there is no folder, this costs one system call.
    pub async fn current(self: &Arc<Self>) -> io::Result<Arc<Snapshot>> {
        let revision = revision_of(&self.dir).map_err(|error| self.error(&error))?;
        let latest = self.latest.lock().get_or_insert_default().clone();
        if latest.revision == revision && !self.is_any_readable_again(&latest) {
            return Ok(latest);
        }
        if revision.is_none() {
            *self.latest.lock() = Some(Arc::default());
        } else {
            self.write(|_| Ok(())).await?;
        }
        Ok(self.latest().unwrap_or_default())
    }

    /// Returns true unless the rule has been cancelled, by whichever process.
    pub fn contains(&self, id: &str) -> bool {
        file_of(&self.dir, id).exists()
    }

    /// Notes that a trigger has fired. Unlike a change to the rule's file this waits for no lock and no flush, so it can
    /// come before the calls. It outlasts a killed process, though perhaps not a power cut.
    pub fn mark_spent(&self, id: &str) -> io::Result<()> {
        state::create_dir(&self.dir.join(SPENT_FOLDER))?;
        fs::write(spent_file_of(&self.dir, id), "")
    }

    pub fn unmark_spent(&self, id: &str) {
        // Most triggers have no such file. One that stays can only keep a later gateway from running the rule.
        let _ = fs::remove_file(spent_file_of(&self.dir, id));
    }

    /// Returns whether a trigger would run if its condition came to hold, as the last gateway left it.
    pub fn was_armed(&self, rule: &Rule) -> Option<bool> {
        if spent_file_of(&self.dir, &rule.id).exists() { Some(false) } else { rule.state.is_armed }
    }

    /// Runs `change` on the rules as they are, while no other process can change them.
    pub async fn write<T: Send + 'static>(
        self: &Arc<Self>,
        change: impl FnOnce(&mut Writer<'_>) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let store = self.clone();
        let writing = move || store.write_blocking(change).map_err(|error| store.error(&error));
        if !self.blocks {
            return spawn_blocking(writing).await?;
        }
        let result = writing();
        yield_now().await;
        result
    }

    /// Changes one rule, and saves it if its state then differs. Returns `None` if the rule is gone.
    pub async fn update<T: Send + 'static>(
        self: &Arc<Self>,
        id: &str,
        change: impl FnOnce(&mut Rule) -> T + Send + 'static,
    ) -> io::Result<Option<T>> {
        let id = id.to_owned();
        let updating = move |writer: &mut Writer<'_>| {
            let Some(before) = writer.snapshot.rules.get(&id).cloned() else { return Ok(None) };
            let mut rule = Rule::clone(&before);
            let result = change(&mut rule);
            if rule.state != before.state {
                writer.save(rule)?;
            }
            Ok(Some(result))
        };
        self.write(updating).await
    }

    /// Takes the lock of this name, unless another process has it. The system frees it when its holder dies.
    pub fn try_lock(&self, name: &str) -> Option<HeldLock> {
        let file = open_lock(&self.dir, name).ok()?;
        file.try_lock().ok()?;
        Some(HeldLock(file))
    }

    /// Returns true if someone holds the lock of this name. Two who ask at once do not take each other for its holder.
    pub fn is_locked(&self, name: &str) -> bool {
        let Ok(file) = File::open(self.dir.join(name)) else { return false };
        matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock))
    }

    fn write_blocking<T>(&self, change: impl FnOnce(&mut Writer<'_>) -> io::Result<T>) -> io::Result<T> {
        let mut stamps = self.stamps.lock();
        state::create_dir(&self.dir)?;
        let lock = open_lock(&self.dir, WRITER_LOCK)?;
        lock.lock()?;
        let snapshot = Snapshot::clone(&self.latest().unwrap_or_default());
        let mut writer = Writer { dir: &self.dir, stamps: &mut stamps, snapshot };
        if writer.snapshot.revision != revision_of(&self.dir)? || !writer.snapshot.damaged.is_empty() {
            writer.read_changed_files()?;
        }
        let result = change(&mut writer);
        // After an error it is unknown what the files hold, so they are read again.
        writer.snapshot.revision = if result.is_ok() { revision_of(&self.dir)? } else { None };
        *self.latest.lock() = Some(Arc::new(writer.snapshot));
        result
    }

    /// Returns true if a file that could not be read now can. The folder shows no sign of one that has been mended in
    /// place, or for which a descriptor or a permission was lacking.
    fn is_any_readable_again(&self, snapshot: &Snapshot) -> bool {
        snapshot.damaged.keys().any(|id| read_rule(&file_of(&self.dir, id), id).is_ok())
    }

    fn error(&self, error: &io::Error) -> io::Error {
        io::Error::other(format!("{}: {error}", self.dir.display()))
    }
}

impl Snapshot {
    pub fn has_folder(&self) -> bool {
        self.revision.is_some()
    }
}

impl Writer<'_> {
    /// Writes a rule so that it outlasts a power cut.
    pub fn save(&mut self, rule: Rule) -> io::Result<()> {
        self.announce()?;
        let file = file_of(self.dir, &rule.id);
        state::write_versioned(&file, &rule)?;
        self.stamps.insert(rule.id.clone(), FileStamp::of(&fs::metadata(&file)?)?);
        self.snapshot.rules.insert(rule.id.clone(), Arc::new(rule));
        Ok(())
    }

    pub fn remove(&mut self, id: &str) -> io::Result<()> {
        // A full disk must not keep a rule from being cancelled. The folder's time then tells the others.
        let _ = self.announce();
        fs::remove_file(file_of(self.dir, id))?;
        let _ = fs::remove_file(spent_file_of(self.dir, id));
        self.stamps.remove(id);
        self.snapshot.rules.remove(id);
        self.snapshot.damaged.remove(id);
        state::sync_dir(self.dir)
    }

    /// This comes before the write, so that a process which is killed between the two hides nothing.
    fn announce(&self) -> io::Result<()> {
        fs::write(self.dir.join(REVISION_FILE), random_hex::<8>())
    }

    /// Reads the files that have changed, and those that could not be read before.
    fn read_changed_files(&mut self) -> io::Result<()> {
        let earlier = std::mem::take(&mut self.snapshot);
        let earlier_stamps = std::mem::take(self.stamps);
        for entry in fs::read_dir(self.dir)? {
            let entry = entry?;
            let name = entry.file_name();
            let Some(id) = name.to_str().and_then(|name| name.strip_suffix(".json")) else { continue };
            // A copy that a person or a sync program has made beside a rule must not run as a second one.
            if !id.bytes().all(|byte| byte.is_ascii_hexdigit()) {
                continue;
            }
            let stamp = FileStamp::of(&entry.metadata()?)?;
            self.stamps.insert(id.to_owned(), stamp);
            let rule = match earlier.rules.get(id) {
                Some(known) if earlier_stamps.get(id) == Some(&stamp) => Ok(known.clone()),
                _ => read_rule(&entry.path(), id),
            };
            match rule {
                Ok(rule) => {
                    self.snapshot.rules.insert(id.to_owned(), rule);
                }
                Err(why) => {
                    self.snapshot.damaged.insert(id.to_owned(), why);
                }
            }
        }
        Ok(())
    }
}

/// The error never quotes the file, which may hold secrets.
fn read_rule(file: &Path, id: &str) -> Result<Arc<Rule>, String> {
    let text = fs::read_to_string(file).map_err(|error| format!("it cannot be read: {error}"))?;
    match state::parse_versioned::<Rule>(&text) {
        Ok(rule) => Ok(Arc::new(Rule { id: id.to_owned(), ..rule })),
        Err(state::ParseError::Damaged(error)) => Err(format!("it is damaged at line {}", error.line())),
        Err(other) => Err(other.to_string()),
    }
}

fn revision_of(dir: &Path) -> io::Result<Option<Revision>> {
    let modified = match fs::metadata(dir) {
        Ok(metadata) => metadata.modified()?,
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => return Ok(None),
        Err(error) => return Err(error),
    };
    Ok(Some(Revision { modified, mark: fs::read(dir.join(REVISION_FILE)).unwrap_or_default() }))
}

fn file_of(dir: &Path, id: &str) -> PathBuf {
    dir.join(format!("{id}.json"))
}

fn spent_file_of(dir: &Path, id: &str) -> PathBuf {
    dir.join(SPENT_FOLDER).join(id)
}

impl Drop for HeldLock {
    fn drop(&mut self) {
        _ = self.0.unlock();
    }
}

fn open_lock(dir: &Path, name: &str) -> io::Result<File> {
    File::options().write(true).create(true).truncate(false).open(dir.join(name))
}
