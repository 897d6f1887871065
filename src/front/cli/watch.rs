//! `discover --watch`: each event as it happens, as `bmahs_wait` gives them.

use bmahs_gateway::text;
use bmahs_protocol::{Failure, Fields};

use super::{
    caller::Caller,
    output::{self, cell},
};

/// Prints events from the gateway's start, until the output closes.
pub(super) async fn follow(caller: &dyn Caller, types: &str, devices: &[String], json: bool) -> Result<(), Failure> {
    let mut cursor = "0".to_owned();
    loop {
        let page = caller.events(types, devices, &cursor).await?;
        for event in &page.events {
            let line = if json { text::json(event, false) } else { to_text(event) };
            if !output::line(line) {
                return Ok(());
            }
        }
        cursor = page.cursor;
    }
}

fn to_text(event: &Fields) -> String {
    let detail_keys = event.keys().filter(|key| !matches!(key.as_str(), "event" | "device" | "time"));
    let details: Vec<_> = detail_keys.map(|key| format!("{key}={}", cell(event, key))).collect();
    let line = format!("{:<9} {}  {}", cell(event, "event"), cell(event, "device"), details.join("  "));
    text::brief(&line, 600)
}
