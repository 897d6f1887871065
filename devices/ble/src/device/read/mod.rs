//! The `read` operation, and reading at the operator's interval.

mod advertised;
mod link;

use std::{collections::HashSet, time::Duration};

use bmahs_protocol::{Arg, Failure, Fields, Kind, Operation, Outcome};

use super::{Peripheral, PeripheralState, Route};
use crate::{central::Sent, clock::Time, record::ValueKind};

pub const NAME: &str = "read";
/// A read waits this long for a sensor to be heard, or to send a measurement that cannot be asked for.
const READING_TIMEOUT: Duration = Duration::from_secs(5);

/// Returns the operation, with `readings` listed in its description.
pub fn operation(route: Route, readings: &[String]) -> Operation {
    let list = if readings.is_empty() { String::new() } else { format!(": {}", readings.join(", ")) };
    let operation = match route {
        Route::Advertisements => Operation::new(NAME, format!("Returns its latest readings at once{list}.")),
        Route::Link => {
            let max_age = Arg::number("max_age", "Readings up to this old will do, and spare it a connection.");
            Operation::new(NAME, format!("Connects and returns its readings{list}."))
                .arg(max_age.unit("s").min(0).optional())
        }
    };
    operation
        .result("A null value means that the sensor has none. Check age_s: a sensor may sleep for hours.")
        .returns(Arg::new("readings", Kind::Object, "Each name, with its `value`, `unit` and `age_s`."))
        .returns(Arg::string("note", "Why some readings are old or missing, if any are."))
        .read_only()
}

impl Peripheral {
    pub(super) async fn read(&self, max_age: Option<Duration>, sent: &Sent) -> Outcome {
        self.await_first_sighting().await?;
        self.await_sensor_data().await;
        let note = match self.route() {
            Route::Advertisements => self.read_advertised().await?,
            Route::Link if self.is_fresh(max_age) => None,
            Route::Link => self.read_link(sent).await.map_err(|error| self.with_last_readings(error.into()))?,
        };
        let mut result = latest_values(&self.state.lock());
        if let Some(note) = note {
            result.insert("note".into(), note.into());
        }
        Ok(result)
    }

    /// Reads at the operator's interval, for ever.
    pub(crate) async fn poll(&self, interval: Duration) {
        loop {
            let wait = match self.stalest_age() {
                // Another process, or this one before a restart, has just read it. The random part keeps processes
                // that wait for the same reading to fall due from all coming for the peripheral at once.
                Some(age) if age < interval => interval - age + interval.mul_f64(fastrand::f64() / 10.0),
                _ => {
                    self.poll_once().await;
                    interval
                }
            };
            tokio::time::sleep(wait).await;
        }
    }

    async fn poll_once(&self) {
        if self.route() == Route::Link
            && let Err(failure) = self.read(Some(Duration::ZERO), &Sent::default()).await
        {
            tracing::info!("reading {} at its interval: {}", self.address.device_id(), failure.message);
        }
    }

    /// Returns true if what is in memory will do in place of a read over a link.
    fn is_fresh(&self, max_age: Option<Duration>) -> bool {
        let state = self.state.lock();
        let Some(mut limit) = max_age.or_else(|| state.polled_reading_lifetime()) else { return false };
        // What was read before a control does not show its effect.
        if let Some(controlled) = state.last_controlled() {
            limit = limit.min(controlled.elapsed());
        }
        drop(state);
        self.stalest_age().is_some_and(|age| age < limit)
    }

    /// Returns the age of the oldest value that a read would fetch, since notifications keep only some of them new.
    /// If it would fetch none of those that are known, this is the age of the newest.
    fn stalest_age(&self) -> Option<Duration> {
        let state = self.state.lock();
        let now = Time::now();
        let names = fetched_reading_names(&state);
        let fetched = state.values().of_kind(ValueKind::Reading).filter(|(name, _)| names.contains(*name));
        let oldest = fetched.map(|(_, reading)| reading.at.age(now)).max();
        drop(state);
        oldest.or_else(|| self.newest_age())
    }

    /// Returns the age of the latest reading or event.
    fn newest_age(&self) -> Option<Duration> {
        let state = self.state.lock();
        let now = Time::now();
        let measured = state.values().iter().filter(|(kind, ..)| *kind != ValueKind::DeviceInfo);
        measured.map(|(.., value)| value.at.age(now)).min()
    }

    fn with_last_readings(&self, failure: Failure) -> Failure {
        let last = self.state.lock().values().to_json(ValueKind::Reading, Time::now());
        if last.is_empty() { failure } else { failure.with("last_readings", last) }
    }
}

/// Returns the result of `read`, which has events and device information only if there are any.
fn latest_values(state: &PeripheralState) -> Fields {
    let values = state.values();
    let now = Time::now();
    let mut result = Fields::new();
    result.insert(ValueKind::Reading.key().into(), values.to_json(ValueKind::Reading, now).into());
    let events = values.to_json(ValueKind::Event, now);
    if !events.is_empty() {
        result.insert(ValueKind::Event.key().into(), events.into());
    }
    let device_info: Fields =
        values.of_kind(ValueKind::DeviceInfo).map(|(name, info)| (name.to_owned(), info.value.clone())).collect();
    if !device_info.is_empty() {
        result.insert(ValueKind::DeviceInfo.key().into(), device_info.into());
    }
    result
}

/// Returns the names of the readings that a read over a link asks for, as opposed to those that it waits for.
fn fetched_reading_names(state: &PeripheralState) -> HashSet<String> {
    let mut names = HashSet::new();
    if let Some(profile) = state.profile() {
        for source in &profile.sources {
            let is_readable = state.characteristics().iter().any(|characteristic| {
                characteristic.selector.uuid == source.characteristic.uuid && characteristic.properties.readable()
            });
            if is_readable {
                names.extend(source.fields.iter().map(|field| field.name.to_string()));
            }
        }
        names.extend(profile.keeps.iter().map(|field| field.name.to_string()));
        for query in profile.queries() {
            names.extend(query.kept_fields().map(|field| field.name.to_string()));
        }
    }
    for characteristic in state.reading_characteristics() {
        if characteristic.properties.readable()
            && let Some((name, _)) = characteristic.main_reading()
        {
            names.insert(name);
        }
    }
    names
}
