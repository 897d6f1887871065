//! The links of one connection to a proxy: which reply answers which request, and which slots have to be freed.
//!
//! The protocol has no request ids. So a link has one request under way, and takes no other until that is answered.

use std::{collections::HashMap, mem, time::Duration};

use bmahs_ble_decode::MAX_VALUE;
use bytes::Bytes;
use hashlink::LruCache;
use tokio::sync::{broadcast, oneshot};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{
    error::ProxyError,
    gatt::{self, PartialTable},
    messages::{Action, Attribute, Frame, GattError, LinkState, Outcome, Services, SlotState, Value, feature, id},
    node::{MAX_SLOTS, NodeInfo, slots_of},
    outbox::Outbox,
};
use crate::{
    clock::Time,
    radio::{Error, Handle, Notification, Slots, Table},
};

/// An ESP32 keeps each peripheral's table in flash, where it outlives an update of the peripheral's firmware. We have
/// it read afresh once it is this old, and not for every link, which would wear the flash.
const CACHED_TABLE_LIFE: Duration = Duration::from_secs(3600);
const MAX_CACHED_TABLES: usize = 256;
/// This bounds the links that a proxy can make us keep track of, by claiming to have them.
const MAX_LINKS: usize = 4 * MAX_SLOTS;

pub type ReplyReceiver = oneshot::Receiver<Result<Reply, Error>>;

pub struct Links {
    links: HashMap<u64, LinkEntry>,
    /// This counts the links that were ever begun, so that each has a number of its own.
    serial: u64,
    slots: Option<Slots>,
    /// These addresses have a slot, if the firmware tells.
    allocated: Vec<u64>,
    /// Unpairing needs no link, so its callers wait here.
    unpairing: HashMap<u64, oneshot::Sender<Result<Reply, Error>>>,
    can_clear_cache: bool,
    cache_cleared_at: LruCache<u64, Time>,
}

/// This tells a link from a later one to the same peripheral.
#[derive(Clone, Copy)]
pub struct LinkId {
    pub address: u64,
    serial: u64,
}

/// This is the id of the message that answers a request, and the handle that it names, or zero.
#[derive(Clone, Copy, PartialEq)]
pub struct Expected(pub u16, pub u32);

/// Each kind of reply fills in the field that it has.
#[derive(Debug, Default)]
pub struct Reply {
    pub mtu: u32,
    pub table: Table,
    pub value: Bytes,
}

struct LinkEntry {
    serial: u64,
    phase: Phase,
    pending: Option<(Expected, oneshot::Sender<Result<Reply, Error>>)>,
    services: PartialTable,
    notify: Option<broadcast::Sender<Notification>>,
    /// This is cancelled when the entry is dropped, which is when the slot is free.
    freed: DropGuard,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Connecting,
    Up,
    Closing,
}

impl Links {
    pub fn new(node: &NodeInfo) -> Self {
        Self {
            links: HashMap::new(),
            serial: 0,
            slots: node.slots,
            allocated: Vec::new(),
            unpairing: HashMap::new(),
            can_clear_cache: node.has(feature::CACHE_CLEARING),
            cache_cleared_at: LruCache::new(MAX_CACHED_TABLES),
        }
    }

    pub fn slots(&self) -> Option<Slots> {
        self.slots
    }

    /// Returns the link to the peripheral, if there is one that can be used.
    pub fn find(&self, address: u64) -> Option<LinkId> {
        let link = self.links.get(&address).filter(|link| link.phase == Phase::Up)?;
        Some(LinkId { address, serial: link.serial })
    }

    pub fn is_up(&self, id: LinkId) -> bool {
        self.find(id.address).is_some_and(|found| found.serial == id.serial)
    }

    /// Returns true until the proxy has confirmed the end of a link to the peripheral.
    pub fn has_slot(&self, address: u64) -> bool {
        self.links.contains_key(&address)
    }

    /// Asks for a link. Any earlier one to the peripheral must have been freed, since it would give no table.
    pub fn connect(
        &mut self,
        address: u64,
        address_type: u32,
        notify: broadcast::Sender<Notification>,
        now: Time,
        outbox: &mut Outbox,
    ) -> Result<(LinkId, ReplyReceiver), Error> {
        if self.links.contains_key(&address) {
            return Err(Error::Failed("the proxy still has an earlier link to the peripheral".into()));
        }
        let is_fresh = self.cache_cleared_at.get(&address).is_some_and(|at| at.age(now) < CACHED_TABLE_LIFE);
        if self.can_clear_cache && !is_fresh {
            outbox.send_action(address, Action::ClearCache);
            self.cache_cleared_at.insert(address, now);
        }
        outbox.send(Frame::device_request(address, Action::ConnectAndDiscover, Some(address_type)));
        self.serial += 1;
        let (sender, receiver) = oneshot::channel();
        let link = LinkEntry {
            pending: Some((Expected(id::LINK_STATE, 0), sender)),
            notify: Some(notify),
            ..LinkEntry::new(self.serial, Phase::Connecting)
        };
        self.links.insert(address, link);
        Ok((LinkId { address, serial: self.serial }, receiver))
    }

