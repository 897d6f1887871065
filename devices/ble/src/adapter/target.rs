//! One caller's handle on one peripheral. Each method gives the result of BLEA's command of that name.

use std::{sync::Arc, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use bmahs_device::Progress;
use bmahs_protocol::{Fields, fields};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::time::{Instant, timeout};
use uuid::Uuid;

use super::{Owners, Problem, Reply, Request, meaning, meaning::Meaning, op::TIMEOUT, shape};
use crate::{
    central::{Connection, Sent},
    decode::uuid16,
    fleet::Fleet,
    radio::{Characteristic, Error, Properties, Selector, Sighting, Table},
};

/// The longest value that an attribute can have.
const MAX_VALUE: usize = 512;
/// An ATT write spends this much of the MTU on its opcode and handle.
const WRITE_HEADER: u16 = 3;
const CLIENT_CONFIGURATION: Uuid = uuid16(0x2902);

/// Its link is made when first needed, and is kept for the caller's next call.
pub struct Target {
    pub sighting: Sighting,
    /// For each connection and request, if the caller has said.
    pub timeout: Option<Duration>,
    pub(super) progress: Progress,
    fleet: Arc<Fleet>,
    owners: Arc<Owners>,
    owner: Arc<str>,
    sent: Sent,
    /// When the work for the next result began.
    began: Mutex<Instant>,
}

#[derive(Clone, Debug)]
pub struct Write {
    pub characteristic: Selector,
    pub value: Vec<u8>,
    /// With none, a response is asked for wherever the characteristic gives one.
    pub response: Option<bool>,
    pub read_back: bool,
}

/// Bytes as a caller gives them: in exactly one of these.
#[derive(Clone, Debug, Default, serde::Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Payload {
    pub hex: Option<String>,
    pub text: Option<String>,
    pub base64: Option<String>,
}

impl Target {
    pub(super) fn new(request: &Request, sighting: Sighting) -> Self {
        Self {
            sighting,
            timeout: request.seconds("timeout"),
            progress: request.context.progress.clone(),
            fleet: request.fleet.clone(),
            owners: request.owners.clone(),
            owner: request.context.owner.clone(),
            sent: request.sent.clone(),
            began: request.began.into(),
        }
    }

    /// The peripheral's turn, on a sound link. Its writes need the grant of raw writes.
    pub async fn open(&self) -> Result<Connection, Problem> {
        let connection = self.attach().await?;
        // A link that is found open may be that of a command which has just exited, and about to fall.
        if connection.settle().await.is_ok() {
            return Ok(connection);
        }
        drop(connection);
        self.attach().await
    }

    async fn attach(&self) -> Result<Connection, Problem> {
        let address = self.sighting.address;
        if !self.owners.make_room(&self.owner, address)? {
            self.progress.report("Connecting");
        }
        // Unless the caller says otherwise, a slow sensor gets the time that it needs.
        let opening = timeout(self.timeout.unwrap_or(TIMEOUT * 6), self.fleet.central.open(address));
        let connection = opening.await.map_err(|_| Error::TimedOut("connecting"))??;
        self.owners.keep(&self.owner, address, connection.hold());
        Ok(connection.raw(self.timeout.unwrap_or(TIMEOUT)).reporting_to(&self.sent))
    }

    /// Gives up the link, so that the next use makes a new one unless somebody else keeps it.
    pub async fn disconnect(&self) {
        self.owners.disconnect(&self.owner, self.sighting.address).await;
    }

    pub async fn table(&self) -> Result<Table, Problem> {
        Ok(self.open().await?.table().clone())
    }

    pub async fn inspect(&self) -> Reply {
        let connection = self.open().await?;
        let table = connection.table();
        let mut body = fields! { "profile_summary": shape::summary(table), "profile": shape::profile(table) };
        body.extend(mtu_fields(&connection));
        Ok(self.result("inspect", body))
    }

    pub async fn mtu(&self) -> Reply {
        Ok(self.result("mtu", mtu_fields(&self.open().await?)))
    }

