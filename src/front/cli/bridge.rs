//! `bridge`: Bluetooth LE peripherals as devices on the LAN.

use std::{collections::HashSet, convert::Infallible, error::Error, process::ExitCode, sync::Arc, time::Duration};

use bmahs_ble_decode::Address;
use bmahs_device::{Context, Device, Events, Grants, Host, Progress, Publisher, async_trait, follow, stop_signal};
use bmahs_protocol::{Call, DeviceId, Hello, Outcome, common};
use futures_util::{StreamExt, future::try_join_all};
use parking_lot::Mutex;
use tokio::time::timeout;
use tokio_util::task::TaskTracker;

use super::{AGENT, Exit, Setup, output};
use crate::{
    config::{self, ble::Radio},
    directory::DeviceHandle,
    front::stall,
    policy::{READ, published_id},
    registry::{Found, Route},
    session::{Args, Intent, Session, SessionOptions, Target},
    text,
};

/// How often a peripheral that has not been heard is asked for again, which lets it in past any limit.
const ASK_AGAIN: Duration = Duration::from_secs(60);
/// How long the calls under way get to end and be recorded, once the bridge is stopped.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(1);
/// In bytes, of the name that a caller gives itself.
const MAX_AGENT: usize = 100;

#[derive(clap::Args)]
pub struct Bridge {
    /// The exact id or name of each peripheral to publish
    #[arg(required = true, value_name = "DEVICE")]
    devices: Vec<String>,
    /// Also publish operations that write, to everyone on the LAN. Each write still needs its grant
    #[arg(long)]
    allow_control: bool,
    /// What the published ids end in [default: this machine's name]
    #[arg(long, value_name = "NAME")]
    via: Option<String>,
    /// The first of the devices' consecutive ports [default: free ones]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..65_000))]
    port: Option<u16>,
}

struct Publishing {
    session: Arc<Session>,
    publisher: Publisher,
    via: String,
    allow_control: bool,
    published: Mutex<HashSet<DeviceId>>,
    calls: TaskTracker,
}

/// A peripheral as the LAN sees it. Its calls take the same path as any other, through the operator's policy.
struct Relay {
    session: Arc<Session>,
    peer: DeviceHandle,
    inner: Arc<Host>,
    via: String,
    allow_control: bool,
    calls: TaskTracker,
}

impl Bridge {
    pub async fn run(self, mut setup: Setup) -> Exit {
        if setup.ble.fixed.radio.kind == Radio::Off {
            return Err("Bluetooth is turned off by BMAHS_BLE or the configuration".into());
        }
        let (stop, reach) = (stop_signal()?, setup.config.reach());
        // It would find its own announces, under the very names that it was given.
        setup.leave_the_lan();
        let gateway = setup.start()?;
        let publishing = Publishing {
            session: Session::new(&gateway, AGENT, SessionOptions::default()),
            publisher: Publisher::start(reach).await?,
            via: self.via.unwrap_or_else(config::host_name).to_lowercase(),
            allow_control: self.allow_control,
            published: Mutex::default(),
            calls: TaskTracker::new(),
        };
        gateway.registry().own_names.publish_via(&publishing.via);
        let ports = (0..).map(|offset| self.port.map_or(0, |first| first.saturating_add(offset)));
        let each = self.devices.iter().zip(ports).map(|(wanted, port)| publishing.follow(wanted, port));
        let exit = tokio::select! {
            Err(error) = try_join_all(each) => Err(error),
            () = stop => Ok(ExitCode::SUCCESS),
        };
        publishing.session.close().await;
        publishing.calls.close();
        _ = timeout(SHUTDOWN_TIMEOUT, publishing.calls.wait()).await;
        tokio::join!(publishing.publisher.stop(), gateway.stop());
        exit
    }
}

impl Publishing {
    /// Keeps a peripheral on the LAN whenever it is a device here, and policy lets it be known.
    async fn follow(&self, wanted: &str, port: u16) -> Result<Infallible, Box<dyn Error>> {
        let mut wanted = wanted.to_owned();
        loop {
            let peer = self.find(&wanted).await?;
            // From now on it is this one, whoever else takes its name.
            wanted = peer.id.to_string();
            let inner = match peer.entry(|entry| entry.route.clone()) {
                Ok(Route::Local(inner)) if peer.id.parse::<Address>().is_ok() => inner,
                _ => return Err(format!("{wanted} is not a Bluetooth peripheral, and only those are published").into()),
            };
            if !self.published.lock().insert(peer.id.clone()) {
                return Err(format!("{wanted} is named twice").into());
            }
            let mut changes = inner.changes();
            let mut settings = self.session.gateway.settings();
            let host = Host::new(Relay {
                session: self.session.clone(),
                peer: peer.clone(),
                inner,
                via: self.via.clone(),
                allow_control: self.allow_control,
                calls: self.calls.clone(),
            });
            let published = self.publisher.publish(host.clone(), port);
            let (address, withdraw) = published.map_err(|error| format!("cannot listen on port {port}: {error}"))?;
            output::line(format_args!("{} {address}", host.hello().id()));
            while self.may_publish(&peer.id) {
                host.refresh();
                tokio::select! {
                    () = peer.link.gone.cancelled() => break,
                    Ok(()) = changes.changed() => {}
                    Ok(()) = settings.changed() => {}
                }
            }
            withdraw.cancel();
            self.published.lock().remove(&*wanted);
        }
    }

