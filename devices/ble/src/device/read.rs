//! The `read` operation.

use std::{collections::HashMap, time::Duration};

use bmahs_ble_decode::{Selector, profile::Command};
use bmahs_protocol::{Code, Failure, Fields, Outcome};
use tokio::time::{Instant, timeout_at};

use super::{Channel, Peripheral, state::Route};
use crate::{
    central::{Connection, LinkOptions, Right, SEARCH, Sent},
    clock::Time,
    radio::{Error, Handle},
    record::{Sort, seconds},
    text::sentence,
};

/// For a sensor to be heard, or to send a measurement that cannot be asked for.
const SHORT_WAIT: Duration = Duration::from_secs(5);
/// A peripheral that advertises at a usual rate is heard again within this time.
const NEXT_PACKET: Duration = Duration::from_millis(2500);
/// For the other measurements, once one has come.
const STRAGGLERS: Duration = Duration::from_millis(1200);
/// A talkative sensor that has been silent for this long is worth a note.
const SILENT: Duration = Duration::from_secs(600);
/// Each try of a protected value costs a wait and the link, so the other readings go without it for this long.
const LEAVE_ALONE: Duration = Duration::from_secs(600);
/// Device information changes only with the firmware.
const ABOUT_LASTS: Duration = Duration::from_secs(24 * 3600);

/// How far a reading over a link has got.
#[derive(Default)]
struct Progress {
    readings: usize,
    problems: Vec<(String, Error)>,
}

impl Peripheral {
    pub(super) async fn read(&self, max_age: Option<Duration>, sent: &Sent) -> Outcome {
        self.await_first_sighting().await?;
        self.await_sensor_data().await;
        let note = match self.route() {
            Route::Advertisements => self.await_advertisement().await?,
            Route::Link if self.is_fresh(max_age) => None,
            Route::Link => self.read_link(sent).await.map_err(|error| self.with_last_readings(Failure::from(error)))?,
        };
        let (state, now) = (self.state.lock(), Time::now());
        let mut result = Fields::new();
        result.insert(Sort::Reading.key().into(), state.record.facts.show(Sort::Reading, now).into());
        let events = state.record.facts.show(Sort::Event, now);
        let about: Fields =
            state.record.facts.of(Sort::About).map(|(name, fact)| (name.into(), fact.value.clone())).collect();
        for (sort, shown) in [(Sort::Event, events), (Sort::About, about)] {
            result.extend((!shown.is_empty()).then(|| (sort.key().into(), shown.into())));
        }
        result.extend(note.map(|note| ("note".into(), note.into())));
        Ok(result)
    }

    /// Reads at the operator's interval, for ever.
    pub async fn poll(&self, every: Duration) {
        loop {
            // Another process, or this one before a restart, may have just done it.
            let age = self.staleness().filter(|age| *age < every);
            if age.is_none()
                && self.route() == Route::Link
                && let Err(failure) = self.read(Some(Duration::ZERO), &Sent::default()).await
            {
                tracing::info!("reading {} at its interval: {}", self.address.device_id(), failure.message);
            }
            // Processes that wait for the same reading to fall due must not all come for the peripheral at once.
            let wait = match age {
                Some(age) => every - age + every.mul_f64(fastrand::f64() / 10.0),
                None => every,
            };
            tokio::time::sleep(wait).await;
        }
    }

    /// A peripheral that only the configuration knows has to be heard before we can tell how to read it.
    pub(super) async fn await_first_sighting(&self) -> Result<(), Failure> {
        self.await_sighting_within(SEARCH).await
    }

    /// Waits for the packet that shows what it is, which may not be the first. That comes early in a scan, or not soon.
    pub async fn await_recognition(&self) -> Result<(), Failure> {
        let recognised = || {
            let state = self.state.lock();
            (state.is_recognised() || state.is_raw()).then_some(())
        };
        if recognised().is_some() {
            return Ok(());
        }
        let scanning_since = self.central.ready().await?;
        _ = self.central.listen_until(SEARCH.saturating_sub(scanning_since.elapsed()), recognised).await;
        self.await_sighting_within(Duration::ZERO).await
    }

    async fn await_sighting_within(&self, limit: Duration) -> Result<(), Failure> {
        let known = || {
            let state = self.state.lock();
            (state.record.heard.is_some() || state.is_recognised()).then_some(())
        };
        self.central.listen_until(limit, known).await.map_err(|error| match error {
            Error::NotHeard => {
                Failure::new(Code::Offline, "This peripheral has not been heard yet. It may be asleep or out of range.")
            }
            error => Failure::from(error),
        })
    }

    /// A sensor that offers a serial port may be known only by that until its next advertisement.
    pub(super) async fn await_sensor_data(&self) {
        let is_certain = || {
            let state = self.state.lock();
            let may_yield = state.profile.as_ref().is_some_and(|it| !it.is_draft() && it.yields_to_sensors());
            // One that has been linked to before had its time then.
            (!may_yield || state.record.description.points.is_some()).then_some(())
        };
        _ = self.central.listen_until(NEXT_PACKET.saturating_sub(self.created.elapsed()), is_certain).await;
    }

