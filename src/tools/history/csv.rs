//! A row of the export as a line of a CSV file.

use std::borrow::Cow;

use bmahs_gateway::text;
use bmahs_protocol::Fields;
use serde_json::Value;

use super::COLUMNS;

/// A spreadsheet takes a cell that begins with one of these for a formula. Some accept the wide forms too.
const FORMULA_STARTS: [char; 8] = ['=', '+', '-', '@', '＝', '＋', '－', '＠'];

pub(crate) fn csv_line(row: &Fields) -> String {
    COLUMNS.map(|column| row.get(column).map(csv_cell).unwrap_or_default()).join(",")
}

fn csv_cell(value: &Value) -> String {
    let text = match value {
        Value::Null => return String::new(),
        Value::Bool(_) | Value::Number(_) => return value.to_string(),
        Value::String(text) => Cow::Borrowed(text.as_str()),
        Value::Array(_) | Value::Object(_) => Cow::Owned(value.to_string()),
    };
    // A spreadsheet may be set to split at semicolons, and would then find the start of a cell after each.
    let mut safe = String::new();
    for part in text::plain(&text).split_inclusive(';') {
        if part.trim_start_matches(|c: char| c.is_whitespace() || c == '"').starts_with(FORMULA_STARTS) {
            safe.push('\'');
        }
        safe.push_str(part);
    }
    if safe.contains([',', '"', ';']) { format!("\"{}\"", safe.replace('"', "\"\"")) } else { safe }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn promise_9_a_devices_text_is_no_formula_and_stays_in_its_cell() {
        let cases = [
            (json!(-4.5), "-4.5"),
            (json!("open"), "open"),
            (json!("=1+1"), "'=1+1"),
            (json!("  @SUM(A1)"), "'  @SUM(A1)"),
            (json!("-2"), "'-2"),
            (json!("a;=1"), "\"a;'=1\""),
            (json!("a,\"b\""), "\"a,\"\"b\"\"\""),
            (json!({"level": 1}), "\"{\"\"level\"\":1}\""),
        ];
        for (value, expected) in cases {
            assert_eq!(csv_cell(&value), expected);
        }
        assert!(!csv_cell(&json!("a\r\n=1\t=2\u{1b}[2J")).contains(char::is_control));
    }
}
