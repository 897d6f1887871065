//! The result of a check, with no secret in it and nothing that could act on a terminal.

use std::fmt::{self, Write};

use bmahs_protocol::{Address, Dialect, text};
use serde::Serialize;

use crate::{
    examples,
    json::ReadFields,
    point::{Level, Observations, Point, PointObservations},
    probe::Probe,
    redact::{MAX_PROSE_LEN, Redactor},
    rules,
};

const MAX_LINE_LEN_IN_TEXT: usize = 300;
const MAX_TRANSCRIPT_LINES: usize = 12;

#[derive(Serialize)]
pub struct CheckReport {
    version: u8,
    /// No "must" is broken, the run was not cut short, and the device is free again.
    pub ok: bool,
    pub(crate) device: DeviceReport,
    pub interrupted: bool,
    left_held: Option<String>,
    pub(crate) rules: Vec<RuleReport>,
}

/// How a point or a rule came out. The variants are ordered from the worst to the best.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Verdict {
    /// A "must" is broken.
    Fail,
    /// A "should" is broken.
    Warn,
    /// What was observed is right, but not all was observed.
    Partial,
    Untested,
    Pass,
    NotApplicable,
}

#[derive(Default, Serialize)]
pub(crate) struct DeviceReport {
    pub id: String,
    name: Option<String>,
    control: Option<String>,
    /// The device was judged by the rules of this dialect.
    dialect: Option<&'static str>,
    occupancy: Option<&'static str>,
}

#[derive(Serialize)]
pub(crate) struct RuleReport {
    pub id: String,
    pub title: &'static str,
    verdict: Verdict,
    pub points: Vec<PointReport>,
}

#[derive(Serialize)]
pub(crate) struct PointReport {
    pub name: String,
    level: Level,
    pub verdict: Verdict,
    /// This says what the device has to do, and so how to fix it.
    pub demand: &'static str,
    /// These say what was wrong, or why the point was not tested or does not apply.
    pub reasons: Vec<String>,
    pub exchange: Vec<RedactedLine>,
    /// This is a message that is right, if the point is broken.
    #[serde(skip_serializing_if = "Option::is_none")]
    example: Option<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum RedactedLine {
    Sent(String),
    Received(String),
}

impl CheckReport {
    /// Makes the report of a check that reached its device.
    pub(crate) fn of(probe: &Probe) -> Self {
        let secrets = probe.history.lock().secrets.clone();
        let mut redactor = Redactor::new(secrets, control_addresses(probe));
        let mut rules = rule_reports(probe, "The check ended before this.", &mut redactor);
        let hello = &probe.hello;
        if hello.dialect != Dialect::V1_2 {
            // The examples would be wrong in an older dialect.
            for point in rules.iter_mut().flat_map(|rule| &mut rule.points) {
                point.example = None;
            }
        }
        let device = DeviceReport {
            id: text::brief(hello.id(), MAX_PROSE_LEN),
            name: Some(redactor.prose(&hello.identity.name)),
            control: Some(Address::from(probe.address()).to_string()),
            dialect: Some(hello.dialect.label()),
            occupancy: Some(hello.identity.occupancy.name()),
        };
        Self::new(device, rules)
    }

    /// Makes the report of a check that read no usable hello from the device that `wanted` names.
    pub(crate) fn without_hello(wanted: &str, observations: &Observations) -> Self {
        let mut redactor = Redactor::new(Vec::new(), Vec::new());
        let rules = rule_reports(observations, "No usable hello was read.", &mut redactor);
        Self::new(DeviceReport { id: text::brief(wanted, MAX_PROSE_LEN), ..DeviceReport::default() }, rules)
    }

    pub(crate) fn interrupted(self, interrupted: bool) -> Self {
        Self { ok: self.ok && !interrupted, interrupted, ..self }
    }

    pub(crate) fn left_held(self, left_held: Option<String>) -> Self {
        Self { ok: self.ok && left_held.is_none(), left_held, ..self }
    }

    /// Returns the report for a person to read. Unless `verbose` is set, only faults are shown in full.
    pub fn to_text(&self, verbose: bool) -> String {
        let mut out = String::new();
        // Writing to a string cannot fail.
        let _ = self.write(&mut out, verbose);
        out
    }

    fn new(device: DeviceReport, rules: Vec<RuleReport>) -> Self {
        let ok = rules.iter().all(|rule| rule.verdict != Verdict::Fail);
        Self { version: 1, ok, device, interrupted: false, left_held: None, rules }
    }

    fn write(&self, out: &mut String, verbose: bool) -> fmt::Result {
        out.push_str(&self.device.id);
        if let DeviceReport {
            name: Some(name), control: Some(at), dialect: Some(dialect), occupancy: Some(mode), ..
        } = &self.device
        {
            write!(out, " ({name}) at {at}, {mode}, judged as {dialect}")?;
        }
        out.push_str("\n\n");
        for rule in &self.rules {
            rule.write(out, verbose)?;
        }
        let mut counts = Vec::new();
        for verdict in Verdict::SUMMARY_ORDER {
            let count = self.rules.iter().filter(|rule| rule.verdict == verdict).count();
            if count > 0 {
                counts.push(format!("{count} {}", verdict.word().to_lowercase()));
            }
        }
        write!(out, "\n{} rules: {}.", self.rules.len(), counts.join(", "))?;
        if self.interrupted {
            out.push_str("\nThe check was interrupted.");
        }
        if let Some(warning) = &self.left_held {
            write!(out, "\n{warning}")?;
        }
        Ok(())
    }
}

impl Verdict {
    const SUMMARY_ORDER: [Self; 6] =
        [Self::Fail, Self::Warn, Self::Pass, Self::Partial, Self::Untested, Self::NotApplicable];

