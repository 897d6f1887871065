use std::time::Duration;

use bmahs_protocol::{Arg, Call, Fields, Hello, Operation, fields, secrets::HIDDEN};
use bmahs_source::{ReportedValue, ValueReport};
use serde_json::{Value, json};

use super::{
    device::{GUARANTEED_VALUES, MAX_EXTRA_VALUES, MAX_VALUES},
    reply::asks_for,
    *,
};

const MINUTE: Duration = Duration::from_secs(60);

/// A lamp whose `status` declares `on` and `level`, and the store that knows it.
struct Lamp {
    hello: Hello,
    store: Values,
}

impl Lamp {
    fn new() -> Self {
        Self { hello: hello("lamp"), store: Values::default() }
    }

    fn send(&self) -> Request {
        self.store.begin_request(at(0))
    }

    fn read(&self, result: Fields) {
        self.store.record_read(&self.hello, self.send(), &result);
    }

    fn reply_to_control(&self, request: Request, action: &str, result: Fields) {
        let control = Control { actor: &Arc::default(), call: &call(action, Fields::new()), result: &result };
        self.store.record_control(&self.hello, request, &control, at(0));
    }

    fn event(&self, name: &str, fields: Fields) {
        self.store.record_event(&self.hello, name, &fields, at(0));
    }

    fn report(&self, name: &str, value: Value, measured: Time) {
        let value = ReportedValue { name, unit: "", value: &value, measured, is_doubtful: false };
        self.store.record_report(
            self.hello.id(),
            &ValueReport { values: vec![value], lifetime: Some(5 * MINUTE), announces_changes: false },
        );
    }

    /// Returns each value with its unit, and a question mark if it is doubtful.
    fn shown(&self) -> String {
        let show = |value: &StoredValue| {
            let doubt = if value.is_doubtful { "?" } else { "" };
            format!("{}={}{}{doubt}", value.name(), value.value.to_json(), value.unit())
        };
        self.store.of("lamp").all().iter().map(show).collect::<Vec<_>>().join(" ")
    }

    fn is_stale(&self) -> bool {
        self.store.of("lamp").is_stale(MINUTE, at(1))
    }
}

fn hello(id: &str) -> Hello {
    let status = Operation::new("status", "").returns(Arg::bool("on", "")).returns(Arg::int("level", "").unit("%"));
    Hello::new(id, "light", "Lamp", "").operations([status])
}

fn call(action: &str, args: Fields) -> Call {
    let mut operation = Operation::new(action, "");
    for name in args.keys() {
        operation = operation.arg(Arg::number(name, ""));
    }
    operation.bind(&args).unwrap()
}

fn at(seconds: i64) -> Time {
    Time::from(1_800_000_000_000 + 1000 * seconds)
}

fn measurements(updates: &mut broadcast::Receiver<Update>) -> Vec<Measurement> {
    let mut measurements = Vec::new();
    while let Ok(update) = updates.try_recv() {
        if let Update::Measured(measurement) = update {
            measurements.push(measurement);
        }
    }
    measurements
}

