//! Which files an operation may name.

use std::{
    fs,
    path::{Path, PathBuf},
};

use bmahs_ble::folder::create_private_dir;
use bmahs_ble_decode::yaml::Flaw;

use crate::problem::Problem;

pub const EXTENSION: &str = ".blea.jsonl";
const MAX_NAME_LENGTH: usize = 120;

/// This says where the adapter's operations find and save files. The default allows no file at all.
#[derive(Clone, Debug, Default)]
pub struct Files {
    pub captures: Option<PathBuf>,
    pub workflows: Option<PathBuf>,
    /// The caller is a command of the gateway's own user, which names paths and may replace a file.
    pub takes_paths: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Folder {
    Captures,
    Workflows,
}

impl Files {
    /// Returns the path of a file that is to be read.
    pub(crate) fn existing(&self, folder: Folder, name: &str) -> Result<PathBuf, Problem> {
        let path = self.path(folder, name)?;
        if self.takes_paths || path.is_file() {
            return Ok(path);
        }
        let mut candidates = self.list(folder);
        candidates.truncate(24);
        Err(Problem::config(format!("There is no file {name:?}.")).with("candidates", candidates))
    }

    /// Returns the path for a new capture. If that is in the captures folder, it makes the folder, private to the user.
    pub(crate) fn new_capture(&self, name: &str) -> Result<PathBuf, Problem> {
        let path = self.path(Folder::Captures, name)?;
        if !self.takes_paths
            && let Some(folder) = &self.captures
        {
            create_private_dir(folder)
                .map_err(|error| Problem::config(format!("The captures folder cannot be made: {error}.")))?;
        }
        Ok(path)
    }

    /// Returns the names that [`Files::existing`] would find, in order.
    pub(crate) fn list(&self, folder: Folder) -> Vec<String> {
        let Some(Ok(entries)) = self.root(folder).map(fs::read_dir) else { return Vec::new() };
        let mut names = Vec::new();
        for entry in entries.flatten() {
            if let Ok(name) = entry.file_name().into_string()
                && is_bare(&name)
                && folder.holds(&name)
            {
                names.push(name);
            }
        }
        names.sort();
        names
    }

    /// A bare name's extension may be left out.
    fn path(&self, folder: Folder, name: &str) -> Result<PathBuf, Problem> {
        if self.takes_paths {
            return Ok(name.into());
        }
        if !is_bare(name) {
            let rule = "letters, digits, `-`, `_` and `.`, starting with a letter or digit";
            return Err(Problem::config(format!("A file is named here by a bare name of {rule}, not by a path.")));
        }
        let root = self.root(folder).ok_or_else(|| Problem::config("This gateway has no folder for such files."))?;
        if folder.holds(name) {
            return Ok(root.join(name));
        }
        for extension in folder.extensions() {
            let path = root.join(format!("{name}{extension}"));
            if path.exists() {
                return Ok(path);
            }
        }
        Ok(root.join(format!("{name}{}", folder.extensions()[0])))
    }

    fn root(&self, folder: Folder) -> Option<&Path> {
        match folder {
            Folder::Captures => self.captures.as_deref(),
            Folder::Workflows => self.workflows.as_deref(),
        }
    }
}

impl Folder {
    /// Returns true if the name has one of this folder's extensions.
    pub(super) fn holds(self, name: &str) -> bool {
        self.extensions().iter().any(|extension| name.to_ascii_lowercase().ends_with(extension))
    }

    fn extensions(self) -> &'static [&'static str] {
        match self {
            Self::Captures => &[EXTENSION],
            Self::Workflows => &[".yaml", ".yml"],
        }
    }
}

/// Reports a mistake in a file. `what` is the kind of file.
pub fn unusable_file(what: &str, path: &Path, (line, message): Flaw) -> Problem {
    let place = line.map(|line| format!(" at line {line}")).unwrap_or_default();
    let message = format!("The {what} {} cannot be used{place}: {}.", path.display(), message.trim_end_matches('.'));
    let problem = Problem::config(message).with("path", path.to_string_lossy());
    match line {
        Some(line) => problem.with("line", line),
        None => problem,
    }
}

/// Returns true if the name cannot lead out of its folder.
fn is_bare(name: &str) -> bool {
    let stem = name.split('.').next().unwrap_or_default().to_ascii_lowercase();
    // Windows takes these for devices, whatever follows the dot.
    let is_reserved = ["con", "prn", "aux", "nul", "com", "lpt"].contains(&stem.trim_end_matches(char::is_numeric));
    name.len() <= MAX_NAME_LENGTH
        && name.starts_with(char::is_alphanumeric)
        && name.chars().all(|c| c.is_alphanumeric() || "-_.".contains(c))
        && !(cfg!(windows) && is_reserved)
}
