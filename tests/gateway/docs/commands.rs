//! Every command that a page shows must parse, and those that need no real device must work.

use std::{fs, path::Path, thread};

use bmahs_mcp::front::cli::command;
use clap::error::ErrorKind;

use super::Page;
use crate::support::*;

/// These go on until they are stopped, and have tests of their own.
const ENDLESS: [&str; 9] = ["serve", "http", "demo", "connect", "simulate", "bridge", "mcp", "--watch", "--follow"];
/// These reach no device.
const OFFLINE: [&str; 5] = ["setup", "token", "audit", "pause", "resume"];

#[derive(Debug)]
struct Shown {
    env: Vec<(String, String)>,
    args: Vec<String>,
    /// The file after `>`.
    output: Option<String>,
}

#[test]
fn every_command_parses() {
    let mut faults = Vec::new();
    for page in Page::all() {
        let whole = in_blocks(&page).into_iter().map(|shown| (shown.args, true));
        // In a sentence a command may be only begun, or have placeholders.
        let is_literal = |word: &&str| word.chars().all(|c| c.is_ascii_lowercase() || c == '-');
        let spans = page.spans.iter().filter_map(|span| span.strip_prefix("bmahs-mcp "));
        let begun = spans.map(|span| (span.split(' ').take_while(is_literal).map(String::from).collect(), false));
        for (args, is_whole) in whole.chain(begun) {
            let Err(error) = command().try_get_matches_from(["bmahs-mcp".to_owned()].iter().chain(&args)) else {
                continue;
            };
            let is_unknown = [ErrorKind::UnknownArgument, ErrorKind::InvalidSubcommand].contains(&error.kind());
            if error.use_stderr() && (is_whole || is_unknown) {
                faults.push(format!("{page}: {}\n{error}", args.join(" ")));
            }
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
fn those_that_need_no_real_device_work_in_the_order_shown() {
    let pages = Page::all();
    let ran: usize = thread::scope(|scope| {
        let runs: Vec<_> = pages.iter().map(|page| scope.spawn(|| follow(page))).collect();
        runs.into_iter().map(|run| run.join().unwrap()).sum()
    });
    assert!(ran >= 25, "only {ran} commands were run");
}

#[test]
fn transcripts_of_decode_show_what_is_really_printed() {
    let (product, pages, mut tried) = (Product::new(&[]), Page::all(), 0);
    for exchange in pages.iter().flat_map(|page| page.blocks("console")).flat_map(|text| text.split("$ ").skip(1)) {
        let (line, printed) = exchange.split_once('\n').unwrap();
        let Some(input) = line.strip_prefix("echo '").and_then(|it| it.strip_suffix("' | bmahs-mcp ble decode")) else {
            continue;
        };
        let file = product.home().join("input");
        fs::write(&file, input).unwrap();
        let done = product.command(&["ble", "decode"]).stdin(fs::File::open(file).unwrap()).output();
        assert_eq!(String::from_utf8(done.unwrap().stdout).unwrap(), printed);
        tried += 1;
    }
    assert!(tried > 0);
}

/// Does what a reader of the page would, in an empty folder. Gives the number of commands that it ran.
fn follow(page: &Page) -> usize {
    let (product, mut ran) = (Product::new(&[]).env("BMAHS_BLE", "sim"), 0);
    for Shown { env, args, output } in in_blocks(page) {
        let has = |words: &[&str]| args.iter().any(|arg| words.contains(&&**arg));
        let workflow = args.iter().find(|arg| arg.ends_with(".yaml")).filter(|_| has(&["--demo"]));
        if let Some((name, text)) = workflow.zip(page.blocks("yaml").next()) {
            fs::write(product.home().join(name), text).unwrap();
        }
        let values = args.iter().chain(env.iter().map(|(_, value)| value));
        let captures: Vec<_> =
            values.filter(|it| it.ends_with(".jsonl")).map(|it| it.trim_start_matches("replay:")).collect();
        let has_its_captures = !captures.is_empty() && captures.iter().all(|name| product.home().join(name).exists());
        let is_offline = args.first().is_some_and(|first| OFFLINE.contains(&&**first));
        // Windows finds the home folder by no variable, so this would change a real client's file.
        let is_unconfined = cfg!(windows) && has(&["--apply"]);
        if has(&ENDLESS) || is_unconfined || !(has(&["--demo"]) || has_its_captures || is_offline) {
            continue;
        }
        let done = product.command(&[]).args(&args).envs(env).current_dir(product.home()).output().unwrap();
        let said = String::from_utf8_lossy(&done.stdout) + String::from_utf8_lossy(&done.stderr);
        assert!(done.status.success(), "{page}: {}\n{said}", args.join(" "));
        if let Some(file) = output {
            fs::write(product.home().join(Path::new(&file).file_name().unwrap()), &done.stdout).unwrap();
        }
        ran += 1;
    }
    ran
}

fn in_blocks(page: &Page) -> Vec<Shown> {
    let script = page.blocks("sh").collect::<String>().replace("\\\n", " ").replace("cargo run -- ", "bmahs-mcp ");
    let mut shown = Vec::new();
    for line in script.lines() {
        let words = shlex::split(line).unwrap_or_else(|| panic!("{page}: a quote is left open in {line}"));
        let inner = words.iter().filter_map(|word| shlex::split(word.strip_prefix("$(")?.strip_suffix(')')?));
        shown.extend(inner.filter_map(|words| Shown::find(&words)));
        shown.extend(words.split(|word| ["|", "&&", "&"].contains(&&**word)).filter_map(Shown::find));
    }
    shown
}

impl Shown {
    /// `None` unless the words run this program: after variables alone, `sudo ... env` or `docker compose exec SERVICE`.
    fn find(words: &[String]) -> Option<Self> {
        let at = words.iter().rposition(|word| word == "bmahs-mcp")?;
        let is_launched = at == 0 || words[at - 1].contains('=') || words[..at].iter().any(|word| word == "exec");
        let ours = words[..at].iter().filter(|word| word.starts_with("BMAHS_")).filter_map(|word| word.split_once('='));
        let mut parts = words[at + 1..].split(|word| word == ">");
        is_launched.then(|| Self {
            env: ours.map(|(name, value)| (name.into(), value.into())).collect(),
            args: parts.next().unwrap().into(),
            output: parts.next().map(|file| file[0].clone()),
        })
    }
}