    /// Reads a page of the readable characteristics. One that fails does not stop the rest.
    pub async fn probe(&self, offset: usize, limit: usize, with_profile: bool) -> Reply {
        let table = self.table().await?;
        let readable: Vec<_> = table.characteristics().filter(|it| it.properties.readable()).collect();
        let (mut reads, mut unreachable) = (Vec::new(), None);
        for (index, characteristic) in readable.iter().enumerate().skip(offset).take(limit) {
            self.progress.report(format!("Reading characteristic {} of {}", index + 1, readable.len()));
            let outcome = match unreachable.clone() {
                Some(problem) => Err(problem),
                None => match self.open().await {
                    Ok(connection) => self.value(connection, &table.selector(characteristic), None).await,
                    Err(problem) => Err(unreachable.insert(problem).clone()),
                },
            };
            let mut read = fields! { "ok": outcome.is_ok(), "characteristic": characteristic.uuid };
            read.extend(shape::instance(&table, characteristic));
            read.extend(outcome.unwrap_or_else(|problem| fields! { "error": problem.to_fields() }));
            reads.push(read);
        }
        let profile = with_profile.then(|| shape::profile(&table));
        Ok(self.result("probe", shape::probe(&table, offset, limit, reads, profile)))
    }

    /// Reads a characteristic, or one of its descriptors.
    pub async fn read(&self, selector: &Selector, descriptor: Option<Uuid>) -> Reply {
        Ok(self.result("read", self.value(self.open().await?, selector, descriptor).await?))
    }

    /// Writes once. If reading back then fails, the result is not `ok` and still says what was written.
    pub async fn write(&self, write: &Write) -> Reply {
        self.check_write()?;
        let mut connection = self.open().await?;
        let characteristic = writable(&connection, write)?;
        let mut body = fields! { "characteristic": characteristic.uuid };
        body.extend(self.send(&mut connection, &characteristic, write).await?);
        Ok(self.result("write", body))
    }

    pub async fn write_descriptor(&self, write: &Write, descriptor: Uuid) -> Reply {
        self.check_write()?;
        if descriptor == CLIENT_CONFIGURATION {
            return Err(Problem::config(
                "Descriptor 2902 belongs to the system. Subscribe to switch notifications on.",
            ));
        }
        let mut connection = self.open().await?;
        let characteristic = connection.table().find(&write.characteristic)?.clone();
        connection.write_descriptor(&characteristic, descriptor, write.value.clone()).await?;
        let handle = characteristic.require_descriptor(descriptor)?.handle;
        let mut body = fields! { "characteristic": characteristic.uuid, "descriptor": descriptor };
        body.extend(written(write, true));
        if write.read_back {
            put_read_back(&mut body, connection.read(handle).await.map(|value| (value, None)));
        }
        Ok(self.result("write", body))
    }

    /// Refuses, without connecting, a peripheral that has no grant of raw writes.
    pub fn check_write(&self) -> Result<(), Problem> {
        let address = self.sighting.address;
        let granted = self.fleet.central.guard().check_raw_peripheral(address);
        granted.map_err(|error| Problem::from(error).with("expected_device", address.to_string()))
    }

    /// Puts around `body` what every result has.
    pub fn result(&self, operation: &str, body: Fields) -> Fields {
        let began = std::mem::replace(&mut *self.began.lock(), Instant::now());
        let (device, timeout) = (shape::device(&self.sighting), self.timeout.unwrap_or(TIMEOUT));
        let mut result = shape::result(operation, device, body, timeout, began.elapsed());
        if self.owners.take_relinked(&self.owner, self.sighting.address) {
            result.insert("reconnected".into(), true.into());
        }
        result
    }

    pub(super) async fn meaning(&self, connection: &mut Connection, of: &Characteristic) -> Result<Meaning, Error> {
        let peripheral =
            self.fleet.member(self.sighting.address).unwrap_or_else(|| self.fleet.newcomer(&self.sighting));
        let profile = peripheral.with_state(|state| state.profile.clone());
        Meaning::learn(connection, of, profile.as_deref()).await
    }

    pub(super) async fn send(&self, connection: &mut Connection, to: &Characteristic, write: &Write) -> Reply {
        let mut body = written(write, connection.write(to, write.value.clone(), write.response).await?);
        if write.read_back {
            put_read_back(&mut body, self.decoded(connection, to).await);
        }
        Ok(body)
    }

    async fn decoded(&self, connection: &mut Connection, of: &Characteristic) -> Result<Read, Error> {
        let value = connection.read(of.handle).await?;
        // The value is good even if the descriptor that would explain it cannot be had.
        let decoded = self.meaning(connection, of).await.ok().and_then(|meaning| meaning.of(&value));
        Ok((value, decoded))
    }

