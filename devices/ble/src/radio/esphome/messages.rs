//! The messages of ESPHome's native API that a Bluetooth client needs. Messages of the same shape share a type.

use bmahs_ble_decode::Address;
use bytes::Bytes;
use prost::Message;

/// A proxy sends up to this many advertisements in a frame, unless it was built for more.
const USUAL_BATCH: usize = 16;

/// These are the ids of the messages, each with the type of its body unless that is empty.
pub mod id {
    pub const HELLO_REQUEST: u16 = 1; // Hello
    pub const HELLO: u16 = 2; // Version
    pub const AUTHENTICATE: u16 = 3;
    pub const AUTHENTICATED: u16 = 4; // Authenticated
    pub const GOODBYE_REQUEST: u16 = 5;
    pub const GOODBYE: u16 = 6;
    pub const PING: u16 = 7;
    pub const PONG: u16 = 8;
    pub const DEVICE_INFO_REQUEST: u16 = 9;
    pub const DEVICE_INFO: u16 = 10; // DeviceInfo
    pub const SUBSCRIBE: u16 = 66; // Number
    pub const PARSED_ADVERTISEMENT: u16 = 67; // ParsedAdvertisement
    pub const DEVICE_REQUEST: u16 = 68; // DeviceRequest
    pub const LINK_STATE: u16 = 69; // LinkState
    pub const SERVICES_REQUEST: u16 = 70; // Attribute
    pub const SERVICES: u16 = 71; // Services
    pub const SERVICES_DONE: u16 = 72; // Attribute
    pub const READ: u16 = 73; // Attribute
    pub const VALUE: u16 = 74; // Value
    pub const WRITE: u16 = 75; // Write
    pub const READ_DESCRIPTOR: u16 = 76; // Attribute
    pub const WRITE_DESCRIPTOR: u16 = 77; // Value
    pub const FORWARD: u16 = 78; // Forward
    pub const NOTIFICATION: u16 = 79; // Value
    pub const SLOTS_REQUEST: u16 = 80;
    pub const SLOTS: u16 = 81; // SlotState
    pub const GATT_ERROR: u16 = 82; // GattError
    pub const WRITTEN: u16 = 83; // Attribute
    pub const FORWARDING: u16 = 84; // Attribute
    pub const PAIRED: u16 = 85; // Outcome
    pub const UNPAIRED: u16 = 86; // Outcome
    pub const UNSUBSCRIBE: u16 = 87;
    pub const RAW_ADVERTISEMENTS: u16 = 93; // RawAdvertisements
    pub const SCANNER_STATE: u16 = 126; // ScannerState
    pub const SET_SCAN_MODE: u16 = 127; // Number
    pub const CAPABILITIES_REQUEST: u16 = 149;
    pub const CAPABILITIES: u16 = 150; // Capabilities
}

/// These are the bits of a proxy's feature flags.
pub mod feature {
    pub const SCANNING: u32 = 1;
    pub const CONNECTIONS: u32 = 1 << 1;
    /// The client chooses how to connect, and switches notifications on by itself.
    pub const CONNECTION_TYPES: u32 = 1 << 2;
    pub const PAIRING: u32 = 1 << 3;
    pub const CACHE_CLEARING: u32 = 1 << 4;
    pub const RAW_ADVERTISEMENTS: u32 = 1 << 5;
    pub const SCANNER_STATE: u32 = 1 << 6;
}

/// A frame is one message, with its body still encoded.
#[derive(Clone, Debug, PartialEq)]
pub struct Frame {
    pub id: u16,
    pub body: Bytes,
}

/// This is what a [`DeviceRequest`] asks for.
#[derive(Clone, Copy)]
pub enum Action {
    Disconnect = 1,
    Pair = 2,
    Unpair = 3,
    ConnectAndDiscover = 5,
    ClearCache = 6,
}

impl Frame {
    pub fn new(id: u16, body: &impl Message) -> Self {
        Self { id, body: body.encode_to_vec().into() }
    }

    pub fn empty(id: u16) -> Self {
        Self { id, body: Bytes::new() }
    }

    pub fn device_request(address: u64, action: Action, address_type: Option<u32>) -> Self {
        let request = DeviceRequest {
            address,
            action: action as u32,
            has_address_type: address_type.is_some(),
            address_type: address_type.unwrap_or_default(),
        };
        Self::new(id::DEVICE_REQUEST, &request)
    }

