//! A device has one connection. This makes it, shares it, and follows the device when it moves.

use std::time::Duration;

use bmahs_protocol::{Address, Failure, common};
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;

use super::{DeviceHandle, Directory, HELLO_TIMEOUT, QUICK_TIMEOUT, handle::Transport};
use crate::{
    client::{CallError, Caller, Connection, Interruption},
    failures,
    link::{ConnectionCache, HelloError},
    registry::{Entry, Route},
};

impl DeviceHandle {
    /// Reads the hello anew, without a second connection and without disturbing a call.
    pub async fn reread(&self, dial_timeout: Duration) -> Result<(), HelloError> {
        let gone = |_| HelloError::Unreachable("the device has left".into());
        let Route::Tcp(address) = self.entry(|entry| entry.route.clone()).map_err(gone)? else { return Ok(()) };
        let asked = Instant::now();
        let mut cache = self.link.connection.lock().await;
        // A connection that is in use cannot be replaced, so the device is asked over it to describe itself.
        while let Some(busy) = cache.usable(&address)
            && !busy.is_spare()
        {
            drop(cache);
            let known = self.entry(|entry| entry.hello.clone()).map_err(gone)?;
            if let Some(known) = known
                && let Some(described) =
                    self.directory.describe(&busy, &known, self.directory.config.call_timeout).await
            {
                self.directory.update(|registry| registry.answered(&address, described, Instant::now()));
                return Ok(());
            }
            // It gives no description, so what we know has to do until the next connection.
            if busy.is_open() {
                return Ok(());
            }
            cache = self.link.connection.lock().await;
        }
        if let Some((_, idle)) = &cache.open
            && idle.is_spare()
        {
            idle.close();
        }
        let connection = self.dial(&mut cache, &address, dial_timeout, asked).await?;
        if !self.directory.sockets.are_spare() {
            connection.close();
        }
        Ok(())
    }

    /// Returns true if the device still answers at its known address. If that changes meanwhile, the new one is tried.
    pub(super) async fn is_still_there(&self) -> bool {
        let known_address = || self.entry(|entry| entry.address().cloned()).ok();
        loop {
            let tried = known_address();
            let has_answered = self.answers().await;
            if known_address() == tried {
                return has_answered;
            }
        }
    }

    async fn answers(&self) -> bool {
        // A connection that is in use is not replaced, and may look open long after its device has gone.
        let open = self.link.connection.lock().await.open.clone();
        if let Some((_, in_use)) = open
            && !in_use.is_spare()
        {
            let Directory { config, stop, .. } = &*self.directory;
            // One that is open only for events has no call to be busy with, so its silence needs no long wait.
            let timeout = if in_use.is_idle() { QUICK_TIMEOUT } else { config.call_timeout };
            let caller = Caller { agent: &config.agent_id, token: None, timeout, cancel: stop };
            // Any answer will do. Without one the connection closes, and the address is dialled anew.
            // A call that waits for a person may keep the question from being sent for minutes.
            while let Err(CallError::NotSent(Interruption::Timeout)) = in_use.call(&common::who(), caller).await {}
        }
        self.reread(QUICK_TIMEOUT).await.is_ok()
    }

    /// Uses a connection that has just given this device's hello, unless there is one already.
    pub fn offer(&self, address: &Address, connection: Connection) {
        match self.link.connection.try_lock() {
            Ok(mut cache) if cache.open.is_none() && self.directory.sockets.are_spare() => {
                cache.open = Some((address.clone(), connection));
            }
            _ => connection.close(),
        }
    }

    /// Returns what will carry the next call, and connects first if that is needed.
    pub(super) async fn transport(&self, cancel: &CancellationToken) -> Result<Transport, Failure> {
        let address = match self.entry(|entry| entry.route.clone())? {
            Route::Local(host) => return Ok(Transport::Local(host)),
            Route::Tcp(address) => address,
        };
        if let Ok(_turn) = self.link.connecting.try_lock()
            && let Ok(cache) = self.link.connection.try_lock()
            && let Some(connection) = cache.usable(&address)
        {
            return Ok(Transport::Tcp(connection));
        }
        // This is boxed, because every call would otherwise carry the state of a dial.
        let connecting = timeout(self.directory.config.call_timeout + QUICK_TIMEOUT, Box::pin(self.connect(address)));
        match cancel.run_until_cancelled(connecting).await {
            Some(Ok(connected)) => connected.map(Transport::Tcp),
            Some(Err(_)) => Err(failures::unreachable("the device has stopped answering")),
            None => Err(failures::cancelled()),
        }
    }

