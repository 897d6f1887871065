//! The operations that list, read and search profiles.

use std::{cmp::Reverse, collections::BTreeSet, sync::Arc};

use bmahs_ble::profile::Profiles;
use bmahs_ble_decode::profile::Profile;
use bmahs_protocol::{Arg, Fields, Kind, Operation, fields};

use super::{Op, Reply, Request};
use crate::problem::Problem;

/// A page of text has at most this many bytes, so that it fits in a result.
const MAX_PAGE_BYTES: usize = 24 * 1024;
const DEFAULT_HITS: usize = 10;
const MAX_TERMS: usize = 16;

/// A hit is a line that has some of the words of a search.
struct Hit<'a> {
    profile: &'a Profile,
    /// The first line has index 0.
    index: usize,
    score: usize,
}

pub fn ops() -> Vec<Op> {
    let list =
        Operation::new("profiles", "Lists the profiles, which make peripherals typed devices or hold notes on them.")
            .result("A spec is only notes. A fault names a file whose last good version, if any, is in force.")
            .returns(Arg::new("profiles", Kind::Array, "Each with its name, origin, operations and devices."))
            .read_only();
    let read = Operation::new("profile_read", "Returns the text of a profile, a page at a time.")
        .arg(name_arg())
        .arg(Arg::int("line", "The line to start at.").min(1).defaults_to(1))
        .result("If there is next_line, ask again from there.")
        .returns(Arg::string("text", "Markdown with YAML front matter."))
        .read_only();
    let search = Operation::new("profile_search", "Finds the lines of profiles that have the most of some words.")
        .arg(Arg::string("query", "Words, with spaces between them."))
        .arg(Arg::string("name", "Only in the profile with this name.").optional())
        .arg(Arg::int("limit", "The most lines to give.").range(1..=50).defaults_to(DEFAULT_HITS))
        .result("The best come first.")
        .returns(Arg::new("results", Kind::Array, "Each with its profile, line, text, score and context."))
        .read_only();
    vec![
        Op::new(list, |it| Box::pin(run_list(it))),
        Op::new(read, |it| Box::pin(run_read(it))),
        Op::new(search, |it| Box::pin(run_search(it))),
    ]
}

pub fn name_arg() -> Arg {
    Arg::string("name", "The profile's name.")
}

/// Returns the profiles as their files are at this moment.
pub async fn current_profiles(request: &Request) -> Arc<Profiles> {
    request.fleet.follow_profiles().await;
    request.fleet.profiles()
}

pub fn find_profile<'a>(profiles: &'a Profiles, name: &str) -> Result<&'a Arc<Profile>, Problem> {
    profiles.named(name).ok_or_else(|| {
        let names: Vec<_> = profiles.iter().take(50).map(|profile| profile.name.clone()).collect();
        Problem::config("No profile has that name.").with("candidates", names)
    })
}

/// Says what a profile offers, and to which of the devices that the caller may see.
pub fn describe_with_devices(request: &Request, profile: &Arc<Profile>) -> Fields {
    let mut members = request.fleet.members();
    members.retain(|member| {
        member.read_state(|state| state.profile().into_iter().chain(state.spec()).any(|it| Arc::ptr_eq(it, profile)))
            && request.sees(member.address())
    });
    let devices: BTreeSet<_> = members.iter().map(|member| member.address().device_id()).collect();
    let mut shown = describe(profile);
    shown.extend(fields! { "origin": profile.origin, "file": profile.file.to_string_lossy(), "devices": devices });
    shown
}

/// Says what a profile offers.
pub fn describe(profile: &Profile) -> Fields {
    let operations: Vec<_> = profile.commands.iter().map(|command| &command.operation.name).collect();
    let readings: Vec<_> = profile.reading_fields().map(|field| &field.name).collect();
    match &profile.ignored {
        Some(ignored) => fields! { "name": profile.name, "spec": true, "ignored_keys": ignored },
        None => fields! { "name": profile.name, "readings": readings, "operations": operations },
    }
}

async fn run_list(request: &Request) -> Reply {
    let profiles = current_profiles(request).await;
    let described: Vec<_> = profiles.iter().map(|profile| describe_with_devices(request, profile)).collect();
    let mut result = fields! { "profiles": described };
    let faults: Vec<_> = profiles.faults.iter().chain(&profiles.misnamed).map(ToString::to_string).collect();
    if !faults.is_empty() {
        result.insert("faults".into(), faults.into());
    }
    Ok(result)
}

async fn run_read(request: &Request) -> Reply {
    let profiles = current_profiles(request).await;
    let first: usize = request.call.optional("line")?.unwrap_or(1);
    let profile = find_profile(&profiles, &request.call.get::<String>("name")?)?;
    let mut text = String::new();
    let mut next = None;
    for (line, number) in profile.text().split_inclusive('\n').zip(1usize..).skip(first - 1) {
        if !text.is_empty() && text.len() + line.len() > MAX_PAGE_BYTES {
            next = Some(number);
            break;
        }
        text += line;
    }
    let mut result = fields! { "name": profile.name, "origin": profile.origin, "text": text };
    if let Some(number) = next {
        result.insert("next_line".into(), number.into());
    }
    Ok(result)
}

/// A line scores one for each word that it has, as in ble-mcp-server.
async fn run_search(request: &Request) -> Reply {
    let query = request.call.get::<String>("query")?.to_lowercase();
    let terms: BTreeSet<_> = query.split_whitespace().collect();
    if !(1..=MAX_TERMS).contains(&terms.len()) {
        return Err(Problem::config(format!("Give from 1 to {MAX_TERMS} words to look for.")));
    }
    let profiles = current_profiles(request).await;
    let searched = match request.call.optional::<String>("name")? {
        Some(name) => vec![find_profile(&profiles, &name)?],
        None => profiles.iter().collect(),
    };
    let mut hits = Vec::new();
    for profile in searched {
        for (index, line) in profile.text().to_lowercase().lines().enumerate() {
            let score = terms.iter().filter(|term| line.contains(**term)).count();
            if score > 0 {
                hits.push(Hit { profile, index, score });
            }
        }
    }
    hits.sort_by_key(|hit| Reverse(hit.score));
    let limit = request.call.optional("limit")?.unwrap_or(DEFAULT_HITS);
    let results: Vec<_> = hits.iter().take(limit).map(Hit::to_fields).collect();
    Ok(fields! { "left_out": hits.len() - results.len(), "results": results })
}

impl Hit<'_> {
    /// Gives the line, and as its context the same with the lines before and after it.
    fn to_fields(&self) -> Fields {
        let mut text = None;
        let mut context = Vec::new();
        let lines = self.profile.text().lines().enumerate();
        for (index, line) in lines.take(self.index + 2).skip(self.index.saturating_sub(1)) {
            let line = format!("{line:.300}");
            context.push(format!("{}: {line}", index + 1));
            if index == self.index {
                text = Some(line);
            }
        }
        fields! {
            "profile": self.profile.name,
            "line": self.index + 1,
            "text": text,
            "score": self.score,
            "context": context.join("\n"),
        }
    }
}
