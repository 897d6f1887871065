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
    registry::Job,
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
        let mut hello = self.read_claimed_hello(job).await?;
        let is_still_there = device.is_still_there().await;
        let old = if is_still_there { device.entry(|entry| entry.hello.clone()).ok().flatten() } else { None };
        if old.is_some() {
            // The first hello may be seconds old, and the device may since have moved back or restarted. So the two
            // addresses are compared by a hello that the new one gives now.
            hello = self.read_claimed_hello(job).await?;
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

    /// Reads the whole hello at the job's address, and leaves no connection open.
    async fn read_claimed_hello(self: &Arc<Self>, job: &Job) -> Result<Hello, HelloError> {
        let (connection, hello) = self.dial_for(&job.id, job.address.clone(), QUICK_TIMEOUT).await?;
        let hello = self.complete_hello(&connection, hello).await;
        connection.close();
        connection.closed().await;
        Ok(hello)
    }
}

#[cfg(test)]
mod tests {
    use std::{collections::HashMap, net::SocketAddr};

    use bmahs_protocol::{Announce, Fields, Goodbye};
    use futures_util::future::join_all;
    use parking_lot::Mutex;
    use tempfile::TempDir;
    use tokio::{
        io::{Sink, sink},
        time::sleep,
    };
    use tokio_util::sync::CancellationToken;

    use super::*;
    use crate::{client::Writer, config::Config, registry::Sighting};

    const HOME: &str = "10.0.0.1:9527";
    const CLAIMED: &str = "10.0.0.2:9527";
    const NEW_HOME: &str = "10.0.0.3:9527";

    type Lamps = Arc<Mutex<HashMap<SocketAddr, Hello>>>;

    /// Lamps that all have one id, and a directory that dials them.
    struct World {
        lamps: Lamps,
        directory: Arc<Directory>,
        _scratch: TempDir,
    }

    impl World {
        /// The lamp has fallen silent at `HOME`. The check of a claim at `CLAIMED` is waiting for it there.
        async fn during_claim() -> Self {
            let scratch = tempfile::tempdir().unwrap();
            let lamps = Lamps::default();
            let dialled = lamps.clone();
            let dialler: Dialler = Box::new(move |address| Box::pin(connect(dialled.clone(), address)));
            let directory = Directory::start(Arc::new(Config::confined(scratch.path())), None, Vec::new(), dialler);
            let world = Self { lamps, directory, _scratch: scratch };
            world.arrive(HOME, "first");
            world.directory.settled().await;
            world.unplug(HOME);
            world.arrive(CLAIMED, "second");
            sleep(QUICK_TIMEOUT / 2).await;
            world
        }

        fn plug(&self, at: &str, instance: &str) {
            self.lamps.lock().insert(socket(at), lamp(instance));
        }

        fn unplug(&self, at: &str) {
            self.lamps.lock().remove(&socket(at));
        }

        fn arrive(&self, at: &str, instance: &str) {
            self.plug(at, instance);
            let Hello { identity, status, .. } = lamp(instance);
            let announce = Announce { identity, status, control: None, heartbeat: Duration::from_secs(5) };
            let sighting = Sighting { announce: &announce, address: socket(at).into(), sender: Some(socket(at)) };
            self.directory.update(|registry| registry.observe(sighting, Instant::now()));
        }

        /// Returns the lamp's address, and whether it has a twin, once every check is over.
        async fn verdict(&self) -> (SocketAddr, bool) {
            self.directory.settled().await;
            let registry = self.directory.registry();
            let entry = registry.get("lamp").unwrap();
            (entry.address().unwrap().socket().unwrap(), entry.has_twin())
        }
    }

    impl Writer for Sink {
        fn discard_on_close(&self) {}
    }

    fn socket(text: &str) -> SocketAddr {
        text.parse().unwrap()
    }

    fn lamp(instance: &str) -> Hello {
        Hello { instance: instance.into(), ..Hello::new("lamp", "light", "Lamp", "A lamp.") }
    }

