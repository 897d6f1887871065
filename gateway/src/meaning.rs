//! Saying what a boolean means, where its name alone leaves that open.

use std::borrow::Cow;

use bmahs_protocol::Hello;

use crate::{
    session::Session,
    text,
    values::{self, read_operation},
};

/// Makers disagree on what true means for a value whose name ends in one of these.
const OPENINGS: [&str; 6] = ["door", "window", "gate", "lid", "opening", "contact"];
/// None of these words can turn round the sense of a description such as "True while the door is open".
const NEUTRAL_WORDS: [&str; 10] = ["the", "a", "it", "is", "if", "when", "while", "means", "currently", "garage"];
const MAX_DESCRIPTION_BYTES: usize = 100;

/// Returns the words for a boolean of the device `id`, such as "open". There are none if its name says enough, or if
/// nothing more is known.
pub fn meaning(
    session: &Session,
    id: &str,
    hello: Option<&Hello>,
    name: &str,
    state: bool,
) -> Option<Cow<'static, str>> {
    if session.policy.settings().devices.peripheral_ids().is_peripheral(id) {
        return values::meaning(name, state).map(Cow::Borrowed);
    }
    let unnumbered = name.trim_end_matches(|c: char| c.is_ascii_digit()).trim_end_matches('_');
    let last_word = unnumbered.rsplit('_').next()?;
    if !OPENINGS.iter().any(|opening| opening.eq_ignore_ascii_case(last_word)) {
        return None;
    }
    let declared = read_operation(hello?)?.returns.iter().find(|field| field.name == name)?;
    declared_meaning(&declared.description, state)
}

/// Returns "open" or "closed" if the description leaves no doubt, and otherwise the value with that description.
fn declared_meaning(description: &str, state: bool) -> Option<Cow<'static, str>> {
    match is_open_when_true(description) {
        Some(is_open) if is_open == state => Some("open".into()),
        Some(_) => Some("closed".into()),
        None if description.trim().is_empty() => None,
        None => Some(format!("{state} ({})", text::brief(description.trim(), MAX_DESCRIPTION_BYTES)).into()),
    }
}

/// Reads only the plainest of descriptions, since a door that is wrongly called closed is worse than a longer text.
fn is_open_when_true(description: &str) -> Option<bool> {
    let description = description.to_lowercase();
    let mut words = Vec::new();
    for word in description.split([' ', '.', ',', ';', ':', '=']) {
        if !word.is_empty() && !NEUTRAL_WORDS.contains(&word) && !OPENINGS[..4].contains(&word) {
            words.push(word);
        }
    }
    match words[..] {
        ["true" | "whether", "open"] | ["true", "open", "false", "closed"] => Some(true),
        ["true" | "whether", "closed"] | ["true", "closed", "false", "open"] => Some(false),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_plain_description_becomes_open_or_closed() {
        let cases = [
            ("True while the door is open.", Some("open")),
            ("Whether the window is closed", Some("closed")),
            ("true = closed, false = open", Some("closed")),
            ("True if the door is not open.", Some("true (True if the door is not open.)")),
            ("true != open", Some("true (true != open)")),
            ("True when the contact is open.", Some("true (True when the contact is open.)")),
            ("门是否打开", Some("true (门是否打开)")),
            (" ", None),
        ];
        for (description, expected) in cases {
            assert_eq!(declared_meaning(description, true).as_deref(), expected);
        }
        assert_eq!(declared_meaning("True means open", false).as_deref(), Some("closed"));
    }
}
