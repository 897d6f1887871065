//! Notifications: `subscribe`, `observe` and `exchange`.

use std::{collections::HashMap, time::Duration};

use bmahs_ble::{
    central::{Connection, Subscription},
    radio::{self, Characteristic, Error, Handle, Table},
    text::sentence,
};
use bmahs_ble_decode::Selector;
use jiff::Timestamp;
use tokio::time::{Instant, sleep, timeout_at};
use tokio_util::task::AbortOnDropHandle;

use super::{Target, write::writable};
use crate::{
    decode::Decoder,
    payload::Write,
    problem::Problem,
    results::{
        Cleanup, Collected, Data, Ending, Exchange, Finished, Label, Notification, Observation, Subscribed,
        property_names,
    },
};

/// An exchange makes other callers wait for at most this long.
const MAX_EXCLUSIVE: Duration = Duration::from_secs(5);
/// Notifications that are waiting at the end of the time still count, for this much longer.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(100);

/// This says how long to listen.
#[derive(Clone, Copy, Debug)]
pub struct ListenLimit {
    pub duration: Duration,
    /// The listening stops as soon as this many notifications have come.
    pub count: Option<usize>,
}

/// This is a subscription that is under way.
pub struct Listening {
    subscription: Subscription,
    channels: HashMap<Handle, Channel>,
    /// An exchange keeps the peripheral's turn, so that the replies are to its write and to nobody else's.
    turn: Option<Connection>,
}

struct Channel {
    label: Label,
    decoder: Decoder,
}

/// This is one characteristic that `observe` was asked for, or else why it is left out.
struct Candidate {
    selector: Selector,
    characteristic: Result<Characteristic, Problem>,
}

/// This is the result of beginning to listen, and the subscription that goes on.
pub type Started<T> = (Finished<T>, Listening);

impl Target {
    pub async fn start_subscribe(&self, selector: &Selector) -> Result<Started<Subscribed>, Problem> {
        let mut connection = self.open().await?;
        let characteristic = subscribable(connection.table(), selector)?;
        let mut listening = Listening::new(&connection);
        self.add_channel(&mut listening, &mut connection, &characteristic).await?;
        Ok((self.finished(Subscribed { characteristic: characteristic.uuid.to_string() }), listening))
    }

    /// Subscribes to these characteristics, or else to all that notify. One that fails does not stop the rest.
    pub async fn start_observe(&self, selectors: &[Selector]) -> Result<Started<Observation>, Problem> {
        let mut connection = self.open().await?;
        let table = connection.table().clone();
        let mut candidates = candidates(&table, selectors);
        let selected = candidates.iter().filter(|candidate| candidate.characteristic.is_ok()).count();

        let mut listening = self.subscribe_all(&mut connection, &mut candidates).await;
        // One that needs pairing takes the link down, and the others with it. They start again without it.
        while connection.is_retired() {
            drop(connection);
            connection = self.open().await?;
            let has_usable = candidates.iter().any(|candidate| candidate.characteristic.is_ok());
            let can_go_on = has_usable && *connection.table() == table;
            drop(listening);
            if can_go_on {
                listening = self.subscribe_all(&mut connection, &mut candidates).await;
                continue;
            }
            for candidate in &mut candidates {
                if candidate.characteristic.is_ok() {
                    candidate.characteristic = Err(Error::Lost.into());
                }
            }
            listening = Listening::new(&connection);
            break;
        }

        let mut subscriptions = Vec::new();
        for candidate in candidates {
            subscriptions.push((Label::from(candidate.selector), candidate.characteristic.map(drop)));
        }
        let observation =
            Observation { totals: (&table).into(), is_auto: selectors.is_empty(), selected, subscriptions };
        Ok((self.finished(observation), listening))
    }

    /// Subscribes to each usable candidate until the link falls, and marks those that fail.
    async fn subscribe_all(&self, connection: &mut Connection, candidates: &mut [Candidate]) -> Listening {
        let mut listening = Listening::new(connection);
        for candidate in candidates {
            let Ok(characteristic) = &candidate.characteristic else { continue };
            if let Err(error) = self.add_channel(&mut listening, connection, characteristic).await {
                candidate.characteristic = Err(error.into());
                if connection.is_retired() {
                    break;
                }
            }
        }
        listening
    }

    /// Subscribes, and only then writes, so that no reply is missed.
    pub async fn start_exchange(&self, write: &Write, notify: &Selector) -> Result<Started<Exchange>, Problem> {
        self.check_grant()?;
        let mut connection = self.open().await?;
        let to = writable(&connection, write)?;
        let from = subscribable(connection.table(), notify)?;
        let mut listening = Listening::new(&connection);
        self.add_channel(&mut listening, &mut connection, &from).await?;
        let written = self.send(&mut connection, &to, write).await?;
        listening.turn = Some(connection);
        Ok((self.finished(Exchange { written, notify_characteristic: from.uuid }), listening))
    }

