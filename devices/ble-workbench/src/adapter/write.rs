//! Raw writes: their checks and their results.

use bmahs_ble::{
    central::Connection,
    radio::{Characteristic, Error, Properties},
};
use bmahs_ble_decode::uuid16;
use uuid::Uuid;

use super::Target;
use crate::{
    payload::Write,
    problem::Problem,
    results::{Data, Finished, Written},
};

const CLIENT_CONFIGURATION: Uuid = uuid16(0x2902);

impl Target {
    /// Writes once. If reading back then fails, the result still says what was written.
    pub async fn write(&self, write: &Write) -> Result<Finished<Written>, Problem> {
        self.check_grant()?;
        let mut connection = self.open().await?;
        let characteristic = writable(&connection, write)?;
        let written = self.send(&mut connection, &characteristic, write).await?;
        Ok(self.finished(written))
    }

    pub async fn write_descriptor(&self, write: &Write, descriptor: Uuid) -> Result<Finished<Written>, Problem> {
        self.check_grant()?;
        if descriptor == CLIENT_CONFIGURATION {
            return Err(Problem::config(
                "Descriptor 2902 belongs to the system. Subscribe to switch notifications on.",
            ));
        }
        let mut connection = self.open().await?;
        let characteristic = connection.table().find(&write.characteristic)?.clone();
        connection.write_descriptor(&characteristic, descriptor, write.value.clone()).await?;
        let handle = characteristic.require_descriptor(descriptor)?.handle;
        let mut read_back = None;
        if write.read_back {
            let outcome = connection.read(handle).await;
            read_back = Some(outcome.map(|bytes| Data { bytes, decoded: None }).map_err(not_read_back));
        }
        Ok(self.finished(Written {
            characteristic: characteristic.uuid,
            descriptor: Some(descriptor),
            bytes: write.value.clone(),
            response: true,
            read_back,
        }))
    }

    /// Refuses, without connecting, a peripheral that has no grant of raw writes.
    pub(super) fn check_grant(&self) -> Result<(), Problem> {
        let address = self.sighting.address;
        let granted = self.fleet.central.guard_for(&self.sent).check_raw_peripheral(address);
        granted.map_err(|error| Problem::from(error).with("expected_device", address.to_string()))
    }

    pub(super) async fn send(
        &self,
        connection: &mut Connection,
        to: &Characteristic,
        write: &Write,
    ) -> Result<Written, Problem> {
        let response = connection.write(to, write.value.clone(), write.response).await?;
        let mut read_back = None;
        if write.read_back {
            read_back = Some(self.read_and_decode(connection, to).await.map_err(not_read_back));
        }
        Ok(Written { characteristic: to.uuid, descriptor: None, bytes: write.value.clone(), response, read_back })
    }
}

/// Returns the characteristic, once all that can be checked without sending has been.
pub(super) fn writable(connection: &Connection, write: &Write) -> Result<Characteristic, Problem> {
    let characteristic = connection.table().find(&write.characteristic)?;
    let properties = characteristic.properties;
    let with_response = connection.check_write(characteristic, &write.value, write.response)?;
    let refusal = |why| Problem::config(format!("Characteristic {} {why}. Nothing was sent.", write.characteristic));
    if with_response && !properties.any(Properties::WRITE) {
        return Err(refusal("takes only writes without response"));
    }
    if !with_response && !properties.any(Properties::WRITE_WITHOUT_RESPONSE) {
        return Err(refusal("takes only writes with response"));
    }
    if write.read_back && !properties.readable() {
        return Err(refusal("cannot be read back"));
    }
    Ok(characteristic.clone())
}

fn not_read_back(error: Error) -> Problem {
    let message = format!("The value was written, so do not write it again; but reading it back failed: {error}.");
    Problem::from(error).with_message(message)
}
