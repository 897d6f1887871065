//! Reads from a link what is needed to name its readings.

use std::collections::HashMap;

use bmahs_ble_decode::gatt::{self, USER_DESCRIPTION};
use uuid::Uuid;

use crate::{
    central::Connection,
    point::{HOUSEKEEPING, Point, offered, points, standard_readings},
    radio::{Error, Handle, Service, Table},
};

pub async fn survey(connection: &mut Connection) -> Result<Vec<Point>, Error> {
    let labels = read_labels(connection).await?;
    Ok(points(connection.table(), &labels))
}

/// Returns true if a service has no characteristics while some that were `known` are missing. That is how Windows
/// shows a discovery that failed, and it must not pass for new firmware.
pub fn is_incomplete(table: &Table, known: &[Point]) -> bool {
    let is_empty = |service: &Service| service.characteristics.is_empty() && !HOUSEKEEPING.contains(&service.uuid);
    table.services.iter().any(is_empty) && known.iter().any(|point| table.find(&point.selector).is_err())
}

/// The descriptors that name a value or give its format, but only where the UUID is not enough: each costs a round trip.
pub async fn read_labels(connection: &mut Connection) -> Result<HashMap<Handle, Vec<u8>>, Error> {
    let (table, mut labels) = (connection.table().clone(), HashMap::new());
    let (characteristics, givers) = offered(&table);
    for characteristic in characteristics {
        let is_shared = standard_readings(characteristic.uuid).iter().any(|(name, _)| givers[name] > 1);
        let wanted: &[Uuid] = match gatt::characteristic(characteristic.uuid) {
            None => &[USER_DESCRIPTION, gatt::PRESENTATION_FORMAT],
            Some(_) if is_shared => &[USER_DESCRIPTION],
            Some(_) => &[],
        };
        for uuid in wanted {
            let Some(descriptor) = characteristic.descriptor(*uuid) else { continue };
            match connection.read(descriptor.handle).await {
                Err(error) if error.is_refusal() => {}
                outcome => _ = labels.insert(descriptor.handle, outcome?),
            }
        }
    }
    Ok(labels)
}
