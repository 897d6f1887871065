//! The bridge against the simulated radio. The clock is paused wherever no file or thread is involved.

mod bench;
mod control;
mod crowd;
mod hearing;
mod history;
mod links;
mod profiles;
mod queries;
mod radios;
mod scripts;
mod sensors;
mod sharing;
mod shipped;
mod store;

use bench::*;
