//! `bmahs_stream`.

use std::{
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    sync::mpsc::{Receiver, channel},
    thread,
};

use crate::support::*;

const MIC: &str = "demo-microphone";
const SPEAKER: &str = "demo-speaker";

/// A mock with one endpoint, and the connections made to it.
struct End {
    mock: Mock,
    sockets: Receiver<TcpStream>,
}

impl End {
    fn new(id: &str, dir: &str, format: Value) -> Self {
        Self::on(Mock::new(id), "127.0.0.1", dir, format)
    }

    /// Its stream is said to be on `host`.
    fn on(mock: Mock, host: &'static str, dir: &str, format: Value) -> Self {
        let (listener, (sender, sockets)) = (TcpListener::bind("127.0.0.1:0").unwrap(), channel());
        let port = listener.local_addr().unwrap().port();
        thread::spawn(move || listener.incoming().map_while(Result::ok).try_for_each(|socket| sender.send(socket)));
        let open = if dir == "output" { "stream.start" } else { "stream.accept" };
        let endpoints = json!([{ "id": "line", "dir": dir, "kind": "audio", "media": [format["media"]] }]);
        let mock = mock.operation(open, json!([])).operation("stream.stop", json!([]));
        let opened = json!({ "stream": format!("tcp://{host}:{port}"), "format": format });
        let mock = mock.edit(|hello| hello["endpoints"] = endpoints).on(open, move |_, wire| wire.ok(opened.clone()));
        Self { mock, sockets }
    }

    fn socket(&self) -> TcpStream {
        let socket = self.sockets.recv_timeout(PATIENCE).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket
    }
}

fn pcm(rate: u32) -> Value {
    json!({ "mode": "raw", "media": "audio/L16", "sample_rate": rate, "channels": 2, "bits": 16, "endian": "be" })
}

fn pair() -> (End, End) {
    (End::new("mic", "output", pcm(8000)), End::new("amp", "input", pcm(8000)))
}

fn connect(from: &str, to: &[&str]) -> Value {
    json!({ "action": "connect", "from": from, "to": to })
}

fn list(client: &mut Client) -> Vec<Value> {
    client.ok("bmahs_stream", json!({ "action": "list" }))["streams"].as_array().unwrap().clone()
}

fn ended(client: &mut Client) -> Value {
    client.ok("bmahs_wait", json!({ "cursor": "0", "kinds": ["stream-ended"] }))["events"][0].clone()
}

fn open_on(client: &mut Client, device: &str) -> usize {
    client.ok("bmahs_read", json!({ "device": device, "action": "who" }))["streams"].as_array().unwrap().len()
}

fn rest(mut socket: TcpStream) -> Vec<u8> {
    let mut bytes = Vec::new();
    socket.read_to_end(&mut bytes).unwrap();
    bytes
}

fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(6).fill(&mut bytes);
    bytes
}

/// Streams the microphone to the speaker, and compares what was played with a recording.
fn plays_byte_for_byte(mut client: Client, via: Option<&str>, expected: &str) {
    let clip = client.ok("bmahs_stream", json!({ "action": "record", "from": MIC, "seconds": 1 }));
    let mut wav = hound::WavReader::open(clip["saved_to"].as_str().unwrap()).unwrap();
    assert_eq!((wav.spec().sample_rate, wav.len(), &clip["seconds"]), (16_000, 16_000, &json!(1.0)));
    let second: Vec<_> = wav.samples::<i16>().flat_map(|sample| sample.unwrap().to_le_bytes()).collect();
    assert!(second.iter().any(|byte| *byte != 0));
    client.call("bmahs_release", json!({ "device": MIC }));

    let made = client.ok("bmahs_stream", json!({ "action": "connect", "from": MIC, "to": [SPEAKER], "via": via }));
    assert_eq!(made["streams"][0]["via"], expected);
    eventually("sound is played", || client.ok("demo-speaker__status", json!({}))["bytes"].as_u64() > Some(8000));
    assert_eq!(list(&mut client)[0]["id"], made["streams"][0]["id"]);
    client.fails("bad-arg", "bmahs_stream", connect(MIC, &[SPEAKER]));
    client.ok("bmahs_stream", json!({ "action": "stop", "id": made["streams"][0]["id"] }));
    assert_eq!(ended(&mut client)["reason"], "stopped");
    eventually("both ends are closed", || open_on(&mut client, MIC) + open_on(&mut client, SPEAKER) == 0);

    let played = client.ok("demo-speaker__status", json!({}));
    let sent: Vec<_> = second.into_iter().cycle().take(played["bytes"].as_u64().unwrap() as usize).collect();
    assert_eq!(played["crc32"], crc::Crc::<u32>::new(&crc::CRC_32_ISO_HDLC).checksum(&sent));
    assert!(list(&mut client).is_empty());
}

