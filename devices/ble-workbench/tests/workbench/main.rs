//! The device `ble` against the simulated radio. The clock is paused wherever no file or thread is involved.

mod adapter;
#[allow(dead_code, unused_imports, reason = "the bridge's own tests use the rest")]
#[path = "../../../ble/tests/bridge/bench.rs"]
mod bench;
mod evidence;
mod gatt;
mod lines;

use bench::*;
