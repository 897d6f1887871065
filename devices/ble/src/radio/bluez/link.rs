//! The attributes of a connected peripheral. They go by handle, since a table may repeat a UUID.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::{Arc, Weak},
};

use async_trait::async_trait;
use dbus::arg::{AppendAll, PropMap, ReadAll, Variant};
use tokio::sync::broadcast;
use uuid::Uuid;

use super::{
    bus::{CHARACTERISTIC, DESCRIPTOR, Objects, SERVICE, is_unknown_object, is_within, property},
    dial::Session,
};
use crate::radio::{Characteristic, Descriptor, Error, Handle, Link, Notification, Properties, Service, Table};

pub struct BluezLink {
    /// The radio owns the session, so that `disconnect` ends it however many callers still have this link.
    session: Weak<Session>,
    is_borrowed: bool,
    attributes: Attributes,
}

#[derive(Default)]
struct Attributes {
    table: Table,
    mtu: Option<u16>,
    /// The path and the interface of each characteristic and descriptor.
    objects: HashMap<Handle, (String, &'static str)>,
}

/// BlueZ signals the answer to a read as it does a notification, where it could be taken for a reply to a write.
pub struct Notifications {
    sender: broadcast::Sender<Notification>,
    /// The characteristic that is being read, and its values that came meanwhile.
    held: Option<(Handle, Vec<Vec<u8>>)>,
}

impl BluezLink {
    pub async fn new(session: &Arc<Session>) -> Result<Self, Error> {
        let attributes = Attributes::read(&session.bus.objects().await?, &session.path)?;
        Ok(Self { session: Arc::downgrade(session), is_borrowed: !session.is_ours(), attributes })
    }

    fn session(&self) -> Result<Arc<Session>, Error> {
        self.session.upgrade().ok_or(Error::Lost)
    }

    async fn call<R: ReadAll + 'static>(&self, handle: Handle, method: &str, with: impl AppendAll) -> Result<R, Error> {
        let (path, interface) = self.attributes.objects.get(&handle).ok_or_else(|| Error::no_handle(handle))?;
        self.session()?.bus.call(path, interface, method, with).await.map_err(request_error)
    }
}

#[async_trait]
impl Link for BluezLink {
    fn table(&self) -> &Table {
        &self.attributes.table
    }

    fn mtu(&self) -> Option<u16> {
        self.attributes.mtu
    }

    fn is_borrowed(&self) -> bool {
        self.is_borrowed
    }

    async fn is_up(&self) -> Result<bool, Error> {
        self.session()?.is_up().await
    }

    async fn read(&self, handle: Handle) -> Result<Vec<u8>, Error> {
        let notifications = self.session()?.notifications.clone();
        notifications.lock().hold(handle);
        let outcome = self.call(handle, "ReadValue", (PropMap::new(),)).await.map(|(value,): (Vec<u8>,)| value);
        notifications.lock().release(outcome.as_deref().ok());
        outcome
    }

    async fn write(&self, handle: Handle, value: &[u8], with_response: bool) -> Result<(), Error> {
        let kind = if with_response { "request" } else { "command" };
        let mut options = PropMap::new();
        options.insert("type".into(), Variant(Box::new(kind.to_owned())));
        self.call(handle, "WriteValue", (value, options)).await
    }

    async fn subscribe(&self, handle: Handle) -> Result<(), Error> {
        self.call(handle, "StartNotify", ()).await
    }

    async fn unsubscribe(&self, handle: Handle) -> Result<(), Error> {
        self.call(handle, "StopNotify", ()).await
    }
}

impl Attributes {
    fn read(objects: &Objects, peripheral: &str) -> Result<Self, Error> {
        // In the order of their paths, attributes are in the order of their handles, and follow their owners.
        let ours: BTreeMap<_, _> = objects.iter().filter(|(path, _)| is_within(path, peripheral)).collect();
        let mut attributes = Self::default();
        for (path, interfaces) in ours {
            for interface in [SERVICE, CHARACTERISTIC, DESCRIPTOR] {
                if let Some(properties) = interfaces.get(interface) {
                    attributes.add(path, interface, properties)?;
                }
            }
        }
        sort_by_uuid_unless_repeated(&mut attributes.table);
        attributes.table.check_not_empty()?;
        Ok(attributes)
    }

    fn add(&mut self, path: &str, interface: &'static str, properties: &PropMap) -> Result<(), Error> {
        let malformed = || Error::Failed(format!("BlueZ gave an attribute that makes no sense: {path}"));
        let handle = handle_of(path)?;
        let uuid = property::<String>(properties, "UUID").and_then(|text| text.parse().ok()).ok_or_else(malformed)?;
        if interface == SERVICE {
            self.table.services.push(Service { uuid, handle, characteristics: Vec::new() });
            return Ok(());
        }
        let service = self.table.services.last_mut().ok_or_else(malformed)?;
        if interface == CHARACTERISTIC {
            self.mtu = self.mtu.or(property(properties, "MTU"));
            let properties = Properties::from_names(&property::<Vec<String>>(properties, "Flags").unwrap_or_default());
            let descriptors = Vec::new();
            service.characteristics.push(Characteristic {
                service: service.uuid,
                uuid,
                handle,
                properties,
                descriptors,
            });
        } else {
            let owner = service.characteristics.last_mut().ok_or_else(malformed)?;
            owner.descriptors.push(Descriptor { uuid, handle });
        }
        self.objects.insert(handle, (path.to_owned(), interface));
        Ok(())
    }
}

