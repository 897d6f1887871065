//! A peripheral's past in the form that the gateway's history takes, and a simulated past for the demo.

use std::{
    collections::{BTreeMap, HashMap},
    io,
    time::Duration,
};

use bmahs_ble_decode::{Address, Reading};
use bmahs_source::history::{ACTION, Archive, Archived, ArchivedSeries, DAY, Summary, TIERS, floor};

use crate::Time;

/// The past goes back this many seconds.
const LENGTH: i64 = 31 * DAY;
const STEP: i64 = TIERS[0].width;

/// What some simulated sensors read before the simulation began.
#[derive(Clone, Debug)]
pub struct SimulatedPast {
    /// This has the address and the name of each sensor.
    sensors: Vec<(Address, String)>,
    /// This returns what a sensor read at a time, in seconds since 1970.
    readings_at: fn(Address, i64) -> Vec<Reading>,
    began: Time,
}

impl SimulatedPast {
    /// Returns a past that ends now.
    pub fn new(sensors: Vec<(Address, String)>, readings_at: fn(Address, i64) -> Vec<Reading>) -> Self {
        Self { sensors, readings_at, began: Time::now() }
    }
}

impl Archive for SimulatedPast {
    fn is_empty(&self) -> io::Result<bool> {
        Ok(self.sensors.is_empty())
    }

    fn read(&self, take: &mut dyn FnMut(Archived) -> io::Result<()>) -> io::Result<()> {
        let end = floor(self.began.millis() / 1000, STEP);
        let mut keys = HashMap::new();
        let mut states = HashMap::new();
        let mut periods: BTreeMap<(i64, i64, i64), Summary> = BTreeMap::new();
        for (address, device_name) in &self.sensors {
            for time in (end - LENGTH..end).step_by(STEP as usize) {
                for Reading { name, value, unit } in (self.readings_at)(*address, time) {
                    let new_key = keys.len() as i64;
                    let series = *keys.entry((*address, name.clone())).or_insert(new_key);
                    if series == new_key {
                        let unit = unit.as_deref().unwrap_or_default();
                        let new = series_of(*address, series, vec![device_name.clone()], &name, unit);
                        take(Archived::Series(ArchivedSeries { is_state: value.is_boolean(), ..new }))?;
                    }
                    let Some(number) = value.as_f64().or(value.as_bool().map(f64::from)) else { continue };
                    let summary = Summary::of(number, Duration::from_secs(STEP as u64));
                    for tier in TIERS.iter().filter(|tier| time >= end - tier.retention) {
                        let period = periods.entry((tier.width, floor(time, tier.width), series));
                        period.and_modify(|known| known.join(summary)).or_insert(summary);
                    }
                    if let Some(state) = value.as_bool()
                        && states.insert(series, state) != Some(state)
                    {
                        take(Archived::Change { series, at: (time * 1000).into(), value })?;
                    }
                }
            }
        }
        for ((width, start, series), summary) in periods {
            take(Archived::Period { series, width, start, summary })?;
        }
        Ok(())
    }

    fn discard(&self) -> io::Result<()> {
        Ok(())
    }
}

/// Returns a series of a peripheral, with the operations that every sensor has.
pub fn series_of(address: Address, key: i64, names: Vec<String>, reading: &str, unit: &str) -> ArchivedSeries {
    ArchivedSeries {
        key,
        device: address.device_id(),
        device_names: names,
        actions: ["read", "watch", ACTION].map(String::from).into(),
        name: reading.into(),
        unit: unit.into(),
        is_state: false,
    }
}
