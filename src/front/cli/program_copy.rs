//! Copies of this program, for whatever has to start it after the original has gone.

use std::{
    env,
    error::Error,
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    time::SystemTime,
};

use bmahs_gateway::{state, text};
use tempfile::{NamedTempFile, TempPath};

use super::output;

/// This is the name of the folder with the clients' copies, in the user's folder of local data.
const FOLDER_NAME: &str = "bmahs-mcp-versions";

/// Returns the path of the program in this folder.
pub fn path_in(folder: &Path) -> PathBuf {
    folder.join(format!("bmahs-mcp{}", env::consts::EXE_SUFFIX))
}

/// Copies this program to a temporary file in the folder. It keeps its time, by which its age is told.
pub fn stage(folder: &Path) -> Result<TempPath, Box<dyn Error>> {
    let copy = || -> io::Result<TempPath> {
        state::create_dir(folder)?;
        let mut source = File::open(env::current_exe()?)?;
        let mut staged = NamedTempFile::new_in(folder)?;
        io::copy(&mut source, staged.as_file_mut())?;
        #[cfg(unix)]
        staged.as_file().set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700))?;
        staged.as_file().set_modified(source.metadata()?.modified()?)?;
        staged.as_file().sync_all()?;
        Ok(staged.into_temp_path())
    };
    copy().map_err(|error| format!("cannot copy the program to {}: {error}", folder.display()).into())
}

/// Returns a path at which a client will go on finding this program. That is a copy's if it runs from a cache.
pub fn lasting_path() -> Result<PathBuf, Box<dyn Error>> {
    let program = env::current_exe()?;
    if !is_in_cache(&program) {
        return Ok(program);
    }
    let data = dirs::data_local_dir().ok_or("there is no home folder to keep a copy of the program in")?;
    // Each version has a folder of its own, since Windows cannot replace a program that a client is running.
    let folder = data.join(FOLDER_NAME).join(env!("CARGO_PKG_VERSION"));
    let copy = path_in(&folder);
    if size_and_time(&copy).ok() != Some(size_and_time(&program)?) {
        stage(&folder)?.persist(&copy)?;
    }
    let shown = copy.display().to_string();
    output::note(format_args!("This program runs from a cache, so clients start its copy {}.", text::plain(&shown)));
    Ok(copy)
}

/// Returns what tells two builds of one version apart.
fn size_and_time(program: &Path) -> io::Result<(u64, SystemTime)> {
    let metadata = program.metadata()?;
    Ok((metadata.len(), metadata.modified()?))
}

/// Returns true for the folders of `npx`, and for those of `uvx` and `pipx run`, which tag their caches.
fn is_in_cache(program: &Path) -> bool {
    // Cargo tags its output too, but whoever builds the program wants the latest build.
    let is_tagged =
        |folder: &Path| fs::read_to_string(folder.join("CACHEDIR.TAG")).is_ok_and(|tag| !tag.contains("cargo"));
    // The two folders round the program do not count, since uv tags each environment.
    program.ancestors().skip(3).any(|folder| folder.ends_with("_npx") || is_tagged(folder))
}