    /// A kept link may have died unnoticed, so a read that fails on one is tried once more on a new one.
    async fn value(&self, mut connection: Connection, selector: &Selector, descriptor: Option<Uuid>) -> Reply {
        let outcome = self.value_on(&mut connection, selector, descriptor).await;
        if outcome.is_ok() || !connection.was_stale() {
            return outcome;
        }
        drop(connection);
        self.value_on(&mut self.open().await?, selector, descriptor).await
    }

    async fn value_on(&self, connection: &mut Connection, selector: &Selector, descriptor: Option<Uuid>) -> Reply {
        let characteristic = connection.table().find(selector)?.clone();
        let mut body = fields! { "characteristic": characteristic.uuid };
        let (value, decoded) = match descriptor {
            Some(uuid) => {
                let value = connection.read(characteristic.require_descriptor(uuid)?.handle).await?;
                body.insert("descriptor".into(), uuid.to_string().into());
                let decoded = meaning::of_descriptor(uuid, &value);
                (value, decoded)
            }
            None => self.decoded(connection, &characteristic).await?,
        };
        body.insert("data".into(), shape::bytes(&value));
        body.extend(decoded);
        Ok(body)
    }
}

/// Bytes, and the key `decoded` if their meaning is known.
type Read = (Vec<u8>, Option<(String, Value)>);

impl Payload {
    pub fn bytes(&self) -> Result<Vec<u8>, Problem> {
        let bytes = match (&self.hex, &self.text, &self.base64) {
            (Some(digits), None, None) => {
                let mut digits = digits.to_ascii_lowercase().replace("0x", "");
                digits.retain(|c| !c.is_whitespace() && !",:_-".contains(c));
                let bytes = hex::decode(digits).ok().filter(|bytes| !bytes.is_empty());
                bytes.ok_or_else(|| Problem::config("The hex must be one or more bytes, of two digits each."))?
            }
            (None, Some(text), None) => text.clone().into_bytes(),
            (None, None, Some(text)) => {
                BASE64_STANDARD.decode(text.trim()).map_err(|_| Problem::config("That is not valid base64."))?
            }
            _ => return Err(Problem::config("Give exactly one of hex, text and base64.")),
        };
        if bytes.len() > MAX_VALUE {
            return Err(Problem::config(format!("That is {} bytes, and one write holds {MAX_VALUE}.", bytes.len())));
        }
        Ok(bytes)
    }
}

/// The characteristic, once all that can be checked without sending has been.
pub(super) fn writable(connection: &Connection, write: &Write) -> Result<Characteristic, Problem> {
    let characteristic = connection.table().find(&write.characteristic)?;
    connection.may_write(characteristic)?;
    let properties = characteristic.properties;
    let response = write.response.unwrap_or(properties.any(Properties::WRITE));
    let room = connection.mtu().map_or(MAX_VALUE, |mtu| mtu.saturating_sub(WRITE_HEADER).into());
    let unfit = match response {
        true if !properties.any(Properties::WRITE) => "takes only writes without response".into(),
        false if !properties.any(Properties::WRITE_WITHOUT_RESPONSE) => "takes only writes with response".into(),
        false if write.value.len() > room => format!("takes {room} bytes at most in a write without response"),
        _ if write.read_back && !properties.readable() => "cannot be read back".into(),
        _ => return Ok(characteristic.clone()),
    };
    Err(Problem::config(format!("Characteristic {} {unfit}. Nothing was sent.", write.characteristic)))
}

fn written(write: &Write, response: bool) -> Fields {
    fields! { "written": shape::bytes(&write.value), "response": response, "read_back": null }
}

fn put_read_back(body: &mut Fields, outcome: Result<Read, Error>) {
    match outcome {
        Ok((value, decoded)) => {
            body.insert("read_back".into(), shape::bytes(&value));
            body.extend(decoded);
        }
        Err(error) => {
            let message =
                format!("The value was written, so do not write it again; but reading it back failed: {error}.");
            Problem::from(error).saying(message).fail(body);
        }
    }
}

fn mtu_fields(connection: &Connection) -> Fields {
    let mtu = connection.mtu();
    fields! { "mtu": mtu, "max_write_without_response": mtu.map(|mtu| mtu.saturating_sub(WRITE_HEADER)) }
}
