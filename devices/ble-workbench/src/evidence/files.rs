//! Which files an operation may name.

use std::{
    fs,
    path::{Path, PathBuf},
};

use bmahs_ble::folder::create_private_dir;
use bmahs_ble_decode::yaml::Flaw;

use crate::problem::Problem;

pub const EXTENSION: &str = ".blea.jsonl";
const LONGEST_NAME: usize = 120;

/// The default allows no file at all.
#[derive(Clone, Debug, Default)]
pub struct Files {
    pub captures: Option<PathBuf>,
    pub workflows: Option<PathBuf>,
    /// The only caller is the command line of this process, which names paths and may replace a file.
    pub takes_paths: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Folder {
    Captures,
    Workflows,
}

impl Files {
    pub fn existing(&self, folder: Folder, name: &str) -> Result<PathBuf, Problem> {
        let missing = || {
            let some: Vec<_> = self.list(folder).into_iter().take(24).collect();
            Problem::config(format!("There is no file {name:?}.")).with("candidates", some)
        };
        Some(self.path(folder, name)?).filter(|path| self.takes_paths || path.is_file()).ok_or_else(missing)
    }

    /// Makes the captures folder, private to the user, if that is where the capture goes.
    pub fn new_capture(&self, name: &str) -> Result<PathBuf, Problem> {
        let path = self.path(Folder::Captures, name)?;
        let made = self.captures.iter().filter(|_| !self.takes_paths).try_for_each(|it| create_private_dir(it));
        made.map(|()| path).map_err(|error| Problem::config(format!("The captures folder cannot be made: {error}.")))
    }

    /// The names that [`Files::existing`] would find, in order.
    pub fn list(&self, folder: Folder) -> Vec<String> {
        let entries = self.root(folder).and_then(|root| fs::read_dir(root).ok()).into_iter().flatten().flatten();
        let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
        let mut names: Vec<_> = names.filter(|name| is_bare(name) && folder.holds(name)).collect();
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
        let with = |extension| root.join(format!("{name}{extension}"));
        Ok(folder.extensions().iter().map(with).find(|path| path.exists()).unwrap_or(with(&folder.extensions()[0])))
    }

    fn root(&self, folder: Folder) -> Option<&Path> {
        match folder {
            Folder::Captures => self.captures.as_deref(),
            Folder::Workflows => self.workflows.as_deref(),
        }
    }
}

impl Folder {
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

pub fn flawed(what: &str, path: &Path, (line, message): Flaw) -> Problem {
    let place = line.map(|line| format!(" at line {line}")).unwrap_or_default();
    let problem = Problem::config(format!(
        "The {what} {} cannot be used{place}: {}.",
        path.display(),
        message.trim_end_matches('.')
    ));
    line.into_iter().fold(problem.with("path", path.to_string_lossy()), |problem, line| problem.with("line", line))
}

fn is_bare(name: &str) -> bool {
    let stem = name.split('.').next().unwrap_or_default().to_ascii_lowercase();
    // Windows takes these for devices, whatever follows the dot.
    let is_reserved = ["con", "prn", "aux", "nul", "com", "lpt"].contains(&stem.trim_end_matches(char::is_numeric));
    name.len() <= LONGEST_NAME
        && name.starts_with(char::is_alphanumeric)
        && name.chars().all(|c| c.is_alphanumeric() || "-_.".contains(c))
        && !(cfg!(windows) && is_reserved)
}
