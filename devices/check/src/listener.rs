//! Listens to what one device sends to the multicast groups and publishes over mDNS.

use std::{
    collections::VecDeque,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use bmahs_device::{
    lan::{Lan, Multicast, Outlets},
    unix_time,
};
use bmahs_protocol::{Address, Datagram, Fields, MDNS_SERVICE, Query, fields};
use mdns_sd::{ResolvedService, ServiceDaemon, ServiceEvent};
use serde_json::Value;
use tokio::{
    sync::watch,
    time::{self, Instant},
};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    CheckConfig, Network,
    connection::ParsedMessage,
    json::{ReadFields, expand_short_keys},
    point::{CheckResult, NotPassed, TranscriptLine},
};

/// The log keeps this many entries of each kind, and drops the oldest first.
const MAX_LOG_ENTRIES: usize = 1024;
/// One browser lives this long. It asks at once and again a second later, which is as often as a responder answers.
const BROWSE_TIME: Duration = Duration::from_millis(1500);

pub struct Listener {
    network: Arc<dyn Network>,
    device_id: String,
    lan: watch::Receiver<Arc<Lan>>,
    outlets: Outlets,
    log: watch::Sender<DiscoveryLog>,
    _receiving: AbortOnDropHandle<()>,
}

/// An IP family, each of which has a multicast group of its own.
#[derive(Clone, Copy, PartialEq)]
pub enum Family {
    V4,
    V6,
}

#[derive(Default)]
pub struct DiscoveryLog {
    pub datagrams: VecDeque<Arc<ReceivedDatagram>>,
    pub records: VecDeque<Arc<MdnsRecord>>,
    /// These are the queries of all senders, since any of them may cause an announce.
    pub queries: VecDeque<(Instant, Query)>,
    /// Only this sender's datagrams are counted, because a device repeats itself on each of its networks.
    pub source: Option<IpAddr>,
}

/// A datagram that carries the device's id.
pub struct ReceivedDatagram {
    pub at: Instant,
    pub from: SocketAddr,
    pub size: usize,
    pub line: TranscriptLine,
    /// Any short keys are already expanded.
    pub fields: Fields,
    pub has_short_keys: bool,
    pub flaw: Option<&'static str>,
}

/// The device's Bonjour record at one moment.
pub struct MdnsRecord {
    pub instance: String,
    pub host: String,
    pub port: u16,
    pub addresses: Vec<Address>,
    pub txt: Fields,
    line: TranscriptLine,
}

/// Shuts its mDNS daemon down when it is dropped.
struct Browser(ServiceDaemon);

impl Listener {
    pub fn start(device_id: &str, lan: watch::Receiver<Arc<Lan>>, config: &CheckConfig) -> Self {
        let log = watch::Sender::default();
        let multicast = Multicast::join(lan.clone(), config.mcast_if_v4.clone());
        let outlets = multicast.outlets();
        let receiving = tokio::spawn(receive(device_id.to_owned(), multicast, log.clone()));
        Self {
            network: config.network.clone(),
            device_id: device_id.to_owned(),
            lan,
            outlets,
            log,
            _receiving: AbortOnDropHandle::new(receiving),
        }
    }

    /// Sends a query to the group of one family. The fields in `overrides` replace those of a correct query.
    pub fn send_query(&self, family: Family, sender: &str, want: &str, overrides: Fields) -> TranscriptLine {
        let mut query = fields! {
            "version": 1, "protocol": "bmahs/1.2", "kind": "query", "timestamp": unix_time(), "id": sender, "want": want
        };
        query.extend(overrides);
        let text = Value::from(query).to_string();
        for outlet in self.outlets.borrow().iter() {
            if Family::of(outlet.ip) == family {
                outlet.send(text.as_bytes());
            }
        }
        TranscriptLine::sent(&text)
    }

    /// Returns true if this machine has joined the group of `family` on the network where `device` is.
    pub fn reaches(&self, device: IpAddr, family: Family) -> bool {
        let outlets = self.outlets.borrow();
        let mut joined = outlets.iter().filter(|outlet| Family::of(outlet.ip) == family && !outlet.ip.is_loopback());
        joined.any(|outlet| outlet.interface.nets.iter().any(|net| net.contains(&device)))
    }

    /// Returns the control address that an announce names, if it may be dialled.
    pub fn control_address(&self, announce: &ReceivedDatagram) -> Option<Address> {
        let port = match announce.fields.socket("control") {
            Some(named) => {
                if let Some(address) = self.dialable(named, announce) {
                    return Some(address);
                }
                named.port()
            }
            None => u16::try_from(announce.fields.at("port").as_u64()?).ok()?,
        };
        // A wrong `control` is a fault to report, so the sender's own address serves instead.
        self.dialable(SocketAddr::new(announce.from.ip(), port), announce)
    }

    /// Returns the address to dial for one that `datagram` claims, if it may be dialled.
    pub fn dialable(&self, claimed: SocketAddr, datagram: &ReceivedDatagram) -> Option<Address> {
        self.network.announced(&self.lan.borrow(), claimed, datagram.from)
    }

    pub fn count_only(&self, source: IpAddr) {
        self.log.send_modify(|log| log.source = Some(source));
    }

    pub fn read<T>(&self, read: impl FnOnce(&DiscoveryLog) -> T) -> T {
        read(&self.log.borrow())
    }

