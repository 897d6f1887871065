//! The shipped profiles, on peripherals with the habits of the real ones.

use bmahs_ble::radio::sim::Fault;
use bmahs_device::protocol::Code;
use bmahs_source::KeyTrial;
use serde_json::json;
use uuid::uuid;

use super::{
    conversations::{Case, virtual_peripheral},
    *,
};

pub const UART: Uuid = uuid!("6e400001-b5a3-f393-e0a9-e50e24dcca9e");
const UART_IN: Uuid = uuid!("6e400002-b5a3-f393-e0a9-e50e24dcca9e");
const UART_OUT: Uuid = uuid!("6e400003-b5a3-f393-e0a9-e50e24dcca9e");

fn serial_port(properties: u8) -> Peripheral {
    Peripheral::new(address(1), "Board")
        .advertised_service(UART)
        .characteristic(UART_IN, properties, &[])
        .characteristic(UART_OUT, NOTIFY, &[])
}

/// Makes it advertise 21.5 °C, as a RuuviTag does.
fn measure(tag: &mut Peripheral) {
    let mut packet = vec![0; 24];
    packet[..3].copy_from_slice(&[0x05, 0x10, 0xcc]);
    tag.sighting.advertisement.manufacturer_data.insert(0x0499, packet);
}

#[tokio::test(start_paused = true)]
async fn a_sensor_that_also_offers_a_serial_port_stays_a_sensor() {
    for is_service_heard_first in [false, true] {
        let mut tag = serial_port(WRITE);
        if !is_service_heard_first {
            measure(&mut tag);
        }
        let bench = Bench::new([tag], Settings::default()).await;
        pass(1).await;
        bench.with(1, measure);
        pass(2).await;
        assert_eq!(bench.host(&id(1)).hello().identity.kind, "thermometer");
        assert_eq!(bench.actions(1), ["read", "watch", "history"]);
        assert_eq!(bench.read(1).await.unwrap()["readings"]["temperature"]["value"], 21.5);
        assert_eq!(bench.with(1, |it| it.links), 0);
        let scan = bench.call("ble", "scan", json!({})).await.unwrap();
        assert_eq!(scan["peripherals"][0]["recognised"], "RuuviTag");
    }
}

#[tokio::test(start_paused = true)]
async fn a_read_that_comes_between_the_service_and_the_readings_makes_no_link() {
    let bench = Bench::new([serial_port(WRITE)], Settings::default()).await;
    let (result, ()) = tokio::join!(bench.read(1), async {
        pass(1).await;
        bench.with(1, measure);
    });
    assert_eq!(result.unwrap()["readings"]["temperature"]["value"], 21.5);
    assert_eq!(bench.with(1, |it| it.links), 0);
}

#[tokio::test(start_paused = true)]
async fn the_operator_can_still_make_such_a_sensor_a_serial_port() {
    let mut tag = serial_port(WRITE);
    measure(&mut tag);
    let mut settings = Settings::default();
    settings.peripherals.entry(address(1)).or_default().profile = Some("Nordic UART".into());
    let bench = Bench::new([tag], settings).await;
    pass(2).await;
    assert!(bench.actions(1).contains(&"send".into()));
}

#[tokio::test(start_paused = true)]
async fn a_serial_port_gets_long_text_in_pieces_that_fit_the_link() {
    let text = "0123456789".repeat(50);
    for properties in [WRITE, Properties::WRITE_WITHOUT_RESPONSE] {
        let bench = Bench::new([serial_port(properties)], granting(&[1])).await;
        bench.call(&id(1), "send", json!({"text": text})).await.unwrap();
        let pieces: Vec<_> = bench.with(1, |it| it.writes.iter().map(|(_, bytes)| bytes.clone()).collect());
        assert!(pieces.len() > 1);
        assert_eq!(pieces.concat(), text.as_bytes());
    }
}

