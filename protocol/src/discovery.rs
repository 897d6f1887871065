//! UDP datagrams and mDNS TXT records.

use std::{
    collections::HashSet,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    time::Duration,
};

use serde_json::Value;

use crate::{
    Address, DeviceId, Dialect, Fields, Hello, Identity, Status, Transition, common,
    json::{Lenient, put},
};

pub const GROUP_V4: Ipv4Addr = Ipv4Addr::new(239, 255, 42, 42);
pub const GROUP_V6: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 0x4242);
pub const PORT: u16 = 5354;
pub const MAX_DATAGRAM: usize = 1400;
pub const MDNS_SERVICE: &str = "_bmahs._tcp.local.";
const MAX_TXT_ENTRY: usize = 255;

#[derive(Debug, PartialEq)]
pub enum Datagram {
    Announce(Box<Announce>),
    Query(Query),
    Goodbye(Goodbye),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Announce {
    pub identity: Identity,
    pub status: Status,
    /// A TXT record has none, because the SRV record gives it.
    pub control: Option<Address>,
    /// The time between announces.
    pub heartbeat: Duration,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Query {
    pub sender: String,
    /// The types of device that should answer, separated by commas.
    pub want: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Goodbye {
    pub id: DeviceId,
    pub ip: Option<IpAddr>,
    pub port: Option<u16>,
}

impl Datagram {
    /// Returns `None` for anything that is not a BMAHS 1.x datagram.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let fields: Fields = serde_json::from_slice(bytes).ok()?;
        let version = fields.number(&["version", "v"])?;
        let label = fields.text(&["protocol", "proto"])?;
        if version != 1.0 || !Dialect::understands(label) {
            return None;
        }
        let id = fields.text(&["id"])?;
        match fields.text(&["kind"])? {
            "announce" => Announce::read(&fields).map(|announce| Self::Announce(Box::new(announce))),
            "query" => Some(Self::Query(Query { sender: id.to_owned(), want: fields.string(&["want"]) })),
            "goodbye" => {
                let id = DeviceId::parse(id).ok()?;
                Some(Self::Goodbye(Goodbye { id, ip: read_ip(&fields), port: read_port(&fields) }))
            }
            _ => None,
        }
    }
}

impl Announce {
    /// The default time between announces, which is also the shortest.
    pub const HEARTBEAT: Duration = Duration::from_secs(5);

    /// Returns how long the device may be silent before it is taken to have gone.
    pub fn lifetime(&self) -> Duration {
        (self.heartbeat * 12).clamp(Duration::from_secs(60), Duration::from_secs(1800))
    }

    pub fn from_txt<'a>(pairs: impl IntoIterator<Item = (&'a str, &'a str)>) -> Option<Self> {
        let mut fields = Fields::new();
        for (key, text) in pairs {
            let key = key.to_ascii_lowercase();
            let value = read_txt_value(&key, text);
            fields.insert(key, value);
        }
        // Python devices in 1.0 mode leave the label empty.
        if fields.text(&["protocol", "proto"]).is_some_and(|label| !Dialect::understands(label)) {
            return None;
        }
        Some(Self { control: None, ..Self::read(&fields)? })
    }

    fn read(fields: &Fields) -> Option<Self> {
        let control = match fields.text(&["control"]) {
            Some(control) => control.parse().ok(),
            None => read_ip(fields).zip(read_port(fields)).map(|socket| SocketAddr::from(socket).into()),
        };
        let heartbeat = match fields.number(&["hb"]) {
            Some(seconds) => Duration::from_secs_f64(seconds.clamp(5.0, 1e5)),
            None => Self::HEARTBEAT,
        };
        Some(Self { identity: Identity::read(fields).ok()?, status: Status::read(fields), control, heartbeat })
    }
}

impl Query {
    /// Returns true if a device of this type should answer. A query that names no type wants them all.
    pub fn wants(&self, kind: &str) -> bool {
        let wanted: Vec<_> = self.want.split(',').map(str::trim).filter(|want| !want.is_empty()).collect();
        let is_wanted = |name: &str| wanted.iter().any(|want| want.eq_ignore_ascii_case(name));
        wanted.is_empty() || is_wanted("*") || is_wanted("bmahs") || is_wanted(kind)
    }

