//! The MCP clients that we know: where each keeps its servers, and in what form.

use std::{error::Error, fmt, path::PathBuf};

use bmahs_gateway::text;
use clap::ValueEnum;
use serde_json::json;

use super::{SERVER_NAME, entry::Entry, merge::Syntax};
use crate::shell;

#[derive(Clone, Copy, ValueEnum)]
pub enum McpClient {
    ClaudeCode,
    ClaudeDesktop,
    Cursor,
    Vscode,
    Codex,
}

impl McpClient {
    /// Returns the file in which the client keeps this user's servers, unless the user has no home folder.
    pub(super) fn file(self) -> Option<PathBuf> {
        let home = dirs::home_dir()?;
        Some(match self {
            Self::ClaudeCode => folder_in("CLAUDE_CONFIG_DIR").unwrap_or(home).join(".claude.json"),
            Self::ClaudeDesktop => claude_desktop_folder()?.join("claude_desktop_config.json"),
            Self::Cursor => home.join(".cursor").join("mcp.json"),
            Self::Vscode => dirs::config_dir()?.join("Code").join("User").join("mcp.json"),
            Self::Codex => folder_in("CODEX_HOME").unwrap_or_else(|| home.join(".codex")).join("config.toml"),
        })
    }

    pub(super) fn syntax(self) -> Syntax {
        if matches!(self, Self::Codex) { Syntax::Toml } else { Syntax::Json }
    }

    /// Returns the key under which the client's file has its servers.
    pub(super) fn servers_key(self) -> &'static str {
        match self {
            Self::ClaudeCode | Self::ClaudeDesktop | Self::Cursor => "mcpServers",
            Self::Vscode => "servers",
            Self::Codex => "mcp_servers",
        }
    }

    /// Returns true if an entry names its transport, as `"type": "stdio"`.
    pub(super) fn has_typed_entries(self) -> bool {
        matches!(self, Self::ClaudeCode | Self::Cursor | Self::Vscode)
    }

    pub(super) fn instruction(self) -> &'static str {
        match self {
            Self::ClaudeCode if cfg!(windows) => "Run this in PowerShell:",
            Self::ClaudeCode => "Run this:",
            Self::ClaudeDesktop if cfg!(windows) => {
                "Merge this into claude_desktop_config.json, and restart Claude. The file is in \
                 %LOCALAPPDATA%\\Packages\\Claude_*\\LocalCache\\Roaming\\Claude if that folder exists, and \
                 otherwise in %APPDATA%\\Claude:"
            }
            Self::ClaudeDesktop => {
                "Merge this into claude_desktop_config.json (Settings > Developer > Edit Config), and restart Claude:"
            }
            Self::Cursor => "Merge this into ~/.cursor/mcp.json, or into a project's .cursor/mcp.json:",
            Self::Vscode => {
                "Merge this into the file that \"MCP: Open User Configuration\" opens, or into a project's .vscode/mcp.json:"
            }
            Self::Codex => "Add this to ~/.codex/config.toml:",
        }
    }

    /// Returns the text that a person gives to the client by hand.
    pub(super) fn render(self, entry: &Entry) -> Result<String, Box<dyn Error>> {
        let file = json!({ self.servers_key(): { SERVER_NAME: entry.to_fields(self.has_typed_entries()) } });
        Ok(match self {
            Self::ClaudeCode => shell::join(&claude_code_command(entry)),
            Self::ClaudeDesktop | Self::Cursor | Self::Vscode => text::json(&file, true),
            Self::Codex => toml::to_string(&file)?,
        })
    }
}

impl fmt::Display for McpClient {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

/// Returns the words of the command that adds this server to Claude Code.
fn claude_code_command(entry: &Entry) -> Vec<String> {
    let mut words = ["claude", "mcp", "add"].map(String::from).to_vec();
    for (name, value) in &entry.variables {
        words.extend(["--env".into(), format!("{name}={value}")]);
    }
    // `--env` takes any number of words, so another flag must follow it.
    words.extend(["--scope", "user", SERVER_NAME, "--", &entry.command].map(String::from));
    words.extend(entry.args.clone());
    words
}

fn folder_in(variable: &str) -> Option<PathBuf> {
    let value = std::env::var_os(variable)?;
    if value.is_empty() { None } else { Some(value.into()) }
}

/// On Windows the packaged app reads a copy in its own folder, though its button "Edit Config" may open the other.
fn claude_desktop_folder() -> Option<PathBuf> {
    if cfg!(windows)
        && let Ok(packages) = dirs::data_local_dir()?.join("Packages").read_dir()
    {
        for package in packages.flatten() {
            let folder = package.path().join("LocalCache").join("Roaming").join("Claude");
            if package.file_name().to_string_lossy().starts_with("Claude_") && folder.is_dir() {
                return Some(folder);
            }
        }
    }
    Some(dirs::config_dir()?.join("Claude"))
}
