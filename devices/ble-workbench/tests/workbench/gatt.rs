use bmahs_ble::radio::{Radio, sim::Fault};
use serde_json::json;

use super::*;

const SECRET: Uuid = uuid16(0xcc01);

/// Replies to each write before it confirms it.
fn echo(number: u16) -> Peripheral {
    plug(number).on_write(|this, _, bytes| {
        for chunk in bytes.chunks(3) {
            this.set(SWITCH, chunk);
        }
        Ok(())
    })
}

fn vault(number: u16) -> Peripheral {
    let mut vault = Peripheral::new(address(number), "Vault")
        .service(uuid16(0xcc00))
        .characteristic(SECRET, READ, b"secret")
        .protected()
        .characteristic(uuid16(0x2a19), READ, &[87]);
    vault.passkey = "123456".parse().ok();
    vault
}

fn raw() -> Settings {
    let mut settings = Settings::default();
    settings.guard.raw.everywhere = true;
    settings
}

impl Bench {
    /// An operation of the adapter by `owner`, on peripheral `number` unless that is 0.
    async fn by(&self, owner: &str, action: &str, number: u16, mut args: Value) -> Result<Value, Failure> {
        if number != 0 {
            args["peripheral"] = id(number).into();
        }
        let context = Context::new(owner, Duration::from_secs(120));
        self.host("ble").call(action, args.as_object().unwrap(), None, context).await.outcome.map(Value::Object)
    }

    async fn on_it(&self, action: &str, args: Value) -> Result<Value, Failure> {
        self.by("ann", action, 1, args).await
    }

    async fn listen(&self, owner: &str, number: u16) -> Result<Value, Failure> {
        let args = json!({"characteristic": "2a6e", "background": true});
        Ok(self.by(owner, "subscribe", number, args).await?["subscription"].take())
    }

    async fn fetch(&self, owner: &str, subscription: &Value, cursor: u64) -> Result<Value, Failure> {
        self.by(owner, "notifications", 0, json!({"subscription": subscription, "cursor": cursor, "seconds": 1})).await
    }
}

#[tokio::test(start_paused = true)]
async fn a_model_gets_a_short_result_with_the_meaning() {
    let bench = Bench::new([station(1)], Settings::default()).await;
    assert_eq!(
        bench.on_it("read", json!({"characteristic": "2A6E"})).await.unwrap(),
        json!({
            "peripheral": "C2:00:00:00:00:01",
            "characteristic": "2a6e",
            "data": {"hex": "6608"},
            "decoded": {"temperature": {"value": 21.5, "unit": "°C"}},
        })
    );
    let table = bench.on_it("inspect", json!({})).await.unwrap();
    assert_eq!(table["services"][0]["characteristics"][0]["properties"], json!(["notify", "read"]));
    assert_eq!(table["mtu"], 247);
}

