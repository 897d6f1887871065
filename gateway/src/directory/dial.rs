//! This opens connections, and reads the hellos that the registry asks for.

use std::{io, sync::Arc, time::Duration};

use bmahs_protocol::{Address, DeviceId, Hello, Kind, common};
use futures_util::future::BoxFuture;
use tokio::time::Instant;

use super::{DeviceHandle, Directory, HELLO_TIMEOUT, QUICK_TIMEOUT};
use crate::{
    client::{Caller, Connection, DialError, Notice, Socket},
    config::ConflictPolicy,
    failures,
    link::HelloError,
    registry::{Job, is_same_device},
};

/// A dialler opens the stream to a control port. The simulation has one that stays in memory.
pub type Dialler = Box<dyn Fn(&Address) -> BoxFuture<'_, io::Result<Socket>> + Send + Sync>;

pub fn tcp() -> Dialler {
    Box::new(|address| Box::pin(Socket::connect(address)))
}

impl Directory {
    /// Connects to whatever device is at `address`.
    pub async fn dial(
        self: &Arc<Self>,
        address: &Address,
        timeout: Duration,
    ) -> Result<(Connection, Hello), HelloError> {
        // This wait is outside the timeout, or our own shortage could be taken for a device that has left its address.
        let permit = self.sockets.permit().await;
        let directory = Arc::downgrade(self);
        let at = address.clone();
        let on_notice = move |id: &DeviceId, notice: Notice| {
            // The reader has this for as long as it has the socket.
            let _open = &permit;
            let Some(directory) = directory.upgrade() else { return };
            match notice {
                Notice::Event(event) => directory.on_event(id, &at, event),
                Notice::HungUp { follows_first_reply } => directory.on_hang_up(id, &at, follows_first_reply),
            }
        };
        let dialled = Connection::over((self.dialler)(address), timeout, on_notice).await;
        let (connection, hello) = dialled.map_err(|error| {
            let why = failures::explain(address, &error);
            if matches!(error, DialError::Connect(_)) {
                HelloError::Unreachable(why)
            } else {
                HelloError::Unusable(why)
            }
        })?;
        if !self.registry().has_room_for(&hello) {
            connection.close();
            return Err(HelloError::Unusable(format!(
                "the hello from {address} does not fit in the memory left for hellos"
            )));
        }
        Ok((connection, hello))
    }

    /// Connects to device `id`, and to no other: DHCP may have given its address away.
    pub async fn dial_for(
        self: &Arc<Self>,
        id: &DeviceId,
        address: Address,
        timeout: Duration,
    ) -> Result<(Connection, Hello), HelloError> {
        let (connection, hello) = self.dial(&address, timeout).await?;
        if hello.id() != id {
            connection.close();
            return Err(HelloError::Stranger(Box::new(hello)));
        }
        Ok((connection, hello))
    }

    /// Returns the whole of `hello`. An old device's may give only the names of arguments, and its `describe` the rest.
    pub async fn complete_hello(&self, connection: &Connection, hello: Hello) -> Hello {
        let mut args = hello.operations.iter().flat_map(|operation| &operation.args);
        if !args.any(|arg| arg.kind == Kind::Untyped && arg.description.is_empty()) {
            return hello;
        }
        self.describe(connection, &hello, QUICK_TIMEOUT).await.unwrap_or(hello)
    }

    /// Returns `hello` as the device on `connection` describes itself now.
    pub async fn describe(&self, connection: &Connection, hello: &Hello, timeout: Duration) -> Option<Hello> {
        hello.operation(common::DESCRIBE)?;
        let caller = Caller { agent: &self.config.agent_id, token: None, timeout, cancel: &self.stop };
        let result = connection.call(&common::describe(), caller).await.ok()?.outcome.ok()?;
        let described = hello.described(&result).ok()?;
        let is_usable = described.id() == hello.id() && self.registry().has_room_for(&described);
        is_usable.then_some(described)
    }

