//! What the scripted device says of itself.

use super::device::Device;
use crate::support::{Value, json};

/// `place` is `hello` or the method that asks.
pub fn of(device: &Device, place: &str, restarts: usize) -> Value {
    let mode = if device.is_exclusive { "exclusive" } else { "last-wins" };
    let mut shown = json!({
        "id": "gadget", "type": "gadget", "service": "gadget/1", "name": "Test gadget", "state": "online",
        "summary": "It exists only in a test.", "model": "G-1", "occupancy": mode,
    });
    if matches!(place, "hello" | "describe") {
        let operations = operations(device);
        let names = operations.iter().map(|operation| operation["name"].clone());
        let capabilities: Vec<_> = names.chain(device.is_exclusive.then(|| "ui".into())).collect();
        let more = json!({
            "protocol": "bmahs/1.2", "control": format!("tcp://{}", device.address), "event": "online",
            "constraint": "Use it as you like.", "capabilities": capabilities, "operations": operations,
            "width": 16, "height": 8,
            "security": {
                "scope": "lan", "auth": "none", "occupancy": mode, "notes": "It does nothing.",
                "allow": ["local-ui-stream"], "deny": ["exec"], "confirm": ["unlock"], "confirm_timeout": 5,
            },
            "endpoints": [{
                "id": "mic", "description": "Silence.", "dir": "output", "access": "provide", "kind": "audio",
                "media": ["audio/L16"], "preempt": !device.has("is full") && !device.has("preempts anyway"),
            }],
        });
        shown.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        if device.is_sink() {
            shown["endpoints"][0]["dir"] = "input".into();
            shown["endpoints"][0]["access"] = "consume".into();
        }
    }
    let changes = [
        ("id with an underscore", "/id", json!("my_gadget"), true),
        ("another id in info", "/id", json!("other"), place == "info"),
        ("another id after restart", "/id", json!("other"), restarts > 0),
        ("service of another type", "/service", json!("lamp/1"), true),
        ("name is the model", "/name", json!("G-1"), true),
        ("no model", "/model", Value::Null, true),
        ("hello lacks control", "/control", Value::Null, true),
        ("float argument", "/operations/1/returns/0/type", json!("float"), true),
        ("no result text", "/operations/0/result", Value::Null, true),
        ("info lacks summary", "/summary", Value::Null, place == "info"),
        ("no notes", "/security/notes", Value::Null, true),
        ("two modes", "/occupancy", json!("exclusive"), place == "who"),
        ("no constraint", "/constraint", Value::Null, true),
        ("two constraints", "/constraint", json!("Never use it."), place == "describe"),
        ("old state", "/state", json!("registered"), true),
        ("confirm timeout too long", "/security/confirm_timeout", json!(999), true),
        ("wrong access", "/endpoints/0/access", json!("consume"), true),
        // Never dialled.
        ("public address", "/control", json!("tcp://203.0.113.7:9527"), true),
        ("stack trace", "/name", json!("\u{1b}]0;owned\u{7}\nD1 pass"), true),
    ];
    for (fault, pointer, value, applies) in changes {
        if applies
            && device.has(fault)
            && let Some(field) = shown.pointer_mut(pointer)
        {
            *field = value;
        }
    }
    shown
}

pub fn operations(device: &Device) -> Vec<Value> {
    let arg =
        |name: &str, kind: &str| json!({ "name": name, "type": kind, "required": true, "description": "A value." });
    let operation = |name: &str, args: &[Value]| {
        let returns = [json!({ "name": "level", "type": "int", "description": "The level." })];
        json!({ "name": name, "description": "Does that.", "result": "It is done.", "args": args, "returns": returns })
    };
    let mut level = arg("level", "int");
    level["min"] = 0.into();
    level["max"] = 100.into();
    let mut operations = vec![operation("set", &[level]), operation("status", &[])];
    operations[1]["read_only"] = true.into();
    operations.push(operation("unlock", &[arg("person", "string")]));
    let mut plain = vec!["exec", "describe", "info", "who", "stream.stop"];
    if device.is_exclusive {
        plain.extend(["occupy", "release", "ui.start", "ui.stop"]);
    }
    if device.is_sink() {
        plain.extend(["stream.accept", "stream.join"]);
    } else {
        plain.push("stream.start");
    }
    operations.extend(plain.into_iter().map(|name| operation(name, &[])));
    operations
}