    /// Sends a request on a link. The receiver fails if the link is lost first.
    pub fn request(
        &mut self,
        id: LinkId,
        request: Frame,
        expected: Expected,
        outbox: &mut Outbox,
    ) -> Result<ReplyReceiver, Error> {
        let is_up = self.is_up(id);
        let Some(link) = self.links.get_mut(&id.address).filter(|_| is_up) else { return Err(Error::Lost) };
        if link.pending.is_some() {
            // The earlier request was given up, and its late reply would pass for this one's.
            self.disconnect(id.address, outbox);
            return Err(Error::Lost);
        }
        let (sender, receiver) = oneshot::channel();
        link.pending = Some((expected, sender));
        outbox.send(request);
        Ok(receiver)
    }

    pub fn unpair(&mut self, address: u64, outbox: &mut Outbox) -> ReplyReceiver {
        let (sender, receiver) = oneshot::channel();
        self.unpairing.retain(|_, waiting| !waiting.is_closed());
        self.unpairing.insert(address, sender);
        outbox.send_action(address, Action::Unpair);
        receiver
    }

    /// Frees the peripheral's slot, if it has one. The token is cancelled when the proxy has confirmed that.
    pub fn disconnect(&mut self, address: u64, outbox: &mut Outbox) -> Option<CancellationToken> {
        if !self.links.contains_key(&address) && !self.allocated.contains(&address) {
            return None;
        }
        let link = self.links.entry(address).or_insert_with(|| LinkEntry::new(0, Phase::Up));
        // A second request would get a second answer, which would pass for the failure of the next attempt.
        if link.phase != Phase::Closing {
            link.phase = Phase::Closing;
            link.pending = None;
            link.notify = None;
            outbox.send_action(address, Action::Disconnect);
        }
        Some(link.freed.token().clone())
    }

    /// Asks again for the slots that have not been freed yet, and for those that we never took.
    pub fn sweep(&mut self, outbox: &mut Outbox) {
        for (address, link) in &self.links {
            if link.phase == Phase::Closing {
                outbox.send_action(*address, Action::Disconnect);
            }
        }
        self.free_strays(outbox);
    }

    /// Frees the slots of links that another client has made, which nobody else could end any more.
    pub fn free_strays(&mut self, outbox: &mut Outbox) {
        for address in self.allocated.clone() {
            if !self.links.contains_key(&address) && self.links.len() < MAX_LINKS {
                self.disconnect(address, outbox);
            }
        }
    }

    /// Ends every link and fails every request, without waiting for the proxy.
    pub fn close(&mut self, outbox: &mut Outbox) {
        for (address, _) in self.links.drain() {
            outbox.send_action(address, Action::Disconnect);
        }
        self.allocated.clear();
        self.unpairing.clear();
        self.slots = None;
    }

    /// Takes the proxy's word on its slots.
    pub fn update_slots(&mut self, mut state: SlotState) {
        let slots = slots_of(&state);
        self.slots = Some(slots);
        state.addresses.retain(|address| *address != 0);
        // Firmware before 2025.2 gives no addresses, so their absence says nothing there.
        if state.addresses.len() == slots.limit - slots.free {
            self.links.retain(|address, link| link.phase != Phase::Up || state.addresses.contains(address));
            self.allocated = state.addresses;
        }
    }

