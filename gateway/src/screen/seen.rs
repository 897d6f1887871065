//! Which clients have been given a picture of which screens. This outlasts the gateway.
//!
//! A client outlives its owner when the gateway restarts or drops it as idle, and goes on giving touches in the pixels
//! of a picture whose size has been forgotten. A mark tells it from a client that never had a picture.

use std::{
    cmp::Reverse,
    fs, io,
    path::{Path, PathBuf},
};

use md5::{Digest, Md5};

use crate::{session::Session, state};

/// The name has the version of the format, in which each mark is an empty file.
const FOLDER: &str = "screens-seen-v1";
const MAX_MARKS: usize = 1000;

/// Says that one client has had a picture of one device's screen.
pub(super) struct SeenMark(PathBuf);

impl SeenMark {
    /// Returns `None` if the owner has no client that could outlive it, or the gateway has no state folder.
    pub fn of(session: &Session, device: &str) -> Option<Self> {
        let client = session.options().client.as_ref()?;
        let name = hex::encode(Md5::digest(format!("{client}\n{device}")));
        Some(Self(session.config().state().ok()?.join(FOLDER).join(name)))
    }

    pub fn is_set(&self) -> bool {
        self.0.exists()
    }

    /// Sets the mark, and removes the oldest that are beyond the limit. It blocks.
    pub fn set(&self) -> io::Result<()> {
        let dir = self.0.parent().ok_or(io::ErrorKind::NotFound)?;
        state::create_dir(dir)?;
        remove_oldest(dir)?;
        let mut options = fs::OpenOptions::new();
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
        options.write(true).create(true).truncate(true).open(&self.0)?;
        Ok(())
    }
}

/// Makes room for one more mark. Another process may be removing the same ones.
fn remove_oldest(dir: &Path) -> io::Result<()> {
    let mut marks: Vec<_> = fs::read_dir(dir)?.flatten().collect();
    if marks.len() >= MAX_MARKS {
        marks.sort_by_cached_key(|mark| Reverse(mark.metadata().and_then(|metadata| metadata.modified()).ok()));
        for mark in &marks[MAX_MARKS - 1..] {
            let _ = fs::remove_file(mark.path());
        }
    }
    Ok(())
}
