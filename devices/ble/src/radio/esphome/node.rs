//! Connects to an ESPHome node and asks what it is. Nothing here subscribes, so nothing disturbs another client.

use std::time::Duration;

use bmahs_ble_decode::Address;
use bmahs_protocol::text::brief;
use futures_util::{SinkExt, StreamExt};
use tokio::{
    net::{
        TcpStream,
        tcp::{OwnedReadHalf, OwnedWriteHalf},
    },
    time::timeout,
};
use tokio_util::codec::{FramedRead, FramedWrite};

use super::{
    codec::{Codec, Handshake},
    error::ProxyError,
    messages::{Authenticated, Capabilities, DeviceInfo, Frame, Hello, SlotState, Version, feature, id},
    settings::ProxySettings,
};
use crate::radio::Slots;

/// Connecting, the handshake and the node's answers take no longer than this together.
const OPEN_TIMEOUT: Duration = Duration::from_secs(6);
const MAX_TEXT_BYTES: usize = 64;
/// ESPHome's own client refuses a higher major version too.
const MAX_MAJOR_VERSION: u32 = 2;
/// A node with this version of the API says what its proxy can do in a message of its own.
const CAPABILITIES_VERSION: (u32, u32) = (1, 15);
/// No firmware has more slots.
pub const MAX_SLOTS: usize = 9;

/// This is what a node says of itself. Any of the texts may be empty.
#[derive(Clone, Debug, PartialEq)]
pub struct NodeInfo {
    pub name: String,
    pub friendly_name: String,
    /// The node's configuration suggests this room.
    pub area: String,
    /// This is the version of ESPHome.
    pub version: String,
    /// This is the MAC address of its network interface, which identifies the node.
    pub mac: Address,
    pub bluetooth_mac: Option<Address>,
    /// It had these slots when it was asked. Some firmware tells only its subscriber.
    pub slots: Option<Slots>,
    pub(super) features: u32,
}

/// This is a connection to a node.
pub struct Wire {
    pub reader: FramedRead<OwnedReadHalf, Codec>,
    pub writer: FramedWrite<OwnedWriteHalf, Codec>,
}

/// Asks a node what it is, without taking it from whoever uses it.
pub async fn probe(settings: &ProxySettings) -> Result<NodeInfo, ProxyError> {
    let (mut wire, node) = open(settings).await?;
    // Without a goodbye, the node would log a warning.
    _ = wire.send([Frame::empty(id::GOODBYE_REQUEST)]).await;
    Ok(node)
}

/// Connects and greets the node, and fails unless it is the one that is meant.
pub async fn open(settings: &ProxySettings) -> Result<(Wire, NodeInfo), ProxyError> {
    let opening = async {
        let mut wire = Wire::connect(settings).await?;
        let node = wire.greet().await?;
        if settings.mac.is_some_and(|mac| mac != node.mac) {
            return Err(ProxyError::OtherNode(node.mac));
        }
        Ok((wire, node))
    };
    timeout(OPEN_TIMEOUT, opening).await.map_err(|_| ProxyError::silent())?
}

impl NodeInfo {
    pub fn is_proxy(&self) -> bool {
        self.has(feature::SCANNING)
    }

    /// Returns false if the proxy only listens.
    pub fn can_connect(&self) -> bool {
        self.has(feature::CONNECTIONS | feature::CONNECTION_TYPES)
    }

    pub fn can_pair(&self) -> bool {
        self.can_connect() && self.has(feature::PAIRING)
    }

    pub(super) fn has(&self, features: u32) -> bool {
        self.features & features == features
    }

    pub(super) fn new(info: &DeviceInfo) -> Result<Self, ProxyError> {
        let Ok(mac) = info.mac.parse() else {
            return Err(ProxyError::Protocol("it gives no MAC address".into()));
        };
        // Before there were flags, each version of the proxy added the feature that now has the next bit.
        let legacy_features = (1 << info.legacy_proxy_version.min(5)) - 1;
        Ok(Self {
            name: brief(&info.name, MAX_TEXT_BYTES),
            friendly_name: brief(&info.friendly_name, MAX_TEXT_BYTES),
            area: brief(&info.area, MAX_TEXT_BYTES),
            version: brief(&info.version, MAX_TEXT_BYTES),
            mac,
            bluetooth_mac: info.bluetooth_mac.parse().ok(),
            slots: None,
            features: if info.features == 0 { legacy_features } else { info.features },
        })
    }
}

