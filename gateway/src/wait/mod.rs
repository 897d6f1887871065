//! Returning what has happened since a cursor, or what happens next.

mod filter;
mod reader;
mod readings;
mod watch;

use std::{future, pin::pin, time::Duration};

use bmahs_device::Context;
use bmahs_protocol::{DeviceId, Failure, Fields};
pub use filter::{EventFilter, Threshold};
use reader::{JournalReader, could_see, missed_event};
use readings::{already_met, check_reading, is_polled};
use tokio::time::{self, Instant, sleep};
use tokio_util::{
    sync::{CancellationToken, DropGuard},
    task::TaskTracker,
};

use watch::ValueWatch;

use crate::{
    directory::QUICK_TIMEOUT, failures, journal::Cursor, journal::Happening, registry::Registry, session::Session,
    values::Ticket,
};

/// A wait that ends this much too late was suspended with the whole process.
const SUSPENDED_IF_LATE_BY: Duration = Duration::from_secs(5);

/// In the cursor of a wait for a reading, this comes between its place in the journal and that in the store of values.
const TICKET_SEPARATOR: char = '.';

pub struct EventPage {
    /// The oldest event comes first, after any that say what was missed.
    pub events: Vec<Fields>,
    /// The next wait should begin here.
    pub cursor: String,
    /// This is true if more events are there already.
    pub more: bool,
    /// These devices were named, but declare no events.
    pub mute: Vec<DeviceId>,
}

/// Returns the wanted events after `cursor`, or without one from now on. If there are none it waits up to `timeout`.
pub async fn events(
    session: &Session,
    filter: &EventFilter,
    cursor: Option<&str>,
    timeout: Duration,
    context: &Context,
) -> Result<EventPage, Failure> {
    let mut journal_end = session.registry().journal.changes();
    let mut timer = pin!(sleep(timeout));
    let mut events = Vec::new();
    let (start, start_ticket) = match cursor {
        Some(cursor) => start_of(session, cursor, &mut events)?,
        None => (*journal_end.borrow(), None),
    };
    if cursor.is_none() {
        session.settled().await;
    }
    let mut devices = Vec::new();
    for name in &filter.devices {
        devices.push(resolve_awaited(session, name, filter, context).await?);
    }
    // A wait that continues an earlier one is for what is new.
    if cursor.is_none() {
        events = already_met(session, filter, &devices).await;
    }
    if events.is_empty() || cursor.is_some() {
        check_reading(session, filter, &devices)?;
    }
    let values = ValueWatch::start(session, filter, &devices, start_ticket);
    let mut reader = JournalReader::new(session, filter, &devices, start);
    if cursor.is_none() && !filter.kinds.contains(&Happening::Arrived) {
        // The arrivals so far are only the gateway's first look around.
        reader.skip_arrivals_before(*journal_end.borrow());
    }

    let _listening = listen(session, &devices, context).await;
    let deadline = timer.deadline().max(Instant::now());
    let mut more = reader.read_page(&mut events).await;
    let mut has_timed_out = false;
    let mut polling = pin!(or_never(values.as_ref().map(ValueWatch::poll)));
    // A change that comes after this is either among the events, or is left for the next wait.
    let mut end_ticket = start_ticket.unwrap_or_else(|| session.gateway.directory.values.last_ticket());
    while events.is_empty() && !has_timed_out {
        context.progress.report("Waiting for an event.");
        tokio::select! {
            _ = journal_end.changed() => {}
            () = or_never(values.as_ref().map(ValueWatch::changed)) => {}
            () = &mut polling => {}
            () = &mut timer => has_timed_out = true,
            () = context.cancel.cancelled() => return Err(failures::cancelled()),
        }
        if has_timed_out && let Some(values) = &values {
            context.cancel.run_until_cancelled(values.read_at_end()).await.ok_or_else(failures::cancelled)?;
        }
        more = reader.read_page(&mut events).await;
        end_ticket = session.gateway.directory.values.last_ticket();
        events.extend(values.iter().flat_map(ValueWatch::take_events));
    }
    if events.is_empty() {
        events.extend(values.as_ref().and_then(ValueWatch::blind_notice));
    }

    let registry = session.registry();
    // A first wait cannot have missed anything from before it began to listen.
    let continues_earlier_wait = cursor.is_some() && start > 0;
    let was_suspended = deadline.elapsed() > SUSPENDED_IF_LATE_BY;
    if let Some(notice) = reader.gap_notice(&registry, continues_earlier_wait, was_suspended) {
        events.insert(0, notice);
    }
    let mut cursor = registry.journal.cursor(reader.position());
    if values.is_some() {
        cursor = format!("{cursor}{TICKET_SEPARATOR}{}", end_ticket.0);
    }
    Ok(EventPage { events, cursor, more, mute: without_events(session, &registry, filter, &devices) })
}

