//! The backend that carries out a workflow's steps on a live peripheral.

use std::time::Duration;

use async_trait::async_trait;
use bmahs_ble::{Time, central::Hold, radio::Error};
use tokio::time::{Instant, sleep, timeout_at};

use super::Target;
use crate::{
    decode,
    payload::Write,
    problem::{Problem, Reason},
    results::{Advertiser, Output},
    selector::PeripheralSelector,
    workflow::{Backend, Condition, NamedSelector},
};

const DISCONNECT_POLL_INTERVAL: Duration = Duration::from_millis(100);

pub struct LiveBackend {
    target: Target,
    timeout: Duration,
    allows_writes: bool,
    /// The steps share this link.
    link: Option<Hold>,
}

impl LiveBackend {
    pub fn new(mut target: Target, timeout: Duration, allows_writes: bool) -> Self {
        target.timeout = Some(timeout);
        Self { target, timeout, allows_writes, link: None }
    }

    /// Makes sure of the shared link. A link that has fallen fails one step, so that a restart does not pass unseen.
    async fn check_link(&mut self) -> Result<(), Problem> {
        let Some(link) = &self.link else { return self.connect().await };
        if self.target.open().await?.linked_at() != link.linked_at() {
            return Err(Error::Lost.into());
        }
        Ok(())
    }

    /// Does `work` on the shared link.
    async fn on_link<T>(&mut self, work: impl AsyncFnOnce(&Target) -> Result<T, Problem>) -> Result<T, Problem> {
        let outcome = match self.check_link().await {
            Ok(()) => work(&self.target).await,
            Err(problem) => Err(problem),
        };
        if outcome.is_err() {
            self.forget_fallen_link();
        }
        outcome
    }

    /// An output that failed in part has reported a fallen link too, so the next step may make a new one.
    fn reported<'a>(&mut self, output: Output<'a>) -> Output<'a> {
        if output.problem().is_some() {
            self.forget_fallen_link();
        }
        output
    }

    /// Returns true if the shared link had fallen.
    fn forget_fallen_link(&mut self) -> bool {
        self.link.take_if(|link| !link.is_up()).is_some()
    }

    async fn release_link(&mut self) {
        self.link = None;
        self.target.disconnect().await;
    }
}

#[async_trait]
impl<'a> Backend<'a> for LiveBackend {
    fn device(&self) -> Advertiser {
        Advertiser::from(&self.target.sighting)
    }

    fn is_live(&self) -> bool {
        true
    }

    fn may_write(&self, confirmed: &str) -> Result<(), Problem> {
        let address = self.target.sighting.address;
        if !self.allows_writes {
            let message = "This run may not write: that takes --allow-write, or the operation `run`. Nothing was sent.";
            return Err(Problem::denied(message).with("expected_device", address.to_string()));
        }
        if confirmed.parse().ok() != Some(PeripheralSelector::Address(address)) {
            let message = format!("The peripheral is {address}, not the one in `confirm_device`. Nothing was sent.");
            return Err(Problem::denied(message)
                .with("received_confirmation", confirmed)
                .with("expected_device", address.to_string()));
        }
        Ok(())
    }

    async fn connect(&mut self) -> Result<(), Problem> {
        self.link = Some(self.target.open().await?.hold());
        Ok(())
    }

    async fn disconnect(&mut self) -> Result<(), Problem> {
        self.release_link().await;
        let end = Instant::now() + self.timeout;
        while self.target.fleet.central.is_connected(self.target.sighting.address).await {
            if Instant::now() >= end {
                return Err(Problem::new(Reason::Timeout, "The link did not end: another caller or program keeps it."));
            }
            sleep(DISCONNECT_POLL_INTERVAL).await;
        }
        Ok(())
    }

    async fn sleep(&mut self, time: Duration) {
        sleep(time).await;
    }

    async fn inspect(&mut self) -> Result<Output<'a>, Problem> {
        let inspection = self.on_link(async |target| target.inspect().await).await?;
        Ok(Output::Inspection(inspection))
    }

    async fn read(&mut self, from: &NamedSelector) -> Result<Output<'a>, Problem> {
        let selector = from.selector;
        let read = self.on_link(async move |target| target.read(&selector, None).await).await?;
        // The workbench tries a read again on a new link, which here would hide that the old one fell.
        if read.reconnected && self.forget_fallen_link() {
            return Err(Error::Lost.into());
        }
        Ok(Output::Read(read))
    }

    async fn subscribe(&mut self, to: &NamedSelector, duration: Duration) -> Result<Output<'a>, Problem> {
        let selector = to.selector;
        let (start, listening) = self.on_link(async move |target| target.start_subscribe(&selector).await).await?;
        let collected = listening.collect(start, duration).await;
        Ok(self.reported(Output::Subscription(collected)))
    }

    async fn write(&mut self, write: &Write) -> Result<Output<'a>, Problem> {
        let write = write.clone();
        let written = self.on_link(async move |target| target.write(&write).await).await?;
        Ok(self.reported(Output::Write(written)))
    }

    async fn exchange(
        &mut self,
        write: &Write,
        from: &NamedSelector,
        duration: Duration,
    ) -> Result<Output<'a>, Problem> {
        let write = write.clone();
        let selector = from.selector;
        let (start, listening) =
            self.on_link(async move |target| target.start_exchange(&write, &selector).await).await?;
        let collected = listening.collect(start, duration).await;
        Ok(self.reported(Output::Exchange(collected)))
    }

    async fn notification(
        &mut self,
        of: &NamedSelector,
        limit: Duration,
        condition: Condition<'_>,
    ) -> Result<Option<Output<'a>>, Problem> {
        let selector = of.selector;
        let (_, mut listening) = self.on_link(async move |target| target.start_subscribe(&selector).await).await?;
        let end = Instant::now() + limit;
        let mut last = None;
        while let Ok(next) = timeout_at(end, listening.next()).await {
            let output = match next {
                Ok(notification) => Output::Notification(notification),
                Err(error) => {
                    self.link = None;
                    return Err(error.into());
                }
            };
            let is_last = condition(&output) || Instant::now() >= end;
            last = Some(output);
            if is_last {
                break;
            }
        }
        listening.stop(None).await;
        Ok(last)
    }

    async fn advertisement(&mut self, limit: Duration) -> Result<Option<Output<'a>>, Problem> {
        self.release_link().await;
        let central = &self.target.fleet.central;
        let address = self.target.sighting.address;
        let since = Some(Time::now());
        let fresh = || central.nearby().get(address).filter(|it| it.heard > since).map(|it| it.sighting.clone());
        self.target.sighting = match central.listen_until(limit, fresh).await {
            Err(Error::NotHeard) => return Ok(None),
            heard => heard?,
        };
        let decoded = decode::advertisement(&self.target.sighting.advertisement);
        Ok(Some(Output::Advertisement(self.device(), decoded)))
    }
}
