//! The host's screens, streams and events, as a client meets them.

use std::{
    io,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use bmahs_device::{
    Call, Code, Context, Device, Endpoint, Event, Events, Fields, Format, Frame, Grants, Hello, Host, Input, Notifier,
    Operation, Outcome, Output, Publisher, Reach, Stream, async_trait, dial_stream, fields,
    protocol::{Address, Dialect, Token},
};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::TcpStream,
    time::{sleep, timeout},
};

const TIMEOUT: Duration = Duration::from_secs(40);

/// Says "hello" on each output, reports what each input brings, and echoes the arguments of its calls.
struct Gadget {
    hello: Hello,
    notifier: Notifier,
    listens: Arc<()>,
    calls: AtomicUsize,
}

#[async_trait]
impl Device for Gadget {
    fn hello(&self) -> Hello {
        self.hello.clone()
    }

    async fn call(&self, call: Call, _: Context) -> Outcome {
        self.notifier.send(Event::new("called", fields! { "calls": self.calls.fetch_add(1, Relaxed) + 1 }));
        Ok(call.args().clone())
    }

    fn frame(&self, max_width: u16) -> Option<Frame> {
        Some(Frame { width: max_width.min(400), height: max_width.min(400) / 2, jpeg: Vec::new() })
    }

    async fn provide(&self, _: Stream, output: &mut Output<'_>) -> io::Result<()> {
        output.write_all(b"hello").await?;
        std::future::pending().await
    }

    async fn consume(&self, _: Stream, input: &mut Input<'_>) -> io::Result<()> {
        loop {
            let mut word = [0; 5];
            input.read_exact(&mut word).await?;
            self.notifier.send(Event::new("heard", fields! { "word": String::from_utf8_lossy(&word) }));
        }
    }

    fn events(&self) -> Option<Events> {
        Some(self.notifier.events())
    }

    async fn listen(&self) {
        let _listening = self.listens.clone();
        std::future::pending::<()>().await;
    }
}

fn gadget(id: &str, declare: impl FnOnce(Hello) -> Hello) -> (Arc<Host>, Arc<Gadget>) {
    let hello = declare(Hello::new(id, "gadget", id, "A gadget.").operations([Operation::new("poke", "Pokes.")]));
    let gadget = Arc::new(Gadget { hello, notifier: Notifier::default(), listens: Arc::default(), calls: 0.into() });
    (Host::with_dialect(gadget.clone(), None), gadget)
}

fn output() -> Endpoint {
    Endpoint::output("out", "audio", "Sound.").format(Format::pcm(8000, 1)).format(Format::pcm(16_000, 1))
}

fn input() -> Endpoint {
    Endpoint::input("in", "audio", "Sound.").format(Format::pcm(16_000, 1))
}

struct Agent {
    name: &'static str,
    host: Arc<Host>,
    token: Option<Token>,
}

impl Agent {
    fn new(name: &'static str, host: &Arc<Host>) -> Self {
        Self { name, host: host.clone(), token: None }
    }

    async fn call(&mut self, action: &str, args: Fields) -> Result<Fields, Code> {
        let context = Context { grants: Grants::Network, ..Context::new(self.name, TIMEOUT) };
        let reply = self.host.call(action, &args, self.token.as_ref(), context).await;
        if reply.token.is_some() {
            self.token = reply.token;
        }
        reply.outcome.map_err(|failure| failure.code)
    }

    async fn start(&mut self) -> TcpStream {
        let address = socket(&self.call("stream.start", fields! {}).await.unwrap()["stream"]);
        let token = if self.host.hello().has_media_handshake() { self.token.as_ref() } else { None };
        let mut stream = dial_stream(address, token).await.unwrap();
        stream.read_exact(&mut [0; 5]).await.unwrap();
        stream
    }

    async fn streams(&mut self) -> Vec<Value> {
        self.call("who", fields! {}).await.unwrap()["streams"].as_array().unwrap().clone()
    }
}

