//! The attributes of a connected peripheral. They go by handle, since a table may repeat a UUID.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::{Arc, Weak},
    time::Duration,
};

use async_trait::async_trait;
use dbus::arg::{AppendAll, PropMap, ReadAll, Variant};
use tokio::sync::broadcast;
use uuid::Uuid;

use super::{
    bus::{CHARACTERISTIC, DESCRIPTOR, Objects, SERVICE, is_unknown_object, is_within, property},
    session::LinkSession,
};
use crate::radio::{Descriptor, Error, Handle, Link, Notification, Properties, Service, Table};

/// A link that we found open may be that of a command which has just exited. BlueZ ends a link up to 3 s after it is
/// asked to, and meanwhile shows it as sound.
const SETTLE_TIME: Duration = Duration::from_millis(3500);

pub struct BluezLink {
    /// The radio owns the session, so that `disconnect` ends it however many callers still have this link.
    session: Weak<LinkSession>,
    /// Another program made the link, and may end it at any time.
    is_borrowed: bool,
    attributes: Attributes,
}

#[derive(Default)]
struct Attributes {
    table: Table,
    mtu: Option<u16>,
    /// This holds the path and the interface of each characteristic and descriptor.
    objects: HashMap<Handle, (String, &'static str)>,
}

/// This keeps the answer to a read out of the notifications. BlueZ signals both alike, so that the answer could be
/// taken for a reply to a write.
pub struct NotificationFilter {
    sender: broadcast::Sender<Notification>,
    /// While a characteristic is being read, this has its handle and the values that have come for it.
    held: Option<(Handle, Vec<Vec<u8>>)>,
}

impl BluezLink {
    pub async fn new(session: &Arc<LinkSession>) -> Result<Self, Error> {
        let attributes = Attributes::read(&session.bus.objects().await?, &session.path)?;
        Ok(Self { session: Arc::downgrade(session), is_borrowed: !session.is_ours(), attributes })
    }

    fn session(&self) -> Result<Arc<LinkSession>, Error> {
        self.session.upgrade().ok_or(Error::Lost)
    }

    async fn call<R: ReadAll + 'static>(
        &self,
        handle: Handle,
        method: &str,
        arguments: impl AppendAll,
    ) -> Result<R, Error> {
        let (path, interface) = self.attributes.objects.get(&handle).ok_or_else(|| Error::no_handle(handle))?;
        self.session()?.bus.call(path, interface, method, arguments).await.map_err(request_error)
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

    fn settle_time(&self) -> Duration {
        if self.is_borrowed { SETTLE_TIME } else { Duration::ZERO }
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
        let sorted: BTreeMap<_, _> = objects.iter().filter(|(path, _)| is_within(path, peripheral)).collect();
        let mut attributes = Self::default();
        for (path, interfaces) in sorted {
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
            let flags = property::<Vec<String>>(properties, "Flags").unwrap_or_default();
            service.add_characteristic(uuid, handle, Properties::from_names(&flags));
        } else {
            let owner = service.characteristics.last_mut().ok_or_else(malformed)?;
            owner.descriptors.push(Descriptor { uuid, handle });
        }
        self.objects.insert(handle, (path.to_owned(), interface));
        Ok(())
    }
}

impl NotificationFilter {
    pub fn new(sender: broadcast::Sender<Notification>) -> Self {
        Self { sender, held: None }
    }

    pub fn receive(&mut self, notification: Notification) {
        match &mut self.held {
            Some((handle, values)) if *handle == notification.handle => values.push(notification.value),
            _ => _ = self.sender.send(notification),
        }
    }

    /// Holds back the values of a characteristic that is about to be read.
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

/// Reads the handle with which BlueZ ends each attribute's path, as in `service000a/char000b`.
pub fn handle_of(path: &str) -> Result<Handle, Error> {
    let handle = path.get(path.len().saturating_sub(4)..).and_then(|digits| Handle::from_str_radix(digits, 16).ok());
    handle.ok_or_else(|| Error::Failed(format!("BlueZ gave a path without a handle: {path}")))
}

/// Sorts the table by UUID, unless it repeats one.
///
/// Readings and operations with equal labels are numbered in the table's order. macOS and Windows give the table by
/// UUID, so doing the same gives them the same names everywhere. Only handles can tell repeated UUIDs apart.
fn sort_by_uuid_unless_repeated(table: &mut Table) {
    let repeats_within =
        |service: &Service| has_repeats(service.characteristics.iter().map(|characteristic| characteristic.uuid));
    if has_repeats(table.services.iter().map(|service| service.uuid)) || table.services.iter().any(repeats_within) {
        return;
    }
    table.services.sort_by_key(|service| service.uuid);
    for service in &mut table.services {
        service.characteristics.sort_by_key(|characteristic| characteristic.uuid);
    }
}

fn has_repeats(mut uuids: impl Iterator<Item = Uuid>) -> bool {
    let mut seen = HashSet::new();
    uuids.any(|uuid| !seen.insert(uuid))
}

/// Classifies the error of a request. Only an answer from the peripheral, or BlueZ's own refusal to send, shows that
/// the request had no effect.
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
        let classify =
            |name: &str, text| request_error(dbus::Error::new_custom(format!("org.bluez.Error.{name}"), text));
        assert_eq!(classify("NotPermitted", "Not paired"), Error::NeedsPairing);
        assert!(classify("NotPermitted", "Write not permitted").is_refusal());
        assert!(classify("NotAuthorized", "Operation Not Authorized").is_not_authorized());
        assert!(classify("NotSupported", "Operation is not supported").is_refusal());
        assert!(classify("InvalidArguments", "Invalid Length").is_refusal());
        assert!(classify("Failed", "Operation failed with ATT error: 0x80").is_refusal());
        assert_eq!(classify("Failed", "Operation failed with ATT error: 0x0e"), Error::Lost);
        assert_eq!(classify("Failed", "Not connected"), Error::Lost);
        assert_eq!(classify("NotConnected", "Not Connected"), Error::Lost);
        let no_reply = dbus::Error::new_custom("org.freedesktop.DBus.Error.NoReply", "Message recipient disconnected");
        assert!(!request_error(no_reply).is_refusal());
    }

    #[test]
    fn the_answer_to_a_read_is_no_notification() {
        let (sender, mut receiver) = broadcast::channel(8);
        let mut notifications = NotificationFilter::new(sender);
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
