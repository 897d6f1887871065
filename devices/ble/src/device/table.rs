//! Reads from a link what is needed to name the characteristics of its GATT table.

use std::collections::HashMap;

use bmahs_ble_decode::gatt::{self, PRESENTATION_FORMAT, USER_DESCRIPTION};
use uuid::Uuid;

use super::Peripheral;
use crate::{
    central::{Connection, LinkOptions},
    characteristic::{NamedCharacteristic, ProductCharacteristics, STACK_SERVICES, name_characteristics},
    radio::{Error, Handle, Service, Table},
};

impl Peripheral {
    /// Connects to learn its GATT table.
    pub async fn read_table(&self) -> Result<(), Error> {
        let mut connection = self.central.open(self.address, LinkOptions::reading()).await?;
        if let Err(error) = self.learn_table(&mut connection).await {
            let mut connection = connection.reconnect_after(error).await?;
            self.learn_table(&mut connection).await?;
        }
        Ok(())
    }

    /// Learns the table once for each link, since the firmware may have changed since the last.
    pub(super) async fn learn_table(&self, connection: &mut Connection) -> Result<(), Error> {
        if *self.table_link.lock() == Some(connection.linked_at()) {
            return Ok(());
        }
        let descriptors = read_descriptors(connection).await?;
        let table = connection.table();
        if is_incomplete(table, self.state.lock().characteristics()) {
            return Err(Error::Lost);
        }
        let characteristics = name_characteristics(table, &descriptors);
        let services = table.services.iter().map(|service| service.uuid);
        self.with_state(|state| state.learn_table(services, characteristics, &self.resources.profiles()));
        *self.table_link.lock() = Some(connection.linked_at());
        Ok(())
    }
}

/// Reads the descriptors that name a value or give its format.
///
/// Each costs a round trip, so they are read only where the characteristic's UUID is not enough.
pub async fn read_descriptors(connection: &mut Connection) -> Result<HashMap<Handle, Vec<u8>>, Error> {
    let table = connection.table().clone();
    let product = ProductCharacteristics::of(&table);
    let mut values = HashMap::new();
    for characteristic in &product.characteristics {
        let wanted: &[Uuid] = if gatt::characteristic(characteristic.uuid).is_none() {
            &[USER_DESCRIPTION, PRESENTATION_FORMAT]
        } else if product.shared_readings(characteristic.uuid).is_empty() {
            &[]
        } else {
            &[USER_DESCRIPTION]
        };
        for uuid in wanted {
            let Some(descriptor) = characteristic.descriptor(*uuid) else { continue };
            match connection.read(descriptor.handle).await {
                Ok(value) => {
                    values.insert(descriptor.handle, value);
                }
                Err(error) if error.is_refusal() => {}
                Err(error) => return Err(error),
            }
        }
    }
    Ok(values)
}

/// Returns true if a service has no characteristics while some that were `known` are missing. That is how Windows
/// shows a discovery that failed, and it must not pass for new firmware.
fn is_incomplete(table: &Table, known: &[NamedCharacteristic]) -> bool {
    let is_empty = |service: &Service| service.characteristics.is_empty() && !STACK_SERVICES.contains(&service.uuid);
    let is_missing = |characteristic: &NamedCharacteristic| table.find(&characteristic.selector).is_err();
    table.services.iter().any(is_empty) && known.iter().any(is_missing)
}
