//! Naming a command's files to the gateway.
//!
//! A shared gateway takes only the names of its own files. This user's gateway takes any path, but may be another
//! process. That has another working folder and another `/dev/stdin`, and must not be left waiting on a pipe.

use std::{
    fs::File,
    io::{self, Read},
    path::{self, Path, PathBuf},
};

use bmahs_ble_workbench::problem::Problem;
use tempfile::NamedTempFile;

use super::front::Front;

/// No more than this is taken from a pipe, which may have no end.
const MAX_COPY_BYTES: u64 = 64 << 20;

impl Front {
    /// Returns what to call a capture that the call is to read.
    pub fn capture_argument(&mut self, given: &str) -> Result<String, Problem> {
        self.input_argument(given, || File::open(given)).map_err(|error| {
            Problem::config(format!("The capture {given} cannot be used: {error}.")).with("path", given)
        })
    }

    /// Returns what to call a file that the call is to read. Unless any process can read that file again and again,
    /// the call gets a private copy of what `open` gives.
    pub fn input_argument<R: Read>(&mut self, given: &str, open: impl FnOnce() -> io::Result<R>) -> io::Result<String> {
        if self.env.gateway.is_some() {
            return Ok(given.to_owned());
        }
        self.options.takes_paths = true;
        if let Ok(path) = resolve(given.as_ref())
            && path.is_file()
            && !path.starts_with("/dev/fd")
            && let Some(path) = path.to_str()
        {
            return Ok(path.to_owned());
        }
        let mut source = open()?.take(MAX_COPY_BYTES + 1);
        let mut copy = NamedTempFile::new()?;
        if io::copy(&mut source, &mut copy)? > MAX_COPY_BYTES {
            return Err(io::Error::other("it is larger than 64 MiB, so save it as a file first"));
        }
        let path = copy.path().to_string_lossy().into_owned();
        self.copies.push(copy.into_temp_path());
        Ok(path)
    }

    /// Returns what to call a file that the call is to make or replace.
    pub fn output_argument(&mut self, given: &str) -> String {
        if self.env.gateway.is_some() {
            return given.to_owned();
        }
        self.options.takes_paths = true;
        if let Ok(whole) = path::absolute(given)
            && let (Some(folder), Some(name)) = (whole.parent(), whole.file_name())
            && let Ok(folder) = resolve(folder)
            && let Some(path) = folder.join(name).to_str()
        {
            return path.to_owned();
        }
        self.env.own_gateway_reason = Some("no other process can find that file's folder");
        given.to_owned()
    }
}

/// Returns a path that means the same file in every process. On Unix a link may lead through `/proc/self`.
fn resolve(path: &Path) -> io::Result<PathBuf> {
    if cfg!(unix) { path.canonicalize() } else { path::absolute(path) }
}
