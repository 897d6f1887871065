//! Lets a caller wait for the radios, and ask how well they have been hearing, as if they were one.

use std::time::Duration;

use bmahs_ble_decode::Address;
use futures_util::future::select_ok;
use tokio::{
    sync::watch,
    time::{Instant, sleep, sleep_until, timeout},
};

use super::{Central, SEARCH_TIMEOUT, Status};
use crate::{clock::Time, radio::Error};

/// Most peripherals advertise within this, so by then a second one with the same name has been heard too.
const NAMESAKE_DELAY: Duration = Duration::from_millis(1200);
/// A waiting caller looks at least this often, even if nothing is heard.
const MAX_LOOK_INTERVAL: Duration = Duration::from_secs(1);
/// A waiting caller looks no more often than this, however much is heard.
const MIN_LOOK_INTERVAL: Duration = Duration::from_millis(10);

impl Central {
    /// Returns the status of the radio that is best off, so that Bluetooth is down only if every radio is.
    pub(crate) fn overall_status(&self) -> Status {
        let stations = self.stations();
        let mut best = stations[0].status();
        for station in &stations[1..] {
            let status = station.status();
            if is_better(&status, &best) {
                best = status;
            }
        }
        match best {
            // The fault of a proxy says more than that this machine has no adapter.
            Status::Down(_) => self.expected_stations()[0].status(),
            _ => best,
        }
    }

    /// Returns a receiver that is signalled whenever the status may have changed.
    pub(crate) fn status_updates(&self) -> watch::Receiver<()> {
        self.status_updates.subscribe()
    }

    /// Returns why no radio can be used, if none can.
    pub fn fault(&self) -> Option<Error> {
        match self.overall_status() {
            Status::Down(error) => Some(error),
            Status::Starting | Status::Scanning(_) => None,
        }
    }

    /// Returns why the peripheral cannot be heard, if every radio is down or the one that hears it best is.
    pub(crate) fn fault_for(&self, address: Address) -> Option<Error> {
        if let Some(error) = self.fault() {
            return Some(error);
        }
        let radio = self.nearby().get(address)?.sighting.radio;
        let stations = self.stations();
        let Some(station) = stations.iter().find(|station| station.id() == radio) else {
            return Some(Error::Unavailable("the radio that heard the peripheral is no longer in use".into()));
        };
        match station.status() {
            Status::Down(error) => Some(error),
            Status::Starting | Status::Scanning(_) => None,
        }
    }

    /// Waits for any radio to be scanning, and returns since when it has. If none is, each is tried again at once.
    pub async fn ready(&self) -> Result<Instant, Error> {
        if let Status::Scanning(since) = self.overall_status() {
            return Ok(since);
        }
        let stations = self.stations();
        match select_ok(stations.iter().map(|station| Box::pin(station.ready()))).await {
            Ok((since, _)) => Ok(since),
            Err(error) => Err(self.fault().unwrap_or(error)),
        }
    }

    /// Listens until `find` returns something, and for `limit` at most.
    pub async fn listen_until<T>(&self, limit: Duration, mut find: impl FnMut() -> Option<T>) -> Result<T, Error> {
        let mut sightings = self.sightings.subscribe();
        if let Some(found) = find() {
            return Ok(found);
        }
        self.ready().await?;
        let search = async {
            loop {
                self.request_scans();
                _ = timeout(MAX_LOOK_INTERVAL, sightings.changed()).await;
                if let Some(found) = find() {
                    return Ok(found);
                }
                if self.fault().is_some() {
                    self.ready().await?;
                }
                sleep(MIN_LOOK_INTERVAL).await;
            }
        };
        timeout(limit, search).await.unwrap_or(Err(Error::NotHeard))
    }

    /// Waits until the scan has run for long enough to take a name for unique, or for `at_most`.
    pub async fn namesakes_heard(&self, at_most: Duration) {
        let Ok(scanning_since) = self.ready().await else { return };
        let mut start = scanning_since;
        // Early in a scan, a namesake may be as slow to be heard as the device that has just come.
        if scanning_since.elapsed() < SEARCH_TIMEOUT {
            start = start.max(*self.last_newcomer.lock());
        }
        sleep_until(start + NAMESAKE_DELAY.min(at_most)).await;
    }

    /// Notes that a peripheral has just become a device by being heard.
    pub(crate) fn note_newcomer(&self) {
        *self.last_newcomer.lock() = Instant::now();
    }

    /// Notes that a packet has come whose very bytes may come again as news, which many controllers would hide.
    pub(crate) fn expect_repeat(&self) {
        for station in self.stations().iter() {
            station.expect_repeat();
        }
    }

    /// Returns the time to give a notification that has just arrived. If it may have waited while the process was
    /// suspended, that is the earliest at which it can have come.
    pub(crate) fn heard_at(&self) -> Time {
        let now = Time::now();
        self.stations().iter().map(|station| station.heard_at(now)).min().unwrap_or(now)
    }

    /// Returns true if a radio may have lost advertisements of the peripheral since then.
    pub(crate) fn has_gap_since(&self, address: Address, since: Time) -> bool {
        let stations = self.expected_stations();
        let nearby = self.nearby();
        stations
            .iter()
            .any(|station| nearby.has_relied_on(address, station.id(), since) && station.has_gap_since(since))
    }

    /// Tells the stations that a caller is waiting. While some radio scans, one that is down keeps to its own delay
    /// between attempts, or else every packet of the others would have it opened again.
    fn request_scans(&self) {
        let is_any_scanning = self.overall_status().since().is_some();
        for station in self.stations().iter() {
            if !is_any_scanning || station.is_scanning() {
                station.request_scan();
            }
        }
    }
}

/// Scanning is best, and the longer the better. A radio that is still starting is better than one that is down.
fn is_better(status: &Status, other: &Status) -> bool {
    match (status, other) {
        (Status::Scanning(since), Status::Scanning(other_since)) => since < other_since,
        (Status::Scanning(_), _) | (Status::Starting, Status::Down(_)) => true,
        _ => false,
    }
}
