//! Prints a result that may be hundreds of megabytes long.

use std::{
    io::{self, Write},
    process::ExitCode,
};

use bmahs_gateway::text;
use serde::Serialize;

use crate::front::cli::Exit;

pub type Stdout = io::BufWriter<io::StdoutLock<'static>>;

pub fn buffered() -> Stdout {
    io::BufWriter::with_capacity(1 << 16, io::stdout().lock())
}

pub fn print_json(out: &mut Stdout, value: &impl Serialize) -> io::Result<()> {
    text::write_json(&mut *out, value)?;
    writeln!(out)
}

/// Ends a command that has printed. A reader that has seen enough is no failure, but a full disk is.
pub fn exit(printed: io::Result<()>, status: u8) -> Exit {
    match printed {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(ExitCode::from(status)),
    }
}
