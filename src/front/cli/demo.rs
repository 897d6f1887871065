//! `demo`: a virtual house with the console, and what to do with it.

use std::io;

#[cfg(feature = "ble")]
use bmahs_ble::radio::sim::Sim;
use bmahs_demo::House;
use bmahs_gateway::{
    config::stored::{Author, Label, StoredDevice, StoredDevices},
    state::Store,
};

use super::{CommandEnv, Exit, http::Http, output};
use crate::front::http::Ready;

pub async fn run(http: Http, env: CommandEnv) -> Exit {
    http.serve(env, welcome).await
}

fn welcome(Ready { mcp, console, needs_token }: Ready) {
    let if_needed = |text| if needs_token { text } else { "" };
    let flag = if_needed(r#" --header "Authorization: Bearer TOKEN""#);
    let field = if_needed(r#", "headers": { "Authorization": "Bearer TOKEN" }"#);
    let token = if_needed("\n   TOKEN is one of yours: `bmahs-mcp token add NAME` makes another.\n");
    output::line(format_args!(
        r#"A virtual house is running. No real device, network or radio is touched.

1. Open the console. The link works once:

   {console}

2. Connect a model. In Claude Code:

   claude mcp add --transport http bmahs-demo {mcp}{flag}

   or in another client's settings:

   {{ "mcpServers": {{ "bmahs-demo": {{ "type": "http", "url": "{mcp}"{field} }} }} }}
{token}
3. Ask it to dim the living room light, or how cold the bedroom got last night.

Ctrl-C stops the demo."#
    ));
}

/// Sets the demo house up in its temporary state folder, as its owner would: with rooms, and a grant for the curtain.
pub(super) fn store_settings(env: &CommandEnv) -> io::Result<()> {
    Store::new(&env.config.state()?).update(|stored: &mut StoredDevices| {
        put_rooms(stored, &House::ROOMS);
        #[cfg(feature = "ble")]
        if has_simulated_radio(env) {
            put_rooms(stored, &Sim::HOUSE_ROOMS);
            stored.devices.entry(Sim::HOUSE_CURTAIN.to_owned()).or_default().allow_writes = true;
        }
        Ok(())
    })
}

fn put_rooms(stored: &mut StoredDevices, rooms: &[(&str, &str)]) {
    for (id, room) in rooms {
        // Rules go by such a label as they do by the operator's, and yet a model may try changing it.
        let room = Label::default().replaced(Some(room), Author::ApprovedAgent);
        stored.put(id, StoredDevice { room, ..StoredDevice::default() });
    }
}

#[cfg(feature = "ble")]
fn has_simulated_radio(env: &CommandEnv) -> bool {
    use crate::config::ble::Radio;

    let source = &env.ble.fixed.radio;
    source.replay.is_none() && matches!(source.kind, Radio::Auto | Radio::Sim)
}
