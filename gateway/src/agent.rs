//! The agent ids that devices see. A device reports its holder by that id alone, so the id has to say what kind of
//! owner it is. Only this module spells one, and only this module reads one back.

const VIEWER_SUFFIX: &str = ".view";
const RELAYED_PREFIX: &str = "lan:";
/// This comes before each part of an id that a client or the name of a credential supplies. No such name holds it.
const SEPARATOR: &str = "--";
/// This stands between the agent id of a rule's maker and the rule's name. No client's name holds a colon.
const RULE_SEPARATOR: &str = "--rule:";

/// An owner within a gateway. No two share an agent id, since a device may take that for one holder.
pub enum OwnerKind<'a> {
    /// The owner is one session of a client on the network, which has this serial number.
    HttpSession(u64),
    /// The owner is all requests from the network that have one credential, and one name for their client or none.
    HttpClient { credential: Option<&'a str>, client: Option<&'a str> },
    /// The owner only reads: the console for a person who is looking, or the gateway for a look or a poll.
    Viewer,
    /// The owner is an agent on the LAN that has this id, and calls a device which the gateway publishes.
    Relayed(&'a str),
    /// The owner is one run of the rule with this name.
    Rule(&'a str),
}

impl OwnerKind<'_> {
    /// Returns its agent id, which extends `base`: the gateway's id, or that of a viewer's person or a rule's maker.
    pub fn agent_id(&self, base: &str) -> String {
        match self {
            Self::HttpSession(serial) => format!("{base}-s{serial}"),
            Self::HttpClient { credential, client } => {
                let id = match credential {
                    Some(name) => format!("{base}{SEPARATOR}{name}"),
                    None => format!("{base}-http"),
                };
                match client {
                    Some(name) => format!("{id}{SEPARATOR}{name}"),
                    None => id,
                }
            }
            Self::Viewer => format!("{base}{VIEWER_SUFFIX}"),
            Self::Relayed(agent_id) => format!("{RELAYED_PREFIX}{agent_id}"),
            Self::Rule(name) => format!("{base}{RULE_SEPARATOR}{name}"),
        }
    }
}

/// Returns true if the holder that a device reports is a viewer. A client cannot pass for one by its name.
pub fn is_viewer(agent_id: &str) -> bool {
    agent_id.ends_with(VIEWER_SUFFIX) && !agent_id.contains(SEPARATOR) && !agent_id.starts_with(RELAYED_PREFIX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_client_cannot_name_itself_a_viewer() {
        assert!(is_viewer(&OwnerKind::Viewer.agent_id("gw-console")));
        assert!(!is_viewer(&OwnerKind::Relayed("app.view").agent_id("gw")));
        for (credential, client) in [(Some("ann.view"), None), (None, Some("app.view"))] {
            assert!(!is_viewer(&OwnerKind::HttpClient { credential, client }.agent_id("gw")));
        }
    }
}
