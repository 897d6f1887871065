//! The operator's own addresses, which are tried until they answer.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use bmahs_protocol::Address;
use futures_util::FutureExt;
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};
use tokio_util::{
    sync::{CancellationToken, DropGuard},
    task::task_tracker::TaskTrackerToken,
};

use super::Discovery;
use crate::{
    config::LiveConfig,
    directory::{DeviceHandle, Directory, HELLO_TIMEOUT},
    lease::LeaseTable,
    link::Miss,
    registry::Entry,
};

const FIRST_RETRY: Duration = Duration::from_millis(100);
const LAST_RETRY: Duration = Duration::from_secs(3);

/// Keeps each address that the settings name, for as long as they do.
pub(super) async fn follow(
    discovery: Arc<Discovery>,
    mut settings: watch::Receiver<Arc<LiveConfig>>,
    leases: Arc<LeaseTable>,
    starting: TaskTrackerToken,
) {
    let directory = &discovery.directory;
    let mut starting = Some(starting);
    let mut kept = HashMap::<Address, DropGuard>::new();
    loop {
        let wanted: HashSet<_> = settings.borrow_and_update().static_devices.iter().cloned().collect();
        let dropped: Vec<_> =
            kept.extract_if(|address, _| !wanted.contains(address)).map(|(address, _)| address).collect();
        for address in wanted {
            kept.entry(address.clone()).or_insert_with(|| {
                let stop = CancellationToken::new();
                let keeping = keep(directory.clone(), address, discovery.first_attempts.token());
                directory.spawn(stop.clone().run_until_cancelled_owned(keeping).map(drop));
                stop.drop_guard()
            });
        }
        drop(starting.take());
        for address in dropped {
            directory.spawn(dismiss(directory.clone(), leases.clone(), address));
        }
        if settings.changed().await.is_err() {
            return;
        }
    }
}

/// A device that also announces itself is back with its next announce.
async fn dismiss(directory: Arc<Directory>, leases: Arc<LeaseTable>, address: Address) {
    let is_its = |entry: &&Entry| entry.source() == "static";
    let Some(id) = directory.registry().resident(&address).filter(is_its).map(|entry| entry.id().clone()) else {
        return;
    };
    leases.release_all(&id).await;
    directory.update(|registry| registry.remove(&id, "removed"));
}

async fn keep(directory: Arc<Directory>, address: Address, first_attempt: TaskTrackerToken) {
    let (mut first_attempt, mut pause) = (Some(first_attempt), FIRST_RETRY);
    loop {
        // Boxed, because this task then waits for as long as the device stays.
        let attempt = Box::pin(attempt(&directory, &address)).await;
        let is_first = first_attempt.take().is_some();
        match attempt {
            Ok((peer, reached_at)) => {
                displaced(&peer, reached_at.as_ref()).await;
                pause = FIRST_RETRY;
            }
            Err(miss) if is_first => tracing::warn!("{}; it will be tried again", miss.explain(&address)),
            Err(_) => pause = LAST_RETRY.min(pause * 3 / 2),
        }
        sleep(pause).await;
    }
}

/// Finishes when another device answers at its address, or it is found elsewhere. Thousands may wait here, so none
/// of them follows the whole registry.
async fn displaced(peer: &DeviceHandle, reached_at: Option<&Address>) {
    let moved = peer.link.moved.notified();
    if peer.entry(|entry| entry.address() == reached_at).unwrap_or(false) {
        peer.link.gone.run_until_cancelled(moved).await;
    }
}

/// The device at `address`, and the address that the registry then uses for it.
async fn attempt(directory: &Arc<Directory>, address: &Address) -> Result<(DeviceHandle, Option<Address>), Miss> {
    let (connection, hello) = directory.dial(address, HELLO_TIMEOUT).await?;
    let id = hello.id().clone();
    let hello = directory.completed(&connection, hello).await;
    let (is_used, peer, reached_at) = directory.update(|registry| {
        let is_used = registry.pin(address, hello, Instant::now());
        let entry = registry.get(&id).expect("it was known, or has just been added");
        (is_used, DeviceHandle::new(directory, entry), entry.address().cloned())
    });
    if is_used {
        peer.offer(address, connection);
    } else {
        connection.close();
    }
    Ok((peer, reached_at))
}
