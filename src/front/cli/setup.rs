//! `setup`: what to give an MCP client, so that it starts this program.

use std::{
    error::Error,
    path::{Path, PathBuf},
    process::ExitCode,
};

use bmahs_gateway::text;
use bmahs_protocol::{Fields, fields};
use clap::ValueEnum;
use serde_json::json;

use super::{CommandEnv, Exit, output};
use crate::config::{FILE_NAME, Secret, given_variables, is_variable_set, user_dir};

/// The server's name is short, because clients put it before each tool's name and limit the length of the two.
const SERVER_NAME: &str = "bmahs";

#[derive(clap::Args)]
pub struct SetupClient {
    client: McpClient,
    /// Only a token that is given here is printed, not one from a variable or the file.
    #[arg(from_global)]
    token: Option<Secret>,
}

#[derive(Clone, Copy, ValueEnum)]
enum McpClient {
    ClaudeCode,
    ClaudeDesktop,
    Cursor,
    Vscode,
    Codex,
}

/// How to start this program. The command is an absolute path, since an app does not have the `PATH` of a shell.
struct Launch {
    command: String,
    args: Vec<String>,
    variables: Vec<(&'static str, String)>,
}

impl SetupClient {
    pub fn run(self, env: &CommandEnv) -> Exit {
        let launch = self.launch(env)?;
        output::note(format_args!("{}\n", self.client.instruction()));
        output::line(self.client.render(&launch)?.trim_end());
        if env.gateway.is_some() && self.token.is_none() {
            output::note("\nIf the gateway asks for a token, add --token, with one from `bmahs-mcp token add NAME`.");
        }
        let is_passed =
            |name: &str| name == "BMAHS_CONFIG" || launch.variables.iter().any(|(passed, _)| *passed == name);
        let lost: Vec<_> = given_variables().map(|(name, _)| name).filter(|name| !is_passed(name)).collect();
        if !lost.is_empty() {
            let lost = text::plain(&lost.join(", ")).into_owned();
            output::note(format_args!("\nThe client may not see {lost}. Put what it needs in the config file."));
        }
        Ok(ExitCode::SUCCESS)
    }

    fn launch(&self, env: &CommandEnv) -> Result<Launch, Box<dyn Error>> {
        let command = path_for_client(&std::env::current_exe()?)?;
        let mut args = Vec::new();
        let mut variables = Vec::new();
        let usual_file = user_dir().map(|dir| dir.join(FILE_NAME));
        if let Some(source) = &env.config.source
            && Some(&source.file) != usual_file.as_ref()
        {
            args.extend(["--config".into(), path_for_client(&source.file)?]);
        }
        if let Some(folder) = moved_folder(dirs::config_dir(), ".config") {
            variables.push(("XDG_CONFIG_HOME", path_for_client(&folder)?));
        }
        if env.demo {
            args.push("--demo".into());
        }
        if let Some(url) = &env.gateway {
            let name = self.client.to_possible_value().map(|value| value.get_name().to_owned());
            args.extend(["connect".into(), url.to_string(), "--client".into(), name.unwrap_or_default()]);
            if let Some(token) = &self.token {
                variables.push(("BMAHS_GATEWAY_TOKEN", token.expose().into()));
            }
            if let Some(file) = &env.front.gateway_ca {
                variables.push(("BMAHS_GATEWAY_CA", path_for_client(file)?));
            }
        } else if self.token.is_some() {
            return Err("--token goes with --gateway URL".into());
        } else if is_variable_set("state_dir") {
            // The client's gateway has to find this shell's state folder, and so its pause.
            variables.push(("BMAHS_STATE_DIR", path_for_client(&env.real_state_dir()?)?));
        } else if let Some(folder) = moved_folder(dirs::state_dir(), ".local/state") {
            variables.push(("XDG_STATE_HOME", path_for_client(&folder)?));
        }
        Ok(Launch { command, args, variables })
    }
}

impl McpClient {
    fn instruction(self) -> &'static str {
        match self {
            Self::ClaudeCode if cfg!(windows) => "Run this in PowerShell:",
            Self::ClaudeCode => "Run this:",
            // The packaged app reads a copy in its own folder, and its button "Edit Config" may open the other file.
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

    fn render(self, launch: &Launch) -> Result<String, Box<dyn Error>> {
        let server = launch.to_fields();
        let mut typed_server = fields! { "type": "stdio" };
        typed_server.extend(server.clone());
        Ok(match self {
            Self::ClaudeCode => join_for_shell(&launch.claude_code_command())?,
            Self::ClaudeDesktop => text::json(&json!({ "mcpServers": { SERVER_NAME: server } }), true),
            Self::Cursor => text::json(&json!({ "mcpServers": { SERVER_NAME: typed_server } }), true),
            Self::Vscode => text::json(&json!({ "servers": { SERVER_NAME: typed_server } }), true),
            Self::Codex => toml::to_string(&json!({ "mcp_servers": { SERVER_NAME: server } }))?,
        })
    }
}

impl Launch {
    fn to_fields(&self) -> Fields {
        let mut server = fields! { "command": self.command, "args": self.args };
        if !self.variables.is_empty() {
            let variables: Fields =
                self.variables.iter().map(|(name, value)| (name.to_string(), value.clone().into())).collect();
            server.insert("env".into(), variables.into());
        }
        server
    }

