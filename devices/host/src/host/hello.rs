//! Completes the hello that a maker declares.

use bmahs_protocol::{Dialect, Direction, Hello, Occupancy, common};

use crate::{media, screen};

/// Adds what the protocol requires to what the maker declared.
pub(super) fn complete(declared: Hello, dialect: Option<Dialect>, instance: String, has_events: bool) -> Hello {
    let dialect = dialect.unwrap_or(declared.dialect);
    let mut hello = Hello { instance, ..declared.dialect(dialect) };
    if dialect < Dialect::V1_1 || hello.screen.is_some() {
        hello.identity.occupancy = Occupancy::Exclusive;
    }
    add_operations(&mut hello);
    add_security_tags(&mut hello);
    hello.notifies = dialect == Dialect::V1_2 && (has_events || !hello.endpoints.is_empty());
    if hello.constraint.is_empty() {
        hello.constraint = default_constraint(hello.identity.occupancy).into();
    }
    hello
}

/// Adds the methods that the host answers by itself, and lists every method as a capability.
fn add_operations(hello: &mut Hello) {
    let mut operations = hello.operations.to_vec();
    operations.retain(|operation| !common::contains(&operation.name));
    if let Some((width, _)) = hello.screen {
        operations.extend(screen::operations(width));
    }
    operations.extend(media::operations(hello));
    operations.extend(common::operations(hello.dialect, hello.identity.occupancy));
    for operation in &mut operations {
        if operation.result.is_empty() {
            operation.result = "A success means that this was done.".into();
        }
    }
    hello.identity.capabilities = operations.iter().map(|operation| operation.name.clone()).collect();
    if hello.screen.is_some() {
        hello.identity.capabilities.push("ui".into());
    }
    hello.operations = operations.into();
}

/// Makes `allow` and `deny` agree with the device's screen and endpoints.
fn add_security_tags(hello: &mut Hello) {
    if hello.screen.is_some() {
        hello.security.allow.push("local-ui-stream".into());
        if hello.operation(common::TAP).is_some() {
            hello.security.allow.push("local-touch-inject".into());
        }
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
}

fn default_constraint(occupancy: Occupancy) -> &'static str {
    match occupancy {
        Occupancy::Exclusive => "A control occupies it for one agent; release it when done.",
        Occupancy::LastWins => "The latest command wins.",
    }
}
