//! Runs the Bluetooth adapter's own `doctor`, and says what its answer means.

use bmahs_ble::ADAPTER_ID;
use bmahs_ble_workbench::blea::parsed;
use bmahs_device::Progress;
use bmahs_gateway::{
    config::Config,
    session::{CallArgs, CallTarget, Intent, Session},
};
use bmahs_protocol::{Fields, fields};
use serde::Deserialize;

use super::{Cause, Finding, Severity, Topic};
use crate::{
    ble::{reservation::IN_USE, stored::StoredProxies},
    config::{
        ble::{BleConfig, Radio},
        proxies::Adapters,
        without_secrets,
    },
};

/// The part of the adapter's answer that the report uses.
#[derive(Default, Deserialize)]
#[serde(default)]
struct AdapterDiagnosis {
    backend: String,
    devices_observed: u64,
    radios: Vec<parsed::Radio>,
}

/// Has the adapter listen for `seconds`, and reports what came of it.
pub async fn check(session: &Session, ble: &BleConfig, seconds: f64) -> Vec<Finding> {
    if ble.fixed.radio.kind == Radio::Off {
        return vec![Topic::Bluetooth.note(Cause::BluetoothOff, "It is turned off")];
    }
    if !session.policy.permits(ADAPTER_ID, "doctor") {
        return vec![Topic::Bluetooth.note(Cause::Hidden, "Your policy does not allow `ble__doctor`")];
    }
    let context = session.context(Progress::default());
    let args = fields! { "seconds": seconds, "full": true };
    let outcome = match session.resolve(ADAPTER_ID, &context).await {
        Ok(adapter) => {
            session
                .call(CallTarget::Resolved(&adapter), "doctor", CallArgs::Json(&args), Intent::Any, &context)
                .await
                .outcome
        }
        Err(failure) => Err(failure),
    };
    let result = match &outcome {
        Ok(result) => result.clone(),
        Err(failure) => failure.extra.get("result").and_then(|result| result.as_object().cloned()).unwrap_or_default(),
    };
    if let Some(findings) = report_radios(result) {
        return findings;
    }
    let finding = match outcome {
        Ok(result) => report_working(result),
        Err(failure) => {
            let cause = cause(&failure.message);
            // Most machines that have no Bluetooth need none.
            let is_wanted = matches!(&ble.fixed.adapter, Adapters::Only(named) if !named.is_empty())
                || !ble.live.peripherals.is_empty();
            let severity =
                if is_wanted || cause == Cause::BluetoothDenied { Severity::Problem } else { Severity::Note };
            Topic::Bluetooth.with_severity(severity, cause, failure.message)
        }
    };
    vec![finding]
}

/// Returns true if a gateway with these settings would use a proxy, or else what keeps that from being known.
pub fn uses_proxies(config: &Config, ble: &BleConfig) -> Result<bool, Finding> {
    let stored = match config.state() {
        Ok(folder) => StoredProxies::read(&folder),
        Err(_) => Ok(StoredProxies::default()),
    };
    match stored {
        Ok(stored) => Ok(ble.fixed.radio.kind == Radio::Auto && !stored.merged_with(&ble.live.proxies).is_empty()),
        Err(error) => Err(Topic::State.problem(Cause::StateUnusable, without_secrets(&error.to_string()))),
    }
}

/// Reports each radio in a result of the adapter's `doctor`. Returns `None` if there is only one adapter.
pub fn report_radios(result: Fields) -> Option<Vec<Finding>> {
    let diagnosis: AdapterDiagnosis = serde_json::from_value(result.into()).ok()?;
    if diagnosis.radios.len() < 2 && !diagnosis.radios.iter().any(is_proxy) {
        return None;
    }
    let mut findings: Vec<_> = diagnosis.radios.iter().map(report_radio).collect();
    if diagnosis.devices_observed > 0 {
        findings.push(Topic::Bluetooth.ok(format_args!("Peripherals heard: {}", diagnosis.devices_observed)));
    } else if diagnosis.radios.iter().any(|radio| radio.slots.is_some()) {
        findings.push(Topic::Bluetooth.note(Cause::NoPeripheral, "No radio hears a peripheral"));
    }
    Some(findings)
}

fn report_radio(radio: &parsed::Radio) -> Finding {
    match &radio.problem {
        None => Topic::Bluetooth.ok(radio),
        Some(problem) if problem.contains(IN_USE) => Topic::Bluetooth.note(Cause::ProxyInUse, radio),
        Some(_) if is_proxy(radio) => Topic::Bluetooth.problem(Cause::ProxyDown, radio),
        Some(problem) => Topic::Bluetooth.problem(cause(problem), radio),
    }
}

fn is_proxy(radio: &parsed::Radio) -> bool {
    radio.backend == "esphome"
}

/// Names each file in a folder of profiles that is passed over because of its name.
pub fn misnamed_profiles(config: &Config, ble: &BleConfig) -> Vec<Finding> {
    // Profiles that cannot be loaded stop the gateway, and are reported then.
    let Ok(profiles) = crate::ble::profiles(config, ble) else { return Vec::new() };
    profiles.misnamed.iter().map(|file| Topic::Settings.problem(Cause::FileNotRead, file)).collect()
}

fn report_working(result: Fields) -> Finding {
    let diagnosis: AdapterDiagnosis = serde_json::from_value(result.into()).unwrap_or_default();
    let works = format!("The adapter works, through {}", diagnosis.backend);
    match diagnosis.devices_observed {
        0 => Topic::Bluetooth.note(Cause::NoPeripheral, format_args!("{works}, but hears no peripheral")),
        count => Topic::Bluetooth.ok(format_args!("{works}. Peripherals heard: {count}")),
    }
}

/// Guesses the cause of a failure from its message, since the systems' errors reach us only as text.
fn cause(message: &str) -> Cause {
    let message = message.to_lowercase();
    let says = |words: &[&str]| words.iter().any(|word| message.contains(word));
    if says(&["permission", "denied", "rejected send message", "not allowed", "apparmor"]) {
        Cause::BluetoothDenied
    } else if says(&["no adapter"]) {
        Cause::NoAdapter
    } else if says(&["switched off"]) {
        Cause::AdapterOff
    } else {
        Cause::NoBluetoothService
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_by_the_bus_is_told_from_a_missing_service() {
        let of_service = |error| cause(&format!("the system's Bluetooth service does not answer ({error})"));
        assert_eq!(of_service("Rejected send message, 2 matched rules"), Cause::BluetoothDenied);
        assert_eq!(of_service("Failed to connect to socket: Permission denied"), Cause::BluetoothDenied);
        assert_eq!(of_service("The name org.bluez was not provided by any .service files"), Cause::NoBluetoothService);
    }
}
