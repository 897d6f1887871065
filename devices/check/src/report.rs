//! The result of a check, with no secret in it and nothing that could act on a terminal.

use std::fmt::{self, Write};

use bmahs_protocol::{
    Address, Fields, Hello,
    secrets::{HIDDEN, Secrets},
    text,
};
use serde::Serialize;
use serde_json::Value;

use crate::{
    point::{Entry, Ledger, Level, Point, Said},
    probe::{History, Probe},
    rules,
    shape::Read,
};

const MAX_NOTE: usize = 600;
const MAX_LINE: usize = 2000;
const MAX_LINE_IN_TEXT: usize = 300;
const MAX_EXCHANGE: usize = 12;

#[derive(Serialize)]
pub struct Report {
    version: u8,
    /// No "must" is broken, the run was not cut short, and the device is free again.
    pub ok: bool,
    pub(crate) device: Device,
    pub interrupted: bool,
    left_held: Option<String>,
    pub(crate) rules: Vec<Rule>,
}

/// From the worst to the best.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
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

/// What is known of a device that said hello.
pub(crate) struct Subject<'a> {
    pub hello: &'a Hello,
    pub control: Address,
    /// The control addresses that it names, which are no secret.
    pub controls: Vec<Address>,
    pub secrets: Vec<String>,
}

#[derive(Default, Serialize)]
pub(crate) struct Device {
    pub id: String,
    name: Option<String>,
    control: Option<String>,
    /// The one by whose rules it was judged.
    dialect: Option<&'static str>,
    occupancy: Option<&'static str>,
}

#[derive(Serialize)]
pub(crate) struct Rule {
    pub id: String,
    pub title: &'static str,
    verdict: Verdict,
    pub points: Vec<Finding>,
}

#[derive(Serialize)]
pub(crate) struct Finding {
    pub name: String,
    level: Level,
    pub verdict: Verdict,
    /// What the device has to do, and so how to fix it.
    pub demand: &'static str,
    /// What was wrong, or why it was not tested or does not apply.
    pub reasons: Vec<String>,
    pub exchange: Vec<Line>,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Line {
    Sent(String),
    Received(String),
}

struct Censor {
    /// The longest first, since one may begin with another.
    known: Vec<String>,
    secrets: Secrets,
}

impl Report {
    /// Makes the report of a check that reached its device.
    pub(crate) fn of(probe: Probe) -> Self {
        let History { peer, secrets, shown, .. } = probe.history.into_inner();
        let mut controls: Vec<_> = shown.iter().filter_map(|shown| shown.fields.text("control").parse().ok()).collect();
        if let Some(air) = &probe.air {
            air.read(|log| controls.extend(log.heard.iter().filter_map(|h| h.fields.text("control").parse().ok())));
        }
        let subject = Subject { hello: &probe.hello, control: peer.into(), controls, secrets };
        Self::new(probe.hello.id(), probe.ledger, Some(subject))
    }

    pub(crate) fn new(id: &str, ledger: Ledger, subject: Option<Subject>) -> Self {
        let mut censor = Censor::new(subject.as_ref());
        let unreached = if subject.is_some() { "The check ended before this." } else { "No usable hello was read." };
        let rule = |(number, title)| {
            let points = rules::points().filter(|point| point.rule == number);
            let points: Vec<_> = points.map(|p| Finding::new(p, ledger.take(p), unreached, &mut censor)).collect();
            let verdict = match points.iter().map(|point| point.verdict).min().unwrap_or(Verdict::Untested) {
                Verdict::Untested if points.iter().any(|point| point.verdict == Verdict::Pass) => Verdict::Partial,
                worst => worst,
            };
            Rule { id: format!("D{number}"), title, verdict, points }
        };
        let rules: Vec<_> = (1..).zip(rules::TITLES).map(rule).collect();
        let hello = subject.as_ref().map(|subject| subject.hello);
        let device = Device {
            id: text::brief(id, MAX_NOTE),
            name: hello.map(|hello| censor.prose(&hello.identity.name)),
            control: subject.as_ref().map(|subject| subject.control.to_string()),
            dialect: hello.map(|hello| hello.dialect.label()),
            occupancy: hello.map(|hello| hello.identity.occupancy.name()),
        };
        let ok = rules.iter().all(|rule| rule.verdict != Verdict::Fail);
        Self { version: 1, ok, device, interrupted: false, left_held: None, rules }
    }

    pub(crate) fn interrupted(self, interrupted: bool) -> Self {
        Self { ok: self.ok && !interrupted, interrupted, ..self }
    }

    pub(crate) fn left_held(self, left_held: Option<String>) -> Self {
        Self { ok: self.ok && left_held.is_none(), left_held, ..self }
    }