    pub fn to_bytes(&self, unix: u64) -> Vec<u8> {
        let mut fields = header(Dialect::V1_2, "query", &self.sender, unix);
        put(&mut fields, "want", &*self.want);
        to_bytes(&fields)
    }
}

impl Hello {
    /// Returns the announce for the device at `control`, within [`MAX_DATAGRAM`].
    pub fn to_announce(&self, event: Transition, control: SocketAddr, ipv6: Option<Ipv6Addr>, unix: u64) -> Vec<u8> {
        let dialect = self.dialect;
        let security = self.security.to_announced_fields(dialect, self.identity.occupancy);
        let mut fields = header(dialect, "announce", self.id(), unix);
        self.identity.write(dialect, &mut fields);
        put_address(&mut fields, control);
        put(&mut fields, "ipv6", ipv6.map(|ip| ip.to_string()));
        put(&mut fields, "control", Address::from(control).to_string());
        put(&mut fields, dialect.key("capabilities", "caps"), self.identity.capabilities.clone());
        put(&mut fields, dialect.key("security", "sec"), security);
        put(&mut fields, "event", event.name(dialect));
        self.status.write(&mut fields);
        self.fit_in_datagram(fields)
    }

    /// Serialises an announce, and leaves out as much as it must to fit. Nothing is lost, since the hello has it all.
    fn fit_in_datagram(&self, mut fields: Fields) -> Vec<u8> {
        let mut optional_keys = ["summary", "model", "ipv6"].into_iter();
        let mut capability_bytes = MAX_DATAGRAM;
        loop {
            let bytes = to_bytes(&fields);
            if bytes.len() <= MAX_DATAGRAM {
                return bytes;
            }
            if let Some(key) = optional_keys.next() {
                fields.shift_remove(key);
            } else if capability_bytes > 0 {
                capability_bytes = capability_bytes * 3 / 4;
                let capabilities = self.capabilities_within(capability_bytes);
                fields.insert(self.dialect.key("capabilities", "caps").into(), capabilities.into());
            } else {
                shorten_texts(&mut fields);
                return to_bytes(&fields);
            }
        }
    }

    pub fn to_goodbye(&self, control: SocketAddr, unix: u64) -> Vec<u8> {
        let mut fields = header(self.dialect, "goodbye", self.id(), unix);
        put(&mut fields, "type", shorten(&self.identity.kind, 63));
        put(&mut fields, self.dialect.key("service", "svc"), shorten(&self.identity.service, 63));
        put(&mut fields, "name", shorten(&self.identity.name, 120));
        put_address(&mut fields, control);
        fields.extend(crate::fields! { "state": "offline", "event": "offline" });
        to_bytes(&fields)
    }

    /// Returns the TXT record, with each entry within DNS's 255 bytes.
    pub fn to_txt(
        &self,
        event: Transition,
        ip: Option<Ipv4Addr>,
        ipv6: Option<Ipv6Addr>,
    ) -> Vec<(&'static str, String)> {
        let identity = &self.identity;
        let security = self.security.to_announced_fields(self.dialect, identity.occupancy);
        let security: Vec<_> = security.values().filter_map(Value::as_str).collect();
        let entries = [
            ("txtvers", "1".to_owned()),
            ("protocol", identity.protocol.clone()),
            ("type", identity.kind.clone()),
            ("service", identity.service.clone()),
            ("id", identity.id.to_string()),
            ("name", identity.name.clone()),
            ("capabilities", self.capabilities_within(240).join(",")),
            ("security", security.join(",")),
            ("state", self.status.state.clone()),
            ("busy", u8::from(self.status.busy).to_string()),
            ("summary", identity.summary.chars().take(80).collect()),
            ("model", identity.model.clone()),
            ("ip", ip.map(|ip| ip.to_string()).unwrap_or_default()),
            ("ipv6", ipv6.map(|ip| ip.to_string()).unwrap_or_default()),
            ("event", event.name(self.dialect).to_owned()),
            ("holder", self.status.holder.clone().unwrap_or_default()),
        ];
        let mut record = Vec::new();
        for (key, text) in entries {
            if !text.is_empty() {
                let room = MAX_TXT_ENTRY - key.len() - "=".len();
                record.push((key, truncate(&text, room).to_owned()));
            }
        }
        record
    }

