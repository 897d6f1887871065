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

const AGENT_PATH: &str = "/org/bmahs/agent";

/// Pairs with the peripheral at `path`. Returns false if it was paired already.
pub async fn pair(path: &str, passkey: Option<Passkey>) -> Result<bool, Error> {
    let bus = Bus::open()?;
    if is_paired(&bus, path).await? {
        return Ok(false);
    }
    let passkey_was_requested = register_agent(&bus, path.to_owned(), passkey).await?;
    match bus.call(path, DEVICE, "Pair", ()).await {
        Ok(()) => Ok(true),
        Err(error) if error.name() == Some("org.bluez.Error.AlreadyExists") => Ok(false),
        Err(_) if passkey_was_requested.load(Ordering::Relaxed) => Err(Error::pin_refused(passkey)),
        Err(error) if error.name().is_some_and(|name| name.starts_with("org.bluez.Error.Authentication")) => {
            Err(Error::PairingRefused("the peripheral did not agree; it may have to be put in pairing mode"))
        }
        Err(error) => Err(error.into()),
    }
}

/// Removes the bond with the peripheral at `path`. Returns false if there was none.
pub async fn unpair(bus: &Bus, adapter: &str, path: &str) -> Result<bool, Error> {
    if !is_paired(bus, path).await? {
        return Ok(false);
    }
    bus.call::<()>(adapter, ADAPTER, "RemoveDevice", (Path::from(path),)).await?;
    Ok(true)
}

/// Registers an agent that gives `passkey` to the peripheral at that path, and rejects every other request. Returns a
/// flag that is set when the peripheral asks for a passkey.
async fn register_agent(bus: &Bus, peripheral: String, passkey: Option<Passkey>) -> Result<Arc<AtomicBool>, Error> {
    let was_requested = Arc::new(AtomicBool::new(false));
    let agents_flag = was_requested.clone();
    let agent = move |request: Message, connection: &SyncConnection| {
        let is_ours = request.read1::<Path>().is_ok_and(|path| *path == *peripheral);
        let wants_passkey = is_ours && request.member().is_some_and(|name| &*name == "RequestPasskey");
        if wants_passkey {
            agents_flag.store(true, Ordering::Relaxed);
        }
        let reply = match passkey {
            Some(passkey) if wants_passkey => request.method_return().append1(passkey.expose()),
            _ => request.error(&"org.bluez.Error.Rejected".into(), c"Rejected"),
        };
        _ = connection.send(reply);
        true
    };
    bus.connection.start_receive(MatchRule::new_method_call().with_path(AGENT_PATH), Box::new(agent));
    // We claim a keyboard even with no PIN to give. Without one the bond would be weaker than the peripheral needs.
    let arguments = (Path::from(AGENT_PATH), "KeyboardOnly");
    bus.call::<()>("/org/bluez", "org.bluez.AgentManager1", "RegisterAgent", arguments).await?;
    Ok(was_requested)
}

pub async fn is_paired(bus: &Bus, path: &str) -> Result<bool, Error> {
    match bus.bool_property(path, DEVICE, "Paired").await {
        // BlueZ never forgets a peripheral that it is paired with.
        Err(error) if is_unknown_object(&error) => Ok(false),
        paired => Ok(paired?),
    }
}
