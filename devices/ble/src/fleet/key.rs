//! Tries a key against a sensor's packets, before the operator's settings take it.

use std::time::{Duration, SystemTime};

use bmahs_ble_decode::{Address, DecodeError, Key, Sensor};
use bmahs_protocol::Failure;
use bmahs_source::KeyTrial;

use super::Fleet;

/// A simulated radio, for which nothing else is searched, needs this long to bring its next packets.
const MIN_TRIAL_TIME: Duration = Duration::from_secs(2);

impl Fleet {
    /// Listens for a packet that shows whether the key fits. Fails if it does not, or if the sensor does not encrypt.
    pub(crate) async fn try_key(&self, address: Address, key: Key) -> Result<KeyTrial, Failure> {
        if self.uses_key_only_in_scripts(address) {
            return Ok(KeyTrial::UsedInCalls);
        }
        // This decoder is the trial's own, so that the device's count of packets stays as it is.
        let mut sensor = Sensor::new(Some(key)).with_address(self.settings_of(address).address);
        let mut has_heard_plaintext = false;
        let fits = || {
            let advertisement = self.central.nearby().get(address)?.sighting.advertisement.clone();
            let heard = sensor.decode(&advertisement, SystemTime::now())?;
            match heard.outcome {
                Ok(decoded) if heard.identity.encrypted && !decoded.is_empty() => return Some(true),
                Err(DecodeError::WrongKey) => return Some(false),
                Err(DecodeError::Plaintext) => has_heard_plaintext = true,
                _ => {}
            }
            None
        };
        match self.central.listen_until(self.search_timeout.max(MIN_TRIAL_TIME), fits).await {
            Ok(true) => Ok(KeyTrial::Fits),
            Ok(false) => Err(Failure::bad_arg("The key does not fit this sensor's packets, so nothing has changed.")),
            Err(_) if has_heard_plaintext => Err(Failure::bad_arg(
                "This sensor's packets are not encrypted, and with a key they would be refused. Nothing has changed. \
                 Switch its encryption on first.",
            )),
            Err(_) => Ok(KeyTrial::Untried),
        }
    }

    /// Returns true if the peripheral does not encrypt its packets, and has scripts that may need a key for a handshake.
    fn uses_key_only_in_scripts(&self, address: Address) -> bool {
        let Some(member) = self.member(address) else { return false };
        member.read_state(|state| {
            let is_encrypted = state.identity().is_some_and(|identity| identity.encrypted);
            !is_encrypted && state.profile().is_some_and(|profile| profile.has_scripts())
        })
    }
}
