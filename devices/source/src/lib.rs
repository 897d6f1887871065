//! How a source of devices, such as a radio, plugs into the gateway of its own process.
//!
//! A [`Provider`] puts each device on the gateway's [`Roster`]. A device is an ordinary [`bmahs_device::Device`]. If it
//! is a [`LocalDevice`] too, it can tell the gateway what a hello cannot. What the gateway knows of a caller comes back
//! in each call's context, through [`ContextExt`].

pub mod clock;
pub mod history;

mod actor;
mod approval;
mod context;
mod device;
mod provider;
mod scope;
mod values;

pub use actor::{Actor, Origin};
pub use approval::{Approver, ProposedCall, Question, SharedApprover, Verdict};
pub use context::ContextExt;
pub use device::{HeardBy, Hosted, LocalDevice, Trouble, TroubleKind};
pub use provider::{KeptName, KeyTrial, Listing, Priority, Provider, Roster};
pub use scope::{Access, CallScope, Labels, Plan, Subject, Visibility};
pub use values::{ReportedValue, ValueReport, ValueSink};
