//! Profiles that a model saves. Each version is a new file, and the newest of a name is in force. Every call blocks.

use std::{
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
};

use bmahs_ble_decode::profile::{Origin, Profile};

use super::{Profiles, paths::markdown_files};
use crate::{folder::create_private_dir, text::slug};

const MAX_SIZE: usize = 64 * 1024;
const MAX_FILES: usize = 100;

#[derive(Debug, thiserror::Error)]
pub enum DraftError {
    #[error("a draft may be 64 KiB at most")]
    TooLarge,
    #[error("there are {MAX_FILES} drafts, counting earlier versions; discard one first")]
    TooMany,
    #[error("the profile {0:?} is installed, and a draft cannot replace it; give the draft another name")]
    Taken(String),
    #[error("there is no draft called {0:?}")]
    Unknown(String),
    #[error("this gateway has no folder for that")]
    Nowhere,
    #[error("{} is there already, and was left as it is", .0.display())]
    Exists(PathBuf),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl Profiles {
    /// Saves a new version of a draft, unless the newest has the same text.
    pub fn save_draft(&self, draft: &Profile) -> Result<(), DraftError> {
        let folder = self.paths.drafts.as_ref().ok_or(DraftError::Nowhere)?;
        if draft.text().len() > MAX_SIZE {
            return Err(DraftError::TooLarge);
        }
        self.check_not_installed(&draft.name)?;
        if self.named(&draft.name).is_some_and(|newest| newest.text() == draft.text()) {
            return Ok(());
        }
        create_private_dir(folder)?;
        loop {
            let earlier = markdown_files(folder)?;
            if earlier.len() >= MAX_FILES {
                return Err(DraftError::TooMany);
            }
            let last_number = earlier.iter().filter_map(|file| serial_number(file)).max().unwrap_or(0);
            let name = format!("{:06}-{}", u64::from(last_number) + 1, file_name(draft));
            match write_new(folder, &name, draft) {
                Ok(_) => return Ok(()),
                // Another process took the number.
                Err(DraftError::Exists(_)) => {}
                Err(error) => return Err(error),
            }
        }
    }

    /// Deletes every version of a draft.
    pub fn discard_draft(&self, name: &str) -> Result<(), DraftError> {
        self.draft(name)?;
        for draft in self.with_origin(Origin::Draft) {
            if draft.is_called(name) {
                fs::remove_file(&draft.file)?;
            }
        }
        Ok(())
    }

    /// Makes a draft one of the operator's own profiles, and returns where it is now.
    pub fn install_draft(&self, name: &str) -> Result<PathBuf, DraftError> {
        let draft = self.draft(name)?;
        let folder = self.paths.usual.as_ref().ok_or(DraftError::Nowhere)?;
        self.check_not_installed(name)?;
        create_private_dir(folder)?;
        let file = write_new(folder, &file_name(draft), draft)?;
        self.discard_draft(name)?;
        Ok(file)
    }

    /// Returns the newest version of a draft.
    pub fn draft(&self, name: &str) -> Result<&Profile, DraftError> {
        match self.with_origin(Origin::Draft).find(|draft| draft.is_called(name)) {
            Some(newest) => Ok(newest),
            None => Err(DraftError::Unknown(name.into())),
        }
    }

    fn check_not_installed(&self, name: &str) -> Result<(), DraftError> {
        match self.installed(name) {
            Some(installed) => Err(DraftError::Taken(installed.name.clone())),
            None => Ok(()),
        }
    }
}

/// Returns the number with which the name of a draft's file starts.
fn serial_number(file: &Path) -> Option<u32> {
    let name = file.file_name()?.to_str()?;
    name.split('-').next()?.parse().ok()
}

/// Returns a name for a profile's file. Its ending keeps it clear of `readme.md`, and of the names that Windows reserves.
fn file_name(profile: &Profile) -> String {
    let stem = slug(&profile.name).unwrap_or_else(|| "new".into());
    format!("{}-profile.md", stem.replace('_', "-"))
}

/// Writes a file whole or not at all, and never over another.
fn write_new(folder: &Path, name: &str, profile: &Profile) -> Result<PathBuf, DraftError> {
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(profile.text().as_bytes())?;
    file.as_file().sync_all()?;
    let path = folder.join(name);
    match file.persist_noclobber(&path) {
        Ok(_) => Ok(path),
        Err(failed) if failed.error.kind() == io::ErrorKind::AlreadyExists => Err(DraftError::Exists(path)),
        Err(failed) => Err(failed.error.into()),
    }
}
