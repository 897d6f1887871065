//! What must hold of each parser, whatever it is given. A [`FuzzTarget`] panics where that fails.

mod advertisement;
mod binding;
mod capture;
mod characteristic;
mod control;
mod discovery;
mod hello;
mod names;
mod noise;
mod profile;
mod proxy;
mod samples;
mod stream;
mod workflow;

use std::{fs, path::Path};

pub struct FuzzTarget {
    pub name: &'static str,
    /// Returns true if the parser accepted the input.
    pub run: fn(&[u8]) -> bool,
    /// Returns inputs that the parser accepts, for the fuzzer to start from.
    seeds: fn() -> Vec<Vec<u8>>,
}

pub static TARGETS: [FuzzTarget; 14] = [
    FuzzTarget { name: "advertisement", run: advertisement::run, seeds: advertisement::seeds },
    FuzzTarget { name: "binding", run: binding::run, seeds: binding::seeds },
    FuzzTarget { name: "capture", run: capture::run, seeds: capture::seeds },
    FuzzTarget { name: "characteristic", run: characteristic::run, seeds: characteristic::seeds },
    FuzzTarget { name: "control", run: control::run, seeds: control::seeds },
    FuzzTarget { name: "datagram", run: discovery::datagram, seeds: discovery::datagram_seeds },
    FuzzTarget { name: "hello", run: hello::run, seeds: hello::seeds },
    FuzzTarget { name: "names", run: names::run, seeds: names::seeds },
    FuzzTarget { name: "noise", run: noise::run, seeds: noise::seeds },
    FuzzTarget { name: "profile", run: profile::run, seeds: profile::seeds },
    FuzzTarget { name: "proxy", run: proxy::run, seeds: proxy::seeds },
    FuzzTarget { name: "stream", run: stream::run, seeds: stream::seeds },
    FuzzTarget { name: "txt", run: discovery::txt, seeds: discovery::txt_seeds },
    FuzzTarget { name: "workflow", run: workflow::run, seeds: workflow::seeds },
];

/// Defines a whole fuzz program, which runs the target of its own name.
#[macro_export]
macro_rules! program {
    () => {
        fn target() -> &'static $crate::FuzzTarget {
            $crate::FuzzTarget::named(env!("CARGO_BIN_NAME"))
        }

        libfuzzer_sys::fuzz_target!(init: target().write_seeds(), |input: &[u8]| {
            (target().run)(input);
        });
    };
}

impl FuzzTarget {
    pub fn named(name: &str) -> &'static Self {
        TARGETS.iter().find(|target| target.name == name).expect("each program has a target")
    }

    /// Writes the seeds where `cargo fuzz` looks for them.
    pub fn write_seeds(&self) {
        let corpus = Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus").join(self.name);
        fs::create_dir_all(&corpus).unwrap();
        for (number, seed) in (self.seeds)().iter().enumerate() {
            fs::write(corpus.join(format!("seed-{number}")), seed).unwrap();
        }
    }
}

#[test]
fn every_target_has_a_program_and_accepts_its_seeds() {
    for FuzzTarget { name, run, seeds } in &TARGETS {
        assert!(include_str!("../Cargo.toml").contains(&format!("fuzz_targets/{name}.rs")), "{name}");
        let seeds = seeds();
        assert!(!seeds.is_empty(), "{name}");
        for seed in seeds {
            assert!(run(&seed), "{name}: {}", String::from_utf8_lossy(&seed));
        }
    }
}
