//! A device's description of itself.

use std::{collections::HashSet, sync::Arc, time::Duration};

use serde_json::Value;

use crate::{
    Address, DeviceId, Dialect, Direction, Endpoint, Envelope, Failure, Fields, Malformed, Occupancy, Operation,
    Status, common,
    json::{Lenient, parse_object, put},
};

pub const MAX_OPERATIONS: usize = 512;
/// The most entries that `deny` or `confirm` may have. Both lists are searched once for every operation.
const MAX_TAGS: usize = 1024;
/// The keys that have two spellings.
const SYNONYMS: [[&str; 2]; 6] = [
    ["operations", "ops"],
    ["constraint", "hint"],
    ["security", "sec"],
    ["capabilities", "caps"],
    ["service", "svc"],
    ["protocol", "proto"],
];

#[derive(Clone, Debug, PartialEq)]
pub struct Hello {
    pub identity: Identity,
    /// How this device's control messages are framed and spelt.
    pub dialect: Dialect,
    /// One sentence on correct use. Older dialects call it `hint`.
    pub constraint: String,
    /// The list is shared, so that a thousand devices of one model cost one list.
    pub operations: Arc<[Operation]>,
    pub security: Security,
    pub endpoints: Vec<Endpoint>,
    /// This is true if the device says that it sends `event` notifications.
    pub notifies: bool,
    /// The width and the height of the device's screen, in pixels.
    pub screen: Option<(u16, u16)>,
    pub control: Option<Address>,
    /// This is random for each run of a device, so that one device on two addresses is not taken for twins. It is our
    /// extension.
    pub instance: String,
    pub status: Status,
}

/// What announces and hellos both say of a device.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Identity {
    pub id: DeviceId,
    /// The protocol's label, such as `bmahs/1.2`. It is only shown, and does not decide the dialect.
    pub protocol: String,
    /// The field `type`, which is a lower-case English word.
    pub kind: String,
    pub service: String,
    pub name: String,
    pub summary: String,
    pub model: String,
    pub capabilities: Vec<String>,
    pub occupancy: Occupancy,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Security {
    pub scope: String,
    pub auth: String,
    pub allow: Vec<String>,
    pub deny: Vec<String>,
    /// Methods that a person must approve at the device.
    pub confirm: Vec<String>,
    pub confirm_timeout: Option<u32>,
    pub notes: String,
}

impl Hello {
    /// Describes a last-wins 1.2 device with no operations yet. An `id` that does not conform is changed until it does.
    pub fn new(id: &str, kind: &str, name: impl Into<String>, summary: impl Into<String>) -> Self {
        let forbidden = ["write-filesystem", "exec", "network-fetch", "cloud-upload", "camera-mic-capture"];
        Self {
            identity: Identity {
                id: DeviceId::from_name(id),
                protocol: Dialect::V1_2.label().into(),
                kind: kind.into(),
                service: format!("{kind}/1"),
                name: name.into(),
                summary: summary.into(),
                model: String::new(),
                capabilities: Vec::new(),
                occupancy: Occupancy::LastWins,
            },
            dialect: Dialect::V1_2,
            constraint: String::new(),
            operations: Arc::default(),
            security: Security {
                scope: "lan".into(),
                auth: "none".into(),
                deny: forbidden.map(String::from).into(),
                notes: "Anyone on the LAN can use it.".into(),
                ..Security::default()
            },
            endpoints: Vec::new(),
            notifies: false,
            screen: None,
            control: None,
            instance: String::new(),
            status: Status::default(),
        }
    }

    pub fn operations(mut self, operations: impl IntoIterator<Item = Operation>) -> Self {
        self.operations = self.operations.iter().cloned().chain(operations).collect();
        self
    }

    pub fn model(mut self, model: impl Into<String>) -> Self {
        self.identity.model = model.into();
        self
    }

    pub fn constraint(mut self, constraint: impl Into<String>) -> Self {
        self.constraint = constraint.into();
        self
    }

