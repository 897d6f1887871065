//! `setup`: what it prints is read as each client would, and then run.

#[cfg(target_os = "linux")]
mod apply;

use std::{collections::BTreeMap, path::Path, process::Command};

use serde::Deserialize;

use crate::support::*;

const CLIENTS: [&str; 5] = ["claude-code", "claude-desktop", "cursor", "vscode", "codex"];
/// Windows allows neither `"` nor `\` in a name, and has the latter in every path.
const AWKWARD: &str = if cfg!(windows) { "it's a $dir 目录" } else { "it's a \"$dir\" \\n `目录`" };

#[derive(Debug, Default, Deserialize)]
struct Server {
    command: String,
    args: Vec<String>,
    #[serde(default)]
    env: BTreeMap<String, String>,
}

fn read(client: &str, printed: &str) -> Server {
    let server = match client {
        "claude-code" => return as_claude_code(printed),
        "codex" => toml::from_str::<Value>(printed).unwrap()["mcp_servers"]["bmahs"].take(),
        "vscode" => serde_json::from_str::<Value>(printed).unwrap()["servers"]["bmahs"].take(),
        _ => serde_json::from_str::<Value>(printed).unwrap()["mcpServers"]["bmahs"].take(),
    };
    assert_eq!(server["type"] == "stdio", ["cursor", "vscode"].contains(&client));
    serde_json::from_value(server).unwrap()
}

/// A real shell splits the line.
fn as_claude_code(line: &str) -> Server {
    let (shell, stub) = match cfg!(windows) {
        true => (
            ["powershell", "-Command"],
            "[Console]::OutputEncoding = [Text.UTF8Encoding]::new(); function claude { $args }",
        ),
        false => (["sh", "-c"], r#"claude() { printf '%s\n' "$@"; }"#),
    };
    let output = Command::new(shell[0]).args([shell[1], &format!("{stub}; {line}")]).output().unwrap();
    let words: Vec<_> = String::from_utf8(output.stdout).unwrap().lines().map(String::from).collect();
    let (flags, command) = words.split_at(words.iter().position(|word| word == "--").unwrap());
    let [mcp, add, env @ .., scope, user, name] = flags else { panic!("{line}") };
    assert_eq!([mcp, add, scope, user, name], ["mcp", "add", "--scope", "user", "bmahs"]);
    let pair =
        |pair: &[String]| pair[1].split_once('=').filter(|_| pair[0] == "--env").map(|(k, v)| (k.into(), v.into()));
    Server {
        command: command[1].clone(),
        args: command[2..].into(),
        env: env.chunks(2).map(pair).collect::<Option<_>>().unwrap(),
    }
}

/// `template` for another program, with the arguments and variables of `server`.
fn command(template: &Command, server: &Server) -> Command {
    let mut command = Command::new(&server.command);
    for (name, value) in template.get_envs() {
        _ = match value.filter(|_| name != "BMAHS_CONFIG") {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
    command.args(&server.args).envs(&server.env);
    command
}

fn start(product: &Product, server: &Server) -> Client {
    let mut client = Client::spawn(command(&product.command(&[]), server));
    client.initialize("2025-11-25", json!({}));
    client
}

#[test]
fn each_clients_configuration_starts_the_gateway_from_an_awkward_path() {
    let product = Product::new(&[]);
    let scratch = tempfile::Builder::new().prefix(AWKWARD).tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let folder = scratch.path();
    let built = Path::new(env!("CARGO_BIN_EXE_bmahs-mcp"));
    let program = folder.join(built.file_name().unwrap());
    std::fs::hard_link(built, &program).unwrap();
    std::fs::write(folder.join("my.toml"), "tool_deny = ['demo-light__off']").unwrap();
    for name in CLIENTS {
        let args = ["setup", name, "--demo", "--config", "my.toml"].map(String::from).into();
        let setup = Server { command: program.to_str().unwrap().into(), args, ..Server::default() };
        let printed = command(&product.command(&[]), &setup).current_dir(folder).output().unwrap();
        let server = read(name, std::str::from_utf8(&printed.stdout).unwrap());
        assert!(server.command.contains(AWKWARD), "{server:?}");
        let mut client = start(&product, &server);
        client.ok("demo-light__on", json!({}));
        client.fails("gateway", "bmahs_call", json!({ "device": "demo-light", "action": "off" }));
    }
}

#[test]
fn each_clients_configuration_reaches_a_shared_gateway_under_its_own_name() {
    let lamp = Mock::new("lamp");
    let product = Product::new(&[&lamp]);
    let token = "a 'shared' \"$token\" \\";
    let served = product.http(&["--token", token]);
    served.bearer(token).seeing(1);
    for name in CLIENTS {
        let printed = product.run(&["setup", name, "--gateway", &served.url(), "--token", token]);
        start(&product, &read(name, &printed.stdout)).ok("lamp__on", json!({}));
        assert!(lamp.seen().last().unwrap().params["agent"].as_str().unwrap().contains(name));
    }
}

#[test]
fn variables_that_the_client_will_miss_are_named_and_not_printed() {
    let product = Product::new(&[]).env("BMAHS_TOOL_DENY", "*__unlock").env("BMAHS_GATEWAY_TOKEN", "hush");
    let ran = product.run(&["setup", "cursor", "--gateway", "http://127.0.0.1:9530"]);
    assert!(["BMAHS_TOOL_DENY", "BMAHS_GATEWAY_TOKEN", "add --token"].iter().all(|part| ran.stderr.contains(part)));
    assert!(!(ran.stdout + &ran.stderr).contains("hush"));
    assert!(product.run(&["setup", "cursor", "--token", "hush"]).stderr.contains("--token goes with --gateway"));
}

#[cfg(target_os = "linux")]
#[test]
fn promise_7_the_policy_and_the_pause_hold_in_a_client_that_passes_no_variable_on() {
    for variable in ["XDG_STATE_HOME", "BMAHS_STATE_DIR"] {
        let product = Product::new(&[]).env("BMAHS_CONFIG", "").env("BMAHS_STATE_DIR", "");
        let home = product.home().to_owned();
        let product = product.env("HOME", home.to_str().unwrap()).env(variable, home.join("moved").to_str().unwrap());
        std::fs::create_dir(home.join("bmahs-mcp")).unwrap();
        std::fs::write(home.join("bmahs-mcp/config.toml"), "tool_deny = ['demo-light__*']").unwrap();
        let server = read("codex", &product.run(&["--demo", "setup", "codex"]).stdout);
        assert_eq!(product.run(&["pause"]).code, 0);

        let mut bare = Command::new(&server.command);
        bare.args(&server.args).env_clear().env("HOME", &home).envs(&server.env);
        let mut client = Client::spawn(bare);
        client.initialize("2025-11-25", json!({}));
        let mut reason =
            |device, action| client.call("bmahs_call", json!({ "device": device, "action": action }))["reason"].take();
        assert_eq!(reason("demo-light", "on"), "policy");
        assert_eq!(reason("demo-lock", "lock"), "paused");
    }
}
