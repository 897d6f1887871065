//! What we ask of the system's manager of services.

use std::{
    collections::BTreeMap,
    error::Error,
    fs,
    io::ErrorKind,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use bmahs_gateway::text;

pub type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// The command that a manager keeps running. No part of it has a control character.
///
/// A variable may hold a secret, so the file that has the job must be private.
pub struct Job {
    pub program: String,
    pub args: Vec<String>,
    pub variables: BTreeMap<String, String>,
}

/// Each system has one of these. All are compiled everywhere, so that what they write is tested everywhere.
pub trait Manager {
    /// Returns the id of the service's process, if it runs. It fails if the manager cannot be reached.
    fn process(&self) -> Result<Option<u32>>;

    /// Has the stopped service run `job` now, and whenever the machine or the user's session starts.
    fn start(&self, job: &Job) -> Result<()>;

    /// Stops the service if it runs, and waits for that.
    fn stop(&self) -> Result<()>;

    /// Has the manager forget the stopped service.
    fn remove(&self) -> Result<()>;

    /// Tells the user how to read the service's log.
    fn log(&self) -> String;

    /// Asks for the service to run while the user is logged out, where the system can do that.
    fn outlive_log_out(&self) {}

    /// Says when the service runs, as a sentence.
    fn lifetime(&self) -> String {
        "It runs while you are logged in.".into()
    }
}

/// Runs one of the system's programs, and returns its output. The error has what it said.
pub fn run(program: &str, args: &[&str]) -> Result<String> {
    let output = Command::new(program).args(args).stdin(Stdio::null()).output();
    let output = output.map_err(|error| format!("cannot run {program}: {error}"))?;
    if !output.status.success() {
        let said = String::from_utf8_lossy(&output.stderr);
        return Err(format!("{program} failed: {}", text::brief(said.trim(), 600)).into());
    }
    Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

pub fn remove_if_present(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(format!("{}: {error}", path.display()).into()),
        _ => Ok(()),
    }
}

/// Returns a path as text for a manager's file.
pub fn path_text(path: impl Into<PathBuf>) -> Result<String> {
    let path = path.into();
    match path.to_str() {
        Some(text) if !text.contains(char::is_control) => Ok(text.to_owned()),
        _ => Err(format!("the path {path:?} is not Unicode, or has a control character; use another").into()),
    }
}

#[cfg(test)]
impl Job {
    /// Returns a job with the characters that mean something to one manager or another.
    pub fn awkward() -> Self {
        Self {
            program: r#"/o'n "$HOME" 5%h \n <&>/bmahs-mcp"#.into(),
            args: vec!["service".into(), "run".into()],
            variables: [("BMAHS_CONFIG".into(), r#"/o'n "$HOME" 5%h \n <&>"#.into())].into(),
        }
    }
}