#[tokio::test(start_paused = true)]
async fn a_search_ends_when_its_peripheral_is_heard_and_a_shared_name_selects_neither() {
    let bench = Bench::new([vault(2), vault(3)], Settings::default()).await;
    let arriving = async {
        pass(3).await;
        bench.sim.add(station(1));
    };
    let args = json!({"peripheral": "name:STATION 1", "timeout": 600});
    let (found, ()) = tokio::join!(bench.by("ann", "mtu", 0, args), arriving);
    assert!(found.is_ok(), "the call's deadline is well before the search's: {found:?}");
    let twins = bench.by("ann", "mtu", 0, json!({"peripheral": "Vault"})).await.unwrap_err();
    assert_eq!(twins.extra["reason"], "device_unavailable");
    assert_eq!(twins.extra["candidates"].as_array().unwrap().len(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_probe_goes_on_past_a_value_that_needs_pairing() {
    let bench = Bench::new([vault(1)], Settings::default()).await;
    let probed = bench.on_it("probe", json!({"full": true})).await.unwrap();
    assert_eq!(probed["status"], "complete_with_failures");
    assert_eq!(probed["reads"][0]["error"]["reason"], "permission_denied");
    assert_eq!(probed["reads"][1]["decoded"]["battery"]["value"], 87);
}

#[tokio::test(start_paused = true)]
async fn a_raw_write_needs_its_own_grant_and_keeps_to_the_list_of_typed_writes() {
    let write = |to: &str| json!({"characteristic": to, "hex": "01"});
    let bench = Bench::new([plug(1)], granting(&[1])).await;
    assert_eq!(bench.on_it("write", write("aa01")).await.unwrap_err().code.name(), "denied");
    let exchange = json!({"write_characteristic": "aa01", "notify_characteristic": "aa01", "hex": "01"});
    assert_eq!(bench.on_it("exchange", exchange).await.unwrap_err().code.name(), "denied");
    assert_eq!(bench.with(1, |it| it.links), 0);

    let mut narrow = raw();
    narrow.guard.writes.grant(address(1), Grant::Only(vec!["aa02".parse().unwrap()]));
    let bench = Bench::new([plug(1).descriptor(uuid16(0x2901), b"Timer")], narrow).await;
    let label = |of: &str| json!({"characteristic": of, "descriptor": "2901", "text": "Egg", "read_back": true});
    for args in [write("aa01"), label("aa01")] {
        assert_eq!(bench.on_it("write", args).await.unwrap_err().code.name(), "denied");
    }
    assert_eq!(bench.on_it("write", label("aa02")).await.unwrap()["read_back"]["text"], "Egg");
    assert_eq!(bench.with(1, |it| it.writes.len()), 1);
}

#[tokio::test(start_paused = true)]
async fn a_raw_write_is_checked_first_and_sent_at_most_once() {
    let bench = Bench::new([plug(1)], raw()).await;
    for args in [
        json!({"characteristic": "aa01", "hex": "1"}),
        json!({"characteristic": "aa01", "hex": "0x1, 0x2"}),
        json!({"characteristic": "aa01", "hex": "01", "text": "x"}),
        json!({"characteristic": "aa01", "text": "x".repeat(513)}),
        json!({"characteristic": "aa01", "hex": "01", "response": false}),
        json!({"characteristic": "aa02", "hex": "01", "read_back": true}),
        json!({"characteristic": "aa01", "hex": "01", "descriptor": "2902"}),
    ] {
        assert_eq!(bench.on_it("write", args.clone()).await.unwrap_err().extra["reason"], "config_error", "{args}");
    }
    bench.with(1, |it| it.fault = Some(Fault::DropAfterWrite));
    let lost = bench.on_it("write", json!({"characteristic": "aa01", "hex": "0x01, 0xFF"})).await.unwrap_err();
    assert_eq!((lost.code.name(), lost.retryable), ("outcome-unknown", false));
    assert_eq!(bench.with(1, |it| it.writes.clone()), [(SWITCH, vec![1, 0xff])]);
    assert_eq!(bench.on_it("mtu", json!({})).await.unwrap()["reconnected"], true);
}

#[tokio::test(start_paused = true)]
async fn exchanges_at_once_get_their_own_replies_and_miss_none() {
    let bench = Bench::new([echo(1)], raw()).await;
    let exchange = async |owner: &str| {
        let args =
            json!({"write_characteristic": "aa02", "notify_characteristic": "aa01", "text": owner, "seconds": 1});
        let result = bench.by(owner, "exchange", 1, args).await.unwrap();
        result["notifications"]
            .as_array()
            .unwrap()
            .iter()
            .map(|it| it["data"]["text"].as_str().unwrap())
            .collect::<String>()
    };
    assert_eq!(tokio::join!(exchange("annika"), exchange("bobbie")), ("annika".into(), "bobbie".into()));
    assert!(!bench.with(1, |it| it.is_notifying()));
}

#[tokio::test(start_paused = true)]
async fn a_link_is_kept_between_calls_until_it_is_idle_or_its_owner_leaves() {
    let bench = Bench::new([station(1)], Settings::default()).await;
    for _ in 0..3 {
        bench.on_it("mtu", json!({})).await.unwrap();
        pass(100).await;
    }
    assert_eq!(bench.with(1, |it| (it.links, it.is_connected())), (1, true));
    pass(30).await;
    assert!(!bench.with(1, |it| it.is_connected()));

    bench.listen("ann", 1).await.unwrap();
    bench.hosted("ble").device.unwrap().owner_left("ann").await;
    pass(1).await;
    assert!(!bench.with(1, |it| it.is_connected()));
}

#[tokio::test(start_paused = true)]
async fn a_subscription_buffers_between_calls_and_counts_what_it_dropped() {
    let bench = Bench::new([station(1)], Settings::default()).await;
    let subscription = bench.listen("ann", 1).await.unwrap();
    for batch in 0..20_u16 {
        bench.with(1, |it| {
            for n in 0..500 {
                it.set(TEMPERATURE, &(batch * 500 + n).to_le_bytes());
            }
        });
        pass(1).await;
    }
    let first = bench.fetch("ann", &subscription, 0).await.unwrap();
    let count = |key: &str| first[key].as_u64().unwrap();
    assert!(count("dropped") > 0);
    assert_eq!(count("dropped") + count("notification_count") + count("waiting"), 10_000);
    assert_eq!(first["notifications"][0]["data"]["hex"], hex::encode((count("dropped") as u16).to_le_bytes()));
    assert_eq!(bench.fetch("ann", &subscription, count("cursor")).await.unwrap()["dropped"], 0);
    assert!(bench.fetch("ann", &subscription, 10_001).await.is_err());

    bench.with(1, Peripheral::drop_link);
    pass(2).await;
    let lost = bench.fetch("ann", &subscription, 9_999).await.unwrap_err();
    assert!(lost.message.contains("lost") && lost.extra["result"]["notification_count"] == 1, "{lost:?}");
}

#[tokio::test(start_paused = true)]
async fn an_owner_has_limits_and_cannot_disturb_another() {
    let mut settings = Settings::default();
    settings.guard.pairing.everywhere = true;
    let bench = Bench::new((1..=5).map(station), settings).await;
    let bobs = bench.listen("bob", 1).await.unwrap();
    for number in [1, 2, 3] {
        bench.listen("ann", number).await.unwrap();
    }
    assert_eq!(bench.listen("ann", 4).await.unwrap_err().code.name(), "busy");
    for _ in 3..10 {
        bench.listen("ann", 1).await.unwrap();
    }
    assert_eq!(bench.listen("ann", 1).await.unwrap_err().code.name(), "busy");
    bench.listen("bob", 4).await.unwrap();
    assert_eq!(bench.listen("bob", 5).await.unwrap_err().code.name(), "busy");
    assert!(bench.read(5).await.is_ok(), "one link is left for typed devices");

    assert!(bench.fetch("ann", &bobs, 0).await.is_err());
    assert_eq!(bench.on_it("unpair", json!({})).await.unwrap_err().code.name(), "busy");
    assert_eq!(bench.on_it("disconnect", json!({})).await.unwrap()["was_kept"], true);
    assert_eq!(bench.by("ann", "connections", 0, json!({})).await.unwrap()["connections"].as_array().unwrap().len(), 2);
    bench.hosted("ble").device.unwrap().owner_left("ann").await;
    pass(30).await;
    bench.with(1, |it| it.set(TEMPERATURE, &[1, 0]));
    assert_eq!(bench.fetch("bob", &bobs, 0).await.unwrap()["notification_count"], 1);
}

#[tokio::test(start_paused = true)]
async fn pairing_needs_the_operators_grant_and_pin() {
    let pair = async |is_granted, pin: Option<&str>| {
        let mut settings = raw();
        settings.guard.pairing.everywhere = is_granted;
        settings.guard.passkeys.extend(pin.map(|pin| (address(1), pin.parse().unwrap())));
        assert!(!format!("{settings:?}").contains("123456"));
        let bench = Bench::new([vault(1)], settings).await;
        let outcome = bench.on_it("pair", json!({})).await;
        (bench, outcome)
    };
    assert_eq!(pair(false, Some("123456")).await.1.unwrap_err().extra["reason"], "guard_denied");
    for pin in [None, Some("000000")] {
        assert_eq!(pair(true, pin).await.1.unwrap_err().extra["reason"], "permission_denied");
    }
    let (bench, paired) = pair(true, Some("123456")).await;
    assert_eq!(paired.unwrap()["changed"], true);
    assert_eq!(bench.on_it("read", json!({"characteristic": "cc01"})).await.unwrap()["data"]["text"], "secret");
    assert!(bench.by("ann", "unpair", 0, json!({"peripheral": "Vault"})).await.is_err());
    assert_eq!(bench.on_it("unpair", json!({})).await.unwrap()["changed"], true);
    assert!(!bench.with(1, |it| it.paired));
}

#[tokio::test(start_paused = true)]
async fn no_operation_takes_a_grant_or_a_pin_and_none_that_changes_things_is_read_only() {
    let hello = Bench::new([], Settings::default()).await.host("ble").hello();
    for arg in hello.operations.iter().flat_map(|operation| &operation.args) {
        let is_right =
            ["allow_write", "allow_raw", "allow_pair", "grant", "passkey"].iter().any(|it| arg.name.contains(it));
        assert!(!is_right && arg.name != "pin", "{}", arg.name);
    }
    for name in ["write", "exchange", "pair", "unpair", "add", "forget"] {
        assert!(!hello.operation(name).unwrap().read_only, "{name}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_link_that_the_last_command_left_to_fall_fails_no_write_or_pairing() {
    let write = json!({"characteristic": "aa01", "hex": "01"});
    let exchange = json!({"write_characteristic": "aa01", "notify_characteristic": "aa01", "hex": "01", "count": 1});
    for (action, args, writes) in [("write", write, 1), ("exchange", exchange, 1), ("pair", json!({}), 0)] {
        let (sim, mut settings) = (Sim::default(), raw());
        settings.guard.pairing.everywhere = true;
        sim.add(echo(1).advertising_while_connected());
        sim.connect(address(1), tokio::sync::broadcast::Sender::new(1)).await.unwrap();
        let bench = Bench::on(sim, settings).await;
        let (outcome, ()) = tokio::join!(bench.on_it(action, args), async {
            pass(2).await;
            bench.with(1, Peripheral::drop_link);
        });
        assert_eq!((outcome.err(), bench.with(1, |it| it.writes.len())), (None, writes), "{action}");
    }
}
