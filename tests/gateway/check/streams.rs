//! The scripted device's screen, and its microphone or speaker.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    sync::{Arc, Weak},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use image::{RgbImage, codecs::jpeg::JpegEncoder};

use super::device::Device;
use crate::support::{Value, json};

const TICK: Duration = Duration::from_millis(25);

/// Dropping it ends the stream.
pub struct Stream {
    pub is_screen: bool,
    address: String,
    agent: String,
    serving: JoinHandle<io::Result<()>>,
    _wanted: Arc<()>,
}

impl Device {
    /// `None` means busy.
    pub fn stream(&self, streams: &mut Vec<Stream>, method: &str, agent: &str, token: Option<String>) -> Option<Value> {
        let is_screen = method.starts_with("ui.");
        let keeps_old = match method {
            "ui.start" => self.has("two screens"),
            "ui.stop" => self.has("ui.stop does nothing"),
            "stream.start" if self.has("is full") && streams.iter().any(|stream| !stream.is_screen) => return None,
            "stream.start" => self.has("no session limit"),
            _ => self.has("stream.stop does nothing"),
        };
        streams.retain(|stream| keeps_old || stream.is_screen != is_screen);
        if method.ends_with("stop") {
            return Some(json!({}));
        }
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = format!("tcp://{}", listener.local_addr().unwrap());
        let wanted = Arc::new(());
        let is_wanted = Arc::downgrade(&wanted);
        let device = self.clone();
        let viewer_token = if is_screen { token } else { None };
        let serving = thread::spawn(move || device.serve(listener, viewer_token, is_wanted));
        streams.push(Stream { is_screen, address: address.clone(), agent: agent.into(), serving, _wanted: wanted });
        let endian = (!self.has("no endian")).then_some("be");
        Some(match is_screen {
            true => {
                let preview = self.has("picture in json").then_some("/9j/4AAQ");
                json!({ "ui": address, "width": 16, "height": 8, "codec": "jpeg", "fps": 5, "preview": preview })
            }
            false => json!({ "stream": address, "format": {
                "mode": "raw", "media": "audio/L16", "sample_rate": 8000, "channels": 1, "bits": 16, "signed": true,
                "endian": endian,
            }}),
        })
    }

    /// `None` means that the source could not be reached.
    pub fn join(&self, streams: &mut Vec<Stream>, agent: &str, peer: &Value) -> Option<Value> {
        let dial = |address: &Value| TcpStream::connect(address.as_str()?.strip_prefix("tcp://")?).ok();
        let mut control = dial(&peer["control"])?;
        if self.has("join is kept out") {
            return None;
        }
        let own = if self.has("joins as its caller") { agent } else { "gadget" };
        let params = json!({ "agent": own, "endpoint": peer["endpoint"] });
        writeln!(control, "{}", json!({ "jsonrpc": "2.0", "id": 1, "method": "stream.start", "params": params }))
            .ok()?;
        let reply: Value = serde_json::from_str(&BufReader::new(control).lines().nth(1)?.ok()?).ok()?;
        let source = if self.has("join pulls nothing") { None } else { dial(&reply["result"]["stream"]) };
        let outlives = self.has("join outlives stop");
        let wanted = Arc::new(());
        let is_wanted = Arc::downgrade(&wanted);
        let serving = thread::spawn(move || {
            while is_wanted.strong_count() > 0 {
                thread::sleep(TICK);
            }
            match source {
                Some(mut source) if outlives => source.read_exact(&mut [0]),
                _ => Ok(()),
            }
        });
        streams.push(Stream {
            is_screen: false,
            address: String::new(),
            agent: agent.into(),
            serving,
            _wanted: wanted,
        });
        Some(json!({ "format": reply["result"]["format"], "streams": [] }))
    }

    /// With a `token` it is the screen.
    fn serve(&self, listener: TcpListener, token: Option<String>, wanted: Weak<()>) -> io::Result<()> {
        // Looking at the state is what ends a lease that has run out.
        let is_wanted = || {
            drop(self.state());
            wanted.strong_count() > 0
        };
        let start = Instant::now();
        listener.set_nonblocking(true)?;
        let mut peer = loop {
            let is_late = token.is_none() && start.elapsed().as_secs() >= 10 && !self.has("address never times out");
            if is_late || !is_wanted() {
                return Ok(());
            }
            match listener.accept() {
                Ok((peer, _)) => break peer,
                Err(_) => thread::sleep(TICK),
            }
        };
        peer.set_nonblocking(false)?;
        let payload = match &token {
            Some(token) => self.greet_viewer(&mut peer, token)?,
            None if self.has("media handshake") => Vec::new(),
            None => vec![0; 400],
        };
        while is_wanted() {
            peer.write_all(&payload)?;
            thread::sleep(TICK);
        }
        Ok(())
    }

    /// Returns a frame.
    fn greet_viewer(&self, peer: &mut TcpStream, token: &str) -> io::Result<Vec<u8>> {
        let mut length = [0];
        peer.read_exact(&mut length)?;
        let mut shown = vec![0; length[0].into()];
        peer.read_exact(&mut shown)?;
        if shown != token.as_bytes() && !self.has("any viewer") {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        peer.write_all(&[0])?;
        let mut picture = Vec::new();
        JpegEncoder::new(&mut picture).encode_image(&RgbImage::new(16, 8)).unwrap();
        if self.has("not jpeg") {
            picture.fill(7);
        }
        let width = if self.has("wrong frame size") { 32 } else { 16 };
        Ok([&(picture.len() as u32).to_be_bytes()[..], &[0, width, 0, 8, 1, 1], &picture].concat())
    }
}

impl Stream {
    pub fn is_live(&self) -> bool {
        !self.serving.is_finished()
    }

    pub fn listed(&self, device: &Device) -> Option<Value> {
        let at = device.has("who shows the address").then_some(&self.address);
        (!self.is_screen).then(|| json!({ "id": "s", "endpoint": "mic", "agent": self.agent, "since": 1, "at": at }))
    }
}