    /// Runs one of the registry's jobs. The future is boxed, because finishing one job starts the next.
    pub(super) fn run_job(self: Arc<Self>, job: Job) -> BoxFuture<'static, ()> {
        Box::pin(async move {
            let error = self.check_address(&job).await.err();
            self.update(|registry| registry.finish(&job, error.as_ref(), Instant::now()));
        })
    }

    /// Finds out whether the job's device is at the job's address.
    async fn check_address(self: &Arc<Self>, job: &Job) -> Result<(), HelloError> {
        let Some(device) = self.handle(&job.id) else { return Ok(()) };
        let resident = match self.registry().resident(&job.address) {
            Some(entry) if *entry.id() != job.id => Some(DeviceHandle::new(self, entry)),
            _ => None,
        };
        let known = device.entry(|entry| (entry.address() == Some(&job.address), entry.fault.is_some()));
        let Ok((is_there, has_failed)) = known else { return Ok(()) };
        // The device that we know at that address is asked over its own link, not through a second connection.
        if let Some(resident) = resident
            && resident.reread(QUICK_TIMEOUT).await.is_ok()
        {
            return Err(HelloError::Unusable(format!("another device answers at {}", job.address)));
        }
        if is_there {
            // Silence is given up on quickly at first, and a slow device gets longer on the next try.
            return device.reread(if has_failed { HELLO_TIMEOUT } else { QUICK_TIMEOUT }).await;
        }
        self.check_claim(&device, job).await
    }

    /// Finds out whether a known device that is claimed at another address has moved, has two addresses, or has a twin.
    async fn check_claim(self: &Arc<Self>, device: &DeviceHandle, job: &Job) -> Result<(), HelloError> {
        // The new address comes first, so that a false claim does not disturb the real device.
        let (connection, hello) = self.dial_for(&job.id, job.address.clone(), QUICK_TIMEOUT).await?;
        let hello = self.complete_hello(&connection, hello).await;
        connection.close();
        connection.closed().await;
        let is_still_there = device.is_still_there().await;
        let old = if is_still_there { device.entry(|entry| entry.hello.clone()).ok().flatten() } else { None };
        if old.as_ref().is_some_and(|old| !is_same_device(old, &hello)) {
            // One device that has meanwhile moved back would look like two, so the new address must still answer.
            let (connection, _) = self.dial_for(&job.id, job.address.clone(), QUICK_TIMEOUT).await?;
            connection.close();
            connection.closed().await;
        }
        // If it has left meanwhile, whatever has its id now was never asked.
        if device.link.gone.is_cancelled() {
            return Ok(());
        }
        self.update(|registry| registry.contested(&job.address, hello, old.as_deref(), Instant::now()));
        let is_twin = device.entry(|entry| entry.twins().any(|twin| *twin == job.address)).unwrap_or(false);
        if is_twin && self.config.id_conflict_policy != ConflictPolicy::Off {
            tracing::warn!("a second device, at {}, claims the id {:?}; the first keeps it", job.address, job.id);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::{future::pending, net::SocketAddr};

    use bmahs_protocol::{Announce, Fields, Goodbye};
    use tokio::{
        io::{Sink, sink},
        time::sleep,
    };

    use super::*;
    use crate::{
        client::Writer,
        config::Config,
        registry::{Registry, Sighting},
    };

    /// Nothing answers at this host any more. A lamp of its own answers at every other.
    const SILENT: u8 = 1;
    const TWIN: u8 = 2;
    const NEW_HOME: u8 = 3;

    impl Writer for Sink {
        fn discard_on_close(&self) {}
    }

    fn socket(host: u8) -> SocketAddr {
        ([10, 0, 0, host], 9527).into()
    }

    fn lamp_at(host: u8) -> Hello {
        Hello { instance: host.to_string(), ..Hello::new("lamp", "light", "Lamp", "A lamp.") }
    }

    async fn connect(address: &Address) -> io::Result<Socket> {
        let Some(host) = [TWIN, NEW_HOME].into_iter().find(|host| address.socket() == Some(socket(*host))) else {
            return pending().await;
        };
        let reader = io::Cursor::new(lamp_at(host).to_line(Fields::new()));
        Ok(Socket { peer: socket(host), reader: Box::new(reader), writer: Box::new(sink()) })
    }

    fn announce(registry: &mut Registry, host: u8) {
        let Hello { identity, status, .. } = lamp_at(host);
        let announce = Announce { identity, status, control: None, heartbeat: Duration::from_secs(5) };
        let sighting = Sighting { announce: &announce, address: socket(host).into(), sender: Some(socket(host)) };
        registry.observe(sighting, Instant::now());
    }

    /// Runs `meanwhile` while a twin's claim waits for the lamp's silent address. Returns where the lamp is afterwards.
    async fn address_after_claim(meanwhile: impl FnOnce(&mut Registry)) -> Option<SocketAddr> {
        let scratch = tempfile::tempdir().unwrap();
        let config = Arc::new(Config::confined(scratch.path()));
        let directory = Directory::start(config, None, Vec::new(), Box::new(|address| Box::pin(connect(address))));
        directory.update(|registry| {
            announce(registry, SILENT);
            registry.answered(&socket(SILENT).into(), lamp_at(SILENT), Instant::now());
        });
        directory.settled().await;
        directory.update(|registry| announce(registry, TWIN));
        sleep(QUICK_TIMEOUT / 2).await;
        directory.update(meanwhile);
        directory.settled().await;
        directory.registry().get("lamp")?.address()?.socket()
    }

    #[tokio::test(start_paused = true)]
    async fn promise_1_the_silence_of_an_address_says_nothing_of_a_device_that_is_found_elsewhere_meanwhile() {
        assert_eq!(address_after_claim(|_| {}).await, Some(socket(TWIN)));

        let pin = |registry: &mut Registry| {
            registry.pin(&socket(NEW_HOME).into(), lamp_at(NEW_HOME), Instant::now());
        };
        assert_eq!(address_after_claim(pin).await, Some(socket(NEW_HOME)));

        let leave_and_return = |registry: &mut Registry| {
            let goodbye = Goodbye { id: lamp_at(SILENT).id().clone(), ip: None, port: None };
            registry.goodbye(&goodbye, socket(SILENT).ip(), Instant::now());
            announce(registry, NEW_HOME);
        };
        assert_eq!(address_after_claim(leave_and_return).await, Some(socket(NEW_HOME)));
    }
}
