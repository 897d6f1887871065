//! What one device says on the multicast groups and over mDNS.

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
    time::{Instant, timeout, timeout_at},
};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    Config, Network,
    point::{Judged, Miss, Said},
    shape::{Read, lengthen},
    wire::Parsed,
};

/// Of each kind. The oldest go first.
const MAX_KEPT: usize = 1024;
/// A browser asks at once and again a second later, which is as often as a responder answers.
const BROWSE: Duration = Duration::from_millis(1500);

pub struct Air {
    network: Arc<dyn Network>,
    id: String,
    lan: watch::Receiver<Arc<Lan>>,
    outlets: Outlets,
    log: watch::Sender<Log>,
    _hearing: AbortOnDropHandle<()>,
}

#[derive(Default)]
pub struct Log {
    pub heard: VecDeque<Arc<Heard>>,
    pub records: VecDeque<Arc<Record>>,
    /// Everyone's, since any of them may cause an announce.
    pub queries: VecDeque<(Instant, Query)>,
    /// The one sender whose datagrams are counted, as a device repeats itself on each of its networks.
    pub source: Option<IpAddr>,
}

/// A datagram that carries the device's id.
pub struct Heard {
    pub at: Instant,
    pub from: SocketAddr,
    pub size: usize,
    pub said: Said,
    /// With the long keys.
    pub fields: Fields,
    pub has_short_keys: bool,
    pub flaw: Option<&'static str>,
}

/// The device's Bonjour record at one moment.
pub struct Record {
    pub instance: String,
    pub host: String,
    pub port: u16,
    pub addresses: Vec<Address>,
    pub txt: Fields,
    pub said: Said,
}

struct Browser(ServiceDaemon);

impl Air {
    pub fn listen(id: &str, lan: watch::Receiver<Arc<Lan>>, config: &Config) -> Self {
        let log = watch::Sender::default();
        let multicast = Multicast::join(lan.clone(), config.mcast_if_v4.clone());
        let outlets = multicast.outlets();
        let hearing = tokio::spawn(hear(id.to_owned(), multicast, log.clone()));
        Self {
            network: config.network.clone(),
            id: id.to_owned(),
            lan,
            outlets,
            log,
            _hearing: AbortOnDropHandle::new(hearing),
        }
    }

    /// Sends a query to one family's group, with `changes` made to it.
    pub fn ask(&self, is_ipv6: bool, sender: &str, want: &str, changes: Fields) -> Said {
        let mut query = fields! {
            "version": 1, "protocol": "bmahs/1.2", "kind": "query", "timestamp": unix_time(), "id": sender, "want": want
        };
        query.extend(changes);
        let (text, outlets) = (Value::from(query).to_string(), self.outlets.borrow());
        outlets.iter().filter(|outlet| outlet.ip.is_ipv6() == is_ipv6).for_each(|outlet| outlet.send(text.as_bytes()));
        Said::sent(&text)
    }

    /// Whether this machine has joined that family's group on the network where `peer` is.
    pub fn reaches(&self, peer: IpAddr, is_ipv6: bool) -> bool {
        let outlets = self.outlets.borrow();
        let mut joined = outlets.iter().filter(|outlet| outlet.ip.is_ipv6() == is_ipv6 && !outlet.ip.is_loopback());
        joined.any(|outlet| outlet.interface.nets.iter().any(|net| net.contains(&peer)))
    }

    /// Where an announce says that the control port is, if we may dial that.
    pub fn control(&self, heard: &Heard) -> Option<Address> {
        let named = heard.fields.text("control").parse::<Address>().ok().and_then(|control| control.socket());
        let port = heard.fields.at("port").as_u64().and_then(|port| u16::try_from(port).ok());
        let port = named.map(|named| named.port()).or(port);
        // A wrong `control` is a fault to report, so the sender's own address serves instead.
        let claims = named.into_iter().chain(port.map(|port| SocketAddr::new(heard.from.ip(), port)));
        claims.into_iter().find_map(|claim| self.dialable(claim, heard))
    }