fn socket(uri: &Value) -> SocketAddr {
    uri.as_str().unwrap().parse::<Address>().unwrap().socket().unwrap()
}

async fn closes(mut stream: TcpStream) {
    assert!(!timeout(TIMEOUT, stream.read(&mut [0])).await.unwrap().is_ok_and(|read| read > 0));
}

async fn eventually(mut check: impl AsyncFnMut() -> bool) {
    let checking = async {
        while !check().await {
            sleep(Duration::from_millis(5)).await;
        }
    };
    timeout(TIMEOUT, checking).await.unwrap();
}

#[tokio::test]
async fn a_full_endpoint_ends_its_oldest_stream_or_is_busy() {
    let (host, _) = gadget("a", |hello| hello.endpoint(output().max_sessions(2)));
    let mut ann = Agent::new("ann", &host);
    let mut bob = Agent::new("bob", &host);
    let first = ann.start().await;
    let _second = bob.start().await;
    let _third = bob.start().await;
    closes(first).await;
    assert_eq!(ann.streams().await.iter().map(|stream| &stream["agent"]).collect::<Vec<_>>(), ["bob", "bob"]);

    let (host, _) = gadget("b", |hello| hello.endpoint(output().no_preempt()));
    let mut ann = Agent::new("ann", &host);
    let only = ann.start().await;
    assert_eq!(ann.call("stream.start", fields! {}).await, Err(Code::Busy));
    assert!(host.hello().status.busy);
    drop(only);
    eventually(async || !host.hello().status.busy).await;
}

#[tokio::test(start_paused = true)]
async fn an_address_that_nobody_dials_is_void_after_ten_seconds() {
    let (host, _) = gadget("a", |hello| hello.endpoint(output()));
    let mut ann = Agent::new("ann", &host);
    ann.call("stream.start", fields! {}).await.unwrap();
    sleep(Duration::from_secs(9)).await;
    assert_eq!(ann.streams().await.len(), 1);
    sleep(Duration::from_secs(2)).await;
    assert_eq!(ann.streams().await.len(), 0);
}

#[tokio::test]
async fn a_format_is_one_of_the_endpoints_own() {
    let (host, _) = gadget("a", |hello| hello.endpoint(output()));
    let mut ann = Agent::new("ann", &host);
    let started = ann.call("stream.start", fields! { "media": "audio/pcm", "format": { "sample_rate": 16_000 } }).await;
    assert_eq!(started.unwrap()["format"], Value::from(Format::pcm(16_000, 1)));
    for wrong in
        [fields! { "media": "audio/opus" }, fields! { "format": { "endian": "be" } }, fields! { "endpoint": "x" }]
    {
        assert_eq!(ann.call("stream.start", wrong).await, Err(Code::BadArg));
    }
}

#[tokio::test]
async fn only_its_opener_stops_a_stream() {
    let (host, _) = gadget("a", |hello| hello.endpoint(output()));
    let mut ann = Agent::new("ann", &host);
    let mut bob = Agent::new("bob", &host);
    let stream = ann.start().await;
    let named = fields! { "stream_id": ann.streams().await[0]["id"] };
    assert_eq!(bob.call("stream.stop", fields! {}).await.unwrap()["stopped"], 0);
    assert_eq!(bob.call("stream.stop", named.clone()).await, Err(Code::Denied));
    assert_eq!(ann.call("stream.stop", named).await.unwrap()["stopped"], 1);
    closes(stream).await;
}

#[tokio::test]
async fn a_stream_outlives_the_lease_unless_it_says_otherwise() {
    for (endpoint, left) in [(output(), 1), (output().close_on_release(), 0)] {
        let (host, _) = gadget("a", |hello| hello.exclusive().endpoint(endpoint));
        let mut ann = Agent::new("ann", &host);
        let _stream = ann.start().await;
        ann.call("release", fields! {}).await.unwrap();
        assert_eq!(ann.streams().await.len(), left);
    }
}

