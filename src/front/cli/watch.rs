//! `discover --watch`: each event as it happens, as `bmahs_wait` gives them.

use std::time::Duration;

use bmahs_device::Progress;
use bmahs_protocol::{Failure, Fields};

use super::{discover::cell, output};
use crate::{
    session::{Session, Wanted},
    text,
};

/// One wait. Another follows at once.
const ROUND: Duration = Duration::from_secs(30);

/// Prints events from the gateway's start, until the output closes.
pub(super) async fn follow(session: &Session, wanted: &Wanted, json: bool) -> Result<(), Failure> {
    let (context, mut cursor) = (session.context(Progress::default()), "0".to_owned());
    loop {
        let page = session.wait(wanted, Some(&cursor), ROUND, &context).await?;
        if !page.events.iter().all(|event| print(event, json)) {
            return Ok(());
        }
        cursor = page.cursor;
    }
}

pub(super) fn print(event: &Fields, json: bool) -> bool {
    if json {
        return output::line(text::json(event, false));
    }
    let details = event.keys().filter(|key| !matches!(key.as_str(), "event" | "device" | "time"));
    let details: Vec<_> = details.map(|key| format!("{key}={}", cell(event, key))).collect();
    output::line(text::brief(
        &format!("{:<9} {}  {}", cell(event, "event"), cell(event, "device"), details.join("  ")),
        600,
    ))
}
