//! `ble write` and `ble exchange`.

use bmahs_ble_decode::Address;
use bmahs_ble_workbench::{blea::parsed::Written, problem::Problem, selector::PeripheralSelector};
use bmahs_protocol::{Fields, fields};

use super::{
    flags::CharacteristicFlag,
    front::{Front, PeripheralFlags},
    listen::ListenFlags,
    show,
};
use crate::front::cli::Exit;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Write bytes to a characteristic or descriptor, once
    Write {
        #[command(flatten)]
        peripheral: PeripheralFlags,
        #[command(flatten)]
        which: CharacteristicFlag,
        /// Write this descriptor of the characteristic instead
        #[arg(long, value_name = "UUID")]
        descriptor: Option<String>,
        #[command(flatten)]
        flags: WriteFlags,
    },
    /// Subscribe, write once, and print the replies
    Exchange {
        #[command(flatten)]
        peripheral: PeripheralFlags,
        /// Where to write
        #[arg(long, value_name = "UUID")]
        write_characteristic: String,
        /// Where the replies come
        #[arg(long, value_name = "UUID")]
        notify_characteristic: String,
        #[command(flatten)]
        flags: WriteFlags,
        #[command(flatten)]
        listen: ListenFlags,
    },
}

#[derive(clap::Args)]
pub struct WriteFlags {
    #[command(flatten)]
    payload: Payload,
    /// Have the peripheral confirm it (the default, wherever it can)
    #[arg(long, overrides_with = "no_response")]
    response: bool,
    /// Write without a response
    #[arg(long)]
    no_response: bool,
    /// Read the value afterwards
    #[arg(long)]
    read_back: bool,
    /// Grant this one write
    #[arg(long)]
    allow_write: bool,
    /// The address that the peripheral must turn out to have
    #[arg(long, value_name = "ADDRESS")]
    confirm_device: Option<String>,
}

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
struct Payload {
    /// The bytes in hex
    #[arg(long)]
    hex: Option<String>,
    /// The bytes as UTF-8 text
    #[arg(long, allow_hyphen_values = true)]
    text: Option<String>,
    /// The bytes in base64
    #[arg(long)]
    base64: Option<String>,
}

impl Command {
    pub async fn run(self, mut front: Front) -> Exit {
        match self {
            Self::Write { peripheral, which: CharacteristicFlag { characteristic }, descriptor, flags } => {
                let mut args = peripheral.args(flags.grant(&mut front, &peripheral)?);
                args.extend(fields! { "characteristic": characteristic, "descriptor": descriptor });
                front.call("write", args, show_written).await
            }
            Self::Exchange { peripheral, write_characteristic, notify_characteristic, flags, listen } => {
                let mut args = peripheral.args(flags.grant(&mut front, &peripheral)?);
                args.extend(fields! {
                    "write_characteristic": write_characteristic,
                    "notify_characteristic": notify_characteristic,
                });
                listen.follow(front, "exchange", args, 5.0).await
            }
        }
    }
}

impl WriteFlags {
    /// Grants the write and returns its arguments. A gateway that `--gateway` names goes by its own grants.
    fn grant(self, front: &mut Front, peripheral: &PeripheralFlags) -> Result<Fields, Problem> {
        let address =
            confirmed_address(self.allow_write, "--allow-write", self.confirm_device.as_deref(), &peripheral.device)?;
        front.options.raw_write_grant = Some(address.device_id());
        let Payload { hex, text, base64 } = self.payload;
        Ok(fields! {
            "hex": hex,
            "text": text,
            "base64": base64,
            "response": (self.response || self.no_response).then_some(self.response),
            "read_back": self.read_back,
            "expect_address": address,
        })
    }
}

/// Returns the address that BLEA's two flags give a right for.
pub fn confirmed_address(
    is_allowed: bool,
    flag: &str,
    confirmation: Option<&str>,
    device: &str,
) -> Result<Address, Problem> {
    if is_allowed && let Some(Ok(PeripheralSelector::Address(address))) = confirmation.map(str::parse) {
        return Ok(address);
    }
    let known = match device.parse() {
        Ok(PeripheralSelector::Address(address)) => Some(address.to_string()),
        _ => None,
    };
    let address = known.as_deref().unwrap_or("ADDRESS");
    Err(Problem::denied(format!("Nothing was sent. This needs both {flag} and --confirm-device {address}"))
        .with("expected_device", known)
        .with("received_confirmation", confirmation))
}

pub fn show_written(write: Written) {
    let to = show::uuid(write.descriptor.as_ref().unwrap_or(&write.characteristic));
    let confirmed = if write.response { "confirmed" } else { "not confirmed" };
    let length = write.written.length;
    let unit = if length == 1 { "byte" } else { "bytes" };
    show::line(format!("Wrote {length} {unit} to {to}, {confirmed}"));
    if let Some(bytes) = &write.read_back {
        show::line(format!("Read back: {}", show::value(bytes, write.decoded.as_ref())));
    }
}
