//! The report as JUnit XML: a suite for each rule, and a case for each point.

use std::io;

use quick_xml::{
    Writer,
    events::{BytesDecl, BytesText, Event},
};

use super::report::{Finding, Report, Rule, Verdict};

impl Report {
    /// JUnit has no warnings, so a broken "should" is a skipped case that says so.
    pub fn to_junit(&self) -> io::Result<String> {
        let mut xml = Writer::new_with_indent(Vec::new(), ' ', 2);
        xml.write_event(Event::Decl(BytesDecl::new("1.0", Some("UTF-8"), None)))?;
        let suites = xml.create_element("testsuites").with_attribute(("name", &*self.device.id));
        suites.write_inner_content(|xml| self.rules.iter().try_for_each(|rule| suite(xml, &self.device.id, rule)))?;
        // The only two characters that plain text may hold and XML may not.
        Ok(String::from_utf8_lossy(&xml.into_inner()).replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}") + "\n")
    }
}

fn suite(xml: &mut Writer<Vec<u8>>, device: &str, rule: &Rule) -> io::Result<()> {
    let count = |verdict| rule.points.iter().filter(|point| point.verdict == verdict).count();
    let (tests, failures) = (rule.points.len(), count(Verdict::Fail));
    let attributes = [
        ("name", format!("{} {}", rule.id, rule.title)),
        ("tests", tests.to_string()),
        ("failures", failures.to_string()),
        ("errors", 0.to_string()),
        ("skipped", (tests - failures - count(Verdict::Pass)).to_string()),
    ];
    let class = format!("{device}.{}", rule.id);
    let suite = xml.create_element("testsuite").with_attributes(attributes.iter().map(|(key, text)| (*key, &**text)));
    suite.write_inner_content(|xml| rule.points.iter().try_for_each(|point| case(xml, &class, point))).map(drop)
}

fn case(xml: &mut Writer<Vec<u8>>, class: &str, point: &Finding) -> io::Result<()> {
    let reasons = point.reasons.join(" ");
    let outcome = match point.verdict {
        Verdict::Pass => None,
        Verdict::Fail => Some(("failure", reasons)),
        Verdict::Warn => Some(("skipped", format!("A \"should\" is broken. {reasons}"))),
        Verdict::Partial | Verdict::Untested => Some(("skipped", format!("Not tested. {reasons}"))),
        Verdict::NotApplicable => Some(("skipped", format!("Not applicable. {reasons}"))),
    };
    let lines = point.exchange.iter().map(|line| line.parts()).map(|(label, text)| format!("\n{label}: {text}"));
    let details = lines.fold(point.demand.to_owned(), |details, line| details + &line);
    let case = xml.create_element("testcase").with_attributes([("classname", class), ("name", &point.name)]);
    case.write_inner_content(|xml| {
        let element = match &outcome {
            Some((name, message)) => xml.create_element(*name).with_attribute(("message", &**message)),
            None => xml.create_element("system-out"),
        };
        element.write_text_content(BytesText::new(&details)).map(drop)
    })
    .map(drop)
}
