//! A running `http`, and a bare client for it.

use std::{
    collections::HashMap,
    io::{BufRead, BufReader, Read, Write},
    net::TcpStream,
    process::{Child, Stdio},
};

use serde_json::{Value, json};

use super::{PATIENCE, Product, eventually};

pub struct Served {
    child: Child,
    pub port: u16,
    /// Of the link that signs in to the console.
    pub code: String,
}

/// Who a request is from: the headers that go with each.
#[derive(Clone)]
pub struct Caller {
    port: u16,
    headers: Vec<(String, String)>,
}

pub struct Reply {
    pub status: u16,
    headers: HashMap<String, String>,
    body: BufReader<TcpStream>,
}

impl Product {
    /// `http` on a free port, unless `args` name one.
    pub fn http(&self, args: &[&str]) -> Served {
        let mut command = self.command(&["http"]);
        let mut child = command.args(args).env("BMAHS_HTTP_PORT", "0").stderr(Stdio::piped()).spawn().unwrap();
        let mut log = BufReader::new(child.stderr.take().unwrap()).lines().map_while(Result::ok);
        let ready = loop {
            let line = log.next().expect("the gateway starts");
            eprintln!("{line}");
            if line.starts_with("Serving MCP at") {
                break line;
            }
        };
        let code = log.find_map(|line| Some(line.split_once("#code=")?.1.to_owned())).unwrap();
        std::thread::spawn(move || {
            for line in log {
                eprintln!("{line}");
            }
        });
        let port = ready.rsplit(':').next().unwrap().split('/').next().unwrap().parse().unwrap();
        Served { child, port, code }
    }

    /// Runs `token add`.
    pub fn token(&self, args: &[&str]) -> String {
        let ran = self.run(&[&["token", "add"], args].concat());
        assert_eq!((ran.code, ran.stdout.lines().count()), (0, 1), "{}", ran.stderr);
        ran.stdout.trim().into()
    }
}

