//! What the sources of devices get from history, above all the answer to a device's own `history` operation.

use std::{io, sync::Arc};

use bmahs_protocol::{Call, DeviceId, Failure, Fields, Outcome, fields};
use bmahs_source::{
    clock::Time,
    history::{DEFAULT_POINTS, DEFAULT_SINCE, HistoryAccess, Summary},
};
use serde_json::{Value, json};

use super::{Caveat, Chart, Curve, History, NOTHING_RECORDED, SeriesName, figures, local_now, store::series};
use crate::time::{Direction, EXAMPLES, Edge, SpokenTime};

/// This says what each place in a point holds.
const COLUMNS: [&str; 4] = ["start", "min", "mean", "max"];

pub(super) struct SourceAccess(pub Arc<History>);

#[async_trait::async_trait]
impl HistoryAccess for SourceAccess {
    async fn answer(&self, device: &str, call: &Call) -> Outcome {
        let chart = requested_chart(call)?;
        let id = DeviceId::from_name(device);
        let reading = self.0.read(vec![id.clone()], move |db| {
            let mut curves = Vec::new();
            for stored in series::of_device(db, &id)? {
                curves.push((stored.name, chart.draw(&series::read(db, stored.id, &chart)?)));
            }
            Ok(curves)
        });
        let (mut curves, caveats) = reading.await?;
        if let Some(wanted) = call.optional::<String>("reading")? {
            keep_only(&wanted, &mut curves)?;
        }

        let mut readings = Fields::new();
        for (series, curve) in curves {
            if let Some(curve) = curve {
                readings.insert(series.name, curve_json(&series.unit, &curve));
            }
        }
        let mut note = Caveat::sentences(&caveats, Time::from(chart.from * 1000));
        if note.is_empty() && readings.is_empty() {
            note.push(NOTHING_RECORDED.to_owned());
        }
        let mut result = fields! {
            "from": local_time(chart.from),
            "to": local_time(chart.to),
            "step_s": chart.step,
            "columns": COLUMNS,
            "readings": readings,
        };
        if !note.is_empty() {
            result.insert("note".into(), note.join(" ").into());
        }
        Ok(result)
    }

    async fn erase(&self, device: &str) -> io::Result<()> {
        self.0.erase(device).await
    }

    fn note_outage(&self, device: &str) {
        self.0.unsaved.note_outage(device);
    }
}

fn requested_chart(call: &Call) -> Result<Chart, Failure> {
    let now = local_now();
    let parse = |argument: &str, edge, text: &str| match SpokenTime::parse_past(text, edge, &now)
        .and_then(|it| it.resolve(&now, Direction::Past))
    {
        Some(time) => Ok(time.timestamp().as_second()),
        None => Err(Failure::bad_arg(format!("`{argument}`: give a time {EXAMPLES}."))),
    };
    let since = parse("since", Edge::Start, call.optional::<String>("since")?.as_deref().unwrap_or(DEFAULT_SINCE))?;
    let until = match call.optional::<String>("until")? {
        Some(text) => parse("until", Edge::End, &text)?,
        None => i64::MAX,
    };
    let points = call.optional("points")?.unwrap_or(DEFAULT_POINTS);
    Chart::new(since, until, points, now.timestamp().as_second(), now.time_zone()).ok_or_else(|| {
        Failure::bad_arg("`since` must be in the past and before `until`, and `until` within the last 400 days.")
    })
}

/// Keeps the reading of that name. Fails if the device has a history, but none of that reading.
fn keep_only(wanted: &str, curves: &mut Vec<(SeriesName, Option<Curve>)>) -> Result<(), Failure> {
    let names: Vec<_> = curves.iter().map(|(series, _)| series.name.clone()).collect();
    curves.retain(|(series, _)| series.name.eq_ignore_ascii_case(wanted.trim()));
    if curves.is_empty() && !names.is_empty() {
        return Err(Failure::bad_arg("No reading of that name has a history.").with("candidates", names));
    }
    Ok(())
}

fn curve_json(unit: &str, curve: &Curve) -> Value {
    let mut drawn = Fields::new();
    if !unit.is_empty() {
        drawn.insert("unit".into(), unit.into());
    }
    let [min, mean, max] = figures(&curve.whole);
    let points: Value = curve.points.0.iter().map(|(start, summary)| point_json(*start, summary)).collect();
    drawn.extend(fields! { "min": min, "mean": mean, "max": max, "points": points });
    drawn.into()
}

fn point_json(start: i64, summary: &Summary) -> Value {
    let [min, mean, max] = figures(summary);
    json!([local_time(start), min, mean, max])
}

fn local_time(seconds: i64) -> String {
    Time::from(seconds * 1000).to_local_string()
}
