//! An MCP client on a child's standard input and output.

use std::{
    io::{BufRead, BufReader, Write},
    process::{Child, ChildStdin, Command, ExitStatus, Stdio},
    sync::{
        Arc, Mutex,
        mpsc::{Receiver, channel},
    },
    thread::{self, JoinHandle},
};

use serde_json::{Value, json};

use super::{PATIENCE, eventually};

pub struct Client {
    child: Child,
    input: Option<ChildStdin>,
    lines: Receiver<String>,
    log: Arc<Mutex<String>>,
    log_reader: Option<JoinHandle<()>>,
    last_id: u64,
    /// Messages that nobody has asked for yet.
    pub inbox: Vec<Value>,
    /// Everything that the server has written.
    pub transcript: String,
    /// Sent as `_meta` with every request, as the 2026 revision wants.
    pub meta: Option<Value>,
}

impl Client {
    pub fn spawn(mut command: Command) -> Self {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let output = child.stdout.take().unwrap();
        let errors = child.stderr.take().unwrap();
        let (sender, lines) = channel();
        thread::spawn(move || {
            BufReader::new(output).lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
        });
        let log = Arc::new(Mutex::new(String::new()));
        let growing = log.clone();
        let log_reader = thread::spawn(move || {
            for line in BufReader::new(errors).lines() {
                let line = line.unwrap() + "\n";
                growing.lock().unwrap().push_str(&line);
            }
        });
        let input = child.stdin.take();
        Self {
            child,
            input,
            lines,
            log,
            log_reader: Some(log_reader),
            last_id: 0,
            inbox: Vec::new(),
            transcript: String::new(),
            meta: None,
        }
    }

    pub fn initialize(&mut self, version: &str, capabilities: Value) -> Value {
        let client = json!({ "name": "test", "version": "1" });
        let params = json!({ "protocolVersion": version, "capabilities": capabilities, "clientInfo": client });
        let reply = self.request("initialize", params);
        self.write(&json!({ "jsonrpc": "2.0", "method": "notifications/initialized" }));
        reply["result"].clone()
    }

    /// Speaks the 2026 revision, which has no handshake.
    pub fn modern(mut self, capabilities: Value) -> Self {
        self.meta = Some(json!({
            "io.modelcontextprotocol/protocolVersion": "2026-07-28",
            "io.modelcontextprotocol/clientCapabilities": capabilities,
        }));
        self
    }

    pub fn write(&mut self, message: &Value) {
        self.write_line(&message.to_string());
    }

    pub fn write_line(&mut self, line: &str) {
        self.input.as_mut().unwrap().write_all(format!("{line}\n").as_bytes()).unwrap();
    }

    pub fn send(&mut self, method: &str, mut params: Value) -> u64 {
        self.last_id += 1;
        if let Some(meta) = &self.meta {
            params["_meta"] = meta.clone();
        }
        self.write(&json!({ "jsonrpc": "2.0", "id": self.last_id, "method": method, "params": params }));
        self.last_id
    }

    /// The first message, past or future, that `is_wanted`.
    #[track_caller]
    pub fn receive(&mut self, is_wanted: impl Fn(&Value) -> bool) -> Value {
        loop {
            if let Some(index) = self.inbox.iter().position(&is_wanted) {
                return self.inbox.remove(index);
            }
            let line = self.lines.recv_timeout(PATIENCE).expect("the server says nothing more");
            self.transcript += &line;
            self.inbox.push(serde_json::from_str(&line).unwrap());
        }
    }

    #[track_caller]
    pub fn reply(&mut self, id: u64) -> Value {
        self.receive(|message| message["id"] == id && message.get("method").is_none())
    }

    #[track_caller]
    pub fn notification(&mut self, method: &str) -> Value {
        self.receive(|message| message["method"] == method)["params"].clone()
    }

    #[track_caller]
    pub fn request(&mut self, method: &str, params: Value) -> Value {
        let id = self.send(method, params);
        self.reply(id)
    }

    /// Starts a tool call, for [`finish`](Self::finish).
    pub fn begin(&mut self, tool: &str, arguments: Value) -> u64 {
        self.send("tools/call", json!({ "name": tool, "arguments": arguments }))
    }

    /// The JSON of a tool's result.
    #[track_caller]
    pub fn finish(&mut self, id: u64) -> Value {
        let reply = self.reply(id);
        let text = reply["result"]["content"][0]["text"].as_str().unwrap_or_else(|| panic!("no result: {reply}"));
        let result: Value = serde_json::from_str(text).unwrap();
        assert_eq!(reply["result"]["isError"], result["ok"] != true, "{reply}");
        result
    }

    #[track_caller]
    pub fn call(&mut self, tool: &str, arguments: Value) -> Value {
        let id = self.begin(tool, arguments);
        self.finish(id)
    }

    /// A call that must succeed.
    #[track_caller]
    pub fn ok(&mut self, tool: &str, arguments: Value) -> Value {
        let result = self.call(tool, arguments);
        assert_eq!(result["ok"], true, "{result}");
        result
    }

    /// A call that must fail with `code`.
    #[track_caller]
    pub fn fails(&mut self, code: &str, tool: &str, arguments: Value) -> Value {
        let result = self.call(tool, arguments);
        assert_eq!((&result["ok"], &result["code"]), (&json!(false), &json!(code)), "{result}");
        result
    }

    pub fn cancel(&mut self, id: u64) {
        self.write(&json!({ "jsonrpc": "2.0", "method": "notifications/cancelled", "params": { "requestId": id } }));
    }

    pub fn tools(&mut self) -> Vec<Value> {
        self.request("tools/list", json!({}))["result"]["tools"].as_array().unwrap().clone()
    }

    /// The listed tools, less the fixed ones.
    pub fn device_tools(&mut self) -> Vec<String> {
        let names = self.tools().into_iter().map(|tool| tool["name"].as_str().unwrap().to_owned());
        names.filter(|name| !name.starts_with("bmahs_")).collect()
    }

    /// Its full record in `bmahs_devices`, or null.
    pub fn device(&mut self, id: &str) -> Value {
        let listed = self.ok("bmahs_devices", json!({ "query": id, "detail": true }));
        listed["devices"].as_array().unwrap().iter().find(|device| device["id"] == id).cloned().unwrap_or_default()
    }

    #[track_caller]
    pub fn await_devices(&mut self, count: usize) {
        eventually("the devices are known", || {
            self.ok("bmahs_devices", json!({ "limit": 1, "detail": true }))["total"].as_u64() >= Some(count as u64)
        });
    }

    /// Waits until the server has logged `text` this many times.
    #[track_caller]
    pub fn await_log(&self, text: &str, count: usize) {
        eventually(text, || self.log.lock().unwrap().matches(text).count() >= count);
    }

    pub fn process(&self) -> u32 {
        self.child.id()
    }

    pub fn kill(mut self) {
        self.child.kill().unwrap();
    }

    pub fn close_input(&mut self) {
        self.input = None;
    }

    /// Waits for the server to exit by itself, and gives its log.
    pub fn exit(&mut self) -> (ExitStatus, String) {
        eventually("the server exits", || self.child.try_wait().unwrap().is_some());
        self.log_reader.take().unwrap().join().unwrap();
        (self.child.wait().unwrap(), self.log.lock().unwrap().clone())
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        // Not a kill at once, so that it removes its scratch folder.
        self.close_input();
        while self.lines.recv_timeout(std::time::Duration::from_secs(5)).is_ok() {}
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