#[tokio::test(start_paused = true)]
async fn text_that_is_refused_halfway_is_no_plain_failure() {
    let board = serial_port(WRITE).on_write(|_, _, bytes| match bytes[0] {
        b'a' => Ok(()),
        _ => Err(bmahs_ble::radio::Error::Refused("the buffer is full".into())),
    });
    let bench = Bench::new([board], granting(&[1])).await;
    let failure = bench.call(&id(1), "send", json!({"text": format!("a{}", "b".repeat(499))})).await.unwrap_err();
    assert_eq!(failure.code, Code::OutcomeUnknown, "{failure}");
}

#[tokio::test(start_paused = true)]
async fn an_empty_measurement_of_a_mi_flora_is_no_reading() {
    let flora = Peripheral::new(address(1), "Flower care")
        .service(uuid16(0x1204))
        .characteristic(uuid16(0x1a00), WRITE, &[])
        .characteristic(uuid16(0x1a01), READ, &[0; 16]);
    let bench = Bench::new([flora], granting(&[1])).await;
    let failure = bench.call(&id(1), "measure", json!({})).await.unwrap_err();
    assert!(failure.message.contains("empty measurement"), "{failure}");
}

const BOT: Uuid = uuid16(0xfd3d);

/// It advertises that it is off. Like a real Bot, it goes on doing so until its link is closed.
fn bot() -> Peripheral {
    const REPLY: Uuid = uuid!("cba20003-224d-11e6-9fb8-0002a5d5c51b");
    Peripheral::new(address(1), "")
        .service_data(BOT, &[b'H', 0xc0, 97])
        .service(uuid!("cba20d00-224d-11e6-9fb8-0002a5d5c51b"))
        .characteristic(uuid!("cba20002-224d-11e6-9fb8-0002a5d5c51b"), WRITE, &[])
        .characteristic(REPLY, NOTIFY, &[])
        .advertising_while_connected()
        .on_write(|it, _, _| {
            it.set(REPLY, &[1]);
            Ok(())
        })
        .each_second(|it, _| {
            if !it.is_connected() && !it.writes.is_empty() {
                it.sighting.advertisement.service_data.insert(BOT, vec![b'H', 0x80, 97]);
            }
        })
}

#[tokio::test(start_paused = true)]
async fn a_bot_is_read_in_its_new_state_right_after_a_switch() {
    let bench = Bench::new([bot()], granting(&[1])).await;
    assert_eq!(bench.read(1).await.unwrap()["readings"]["switched_off"]["value"], true);
    bench.call(&id(1), "switch", json!({"state": "on"})).await.unwrap();
    let result = bench.read(1).await.unwrap();
    assert_eq!(result["readings"]["switched_off"]["value"], false);
    assert_eq!(result.get("note"), None);
}

#[tokio::test(start_paused = true)]
async fn a_bot_is_not_believed_while_another_program_keeps_its_link() {
    let sim = Sim::default();
    sim.add(bot());
    bmahs_ble::radio::Radio::connect(&sim, address(1), tokio::sync::broadcast::Sender::new(1)).await.unwrap();
    let bench = Bench::on(sim, granting(&[1])).await;
    bench.call(&id(1), "switch", json!({"state": "on"})).await.unwrap();
    pass(60).await;
    let result = bench.read(1).await.unwrap();
    assert!(result["note"].as_str().unwrap().contains("before the last control"), "{result}");
    bench.with(1, Peripheral::drop_link);
    pass(2).await;
    assert_eq!(bench.read(1).await.unwrap()["readings"]["switched_off"]["value"], false);
}

#[tokio::test(start_paused = true)]
async fn readings_from_before_a_control_say_so() {
    let bench = Bench::new([bot()], granting(&[1])).await;
    bench.read(1).await.unwrap();
    bench.call(&id(1), "switch", json!({"state": "on"})).await.unwrap();
    bench.with(1, |it| it.fault = Some(Fault::Away));
    let result = bench.read(1).await.unwrap();
    assert!(result["note"].as_str().unwrap().contains("before the last control"), "{result}");
}

