//! Telling one build of the program from another.

use std::{env, fs, sync::OnceLock, time::SystemTime};

use serde::{Deserialize, Serialize};

/// Describes the executable of a process.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Program {
    pub version: String,
    /// This is the length of its file. It tells two builds of one version apart, and is the same for a copy.
    pub size: Option<u64>,
    pub modified: Option<SystemTime>,
}

impl Program {
    /// Returns this process's program as it was at the first call. An upgrade may have replaced the file since.
    pub fn current() -> Self {
        static CURRENT: OnceLock<Program> = OnceLock::new();
        CURRENT.get_or_init(Self::read).clone()
    }

    pub fn is_same_build(&self, other: &Self) -> bool {
        self.version == other.version && self.size == other.size
    }

    /// Returns true if its file was written before that of `other`.
    pub fn is_older_than(&self, other: &Self) -> bool {
        match (self.modified, other.modified) {
            (Some(ours), Some(theirs)) => ours < theirs,
            _ => false,
        }
    }

    fn read() -> Self {
        let metadata = env::current_exe().and_then(fs::metadata).ok();
        Self {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            size: metadata.as_ref().map(fs::Metadata::len),
            modified: metadata.and_then(|metadata| metadata.modified().ok()),
        }
    }
}