#[test]
fn microphone_audio_reaches_the_speaker_byte_for_byte_by_join() {
    for dialect in ["1.2", "1.1"] {
        let house = House::new(dialect);
        let product = house.product();
        plays_byte_for_byte(product.serve(), None, "join");
    }
}

#[test]
fn microphone_audio_reaches_the_speaker_byte_for_byte_by_relay() {
    for (dialect, via) in [("1.2", Some("relay")), ("1.1", Some("relay")), ("1.0", None), ("legacy", None)] {
        let house = House::new(dialect);
        let product = house.product();
        plays_byte_for_byte(product.serve(), via, "relay");
    }
    plays_byte_for_byte(Product::new(&[]).demo(), None, "relay");
}

#[test]
fn promise_5_streams_end_when_their_owner_leaves_and_only_then() {
    for (dialect, via) in [("1.2", "join"), ("1.2", "relay"), ("1.0", "relay")] {
        let house = House::new(dialect);
        let (ours, theirs) = (house.product(), house.product());
        let (mut owner, mut other) = (ours.serve(), theirs.serve());
        owner.ok("bmahs_stream", json!({ "action": "connect", "from": MIC, "to": SPEAKER, "via": via }));
        assert_eq!(other.ok("bmahs_stream", json!({ "action": "stop" }))["stopped"], json!([]));
        assert_eq!(open_on(&mut other, SPEAKER), 1);
        drop(owner);
        eventually("both ends are closed", || open_on(&mut other, MIC) + open_on(&mut other, SPEAKER) == 0);
    }
}

#[test]
fn a_joined_stream_that_is_preempted_ends_a_wait() {
    let house = House::new("1.2");
    let (ours, theirs) = (house.product(), house.product());
    let (mut owner, mut other) = (ours.serve(), theirs.serve());
    let first = owner.ok("bmahs_stream", connect(MIC, &[SPEAKER]))["streams"][0]["id"].take();
    let waiting = owner.begin("bmahs_wait", json!({ "device": SPEAKER, "kinds": ["stream-ended"], "cursor": "0" }));
    let second = other.ok("bmahs_stream", connect(MIC, &[SPEAKER]))["streams"][0]["id"].take();
    assert_eq!(owner.finish(waiting)["events"][0]["id"], first);
    assert_ne!(first, second, "an id that a client kept across a restart would name another stream");
    assert_eq!((list(&mut owner).len(), list(&mut other).len()), (0, 1));
}

#[test]
fn each_leg_closes_when_the_other_does() {
    let (mic, amp) = pair();
    let product = Product::new(&[&mic.mock, &amp.mock]);
    let mut client = product.serve();
    client.ok("bmahs_stream", connect("mic", &["amp"]));
    let (mut source, sent) = (mic.socket(), noise(20 << 20));
    let playing = thread::spawn({
        let sink = amp.socket();
        move || rest(sink)
    });
    source.write_all(&sent).unwrap();
    drop(source);
    assert!(playing.join().unwrap() == sent);
    let event = ended(&mut client);
    assert_eq!((&event["reason"], &event["bytes"]), (&json!("the source closed"), &json!(sent.len())));

    client.ok("bmahs_stream", connect("mic", &["amp"]));
    drop(amp.socket());
    assert!(rest(mic.socket()).is_empty());
    mic.mock.await_action("stream.stop");
    // Nothing tells a sink to stop while it may still be playing what it was sent.
    assert!(!amp.mock.actions().contains(&"stream.stop".into()));
}

#[test]
fn a_slow_sink_that_talks_back_gets_the_end_of_a_file_and_the_stream_lasts_until_then() {
    let (mic, amp) = pair();
    let product = Product::new(&[&mic.mock, &amp.mock]);
    let mut client = product.serve();
    client.ok("bmahs_stream", connect("mic", &["amp"]));
    let sent = noise(1 << 20);
    let (mut source, mut sink) = (mic.socket(), amp.socket());
    let mut played = Vec::new();
    thread::scope(|scope| {
        let sent = &sent;
        scope.spawn(move || source.write_all(sent).unwrap());
        while (&sink).take(16 << 10).read_to_end(&mut played).unwrap() > 0 {
            assert_eq!(list(&mut client).len(), 1, "it ended after {} bytes", played.len());
            sink.write_all(b".").unwrap();
            // This is the pace of a device that plays what it reads.
            thread::sleep(std::time::Duration::from_millis(60));
        }
    });
    assert!(played == sent);
    drop(sink);
    assert_eq!(ended(&mut client)["reason"], "the source closed");
}

