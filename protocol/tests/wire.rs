//! Messages in every dialect, as real devices write them.

use std::{net::SocketAddr, time::Duration};

use bmahs_protocol::*;
use serde_json::{Value, json};

fn fan(dialect: Dialect) -> Hello {
    let rpm = Arg::int("rpm", "The speed.").range(0..=1200).unit("rpm");
    let speed = Operation::new("speed", "Sets the speed.").arg(rpm).result("Done.").any_of(["rpm"]).read_only();
    let mut hello =
        Hello::new("fan-1", "fan", "阁楼风扇", "Moves air.").exclusive().dialect(dialect).operations([speed]);
    hello.identity.capabilities = vec!["speed".into(), "who".into()];
    hello.constraint("Occupy first.")
}

fn control() -> SocketAddr {
    "10.0.0.7:9527".parse().unwrap()
}

fn hello(message: Value) -> Result<Hello, Malformed> {
    Hello::parse(message.to_string().as_bytes())
}

fn announce(changes: Value) -> Option<Announce> {
    let mut message = json!({ "version": 1, "protocol": "bmahs/1.2", "kind": "announce", "id": "a" });
    message.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    match Datagram::parse(message.to_string().as_bytes())? {
        Datagram::Announce(announce) => Some(*announce),
        _ => None,
    }
}

#[test]
fn every_dialect_reads_what_it_writes() {
    for dialect in Dialect::ALL {
        let fan = fan(dialect);
        assert_eq!(Hello::parse(fan.to_line(Fields::new()).as_bytes()).as_ref(), Ok(&fan));
        let Some(Datagram::Announce(heard)) = Datagram::parse(&fan.to_announce(Transition::Online, control(), None, 1))
        else {
            panic!("{dialect:?}")
        };
        assert_eq!((&heard.identity, heard.control), (&fan.identity, Some(control().into())));
        let txt = fan.to_txt(Transition::Online, None, None);
        assert_eq!(Announce::from_txt(txt.iter().map(|(key, text)| (*key, &**text))).unwrap().identity, fan.identity);
        let goodbye = Goodbye { id: fan.id().clone(), ip: Some(control().ip()), port: Some(9527) };
        assert_eq!(Datagram::parse(&fan.to_goodbye(control(), 1)), Some(Datagram::Goodbye(goodbye)));
    }
}

#[test]
fn the_envelope_comes_from_the_shape_and_not_the_label() {
    let old = hello(json!({ "action": "hello", "proto": "bmahs/1.2", "id": "a", "ops": [{ "name": "x", "desc": "X.", "args": ["n"] }] })).unwrap();
    assert_eq!((old.dialect, old.is_exclusive(), &*old.operations[0].description), (Dialect::Legacy, true, "X."));
    assert_eq!((old.operations[0].args[0].kind, old.operations[0].args[0].required), (Kind::Untyped, false));
    let params = json!({ "protocol": "bmahs/1.9", "id": "a", "occupancy": "last-wins", "hint": "Go.", "holder": null });
    let new = hello(json!({ "jsonrpc": "2.0", "method": "hello", "params": params })).unwrap();
    assert_eq!(
        (new.dialect, new.is_exclusive(), &*new.constraint, new.status.holder),
        (Dialect::V1_2, false, "Go.", None)
    );
    assert!(hello(json!({ "jsonrpc": "2.0", "id": 1, "method": "hello", "params": params })).is_err());
}

#[test]
fn datagrams_of_other_kinds_and_versions_are_dropped() {
    for foreign in [
        json!({ "version": 2 }),
        json!({ "protocol": "bmahs/2.0" }),
        json!({ "protocol": "ssdp" }),
        json!({ "kind": "x" }),
        json!({ "id": 7 }),
    ] {
        assert_eq!(announce(foreign.clone()), None, "{foreign}");
    }
    let lifetime = |hb: Value| announce(json!({ "hb": hb, "new_field": [] })).unwrap().lifetime();
    assert_eq!(
        [json!(null), json!(-1), json!(10.5), json!(1e300)].map(lifetime),
        [60, 60, 126, 1800].map(Duration::from_secs)
    );
    assert_eq!(announce(json!({ "ip": "10.0.0.7", "port": 9527 })).unwrap().control, Some(control().into()));
    assert!(announce(json!({ "state": "managed" })).unwrap().status.busy);
    assert!(Announce::from_txt([("id", "a"), ("protocol", ""), ("hb", "5.0")]).is_some());
}

#[test]
fn a_query_wants_by_type() {
    let wants = |want: &str| Query { sender: "q".into(), want: want.into() }.wants("fan");
    assert_eq!(["", "*", "BMAHS", "scale, FAN ", "fans", "light"].map(wants), [true, true, true, true, false, false]);
}

