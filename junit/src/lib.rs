//! Writes a report as JUnit XML, which CI servers show. It is well-formed whatever text it is given.

use std::io::{self, Write};

use quick_xml::{
    Writer,
    events::{BytesDecl, BytesEnd, BytesStart, BytesText, Event},
};

pub struct Report {
    pub name: Option<String>,
    pub suites: Vec<Suite>,
}

pub struct Suite {
    pub name: String,
    pub cases: Vec<Case>,
}

pub struct Case {
    /// CI servers group cases by this.
    pub class: String,
    pub name: String,
    /// How long it took, if that was measured.
    pub seconds: Option<f64>,
    /// Why it did not pass. A case without one passed.
    pub fault: Option<Fault>,
    /// Lines for a person to read.
    pub details: Option<String>,
}

pub struct Fault {
    pub kind: Kind,
    pub message: String,
    /// A word for the cause, which JUnit calls its type.
    pub reason: Option<String>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// The case ran, and found something wrong.
    Failure,
    /// The case could not run to its end.
    Error,
    Skipped,
}

impl Report {
    pub fn write(&self, output: impl Write) -> io::Result<()> {
        let mut xml = Writer::new_with_indent(output, ' ', 2);
        xml.write_event(Event::Decl(BytesDecl::new("1.0", Some("UTF-8"), None)))?;
        let mut element = BytesStart::new("testsuites");
        if let Some(name) = &self.name {
            set(&mut element, "name", name);
        }
        xml.write_event(Event::Start(element))?;
        for suite in &self.suites {
            suite.write(&mut xml)?;
        }
        xml.write_event(Event::End(BytesEnd::new("testsuites")))?;
        xml.into_inner().write_all(b"\n")
    }
}

impl Suite {
    fn write(&self, xml: &mut Writer<impl Write>) -> io::Result<()> {
        let mut element = BytesStart::new("testsuite");
        set(&mut element, "name", &self.name);
        set(&mut element, "tests", &self.cases.len().to_string());
        for (key, kind) in [("failures", Kind::Failure), ("errors", Kind::Error), ("skipped", Kind::Skipped)] {
            let faults = self.cases.iter().filter_map(|case| case.fault.as_ref());
            let count = faults.filter(|fault| fault.kind == kind).count();
            set(&mut element, key, &count.to_string());
        }
        let times: Vec<f64> = self.cases.iter().filter_map(|case| case.seconds).collect();
        if !times.is_empty() {
            set(&mut element, "time", &format!("{:.3}", times.iter().sum::<f64>()));
        }
        xml.write_event(Event::Start(element))?;
        for case in &self.cases {
            case.write(xml)?;
        }
        xml.write_event(Event::End(BytesEnd::new("testsuite")))
    }
}

impl Case {
    fn write(&self, xml: &mut Writer<impl Write>) -> io::Result<()> {
        let mut element = BytesStart::new("testcase");
        set(&mut element, "classname", &self.class);
        set(&mut element, "name", &self.name);
        if let Some(seconds) = self.seconds {
            set(&mut element, "time", &format!("{seconds:.3}"));
        }
        let inner = match (&self.fault, &self.details) {
            (Some(fault), _) => fault.element(),
            (None, Some(_)) => BytesStart::new("system-out"),
            (None, None) => return xml.write_event(Event::Empty(element)),
        };
        xml.write_event(Event::Start(element))?;
        if let Some(details) = &self.details {
            let lines: Vec<String> = details.split('\n').map(writable).collect();
            xml.write_event(Event::Start(inner.borrow()))?;
            xml.write_event(Event::Text(BytesText::new(&lines.join("\n"))))?;
            xml.write_event(Event::End(inner.to_end()))?;
        } else {
            xml.write_event(Event::Empty(inner))?;
        }
        xml.write_event(Event::End(BytesEnd::new("testcase")))
    }
}

impl Fault {
    fn element(&self) -> BytesStart<'static> {
        let mut element = BytesStart::new(match self.kind {
            Kind::Failure => "failure",
            Kind::Error => "error",
            Kind::Skipped => "skipped",
        });
        set(&mut element, "message", &self.message);
        if let Some(reason) = &self.reason {
            set(&mut element, "type", reason);
        }
        element
    }
}

fn set(element: &mut BytesStart, key: &str, value: &str) {
    element.push_attribute((key, writable(value).as_str()));
}

/// Replaces control characters, and the two others that XML has no way to write, escaped or not.
fn writable(line: &str) -> String {
    line.replace(|c: char| c.is_control() || matches!(c, '\u{fffe}' | '\u{ffff}'), "\u{fffd}")
}

#[cfg(test)]
mod tests {
    use xml::{EventReader, reader::XmlEvent};

    use super::*;

    #[test]
    fn another_parser_reads_back_any_text() {
        let odd = "<a b=\"c\">&']]>\u{7}\u{ffff}";
        let fault = Fault { kind: Kind::Failure, message: odd.into(), reason: None };
        let details = Some(format!("{odd}\nsecond line"));
        let case = Case { class: "class".into(), name: "case".into(), seconds: None, fault: Some(fault), details };
        let report = Report { name: None, suites: vec![Suite { name: "suite".into(), cases: vec![case] }] };
        let mut written = Vec::new();
        report.write(&mut written).unwrap();

        let mut texts = Vec::new();
        for event in EventReader::new(&*written) {
            match event.unwrap() {
                XmlEvent::StartElement { name, attributes, .. } if name.local_name == "failure" => {
                    texts.push(attributes[0].value.clone());
                }
                XmlEvent::Characters(text) => texts.push(text),
                _ => {}
            }
        }
        let expected = "<a b=\"c\">&']]>\u{fffd}\u{fffd}";
        assert_eq!(texts, [expected.to_owned(), format!("{expected}\nsecond line")]);
    }
}
