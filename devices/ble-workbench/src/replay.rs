//! A radio that hears one captured peripheral. It answers what was recorded, and takes no write.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::Duration,
};

use async_trait::async_trait;
use bmahs_ble::{
    Time,
    radio::{Claim, Error, Handle, Link, Notification, Radio, Report, Sighting, Table, Unshared},
};
use bmahs_ble_decode::Address;
use parking_lot::Mutex;
use tokio::{
    sync::{broadcast, mpsc},
    time::{Instant, sleep, sleep_until},
};
use tokio_util::task::AbortOnDropHandle;

use crate::{evidence::Recording, problem::Problem};

const ADVERTISING_INTERVAL: Duration = Duration::from_secs(1);
/// A file gives notifications faster than any radio, so no more than this many are sent ahead of their readers.
const MAX_QUEUED: usize = 256;
/// While the queue is full, it is looked at this often.
const QUEUE_POLL_INTERVAL: Duration = Duration::from_millis(1);

/// This radio plays a recording.
pub struct Replay {
    recording: Arc<Recording>,
    advertiser: Mutex<Option<AbortOnDropHandle<()>>>,
    link: Mutex<Weak<Playback>>,
}

struct Playback {
    recording: Arc<Recording>,
    notify: broadcast::Sender<Notification>,
    /// Each subscription has a task that plays its notifications. This is `None` once the link has ended.
    players: Mutex<Option<HashMap<Handle, AbortOnDropHandle<()>>>>,
}

impl Replay {
    pub fn new(recording: Recording) -> Self {
        Self { recording: Arc::new(recording), advertiser: Mutex::default(), link: Mutex::default() }
    }

    fn address(&self) -> Address {
        self.recording.capture.device.address()
    }
}

#[async_trait]
impl Radio for Replay {
    fn backend(&self) -> &'static str {
        "replay"
    }

    async fn start_scan(&self) -> Result<mpsc::Receiver<Report>, Error> {
        let sighting = self.recording.capture.device.sighting();
        let heard_now = move || Report::Sighting(Sighting { at: Some(Time::now()), ..sighting.clone() });
        let (sender, receiver) = mpsc::channel(1);
        _ = sender.try_send(heard_now());
        let advertise = async move {
            loop {
                sleep(ADVERTISING_INTERVAL).await;
                _ = sender.try_send(heard_now());
            }
        };
        *self.advertiser.lock() = Some(AbortOnDropHandle::new(tokio::spawn(advertise)));
        Ok(receiver)
    }

    async fn stop_scan(&self) -> Result<(), Error> {
        *self.advertiser.lock() = None;
        Ok(())
    }

    async fn check(&self) -> Result<(), Error> {
        Ok(())
    }

    async fn is_connected(&self, address: Address) -> Result<bool, Error> {
        Ok(address == self.address() && self.link.lock().upgrade().is_some_and(|link| link.players.lock().is_some()))
    }

    async fn claim(&self, _: Address) -> Result<Arc<dyn Claim>, Error> {
        Ok(Arc::new(Unshared))
    }

    async fn connect(&self, address: Address, notify: broadcast::Sender<Notification>) -> Result<Arc<dyn Link>, Error> {
        if address != self.address() {
            return Err(Error::NotHeard);
        }
        self.recording.services()?;
        let players = Mutex::new(Some(HashMap::new()));
        let link = Arc::new(Playback { recording: self.recording.clone(), notify, players });
        *self.link.lock() = Arc::downgrade(&link);
        Ok(link)
    }

    async fn disconnect(&self, address: Address) -> Result<(), Error> {
        if address == self.address()
            && let Some(link) = self.link.lock().upgrade()
        {
            *link.players.lock() = None;
        }
        Ok(())
    }
}

#[async_trait]
impl Link for Playback {
    fn table(&self) -> &Table {
        &self.recording.table
    }

    async fn is_up(&self) -> Result<bool, Error> {
        Ok(self.players.lock().is_some())
    }

    async fn read(&self, handle: Handle) -> Result<Vec<u8>, Error> {
        Ok(self.recording.read_at(handle)?.to_vec())
    }

    async fn write(&self, _: Handle, _: &[u8], _: bool) -> Result<(), Error> {
        Err(Recording::read_only().into())
    }

    /// Each subscription hears the recording from its start.
    async fn subscribe(&self, handle: Handle) -> Result<(), Error> {
        let recording = self.recording.clone();
        let notify = self.notify.clone();
        let name = recording.name_at(handle).ok_or(Error::no_handle(handle))?.to_owned();
        recording.may_subscribe(&name)?;
        let play = async move {
            let began = Instant::now();
            for replayed in recording.notifications(&[&name], Duration::MAX) {
                if let Some(due) = recording.due(replayed.recorded) {
                    sleep_until(began + due).await;
                }
                while notify.len() >= MAX_QUEUED {
                    sleep(QUEUE_POLL_INTERVAL).await;
                }
                _ = notify.send(Notification { handle, value: replayed.recorded.value.to_vec() });
            }
        };
        self.players.lock().as_mut().ok_or(Error::Lost)?.insert(handle, AbortOnDropHandle::new(tokio::spawn(play)));
        Ok(())
    }

    async fn unsubscribe(&self, handle: Handle) -> Result<(), Error> {
        self.players.lock().as_mut().ok_or(Error::Lost)?.remove(&handle);
        Ok(())
    }
}

impl From<Problem> for Error {
    fn from(problem: Problem) -> Self {
        Self::Replayed(Box::new(problem.into()))
    }
}
