//! The operations on a peripheral's GATT table that are over with one answer.

use bmahs_protocol::{Arg, Kind};
use bmahs_source::Access;

use super::{
    Op, Reply, Request,
    args::{characteristic_arg, on_peripheral, optional_uuid, requested_write, with_payload},
};
use crate::blea;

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
        .arg(characteristic_arg("characteristic"))
        .arg(descriptor())
        .result(DECODED)
        .returns(data())
        .read_only();
    let write = on_peripheral("write", "Writes raw bytes to a characteristic, once. It needs the operator's grant.");
    let write = with_payload(write.arg(characteristic_arg("characteristic")).arg(descriptor()))
        .result("The bytes were sent; `response` says whether the peripheral confirmed them.")
        .returns(Arg::new("written", Kind::Object, "The bytes that were sent."));
    let mtu = on_peripheral("mtu", "Gives the ATT MTU of the link to a peripheral.")
        .result("It is absent if the system does not tell.")
        .returns(Arg::int("mtu", "In bytes."))
        .read_only();
    let ops = [
        Op::new(inspect, |it| Box::pin(run_inspect(it))).access(Access::None),
        Op::new(probe, |it| Box::pin(run_probe(it))).with_extra_time(|it| it.timeout() * 12),
        Op::new(read, |it| Box::pin(run_read(it))),
        Op::new(write, |it| Box::pin(run_write(it))).access(Access::RawWrites),
        Op::new(mtu, |it| Box::pin(run_mtu(it))).access(Access::None),
    ];
    ops.map(|op| op.with_timeout_arg().with_full_arg()).into()
}

async fn run_inspect(request: &Request) -> Reply {
    let target = request.target().await?;
    Ok(blea::result(&target.inspect().await?))
}

async fn run_mtu(request: &Request) -> Reply {
    let target = request.target().await?;
    Ok(blea::result(&target.mtu().await?))
}

async fn run_probe(request: &Request) -> Reply {
    let offset = request.call.optional("read_offset")?.unwrap_or(0);
    let limit = request.call.optional("max_reads")?.unwrap_or(MAX_READS);
    let target = request.target().await?;
    let probe = target.probe(offset, limit, request.flag("include_profile")).await?;
    Ok(blea::result(&probe))
}

async fn run_read(request: &Request) -> Reply {
    let selector = request.parsed("characteristic")?;
    let descriptor = optional_uuid(request, "descriptor")?;
    let target = request.target().await?;
    Ok(blea::result(&target.read(&selector, descriptor).await?))
}

async fn run_write(request: &Request) -> Reply {
    let write = requested_write(request, "characteristic")?;
    let descriptor = optional_uuid(request, "descriptor")?;
    let target = request.target().await?;
    let written = match descriptor {
        Some(descriptor) => target.write_descriptor(&write, descriptor).await?,
        None => target.write(&write).await?,
    };
    Ok(blea::result(&written))
}