#[tokio::test]
async fn the_next_process_does_not_believe_a_bot_that_has_just_been_switched() {
    let folder = tempfile::tempdir().unwrap();
    let settings = || Settings { store: Some(folder.path().join("ble.sqlite")), ..granting(&[1]) };
    let first = Bench::new([bot()], settings()).await;
    first.read(1).await.unwrap();
    first.call(&id(1), "switch", json!({"state": "on"})).await.unwrap();
    first.bridge.stop().await;

    // This Bot is first heard in the old state, and a second later in the new one.
    let lagging = bot().each_second(|it, seconds| {
        it.sighting.advertisement.service_data.insert(BOT, vec![b'H', if seconds == 0 { 0xc0 } else { 0x80 }, 97]);
    });
    let second = Bench::new([lagging], settings()).await;
    assert_eq!(second.read(1).await.unwrap()["readings"]["switched_off"]["value"], false);
}

/// Starts a bench with one of the virtual peripherals, as it is before any of its cases.
async fn bench_with(profile: &str, adjust: impl FnOnce(&mut Settings)) -> Bench {
    let description = virtual_peripheral(profile);
    let mut settings = description.settings();
    adjust(&mut settings);
    let bench = Bench::new([description.build(&Case::default())], settings).await;
    pass(1).await;
    bench
}

#[tokio::test(start_paused = true)]
async fn readings_of_a_built_in_decoder_are_in_doubt_until_they_are_advertised_after_a_control() {
    let bench = bench_with("SwitchBot Roller Shade", |_| {}).await;
    bench.call(&id(1), "move", json!({"position": 30})).await.unwrap();
    // It does not advertise while it is connected.
    let result = bench.read(1).await.unwrap();
    assert!(result["note"].as_str().unwrap().contains("before the last control"), "{result}");
    pass(15).await;
    assert_eq!(bench.read(1).await.unwrap().get("note"), None);
}

#[tokio::test(start_paused = true)]
async fn an_old_advertisement_does_not_undo_what_an_answer_has_confirmed() {
    let bench = bench_with("SwitchBot Color Bulb", |_| {}).await;
    bench.call(&id(1), "off", json!({})).await.unwrap();
    pass(2).await;
    // It has gone on saying that it is on, and now falls silent.
    bench.with(1, |it| it.fault = Some(Fault::Away));
    let result = bench.read(1).await.unwrap();
    assert_eq!(result["readings"]["power_on"]["value"], false);
}

#[tokio::test(start_paused = true)]
async fn a_level_that_a_control_may_have_changed_is_not_written_back() {
    let bench = bench_with("SwitchBot Humidifier", |_| {}).await;
    bench.with(1, |it| it.fault = Some(Fault::DropAfterWrite));
    assert_eq!(bench.call(&id(1), "level", json!({"level": 10})).await.unwrap_err().code, Code::OutcomeUnknown);
    let refusal = bench.call(&id(1), "on", json!({})).await.unwrap_err();
    assert!(refusal.message.contains("its level is not known"), "{refusal}");
    assert_eq!(bench.with(1, |it| it.writes.len()), 1);
}

#[tokio::test(start_paused = true)]
async fn a_read_never_takes_readings_from_before_a_control_for_fresh() {
    let bench = bench_with("Philips Hue", |_| {}).await;
    bench.read(1).await.unwrap();
    pass(1).await;
    bench.with(1, |it| it.fault = Some(Fault::DropAfterWrite));
    assert_eq!(bench.call(&id(1), "off", json!({})).await.unwrap_err().code, Code::OutcomeUnknown);
    bench.with(1, |it| it.set(virtual_peripheral("Philips Hue").uuid("power"), &[0]));
    let result = bench.call(&id(1), "read", json!({"max_age": 600})).await.unwrap();
    assert_eq!(result["readings"]["power_on"]["value"], false);
}

