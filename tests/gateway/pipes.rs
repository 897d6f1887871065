//! Standard streams that nobody reads, or that close.

use std::{
    io::{BufRead, BufReader, Write},
    os::{fd::OwnedFd, unix::net::UnixStream},
    process::{Child, Command, Stdio},
};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::support::*;

/// The binary, spoken to in the 2026 revision. Its output is read only when a test says so.
struct Piped(Child);

impl Piped {
    fn spawn(command: &mut Command) -> Self {
        Self(command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap())
    }

    fn write(&mut self, message: &Value) {
        self.0.stdin.as_mut().unwrap().write_all(format!("{message}\n").as_bytes()).unwrap();
    }

    fn begin(&mut self, id: usize, device: &str, action: &str) {
        let meta = json!({
            "io.modelcontextprotocol/protocolVersion": "2026-07-28",
            "io.modelcontextprotocol/clientCapabilities": {},
        });
        let params =
            json!({ "name": "bmahs_call", "arguments": { "device": device, "action": action }, "_meta": meta });
        self.write(&json!({ "jsonrpc": "2.0", "id": id, "method": "tools/call", "params": params }));
    }

    fn cancel(&mut self, id: usize) {
        self.write(&json!({ "jsonrpc": "2.0", "method": "notifications/cancelled", "params": { "requestId": id } }));
    }

