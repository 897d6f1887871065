//! `ble write` and `ble exchange`.

use bmahs_ble_decode::Address;
use bmahs_ble_workbench::{problem::Problem, wanted::Wanted};
use bmahs_protocol::{Fields, fields};
use serde_json::Value;

use super::{
    flags::Which,
    front::{Front, On},
    listen::Span,
    show,
};
use crate::front::cli::Exit;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Write bytes to a characteristic or descriptor, once
    Write {
        #[command(flatten)]
        on: On,
        #[command(flatten)]
        which: Which,
        /// Write this descriptor of the characteristic instead
        #[arg(long, value_name = "UUID")]
        descriptor: Option<String>,
        #[command(flatten)]
        sending: Sending,
    },
    /// Subscribe, write once, and print the replies
    Exchange {
        #[command(flatten)]
        on: On,
        /// Where to write
        #[arg(long, value_name = "UUID")]
        write_characteristic: String,
        /// Where the replies come
        #[arg(long, value_name = "UUID")]
        notify_characteristic: String,
        #[command(flatten)]
        sending: Sending,
        #[command(flatten)]
        span: Span,
    },
}

#[derive(clap::Args)]
pub struct Sending {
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
            Self::Write { on, which: Which { characteristic }, descriptor, sending } => {
                let mut args = on.args(sending.granted(&mut front, &on)?);
                args.extend(fields! { "characteristic": characteristic, "descriptor": descriptor });
                front.call("write", args, show_written).await
            }
            Self::Exchange { on, write_characteristic, notify_characteristic, sending, span } => {
                let mut args = on.args(sending.granted(&mut front, &on)?);
                args.extend(fields! { "write_characteristic": write_characteristic, "notify_characteristic": notify_characteristic });
                span.follow(front, "exchange", args, 5.0).await
            }
        }
    }
}

impl Sending {
    /// The arguments. The grant goes into this process's settings, so a shared gateway goes by its own.
    fn granted(self, front: &mut Front, on: &On) -> Result<Fields, Problem> {
        let address = confirmed(self.allow_write, "--allow-write", self.confirm_device.as_deref(), &on.device)?;
        front.env.ble.live.allow_raw_writes.add(address);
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

/// The address that BLEA's two flags give a right for.
pub fn confirmed(is_allowed: bool, flag: &str, confirmation: Option<&str>, device: &str) -> Result<Address, Problem> {
    if let (true, Some(Ok(Wanted::Address(address)))) = (is_allowed, confirmation.map(str::parse)) {
        return Ok(address);
    }
    let known = match device.parse() {
        Ok(Wanted::Address(address)) => Some(address.to_string()),
        _ => None,
    };
    let address = known.as_deref().unwrap_or("ADDRESS");
    Err(Problem::denied(format!("Nothing was sent. This needs both {flag} and --confirm-device {address}"))
        .with("expected_device", known)
        .with("received_confirmation", confirmation))
}

pub fn show_written(result: &Value) {
    let to = ["descriptor", "characteristic", "write_characteristic"].into_iter().find_map(|key| result.get(key));
    let confirmed = if result["response"] == true { "confirmed" } else { "not confirmed" };
    let (length, to) = (&result["written"]["length"], to.map(show::uuid).unwrap_or_default());
    show::line(format!("Wrote {length} {} to {to}, {confirmed}", if *length == 1 { "byte" } else { "bytes" }));
    if !result["read_back"].is_null() {
        show::line(format!("Read back: {}", show::value(result, "read_back")));
    }
}
