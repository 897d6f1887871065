//! The `history` operation.

use std::time::Duration;

use bmahs_ble_decode::{Reading, Type};
use bmahs_protocol::{Arg, Call, Code, Failure, Fields, Kind, Operation, Outcome, fields};
use jiff::{Timestamp, tz::TimeZone};

use super::{Peripheral, PeripheralState};
use crate::{
    clock::Time,
    history::{Chart, DAY, DEFAULT_POINTS, FINEST, MAX_POINTS, Past, Summary, Track, as_number, floor, parse_time},
    record::ValueKind,
    store::{MAX_SERIES, Store},
};

pub const NAME: &str = "history";
/// This says what each place in a point holds.
const COLUMNS: [&str; 4] = ["start", "min", "mean", "max"];
const DEFAULT_SINCE: &str = "24h";
/// A simulated sensor's past goes back this many seconds.
const SIMULATED_SECONDS: i64 = 31 * DAY;

/// What the store has for a chart.
struct StoredHistory {
    tracks: Vec<Track>,
    /// This is false if a reading has no series because the store holds as many as it may.
    has_room: bool,
    /// This is when the store was last found damaged, in seconds since 1970.
    damaged_at: Option<i64>,
}

/// Returns true if it gives numbers or states, which are all that has a history.
pub fn is_offered(state: &PeripheralState) -> bool {
    let is_beacon = state.identity().is_some_and(|identity| !identity.is_sensor());
    let declares_numbers = state
        .profile()
        .is_some_and(|profile| profile.reading_fields().any(|field| !matches!(field.kind, Type::Utf8 | Type::Hex)));
    (!is_beacon && !empty_tracks(state).is_empty()) || state.standard_kind().is_some() || declares_numbers
}

pub fn operation() -> Operation {
    let time = "how long ago, such as 90m, 12h or 7d, or a local time such as 2026-01-31T22:00.";
    Operation::new(NAME, "Returns the minimum, mean and maximum of its readings over a past span.")
        .arg(Arg::string("since", format!("The start: {time}")).defaults_to(DEFAULT_SINCE))
        .arg(Arg::string("until", "The end, given in the same way; by default now.").optional())
        .arg(Arg::string("reading", "Only the reading with this name.").optional())
        .arg(Arg::int("points", "The most points for each reading.").range(1..=MAX_POINTS).defaults_to(DEFAULT_POINTS))
        .result("Where a point is missing, nothing was heard. A state counts as 1 or 0.")
        .returns(Arg::new("readings", Kind::Object, "Each with min, mean, max and points: [start, min, mean, max]."))
        .returns(Arg::int("step_s", "The seconds that a point covers."))
        .read_only()
}

impl Peripheral {
    pub(super) async fn history(&self, call: &Call) -> Outcome {
        let chart = requested_chart(call)?;
        let tracks = self.requested_tracks(call, &chart)?;
        let history = self.fill_tracks(tracks, &chart).await?;

        let mut readings = Fields::new();
        for track in &history.tracks {
            let Some(mut drawn) = chart.draw(track) else { continue };
            if track.unit.is_empty() && Reading::is_true_when_open(&track.name) {
                drawn["means"] = "1 is open, 0 is closed".into();
            }
            readings.insert(track.name.clone(), drawn);
        }
        let note = note(&history, &chart, readings.is_empty());
        let mut result = fields! {
            "from": chart.format_time(chart.from),
            "to": chart.format_time(chart.to),
            "step_s": chart.step,
            "columns": COLUMNS,
            "readings": readings,
        };
        if let Some(note) = note {
            result.insert("note".into(), note.into());
        }
        Ok(result)
    }

    /// Returns an empty track for each reading that the call asks for.
    fn requested_tracks(&self, call: &Call, chart: &Chart) -> Result<Vec<Track>, Failure> {
        let mut tracks = empty_tracks(&self.state.lock());
        if let Some(past) = self.resources.simulated_past {
            for reading in past(self.address, chart.from) {
                if !tracks.iter().any(|track| track.name == reading.name) {
                    tracks.push(Track::new(&reading.name, reading.unit.as_deref()));
                }
            }
        }
        if let Some(wanted) = call.optional::<String>("reading")?
            && !tracks.is_empty()
        {
            let names: Vec<_> = tracks.iter().map(|track| track.name.clone()).collect();
            tracks.retain(|track| track.name.eq_ignore_ascii_case(wanted.trim()));
            if tracks.is_empty() {
                return Err(Failure::bad_arg("No reading of that name has a history.").with("candidates", names));
            }
        }
        Ok(tracks)
    }