    /// Reads until this many replies have come, and returns how many were successes.
    fn read(&mut self, replies: usize) -> usize {
        let output = self.0.stdout.as_mut().unwrap();
        let patience = Timespec::try_from(PATIENCE).unwrap();
        assert_eq!(poll(&mut [PollFd::new(output, PollFlags::IN)], Some(&patience)), Ok(1), "no reply came");
        let lines = BufReader::new(output).lines().take(replies);
        lines.filter(|line| line.as_ref().unwrap().contains(r#""isError":false"#)).count()
    }

    /// Waits until the gateway knows the device.
    fn await_device(&mut self, device: &str) {
        eventually("the device is known", || {
            self.begin(0, device, "who");
            self.read(1) == 1
        });
    }

    fn await_exit(&mut self) {
        eventually("it exits", || self.0.try_wait().unwrap().is_some());
    }
}

impl Drop for Piped {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Runs `check` with a client of `serve` and then with one of `connect`, each once it knows the devices.
fn on_both_fronts(devices: &[&Mock], ids: &[&str], check: impl Fn(Piped)) {
    let product = Product::new(devices);
    let served = product.http(&[]);
    for args in [&["serve"][..], &["connect", &served.url()]] {
        let mut client = Piped::spawn(&mut product.command(args));
        for id in ids {
            client.await_device(id);
        }
        check(client);
    }
}

fn count(device: &Mock, action: &str) -> usize {
    device.actions().iter().filter(|seen| *seen == action).count()
}

fn wordy_lock() -> Mock {
    Mock::new("lock").exclusive().on("status", |_, wire| wire.ok(json!({ "text": "x".repeat(20_000) })))
}

/// Returns both ends of a stream into which nothing more fits.
fn full_stream() -> (UnixStream, OwnedFd) {
    let (unread, mut full) = UnixStream::pair().unwrap();
    full.set_nonblocking(true).unwrap();
    while full.write(&[b'\n'; 512]).is_ok() {}
    full.set_nonblocking(false).unwrap();
    (unread, full.into())
}

#[test]
fn requests_wait_while_replies_are_unread_and_can_be_cancelled_meanwhile() {
    const READS: usize = 600;
    const MARKER: usize = 1000;
    let lock = wordy_lock();
    let lamp = Mock::new("lamp").on("off", |_, _| {});
    on_both_fronts(&[&lock, &lamp], &["lock", "lamp"], |mut client| {
        let markers = count(&lamp, "off");
        client.begin(MARKER, "lamp", "off");
        eventually("the marker is sent", || count(&lamp, "off") > markers);
        let before = count(&lock, "status");
        for id in 1..=READS {
            client.begin(id, "lock", "status");
        }
        // The lamp is free, so a gateway without a limit would send this as soon as it had read it.
        client.begin(READS + 1, "lamp", "on");
        eventually("the first reads are served", || count(&lock, "status") - before >= 255);
        // Giving up a call closes its connection. That shows that all the earlier requests have been read.
        client.cancel(MARKER);
        eventually("the marker is given up", || lamp.connections().1 == 0);
        eventually("the marker's place is taken", || count(&lock, "status") - before >= 256);
        assert!(count(&lock, "status") - before < 320);
        client.cancel(READS + 1);
        assert_eq!(client.read(READS), READS);
        client.await_device("lamp");
        assert_eq!(count(&lamp, "on"), 0);
    });
}

#[test]
fn promise_5_the_end_of_input_is_seen_behind_unread_replies() {
    let lock = wordy_lock();
    on_both_fronts(&[&lock], &["lock"], |mut client| {
        client.begin(1, "lock", "on");
        assert_eq!(client.read(1), 1);
        for id in 2..600 {
            client.begin(id, "lock", "status");
        }
        client.0.stdin = None;
        client.await_exit();
        eventually("the lease is given back", || !lock.is_held());
    });
}

#[test]
fn the_last_request_of_a_client_that_died_during_a_stall_is_not_sent() {
    let lamp = Mock::new("lamp");
    on_both_fronts(&[&lamp], &["lamp"], |mut client| {
        signal(client.0.id(), "STOP");
        client.begin(1, "lamp", "on");
        client.0.stdin = None;
        client.0.stdout = None;
        // This is the stall.
        std::thread::sleep(std::time::Duration::from_millis(700));
        signal(client.0.id(), "CONT");
        client.await_exit();
    });
    eventually("the device has read all that was sent", || lamp.connections().1 == 0);
    assert_eq!(count(&lamp, "on"), 0);
}

#[test]
fn promise_5_a_full_standard_error_stops_neither_calls_nor_a_signal() {
    let lock = Mock::new("lock").exclusive();
    let product = Product::new(&[&lock]).env("BMAHS_LOG_LEVEL", "debug");
    let (_unread, full) = full_stream();
    let mut client = Piped::spawn(product.command(&["serve"]).stderr(full));
    client.await_device("lock");
    // A reload is logged.
    product.rewrite_config("tool_deny = ['off']");
    eventually("the file is read again", || {
        client.begin(1, "lock", "off");
        client.read(1) == 0
    });
    client.begin(2, "lock", "on");
    assert_eq!(client.read(1), 1);
    signal(client.0.id(), "TERM");
    client.await_exit();
    assert!(!lock.is_held());
}

#[test]
fn a_log_that_was_held_up_arrives_when_it_is_read() {
    let product = Product::new(&[]);
    let (unread, full) = full_stream();
    unread.set_read_timeout(Some(PATIENCE)).unwrap();
    // `connect` logs the refusal before it answers.
    let served = product.http(&["--token", "sesame"]);
    let mut client = Piped::spawn(product.command(&["connect", &served.url()]).stderr(full));
    client.begin(1, "lamp", "on");
    assert_eq!(client.read(1), 0);
    assert!(BufReader::new(unread).lines().any(|line| line.unwrap().contains("needs a valid token")));
}

#[test]
fn a_hang_up_stops_it_except_under_nohup() {
    let lamp = Mock::new("lamp");
    let product = Product::new(&[&lamp]);
    let mut plain = product.command(&["serve"]);
    let mut nohup = Command::new("nohup");
    nohup.arg(plain.get_program()).args(plain.get_args());
    for (name, value) in plain.get_envs() {
        match value {
            Some(value) => nohup.env(name, value),
            None => nohup.env_remove(name),
        };
    }
    let mut survivor = Piped::spawn(&mut nohup);
    let mut victim = Piped::spawn(&mut plain);
    for client in [&mut survivor, &mut victim] {
        client.await_device("lamp");
        signal(client.0.id(), "HUP");
    }
    victim.await_exit();
    survivor.begin(1, "lamp", "on");
    assert_eq!(survivor.read(1), 1);
}

/// Queues `on` behind more reads than are served at once. A cancelled `off` behind it shows that it has been read.
fn queue_a_control(product: &Product, client: &mut Piped, lock: &Mock) {
    client.await_device("lock");
    for id in 1..=400 {
        client.begin(id, "lock", "status");
    }
    client.begin(401, "lock", "on");
    client.begin(402, "lock", "off");
    client.write(&json!({ "jsonrpc": "2.0", "method": "notifications/cancelled", "params": { "requestId": 402 } }));
    eventually("the cancelled call is recorded", || cancelled(product) == ["off"]);
    assert_eq!(count(lock, "on"), 0);
}

fn cancelled(product: &Product) -> Vec<String> {
    let trail = product.run(&["audit", "--json"]).stdout;
    let records = trail.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let controls = records.filter(|record| record["reason"] == "cancelled" && record["action"] != "status");
    controls.map(|record| record["action"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn promise_7_a_control_behind_unread_replies_does_not_outlive_a_pause() {
    let lock = wordy_lock();
    let product = Product::new(&[&lock]);
    let mut client = Piped::spawn(&mut product.command(&["serve"]));
    queue_a_control(&product, &mut client, &lock);
    for command in ["pause", "resume"] {
        assert_eq!(product.run(&[command]).code, 0);
    }
    assert_eq!(client.read(401), 400);
    assert_eq!(count(&lock, "on"), 0);
}

#[test]
fn a_control_behind_unread_replies_is_not_sent_once_its_time_is_up() {
    let lock = wordy_lock();
    let product = Product::new(&[&lock]).env("BMAHS_CALL_TIMEOUT", "3");
    let mut client = Piped::spawn(&mut product.command(&["serve"]));
    queue_a_control(&product, &mut client, &lock);
    // This is the time for which the client does not read.
    std::thread::sleep(std::time::Duration::from_millis(3100));
    client.read(401);
    assert_eq!(count(&lock, "on"), 0);
    eventually("it is recorded", || cancelled(&product) == ["off", "on"]);
}

#[test]
fn a_control_that_is_still_queued_when_its_client_leaves_is_recorded() {
    let lock = wordy_lock();
    let product = Product::new(&[&lock]);
    let mut client = Piped::spawn(&mut product.command(&["serve"]));
    queue_a_control(&product, &mut client, &lock);
    client.0.stdin = None;
    client.await_exit();
    assert_eq!(cancelled(&product), ["off", "on"]);
}
