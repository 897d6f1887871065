//! The BMAHS protocol in all its dialects, without sockets or clocks.
//!
//! Dialects end here: each parser yields one [`Hello`], [`Announce`] or [`Reply`] whatever the peer speaks, and time
//! is always an argument.

mod address;
mod bind;
mod control;
mod dialect;
mod discovery;
mod endpoint;
mod failure;
mod format;
mod frame;
mod hello;
mod id;
mod json;
mod lease;
mod malformed;
mod names;
mod occupancy;
mod operation;
mod reason;

pub mod common;
pub mod secrets;
pub mod text;

pub use address::Address;
pub use bind::{Call, Repair};
pub use control::{Event, Incoming, MAX_LINE, Reply, ReplyTo, Request, RequestId};
pub use dialect::{Dialect, Envelope};
pub use discovery::{Announce, Datagram, GROUP_V4, GROUP_V6, Goodbye, MAX_DATAGRAM, MDNS_SERVICE, PORT, Query};
pub use endpoint::{Direction, Endpoint, Opened};
pub use failure::{Code, Failure, Outcome};
pub use format::{Format, Pcm};
pub use frame::{Codec, FrameHeader, MAX_FRAME, rescale};
pub use hello::{Hello, Identity, MAX_OPERATIONS, Security};
pub use id::DeviceId;
pub use json::Fields;
pub use lease::{Holding, Token, ttl};
pub use malformed::Malformed;
pub use names::{fold, unify};
pub use occupancy::{Occupancy, Status, Transition};
pub use operation::{Arg, Kind, Operation};
pub use reason::GatewayReason;

#[doc(hidden)]
pub use serde_json as __json;
