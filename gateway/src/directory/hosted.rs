//! This hosts the devices inside this process.

use std::sync::{Arc, Weak};

use bmahs_device::follow;
use bmahs_protocol::{DeviceId, Failure};
use bmahs_source::{Hosted, Listing, Roster, ValueReport, ValueSink, history::HistoryAccess};
use futures_util::{StreamExt, future::join_all};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::{DeviceHandle, Directory};
use crate::{registry::Route, values::Values};

pub(super) struct DirectoryRoster(pub Weak<Directory>);

/// Takes the values of one device in this process, for as long as that is on the roster.
struct DeviceSink {
    id: DeviceId,
    gone: CancellationToken,
    values: Arc<Values>,
}

impl ValueSink for DeviceSink {
    fn report(&self, report: &ValueReport<'_>) {
        if !self.gone.is_cancelled() {
            self.values.record_report(&self.id, report);
        }
    }
}

impl Roster for DirectoryRoster {
    fn add(&self, hosted: Hosted, listing: Listing) {
        let host = hosted.host.clone();
        let local_device = hosted.device.clone();
        let Some(directory) = self.0.upgrade() else { return };
        let mut changes = host.changes();
        let mut events = follow(host.events());
        let id = host.hello().id().clone();
        let newcomer = directory.update(|registry| {
            let is_known = registry.get(&id).is_some_and(|entry| entry.is_hosted_by(&host));
            registry.host(hosted, listing, Instant::now());
            if is_known {
                return None;
            }
            registry.get(&id).map(|entry| DeviceHandle::new(&directory, entry))
        });
        // A device whose listing alone has changed is followed already.
        let Some(device) = newcomer else { return };
        if let Some(local_device) = local_device {
            let sink = DeviceSink { id, gone: device.link.gone.clone(), values: directory.values.clone() };
            // This tells the store to take no values from its replies, even if it never reports any.
            sink.report(&ValueReport::default());
            if let Ok(Some(hello)) = device.entry(|entry| entry.hello.clone()) {
                directory.values.record_hello(&hello);
            }
            local_device.report_values_to(Arc::new(sink));
        }
        directory.clone().spawn(async move {
            loop {
                tokio::select! {
                    biased;
                    () = device.link.gone.cancelled() => return,
                    Ok(()) = changes.changed() => directory.update(|registry| registry.rehost(&host, Instant::now())),
                    Some(event) = events.next() => directory.record(&device, event),
                }
            }
        });
    }

    fn remove(&self, id: &DeviceId) {
        let Some(directory) = self.0.upgrade() else { return };
        directory.update(|registry| {
            if registry.get(id).is_some_and(|entry| entry.address().is_none()) {
                registry.remove(id, "removed");
            }
        });
    }

    fn history(&self) -> Option<Arc<dyn HistoryAccess>> {
        Some(self.0.upgrade()?.history.access_for_sources())
    }
}

impl Directory {
    /// Brings the hello of a device in this process up to date. It may have been listed before it was heard.
    pub async fn identify(self: &Arc<Self>, id: &DeviceId) -> Result<(), Failure> {
        let route = self.registry().get(id).map(|entry| entry.route.clone());
        let Some(Route::Local(host)) = route else { return Ok(()) };
        for provider in &self.providers {
            provider.identify(id).await?;
        }
        host.refresh();
        self.update(|registry| registry.rehost(&host, Instant::now()));
        Ok(())
    }

    /// Tells those of `devices` that are in this process that `owner` has left.
    pub async fn owner_left(&self, owner: &str, devices: Vec<DeviceId>) {
        let devices: Vec<_> = devices.iter().filter_map(|id| self.registry().get(id)?.device.clone()).collect();
        join_all(devices.iter().map(|device| device.owner_left(owner))).await;
    }
}
