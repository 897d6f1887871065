//! The saved screenshots. A model may take any number, so only the newest are kept.

use std::{
    cmp::Reverse,
    fs, io,
    path::{Path, PathBuf},
    time::SystemTime,
};

use crate::state;

/// Screenshots have a folder of their own, so that nothing else among the captures is ever removed.
const FOLDER: &str = "screenshots";
const MAX_FILES: usize = 200;
const MAX_BYTES: u64 = 64 << 20;

struct SavedScreenshot {
    path: PathBuf,
    modified: SystemTime,
    bytes: u64,
}

/// Saves a frame under `captures`, and removes the oldest that no longer fit beside it.
pub(super) fn save(captures: &Path, stem: &str, extension: &str, frame: &[u8]) -> io::Result<PathBuf> {
    let dir = captures.join(FOLDER);
    state::create_dir(&dir)?;
    make_room(&dir, frame.len() as u64)?;
    state::save_new(&dir, stem, extension, frame)
}

/// Removes the oldest screenshots until one more of `new_bytes` fits.
fn make_room(dir: &Path, new_bytes: u64) -> io::Result<()> {
    let mut files = 1;
    let mut bytes = new_bytes;
    for screenshot in newest_first(dir)? {
        files += 1;
        bytes += screenshot.bytes;
        if (files > MAX_FILES || bytes > MAX_BYTES)
            && let Err(error) = fs::remove_file(screenshot.path)
            && error.kind() != io::ErrorKind::NotFound
        {
            return Err(error);
        }
    }
    Ok(())
}

fn newest_first(dir: &Path) -> io::Result<Vec<SavedScreenshot>> {
    let mut screenshots = Vec::new();
    for entry in fs::read_dir(dir)?.flatten() {
        let path = entry.path();
        // Another process may have removed it since the folder was listed.
        if let Ok(metadata) = entry.metadata()
            && metadata.is_file()
            && is_screenshot(&path)
        {
            screenshots.push(SavedScreenshot { path, modified: metadata.modified()?, bytes: metadata.len() });
        }
    }
    screenshots.sort_by_key(|screenshot| Reverse(screenshot.modified));
    Ok(screenshots)
}

/// Returns true if the gateway made this file. The operator's capture folder may have had a `screenshots` of its own.
/// The names of ours end in `_`, the time in seconds since 1970, and perhaps `-` and a number.
fn is_screenshot(path: &Path) -> bool {
    let name = path.file_name().and_then(|name| name.to_str()).unwrap_or_default();
    let Some((_, end)) = name.rsplit_once('_') else { return false };
    let Some((time, extension)) = end.split_once('.') else { return false };
    let (seconds, copy) = time.split_once('-').unwrap_or((time, "1"));
    matches!(extension, "jpg" | "h264" | "bin")
        && seconds.len() == 10
        && seconds.parse::<u64>().is_ok()
        && copy.parse::<u64>().is_ok()
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, UNIX_EPOCH};

    use super::*;

    /// Makes a sparse file that was last changed at `second`.
    fn old_file(captures: &Path, name: &str, length: u64, second: u64) -> PathBuf {
        let path = captures.join(FOLDER).join(name);
        fs::create_dir_all(captures.join(FOLDER)).unwrap();
        let file = fs::File::create(&path).unwrap();
        file.set_len(length).unwrap();
        file.set_modified(UNIX_EPOCH + Duration::from_secs(second)).unwrap();
        path
    }

    #[test]
    fn the_oldest_go_when_there_are_too_many_bytes_and_a_persons_own_files_stay() {
        let captures = tempfile::tempdir().unwrap();
        let names =
            ["IMG_2041.jpg", "notes.txt", "panel_1800000001.jpg", "panel_1800000001-2.jpg", "tv_1800000002.h264"];
        let files: Vec<_> =
            names.iter().zip(1..).map(|(name, at)| old_file(captures.path(), name, 30 << 20, at)).collect();
        assert!(save(captures.path(), "panel_1800000003", "jpg", b"frame").unwrap().exists());
        assert_eq!(files.iter().map(|file| file.exists()).collect::<Vec<_>>(), [true, true, false, true, true]);
    }

    #[test]
    fn the_oldest_go_when_there_are_too_many_files() {
        let captures = tempfile::tempdir().unwrap();
        let file = |number| old_file(captures.path(), &format!("panel_1800000001-{number}.jpg"), 1, number);
        let files: Vec<_> = (0..MAX_FILES as u64).map(file).collect();
        save(captures.path(), "panel_1800000003", "jpg", b"frame").unwrap();
        assert!(!files[0].exists() && files[1..].iter().all(|file| file.exists()));
    }
}