    /// Decodes the body. Fields of the type `Bytes` share its memory.
    pub fn decode<M: Message + Default>(self) -> Result<M, prost::DecodeError> {
        M::decode(self.body)
    }

    /// Decodes a batch of raw advertisements. Its list is made at its usual size, since most frames are such batches.
    pub fn decode_advertisements(self) -> Result<Vec<RawAdvertisement>, prost::DecodeError> {
        let mut batch = RawAdvertisements { advertisements: Vec::with_capacity(USUAL_BATCH) };
        batch.merge(self.body)?;
        Ok(batch.advertisements)
    }
}

/// Returns the number by which a proxy knows the peripheral. Zero stands for a free slot, and for no peripheral.
pub fn number_of(address: Address) -> Option<u64> {
    let mut bytes = [0; 8];
    bytes[2..].copy_from_slice(&address.mac()?);
    Some(u64::from_be_bytes(bytes)).filter(|number| *number != 0)
}

pub fn address_of(number: u64) -> Option<Address> {
    match number.to_be_bytes() {
        [0, 0, mac @ ..] if number != 0 => Some(Address::Mac(mac)),
        _ => None,
    }
}

#[derive(Message)]
pub struct Hello {
    #[prost(string, tag = "1")]
    pub client_info: String,
    #[prost(uint32, tag = "2")]
    pub major: u32,
    #[prost(uint32, tag = "3")]
    pub minor: u32,
}

#[derive(Message)]
pub struct Version {
    #[prost(uint32, tag = "1")]
    pub major: u32,
    #[prost(uint32, tag = "2")]
    pub minor: u32,
}

#[derive(Message)]
pub struct Authenticated {
    #[prost(bool, tag = "1")]
    pub invalid_password: bool,
}

#[derive(Message)]
pub struct DeviceInfo {
    #[prost(bool, tag = "1")]
    pub uses_password: bool,
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(string, tag = "3")]
    pub mac: String,
    #[prost(string, tag = "4")]
    pub version: String,
    #[prost(uint32, tag = "11")]
    pub legacy_proxy_version: u32,
    #[prost(string, tag = "13")]
    pub friendly_name: String,
    #[prost(uint32, tag = "15")]
    pub features: u32,
    #[prost(string, tag = "16")]
    pub area: String,
    #[prost(string, tag = "18")]
    pub bluetooth_mac: String,
}

#[derive(Message)]
pub struct Capabilities {
    #[prost(message, optional, tag = "1")]
    pub proxy: Option<ProxyCapabilities>,
}

#[derive(Message)]
pub struct ProxyCapabilities {
    #[prost(uint32, tag = "1")]
    pub features: u32,
    #[prost(string, tag = "2")]
    pub bluetooth_mac: String,
}

#[derive(Message)]
pub struct Number {
    #[prost(uint32, tag = "1")]
    pub value: u32,
}

#[derive(Message)]
pub struct ScannerState {
    #[prost(uint32, tag = "1")]
    pub state: u32,
    #[prost(uint32, tag = "2")]
    pub mode: u32,
}

#[derive(Message)]
pub struct SlotState {
    #[prost(uint32, tag = "1")]
    pub free: u32,
    #[prost(uint32, tag = "2")]
    pub limit: u32,
    #[prost(uint64, repeated, tag = "3")]
    pub addresses: Vec<u64>,
}

#[derive(Message)]
pub struct RawAdvertisements {
    #[prost(message, repeated, tag = "1")]
    pub advertisements: Vec<RawAdvertisement>,
}

#[derive(Message)]
pub struct RawAdvertisement {
    #[prost(uint64, tag = "1")]
    pub address: u64,
    #[prost(sint32, tag = "2")]
    pub rssi: i32,
    #[prost(uint32, tag = "3")]
    pub address_type: u32,
    #[prost(bytes = "bytes", tag = "4")]
    pub data: Bytes,
}

#[derive(Message)]
pub struct ParsedAdvertisement {
    #[prost(uint64, tag = "1")]
    pub address: u64,
    #[prost(bytes = "bytes", tag = "2")]
    pub name: Bytes,
    #[prost(sint32, tag = "3")]
    pub rssi: i32,
    #[prost(string, repeated, tag = "4")]
    pub service_uuids: Vec<String>,
    #[prost(message, repeated, tag = "5")]
    pub service_data: Vec<ParsedData>,
    #[prost(message, repeated, tag = "6")]
    pub manufacturer_data: Vec<ParsedData>,
    #[prost(uint32, tag = "7")]
    pub address_type: u32,
}