#[test]
fn a_wordy_device_still_fits_a_datagram_and_a_txt_record() {
    let mut wordy = fan(Dialect::V1_2);
    wordy.identity.capabilities.splice(0..0, (0..400).map(|n| format!("operation_{n}")));
    wordy.identity.summary = "长".repeat(900);
    wordy.status.holder = Some("\"".repeat(5000));
    let datagram = wordy.to_announce(Transition::Occupy, control(), None, 1);
    let Some(Datagram::Announce(heard)) = Datagram::parse(&datagram) else { panic!() };
    assert!(datagram.len() <= MAX_DATAGRAM && heard.identity.capabilities.contains(&"who".into()));
    assert!(wordy.to_txt(Transition::Occupy, None, None).iter().all(|(key, text)| key.len() + 1 + text.len() <= 255));
}

#[test]
fn no_text_is_too_awkward_for_an_announce_or_a_goodbye() {
    for (text, capabilities) in [("\u{1}", 0), ("\"", 400), ("长", 1)] {
        let text = text.repeat(2000);
        let mut odd = Hello::new(&"i".repeat(63), &text, &text, &text);
        odd.identity.capabilities = vec!["who".into(); capabilities];
        odd.security.scope = text.clone();
        odd.security.auth = text.clone();
        odd.status.state = text.clone();
        odd.status.holder = Some(text);
        let control = "[fd11:2222:3333:4444:5555:6666:7777:8888]:65535".parse().unwrap();
        let announce = odd.to_announce(Transition::Occupy, control, None, 1);
        let goodbye = odd.to_goodbye(control, 1);
        assert!(announce.len() <= MAX_DATAGRAM && goodbye.len() <= MAX_DATAGRAM);
        let Some(Datagram::Announce(heard)) = Datagram::parse(&announce) else { panic!() };
        assert_eq!((&heard.identity.id, heard.control), (odd.id(), Some(control.into())));
    }
}

#[test]
fn a_boundary_too_long_to_search_is_refused_rather_than_cut() {
    for key in ["deny", "confirm"] {
        let with = |count| hello(json!({ "action": "hello", "id": "a", "security": { key: vec!["x"; count] } }));
        assert!(with(1024).is_ok() && with(1025).unwrap_err().0.contains("the limit is 1024"));
    }
}

#[test]
fn a_conversation_crosses_both_envelopes() {
    let call = fan(Dialect::V1_2).operations[0].bind(&fields! { "rpm": 9 }).unwrap();
    let token = Token::new("t0ken");
    let outcomes = [Ok(fields! { "rpm": 9 }), Err(Failure::new(Code::Occupied, "Held.").with("holder", "b"))];
    for (envelope, to) in [(Envelope::Flat, ReplyTo::Action("speed".into())), (Envelope::JsonRpc, ReplyTo::Id(31))] {
        let (id, request) = Request::parse(envelope, &call.to_line(envelope, 31, "hub", Some(&token)).unwrap());
        let request = request.unwrap();
        assert_eq!((&*request.action, request.agent.as_deref(), &request.args), ("speed", Some("hub"), call.args()));
        for outcome in outcomes.clone() {
            let reply = Reply { outcome, token: request.token.clone() };
            let Ok(Incoming::Reply(heard_to, heard)) = Incoming::parse(envelope, reply.clone().to_line(&id).as_bytes())
            else {
                panic!()
            };
            assert_eq!((&heard_to, heard), (&to, Ok(reply)));
        }
    }
}

#[test]
fn an_error_is_classified_by_its_name_and_then_its_number() {
    let code = |error: Value| match Incoming::parse(
        Envelope::JsonRpc,
        json!({ "id": 1, "error": error, "result": {} }).to_string().as_bytes(),
    ) {
        Ok(Incoming::Reply(_, Ok(Reply { outcome: Err(failure), .. }))) => failure.code.to_string(),
        other => panic!("{other:?}"),
    };
    assert_eq!(code(json!({ "code": -32006, "data": { "bmahs_code": "bad-arg" } })), "bad-arg");
    assert_eq!(
        [json!({ "code": -32004 }), json!({ "code": -32000 }), json!("oops")].map(code),
        ["unauthorized", "device-error", "device-error"]
    );
}