    /// Takes a message about a link. Returns false if it is of another kind.
    pub fn receive(&mut self, frame: Frame, outbox: &mut Outbox) -> Result<bool, ProxyError> {
        let kind = frame.id;
        match kind {
            id::LINK_STATE => self.change_state(&frame.decode()?, outbox),
            id::SERVICES => self.add_services(frame.decode()?),
            id::SERVICES_DONE => {
                let done: Attribute = frame.decode()?;
                if let Some(link) = self.links.get_mut(&done.address) {
                    let table = mem::take(&mut link.services).finish();
                    link.answer(Expected(kind, 0), Ok(Reply { table, ..Reply::default() }));
                }
            }
            id::VALUE | id::WRITTEN | id::FORWARDING => {
                let Value { address, handle, data } = decode_value(frame)?;
                self.answer(address, Expected(kind, handle), Ok(Reply { value: data, ..Reply::default() }));
            }
            id::NOTIFICATION => self.notify(&decode_value(frame)?),
            id::GATT_ERROR => self.fail(&frame.decode()?, outbox),
            id::PAIRED => {
                let outcome: Outcome = frame.decode()?;
                let refused = Error::PairingRefused(
                    "the peripheral did not agree; it may have to be put in pairing mode, or want a PIN, \
                     which a proxy cannot give",
                );
                self.answer(outcome.address, Expected(kind, 0), reply_to(&outcome, refused));
            }
            id::UNPAIRED => {
                let outcome: Outcome = frame.decode()?;
                let failed = Error::Failed(format!("the proxy could not unpair (error {})", outcome.error));
                if let Some(waiting) = self.unpairing.remove(&outcome.address) {
                    _ = waiting.send(reply_to(&outcome, failed));
                }
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    fn change_state(&mut self, state: &LinkState, outbox: &mut Outbox) {
        let connected = Expected(id::LINK_STATE, 0);
        if !state.connected {
            self.answer(state.address, connected, Err(gatt::connect_error(state.error)));
            self.links.remove(&state.address);
            self.allocated.retain(|address| *address != state.address);
            return;
        }
        let has_room = self.links.len() < MAX_LINKS;
        match self.links.get_mut(&state.address) {
            Some(link) if link.phase == Phase::Connecting => {
                link.phase = Phase::Up;
                link.answer(connected, Ok(Reply { mtu: state.mtu, ..Reply::default() }));
            }
            // Nobody waits for this link any more, or another client has asked for it.
            None if has_room => {
                self.links.insert(state.address, LinkEntry::new(0, Phase::Up));
                self.disconnect(state.address, outbox);
            }
            _ => {}
        }
    }

    fn add_services(&mut self, part: Services) {
        let done = Expected(id::SERVICES_DONE, 0);
        if let Some(link) = self.links.get_mut(&part.address)
            && link.expected() == Some(done)
            && link.services.add(part.services).is_none()
        {
            link.answer(
                done,
                Err(Error::Unexpected("the proxy gave a GATT table that is malformed or too large".into())),
            );
        }
    }

    fn notify(&self, value: &Value) {
        if let Some(link) = self.links.get(&value.address)
            && let Some(notify) = &link.notify
            && let Ok(handle) = Handle::try_from(value.handle)
        {
            _ = notify.send(Notification { handle, value: value.data.to_vec() });
        }
    }

    /// Takes an error, which answers a request of any kind.
    fn fail(&mut self, failure: &GattError, outbox: &mut Outbox) {
        let Some(link) = self.links.get_mut(&failure.address).filter(|link| link.phase == Phase::Up) else { return };
        if let Some(expected @ Expected(_, handle)) = link.expected()
            && handle == failure.handle
        {
            link.answer(expected, Err(gatt::request_error(failure.error)));
        }
        match failure.error {
            gatt::NOT_CONNECTED => _ = self.disconnect(failure.address, outbox),
            gatt::INVALID_HANDLE => _ = self.cache_cleared_at.remove(&failure.address),
            _ => {}
        }
    }

    fn answer(&mut self, address: u64, kind: Expected, reply: Result<Reply, Error>) {
        if let Some(link) = self.links.get_mut(&address) {
            link.answer(kind, reply);
        }
    }
}

impl LinkEntry {
    fn new(serial: u64, phase: Phase) -> Self {
        let freed = CancellationToken::new().drop_guard();
        Self { serial, phase, pending: None, services: PartialTable::default(), notify: None, freed }
    }

    fn expected(&self) -> Option<Expected> {
        self.pending.as_ref().map(|(expected, _)| *expected)
    }

    /// Gives the reply to the request that is under way, if that expects one of this kind.
    fn answer(&mut self, kind: Expected, reply: Result<Reply, Error>) {
        if let Some((_, waiting)) = self.pending.take_if(|(expected, _)| *expected == kind) {
            _ = waiting.send(reply);
        }
    }
}

fn decode_value(frame: Frame) -> Result<Value, ProxyError> {
    let value: Value = frame.decode()?;
    // An ESP32 passes on a little more than the specification allows, if a peripheral sends it.
    if value.data.len() > 2 * MAX_VALUE {
        return Err(ProxyError::Protocol(format!("a value of {} bytes", value.data.len())));
    }
    Ok(value)
}

fn reply_to(outcome: &Outcome, failure: Error) -> Result<Reply, Error> {
    match outcome {
        Outcome { success: true, .. } => Ok(Reply::default()),
        Outcome { error: gatt::NOT_CONNECTED, .. } => Err(Error::Lost),
        _ => Err(failure),
    }
}
