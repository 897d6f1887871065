//! A link to a peripheral through a proxy.

use std::sync::Arc;

use async_trait::async_trait;
use bmahs_ble_decode::uuid16;
use bytes::Bytes;
use tokio::sync::broadcast;
use uuid::Uuid;

use super::{
    links::{Expected, LinkId, Reply, ReplyReceiver},
    messages::{Action, Attribute, Forward, Frame, Value, Write, id},
    session::Session,
};
use crate::{
    clock::Time,
    radio::{Characteristic, Error, Handle, Link, Notification, Properties, Table},
};

/// A client switches notifications on and off in this descriptor (Core specification, volume 3, part G, 3.3.3.3).
const CLIENT_CONFIGURATION: Uuid = uuid16(0x2902);
const NOTIFICATIONS_ON: [u8; 2] = [1, 0];
const INDICATIONS_ON: [u8; 2] = [2, 0];
const BOTH_OFF: [u8; 2] = [0, 0];
const MIN_MTU: u16 = 23;

pub struct ProxyLink {
    session: Arc<Session>,
    id: LinkId,
    mtu: Option<u16>,
    table: Table,
}

impl ProxyLink {
    /// Connects and reads the table. After a failure, [`disconnect`] frees the slot.
    pub async fn connect(
        session: Arc<Session>,
        address: u64,
        notify: broadcast::Sender<Notification>,
    ) -> Result<Self, Error> {
        // A proxy gives the table once for each link, so one that an earlier subscriber has left is of no use.
        disconnect(&session, address).await;
        let (id, connected) = {
            let subscriber = &mut *session.lock();
            if subscriber.ended().is_some() {
                return Err(Error::Lost);
            }
            let address_type = subscriber.advertisers.address_type(address).ok_or(Error::NotHeard)?;
            subscriber.links.connect(address, address_type, notify, Time::now(), &mut subscriber.outbox)?
        };
        let mtu = u16::try_from(reply(connected).await?.mtu).ok().filter(|mtu| *mtu >= MIN_MTU);
        let ask = Frame::new(id::SERVICES_REQUEST, &Attribute { address, handle: 0 });
        let table = request(&session, id, ask, Expected(id::SERVICES_DONE, 0)).await?.table;
        table.check_not_empty()?;
        Ok(Self { session, id, mtu, table })
    }

    async fn request(&self, frame: Frame, reply_id: u16, handle: Handle) -> Result<Reply, Error> {
        request(&self.session, self.id, frame, Expected(reply_id, handle.into())).await
    }

    fn characteristic(&self, handle: Handle) -> Result<&Characteristic, Error> {
        self.table.characteristics().find(|found| found.handle == handle).ok_or_else(|| Error::no_handle(handle))
    }

    /// Returns true for a descriptor, and false for a characteristic.
    fn is_descriptor(&self, handle: Handle) -> Result<bool, Error> {
        let mut descriptors = self.table.characteristics().flat_map(|characteristic| &characteristic.descriptors);
        if descriptors.any(|descriptor| descriptor.handle == handle) {
            return Ok(true);
        }
        self.characteristic(handle)?;
        Ok(false)
    }

    /// Tells the proxy whether to pass on a characteristic's notifications. The peripheral learns nothing of that.
    async fn forward(&self, handle: Handle, enable: bool) -> Result<(), Error> {
        let forward = Forward { address: self.id.address, handle: handle.into(), enable };
        self.request(Frame::new(id::FORWARD, &forward), id::FORWARDING, handle).await?;
        Ok(())
    }

    /// Tells the peripheral whether to send them. Some peripherals lack the descriptor, and always do.
    async fn configure(&self, characteristic: &Characteristic, value: [u8; 2]) -> Result<(), Error> {
        match characteristic.descriptor(CLIENT_CONFIGURATION) {
            Some(descriptor) => self.write(descriptor.handle, &value, true).await,
            None => Ok(()),
        }
    }
}

#[async_trait]
impl Link for ProxyLink {
    fn table(&self) -> &Table {
        &self.table
    }

    fn mtu(&self) -> Option<u16> {
        self.mtu
    }

    /// A link through a proxy that hangs is as good as lost, and a write into it could only be in doubt.
    async fn is_up(&self) -> Result<bool, Error> {
        let subscriber = self.session.lock();
        Ok(subscriber.links.is_up(self.id) && !subscriber.is_hung(Time::now()))
    }

    async fn read(&self, handle: Handle) -> Result<Vec<u8>, Error> {
        let kind = if self.is_descriptor(handle)? { id::READ_DESCRIPTOR } else { id::READ };
        let read = Frame::new(kind, &Attribute { address: self.id.address, handle: handle.into() });
        Ok(self.request(read, id::VALUE, handle).await?.value.to_vec())
    }

    /// A proxy confirms a write without response too, once its stack has taken it. Unless we waited for that, it would
    /// pass for the peripheral's confirmation of the next write.
    async fn write(&self, handle: Handle, value: &[u8], with_response: bool) -> Result<(), Error> {
        let address = self.id.address;
        let data = Bytes::copy_from_slice(value);
        let write = if self.is_descriptor(handle)? {
            Frame::new(id::WRITE_DESCRIPTOR, &Value { address, handle: handle.into(), data })
        } else {
            Frame::new(id::WRITE, &Write { address, handle: handle.into(), response: with_response, data })
        };
        self.session.unanswered_writes.lock().insert(address);
        let outcome = self.request(write, id::WRITTEN, handle).await;
        if !matches!(outcome, Err(Error::Lost)) {
            self.session.unanswered_writes.lock().remove(&address);
        }
        outcome?;
        Ok(())
    }

    async fn subscribe(&self, handle: Handle) -> Result<(), Error> {
        let characteristic = self.characteristic(handle)?;
        let value = if characteristic.properties.any(Properties::NOTIFY) { NOTIFICATIONS_ON } else { INDICATIONS_ON };
        self.forward(handle, true).await?;
        self.configure(characteristic, value).await
    }

    async fn unsubscribe(&self, handle: Handle) -> Result<(), Error> {
        self.configure(self.characteristic(handle)?, BOTH_OFF).await?;
        self.forward(handle, false).await
    }
}

/// Ends any link to the peripheral or attempt at one, and returns when its slot is free.
pub async fn disconnect(session: &Session, address: u64) {
    let freed = {
        let subscriber = &mut *session.lock();
        subscriber.links.disconnect(address, &mut subscriber.outbox)
    };
    if let Some(freed) = freed {
        freed.cancelled().await;
    }
}

/// Encrypts the link to a peripheral, and makes a bond unless the proxy has one.
pub async fn pair(session: &Session, address: u64) -> Result<(), Error> {
    let id = session.lock().links.find(address).ok_or(Error::Lost)?;
    request(session, id, Frame::device_request(address, Action::Pair, None), Expected(id::PAIRED, 0)).await?;
    Ok(())
}

pub async fn unpair(session: &Session, address: u64) -> Result<(), Error> {
    let unpaired = {
        let subscriber = &mut *session.lock();
        subscriber.links.unpair(address, &mut subscriber.outbox)
    };
    reply(unpaired).await?;
    Ok(())
}

async fn request(session: &Session, id: LinkId, frame: Frame, expected: Expected) -> Result<Reply, Error> {
    let answered = {
        let subscriber = &mut *session.lock();
        subscriber.links.request(id, frame, expected, &mut subscriber.outbox)?
    };
    reply(answered).await
}

async fn reply(receiver: ReplyReceiver) -> Result<Reply, Error> {
    receiver.await.unwrap_or(Err(Error::Lost))
}
