//! The operations that list, read and search profiles.

use std::{cmp::Reverse, collections::BTreeSet, sync::Arc};

use bmahs_ble::profile::Profiles;
use bmahs_ble_decode::profile::Profile;
use bmahs_protocol::{Arg, Fields, Kind, Operation, fields};

use super::{Op, Reply, Request};
use crate::problem::Problem;

/// In bytes, so that a page fits in a result.
const PAGE: usize = 24 * 1024;
const USUAL_HITS: usize = 10;
const MAX_TERMS: usize = 16;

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
        .arg(Arg::int("limit", "The most lines to give.").range(1..=50).defaults_to(USUAL_HITS))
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

/// As the files are at this moment.
pub async fn current(request: &Request) -> Arc<Profiles> {
    request.fleet.follow_profiles().await;
    request.fleet.profiles()
}

pub fn named<'a>(profiles: &'a Profiles, name: &str) -> Result<&'a Arc<Profile>, Problem> {
    profiles.named(name).ok_or_else(|| {
        let names: Vec<_> = profiles.iter().take(50).map(|profile| profile.name.clone()).collect();
        Problem::config("No profile has that name.").with("candidates", names)
    })
}

/// What a profile offers, and to which of the devices that the caller may see.
pub fn show(request: &Request, profile: &Arc<Profile>) -> Fields {
    let mut members = request.fleet.members();
    members.retain(|member| {
        member.read_state(|state| state.profile().into_iter().chain(state.spec()).any(|it| Arc::ptr_eq(it, profile)))
            && request.sees(member.address())
    });
    let devices: BTreeSet<_> = members.iter().map(|member| member.address().device_id()).collect();
    let mut shown = outline(profile);
    shown.extend(fields! { "origin": profile.origin, "file": profile.file.to_string_lossy(), "devices": devices });
    shown
}

pub fn outline(profile: &Profile) -> Fields {
    let operations: Vec<_> = profile.commands.iter().map(|command| &command.operation.name).collect();
    let readings: Vec<_> = profile.reading_fields().map(|field| &field.name).collect();
    match &profile.ignored {
        Some(ignored) => fields! { "name": profile.name, "spec": true, "ignored_keys": ignored },
        None => fields! { "name": profile.name, "readings": readings, "operations": operations },
    }
}

async fn run_list(request: &Request) -> Reply {
    let profiles = current(request).await;
    let mut result = fields! { "profiles": profiles.iter().map(|it| show(request, it)).collect::<Vec<_>>() };
    let faults: Vec<_> = profiles.faults.iter().chain(&profiles.misnamed).map(ToString::to_string).collect();
    if !faults.is_empty() {
        result.insert("faults".into(), faults.into());
    }
    Ok(result)
}

async fn run_read(request: &Request) -> Reply {
    let (profiles, first) = (current(request).await, request.call.optional::<usize>("line")?.unwrap_or(1));
    let profile = named(&profiles, &request.call.get::<String>("name")?)?;
    let (mut text, mut next) = (String::new(), None);
    for (line, number) in profile.text().split_inclusive('\n').zip(1usize..).skip(first - 1) {
        if !text.is_empty() && text.len() + line.len() > PAGE {
            next = Some(number);
            break;
        }
        text += line;
    }
    let mut result = fields! { "name": profile.name, "origin": profile.origin, "text": text };
    result.extend(next.map(|number| ("next_line".into(), number.into())));
    Ok(result)
}

/// A line scores one for each word that it has, as in ble-mcp-server.
async fn run_search(request: &Request) -> Reply {
    let query = request.call.get::<String>("query")?.to_lowercase();
    let terms: BTreeSet<_> = query.split_whitespace().collect();
    if !(1..=MAX_TERMS).contains(&terms.len()) {
        return Err(Problem::config(format!("Give from 1 to {MAX_TERMS} words to look for.")));
    }
    let profiles = current(request).await;
    let searched = match request.call.optional::<String>("name")? {
        Some(name) => vec![named(&profiles, &name)?],
        None => profiles.iter().collect(),
    };
    let mut hits = Vec::new();
    for profile in searched {
        for (index, line) in profile.text().to_lowercase().lines().enumerate() {
            let score = terms.iter().filter(|term| line.contains(**term)).count();
            hits.extend((score > 0).then_some((score, profile, index)));
        }
    }
    hits.sort_by_key(|(score, ..)| Reverse(*score));
    let show = |&(score, profile, index): &(usize, &Arc<Profile>, usize)| {
        let lines = || profile.text().lines().map(|line| format!("{line:.300}")).zip(1..);
        let near =
            lines().take(index + 2).skip(index.saturating_sub(1)).map(|(line, number)| format!("{number}: {line}"));
        let (text, context) = (lines().nth(index).map(|(line, _)| line), near.collect::<Vec<_>>().join("\n"));
        fields! { "profile": profile.name, "line": index + 1, "text": text, "score": score, "context": context }
    };
    let results: Vec<_> = hits.iter().take(request.call.optional("limit")?.unwrap_or(USUAL_HITS)).map(show).collect();
    Ok(fields! { "left_out": hits.len() - results.len(), "results": results })
}