    /// Waits for an advertisement that shows the effect of the last control, and returns false if none has come.
    async fn await_effect(&self) -> bool {
        let Some(control) = self.state.lock().unseen_control() else { return true };
        let is_seen = || self.state.lock().unseen_control().is_none().then_some(());
        let left = (control.delay + NEXT_PACKET).saturating_sub(control.ended.elapsed());
        self.central.listen_until(left, is_seen).await.is_ok()
    }

    /// Returns at once if memory has the best that there is, with a note if that is not good.
    async fn await_advertisement(&self) -> Result<Option<String>, Failure> {
        let shows_effect = self.await_effect().await;
        let (newest, sleepy) = (self.newest(), self.state.lock().is_sleepy());
        let good_enough = newest.is_some_and(|age| sleepy || age < SHORT_WAIT || self.created.elapsed() > SHORT_WAIT);
        if !good_enough {
            let settled = || {
                let state = self.state.lock();
                (state.live || state.problem.is_some()).then_some(())
            };
            // While another program scans, a packet that does not change is reported only now and then.
            let first_packet =
                if newest.is_none() { SEARCH.saturating_sub(self.created.elapsed()) } else { Duration::ZERO };
            _ = self.central.listen_until(SHORT_WAIT.max(first_packet), settled).await;
        }

        let silence = self.newest();
        let problem = self.state.lock().problem.clone();
        match (silence, self.central.fault(), problem) {
            (None, Some(error), _) => Err(Failure::from(error)),
            (None, None, Some(problem)) => {
                let advice = self.find_trouble().map(|trouble| trouble.advice);
                Err(Failure::new(Code::BadState, advice.unwrap_or_else(|| sentence(problem))))
            }
            (None, None, None) => Err(Failure::new(
                Code::Offline,
                "This sensor has not sent a reading yet. Some send only every few minutes, or when something happens.",
            )),
            (Some(_), Some(error), _) => Ok(Some(format!("These are the last readings heard. {}", sentence(error)))),
            (Some(_), None, Some(problem)) => Ok(Some(format!("Its latest packet was not used: {problem}."))),
            (Some(_), None, None) if !shows_effect => {
                Ok(Some("These readings are from before the last control, and may no longer be true.".into()))
            }
            (Some(age), None, None) => {
                Ok((age > SILENT && !sleepy).then(|| format!("It has been silent for {} minutes.", age.as_secs() / 60)))
            }
        }
    }

    fn is_fresh(&self, max_age: Option<Duration>) -> bool {
        // A read at an interval takes time itself, and is not late until it has had that.
        let polled = self.state.lock().settings.read_every.map(|every| every + every / 2);
        // What was polled before a control does not show its effect.
        let since_control = self.state.lock().controlled.map_or(Duration::MAX, Time::elapsed);
        let limit = max_age.or(polled.map(|limit| limit.min(since_control)));
        self.staleness().zip(limit).is_some_and(|(age, limit)| age < limit)
    }

    /// The age of the oldest value that a read would fetch, since notifications keep only some of them new.
    fn staleness(&self) -> Option<Duration> {
        let (state, now) = (self.state.lock(), Time::now());
        let table = || state.record.description.points.iter().flatten();
        let sources = state.profile.iter().flat_map(|profile| &profile.sources).filter(|source| {
            table().any(|point| point.selector.uuid == source.characteristic.uuid && point.properties.readable())
        });
        let points = state.points().filter(|point| point.properties.readable());
        let queried = state.profile.iter().flat_map(|profile| profile.queries()).flat_map(Command::kept_fields);
        let names: Vec<_> =
            (sources.flat_map(|source| &source.fields).chain(queried).map(|field| field.name.to_string()))
                .chain(points.filter_map(|point| Some(point.readings().into_iter().next()?.0)))
                .collect();
        let fetched = state.record.facts.of(Sort::Reading).filter(|(name, _)| names.iter().any(|it| it == name));
        let oldest = fetched.map(|(_, fact)| fact.at.age(now)).max();
        drop(state);
        oldest.or_else(|| self.newest())
    }

    /// The age of the latest reading or event.
    fn newest(&self) -> Option<Duration> {
        let (state, now) = (self.state.lock(), Time::now());
        state.record.facts.iter().filter(|(sort, ..)| *sort != Sort::About).map(|(.., fact)| fact.at.age(now)).min()
    }

    fn with_last_readings(&self, failure: Failure) -> Failure {
        let last = self.state.lock().record.facts.show(Sort::Reading, Time::now());
        if last.is_empty() { failure } else { failure.with("last_readings", last) }
    }

