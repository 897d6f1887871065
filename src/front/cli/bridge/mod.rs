//! `bridge`: Bluetooth LE peripherals as devices on the LAN.

mod relay;

use std::{collections::HashSet, convert::Infallible, error::Error, process::ExitCode, sync::Arc, time::Duration};

use bmahs_ble_decode::Address;
use bmahs_device::{Host, Progress, Publisher, stop_signal};
use bmahs_gateway::{
    config::host_name,
    directory::DeviceHandle,
    owner::Owner,
    registry::{Found, Route},
    rules::Role,
    session::SessionOptions,
    text,
};
use bmahs_protocol::{DeviceId, common};
use futures_util::future::try_join_all;
use parking_lot::Mutex;
use tokio::time::timeout;
use tokio_util::task::TaskTracker;

use self::relay::{Relay, RelayContext};
use super::{AGENT, CommandEnv, Exit, output};
use crate::config::ble::Radio;

/// A peripheral that has not been heard is asked for again this often, which lets it in past any limit on devices.
const RESOLVE_INTERVAL: Duration = Duration::from_secs(60);
/// Once the bridge is stopped, the calls under way get this long to end and be recorded.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(1);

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

/// Puts peripherals on the LAN, and takes them off again.
struct RelayPublisher {
    bridge: Arc<RelayContext>,
    publisher: Publisher,
    published: Mutex<HashSet<DeviceId>>,
}

impl Bridge {
    pub async fn run(self, mut env: CommandEnv) -> Exit {
        if env.ble.fixed.radio.kind == Radio::Off {
            return Err("Bluetooth is turned off by BMAHS_BLE or the configuration".into());
        }
        let stop = stop_signal()?;
        let reach = env.config.reach();
        // The gateway would find the bridge's own announces, under the very names that it was given.
        env.leave_the_lan();
        let gateway = env.start(Role::Command)?;
        let bridge = Arc::new(RelayContext {
            gateway: gateway.clone(),
            session: Owner::new(&gateway, AGENT, SessionOptions::default()).session,
            via: self.via.unwrap_or_else(host_name).to_lowercase(),
            allow_control: self.allow_control,
            calls: TaskTracker::new(),
        });
        let publisher = Publisher::start(reach).await?;
        let relays = RelayPublisher { bridge: bridge.clone(), publisher, published: Mutex::default() };
        gateway.registry().own_names.publish_via(&bridge.via);

        let ports = (0..).map(|offset| self.port.map_or(0, |first| first.saturating_add(offset)));
        let publishing = self.devices.iter().zip(ports).map(|(wanted, port)| relays.keep_published(wanted, port));
        let exit = tokio::select! {
            Err(error) = try_join_all(publishing) => Err(error),
            () = stop => Ok(ExitCode::SUCCESS),
        };
        bridge.session.close().await;
        bridge.calls.close();
        let _ = timeout(SHUTDOWN_TIMEOUT, bridge.calls.wait()).await;
        tokio::join!(relays.publisher.stop(), gateway.stop());
        exit
    }
}

impl RelayPublisher {
    /// Keeps a peripheral on the LAN whenever it is a device here, and policy lets it be known.
    async fn keep_published(&self, wanted: &str, port: u16) -> Result<Infallible, Box<dyn Error>> {
        let mut wanted = wanted.to_owned();
        loop {
            let handle = self.wait_for_device(&wanted).await?;
            // From now on it is this one, whoever else takes its name.
            wanted = handle.id.to_string();
            let peripheral = match handle.entry(|entry| entry.route.clone()) {
                Ok(Route::Local(host)) if handle.id.parse::<Address>().is_ok() => host,
                _ => return Err(format!("{wanted} is not a Bluetooth peripheral, and only those are published").into()),
            };
            if !self.published.lock().insert(handle.id.clone()) {
                return Err(format!("{wanted} is named twice").into());
            }
            self.publish(&handle, peripheral, port).await?;
            self.published.lock().remove(&handle.id);
        }
    }

    /// Publishes a peripheral and keeps its hello up to date, until it is gone or policy denies it.
    async fn publish(&self, handle: &DeviceHandle, peripheral: Arc<Host>, port: u16) -> Result<(), String> {
        let mut changes = peripheral.changes();
        let mut settings = self.bridge.gateway.settings();
        let host = Host::new(Relay { bridge: self.bridge.clone(), handle: handle.clone(), peripheral });
        let published = self.publisher.publish(host.clone(), port);
        let (address, withdraw) = published.map_err(|error| format!("cannot listen on port {port}: {error}"))?;
        output::line(format_args!("{} {address}", host.hello().id()));
        while self.may_publish(&handle.id) {
            host.refresh();
            tokio::select! {
                () = handle.link.gone.cancelled() => break,
                Ok(()) = changes.changed() => {}
                Ok(()) = settings.changed() => {}
            }
        }
        withdraw.cancel();
        Ok(())
    }

    /// Returns true if policy allows `describe`, since anyone who connects is sent the hello, which tells as much.
    fn may_publish(&self, id: &str) -> bool {
        self.bridge.session.policy.permits(id, common::DESCRIBE)
    }

    /// Waits for a device that may be published, for as long as it takes, since a sensor may sleep for hours.
    async fn wait_for_device(&self, wanted: &str) -> Result<DeviceHandle, String> {
        let RelayContext { gateway, session, .. } = &*self.bridge;
        let can_be_decided = || match gateway.registry().find(wanted) {
            Found::ById(entry) | Found::ByName(entry) => self.may_publish(entry.id()),
            Found::Several(_) => true,
            Found::Nothing => false,
        };
        let mut has_told_user = false;
        loop {
            match session.resolve(wanted, &session.context(Progress::default())).await {
                Ok(handle) if self.may_publish(&handle.id) => return Ok(handle),
                Err(failure) if matches!(gateway.registry().find(wanted), Found::Several(_)) => {
                    return Err(format!("{} {}", failure.message, failure.extra["candidates"]));
                }
                _ => {}
            }
            if !has_told_user {
                let is_known = !matches!(gateway.registry().find(wanted), Found::Nothing);
                let why = if is_known { "is denied by your policy" } else { "has not been heard yet" };
                output::note(text::plain(&format!("{wanted:?} {why}; still listening.")));
                has_told_user = true;
            }
            let _ = timeout(RESOLVE_INTERVAL, gateway.directory.until(|| can_be_decided().then_some(()))).await;
        }
    }
}
