//! What the doctor says, as text and as JSON.

use std::fmt::{self, Display};

use bmahs_gateway::text;
use serde::Serialize;

use super::remedy::{Cause, Os};

#[derive(Serialize)]
pub struct DoctorReport {
    pub ok: bool,
    version: &'static str,
    platform: String,
    findings: Vec<Finding>,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    topic: Topic,
    status: Severity,
    message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    cause: Option<Cause>,
    #[serde(skip_serializing_if = "Option::is_none")]
    remedy: Option<&'static str>,
}

/// A section of the report. The variants are in the report's order, where a cause comes before its effects.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Topic {
    Settings,
    State,
    Gateway,
    Interfaces,
    Multicast,
    Mdns,
    Static,
    #[cfg(feature = "ble")]
    Bluetooth,
    Devices,
    Rules,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Ok,
    /// Something is unusual, but it may be meant or may not matter.
    Note,
    Problem,
}

impl DoctorReport {
    pub fn new(mut findings: Vec<Finding>) -> Self {
        findings.sort_by_key(|finding| finding.topic);
        Self {
            ok: findings.iter().all(|finding| finding.status != Severity::Problem),
            version: env!("CARGO_PKG_VERSION"),
            platform: format!("{}-{}", std::env::consts::OS, std::env::consts::ARCH),
            findings,
        }
    }
}

impl Topic {
    pub fn ok(self, message: impl Display) -> Finding {
        let message = text::brief(&message.to_string(), 1000);
        Finding { topic: self, status: Severity::Ok, message, cause: None, remedy: None }
    }

    pub fn note(self, cause: Cause, message: impl Display) -> Finding {
        self.with_severity(Severity::Note, cause, message)
    }

    pub fn problem(self, cause: Cause, message: impl Display) -> Finding {
        self.with_severity(Severity::Problem, cause, message)
    }

    pub fn with_severity(self, status: Severity, cause: Cause, message: impl Display) -> Finding {
        Finding { status, cause: Some(cause), remedy: Some(cause.remedy(Os::CURRENT)), ..self.ok(message) }
    }
}

/// The report is not a table, because that would break the commands in a remedy across lines.
impl Display for DoctorReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "bmahs-mcp {} on {}", self.version, self.platform)?;
        for topic in self.findings.chunk_by(|a, b| a.topic == b.topic) {
            writeln!(f, "\n{}", topic[0].topic.heading())?;
            // Findings in a row that have one cause share its remedy.
            for alike in topic.chunk_by(|a, b| a.cause == b.cause) {
                for Finding { status, message, .. } in alike {
                    writeln!(f, "  {:<8} {message}", status.label())?;
                }
                if let Some(remedy) = alike[0].remedy {
                    writeln!(f, "{:>10} {remedy}", "->")?;
                }
            }
        }
        match self.findings.iter().filter(|finding| finding.status == Severity::Problem).count() {
            0 => write!(f, "\nNo problem was found."),
            1 => write!(f, "\n1 problem."),
            count => write!(f, "\n{count} problems. Begin with the first, which may cause the others."),
        }
    }
}

impl Topic {
    fn heading(self) -> &'static str {
        match self {
            Self::Settings => "Settings",
            Self::State => "State",
            Self::Gateway => "Shared gateway",
            Self::Interfaces => "Interfaces",
            Self::Multicast => "Multicast",
            Self::Mdns => "mDNS",
            Self::Static => "Static devices",
            #[cfg(feature = "ble")]
            Self::Bluetooth => "Bluetooth",
            Self::Devices => "Devices",
            Self::Rules => "Rules",
        }
    }
}

impl Severity {
    fn label(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Note => "note",
            Self::Problem => "PROBLEM",
        }
    }
}
