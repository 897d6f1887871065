//! The ways in. Each only translates to and from a [`Session`](crate::session::Session).

pub mod cli;
pub mod mcp;
pub mod stdio;
