//! `setup --apply`: the client's file gains our entry, and loses nothing.

use std::{
    fs,
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
};

use super::{CLIENTS, Server, start};
use crate::support::*;

fn file_of(product: &Product, client: &str) -> PathBuf {
    let path = product.home().join(match client {
        "claude-code" => ".claude.json",
        "claude-desktop" => "Claude/claude_desktop_config.json",
        "cursor" => ".cursor/mcp.json",
        "vscode" => "Code/User/mcp.json",
        _ => ".codex/config.toml",
    });
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    path
}

fn entry_of(product: &Product, client: &str) -> Value {
    let text = fs::read_to_string(file_of(product, client)).unwrap();
    let text = text.trim_start_matches('\u{feff}');
    let mut file: Value = match client {
        "codex" => toml::from_str(text).unwrap(),
        _ => jsonc_parser::cst::CstRootNode::parse(text, &Default::default()).unwrap().to_serde_value().unwrap(),
    };
    let key = match client {
        "codex" => "mcp_servers",
        "vscode" => "servers",
        _ => "mcpServers",
    };
    file[key]["bmahs"].take()
}

#[track_caller]
fn apply(product: &Product, args: &[&str]) -> String {
    let ran = product.run(&[&["setup", "--apply"], args].concat());
    assert_eq!(ran.code, 0, "{}", ran.stderr);
    ran.stdout
}

fn mode(path: &Path) -> u32 {
    fs::metadata(path).unwrap().permissions().mode() & 0o777
}

#[test]
fn every_client_reaches_a_shared_gateway_with_a_token_that_is_not_in_its_file() {
    let lamp = Mock::new("lamp");
    let hub = Product::new(&[&lamp]);
    let token = hub.token(&["laptop"]);
    let served = hub.http(&[]);
    served.bearer(&token).seeing(1);
    let laptop = Product::new(&[]);
    let url = served.url();
    apply(&laptop, &[&["--gateway", &url, "--token", &token][..], &CLIENTS].concat());
    // Someone who has only moved the program need not have the token at hand.
    assert!(apply(&laptop, &["--gateway", &url, "cursor"]).contains("has the entry already"));
    for name in CLIENTS {
        let entry = entry_of(&laptop, name);
        assert!(!entry.to_string().contains(&token));
        let server: Server = serde_json::from_value(entry).unwrap();
        assert_eq!(mode(Path::new(server.args.last().unwrap())), 0o600);
        start(&laptop, &server).ok("lamp__on", json!({}));
        assert!(lamp.seen().last().unwrap().params["agent"].as_str().unwrap().contains(&format!("laptop--{name}")));
    }

    // This may be the same gateway, which on loopback gives every right to a client without a token.
    let respelled = laptop.run(&["setup", "--apply", "cursor", "--gateway", &url.replace("127.0.0.1", "localhost")]);
    assert!(respelled.code == 1 && respelled.stderr.contains("Pass --token too"), "{}", respelled.stderr);
}

#[test]
fn the_rest_of_a_file_stays_as_it_was_saved() {
    let json = "// mine\n{\n\t\"zeta\": 1.50, /* big */\n\t\"servers\": {\n\t\t\"b\": { \"command\": \"\\u00e9\" }, // last\n\t},\n\
                \t\"alpha\": 12345678901234567890123,\n}\n";
    let toml = "# mine\nmodel = 'o'  # why\nsince = 2026-01-02\nnote = '''\ntwo\nlines'''\n\n[mcp_servers.b]\ncommand = 'b'\n\n\
                # last\n[alpha]\nn = 0x10\n";
    for (client, plain) in [("vscode", json), ("codex", toml)] {
        for before in [plain.to_owned(), format!("\u{feff}{}", plain.replace('\n', "\r\n"))] {
            let product = Product::new(&[]);
            let link = file_of(&product, client);
            let target = product.home().join("dotfile");
            fs::write(&target, &before).unwrap();
            fs::set_permissions(&target, fs::Permissions::from_mode(0o640)).unwrap();
            symlink(&target, &link).unwrap();

            let backups = product.state().join("client-backups").join(client);
            let said = apply(&product, &[client, "--demo"]);
            let after = fs::read_to_string(&target).unwrap();
            let mut lines = after.split_inclusive('\n');
            for line in before.split_inclusive('\n') {
                assert!(lines.any(|kept| kept == line), "{line:?} is not in its place in {after:?}");
            }
            assert_eq!(after.matches("\r\n").count() == after.matches('\n').count(), before.contains('\r'));
            assert!(link.is_symlink() && mode(&target) == 0o640);
            let backup = backups.join(link.file_name().unwrap()).with_added_extension("bak");
            assert_eq!(mode(&backup), 0o600);
            assert!(said.contains(backup.to_str().unwrap()), "{said}");
            assert_eq!(fs::read_to_string(backup).unwrap(), before);
            start(&product, &serde_json::from_value(entry_of(&product, client)).unwrap())
                .ok("demo-light__on", json!({}));

            // A run that changes nothing leaves no backup, and a later backup does not replace the first.
            let files = || fs::read_dir(&backups).unwrap().count();
            assert!(apply(&product, &[client, "--demo"]).contains("has the entry already"));
            assert_eq!(files(), 1);
            apply(&product, &[client]);
            assert_eq!(files(), 2);
            assert_eq!(fs::read_dir(link.parent().unwrap()).unwrap().count(), 1, "no copy is left in a repository");
        }
    }
}