    async fn add_channel(
        &self,
        listening: &mut Listening,
        connection: &mut Connection,
        characteristic: &Characteristic,
    ) -> Result<(), Error> {
        let decoder = self.decoder(connection, characteristic).await?;
        connection.subscribe(&mut listening.subscription, characteristic.handle).await?;
        let label = connection.table().selector(characteristic).into();
        listening.channels.insert(characteristic.handle, Channel { label, decoder });
        Ok(())
    }
}

impl Listening {
    fn new(connection: &Connection) -> Self {
        Self { subscription: connection.subscription(), channels: HashMap::new(), turn: None }
    }

    /// Waits for the next notification, and fails once the link is lost. It is safe to cancel.
    pub async fn next(&mut self) -> Result<Notification, Error> {
        let notification = self.subscription.next().await?;
        Ok(self.decode(notification))
    }

    /// Listens for `duration`, or until the link is lost, and returns the whole result.
    pub async fn collect<T>(mut self, mut start: Finished<T>, duration: Duration) -> Collected<T> {
        let began = Instant::now();
        let mut notifications = Vec::new();
        let limit = ListenLimit { duration, count: None };
        let cut_short = self.run(limit, |notification| notifications.push(notification)).await.err();
        let ending = self.stop(cut_short).await;
        start.took += began.elapsed();
        Collected { start, duration, notifications, ending }
    }

    /// Unsubscribes. `cut_short` is why the listening ended early, if it did.
    pub async fn stop(self, cut_short: Option<Error>) -> Ending {
        drop(self.turn);
        let dropped = self.subscription.dropped();
        let mut errors = Vec::new();
        for (handle, error) in self.subscription.stop().await {
            let characteristic = self.channels[&handle].label.characteristic.as_str();
            errors.push(Problem::from(error).with("characteristic", characteristic));
        }
        let cleanup = Cleanup { started: self.channels.len(), errors };
        Ending { cleanup, dropped, cut_short: cut_short.map(Problem::from) }
    }

    /// Hands over each notification as it comes, up to the limit. It is safe to cancel.
    pub(super) async fn run(&mut self, limit: ListenLimit, mut take: impl FnMut(Notification)) -> Result<(), Error> {
        let end = Instant::now() + limit.duration;
        let _turn = self.turn.take().map(hold_briefly);
        if self.channels.is_empty() {
            return Ok(());
        }
        for _ in 0..limit.count.unwrap_or(usize::MAX) {
            // A flood must not keep the end from coming.
            if Instant::now() > end + DRAIN_TIMEOUT {
                break;
            }
            let Ok(notification) = timeout_at(end, self.next()).await else { break };
            take(notification?);
        }
        Ok(())
    }

    fn decode(&self, notification: radio::Notification) -> Notification {
        let channel = &self.channels[&notification.handle];
        let data = Data { decoded: channel.decoder.decode(&notification.value), bytes: notification.value };
        Notification { at: Timestamp::now(), label: channel.label.clone(), data }
    }
}

/// Keeps the peripheral's turn for [`MAX_EXCLUSIVE`], or until the handle is dropped.
fn hold_briefly(turn: Connection) -> AbortOnDropHandle<()> {
    AbortOnDropHandle::new(tokio::spawn(async move {
        sleep(MAX_EXCLUSIVE).await;
        drop(turn);
    }))
}

/// Looks up each selector, and takes a characteristic only once. With no selectors, it takes all that notify.
fn candidates(table: &Table, selectors: &[Selector]) -> Vec<Candidate> {
    let mut selectors = selectors.to_vec();
    if selectors.is_empty() {
        let notifying = table.characteristics().filter(|it| it.properties.subscribable());
        selectors = notifying.map(|it| table.selector(it)).collect();
    }
    let mut candidates: Vec<Candidate> = Vec::new();
    for selector in selectors {
        let characteristic = subscribable(table, &selector);
        let is_same = |other: &Candidate| {
            other.selector == selector || (characteristic.is_ok() && other.characteristic == characteristic)
        };
        if !candidates.iter().any(is_same) {
            candidates.push(Candidate { selector, characteristic });
        }
    }
    candidates
}

fn subscribable(table: &Table, selector: &Selector) -> Result<Characteristic, Problem> {
    let unfit = |message| Problem::config(message).with("characteristic", selector.uuid.to_string());
    let found = table.find(selector).map_err(|error| unfit(sentence(error)))?;
    if !found.properties.subscribable() {
        let problem = unfit(format!("Characteristic {selector} neither notifies nor indicates."));
        return Err(problem.with("properties", property_names(found.properties)));
    }
    Ok(found.clone())
}
