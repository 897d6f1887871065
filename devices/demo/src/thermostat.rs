use std::time::Duration;

use bmahs_device::{
    Arg, Call, Context, Device, Event, Events, Hello, Notifier, Operation, Outcome, async_trait, fields,
};
use parking_lot::Mutex;
use tokio::time::Instant;

/// The temperature changes by this many degrees a second. That is far faster than a room, so that a demo shows it.
const DRIFT: f64 = 0.01;

/// A last-wins thermostat, in a room that drifts toward its target.
pub struct Thermostat {
    setting: Mutex<Setting>,
    notifier: Notifier,
}

struct Setting {
    target: f64,
    /// The temperature when the target was set.
    from: f64,
    since: Instant,
}

pub struct ThermostatState {
    pub temperature: f64,
    pub target: f64,
}

impl Default for Thermostat {
    fn default() -> Self {
        let setting = Setting { target: 20.5, from: 20.5, since: Instant::now() };
        Self { setting: setting.into(), notifier: Notifier::default() }
    }
}

impl Thermostat {
    pub fn state(&self) -> ThermostatState {
        let Setting { target, from, since } = *self.setting.lock();
        let max_change = DRIFT * since.elapsed().as_secs_f64();
        let exact = from + (target - from).clamp(-max_change, max_change);
        ThermostatState { temperature: (exact * 10.0).round() / 10.0, target }
    }

    pub fn set(&self, target: f64) {
        let setting =
            Setting { target: target.clamp(5.0, 30.0), from: self.state().temperature, since: Instant::now() };
        *self.setting.lock() = setting;
    }
}

#[async_trait]
impl Device for Thermostat {
    fn hello(&self) -> Hello {
        let target = Arg::number("target", "The temperature to keep.").range(5..=30).unit("°C");
        let operation = |name, description| {
            Operation::new(name, description)
                .result("The room's temperature, the target, and whether the heating runs.")
                .returns(Arg::number("temperature", "The room's temperature.").unit("°C"))
                .returns(target.clone())
                .returns(Arg::bool("heating", "Whether the heating runs."))
        };
        Hello::new("demo-thermostat", "thermostat", "Hall thermostat", "Measures the hall and runs the heating.")
            .model("Demo T1")
            .operations([
                operation("set", "Sets the target temperature.").arg(target.clone().example(21.5)),
                operation("status", "Reads the temperature and the target.").read_only(),
            ])
    }

    async fn call(&self, call: Call, _: Context) -> Outcome {
        if call.action() == "set" {
            self.set(call.get("target")?);
        }
        let ThermostatState { temperature, target } = self.state();
        Ok(fields! { "temperature": temperature, "target": target, "heating": target - temperature > 0.05 })
    }

    fn events(&self) -> Option<Events> {
        Some(self.notifier.events())
    }

    /// Measures each second, and reports each change.
    async fn listen(&self) {
        let mut reported = None;
        loop {
            let temperature = self.state().temperature;
            if reported != Some(temperature) {
                reported = Some(temperature);
                let readings = fields! { "readings": { "temperature": { "value": temperature, "unit": "°C" } } };
                self.notifier.send(Event::new(Event::READINGS, readings));
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }
}
