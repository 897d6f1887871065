//! `ble pair` and `ble unpair`.

use bmahs_ble_workbench::{blea::parsed::Pairing, problem::Problem, selector::PeripheralSelector};
use bmahs_protocol::fields;

use super::{front::Front, show, write::confirmed_address};
use crate::{config::proxies::ProxyUser, front::cli::Exit};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Pair with a peripheral (on Linux, or through a proxy)
    Pair {
        #[command(flatten)]
        change: Change,
        /// The environment variable that holds the peripheral's six-digit PIN
        #[arg(long, value_name = "NAME")]
        pin_env: Option<String>,
    },
    /// Remove the pairing with a peripheral (on Linux, or through a proxy)
    Unpair(Change),
}

#[derive(clap::Args)]
pub struct Change {
    /// The peripheral, by address: a name is not enough
    #[arg(long, value_name = "id:ADDRESS")]
    device: String,
    /// Grant this one change
    #[arg(long)]
    allow_pairing: bool,
    /// The same address again
    #[arg(long, value_name = "ADDRESS")]
    confirm_device: Option<String>,
    /// How long the change may take [default: 60 to pair, 10 to unpair]
    #[arg(long, value_name = "SECONDS", allow_negative_numbers = true)]
    timeout: Option<f64>,
    /// How long to listen for the peripheral
    #[arg(long, value_name = "SECONDS", default_value_t = 5.0, allow_negative_numbers = true)]
    scan_timeout: f64,
}

impl Command {
    pub async fn run(self, mut front: Front) -> Exit {
        let is_pair = matches!(self, Self::Pair { .. });
        let (change, pin_env) = match self {
            Self::Pair { change, pin_env } => (change, pin_env),
            Self::Unpair(change) => (change, None),
        };
        if change.allow_pairing && !matches!(change.device.parse()?, PeripheralSelector::Address(_)) {
            return Err("Anyone can advertise a name, so give the peripheral as --device id:ADDRESS".into());
        }
        let confirmation = change.confirm_device.as_deref();
        let address = confirmed_address(change.allow_pairing, "--allow-pairing", confirmation, &change.device)?;
        front.env.own_gateway_reason = Some("the right to pair and the PIN are for this command alone");
        let ble = &mut front.env.ble.live;
        ble.allow_pairing.add(address);
        ble.proxy_user = ProxyUser::Borrower;
        if let Some(name) = pin_env {
            if front.env.gateway.is_some() {
                return Err(
                    "A PIN is never sent to a shared gateway. Put it in that gateway's configuration file.".into()
                );
            }
            // The name is not repeated, in case it is the PIN itself.
            let pin = std::env::var(name).map_err(|_| "The variable that --pin-env names is not set.")?;
            let pin = pin.parse().map_err(|why| Problem::config(format!("--pin-env: {why}.")))?;
            ble.pin = Some((address, pin));
        }
        let args = fields! {
            "peripheral": change.device,
            "expect_address": address,
            "timeout": change.timeout,
            "scan_timeout": change.scan_timeout,
            "full": true,
        };
        let action = if is_pair { "pair" } else { "unpair" };
        front.call(action, args, |pairing| show_change(is_pair, pairing)).await
    }
}

fn show_change(is_pair: bool, pairing: Pairing) {
    let words = match (is_pair, pairing.changed) {
        (true, true) => "Paired with",
        (true, false) => "Already paired with",
        (false, true) => "Unpaired from",
        (false, false) => "Was not paired with",
    };
    show::line(format!("{words} {}", pairing.device.identifier));
}
