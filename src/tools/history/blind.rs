//! The blind spells of an answer. Without them, "nothing changed" could mean that nobody was looking.

use bmahs_gateway::history::{Answer, Spell};
use bmahs_protocol::{Fields, fields};
use bmahs_source::clock::Time;
use serde_json::{Value, json};

use crate::notify;

/// A list has the longest spells up to this number.
const MAX_SPELLS: usize = 5;
/// Up to this many devices get their own spells. Of more, only the ids are given.
const MAX_DEVICES_WITH_SPELLS: usize = 4;
const MAX_IDS: usize = 12;

/// Returns the spells in which none of the devices was watched, and the devices that had more. Either may be left out.
pub(super) fn describe(answer: &Answer) -> Fields {
    // The notifier is part of the gateway, so nothing happens to it unseen.
    let blind: Vec<_> = answer.blind.iter().filter(|(id, _)| &**id != notify::ID).collect();
    if blind.is_empty() {
        return Fields::new();
    }
    let mut fields = Fields::new();
    if !answer.all_blind.is_empty() {
        fields.insert("not_watched".into(), longest(&answer.all_blind));
    }
    let further: Vec<_> = blind.into_iter().filter(|(_, spells)| *spells != answer.all_blind).collect();
    if further.len() > MAX_DEVICES_WITH_SPELLS {
        let mut ids: Vec<_> = further.iter().take(MAX_IDS).map(|(id, _)| id.to_string()).collect();
        if further.len() > MAX_IDS {
            ids.push(format!("and {} more", further.len() - MAX_IDS));
        }
        fields.extend(fields! { "not_always_watched": ids });
    } else if !further.is_empty() {
        let spells: Fields = further.iter().map(|(id, spells)| (id.to_string(), longest(spells))).collect();
        fields.insert("not_always_watched".into(), spells.into());
    }
    fields
}

/// Returns the longest spells in order of time, each as its start and its end, and then the number of the others.
fn longest(spells: &[Spell]) -> Value {
    let mut kept = spells.to_vec();
    kept.sort_by_key(|spell| spell.start - spell.end);
    kept.truncate(MAX_SPELLS);
    kept.sort_by_key(|spell| spell.start);
    let time = |millis: i64| Time::from(millis).to_local_string();
    let mut shown: Vec<_> = kept.iter().map(|spell| json!([time(spell.start), time(spell.end)])).collect();
    if spells.len() > MAX_SPELLS {
        shown.push(format!("and {} shorter spells", spells.len() - MAX_SPELLS).into());
    }
    shown.into()
}
