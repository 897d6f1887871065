//! The radios for the adapters of this machine.

use std::{io, sync::Arc};

use bmahs_ble::radio::{NamedRadio, System};
use bmahs_ble_decode::Address;

use crate::config::proxies::Adapters;

/// This list has a radio for each adapter that the operator has chosen, which unless they say otherwise is every one.
pub struct AdapterList {
    /// This takes the first adapter that is on, and learns from the system which others there are. There is none if the
    /// operator has listed the adapters.
    first: Option<Arc<System>>,
    by_address: Vec<(Address, Arc<System>)>,
}

impl AdapterList {
    pub fn new(chosen: &Adapters) -> io::Result<Self> {
        let Adapters::Only(addresses) = chosen else {
            return Ok(Self { first: Some(Arc::new(system_radio(None)?)), by_address: Vec::new() });
        };
        let mut by_address = Vec::new();
        for address in addresses {
            by_address.push((*address, Arc::new(system_radio(Some(*address))?)));
        }
        Ok(Self { first: None, by_address })
    }

    pub fn radios(&self) -> Vec<NamedRadio> {
        let mut radios = Vec::new();
        if let Some(first) = &self.first {
            radios.push(NamedRadio::adapter(first.clone()));
        }
        for (address, system) in &self.by_address {
            let mut radio = NamedRadio::new(&format!("adapter {address}"), system.clone());
            radio.label.is_optional = self.first.is_some();
            radios.push(radio);
        }
        radios
    }

    /// Takes up the adapters that have come, and drops those that have gone. Returns true if there were any.
    pub fn update(&mut self) -> bool {
        let Some(first) = &self.first else { return false };
        let present = first.other_adapters();
        let count_before = self.by_address.len();
        self.by_address.retain(|(address, _)| present.contains(address));
        let mut has_changed = self.by_address.len() != count_before;
        for address in present {
            if !self.by_address.iter().any(|(known, _)| *known == address) {
                self.by_address.push((address, Arc::new(System::new(Some(address)))));
                has_changed = true;
            }
        }
        has_changed
    }
}

fn system_radio(adapter: Option<Address>) -> io::Result<System> {
    let radio = System::new(adapter);
    #[cfg(target_os = "macos")]
    let radio = radio.probing_with(vec![std::env::current_exe()?.into(), "ble".into(), "touch".into()]);
    Ok(radio)
}
