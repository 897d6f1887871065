//! What has happened since a cursor, or happens next.

mod readings;

use std::time::Duration;

use bmahs_device::{Context, unix_time};
use bmahs_protocol::{DeviceId, Event, Failure, Fields, fields, secrets::Secrets};
use serde_json::Value;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use self::readings::check_reading;
use crate::{
    directory::QUICK_TIMEOUT,
    failures,
    journal::{Audience, Happening, Lane, Record},
    registry::{Entry, Registry, TypeFilter},
    session::Session,
    text,
};

const MAX_EVENTS: usize = 200;
/// A page ends early rather than be cut at 64 KiB.
const PAGE_BYTES: usize = 48_000;
/// Of the devices whose events were missed.
const MAX_NAMED: usize = 10;
/// A wait that ends this much too late was stopped with the whole process.
const OVERSLEPT: Duration = Duration::from_secs(5);

/// Which events are wanted. Every part must hold, and an empty one always does.
#[derive(Default)]
pub struct Wanted {
    /// Ids or names. These devices are listened to for as long as the wait lasts.
    pub devices: Vec<String>,
    pub types: TypeFilter,
    pub kinds: Vec<Happening>,
    /// Of a device's own event.
    pub name: Option<String>,
    pub threshold: Option<Threshold>,
}

/// With both bounds: between them, or outside them if `above` is the greater.
pub struct Threshold {
    pub reading: String,
    pub above: Option<f64>,
    pub below: Option<f64>,
}

pub struct Events {
    /// Oldest first, after any that say what was missed.
    pub events: Vec<Fields>,
    /// Where the next wait should begin.
    pub cursor: String,
    /// Whether more are there already.
    pub more: bool,
    /// Named devices that declare no events.
    pub mute: Vec<DeviceId>,
}

/// One wait's way through the journal.
struct Reader<'a> {
    session: &'a Session,
    wanted: &'a Wanted,
    devices: &'a [DeviceId],
    position: u64,
    /// Before this, an arrival is only the gateway's first look around.
    settled: u64,
}

/// Returns the wanted events after `cursor`, or without one from now on. If there are none it waits up to `patience`.
pub async fn events(
    session: &Session,
    wanted: &Wanted,
    cursor: Option<&str>,
    patience: Duration,
    context: &Context,
) -> Result<Events, Failure> {
    let (gateway, mut events) = (&session.gateway, Vec::new());
    let (mut changes, waiting) = (gateway.registry().journal.changes(), sleep(patience));
    let start = match cursor.map(|cursor| gateway.registry().journal.position(cursor.trim())) {
        None => *changes.borrow(),
        Some(None) => return Err(Failure::bad_arg("`cursor` must be one that a wait returned, or \"0\".")),
        Some(Some(Some(position))) => position,
        Some(Some(None)) => {
            events.push(missed("the gateway has restarted since that cursor", Fields::new()));
            0
        }
    };
    if cursor.is_none() {
        session.settled().await;
    }
    let mut devices = Vec::new();
    for name in &wanted.devices {
        devices.push(awaited(session, name, wanted, context).await?);
    }
    check_reading(session, wanted, &devices)?;
    let settled = if cursor.is_none() && !wanted.kinds.contains(&Happening::Arrived) { *changes.borrow() } else { 0 };
    let mut reader = Reader { session, wanted, devices: &devices, position: start, settled };

    let (over, first_tries) = (CancellationToken::new(), TaskTracker::new());
    let _over = over.drop_guard_ref();
    for id in &devices {
        gateway.spawn(gateway.directory.clone().attend(id.clone(), first_tries.token(), over.clone()));
    }
    first_tries.close();
    // Even the shortest wait leaves its devices listened to, so that its cursor misses nothing.
    context.cancel.run_until_cancelled(timeout(QUICK_TIMEOUT, first_tries.wait())).await;
    let due = waiting.deadline().max(Instant::now());
    let mut waiting = std::pin::pin!(waiting);
    let (mut more, mut is_over) = (reader.read(&mut events), false);
    while events.is_empty() && !is_over {
        context.progress.report("Waiting for an event.");
        tokio::select! {
            _ = changes.changed() => {}
            () = &mut waiting => is_over = true,
            () = context.cancel.cancelled() => return Err(failures::cancelled()),
        }
        more = reader.read(&mut events);
    }

    let registry = gateway.registry();
    let named = || devices.iter().filter_map(|id| registry.get(id)).filter(|entry| entry.address().is_some());
    let (vocal, mute): (Vec<_>, Vec<_>) =
        named().partition(|entry| entry.hello.as_ref().is_none_or(|hello| hello.notifies));
    // A first wait is owed nothing from before it began to listen.
    let is_owed = cursor.is_some() && start > 0;
    let unheard = vocal.iter().filter(|entry| entry.link.has_gap(start, is_owed));
    let hosted = reader.unheard_in_process(&registry, start, due.elapsed() > OVERSLEPT);
    let unheard: Vec<_> = unheard.copied().chain(hosted).map(|entry| entry.id()).collect();
    if !unheard.is_empty() && (wanted.admits(Happening::Reported) || wanted.admits(Happening::Readings)) {
        let why = "they could not be heard for part of the time, so anything reported then is lost";
        events.insert(0, missed(why, whose(&unheard)));
    }
    let mute = mute.iter().map(|entry| entry.id().clone()).collect();
    Ok(Events { events, cursor: registry.journal.cursor(reader.position), more, mute })
}

