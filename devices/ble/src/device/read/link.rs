//! Reading over a link: each channel, and then the queries of the profile.

use std::{collections::HashMap, time::Duration};

use bmahs_ble_decode::Selector;
use tokio::time::{Instant, timeout_at};

use super::READING_TIMEOUT;
use crate::{
    central::{Connection, LinkOptions, Right, Sent, Subscription},
    clock::Time,
    device::{Peripheral, channel::ReadingChannel},
    radio::{Error, Handle},
    record::{ValueKind, seconds},
};

/// Once one measurement has been notified, the others get this long to follow.
const LATER_NOTIFICATIONS_TIMEOUT: Duration = Duration::from_millis(1200);
/// Each try of a protected value costs a wait and the link, so the other readings go without it for this long.
const WITHHELD_RETRY_DELAY: Duration = Duration::from_secs(600);
/// Device information changes only with the firmware.
const DEVICE_INFO_LIFETIME: Duration = Duration::from_secs(24 * 3600);

/// How far a read over a link has got.
#[derive(Default)]
struct ReadProgress {
    successes: usize,
    /// This names each channel or query that gave nothing, with the reason.
    failures: Vec<(String, Error)>,
}

/// The channels that can only notify and have not done so yet.
type AwaitedChannels<'a> = HashMap<Handle, &'a ReadingChannel>;

impl Peripheral {
    /// Succeeds if anything was read, and then returns a note on what was not.
    pub(super) async fn read_link(&self, sent: &Sent) -> Result<Option<String>, Error> {
        let has_queries = self.state.lock().profile().is_some_and(|profile| profile.queries().next().is_some());
        let right = if has_queries { Right::Query } else { Right::Read };
        let mut connection = self.central.open(self.address, LinkOptions::new(right, sent)).await?;
        let mut progress = ReadProgress::default();
        if let Err(error) = self.read_everything(&mut connection, &mut progress).await {
            // A withheld value has stalled this link, but a new one can still read the others.
            let is_stalled = error == Error::Withheld && !progress.failures.is_empty();
            let mut connection = connection.reconnect_after(if is_stalled { Error::Lost } else { error }).await?;
            progress.failures.retain(|(_, error)| *error == Error::Withheld);
            match self.read_everything(&mut connection, &mut progress).await {
                Err(Error::Withheld) if progress.successes > 0 => {}
                outcome => outcome?,
            }
        }
        progress.into_note()
    }

    async fn read_everything(&self, connection: &mut Connection, progress: &mut ReadProgress) -> Result<(), Error> {
        let mut channels = self.channels(connection).await?;
        if self.has_current_device_info() {
            channels.retain(|channel| channel.kind() != ValueKind::DeviceInfo);
        }
        let mut subscription = connection.subscription();
        let mut awaited = AwaitedChannels::new();
        // Those that can only notify come first, so that their measurements arrive while the others are read.
        for channel in &channels {
            // Bytes that nobody understands are not worth waiting for.
            if !channel.properties.readable() && channel.is_understood() {
                let request = connection.subscribe(&mut subscription, channel.handle);
                if self.try_channel(channel, request, progress).await?.is_some() {
                    awaited.insert(channel.handle, channel);
                }
            }
        }
        for channel in &channels {
            if channel.properties.readable()
                && let Some(value) = self.try_channel(channel, connection.read(channel.handle), progress).await?
            {
                self.learn_and_count(channel, &value, progress);
            }
        }
        self.run_queries(connection, progress).await?;
        self.await_notifications(&mut subscription, awaited, progress).await?;
        if progress.successes == 0 {
            // With nothing else to lose, the next call may as well see whether it has been paired since.
            self.withheld_at.lock().clear();
        }
        Ok(())
    }

