//! Write a BMAHS device.
//!
//! Implement [`Device`] and pass it to [`run`]. The [`Host`] around it checks arguments, keeps occupancy and answers
//! the common methods; the [`Publisher`] listens, announces and says goodbye.
//!
//! ```no_run
#![doc = include_str!("../examples/fan.rs")]
//! ```

mod device;
mod host;
mod join;
mod last_check;
mod media;
mod notifier;
mod port;
mod publish;
mod screen;
mod signal;

pub mod control;
pub mod lan;

pub use async_trait::async_trait;
pub use bmahs_protocol::{
    self as protocol, Arg, Call, Code, Endpoint, Event, Failure, Fields, Format, Hello, Operation, Outcome, fields,
};
pub use device::{Context, Device, Events, Frame, Grants, Input, Output, Progress, Stream};
pub use host::{Host, Listener};
pub use last_check::LastCheck;
pub use notifier::{Notifier, follow};
pub use port::dial_stream;
pub use publish::{Publisher, Reach, run};
pub use signal::stop_signal;

/// Returns the seconds since 1970.
pub fn unix_time() -> u64 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

/// Returns `N` bytes from the system's secure generator, in hex.
pub fn random_hex<const N: usize>() -> String {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the system has a random number generator");
    hex::encode(bytes)
}
