//! `setup`: what to give an MCP client, so that it starts this program.

use std::{
    borrow::Cow,
    error::Error,
    path::{Path, PathBuf},
    process::ExitCode,
};

use bmahs_protocol::{Fields, fields};
use clap::ValueEnum;
use serde_json::json;

use super::{Exit, Setup, output};
use crate::{
    config::{Config, FILE_NAME, Secret, given_variables, is_variable_set, user_dir},
    text,
};

/// Clients put it before each tool's name, and limit the length of the two.
const SERVER: &str = "bmahs";

#[derive(clap::Args)]
pub struct Clients {
    client: Client,
    /// Only a token that is given here is printed, not one from a variable or the file.
    #[arg(from_global)]
    token: Option<Secret>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Client {
    ClaudeCode,
    ClaudeDesktop,
    Cursor,
    Vscode,
    Codex,
}

/// How to start this program. The path is whole, since an app does not have the `PATH` of a shell.
struct Launch {
    command: String,
    args: Vec<String>,
    env: Vec<(&'static str, String)>,
}

impl Clients {
    pub fn run(self, setup: &Setup) -> Exit {
        let launch = self.launch(setup)?;
        output::note(format_args!("{}\n", self.client.instruction()));
        output::line(self.client.render(&launch)?.trim_end());
        if setup.gateway.is_some() && self.token.is_none() {
            output::note("\nIf the gateway asks for a token, add --token, with one from `bmahs-mcp token add NAME`.");
        }
        let is_passed = |name: &str| name == "BMAHS_CONFIG" || launch.env.iter().any(|(passed, _)| *passed == name);
        let lost: Vec<_> = given_variables().map(|(name, _)| name).filter(|name| !is_passed(name)).collect();
        if !lost.is_empty() {
            let lost = text::plain(&lost.join(", ")).into_owned();
            output::note(format_args!("\nThe client may not see {lost}. Put what it needs in the config file."));
        }
        Ok(ExitCode::SUCCESS)
    }

    fn launch(&self, setup: &Setup) -> Result<Launch, Box<dyn Error>> {
        let mut launch = Launch { command: path(&std::env::current_exe()?)?, args: Vec::new(), env: Vec::new() };
        let usual = user_dir().map(|dir| dir.join(FILE_NAME));
        if let Some(source) = setup.config.source.as_ref().filter(|source| Some(&source.file) != usual.as_ref()) {
            launch.args.extend(["--config".into(), path(&source.file)?]);
        }
        if let Some(folder) = moved_folder(dirs::config_dir(), ".config") {
            launch.env.push(("XDG_CONFIG_HOME", path(&folder)?));
        }
        launch.args.extend(setup.demo.then(|| "--demo".into()));
        match &setup.gateway {
            Some(url) => {
                let name = self.client.to_possible_value().map(|value| value.get_name().to_owned());
                launch.args.extend(["connect".into(), url.to_string(), "--client".into(), name.unwrap_or_default()]);
                launch.env.extend(self.token.iter().map(|token| ("BMAHS_GATEWAY_TOKEN", token.expose().into())));
                if let Some(file) = &setup.front.gateway_ca {
                    launch.env.push(("BMAHS_GATEWAY_CA", path(file)?));
                }
            }
            None if self.token.is_some() => return Err("--token goes with --gateway URL".into()),
            None => launch.env.extend(state_variable(&setup.config)?),
        }
        Ok(launch)
    }
}

impl Client {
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
        let mut server = fields! { "command": launch.command, "args": launch.args };
        let env: Fields = launch.env.iter().map(|(name, value)| ((*name).into(), (**value).into())).collect();
        server.extend((!env.is_empty()).then(|| ("env".to_owned(), env.into())));
        let typed: Fields = fields! { "type": "stdio" }.into_iter().chain(server.clone()).collect();
        Ok(match self {
            Self::ClaudeCode if cfg!(windows) => launch.for_claude_code().map(powershell).collect::<Vec<_>>().join(" "),
            Self::ClaudeCode => shlex::try_join(launch.for_claude_code().collect::<Vec<_>>().iter().map(|it| &**it))?,
            Self::ClaudeDesktop => text::json(&json!({ "mcpServers": { SERVER: server } }), true),
            Self::Cursor => text::json(&json!({ "mcpServers": { SERVER: typed } }), true),
            Self::Vscode => text::json(&json!({ "servers": { SERVER: typed } }), true),
            Self::Codex => toml::to_string(&json!({ "mcp_servers": { SERVER: server } }))?,
        })
    }
}

impl Launch {
    /// `--env` takes any number of words, so another flag must follow it.
    fn for_claude_code(&self) -> impl Iterator<Item = Cow<'_, str>> {
        let env = self.env.iter().flat_map(|(name, value)| ["--env".into(), format!("{name}={value}").into()]);
        let rest = ["--scope", "user", SERVER, "--", &self.command].into_iter().chain(self.args.iter().map(|it| &**it));
        ["claude", "mcp", "add"].map(Cow::from).into_iter().chain(env).chain(rest.map(Cow::from))
    }
}

/// Returns the variable that leads a gateway to this shell's state folder, and so to its pause, if it needs one.
fn state_variable(config: &Config) -> Result<Option<(&'static str, String)>, Box<dyn Error>> {
    if is_variable_set("state_dir") {
        // A demo stores nothing there, but obeys the pause.
        let folder = config.real_state.clone().map_or_else(|| config.state(), Ok)?;
        return Ok(Some(("BMAHS_STATE_DIR", path(&folder)?)));
    }
    match moved_folder(dirs::state_dir(), ".local/state") {
        Some(folder) => Ok(Some(("XDG_STATE_HOME", path(&folder)?))),
        None => Ok(None),
    }
}

/// Returns `folder` if an `XDG_` variable has moved it from its place in the home folder. Many clients start a server
/// without those variables, and it would then find neither the policy nor the pause.
fn moved_folder(folder: Option<PathBuf>, in_home: &str) -> Option<PathBuf> {
    let usual = dirs::home_dir().map(|home| home.join(in_home));
    if cfg!(any(windows, target_os = "macos")) || folder == usual { None } else { folder }
}

/// A path that means the same to a client, wherever that runs it from.
fn path(path: &Path) -> Result<String, Box<dyn Error>> {
    let unfit = |why| format!("the path {} {why}; use another", path.display());
    match std::path::absolute(path)?.into_os_string().into_string() {
        Ok(text) if text.contains("${") => Err(unfit("has `${`, which clients take for a variable").into()),
        Ok(text) if text::plain(&text) != text => Err(unfit("has a control character").into()),
        Ok(text) => Ok(text),
        Err(_) => Err(unfit("is not Unicode").into()),
    }
}

/// One word for PowerShell, which drops a bare `--`, and takes typographic quotes for plain ones.
fn powershell(word: Cow<'_, str>) -> String {
    if word != "--" && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-') {
        return word.into();
    }
    let quotes = ['\'', '\u{2018}', '\u{2019}', '\u{201a}', '\u{201b}'];
    let doubled = word.chars().flat_map(|c| std::iter::repeat_n(c, if quotes.contains(&c) { 2 } else { 1 }));
    format!("'{}'", String::from_iter(doubled))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn powershell_takes_each_word_as_it_is() {
        let words = ["--scope", "--", r"C:\O'Neil’s $HOME\a.exe"].map(|word| powershell(word.into()));
        assert_eq!(words, ["--scope", "'--'", r"'C:\O''Neil’’s $HOME\a.exe'"]);
    }
}
