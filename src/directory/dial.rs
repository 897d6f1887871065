//! Opening connections, and the reads of hellos that the registry asks for.

use std::{io, sync::Arc, time::Duration};

use bmahs_device::client::{Caller, Connection, DialError, Socket};
use bmahs_protocol::{Address, DeviceId, Event, Hello, Kind, common};
use futures_util::future::BoxFuture;
use tokio::time::Instant;

use super::{DeviceHandle, Directory, HELLO_TIMEOUT, QUICK_TIMEOUT};
use crate::{
    config::ConflictPolicy,
    failures,
    link::Miss,
    registry::{Job, is_same_device},
};

/// Opens the stream to a control port. The simulation has one that stays in memory.
pub type Dialler = Box<dyn Fn(&Address) -> BoxFuture<'_, io::Result<Socket>> + Send + Sync>;

pub fn tcp() -> Dialler {
    Box::new(|address| Box::pin(Socket::connect(address)))
}

impl Directory {
    /// Connects to whatever device is at `address`.
    pub async fn dial(self: &Arc<Self>, address: &Address, patience: Duration) -> Result<(Connection, Hello), Miss> {
        // Outside `patience`, or our own shortage could be taken for a device that has left its address.
        let permit = self.sockets.permit().await;
        let (directory, at) = (Arc::downgrade(self), address.clone());
        let on_event = move |id: &DeviceId, event: Event| {
            // The reader has this for as long as it has the socket.
            let _open = &permit;
            if let Some(directory) = directory.upgrade() {
                directory.notified(id, &at, event);
            }
        };
        let dialled = Connection::over((self.dialler)(address), patience, on_event).await;
        let (connection, hello) = dialled.map_err(|error| {
            let why = failures::explain(address, &error);
            if matches!(error, DialError::Connect(_)) { Miss::Unreachable(why) } else { Miss::Unusable(why) }
        })?;
        if !self.registry().has_room_for(&hello) {
            connection.close();
            return Err(Miss::Unusable(format!("the hello from {address} does not fit in the memory left for hellos")));
        }
        Ok((connection, hello))
    }

    /// Connects to device `id`, and to no other: DHCP may have given its address away.
    pub async fn dial_for(
        self: &Arc<Self>,
        id: &DeviceId,
        address: Address,
        patience: Duration,
    ) -> Result<(Connection, Hello), Miss> {
        let (connection, hello) = self.dial(&address, patience).await?;
        if hello.id() != id {
            connection.close();
            return Err(Miss::Stranger(Box::new(hello)));
        }
        Ok((connection, hello))
    }

    /// An old device's hello may give only the names of arguments, and its `describe` the rest.
    pub async fn completed(&self, connection: &Connection, hello: Hello) -> Hello {
        let mut args = hello.operations.iter().flat_map(|operation| &operation.args);
        if !args.any(|arg| arg.kind == Kind::Untyped && arg.description.is_empty()) {
            return hello;
        }
        self.describe(connection, &hello, QUICK_TIMEOUT).await.unwrap_or(hello)
    }

    /// `hello`, as the device on `connection` describes itself now.
    pub async fn describe(&self, connection: &Connection, hello: &Hello, timeout: Duration) -> Option<Hello> {
        hello.operation(common::DESCRIBE)?;
        let caller = Caller { agent: &self.config.agent_id, token: None, timeout, cancel: &self.stop };
        let result = connection.call(&common::describe(), caller).await.ok()?.outcome.ok()?;
        let described = hello.described(&result).ok()?;
        (described.id() == hello.id() && self.registry().has_room_for(&described)).then_some(described)
    }

    pub(super) fn work(self: Arc<Self>, job: Job) -> impl Future<Output = ()> + Send {
        // Boxed as `dyn`, because finishing one job starts the next.
        let work: std::pin::Pin<Box<dyn Future<Output = ()> + Send>> = Box::pin(async move {
            let miss = self.investigate(&job).await.err();
            self.update(|registry| registry.finish(&job, miss.as_ref(), Instant::now()));
        });
        work
    }

    async fn investigate(self: &Arc<Self>, job: &Job) -> Result<(), Miss> {
        let (peer, is_there, has_failed, resident) = {
            let registry = self.registry();
            let Some(entry) = registry.get(&job.id) else { return Ok(()) };
            let resident = registry.resident(&job.address).filter(|resident| *resident.id() != job.id);
            let is_there = entry.address() == Some(&job.address);
            (
                DeviceHandle::new(self, entry),
                is_there,
                entry.fault.is_some(),
                resident.map(|entry| DeviceHandle::new(self, entry)),
            )
        };
        // The device that we know at that address is asked over its own link, not through a second connection.
        if let Some(resident) = resident
            && resident.reread(QUICK_TIMEOUT).await.is_ok()
        {
            return Err(Miss::Unusable(format!("another device answers at {}", job.address)));
        }
        if is_there {
            // Silence is given up on quickly at first, and a slow device gets longer on the next try.
            return peer.reread(if has_failed { HELLO_TIMEOUT } else { QUICK_TIMEOUT }).await;
        }

        // The new address first, so that a false claim does not disturb the real device.
        let (connection, hello) = self.dial_for(&job.id, job.address.clone(), QUICK_TIMEOUT).await?;
        let hello = self.completed(&connection, hello).await;
        connection.close();
        connection.closed().await;
        let is_still_there = peer.reread(QUICK_TIMEOUT).await.is_ok();
        let old = peer.entry(|entry| entry.hello.clone()).ok().flatten().filter(|_| is_still_there);
        if old.as_ref().is_some_and(|old| !is_same_device(old, &hello)) {
            // One device that has meanwhile moved back would look like two, so the new address must still answer.
            let (connection, _) = self.dial_for(&job.id, job.address.clone(), QUICK_TIMEOUT).await?;
            connection.close();
            connection.closed().await;
        }
        self.update(|registry| registry.contested(&job.address, hello, old.as_deref(), Instant::now()));
        let is_twin = peer.entry(|entry| entry.twins().any(|twin| *twin == job.address)).unwrap_or(false);
        if is_twin && self.config.id_conflict_policy != ConflictPolicy::Off {
            tracing::warn!("a second device, at {}, claims the id {:?}; the first keeps it", job.address, job.id);
        }
        Ok(())
    }
}
