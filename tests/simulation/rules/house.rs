//! One gateway's process, with its view of a lamp that rules call, and of a tank and a bell that they watch.

use std::{path::Path, sync::Arc};

use bmahs_device::{Context, Device, Events, Host, Notifier, async_trait};
use bmahs_gateway::{
    Gateway,
    config::{Config, LiveConfig},
    failures,
    rules::{Role, Rules},
};
use bmahs_protocol::{Arg, Call, Event, Hello, Operation, Outcome, fields};
use bmahs_source::{Listing, Provider, Roster};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::truth::{SharedTruth, lamp_patterns};
use crate::world::{millis, pick};

pub struct Process {
    pub gateway: Arc<Gateway>,
    house: House,
}

#[derive(Clone)]
struct House {
    truth: SharedTruth,
    /// Nothing leaves a process once it has been killed.
    killed: CancellationToken,
    bell: Notifier,
}

struct Lamp(House);
struct Tank(House);
struct Bell(House);

impl Process {
    pub fn start(state_dir: &Path, truth: &SharedTruth) -> Self {
        let role = pick(&[Role::Lasting, Role::WithClient]);
        truth.lock().tell(format!("its role is {role:?}"));
        let house = House { truth: truth.clone(), killed: CancellationToken::new(), bell: Notifier::default() };
        let config = Config { audit: false, ..Config::confined(state_dir) };
        let gateway = Gateway::start(config, LiveConfig::default(), vec![Arc::new(house.clone())]);
        Rules::start(&gateway, truth.rules_options(role)).unwrap();
        let process = Self { gateway, house };
        process.load_settings();
        process
    }

    pub fn load_settings(&self) {
        let tool_deny = if self.house.truth.lock().is_lamp_denied { lamp_patterns() } else { Vec::new() };
        self.gateway.apply_settings(LiveConfig { tool_deny, ..LiveConfig::default() });
    }

    pub fn hear_bell(&self) {
        self.house.bell.send(Event::new("ring", fields! {}));
    }

    /// Drops every task where it stands, and with them the locks, as `kill -9` does.
    pub fn kill(self) {
        self.house.killed.cancel();
        self.gateway.directory.stop_tasks();
    }
}

impl Provider for House {
    fn start(&self, roster: Arc<dyn Roster>) {
        roster.add(Host::new(Lamp(self.clone())).into(), Listing::default());
        roster.add(Host::new(Tank(self.clone())).into(), Listing::default());
        roster.add(Host::new(Bell(self.clone())).into(), Listing::default());
    }
}

#[async_trait]
impl Device for Lamp {
    fn hello(&self) -> Hello {
        let operation = |name| Operation::new(name, "Is counted.").arg(Arg::int("n", "The number of the rule."));
        Hello::new("lamp", "light", "Lamp", "Is slow to answer.").operations([operation("first"), operation("second")])
    }

    async fn call(&self, call: Call, context: Context) -> Outcome {
        context.may_send()?;
        if self.0.killed.is_cancelled() {
            return Err(failures::cancelled());
        }
        let n = call.get("n")?;
        let duration = millis(0..8000);
        {
            let mut truth = self.0.truth.lock();
            truth.occupy_lamp(duration);
            truth.tell(format!("rule {n} calls {}", call.action()));
            truth.judge_call(n, &context.owner);
            if call.action() == "first" {
                truth.judge_run(n);
            }
        }
        // Meanwhile the gateway may be killed, or the rule's second call lose its rights.
        sleep(duration).await;
        Ok(fields! {})
    }
}

#[async_trait]
impl Device for Tank {
    fn hello(&self) -> Hello {
        let status = Operation::new("status", "Tells the level.").read_only();
        Hello::new("tank", "sensor", "Tank", "Has no events.").operations([status])
    }

    async fn call(&self, _: Call, _: Context) -> Outcome {
        Ok(fields! { "level": if self.0.truth.lock().is_tank_full { 100 } else { 0 } })
    }
}

#[async_trait]
impl Device for Bell {
    fn hello(&self) -> Hello {
        Hello::new("bell", "doorbell", "Bell", "Rings.")
    }

    async fn call(&self, _: Call, _: Context) -> Outcome {
        Ok(fields! {})
    }

    fn events(&self) -> Option<Events> {
        Some(self.0.bell.events())
    }
}
