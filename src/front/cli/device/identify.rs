//! `device identify`: watches devices while a person handles one, and says which changed.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    process::ExitCode,
    time::Duration,
};

use bmahs_device::{Progress, stop_signal};
use bmahs_gateway::{config::Setting, manage::DeviceRequest, text};
use serde::Deserialize;
use serde_json::Value;
use tokio::time::{sleep, timeout};

use super::caller_options;
use crate::{
    front::cli::{
        CommandEnv, Exit,
        caller::{Caller, is_ok},
        output::{self, cell},
    },
    shell,
};

const LOOK_INTERVAL: Duration = Duration::from_secs(1);
/// A signal's strength jumps from packet to packet, so the median of this many looks is used.
const SIGNAL_LOOKS: usize = 5;
/// The name under which the signal is compared, beside the values.
const SIGNAL: &str = "radio signal";
/// These change by themselves, and say nothing of who is handled.
const IGNORED_VALUES: [&str; 6] = ["packet_id", "sequence", "uptime", "battery", "voltage", "tx_power"];
/// A number that was older than this at the first look may have drifted since, so it is no start to compare with.
const MAX_START_AGE_S: f64 = 600.0;
/// A press or a change of state counts as much as this many steps of a number.
const CERTAIN_STEPS: f64 = 10.0;

#[derive(clap::Args)]
pub struct Identify {
    /// Watch only the devices with this in their name, type or id
    #[arg(default_value = "", hide_default_value = true)]
    name: String,
    /// How long to watch. Ctrl-C ends it sooner
    #[arg(long, default_value = "60", value_parser = Duration::from_text)]
    seconds: Duration,
}

/// One look at the devices, as the gateway gives it.
#[derive(Deserialize)]
struct Observation {
    devices: Vec<ObservedDevice>,
    cursor: String,
}

#[derive(Deserialize)]
struct ObservedDevice {
    id: String,
    name: String,
    values: Vec<ObservedValue>,
    controls: u32,
    signal: Option<i16>,
    events: Vec<String>,
}

#[derive(Deserialize)]
struct ObservedValue {
    name: String,
    value: Value,
    unit: String,
    age_s: f64,
}

/// What has been seen of each device so far, under its id.
#[derive(Default)]
struct Changes(BTreeMap<String, WatchedDevice>);

#[derive(Default)]
struct WatchedDevice {
    name: String,
    values: HashMap<String, WatchedValue>,
    signals: VecDeque<i16>,
    /// It had been given this many controls by the first look.
    controls_before: Option<u32>,
    was_controlled: bool,
    /// This is its largest change, in steps that are each more than a value drifts by itself.
    steps: f64,
}

struct WatchedValue {
    first: Value,
    last_shown: Value,
}

impl Identify {
    pub async fn run(self, env: CommandEnv) -> Exit {
        let stop = stop_signal()?;
        let caller = env.caller(caller_options()).await?;
        let mut changes = Changes::default();
        output::note("Warm one device in your hand, press its button, or carry it well away. Ctrl-C ends this.");
        let failure = tokio::select! {
            ended = timeout(self.seconds, watch(&*caller, &self.name, &mut changes)) => ended.ok(),
            () = stop => None,
        };
        caller.close().await;
        if let Some(message) = failure {
            return Err(message.into());
        }
        let (id, name) = changes.conclusion()?;
        output::line(text::plain(&format!("Of {} watched, {id} ({name}) changed most.", changes.0.len())));
        let quoted = shell::quote(id);
        output::note(text::plain(&format!("To name it: bmahs-mcp device set {quoted} --name NAME --room ROOM")));
        Ok(ExitCode::SUCCESS)
    }
}

/// Prints each change as it is seen. It ends only if a look fails, and then says why.
async fn watch(caller: &dyn Caller, name: &str, changes: &mut Changes) -> String {
    let context = caller.context(Progress::default());
    let mut cursor = None;
    loop {
        let result = caller.manage(DeviceRequest::Observe { words: name.to_owned(), cursor }, &context).await;
        if !is_ok(&result) {
            return cell(&result, "error");
        }
        let observation: Observation = match serde_json::from_value(result.into()) {
            Ok(observation) => observation,
            Err(error) => return format!("the gateway's answer cannot be read: {error}"),
        };
        for device in observation.devices {
            for line in changes.take(device) {
                output::line(text::brief(&line, 600));
            }
        }
        cursor = Some(observation.cursor);
        sleep(LOOK_INTERVAL).await;
    }
}

impl Changes {
    /// Takes in one look at a device, and returns a line for each change that is worth showing.
    fn take(&mut self, seen: ObservedDevice) -> Vec<String> {
        let device = self.0.entry(seen.id.clone()).or_default();
        if device.was_controlled {
            return Vec::new();
        }
        // What an agent or a rule does to a device says nothing of which one is being handled.
        if *device.controls_before.get_or_insert(seen.controls) != seen.controls {
            device.was_controlled = true;
            device.steps = 0.0;
            return vec![format!("{} ({}): was given a control, so its changes do not count", seen.id, seen.name)];
        }
        let mut changes = Vec::new();
        for event in &seen.events {
            device.steps = device.steps.max(CERTAIN_STEPS);
            changes.push(format!("sent {event}"));
        }
        let signal = seen.signal.and_then(|strength| device.smoothed_signal(strength));
        for value in seen.values.into_iter().chain(signal) {
            changes.extend(device.compare(value));
        }
        device.name = seen.name;
        changes.iter().map(|change| format!("{} ({}): {change}", seen.id, device.name)).collect()
    }