    /// For a person. Unless `verbose`, only faults are shown in full.
    pub fn to_text(&self, verbose: bool) -> String {
        let mut out = self.device.id.clone();
        if let Device { name: Some(name), control: Some(at), dialect: Some(dialect), occupancy: Some(mode), .. } =
            &self.device
        {
            let _ = write!(out, " ({name}) at {at}, {mode}, judged as {dialect}");
        }
        out.push_str("\n\n");
        self.rules.iter().for_each(|rule| _ = rule.write(&mut out, verbose));
        let count = |verdict| {
            let count = self.rules.iter().filter(|rule| rule.verdict == verdict).count();
            (count > 0).then(|| format!("{count} {}", Verdict::word(verdict).to_lowercase()))
        };
        use Verdict::*;
        let counts: Vec<_> =
            [Fail, Warn, Pass, Partial, Untested, NotApplicable].into_iter().filter_map(count).collect();
        let _ = write!(out, "\n{} rules: {}.", self.rules.len(), counts.join(", "));
        let notes = self.interrupted.then_some("The check was interrupted.").into_iter();
        notes.chain(self.left_held.as_deref()).fold(out, |out, note| out + "\n" + note)
    }
}

impl Verdict {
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
}

impl Rule {
    fn write(&self, out: &mut String, verbose: bool) -> fmt::Result {
        writeln!(out, "{:<4} {:<9}{}", self.id, self.verdict.word(), self.title)?;
        let mut excuses = Vec::<(&str, Vec<&str>)>::new();
        for point in &self.points {
            if verbose || point.verdict <= Verdict::Warn {
                point.write(out)?;
            } else if point.verdict <= Verdict::Untested || self.verdict == Verdict::NotApplicable {
                for reason in &point.reasons {
                    match excuses.iter_mut().find(|(known, _)| known == reason) {
                        Some((_, names)) => names.push(&point.name),
                        None => excuses.push((reason, vec![&point.name])),
                    }
                }
            }
        }
        let is_whole = excuses.len() == 1 && matches!(self.verdict, Verdict::NotApplicable | Verdict::Untested);
        excuses.into_iter().try_for_each(|(reason, names)| match is_whole || self.verdict == Verdict::NotApplicable {
            true => writeln!(out, "{:14}{reason}", ""),
            false => writeln!(out, "{:14}Not tested: {}. {reason}", "", names.join(", ")),
        })
    }
}

impl Finding {
    fn new(point: &Point, entry: Entry, unreached: &str, censor: &mut Censor) -> Self {
        let (verdict, reasons) = match entry.exemption {
            _ if !entry.faults.is_empty() && point.level == Level::Must => (Verdict::Fail, entry.faults),
            _ if !entry.faults.is_empty() => (Verdict::Warn, entry.faults),
            _ if !entry.gaps.is_empty() && entry.has_held => (Verdict::Partial, entry.gaps),
            _ if !entry.gaps.is_empty() => (Verdict::Untested, entry.gaps),
            _ if entry.has_held => (Verdict::Pass, Vec::new()),
            Some(why) => (Verdict::NotApplicable, vec![why]),
            None => (Verdict::Untested, vec![unreached.to_owned()]),
        };
        // The lines first, since they may show the censor a secret that a reason quotes.
        let exchange = entry.evidence.iter().take(MAX_EXCHANGE).map(|said| censor.line(said)).collect();
        let reasons = reasons.iter().map(|reason| censor.prose(reason)).collect();
        let name = point.name.to_lowercase().replace('_', "-");
        Self { name, level: point.level, verdict, demand: point.demand, reasons, exchange }
    }

    fn write(&self, out: &mut String) -> fmt::Result {
        let level = if self.level == Level::Must { "must" } else { "should" };
        writeln!(out, "{:14}{} ({level}): {}", "", self.name, self.verdict.word())?;
        let mut row = |label: &str, text: &str| writeln!(out, "{:16}{label:<10}{text}", "");
        let is_broken = self.verdict <= Verdict::Warn;
        self.reasons.iter().try_for_each(|reason| row(if is_broken { "seen" } else { "because" }, reason))?;
        for (label, line) in self.exchange.iter().map(Line::parts) {
            row(label, &text::cut(line, MAX_LINE_IN_TEXT))?;
        }
        row(if is_broken { "fix" } else { "demand" }, self.demand)
    }
}

impl Line {
    pub fn parts(&self) -> (&'static str, &str) {
        match self {
            Self::Sent(text) => ("sent", text),
            Self::Received(text) => ("received", text),
        }
    }
}

impl Censor {
    fn new(subject: Option<&Subject>) -> Self {
        let mut known = subject.map(|subject| subject.secrets.clone()).unwrap_or_default();
        // Hiding a shorter one everywhere would shred the text. It is still hidden under its name.
        known.retain(|secret| secret.len() >= 4);
        known.sort_by(|a, b| b.len().cmp(&a.len()).then(a.cmp(b)));
        known.dedup();
        let public = subject.into_iter().flat_map(|subject| subject.controls.iter().chain([&subject.control]));
        Self { known, secrets: Secrets::default().except(public.cloned()) }
    }

    fn prose(&self, prose: &str) -> String {
        text::brief(&self.hide(prose.to_owned()), MAX_NOTE)
    }

    fn line(&mut self, said: &Said) -> Line {
        let safe = match serde_json::from_str::<Fields>(said.text.trim_start_matches('\u{feff}')) {
            Ok(mut fields) => {
                // Written afresh, so that no escape disguises a secret.
                self.secrets.hide(&mut fields);
                Value::from(fields).to_string()
            }
            // In a garbled line there is no telling where a token ends.
            Err(_) => match said.text.to_ascii_lowercase().find("token") {
                Some(start) => format!("{}token{HIDDEN}", &said.text[..start]),
                None => said.text.to_string(),
            },
        };
        let safe = text::brief(&self.hide(safe), MAX_LINE);
        if said.is_ours { Line::Sent(safe) } else { Line::Received(safe) }
    }

    fn hide(&self, mut text: String) -> String {
        self.secrets.hide_in_text(&mut text);
        self.known.iter().fold(text, |text, secret| text.replace(secret, HIDDEN))
    }
}