#[test]
fn blank_files_and_every_form_of_table_take_the_entry() {
    for (client, text) in [
        ("cursor", ""),
        ("cursor", "// nothing yet"),
        ("cursor", "{}"),
        ("codex", "\n"),
        ("codex", "a = 1"),
        ("codex", "mcp_servers.bmahs = { command = 'uvx', args = ['bmahs-mcp@latest', 'serve'] }"),
        ("codex", "mcp_servers = { b = { command = 'b' } }"),
        ("codex", "mcp_servers.bmahs.command = '/old/bmahs-mcp'"),
        ("codex", "[mcp_servers]\nbmahs = { command = '/old/bmahs-mcp' }"),
    ] {
        let product = Product::new(&[]);
        fs::write(file_of(&product, client), text).unwrap();
        apply(&product, &[client]);
        let entry = entry_of(&product, client);
        assert_eq!(entry["command"], env!("CARGO_BIN_EXE_bmahs-mcp"), "{text}");
        assert_eq!(entry["env"]["BMAHS_STATE_DIR"], product.state().to_str().unwrap(), "{text}");
    }
}

#[test]
fn what_the_user_added_to_our_entry_stays_but_no_token_goes_to_another_gateway() {
    let product = Product::new(&[]);
    let old = json!({
        "command": "/old/bmahs-mcp",
        "args": ["connect", "http://old.example/mcp"],
        "url": "http://old.example/mcp",
        "disabledTools": ["lock__unlock"],
        "env": { "BMAHS_LOG_LEVEL": "debug", "BMAHS_GATEWAY_TOKEN": "old" },
    });
    fs::write(file_of(&product, "cursor"), json!({ "mcpServers": { "bmahs": old } }).to_string()).unwrap();
    apply(&product, &["cursor", "--gateway", "http://old.example"]);
    assert_eq!(entry_of(&product, "cursor")["env"]["BMAHS_GATEWAY_TOKEN"], "old");
    apply(&product, &["cursor", "--gateway", "http://new.example", "--token", "new"]);
    let entry = entry_of(&product, "cursor");
    assert_eq!((&entry["disabledTools"], &entry["url"]), (&old["disabledTools"], &Value::Null));
    assert_eq!(entry["env"]["BMAHS_LOG_LEVEL"], "debug");
    assert_eq!(entry["env"]["BMAHS_GATEWAY_TOKEN"], Value::Null);
}

