use bmahs_ble::radio::{Error, Radio, sim::Fault};
use bmahs_device::{Code, Grants, fields};
use serde_json::json;

use super::*;

async fn switch_on(bench: &Bench, number: u16) -> Result<Value, Failure> {
    bench.call(&id(number), "switch", json!({"on": true})).await
}

fn writes(bench: &Bench, number: u16) -> Vec<(Uuid, Vec<u8>)> {
    bench.with(number, |it| it.writes.clone())
}

async fn house() -> Bench {
    let mut settings = Settings::default();
    settings.guard.writes.everywhere = true;
    Bench::on(Sim::house(), settings).await
}

#[tokio::test(start_paused = true)]
async fn only_the_granted_peripheral_is_written_to_and_only_once() {
    let bench = Bench::new([plug(1), plug(2)], granting(&[1])).await;
    assert_eq!(switch_on(&bench, 1).await.unwrap(), json!({"confirmed": true}));
    assert_eq!(writes(&bench, 1), [(SWITCH, vec![1])]);
    assert_eq!(bench.read(1).await.unwrap()["readings"]["on"]["value"], true);

    let failure = switch_on(&bench, 2).await.unwrap_err();
    assert_eq!(failure.code.name(), "denied");
    assert!(failure.message.contains(&format!("`bmahs-mcp device set {} --allow-writes`", id(2))));
    assert_eq!(bench.with(2, |it| it.links), 0);
    assert!(!bench.host(&id(2)).hello().operation("switch").unwrap().read_only);
}

#[tokio::test(start_paused = true)]
async fn an_operation_is_refused_whole_if_one_write_is_not_granted_or_one_argument_does_not_fit() {
    let mut settings = granting(&[2]);
    settings.guard.writes.grant(address(1), Grant::Only(vec![SWITCH.into()]));
    let bench = Bench::new([plug(1), plug(2)], settings).await;
    let run_for = async |number, hours| bench.call(&id(number), "run_for", json!({"hours": hours})).await;
    assert_eq!(run_for(1, 1.5).await.unwrap_err().code.name(), "denied");
    assert_eq!(run_for(2, 1.2).await.unwrap_err().code.name(), "bad-arg");
    assert_eq!(run_for(2, 128.0).await.unwrap_err().code.name(), "bad-arg");
    assert_eq!((writes(&bench, 1), writes(&bench, 2)), (vec![], vec![]));

    switch_on(&bench, 1).await.unwrap();
    run_for(2, 1.5).await.unwrap();
    assert_eq!(writes(&bench, 2), [(SWITCH, vec![1]), (TIMER, vec![3])]);
}

#[tokio::test(start_paused = true)]
async fn a_write_that_was_not_confirmed_is_never_repeated() {
    let bench = Bench::new([plug(1)], granting(&[1])).await;
    bench.with(1, |it| it.fault = Some(Fault::DropAfterWrite));
    let failure = switch_on(&bench, 1).await.unwrap_err();
    assert_eq!((failure.code.name(), failure.retryable), ("outcome-unknown", false));
    pass(60).await;
    assert_eq!(bench.with(1, |it| (it.writes.len(), it.links)), (1, 1));
}

