//! The program: it reads the settings, starts a [`bmahs_gateway::Gateway`], and offers it to models and people.
//!
//! The modules in [`front`] only translate to and from the gateway's sessions.

pub mod access;
pub mod config;
pub mod front;
pub mod tools;

#[cfg(feature = "ble")]
mod ble;
mod ble_ids;
mod doctor;
mod notify;
mod reload;
mod rules;
mod shell;
