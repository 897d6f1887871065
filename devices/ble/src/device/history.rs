//! The `history` operation.

use std::time::Duration;

use bmahs_ble_decode::{Reading, Type};
use bmahs_protocol::{Arg, Call, Code, Failure, Fields, Kind, Operation, Outcome, fields};
use jiff::{Timestamp, tz::TimeZone};

use super::{Peripheral, State};
use crate::{
    clock::Time,
    history::{Chart, DAY, FINEST, MOST_POINTS, Past, Summary, Track, USUAL_POINTS, floor, number, read_time},
    record::Sort,
    store::{MAX_SERIES, Store},
};

pub const NAME: &str = "history";
/// What each place in a point holds.
const COLUMNS: [&str; 4] = ["start", "min", "mean", "max"];
const USUAL_SPAN: &str = "24h";
/// How far back a simulated sensor's past goes, in seconds.
const SIMULATED: i64 = 31 * DAY;

/// None for a device that gives no numbers or states.
pub fn operation(state: &State) -> Option<Operation> {
    let mut declared = state.profile.iter().flat_map(|profile| profile.reading_fields());
    let is_beacon = state.record.description.identity.as_ref().is_some_and(|identity| !identity.is_sensor());
    let measures = (!is_beacon && !tracks(state).is_empty())
        || state.standard_kind().is_some()
        || declared.any(|field| !matches!(field.kind, Type::Utf8 | Type::Hex));
    let time = "how long ago, such as 90m, 12h or 7d, or a local time such as 2026-01-31T22:00.";
    measures.then(|| {
        Operation::new(NAME, "Returns the minimum, mean and maximum of its readings over a past span.")
            .arg(Arg::string("since", format!("The start: {time}")).defaults_to(USUAL_SPAN))
            .arg(Arg::string("until", "The end, given in the same way; by default now.").optional())
            .arg(Arg::string("reading", "Only the reading with this name.").optional())
            .arg(
                Arg::int("points", "The most points for each reading.")
                    .range(1..=MOST_POINTS)
                    .defaults_to(USUAL_POINTS),
            )
            .result("Where a point is missing, nothing was heard. A state counts as 1 or 0.")
            .returns(Arg::new(
                "readings",
                Kind::Object,
                "Each with min, mean, max and points: [start, min, mean, max].",
            ))
            .returns(Arg::int("step_s", "The seconds that a point covers."))
            .read_only()
    })
}

impl Peripheral {
    pub(super) async fn history(&self, call: &Call) -> Outcome {
        let chart = chart(call)?;
        let mut tracks = tracks(&self.state.lock());
        for reading in self.shared.past.iter().flat_map(|past| past(self.address, chart.from)) {
            if !tracks.iter().any(|track| track.name == reading.name) {
                tracks.push(Track::new(&reading.name, reading.unit.as_deref()));
            }
        }
        if let Some(wanted) = call.optional::<String>("reading")?.filter(|_| !tracks.is_empty()) {
            let names: Vec<_> = tracks.iter().map(|track| track.name.clone()).collect();
            tracks.retain(|track| track.name.eq_ignore_ascii_case(wanted.trim()));
            if tracks.is_empty() {
                return Err(Failure::bad_arg("No reading of that name has a history.").with("candidates", names));
            }
        }

        let (address, asked, mut stored) = (self.address, chart.clone(), tracks.clone());
        let recount = move |store: &mut Store| {
            let room = store.recount(address, &asked, &mut stored)?;
            Ok(Some((room, stored, store.last_damage())))
        };
        // While this is held, nothing moves from memory to the store.
        let (_store, stored) = self.shared.store.with(recount).await;
        let stored = stored.map_err(|error| {
            tracing::warn!("{error}");
            Failure::new(Code::InternalError, "The stored history could not be read. The gateway's log says why.")
        })?;
        let (room, mut tracks, damage) = stored.unwrap_or((true, tracks, None));
        let damaged_at = damage.and_then(|time| Timestamp::try_from(time).ok()).map(Timestamp::as_second);
        self.state.lock().history.add_to(&mut tracks);
        self.shared.past.into_iter().for_each(|past| self.imagine(past, &chart, &mut tracks));

        let mut readings = Fields::new();
        for track in &tracks {
            let Some(mut drawn) = chart.draw(track) else { continue };
            if track.unit.is_empty() && Reading::is_true_when_open(&track.name) {
                drawn["means"] = "1 is open, 0 is closed".into();
            }
            readings.insert(track.name.clone(), drawn);
        }
        let note = if let Some(time) = damaged_at.filter(|time| *time >= chart.from) {
            Some(format!(
                "The stored history was found damaged at {}, so earlier points may be missing.",
                chart.show(time)
            ))
        } else if !room {
            Some(format!("History is kept of {MAX_SERIES} readings at most, and some of these found no room."))
        } else {
            let why = "History grows only while a gateway runs and hears the sensor, or reads it.";
            readings.is_empty().then(|| format!("Nothing was recorded in that span. {why}"))
        };
        let (from, to) = (chart.show(chart.from), chart.show(chart.to));
        let mut result =
            fields! { "from": from, "to": to, "step_s": chart.step, "columns": COLUMNS, "readings": readings };
        result.extend(note.map(|note| ("note".into(), note.into())));
        Ok(result)
    }

    fn imagine(&self, past: Past, chart: &Chart, tracks: &mut [Track]) {
        let began = floor(Time::now().millis() / 1000 - self.created.elapsed().as_secs() as i64, FINEST);
        for start in (chart.from.max(began - SIMULATED)..chart.to.min(began)).step_by(FINEST as usize) {
            for reading in past(self.address, start) {
                let track = tracks.iter_mut().find(|track| track.is(&reading.name, reading.unit.as_deref()));
                if let Some((track, value)) = track.zip(number(&reading.name, &reading.value)) {
                    track.add(start, Summary::of(value, Duration::from_secs(FINEST as u64)));
                }
            }
        }
    }
}

/// An empty track for each reading that is a number or a state, or that is not available just now.
fn tracks(state: &State) -> Vec<Track> {
    let readings = state.record.facts.of(Sort::Reading);
    let measured = readings.filter(|(name, fact)| fact.value.is_null() || number(name, &fact.value).is_some());
    measured.map(|(name, fact)| Track::new(name, fact.unit.as_deref())).collect()
}

fn chart(call: &Call) -> Result<Chart, Failure> {
    let (now, zone) = (Time::now().millis() / 1000, TimeZone::system());
    let time = |name: &str, text: String| {
        let advice = "give how long ago, such as 12h or 7d, or a time such as 2026-01-31T22:00";
        read_time(&text, now, &zone).ok_or_else(|| Failure::bad_arg(format!("`{name}`: {advice}.")))
    };
    let since = time("since", call.optional("since")?.unwrap_or_else(|| USUAL_SPAN.into()))?;
    let until = call.optional("until")?.map_or(Ok(i64::MAX), |text| time("until", text))?;
    Chart::new(since, until, call.optional("points")?.unwrap_or(USUAL_POINTS), now, zone).ok_or_else(|| {
        Failure::bad_arg("`since` must be in the past and before `until`, and `until` within the last 400 days.")
    })
}
