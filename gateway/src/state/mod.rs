//! Files that the gateway keeps: private to the user, and whole or absent.

mod store;

use std::{
    fs::DirBuilder,
    io::{self, Write},
    path::{Path, PathBuf},
};

use tempfile::NamedTempFile;

pub use store::{FileContent, FileStamp, Store};
pub(crate) use store::{ParseError, parse_versioned, write_versioned};

/// Makes `dir` and its parents, readable by this user alone.
pub fn create_dir(dir: &Path) -> io::Result<()> {
    let mut builder = DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder.recursive(true).create(dir)
}

/// Makes the files that were just added to `dir`, or removed from it, outlast a power cut.
pub fn sync_dir(dir: &Path) -> io::Result<()> {
    if cfg!(unix) {
        std::fs::File::open(dir)?.sync_all()?;
    }
    Ok(())
}

/// Writes a private temporary file, which is safe on disk and can be renamed to `path`. It makes the folder if need be.
pub fn stage(path: &Path, bytes: &[u8]) -> io::Result<NamedTempFile> {
    let dir = path.parent().ok_or(io::ErrorKind::IsADirectory)?;
    create_dir(dir)?;
    let mut file = NamedTempFile::new_in(dir)?;
    file.write_all(bytes)?;
    file.as_file().sync_all()?;
    Ok(file)
}

/// Makes or replaces a private file in one step, which outlasts a power cut. The error names the file.
pub fn save(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let write = || {
        stage(path, bytes)?.persist(path)?;
        sync_dir(&path.with_file_name(""))
    };
    write().map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", path.display())))
}

/// Writes `<stem>.<extension>` in `dir`, or `<stem>-2.<extension>` and so on if that is taken.
pub fn save_new(dir: &Path, stem: &str, extension: &str, bytes: &[u8]) -> io::Result<PathBuf> {
    create_dir(dir)?;
    let mut file = NamedTempFile::new_in(dir)?;
    file.write_all(bytes)?;
    let mut path = dir.join(format!("{stem}.{extension}"));
    for copy in 2.. {
        match file.persist_noclobber(&path) {
            Ok(_) => break,
            Err(taken) if taken.error.kind() == io::ErrorKind::AlreadyExists => file = taken.file,
            Err(failed) => return Err(failed.error),
        }
        path = dir.join(format!("{stem}-{copy}.{extension}"));
    }
    Ok(path)
}
