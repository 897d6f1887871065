//! Pairing and unpairing.
//!
//! BlueZ puts its questions to the agent of whoever called `Pair`. Ours lives for one attempt, on a bus connection of
//! its own, and answers for one peripheral, so it takes nothing away from the desktop's. BlueZ cancels a pairing whose
//! caller has gone.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use dbus::{
    Message, Path,
    channel::{MatchingReceiver, Sender},
    message::MatchRule,
    nonblock::SyncConnection,
};

use super::bus::{ADAPTER, Bus, DEVICE, is_unknown_object};
use crate::radio::{Error, Passkey};

const AGENT: &str = "/org/bmahs/agent";

/// Returns false if the peripheral at `path` was paired already.
pub async fn pair(path: &str, passkey: Option<Passkey>) -> Result<bool, Error> {
    let bus = Bus::open()?;
    if is_paired(&bus, path).await? {
        return Ok(false);
    }
    let asked = Arc::new(AtomicBool::new(false));
    let was_asked = asked.clone();
    let peripheral = path.to_owned();
    let agent = move |question: Message, connection: &SyncConnection| {
        let is_ours = question.read1::<Path>().is_ok_and(|path| *path == *peripheral);
        let wants_passkey = is_ours && question.member().is_some_and(|name| &*name == "RequestPasskey");
        asked.fetch_or(wants_passkey, Ordering::Relaxed);
        _ = connection.send(match passkey {
            Some(passkey) if wants_passkey => question.method_return().append1(passkey.expose()),
            _ => question.error(&"org.bluez.Error.Rejected".into(), c"Rejected"),
        });
        true
    };
    bus.connection.start_receive(MatchRule::new_method_call().with_path(AGENT), Box::new(agent));
    // Even with no PIN to give: claiming no keyboard would get a weaker bond than the peripheral's secrets need.
    let agent = (Path::from(AGENT), "KeyboardOnly");
    bus.call::<()>("/org/bluez", "org.bluez.AgentManager1", "RegisterAgent", agent).await?;
    match bus.call(path, DEVICE, "Pair", ()).await {
        Ok(()) => Ok(true),
        Err(error) if error.name() == Some("org.bluez.Error.AlreadyExists") => Ok(false),
        Err(_) if was_asked.load(Ordering::Relaxed) => Err(Error::pin_refused(passkey)),
        Err(error) if error.name().is_some_and(|name| name.starts_with("org.bluez.Error.Authentication")) => {
            Err(Error::PairingRefused("the peripheral did not agree; it may have to be put in pairing mode"))
        }
        Err(error) => Err(error.into()),
    }
}

/// Returns false if the peripheral at `path` was not paired.
pub async fn unpair(bus: &Bus, adapter: &str, path: &str) -> Result<bool, Error> {
    if !is_paired(bus, path).await? {
        return Ok(false);
    }
    bus.call::<()>(adapter, ADAPTER, "RemoveDevice", (Path::from(path),)).await?;
    Ok(true)
}

async fn is_paired(bus: &Bus, path: &str) -> Result<bool, Error> {
    match bus.flag(path, DEVICE, "Paired").await {
        // BlueZ never forgets a peripheral that it is paired with.
        Err(error) if is_unknown_object(&error) => Ok(false),
        paired => Ok(paired?),
    }
}
