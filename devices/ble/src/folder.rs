//! Folders for what only this user may read.

use std::{fs, io, path::Path};

/// Makes a folder and its parents, readable by this user alone.
pub fn create_private_dir(path: &Path) -> io::Result<()> {
    let mut folder = fs::DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut folder, 0o700);
    folder.recursive(true).create(path)
}
