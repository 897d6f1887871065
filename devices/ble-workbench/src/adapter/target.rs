//! One caller's handle on one peripheral. Each method gives the result of BLEA's command of that name.

use std::{sync::Arc, time::Duration};

use bmahs_ble::{
    central::{Connection, Right, Sent, Terms},
    fleet::Fleet,
    radio::{Characteristic, Error, Sighting, Table},
};
use bmahs_ble_decode::Selector;
use bmahs_device::Progress;
use bmahs_protocol::{Fields, fields};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::time::Instant;
use uuid::Uuid;

use super::{Owners, Reply, Request, op::TIMEOUT};
use crate::{
    blea,
    meaning::{self, Meaning},
    problem::Problem,
};

/// Its link is made when first needed, and is kept for the caller's next call.
pub struct Target {
    pub sighting: Sighting,
    /// For each connection and request, if the caller has said.
    pub timeout: Option<Duration>,
    pub(super) progress: Progress,
    pub(super) fleet: Arc<Fleet>,
    owners: Arc<Owners>,
    owner: Arc<str>,
    sent: Sent,
    /// Whether the caller may be shown the data of its advertisement.
    may_read: bool,
    /// When the work for the next result began.
    began: Mutex<Instant>,
}

/// Bytes, and the key `decoded` if their meaning is known.
pub(super) type Read = (Vec<u8>, Option<(String, Value)>);

impl Target {
    pub(super) fn new(request: &Request, sighting: Sighting) -> Self {
        Self {
            may_read: request.may_read(&sighting),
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
        let address = self.sighting.address;
        if !self.owners.make_room(&self.owner, address)? {
            self.progress.report("Connecting");
        }
        let terms = Terms {
            patience: self.timeout.unwrap_or(TIMEOUT),
            // Unless the caller says otherwise, a slow sensor gets the time that it needs.
            connecting: self.timeout.unwrap_or(TIMEOUT * 6),
            began: *self.began.lock(),
            ..Terms::new(Right::WriteRaw, &self.sent)
        };
        Ok(self.kept(self.fleet.central.open(address, terms).await?))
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
        let mut body = fields! { "profile_summary": blea::summary(table), "profile": blea::profile(table) };
        body.extend(mtu_fields(&connection));
        Ok(self.result("inspect", body))
    }

    pub async fn mtu(&self) -> Reply {
        Ok(self.result("mtu", mtu_fields(&self.open().await?)))
    }

    pub async fn probe(&self, offset: usize, limit: usize, with_profile: bool) -> Reply {
        let (table, mut reads) = (self.table().await?, Vec::new());
        let take = |characteristic: &Characteristic, outcome: Reply| {
            let mut read = fields! { "ok": outcome.is_ok(), "characteristic": characteristic.uuid };
            read.extend(blea::instance(&table, characteristic));
            read.extend(outcome.unwrap_or_else(|problem| fields! { "error": problem.to_fields() }));
            reads.push(read);
        };
        let readable: Vec<_> = table.characteristics().filter(|it| it.properties.readable()).collect();
        self.read_page(&table, &readable, offset, limit, take).await;
        let profile = with_profile.then(|| blea::profile(&table));
        Ok(self.result("probe", blea::probe(&table, offset, limit, reads, profile)))
    }

    /// Reads a page of `readable`. One that fails does not stop the rest.
    pub(super) async fn read_page(
        &self,
        table: &Table,
        readable: &[&Characteristic],
        offset: usize,
        limit: usize,
        mut take: impl FnMut(&Characteristic, Reply),
    ) {
        // A peripheral that has gone is not waited for once for each characteristic.
        let mut unreachable = None;
        for (index, characteristic) in readable.iter().enumerate().skip(offset).take(limit) {
            self.progress.report(format!("Reading characteristic {} of {}", index + 1, readable.len()));
            let outcome = match unreachable.clone() {
                Some(problem) => Err(problem),
                None => match self.open().await {
                    Ok(connection) => self.value(connection, &table.selector(characteristic), None).await,
                    Err(problem) => Err(unreachable.insert(problem).clone()),
                },
            };
            take(characteristic, outcome);
        }
    }

    /// Reads a characteristic, or one of its descriptors.
    pub async fn read(&self, selector: &Selector, descriptor: Option<Uuid>) -> Reply {
        Ok(self.result("read", self.value(self.open().await?, selector, descriptor).await?))
    }

    /// Puts around `body` what every result has.
    pub fn result(&self, operation: &str, body: Fields) -> Fields {
        let began = std::mem::replace(&mut *self.began.lock(), Instant::now());
        let shown = if self.may_read { &self.sighting } else { &self.sighting.without_data() };
        let device = blea::device(shown);
        let timeout = self.timeout.unwrap_or(TIMEOUT);
        let mut result = blea::result(operation, device, body, timeout, began.elapsed());
        if self.owners.take_relinked(&self.owner, self.sighting.address) {
            result.insert("reconnected".into(), true.into());
        }
        result
    }

    pub(super) async fn meaning(&self, connection: &mut Connection, of: &Characteristic) -> Result<Meaning, Error> {
        let profile = self.fleet.device_for(&self.sighting).with_state(|state| state.profile.clone());
        Meaning::learn(connection, of, profile.as_deref()).await
    }

    pub(super) async fn decoded(&self, connection: &mut Connection, of: &Characteristic) -> Result<Read, Error> {
        let value = connection.read(of.handle).await?;
        // The value is good even if the descriptor that would explain it cannot be had.
        let decoded = self.meaning(connection, of).await.ok().and_then(|meaning| meaning.of(&value));
        Ok((value, decoded))
    }

    /// A kept link may have died unnoticed, so a read that fails on one is tried once more on a new one.
    pub(super) async fn value(
        &self,
        mut connection: Connection,
        selector: &Selector,
        descriptor: Option<Uuid>,
    ) -> Reply {
        let outcome = self.value_on(&mut connection, selector, descriptor).await;
        if outcome.is_ok() || !connection.was_stale() {
            return outcome;
        }
        self.value_on(&mut self.kept(connection.renewed().await?), selector, descriptor).await
    }

    fn kept(&self, connection: Connection) -> Connection {
        self.owners.keep(&self.owner, self.sighting.address, connection.hold());
        connection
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
        body.insert("data".into(), blea::bytes(&value));
        body.extend(decoded);
        Ok(body)
    }
}

fn mtu_fields(connection: &Connection) -> Fields {
    fields! { "mtu": connection.mtu(), "max_write_without_response": connection.longest_command() }
}
