//! `ble pair` and `ble unpair`.

use bmahs_ble_workbench::{problem::Problem, wanted::Wanted};
use bmahs_protocol::fields;
use serde_json::Value;

use super::{
    front::Front,
    show::{self, cell},
    write::confirmed,
};
use crate::front::cli::Exit;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Pair this machine with a peripheral (Linux)
    Pair {
        #[command(flatten)]
        change: Change,
        /// The environment variable that holds the peripheral's six-digit PIN
        #[arg(long, value_name = "NAME")]
        pin_env: Option<String>,
    },
    /// Remove this machine's pairing with a peripheral (Linux)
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
        let (action, change, pin_env) = match self {
            Self::Pair { change, pin_env } => ("pair", change, pin_env),
            Self::Unpair(change) => ("unpair", change, None),
        };
        if change.allow_pairing && !matches!(change.device.parse()?, Wanted::Address(_)) {
            return Err("Anyone can advertise a name, so give the peripheral as --device id:ADDRESS".into());
        }
        let address =
            confirmed(change.allow_pairing, "--allow-pairing", change.confirm_device.as_deref(), &change.device)?;
        let ble = &mut front.env.ble.live;
        ble.allow_pairing.add(address);
        if let Some(name) = pin_env {
            if front.env.gateway.is_some() {
                return Err(
                    "A PIN is never sent to a shared gateway. Put it in that gateway's configuration file.".into()
                );
            }
            // The name is not repeated, in case it is the PIN itself.
            let pin = std::env::var(name).map_err(|_| "The variable that --pin-env names is not set.")?;
            ble.pin = Some((address, pin.parse().map_err(|why| Problem::config(format!("--pin-env: {why}.")))?));
        }
        let args = fields! {
            "peripheral": change.device,
            "expect_address": address,
            "timeout": change.timeout,
            "scan_timeout": change.scan_timeout,
            "full": true,
        };
        front.call(action, args, show_change).await
    }
}

fn show_change(result: &Value) {
    let words = match (result["operation"] == "pair", result["changed"] == true) {
        (true, true) => "Paired with",
        (true, false) => "Already paired with",
        (false, true) => "Unpaired from",
        (false, false) => "Was not paired with",
    };
    show::line(format!("{words} {}", cell(&result["device"]["identifier"])));
}
