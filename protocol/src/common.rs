//! The methods that the protocol itself defines.

use crate::{Arg, Call, Dialect, Kind, Occupancy, Operation, ttl};

pub const DESCRIBE: &str = "describe";
pub const INFO: &str = "info";
pub const WHO: &str = "who";
pub const REGISTER: &str = "register";
pub const OCCUPY: &str = "occupy";
pub const RELEASE: &str = "release";
pub const UI_START: &str = "ui.start";
pub const UI_STOP: &str = "ui.stop";
pub const TAP: &str = "tap";
pub const SWIPE: &str = "swipe";
pub const STREAM_START: &str = "stream.start";
pub const STREAM_ACCEPT: &str = "stream.accept";
pub const STREAM_JOIN: &str = "stream.join";
pub const STREAM_STOP: &str = "stream.stop";

/// The arguments of `tap` and `swipe` that are points, as pairs of x and y.
pub const POINTS: [[&str; 2]; 2] = [["x", "y"], ["x2", "y2"]];

/// Returns true if the protocol gives this action to devices, and it is not one that a maker has added.
pub fn contains(action: &str) -> bool {
    is_query(action) || matches!(action, OCCUPY | RELEASE)
}

/// Returns true if this is a common method that changes nothing and needs no token.
pub fn is_query(action: &str) -> bool {
    matches!(action, DESCRIBE | INFO | WHO | REGISTER)
}

pub fn describe() -> Call {
    Call::without_args(DESCRIBE)
}

pub fn who() -> Call {
    Call::without_args(WHO)
}

pub fn occupy(seconds: u32) -> Call {
    Call::without_args(OCCUPY).with("ttl", seconds)
}

pub fn release() -> Call {
    Call::without_args(RELEASE)
}

/// Returns the declarations of a touch screen.
pub(crate) fn touch_operations() -> [Operation; 2] {
    let pixel = |name, description| Arg::int(name, description).min(0).unit("px");
    let with_point = |operation: Operation| {
        operation
            .arg(pixel("x", "From the left."))
            .arg(pixel("y", "From the top."))
            .result("The screen was touched there.")
    };
    [
        with_point(Operation::new(TAP, "Taps a point of the screen.")),
        with_point(Operation::new(SWIPE, "Drags a finger from one point of the screen to another."))
            .arg(pixel("x2", "The x at the end."))
            .arg(pixel("y2", "The y at the end."))
            .arg(Arg::int("duration", "How long it takes.").range(1..=10_000).unit("ms").optional()),
    ]
}

/// Returns the declarations that a device of this dialect and mode must list.
pub fn operations(dialect: Dialect, occupancy: Occupancy) -> Vec<Operation> {
    let id = || Arg::string("id", "The device's id.");
    let holder = || Arg::string("holder", "The agent that holds the device, if any does.");
    let mut operations = vec![
        Operation::new(DESCRIBE, "Describes the device and everything that it can do.")
            .result("The device's identity, operations and security boundary.")
            .returns(id())
            .returns(Arg::new("operations", Kind::Array, "Every method of the device.")),
        Operation::new(INFO, "Says what the device is.").result("The device's identity and state.").returns(id()),
        Operation::new(WHO, "Says who holds the device.").result("The holder, if there is one.").returns(holder()),
    ];
    if dialect < Dialect::V1_1 {
        operations.push(
            Operation::new(REGISTER, "Checks that no other agent holds the device. Changes nothing.")
                .result("The device's identity and state.")
                .returns(id()),
        );
    }
    if occupancy == Occupancy::Exclusive {
        let seconds = Arg::int("ttl", "The length of the lease; 9999 is indefinite.").unit("s");
        operations.extend([
            Operation::new(OCCUPY, "Takes the device for this agent, or renews its lease.")
                .arg(seconds.range(ttl::MIN..=ttl::INDEFINITE).defaults_to(ttl::DEFAULT))
                .result("The token that each later control must carry.")
                .returns(Arg::string("token", "Proof of the lease."))
                .returns(Arg::int("until", "When the lease ends, in Unix seconds; 0 is never.")),
            Operation::new(RELEASE, "Gives the device back.").result("The device is free, and the token is void."),
        ]);
    }
    operations
}
