use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bmahs_device::{Arg, Call, Context, Device, Hello, Operation, Outcome, async_trait, fields, protocol::Dialect};

/// A socket with old firmware: it speaks 1.0, and so is exclusive.
#[derive(Default)]
pub struct Switch(AtomicBool);

#[async_trait]
impl Device for Switch {
    fn hello(&self) -> Hello {
        let operation = |name, description| {
            let operation = Operation::new(name, description).result("Whether the socket has power.");
            operation.returns(Arg::bool("on", "Whether the socket has power."))
        };
        Hello::new("demo-switch", "switch", "Kitchen socket", "The switched socket of the coffee machine.")
            .model("Demo S1")
            .dialect(Dialect::V1_0)
            .exclusive()
            .operations([
                operation("on", "Switches the power on."),
                operation("off", "Switches the power off."),
                operation("status", "Reads the socket's state.").read_only(),
            ])
    }

    async fn call(&self, call: Call, _: Context) -> Outcome {
        if call.action() != "status" {
            self.0.store(call.action() == "on", Relaxed);
        }
        Ok(fields! { "on": self.0.load(Relaxed) })
    }
}
