//! `ctl`, `discover` and `simulate`.

use std::{
    io::{BufRead, BufReader},
    process::Stdio,
};

use crate::support::*;

#[test]
fn arguments_take_their_declared_types() {
    let kinds =
        [("pin", "string"), ("n", "int"), ("x", "number"), ("flag", "bool"), ("text", "string"), ("list", "array")];
    let lock = Mock::new("lock")
        .operation("open", kinds.iter().map(|(name, kind)| json!({ "name": name, "type": kind })).collect());
    let mut command = vec!["ctl", "The Lock", "open"];
    command.extend(
        ["pin=0123", "n=007", "x=1.5", "flag=TRUE", "text=a=true", "list=[1]"]
            .into_iter()
            .flat_map(|arg| ["--arg", arg]),
    );
    let ran = Product::new(&[&lock]).run(&command);
    assert_eq!((ran.code, ran.json()), (0, json!({ "ok": true, "action": "open", "device": "lock", "done": "open" })));
    let sent = json!({ "agent": "bmahs-mcp-cli", "pin": "0123", "n": 7, "x": 1.5, "flag": true, "text": "a=true", "list": [1] });
    assert_eq!(lock.seen()[0].params, sent);
}

#[test]
fn a_demo_never_reaches_a_shared_gateway_wherever_the_flags_stand() {
    let lamp = Mock::new("lamp");
    let product = Product::new(&[&lamp]);
    let served = product.http(&[]);
    for line in [
        "--demo --gateway URL ctl lamp on",
        "--demo ctl lamp on --gateway URL",
        "--gateway URL ctl lamp on --demo",
        "--demo connect URL",
    ] {
        let ran = product.run(&line.replace("URL", &served.url()).split(' ').collect::<Vec<_>>());
        assert!(ran.code == 2 && ran.stderr.contains("may be real"), "{line}: {}", ran.stderr);
    }
    assert!(lamp.actions().is_empty());
}

#[test]
fn ctl_releases_even_after_a_failure() {
    let lock = Mock::new("lock").exclusive().on("on", |_, wire| wire.refuse("busy", "No.", json!({})));
    assert_eq!(Product::new(&[&lock]).run(&["ctl", "lock", "on"]).code, 1);
    assert_eq!(lock.actions(), ["occupy", "on", "release"]);
}

#[test]
fn ctl_keeps_a_lease_when_asked_and_takes_its_token_back() {
    for keep in [&["ctl", "lock", "occupy", "--ttl", "300"][..], &["ctl", "lock", "on", "--no-release", "--ttl", "300"]]
    {
        let lock = Mock::new("lock").exclusive();
        let product = Product::new(&[&lock]);
        let token = format!("token={}", product.run(keep).json()["token"].as_str().unwrap());
        assert_eq!((lock.is_held(), &lock.seen()[0].params["ttl"]), (true, &json!(300)));
        assert_eq!(product.run(&["ctl", "lock", "off", "--arg", &token]).code, 0);
        assert_eq!(product.run(&["ctl", "lock", "release"]).code, 2);
        assert_eq!(product.run(&["ctl", "lock", "release", "--arg", "token=wrong"]).code, 1);
        assert!(lock.is_held());
        assert_eq!(product.run(&["ctl", "lock", "release", "--arg", &token]).code, 0);
        assert_eq!((lock.is_held(), lock.tokens().len()), (false, 1));
    }
}

#[cfg(target_os = "linux")]
#[test]
fn output_that_cannot_be_written_is_a_failure_and_loses_no_token() {
    let lock = Mock::new("lock").exclusive();
    let product = Product::new(&[&lock]);
    let onto_full_disk = |args: &[&str]| {
        let full = std::fs::File::options().write(true).open("/dev/full").unwrap();
        let output = product.command(args).stdout(full).output().unwrap();
        let said = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.code() == Some(1) && said.contains("was carried out, but its output"), "{said}");
        said
    };
    onto_full_disk(&["device", "list"]);
    let said = onto_full_disk(&["ctl", "lock", "on", "--no-release"]);
    let result: Value = serde_json::from_str(&said[said.find('{').unwrap()..=said.rfind('}').unwrap()]).unwrap();
    let token = format!("token={}", result["token"].as_str().unwrap());
    assert_eq!((product.run(&["ctl", "lock", "release", "--arg", &token]).code, lock.is_held()), (0, false));
}

