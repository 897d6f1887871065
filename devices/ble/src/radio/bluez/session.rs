//! Makes and ends a link, which BlueZ shares among all programs without counting its users.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::sync::{broadcast, watch};

use super::{
    bus::{Bus, CHARACTERISTIC, DEVICE, Signal, is_unknown_object, property},
    link::{NotificationFilter, handle_of},
};
use crate::radio::{Error, Notification};

/// While another program is connecting, we look again after this.
const RETRY_DELAY: Duration = Duration::from_millis(250);

/// A session is our use of one link, from the attempt to make it until we let go.
pub struct LinkSession {
    pub bus: Bus,
    /// This is the peripheral's path.
    pub path: String,
    pub notifications: Arc<Mutex<NotificationFilter>>,
    /// Every change of the peripheral's properties marks this as changed.
    state: watch::Sender<LinkState>,
}

#[derive(Default)]
struct LinkState {
    /// We made the link, or are making it. Only then may we end it.
    is_ours: bool,
    /// The link has ended. If there is one now, it is another.
    has_fallen: bool,
}

impl LinkSession {
    pub async fn open(path: String, notify: broadcast::Sender<Notification>) -> Result<Self, Error> {
        let bus = Bus::open()?;
        let notifications = Arc::new(Mutex::new(NotificationFilter::new(notify)));
        let state = watch::Sender::new(LinkState::default());
        let rules = [format!("member='PropertiesChanged',path_namespace='{path}'")];
        let session = Self { bus, path, notifications: notifications.clone(), state: state.clone() };
        let receive = move |signal| {
            match signal {
                Signal::Changed { path, interface, properties } if interface == CHARACTERISTIC => {
                    if let (Ok(handle), Some(value)) = (handle_of(&path), property(&properties, "Value")) {
                        notifications.lock().receive(Notification { handle, value });
                    }
                }
                Signal::Changed { interface, properties, .. } if interface == DEVICE => {
                    let has_fallen = property(&properties, "Connected") == Some(false);
                    state.send_modify(|state| state.has_fallen |= has_fallen);
                }
                Signal::Stopped => state.send_modify(|state| state.has_fallen = true),
                _ => {}
            }
            true
        };
        session.bus.subscribe(&rules, receive).await?;
        Ok(session)
    }

    /// Makes a link or joins one, and waits until BlueZ has read its table.
    pub async fn connect(&self) -> Result<(), Error> {
        while !self.is_connected().await? {
            self.state.send_replace(LinkState { is_ours: true, has_fallen: false });
            let Err(error) = self.bus.call::<()>(&self.path, DEVICE, "Connect", ()).await else { break };
            self.state.send_replace(LinkState::default());
            if !is_in_progress(&error) {
                return Err(connect_error(error));
            }
            tokio::time::sleep(RETRY_DELAY).await;
        }
        let mut changes = self.state.subscribe();
        // BlueZ never resolves the services of a link that has fallen.
        while self.is_up().await? {
            if self.bus.bool_property(&self.path, DEVICE, "ServicesResolved").await? {
                return Ok(());
            }
            _ = changes.changed().await;
        }
        Err(Error::Lost)
    }

    /// Ends the link or the attempt, if it is ours. `Disconnect` would end anybody's.
    pub async fn disconnect(&self) -> Result<(), Error> {
        if self.is_ours() && !self.state.borrow().has_fallen {
            self.bus.call::<()>(&self.path, DEVICE, "Disconnect", ()).await?;
        }
        Ok(())
    }

    pub fn is_ours(&self) -> bool {
        self.state.borrow().is_ours
    }

    pub async fn is_up(&self) -> Result<bool, Error> {
        Ok(self.is_connected().await? && !self.state.borrow().has_fallen)
    }

    async fn is_connected(&self) -> Result<bool, Error> {
        self.bus.bool_property(&self.path, DEVICE, "Connected").await.map_err(connect_error)
    }
}

/// Returns true if another program is connecting to the peripheral. BlueZ has two ways to say so.
fn is_in_progress(error: &dbus::Error) -> bool {
    error.name() == Some("org.bluez.Error.InProgress") || error.message() == Some("Operation already in progress")
}

fn connect_error(error: dbus::Error) -> Error {
    let message = error.message().unwrap_or_default();
    if is_unknown_object(&error) {
        Error::NotHeard
    } else if message.starts_with("br-connection-") && message != "br-connection-canceled" {
        // BlueZ chooses classic Bluetooth for a peripheral whose advertisement does not rule that out.
        Error::Failed(format!(
            "BlueZ tried to connect over classic Bluetooth ({message}); \
             set `ControllerMode = le` in /etc/bluetooth/main.conf"
        ))
    } else {
        error.into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn failed(message: &str) -> dbus::Error {
        dbus::Error::new_custom("org.bluez.Error.Failed", message)
    }

    #[test]
    fn another_programs_attempt_is_no_failure() {
        assert!(is_in_progress(&failed("Operation already in progress")));
        assert!(is_in_progress(&dbus::Error::new_custom("org.bluez.Error.InProgress", "In Progress")));
        assert!(!is_in_progress(&failed("le-connection-abort-by-local")));
    }

    #[test]
    fn a_connection_over_classic_bluetooth_names_its_cure() {
        assert!(connect_error(failed("br-connection-page-timeout")).to_string().contains("ControllerMode = le"));
        // BlueZ says this of a cancelled attempt of either kind.
        assert!(!connect_error(failed("br-connection-canceled")).to_string().contains("ControllerMode"));
    }
}
