//! Messages that are right, which the report shows beside a fault. Each is also in the manual, where a test replays it.

use serde_json::json;

use crate::point::Point;

const HELLO: &str = r#"{"jsonrpc":"2.0","method":"hello","params":{
  "protocol":"bmahs/1.2","id":"my-lamp","type":"light","service":"light/1","model":"L1",
  "name":"My lamp","summary":"A dimmable lamp on a desk.","constraint":"Call any method directly.",
  "control":"tcp://192.168.1.20:9527","state":"online","event":"online","busy":false,"occupancy":"last-wins",
  "security":{"scope":"lan","auth":"none","occupancy":"last-wins","allow":["local-control"],"deny":["exec"],"notes":"It only gives light."},
  "capabilities":["brightness","status","describe","info","who"],"notifications":["event"],
  "operations":[
    {"name":"brightness","description":"Sets the brightness.","result":"The new level.",
     "args":[{"name":"level","type":"int","required":true,"min":0,"max":100,"description":"0 is off."}],
     "returns":[{"name":"level","type":"int","description":"The brightness."}]},
    {"name":"status","description":"Reads the brightness.","result":"The level.","read_only":true,"args":[],
     "returns":[{"name":"level","type":"int","unit":"%","description":"The brightness."}]},
    {"name":"describe","description":"Describes the lamp.","result":"The hello.","args":[],"returns":[]},
    {"name":"info","description":"Tells what it is.","result":"Its identity.","args":[],"returns":[]},
    {"name":"who","description":"Tells who used it last.","result":"Its holder.","args":[],"returns":[]}]}}"#;
const RESULT: &str = r#"{"jsonrpc":"2.0","id":1,"result":{"level":40}}"#;
const WHO: &str = r#"{"jsonrpc":"2.0","id":2,"result":{"id":"my-lamp","type":"light","service":"light/1","name":"My lamp",
  "summary":"A dimmable lamp on a desk.","state":"online","busy":false,"occupancy":"last-wins","streams":[],"holder":"hub"}}"#;
const BAD_ARG: &str = r#"{"jsonrpc":"2.0","id":3,"error":{"code":-32602,"message":"The level must be 0 to 100.","data":{"bmahs_code":"bad-arg","retryable":false}}}"#;
const PARSE_ERROR: &str = r#"{"jsonrpc":"2.0","id":null,"error":{"code":-32700,"message":"The line is not JSON.","data":{"bmahs_code":"parse-error","retryable":false}}}"#;
const ANNOUNCE: &str = r#"{"version":1,"protocol":"bmahs/1.2","kind":"announce","timestamp":1800000000,"id":"my-lamp","type":"light","service":"light/1",
  "model":"L1","name":"My lamp","summary":"A dimmable lamp on a desk.","ip":"192.168.1.20","port":9527,
  "control":"tcp://192.168.1.20:9527","capabilities":["brightness","status","describe","info","who"],
  "security":{"scope":"lan","auth":"none","occupancy":"last-wins"},"state":"online","event":"online","busy":false,"occupancy":"last-wins"}"#;
const GOODBYE: &str = r#"{"version":1,"protocol":"bmahs/1.2","kind":"goodbye","timestamp":1800000000,"id":"my-lamp","state":"offline","event":"offline"}"#;
const OCCUPY: &str = r#"{"jsonrpc":"2.0","id":4,"result":{"state":"online","event":"occupy","busy":true,"holder":"hub","until":1800000060,"lease_security":60,
  "token":"3f9a1c77d02be846"}}"#;
const OCCUPIED: &str = r#"{"jsonrpc":"2.0","id":5,"error":{"code":-32001,"message":"Another agent holds the device.",
  "data":{"bmahs_code":"occupied","retryable":true,"holder":"hub","until":1800000060}}}"#;
const RELEASE: &str = r#"{"jsonrpc":"2.0","id":6,"result":{"state":"online","event":"release","busy":false}}"#;

/// Returns a message of version 1.2 that meets the point, on one line. Some points are about no message's form.
pub fn for_point(point: &Point) -> Option<String> {
    let message = match (point.rule, point.name) {
        (9, "NOT_JSON") => PARSE_ERROR,
        (9, "BAD_ENVELOPE") => {
            return Some(other_error(-32600, "invalid-request", "A request is one JSON-RPC object."));
        }
        (11, "UNKNOWN_METHOD") => return Some(other_error(-32601, "unknown-action", "There is no such method.")),
        (9, _) | (11, "WORKS" | "RETURNS") | (16, "OBEYS_ALL" | "NO_TOKEN") => RESULT,
        (12, "RETRYABLE") => OCCUPIED,
        (11, "VALIDATES" | "UNDECLARED_ARGUMENT")
        | (12, "ERROR_FIELDS" | "ERROR_NUMBER" | "KNOWN_CODE" | "NO_INTERNALS") => BAD_ARG,
        (2, _) | (4, "ANSWERS") | (13, "ANNOUNCED_SECURITY") => ANNOUNCE,
        (6, "GOODBYES") => GOODBYE,
        (1 | 8 | 14, _) | (10, "COMMON_LISTED" | "SAME_OPERATIONS") => HELLO,
        (13, "SECURITY" | "TAGS") => HELLO,
        (10, "COMMON_ANSWERED" | "WHO_IS_BRIEF") | (15, "HOLDER" | "STATE_WORDS") | (16, "SETS_HOLDER") => WHO,
        (17, "OCCUPIES" | "TOKEN_LENGTH" | "TTL" | "RENEWS") => OCCUPY,
        (17, "NO_TAKEOVER" | "SAYS_OCCUPIED") => OCCUPIED,
        (17, "RELEASES") => RELEASE,
        _ => return None,
    };
    Some(on_one_line(message))
}

fn other_error(code: i64, bmahs_code: &str, message: &str) -> String {
    let error = json!({ "code": code, "message": message, "data": { "bmahs_code": bmahs_code, "retryable": false } });
    json!({ "jsonrpc": "2.0", "id": 3, "error": error }).to_string()
}

fn on_one_line(message: &str) -> String {
    message.lines().map(str::trim_start).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rules;

    #[test]
    fn each_example_is_in_the_manual() {
        let manual = on_one_line(include_str!("../../../docs/device-protocol.md"));
        for message in [HELLO, RESULT, WHO, BAD_ARG, PARSE_ERROR, ANNOUNCE, GOODBYE, OCCUPY, OCCUPIED, RELEASE] {
            assert!(manual.contains(&on_one_line(message)), "{message}");
        }
    }

    #[test]
    fn each_point_about_the_hello_announces_or_the_envelope_has_one() {
        for point in rules::points().filter(|point| [1, 2, 8, 9].contains(&point.rule)) {
            assert!(for_point(point).is_some_and(|example| !example.contains('\n')), "{}", point.name);
        }
    }
}
