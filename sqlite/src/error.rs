//! What can go wrong with a file, and which of it points to damage.

use std::{io, path::PathBuf};

use rusqlite::{ErrorCode, ffi::SQLITE_READONLY_DBMOVED};

/// A failure, with the file that it concerns.
#[derive(Debug, thiserror::Error)]
#[error("{}: {cause}", path.display())]
pub struct FileError {
    pub path: PathBuf,
    pub cause: Error,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("a newer version of this program wrote it (format {0}); upgrade, or move the file away")]
    Newer(i64),
    #[error("the file is empty")]
    Empty,
    #[error("its structure is broken")]
    Broken,
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Sql(#[from] rusqlite::Error),
    #[error(transparent)]
    Json(#[from] serde_json::Error),
}

impl Error {
    /// Returns false for a failure that a sound file can have too, such as a full disk or a busy neighbour.
    pub(crate) fn suggests_damage(&self) -> bool {
        match self {
            Self::Newer(_) | Self::Io(_) => false,
            Self::Empty | Self::Broken | Self::Json(_) => true,
            Self::Sql(error) => {
                // An error that is not SQLite's own is about a row that does not hold what it should.
                let Some(error) = error.sqlite_error() else { return true };
                let is_corrupt = matches!(
                    error.code,
                    ErrorCode::DatabaseCorrupt
                        | ErrorCode::NotADatabase
                        | ErrorCode::ConstraintViolation
                        | ErrorCode::Unknown
                );
                is_corrupt || error.extended_code.get() == SQLITE_READONLY_DBMOVED
            }
        }
    }
}
