//! A small JSON file that several processes change: one writer at a time, and always whole for a reader.

use std::{
    fmt::Display,
    fs::{self, File},
    io::{self, ErrorKind, Write},
    marker::PhantomData,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};

const VERSION: u32 = 1;
const RENAME_TRIES: u32 = 40;
const RENAME_RETRY_DELAY: Duration = Duration::from_millis(25);

pub trait FileContent: Default + Serialize + DeserializeOwned {
    const FILE: &str;
}

pub struct Store<T> {
    dir: PathBuf,
    path: PathBuf,
    content: PhantomData<T>,
}

/// A file's stamp differs after each write.
#[derive(Clone, Copy, PartialEq)]
pub struct FileStamp {
    modified: SystemTime,
    length: u64,
    /// On Unix this tells apart two writes that share a clock tick.
    inode: u64,
}

/// Why the text of a file cannot be used.
#[derive(Debug, thiserror::Error)]
pub(crate) enum ParseError {
    #[error("it is damaged: {0}")]
    Damaged(#[from] serde_json::Error),
    #[error("it has version {0}, and this program reads only {VERSION}")]
    Version(u32),
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    content: T,
}

impl<T: FileContent> Store<T> {
    pub fn new(dir: &Path) -> Self {
        Self { dir: dir.to_owned(), path: dir.join(T::FILE), content: PhantomData }
    }

    /// Returns `None` if the file has never been written.
    pub fn read(&self) -> io::Result<Option<T>> {
        let Some(text) = self.if_present(fs::read_to_string(&self.path))? else { return Ok(None) };
        parse_versioned(&text).map(Some).map_err(|error| self.error(error))
    }

    /// Reads, changes and writes the file under its lock. It writes nothing if `change` fails.
    pub fn update<R>(&self, change: impl FnOnce(&mut T) -> Result<R, String>) -> io::Result<R> {
        self.try_update(change)?.map_err(io::Error::other)
    }

    /// Does what [`update`](Self::update) does, and keeps a refusal by `change` apart from a fault of the file.
    pub fn try_update<R, E>(&self, change: impl FnOnce(&mut T) -> Result<R, E>) -> io::Result<Result<R, E>> {
        let _lock = self.lock().map_err(|error| self.error(error))?;
        let mut content = self.read()?.unwrap_or_default();
        let outcome = change(&mut content);
        if outcome.is_ok() {
            write_versioned(&self.path, &content).map_err(|error| self.error(error))?;
        }
        Ok(outcome)
    }

    /// Returns `None` if there is no file.
    pub fn stamp(&self) -> io::Result<Option<FileStamp>> {
        let Some(file) = self.if_present(fs::metadata(&self.path))? else { return Ok(None) };
        FileStamp::of(&file).map(Some)
    }

    /// Returns the error for a file whose content makes no sense.
    pub fn damaged(&self, problem: impl Display) -> io::Error {
        self.error(format!("it is damaged: {problem}"))
    }

    fn lock(&self) -> io::Result<File> {
        super::create_dir(&self.dir)?;
        let lock = File::create(self.path.with_extension("lock"))?;
        lock.lock()?;
        Ok(lock)
    }

    fn if_present<R>(&self, result: io::Result<R>) -> io::Result<Option<R>> {
        match result {
            Ok(found) => Ok(Some(found)),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(self.error(error)),
        }
    }

    fn error(&self, problem: impl Display) -> io::Error {
        io::Error::other(format!("{}: {problem}", self.path.display()))
    }
}

impl FileStamp {
    pub(crate) fn of(file: &fs::Metadata) -> io::Result<Self> {
        #[cfg(unix)]
        let inode = std::os::unix::fs::MetadataExt::ino(file);
        #[cfg(not(unix))]
        let inode = 0;
        Ok(Self { modified: file.modified()?, length: file.len(), inode })
    }
}

pub(crate) fn parse_versioned<T: DeserializeOwned>(text: &str) -> Result<T, ParseError> {
    // An editor may have added a byte order mark.
    let text = text.trim_start_matches('\u{feff}');
    let Versioned { version, content: () } = serde_json::from_str(text)?;
    if version != VERSION {
        return Err(ParseError::Version(version));
    }
    Ok(serde_json::from_str(text)?)
}

/// Writes a temporary file, and renames it. That has a fixed name, which the caller's lock makes safe, so one that a
/// killed process left is simply replaced.
pub(crate) fn write_versioned(path: &Path, content: &impl Serialize) -> io::Result<()> {
    let temporary = path.with_added_extension("new");
    let bytes = serde_json::to_vec_pretty(&Versioned { version: VERSION, content })?;
    if let Err(error) = write_private(&temporary, &bytes).and_then(|()| replace(&temporary, path)) {
        let _ = fs::remove_file(&temporary);
        return Err(error);
    }
    path.parent().map_or(Ok(()), super::sync_dir)
}

fn write_private(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut options = File::options();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    let mut file = options.write(true).create(true).truncate(true).open(path)?;
    file.write_all(bytes)?;
    // A revoked token must not come back after a power cut.
    file.sync_all()
}

/// Renames a file over another. On Windows it tries again while a program such as a virus scanner has the target open.
fn replace(temporary: &Path, target: &Path) -> io::Result<()> {
    const SHARING_VIOLATION: i32 = 32;
    let is_in_use = |error: &io::Error| {
        cfg!(windows)
            && (error.kind() == ErrorKind::PermissionDenied || error.raw_os_error() == Some(SHARING_VIOLATION))
    };
    for _ in 1..RENAME_TRIES {
        match fs::rename(temporary, target) {
            Err(error) if is_in_use(&error) => std::thread::sleep(RENAME_RETRY_DELAY),
            outcome => return outcome,
        }
    }
    fs::rename(temporary, target)
}
