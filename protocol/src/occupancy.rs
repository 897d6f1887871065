//! The public side of occupancy: a device's mode, and who holds it.

use serde_json::Value;

use crate::{
    Dialect, Fields,
    json::{Lenient, put},
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Occupancy {
    /// Every control runs, and its sender becomes the holder.
    LastWins,
    /// One agent at a time holds a token. A device that does not say is taken to be this.
    #[default]
    Exclusive,
}

impl Occupancy {
    pub fn name(self) -> &'static str {
        match self {
            Self::LastWins => "last-wins",
            Self::Exclusive => "exclusive",
        }
    }

    pub(crate) fn read(message: &Fields) -> Option<Self> {
        let in_security = message.object(&["security", "sec"]).and_then(|security| security.text(&["occupancy"]));
        let name = in_security.or_else(|| message.text(&["occupancy"]))?;
        Some(if name.eq_ignore_ascii_case("last-wins") { Self::LastWins } else { Self::Exclusive })
    }
}

/// The part of a device's state that the protocol defines.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Status {
    /// The state, in the words of the device's dialect.
    pub state: String,
    pub busy: bool,
    pub holder: Option<String>,
    /// When the lease ends, in Unix seconds on the device's clock. For an indefinite lease it is 0.
    pub until: Option<u64>,
}

/// The latest change of holder, which announces carry as `event`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Transition {
    #[default]
    Online,
    Occupy,
    Release,
}

impl Status {
    /// Reads an announce, a hello or a common method's result. Other results reuse these names for other things.
    pub fn read(message: &Fields) -> Self {
        let state = message.string(&["state"]);
        Self {
            busy: message.flag("busy") || state == "managed",
            holder: message.text(&["holder"]).map(str::to_owned),
            until: message.number(&["until"]).map(|until| until as u64),
            state,
        }
    }

    pub fn is_online(&self) -> bool {
        self.state != "offline"
    }

    pub fn write(&self, message: &mut Fields) {
        put(message, "state", &*self.state);
        message.insert("busy".into(), Value::Bool(self.busy));
        put(message, "holder", self.holder.as_deref());
        put(message, "until", self.until);
    }
}

impl Transition {
    pub fn name(self, dialect: Dialect) -> &'static str {
        let is_before_1_1 = dialect < Dialect::V1_1;
        match self {
            Self::Online if is_before_1_1 => "register",
            Self::Online => "online",
            Self::Occupy if is_before_1_1 => "manage",
            Self::Occupy => "occupy",
            Self::Release => "release",
        }
    }
}