    /// Dials `address`, and follows the device if it turns out to have moved.
    async fn connect(&self, mut address: Address) -> Result<Connection, Failure> {
        let asked = Instant::now();
        let _turn = self.link.connecting.lock().await;
        loop {
            let mut cache = self.link.connection.lock().await;
            let connected = match cache.usable(&address) {
                Some(connection) => Ok(connection),
                None => {
                    self.dial(&mut cache, &address, HELLO_TIMEOUT.min(self.directory.config.call_timeout), asked).await
                }
            };
            drop(cache);
            if connected.is_err() {
                let may_yet_move = |entry: &Entry| entry.address() == Some(&address) && entry.may_be_moving();
                let is_decided = || (!self.entry(may_yet_move).unwrap_or(false)).then_some(());
                let _ = timeout(2 * QUICK_TIMEOUT, self.directory.until(is_decided)).await;
            }
            let known = self.entry(|entry| (entry.address().cloned(), entry.has_twin()));
            if let Ok((Some(current), _)) = &known
                && *current != address
            {
                address = current.clone();
                continue;
            }
            return match connected {
                // The device may have left while it was being dialled.
                Ok(connection) => known.and(Ok(connection)),
                Err(error) => {
                    let mut why = error.explain(&address);
                    if known.is_ok_and(|(_, has_twin)| has_twin) {
                        why.push_str(
                            ". Another device claims its id, and is not used until this one has left the list",
                        );
                    }
                    Err(failures::unreachable(why))
                }
            };
        }
    }

    /// Replaces the cached connection. A failure that is newer than `asked` is shared instead of being repeated.
    async fn dial(
        &self,
        cache: &mut ConnectionCache,
        address: &Address,
        dial_timeout: Duration,
        asked: Instant,
    ) -> Result<Connection, HelloError> {
        // A dial of an address that the device has left would keep everyone from its new one.
        let moved = self.link.moved.notified();
        let has_moved = || HelloError::Unreachable("the device has moved".into());
        if self.entry(|entry| entry.address() != Some(address)).unwrap_or(false) {
            return Err(has_moved());
        }
        if let Some((at, when, error)) = &cache.failed
            && at == address
            && *when > asked
        {
            return Err(error.clone());
        }
        if let Some((at, old)) = &cache.open {
            if at != address {
                old.close();
            }
            old.closed().await;
        }
        *cache = ConnectionCache::default();
        // It may have left while this waited for the lock. If it is back, it has another link, with its own connection.
        if self.link.gone.is_cancelled() {
            return Err(HelloError::Unreachable("the device has left".into()));
        }
        let dialled = tokio::select! {
            biased;
            () = moved => return Err(has_moved()),
            dialled = self.directory.dial_for(&self.id, address.clone(), dial_timeout) => dialled,
        };
        match dialled {
            Ok((connection, hello)) => {
                let unadopted = CloseOnDrop(Some(connection.clone()));
                let hello = self.directory.complete_hello(&connection, hello).await;
                self.directory.update(|registry| registry.answered(address, hello, Instant::now()));
                cache.open = unadopted.keep().map(|connection| (address.clone(), connection));
                if self.link.gone.is_cancelled() {
                    connection.close();
                }
                Ok(connection)
            }
            Err(error) => {
                self.directory.update(|registry| registry.missed(&self.id, address, &error, Instant::now()));
                // A quick dial's failure is not shared, because a caller who can wait longer may well succeed.
                if dial_timeout > QUICK_TIMEOUT {
                    cache.failed = Some((address.clone(), Instant::now(), error.brief(address)));
                }
                Err(error)
            }
        }
    }
}

/// This closes a connection whose dial was given up halfway, so that the next dial is not a second one.
struct CloseOnDrop(Option<Connection>);

impl CloseOnDrop {
    fn keep(mut self) -> Option<Connection> {
        self.0.take()
    }
}

impl Drop for CloseOnDrop {
    fn drop(&mut self) {
        if let Some(connection) = &self.0 {
            connection.close();
        }
    }
}
