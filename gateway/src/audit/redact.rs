//! Keeping secrets, PINs and raw payloads out of the trail.

use bmahs_protocol::{
    Failure, Fields,
    secrets::{HIDDEN, Secrets, is_code_name},
};
use serde_json::{
    Value,
    value::{RawValue, to_raw_value},
};

use super::{OK, SENT};
use crate::{PeripheralIds, text::cut};

/// Longer arguments are recorded as the start of their JSON text.
const MAX_ARGS_BYTES: usize = 4096;

/// Hides the raw bytes that a call gives to the adapter or to a peripheral. A number or a flag is no such payload.
pub(super) fn hide_payloads(peripheral_ids: &dyn PeripheralIds, device: &str, args: &mut Fields) {
    if !peripheral_ids.is_adapter(device) && !peripheral_ids.is_peripheral(device) {
        return;
    }
    for (name, value) in args {
        if peripheral_ids.is_payload(name) && !value.is_number() && !value.is_boolean() {
            *value = HIDDEN.into();
        }
    }
}

/// Returns the arguments as they are recorded. `secrets` learns those that it finds among them.
pub(super) fn recorded_args(mut args: Fields, secrets: &mut Secrets) -> Box<RawValue> {
    hide_secrets_and_pins(&mut args, secrets);
    let json = to_raw_value(&args).expect("JSON values serialise");
    if json.get().len() <= MAX_ARGS_BYTES {
        return json;
    }
    to_raw_value(&cut(json.get(), MAX_ARGS_BYTES)).expect("a text serialises")
}

/// Returns a failure's code as it is recorded. A device's own could be a secret, or one of the trail's own words.
pub(super) fn recorded_code(failure: &Failure, secrets: &Secrets) -> String {
    let mut code = match failure.code.name() {
        OK | SENT => "device-error".to_owned(),
        code => code.to_owned(),
    };
    secrets.hide_in_text(&mut code);
    code
}

/// Returns a call's arguments without anything that the trail would leave out.
pub(crate) fn without_secrets(
    peripheral_ids: &dyn PeripheralIds,
    device: &str,
    mut args: Fields,
    mut secrets: Secrets,
) -> Fields {
    hide_payloads(peripheral_ids, device, &mut args);
    hide_secrets_and_pins(&mut args, &mut secrets);
    args
}

fn hide_secrets_and_pins(args: &mut Fields, secrets: &mut Secrets) {
    secrets.hide(args);
    for (name, value) in args {
        hide_pins(name, value);
    }
}

/// Hides more than is hidden in a result, where `code` is a status. A caller who sends a code is opening something,
/// and the arguments of a refused call may have any shape.
pub(crate) fn hide_pins(name: &str, value: &mut Value) {
    if is_code_name(name) && !value.is_boolean() && !value.is_null() {
        *value = HIDDEN.into();
        return;
    }
    match value {
        Value::Object(fields) => {
            for (inner_name, inner_value) in fields {
                hide_pins(inner_name, inner_value);
            }
        }
        Value::Array(items) => {
            for item in items {
                hide_pins(name, item);
            }
        }
        _ => {}
    }
}