#[tokio::test]
async fn in_1_0_a_stream_wants_the_token_and_its_opener_can_stop_it_after_release() {
    let (host, _) = gadget("a", |hello| hello.dialect(Dialect::V1_0).endpoint(output()).endpoint(input()));
    let mut ann = Agent::new("ann", &host);
    let mut bob = Agent::new("bob", &host);
    assert!(host.hello().operation("stream.join").is_none());
    let address = socket(&ann.call("stream.start", fields! {}).await.unwrap()["stream"]);
    assert!(dial_stream(address, Some(&Token::new("wrong"))).await.is_err());
    let mut stream = dial_stream(address, ann.token.as_ref()).await.unwrap();
    stream.read_exact(&mut [0; 5]).await.unwrap();
    assert_eq!(ann.call("stream.start", fields! {}).await, Err(Code::Busy));
    ann.call("release", fields! {}).await.unwrap();
    assert_eq!(ann.streams().await[0]["holder"], "ann");
    assert_eq!(bob.call("stream.stop", fields! {}).await, Err(Code::Unauthorized));
    assert_eq!(ann.call("stream.stop", fields! {}).await.unwrap()["stopped"], 1);
    closes(stream).await;
}

#[tokio::test]
async fn a_sink_joins_an_exclusive_source_and_holds_it_no_longer_than_it_must() {
    let publisher = Publisher::start(Reach::Loopback).await.unwrap();
    let cases = Dialect::ALL
        .map(|dialect| (dialect, output()))
        .into_iter()
        .chain([(Dialect::V1_2, output().close_on_release())]);
    for (dialect, endpoint) in cases {
        let must_hold = endpoint.close_on_release;
        let (source, _) = gadget("mic", |hello| hello.dialect(dialect).exclusive().endpoint(endpoint));
        let (sink, _) = gadget("speaker", |hello| hello.endpoint(input()));
        let (control, _) = publisher.publish(source.clone(), 0).unwrap();
        let mut ann = Agent::new("ann", &sink);
        let mut events = sink.events();
        let peer = |id| fields! { "peer": { "id": id, "control": control.to_string() } };

        assert_eq!(ann.call("stream.join", peer("another")).await, Err(Code::BadArg));
        let joined = ann.call("stream.join", peer("mic")).await.unwrap();
        assert_eq!(joined["format"]["sample_rate"], 16_000);
        assert!(!Value::from(joined).to_string().contains("tcp://"));
        assert_eq!(timeout(TIMEOUT, events.recv()).await.unwrap().unwrap().fields["word"], "hello");
        assert_eq!(source.hello().status.holder.as_deref(), must_hold.then_some("speaker"));
        ann.call("stream.stop", fields! {}).await.unwrap();
        eventually(async || !source.hello().status.busy).await;
    }
}

#[tokio::test]
async fn a_sink_dials_no_name_and_not_its_own_loopback_for_a_stranger() {
    let (sink, _) = gadget("speaker", |hello| hello.endpoint(input()));
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    for host in ["localhost", "127.0.0.1"] {
        let args = fields! { "peer": { "id": "mic", "control": format!("tcp://{host}:{port}") } };
        let from_lan =
            Context { grants: Grants::Network, local_ip: [192, 0, 2, 1].into(), ..Context::new("x", TIMEOUT) };
        assert_eq!(sink.call("stream.join", &args, None, from_lan).await.outcome.unwrap_err().code, Code::Denied);
    }
}

#[tokio::test]
async fn a_touch_is_in_the_pixels_of_the_current_frame() {
    let (host, _) = gadget("a", |hello| hello.screen(400, 200).touch());
    let mut ann = Agent::new("ann", &host);
    ann.call("occupy", fields! {}).await.unwrap();
    assert_eq!(ann.call("tap", fields! { "x": 1, "y": 1 }).await, Err(Code::BadState));
    ann.call("ui.start", fields! { "max_width": 100 }).await.unwrap();
    let swipe = ann.call("swipe", fields! { "x": 0, "y": 10, "x2": 99, "y2": 49 }).await;
    assert_eq!(swipe, Ok(fields! { "x": 2, "y": 42, "x2": 398, "y2": 198 }));
    assert_eq!(ann.call("tap", fields! { "x": 100, "y": 1 }).await, Err(Code::BadArg));
}