impl Notifications {
    pub fn new(sender: broadcast::Sender<Notification>) -> Self {
        Self { sender, held: None }
    }

    pub fn receive(&mut self, notification: Notification) {
        match &mut self.held {
            Some((handle, values)) if *handle == notification.handle => values.push(notification.value),
            _ => _ = self.sender.send(notification),
        }
    }

    fn hold(&mut self, handle: Handle) {
        self.held = Some((handle, Vec::new()));
    }

    /// Passes on what came during a read, except for the read's own answer.
    fn release(&mut self, answer: Option<&[u8]>) {
        let Some((handle, mut values)) = self.held.take() else { return };
        if let Some(own) = values.iter().rposition(|value| Some(&value[..]) == answer) {
            values.remove(own);
        }
        for value in values {
            _ = self.sender.send(Notification { handle, value });
        }
    }
}

/// BlueZ ends each attribute's path with its handle, as in `service000a/char000b`.
pub fn handle_of(path: &str) -> Result<Handle, Error> {
    let handle = path.get(path.len().saturating_sub(4)..).and_then(|digits| Handle::from_str_radix(digits, 16).ok());
    handle.ok_or_else(|| Error::Failed(format!("BlueZ gave a path without a handle: {path}")))
}

/// Readings and operations with equal labels are numbered in the table's order. macOS and Windows give the table by
/// UUID, so doing the same gives them the same names everywhere. Only handles can tell repeated UUIDs apart.
fn sort_by_uuid_unless_repeated(table: &mut Table) {
    let repeats_within = |service: &Service| repeats(service.characteristics.iter().map(|it| it.uuid));
    if repeats(table.services.iter().map(|service| service.uuid)) || table.services.iter().any(repeats_within) {
        return;
    }
    table.services.sort_by_key(|service| service.uuid);
    for service in &mut table.services {
        service.characteristics.sort_by_key(|characteristic| characteristic.uuid);
    }
}

fn repeats(mut uuids: impl Iterator<Item = Uuid>) -> bool {
    let mut seen = HashSet::new();
    uuids.any(|uuid| !seen.insert(uuid))
}

/// Only an answer from the peripheral, or BlueZ's own refusal to send, shows that a request had no effect.
fn request_error(error: dbus::Error) -> Error {
    let message = error.message().unwrap_or_default().to_owned();
    let name = error.name().and_then(|name| name.strip_prefix("org.bluez.Error.")).unwrap_or_default();
    let att_code = message.split_once("ATT error: 0x").and_then(|(_, digits)| u8::from_str_radix(digits, 16).ok());
    // BlueZ makes up ATT error 0x0e for a request that was under way when the link fell.
    if is_unknown_object(&error) || message.eq_ignore_ascii_case("not connected") || att_code == Some(0x0e) {
        return Error::Lost;
    }
    if let Some(code) = att_code {
        return Error::from_att(code, message);
    }
    match name {
        "NotPermitted" if message == "Not paired" => Error::NeedsPairing,
        "NotPermitted" | "NotAuthorized" | "NotSupported" | "InvalidArguments" => Error::Refused(message),
        _ => Error::Failed(message),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_answer_from_the_peripheral_counts_as_a_refusal() {
        let sort = |name: &str, text| request_error(dbus::Error::new_custom(format!("org.bluez.Error.{name}"), text));
        assert_eq!(sort("NotPermitted", "Not paired"), Error::NeedsPairing);
        assert!(sort("NotPermitted", "Write not permitted").is_refusal());
        assert!(sort("NotSupported", "Operation is not supported").is_refusal());
        assert!(sort("InvalidArguments", "Invalid Length").is_refusal());
        assert!(sort("Failed", "Operation failed with ATT error: 0x80").is_refusal());
        assert_eq!(sort("Failed", "Operation failed with ATT error: 0x0e"), Error::Lost);
        assert_eq!(sort("Failed", "Not connected"), Error::Lost);
        assert_eq!(sort("NotConnected", "Not Connected"), Error::Lost);
        let no_reply = dbus::Error::new_custom("org.freedesktop.DBus.Error.NoReply", "Message recipient disconnected");
        assert!(!request_error(no_reply).is_refusal());
    }

    #[test]
    fn the_answer_to_a_read_is_no_notification() {
        let (sender, mut receiver) = broadcast::channel(8);
        let mut notifications = Notifications::new(sender);
        notifications.hold(3);
        for (handle, value) in [(3, 60), (4, 61), (3, 61)] {
            notifications.receive(Notification { handle, value: vec![value] });
        }
        notifications.release(Some(&[61]));
        let passed_on: Vec<_> =
            std::iter::from_fn(|| receiver.try_recv().ok()).map(|it| (it.handle, it.value)).collect();
        assert_eq!(passed_on, [(4, vec![61]), (3, vec![60])]);
    }

    #[test]
    fn a_failed_discovery_is_a_lost_link_and_no_table() {
        assert_eq!(Attributes::read(&Objects::new(), "/org/bluez/hci0/dev_0").err(), Some(Error::Lost));
    }
}
