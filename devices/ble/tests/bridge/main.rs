//! The bridge against the simulated radio. The clock is paused wherever no file or thread is involved.

mod bench;
mod catalogue;
mod control;
mod conversations;
mod crowd;
mod desk;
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