#[cfg(unix)]
#[test]
fn promise_5_an_interrupted_ctl_gives_its_lease_back() {
    let lock = Mock::new("lock").exclusive().on("on", |_, _| {});
    let product = Product::new(&[&lock]);
    let child = product.command(&["ctl", "lock", "on", "--no-release"]).stdout(Stdio::piped()).spawn().unwrap();
    lock.await_action("on");
    signal(child.id(), "INT");
    let output = child.wait_with_output().unwrap();
    assert_eq!((output.status.code(), lock.is_held()), (Some(130), false));
    assert!(String::from_utf8_lossy(&output.stdout).contains("outcome-unknown"));
}

#[test]
fn exit_codes_are_the_python_gateways() {
    let product = Product::new(&[]);
    let cases: [(&[&str], i32); 7] = [
        (&["--version"], 0),
        (&["discover"], 1),
        (&["--demo", "discover", "--want", "submarine"], 1),
        (&["ctl", "absent", "on"], 1),
        (&["--demo", "ctl", "demo-light", "on", "--arg", "level"], 1),
        (&["ctl"], 2),
        (&["--nonsense"], 2),
    ];
    for (args, code) in cases {
        assert_eq!(product.run(args).code, code, "{args:?}");
    }
}

#[test]
fn an_unreachable_device_names_the_likely_cause() {
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let ran =
        Product::new(&[]).env("BMAHS_STATIC_DEVICES", &format!("tcp://127.0.0.1:{port}")).run(&["ctl", "lamp", "on"]);
    assert!(ran.stderr.contains("nothing listens there"), "{}", ran.stderr);
}

#[test]
fn the_table_lines_up_chinese_names() {
    let (a, b) = (Mock::new("a").edit(|hello| hello["name"] = "客厅灯".into()), Mock::new("b"));
    let table = Product::new(&[&a, &b]).run(&["discover"]).stdout;
    let column = |line: &str| {
        line[..line.find("online").unwrap()].chars().map(|c| if c.is_ascii() { 1 } else { 2 }).sum::<usize>()
    };
    let rows: Vec<_> = table.lines().skip(1).map(column).collect();
    assert_eq!(rows, [table.find("STATE").unwrap(); 2], "{table}");
}

#[test]
fn the_simulated_house_is_operated_in_every_dialect() {
    for dialect in ["legacy", "1.0", "bmahs/1.1", "1.2"] {
        let product = Product::new(&[]);
        let mut house = product.command(&["simulate", "--protocol", dialect]).stdout(Stdio::piped()).spawn().unwrap();
        let lines = BufReader::new(house.stdout.take().unwrap()).lines().map_while(Result::ok);
        let wanted = lines.filter(|line| line.starts_with("demo-light ") || line.starts_with("demo-panel ")).take(2);
        let addresses: Vec<_> = wanted.map(|line| line.split_once(' ').unwrap().1.to_owned()).collect();
        let product = product.env("BMAHS_STATIC_DEVICES", &addresses.join(";")).expecting(2);
        let mut client = product.serve();
        let results = [
            client.call("demo-light__brightness", json!({ "level": 5 })),
            client.call("bmahs_screenshot", json!({ "device": "Hall panel" })),
        ];
        house.kill().unwrap();
        house.wait().unwrap();
        assert_eq!((&results[0]["level"], &results[1]["codec"]), (&json!(5), &json!("jpeg")), "{dialect}: {results:?}");
    }
}
