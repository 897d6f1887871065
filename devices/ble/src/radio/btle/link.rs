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

pub struct BtleLink {
    peripheral: Peripheral,
    table: Table,
    attributes: HashMap<Handle, BtleAttribute>,
    /// Dropping this stops the thread that forwards notifications.
    _forwarding: DropGuard,
}

enum BtleAttribute {
    Characteristic(api::Characteristic),
    Descriptor(api::Descriptor),
}

impl BtleLink {
    /// Reads the table of a peripheral that is connected.
    pub async fn new(peripheral: Peripheral, notify: broadcast::Sender<Notification>) -> Result<Self, Error> {
        peripheral.discover_services().await?;
        let (table, attributes) = read_table(&peripheral);
        // On Windows, btleplug gives an empty table and no error if the link fell meanwhile.
        table.check_not_empty()?;
        if !peripheral.is_connected().await? {
            return Err(Error::Lost);
        }
        let forwarding = forward_notifications(&peripheral, &table, notify).await?;
        Ok(Self { peripheral, table, attributes, _forwarding: forwarding })
    }

    /// Classifies the error of a request that changes nothing in the peripheral.
    async fn classify<T>(&self, outcome: btleplug::Result<T>) -> Result<T, Error> {
        match outcome {
            Ok(answer) => Ok(answer),
            Err(error) => Err(error::from_harmless_request(error, self.is_up().await == Ok(true))),
        }
    }

    fn attribute(&self, handle: Handle) -> Result<&BtleAttribute, Error> {
        self.attributes.get(&handle).ok_or_else(|| Error::no_handle(handle))
    }

    fn characteristic(&self, handle: Handle) -> Result<&api::Characteristic, Error> {
        match self.attribute(handle)? {
            BtleAttribute::Characteristic(characteristic) => Ok(characteristic),
            BtleAttribute::Descriptor(_) => Err(Error::no_handle(handle)),
        }
    }
}

#[async_trait]
impl Link for BtleLink {
    fn table(&self) -> &Table {
        &self.table
    }

    fn mtu(&self) -> Option<u16> {
        match self.peripheral.mtu() {
            // btleplug gives the protocol's least where it does not know, so that figure says nothing.
            api::DEFAULT_MTU_SIZE => None,
            mtu => Some(mtu),
        }
    }

    async fn is_up(&self) -> Result<bool, Error> {
        Ok(self.peripheral.is_connected().await?)
    }

    async fn read(&self, handle: Handle) -> Result<Vec<u8>, Error> {
        let outcome = match self.attribute(handle)? {
            BtleAttribute::Characteristic(characteristic) => self.peripheral.read(characteristic).await,
            BtleAttribute::Descriptor(descriptor) => self.peripheral.read_descriptor(descriptor).await,
        };
        self.classify(outcome).await
    }

    async fn write(&self, handle: Handle, value: &[u8], with_response: bool) -> Result<(), Error> {
        let kind = if with_response { WriteType::WithResponse } else { WriteType::WithoutResponse };
        match self.attribute(handle)? {
            BtleAttribute::Characteristic(characteristic) => self.peripheral.write(characteristic, value, kind).await?,
            BtleAttribute::Descriptor(descriptor) => self.peripheral.write_descriptor(descriptor, value).await?,
        }
        Ok(())
    }

    async fn subscribe(&self, handle: Handle) -> Result<(), Error> {
        let outcome = self.peripheral.subscribe(self.characteristic(handle)?).await;
        self.classify(outcome).await
    }

    async fn unsubscribe(&self, handle: Handle) -> Result<(), Error> {
        Ok(self.peripheral.unsubscribe(self.characteristic(handle)?).await?)
    }
}

/// Sends the peripheral's notifications to `notify`, until the guard that it returns is dropped.
async fn forward_notifications(
    peripheral: &Peripheral,
    table: &Table,
    notify: broadcast::Sender<Notification>,
) -> Result<DropGuard, Error> {
    let mut handles = HashMap::new();
    for characteristic in table.characteristics() {
        handles.insert((characteristic.service, characteristic.uuid), characteristic.handle);
    }
    let mut notifications = peripheral.notifications().await?;
    let forward = async move {
        while let Some(api::ValueNotification { service_uuid, uuid, value }) = notifications.next().await {
            if let Some(&handle) = handles.get(&(service_uuid, uuid)) {
                _ = notify.send(Notification { handle, value });
            }
        }
    };
    let stop = CancellationToken::new();
    let forward_until_stopped = stop.clone().run_until_cancelled_owned(forward);
    // btleplug keeps only 16 notifications and drops more without a word, so they get a thread of their own.
    let runtime = tokio::runtime::Handle::current();
    tokio::task::spawn_blocking(move || runtime.block_on(forward_until_stopped));
    Ok(stop.drop_guard())
}

/// Returns the table, and btleplug's attribute for each handle. btleplug shows no handles, so the attributes are
/// numbered in its order.
fn read_table(peripheral: &Peripheral) -> (Table, HashMap<Handle, BtleAttribute>) {
    let mut table = Table::default();
    let mut attributes = HashMap::new();
    let mut last_handle: Handle = 0;
    let mut next_handle = || {
        last_handle = last_handle.wrapping_add(1);
        last_handle
    };
    for service in peripheral.services() {
        let service_handle = next_handle();
        let mut characteristics = Vec::new();
        for characteristic in service.characteristics {
            let handle = next_handle();
            let mut descriptors = Vec::new();
            for descriptor in &characteristic.descriptors {
                let handle = next_handle();
                descriptors.push(Descriptor { uuid: descriptor.uuid, handle });
                attributes.insert(handle, BtleAttribute::Descriptor(descriptor.clone()));
            }
            let uuid = characteristic.uuid;
            let properties = Properties(characteristic.properties.bits());
            characteristics.push(Characteristic { service: service.uuid, uuid, handle, properties, descriptors });
            attributes.insert(handle, BtleAttribute::Characteristic(characteristic));
        }
        table.services.push(Service { uuid: service.uuid, handle: service_handle, characteristics });
    }
    (table, attributes)
}