    fn word(self) -> &'static str {
        match self {
            Self::Fail => "FAIL",
            Self::Warn => "WARN",
            Self::Partial => "partial",
            Self::Untested => "untested",
            Self::Pass => "pass",
            Self::NotApplicable => "n/a",
        }
    }

    fn is_broken(self) -> bool {
        matches!(self, Self::Fail | Self::Warn)
    }
}

impl RuleReport {
    fn new(number: u8, title: &'static str, points: Vec<PointReport>) -> Self {
        let worst = points.iter().map(|point| point.verdict).min().unwrap_or(Verdict::Untested);
        let any_passed = points.iter().any(|point| point.verdict == Verdict::Pass);
        let verdict = if worst == Verdict::Untested && any_passed { Verdict::Partial } else { worst };
        Self { id: format!("D{number}"), title, verdict, points }
    }

    fn write(&self, out: &mut String, verbose: bool) -> fmt::Result {
        writeln!(out, "{:<4} {:<9}{}", self.id, self.verdict.word(), self.title)?;
        let applies = self.verdict != Verdict::NotApplicable;
        // Each reason for skipping is shown once, with the names of the points that have it.
        let mut skipped = Vec::<(&str, Vec<&str>)>::new();
        for point in &self.points {
            if verbose || point.verdict.is_broken() {
                point.write(out)?;
            } else if matches!(point.verdict, Verdict::Partial | Verdict::Untested) || !applies {
                for reason in &point.reasons {
                    match skipped.iter_mut().find(|(known, _)| known == reason) {
                        Some((_, names)) => names.push(&point.name),
                        None => skipped.push((reason, vec![&point.name])),
                    }
                }
            }
        }
        let is_about_whole_rule = !applies || (skipped.len() == 1 && self.verdict == Verdict::Untested);
        for (reason, names) in skipped {
            if is_about_whole_rule {
                writeln!(out, "{:14}{reason}", "")?;
            } else {
                writeln!(out, "{:14}Not tested: {}. {reason}", "", names.join(", "))?;
            }
        }
        Ok(())
    }
}

impl PointReport {
    fn new(point: &Point, observed: PointObservations, why_unjudged: &str, redactor: &mut Redactor) -> Self {
        let (verdict, reasons) = if !observed.faults.is_empty() {
            (if point.level == Level::Must { Verdict::Fail } else { Verdict::Warn }, observed.faults)
        } else if !observed.why_untested.is_empty() {
            (if observed.has_passed { Verdict::Partial } else { Verdict::Untested }, observed.why_untested)
        } else if observed.has_passed {
            (Verdict::Pass, Vec::new())
        } else if let Some(why) = observed.why_not_applicable {
            (Verdict::NotApplicable, vec![why])
        } else {
            (Verdict::Untested, vec![why_unjudged.to_owned()])
        };
        // The lines come first, since they may show the redactor a secret that a reason quotes.
        let mut exchange = Vec::new();
        for line in observed.transcript.iter().take(MAX_TRANSCRIPT_LINES) {
            let text = redactor.line(&line.text);
            exchange.push(if line.is_sent { RedactedLine::Sent(text) } else { RedactedLine::Received(text) });
        }
        let reasons = reasons.iter().map(|reason| redactor.prose(reason)).collect();
        let name = point.name.to_lowercase().replace('_', "-");
        let example = if verdict.is_broken() { examples::for_point(point) } else { None };
        Self { name, level: point.level, verdict, demand: point.demand, reasons, exchange, example }
    }

    fn write(&self, out: &mut String) -> fmt::Result {
        let level = if self.level == Level::Must { "must" } else { "should" };
        writeln!(out, "{:14}{} ({level}): {}", "", self.name, self.verdict.word())?;
        let mut row = |label: &str, text: &str| writeln!(out, "{:16}{label:<10}{text}", "");
        let is_broken = self.verdict.is_broken();
        for reason in &self.reasons {
            row(if is_broken { "seen" } else { "because" }, reason)?;
        }
        for line in &self.exchange {
            row(line.label(), &text::cut(line.text(), MAX_LINE_LEN_IN_TEXT))?;
        }
        row(if is_broken { "fix" } else { "demand" }, self.demand)?;
        match &self.example {
            Some(example) => row("example", example),
            None => Ok(()),
        }
    }
}

impl RedactedLine {
    pub fn label(&self) -> &'static str {
        match self {
            Self::Sent(_) => "sent",
            Self::Received(_) => "received",
        }
    }

    pub fn text(&self) -> &str {
        match self {
            Self::Sent(text) | Self::Received(text) => text,
        }
    }
}

/// Reports on every rule. `why_unjudged` is the reason for each point that nothing was recorded of.
fn rule_reports(observations: &Observations, why_unjudged: &str, redactor: &mut Redactor) -> Vec<RuleReport> {
    let mut reports = Vec::new();
    for (number, title) in (1..).zip(rules::TITLES) {
        let mut points = Vec::new();
        for point in rules::points().filter(|point| point.rule == number) {
            points.push(PointReport::new(point, observations.take(point), why_unjudged, redactor));
        }
        reports.push(RuleReport::new(number, title, points));
    }
    reports
}

/// Returns the control addresses that the device has named or was reached at. They are no secret.
fn control_addresses(probe: &Probe) -> Vec<Address> {
    let mut named = Vec::new();
    for message in &probe.history.lock().public_messages {
        named.push(message.fields.text("control").to_owned());
    }
    if let Some(listener) = &probe.listener {
        for datagram in listener.read(|log| log.datagrams.clone()) {
            named.push(datagram.fields.text("control").to_owned());
        }
    }
    let mut addresses: Vec<Address> = named.iter().filter_map(|text| text.parse().ok()).collect();
    addresses.push(probe.address().into());
    addresses
}