#[test]
fn promise_8_a_stuck_sink_is_cut_off_and_the_other_gets_every_byte() {
    let ((mic, amp), stuck) = (pair(), End::new("stuck", "input", pcm(8000)));
    let product = Product::new(&[&mic.mock, &amp.mock, &stuck.mock]);
    let mut client = product.serve();
    client.ok("bmahs_stream", connect("mic", &["stuck", "amp"]));
    let (mut source, sink, _unread, sent) = (mic.socket(), amp.socket(), stuck.socket(), noise(48 << 20));
    let playing = thread::spawn(move || rest(sink));
    source.write_all(&sent).unwrap();
    let event = ended(&mut client);
    assert!(event["to"] == "stuck" && event["reason"].as_str().unwrap().contains("behind"), "{event}");
    drop(source);
    assert!(playing.join().unwrap() == sent);
    assert_eq!(mic.mock.actions(), ["stream.start"]);
}

#[test]
fn a_late_sink_shares_the_source_and_starts_with_a_whole_sample() {
    let ((mic, amp), late) = (pair(), End::new("late", "input", pcm(8000)));
    let product = Product::new(&[&mic.mock, &amp.mock, &late.mock]);
    let mut client = product.serve();
    let first = client.ok("bmahs_stream", connect("mic", &["amp"]))["streams"][0]["id"].take();
    let (mut source, mut early) = (mic.socket(), amp.socket());
    source.write_all(b"aaaab").unwrap();
    early.read_exact(&mut [0; 5]).unwrap();
    client.ok("bmahs_stream", connect("mic", &["late"]));
    client.ok("bmahs_stream", json!({ "action": "stop", "id": first }));
    source.write_all(b"bbbcccc").unwrap();
    drop(source);
    assert_eq!((rest(early), rest(late.socket())), (Vec::new(), b"cccc".to_vec()));
    assert_eq!(mic.mock.actions(), ["stream.start"]);
}

#[test]
fn ends_that_do_not_fit_are_refused_and_left_closed() {
    let ((mic, amp), fast) = (pair(), End::new("fast", "input", pcm(48_000)));
    let opus = End::new("opus", "input", json!({ "mode": "framed", "media": "audio/opus" }));
    let screen = End::new("tv", "input", pcm(8000)).mock.edit(|hello| hello["endpoints"][0]["kind"] = "video".into());
    let product = Product::new(&[&mic.mock, &amp.mock, &fast.mock, &opus.mock, &screen]);
    let mut client = product.serve();
    let stray = json!({ "action": "stop", "from": "mic" });
    let misnamed = json!({ "action": "connect", "from": "mic", "to": ["amp"], "from_endpoint": "lin" });
    let unjoinable = json!({ "action": "connect", "from": "mic", "to": ["amp"], "via": "join" });
    let unfit = [&["opus"][..], &["tv"], &["mic"], &["amp", "amp"], &[]].map(|sinks| connect("mic", sinks));
    for arguments in unfit.into_iter().chain([stray, misnamed, unjoinable]) {
        client.fails("bad-arg", "bmahs_stream", arguments);
    }
    assert!(mic.mock.actions().is_empty());
    assert_eq!(client.device("tv")["endpoints"], json!(["line: video sink"]));
    assert!(!client.device_tools().iter().any(|tool| tool.contains("stream")));

    // Only the open streams tell their sample rates.
    let refusal = client.fails("bad-arg", "bmahs_stream", connect("mic", &["amp", "fast"]));
    assert_eq!((&refusal["at"], &refusal["sink_format"]["sample_rate"]), (&json!("fast"), &json!(48_000)));
    for end in [mic, amp, fast] {
        assert!(rest(end.socket()).is_empty());
        end.mock.await_action("stream.stop");
    }
    assert!(list(&mut client).is_empty());
}

