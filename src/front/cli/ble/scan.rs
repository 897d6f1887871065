//! `ble doctor` and `ble scan`.

use std::{collections::BTreeMap, time::Duration};

use bmahs_ble_workbench::{
    blea::{
        self,
        parsed::{Device, Doctor, Scan, ScanPage},
    },
    problem::Problem,
};
use bmahs_protocol::{Fields, fields};
use serde::Deserialize;
use serde_json::Value;
use tokio::time::{Instant, sleep};

use super::{
    flags::Filters,
    front::{Adapter, Format, Front},
    show::{self, cell},
};
use crate::front::cli::{Exit, output};

/// The operation waits for at most this long.
const MAX_WAIT: Duration = Duration::from_secs(50);
/// The adapter is asked this often what it has heard, when that is printed as it comes.
const STREAMING_INTERVAL: Duration = Duration::from_millis(250);
/// Otherwise it is asked this often, since it forgets a silent peripheral after 30 s.
const POLL_INTERVAL: Duration = Duration::from_secs(20);
/// This many peripherals fit in one result from a shared gateway.
const PAGE_SIZE: usize = 32;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Say whether Bluetooth works here, and if not, why
    Doctor {
        /// How long to listen
        #[arg(long, value_name = "SECONDS", default_value_t = 1.0, allow_negative_numbers = true)]
        scan_timeout: f64,
    },
    /// List the peripherals nearby
    Scan {
        /// How long to listen
        #[arg(long, value_name = "SECONDS", default_value_t = 5.0, allow_negative_numbers = true)]
        timeout: f64,
        #[command(flatten)]
        filters: Filters,
    },
}

impl Command {
    pub async fn run(self, front: Front) -> Exit {
        match self {
            Self::Doctor { scan_timeout } => {
                front.call("doctor", fields! { "seconds": scan_timeout, "full": true }, show_doctor).await
            }
            Self::Scan { timeout, filters: Filters { name_contains, service } } => {
                let duration = Duration::try_from_secs_f64(timeout)
                    .map_err(|_| Problem::config("--timeout must be 0 or more."))?;
                let args =
                    fields! { "name_contains": name_contains, "service": service, "limit": PAGE_SIZE, "full": true };
                let format = front.format;
                front.work(async |adapter| scan(adapter, args, duration, format).await, show_scan).await
            }
        }
    }
}

/// Asks the adapter again and again for `duration`, a page at a time, and returns all that it heard.
async fn scan(adapter: &Adapter<'_>, mut args: Fields, duration: Duration, format: Format) -> Value {
    let began = Instant::now();
    let interval = if format == Format::Lines { STREAMING_INTERVAL } else { POLL_INTERVAL };
    let mut heard = BTreeMap::new();
    let mut listened = duration.min(interval);
    loop {
        args.insert("seconds".into(), listened.min(MAX_WAIT).as_secs_f64().into());
        let result = adapter.call("scan", args.clone()).await;
        let Ok(page) = ScanPage::deserialize(&result) else { return result };
        let mut has_reader = true;
        let mut last_address = None;
        for device in page.devices {
            let Ok(Device { identifier, .. }) = Device::deserialize(&device) else { return result };
            if !heard.contains_key(&identifier) {
                has_reader &= format.event("device", &device);
            }
            heard.insert(identifier.clone(), device);
            last_address = Some(identifier);
        }
        if page.left_out > 0
            && let Some(address) = last_address
        {
            args.insert("after".into(), address.into());
            continue;
        }
        args.shift_remove("after");
        if listened == duration || !has_reader {
            let Value::Object(last) = result else { return result };
            return blea::join_scans(last, heard.into_values().collect(), began.elapsed()).into();
        }
        listened = duration.min(listened + interval);
        if listened > MAX_WAIT {
            adapter.context.cancel.run_until_cancelled(sleep(listened.saturating_sub(began.elapsed()))).await;
        }
    }
}

fn show_doctor(doctor: Doctor) {
    let adapter = if doctor.adapter_available { "available" } else { "not available" };
    show::line(format!("Platform: {}, through {}", doctor.platform, doctor.backend));
    show::line(format!("Adapter: {adapter}"));
    show::line(format!("Peripherals heard: {}", doctor.devices_observed));
    for radio in doctor.radios {
        show::line(radio.to_string());
    }
}

pub fn show_scan(Scan { mut devices, radios }: Scan) {
    devices.sort_by_key(|device| std::cmp::Reverse(device.rssi));
    if devices.is_empty() {
        output::note("No peripheral was heard.");
    } else if radios.len() > 1 {
        let headings = ["ADDRESS", "RSSI", "RADIO", "NAME", "RECOGNISED AS", "DEVICE", "SERVICES", "SAYS"];
        output::table(headings, devices.into_iter().map(scan_row_with_radio));
    } else {
        let headings = ["ADDRESS", "RSSI", "NAME", "RECOGNISED AS", "DEVICE", "SERVICES", "SAYS"];
        output::table(headings, devices.into_iter().map(scan_row));
    }
    // This goes to standard error, so that a program which reads the table finds nothing but peripherals in it.
    for radio in radios {
        output::note(bmahs_gateway::text::plain(&radio.to_string()));
    }
}

fn scan_row_with_radio(mut device: Device) -> [String; 8] {
    let radio = show::or_dash(device.radio.take());
    let [address, rssi, name, recognised, id, services, says] = scan_row(device);
    [address, rssi, radio, name, recognised, id, services, says]
}

fn scan_row(device: Device) -> [String; 7] {
    let services: Vec<_> = device.service_uuids.iter().map(|uuid| show::uuid(uuid)).collect();
    let says = match device.encrypted {
        Some(key_status) => format!("encrypted, {key_status}"),
        None => show::meaning(None, device.decoded.as_ref()),
    };
    [
        device.identifier,
        show::or_dash(device.rssi),
        show::or_dash(device.given_name.or(device.name)),
        cell(&device.recognised.unwrap_or_default()),
        show::or_dash(device.id),
        services.join(", "),
        says,
    ]
}
