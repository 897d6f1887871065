//! Where profiles are read from, and which files are there. Every call blocks.

use std::{
    fs, io,
    path::{Path, PathBuf},
    time::SystemTime,
};

use bmahs_ble_decode::profile::Origin;

/// An editor or its user may give a profile one of these endings by mistake. Notepad saves `p.md` as `p.md.txt`.
const MISTAKEN_EXTENSIONS: [&str; 5] = ["txt", "rtf", "markdown", "yaml", "yml"];

/// Where profiles are read from.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ProfilePaths {
    /// These are the files and folders that the operator names. Earlier ones take precedence.
    pub named: Vec<PathBuf>,
    /// This is the folder in the configuration directory. It need not exist.
    pub usual: Option<PathBuf>,
    /// This is the folder of drafts. It need not exist.
    pub drafts: Option<PathBuf>,
}

/// A file that may hold a profile. Two listings of it are equal unless it has changed between them.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct ListedFile {
    pub path: PathBuf,
    pub origin: Origin,
    /// It looks like a profile, but its name does not end in `.md`.
    pub is_misnamed: bool,
    size: Option<u64>,
    modified: Option<SystemTime>,
}

impl ProfilePaths {
    /// Lists the files in order of precedence: the operator's, and then the drafts from the newest to the oldest.
    pub(super) fn list_files(&self) -> Vec<ListedFile> {
        let mut files: Vec<ListedFile> = Vec::new();
        let mut add = |file: ListedFile| {
            if !files.iter().any(|earlier| earlier.path == file.path) {
                files.push(file);
            }
        };
        let usual = self.usual.iter().filter(|folder| folder.is_dir());
        for place in self.named.iter().chain(usual) {
            // A place that cannot be listed is taken for a file, and reading that tells what is wrong.
            let Ok(paths) = visible_files(place) else {
                add(ListedFile::new(place.clone(), Origin::Installed));
                continue;
            };
            for path in paths {
                if has_extension(&path, "md") {
                    add(ListedFile::new(path, Origin::Installed));
                } else if has_mistaken_extension(&path) && !self.named.contains(&path) {
                    add(ListedFile { is_misnamed: true, ..ListedFile::new(path, Origin::Installed) });
                }
            }
        }
        if let Some(folder) = &self.drafts {
            for path in markdown_files(folder).unwrap_or_default().into_iter().rev() {
                add(ListedFile::new(path, Origin::Draft));
            }
        }
        files
    }
}

impl ListedFile {
    fn new(path: PathBuf, origin: Origin) -> Self {
        let metadata = path.metadata().ok();
        Self {
            path,
            origin,
            is_misnamed: false,
            size: metadata.as_ref().map(fs::Metadata::len),
            modified: metadata.and_then(|metadata| metadata.modified().ok()),
        }
    }
}

/// Returns the `.md` files of a folder, in the order of their names.
pub(super) fn markdown_files(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut files = visible_files(folder)?;
    files.retain(|file| has_extension(file, "md"));
    Ok(files)
}

/// Returns the files of a folder in the order of their names, without hidden ones and a README.
fn visible_files(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder)? {
        let file = entry?.path();
        let stem = file.file_stem().unwrap_or_default().to_string_lossy().to_lowercase();
        // Editors and macOS leave hidden files beside the real ones.
        if !stem.starts_with('.') && stem != "readme" {
            files.push(file);
        }
    }
    files.sort();
    Ok(files)
}

fn has_mistaken_extension(file: &Path) -> bool {
    MISTAKEN_EXTENSIONS.iter().any(|extension| has_extension(file, extension))
}

fn has_extension(file: &Path, wanted: &str) -> bool {
    file.extension().is_some_and(|extension| extension.eq_ignore_ascii_case(wanted))
}
