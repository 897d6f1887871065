use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use bmahs_device::{Arg, Call, Context, Device, Hello, Operation, Outcome, async_trait, fields};

#[derive(Default)]
struct Fan(AtomicU32);

#[async_trait]
impl Device for Fan {
    fn hello(&self) -> Hello {
        let rpm = Arg::int("rpm", "The speed; 0 is off.").range(0..=1200).unit("rpm");
        Hello::new("attic-fan", "fan", "Attic fan", "Ventilates the attic.").model("AF-1").operations([
            Operation::new("speed", "Sets the speed.").arg(rpm.clone()).returns(rpm.clone()),
            Operation::new("status", "Reads the speed.").returns(rpm).read_only(),
        ])
    }

    async fn call(&self, call: Call, _: Context) -> Outcome {
        if call.action() == "speed" {
            self.0.store(call.get("rpm")?, Relaxed);
        }
        Ok(fields! { "rpm": self.0.load(Relaxed) })
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> std::io::Result<()> {
    bmahs_device::run(Fan::default()).await
}
