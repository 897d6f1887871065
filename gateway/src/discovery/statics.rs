//! The addresses that the operator gives are tried until they answer.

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
    link::HelloError,
};

const FIRST_RETRY: Duration = Duration::from_millis(100);
const LONGEST_RETRY: Duration = Duration::from_secs(3);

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
            if kept.contains_key(&address) {
                continue;
            }
            let stop = CancellationToken::new();
            let keeping = keep(directory.clone(), address.clone(), discovery.first_attempts.token());
            directory.spawn(stop.clone().run_until_cancelled_owned(keeping).map(drop));
            kept.insert(address, stop.drop_guard());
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

/// Removes the device at an address that the operator has taken out. If it also announces itself, it is back with its
/// next announce.
async fn dismiss(directory: Arc<Directory>, leases: Arc<LeaseTable>, address: Address) {
    let id = match directory.registry().resident(&address) {
        Some(entry) if entry.source() == "static" => entry.id().clone(),
        _ => return,
    };
    leases.release_all(&id).await;
    directory.update(|registry| registry.remove(&id, "removed"));
}

/// Keeps the device at `address` in the registry, and dials again whenever it is not there.
async fn keep(directory: Arc<Directory>, address: Address, first_attempt: TaskTrackerToken) {
    let mut first_attempt = Some(first_attempt);
    let mut retry = FIRST_RETRY;
    loop {
        // This is boxed, because this task then waits for as long as the device stays.
        let attempt = Box::pin(attempt(&directory, &address)).await;
        let is_first = first_attempt.take().is_some();
        match attempt {
            Ok((device, reached_at)) => {
                displaced(&device, reached_at.as_ref()).await;
                retry = FIRST_RETRY;
            }
            Err(error) if is_first => tracing::warn!("{}; it will be tried again", error.explain(&address)),
            Err(_) => retry = LONGEST_RETRY.min(retry * 3 / 2),
        }
        sleep(retry).await;
    }
}

/// Finishes when another device answers at its address, or it is found elsewhere. Thousands may wait here, so none
/// of them follows the whole registry.
async fn displaced(device: &DeviceHandle, reached_at: Option<&Address>) {
    let moved = device.link.moved.notified();
    if device.entry(|entry| entry.address() == reached_at).unwrap_or(false) {
        device.link.gone.run_until_cancelled(moved).await;
    }
}

/// Dials `address`. Returns the device there, and the address that the registry then uses for it.
async fn attempt(directory: &Arc<Directory>, address: &Address) -> Result<(DeviceHandle, Option<Address>), HelloError> {
    let (connection, hello) = directory.dial(address, HELLO_TIMEOUT).await?;
    let id = hello.id().clone();
    let hello = directory.complete_hello(&connection, hello).await;
    let (is_used, device, reached_at) = directory.update(|registry| {
        let is_used = registry.pin(address, hello, Instant::now());
        let entry = registry.get(&id).expect("it was known, or has just been added");
        (is_used, DeviceHandle::new(directory, entry), entry.address().cloned())
    });
    if is_used {
        device.offer(address, connection);
    } else {
        connection.close();
    }
    Ok((device, reached_at))
}
