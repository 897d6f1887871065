//! Changes values in the text of a JSON or TOML file, and keeps the rest of that text.

use bmahs_protocol::Fields;
use jsonc_parser::{
    ParseOptions,
    cst::{CstInputValue, CstObject, CstRootNode},
};
use serde::Serialize;
use serde_json::Value;
use toml_edit::{DocumentMut, InlineTable, Item, Table, TableLike, ser::ValueSerializer};

const BYTE_ORDER_MARK: &str = "\u{feff}";
/// Editors allow comments and trailing commas in their JSON, and nothing else that JSON lacks.
const JSON_WITH_COMMENTS: ParseOptions = ParseOptions {
    allow_comments: true,
    allow_trailing_commas: true,
    allow_loose_object_property_names: false,
    allow_missing_commas: false,
    allow_single_quoted_strings: false,
    allow_hexadecimal_numbers: false,
    allow_unary_plus_numbers: false,
    allow_bare_decimal_point_numbers: false,
    allow_non_finite_numbers: false,
    allow_extended_string_escapes: false,
};

#[derive(Clone, Copy)]
pub enum Syntax {
    Json,
    Toml,
}

impl Syntax {
    /// Returns what the text says. A blank file says nothing.
    pub fn read(self, text: &str) -> Result<Fields, String> {
        let text = text.trim_start_matches(BYTE_ORDER_MARK);
        match self {
            Self::Json => match parse_json(text)?.to_serde_value() {
                Some(Value::Object(fields)) => Ok(fields),
                Some(_) => Err("it holds no JSON object".into()),
                None => Ok(Fields::new()),
            },
            Self::Toml => toml::from_str(text).map_err(|error| not_toml(text, error.message(), error.span())),
        }
    }

    /// Returns `text` with the fewest changes that make it say `wanted`.
    pub fn rewrite(self, text: &str, wanted: &Fields) -> Result<String, String> {
        let body = text.trim_start_matches(BYTE_ORDER_MARK);
        let mark = &text[..text.len() - body.len()];
        let old = self.read(body)?;
        let has_crlf = body.contains("\r\n");
        let body = body.replace("\r\n", "\n");
        let mut edited = match self {
            Self::Json => {
                let root = parse_json(&body)?;
                update_json(&root.object_value_or_set(), &old, wanted);
                root.to_string()
            }
            Self::Toml => {
                let parsed = body.parse::<DocumentMut>();
                let mut document = parsed.map_err(|error| not_toml(&body, error.message(), error.span()))?;
                update_toml(document.as_table_mut(), false, &old, wanted)?;
                document.to_string()
            }
        };
        if has_crlf {
            edited = edited.replace('\n', "\r\n");
        }
        // Of a key that is there twice we change the first, and a client reads the last.
        if self.read(&edited)? != *wanted {
            return Err("the entry cannot be merged into it; look for a key that it has twice".into());
        }
        Ok(format!("{mark}{edited}"))
    }
}

fn parse_json(text: &str) -> Result<CstRootNode, String> {
    CstRootNode::parse(text, &JSON_WITH_COMMENTS).map_err(|error| format!("it is not valid JSON: {error}"))
}

/// Describes a mistake without quoting its line, which may hold a secret.
fn not_toml(text: &str, message: &str, span: Option<std::ops::Range<usize>>) -> String {
    let start = span.unwrap_or_default().start;
    let line = 1 + text.bytes().take(start).filter(|byte| *byte == b'\n').count();
    format!("it is not valid TOML: {message} on line {line}")
}

fn update_json(object: &CstObject, old: &Fields, new: &Fields) {
    for key in old.keys() {
        if !new.contains_key(key)
            && let Some(property) = object.get(key)
        {
            property.remove();
        }
    }
    for (key, value) in new {
        let Some(property) = object.get(key) else {
            object.append(key, to_json_input(value));
            continue;
        };
        match (old.get(key), value) {
            (Some(old), _) if old == value => {}
            (Some(Value::Object(old)), Value::Object(new)) => update_json(&property.object_value_or_set(), old, new),
            _ => property.set_value(to_json_input(value)),
        }
    }
}

fn to_json_input(value: &Value) -> CstInputValue {
    match value {
        Value::Null => CstInputValue::Null,
        Value::Bool(flag) => CstInputValue::Bool(*flag),
        Value::Number(number) => CstInputValue::Number(number.to_string()),
        Value::String(text) => CstInputValue::String(text.clone()),
        Value::Array(items) => CstInputValue::Array(items.iter().map(to_json_input).collect()),
        Value::Object(fields) => {
            CstInputValue::Object(fields.iter().map(|(key, value)| (key.clone(), to_json_input(value))).collect())
        }
    }
}

fn update_toml(table: &mut dyn TableLike, is_inline: bool, old: &Fields, new: &Fields) -> Result<(), String> {
    for key in old.keys() {
        if !new.contains_key(key) {
            table.remove(key);
        }
    }
    for (key, value) in new {
        if old.get(key) == Some(value) {
            continue;
        }
        let item = table.entry(key).or_insert(Item::None);
        if let Value::Object(new) = value {
            if !item.is_table_like() {
                *item = empty_toml_table(is_inline);
            }
            let is_inline = item.is_inline_table();
            let old = old.get(key).and_then(Value::as_object).cloned().unwrap_or_default();
            update_toml(item.as_table_like_mut().expect("it was just made a table"), is_inline, &old, new)?;
        } else {
            let mut value = value.serialize(ValueSerializer::new()).map_err(|error| error.to_string())?;
            // A comment at the end of the line belongs to the value.
            if let Some(previous) = item.as_value() {
                *value.decor_mut() = previous.decor().clone();
            }
            *item = value.into();
        }
    }
    Ok(())
}

fn empty_toml_table(is_inline: bool) -> Item {
    if is_inline {
        return InlineTable::new().into();
    }
    let mut table = Table::new();
    // A table that holds only tables needs no heading.
    table.set_implicit(true);
    table.into()
}