#[test]
fn a_full_read_replaces_all_values_and_leaves_housekeeping_out() {
    let lamp = Lamp::new();
    assert!(lamp.is_stale());
    lamp.read(fields! { "level": 40, "alarm": "smoke", "holder": "bob", "state": "managed", "packet_id": 7 });
    assert_eq!(lamp.shown(), r#"level=40% alarm="smoke""#);
    assert!(!lamp.is_stale());
    assert!(lamp.store.of("lamp").is_stale(MINUTE, at(61)));
    lamp.read(fields! { "level": null });
    assert_eq!(lamp.shown(), "level=null%");
}

#[test]
fn a_value_keeps_the_age_that_its_device_gives_and_the_time_of_its_last_change() {
    let lamp = Lamp::new();
    let mut updates = lamp.store.subscribe(lamp.hello.id());
    for (sent, value, age) in [(0, 20.0, 30.0), (10, 20.0, 40.1), (20, 21.0, 5.0), (30, 21.0, 0.0)] {
        let result = fields! { "readings": { "heat": { "value": value, "unit": "°C", "age_s": age } }, "note": "n" };
        lamp.store.record_read(&lamp.hello, lamp.store.begin_request(at(sent)), &result);
    }
    assert_eq!(lamp.shown(), "heat=21.0°C");
    let times: Vec<_> = measurements(&mut updates).iter().map(|new| (new.value.measured, new.value.changed)).collect();
    assert_eq!(times, [(at(-30), None), (at(15), Some(at(15))), (at(30), Some(at(15)))]);
}

#[test]
fn a_control_sets_what_status_also_has_and_makes_the_rest_doubtful() {
    let lamp = Lamp::new();
    lamp.reply_to_control(lamp.send(), "on", fields! { "on": true, "took_ms": 3 });
    assert_eq!(lamp.shown(), "on=true");
    assert!(lamp.is_stale());

    lamp.read(fields! { "on": true, "level": 40 });
    lamp.reply_to_control(lamp.send(), "off", fields! { "on": false, "level": 40 });
    assert!(!lamp.is_stale());
    lamp.reply_to_control(lamp.send(), "on", fields! { "on": true, "level": "unchanged" });
    assert_eq!(lamp.shown(), "on=true level=40%?");
    assert!(lamp.is_stale());
    assert!(lamp.store.of("lamp").fresh("level", MINUTE, at(1)).is_none());
    assert!(lamp.store.of("lamp").fresh("on", MINUTE, at(1)).is_some());
    assert!(lamp.store.of("lamp").fresh("on", MINUTE, at(61)).is_none());
}

#[test]
fn a_read_that_overlaps_a_control_neither_wins_nor_ends_the_doubt() {
    let lamp = Lamp::new();
    let first_read = lamp.send();
    lamp.store.record_unknown_outcome(&lamp.hello);
    lamp.store.record_read(&lamp.hello, first_read, &fields! { "on": false });
    assert_eq!(lamp.shown(), "");

    lamp.read(fields! { "on": false, "level": 40 });
    let control = lamp.send();
    let read = lamp.send();
    lamp.reply_to_control(control, "on", fields! { "on": true });
    lamp.store.record_read(&lamp.hello, read, &fields! { "on": false, "level": 40 });
    assert_eq!(lamp.shown(), "on=true level=40%?");
}

#[test]
fn a_reply_that_was_overtaken_does_not_win() {
    let lamp = Lamp::new();
    let slow_read = lamp.send();
    lamp.read(fields! { "on": true });
    lamp.store.record_read(&lamp.hello, slow_read, &fields! { "on": false, "level": 1 });
    assert_eq!(lamp.shown(), "on=true");

    let slow_read = lamp.send();
    lamp.event("readings", fields! { "readings": { "on": false, "level": 2 } });
    lamp.store.record_read(&lamp.hello, slow_read, &fields! { "on": true });
    assert_eq!(lamp.shown(), "on=false level=2%");

    let slow_control = lamp.send();
    lamp.reply_to_control(lamp.send(), "off", fields! { "on": false, "level": 2 });
    lamp.reply_to_control(slow_control, "on", fields! { "on": true, "level": 2 });
    assert_eq!(lamp.shown(), "on=false? level=2%");
}

#[test]
fn another_event_than_readings_only_casts_doubt() {
    let lamp = Lamp::new();
    lamp.read(fields! { "on": true, "level": 40 });
    lamp.event("alarm", fields! { "level": 3, "on": true, "other": 1 });
    assert_eq!(lamp.shown(), "on=true level=40%?");
}

#[test]
fn only_what_a_control_asked_for_is_put_down_to_its_owner() {
    let lamp = Lamp::new();
    lamp.read(fields! { "on": false, "level": 40 });
    let mut updates = lamp.store.subscribe(lamp.hello.id());
    lamp.reply_to_control(lamp.send(), "on", fields! { "on": true, "level": 70 });
    let causes: Vec<_> = measurements(&mut updates).into_iter().map(|new| (new.is_change, new.cause)).collect();
    assert_eq!(causes, [(true, Cause::Actor(Arc::default())), (true, Cause::Device)]);

    for (action, args, name, value, is_asked_for) in [
        ("off", fields! {}, "on", json!(false), true),
        ("off", fields! {}, "on", json!(true), false),
        ("on", fields! {}, "online", json!(true), false),
        ("unlock", fields! {}, "locked", json!(false), true),
        ("lock", fields! {}, "jammed", json!(true), false),
        ("play", fields! {}, "state", json!("playing"), true),
        ("set", fields! { "target": 21 }, "target", json!(21.0), true),
        ("set", fields! { "target": 21 }, "temperature", json!(21.0), false),
        ("move", fields! { "position": 80 }, "position", json!(35), false),
        ("set_volume", fields! { "to": 4 }, "volume", json!(4), true),
    ] {
        assert_eq!(asks_for(&call(action, args), name, &value), is_asked_for, "{action} {name}");
    }
}

#[test]
fn a_device_with_a_sink_is_doubted_until_it_measures_again_and_can_fall_silent() {
    let lamp = Lamp::new();
    let mut updates = lamp.store.subscribe(lamp.hello.id());
    lamp.report("position", json!(0), at(0));
    lamp.reply_to_control(lamp.send(), "open", fields! { "position": 100 });
    lamp.report("position", json!(0), at(0));
    lamp.read(fields! { "position": 100 });
    assert_eq!(lamp.shown(), "position=0?");
    lamp.report("position", json!(90), at(3));
    assert_eq!(lamp.shown(), "position=90");
    assert_eq!(measurements(&mut updates).len(), 2);

    let values = lamp.store.of("lamp");
    assert!(values.fresh("position", MINUTE, at(200)).is_some() && !values.is_silent(at(200)));
    assert!(values.fresh("position", MINUTE, at(400)).is_none() && values.is_silent(at(400)));
    lamp.report("tilt", json!(1), at(4));
    assert_eq!(lamp.shown(), "tilt=1");
}

#[test]
fn promise_6_no_secret_becomes_a_value() {
    let lamp = Lamp::new();
    lamp.read(fields! { "message": "hello", "pin": 13 });
    lamp.read(fields! { "message": format!("use {HIDDEN}"), "pin": 1234, "wifi_password": "x", "list": [HIDDEN] });
    assert_eq!(lamp.shown(), "");
}

#[test]
fn promise_8_devices_that_invent_values_take_bounded_memory_and_leave_room_for_others() {
    let lamp = Lamp::new();
    let invented: Fields = (0..100).map(|number| (format!("n{number}"), json!(number))).collect();
    let hellos: Vec<_> = (0..400).map(|number| hello(&format!("liar-{number}"))).collect();
    for hello in &hellos {
        lamp.store.record_read(hello, lamp.send(), &invented);
    }
    let counts: Vec<_> = hellos.iter().map(|hello| lamp.store.of(hello.id()).all().len()).collect();
    assert_eq!(counts[0], MAX_VALUES);
    assert_eq!(counts.iter().sum::<usize>(), 400 * GUARANTEED_VALUES + MAX_EXTRA_VALUES);

    let long = "x".repeat(5000);
    lamp.read(fields! { "text": long, "list": [long], long.as_str(): 1 });
    assert_eq!(lamp.shown().len(), "text=\"\"".len() + 200);

    for hello in &hellos {
        lamp.store.forget(hello.id());
    }
    let inner = lamp.store.inner.lock();
    assert_eq!((inner.devices.len(), inner.shared.extra_values), (1, 0));
}

#[test]
fn a_reply_that_is_taken_after_its_device_has_hung_up_is_doubtful() {
    let lamp = Lamp::new();
    let read = lamp.send();
    lamp.store.record_lost_contact(lamp.hello.id());
    lamp.store.record_read(&lamp.hello, read, &fields! { "on": false });
    assert_eq!((&*lamp.shown(), lamp.is_stale()), ("on=false?", true));

    lamp.read(fields! { "on": false });
    assert_eq!(lamp.shown(), "on=false");
    let control = lamp.send();
    lamp.store.record_lost_contact(lamp.hello.id());
    lamp.reply_to_control(control, "on", fields! { "on": true });
    assert_eq!(lamp.shown(), "on=true?");
}

#[test]
fn only_a_plain_switching_can_be_contradicted_by_its_reply() {
    for (action, args, result, expected) in [
        ("off", fields! {}, fields! { "on": true }, Some("on")),
        ("turn_on", fields! {}, fields! { "state": "off" }, Some("state")),
        ("lock", fields! {}, fields! { "locked": false }, Some("locked")),
        ("off", fields! {}, fields! { "on": false, "online": true }, None),
        ("off", fields! { "delay": 60 }, fields! { "on": true }, None),
        ("toggle", fields! {}, fields! { "on": true }, None),
        ("close", fields! {}, fields! { "open": true }, None),
    ] {
        assert_eq!(contradicted_state(&call(action, args), &result), expected, "{action}");
    }
}
