//! Reads one profile, and checks that its scripts compile.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

use bmahs_ble_decode::profile::{MAX_FILE_SIZE, Profile, ProfileError};

use super::script;
use crate::text::unreadable;

/// Reads a profile from its text. `file` only names it.
pub fn parse(file: &Path, text: &str) -> Result<Profile, ProfileError> {
    Profile::parse(file, text, script::check_syntax)
}

/// Reads a profile from its file. This blocks.
pub fn load(file: &Path) -> Result<Profile, ProfileError> {
    let opened = File::open(file).map_err(|error| ProfileError::whole(file, error))?;
    // The limit is on what is read, since a pipe has no size.
    let mut bytes = Vec::new();
    opened.take(MAX_FILE_SIZE + 1).read_to_end(&mut bytes).map_err(|error| ProfileError::whole(file, error))?;
    if bytes.len() as u64 > MAX_FILE_SIZE {
        return Err(ProfileError::too_large(file));
    }
    let text = io::read_to_string(&*bytes).map_err(|error| ProfileError::whole(file, unreadable(&error)))?;
    parse(file, &text)
}
