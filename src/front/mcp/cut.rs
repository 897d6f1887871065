//! Cutting a result to what a model should be given, leaving valid JSON.

use bmahs_gateway::text::{self, json_len};
use bmahs_protocol::Fields;
use serde_json::Value;

const MAX_RESULT: usize = 64 << 10;
const NOTE: &str = "The result was over 64 KiB, and was cut. Ask for less: narrow the arguments, or page with `offset` \
    where there is one. Do not repeat a control to see the rest.";
const BATCH_NOTE: &str =
    "The results were over 64 KiB, so each keeps only its outcome. Send smaller batches to see more.";
/// A result is cut to this size, which leaves room for the note.
const CUT_SIZE: usize = MAX_RESULT - 256;
/// Each of a batch's results is cut to these keys, and to the next set for as long as the batch is too large.
const BATCH_KEYS: [&[&str]; 3] =
    [&["ok", "action", "device", "code", "error"], &["ok", "device", "code"], &["ok", "code"]];
const MAX_CODE: usize = 32;
/// No field is cut to fewer bytes than this, since it would then say nothing.
const MIN_FIELD: usize = 400;

pub(super) fn to_json(mut fields: Fields) -> String {
    let json = serde_json::to_string(&fields).unwrap_or_default();
    if json.len() <= MAX_RESULT {
        return json;
    }
    let is_batch = fields.get("action").is_some_and(|action| action == "batch") && !fields.contains_key("device");
    if is_batch {
        shrink_batch(&mut fields);
    }
    shrink_fields(&mut fields, CUT_SIZE);
    let note = if is_batch { BATCH_NOTE } else { NOTE };
    fields.insert("truncated".into(), note.into());
    serde_json::to_string(&fields).unwrap_or_default()
}

/// Cuts a batch's results so that every call keeps its outcome, whatever else has to go.
fn shrink_batch(batch: &mut Fields) {
    for kept_keys in BATCH_KEYS {
        if json_len(batch) <= CUT_SIZE {
            return;
        }
        let Some(Value::Array(results)) = batch.get_mut("results") else { return };
        for result in results.iter_mut().filter_map(Value::as_object_mut) {
            result.retain(|key, _| kept_keys.contains(&key.as_str()));
            if let Some(code) = result.get_mut("code") {
                shrink(code, MAX_CODE);
            }
        }
    }
}

/// Returns the length of a value's JSON, or something over [`MAX_RESULT`]. It stops there because each level of a deep
/// value is measured in turn, and measuring all of it each time would cost its size times its depth.
fn size(value: &Value) -> usize {
    add_size(0, value).unwrap_or(MAX_RESULT + 1)
}

/// Adds the length of a value's JSON to `total`. Returns `None` as soon as that is over [`MAX_RESULT`].
fn add_size(mut total: usize, value: &Value) -> Option<usize> {
    match value {
        Value::String(text) if text.len() > MAX_RESULT => return None,
        Value::Array(items) if !items.is_empty() => {
            // This counts the opening bracket. A comma or the closing bracket follows each item.
            total += 1;
            for item in items {
                total = add_size(total + 1, item)?;
            }
        }
        Value::Object(fields) if !fields.is_empty() => {
            total += 1;
            for (key, value) in fields {
                total = add_size(total + key_size(key), value)?;
            }
        }
        _ => total += json_len(value),
    }
    if total <= MAX_RESULT { Some(total) } else { None }
}

/// Returns what a field takes besides its value: the key, a colon, and a comma or the closing brace.
fn key_size(key: &str) -> usize {
    json_len(&key) + 2
}

/// Cuts `value` to `room` bytes of JSON, if it is of a kind that can be cut.
fn shrink(value: &mut Value, room: usize) {
    match value {
        Value::String(text) => shrink_text(text, room),
        Value::Array(items) => shrink_array(items, room),
        Value::Object(fields) => shrink_fields(fields, room),
        _ => {}
    }
}

