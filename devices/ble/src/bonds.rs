//! Which radio each peripheral is paired with, where the radio itself cannot tell.

use std::{collections::HashMap, fmt::Debug, io};

use bmahs_ble_decode::Address;
use parking_lot::Mutex;

/// This keeps the key of a radio for each peripheral. Its methods may block.
pub trait BondStore: Debug + Send + Sync {
    fn get(&self, peripheral: Address) -> io::Result<Option<String>>;

    /// Notes the radio with which the peripheral is paired, or with `None` that there is none any more.
    fn set(&self, peripheral: Address, radio: Option<String>) -> io::Result<()>;
}

/// These bonds are forgotten when the process ends.
#[derive(Debug, Default)]
pub struct BondsInMemory(Mutex<HashMap<Address, String>>);

impl BondStore for BondsInMemory {
    fn get(&self, peripheral: Address) -> io::Result<Option<String>> {
        Ok(self.0.lock().get(&peripheral).cloned())
    }

    fn set(&self, peripheral: Address, radio: Option<String>) -> io::Result<()> {
        match radio {
            Some(radio) => self.0.lock().insert(peripheral, radio),
            None => self.0.lock().remove(&peripheral),
        };
        Ok(())
    }
}
