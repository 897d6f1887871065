//! The names of device tools, of their arguments, and of the files that hold what a device sent.
//!
//! A client may keep a tool's name from an earlier run, so no name may ever come to mean another device or action.

use std::{borrow::Cow, collections::HashMap};

use bmahs_device::unix_time;
use bmahs_protocol::{Fields, Operation};
use md5::{Digest, Md5};

/// With a client's prefix, this stays within the 64 characters that model APIs accept.
const MAX_LEN: usize = 46;
const HASH_LEN: usize = 10;

/// Returns a tool's name for each of a device's `actions`. `is_taken` is asked about [`canonical`] forms.
pub(crate) fn assign(id: &str, actions: &[&str], is_taken: impl Fn(&str) -> bool) -> Vec<String> {
    // A plain name must show its id whole. Otherwise two ids could give one name, as 客厅灯 and 卧室灯 would.
    let is_id_recognisable = portable(id) == id && !id.contains("__") && !id.ends_with('_');
    let mut uses = HashMap::<String, u32>::new();
    for action in actions {
        *uses.entry(canonical(&plain_name(id, action))).or_default() += 1;
    }
    let mut names = Vec::with_capacity(actions.len());
    for action in actions {
        let plain = plain_name(id, action);
        let key = canonical(&plain);
        let is_unambiguous = is_id_recognisable && action.is_ascii() && uses[&key] == 1;
        if is_unambiguous && plain.len() <= MAX_LEN && !is_taken(&key) {
            names.push(plain);
        } else {
            names.push(hashed_name(id, action));
        }
    }
    names
}

/// Returns the device's id and the action that a tool's name shows. A name that ends in a hash may show neither whole.
pub fn split_plain(name: &str) -> Option<(&str, &str)> {
    let is_hash = |end: &str| end.len() == HASH_LEN && end.bytes().all(|byte| byte.is_ascii_hexdigit());
    if name.rsplit_once('-').is_some_and(|(_, end)| is_hash(end)) {
        return None;
    }
    name.split_once("__")
}

/// Returns the name of the setting that an action would change, such as `level` for `set_level`.
pub fn setting_of(action: &str) -> &str {
    action.strip_prefix("set_").unwrap_or(action)
}

/// Returns the form in which names must differ. Some clients read `-` as `_`, or ignore case.
pub(crate) fn canonical(name: &str) -> String {
    let mut canonical = name.replace('-', "_");
    canonical.make_ascii_lowercase();
    canonical
}

/// Returns every spelling by which an operator's pattern may name an operation, the Python gateway's included.
pub(crate) fn spellings(id: &str, action: &str) -> [String; 5] {
    let raw = format!("{id}__{action}");
    let plain = plain_name(id, action);
    let python = if plain.len() > 64 { format!("{}-{}", &plain[..57], &md5_hex(&raw)[..6]) } else { plain.clone() };
    [action.to_owned(), raw, plain, python, hashed_name(id, action)]
}

/// Returns the name of an argument in a tool's schema. That is its own name if every client takes it, else a stand-in.
pub fn property_name(name: &str) -> Cow<'_, str> {
    let is_portable = name.len() <= 64 && name.bytes().all(|b| b.is_ascii_alphanumeric() || b"_.-".contains(&b));
    // JavaScript clients lose a key of this name.
    if is_portable && name != "__proto__" {
        return name.into();
    }
    format!("arg_{:.40}_{}", portable(name).trim_matches('_'), &md5_hex(name)[..8]).into()
}

/// Returns `args` under the names that the device declared, where the schema had to use others.
pub(crate) fn declared_names<'a>(operation: &Operation, args: &'a Fields) -> Cow<'a, Fields> {
    let mut args = Cow::Borrowed(args);
    for arg in &operation.args {
        // If an argument is given under both names, the stand-in stays and is then refused as undeclared.
        if let Cow::Owned(stand_in) = property_name(&arg.name)
            && !args.contains_key(&arg.name)
            && let Some(value) = args.to_mut().swap_remove(&stand_in)
        {
            args.to_mut().insert(arg.name.clone(), value);
        }
    }
    args
}

/// Returns the name, less its extension, of a new file that holds what the device `id` showed or sent.
pub(crate) fn capture_stem(id: &str) -> String {
    format!("{:.100}_{:010}", portable(id), unix_time())
}

/// Returns `text` in the characters that every client accepts, which are also safe in a file name.
pub(crate) fn portable(text: &str) -> String {
    text.replace(|c: char| !c.is_ascii_alphanumeric() && c != '-', "_")
}

fn md5_hex(text: &str) -> String {
    hex::encode(Md5::digest(text))
}

fn plain_name(id: &str, action: &str) -> String {
    format!("{}__{}", portable(id), portable(action))
}

fn hashed_name(id: &str, action: &str) -> String {
    let hash = &md5_hex(&format!("{id}\n{action}"))[..HASH_LEN];
    let mut id = portable(id);
    let mut action = portable(action);
    // The id and the action each get half of the room, and whatever the other does not need.
    let room = MAX_LEN - "__-".len() - hash.len();
    action.truncate(room - id.len().min(room / 2));
    id.truncate(room - action.len());
    format!("{id}__{action}-{hash}")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn free(_: &str) -> bool {
        false
    }

    #[test]
    fn ordinary_names_are_the_python_gateways() {
        assert_eq!(assign("hall-Panel", &["ui.start", "on"], free), ["hall-Panel__ui_start", "hall-Panel__on"]);
        assert!(spellings(&"a".repeat(60), "stream.join").contains(&format!("{}-f20963", "a".repeat(57))));
    }

    #[test]
    fn names_that_could_be_confused_get_a_hash_whatever_their_order() {
        let names = assign("x", &["a.b", "a_b", "A-B"], free);
        assert_eq!(names.iter().map(|name| canonical(name)).collect::<std::collections::HashSet<_>>().len(), 3);
        assert_eq!(assign("x", &["A-B", "a.b"], free), [names[2].clone(), names[0].clone()]);
        assert_ne!(assign("客厅灯", &["on"], free), assign("卧室灯", &["on"], free));
        assert_ne!(assign("x", &["开"], free), assign("x", &["关"], free));
        assert_ne!(assign("a__b", &["c"], free), assign("a", &["b__c"], free));
        assert_ne!(assign("a_b", &["on"], |taken| taken == "a_b__on"), ["a_b__on"]);
    }

    #[test]
    fn long_names_keep_their_action() {
        let name = assign(&"a".repeat(63), &["brightness"], free).remove(0);
        assert_eq!((name.len(), name.contains("__brightness-")), (MAX_LEN, true));
        assert_eq!(assign(&"a".repeat(63), &[&"b".repeat(200)], free)[0].len(), MAX_LEN);
    }
}