    /// Makes a request to a channel, unless that was withheld a short while ago. Returns `None` after a refusal, which
    /// concerns this channel alone. An error means that the link is of no more use.
    async fn try_channel<T>(
        &self,
        channel: &ReadingChannel,
        request: impl Future<Output = Result<T, Error>>,
        progress: &mut ReadProgress,
    ) -> Result<Option<T>, Error> {
        let outcome = if self.was_just_withheld(channel.selector) { Err(Error::NeedsPairing) } else { request.await };
        match outcome {
            Ok(answer) => Ok(Some(answer)),
            Err(error) if error.is_refusal() => {
                let name = channel.name();
                if progress.failures.iter().all(|(failed, _)| *failed != name) {
                    progress.failures.push((name, error));
                }
                Ok(None)
            }
            Err(Error::Withheld) => {
                self.withheld_at.lock().insert(channel.selector, Instant::now());
                progress.failures.push((channel.name(), Error::Withheld));
                Err(Error::Withheld)
            }
            Err(error) => Err(error),
        }
    }

    async fn run_queries(&self, connection: &mut Connection, progress: &mut ReadProgress) -> Result<(), Error> {
        let Some(profile) = self.state.lock().profile().cloned() else { return Ok(()) };
        for query in profile.queries() {
            match self.run_query(query, connection).await {
                Ok(count) => progress.successes += count,
                Err(error) if connection.is_retired() && progress.successes == 0 => return Err(error),
                Err(error) => progress.failures.push((query.operation.name.clone(), error)),
            }
        }
        Ok(())
    }

    /// Waits for one notification of each channel, and counts those that send none as failures.
    async fn await_notifications(
        &self,
        subscription: &mut Subscription,
        mut awaited: AwaitedChannels<'_>,
        progress: &mut ReadProgress,
    ) -> Result<(), Error> {
        let mut deadline = Instant::now() + READING_TIMEOUT;
        while !awaited.is_empty()
            && let Ok(notification) = timeout_at(deadline, subscription.next()).await
        {
            let notification = notification?;
            if let Some(channel) = awaited.remove(&notification.handle) {
                self.learn_and_count(channel, &notification.value, progress);
                deadline = deadline.min(Instant::now() + LATER_NOTIFICATIONS_TIMEOUT);
            }
        }
        let mut silent: Vec<String> = awaited.values().map(|channel| channel.name()).collect();
        silent.sort();
        for name in silent {
            let waited = seconds(READING_TIMEOUT);
            let reason = format!("it sent no measurement within {waited} s; start one on the device, and use `watch`");
            progress.failures.push((name, Error::Unexpected(reason)));
        }
        Ok(())
    }

    fn learn_and_count(&self, channel: &ReadingChannel, value: &[u8], progress: &mut ReadProgress) {
        match self.learn_value(channel, value, Time::now()) {
            Ok(_) => progress.successes += 1,
            Err(error) => progress.failures.push((channel.name(), error)),
        }
    }

    fn has_current_device_info(&self) -> bool {
        let state = self.state.lock();
        state.values().of_kind(ValueKind::DeviceInfo).any(|(_, info)| info.at.elapsed() < DEVICE_INFO_LIFETIME)
    }

    fn was_just_withheld(&self, selector: Selector) -> bool {
        self.withheld_at.lock().get(&selector).is_some_and(|when| when.elapsed() < WITHHELD_RETRY_DELAY)
    }
}

impl ReadProgress {
    /// Returns a note on what could not be read, or the first failure if nothing could.
    fn into_note(mut self) -> Result<Option<String>, Error> {
        self.failures.dedup();
        if self.successes == 0 {
            return Err(match self.failures.into_iter().next() {
                Some((_, error)) => error,
                None => Error::Unexpected("this peripheral has nothing that can be read; try `watch`".into()),
            });
        }
        if self.failures.is_empty() {
            return Ok(None);
        }
        let sentences: Vec<_> = self.failures.iter().map(|(name, error)| format!("No new {name}: {error}.")).collect();
        Ok(Some(sentences.join(" ")))
    }
}
