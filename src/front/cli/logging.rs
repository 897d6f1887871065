//! The log, on standard error.
//!
//! A thread writes it. The program has one thread for all its calls, and a client that does not read our standard
//! error would otherwise stop that thread at the first line after the pipe has filled.

use std::{
    io::{self, Write},
    sync::Once,
    time::Duration,
};

use parking_lot::{Condvar, Mutex};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::{filter::Targets, prelude::*};

/// Once this many bytes wait to be written, further lines are counted and dropped.
const MAX_BACKLOG: usize = 1 << 20;
/// When the program ends, it waits this long for the last lines to be written.
const FLUSH_TIMEOUT: Duration = Duration::from_millis(500);

static BACKLOG: Mutex<Backlog> = Mutex::new(Backlog { text: Vec::new(), dropped: 0, is_writing: false });
static CHANGED: Condvar = Condvar::new();

struct Backlog {
    text: Vec<u8>,
    dropped: u64,
    is_writing: bool,
}

/// Takes whole lines for standard error. Writing to it never waits.
pub struct LogWriter;

/// Starts the log. Only our own crates write to it, because rmcp would quote whole requests, PINs included.
pub fn start(level: LevelFilter) {
    let lines =
        tracing_subscriber::fmt::layer().with_writer(|| LogWriter).with_target(false).log_internal_errors(false);
    tracing_subscriber::registry().with(lines).with(Targets::new().with_target("bmahs", level)).init();
}

/// Waits, for a short time at most, until all that has been logged is written.
pub fn flush() {
    let is_pending = |backlog: &mut Backlog| backlog.is_writing || !backlog.text.is_empty();
    CHANGED.wait_while_for(&mut BACKLOG.lock(), is_pending, FLUSH_TIMEOUT);
}

impl Write for LogWriter {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        // Most runs log nothing, and need no thread.
        static WRITER: Once = Once::new();
        WRITER.call_once(|| {
            let _ = std::thread::Builder::new().name("log".into()).spawn(write_backlog);
        });

        let mut backlog = BACKLOG.lock();
        if backlog.text.len() < MAX_BACKLOG {
            backlog.text.extend_from_slice(line);
        } else {
            backlog.dropped += 1;
        }
        CHANGED.notify_all();
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn write_backlog() {
    loop {
        let mut backlog = BACKLOG.lock();
        backlog.is_writing = false;
        CHANGED.notify_all();
        CHANGED.wait_while(&mut backlog, |backlog| backlog.text.is_empty());
        backlog.is_writing = true;
        let text = std::mem::take(&mut backlog.text);
        let dropped = std::mem::take(&mut backlog.dropped);
        drop(backlog);

        let _ = io::stderr().write_all(&text);
        if dropped > 0 {
            tracing::warn!("{dropped} lines of the log were dropped, because standard error was not being read");
        }
    }
}
