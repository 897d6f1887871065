//! The real binary, from outside, on loopback. Tests of a promise are named after it.

// Some helpers serve only tests that need Linux or Bluetooth.
#![cfg_attr(not(all(target_os = "linux", feature = "ble")), allow(dead_code, unused_imports))]

mod support;

mod approval;
mod arguments;
mod at_most_once;
mod audit;
mod bad_devices;
#[cfg(feature = "ble")]
mod ble;
#[cfg(feature = "ble")]
mod ble_evidence;
#[cfg(feature = "ble")]
mod ble_profiles;
mod check;
mod cli;
mod clients;
mod console;
mod device;
#[cfg(feature = "ble")]
mod docs;
mod doctor;
mod events;
mod history;
mod last_check;
mod leases;
mod listing;
mod mcp;
mod operator;
mod pause;
#[cfg(unix)]
mod pipes;
mod policy;
mod right_device;
mod rules;
mod screens;
mod secrets;
mod settings;
mod shared;
mod streams;
#[cfg(feature = "ble")]
mod tool_list;
mod values;
mod workbench;