    /// Waits until `find` returns something.
    pub async fn wait_for<T>(&self, timeout: Duration, mut find: impl FnMut(&DiscoveryLog) -> Option<T>) -> Option<T> {
        let _ = time::timeout(timeout, self.log.subscribe().wait_for(|log| find(log).is_some())).await;
        self.read(find)
    }

    /// Waits for the first announce after `since`.
    pub async fn wait_for_announce(&self, since: Instant, timeout: Duration) -> Option<Arc<ReceivedDatagram>> {
        self.wait_for(timeout, |log| log.since(since, "announce").next().cloned()).await
    }

    /// Waits for a Bonjour record of the device that `is_wanted` accepts.
    ///
    /// Each attempt has a new browser, because a cache that has seen several versions within a second cannot say which
    /// is the latest.
    pub async fn wait_for_record(
        &self,
        timeout: Duration,
        is_wanted: impl Fn(&MdnsRecord) -> bool,
    ) -> CheckResult<Option<Arc<MdnsRecord>>> {
        let deadline = Instant::now() + timeout;
        let no_mdns = |error| NotPassed::Untested(format!("This machine has no mDNS: {error}."));
        while Instant::now() < deadline {
            let browser = Browser(self.network.browser().map_err(no_mdns)?);
            let events = browser.0.browse(MDNS_SERVICE).map_err(no_mdns)?;
            let attempt_end = deadline.min(Instant::now() + BROWSE_TIME);
            while let Ok(Ok(event)) = time::timeout_at(attempt_end, events.recv_async()).await {
                let ServiceEvent::ServiceResolved(service) = event else { continue };
                let addresses = self.network.resolved(&self.lan.borrow(), &service);
                let record = Arc::new(MdnsRecord::new(&service, addresses));
                if !record.belongs_to(&self.device_id) {
                    continue;
                }
                self.log.send_modify(|log| push_bounded(&mut log.records, record.clone()));
                if is_wanted(&record) {
                    return Ok(Some(record));
                }
            }
        }
        Ok(None)
    }
}

impl Family {
    pub fn of(ip: IpAddr) -> Self {
        if ip.is_ipv6() { Self::V6 } else { Self::V4 }
    }
}

impl DiscoveryLog {
    /// Returns the announces of all senders, the oldest first.
    pub fn announces(&self) -> impl DoubleEndedIterator<Item = &Arc<ReceivedDatagram>> {
        self.datagrams.iter().filter(|datagram| datagram.is("announce"))
    }

    /// Returns the datagrams of one kind that the counted source has sent after `since`.
    pub fn since(&self, since: Instant, kind: &str) -> impl DoubleEndedIterator<Item = &Arc<ReceivedDatagram>> {
        self.datagrams.iter().filter(move |datagram| {
            let is_counted = self.source.is_none_or(|source| source == datagram.from.ip());
            is_counted && datagram.at > since && datagram.is(kind)
        })
    }
}

impl ReceivedDatagram {
    pub fn is(&self, kind: &str) -> bool {
        self.fields.text("kind") == kind
    }

    pub fn transcript(&self) -> &[TranscriptLine] {
        std::slice::from_ref(&self.line)
    }
}

impl MdnsRecord {
    pub fn transcript(&self) -> &[TranscriptLine] {
        std::slice::from_ref(&self.line)
    }

    fn new(service: &ResolvedService, addresses: Vec<Address>) -> Self {
        let pairs = service.txt_properties.iter();
        let txt: Fields = pairs.map(|pair| (pair.key().to_ascii_lowercase(), pair.val_str().into())).collect();
        let shown = fields! { "mdns": service.fullname, "host": service.host, "port": service.port, "txt": txt };
        Self {
            instance: service.fullname.trim_end_matches(MDNS_SERVICE).trim_end_matches('.').to_owned(),
            host: service.host.clone(),
            port: service.port,
            addresses,
            txt: expand_short_keys(txt),
            line: TranscriptLine::received(&Value::from(shown).to_string()),
        }
    }

    fn belongs_to(&self, device_id: &str) -> bool {
        self.txt.text("id") == device_id || self.host.eq_ignore_ascii_case(&format!("{device_id}.local."))
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = self.0.shutdown();
    }
}

/// Logs every query, and every other datagram that carries `device_id`.
async fn receive(device_id: String, mut multicast: Multicast, log: watch::Sender<DiscoveryLog>) {
    loop {
        let (bytes, from) = multicast.next_bytes().await;
        let at = Instant::now();
        if let Some(Datagram::Query(query)) = Datagram::parse(bytes) {
            log.send_modify(|log| push_bounded(&mut log.queries, (at, query)));
        } else if let ParsedMessage { line, fields: Some(fields), flaw } = ParsedMessage::new(bytes)
            && fields.text("id") == device_id
        {
            let has_short_keys = fields.has("v") && !fields.has("version");
            let fields = if has_short_keys { expand_short_keys(fields) } else { fields };
            let datagram = ReceivedDatagram { at, from, size: bytes.len(), line, fields, has_short_keys, flaw };
            log.send_modify(|log| push_bounded(&mut log.datagrams, datagram.into()));
        }
    }
}

fn push_bounded<T>(entries: &mut VecDeque<T>, entry: T) {
    if entries.len() == MAX_LOG_ENTRIES {
        entries.pop_front();
    }
    entries.push_back(entry);
}
