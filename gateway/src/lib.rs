//! The gateway finds devices, and lets its owners operate them.
//!
//! A [`Gateway`] knows the devices. Each [`owner::Owner`] has a [`session::Session`], through which every call passes.
//! This crate knows nothing of Bluetooth, MCP or HTTP. The program that uses it reads the [`config`], supplies any
//! other source of devices, and translates its callers' requests.

pub mod agent;
pub mod audit;
pub mod batch;
pub mod change;
pub mod client;
pub mod config;
pub mod directory;
pub mod discovery;
pub mod failures;
pub mod history;
pub mod journal;
pub mod lease;
pub mod link;
pub mod look;
pub mod manage;
pub mod meaning;
pub mod names;
pub mod owner;
pub mod pause;
pub mod policy;
pub mod polling;
pub mod registry;
pub mod rules;
pub mod screen;
pub mod session;
pub mod state;
pub mod stream;
pub mod text;
pub mod time;
pub mod values;
pub mod wait;

mod gateway;
mod peripheral_ids;

pub use gateway::Gateway;
pub use peripheral_ids::PeripheralIds;
