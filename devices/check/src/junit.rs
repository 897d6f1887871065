//! Writes the report as JUnit XML, with a suite for each rule and a case for each point.

use std::io::{self, Write};

use bmahs_junit::{Case, Fault, Kind, Suite};

use crate::report::{CheckReport, PointReport, Verdict};

impl CheckReport {
    /// Writes the report as JUnit XML. JUnit has no warnings, so a broken "should" is a skipped case that says so.
    pub fn write_junit(&self, output: impl Write) -> io::Result<()> {
        let mut suites = Vec::new();
        for rule in &self.rules {
            let class = format!("{}.{}", self.device.id, rule.id);
            let cases = rule.points.iter().map(|point| case(&class, point)).collect();
            suites.push(Suite { name: format!("{} {}", rule.id, rule.title), cases });
        }
        bmahs_junit::Report { name: Some(self.device.id.clone()), suites }.write(output)
    }
}

fn case(class: &str, point: &PointReport) -> Case {
    let reasons = point.reasons.join(" ");
    let fault = |kind, message| Some(Fault { kind, message, reason: None });
    let fault = match point.verdict {
        Verdict::Pass => None,
        Verdict::Fail => fault(Kind::Failure, reasons),
        Verdict::Warn => fault(Kind::Skipped, format!("A \"should\" is broken. {reasons}")),
        Verdict::Partial | Verdict::Untested => fault(Kind::Skipped, format!("Not tested. {reasons}")),
        Verdict::NotApplicable => fault(Kind::Skipped, format!("Not applicable. {reasons}")),
    };
    let mut details = point.demand.to_owned();
    for line in &point.exchange {
        details += &format!("\n{}: {}", line.label(), line.text());
    }
    Case { class: class.into(), name: point.name.clone(), seconds: None, fault, details: Some(details) }
}
