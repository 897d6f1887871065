//! What several targets start from, and how they put an input to the parsers that take a file.

use std::{fs, path::PathBuf, sync::LazyLock};

use bmahs_ble_workbench::evidence::Recording;
use bmahs_demo::House;
use bmahs_protocol::{Dialect, Hello};
use tempfile::NamedTempFile;
use tokio::runtime::Builder;

pub static RECORDING: LazyLock<Recording> = LazyLock::new(|| Recording::load(&capture_path(), 0.0).unwrap());

/// The demo's heart rate strap, captured by `ble capture`.
pub fn capture_path() -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "seeds", "strap.blea.jsonl"].iter().collect()
}

/// The demo house in every dialect.
pub fn hellos() -> Vec<Hello> {
    let hosts = || Dialect::ALL.into_iter().flat_map(|dialect| House::hosts(Some(dialect)));
    block_on(async { hosts().map(|host| host.hello()).collect() })
}

/// The examples of a page of the manual that are in this language.
pub fn examples(page: &str, language: &str) -> Vec<Vec<u8>> {
    let blocks = page.split("```").skip(1).step_by(2);
    blocks.filter_map(|block| Some(block.strip_prefix(language)?.trim_start().into())).collect()
}

pub fn lines(text: &str) -> Vec<Vec<u8>> {
    text.lines().map(Vec::from).collect()
}

pub fn file(bytes: impl AsRef<[u8]>) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    file
}

/// The same text as Notepad saves it, unless it already has such marks.
pub fn from_windows(text: &str) -> Option<String> {
    (!text.contains(['\r', '\u{feff}'])).then(|| format!("\u{feff}{}", text.replace('\n', "\r\n")))
}

/// Timers end at once.
pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    Builder::new_current_thread().enable_time().start_paused(true).build().unwrap().block_on(future)
}
