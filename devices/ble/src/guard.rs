//! What the operator lets us write.

use std::{collections::HashMap, path::PathBuf};

use bmahs_ble_decode::{Address, Selector};

use crate::radio::{Characteristic, Error, Passkey, Table};

// These are the names of the settings that give each right.
const WRITES_KEY: &str = "allow_writes";
const RAW_WRITES_KEY: &str = "allow_raw_writes";
const PAIRING_KEY: &str = "allow_pairing";

/// The guard holds the operator's grants. With none, nothing can be written but the queries of installed profiles.
///
/// A `Connection` is the only way to the radio's `write`, and asks here.
#[derive(Clone, Debug, Default)]
pub struct Guard {
    /// These allow the writes of typed operations.
    pub writes: Grants,
    /// These allow writes of the caller's own bytes, which pass none of the checks of a typed operation.
    pub raw: Grants,
    pub pairing: Grants,
    pub passkeys: HashMap<Address, Passkey>,
    /// A refusal names this config file as the place for a grant.
    pub file: Option<PathBuf>,
    /// Each peripheral that has a table in that file is here, with the table's key as the operator spelled it.
    pub table_keys: HashMap<Address, String>,
    /// A command that is to reach this gateway's state folder has to begin with this, which is ready for a shell.
    pub command_prefix: String,
}

/// These say for which peripherals one kind of right is given.
#[derive(Clone, Debug, Default)]
pub struct Grants {
    /// The right is given for every peripheral that has no grant of its own.
    pub everywhere: bool,
    pub peripherals: HashMap<Address, Grant>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Grant {
    /// The right is given for the whole peripheral.
    Whole,
    /// The right is given for these characteristics and no others, so an empty list is a ban.
    Only(Vec<Selector>),
}

impl Guard {
    /// Refuses, before any connection is made, a peripheral on which nothing may be written.
    pub fn check_peripheral(&self, address: Address) -> Result<(), Error> {
        if self.writes.has_any(address) {
            return Ok(());
        }
        let command = self.set_command(address, "--allow-writes");
        // A ban in the config file would override the command. Turning it into `true` could grant raw writes too.
        let remedy = if self.writes.peripherals.contains_key(&address) {
            format!("by removing `{WRITES_KEY}` {}, and running {command}", self.place_of(address))
        } else {
            format!("with {command}")
        };
        Err(refusal("to this peripheral", &remedy))
    }

    /// Refuses a typed write to a characteristic for which it is not granted.
    pub fn check(&self, address: Address, table: &Table, characteristic: &Characteristic) -> Result<(), Error> {
        self.check_peripheral(address)?;
        self.check_list(&self.writes, address, WRITES_KEY, table, characteristic)
    }

    /// Checks a query of an installed profile, which needs no grant. It stays within the peripheral's list of
    /// characteristics, and so obeys a ban.
    pub(crate) fn check_query(
        &self,
        address: Address,
        table: &Table,
        characteristic: &Characteristic,
    ) -> Result<(), Error> {
        self.check_list(&self.writes, address, WRITES_KEY, table, characteristic)
    }

    /// Does for raw writes what [`Guard::check_peripheral`] does. A ban on typed writes is a ban on these too.
    pub fn check_raw_peripheral(&self, address: Address) -> Result<(), Error> {
        if self.writes.peripherals.contains_key(&address) {
            self.check_peripheral(address)?;
        }
        if self.raw.has_any(address) {
            return Ok(());
        }
        Err(refusal("raw bytes to it", &format!("with `{RAW_WRITES_KEY} = true` {}", self.place_of(address))))
    }

    /// Refuses a raw write that is not granted. A list of characteristics for typed writes limits raw ones too.
    pub(crate) fn check_raw(
        &self,
        address: Address,
        table: &Table,
        characteristic: &Characteristic,
    ) -> Result<(), Error> {
        self.check_raw_peripheral(address)?;
        self.check_list(&self.writes, address, WRITES_KEY, table, characteristic)?;
        self.check_list(&self.raw, address, RAW_WRITES_KEY, table, characteristic)
    }

    /// Refuses pairing and unpairing unless they are granted for the whole peripheral.
    pub fn check_pairing(&self, address: Address) -> Result<(), Error> {
        let is_granted = match self.pairing.peripherals.get(&address) {
            Some(grant) => *grant == Grant::Whole,
            None => self.pairing.everywhere,
        };
        if is_granted {
            return Ok(());
        }
        Err(Error::Denied(format!(
            "pairing and unpairing are not granted. Only the operator can grant them, with `{PAIRING_KEY} = true` {}",
            self.place_of(address)
        )))
    }

    /// Returns the command that gives a peripheral the setting of this `flag`, between backticks.
    pub fn set_command(&self, address: Address, flag: &str) -> String {
        format!("`{}bmahs-mcp device set {} {flag}`", self.command_prefix, address.device_id())
    }

    /// Says where in the config file a peripheral's settings go. A second table for it would make the file invalid.
    pub(crate) fn place_of(&self, address: Address) -> String {
        let file = self.file_name();
        match self.table_keys.get(&address) {
            Some(key) if key.contains(':') => format!("in the table `[ble.peripherals.{key:?}]` of {file}"),
            Some(key) => format!("in the table `[ble.peripherals.{key}]` of {file}"),
            None => format!("under a new line `[ble.peripherals.{}]` in {file}", address.device_id()),
        }
    }

    /// Returns how a message names the config file.
    pub fn file_name(&self) -> String {
        match &self.file {
            Some(file) => file.display().to_string(),
            None => "the config file".to_owned(),
        }
    }

    /// Refuses a characteristic that the peripheral's list leaves out, if it has a list.
    fn check_list(
        &self,
        grants: &Grants,
        address: Address,
        key: &str,
        table: &Table,
        wanted: &Characteristic,
    ) -> Result<(), Error> {
        let Some(Grant::Only(granted)) = grants.peripherals.get(&address) else { return Ok(()) };
        if granted.iter().any(|selector| table.find(selector) == Ok(wanted)) {
            return Ok(());
        }
        let what = format!("to characteristic {}", table.selector(wanted));
        let remedy = format!("by adding it to `{key}` {}", self.place_of(address));
        Err(refusal(&what, &remedy))
    }
}

impl Grants {
    /// Replaces the peripheral's grant.
    pub fn grant(&mut self, address: Address, grant: Grant) {
        self.peripherals.insert(address, grant);
    }

    /// Returns true if the right is given for the peripheral, or for some of its characteristics.
    fn has_any(&self, address: Address) -> bool {
        match self.peripherals.get(&address) {
            Some(Grant::Whole) => true,
            Some(Grant::Only(granted)) => !granted.is_empty(),
            None => self.everywhere,
        }
    }
}

fn refusal(what: &str, remedy: &str) -> Error {
    Error::Denied(format!(
        "writing {what} is not granted, and nothing was sent. Only the operator can grant it, {remedy}"
    ))
}
