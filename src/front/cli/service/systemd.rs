//! The service on Linux: a unit of the user's own systemd.

use std::path::{Path, PathBuf};

use bmahs_gateway::state;

use super::manager::{Job, Manager, Result, path_text, remove_if_present, run};

const UNIT: &str = "bmahs-mcp.service";

pub struct Systemd {
    /// systemd makes its own links to this file. This shell's `XDG_CONFIG_HOME` need not be where it looks.
    unit_file: PathBuf,
}

impl Systemd {
    pub fn new(folder: &Path) -> Self {
        Self { unit_file: folder.join(UNIT) }
    }
}

impl Manager for Systemd {
    fn process(&self) -> Result<Option<u32>> {
        let process = property("MainPID").map_err(|error| {
            format!(
                "your own systemd cannot be reached ({error}). Log in as this user directly, not through `su` or \
                 `sudo`. Where there is no systemd, have `bmahs-mcp http` started in another way"
            )
        })?;
        Ok(process.parse().ok().filter(|id| *id != 0))
    }

    fn start(&self, job: &Job) -> Result<()> {
        state::save(&self.unit_file, unit(job).as_bytes())?;
        systemctl(&["enable", &path_text(&self.unit_file)?])?;
        systemctl(&["restart", UNIT])?;
        Ok(())
    }

    fn stop(&self) -> Result<()> {
        if property("ActiveState")? != "inactive" {
            systemctl(&["stop", UNIT])?;
        }
        Ok(())
    }

    fn remove(&self) -> Result<()> {
        if property("LoadState")? != "not-found" {
            systemctl(&["disable", UNIT])?;
        }
        remove_if_present(&self.unit_file)
    }

    fn log(&self) -> String {
        "journalctl --user-unit bmahs-mcp".into()
    }

    fn outlive_log_out(&self) {
        // If this takes a right that the user lacks, `lifetime` says what to do.
        if let Ok(user) = run("id", &["-un"])
            && !lingers(&user)
            && let Err(error) = run("loginctl", &["--no-ask-password", "enable-linger", &user])
        {
            tracing::debug!("{error}");
        }
    }

    fn lifetime(&self) -> String {
        let user = run("id", &["-un"]).unwrap_or_else(|_| "$USER".into());
        if lingers(&user) {
            return "It starts with the machine, and goes on when you log out.".into();
        }
        format!("It stops when you log out. To change that takes an administrator: sudo loginctl enable-linger {user}")
    }
}

/// Returns true if the user's systemd runs even while the user is logged out.
fn lingers(user: &str) -> bool {
    run("loginctl", &["show-user", user, "--property=Linger", "--value"]).is_ok_and(|answer| answer == "yes")
}

fn systemctl(args: &[&str]) -> Result<String> {
    run("systemctl", &[&["--user"], args].concat())
}

fn property(name: &str) -> Result<String> {
    systemctl(&["show", UNIT, "--value", "--property", name])
}

fn unit(job: &Job) -> String {
    // systemd refuses a program whose path has a quote or a backslash, but takes those in an argument.
    let mut words = vec!["/bin/sh", "-c", r#"exec "$0" "$@""#, &job.program];
    words.extend(job.args.iter().map(String::as_str));
    let command: Vec<_> = words.iter().map(|word| quote(&word.replace('$', "$$"))).collect();
    let command = command.join(" ");
    let mut variables = String::new();
    for (name, value) in &job.variables {
        variables += &format!("Environment={}\n", quote(&format!("{name}={value}")));
    }
    format!(
        "# `bmahs-mcp service install` wrote this file, and replaces it each time.

[Unit]
Description=MCP gateway to BMAHS and Bluetooth LE devices
StartLimitIntervalSec=0

[Service]
ExecStart={command}
{variables}SyslogIdentifier=bmahs-mcp
Restart=always
RestartSec=1
UMask=0077
NoNewPrivileges=yes

[Install]
WantedBy=default.target
"
    )
}

/// Quotes one word of a unit, in which `%` starts a specifier.
fn quote(word: &str) -> String {
    format!("\"{}\"", word.replace('\\', r"\\").replace('"', r#"\""#).replace('%', "%%"))
}
