//! The shared gateway, and its clients.

mod abandoned;
mod access;
mod connect;
mod lan;
mod lenient;
mod oauth;
mod owners;
mod remote_cli;
#[cfg(unix)]
mod socket;
#[cfg(all(unix, feature = "ble"))]
mod socket_ble;
mod tokens;

use crate::support::Mock;

fn lock() -> Mock {
    Mock::new("lock").exclusive()
}

/// The agent id with which the device was last called.
fn last_agent(device: &Mock) -> String {
    device.seen().last().unwrap().params["agent"].as_str().unwrap().into()
}

/// What it was sent, less the questions.
fn controls(device: &Mock) -> Vec<String> {
    let mut actions = device.actions();
    actions.retain(|action| !["describe", "info", "who", "status"].contains(&&**action));
    actions
}
