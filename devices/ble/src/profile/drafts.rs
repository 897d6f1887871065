//! Profiles that a model saves. Each version is a new file, and the newest of a name is in force. Every call blocks.

use std::{
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
};

use bmahs_ble_decode::profile::{Origin, Profile};

use super::{Profiles, library::files};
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
    pub fn save_draft(&self, draft: &Profile) -> Result<(), DraftError> {
        let folder = self.places.drafts.as_ref().ok_or(DraftError::Nowhere)?;
        if draft.text().len() > MAX_SIZE {
            return Err(DraftError::TooLarge);
        } else if let Some(installed) = self.installed(&draft.name) {
            return Err(DraftError::Taken(installed.name.clone()));
        } else if self.named(&draft.name).is_some_and(|latest| latest.text() == draft.text()) {
            return Ok(());
        }
        create_private_dir(folder)?;
        loop {
            let earlier = files(folder)?;
            if earlier.len() >= MAX_FILES {
                return Err(DraftError::TooMany);
            }
            let number = |file: &PathBuf| file.file_name()?.to_str()?.split('-').next()?.parse::<u32>().ok();
            let next = u64::from(earlier.iter().filter_map(number).max().unwrap_or(0)) + 1;
            match write_new(folder, &format!("{next:06}-{}", file_name(draft)), draft) {
                // Another process took the number.
                Err(DraftError::Exists(_)) => {}
                done => return done.map(drop),
            }
        }
    }

    /// Deletes every version of a draft.
    pub fn discard_draft(&self, name: &str) -> Result<(), DraftError> {
        self.draft(name)?;
        let mut versions = self.of(Origin::Draft).filter(|draft| draft.is_called(name));
        Ok(versions.try_for_each(|draft| fs::remove_file(&draft.file))?)
    }

    /// Makes a draft one of the operator's own profiles, and says where it is now.
    pub fn install_draft(&self, name: &str) -> Result<PathBuf, DraftError> {
        let (draft, folder) = (self.draft(name)?, self.places.usual.as_ref().ok_or(DraftError::Nowhere)?);
        if let Some(installed) = self.installed(name) {
            return Err(DraftError::Taken(installed.name.clone()));
        }
        create_private_dir(folder)?;
        let file = write_new(folder, &file_name(draft), draft)?;
        self.discard_draft(name)?;
        Ok(file)
    }

    /// The newest version.
    pub fn draft(&self, name: &str) -> Result<&Profile, DraftError> {
        let newest = self.of(Origin::Draft).find(|draft| draft.is_called(name));
        newest.map(|draft| &**draft).ok_or_else(|| DraftError::Unknown(name.into()))
    }
}

/// The ending keeps it clear of `readme.md`, and of the names that Windows reserves.
fn file_name(profile: &Profile) -> String {
    format!("{}-profile.md", slug(&profile.name).unwrap_or_else(|| "new".into()).replace('_', "-"))
}

fn write_new(folder: &Path, name: &str, profile: &Profile) -> Result<PathBuf, DraftError> {
    let (mut file, path) = (tempfile::NamedTempFile::new_in(folder)?, folder.join(name));
    file.write_all(profile.text().as_bytes())?;
    file.as_file().sync_all()?;
    match file.persist_noclobber(&path) {
        Ok(_) => Ok(path),
        Err(failed) if failed.error.kind() == io::ErrorKind::AlreadyExists => Err(DraftError::Exists(path)),
        Err(failed) => Err(failed.error.into()),
    }
}
