//! Turns btleplug's events into sightings.

use std::sync::Arc;

use bmahs_ble_decode::{Address, Advertisement};
use btleplug::{
    api::{AddressType, Central as _, CentralEvent, CentralState, Peripheral as _, PeripheralProperties},
    platform::{Adapter, PeripheralId},
};
use futures_util::StreamExt;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use super::{DialledPeripherals, address_of};
use crate::{
    clock::Time,
    radio::{Error, REPORT_BACKLOG, Report, Sighting},
};

/// btleplug keeps every address that it ever heard, so it is told to forget them after this many.
const MAX_DISCOVERED: usize = 4096;

/// Reports what the adapter hears, until the receiver is dropped or the scan fails.
pub async fn listen(adapter: Adapter, dialled: Arc<DialledPeripherals>) -> Result<mpsc::Receiver<Report>, Error> {
    let mut events = adapter.events().await?;
    let discovered = adapter.peripherals().await?.len();
    let (queue, queued_events) = mpsc::channel(REPORT_BACKLOG);
    // btleplug keeps only 16 events, so this task does nothing but fetch them. An overflow ends the scan.
    let fetch = async move {
        while let Some(event) = events.next().await {
            if queue.try_send((event, Time::now())).is_err() {
                return;
            }
        }
    };
    let fetch_task = AbortOnDropHandle::new(tokio::spawn(fetch));
    let (sender, reports) = mpsc::channel(REPORT_BACKLOG);
    tokio::spawn(async move {
        let _fetch_task = fetch_task;
        tokio::select! {
            () = pass_on(&adapter, &dialled, discovered, queued_events, &sender) => {}
            () = sender.closed() => {}
        }
    });
    Ok(reports)
}

/// Turns events into reports, until the adapter is switched off. `discovered` counts the addresses that btleplug keeps.
async fn pass_on(
    adapter: &Adapter,
    dialled: &DialledPeripherals,
    mut discovered: usize,
    mut events: mpsc::Receiver<(CentralEvent, Time)>,
    reports: &mpsc::Sender<Report>,
) {
    while let Some((event, at)) = events.recv().await {
        match event {
            CentralEvent::StateUpdate(CentralState::PoweredOff) => return,
            CentralEvent::DeviceDiscovered(_) => discovered += 1,
            _ => {}
        }
        // The properties are in memory, and on macOS they alone have the signal strength.
        if let Some((id, data)) = sender_and_data(event)
            && let Ok(peripheral) = adapter.peripheral(&id).await
            && let Ok(Some(properties)) = peripheral.properties().await
        {
            let sighting = sighting(address_of(&peripheral), properties, data, at);
            _ = reports.send(Report::Sighting(sighting)).await;
        }
        // Clearing the peripherals would cut open links.
        if discovered > MAX_DISCOVERED && dialled.lock().is_empty() {
            discovered = 0;
            _ = adapter.clear_peripherals().await;
        }
    }
}

/// Returns who sent the packet behind an event, and the data that the event has of it.
fn sender_and_data(event: CentralEvent) -> Option<(PeripheralId, Advertisement)> {
    let mut data = Advertisement::default();
    match event {
        CentralEvent::ServiceDataAdvertisement { id, service_data } => {
            data.service_data.extend(service_data);
            Some((id, data))
        }
        CentralEvent::ManufacturerDataAdvertisement { id, manufacturer_data } => {
            data.manufacturer_data.extend(manufacturer_data);
            Some((id, data))
        }
        // On macOS, a peripheral without a name or data is heard again only by its services.
        CentralEvent::DeviceDiscovered(id)
        | CentralEvent::DeviceUpdated(id)
        | CentralEvent::RssiUpdate { id, .. }
        | CentralEvent::ServicesAdvertisement { id, .. } => Some((id, data)),
        _ => None,
    }
}

/// Makes a sighting of an event's `data`. The data among the properties is left out, since it may be that of any
/// earlier packet.
fn sighting(address: Address, properties: PeripheralProperties, data: Advertisement, at: Time) -> Sighting {
    let local_name = properties.advertisement_name.or(properties.local_name);
    Sighting {
        at: Some(at),
        rotating: properties.address_type == Some(AddressType::Random) && address.is_private_if_random(),
        rssi: properties.rssi,
        tx_power: properties.tx_power_level,
        ..Sighting::new(address, Advertisement { local_name, service_uuids: properties.services, ..data })
    }
}

#[cfg(test)]
mod tests {
    use bmahs_ble_decode::uuid16;

    use super::*;

    #[test]
    fn a_packet_with_only_services_has_the_present_signal_strength_and_no_old_data() {
        let properties = PeripheralProperties {
            rssi: Some(-61),
            services: vec![uuid16(0x180d)],
            manufacturer_data: [(1, vec![2])].into(),
            ..PeripheralProperties::default()
        };
        let address = Address::Platform(uuid16(1));
        let heard = sighting(address, properties, Advertisement::default(), Time::from(5));
        assert_eq!((heard.rssi, heard.at), (Some(-61), Some(Time::from(5))));
        assert!(heard.advertises(uuid16(0x180d)) && !heard.has_data());
    }
}
