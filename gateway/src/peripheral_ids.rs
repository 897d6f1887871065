//! What the program tells the gateway about the ids of peripherals.

use std::fmt;

/// Recognises peripherals: the devices that an adapter reaches by radio, and whose ids spell their addresses.
///
/// The operator's rules may name a peripheral by its address, and they must hold for one that a bridge publishes on
/// the LAN. So this belongs to the settings, and not to a source of devices, which the process may lack.
pub trait PeripheralIds: fmt::Debug + Send + Sync {
    /// Returns true for the id of the device that stands for the adapter.
    fn is_adapter(&self, id: &str) -> bool;

    /// Returns true for the id of a peripheral, be it in this gateway or published by a bridge.
    fn is_peripheral(&self, id: &str) -> bool;

    /// Returns the id of the peripheral whose address, or whose id, this could be.
    fn id_for(&self, text: &str) -> Option<String>;

    /// Returns true for the id by which a radio of this gateway would know a peripheral. One from a bridge has another.
    fn is_local_peripheral(&self, id: &str) -> bool {
        self.id_for(id).as_deref() == Some(id)
    }

    /// Returns true if an address that is written in this way cannot as well be the id of a device on the LAN.
    fn is_unmistakable(&self, address: &str) -> bool;

    /// Returns the usual ways to write the address of the peripheral with this id, and none for any other device.
    fn address_spellings(&self, id: &str) -> Vec<String>;

    /// Returns true if the adapter or a peripheral takes raw bytes in an argument of this name.
    fn is_payload(&self, argument: &str) -> bool;
}

/// Stands for a program that has no peripherals, and to which every id is just a name.
#[derive(Debug)]
pub(crate) struct NoPeripherals;

impl PeripheralIds for NoPeripherals {
    fn is_adapter(&self, _id: &str) -> bool {
        false
    }

    fn is_peripheral(&self, _id: &str) -> bool {
        false
    }

    fn id_for(&self, _text: &str) -> Option<String> {
        None
    }

    fn is_unmistakable(&self, _address: &str) -> bool {
        false
    }

    fn address_spellings(&self, _id: &str) -> Vec<String> {
        Vec::new()
    }

    fn is_payload(&self, _argument: &str) -> bool {
        false
    }
}
