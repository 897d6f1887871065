//! Writes to a terminal, where a device's text must stay text.

use std::{
    fmt::Display,
    io::{self, Write},
    sync::OnceLock,
};

use bmahs_gateway::text;
use bmahs_protocol::Fields;
use comfy_table::{ColumnConstraint, ContentArrangement, Table, presets};
use serde_json::Value;
use tokio::sync::watch;

/// This is the first failure of standard output. A reader that has had enough, as `head` has, is none.
static FAILURE: OnceLock<io::Error> = OnceLock::new();

/// Prints a line on standard output, and returns false if nobody gets it.
pub fn line(text: impl Display) -> bool {
    let Err(error) = writeln!(io::stdout(), "{text}") else { return true };
    if error.kind() != io::ErrorKind::BrokenPipe {
        FAILURE.get_or_init(|| error);
    }
    false
}

/// Returns why some of the output is lost, if it is.
pub fn failure() -> Option<&'static io::Error> {
    FAILURE.get()
}

/// Prints a line on standard error.
pub fn note(text: impl Display) {
    let _ = writeln!(io::stderr(), "{text}");
}

/// Prints each new message of a call's progress on standard error. It never finishes.
pub async fn show_progress<Never>(mut messages: watch::Receiver<String>) -> Never {
    let mut last = String::new();
    while messages.changed().await.is_ok() {
        let message = text::brief(&messages.borrow_and_update(), 200);
        if message != last {
            note(&message);
        }
        last = message;
    }
    std::future::pending().await
}

/// Prints columns that line up by their width on screen. In a terminal, long cells wrap.
pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING).set_content_arrangement(ContentArrangement::Dynamic).set_header(header);
    table.add_rows(rows.into_iter().map(|row| row.map(|cell| text::brief(&cell, 600))));
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    // The first column never wraps, because a wrapped id could not be copied.
    table.set_constraints([ColumnConstraint::ContentWidth]);
    line(table.trim_fmt());
}

/// Returns one field as a person reads it, or `-` if it is absent or empty.
pub fn cell(fields: &Fields, key: &str) -> String {
    match fields.get(key) {
        Some(Value::String(text)) if !text.is_empty() => text.clone(),
        Some(Value::String(_) | Value::Null) | None => "-".into(),
        Some(other) => other.to_string(),
    }
}
