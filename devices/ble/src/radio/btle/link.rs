//! A link through btleplug.

use std::collections::HashMap;

use async_trait::async_trait;
use btleplug::{
    api::{self, Peripheral as _, WriteType},
    platform::Peripheral,
};
use futures_util::StreamExt;
use tokio::sync::broadcast;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::error;
use crate::radio::{Characteristic, Descriptor, Error, Handle, Link, Notification, Properties, Service, Table};

pub struct SystemLink {
    peripheral: Peripheral,
    table: Table,
    attributes: HashMap<Handle, Attribute>,
    _pump: DropGuard,
}

enum Attribute {
    Characteristic(api::Characteristic),
    Descriptor(api::Descriptor),
}

impl SystemLink {
    /// Reads the table of a peripheral that is connected.
    pub async fn new(peripheral: Peripheral, notify: broadcast::Sender<Notification>) -> Result<Self, Error> {
        peripheral.discover_services().await?;
        let (table, attributes) = number(&peripheral);
        // On Windows, btleplug gives an empty table and no error if the link fell meanwhile.
        table.check_not_empty()?;
        if !peripheral.is_connected().await? {
            return Err(Error::Lost);
        }
        let handles: HashMap<_, _> = table.characteristics().map(|c| ((c.service, c.uuid), c.handle)).collect();
        let mut notifications = peripheral.notifications().await?;
        let pump = async move {
            while let Some(api::ValueNotification { service_uuid, uuid, value }) = notifications.next().await {
                if let Some(&handle) = handles.get(&(service_uuid, uuid)) {
                    _ = notify.send(Notification { handle, value });
                }
            }
        };
        // btleplug keeps only 16 notifications and drops more without a word, so they get a thread of their own.
        let dropped = CancellationToken::new();
        let pump = dropped.clone().run_until_cancelled_owned(pump);
        let runtime = tokio::runtime::Handle::current();
        tokio::task::spawn_blocking(move || runtime.block_on(pump));
        Ok(Self { peripheral, table, attributes, _pump: dropped.drop_guard() })
    }

    /// Sorts the error of a request that changes nothing in the peripheral.
    async fn answer<T>(&self, outcome: btleplug::Result<T>) -> Result<T, Error> {
        match outcome {
            Ok(answer) => Ok(answer),
            Err(error) => Err(error::of_question(error, self.is_up().await == Ok(true))),
        }
    }

    fn attribute(&self, handle: Handle) -> Result<&Attribute, Error> {
        self.attributes.get(&handle).ok_or_else(|| Error::no_handle(handle))
    }

    fn characteristic(&self, handle: Handle) -> Result<&api::Characteristic, Error> {
        match self.attribute(handle)? {
            Attribute::Characteristic(characteristic) => Ok(characteristic),
            Attribute::Descriptor(_) => Err(Error::no_handle(handle)),
        }
    }
}

#[async_trait]
impl Link for SystemLink {
    fn table(&self) -> &Table {
        &self.table
    }

    /// btleplug gives the protocol's least where it does not know, so that figure says nothing.
    fn mtu(&self) -> Option<u16> {
        Some(self.peripheral.mtu()).filter(|mtu| *mtu != api::DEFAULT_MTU_SIZE)
    }

    async fn is_up(&self) -> Result<bool, Error> {
        Ok(self.peripheral.is_connected().await?)
    }

    async fn read(&self, handle: Handle) -> Result<Vec<u8>, Error> {
        let outcome = match self.attribute(handle)? {
            Attribute::Characteristic(characteristic) => self.peripheral.read(characteristic).await,
            Attribute::Descriptor(descriptor) => self.peripheral.read_descriptor(descriptor).await,
        };
        self.answer(outcome).await
    }

    async fn write(&self, handle: Handle, value: &[u8], with_response: bool) -> Result<(), Error> {
        let kind = if with_response { WriteType::WithResponse } else { WriteType::WithoutResponse };
        match self.attribute(handle)? {
            Attribute::Characteristic(characteristic) => self.peripheral.write(characteristic, value, kind).await?,
            Attribute::Descriptor(descriptor) => self.peripheral.write_descriptor(descriptor, value).await?,
        }
        Ok(())
    }

    async fn subscribe(&self, handle: Handle) -> Result<(), Error> {
        self.answer(self.peripheral.subscribe(self.characteristic(handle)?).await).await
    }

    async fn unsubscribe(&self, handle: Handle) -> Result<(), Error> {
        Ok(self.peripheral.unsubscribe(self.characteristic(handle)?).await?)
    }
}

/// btleplug shows no handles, so the attributes are numbered in its order.
fn number(peripheral: &Peripheral) -> (Table, HashMap<Handle, Attribute>) {
    let (mut table, mut attributes) = (Table::default(), HashMap::new());
    let mut last: Handle = 0;
    let mut next = || {
        last = last.wrapping_add(1);
        last
    };
    for service in peripheral.services() {
        let mut ours = Service { uuid: service.uuid, handle: next(), characteristics: Vec::new() };
        for characteristic in service.characteristics {
            let (handle, mut descriptors) = (next(), Vec::new());
            for descriptor in &characteristic.descriptors {
                let handle = next();
                descriptors.push(Descriptor { uuid: descriptor.uuid, handle });
                attributes.insert(handle, Attribute::Descriptor(descriptor.clone()));
            }
            let (uuid, properties) = (characteristic.uuid, Properties(characteristic.properties.bits()));
            ours.characteristics.push(Characteristic { service: service.uuid, uuid, handle, properties, descriptors });
            attributes.insert(handle, Attribute::Characteristic(characteristic));
        }
        table.services.push(ours);
    }
    (table, attributes)
}
