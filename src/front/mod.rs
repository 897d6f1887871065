//! The ways in. Each only translates to and from a [`Session`](crate::session::Session).

pub mod cli;
pub mod connect;
mod console;
pub mod http;
pub mod mcp;
pub mod remote;
mod stall;
pub mod stdio;