    /// Fills empty tracks from the store, from memory and from a simulated past.
    async fn fill_tracks(&self, tracks: Vec<Track>, chart: &Chart) -> Result<StoredHistory, Failure> {
        let read_store = {
            let address = self.address;
            let chart = chart.clone();
            let mut tracks = tracks.clone();
            move |store: &mut Store| {
                let has_room = store.read_history(address, &chart, &mut tracks)?;
                let damaged_at = store.last_damage().and_then(|time| Timestamp::try_from(time).ok());
                Ok(Some(StoredHistory { tracks, has_room, damaged_at: damaged_at.map(Timestamp::as_second) }))
            }
        };
        // While this lock is held, nothing moves from memory to the store.
        let (_lock, stored) = self.resources.store.run_and_keep_lock(read_store).await;
        let stored = stored.map_err(|error| {
            tracing::warn!("{error}");
            Failure::new(Code::InternalError, "The stored history could not be read. The gateway's log says why.")
        })?;
        let mut history = stored.unwrap_or(StoredHistory { tracks, has_room: true, damaged_at: None });
        self.state.lock().unsaved_history().add_to(&mut history.tracks);
        if let Some(past) = self.resources.simulated_past {
            self.add_simulated_past(past, chart, &mut history.tracks);
        }
        Ok(history)
    }

    fn add_simulated_past(&self, past: Past, chart: &Chart, tracks: &mut [Track]) {
        let began = floor(Time::now().millis() / 1000 - self.created.elapsed().as_secs() as i64, FINEST);
        let from = chart.from.max(began - SIMULATED_SECONDS);
        let to = chart.to.min(began);
        for start in (from..to).step_by(FINEST as usize) {
            for reading in past(self.address, start) {
                if let Some(track) = tracks.iter_mut().find(|track| track.is(&reading.name, reading.unit.as_deref()))
                    && let Some(value) = as_number(&reading.name, &reading.value)
                {
                    track.add(start, Summary::of(value, Duration::from_secs(FINEST as u64)));
                }
            }
        }
    }
}

/// Returns an empty track for each reading that is a number or a state, or that is not available just now.
fn empty_tracks(state: &PeripheralState) -> Vec<Track> {
    let mut tracks = Vec::new();
    for (name, reading) in state.values().of_kind(ValueKind::Reading) {
        if reading.value.is_null() || as_number(name, &reading.value).is_some() {
            tracks.push(Track::new(name, reading.unit.as_deref()));
        }
    }
    tracks
}

fn requested_chart(call: &Call) -> Result<Chart, Failure> {
    let now = Time::now().millis() / 1000;
    let zone = TimeZone::system();
    let parse = |argument: &str, text: &str| {
        let advice = "give how long ago, such as 12h or 7d, or a time such as 2026-01-31T22:00";
        parse_time(text, now, &zone).ok_or_else(|| Failure::bad_arg(format!("`{argument}`: {advice}.")))
    };
    let since = parse("since", call.optional::<String>("since")?.as_deref().unwrap_or(DEFAULT_SINCE))?;
    let until = match call.optional::<String>("until")? {
        Some(text) => parse("until", &text)?,
        None => i64::MAX,
    };
    let points = call.optional("points")?.unwrap_or(DEFAULT_POINTS);
    Chart::new(since, until, points, now, zone).ok_or_else(|| {
        Failure::bad_arg("`since` must be in the past and before `until`, and `until` within the last 400 days.")
    })
}

/// Returns why points are missing, if there is a known reason.
fn note(history: &StoredHistory, chart: &Chart, is_empty: bool) -> Option<String> {
    if let Some(time) = history.damaged_at
        && time >= chart.from
    {
        let time = chart.format_time(time);
        Some(format!("The stored history was found damaged at {time}, so earlier points may be missing."))
    } else if !history.has_room {
        Some(format!("History is kept of {MAX_SERIES} readings at most, and some of these found no room."))
    } else if is_empty {
        let why = "History grows only while a gateway runs and hears the sensor, or reads it.";
        Some(format!("Nothing was recorded in that span. {why}"))
    } else {
        None
    }
}
