//! The ways in. Each only translates to and from a [`Session`](bmahs_gateway::session::Session).

mod certificate;
pub mod cli;
mod command;
pub mod connect;
mod console;
pub mod http;
pub mod mcp;
pub mod remote;
pub mod socket;
mod stall;
pub mod stdio;
