//! Telling one build of the program from another.

use std::{
    env,
    fs::{self, File},
    io::{self, Read},
    sync::OnceLock,
    time::SystemTime,
};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

/// An executable's headers lie within this many bytes. The linker puts the id of the build there: a hash of the whole
/// on Linux and macOS, and a time or a hash on Windows. Reading all of the file would take longer than a command does.
const HEADER_BYTES: u64 = 16 << 10;

/// Describes the executable of a process.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Program {
    pub version: String,
    pub size: Option<u64>,
    /// This tells two builds of one version and size apart, and is the same for a copy.
    #[serde(default)]
    header_digest: Option<String>,
    pub modified: Option<SystemTime>,
}

impl Program {
    /// Returns this process's program as it was at the first call. An upgrade may have replaced the file since.
    pub fn current() -> Self {
        static CURRENT: OnceLock<Program> = OnceLock::new();
        CURRENT.get_or_init(Self::read).clone()
    }

    /// Returns false if either file could not be read.
    pub fn is_same_build(&self, other: &Self) -> bool {
        self.version == other.version
            && self.size == other.size
            && self.header_digest.is_some()
            && self.header_digest == other.header_digest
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
            header_digest: header_digest().ok(),
            modified: metadata.and_then(|metadata| metadata.modified().ok()),
        }
    }
}

fn header_digest() -> io::Result<String> {
    let mut header = Vec::with_capacity(HEADER_BYTES as usize);
    File::open(env::current_exe()?)?.take(HEADER_BYTES).read_to_end(&mut header)?;
    Ok(hex::encode(Sha256::digest(header)))
}
