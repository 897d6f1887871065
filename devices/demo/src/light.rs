use bmahs_device::{Arg, Call, Context, Device, Hello, Operation, Outcome, async_trait, fields};
use parking_lot::Mutex;

/// A last-wins dimmer.
#[derive(Default)]
pub struct Light(Mutex<State>);

#[derive(Clone, Copy)]
pub struct State {
    pub on: bool,
    pub level: u8,
}

impl Default for State {
    fn default() -> Self {
        Self { on: false, level: 100 }
    }
}

impl Light {
    pub fn state(&self) -> State {
        *self.0.lock()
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
        let mut state = self.0.lock();
        match call.action() {
            "on" => *state = State { on: true, level: if state.level == 0 { 100 } else { state.level } },
            "off" => state.on = false,
            "brightness" => {
                state.level = call.get("level")?;
                state.on = state.level > 0;
            }
            _ => {}
        }
        Ok(fields! { "on": state.on, "level": state.level })
    }
}