#[derive(Message)]
pub struct ParsedData {
    #[prost(string, tag = "1")]
    pub uuid: String,
    #[prost(uint32, repeated, tag = "2")]
    pub legacy_data: Vec<u32>,
    #[prost(bytes = "bytes", tag = "3")]
    pub data: Bytes,
}

#[derive(Message)]
pub struct DeviceRequest {
    #[prost(uint64, tag = "1")]
    pub address: u64,
    #[prost(uint32, tag = "2")]
    pub action: u32,
    #[prost(bool, tag = "3")]
    pub has_address_type: bool,
    #[prost(uint32, tag = "4")]
    pub address_type: u32,
}

#[derive(Message)]
pub struct LinkState {
    #[prost(uint64, tag = "1")]
    pub address: u64,
    #[prost(bool, tag = "2")]
    pub connected: bool,
    #[prost(uint32, tag = "3")]
    pub mtu: u32,
    #[prost(int32, tag = "4")]
    pub error: i32,
}

#[derive(Message)]
pub struct Outcome {
    #[prost(uint64, tag = "1")]
    pub address: u64,
    #[prost(bool, tag = "2")]
    pub success: bool,
    #[prost(int32, tag = "3")]
    pub error: i32,
}

#[derive(Message)]
pub struct Services {
    #[prost(uint64, tag = "1")]
    pub address: u64,
    #[prost(message, repeated, tag = "2")]
    pub services: Vec<GattService>,
}

#[derive(Message)]
pub struct GattService {
    #[prost(uint64, repeated, tag = "1")]
    pub uuid: Vec<u64>,
    #[prost(uint32, tag = "2")]
    pub handle: u32,
    #[prost(message, repeated, tag = "3")]
    pub characteristics: Vec<GattCharacteristic>,
    #[prost(uint32, tag = "4")]
    pub short_uuid: u32,
}

#[derive(Message)]
pub struct GattCharacteristic {
    #[prost(uint64, repeated, tag = "1")]
    pub uuid: Vec<u64>,
    #[prost(uint32, tag = "2")]
    pub handle: u32,
    #[prost(uint32, tag = "3")]
    pub properties: u32,
    #[prost(message, repeated, tag = "4")]
    pub descriptors: Vec<GattDescriptor>,
    #[prost(uint32, tag = "5")]
    pub short_uuid: u32,
}

#[derive(Message)]
pub struct GattDescriptor {
    #[prost(uint64, repeated, tag = "1")]
    pub uuid: Vec<u64>,
    #[prost(uint32, tag = "2")]
    pub handle: u32,
    #[prost(uint32, tag = "3")]
    pub short_uuid: u32,
}

#[derive(Message)]
pub struct Attribute {
    #[prost(uint64, tag = "1")]
    pub address: u64,
    #[prost(uint32, tag = "2")]
    pub handle: u32,
}

#[derive(Message)]
pub struct Value {
    #[prost(uint64, tag = "1")]
    pub address: u64,
    #[prost(uint32, tag = "2")]
    pub handle: u32,
    #[prost(bytes = "bytes", tag = "3")]
    pub data: Bytes,
}

#[derive(Message)]
pub struct Write {
    #[prost(uint64, tag = "1")]
    pub address: u64,
    #[prost(uint32, tag = "2")]
    pub handle: u32,
    #[prost(bool, tag = "3")]
    pub response: bool,
    #[prost(bytes = "bytes", tag = "4")]
    pub data: Bytes,
}

#[derive(Message)]
pub struct Forward {
    #[prost(uint64, tag = "1")]
    pub address: u64,
    #[prost(uint32, tag = "2")]
    pub handle: u32,
    #[prost(bool, tag = "3")]
    pub enable: bool,
}

#[derive(Message)]
pub struct GattError {
    #[prost(uint64, tag = "1")]
    pub address: u64,
    #[prost(uint32, tag = "2")]
    pub handle: u32,
    #[prost(int32, tag = "3")]
    pub error: i32,
}