    /// Anyone who connects is sent the hello, which is what `describe` tells.
    fn may_publish(&self, id: &str) -> bool {
        self.session.policy.permits(id, common::DESCRIBE)
    }

    /// Waits for as long as it takes, since a sensor may sleep for hours.
    async fn find(&self, wanted: &str) -> Result<DeviceHandle, String> {
        let gateway = &self.session.gateway;
        let is_there = || match gateway.registry().find(wanted) {
            Found::ById(entry) | Found::ByName(entry) => self.may_publish(entry.id()).then_some(()),
            Found::Several(_) => Some(()),
            Found::Nothing => None,
        };
        let mut has_said = false;
        loop {
            match self.session.resolve(wanted, &self.session.context(Progress::default())).await {
                Ok(peer) if self.may_publish(&peer.id) => return Ok(peer),
                Err(failure) if matches!(gateway.registry().find(wanted), Found::Several(_)) => {
                    return Err(format!("{} {}", failure.message, failure.extra["candidates"]));
                }
                _ if has_said => {}
                _ => {
                    let is_known = !matches!(gateway.registry().find(wanted), Found::Nothing);
                    let why = if is_known { "is denied by your policy" } else { "has not been heard yet" };
                    output::note(text::plain(&format!("{wanted:?} {why}; still listening.")));
                    has_said = true;
                }
            }
            _ = timeout(ASK_AGAIN, gateway.directory.until(is_there)).await;
        }
    }
}

#[async_trait]
impl Device for Relay {
    fn hello(&self) -> Hello {
        let inner = self.inner.hello();
        let offered = inner.operations.iter().filter(|operation| {
            (operation.read_only || self.allow_control) && self.session.policy.offers(&inner, &operation.name)
        });
        let mut hello = Hello { operations: offered.cloned().collect(), status: Default::default(), ..inner.clone() };
        hello.identity.id = published_id(inner.id(), &self.via);
        if hello.identity.model.is_empty() {
            hello.identity.model = "Bluetooth LE peripheral".into();
        }
        hello.security.notes = format!("A Bluetooth LE peripheral, which {} relays to anyone on the LAN.", self.via);
        if !self.allow_control {
            hello.constraint = "It can only be read, and needs no occupying. Each reading says how old it is.".into();
        }
        hello
    }

    async fn call(&self, call: Call, context: Context) -> Outcome {
        let (grants, intent) =
            if self.allow_control { (Grants::Operator, Intent::Any) } else { (Grants::Network, Intent::OnlyRead) };
        // A caller names itself, so the prefix keeps it from passing for the operator in the audit trail.
        let owner = format!("lan:{}", text::brief(&context.owner, MAX_AGENT));
        let caller = Session::new(&self.session.gateway, &owner, SessionOptions::default());
        let context = Context { owner: caller.owner.clone(), grants, asked: caller.gateway.pause.now(), ..context };
        let _running = self.calls.token();
        let calling =
            caller.call(Target::Resolved(&self.peer), call.action(), Args::Json(call.args()), intent, &context);
        let report = stall::guard(calling).await;
        caller.close().await;
        report.outcome.map_err(|mut failure| {
            // A refusal names the config file, and the LAN has no business with this machine's paths.
            if let Some(source) = &self.session.gateway.config.source {
                let file = source.file.display().to_string();
                failure.message = failure.message.replace(&file, "the bridge's config file");
            }
            failure
        })
    }

    /// Events carry readings, so each is relayed only if `read` is allowed at that moment.
    fn events(&self) -> Option<Events> {
        let policy = self.session.policy.clone();
        let id = self.peer.id.clone();
        Some(follow(self.inner.events()).filter(move |_| std::future::ready(policy.permits_unasked(&id, READ))).boxed())
    }

    /// Listening may keep a link open, which is of no use while the events are held back.
    async fn listen(&self) {
        let mut settings = self.session.gateway.settings();
        let mut listener = None;
        loop {
            if self.session.policy.permits_unasked(&self.peer.id, READ) {
                listener.get_or_insert_with(|| self.inner.listen());
            } else {
                listener = None;
            }
            if settings.changed().await.is_err() {
                return;
            }
        }
    }
}
