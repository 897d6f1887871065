//! The arguments that several groups of operations share: how they are declared, and how they are read.

use bmahs_ble_decode::read_uuid;
use bmahs_protocol::{Arg, Operation};
use uuid::Uuid;

use super::Request;
use crate::{
    payload::{Payload, Write},
    problem::Problem,
};

/// Starts an operation whose first argument is `peripheral`.
pub fn on_peripheral(name: &str, description: &str) -> Operation {
    Operation::new(name, description).arg(Request::peripheral_arg())
}

pub fn characteristic_arg(name: &str) -> Arg {
    Arg::string(name, "Its UUID; add #2 for the second of several.").example("2a19")
}

/// Declares `expect_address`, which narrows what a call may do and grants nothing.
pub fn expect_address_arg() -> Arg {
    Arg::string("expect_address", "Do nothing unless the peripheral has this address.").optional()
}

/// Adds the arguments of a raw write.
pub fn with_payload(operation: Operation) -> Operation {
    operation
        .arg(Arg::string("hex", "The bytes in hex.").example("01ff").optional())
        .arg(Arg::string("text", "The bytes as UTF-8 text.").optional())
        .arg(Arg::string("base64", "The bytes in base64.").optional())
        .any_of(["hex", "text", "base64"])
        .arg(Arg::bool("response", "Whether the peripheral is to confirm. By default, wherever it can.").optional())
        .arg(Arg::bool("read_back", "Read the value afterwards.").optional())
        .arg(expect_address_arg())
}

/// Reads the arguments of [`with_payload`], for the characteristic in the argument `to`.
pub fn requested_write(request: &Request, to: &str) -> Result<Write, Problem> {
    let call = &request.call;
    let payload =
        Payload { hex: call.optional("hex")?, text: call.optional("text")?, base64: call.optional("base64")? };
    Ok(Write {
        characteristic: request.parsed(to)?,
        value: payload.bytes()?,
        response: call.optional("response")?,
        read_back: request.flag("read_back"),
    })
}

pub fn optional_uuid(request: &Request, name: &str) -> Result<Option<Uuid>, Problem> {
    match request.call.optional::<String>(name)? {
        Some(text) => Ok(Some(read_uuid(&text).map_err(Problem::invalid)?)),
        None => Ok(None),
    }
}
