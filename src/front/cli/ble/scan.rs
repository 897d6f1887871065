//! `ble doctor` and `ble scan`.

use std::{collections::BTreeMap, time::Duration};

use bmahs_ble_workbench::{blea, problem::Problem};
use bmahs_protocol::{Fields, fields};
use serde_json::Value;
use tokio::time::{Instant, sleep};

use super::{
    flags::Filters,
    front::{Adapter, Format, Front},
    show::{self, cell, items},
};
use crate::front::cli::{Exit, output};

/// The longest that the operation waits.
const LONGEST: Duration = Duration::from_secs(50);
/// How often the adapter is asked what it has heard: when that is printed as it comes, and when not. It forgets a
/// silent peripheral after 30 s.
const STEPS: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(20)];
/// So many peripherals fit in one result from a shared gateway.
const PAGE: usize = 32;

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
                let span = Duration::try_from_secs_f64(timeout)
                    .map_err(|_| Problem::config("--timeout must be 0 or more."))?;
                let args = fields! { "name_contains": name_contains, "service": service, "limit": PAGE, "full": true };
                let format = front.format;
                front.work(async |adapter| scan(adapter, args, span, format).await, show_scan).await
            }
        }
    }
}

async fn scan(adapter: &Adapter<'_>, mut args: Fields, span: Duration, format: Format) -> Value {
    let (began, step) = (Instant::now(), STEPS[usize::from(format != Format::Lines)]);
    let (mut heard, mut listened) = (BTreeMap::new(), span.min(step));
    loop {
        args.insert("seconds".into(), listened.min(LONGEST).as_secs_f64().into());
        let mut result = adapter.call("scan", args.clone()).await;
        if result["ok"] != true {
            return result;
        }
        let mut is_read = true;
        for device in items(&result["devices"]) {
            if heard.insert(cell(&device["identifier"]), device.clone()).is_none() {
                is_read &= format.event("device", device);
            }
        }
        let last = items(&result["devices"]).last().filter(|_| result["left_out"] != 0);
        args.insert("after".into(), last.map(|device| device["identifier"].clone()).into());
        if last.is_some() {
            continue;
        }
        if listened == span || !is_read {
            result.as_object_mut().map(|result| result.shift_remove("left_out"));
            result["count"] = heard.len().into();
            result["devices"] = heard.into_values().collect();
            result["duration_ms"] = blea::millis(began.elapsed()).into();
            return result;
        }
        listened = span.min(listened + step);
        if listened > LONGEST {
            adapter.context.cancel.run_until_cancelled(sleep(listened.saturating_sub(began.elapsed()))).await;
        }
    }
}

fn show_doctor(result: &Value) {
    let adapter = if result["adapter_available"] == true { "available" } else { "not available" };
    show::line(format!("Platform: {}, through {}", cell(&result["platform"]), cell(&result["backend"])));
    show::line(format!("Adapter: {adapter}"));
    show::line(format!("Peripherals heard: {}", result["devices_observed"]));
}

pub fn show_scan(result: &Value) {
    let mut devices: Vec<_> = items(&result["devices"]).iter().collect();
    if devices.is_empty() {
        return output::note("No peripheral was heard.");
    }
    devices.sort_by_key(|device| std::cmp::Reverse(device["rssi"].as_i64()));
    let row = |device: &Value| {
        let [address, rssi, name, known, id] =
            ["identifier", "rssi", "name", "recognised", "id"].map(|key| cell(&device[key]));
        let services: Vec<_> = items(&device["service_uuids"]).iter().map(show::uuid).collect();
        let says = match device["encrypted"].as_str() {
            Some(standing) => format!("encrypted, {standing}"),
            None => show::meaning(device, ""),
        };
        [address, rssi, name, known, id, services.join(", "), says]
    };
    output::table(
        ["ADDRESS", "RSSI", "NAME", "RECOGNISED AS", "DEVICE", "SERVICES", "SAYS"],
        devices.into_iter().map(row),
    );
}