impl Served {
    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}/mcp", self.port)
    }

    pub fn process(&self) -> u32 {
        self.child.id()
    }

    pub fn anonymous(&self) -> Caller {
        let accept = ("accept".into(), "application/json, text/event-stream".into());
        Caller { port: self.port, headers: vec![accept] }.with("host", &format!("127.0.0.1:{}", self.port))
    }

    pub fn bearer(&self, token: &str) -> Caller {
        self.anonymous().with("authorization", &format!("Bearer {token}"))
    }

    #[cfg(unix)]
    pub fn stop(mut self, signal: &str) -> std::process::ExitStatus {
        super::signal(self.child.id(), signal);
        eventually("the gateway exits", || self.child.try_wait().unwrap().is_some());
        self.child.wait().unwrap()
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Caller {
    pub fn with(&self, name: &str, value: &str) -> Self {
        let others = self.headers.iter().filter(|(own, _)| own != name).cloned();
        Self { port: self.port, headers: others.chain([(name.into(), value.into())]).collect() }
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(own, _)| own == name).map(|(_, value)| &**value)
    }

    /// Sends a request without waiting for its reply. A header whose value is empty is left out.
    ///
    /// It is in HTTP/1.0, whose replies end with the connection and have no chunks.
    pub fn start(&self, method: &str, path: &str, kind: &str, body: &str) -> TcpStream {
        let mut stream = TcpStream::connect(("127.0.0.1", self.port)).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        let given = self.headers.iter().filter(|(_, value)| !value.is_empty());
        let own: String = given.map(|(name, value)| format!("{name}: {value}\r\n")).collect();
        let usual = format!("content-type: {kind}\r\ncontent-length: {}\r\n", body.len());
        stream.write_all(format!("{method} {path} HTTP/1.0\r\n{own}{usual}\r\n{body}").as_bytes()).unwrap();
        stream
    }

    pub fn send(&self, method: &str, path: &str, kind: &str, body: &str) -> Reply {
        Reply::read(self.start(method, path, kind, body))
    }

    pub fn bare(&self, method: &str, path: &str) -> Reply {
        self.send(method, path, "application/json", "")
    }

    /// A request in this caller's session, or with none in the 2026 revision.
    pub fn request(&self, method: &str, params: Value) -> Reply {
        Reply::read(self.start_request(fastrand::u32(..).into(), method, params))
    }

    /// The same, without waiting for the reply.
    pub fn start_request(&self, id: Value, method: &str, mut params: Value) -> TcpStream {
        let mut caller = self.clone();
        if self.header("mcp-session-id").is_none() && method != "initialize" {
            caller = caller.with("mcp-protocol-version", "2026-07-28").with("mcp-method", method);
            caller = params["name"].as_str().into_iter().fold(caller, |caller, name| caller.with("mcp-name", name));
            params["_meta"]["io.modelcontextprotocol/protocolVersion"] = "2026-07-28".into();
            params["_meta"]["io.modelcontextprotocol/clientCapabilities"] = json!({});
        }
        let request = json!({ "jsonrpc": "2.0", "id": id, "method": method, "params": params });
        caller.start("POST", "/mcp", "application/json", &request.to_string())
    }

    pub fn initialize(&self) -> Reply {
        let client = json!({ "name": "test", "version": "1" });
        self.request("initialize", json!({ "protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": client }))
    }

    /// The same caller, in a new session.
    #[track_caller]
    pub fn session(&self) -> Self {
        let reply = self.initialize();
        let caller =
            self.with("mcp-session-id", reply.header("mcp-session-id")).with("mcp-protocol-version", "2025-11-25");
        assert_eq!(caller.post(&json!({ "jsonrpc": "2.0", "method": "notifications/initialized" })).status, 202);
        caller
    }

    /// The status with which a harmless request is answered.
    pub fn status(&self) -> u16 {
        self.request("tools/list", json!({})).status
    }

    pub fn begin(&self, tool: &str, arguments: Value) -> Reply {
        self.request("tools/call", json!({ "name": tool, "arguments": arguments }))
    }

    #[track_caller]
    pub fn call(&self, tool: &str, arguments: Value) -> Value {
        self.begin(tool, arguments).result()
    }

    #[track_caller]
    pub fn ok(&self, tool: &str, arguments: Value) -> Value {
        let result = self.call(tool, arguments);
        assert_eq!(result["ok"], true, "{result}");
        result
    }

    pub fn device_tools(&self) -> Vec<String> {
        let list = self.request("tools/list", json!({})).message().unwrap();
        let names = list["result"]["tools"].as_array().unwrap().iter().map(|tool| tool["name"].as_str().unwrap());
        names.filter(|name| !name.starts_with("bmahs_")).map(Into::into).collect()
    }

    /// The same caller, once it sees this many devices.
    #[track_caller]
    pub fn seeing(self, devices: u64) -> Self {
        eventually("the devices are known", || {
            self.ok("bmahs_devices", json!({ "limit": 1, "detail": true }))["total"] == devices
        });
        self
    }

    pub fn post(&self, message: &Value) -> Reply {
        self.send("POST", "/mcp", "application/json", &message.to_string())
    }
}

impl Reply {
    fn read(stream: TcpStream) -> Self {
        let mut body = BufReader::new(stream);
        let mut head = (&mut body).lines().map(Result::unwrap).take_while(|line| !line.is_empty());
        let status = head.next().unwrap().split(' ').nth(1).unwrap().parse().unwrap();
        let headers = head.map(|line| line.split_once(": ").map(|(name, value)| (name.into(), value.into())).unwrap());
        Self { status, headers: headers.collect(), body }
    }

    #[track_caller]
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).unwrap_or_else(|| panic!("no {name} in a {}: {:?}", self.status, self.headers))
    }

    pub fn text(&mut self) -> String {
        let mut text = String::new();
        self.body.read_to_string(&mut text).unwrap();
        text
    }

    /// The body, or the next message of a stream. `None` at the end.
    pub fn message(&mut self) -> Option<Value> {
        let mut lines = (&mut self.body).lines().map(Result::unwrap);
        lines.find_map(|line| serde_json::from_str(line.trim_start_matches("data:")).ok().filter(Value::is_object))
    }

    /// The JSON of a tool's result.
    #[track_caller]
    pub fn result(&mut self) -> Value {
        let reply = self.message().expect("a reply");
        serde_json::from_str(reply["result"]["content"][0]["text"].as_str().unwrap_or_else(|| panic!("{reply}")))
            .unwrap()
    }
}