/// Awaits `work` if there is any, and otherwise never finishes.
async fn or_never(work: Option<impl Future<Output = ()>>) {
    match work {
        Some(work) => work.await,
        None => future::pending().await,
    }
}

/// Returns the position in the journal that `cursor` stands for, and its ticket if it has one. If the cursor is of an
/// earlier run of the gateway, this adds a notice to `events` and returns the journal's beginning.
fn start_of(session: &Session, cursor: &str, events: &mut Vec<Fields>) -> Result<(u64, Option<Ticket>), Failure> {
    let refusal = || Failure::bad_arg("`cursor` must be one that a wait returned, or \"0\".");
    let (place, ticket) = match cursor.trim().split_once(TICKET_SEPARATOR) {
        Some((place, ticket)) => (place, Some(Ticket(ticket.parse().map_err(|_| refusal())?))),
        None => (cursor.trim(), None),
    };
    match session.registry().journal.read_cursor(place).ok_or_else(refusal)? {
        Cursor::At(position) => Ok((position, ticket)),
        Cursor::OfAnotherRun => {
            events.push(missed_event("the gateway has restarted since that cursor", Fields::new()));
            Ok((0, None))
        }
    }
}

/// Returns the id of a device that a wait names. A device that is not here can be named only by its id, and only if it
/// has left or the wait is for its arrival.
async fn resolve_awaited(
    session: &Session,
    name: &str,
    filter: &EventFilter,
    context: &Context,
) -> Result<DeviceId, Failure> {
    let as_id = DeviceId::parse(name).ok();
    if let Some(id) = &as_id
        && has_left(session, id)
    {
        return Ok(id.clone());
    }
    match session.resolve(name, context).await {
        Ok(device) => Ok(device.id),
        Err(failure) => match as_id {
            Some(id) if filter.kinds.contains(&Happening::Arrived) => Ok(id),
            _ => Err(failure),
        },
    }
}

fn has_left(session: &Session, id: &DeviceId) -> bool {
    let registry = session.registry();
    registry.get(id).is_none() && registry.journal.remembers(id) && could_see(session, &registry, id)
}

/// Listens to `devices` until the guard is dropped. It waits briefly for their connections, so that even the shortest
/// wait leaves its devices listened to, and its cursor misses nothing.
async fn listen(session: &Session, devices: &[DeviceId], context: &Context) -> DropGuard {
    let stop = CancellationToken::new();
    let guard = stop.clone().drop_guard();
    let first_tries = TaskTracker::new();
    for id in devices {
        session.listen(id.clone(), first_tries.token(), stop.clone());
    }
    first_tries.close();
    context.cancel.run_until_cancelled(time::timeout(QUICK_TIMEOUT, first_tries.wait())).await;
    guard
}

/// Returns those of `devices` that are on the LAN, declare no events, and are not read in their place.
fn without_events(session: &Session, registry: &Registry, filter: &EventFilter, devices: &[DeviceId]) -> Vec<DeviceId> {
    let mut mute = Vec::new();
    for id in devices {
        if let Some(entry) = registry.get(id)
            && entry.address().is_some()
            && entry.hello.as_ref().is_some_and(|hello| !hello.notifies)
            && !is_polled(session, filter, entry)
        {
            mute.push(entry.id().clone());
        }
    }
    mute
}
