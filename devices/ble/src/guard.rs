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
    /// These characteristics and no others, so with none it is a ban.
    Only(Vec<Selector>),
}

impl Guard {
    /// For every peripheral that has no grant of its own.
    pub fn grant_everywhere(&mut self) {
        self.everywhere = true;
    }

    /// Replaces the peripheral's grant.
    pub fn grant(&mut self, address: Address, grant: Grant) {
        self.peripherals.insert(address, grant);
    }

    /// Refuses, before any connection is made, a peripheral on which nothing may be written.
    pub fn check_peripheral(&self, address: Address) -> Result<(), Error> {
        let remedy = match self.peripherals.get(&address) {
            Some(Grant::Only(granted)) if granted.is_empty() => "under allow_writes in the configuration file".into(),
            None if !self.everywhere => format!("with BMAHS_BLE_ALLOW_WRITES={}", address.device_id()),
            _ => return Ok(()),
        };
        Err(denied("this peripheral", &remedy))
    }

    pub fn check(&self, address: Address, table: &Table, characteristic: &Characteristic) -> Result<(), Error> {
        self.check_peripheral(address)?;
        match self.peripherals.get(&address) {
            Some(Grant::Only(granted))
                if !granted.iter().any(|selector| table.find(selector) == Ok(characteristic)) =>
            {
                let what = format!("characteristic {}", table.selector(characteristic));
                Err(denied(&what, "under allow_writes in the configuration file"))
            }
            _ => Ok(()),
        }
    }
}

fn denied(what: &str, remedy: &str) -> Error {
    Error::Denied(format!(
        "writing to {what} is not granted, and nothing was sent. Only the operator can grant it, {remedy}"
    ))
}