fn shrink_text(text: &mut String, room: usize) {
    // Escapes make JSON longer than its text, so the cut is an estimate and may have to be repeated.
    while !text.is_empty() && json_len(text) > room {
        let bytes = (text.len() * room / json_len(text)).saturating_sub(4);
        *text = if bytes < 4 { String::new() } else { text::cut(text, bytes).into_owned() };
    }
}

/// Keeps the first items that fit whole. If none does, it keeps a part of the first.
fn shrink_array(items: &mut Vec<Value>, room: usize) {
    let mut used = 2;
    let mut fitting = 0;
    for item in items.iter() {
        used += size(item) + 1;
        if used > room {
            break;
        }
        fitting += 1;
    }
    items.truncate(fitting.max(1));
    if let [only] = items.as_mut_slice() {
        shrink(only, room.saturating_sub(2));
    }
}

/// Keeps small fields whole, and cuts large ones to a share of what is left. If that is too little, the last fields go.
fn shrink_fields(fields: &mut Fields, room: usize) {
    let limit = fair_share(fields, room).max(MIN_FIELD);
    let mut used = 2;
    fields.retain(|key, value| {
        if used <= room && size(value) > limit {
            shrink(value, limit);
        }
        used += key_size(key) + size(value);
        // The last field has no comma.
        used <= room + 1
    });
}

/// Returns the bytes that each large value may have, once the keys and the smaller values have had theirs.
fn fair_share(fields: &Fields, room: usize) -> usize {
    let keys_size: usize = fields.keys().map(|key| key_size(key)).sum();
    let mut left = room.saturating_sub(2 + keys_size);
    let mut sizes: Vec<_> = fields.values().map(size).collect();
    sizes.sort_unstable();
    let mut share = left;
    for (index, bytes) in sizes.iter().enumerate() {
        share = left / (sizes.len() - index);
        if *bytes > share {
            break;
        }
        left -= bytes;
    }
    share
}

#[cfg(test)]
mod tests {
    use bmahs_protocol::fields;

    use super::*;

    #[test]
    fn any_large_result_is_cut_to_valid_json_that_keeps_its_head() {
        let wide: Fields = (0..20_000).map(|n| (format!("key-{n}"), n.into())).collect();
        let bodies = [
            fields! { "text": "\u{1}灯".repeat(100_000), "level": 7 },
            fields! { "list": vec![fields! { "a": "b".repeat(100) }; 5000], "level": 7 },
            fields! { "nested": [[{ "text": "x".repeat(500_000) }]], "wide": wide, "level": 7 },
            fields! { "level": 7 }.into_iter().chain(wide).collect(),
            fields! { "level": 7, "k".repeat(100_000): 1 },
        ];
        for body in bodies {
            let json =
                to_json(fields! { "ok": true, "action": "dump", "device": "d" }.into_iter().chain(body).collect());
            assert!(json.len() <= MAX_RESULT, "{}", json.len());
            let cut: Value = serde_json::from_str(&json).unwrap();
            assert_eq!((&cut["ok"], &cut["device"], &cut["level"]), (&true.into(), &"d".into(), &7.into()));
            assert_eq!(cut["truncated"], NOTE);
        }
    }

    #[test]
    fn a_size_is_exact_up_to_the_limit() {
        let value = serde_json::json!({ "a\n": [1, [], {}, "é\"", [null, 2.5]], "b": { "c": true } });
        assert_eq!(size(&value), json_len(&value));
        assert!(size(&serde_json::json!([{ "many": vec![0; 1 << 20] }])) > MAX_RESULT);
    }

    #[test]
    fn a_large_batch_keeps_every_outcome() {
        let result =
            |n: usize| fields! { "ok": n < 999, "action": "on", "device": "d".repeat(63), "data": "x".repeat(99) };
        let results: Vec<_> = (0..1000).map(result).collect();
        let cut: Value =
            serde_json::from_str(&to_json(fields! { "ok": false, "action": "batch", "results": results })).unwrap();
        assert_eq!((&cut["results"][998]["ok"], &cut["results"][999]["ok"]), (&true.into(), &false.into()));
    }
}
