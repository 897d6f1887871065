//! `ble profile`.

use std::path::PathBuf;

use bmahs_ble_decode::profile::Profile;
use bmahs_ble_workbench::authoring::Finding;
use bmahs_gateway::text;
use bmahs_protocol::fields;
use bmahs_source::{Question, Verdict};
use serde::{Deserialize, de::IgnoredAny};
use serde_json::{Value, json};

use super::{
    front::{Adapter, Front},
    show::{self, cell},
};
use crate::front::cli::{Exit, approval, output};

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

/// This is the result of `profiles`.
#[derive(Deserialize)]
struct List {
    profiles: Vec<Described>,
    #[serde(default)]
    faults: Vec<String>,
}

/// This is a profile as `profiles`, `profile_check` and `profile_save` tell of it. Each gives only some of the keys.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Described {
    name: String,
    origin: String,
    file: String,
    spec: bool,
    readings: Vec<String>,
    operations: Vec<String>,
    ignored_keys: Vec<String>,
    devices: Vec<String>,
    findings: Vec<Finding>,
}

/// This is the result of `profile_read` or `profile_new`.
#[derive(Deserialize)]
struct TextPage {
    text: String,
    next_line: Option<usize>,
}

/// This is the result of `profile_search`.
#[derive(Deserialize)]
struct Hits {
    results: Vec<Hit>,
    left_out: usize,
}

#[derive(Deserialize)]
struct Hit {
    profile: String,
    line: usize,
    text: Option<String>,
}

impl Command {
    pub async fn run(self, mut front: Front) -> Exit {
        match self {
            Self::List => front.call("profiles", fields! {}, show_list).await,
            Self::Show { name } => front.work(async |adapter| read(adapter, &name).await, show_text).await,
            Self::Search { words, name, limit } => {
                let args = fields! { "query": words.join(" "), "name": name, "limit": limit };
                front.call("profile_search", args, show_hits).await
            }
            Self::New { device, capture, name } => {
                let capture = capture.map(|file| front.capture_argument(&file)).transpose()?;
                let args = fields! { "peripheral": device, "capture": capture, "name": name };
                front.call("profile_new", args, show_text).await
            }
            Self::Check { file, name, capture } => {
                let profile = file.as_deref().map(bmahs_ble::profile::load).transpose()?;
                let capture = capture.map(|file| front.capture_argument(&file)).transpose()?;
                let args = fields! { "text": profile.as_ref().map(Profile::text), "name": name, "capture": capture };
                front.call("profile_check", args, show_findings).await
            }
            Self::Save { file } => {
                let profile = bmahs_ble::profile::load(&file)?;
                front.call("profile_save", fields! { "text": profile.text() }, show_saved).await
            }
            Self::Install { name } => install(&front, &name).await,
            Self::Discard { name } => {
                let show = |_: IgnoredAny| _ = show::line(format!("Discarded the draft {name}"));
                front.call("profile_discard", fields! { "name": name }, show).await
            }
        }
    }
}

/// Installs a draft. No operation does this, so that only someone at this machine can.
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
    Ok(front.format.finish(&result, |_: IgnoredAny| _ = show::line(format!("Installed it as {}", file.display()))))
}

/// Reads a profile page by page, and returns the last result with the whole text in it.
async fn read(adapter: &Adapter<'_>, name: &str) -> Value {
    let mut text = String::new();
    let mut line = None;
    loop {
        let mut result = adapter.call("profile_read", fields! { "name": name, "line": line }).await;
        let Ok(page) = TextPage::deserialize(&result) else { return result };
        text += &page.text;
        line = page.next_line;
        if line.is_none() {
            result["text"] = text.into();
            return result;
        }
    }
}

fn show_list(list: List) {
    let row = |profile: Described| {
        let offers = if profile.spec { "(only notes)".into() } else { profile.operations.join(", ") };
        [profile.name, profile.origin, offers, profile.devices.join(", ")]
    };
    output::table(["NAME", "ORIGIN", "OPERATIONS", "DEVICES"], list.profiles.into_iter().map(row));
    for fault in &list.faults {
        output::note(text::plain(fault));
    }
}

/// Prints a line at a time, since a draft must not be able to hide anything with control characters.
fn show_text(page: TextPage) {
    for line in page.text.lines() {
        show::line(line);
    }
}

fn show_hits(hits: Hits) {
    for hit in &hits.results {
        show::line(format!("{}:{}: {}", hit.profile, hit.line, show::or_dash(hit.text.as_ref())));
    }
    if hits.results.is_empty() {
        output::note("No line has any of those words.");
    } else if hits.left_out > 0 {
        output::note(format_args!("{} more lines have some; --limit shows them.", hits.left_out));
    }
}

fn show_findings(profile: Described) {
    let list = |names: &[String]| if names.is_empty() { "none".into() } else { names.join(", ") };
    let name = &profile.name;
    if profile.spec {
        let ignored = list(&profile.ignored_keys);
        show::line(format!(
            "{name} is a spec: it has notes, and no readings or operations. Keys that are ignored: {ignored}"
        ));
    } else {
        let readings = list(&profile.readings);
        let operations = list(&profile.operations);
        show::line(format!("{name} is well formed. Readings: {readings}. Operations: {operations}"));
    }
    if !profile.findings.is_empty() {
        let row = |finding: Finding| [cell(&json!(finding.verdict)), finding.part, finding.detail];
        output::table(["VERDICT", "PART", "DETAIL"], profile.findings.into_iter().map(row));
    }
}

fn show_saved(profile: Described) {
    show::line(format!("Saved the draft {} as {}", profile.name, profile.file));
}
