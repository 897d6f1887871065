//! What the operator lets us write.

use std::collections::HashMap;

use crate::radio::{Address, Characteristic, Error, Selector, Table};

/// The operator's grants. With none, nothing can be written.
///
/// [`Connection::write`](crate::central::Connection::write) is the only way to the radio's `write`, and asks here.
#[derive(Clone, Debug, Default)]
pub struct Guard {
    everywhere: bool,
    peripherals: HashMap<Address, Grant>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Grant {
    Whole,
    /// These characteristics, with their descriptors.
    Only(Vec<Selector>),
}

impl Guard {
    pub fn grant_everywhere(&mut self) {
        self.everywhere = true;
    }

    /// Adds to what is already granted for the peripheral.
    pub fn grant(&mut self, address: Address, grant: Grant) {
        let widest = match (self.peripherals.remove(&address), grant) {
            (Some(Grant::Only(earlier)), Grant::Only(later)) => Grant::Only([earlier, later].concat()),
            (None, grant) => grant,
            _ => Grant::Whole,
        };
        self.peripherals.insert(address, widest);
    }

    /// Refuses, before any connection is made, a peripheral on which nothing may be written.
    pub fn check_peripheral(&self, address: Address) -> Result<(), Error> {
        if self.everywhere || self.peripherals.contains_key(&address) {
            return Ok(());
        }
        Err(Error::Denied(format!(
            "writing to this peripheral is not granted, and nothing was sent. Only the operator can grant it, by \
             starting the gateway with BMAHS_BLE_ALLOW_WRITES={}",
            address.device_id()
        )))
    }

    pub fn check(&self, address: Address, table: &Table, characteristic: &Characteristic) -> Result<(), Error> {
        self.check_peripheral(address)?;
        match self.peripherals.get(&address) {
            Some(Grant::Only(granted))
                if !self.everywhere && !granted.iter().any(|selector| table.find(selector) == Ok(characteristic)) =>
            {
                Err(Error::Denied(format!(
                    "writing to characteristic {} is not granted, and nothing was sent. Only the operator can grant \
                     it, under allow_writes for {} in the configuration file",
                    table.selector(characteristic),
                    address.device_id()
                )))
            }
            _ => Ok(()),
        }
    }
}
