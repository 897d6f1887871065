//! `bridge`: Bluetooth LE peripherals as devices on the LAN.

use std::{collections::HashSet, convert::Infallible, error::Error, process::ExitCode, sync::Arc, time::Duration};

use bmahs_ble::radio::Address;
use bmahs_device::{Context, Device, Events, Grants, Host, Progress, Publisher, async_trait, follow, stop_signal};
use bmahs_protocol::{Call, DeviceId, Hello, Outcome};
use futures_util::future::try_join_all;
use parking_lot::Mutex;
use tokio::time::timeout;

use super::{AGENT, Exit, Setup, output};
use crate::{
    config::{self, ble::Radio},
    link::Peer,
    registry::{Found, Route},
    session::{Args, Intent, Session, Terms},
    text,
};

/// How often a peripheral that has not been heard is asked for again, which lets it in past any limit.
const ASK_AGAIN: Duration = Duration::from_secs(60);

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
}

/// A peripheral as the LAN sees it. Its calls take the same path as any other, through the operator's policy.
struct Relay {
    session: Arc<Session>,
    peer: Peer,
    inner: Arc<Host>,
    via: String,
    allow_control: bool,
}

impl Bridge {
    pub async fn run(self, mut setup: Setup) -> Exit {
        if setup.config.ble.radio.kind == Radio::Off {
            return Err("Bluetooth is turned off by BMAHS_BLE or the configuration".into());
        }
        let (stop, reach) = (stop_signal()?, setup.config.reach());
        // It would find its own announces, under the very names that it was given.
        setup.config.leave_the_lan();
        let gateway = setup.start()?;
        let publishing = Publishing {
            session: Session::new(&gateway, AGENT, Terms::default()),
            publisher: Publisher::start(reach).await?,
            via: self.via.unwrap_or_else(config::host_name).to_lowercase(),
            allow_control: self.allow_control,
            published: Mutex::default(),
        };
        let ports = (0..).map(|offset| self.port.map_or(0, |first| first.saturating_add(offset)));
        let each = self.devices.iter().zip(ports).map(|(wanted, port)| publishing.follow(wanted, port));
        let exit = tokio::select! {
            Err(error) = try_join_all(each) => Err(error),
            () = stop => Ok(ExitCode::SUCCESS),
        };
        publishing.session.close().await;
        tokio::join!(publishing.publisher.stop(), gateway.stop());
        exit
    }
}

impl Publishing {
    /// Keeps a peripheral on the LAN whenever it is a device here.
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
            let (mut changes, gone) = (inner.changes(), peer.link.gone.clone());
            let (session, via, allow_control) = (self.session.clone(), self.via.clone(), self.allow_control);
            let host = Host::new(Relay { session, peer, inner, via, allow_control });
            let published = self.publisher.publish(host.clone(), port);
            let (address, withdraw) = published.map_err(|error| format!("cannot listen on port {port}: {error}"))?;
            output::line(format_args!("{} {address}", host.hello().id()));
            while let Some(Ok(())) = gone.run_until_cancelled(changes.changed()).await {
                host.refresh();
            }
            withdraw.cancel();
            self.published.lock().remove(&*wanted);
        }
    }

    /// Waits for as long as it takes, since a sensor may sleep for hours.
    async fn find(&self, wanted: &str) -> Result<Peer, String> {
        let (gateway, mut has_said) = (&self.session.gateway, false);
        let is_known = || (!matches!(gateway.registry().find(wanted), Found::Nothing)).then_some(());
        loop {
            match self.session.resolve(wanted, &self.session.context(Progress::default())).await {
                Ok(peer) => return Ok(peer),
                Err(failure) if matches!(gateway.registry().find(wanted), Found::Several(_)) => {
                    return Err(format!("{} {}", failure.message, failure.extra["candidates"]));
                }
                Err(_) if std::mem::replace(&mut has_said, true) => {}
                Err(_) => output::note(text::plain(&format!("{wanted:?} has not been heard yet; still listening."))),
            }
            _ = timeout(ASK_AGAIN, gateway.until(is_known)).await;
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
        hello.identity.id = DeviceId::from_name(&format!("{}-via-{}", inner.id(), self.via));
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
        let context = Context { grants, ..context };
        self.session.call(&self.peer, call.action(), Args::Json(call.args()), intent, &context).await.outcome
    }

    /// Events carry readings, so they are relayed only where `read` is.
    fn events(&self) -> Option<Events> {
        self.session.policy.permits(&self.peer.id, "read").then(|| follow(self.inner.events()))
    }

    async fn listen(&self) {
        let _listener = self.inner.listen();
        std::future::pending().await
    }
}