#[test]
fn arguments_are_repaired_only_where_nothing_is_lost() {
    let bind = |arg: &Arg, value: Value| {
        let bound = Operation::new("x", "").arg(arg.clone()).bind_with(&fields! { "a": value }, Some(&mut Vec::new()));
        bound.ok().map(|call| call.args()["a"].clone())
    };
    let int = Arg::int("a", "");
    let number = Arg::number("a", "");
    let string = Arg::string("a", "");
    let flag = Arg::bool("a", "");
    let cases = [
        (int.clone(), json!([[" 80 ", 80], ["80.0", 80], [80.0, 80], ["9007199254740993", 9_007_199_254_740_993_u64]])),
        (
            int.clone(),
            json!([
                [80.5, null],
                ["80.000000000000000001", null],
                [1e17, null],
                ["8e1", null],
                [true, null],
                [null, null]
            ]),
        ),
        (
            int.clone().range(0..=9_007_199_254_740_992_u64),
            json!([[9_007_199_254_740_993_u64, null], [-1, null], [0, 0]]),
        ),
        (int.choices(["1", "2"]), json!([[2, 2], ["2", 2], [3, null]])),
        (
            number.range(0.5..=1.5),
            json!([["1.5", 1.5], [1, 1], ["NaN", null], ["inf", null], ["1,5", null], [1.51, null]]),
        ),
        (string.clone(), json!([[123, "123"], ["0123", "0123"], [1.10, null], [true, null], [["a"], null]])),
        (
            string.choices(["Warm", "eco", "ECO"]),
            json!([[" warm", "Warm"], ["eco", "eco"], ["Eco", null], ["war", null]]),
        ),
        (flag, json!([["TRUE", true], ["0", false], [1, true], ["on", null], [2, null]])),
    ];
    for (arg, pairs) in cases {
        for pair in pairs.as_array().unwrap() {
            assert_eq!(
                bind(&arg, pair[0].clone()).unwrap_or_default(),
                pair[1],
                "{} as {}",
                pair[0],
                arg.expectation()
            );
        }
    }
}

#[test]
fn a_choice_is_the_same_as_a_string_or_not_but_two_strings_are_never_alike() {
    let arg = Arg::new("a", Kind::Array, "").choices([json!("1"), json!(2.0), json!("true"), json!("x"), json!([3])]);
    let operation = Operation::new("x", "").arg(arg);
    let fits = |items: Value| operation.bind(&fields! { "a": items }).is_ok();
    assert!(fits(json!([1, 1.0, "1", 2, "2", true, "x", [3], "[3]"])));
    assert!(
        [json!(["1.0"]), json!([" 1"]), json!(["\"x\""]), json!([1, 3]), json!([3])].into_iter().all(|bad| !fits(bad))
    );
}

#[test]
fn a_description_replaces_a_field_under_either_of_its_names() {
    let result = fields! { "ops": [], "hint": "New.", "caps": ["new"], "sec": { "deny": ["speed"] }, "svc": "fan/2" };
    for dialect in Dialect::ALL {
        let new = fan(dialect).described(&result).unwrap();
        assert_eq!((&*new.constraint, &*new.identity.service, &*new.identity.name), ("New.", "fan/2", "阁楼风扇"));
        assert!(new.identity.capabilities == ["new"] && new.security.denies("speed") && new.operations.is_empty());
    }
}

#[test]
fn an_agent_too_long_to_show_as_the_holder_is_refused() {
    for envelope in [Envelope::Flat, Envelope::JsonRpc] {
        let line = |bytes| common::who().to_line(envelope, 1, &"a".repeat(bytes), None).unwrap();
        let code = |bytes| Request::parse(envelope, &line(bytes)).1.err().map(|failure| failure.code);
        assert_eq!([1024, 1025].map(code), [None, Some(Code::BadArg)]);
    }
}

#[test]
fn any_of_is_not_met_by_a_null() {
    let scene =
        Operation::new("scene", "").arg(Arg::string("name", "").optional()).arg(Arg::int("index", "").optional());
    let bind = |args| scene.clone().any_of(["name", "index"]).bind_with(&args, Some(&mut Vec::new())).is_ok();
    assert_eq!(
        [fields! {}, fields! { "name": null }, fields! { "name": null, "index": 0 }].map(bind),
        [false, false, true]
    );
}

#[test]
fn no_damage_to_a_message_makes_a_parser_panic() {
    let mut rng = fastrand::Rng::with_seed(42);
    let seeds = Dialect::ALL
        .map(fan)
        .map(|fan| [fan.to_line(Fields::new()).into_bytes(), fan.to_announce(Transition::Online, control(), None, 1)]);
    let scraps: [&[u8]; 8] = [b"null", b"-1e999", b"[]", b"{}", b"\"\"", b"\xff", b"true", b"1e308"];
    let mut survivors = 0;
    for _ in 0..5000 {
        let mut bytes = seeds[rng.usize(..4)][rng.usize(..2)].clone();
        let colons: Vec<_> = (0..bytes.len()).filter(|at| bytes[*at] == b':').collect();
        let from = rng.choice(colons).unwrap() + 1;
        let to = bytes[from..].iter().position(|b| b",}".contains(b)).map_or(from, |length| from + length);
        bytes.splice(from..to, rng.choice(scraps).unwrap().iter().copied());
        if Hello::parse(&bytes).is_ok() || Datagram::parse(&bytes).is_some() {
            survivors += 1;
        }
        for envelope in [Envelope::Flat, Envelope::JsonRpc] {
            let _ = Incoming::parse(envelope, &bytes);
            let _ = Request::parse(envelope, &bytes);
        }
    }
    assert!(survivors > 1000, "the damage must get past the JSON parser to test anything");
}