    pub fn dialable(&self, claim: SocketAddr, heard: &Heard) -> Option<Address> {
        self.network.announced(&self.lan.borrow(), claim, heard.from)
    }

    pub fn count_only(&self, source: IpAddr) {
        self.log.send_modify(|log| log.source = Some(source));
    }

    pub fn read<T>(&self, read: impl FnOnce(&Log) -> T) -> T {
        read(&self.log.borrow())
    }

    /// Waits until `find` yields something.
    pub async fn until<T>(&self, patience: Duration, mut find: impl FnMut(&Log) -> Option<T>) -> Option<T> {
        let _ = timeout(patience, self.log.subscribe().wait_for(|log| find(log).is_some())).await;
        self.read(find)
    }

    /// The device's Bonjour record, once it `is_wanted`. Each attempt has a new browser, because a cache that has
    /// seen several versions within a second cannot say which is the latest.
    pub async fn record(&self, patience: Duration, is_wanted: impl Fn(&Record) -> bool) -> Judged<Option<Arc<Record>>> {
        let (end, broken) =
            (Instant::now() + patience, |error| Miss::Unseen(format!("This machine has no mDNS: {error}.")));
        while Instant::now() < end {
            let browser = Browser(self.network.browser().map_err(broken)?);
            let (events, attempt) = (browser.0.browse(MDNS_SERVICE).map_err(broken)?, end.min(Instant::now() + BROWSE));
            while let Ok(Ok(event)) = timeout_at(attempt, events.recv_async()).await {
                let ServiceEvent::ServiceResolved(service) = event else { continue };
                let record = Arc::new(Record::new(&service, self.network.resolved(&self.lan.borrow(), &service)));
                if record.txt.text("id") == self.id || record.host.eq_ignore_ascii_case(&format!("{}.local.", self.id))
                {
                    self.log.send_modify(|log| keep(&mut log.records, record.clone()));
                    if is_wanted(&record) {
                        return Ok(Some(record));
                    }
                }
            }
        }
        Ok(None)
    }

    /// The first announce after `since`.
    pub async fn announce(&self, since: Instant, patience: Duration) -> Option<Arc<Heard>> {
        self.until(patience, |log| log.since(since, "announce").next().cloned()).await
    }
}

impl Log {
    /// The datagrams of one kind from the source that is counted.
    pub fn since(&self, since: Instant, kind: &str) -> impl DoubleEndedIterator<Item = &Arc<Heard>> {
        let is_counted = |heard: &Heard| self.source.is_none_or(|source| source == heard.from.ip());
        self.heard.iter().filter(move |heard| heard.at > since && heard.is(kind) && is_counted(heard))
    }
}

impl Heard {
    pub fn is(&self, kind: &str) -> bool {
        self.fields.text("kind") == kind
    }

    pub fn evidence(&self) -> &[Said] {
        std::slice::from_ref(&self.said)
    }
}

impl Record {
    pub fn evidence(&self) -> &[Said] {
        std::slice::from_ref(&self.said)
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
            txt: lengthen(txt),
            said: Said::received(&Value::from(shown).to_string()),
        }
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = self.0.shutdown();
    }
}

async fn hear(id: String, mut multicast: Multicast, log: watch::Sender<Log>) {
    loop {
        let (bytes, from) = multicast.next_bytes().await;
        let (at, size) = (Instant::now(), bytes.len());
        if let Some(Datagram::Query(query)) = Datagram::parse(bytes) {
            log.send_modify(|log| keep(&mut log.queries, (at, query)));
        } else if let Parsed { said, fields: Some(fields), flaw } = Parsed::new(bytes)
            && fields.text("id") == id
        {
            let has_short_keys = fields.has("v") && !fields.has("version");
            let fields = if has_short_keys { lengthen(fields) } else { fields };
            let heard = Heard { at, from, size, said, fields, has_short_keys, flaw };
            log.send_modify(|log| keep(&mut log.heard, heard.into()));
        }
    }
}

fn keep<T>(kept: &mut VecDeque<T>, item: T) {
    if kept.len() == MAX_KEPT {
        kept.pop_front();
    }
    kept.push_back(item);
}
