//! Raw writes: their checks and their results.

use bmahs_ble::{
    central::Connection,
    radio::{Characteristic, Error, Properties},
};
use bmahs_ble_decode::uuid16;
use bmahs_protocol::{Fields, fields};
use uuid::Uuid;

use super::{Reply, Target, target::Read};
use crate::{blea, payload::Write, problem::Problem};

const CLIENT_CONFIGURATION: Uuid = uuid16(0x2902);

impl Target {
    /// Writes once. If reading back then fails, the result is not `ok` and still says what was written.
    pub async fn write(&self, write: &Write) -> Reply {
        self.check_grant()?;
        let mut connection = self.open().await?;
        let characteristic = writable(&connection, write)?;
        let mut body = fields! { "characteristic": characteristic.uuid };
        body.extend(self.send(&mut connection, &characteristic, write).await?);
        Ok(self.result("write", body))
    }

    pub async fn write_descriptor(&self, write: &Write, descriptor: Uuid) -> Reply {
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
        let mut body = fields! { "characteristic": characteristic.uuid, "descriptor": descriptor };
        body.extend(written(write, true));
        if write.read_back {
            put_read_back(&mut body, connection.read(handle).await.map(|value| (value, None)));
        }
        Ok(self.result("write", body))
    }

    /// Refuses, without connecting, a peripheral that has no grant of raw writes.
    pub(super) fn check_grant(&self) -> Result<(), Problem> {
        let address = self.sighting.address;
        let granted = self.fleet.central.guard().check_raw_peripheral(address);
        granted.map_err(|error| Problem::from(error).with("expected_device", address.to_string()))
    }

    pub(super) async fn send(&self, connection: &mut Connection, to: &Characteristic, write: &Write) -> Reply {
        let mut body = written(write, connection.write(to, write.value.clone(), write.response).await?);
        if write.read_back {
            put_read_back(&mut body, self.decoded(connection, to).await);
        }
        Ok(body)
    }
}

/// The characteristic, once all that can be checked without sending has been.
pub(super) fn writable(connection: &Connection, write: &Write) -> Result<Characteristic, Problem> {
    let characteristic = connection.table().find(&write.characteristic)?;
    let properties = characteristic.properties;
    let unfit = match connection.check_write(characteristic, &write.value, write.response)? {
        true if !properties.any(Properties::WRITE) => "takes only writes without response",
        false if !properties.any(Properties::WRITE_WITHOUT_RESPONSE) => "takes only writes with response",
        _ if write.read_back && !properties.readable() => "cannot be read back",
        _ => return Ok(characteristic.clone()),
    };
    Err(Problem::config(format!("Characteristic {} {unfit}. Nothing was sent.", write.characteristic)))
}

fn written(write: &Write, response: bool) -> Fields {
    fields! { "written": blea::bytes(&write.value), "response": response, "read_back": null }
}

fn put_read_back(body: &mut Fields, outcome: Result<Read, Error>) {
    match outcome {
        Ok((value, decoded)) => {
            body.insert("read_back".into(), blea::bytes(&value));
            body.extend(decoded);
        }
        Err(error) => {
            let message =
                format!("The value was written, so do not write it again; but reading it back failed: {error}.");
            Problem::from(error).saying(message).fail(body);
        }
    }
}
