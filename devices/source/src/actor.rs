//! Who makes a call, in terms that a person knows.

use serde::{Deserialize, Serialize};

/// Who makes a call. Only `client_name` is the caller's own word.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Actor {
    /// Devices and the audit trail know the caller by this. A session fills it in when it opens.
    #[serde(skip)]
    pub agent_id: String,
    pub origin: Origin,
    /// This is the name that the operator gave to the caller's token.
    pub token_name: Option<String>,
    /// The caller calls itself this. Nothing vouches for it.
    pub client_name: Option<String>,
    /// The rule of this name makes the call. The other fields then describe its maker.
    pub rule: Option<String>,
}

/// The way by which a call has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Origin {
    #[default]
    Mcp,
    CommandLine,
    Console,
    /// An agent on the LAN has called a device that this process publishes.
    Lan,
}

impl Actor {
    pub fn from_origin(origin: Origin) -> Self {
        Self { origin, ..Self::default() }
    }

    /// Returns what is certain about who it is, such as "the console". It holds no word of the caller's own.
    pub fn describe(&self) -> String {
        let origin = match self.origin {
            Origin::Mcp => "an MCP client",
            Origin::CommandLine => "the command line",
            Origin::Console => "the console",
            Origin::Lan => "an agent on the LAN",
        };
        match &self.token_name {
            Some(name) => format!("{origin} with the token {name}"),
            None => origin.to_owned(),
        }
    }
}

impl Origin {
    const ALL: [Self; 4] = [Self::Mcp, Self::CommandLine, Self::Console, Self::Lan];

    /// Returns the word under which it is stored.
    pub fn name(self) -> &'static str {
        match self {
            Self::Mcp => "mcp",
            Self::CommandLine => "command_line",
            Self::Console => "console",
            Self::Lan => "lan",
        }
    }

    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|origin| origin.name() == name)
    }
}