#[test]
fn a_file_that_would_lose_something_is_left_alone_and_the_other_clients_are_set_up() {
    let with_entry = |entry: Value| json!({ "mcpServers": { "bmahs": entry } }).to_string().into_bytes();
    for (client, before, reason) in [
        ("cursor", b"{\n\"a\": 1\n\"b\": 2}".to_vec(), "not valid JSON"),
        ("cursor", b"[]".to_vec(), "no JSON object"),
        ("cursor", br#"{"mcpServers": []}"#.to_vec(), "`mcpServers` does not hold"),
        ("cursor", br#"{"mcpServers": {}, "mcpServers": {}}"#.to_vec(), "twice"),
        ("cursor", utf16("{}"), "UTF-16"),
        ("cursor", b"{\"\xe9\": 1}".to_vec(), "not in UTF-8"),
        ("cursor", with_entry(json!({ "args": ["--config", "strict.toml"] })), "--config strict.toml"),
        ("cursor", with_entry(json!({ "env": { "BMAHS_TOOL_DENY": "unlock" } })), "BMAHS_TOOL_DENY"),
        ("cursor", with_entry(json!({ "env": { "BMAHS_BLE": "off" } })), "BMAHS_BLE"),
        ("cursor", with_entry(json!({ "env": { "XDG_CONFIG_HOME": "/strict" } })), "XDG_CONFIG_HOME"),
        ("cursor", with_entry(json!({ "envFile": "strict.env" })), "envFile"),
        ("codex", b"mcp_servers.bmahs.env_vars = ['BMAHS_TOOL_DENY']".to_vec(), "env_vars"),
        ("codex", b"a = 1\nkey = hush\n".to_vec(), "on line 2"),
    ] {
        let product = Product::new(&[]).env("BMAHS_CONFIG", "");
        let file = file_of(&product, client);
        fs::write(&file, &before).unwrap();
        let ran = product.run(&["setup", client, "vscode", "--apply", "--gateway", "http://hub.example"]);
        assert!(ran.code == 1 && ran.stderr.contains(reason), "{reason}: {}", ran.stderr);
        assert!(ran.stderr.contains(file.to_str().unwrap()) && !ran.stderr.contains("hush"), "{}", ran.stderr);
        assert_eq!(fs::read(&file).unwrap(), before);
        assert_eq!(fs::read_dir(file.parent().unwrap()).unwrap().count(), 1);
        assert!(entry_of(&product, "vscode").is_object());
    }
}

#[test]
fn an_entry_keeps_its_token_until_it_gets_another_and_is_never_given_every_right_instead() {
    const URL: &str = "http://hub.example";
    let with_tokens = [
        json!({ "args": ["connect", URL, "--token-file", "/mine"] }),
        json!({ "args": ["connect", "--client", "me", URL, "--token=hush"] }),
        json!({ "args": ["connect", URL], "env": { "BMAHS_GATEWAY_TOKEN": "hush" } }),
        json!({ "url": URL, "headers": { "Authorization": "Bearer hush" } }),
        json!({ "url": URL, "bearer_token_env_var": "hush" }),
    ];
    for old in with_tokens {
        let product = Product::new(&[]);
        fs::write(file_of(&product, "cursor"), json!({ "mcpServers": { "bmahs": old } }).to_string()).unwrap();
        let has_old_token = || {
            let entry = entry_of(&product, "cursor").to_string();
            entry.contains("hush") || entry.contains("/mine")
        };
        let ran = product.run(&["setup", "cursor", "--apply"]);
        assert!(ran.code == 1 && ran.stderr.contains("whose limits would be lost"), "{}", ran.stderr);
        assert!(!ran.stderr.contains("hush"));
        assert_eq!(entry_of(&product, "cursor"), old);

        let again = product.run(&["setup", "cursor", "--apply", "--gateway", URL]);
        assert_eq!(again.code == 0, old["args"].is_array(), "{}", again.stderr);
        assert!(has_old_token(), "{old}");
        apply(&product, &["cursor", "--gateway", URL, "--token", "new"]);
        assert!(!has_old_token(), "{old}");
    }
}

#[test]
fn an_entry_that_names_the_usual_config_file_can_be_set_up_again() {
    let product = Product::new(&[]);
    let usual = product.home().join("bmahs-mcp/config.toml");
    fs::create_dir(usual.parent().unwrap()).unwrap();
    fs::write(&usual, "").unwrap();
    let old = json!({ "mcpServers": { "bmahs": { "args": ["--config", usual] } } });
    fs::write(file_of(&product, "cursor"), old.to_string()).unwrap();
    apply(&product, &["cursor", "--config", usual.to_str().unwrap()]);
    assert_eq!(entry_of(&product, "cursor")["args"], json!(["--config", usual]));
}

#[test]
fn an_entry_whose_policy_setup_cannot_see_or_would_override_is_left_alone() {
    let cases = [
        (json!({ "command": "env", "args": ["BMAHS_TOOL_DENY=unlock", "bmahs-mcp"] }), "a command of your own"),
        (json!({ "command": "sh", "args": ["-c", "bmahs-mcp --token hush"] }), "a command of your own"),
        (json!({ "command": "/home/ann/bmahs-mcp.sh" }), "a command of your own"),
        (json!({ "command": "uvx", "args": ["--env-file", "strict", "bmahs-mcp"] }), "a command of your own"),
        (json!({ "command": "bmahs-mcp", "args": ["ble", "mcp"] }), "a command of your own"),
        (json!({ "args": ["--config=/strict.toml"] }), "--config /strict.toml"),
        (json!({ "env": { "BMAHS_CONFIG": "/strict.toml" } }), "by BMAHS_CONFIG"),
        (json!({ "envFile": "strict.env" }), "by envFile"),
        (json!({ "env": { "BMAHS_STATE_DIR": "/kids" } }), "another BMAHS_STATE_DIR"),
    ];
    let product = Product::new(&[]);
    for (old, reason) in cases {
        fs::write(file_of(&product, "cursor"), json!({ "mcpServers": { "bmahs": old } }).to_string()).unwrap();
        let ran = product.run(&["setup", "cursor", "--apply"]);
        assert!(ran.code == 1 && ran.stderr.contains(reason) && !ran.stderr.contains("hush"), "{old}: {}", ran.stderr);
        assert_eq!(entry_of(&product, "cursor"), old);
    }
}

#[test]
fn pause_and_device_set_are_not_called_done_where_the_clients_use_another_gateway() {
    let lamp = Mock::new("lamp");
    let hub = Product::new(&[&lamp]);
    let served = hub.http(&[]);
    let laptop = Product::new(&[&lamp]);
    apply(&laptop, &["cursor", "--gateway", &served.url()]);
    let ran = laptop.run(&["pause"]);
    assert!(ran.code == 1 && ran.stdout.is_empty(), "{}", ran.stdout);
    assert!(ran.stderr.contains(&format!("`bmahs-mcp pause --gateway {}`", served.url())), "{}", ran.stderr);
    assert_eq!(hub.run(&["pause"]).code, 0);
    assert_eq!(laptop.run(&["pause"]).code, 0);

    apply(&laptop, &["codex", "--gateway", "http://hub.example"]);
    let ran = laptop.run(&["device", "set", "lamp", "--hidden"]);
    assert!(ran.code == 1 && ran.stderr.contains("--gateway http://hub.example/mcp"), "{}", ran.stderr);
}

#[test]
fn a_client_is_not_moved_away_from_this_machines_policy() {
    let to_hub = ["setup", "cursor", "--apply", "--gateway", "http://hub.example"];
    for policy in ["tool_deny = ['unlock']", "[devices.lock]\nhidden = true"] {
        let laptop = Product::new(&[]);
        // Only the usual file is left out of the entry.
        let usual = laptop.home().join("bmahs-mcp/config.toml");
        fs::create_dir(usual.parent().unwrap()).unwrap();
        fs::write(&usual, policy).unwrap();
        let laptop = laptop.env("BMAHS_CONFIG", "");
        apply(&laptop, &["cursor"]);
        let before = entry_of(&laptop, "cursor");
        let ran = laptop.run(&to_hub);
        assert!(ran.code == 1 && ran.stderr.contains("policy does not hold"), "{}", ran.stderr);
        assert_eq!(entry_of(&laptop, "cursor"), before);

        fs::remove_file(file_of(&laptop, "cursor")).unwrap();
        let ran = laptop.run(&to_hub);
        assert!(ran.code == 0 && ran.stderr.contains("policy does not hold"), "{}", ran.stderr);
    }
}

#[test]
fn a_token_that_is_replaced_is_kept() {
    let product = Product::new(&[]);
    let with_token = |token| apply(&product, &["cursor", "--gateway", "http://hub.example", "--token", token]);
    with_token("right");
    let said = with_token("mistyped");
    let (_, rest) = said.split_once("the old one is in ").unwrap();
    let backup = Path::new(rest.split_once(';').unwrap().0);
    assert_eq!((fs::read_to_string(backup).unwrap().as_str(), mode(backup)), ("right", 0o600));
}
