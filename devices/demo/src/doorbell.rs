use std::{
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use bmahs_device::{
    Arg, Call, Context, Device, Event, Events, Hello, Notifier, Operation, Outcome, async_trait, fields,
};
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;

/// A button that sends an event, and a virtual visitor to press it.
#[derive(Default)]
pub struct Doorbell {
    rings: Arc<AtomicU32>,
    notifier: Notifier,
    visitor: Mutex<Option<AbortOnDropHandle<()>>>,
}

impl Doorbell {
    /// Rings the bell at once, or has a visitor ring it later. A new visitor replaces one who is still on the way.
    fn press(&self, after_seconds: f64) {
        let rings = self.rings.clone();
        let notifier = self.notifier.clone();
        let ring = move || {
            let count = rings.fetch_add(1, Relaxed) + 1;
            notifier.send(Event::new("ring", fields! { "rings": count }));
        };
        if after_seconds <= 0.0 {
            ring();
            return;
        }
        let delay = tokio::time::sleep(Duration::from_secs_f64(after_seconds));
        let visit = tokio::spawn(async move {
            delay.await;
            ring();
        });
        *self.visitor.lock() = Some(AbortOnDropHandle::new(visit));
    }
}

#[async_trait]
impl Device for Doorbell {
    fn hello(&self) -> Hello {
        let operation = |name, description| {
            let operation = Operation::new(name, description).result("How often the bell has rung so far.");
            operation.returns(Arg::int("rings", "How often the bell has rung."))
        };
        let after = Arg::number("after", "How long the visitor takes to come.").range(0..=600).unit("s");
        Hello::new("demo-doorbell", "doorbell", "Doorbell", "Sends the event `ring` when it is pressed.")
            .model("Demo B1")
            .operations([
                operation("press", "Has a virtual visitor press the button.").arg(after.defaults_to(0)),
                operation("status", "Counts the rings.").read_only(),
            ])
    }

    async fn call(&self, call: Call, _: Context) -> Outcome {
        if call.action() == "press" {
            self.press(call.optional("after")?.unwrap_or(0.0));
        }
        Ok(fields! { "rings": self.rings.load(Relaxed) })
    }

    fn events(&self) -> Option<Events> {
        Some(self.notifier.events())
    }
}