/// A device that is not here can be named only by its id, and only if it has left or is waited for to arrive.
async fn awaited(session: &Session, name: &str, wanted: &Wanted, context: &Context) -> Result<DeviceId, Failure> {
    let has_left = |id: &DeviceId| {
        let registry = session.gateway.registry();
        registry.get(id).is_none() && registry.journal.remembers(id) && saw(session, &registry, id)
    };
    let absent = DeviceId::parse(name).ok();
    if let Some(id) = absent.clone().filter(has_left) {
        return Ok(id);
    }
    match session.resolve(name, context).await {
        Ok(peer) => Ok(peer.id),
        Err(failure) => absent.filter(|_| wanted.kinds.contains(&Happening::Arrived)).ok_or(failure),
    }
}

/// Whether this owner could know of a device that has left.
fn saw(session: &Session, registry: &Registry, id: &str) -> bool {
    session.policy.sees(id, registry.journal.last_actions(id))
}

impl Reader<'_> {
    /// Adds a page of what is wanted, and says whether more is left.
    fn read(&mut self, events: &mut Vec<Fields>) -> bool {
        let registry = self.session.gateway.registry();
        events.extend(Lane::ALL.into_iter().filter_map(|lane| self.losses(&registry, lane)));
        let (mut bytes, mut next) = (0, None);
        for (position, record) in registry.journal.from(self.position) {
            if !self.admits(&registry, record) || (record.event == Happening::Arrived && position < self.settled) {
                continue;
            }
            let event = show(&registry, record);
            bytes += text::json_len(&event);
            if events.len() >= MAX_EVENTS || (bytes > PAGE_BYTES && !events.is_empty()) {
                next = Some(position);
                break;
            }
            events.push(event);
        }
        self.position = next.unwrap_or(registry.journal.end());
        next.is_some()
    }

    /// Returns the devices in this process that had a gap since `start`. They report even when nobody names them.
    /// A process that has just woken up may not have noticed its gap yet, so then all of them count.
    fn unheard_in_process<'r>(&self, registry: &'r Registry, start: u64, has_overslept: bool) -> Vec<&'r Entry> {
        if !has_overslept && !registry.journal.has_gap_since(start) {
            return Vec::new();
        }
        let mut unheard: Vec<_> = match self.devices {
            [] => registry.visible().collect(),
            named => named.iter().filter_map(|id| registry.get(id)).collect(),
        };
        unheard.retain(|entry| {
            entry.address().is_none()
                && (has_overslept || entry.link.broke_since(start))
                && self.follows(registry, entry.id(), "")
        });
        unheard
    }

    fn losses(&self, registry: &Registry, lane: Lane) -> Option<Fields> {
        let kinds = Happening::ALL.into_iter().filter(|kind| kind.lane() == lane && self.wanted.admits(*kind));
        let kinds: Vec<_> = Some(kinds.map(Happening::name).collect()).filter(|kinds: &Vec<_>| !kinds.is_empty())?;
        let losses = registry.journal.losses(lane, self.position);
        let mut losses =
            losses.filter(|loser| loser.is_none_or(|(id, kind)| self.follows(registry, id, kind))).peekable();
        losses.peek()?;
        let devices: Vec<_> = losses.flatten().map(|(id, _)| id).collect();
        let mut details = fields! { "kinds": kinds };
        details.extend(whose(&devices));
        Some(missed("more happened than could be kept", details))
    }

    fn admits(&self, registry: &Registry, record: &Record) -> bool {
        let is_addressed = || match &record.audience {
            Audience::Anyone => true,
            Audience::Allowed(action) => self.session.policy.permits_unasked(&record.device, action),
            Audience::Owner(owner) => *owner == self.session.owner,
        };
        self.wanted.admits(record.event)
            && self.wanted.name.as_ref().is_none_or(|name| record.fields.get("name").is_some_and(|own| own == name))
            && self.wanted.threshold.as_ref().is_none_or(|threshold| threshold.is_met(&record.fields))
            && (self.follows(registry, &record.device, &record.kind) || self.follows_sink(record))
            && is_addressed()
    }

    fn follows(&self, registry: &Registry, id: &DeviceId, past_type: &str) -> bool {
        (self.devices.is_empty() || self.devices.contains(id))
            && match registry.get(id) {
                Some(entry) => self.wanted.types.admits(&entry.identity().kind) && self.session.sees(entry),
                None => self.wanted.types.admits(past_type) && saw(self.session, registry, id),
            }
    }

    /// A stream is recorded under its source, but concerns its sink as much.
    fn follows_sink(&self, record: &Record) -> bool {
        record.event == Happening::StreamEnded
            && self.devices.iter().any(|id| record.fields.get("to").is_some_and(|to| to == &**id))
    }
}

