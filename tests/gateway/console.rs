//! The console's routes. `tests/interop/test_console.py` drives its page.

use std::thread;

use crate::support::*;

const ROUTES: [(&str, &str); 13] = [
    ("view", "{}"),
    ("operations", r#"{"device":"lock"}"#),
    ("call", r#"{"device":"lock","action":"on","once":"1"}"#),
    ("screen", r#"{"device":"lock"}"#),
    ("events", r#"{"device":"lock"}"#),
    ("answer", r#"{"id":1,"approve":true}"#),
    ("release", r#"{"device":"lock"}"#),
    ("pause", r#"{"paused":false}"#),
    ("device", r#"{"action":"list"}"#),
    ("rules", r#"{"action":"list"}"#),
    ("feed", "{}"),
    ("plots", r#"{"device":"lock","seconds":3600,"points":10}"#),
    ("export", r#"{"device":"lock"}"#),
];

struct Person(Caller);

impl Person {
    fn sign_in(served: &Served, secret: &str) -> Option<Self> {
        let reply = Self(served.bearer(secret)).post("sign-in", json!({}));
        Some(Self(served.bearer(reply["key"].as_str()?)))
    }

    fn of(served: &Served, devices: usize) -> Self {
        let person = Self::sign_in(served, &served.code).unwrap();
        person.sees(|view| view["known"] == devices);
        person
    }

    fn post(&self, route: &str, body: Value) -> Value {
        self.0.send("POST", &format!("/console/{route}"), "application/json", &body.to_string()).message().unwrap()
    }

    fn call(&self, device: &str, action: &str) -> Value {
        self.post("call", json!({ "device": device, "action": action, "once": fastrand::u64(..).to_string() }))
    }

    #[track_caller]
    fn sees(&self, is_wanted: impl Fn(&Value) -> bool) -> Value {
        let mut view = Value::Null;
        eventually("the view shows it", || {
            view = self.post("view", json!({}));
            is_wanted(&view)
        });
        view
    }

    fn question(&self) -> Value {
        self.sees(|view| view["approvals"][0].is_object())["approvals"][0].clone()
    }
}

fn statuses(caller: &Caller) -> Vec<u16> {
    let status = |(route, body)| caller.send("POST", &format!("/console/{route}"), "application/json", body).status;
    ROUTES.map(status).into()
}

fn lock() -> Mock {
    Mock::new("lock").exclusive()
}

#[test]
fn promise_7_no_agent_gets_into_the_console() {
    let lock = lock();
    let product = Product::new(&[&lock]);
    product.run(&["pause"]);
    let open = product.http(&[]);
    assert_eq!(statuses(&open.anonymous()), [401; ROUTES.len()]);

    let (named, served) = (product.token(&["agent"]), product.http(&["--token", "shared-secret"]));
    for secret in [&named, "shared-secret", "", &open.code] {
        assert_eq!(statuses(&served.bearer(secret)), [401; ROUTES.len()]);
        assert!(Person::sign_in(&served, secret).is_none());
    }
    assert_eq!(served.bearer(&named).seeing(1).call("lock__on", json!({}))["reason"], "paused");
    assert!(lock.actions().is_empty());
}

#[test]
fn promise_7_mcp_takes_none_of_the_consoles_secrets() {
    let product = Product::new(&[]);
    let (token, served) = (product.token(&["ann", "--operator"]), product.http(&[]));
    assert_eq!(served.bearer(&served.code).status(), 401);
    assert_eq!(served.bearer(&token).status(), 401);
    assert_eq!(served.anonymous().status(), 401);
    for secret in [&token, &served.code] {
        assert_eq!(Person::sign_in(&served, secret).unwrap().0.status(), 401);
    }
    assert_eq!(product.run(&["token", "list", "--json"]).json()["tokens"][0]["kind"], "operator");
    assert_eq!(product.run(&["token", "add", "Ann"]).code, 1);
    assert_eq!(product.run(&["token", "add", "bob", "--operator", "--read-only"]).code, 2);
}

#[test]
fn a_link_works_once_and_a_key_until_signing_out() {
    let product = Product::new(&[]);
    let served = product.http(&[]);
    let person = Person::of(&served, 0);
    assert!(Person::sign_in(&served, &served.code).is_none());
    person.post("sign-out", json!({}));
    assert_eq!(statuses(&person.0), [401; ROUTES.len()]);
}

#[test]
fn another_sites_page_gets_nowhere_even_with_a_key() {
    let product = Product::new(&[]);
    let served = product.http(&[]);
    let person = Person::of(&served, 0);
    assert_eq!(statuses(&person.0.with("origin", "https://evil.example")), [403; ROUTES.len()]);
    assert_eq!(statuses(&person.0.with("host", "rebound.example")), [403; ROUTES.len()]);
    let page = served.anonymous().bare("GET", "/");
    assert!(page.header("content-security-policy").contains("frame-ancestors 'none'"));
}

#[test]
fn promise_5_revoking_an_operator_gives_their_devices_back() {
    let lock = lock();
    let product = Product::new(&[&lock]);
    let (token, served) = (product.token(&["ann", "--operator"]), product.http(&[]));
    let person = Person::sign_in(&served, &token).unwrap();
    person.sees(|view| view["known"] == 1);
    assert_eq!(person.call("lock", "occupy")["ok"], true);
    assert!(lock.is_held());
    assert!(lock.seen()[0].params["agent"].as_str().unwrap().ends_with("-console-ann"));
    product.run(&["token", "revoke", "ann"]);
    assert_eq!(statuses(&person.0), [401; ROUTES.len()]);
    eventually("the lock is released", || !lock.is_held());
}

#[test]
fn a_client_that_cannot_ask_waits_for_the_console() {
    let lock = lock();
    let product = Product::new(&[&lock]).config("approve = ['set']");
    let served = product.http(&[]);
    let agent = served.anonymous().session().seeing(1);
    assert_eq!(agent.call("lock__set", json!({ "level": 1 }))["reason"], "approval", "no console is open");

    let person = Person::of(&served, 1);
    for (level, approve) in [(2, false), (3, true)] {
        let result = thread::scope(|scope| {
            let calling = scope.spawn(|| agent.call("lock__set", json!({ "level": level })));
            let question = person.question();
            assert!(question["text"].as_str().unwrap().contains(&format!(r#"{{"level":{level}}}"#)), "{question}");
            assert!(question["text"].as_str().unwrap().starts_with(r#""set" on lock"#), "{question}");
            assert!(question["asker"]["agent_id"].as_str().unwrap().ends_with("-s1"), "{question}");
            assert!(lock.actions().is_empty());
            let answer = || person.post("answer", json!({ "id": question["id"], "approve": approve }))["ok"].clone();
            assert_eq!([answer(), answer()], [true, false]);
            calling.join().unwrap()
        });
        assert_eq!(result["ok"], approve, "{result}");
    }
    assert_eq!(lock.actions(), ["occupy", "set"]);
    let activity = person.post("view", json!({}))["activity"].clone();
    let actions: Vec<_> = activity.as_array().unwrap().iter().map(|record| record["action"].clone()).collect();
    assert_eq!(actions, ["set", "refuse", "set", "approve"]);
    assert_eq!((&activity[1]["args"]["device"], &activity[1]["args"]["action"]), (&json!("lock"), &json!("set")));
}

#[test]
fn the_pause_stops_agents_and_their_questions_but_not_the_operator() {
    let lock = lock();
    let product = Product::new(&[&lock]).config("approve = ['off']");
    let (mut piped, served) = (product.serve(), product.http(&[]));
    let (person, agent) = (Person::of(&served, 1), served.anonymous().session());
    thread::scope(|scope| {
        let calling = scope.spawn(|| agent.call("lock__off", json!({})));
        person.question();
        assert_eq!(person.post("pause", json!({ "paused": true }))["ok"], true);
        assert_eq!(calling.join().unwrap()["reason"], "paused");
    });
    person.sees(|view| view["paused"] == true && view["approvals"] == json!([]));
    assert_eq!(piped.call("lock__on", json!({}))["reason"], "paused");
    assert_eq!(person.call("lock", "on")["ok"], true);
    assert_eq!(lock.actions(), ["occupy", "on", "release"], "a person keeps no lease");

    person.post("pause", json!({ "paused": false }));
    piped.ok("lock__on", json!({}));
}

#[test]
fn a_pause_that_cannot_be_stored_still_holds_here_and_says_so() {
    let lamp = Mock::new("lamp");
    let product = Product::new(&[&lamp]);
    std::fs::create_dir(product.state()).unwrap();
    #[cfg(unix)]
    std::os::unix::fs::symlink("no/such/folder", product.state().join("paused")).unwrap();
    let served = product.http(&[]);
    let person = Person::of(&served, 1);
    let reply = person.post("pause", json!({ "paused": true }));
    assert_eq!(person.post("view", json!({}))["activity"][0]["action"], "pause");
    assert_eq!(reply["ok"], !cfg!(unix), "{reply}");
    assert_eq!(served.anonymous().call("lamp__on", json!({}))["reason"], "paused");
}

#[test]
fn a_demos_pause_is_its_own() {
    let product = Product::new(&[]);
    let served = product.http(&["--demo"]);
    let person = Person::of(&served, 8);
    person.post("pause", json!({ "paused": true }));
    assert_eq!(served.anonymous().call("demo-light__on", json!({}))["reason"], "paused");
    assert!(!product.state().exists());
    product.run(&["pause"]);
    assert_eq!(person.post("pause", json!({ "paused": false }))["ok"], false);
}

#[test]
fn promise_3_a_release_is_reported_as_it_went() {
    let (lock, mute) = (lock(), Mock::new("mute").exclusive().on("release", |_, _| {}));
    let product = Product::new(&[&lock, &mute]);
    let served = product.http(&[]);
    let (person, agent) = (Person::of(&served, 2), served.anonymous().session());
    assert_eq!(person.post("release", json!({ "device": "lock" }))["code"], "no-token");
    agent.ok("bmahs_occupy", json!({ "device": "lock", "ttl": 600 }));
    agent.ok("mute__on", json!({}));

    let view = person.post("view", json!({ "list": { "query": "lock" } }));
    let card = &view["devices"][0];
    assert!(
        card["held_by"]["agent_id"].as_str().unwrap().ends_with("-s1") && card["time_left"].as_u64().unwrap() > 120,
        "{card}"
    );
    assert!(lock.tokens().iter().all(|token| !view.to_string().contains(token)));
    assert_eq!(person.post("release", json!({ "device": "lock" }))["ok"], true);
    assert!(!lock.is_held());
    assert_eq!(person.post("release", json!({ "device": "mute" }))["code"], "held");
}

#[test]
fn the_operators_release_lets_a_waiting_agent_have_the_device() {
    let lock = lock();
    let product = Product::new(&[&lock]);
    let served = product.http(&[]);
    let person = Person::of(&served, 1);
    let holder = served.anonymous().session();
    let waiter = served.anonymous().session();
    holder.ok("bmahs_occupy", json!({ "device": "lock" }));
    std::thread::scope(|scope| {
        scope.spawn(|| waiter.ok("bmahs_occupy", json!({ "device": "lock", "wait": 30 })));
        eventually("the second agent is refused", || lock.actions().len() > 1);
        person.post("release", json!({ "device": "lock" }));
    });
    assert!(lock.is_held(), "{:?}", lock.actions());
}

#[test]
fn promise_2_a_request_that_a_browser_repeats_is_sent_once() {
    let lamp = Mock::new("lamp");
    let product = Product::new(&[&lamp]);
    let served = product.http(&[]);
    let person = Person::of(&served, 1);
    let send =
        || person.post("call", json!({ "device": "lamp", "action": "set", "args": { "level": "7" }, "once": "a" }));
    assert_eq!((&send()["ok"], &send()["code"]), (&json!(true), &json!("outcome-unknown")));
    assert_eq!((lamp.actions(), &lamp.seen()[0].params["level"]), (vec!["set".into()], &json!(7)));
}

#[test]
fn a_press_that_has_waited_out_a_stall_does_nothing_unless_it_pauses() {
    let lamp = Mock::new("lamp");
    let product = Product::new(&[&lamp]);
    let served = product.http(&[]);
    let person = Person::of(&served, 1);
    let calls = json!([{ "device": "lamp", "action": "on" }]);
    served.anonymous().ok("bmahs_rules", json!({ "action": "add", "name": "scene", "calls": calls }));
    let now = person.post("view", json!({}))["now"].as_i64().unwrap();
    let late = now - 90_000;
    let press = |action, time| {
        person.post("call", json!({ "device": "lamp", "action": action, "once": action, "view_time": time }))
    };
    assert_eq!(press("off", now)["ok"], true);
    assert_eq!(press("on", late)["code"], "late");
    let run = json!({ "action": "run", "name": "scene", "calls": [], "once": "run", "view_time": late });
    assert_eq!(person.post("rules", run)["code"], "late");
    let replaced =
        json!({ "action": "run", "name": "scene", "calls": ["lamp off"], "once": "other", "view_time": now });
    assert_eq!(person.post("rules", replaced)["code"], "bad-arg");
    assert_eq!(lamp.actions(), ["off"]);
    assert_eq!(person.post("pause", json!({ "paused": true, "view_time": late }))["ok"], true);
    assert_eq!(person.post("pause", json!({ "paused": false, "view_time": late }))["code"], "late");
    assert_eq!(person.post("view", json!({}))["paused"], true);
}

#[test]
fn promise_7_policy_holds_for_the_console_and_its_own_reads_control_nothing() {
    let refusing = |_: &_, wire: &Wire| wire.refuse("unauthorized", "Occupy first.", json!({}));
    let (lock, hidden) = (lock().on("status", refusing), Mock::new("hidden"));
    let product = Product::new(&[&lock, &hidden]).config("tool_deny = ['off']\n[devices.hidden]\nhidden = true");
    let served = product.http(&[]);
    let person = Person::of(&served, 1);
    assert_eq!(person.call("lock", "off")["reason"], "policy");
    assert_eq!(person.call("hidden", "on")["reason"], "unreachable");
    assert_eq!(person.post("view", json!({ "open": "hidden", "list": { "shown": ["hidden"] } }))["open"], Value::Null);
    let listed = person.post("operations", json!({ "device": "lock" }));
    let names: Vec<_> = listed["operations"].as_array().unwrap().iter().map(|it| it["name"].clone()).collect();
    assert_eq!(names, ["on", "status", "set"]);

    for action in ["on", "status"] {
        assert_eq!(person.post("call", json!({ "device": "lock", "action": action }))["ok"], false);
    }
    assert_eq!(lock.actions(), ["status"]);
}

#[test]
fn cards_keep_their_places_and_come_a_page_at_a_time() {
    let lamps: Vec<_> = (0..70).map(|n| Mock::new(&format!("lamp-{n:02}"))).collect();
    let product = Product::new(&Vec::from_iter(&lamps));
    let served = product.http(&[]);
    let person = Person::of(&served, 70);
    let ids = |list: Value| {
        let view = person.post("view", json!({ "list": list }));
        Vec::from_iter(view["devices"].as_array().unwrap().iter().map(|card| card["id"].as_str().unwrap().to_owned()))
    };
    assert_eq!((ids(json!({})).len(), ids(json!({ "offset": 60 })).len()), (60, 10));
    let kept = ids(json!({ "shown": ["lamp-69", "departed", "lamp-01"] }));
    assert_eq!((&kept[..4], kept.len()), (&["lamp-69", "lamp-01", "lamp-00", "lamp-02"].map(String::from)[..], 59));
}

#[test]
fn a_device_with_a_name_that_is_not_here_has_the_first_card() {
    let lamp = Mock::new("lamp");
    let tables = "[devices.lock]\nname = 'Front door'\n[devices.safe]\nname = 'Safe'\nhidden = true";
    let product = Product::new(&[&lamp]).config(tables);
    let served = product.http(&[]);
    let person = Person::of(&served, 2);
    let cards = |list: Value| -> Value {
        let view = person.post("view", json!({ "list": list }));
        view["devices"].as_array().unwrap().iter().map(|card| json!([card["name"], card["need"]])).collect()
    };
    assert_eq!(cards(json!({})), json!([["Front door", "missing"], ["The lamp", null]]));
    assert_eq!(cards(json!({ "query": "DOOR" })), json!([["Front door", "missing"]]));
    for list in [json!({ "query": "lamp" }), json!({ "type": "light" }), json!({ "offset": 1 })] {
        assert_eq!(cards(list), json!([["The lamp", null]]));
    }
    assert_eq!(person.post("view", json!({ "open": "lock" }))["settings"]["name"], "Front door");
}

#[test]
fn the_page_is_told_which_holders_are_only_viewers() {
    let holders = [("watched", "hub-console-ann.view"), ("used", "hub-http--sly.view")];
    let lamps = holders.map(|(id, holder)| Mock::new(id).edit(move |hello| hello["holder"] = holder.into()));
    let product = Product::new(&[&lamps[0], &lamps[1]]);
    let served = product.http(&[]);
    let person = Person::of(&served, 2);
    for ((id, holder), is_viewer) in holders.into_iter().zip([true, false]) {
        let view = person.sees(|view| {
            view["devices"]
                .as_array()
                .unwrap()
                .iter()
                .any(|card| card["id"] == id && card["holder"]["agent_id"] == holder)
        });
        let card = view["devices"].as_array().unwrap().iter().find(|card| card["id"] == id).unwrap();
        assert_eq!(card["holder_is_viewer"], is_viewer, "{card}");
    }
}

#[test]
fn many_reads_push_nothing_out_of_the_feed() {
    let lamp = Mock::new("lamp");
    let product = Product::new(&[&lamp]).config("tool_deny = ['off']");
    let served = product.http(&[]);
    let person = Person::of(&served, 1);
    person.call("lamp", "on");
    person.call("lamp", "off");
    let agent = served.anonymous().session();
    let reads = vec![json!({ "device": "lamp", "action": "status" }); 50];
    for _ in 0..20 {
        agent.ok("bmahs_batch", json!({ "calls": reads }));
    }
    let activity = person.post("view", json!({}))["activity"].clone();
    assert_eq!((activity.as_array().unwrap().len(), &activity[0]["reason"]), (1, &json!("policy")));
    assert_eq!(person.post("feed", json!({ "only": "controls" }))["entries"][0]["name"], "on");
}

#[test]
fn a_search_of_the_feed_reaches_past_what_the_page_searches() {
    let mut devices: Vec<_> = (0..21).map(|n| Mock::new(&format!("lamp-{n}"))).collect();
    devices.push(Mock::new("door"));
    let product = Product::new(&Vec::from_iter(&devices));
    let served = product.http(&[]);
    let (person, agent) = (Person::of(&served, 22), served.anonymous().session());
    person.call("door", "on");
    for n in 0..21 {
        let controls = vec![json!({ "device": format!("lamp-{n}"), "action": "off" }); 50];
        agent.ok("bmahs_batch", json!({ "calls": controls }));
    }
    let has_door = |words: &str| {
        let feed = person.post("feed", json!({ "words": words }));
        assert!(feed["cut_at"].is_i64());
        feed["entries"].as_array().unwrap().iter().any(|entry| entry["device"] == "door")
    };
    assert_eq!(["", "The DOOR", "window"].map(has_door), [false, true, false]);
}

#[test]
fn the_feed_gets_one_record_of_a_refusal_and_none_of_a_devices_own_forget() {
    let (lock, remote) = (lock(), Mock::new("remote").operation("forget", json!([])));
    let product = Product::new(&[&lock, &remote]);
    let served = product.http(&[]);
    let person = Person::of(&served, 2);
    lock.set_holder(Some("another"));
    assert_eq!(person.call("lock", "on")["code"], "occupied");
    assert_eq!(person.call("remote", "forget")["ok"], true);
    assert_eq!(person.post("device", json!({ "action": "forget", "device": "lock" }))["ok"], true);
    let activity = person.post("view", json!({}))["activity"].clone();
    let summary = |record: &Value| json!([record["device"], record["action"], record["outcome"]]);
    let records: Value = activity.as_array().unwrap().iter().map(summary).collect();
    assert_eq!(records, json!([["lock", "on", "occupied"], ["lock", "forget", "ok"]]));
}

#[test]
fn promise_3_a_control_that_a_killed_gateway_had_sent_is_in_the_feed() {
    let lamp = Mock::new("lamp").on("on", |_, _| {}).on("off", |_, _| {});
    let product = Product::new(&[&lamp]).env("BMAHS_CALL_TIMEOUT", "600");
    let served = product.http(&[]);
    let person = Person::of(&served, 1);
    let send = |action| {
        let params = json!({ "name": "bmahs_call", "arguments": { "device": "lamp", "action": action } });
        served.anonymous().start_request(1.into(), "tools/call", params)
    };
    let abandoned = send("off");
    let view = person.sees(|view| view["activity"][0]["outcome"] == "sent");
    drop(abandoned);
    eventually("the page learns that the call has ended", || {
        let later = person.post("view", json!({ "activity_cursor": view["activity_cursor"] }));
        later["ended_calls"] == json!([view["activity"][0]["call"]])
    });
    let _waiting = send("on");
    person.sees(|view| view["activity"][0]["action"] == "on");
    drop(served);

    let served = product.http(&[]);
    let activity = Person::of(&served, 1).post("view", json!({}))["activity"].clone();
    let [record] = &activity.as_array().unwrap()[..] else { panic!("{activity}") };
    assert_eq!((&record["action"], &record["outcome"]), (&json!("on"), &json!("sent")));
}

#[test]
fn an_agent_has_the_same_names_wherever_the_page_shows_it() {
    let lock = lock();
    let product = Product::new(&[&lock]).config("approve = ['set']\ntool_deny = ['off']");
    let (token, served) = (product.token(&["laptop"]), product.http(&[]));
    let (person, agent) = (Person::of(&served, 1), served.bearer(&token).session());
    let assert_named = |who: &Value| {
        assert_eq!((&who["token_name"], &who["client_name"]), (&json!("laptop"), &json!("test")), "{who}");
    };
    thread::scope(|scope| {
        scope.spawn(|| agent.ok("lock__set", json!({ "level": 1 })));
        let question = person.question();
        assert_named(&question["asker"]);
        person.post("answer", json!({ "id": question["id"], "approve": true }));
    });
    let card = person.post("view", json!({}))["devices"][0].clone();
    assert_named(&card["held_by"]);
    assert_named(&card["holder"]);
    assert_named(&person.post("feed", json!({ "only": "controls" }))["entries"][0]["by"]);

    agent.call("bmahs_call", json!({ "device": "lock", "action": "off" }));
    person.post("release", json!({ "device": "lock" }));
    let calls = json!([{ "device": "lock", "action": "on" }]);
    agent.ok("bmahs_rules", json!({ "action": "add", "name": "later", "when": { "in": "2h" }, "calls": calls }));
    let activity = person.post("view", json!({}))["activity"].clone();
    let [approval, refusal, release, rule] = &activity.as_array().unwrap()[..] else { panic!("{activity}") };
    for who in [&approval["args"], refusal, &release["args"], rule] {
        assert_named(who);
    }
    assert_named(&person.post("rules", json!({ "action": "list" }))["rules"][0]["maker"]);

    agent.ok("bmahs_call", json!({ "device": "notify", "action": "send", "args": { "text": "Done" } }));
    let message = &person.post("feed", json!({ "only": "messages" }))["entries"][0]["value"];
    assert_eq!((&message["token_name"], &message["calls_itself"]), (&json!("laptop"), &json!("test")));
}

#[test]
fn promise_1_the_id_of_a_device_that_has_left_is_not_taken_for_anothers_name() {
    let heater = Mock::new("heater").edit(|hello| hello["name"] = "lamp".into());
    let product = Product::new(&[&heater]);
    let served = product.http(&[]);
    let person = Person::of(&served, 1);
    assert_eq!(person.call("heater", "off")["ok"], true);

    assert_eq!(person.call("lamp", "on")["reason"], "unreachable");
    for route in ["operations", "screen", "events"] {
        assert_eq!(person.post(route, json!({ "device": "lamp" }))["reason"], "unreachable", "{route}");
    }
    let rename = json!({ "action": "set", "device": "lamp", "change": { "name": "Reading lamp" } });
    for request in [rename, json!({ "action": "forget", "device": "lamp" })] {
        assert_eq!(person.post("device", request)["code"], "bad-arg");
    }
    let export = |id| person.post("export", json!({ "device": id })).to_string();
    assert!(export("heater").contains(",control,off,") && !export("lamp").contains("heater"));
    assert_eq!(heater.actions(), ["off"]);
}

#[test]
fn a_card_in_sight_shows_that_another_program_has_let_go() {
    let lock = lock().edit(|hello| hello["holder"] = "another".into());
    lock.set_holder(Some("another"));
    let product = Product::new(&[&lock]);
    let served = product.http(&[]);
    let person = Person::of(&served, 1);
    let holder = |request: Value| person.post("view", request)["devices"][0]["holder"].clone();
    let checks = || lock.actions().iter().filter(|action| *action == "who").count();
    eventually("the holder is known", || holder(json!({}))["agent_id"] == "another");
    assert_eq!(checks(), 0);
    holder(json!({ "in_sight": ["lock"] }));
    lock.await_action("who");

    lock.set_holder(None);
    eventually("Refresh shows it free", || holder(json!({ "in_sight": ["lock"], "max_age_ms": 0 })).is_null());
}

#[test]
fn promise_7_no_route_shows_the_past_of_a_device_that_may_not_be_read() {
    let lamps = [Mock::new("open"), Mock::new("private")];
    let product = Product::new(&[&lamps[0], &lamps[1]]).config("tool_deny = ['private__status']");
    let served = product.http(&[]);
    let person = Person::of(&served, 2);
    for id in ["open", "private"] {
        assert_eq!(person.call(id, "on")["ok"], true);
        person.call(id, "status");
    }
    let feed = person.post("feed", json!({})).to_string();
    assert!(feed.contains(r#""open""#) && !feed.contains("private"), "{feed}");
    let curves = |id| person.post("plots", json!({ "device": id, "seconds": 3600, "points": 10 }))["curves"].clone();
    assert_eq!((&curves("open")[0]["name"], curves("private")), (&json!("level"), json!([])));
    let export = |id| person.post("export", json!({ "device": id }));
    assert!(export("open")["csv"].as_str().unwrap().contains(",control,on,"));
    assert_eq!(export("private")["reason"], "policy");
}

#[test]
fn mcp_may_have_any_path() {
    let product = Product::new(&[]);
    let served = product.http(&["--path", "/"]);
    assert!(served.anonymous().bare("GET", "/console/").text().contains("<title>"));
    assert_eq!(served.anonymous().bare("GET", "/console/assets/none.js").status, 404);
}

#[test]
fn looking_on_breaks_no_batch_where_a_device_takes_a_read_for_a_control() {
    for (holder, failed) in [("hub-console-ann.view", 0), ("hub-console-ann", 1), ("hub-http--sly.view", 1)] {
        let who = move |_: &_, wire: &Wire| wire.ok(json!({ "holder": holder }));
        let lamp = Mock::new("lamp").operation("who", json!([])).on("who", who);
        let calls = ["on", "off"].map(|action| json!({ "device": "lamp", "action": action }));
        let result = Product::new(&[&lamp]).serve().call("bmahs_batch", json!({ "calls": calls }));
        assert_eq!(result["failed"], failed, "{holder}: {result}");
    }
}

#[test]
fn a_card_is_read_only_in_sight_and_follows_an_agents_control_without_an_audit_trail() {
    let lamp = Mock::new("lamp").on("set", |seen, wire| wire.ok(json!({ "level": seen.params["level"] })));
    let product = Product::new(&[&lamp]).env("BMAHS_AUDIT", "off");
    let served = product.http(&[]);
    let person = Person::of(&served, 1);
    let level = |request: Value| person.post("view", request)["devices"][0]["values"][0].clone();
    assert!(level(json!({ "in_sight": ["lamp"], "is_hidden": true })).is_null());
    assert!(lamp.actions().is_empty());
    eventually("the card has its value", || level(json!({ "in_sight": ["lamp"] }))["value"] == 1);

    let agent = served.anonymous().seeing(1);
    agent.call("lamp__set", json!({ "level": 70 }));
    assert_eq!(level(json!({}))["value"], 70);
    agent.call("lamp__off", json!({}));
    assert_eq!(level(json!({}))["doubtful"], true);
    assert_eq!(lamp.actions(), ["status", "set", "off"]);
}