    /// Returns the protocol's own capabilities, and as many others as fit in a comma list of `bytes`.
    fn capabilities_within(&self, bytes: usize) -> Vec<&str> {
        let is_core = |name: &str| common::contains(name) || matches!(name, "ui" | "tap" | "swipe");
        let mut seen = HashSet::new();
        let mut distinct: Vec<_> = self.identity.capabilities.iter().map(String::as_str).collect();
        distinct.retain(|name| seen.insert(*name));

        let mut used: usize = distinct.iter().filter(|name| is_core(name)).map(|name| name.len() + 1).sum();
        let mut listed = Vec::new();
        for name in distinct {
            if !is_core(name) {
                used += name.len() + 1;
                if used > bytes {
                    continue;
                }
            }
            listed.push(name);
        }
        listed
    }
}

fn header(dialect: Dialect, kind: &str, id: &str, unix: u64) -> Fields {
    crate::fields! {
        dialect.key("version", "v"): 1,
        dialect.key("protocol", "proto"): dialect.label(),
        "kind": kind,
        dialect.key("timestamp", "ts"): unix,
        "id": id,
    }
}

fn put_address(fields: &mut Fields, control: SocketAddr) {
    if control.is_ipv4() && !control.ip().is_loopback() {
        put(fields, "ip", control.ip().to_string());
    }
    put(fields, "port", control.port());
}

/// Gives the text of a TXT entry the type that the same field has in a datagram.
fn read_txt_value(key: &str, text: &str) -> Value {
    match key {
        "capabilities" | "caps" => text.split(',').map(str::trim).filter(|name| !name.is_empty()).collect(),
        // The text is "scope,auth,occupancy".
        "security" | "sec" => crate::fields! { "occupancy": text.split(',').nth(2).map(str::trim) }.into(),
        "busy" => (text == "1").into(),
        "hb" => text.parse::<f64>().ok().into(),
        _ => Value::from(text),
    }
}

fn read_ip(fields: &Fields) -> Option<IpAddr> {
    fields.text(&["ip", "ipv6"])?.parse().ok()
}

fn read_port(fields: &Fields) -> Option<u16> {
    u16::try_from(fields.get("port")?.as_u64()?).ok().filter(|port| *port != 0)
}

fn truncate(text: &str, bytes: usize) -> &str {
    &text[..text.floor_char_boundary(bytes)]
}

/// Shortens the free texts of an announce. The id and the address stay whole, or they would be another device's.
fn shorten_texts(fields: &mut Fields) {
    for (key, value) in fields {
        match (key.as_str(), value) {
            ("type" | "service" | "svc" | "name" | "state" | "holder", Value::String(text)) => {
                *text = shorten(text, 63);
            }
            ("security" | "sec", Value::Object(security)) => {
                for value in security.values_mut() {
                    *value = shorten(value.as_str().unwrap_or_default(), 16).into();
                }
            }
            _ => {}
        }
    }
}

/// Truncates a text, and replaces its control characters, which JSON would spell in six bytes each.
fn shorten(text: &str, bytes: usize) -> String {
    truncate(text, bytes).replace(char::is_control, " ")
}

fn to_bytes(fields: &Fields) -> Vec<u8> {
    serde_json::to_vec(fields).expect("JSON values serialise")
}