impl Wanted {
    fn admits(&self, kind: Happening) -> bool {
        (self.kinds.is_empty() || self.kinds.contains(&kind))
            && (self.name.is_none() || kind == Happening::Reported)
            && (self.threshold.is_none() || matches!(kind, Happening::Reported | Happening::Readings))
    }
}

impl Threshold {
    /// By one of our readings, or by a number among the data of any device's event.
    fn is_met(&self, fields: &Fields) -> bool {
        let found = [Event::READINGS, "data"].iter().find_map(|key| fields.get(*key)?.get(&self.reading));
        let Some(reading) = found else { return false };
        let reading = reading.get("value").unwrap_or(reading);
        let value = reading.as_f64().or(reading.as_bool().map(f64::from));
        match (value, self.above, self.below) {
            (_, None, None) => true,
            (None, ..) => false,
            (Some(value), Some(above), Some(below)) if above >= below => value > above || value < below,
            (Some(value), above, below) => above.is_none_or(|low| value > low) && below.is_none_or(|high| value < high),
        }
    }
}

fn show(registry: &Registry, record: &Record) -> Fields {
    let mut own = record.fields.clone();
    // A secret may have become known only since. A move holds nothing but control addresses, which are none.
    if record.event != Happening::Moved {
        registry.get(&record.device).map_or_else(Secrets::default, |entry| entry.secrets()).hide(&mut own);
    }
    for value in own.values_mut() {
        if let Value::String(text) = value {
            *text = text::cut(text, 600).into_owned();
        }
    }
    let mut event = fields! { "event": record.event.name(), "device": record.device, "time": record.time };
    event.extend(own);
    event
}

fn whose(devices: &[&DeviceId]) -> Fields {
    fields! { "devices": devices[..devices.len().min(MAX_NAMED)], "device_count": devices.len() }
}

fn missed(why: &str, whose: Fields) -> Fields {
    fields! { "event": "missed", "time": unix_time(), "reason": why }.into_iter().chain(whose).collect()
}
