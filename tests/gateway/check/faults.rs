//! Each fault is found, and nothing else is.

use super::{CALL, Device, finish, points, start};
use crate::support::*;

const EXCLUSIVE: bool = true;
const LAST_WINS: bool = false;

const NONE: &[&str] = &[];
const OCCUPY: &[&str] = &["--allow-occupy"];
const CONTROL: &[&str] = &[CALL];
const SCREEN: &[&str] = &["--allow-screen"];
const STREAMS: &[&str] = &["--allow-streams"];
const RESTART: &[&str] = &["--allow-screen", "--await=restart"];
const APPROVED: &str = "--allow-call=unlock:person=approves";
const REFUSED: &str = "--allow-call=unlock:person=refuses";
const IGNORED: &str = "--allow-call=unlock:person=absent";

/// The fault, the device, the flags, and what is reported. A "should" is marked with a question mark.
const FAULTS: &[(&str, bool, &[&str], &[&str])] = &[
    ("id with an underscore", LAST_WINS, NONE, &["D1 id"]),
    ("another id in info", LAST_WINS, NONE, &["D1 same-identity"]),
    ("service of another type", LAST_WINS, NONE, &["D1 type"]),
    ("name is the model", LAST_WINS, NONE, &["D1 names"]),
    ("no model", LAST_WINS, NONE, &["D1 model?"]),
    ("another id after restart", EXCLUSIVE, RESTART, &["D1 keeps-id"]),
    ("streams outlive exit", EXCLUSIVE, RESTART, &["D6 ends-streams"]),
    ("no hello", LAST_WINS, NONE, &["D8 first-line"]),
    ("hello has an id", LAST_WINS, NONE, &["D8 first-line"]),
    ("hello lacks control", LAST_WINS, NONE, &["D8 hello-fields"]),
    ("undeclared events", LAST_WINS, NONE, &["D8 declares-events?"]),
    ("no result text", LAST_WINS, NONE, &["D8 operations"]),
    ("float argument", LAST_WINS, NONE, &["D8 arguments"]),
    ("garbage is invalid-request", LAST_WINS, NONE, &["D9 not-json"]),
    ("any jsonrpc", LAST_WINS, NONE, &["D9 bad-envelope"]),
    ("runs without id", LAST_WINS, NONE, &["D9 needs-id?"]),
    ("string ids are lost", LAST_WINS, NONE, &["D9 labels"]),
    ("last request only", LAST_WINS, NONE, &["D9 pipelining"]),
    ("queries need an agent", LAST_WINS, NONE, &["D10 common-answered"]),
    ("info lacks summary", LAST_WINS, NONE, &["D10 common-fields"]),
    ("query takes over", LAST_WINS, NONE, &["D10 leaves-holder"]),
    ("unknown is fine", LAST_WINS, NONE, &["D11 unknown-method"]),
    ("action replaces method", LAST_WINS, NONE, &["D11 undeclared-argument"]),
    ("listed but unknown", LAST_WINS, NONE, &["D11 works"]),
    ("wrong return type", LAST_WINS, NONE, &["D11 returns?"]),
    ("no upper bound", EXCLUSIVE, CONTROL, &["D11 validates"]),
    ("no retryable", LAST_WINS, NONE, &["D12 error-fields"]),
    ("wrong error number", LAST_WINS, NONE, &["D12 error-number"]),
    ("all is retryable", LAST_WINS, NONE, &["D12 retryable"]),
    ("stack trace", LAST_WINS, NONE, &["D12 no-internals"]),
    ("no notes", LAST_WINS, NONE, &["D13 security"]),
    ("two modes", LAST_WINS, NONE, &["D13 same-mode"]),
    ("deny is ignored", LAST_WINS, &["--allow-call=exec"], &["D13 enforces-deny"]),
    ("no constraint", LAST_WINS, NONE, &["D14 constraint?"]),
    ("two constraints", LAST_WINS, NONE, &["D14 same-constraint?"]),
    ("old state", LAST_WINS, NONE, &["D15 state-words"]),
    ("never busy", EXCLUSIVE, OCCUPY, &["D15 busy"]),
    ("holder outlives restart", EXCLUSIVE, RESTART, &["D15 forgets-holder"]),
    ("last-wins is occupied", LAST_WINS, CONTROL, &["D16 obeys-all"]),
    ("holder is not set", LAST_WINS, CONTROL, &["D15 holder", "D16 sets-holder"]),
    ("last-wins token", LAST_WINS, CONTROL, &["D16 no-token"]),
    ("short token", EXCLUSIVE, OCCUPY, &["D17 token-length?"]),
    ("any ttl", EXCLUSIVE, OCCUPY, &["D17 ttl"]),
    ("renewal changes token", EXCLUSIVE, OCCUPY, &["D17 renews"]),
    ("any token", EXCLUSIVE, OCCUPY, &["D17 needs-token"]),
    ("unbound token", EXCLUSIVE, CONTROL, &["D17 token-is-bound"]),
    ("takeover", EXCLUSIVE, OCCUPY, &["D17 no-takeover"]),
    ("rival is unauthorized", EXCLUSIVE, CONTROL, &["D17 says-occupied?"]),
    ("released token works", EXCLUSIVE, CONTROL, &["D17 token-dies"]),
    ("no first control", EXCLUSIVE, CONTROL, &["D17 first-control"]),
    ("no echo", EXCLUSIVE, CONTROL, &["D17 echoes-token?"]),
    ("control does not renew", EXCLUSIVE, &[CALL, "--slow"], &["D17 control-renews"]),
    ("lease never ends", EXCLUSIVE, &["--allow-occupy", "--slow"], &["D17 expires"]),
    ("one connection", LAST_WINS, NONE, &["D18 two-connections"]),
    ("disconnect releases", LAST_WINS, CONTROL, &["D18 survives-disconnect"]),
    ("who shows the token", EXCLUSIVE, OCCUPY, &["D19 tokens"]),
    ("who shows the address", LAST_WINS, STREAMS, &["D19 stream-addresses"]),
    ("confirm timeout too long", LAST_WINS, NONE, &["D20 confirm-declared"]),
    ("asks nobody", LAST_WINS, &[APPROVED], &["D20 waits"]),
    ("denials are swapped", EXCLUSIVE, &[REFUSED, IGNORED], &["D20 refusal", "D20 timeout"]),
    ("any viewer", EXCLUSIVE, SCREEN, &["D21 wrong-token"]),
    ("not jpeg", EXCLUSIVE, SCREEN, &["D21 frames"]),
    ("wrong frame size", EXCLUSIVE, SCREEN, &["D21 true-size"]),
    ("picture in json", EXCLUSIVE, SCREEN, &["D21 no-picture-in-json"]),
    ("two screens", EXCLUSIVE, SCREEN, &["D21 one-stream"]),
    ("ui.stop does nothing", EXCLUSIVE, SCREEN, &["D21 ends-on-stop"]),
    ("screen outlives release", EXCLUSIVE, SCREEN, &["D21 ends-on-release"]),
    ("screen outlives expiry", EXCLUSIVE, &["--allow-screen", "--slow"], &["D21 ends-on-expiry"]),
    ("wrong access", LAST_WINS, NONE, &["D22 endpoints"]),
    ("no endian", LAST_WINS, STREAMS, &["D22 opens"]),
    ("media handshake", LAST_WINS, STREAMS, &["D22 connects"]),
    ("address never times out", LAST_WINS, &["--allow-streams", "--slow"], &["D22 void-if-unused"]),
    ("join pulls nothing", LAST_WINS, STREAMS, &["D22 joins"]),
    ("joins as its caller", LAST_WINS, STREAMS, &["D22 joins-as-itself"]),
    ("join outlives stop", EXCLUSIVE, STREAMS, &["D23 stops-joined"]),
    ("stream.stop does nothing", LAST_WINS, STREAMS, &["D22 void-after-stop", "D23 stops"]),
    ("disconnect ends media", LAST_WINS, STREAMS, &["D23 outlives-control"]),
    ("release ends media", EXCLUSIVE, STREAMS, &["D23 release"]),
    ("no session limit", LAST_WINS, STREAMS, &["D23 session-limit"]),
    ("preempts anyway", LAST_WINS, STREAMS, &["D23 session-limit"]),
    ("public address", LAST_WINS, NONE, &["D24 lan-address?"]),
];