    /// Succeeds if anything was read, with a note on what was not.
    async fn read_link(&self, sent: &Sent) -> Result<Option<String>, Error> {
        let has_queries = self.state.lock().profile.as_ref().is_some_and(|profile| profile.queries().next().is_some());
        let right = if has_queries { Right::Query } else { Right::Read };
        let mut connection = self.central.open(self.address, LinkOptions::new(right, sent)).await?;
        let mut progress = Progress::default();
        if let Err(error) = self.read_channels(&mut connection, &mut progress).await {
            let retry = if error == Error::Withheld && !progress.problems.is_empty() { Error::Lost } else { error };
            let mut connection = connection.again_after(retry).await?;
            progress.problems.retain(|(_, error)| *error == Error::Withheld);
            match self.read_channels(&mut connection, &mut progress).await {
                Err(Error::Withheld) if progress.readings > 0 => {}
                outcome => outcome?,
            }
        }
        let mut problems = progress.problems;
        problems.dedup();
        if progress.readings == 0 {
            let nothing = || Error::Unexpected("this peripheral has nothing that can be read; try `watch`".into());
            return Err(problems.into_iter().next().map_or_else(nothing, |(_, error)| error));
        }
        let problems: Vec<_> = problems.iter().map(|(name, error)| format!("No new {name}: {error}.")).collect();
        Ok((!problems.is_empty()).then(|| problems.join(" ")))
    }

    async fn read_channels(&self, connection: &mut Connection, progress: &mut Progress) -> Result<(), Error> {
        let (mut channels, knows_about) = (self.channels(connection).await?, self.knows_about());
        channels.retain(|channel| channel.sort() != Sort::About || !knows_about);
        let (readable, mut pushed): (Vec<_>, Vec<_>) =
            channels.iter().partition(|channel| channel.properties.readable());
        // Bytes that nobody understands are not worth waiting for.
        pushed.retain(|channel| channel.is_understood());

        let mut subscription = connection.subscription();
        let mut awaited = HashMap::new();
        for channel in pushed.into_iter().chain(readable) {
            let outcome = match self.left_alone(channel.selector) {
                true => Err(Error::NeedsPairing),
                false if channel.properties.readable() => connection.read(channel.handle).await.map(Some),
                false => connection.subscribe(&mut subscription, channel.handle).await.map(|()| None),
            };
            match outcome {
                Ok(Some(value)) => self.count(channel, &value, progress),
                Ok(None) => _ = awaited.insert(channel.handle, channel),
                Err(error) if error.is_refusal() => {
                    if progress.problems.iter().all(|(name, _)| *name != channel.name()) {
                        progress.problems.push((channel.name(), error));
                    }
                }
                Err(Error::Withheld) => {
                    self.withheld.lock().insert(channel.selector, Instant::now());
                    progress.problems.push((channel.name(), Error::Withheld));
                    return Err(Error::Withheld);
                }
                Err(error) => return Err(error),
            }
        }

        self.ask_queries(connection, progress).await?;

        let mut until = Instant::now() + SHORT_WAIT;
        while !awaited.is_empty()
            && let Ok(notification) = timeout_at(until, subscription.next()).await
        {
            let notification = notification?;
            if let Some(channel) = awaited.remove(&notification.handle) {
                self.count(channel, &notification.value, progress);
                until = until.min(Instant::now() + STRAGGLERS);
            }
        }
        self.note_silent(awaited, progress);
        if progress.readings == 0 {
            // With nothing else to lose, the next call may as well see whether it has been paired since.
            self.withheld.lock().clear();
        }
        Ok(())
    }

    async fn ask_queries(&self, connection: &mut Connection, progress: &mut Progress) -> Result<(), Error> {
        let Some(profile) = self.state.lock().profile.clone() else { return Ok(()) };
        for query in profile.queries() {
            match self.ask(query, connection).await {
                Ok(count) => progress.readings += count,
                Err(error) if connection.is_retired() && progress.readings == 0 => return Err(error),
                Err(error) => progress.problems.push((query.operation.name.clone(), error)),
            }
        }
        Ok(())
    }

    fn note_silent(&self, awaited: HashMap<Handle, &Channel>, progress: &mut Progress) {
        let waited = seconds(SHORT_WAIT);
        let silent = Error::Unexpected(format!(
            "it sent no measurement within {waited} s; start one on the device, and use `watch`"
        ));
        let mut names: Vec<_> = awaited.values().map(|channel| channel.name()).collect();
        names.sort();
        progress.problems.extend(names.into_iter().map(|name| (name, silent.clone())));
    }

    fn count(&self, channel: &Channel, value: &[u8], progress: &mut Progress) {
        match self.take(channel, value, Time::now()) {
            Ok(_) => progress.readings += 1,
            Err(error) => progress.problems.push((channel.name(), error)),
        }
    }

    fn knows_about(&self) -> bool {
        let now = Time::now();
        self.state.lock().record.facts.of(Sort::About).any(|(_, fact)| fact.at.age(now) < ABOUT_LASTS)
    }

    fn left_alone(&self, selector: Selector) -> bool {
        self.withheld.lock().get(&selector).is_some_and(|when| when.elapsed() < LEAVE_ALONE)
    }
}
