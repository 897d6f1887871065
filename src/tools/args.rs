//! Binding the arguments of the fixed tools, with the repairs that models and clients need.

use std::borrow::Cow;

use bmahs_gateway::{batch::BatchStep, session::Session};
use bmahs_protocol::{Arg, Call, Failure, Fields, Kind, Operation, Repair, fold};
use serde_json::Value;

/// These arguments are lists of strings.
const STRING_LISTS: [&str; 3] = ["to", "devices", "kinds"];

/// Returns the arguments that name one call: of `bmahs_call`, `bmahs_read`, or a step of `bmahs_batch`.
pub(super) fn step_args() -> [Arg; 3] {
    [device_arg(), Arg::string("action", ""), Arg::new("args", Kind::Object, "").optional()]
}

/// The instructions say once what a `device` is, so that each tool need not.
pub(super) fn device_arg() -> Arg {
    Arg::string("device", "")
}

/// Reads a call that was bound to [`step_args`].
pub(super) fn read_step(call: &Call) -> Result<BatchStep, Failure> {
    Ok(BatchStep {
        device: call.get("device")?,
        action: call.get("action")?,
        args: call.optional("args")?.unwrap_or_default(),
    })
}

/// Binds `args` to a fixed tool's operation. If the operator allows repairs, it first makes those of this file.
pub(super) fn bind(
    operation: &Operation,
    args: &Fields,
    session: &Session,
    repairs: &mut Vec<Repair>,
) -> Result<Call, Failure> {
    if !session.config().arg_coerce {
        return operation.bind(args);
    }
    let mut args = Cow::Borrowed(args);
    unwrap_arg(&mut args, "device", wrapped_device, repairs);
    unwrap_arg(&mut args, "args", wrapped_object, repairs);
    remove_empty_texts(operation, &mut args, repairs);
    wrap_lone_names(operation, &mut args, repairs);
    operation.bind_with(&args, Some(repairs))
}

/// Replaces the argument `name` with what `inner_of` finds in it. Models put wrappers around a lone value.
fn unwrap_arg(
    args: &mut Cow<'_, Fields>,
    name: &str,
    inner_of: fn(&Value) -> Option<&Value>,
    repairs: &mut Vec<Repair>,
) {
    if let Some(inner) = args.get(name).and_then(inner_of).cloned() {
        let wrapper = args.to_mut().insert(name.into(), inner.clone()).unwrap_or_default();
        repairs.push(Repair { arg: name.into(), from: wrapper, to: inner, note: "unwrapped" });
    }
}

/// Returns the text in a value such as `["lamp"]` or `{"id": "lamp"}`.
fn wrapped_device(wrapper: &Value) -> Option<&Value> {
    let inner = match wrapper {
        Value::Array(items) if items.len() == 1 => &items[0],
        Value::Object(fields) if fields.len() == 1 => {
            ["id", "name", "device"].iter().find_map(|key| fields.get(*key))?
        }
        _ => return None,
    };
    inner.is_string().then_some(inner)
}

/// Returns the object in a value such as `[{"level": 5}]`.
fn wrapped_object(wrapper: &Value) -> Option<&Value> {
    match wrapper.as_array()?.as_slice() {
        [inner] if inner.is_object() => Some(inner),
        _ => None,
    }
}

/// Leaves out each optional argument that is an empty text. Clients that show a form send that for a field that was
/// left empty, and none of ours can be empty.
fn remove_empty_texts(operation: &Operation, args: &mut Cow<'_, Fields>, repairs: &mut Vec<Repair>) {
    let is_stop = args.get("action").and_then(Value::as_str).is_some_and(|action| fold(action) == "stop");
    for arg in &operation.args {
        // An empty `id` stays, since a stream that is stopped without one takes all the others with it.
        let must_stay = arg.required || (is_stop && arg.name == "id");
        if !must_stay && args.get(&arg.name).is_some_and(|given| given == "") {
            let from = args.to_mut().shift_remove(&arg.name).unwrap_or_default();
            repairs.push(Repair { arg: arg.name.clone(), from, to: Value::Null, note: "an empty text was left out" });
        }
    }
}

/// Makes a list of each lone name that was given where a list is declared.
fn wrap_lone_names(operation: &Operation, args: &mut Cow<'_, Fields>, repairs: &mut Vec<Repair>) {
    for name in STRING_LISTS {
        let is_declared = operation.args.iter().any(|arg| arg.name == name);
        // A text that begins with `[` is meant as JSON, which binding reads.
        if is_declared
            && let Some(Value::String(text)) = args.get(name)
            && !text.is_empty()
            && !text.starts_with('[')
        {
            let lone = Value::from(text.as_str());
            let list = Value::from([lone.clone()]);
            args.to_mut().insert(name.into(), list.clone());
            repairs.push(Repair { arg: name.into(), from: lone, to: list, note: "made a list" });
        }
    }
}
