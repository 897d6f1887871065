//! A maker's hello, made whole.

use bmahs_protocol::{Dialect, Direction, Hello, Occupancy, common};

use crate::{media, screen};

/// Adds what the protocol requires to what the maker declared.
pub(super) fn complete(declared: Hello, dialect: Option<Dialect>, instance: String, has_events: bool) -> Hello {
    let dialect = dialect.unwrap_or(declared.dialect);
    let mut hello = Hello { instance, ..declared.dialect(dialect) };
    if dialect < Dialect::V1_1 || hello.screen.is_some() {
        hello.identity.occupancy = Occupancy::Exclusive;
    }
    let mut operations: Vec<_> = hello.operations.iter().filter(|op| !common::contains(&op.name)).cloned().collect();
    operations.extend(hello.screen.into_iter().flat_map(screen::operations));
    operations.extend(media::operations(&hello));
    operations.extend(common::operations(dialect, hello.identity.occupancy));
    for operation in operations.iter_mut().filter(|operation| operation.result.is_empty()) {
        operation.result = "A success means that this was done.".into();
    }
    hello.identity.capabilities = operations.iter().map(|operation| operation.name.clone()).collect();
    hello.operations = operations.into();
    if hello.screen.is_some() {
        hello.identity.capabilities.push("ui".into());
        hello.security.allow.push("local-ui-stream".into());
    }
    if hello.screen.is_some() && hello.operation(common::TAP).is_some() {
        hello.security.allow.push("local-touch-inject".into());
    }
    for endpoint in &hello.endpoints {
        let tag = format!("local-{}-stream", endpoint.kind);
        if !hello.security.allow.contains(&tag) {
            hello.security.allow.push(tag);
        }
        if endpoint.direction == Direction::Output && endpoint.kind != "byte" {
            hello.security.deny.retain(|tag| tag != "camera-mic-capture");
        }
    }
    if hello.security.allow.is_empty() {
        hello.security.allow.push("local-control".into());
    }
    hello.notifies = dialect == Dialect::V1_2 && (has_events || !hello.endpoints.is_empty());
    if hello.constraint.is_empty() {
        hello.constraint = match hello.identity.occupancy {
            Occupancy::Exclusive => {
                "One agent controls it at a time. A control occupies it; release it when you are done."
            }
            Occupancy::LastWins => "Call any operation directly; the latest command wins.",
        }
        .into();
    }
    hello
}
