//! `ble inspect`, `probe`, `read` and `mtu`.

use bmahs_ble_workbench::blea::parsed::{Attempt, Attribute, Inspection, Mtu, Probe, Read};
use bmahs_protocol::fields;

use super::{
    flags::{CharacteristicFlag, Page},
    front::{Front, PeripheralFlags},
    show,
};
use crate::front::cli::{Exit, output};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show a peripheral's services, characteristics and descriptors
    Inspect(PeripheralFlags),
    /// Read every readable characteristic
    Probe {
        #[command(flatten)]
        peripheral: PeripheralFlags,
        #[command(flatten)]
        page: Page,
    },
    /// Read one characteristic or descriptor
    Read {
        #[command(flatten)]
        peripheral: PeripheralFlags,
        #[command(flatten)]
        which: CharacteristicFlag,
        /// Read this descriptor of the characteristic instead
        #[arg(long, value_name = "UUID")]
        descriptor: Option<String>,
    },
    /// Show the ATT MTU of the link
    Mtu(PeripheralFlags),
}

impl Command {
    pub async fn run(self, front: Front) -> Exit {
        match self {
            Self::Inspect(peripheral) => front.call("inspect", peripheral.args(fields! {}), show_table).await,
            Self::Probe { peripheral, page: Page { max_reads, read_offset, no_include_profile, .. } } => {
                let args = fields! {
                    "max_reads": max_reads,
                    "read_offset": read_offset,
                    "include_profile": !no_include_profile,
                };
                front.call("probe", peripheral.args(args), show_probe).await
            }
            Self::Read { peripheral, which: CharacteristicFlag { characteristic }, descriptor } => {
                let args = peripheral.args(fields! { "characteristic": characteristic, "descriptor": descriptor });
                front.call("read", args, show_read).await
            }
            Self::Mtu(peripheral) => front.call("mtu", peripheral.args(fields! {}), show_mtu).await,
        }
    }
}

/// Prints the peripheral, and its GATT table as a tree.
pub fn show_table(inspection: Inspection) {
    let device = inspection.device;
    let mtu = inspection.mtu.map(|mtu| format!("  MTU {mtu}")).unwrap_or_default();
    show::line(format!("{}  {}{mtu}", device.identifier, device.name.unwrap_or_default()));
    show_branches(&inspection.profile.services, "");
}

fn show_branches(attributes: &[Attribute], indent: &str) {
    for (index, attribute) in attributes.iter().enumerate() {
        let is_last = index + 1 == attributes.len();
        let branch = if is_last { "└─" } else { "├─" };
        let trunk = if is_last { "   " } else { "│  " };
        let mut parts = vec![show::selector(&attribute.uuid, attribute.selector.as_deref())];
        if let Some(name) = show::standard_name(&attribute.uuid) {
            parts.push(name.into());
        }
        if let Some(properties) = &attribute.properties {
            parts.push(format!("[{}]", properties.join(", ")));
        }
        show::line(format!("{indent}{branch} {}", parts.join("  ")));
        show_branches(&attribute.children, &format!("{indent}{trunk}"));
    }
}

/// Standard output has the hex alone, as BLEA's has, for `$(...)` in a script.
pub fn show_read(read: Read) {
    show::line(&read.data.hex);
    let meaning = show::meaning(Some(&read.data), read.decoded.as_ref());
    if !meaning.is_empty() {
        output::note(bmahs_gateway::text::plain(&meaning));
    }
}

pub fn show_probe(probe: Probe) {
    output::table(["CHARACTERISTIC", "NAME", "HEX", "MEANING"], probe.reads.into_iter().map(probe_row));
    if let Some(next) = probe.read_page.next_offset {
        let remaining = probe.read_page.remaining_count;
        output::note(format_args!("{remaining} more are left; go on with --read-offset {next}."));
    }
}

fn probe_row(read: Attempt) -> [String; 4] {
    let meaning = match read.error.and_then(|error| error.message) {
        Some(message) => message,
        None => show::meaning(read.data.as_ref(), read.decoded.as_ref()),
    };
    [
        show::selector(&read.characteristic, read.selector.as_deref()),
        show::standard_name(&read.characteristic).unwrap_or_default().into(),
        show::or_dash(read.data.map(|data| data.hex)),
        meaning,
    ]
}

fn show_mtu(link: Mtu) {
    show::line(match link.mtu {
        Some(mtu) => {
            let longest = show::or_dash(link.max_write_without_response);
            format!("MTU {mtu}; a write without response holds {longest} bytes")
        }
        None => "This system does not tell the MTU.".into(),
    });
}
