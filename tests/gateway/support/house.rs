//! The demo devices in a process of their own, on loopback.

use std::{
    io::{BufRead, BufReader},
    process::{Child, Stdio},
};

use super::Product;

const DEVICES: usize = 8;

pub struct House {
    child: Child,
    addresses: Vec<String>,
    _home: Product,
}

impl House {
    pub fn new(dialect: &str) -> Self {
        let home = Product::new(&[]);
        let mut child = home.command(&["simulate", "--protocol", dialect]).stdout(Stdio::piped()).spawn().unwrap();
        let lines = BufReader::new(child.stdout.as_mut().unwrap()).lines().take(DEVICES);
        let addresses = lines.map(|line| line.unwrap().split_once(' ').unwrap().1.to_owned()).collect();
        Self { child, addresses, _home: home }
    }

    /// A gateway that has these devices.
    pub fn product(&self) -> Product {
        Product::new(&[]).env("BMAHS_STATIC_DEVICES", &self.addresses.join(",")).expecting(DEVICES)
    }
}

impl Drop for House {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
