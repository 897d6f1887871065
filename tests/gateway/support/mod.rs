//! Running the product, and devices for it to talk to.

mod client;
mod house;
mod http;
mod mock;

use std::{
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::{Duration, Instant},
};

pub use client::Client;
pub use house::House;
pub use http::{Caller, Reply, Served};
#[cfg(unix)]
pub use mock::Seen;
pub use mock::{Mock, Wire};
pub use serde_json::{Value, json};
use tempfile::TempDir;

/// Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(40);

/// The binary, with a home of its own and no discovery or radio.
pub struct Product {
    home: TempDir,
    env: Vec<(String, String)>,
    devices: usize,
}

pub struct Ran {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Product {
    /// `devices` are its static devices.
    pub fn new(devices: &[&Mock]) -> Self {
        let addresses: Vec<_> = devices.iter().map(|device| device.address()).collect();
        let product = Self { home: TempDir::new().unwrap(), env: Vec::new(), devices: devices.len() };
        product.env("BMAHS_STATIC_DEVICES", &addresses.join(",")).config("")
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }

    pub fn config(self, text: &str) -> Self {
        self.rewrite_config(text);
        self
    }

    pub fn rewrite_config(&self, text: &str) {
        let draft = self.home().join("draft");
        std::fs::write(&draft, text).unwrap();
        // Windows may refuse while the gateway is reading the file.
        eventually("the file is replaced", || std::fs::rename(&draft, self.home().join("config.toml")).is_ok());
    }

    /// How many of its devices will give a hello, if not all.
    pub fn expecting(mut self, devices: usize) -> Self {
        self.devices = devices;
        self
    }

    pub fn home(&self) -> &Path {
        self.home.path()
    }

    pub fn state(&self) -> PathBuf {
        self.home().join("state")
    }

    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_bmahs-mcp"));
        for (name, _) in std::env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("BMAHS_")) {
            command.env_remove(name);
        }
        command.args(args).env("BMAHS_DISCOVERY", "off").env("BMAHS_BLE", "off").env("XDG_CONFIG_HOME", self.home());
        command.env("BMAHS_STATE_DIR", self.state()).env("BMAHS_CONFIG", self.home().join("config.toml"));
        // `setup --apply` must never find a real client's file.
        command
            .env("HOME", self.home())
            .env_remove("XDG_DATA_HOME")
            .env_remove("CODEX_HOME")
            .env_remove("CLAUDE_CONFIG_DIR");
        // No test may reach a gateway that happens to run on the usual port.
        command.env("BMAHS_HTTP_PORT", "0");
        command.envs(self.env.iter().cloned()).stdin(Stdio::null());
        command
    }

    pub fn run(&self, args: &[&str]) -> Ran {
        let output = self.command(args).output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Ran { code: output.status.code().unwrap(), stdout: text(output.stdout), stderr: text(output.stderr) }
    }

    /// An initialised MCP client of `serve`, once the devices are known.
    pub fn serve(&self) -> Client {
        let mut client = Client::spawn(self.command(&["serve"]));
        client.initialize("2025-11-25", json!({}));
        client.await_devices(self.devices);
        client
    }

    /// The same, of `--demo`.
    pub fn demo(&self) -> Client {
        let mut client = Client::spawn(self.command(&["--demo"]));
        client.initialize("2025-11-25", json!({}));
        client
    }
}

impl Ran {
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|_| panic!("not JSON: {}\n{}", self.stdout, self.stderr))
    }
}

#[track_caller]
pub fn eventually(what: &str, mut check: impl FnMut() -> bool) {
    let start = Instant::now();
    while !check() {
        assert!(start.elapsed() < PATIENCE, "never happened: {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

#[cfg(unix)]
pub fn signal(process: u32, name: &str) {
    let script = format!("kill -s {name} {process}");
    assert!(Command::new("sh").args(["-c", &script]).status().unwrap().success());
}

/// Returns `text` as PowerShell 5 saves it.
pub fn utf16(text: &str) -> Vec<u8> {
    format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect()
}