#[tokio::test(start_paused = true)]
async fn a_white_hue_bulb_is_read_and_refuses_a_colour() {
    let hue = virtual_peripheral("Philips Hue");
    let bulb = Peripheral::new(address(1), "Hue white lamp")
        .advertised_service(uuid16(0xfe0f))
        .characteristic(hue.uuid("power"), READ | WRITE, &[0])
        .characteristic(hue.uuid("level"), READ | WRITE, &[1]);
    let bench = Bench::new([bulb], granting(&[1])).await;
    assert_eq!(bench.read(1).await.unwrap()["readings"]["brightness"]["value"], 1);
    bench.call(&id(1), "color", json!({"red": 255, "green": 0, "blue": 0})).await.unwrap_err();
    assert_eq!(bench.with(1, |it| it.writes.len()), 0);
}

#[tokio::test(start_paused = true)]
async fn the_clock_of_a_valve_is_set_only_with_the_grant() {
    let neighbours = bench_with("eQ-3 radiator valve", |settings| settings.guard = Default::default()).await;
    for action in ["read", "status"] {
        assert_eq!(neighbours.call(&id(1), action, json!({})).await.unwrap_err().code, Code::Denied);
    }
    assert_eq!(neighbours.with(1, |it| it.writes.len()), 0);

    let own = bench_with("eQ-3 radiator valve", |_| {}).await;
    own.read(1).await.unwrap();
    let sent: Vec<i8> = own.with(1, |it| it.writes[0].1.iter().map(|byte| byte.cast_signed()).collect());
    let time = jiff::civil::date(2000 + i16::from(sent[1]), sent[2], sent[3]).at(sent[4], sent[5], sent[6], 0);
    let now = jiff::tz::TimeZone::system().to_datetime(jiff::Timestamp::now());
    assert!(time.duration_since(now).as_mins().abs() < 30, "{time}");
}

#[tokio::test(start_paused = true)]
async fn a_snooz_without_its_token_says_so_and_is_sent_nothing() {
    let bench = bench_with("Snooz", |settings| settings.peripherals.clear()).await;
    let failure = bench.call(&id(1), "on", json!({})).await.unwrap_err();
    assert!(failure.message.contains("token") && failure.code != Code::OutcomeUnknown, "{failure}");
    assert_eq!(bench.with(1, |it| it.writes.len()), 0);
}

#[tokio::test(start_paused = true)]
async fn a_snooz_with_a_wrong_token_gives_no_readings_and_no_success() {
    let bench = bench_with("Snooz", |_| {}).await;
    let trial = bench.bridge.try_key(&id(1), "0102030405060708").await.unwrap();
    assert_eq!(trial, Some(KeyTrial::UsedInCalls));
    bench.with(1, |it| it.set(virtual_peripheral("Snooz").uuid("state"), &[0; 20]));
    for action in ["read", "off", "on"] {
        let failure = bench.call(&id(1), action, json!({})).await.unwrap_err();
        assert!(failure.message.contains("its key is wrong"), "{action}: {failure}");
    }
    assert!(bench.with(1, |it| it.writes.iter().all(|(_, value)| value[0] == 0x06)));
}

#[tokio::test(start_paused = true)]
async fn a_humidifier_is_not_sent_a_level_that_it_advertised_late() {
    let description = virtual_peripheral("SwitchBot Humidifier");
    let humidifier = description.build(&Default::default()).advertising_while_connected();
    let bench = Bench::new([humidifier], description.settings()).await;
    pass(1).await;
    bench.call(&id(1), "level", json!({"level": 90})).await.unwrap();
    pass(2).await;
    bench.call(&id(1), "off", json!({})).await.unwrap();
    assert_eq!(bench.with(1, |it| hex::encode(&it.writes[1].1)), "570f438101005affffffff");
}

#[tokio::test(start_paused = true)]
async fn a_radar_is_sent_the_password_in_its_key() {
    let key = Some("5365637265740000".parse().unwrap());
    let bench =
        bench_with("HLK-LD2410", |settings| settings.peripherals.entry(address(1)).or_default().key = key).await;
    bench.read(1).await.unwrap();
    assert_eq!(bench.with(1, |it| it.writes[0].1[8..].to_vec()), b"Secret\x04\x03\x02\x01");
}