#[tokio::test]
async fn no_event_comes_before_a_connections_first_reply_and_a_listener_is_known() {
    let publisher = Publisher::start(Reach::Loopback).await.unwrap();
    let (host, gadget) = gadget("a", |hello| hello);
    let (control, _) = publisher.publish(host, 0).unwrap();
    let (reader, mut writer) = TcpStream::connect(control.socket().unwrap()).await.unwrap().into_split();
    let mut lines = BufReader::new(reader).lines();
    let mut next = async || {
        serde_json::from_str::<Value>(&timeout(TIMEOUT, lines.next_line()).await.unwrap().unwrap().unwrap()).unwrap()
    };
    let request =
        |method| format!("{}\n", json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": { "agent": "ann" } }));
    assert_eq!(next().await["params"]["notifications"], json!(["event"]));
    writer.write_all(request("poke").as_bytes()).await.unwrap();
    assert_eq!(next().await["id"], 1);
    let mut events = [next().await, next().await].map(|event| event["params"].clone());
    events.sort_by_key(|event| event["event"].to_string());
    assert_eq!(events[0], json!({ "event": "called", "calls": 1 }));
    assert_eq!((&events[1]["event"], &events[1]["holder"]), (&json!("occupy"), &json!("ann")));

    assert_eq!(Arc::strong_count(&gadget.listens), 1);
    writer.write_all(request("who").as_bytes()).await.unwrap();
    eventually(async || Arc::strong_count(&gadget.listens) == 2).await;
    drop(writer);
    eventually(async || Arc::strong_count(&gadget.listens) == 1).await;
}

/// The test runs itself again in a network namespace, where it can give the loopback a link-local address.
#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_stream_opens_at_a_link_local_address() {
    const INSIDE: &str = "BMAHS_TEST_IN_NAMESPACE";
    if std::env::var_os(INSIDE).is_none() {
        let script = r#"ip link set lo up && ip address add fe80::1/64 dev lo nodad && exec "$0" link_local"#;
        let mut command = std::process::Command::new("unshare");
        command.args(["--map-root-user", "--net", "sh", "-c", script]).arg(std::env::current_exe().unwrap());
        let ran = command.env(INSIDE, "1").output().unwrap();
        assert!(String::from_utf8_lossy(&ran.stdout).contains("ok. 1 passed"), "{ran:?}");
        return;
    }
    let publisher = Publisher::start(Reach::At(std::net::Ipv6Addr::UNSPECIFIED.into())).await.unwrap();
    let (mic, _) = gadget("mic", |hello| hello.endpoint(output()));
    let port = publisher.publish(mic, 0).unwrap().0.socket().unwrap().port();
    let control: SocketAddr = format!("[fe80::1%1]:{port}").parse().unwrap();
    let (reader, mut writer) = TcpStream::connect(control).await.unwrap().into_split();
    let request = json!({ "jsonrpc": "2.0", "id": 1, "method": "stream.start", "params": { "agent": "ann" } });
    writer.write_all(format!("{request}\n").as_bytes()).await.unwrap();
    let mut lines = BufReader::new(reader).lines();
    let _hello = lines.next_line().await.unwrap();
    let reply: Value = serde_json::from_str(&lines.next_line().await.unwrap().unwrap()).unwrap();
    let address = reply["result"]["stream"].as_str().unwrap_or_default();
    assert!(address.starts_with("tcp://[fe80::1]:"), "{reply}");
    let at = address.parse::<Address>().unwrap().on_host(control).unwrap();
    let mut word = [0; 5];
    dial_stream(at, None).await.unwrap().read_exact(&mut word).await.unwrap();
    assert_eq!(&word, b"hello");
}
