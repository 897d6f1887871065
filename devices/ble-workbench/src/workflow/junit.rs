//! A run as a JUnit report: one test case for each step.

use std::io::Write;

use bmahs_protocol::Fields;
use serde_json::Value;
use xml::writer::{EmitterConfig, EventWriter, Result, XmlEvent};

struct Case<'a> {
    name: String,
    seconds: f64,
    /// The element that says why it did not pass, with a reason and a message.
    verdict: Option<(&'static str, &'a str, &'a str)>,
}

/// A step's id, and its round in each `repeat` around it.
pub fn label(step: &Fields) -> String {
    let rounds = step.get("round").and_then(Value::as_array).into_iter().flatten();
    let id = step.get("id").and_then(Value::as_str).unwrap_or("start");
    rounds.fold(id.to_owned(), |label, round| format!("{label}[{round}]"))
}

/// `result` is the run's. Where it has no steps it is itself the one case, so that CI never shows an empty report.
pub fn write(output: impl Write, name: &str, result: &Fields) -> Result<()> {
    let list = |key| result.get(key).and_then(Value::as_array).into_iter().flatten();
    let steps: Vec<_> = list("steps").filter_map(Value::as_object).collect();
    let verdict = Some(("skipped", "", "an earlier step failed"));
    let left = list("not_reached").filter_map(Value::as_str).map(|id| Case { name: id.into(), seconds: 0.0, verdict });
    let done = if steps.is_empty() { vec![result] } else { steps };
    let cases: Vec<_> = done.into_iter().map(case).chain(left).collect();
    let name = result.get("name").and_then(Value::as_str).unwrap_or(name);
    let count = |kind| cases.iter().filter(|case| case.verdict.is_some_and(|it| it.0 == kind)).count().to_string();
    let totals = [
        ("name", name.into()),
        ("tests", cases.len().to_string()),
        ("failures", count("failure")),
        ("errors", count("error")),
        ("skipped", count("skipped")),
        ("time", format!("{:.3}", cases.iter().map(|case| case.seconds).sum::<f64>())),
    ];
    let xml = &mut EmitterConfig::new().perform_indent(true).create_writer(output);
    open(xml, "testsuites", &[])?;
    open(xml, "testsuite", &totals)?;
    for case in &cases {
        let time = format!("{:.3}", case.seconds);
        open(xml, "testcase", &[("classname", name.into()), ("name", case.name.clone()), ("time", time)])?;
        if let Some((kind, reason, message)) = case.verdict {
            let attributes = [("message", message.into()), ("type", reason.into())];
            open(xml, kind, &attributes[..if reason.is_empty() { 1 } else { 2 }])?;
            xml.write(XmlEvent::end_element())?;
        }
        xml.write(XmlEvent::end_element())?;
    }
    xml.write(XmlEvent::end_element())?;
    xml.write(XmlEvent::end_element())
}

fn case(step: &Fields) -> Case<'_> {
    let text = |key| step.get(key).and_then(Value::as_str).unwrap_or_default();
    let kind = if text("reason") == "assertion_failed" { "failure" } else { "error" };
    // The time of a repeat is that of its steps, which are cases too.
    let milliseconds = step.get("duration_ms").and_then(Value::as_f64).filter(|_| text("action") != "repeat");
    Case {
        name: label(step),
        seconds: milliseconds.unwrap_or(0.0) / 1000.0,
        verdict: (step.get("ok") != Some(&Value::Bool(true))).then(|| (kind, text("reason"), text("message"))),
    }
}

fn open(xml: &mut EventWriter<impl Write>, name: &str, attributes: &[(&str, String)]) -> Result<()> {
    // XML has no way to write these, escaped or not.
    let is_barred = |c: char| c.is_control() || matches!(c, '\u{fffe}' | '\u{ffff}');
    let values: Vec<_> = attributes.iter().map(|(_, value)| value.replace(is_barred, "\u{fffd}")).collect();
    let element = attributes
        .iter()
        .zip(&values)
        .fold(XmlEvent::start_element(name), |it, ((key, _), value)| it.attr(*key, value));
    xml.write(element)
}