#[tokio::test(start_paused = true)]
async fn a_link_that_fell_before_the_write_is_simply_made_again() {
    let bench = Bench::new([plug(1)], granting(&[1])).await;
    bench.read(1).await.unwrap();
    bench.with(1, Peripheral::drop_link);
    switch_on(&bench, 1).await.unwrap();
    assert_eq!(writes(&bench, 1).len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_link_left_by_another_program_is_not_trusted_with_a_write_at_once_nor_closed() {
    let sim = Sim::default();
    for number in [1, 2] {
        sim.add(plug(number).advertising_while_connected());
        sim.connect(address(number), tokio::sync::broadcast::Sender::new(1)).await.unwrap();
    }
    let bench = Bench::on(sim, granting(&[1, 2])).await;
    let (switched, ()) = tokio::join!(switch_on(&bench, 1), async {
        pass(2).await;
        assert_eq!(writes(&bench, 1), []);
        bench.with(1, Peripheral::drop_link);
    });
    switched.unwrap();
    switch_on(&bench, 2).await.unwrap();
    pass(30).await;
    assert_eq!(bench.with(1, |it| (it.writes.len(), it.is_connected())), (1, false));
    assert_eq!(bench.with(2, |it| (it.writes.len(), it.is_connected())), (1, true));
}

#[tokio::test(start_paused = true)]
async fn a_refusal_is_a_plain_failure_unless_an_earlier_step_was_carried_out() {
    let picky = plug(1).on_write(|_, uuid, value| match (uuid, value) {
        (SWITCH, [1]) => Ok(()),
        _ => Err(Error::Refused("not now".into())),
    });
    let bench = Bench::new([picky], granting(&[1])).await;
    assert_eq!(bench.call(&id(1), "switch", json!({"on": false})).await.unwrap_err().code.name(), "device-error");
    let failure = bench.call(&id(1), "run_for", json!({"hours": 1})).await.unwrap_err();
    assert!(failure.code.name() == "outcome-unknown" && failure.message.contains("step 2 of 2"), "{failure}");
}

#[tokio::test(start_paused = true)]
async fn a_call_that_ran_out_of_time_waiting_is_not_carried_out_later() {
    let bench = Bench::new([plug(1)], granting(&[1])).await;
    bench.with(1, |it| it.fault = Some(Fault::Away));
    pass(120).await;
    let hurried = Context::new("test", Duration::from_secs(2));
    let failure = bench.host(&id(1)).call("switch", &fields! {"on": true}, None, hurried).await.outcome.unwrap_err();
    assert!(failure.message.contains("nothing was written"), "{failure}");
    bench.with(1, |it| it.fault = None);
    pass(60).await;
    assert_eq!(writes(&bench, 1), []);
}

#[tokio::test(start_paused = true)]
async fn the_curtain_moves_and_the_serial_port_gathers_its_reply() {
    let bench = house().await;
    assert_eq!(bench.call("ble-c2de00000005", "move", json!({"position": 30})).await.unwrap()["confirmed"], true);
    pass(2).await;
    assert_eq!(bench.call("ble-c2de00000005", "read", json!({})).await.unwrap()["readings"]["position"]["value"], 30);

    let text = "a line that needs more than one notification: 温度\r\n";
    assert_eq!(bench.call("ble-c2de00000006", "send", json!({"text": text})).await.unwrap()["reply"], text);
    assert_eq!(
        bench.call("ble-c2de00000006", "send_bytes", json!({"hex": "00 FF:10"})).await.unwrap()["reply"],
        "00ff10"
    );
    assert!(
        bench.call("ble-c2de00000006", "manual", json!({})).await.unwrap()["text"]
            .as_str()
            .unwrap()
            .contains("line ending")
    );
}

#[tokio::test(start_paused = true)]
async fn a_bot_that_objects_or_stays_silent_is_no_success() {
    let [service, command, reply] = ["cba20d00", "cba20002", "cba20003"]
        .map(|start| format!("{start}-224d-11e6-9fb8-0002a5d5c51b").parse::<Uuid>().unwrap());
    let bot = Peripheral::new(address(1), "")
        .service_data(uuid16(0xfd3d), &[b'H', 0xc0, 0xe1])
        .service(service)
        .characteristic(command, WRITE, &[])
        .characteristic(reply, NOTIFY, &[])
        .on_write(move |it, _, value| {
            match value {
                [0x57, 0x01, 0x00] => it.set(reply, &[0x07]),
                [0x57, 0x01, 0x01] => it.set(reply, &[0x01, 0xff]),
                _ => {}
            }
            Ok(())
        });
    let bench = Bench::new([bot], granting(&[1])).await;
    assert_eq!(bench.host(&id(1)).hello().identity.name, "SwitchBot Bot 0001");
    assert_eq!(bench.read(1).await.unwrap()["readings"]["battery"]["value"], 97);
    bench.call(&id(1), "switch", json!({"state": "on"})).await.unwrap();
    let refused = bench.call(&id(1), "press", json!({})).await.unwrap_err();
    assert!(refused.code.name() == "device-error" && refused.message.contains("password"), "{refused}");

    let silent = bench.call(&id(1), "switch", json!({"state": "off"})).await.unwrap_err();
    assert_eq!(silent.code.name(), "outcome-unknown");
    pass(1).await;
    assert_eq!(bench.with(1, |it| (it.writes.len(), it.is_connected())), (3, false), "a late reply can reach nobody");
}

#[tokio::test(start_paused = true)]
async fn mi_flora_is_measured_and_its_readings_are_kept() {
    let flora = Peripheral::new(address(1), "Flower care")
        .service_data(uuid16(0xfe95), &[0x71, 0x20, 0x98, 0x00, 1, 1, 0, 0, 0, 0, 0xc2, 0x0d, 0x08, 0x10, 0x01, 33])
        .service(uuid16(0x1204))
        .characteristic(uuid16(0x1a00), WRITE, &[])
        .characteristic(uuid16(0x1a01), READ, &[0xaa, 0xbb, 0xcc, 0xdd, 0xee, 0xff, 0x99, 0x88, 0x77, 0x66])
        .characteristic(uuid16(0x1a02), READ, b"\x58\x153.2.2")
        .on_write(|it, _, value| {
            assert_eq!(value, [0xa0, 0x1f]);
            it.set(uuid16(0x1a01), &[0xf6, 0xff, 0, 0x10, 0x27, 0, 0, 34, 0x2c, 0x01]);
            Ok(())
        });
    let bench = Bench::new([flora], granting(&[1])).await;
    assert_eq!(bench.read(1).await.unwrap()["readings"]["moisture"]["value"], 33);
    bench.call(&id(1), "battery", json!({})).await.unwrap();
    bench.call(&id(1), "measure", json!({})).await.unwrap();
    let readings = &bench.read(1).await.unwrap()["readings"];
    let values = ["temperature", "illuminance", "moisture", "conductivity", "battery", "firmware"]
        .map(|name| &readings[name]["value"]);
    assert_eq!(json!(values), json!([-1.0, 10000, 34, 300, 88, "3.2.2"]));
}

#[tokio::test(start_paused = true)]
async fn a_call_from_the_network_can_only_read_whatever_is_granted() {
    let bench = Bench::new([plug(1)], granting(&[1])).await;
    let call = async |id: &str, action, args| {
        let context = Context { grants: Grants::Network, ..Context::new("anyone", Duration::from_secs(30)) };
        bench.host(id).call(action, &args, None, context).await.outcome.map_err(|failure| failure.code)
    };
    assert_eq!(call(&id(1), "read", fields! {}).await.unwrap()["readings"]["on"]["value"], false);
    assert_eq!(call(&id(1), "switch", fields! {"on": true}).await, Err(Code::Denied));
    assert_eq!(call("ble", "scan", fields! {}).await, Err(Code::Denied));
    assert_eq!(writes(&bench, 1), []);
}

/// A plug whose profile has the one operation `go`, with these steps.
async fn stepping(steps: &str, plug: Peripheral) -> Bench {
    let text = PLUG.replace("{ write: aa01, value: '01' }, { write: aa02, value: '{hours}' }", steps);
    let text = text.replace("run_for", "go").replace("args: [{ name: hours", "# [{ name: hours");
    let profiles = [bmahs_ble::profile::parse(Path::new("plug.md"), &text).unwrap()].into_iter().collect();
    Bench::new([plug], Settings { profiles, ..granting(&[1]) }).await
}

#[tokio::test(start_paused = true)]
async fn a_read_that_is_refused_after_a_write_is_no_verdict_on_the_write() {
    let bench = stepping("{ write: aa01, value: '01' }, { read: aa02 }", plug(1)).await;
    let failure = bench.call(&id(1), "go", json!({})).await.unwrap_err();
    assert_eq!((failure.code.name(), writes(&bench, 1).len()), ("outcome-unknown", 1), "{failure}");
}

#[tokio::test(start_paused = true)]
async fn steps_go_on_after_an_optional_reply_that_did_not_come() {
    let steps = "{ write: aa02, value: '01' }, { receive: aa01, optional: true }, { write: aa02, value: '02' }";
    let bench = stepping(steps, plug(1)).await;
    bench.call(&id(1), "go", json!({})).await.unwrap();
    pass(1).await;
    assert_eq!(bench.with(1, |it| (it.writes.len(), it.is_connected())), (2, false), "a late reply can reach nobody");
}

#[tokio::test(start_paused = true)]
async fn replies_on_two_characteristics_may_come_in_either_order() {
    let other = uuid16(0xaa03);
    let plug = plug(1).characteristic(other, NOTIFY, &[]).on_write(move |it, _, _| {
        it.set(other, &[2]);
        it.set(SWITCH, &[1]);
        Ok(())
    });
    let steps = "{ write: aa02, value: '01' }, { receive: aa01, expect: ['01'] }, { receive: aa03, expect: ['02'] }";
    stepping(steps, plug).await.call(&id(1), "go", json!({})).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_write_without_response_that_the_link_cannot_carry_stops_the_whole_operation() {
    let plug = plug(1).characteristic(uuid16(0xaa03), Properties::WRITE_WITHOUT_RESPONSE, &[]);
    let steps = format!("{{ write: aa01, value: '01' }}, {{ write: aa03, value: '{}' }}", "ab".repeat(245));
    let bench = stepping(&steps, plug).await;
    let failure = bench.call(&id(1), "go", json!({})).await.unwrap_err();
    assert!(failure.code.name() == "bad-arg" && failure.message.contains("244 bytes"), "{failure}");
    assert_eq!(writes(&bench, 1), []);
}
