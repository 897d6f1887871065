//! The generations of the protocol, and the shapes of their messages.

use std::str::FromStr;

use crate::Malformed;

/// A generation of the protocol.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Dialect {
    /// This is 1.0 with short keys, such as `ops`, `svc` and `desc`.
    Legacy,
    /// Messages are flat, and every device is exclusive. The states are `registered` and `managed`.
    V1_0,
    /// Messages are flat, and a device chooses its occupancy.
    V1_1,
    /// Messages are JSON-RPC.
    #[default]
    V1_2,
}

/// The shape of control messages. A client takes it from the hello's shape, since labels have been reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Envelope {
    Flat,
    JsonRpc,
}

impl Dialect {
    pub const ALL: [Self; 4] = [Self::Legacy, Self::V1_0, Self::V1_1, Self::V1_2];

    pub fn label(self) -> &'static str {
        match self {
            Self::Legacy => "bmahs/1",
            Self::V1_0 => "bmahs/1.0",
            Self::V1_1 => "bmahs/1.1",
            Self::V1_2 => "bmahs/1.2",
        }
    }

    pub fn envelope(self) -> Envelope {
        if self == Self::V1_2 { Envelope::JsonRpc } else { Envelope::Flat }
    }

    /// Returns true if a label is of major version 1, with any minor, or names no version.
    pub(crate) fn understands(label: &str) -> bool {
        let Some(rest) = label.strip_prefix("bmahs") else { return false };
        match rest.strip_prefix('/') {
            Some(version) => version.split('.').next() == Some("1"),
            None => true,
        }
    }

    /// Returns the key as this dialect spells it.
    pub(crate) fn key(self, long: &'static str, short: &'static str) -> &'static str {
        if self == Self::Legacy { short } else { long }
    }
}

impl FromStr for Dialect {
    type Err = Malformed;

    fn from_str(text: &str) -> Result<Self, Malformed> {
        match text.to_ascii_lowercase().trim_start_matches("bmahs/") {
            "legacy" | "1" => Ok(Self::Legacy),
            "1.0" => Ok(Self::V1_0),
            "1.1" => Ok(Self::V1_1),
            "1.2" => Ok(Self::V1_2),
            _ => Err(Malformed::new("the dialects are legacy (bmahs/1), bmahs/1.0, bmahs/1.1 and bmahs/1.2")),
        }
    }
}