    /// Returns the id and the name of the device that changed clearly more than any other, or else why there is none.
    fn conclusion(&self) -> Result<(&str, &str), &'static str> {
        let mut ranked: Vec<_> = self.0.iter().collect();
        ranked.sort_by(|(_, a), (_, b)| b.steps.total_cmp(&a.steps));
        match ranked[..] {
            [] => Err("no such device was found. `bmahs-mcp device list` shows those that there are"),
            [(_, first), ..] if first.steps < 1.0 => {
                Err("none changed. Some sensors send only every few minutes, so try a longer --seconds")
            }
            [(_, first), (_, second), ..] if first.steps < 2.0 * second.steps => {
                Err("none changed clearly more than the others. Let them settle, and try again")
            }
            [(id, first), ..] => Ok((id, &first.name)),
        }
    }
}

impl WatchedDevice {
    /// Takes in the strength of the latest packet. Returns the median of the last few, once there are enough.
    fn smoothed_signal(&mut self, strength: i16) -> Option<ObservedValue> {
        self.signals.push_front(strength);
        self.signals.truncate(SIGNAL_LOOKS);
        if self.signals.len() < SIGNAL_LOOKS {
            return None;
        }
        let mut sorted = Vec::from(self.signals.clone());
        sorted.sort_unstable();
        let median = sorted[SIGNAL_LOOKS / 2];
        Some(ObservedValue { name: SIGNAL.into(), value: median.into(), unit: "dBm".into(), age_s: 0.0 })
    }

    /// Compares a value with its first. Returns words for the change, if it has moved a step since it was last shown.
    fn compare(&mut self, ObservedValue { name, value, unit, age_s }: ObservedValue) -> Option<String> {
        let is_outdated = value.is_number() && age_s > MAX_START_AGE_S;
        if value.is_null() || is_outdated || IGNORED_VALUES.contains(&name.as_str()) {
            return None;
        }
        let first_seen = WatchedValue { first: value.clone(), last_shown: value.clone() };
        let watched = self.values.entry(name.clone()).or_insert(first_seen);
        let steps_from = |earlier: &Value| match (earlier.as_f64(), value.as_f64()) {
            (Some(earlier), Some(now)) => (now - earlier).abs() / step(&name, &unit, earlier),
            _ if *earlier == value => 0.0,
            _ => CERTAIN_STEPS,
        };
        self.steps = self.steps.max(steps_from(&watched.first));
        if steps_from(&watched.last_shown) < 1.0 {
            return None;
        }
        let change = format!("{name} went from {} to {value} {unit}", watched.first);
        watched.last_shown = value;
        Some(change.trim_end().to_owned())
    }
}

/// Returns a change that is more than such a number is likely to drift in a minute.
fn step(name: &str, unit: &str, value: f64) -> f64 {
    match unit {
        "°C" => 0.5,
        "°F" => 1.0,
        "%" => 3.0,
        _ if name == SIGNAL => 10.0,
        _ => (value.abs() / 5.0).max(1.0),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Shows six namesakes for twenty looks, with the temperature and the signal that `sample` gives for each.
    fn watch_six(sample: impl Fn(i16, i16) -> (f64, i16)) -> (Changes, Vec<String>) {
        let mut changes = Changes::default();
        let mut lines = Vec::new();
        for look in 0..20 {
            for number in 0..6 {
                let (temperature, signal) = sample(number, look);
                let value = |name: &str, value: f64, unit: &str| ObservedValue {
                    name: name.into(),
                    value: value.into(),
                    unit: unit.into(),
                    age_s: 1.0,
                };
                lines.extend(changes.take(ObservedDevice {
                    id: format!("sensor-{number}"),
                    name: "LYWSD03MMC".into(),
                    values: vec![value("temperature", temperature, "°C"), value("packet_id", look.into(), "")],
                    // The last one is given a control halfway.
                    controls: u32::from(number == 5 && look >= 10),
                    signal: Some(signal),
                    events: Vec::new(),
                }));
            }
        }
        (changes, lines)
    }

    /// The temperature flickers by a tenth of a degree, and every fourth packet is 15 dB weaker.
    fn at_rest(number: i16, look: i16) -> (f64, i16) {
        (21.0 + f64::from(look % 2) / 10.0, if (look + number) % 4 == 0 { -75 } else { -60 })
    }

    #[test]
    fn drift_and_a_jumping_signal_single_out_nobody() {
        let (changes, lines) = watch_six(at_rest);
        assert_eq!(lines, ["sensor-5 (LYWSD03MMC): was given a control, so its changes do not count"]);
        assert!(changes.conclusion().unwrap_err().starts_with("none changed."));
    }

    #[test]
    fn the_one_that_is_warmed_or_carried_is_found() {
        let warmed =
            |number, look| if number == 4 { (21.0 + f64::from(look) / 4.0, -60) } else { at_rest(number, look) };
        let (changes, lines) = watch_six(warmed);
        assert_eq!(changes.conclusion().unwrap().0, "sensor-4");
        assert_eq!(lines[0], "sensor-4 (LYWSD03MMC): temperature went from 21.0 to 21.5 °C");

        let carried = |number, look| if number == 2 { (21.0, -55 - 2 * look) } else { at_rest(number, look) };
        assert_eq!(watch_six(carried).0.conclusion().unwrap().0, "sensor-2");
    }

    #[test]
    fn one_that_is_controlled_meanwhile_is_not_taken_for_the_one_that_is_handled() {
        let heated = |number, look| if number == 5 { (21.0 + f64::from(look), -60) } else { at_rest(number, look) };
        assert!(watch_six(heated).0.conclusion().unwrap_err().starts_with("none changed."));
    }

    #[test]
    fn two_that_change_alike_are_not_guessed_between() {
        let both = |number, look| if number < 2 { (21.0 + f64::from(look) / 4.0, -60) } else { at_rest(number, look) };
        assert!(watch_six(both).0.conclusion().unwrap_err().contains("clearly"));
    }
}
