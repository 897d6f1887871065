//! Who acted, as the page is told it.

use std::{collections::HashMap, sync::Arc, time::Duration};

use bmahs_gateway::Gateway;
use bmahs_protocol::DeviceId;
use bmahs_source::Actor;
use serde_json::{Value, json};

/// Who holds each device and who has controlled it, among this gateway's owners.
pub(super) struct DeviceUsers {
    holders: HashMap<DeviceId, (Arc<str>, Duration)>,
    actors: HashMap<DeviceId, Vec<Arc<Actor>>>,
}

impl DeviceUsers {
    pub fn of(gateway: &Gateway) -> Self {
        Self { holders: gateway.leases.holders(), actors: gateway.leases.actors() }
    }

    /// Returns the owner who holds a device, and the time until it is given back as idle.
    pub fn holder(&self, device: &str) -> Option<(Value, Duration)> {
        let (agent_id, time_left) = self.holders.get(device)?;
        Some((self.describe(device, agent_id), *time_left))
    }

    /// Returns all that is known of an agent who has used a device. Of another program's agent that is only the id.
    pub fn describe(&self, device: &str, agent_id: &str) -> Value {
        let actors = self.actors.get(device).map(Vec::as_slice).unwrap_or_default();
        match actors.iter().find(|actor| actor.agent_id == agent_id) {
            Some(actor) => describe_actor(actor),
            None => json!({ "agent_id": agent_id }),
        }
    }
}

pub(super) fn describe_actor(actor: &Actor) -> Value {
    let mut described = json!(actor);
    described["agent_id"] = actor.agent_id.clone().into();
    described
}
