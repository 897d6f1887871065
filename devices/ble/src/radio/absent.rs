//! What stands in for a radio when there is none.

use std::sync::Arc;

use async_trait::async_trait;
use bmahs_ble_decode::Address;
use tokio::sync::{broadcast, mpsc};

use super::{Claim, Error, Link, Notification, Radio, Report, Unshared};

/// This refuses everything, for the reason given. The device `ble` is then still there, to say why and to keep its id.
pub struct Absent(pub &'static str);

impl Absent {
    fn refuse<T>(&self) -> Result<T, Error> {
        Err(Error::Unavailable(self.0.into()))
    }
}

#[async_trait]
impl Radio for Absent {
    async fn start_scan(&self) -> Result<mpsc::Receiver<Report>, Error> {
        self.refuse()
    }

    fn can_pair(&self) -> Result<(), Error> {
        self.refuse()
    }

    async fn stop_scan(&self) -> Result<(), Error> {
        self.refuse()
    }

    async fn check(&self) -> Result<(), Error> {
        self.refuse()
    }

    async fn is_connected(&self, _: Address) -> Result<bool, Error> {
        self.refuse()
    }

    async fn claim(&self, _: Address) -> Result<Arc<dyn Claim>, Error> {
        Ok(Arc::new(Unshared))
    }

    async fn connect(&self, _: Address, _: broadcast::Sender<Notification>) -> Result<Arc<dyn Link>, Error> {
        self.refuse()
    }

    async fn disconnect(&self, _: Address) -> Result<(), Error> {
        self.refuse()
    }
}
