//! The tool `bmahs_label`.

use bmahs_device::Context;
use bmahs_gateway::{
    change::{Edit, LabelChange},
    session::{CallReport, Session},
};
use bmahs_protocol::{Arg, Call, Failure, Operation};

use super::args::device_arg;

pub const LABEL_TOOL: &str = "bmahs_label";
/// This text removes a label. An empty one cannot, since clients send that for a field that was left empty.
const REMOVE: &str = "-";

pub(super) fn operation() -> Operation {
    Operation::new(LABEL_TOOL, "Remembers what the user calls a device, its room, or a note. \"-\" removes one.")
        .arg(device_arg())
        .arg(Arg::string("name", "").optional())
        .arg(Arg::string("room", "").optional())
        .arg(Arg::string("note", "").optional())
}

pub(super) async fn call(session: &Session, call: &Call, context: &Context) -> Result<CallReport, Failure> {
    let change = LabelChange { name: edit(call, "name")?, room: edit(call, "room")?, note: edit(call, "note")? };
    Ok(session.label(&call.get::<String>("device")?, change, context).await)
}

fn edit(call: &Call, name: &str) -> Result<Edit<String>, Failure> {
    Ok(match call.optional::<String>(name)? {
        Some(text) if text.trim() == REMOVE => Edit::Remove,
        Some(text) => Edit::Set(text),
        None => Edit::Keep,
    })
}