    pub fn exclusive(mut self) -> Self {
        self.identity.occupancy = Occupancy::Exclusive;
        self
    }

    /// Makes `action` wait for a person's approval at the device.
    pub fn confirm(mut self, action: &str) -> Self {
        self.security.confirm.push(action.into());
        self
    }

    /// Sets how long the person has to approve, from 5 to 300 seconds.
    pub fn confirm_timeout(mut self, seconds: u32) -> Self {
        self.security.confirm_timeout = Some(seconds.clamp(5, 300));
        self
    }

    pub fn screen(mut self, width: u16, height: u16) -> Self {
        self.screen = Some((width, height));
        self
    }

    /// Adds `tap` and `swipe` to a screen.
    pub fn touch(self) -> Self {
        self.operations(common::touch_operations())
    }

    pub fn endpoint(mut self, endpoint: Endpoint) -> Self {
        self.endpoints.push(endpoint);
        self
    }

    pub fn dialect(mut self, dialect: Dialect) -> Self {
        self.dialect = dialect;
        self.identity.protocol = dialect.label().into();
        self
    }

    pub fn id(&self) -> &DeviceId {
        &self.identity.id
    }

    pub fn is_exclusive(&self) -> bool {
        self.identity.occupancy == Occupancy::Exclusive
    }

    pub fn operation(&self, action: &str) -> Option<&Operation> {
        self.operations.iter().find(|operation| operation.name == action)
    }

    /// Parses the first line of a control connection.
    pub fn parse(line: &[u8]) -> Result<Self, Malformed> {
        let message = parse_object(line)?;
        let is_notification = message.text(&["jsonrpc"]) == Some("2.0") && !message.contains_key("id");
        if is_notification
            && message.text(&["method"]) == Some("hello")
            && let Some(params) = message.object(&["params"])
        {
            return Self::read(params, Envelope::JsonRpc);
        }
        if message.text(&["action"]) == Some("hello") {
            return Self::read(&message, Envelope::Flat);
        }
        Err(Malformed::new("its first line is not a BMAHS hello"))
    }

    /// Returns this hello, brought up to date by a result of `describe`, which has only some of its fields.
    pub fn described(&self, result: &Fields) -> Result<Self, Malformed> {
        if result.any(&["operations", "ops"]).is_none() {
            return Err(Malformed::new("its description lists no operations"));
        }
        let mut merged = self.to_fields();
        // The result may use the other spelling of a key, and the old value must not win over it.
        let is_replaced = |key: &str| SYNONYMS.iter().any(|pair| pair.contains(&key) && result.any(pair).is_some());
        // A result leaves these out when nobody holds the device.
        let is_occupancy = |key: &str| matches!(key, "holder" | "until" | "busy");
        merged.retain(|key, _| !is_replaced(key) && !is_occupancy(key));
        merged.extend(result.clone());
        let updated = Self::read(&merged, self.dialect.envelope())?;
        Ok(Self { dialect: self.dialect, ..updated })
    }

    /// Returns the line that opens a control connection, with its newline.
    pub fn to_line(&self, extra: Fields) -> String {
        let mut fields = self.to_fields();
        fields.extend(extra);
        let message = match self.dialect.envelope() {
            Envelope::JsonRpc => crate::fields! { "jsonrpc": "2.0", "method": "hello", "params": fields },
            Envelope::Flat => {
                let mut message = crate::fields! { "ok": true, "action": "hello" };
                message.extend(fields);
                message
            }
        };
        format!("{}\n", Value::Object(message))
    }

