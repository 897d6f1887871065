use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use bmahs_device::{Arg, Call, Context, Device, Hello, Operation, Outcome, async_trait, fields};

/// How long the virtual resident takes to press the button.
const CONFIRM_DELAY: Duration = Duration::from_secs(1);

/// An exclusive lock that opens only when someone confirms.
#[derive(Default)]
pub struct Lock {
    open: AtomicBool,
}

impl Lock {
    pub fn is_locked(&self) -> bool {
        !self.open.load(Relaxed)
    }

    pub fn lock(&self) {
        self.open.store(false, Relaxed);
    }
}

#[async_trait]
impl Device for Lock {
    fn hello(&self) -> Hello {
        let operation = |name, description| {
            let operation = Operation::new(name, description).result("Whether the door is locked.");
            operation.returns(Arg::bool("locked", "Whether the bolt is thrown."))
        };
        Hello::new("demo-lock", "lock", "Front door lock", "The bolt of the front door.")
            .model("Demo K1")
            .exclusive()
            .confirm("unlock")
            .operations([
                operation("lock", "Locks the door."),
                operation("unlock", "Unlocks the door. A virtual resident confirms."),
                operation("status", "Reads the lock's state.").read_only(),
            ])
    }

    async fn confirm(&self, _: &Call, _: &Context) -> bool {
        tokio::time::sleep(CONFIRM_DELAY).await;
        true
    }

    async fn call(&self, call: Call, _: Context) -> Outcome {
        if call.action() != "status" {
            self.open.store(call.action() == "unlock", Relaxed);
        }
        Ok(fields! { "locked": self.is_locked() })
    }
}