impl Wire {
    async fn connect(settings: &ProxySettings) -> Result<Self, ProxyError> {
        let stream = TcpStream::connect(settings.address.to_string()).await?;
        stream.set_nodelay(true)?;
        let (reader, writer) = stream.into_split();
        let codec = if settings.key.is_some() { Codec::Handshake } else { Codec::Plaintext };
        let mut wire = Self { reader: FramedRead::new(reader, codec.clone()), writer: FramedWrite::new(writer, codec) };
        let Some(key) = &settings.key else { return Ok(wire) };

        let (handshake, opening) = Handshake::begin(key)?;
        wire.send(opening).await?;
        // The node's first frame has its name, but anyone could have sent that.
        wire.receive().await?;
        let codec = handshake.finish(&wire.receive().await?.body)?;
        *wire.reader.decoder_mut() = codec.clone();
        *wire.writer.encoder_mut() = codec;
        Ok(wire)
    }

    async fn greet(&mut self) -> Result<NodeInfo, ProxyError> {
        let hello = Hello { client_info: "bmahs-mcp".into(), major: 1, minor: 14 };
        // Older firmware needs the empty password, and newer firmware does not answer it.
        let password = Frame::empty(id::AUTHENTICATE);
        self.send([Frame::new(id::HELLO_REQUEST, &hello), password, Frame::empty(id::DEVICE_INFO_REQUEST)]).await?;
        let version: Version = self.expect(id::HELLO).await?.decode()?;
        if version.major > MAX_MAJOR_VERSION {
            return Err(ProxyError::Protocol(format!("its API version {} is too new", version.major)));
        }
        let mut info: DeviceInfo = self.expect(id::DEVICE_INFO).await?.decode()?;
        if info.uses_password {
            return Err(ProxyError::PasswordNeeded);
        }
        if (version.major, version.minor) >= CAPABILITIES_VERSION
            && let Some(answer) = self.ask(id::CAPABILITIES_REQUEST, id::CAPABILITIES).await?
            && let Some(proxy) = answer.decode::<Capabilities>()?.proxy
        {
            info.features = proxy.features;
            info.bluetooth_mac = proxy.bluetooth_mac;
        }
        let mut node = NodeInfo::new(&info)?;
        if !node.can_connect() {
            node.slots = Some(Slots::default());
        } else if let Some(answer) = self.ask(id::SLOTS_REQUEST, id::SLOTS).await? {
            node.slots = Some(slots_of(&answer.decode()?));
        }
        Ok(node)
    }

    /// Asks what the node may not answer. It works in order, so once it has answered a later ping, it never will.
    async fn ask(&mut self, question: u16, answer_id: u16) -> Result<Option<Frame>, ProxyError> {
        self.send([Frame::empty(question), Frame::empty(id::PING)]).await?;
        let mut answer = None;
        loop {
            let frame = self.receive().await?;
            if frame.id == id::PONG {
                return Ok(answer);
            }
            if frame.id == answer_id {
                answer = Some(frame);
            }
        }
    }

    async fn expect(&mut self, wanted: u16) -> Result<Frame, ProxyError> {
        loop {
            let frame = self.receive().await?;
            if frame.id == wanted {
                return Ok(frame);
            }
            if frame.id == id::AUTHENTICATED && frame.decode::<Authenticated>()?.invalid_password {
                return Err(ProxyError::PasswordNeeded);
            }
        }
    }

    /// Sends the frames in one write, so that a node which refuses the first and hangs up is heard out.
    async fn send(&mut self, frames: impl IntoIterator<Item = Frame>) -> Result<(), ProxyError> {
        for frame in frames {
            self.writer.feed(frame).await?;
        }
        self.writer.flush().await
    }

    async fn receive(&mut self) -> Result<Frame, ProxyError> {
        self.reader.next().await.ok_or_else(ProxyError::hung_up)?
    }
}

pub fn slots_of(state: &SlotState) -> Slots {
    let limit = MAX_SLOTS.min(state.limit as usize);
    Slots { free: limit.min(state.free as usize), limit }
}