    pub fn to_fields(&self) -> Fields {
        let mut fields = Fields::new();
        let operations: Vec<_> = self.operations.iter().map(|operation| operation.to_fields(self.dialect)).collect();
        put(&mut fields, "protocol", &*self.identity.protocol);
        self.identity.write(self.dialect, &mut fields);
        fields.insert("capabilities".into(), self.identity.capabilities.clone().into());
        put(&mut fields, "constraint", &*self.constraint);
        // The Python gateway reads only `hint`, in every dialect.
        put(&mut fields, "hint", &*self.constraint);
        fields.insert(self.dialect.key("operations", "ops").into(), operations.into());
        fields.insert("security".into(), self.security.to_fields(self.dialect, self.identity.occupancy).into());
        put(&mut fields, "endpoints", self.endpoints.iter().map(Endpoint::to_fields).collect::<Vec<_>>());
        put(&mut fields, "notifications", self.notifies.then_some(["event"]));
        put(&mut fields, "width", self.screen.map(|(width, _)| width));
        put(&mut fields, "height", self.screen.map(|(_, height)| height));
        put(&mut fields, "control", self.control.as_ref().map(Address::to_string));
        put(&mut fields, "instance", &*self.instance);
        self.status.write(&mut fields);
        fields
    }

    fn read(fields: &Fields, envelope: Envelope) -> Result<Self, Malformed> {
        let identity = Identity::read(fields)?;
        if identity.protocol.starts_with("bmahs") && !Dialect::understands(&identity.protocol) {
            return Err(Malformed::new("it speaks another major version of BMAHS"));
        }
        let declared = fields.array(&["operations", "ops"]);
        if declared.len() > MAX_OPERATIONS {
            return Err(Malformed(format!("it declares {} operations; the limit is {MAX_OPERATIONS}", declared.len())));
        }
        let security = fields.object(&["security", "sec"]).map(Security::read).unwrap_or_default();
        if security.deny.len() > MAX_TAGS || security.confirm.len() > MAX_TAGS {
            return Err(Malformed(format!("its `deny` or `confirm` is too long; the limit is {MAX_TAGS}")));
        }
        let dialect = match envelope {
            Envelope::JsonRpc => Dialect::V1_2,
            Envelope::Flat if fields.contains_key("ops") => Dialect::Legacy,
            Envelope::Flat if Occupancy::read(fields).is_some() => Dialect::V1_1,
            Envelope::Flat => Dialect::V1_0,
        };
        let pixels = |key| u16::try_from(fields.get(key)?.as_u64()?).ok();
        Ok(Self {
            identity,
            dialect,
            constraint: fields.string(&["constraint", "hint"]),
            operations: read_operations(declared),
            security,
            endpoints: fields.array(&["endpoints"]).iter().filter_map(Endpoint::read).collect(),
            notifies: fields.strings(&["notifications"]).iter().any(|name| name == "event"),
            screen: pixels("width").zip(pixels("height")),
            control: fields.text(&["control"]).and_then(|control| control.parse().ok()),
            instance: fields.string(&["instance"]),
            status: Status::read(fields),
        })
    }

    /// Finds the endpoint that has this direction and exactly this id. Without an id, there must be only one.
    pub fn find_endpoint(&self, direction: Direction, id: Option<&str>) -> Result<&Endpoint, Failure> {
        let candidates: Vec<_> = self.endpoints.iter().filter(|endpoint| endpoint.direction == direction).collect();
        let device = self.id();
        let noun = direction.name();
        let problem = match (id, candidates.as_slice()) {
            (Some(id), _) => match candidates.iter().find(|endpoint| endpoint.id == id) {
                Some(found) => return Ok(found),
                None => format!("{device:?} has no such media {noun}."),
            },
            (None, [only]) => return Ok(only),
            (None, []) => format!("{device:?} has no media {noun}."),
            (None, _) => format!("{device:?} has several media {noun}s. Name one."),
        };
        let ids: Vec<_> = candidates.iter().map(|endpoint| endpoint.id.as_str()).collect();
        Err(Failure::bad_arg(problem).with("candidates", ids))
    }

