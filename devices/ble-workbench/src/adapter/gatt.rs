//! The operations on a peripheral's GATT table that are over with one answer.

use bmahs_ble_decode::read_uuid;
use bmahs_protocol::{Arg, Kind, Operation};
use bmahs_source::Access;
use uuid::Uuid;

use super::{Op, Reply, Request};
use crate::{
    blea,
    payload::{Payload, Write},
    problem::Problem,
};

const MAX_READS: usize = 32;
const DECODED: &str = "`decoded` has the meaning, where it is known.";

pub fn ops() -> Vec<Op> {
    let descriptor =
        || Arg::string("descriptor", "The UUID of one of its descriptors, to use that instead.").optional();
    let data = || Arg::new("data", Kind::Object, "The bytes as `hex`, and as `text` if they are that.");
    let inspect = on_peripheral("inspect", "Connects to any peripheral and lists its services and characteristics.")
        .result("Its GATT table. `probe` reads every value in it.")
        .returns(Arg::new("services", Kind::Array, "Each with its characteristics, their properties and descriptors."))
        .read_only();
    let probe = on_peripheral("probe", "Reads every readable characteristic, a page at a time.")
        .arg(Arg::int("max_reads", "The most to read.").range(1..=65535).defaults_to(MAX_READS))
        .arg(Arg::int("read_offset", "How many to skip.").range(0..=65535).defaults_to(0))
        .arg(Arg::bool("include_profile", "Give the GATT table too.").optional())
        .result(format!("A read that failed has its `error`. {DECODED}"))
        .returns(Arg::new("reads", Kind::Array, "Each characteristic with its `data`."))
        .returns(Arg::int("next_read_offset", "Where to go on, if more are left."))
        .read_only();
    let read = on_peripheral("read", "Reads the raw value of one characteristic.")
        .arg(characteristic("characteristic"))
        .arg(descriptor())
        .result(DECODED)
        .returns(data())
        .read_only();
    let write = on_peripheral("write", "Writes raw bytes to a characteristic, once. It needs the operator's grant.");
    let write = with_payload(write.arg(characteristic("characteristic")).arg(descriptor()))
        .result("The bytes were sent; `response` says whether the peripheral confirmed them.")
        .returns(Arg::new("written", Kind::Object, "The bytes that were sent."));
    let mtu = on_peripheral("mtu", "Gives the ATT MTU of the link to a peripheral.")
        .result("It is absent if the system does not tell.")
        .returns(Arg::int("mtu", "In bytes."))
        .read_only();
    let ops = [
        Op::new(inspect, |it| Box::pin(run_inspect(it))).access(Access::None),
        Op::new(probe, |it| Box::pin(run_probe(it))).lasting(|it| it.timeout() * 12),
        Op::new(read, |it| Box::pin(run_read(it))),
        Op::new(write, |it| Box::pin(run_write(it))).access(Access::RawWrites),
        Op::new(mtu, |it| Box::pin(run_mtu(it))).access(Access::None),
    ];
    ops.map(|op| op.timed().shaped()).into()
}

pub(super) fn on_peripheral(name: &str, description: &str) -> Operation {
    Operation::new(name, description).arg(Request::peripheral_arg())
}

pub(super) fn characteristic(name: &str) -> Arg {
    Arg::string(name, "Its UUID; add #2 for the second of several.").example("2a19")
}

/// Narrows what a call may do. It grants nothing.
pub(super) fn expect_address() -> Arg {
    Arg::string("expect_address", "Do nothing unless the peripheral has this address.").optional()
}

pub(super) fn with_payload(operation: Operation) -> Operation {
    operation
        .arg(Arg::string("hex", "The bytes in hex.").example("01ff").optional())
        .arg(Arg::string("text", "The bytes as UTF-8 text.").optional())
        .arg(Arg::string("base64", "The bytes in base64.").optional())
        .any_of(["hex", "text", "base64"])
        .arg(Arg::bool("response", "Whether the peripheral is to confirm. By default, wherever it can.").optional())
        .arg(Arg::bool("read_back", "Read the value afterwards.").optional())
        .arg(expect_address())
}

/// The arguments of [`with_payload`], for the characteristic in the argument `to`.
pub(super) fn write_of(request: &Request, to: &str) -> Result<Write, Problem> {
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

pub(super) fn uuid_of(request: &Request, name: &str) -> Result<Option<Uuid>, Problem> {
    let uuid = request.call.optional::<String>(name)?.map(|text| read_uuid(&text));
    uuid.transpose().map_err(Problem::mistake)
}

async fn run_inspect(request: &Request) -> Reply {
    Ok(blea::result(&request.target().await?.inspect().await?))
}

async fn run_mtu(request: &Request) -> Reply {
    Ok(blea::result(&request.target().await?.mtu().await?))
}

async fn run_probe(request: &Request) -> Reply {
    let (offset, limit) = (request.call.optional("read_offset")?, request.call.optional("max_reads")?);
    let target = request.target().await?;
    let probe = target.probe(offset.unwrap_or(0), limit.unwrap_or(MAX_READS), request.flag("include_profile")).await?;
    Ok(blea::result(&probe))
}

async fn run_read(request: &Request) -> Reply {
    let (selector, descriptor) = (request.parsed("characteristic")?, uuid_of(request, "descriptor")?);
    Ok(blea::result(&request.target().await?.read(&selector, descriptor).await?))
}

async fn run_write(request: &Request) -> Reply {
    let (write, descriptor) = (write_of(request, "characteristic")?, uuid_of(request, "descriptor")?);
    let target = request.target().await?;

    let written = match descriptor {
        Some(descriptor) => target.write_descriptor(&write, descriptor).await?,
        None => target.write(&write).await?,
    };
    Ok(blea::result(&written))
}
