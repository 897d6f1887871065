//! `ble profile`.

use std::path::PathBuf;

use bmahs_ble_decode::profile::Profile;
use bmahs_protocol::fields;
use bmahs_source::{Question, Verdict};
use serde_json::{Value, json};

use super::{
    front::{Adapter, Front},
    show::{self, cell, items},
};
use crate::{
    front::cli::{Exit, approval, output},
    text,
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the profiles in force, and the devices that have them
    List,
    /// Print a profile
    #[command(alias = "read")]
    Show { name: String },
    /// Find the lines of profiles that have the most of some words
    Search {
        #[arg(required = true)]
        words: Vec<String>,
        /// Only in this profile
        #[arg(long)]
        name: Option<String>,
        /// The most lines to print [default: 10]
        #[arg(long)]
        limit: Option<u32>,
    },
    /// Print a first version of a profile, from a peripheral or a capture
    New {
        /// The peripheral: its address, id or exact name
        #[arg(long, value_name = "SELECTOR", required_unless_present = "capture", conflicts_with = "capture")]
        device: Option<String>,
        #[arg(long, value_name = "FILE")]
        capture: Option<String>,
        /// What to call the profile [default: the peripheral's name]
        #[arg(long)]
        name: Option<String>,
    },
    /// Check a profile for mistakes, and try it on a capture
    Check {
        /// The profile's file
        #[arg(required_unless_present = "name", conflicts_with = "name")]
        file: Option<PathBuf>,
        /// A profile in force, in place of a file
        #[arg(long)]
        name: Option<String>,
        #[arg(long, value_name = "FILE")]
        capture: Option<String>,
    },
    /// Save a file as a draft
    Save { file: PathBuf },
    /// Make a draft one of your own profiles. Read it first: its writes then count as typed, and its scripts can run
    Install { name: String },
    /// Delete a draft
    Discard { name: String },
}

impl Command {
    pub async fn run(self, mut front: Front) -> Exit {
        front.env.ble.fixed.takes_paths = true;
        match self {
            Self::List => front.call("profiles", fields! {}, show_list).await,
            Self::Show { name } => front.work(async |adapter| read(adapter, &name).await, show_text).await,
            Self::Search { words, name, limit } => {
                let args = fields! { "query": words.join(" "), "name": name, "limit": limit };
                front.call("profile_search", args, show_hits).await
            }
            Self::New { device, capture, name } => {
                front
                    .call("profile_new", fields! { "peripheral": device, "capture": capture, "name": name }, show_text)
                    .await
            }
            Self::Check { file, name, capture } => {
                let profile = file.as_deref().map(bmahs_ble::profile::load).transpose()?;
                let args = fields! { "text": profile.as_ref().map(Profile::text), "name": name, "capture": capture };
                front.call("profile_check", args, show_findings).await
            }
            Self::Save { file } => {
                front
                    .call("profile_save", fields! { "text": bmahs_ble::profile::load(&file)?.text() }, show_saved)
                    .await
            }
            Self::Install { name } => install(&front, &name).await,
            Self::Discard { name } => {
                let show = |_: &Value| _ = show::line(format!("Discarded the draft {name}"));
                front.call("profile_discard", fields! { "name": name }, show).await
            }
        }
    }
}

/// No operation does this, so that only someone at this machine can.
async fn install(front: &Front, name: &str) -> Exit {
    if front.env.gateway.is_some() {
        return Err("A draft cannot be installed through --gateway. Run this command without it, on the gateway's \
                    machine and as the user that runs the gateway."
            .into());
    }
    if front.env.demo {
        return Err(
            "The demo's drafts cannot be installed, since the profile would also apply to real peripherals.".into()
        );
    }
    let profiles = crate::ble::profiles(&front.env.config, &front.env.ble)?;
    // A model may have saved another version since the person last looked, so they see the very one that is installed.
    if let Some(terminal) = approval::at_terminal() {
        let draft = profiles.draft(name)?;
        let lines: Vec<_> = draft.text().lines().map(text::plain).collect();
        let mut text =
            format!("{}\n\nInstalling this lets its scripts run, and counts its writes as typed.", lines.join("\n"));
        let installed = bmahs_ble::profile::parse(&draft.file, draft.text())?;
        for query in installed.commands.iter().filter(|command| command.is_query && command.writes()) {
            text += &format!(
                "\nYou also vouch that `{}` changes nothing. It will write without a grant, even while agents are paused.",
                query.operation.name
            );
        }
        if terminal.ask(&Question::from_text(text)).await != Verdict::Approved {
            return Err("Nothing was installed.".into());
        }
    }
    let file = profiles.install_draft(name)?;
    let result = json!({ "ok": true, "operation": "profile_install", "file": file.to_string_lossy(), "exit_code": 0 });
    Ok(front.format.finish(&result, |_| _ = show::line(format!("Installed it as {}", file.display()))))
}

/// Joins the pages.
async fn read(adapter: &Adapter<'_>, name: &str) -> Value {
    let (mut text, mut line) = (String::new(), Value::Null);
    loop {
        let mut page = adapter.call("profile_read", fields! { "name": name, "line": line }).await;
        let Some(more) = page["text"].as_str() else { return page };
        text += more;
        line = page.get("next_line").cloned().unwrap_or_default();
        if line.is_null() {
            page["text"] = text.into();
            return page;
        }
    }
}

fn show_list(result: &Value) {
    let row = |profile: &Value| {
        let offers = if profile["spec"] == true { "(only notes)".into() } else { cell(&profile["operations"]) };
        [cell(&profile["name"]), cell(&profile["origin"]), offers, cell(&profile["devices"])]
    };
    output::table(["NAME", "ORIGIN", "OPERATIONS", "DEVICES"], items(&result["profiles"]).iter().map(row));
    items(&result["faults"]).iter().for_each(|fault| output::note(text::plain(&cell(fault))));
}

/// A line at a time, since a draft must not be able to hide anything with control characters.
fn show_text(result: &Value) {
    result["text"].as_str().unwrap_or_default().lines().for_each(|line| _ = show::line(line));
}

fn show_hits(result: &Value) {
    for hit in items(&result["results"]) {
        show::line(format!("{}:{}: {}", cell(&hit["profile"]), hit["line"], cell(&hit["text"])));
    }
    match result["left_out"].as_u64() {
        _ if items(&result["results"]).is_empty() => output::note("No line has any of those words."),
        Some(more @ 1..) => output::note(format_args!("{more} more lines have some; --limit shows them.")),
        _ => {}
    }
}

fn show_findings(result: &Value) {
    let list = |key: &str| if items(&result[key]).is_empty() { "none".into() } else { cell(&result[key]) };
    let (name, [readings, operations, ignored]) =
        (cell(&result["name"]), ["readings", "operations", "ignored_keys"].map(list));
    show::line(match result["spec"] == true {
        true => {
            format!("{name} is a spec: it has notes, and no readings or operations. Keys that are ignored: {ignored}")
        }
        false => format!("{name} is well formed. Readings: {readings}. Operations: {operations}"),
    });
    let findings = items(&result["findings"]);
    if !findings.is_empty() {
        let row = |finding: &Value| ["verdict", "part", "detail"].map(|key| cell(&finding[key]));
        output::table(["VERDICT", "PART", "DETAIL"], findings.iter().map(row));
    }
}

fn show_saved(result: &Value) {
    show::line(format!("Saved the draft {} as {}", cell(&result["name"]), cell(&result["file"])));
}