#[test]
fn promise_6_no_address_token_or_media_reaches_the_model() {
    let mut format = pcm(8000);
    format["note"] = "also at tcp://127.0.0.1:1".into();
    let mic = End::on(Mock::new("mic").exclusive(), "127.0.0.1", "output", format);
    let amp = End::new("amp", "input", pcm(8000));
    let product = Product::new(&[&mic.mock, &amp.mock]);
    let mut client = product.serve();
    client.transcript.clear();
    client.ok("bmahs_stream", connect("mic", &["amp"]));
    list(&mut client);
    mic.socket().write_all(b"confidential").unwrap();
    assert_eq!(rest(amp.socket()), b"confidential");
    ended(&mut client);
    for secret in ["tcp://", "confidential", &mic.mock.tokens()[0]] {
        assert!(!client.transcript.contains(secret), "{secret}");
    }
}

#[test]
fn promise_11_media_must_be_on_its_devices_host() {
    let (mic, amp) = (End::on(Mock::new("mic"), "127.0.0.2", "output", pcm(8000)), pair().1);
    let product = Product::new(&[&mic.mock, &amp.mock]);
    let refusal = product.serve().fails("stream", "bmahs_stream", connect("mic", &["amp"]));
    assert!(refusal["error"].as_str().unwrap().contains("own host"), "{refusal}");
    assert_eq!((mic.mock.actions(), amp.mock.actions().len()), (vec!["stream.start".into(), "stream.stop".into()], 0));
}

#[test]
fn promise_7_policy_covers_both_ends_by_every_route() {
    let house = House::new("1.2");
    for denied in ["demo-microphone__stream*", "demo-speaker__stream*accept"] {
        let product = house.product().env("BMAHS_TOOL_DENY", denied);
        let mut client = product.serve();
        assert_eq!(client.fails("gateway", "bmahs_stream", connect(MIC, &[SPEAKER]))["reason"], "policy");
        assert_eq!(open_on(&mut client, MIC) + open_on(&mut client, SPEAKER), 0);
    }
    let product = house.product().env("BMAHS_TOOL_DENY", "demo-microphone__stream*");
    let mut client = product.serve();
    client.fails("gateway", "bmahs_stream", json!({ "action": "record", "from": MIC }));
    let control = client.device(MIC)["control"].clone();
    for (id, code) in [(MIC, "gateway"), ("demo-light", "bad-arg")] {
        let args = json!({ "peer": { "id": id, "control": control } });
        client.fails(code, "bmahs_call", json!({ "device": SPEAKER, "action": "stream.join", "args": args }));
    }
    assert_eq!(open_on(&mut client, MIC), 0);

    let product = house.product().env("BMAHS_TOOL_DENY", "*join");
    assert_eq!(product.serve().ok("bmahs_stream", connect(MIC, &[SPEAKER]))["streams"][0]["via"], "relay");
}

#[test]
fn promise_7_a_stream_is_approved_once_before_either_end_is_opened() {
    let (mic, amp) = pair();
    let product = Product::new(&[&mic.mock, &amp.mock]).config("approve = ['amp__stream*']");
    assert_eq!(product.serve().fails("gateway", "bmahs_stream", connect("mic", &["amp"]))["reason"], "approval");

    let mut client = Client::spawn(product.command(&[])).modern(json!({ "elicitation": {} }));
    client.await_devices(2);
    let mut params = json!({ "name": "bmahs_stream", "arguments": connect("mic", &["amp"]) });
    params["requestState"] = client.request("tools/call", params.clone())["result"]["requestState"].clone();
    assert!(mic.mock.actions().is_empty() && amp.mock.actions().is_empty());
    params["inputResponses"] = json!({ "approval": { "action": "accept", "content": { "approve": true } } });
    assert_eq!(client.request("tools/call", params)["result"]["isError"], false);
    assert_eq!([mic.mock.actions(), amp.mock.actions()], [["stream.start"], ["stream.accept"]]);
}

#[test]
fn promise_7_a_running_stream_ends_when_its_source_is_denied() {
    let (mic, amp) = pair();
    let product = Product::new(&[&mic.mock, &amp.mock]);
    let mut client = product.serve();
    client.ok("bmahs_stream", connect("mic", &["amp"]));
    product.rewrite_config("tool_deny = [\"mic__stream*\"]");
    assert!(rest(mic.socket()).is_empty() && rest(amp.socket()).is_empty());
    assert!(ended(&mut client)["reason"].as_str().unwrap().contains("policy"));
}

