use bmahs_device::{Arg, Call, Context, Device, Hello, Operation, Outcome, async_trait, fields};
use parking_lot::Mutex;

/// A last-wins dimmer.
#[derive(Default)]
pub struct Light(Mutex<LightState>);

#[derive(Clone, Copy)]
pub struct LightState {
    pub on: bool,
    pub level: u8,
}

impl Default for LightState {
    fn default() -> Self {
        Self { on: false, level: 100 }
    }
}

impl Light {
    pub fn state(&self) -> LightState {
        *self.0.lock()
    }

    pub fn switch(&self, on: bool) {
        let mut state = self.0.lock();
        state.on = on;
        if on && state.level == 0 {
            state.level = 100;
        }
    }
}

#[async_trait]
impl Device for Light {
    fn hello(&self) -> Hello {
        let level = Arg::int("level", "The brightness.").range(0..=100).unit("%");
        let operation = |name, description| {
            let operation = Operation::new(name, description).result("Whether the light is on, and how bright.");
            operation.returns(Arg::bool("on", "Whether the light is on.")).returns(level.clone())
        };
        Hello::new("demo-light", "light", "Living room light", "A dimmable ceiling light.").model("Demo L1").operations(
            [
                operation("on", "Switches the light on, at its last brightness."),
                operation("off", "Switches the light off."),
                operation("brightness", "Sets the brightness; 0 switches off.").arg(level.clone().example(80)),
                operation("status", "Reads the light's state.").read_only(),
            ],
        )
    }

    async fn call(&self, call: Call, _: Context) -> Outcome {
        match call.action() {
            "on" => self.switch(true),
            "off" => self.switch(false),
            "brightness" => {
                let level = call.get("level")?;
                *self.0.lock() = LightState { on: level > 0, level };
            }
            _ => {}
        }
        let state = self.state();
        Ok(fields! { "on": state.on, "level": state.level })
    }
}