    /// Keeps trying until a lamp is at the address, as TCP does.
    async fn connect(lamps: Lamps, address: &Address) -> io::Result<Socket> {
        let peer = address.socket().unwrap();
        loop {
            if let Some(hello) = lamps.lock().get(&peer) {
                let reader = io::Cursor::new(hello.to_line(Fields::new()));
                return Ok(Socket { peer, reader: Box::new(reader), writer: Box::new(sink()) });
            }
            sleep(Duration::from_millis(100)).await;
        }
    }

    #[tokio::test(start_paused = true)]
    async fn promise_10_a_claim_wins_if_the_known_address_stays_silent() {
        assert_eq!(World::during_claim().await.verdict().await, (socket(CLAIMED), false));
    }

    #[tokio::test(start_paused = true)]
    async fn calls_that_wait_for_a_move_get_the_new_address_at_once_and_in_their_order() {
        let world = World::during_claim().await;
        let device = world.directory.handle("lamp").unwrap();
        let began = Instant::now();
        let connected = Mutex::new(Vec::new());
        let call = async |number| {
            device.hello(&device.link.gone).await.unwrap();
            connected.lock().push(number);
        };
        join_all([1, 2, 3].map(call)).await;
        assert_eq!(*connected.lock(), [1, 2, 3]);
        assert!(began.elapsed() < QUICK_TIMEOUT, "a call has dialled the old address");
    }

    #[tokio::test(start_paused = true)]
    async fn promise_1_a_device_of_another_name_that_takes_the_id_gets_no_call_that_was_waiting() {
        let world = World::during_claim().await;
        let selected = world.directory.handle("lamp").unwrap();
        let heater = Hello::new("lamp", "light", "Heater", "A heater.");
        world.lamps.lock().insert(socket(NEW_HOME), heater.clone());
        world.directory.update(|registry| registry.pin(&socket(NEW_HOME).into(), heater, Instant::now()));
        assert!(selected.hello(&CancellationToken::new()).await.is_err());
        assert_eq!(world.verdict().await.0, socket(NEW_HOME));
    }

    #[tokio::test(start_paused = true)]
    async fn promise_1_a_claim_does_not_win_over_a_static_address_that_has_answered_meanwhile() {
        let world = World::during_claim().await;
        world.plug(NEW_HOME, "first");
        world.directory.update(|registry| registry.pin(&socket(NEW_HOME).into(), lamp("first"), Instant::now()));
        assert_eq!(world.verdict().await, (socket(NEW_HOME), true));
    }

    #[tokio::test(start_paused = true)]
    async fn promise_1_a_claim_does_not_win_over_a_device_that_has_left_and_come_back_meanwhile() {
        let world = World::during_claim().await;
        let goodbye = Goodbye { id: lamp("first").id().clone(), ip: None, port: None };
        world.directory.update(|registry| registry.goodbye(&goodbye, socket(HOME).ip(), Instant::now()));
        world.arrive(NEW_HOME, "first");
        assert_eq!(world.verdict().await.0, socket(NEW_HOME));
    }

    #[tokio::test(start_paused = true)]
    async fn promise_1_a_twin_that_takes_the_claimed_address_during_the_check_is_not_taken_for_the_device() {
        let world = World::during_claim().await;
        world.plug(HOME, "second");
        world.plug(CLAIMED, "twin");
        assert_eq!(world.verdict().await, (socket(HOME), true));
    }

    #[tokio::test(start_paused = true)]
    async fn promise_10_a_device_with_two_addresses_that_restarts_during_the_check_is_not_its_own_twin() {
        let world = World::during_claim().await;
        world.plug(HOME, "third");
        world.plug(CLAIMED, "third");
        assert_eq!(world.verdict().await, (socket(HOME), false));
    }

    #[tokio::test(start_paused = true)]
    async fn promise_1_an_address_that_a_device_has_only_visited_is_not_trusted_afterwards() {
        let world = World::during_claim().await;
        world.unplug(CLAIMED);
        world.plug(HOME, "second");
        assert_eq!(world.verdict().await, (socket(HOME), false));
        sleep(Duration::from_secs(5)).await;
        world.arrive(CLAIMED, "twin");
        assert_eq!(world.verdict().await, (socket(HOME), true));
    }
}