#[test]
fn promise_2_a_refused_join_is_relayed_and_an_unanswered_one_is_not() {
    for is_answered in [true, false] {
        let (mic, amp) = pair();
        let sink = amp.mock.clone().operation("stream.join", json!([{ "name": "peer", "type": "object" }]));
        let sink = sink.on("stream.join", move |_, wire| match is_answered {
            true => wire.refuse("busy", "I cannot reach it.", json!({})),
            false => wire.close(),
        });
        let product = Product::new(&[&mic.mock, &sink]);
        let mut client = product.serve();
        let result = client.call("bmahs_stream", connect("mic", &["amp"]));
        assert_eq!(
            sink.seen()[0].params["peer"],
            json!({ "id": "mic", "control": mic.mock.address(), "endpoint": "line" })
        );
        if is_answered {
            assert_eq!(result["streams"][0]["via"], "relay");
        } else {
            assert_eq!((&result["code"], mic.mock.actions().len()), (&json!("outcome-unknown"), 0));
            drop(client);
            sink.await_action("stream.stop");
        }
    }
}

#[test]
fn promise_5_a_lease_is_not_idle_while_its_stream_runs() {
    let (mic, amp) = (End::on(Mock::new("mic").exclusive(), "127.0.0.1", "output", pcm(8000)), pair().1);
    let witness = Mock::new("witness").exclusive();
    let product = Product::new(&[&mic.mock, &amp.mock, &witness]).env("BMAHS_AUTO_OCCUPY_TTL", "10");
    let mut client = product.serve();
    client.ok("bmahs_stream", connect("mic", &["amp"]));
    client.ok("witness__on", json!({}));
    witness.await_action("release");
    assert!(mic.mock.is_held() && mic.mock.tokens().len() > 1, "{:?}", mic.mock.actions());
    drop(client);
    assert!(mic.mock.actions().ends_with(&["stream.stop".into(), "release".into()]), "{:?}", mic.mock.actions());
}

#[test]
fn a_clip_is_bounded_and_says_when_it_is_short() {
    let flood = End::new("flood", "output", json!({ "mode": "raw", "media": "audio/mpeg" }));
    let mic = pair().0;
    let product = Product::new(&[&flood.mock, &mic.mock]);
    let mut client = product.serve();
    let record = |from| json!({ "action": "record", "from": from, "seconds": 45 });
    let recording = client.begin("bmahs_stream", record("flood"));
    let (mut source, chunk) = (flood.socket(), noise(1 << 20));
    while source.write_all(&chunk).is_ok() {}
    let clip = client.finish(recording);
    assert_eq!(std::fs::metadata(clip["saved_to"].as_str().unwrap()).unwrap().len(), 32 << 20);
    assert!(clip["note"].as_str().unwrap().contains("32 MiB"));

    let recording = client.begin("bmahs_stream", record("mic"));
    mic.socket().write_all(&[1, 2, 0xff, 0xfe, 9]).unwrap();
    let clip = client.finish(recording);
    let mut wav = hound::WavReader::open(clip["saved_to"].as_str().unwrap()).unwrap();
    assert_eq!(wav.samples().collect::<Result<Vec<i16>, _>>().unwrap(), [0x102, -2]);
    assert!(clip["note"].as_str().unwrap().contains("the source closed"));

    let recording = client.begin("bmahs_stream", record("mic"));
    drop(mic.socket());
    assert_eq!(client.finish(recording)["code"], "stream");
}

#[test]
fn promise_7_a_stream_that_is_denied_while_it_opens_delivers_nothing() {
    for denied in ["mic", "amp"] {
        let (mic, amp) = pair();
        let (slow, wires) = crate::last_check::holding_back(amp.mock.clone(), "stream.accept");
        let product = Product::new(&[&mic.mock, &slow]);
        let mut client = product.serve();
        let call = client.begin("bmahs_stream", connect("mic", &["amp"]));
        let mut source = mic.socket();
        source.write_all(&noise(4000)).unwrap();
        let accept = wires.recv_timeout(PATIENCE).unwrap();
        product.rewrite_config(&format!("tool_deny = ['{denied}__stream.*', '{denied}__on']"));
        eventually("the denial holds", || !client.device_tools().contains(&format!("{denied}__on")));

        let sink = TcpListener::bind("127.0.0.1:0").unwrap();
        accept.ok(json!({ "stream": format!("tcp://{}", sink.local_addr().unwrap()), "format": pcm(8000) }));
        assert_eq!(client.finish(call)["reason"], "policy");
        sink.set_nonblocking(true).unwrap();
        assert!(sink.accept().is_err());
        assert_eq!(slow.actions(), ["stream.accept", "stream.stop"]);
    }
}
