//! A peripheral as the LAN sees it.

use std::sync::Arc;

use bmahs_device::{Context, Device, Events, Grants, Host, async_trait};
use bmahs_protocol::{Call, DeviceId, Hello, Outcome};
use futures_util::{StreamExt, stream};
use tokio::sync::broadcast::error::RecvError;

/// Stands for a device of this process under an id that names the machine, so that two rooms do not clash.
pub struct Relay {
    inner: Arc<Host>,
    machine: String,
    controls: bool,
}

impl Relay {
    /// A host to publish, which follows `inner`. BMAHS authenticates nobody, so it has only the read-only operations
    /// unless `controls` is set; and then each write still needs its grant.
    pub fn host(inner: Arc<Host>, machine: &str, controls: bool) -> Arc<Host> {
        let mut changes = inner.changes();
        let host = Host::new(Self { inner, machine: machine.into(), controls });
        let follower = Arc::downgrade(&host);
        tokio::spawn(async move {
            while changes.changed().await.is_ok()
                && let Some(host) = follower.upgrade()
            {
                host.refresh();
            }
        });
        host
    }
}

#[async_trait]
impl Device for Relay {
    fn hello(&self) -> Hello {
        let mut hello = self.inner.hello();
        hello.identity.id = DeviceId::from_name(&format!("{}-via-{}", hello.id(), self.machine.to_lowercase()));
        hello.status = Default::default();
        hello.security.notes =
            format!("A Bluetooth LE peripheral, relayed by {} to anyone on the local network.", self.machine);
        if !self.controls {
            hello.operations = hello.operations.iter().filter(|operation| operation.read_only).cloned().collect();
            hello.constraint = "It can only be read, and needs no occupying. Each reading says how old it is.".into();
        }
        hello
    }

    async fn call(&self, call: Call, context: Context) -> Outcome {
        let grants = if self.controls { Grants::Operator } else { Grants::Network };
        self.inner.call(call.action(), call.args(), None, Context { grants, ..context }).await.outcome
    }

    fn events(&self) -> Option<Events> {
        let events = stream::unfold(self.inner.events(), async |mut events| {
            loop {
                match events.recv().await {
                    Ok(event) => return Some((event, events)),
                    Err(RecvError::Lagged(_)) => {}
                    Err(RecvError::Closed) => return None,
                }
            }
        });
        Some(events.boxed())
    }
}
