//! What several targets start from, and how they put an input to the parsers that take a file.

use std::{fs, path::PathBuf, sync::LazyLock};

use bmahs_ble_workbench::evidence::Recording;
use bmahs_demo::House;
use bmahs_protocol::{Dialect, Hello};
use tempfile::NamedTempFile;
use tokio::runtime::Builder;

pub static RECORDING: LazyLock<Recording> = LazyLock::new(|| Recording::load(&capture_path(), 0.0).unwrap());

/// Returns the path of what `ble capture` wrote for the demo's heart rate strap.
pub fn capture_path() -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "seeds", "strap.blea.jsonl"].iter().collect()
}

/// Returns the hellos of the demo house in every dialect.
pub fn hellos() -> Vec<Hello> {
    let hosts = || Dialect::ALL.into_iter().flat_map(|dialect| House::hosts(Some(dialect)));
    block_on(async { hosts().map(|host| host.hello()).collect() })
}

/// Returns the examples of a page of the manual that are in this language.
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

/// Returns the text as Notepad saves it, or `None` if it already has a carriage return or a byte order mark.
pub fn from_windows(text: &str) -> Option<String> {
    if text.contains(['\r', '\u{feff}']) {
        return None;
    }
    Some(format!("\u{feff}{}", text.replace('\n', "\r\n")))
}

/// Runs a future on a paused clock, so that its timers end at once.
pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    Builder::new_current_thread().enable_time().start_paused(true).build().unwrap().block_on(future)
}