/// Runs of a sound device, and the rules that each must observe in full.
const SOUND: &[(&str, bool, &[&str], &[usize])] = &[
    ("", EXCLUSIVE, &[CALL, "--slow"], &[8, 9, 10, 12, 14, 17, 18]),
    ("", EXCLUSIVE, &["--allow-screen", "--slow"], &[21]),
    ("", EXCLUSIVE, &[CALL, "--allow-screen", "--allow-streams", APPROVED, "--await=restart"], &[1, 11, 15, 23]),
    ("", LAST_WINS, &[CALL, "--allow-streams", "--slow"], &[16, 18, 22, 23]),
    ("joins", EXCLUSIVE, &[CALL, "--allow-streams"], &[23]),
    ("join is kept out", LAST_WINS, STREAMS, &[]),
    ("is full", LAST_WINS, &[CALL, "--allow-streams"], &[23]),
    ("", EXCLUSIVE, &[APPROVED, REFUSED, IGNORED, "--allow-call=exec"], &[20]),
];

/// One test, so that all the waits overlap.
#[test]
fn every_fault_is_reported_and_no_other() {
    let faults = FAULTS.iter().map(|(fault, mode, flags, broken)| (*fault, *mode, *flags, *broken, &[][..]));
    let sound = SOUND.iter().map(|(fault, mode, flags, passed)| (*fault, *mode, *flags, NONE, *passed));
    let judge = |(fault, is_exclusive, flags, broken, passed): (_, _, &[&str], &[&str], &[usize])| {
        let device = Device::start(is_exclusive, fault);
        let (code, report) = finish(&device, start(&device, flags));
        let warnings = points(&report, "warn").into_iter().map(|point| point + "?");
        let found: Vec<_> = points(&report, "fail").into_iter().chain(warnings).collect();
        let is_failure = broken.iter().any(|point| !point.ends_with('?'));
        let unpassed: Vec<_> = passed.iter().filter(|rule| super::verdict(&report, **rule) != "pass").collect();
        let is_free = !is_exclusive || device.state().holder.is_none();
        let is_right = found == broken && code == i32::from(is_failure) && unpassed.is_empty() && is_free;
        let shown = report["rules"].as_array().unwrap().iter().enumerate().flat_map(|(index, rule)| {
            let is_wanted = unpassed.contains(&&(index + 1));
            let is_shown = move |point: &&Value| is_wanted || point["verdict"] == "fail" || point["verdict"] == "warn";
            rule["points"].as_array().unwrap().iter().filter(is_shown).map(|point| point["reasons"].to_string())
        });
        let shown: String = shown.collect();
        (!is_right).then(|| format!("{fault:?} {flags:?}: exit {code}, free {is_free}, {found:?} {unpassed:?} {shown}"))
    };
    let wrong: Vec<_> = std::thread::scope(|scope| {
        let start_one = |case| {
            // Dozens of programs that start at the same instant would hold up each other's first replies.
            std::thread::sleep(std::time::Duration::from_millis(30));
            scope.spawn(move || judge(case))
        };
        let running: Vec<_> = sound.chain(faults.rev()).map(start_one).collect();
        running.into_iter().filter_map(|case| case.join().unwrap()).collect()
    });
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}
