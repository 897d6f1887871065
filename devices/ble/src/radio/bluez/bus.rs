//! A connection to BlueZ on the system bus.
//!
//! Each scan, link and pairing has a connection of its own, and is ended by closing it. No match rule is ever
//! removed, because dbus-daemon does not tell rules apart by `path_namespace` and would remove another's. BlueZ also
//! forgets a closed connection's subscriptions, which it would otherwise renew on the next link, whoever made that.

use std::{collections::HashMap, sync::Arc, time::Duration};

use dbus::{
    Message, Path,
    arg::{AppendAll, PropMap, ReadAll, prop_cast},
    channel::MatchingReceiver,
    message::MatchRule,
    nonblock::{Proxy, SyncConnection, stdintf::org_freedesktop_dbus::Properties},
};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use crate::radio::Error;

pub const ADAPTER: &str = "org.bluez.Adapter1";
pub const DEVICE: &str = "org.bluez.Device1";
pub const SERVICE: &str = "org.bluez.GattService1";
pub const CHARACTERISTIC: &str = "org.bluez.GattCharacteristic1";
pub const DESCRIPTOR: &str = "org.bluez.GattDescriptor1";

const BLUEZ: &str = "org.bluez";
const BUS: &str = "org.freedesktop.DBus";
/// This is so long that the caller's own deadline always comes first.
const CALL_TIMEOUT: Duration = Duration::from_secs(3600);

/// This holds the properties of each interface of one object.
pub type Interfaces = HashMap<String, PropMap>;
pub type Objects = HashMap<Path<'static>, Interfaces>;

pub struct Bus {
    pub connection: Arc<SyncConnection>,
    /// This is cancelled when the bus itself has gone.
    pub closed: CancellationToken,
    _io_task: AbortOnDropHandle<()>,
}

/// A signal is something that BlueZ says unasked.
pub enum Signal {
    Added {
        path: Path<'static>,
        interfaces: Interfaces,
    },
    Removed {
        path: Path<'static>,
        interfaces: Vec<String>,
    },
    Changed {
        path: Path<'static>,
        interface: String,
        properties: PropMap,
    },
    /// bluetoothd has stopped.
    Stopped,
}

impl Bus {
    pub fn open() -> Result<Self, dbus::Error> {
        let (io, connection) = dbus_tokio::connection::new_system_sync()?;
        let closed = CancellationToken::new();
        let on_close = closed.clone();
        let io_task = tokio::spawn(async move {
            let error = io.await;
            tracing::debug!("the system bus has gone: {error}");
            on_close.cancel();
        });
        Ok(Self { connection, closed, _io_task: AbortOnDropHandle::new(io_task) })
    }

    pub async fn call<R: ReadAll + 'static>(
        &self,
        path: &str,
        interface: &str,
        method: &str,
        arguments: impl AppendAll,
    ) -> Result<R, dbus::Error> {
        self.proxy(path).method_call(interface, method, arguments).await
    }

    /// Reads a property that is true or false.
    pub async fn bool_property(&self, path: &str, interface: &str, name: &str) -> Result<bool, dbus::Error> {
        self.proxy(path).get(interface, name).await
    }

    /// Returns every adapter, peripheral and attribute that BlueZ knows.
    pub async fn objects(&self) -> Result<Objects, dbus::Error> {
        let (objects,) = self.call("/", "org.freedesktop.DBus.ObjectManager", "GetManagedObjects", ()).await?;
        Ok(objects)
    }

    /// Gives `receive` the signals that fit one of `rules`, and [`Signal::Stopped`], until it returns false.
    pub async fn subscribe(
        &self,
        rules: &[String],
        mut receive: impl FnMut(Signal) -> bool + Send + 'static,
    ) -> Result<(), dbus::Error> {
        let bus = Proxy::new(BUS, "/org/freedesktop/DBus", CALL_TIMEOUT, &*self.connection);
        let stopped_rule = format!("type='signal',sender='{BUS}',member='NameOwnerChanged',arg0='{BLUEZ}'");
        self.connection.add_match_no_cb(&stopped_rule).await?;
        let (bluez_owner,): (String,) = bus.method_call(BUS, "GetNameOwner", (BLUEZ,)).await?;
        let on_message = move |message: Message, _: &SyncConnection| {
            // Any program may address a signal to us, whatever our rules are.
            let is_genuine = message.sender().is_some_and(|sender| *sender == *bluez_owner || *sender == *BUS);
            match Signal::read(&message) {
                Some(signal) if is_genuine => receive(signal),
                _ => true,
            }
        };
        self.connection.start_receive(MatchRule::new().with_type(dbus::MessageType::Signal), Box::new(on_message));
        for rule in rules {
            self.connection.add_match_no_cb(&format!("type='signal',sender='{BLUEZ}',{rule}")).await?;
        }
        Ok(())
    }

    fn proxy<'a>(&'a self, path: &'a str) -> Proxy<'a, &'a SyncConnection> {
        Proxy::new(BLUEZ, path, CALL_TIMEOUT, &*self.connection)
    }
}

impl Signal {
    fn read(message: &Message) -> Option<Self> {
        match &*message.member()? {
            "PropertiesChanged" => {
                let (interface, properties) = message.read2().ok()?;
                Some(Self::Changed { path: message.path()?.into_static(), interface, properties })
            }
            "InterfacesAdded" => {
                let (path, interfaces) = message.read2::<Path, _>().ok()?;
                Some(Self::Added { path: path.into_static(), interfaces })
            }
            "InterfacesRemoved" => {
                let (path, interfaces) = message.read2::<Path, _>().ok()?;
                Some(Self::Removed { path: path.into_static(), interfaces })
            }
            "NameOwnerChanged" => Some(Self::Stopped),
            _ => None,
        }
    }
}

/// Returns a property if it is there and has that type.
pub fn property<T: Clone + 'static>(properties: &PropMap, name: &str) -> Option<T> {
    prop_cast::<T>(properties, name).cloned()
}

/// Returns true if the object at `path` belongs to the one at `parent`.
pub fn is_within(path: &str, parent: &str) -> bool {
    path.strip_prefix(parent).is_some_and(|rest| rest.starts_with('/'))
}

/// Returns true if the error says that BlueZ has no such object, as after it has forgotten a peripheral.
pub fn is_unknown_object(error: &dbus::Error) -> bool {
    matches!(
        error.name(),
        Some("org.freedesktop.DBus.Error.UnknownObject" | "org.freedesktop.DBus.Error.UnknownMethod")
    )
}

impl From<dbus::Error> for Error {
    fn from(error: dbus::Error) -> Self {
        Self::Failed(error.to_string())
    }
}