    /// Returns the words of the command that adds this server to Claude Code.
    fn claude_code_command(&self) -> Vec<String> {
        let mut words = ["claude", "mcp", "add"].map(String::from).to_vec();
        for (name, value) in &self.variables {
            words.extend(["--env".into(), format!("{name}={value}")]);
        }
        // `--env` takes any number of words, so another flag must follow it.
        words.extend(["--scope", "user", SERVER_NAME, "--", &self.command].map(String::from));
        words.extend(self.args.clone());
        words
    }
}

/// Returns `folder` if an `XDG_` variable has moved it from its place in the home folder. Many clients start a server
/// without those variables, and it would then find neither the policy nor the pause.
fn moved_folder(folder: Option<PathBuf>, in_home: &str) -> Option<PathBuf> {
    let usual = dirs::home_dir().map(|home| home.join(in_home));
    if cfg!(any(windows, target_os = "macos")) || folder == usual { None } else { folder }
}

/// Returns a path as text that means the same to a client, whichever folder that runs in.
fn path_for_client(path: &Path) -> Result<String, Box<dyn Error>> {
    let unfit = |why| format!("the path {} {why}; use another", path.display());
    match std::path::absolute(path)?.into_os_string().into_string() {
        Ok(text) if text.contains("${") => Err(unfit("has `${`, which clients take for a variable").into()),
        Ok(text) if text::plain(&text) != text => Err(unfit("has a control character").into()),
        Ok(text) => Ok(text),
        Err(_) => Err(unfit("is not Unicode").into()),
    }
}

fn join_for_shell(words: &[String]) -> Result<String, shlex::QuoteError> {
    if cfg!(windows) {
        let quoted: Vec<_> = words.iter().map(|word| quote_for_powershell(word)).collect();
        return Ok(quoted.join(" "));
    }
    shlex::try_join(words.iter().map(String::as_str))
}

/// Quotes one word for PowerShell, which drops a bare `--` and takes typographic quotes for plain ones.
fn quote_for_powershell(word: &str) -> String {
    const QUOTES: [char; 5] = ['\'', '\u{2018}', '\u{2019}', '\u{201a}', '\u{201b}'];
    if word != "--" && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-') {
        return word.into();
    }
    let mut escaped = String::new();
    for character in word.chars() {
        if QUOTES.contains(&character) {
            escaped.push(character);
        }
        escaped.push(character);
    }
    format!("'{escaped}'")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn powershell_takes_each_word_as_it_is() {
        let words = ["--scope", "--", r"C:\O'Neil’s $HOME\a.exe"].map(quote_for_powershell);
        assert_eq!(words, ["--scope", "'--'", r"'C:\O''Neil’’s $HOME\a.exe'"]);
    }
}
