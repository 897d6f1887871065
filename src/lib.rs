//! The gateway: finds devices, and lets a model or a person operate them.
//!
//! [`gateway::Gateway`] knows the devices. Each owner has a [`session::Session`], through which every call passes.
//! The modules in [`front`] only translate to and from it.

pub mod access;
pub mod config;
pub mod front;
pub mod gateway;
pub mod policy;
pub mod session;
pub mod tools;

mod agent;
mod audit;
mod batch;
#[cfg(feature = "ble")]
mod ble;
mod ble_ids;
mod directory;
mod discovery;
mod doctor;
mod failures;
mod journal;
mod lease;
mod link;
mod names;
mod pause;
mod registry;
mod state;
mod text;
mod wait;
