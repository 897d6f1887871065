//! One caller's handle on one peripheral. Each method gives the result of BLEA's command of that name.

use std::{sync::Arc, time::Duration};

use bmahs_ble::{
    central::{Connection, LinkOptions, Right, Sent},
    fleet::Fleet,
    radio::{Characteristic, Error, Sighting, Table},
};
use bmahs_ble_decode::Selector;
use bmahs_device::Progress;
use parking_lot::Mutex;
use tokio::time::Instant;
use uuid::Uuid;

use super::{Owners, Request, op::TIMEOUT};
use crate::{
    decode::{self, Decoder},
    problem::Problem,
    results::{Advertiser, Data, Finished, Inspection, Label, Mtu, Outline, Probe, Read},
};

/// A target is one caller's handle on one peripheral. Its link is made when first needed, and is then kept.
pub struct Target {
    pub sighting: Sighting,
    /// This applies to each connection and request, if the caller has given it.
    pub timeout: Option<Duration>,
    pub(super) progress: Progress,
    pub(super) fleet: Arc<Fleet>,
    owners: Arc<Owners>,
    owner: Arc<str>,
    pub(super) sent: Sent,
    /// The caller may be shown the data of its advertisement.
    may_read: bool,
    /// The work for the next result began at this time.
    began: Mutex<Instant>,
}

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

    /// Waits for the peripheral's turn, on a sound link. Its writes need the grant of raw writes.
    pub async fn open(&self) -> Result<Connection, Problem> {
        let address = self.sighting.address;
        if !self.owners.make_room(&self.owner, address)? {
            self.progress.report("Connecting");
        }
        let options = LinkOptions {
            request_timeout: self.timeout.unwrap_or(TIMEOUT),
            // Unless the caller says otherwise, a slow sensor gets the time that it needs.
            connect_timeout: self.timeout.unwrap_or(TIMEOUT * 6),
            began: *self.began.lock(),
            ..LinkOptions::new(Right::WriteRaw, &self.sent)
        };
        let connection = self.fleet.central.open(address, options).await?;
        self.keep_link(&connection);
        Ok(connection)
    }

    /// Gives up the link, so that the next use makes a new one unless somebody else keeps it.
    pub async fn disconnect(&self) {
        self.owners.disconnect(&self.owner, self.sighting.address).await;
    }

    pub async fn table(&self) -> Result<Table, Problem> {
        Ok(self.open().await?.table().clone())
    }

    pub async fn inspect(&self) -> Result<Finished<Inspection>, Problem> {
        let connection = self.open().await?;
        Ok(self.finished(Inspection { table: connection.table().into(), mtu: Some(mtu_of(&connection)) }))
    }

    pub async fn mtu(&self) -> Result<Finished<Mtu>, Problem> {
        let mtu = mtu_of(&self.open().await?);
        Ok(self.finished(mtu))
    }

    pub async fn probe(&self, offset: usize, limit: usize, with_table: bool) -> Result<Finished<Probe>, Problem> {
        let table = self.table().await?;
        let readable: Vec<_> = table.characteristics().filter(|it| it.properties.readable()).collect();
        let mut reads = Vec::new();
        self.read_page(&table, &readable, offset, limit, |label, outcome| reads.push((label, outcome))).await;
        let outline = with_table.then(|| Outline::from(&table));
        Ok(self.finished(Probe { totals: (&table).into(), offset, limit, reads, table: outline }))
    }

    /// Reads a page of `readable`. One that fails does not stop the rest.
    pub(super) async fn read_page(
        &self,
        table: &Table,
        readable: &[&Characteristic],
        offset: usize,
        limit: usize,
        mut take: impl FnMut(Label, Result<Data, Problem>),
    ) {
        // A peripheral that has gone is not waited for once for each characteristic.
        let mut connect_failure: Option<Problem> = None;
        for (index, characteristic) in readable.iter().enumerate().skip(offset).take(limit) {
            self.progress.report(format!("Reading characteristic {} of {}", index + 1, readable.len()));
            let selector = table.selector(characteristic);
            if let Some(problem) = &connect_failure {
                take(selector.into(), Err(problem.clone()));
                continue;
            }
            let outcome = match self.open().await {
                Ok(connection) => self.read_value(connection, &selector, None).await,
                Err(problem) => {
                    connect_failure = Some(problem.clone());
                    Err(problem)
                }
            };
            take(selector.into(), outcome);
        }
    }

    /// Reads a characteristic, or one of its descriptors.
    pub async fn read(&self, selector: &Selector, descriptor: Option<Uuid>) -> Result<Finished<Read>, Problem> {
        let connection = self.open().await?;
        let data = self.read_value(connection, selector, descriptor).await?;
        Ok(self.finished(Read { characteristic: selector.uuid.to_string(), descriptor, data }))
    }

    /// Puts around `body` what every result has. The time of the next result starts now.
    pub fn finished<T>(&self, body: T) -> Finished<T> {
        let began = std::mem::replace(&mut *self.began.lock(), Instant::now());
        let shown = if self.may_read { &self.sighting } else { &self.sighting.without_data() };
        Finished {
            device: Advertiser::from(shown),
            body,
            timeout: self.timeout.unwrap_or(TIMEOUT),
            took: began.elapsed(),
            reconnected: self.owners.take_reconnected(&self.owner, self.sighting.address),
        }
    }

    pub(super) async fn decoder(
        &self,
        connection: &mut Connection,
        characteristic: &Characteristic,
    ) -> Result<Decoder, Error> {
        let profile = self.fleet.profile_for(&self.sighting);
        Decoder::find(connection, characteristic, profile.as_deref()).await
    }

    pub(super) async fn read_and_decode(
        &self,
        connection: &mut Connection,
        characteristic: &Characteristic,
    ) -> Result<Data, Error> {
        let bytes = connection.read(characteristic.handle).await?;
        let decoded = match self.decoder(connection, characteristic).await {
            Ok(decoder) => decoder.decode(&bytes),
            // The value is good even if the descriptor that would explain it cannot be read.
            Err(_) => None,
        };
        Ok(Data { bytes, decoded })
    }

    /// A kept link may have died unnoticed, so a read that fails on one is tried once more on a new one.
    pub(super) async fn read_value(
        &self,
        mut connection: Connection,
        selector: &Selector,
        descriptor: Option<Uuid>,
    ) -> Result<Data, Problem> {
        let outcome = self.read_once(&mut connection, selector, descriptor).await;
        if outcome.is_ok() || !connection.was_stale() {
            return outcome;
        }
        let mut connection = connection.renewed().await?;
        self.keep_link(&connection);
        self.read_once(&mut connection, selector, descriptor).await
    }

    fn keep_link(&self, connection: &Connection) {
        self.owners.keep(&self.owner, self.sighting.address, connection.hold());
    }

    async fn read_once(
        &self,
        connection: &mut Connection,
        selector: &Selector,
        descriptor: Option<Uuid>,
    ) -> Result<Data, Problem> {
        let characteristic = connection.table().find(selector)?.clone();
        let Some(uuid) = descriptor else { return Ok(self.read_and_decode(connection, &characteristic).await?) };
        let bytes = connection.read(characteristic.require_descriptor(uuid)?.handle).await?;
        Ok(Data { decoded: decode::descriptor(uuid, &bytes), bytes })
    }
}

fn mtu_of(connection: &Connection) -> Mtu {
    Mtu { mtu: connection.mtu(), longest_command: connection.longest_command() }
}