    /// Returns true if `action` is one of the protocol's own methods for this device's endpoints.
    pub fn is_stream_method(&self, action: &str) -> bool {
        let methods = [common::STREAM_START, common::STREAM_ACCEPT, common::STREAM_JOIN, common::STREAM_STOP];
        !self.endpoints.is_empty() && methods.contains(&action)
    }

    /// Returns true if a media connection begins with the token, as it does before 1.1.
    pub fn has_media_handshake(&self) -> bool {
        self.dialect < Dialect::V1_1
    }
}

impl Identity {
    /// Writes the fields that `info` answers with, except for the status.
    pub fn write(&self, dialect: Dialect, fields: &mut Fields) {
        put(fields, "id", &*self.id);
        put(fields, "type", &*self.kind);
        put(fields, dialect.key("service", "svc"), &*self.service);
        put(fields, "name", &*self.name);
        put(fields, "summary", &*self.summary);
        put(fields, "model", &*self.model);
        put(fields, "occupancy", (dialect >= Dialect::V1_1).then_some(self.occupancy.name()));
    }

    pub(crate) fn read(fields: &Fields) -> Result<Self, Malformed> {
        Ok(Self {
            id: DeviceId::parse(fields.text(&["id"]).unwrap_or_default())?,
            protocol: fields.string(&["protocol", "proto"]),
            kind: fields.string(&["type"]),
            service: fields.string(&["service", "svc"]),
            name: fields.string(&["name"]),
            summary: fields.string(&["summary"]),
            model: fields.string(&["model"]),
            capabilities: fields.strings(&["capabilities", "caps"]),
            occupancy: Occupancy::read(fields).unwrap_or_default(),
        })
    }
}

impl Security {
    /// Returns how long the device may wait for a person before it answers `action`, or `None` if it will not ask.
    pub fn confirmation(&self, action: &str) -> Option<Duration> {
        if !self.confirm.iter().any(|name| name == action) {
            return None;
        }
        let seconds = self.confirm_timeout.unwrap_or(30).clamp(5, 300);
        Some(Duration::from_secs(seconds.into()))
    }

    /// Returns true if `deny` names the action. Its tags are free-form, so only an equal name links one to a method.
    pub fn denies(&self, action: &str) -> bool {
        self.deny.iter().any(|tag| tag == action)
    }

    /// Returns the part that announces carry.
    pub(crate) fn to_announced_fields(&self, dialect: Dialect, occupancy: Occupancy) -> Fields {
        let mut fields = crate::fields! { "scope": self.scope, "auth": self.auth };
        put(&mut fields, "occupancy", (dialect >= Dialect::V1_1).then_some(occupancy.name()));
        fields
    }

    pub fn to_fields(&self, dialect: Dialect, occupancy: Occupancy) -> Fields {
        let mut fields = self.to_announced_fields(dialect, occupancy);
        put(&mut fields, "allow", self.allow.clone());
        fields.insert("deny".into(), self.deny.clone().into());
        put(&mut fields, "confirm", self.confirm.clone());
        put(&mut fields, "confirm_timeout", self.confirm_timeout);
        put(&mut fields, "notes", &*self.notes);
        fields
    }

    fn read(fields: &Fields) -> Self {
        Self {
            scope: fields.string(&["scope"]),
            auth: fields.string(&["auth"]),
            allow: fields.strings(&["allow"]),
            deny: fields.strings(&["deny"]),
            confirm: fields.strings(&["confirm"]),
            confirm_timeout: fields.number(&["confirm_timeout"]).map(|seconds| seconds.ceil() as u32),
            notes: fields.string(&["notes"]),
        }
    }
}

/// Reads the operations of a hello. Of two with one name, the first is kept.
fn read_operations(declared: &[Value]) -> Arc<[Operation]> {
    let mut names = HashSet::new();
    let mut operations = Vec::new();
    for operation in declared.iter().filter_map(Operation::read) {
        if names.insert(operation.name.clone()) {
            operations.push(operation);
        }
    }
    operations.into()
}
