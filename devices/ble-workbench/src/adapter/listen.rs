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
    meaning::Meaning,
    payload::Write,
    problem::Problem,
    results::{
        Cleanup, Collected, Data, Ending, Exchange, Finished, Label, Notification, Observation, Subscribed,
        property_names,
    },
};

/// The longest that an exchange makes other callers wait.
const TURN: Duration = Duration::from_secs(5);

/// How long to listen.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub duration: Duration,
    /// Stop as soon as this many have come.
    pub count: Option<usize>,
}

/// A subscription that is under way.
pub struct Listening {
    subscription: Subscription,
    channels: HashMap<Handle, Channel>,
    /// An exchange keeps the peripheral's turn, so that the replies are to its write and to nobody else's.
    turn: Option<Connection>,
}

struct Channel {
    label: Label,
    meaning: Meaning,
}

/// The result of beginning to listen, and the subscription that goes on.
pub type Started<T> = (Finished<T>, Listening);

impl Target {
    pub async fn start_subscribe(&self, selector: &Selector) -> Result<Started<Subscribed>, Problem> {
        let mut connection = self.open().await?;
        let characteristic = subscribable(connection.table(), selector)?;
        let mut listening = Listening::new(&connection);
        self.add(&mut listening, &mut connection, &characteristic).await?;
        Ok((self.finished(Subscribed { characteristic: characteristic.uuid.to_string() }), listening))
    }

    /// With no selectors, every characteristic that can notify. One that fails does not stop the rest.
    pub async fn start_observe(&self, selectors: &[Selector]) -> Result<Started<Observation>, Problem> {
        let mut connection = self.open().await?;
        let table = connection.table().clone();
        let able = table.characteristics().filter(|it| it.properties.subscribable());
        let candidates: Vec<_> = able.map(|it| table.selector(it)).collect();
        let mut planned: Vec<(Selector, Result<Characteristic, Problem>)> = Vec::new();
        for selector in if selectors.is_empty() { &candidates } else { selectors } {
            let found = subscribable(&table, selector);
            if !planned.iter().any(|(other, same)| other == selector || (found.is_ok() && *same == found)) {
                planned.push((*selector, found));
            }
        }
        let selected = planned.iter().filter(|(_, found)| found.is_ok()).count();

        let listening = loop {
            let mut listening = Listening::new(&connection);
            for (_, planned) in &mut planned {
                if let Ok(characteristic) = planned
                    && let Err(error) = self.add(&mut listening, &mut connection, characteristic).await
                {
                    *planned = Err(error.into());
                    if connection.is_retired() {
                        break;
                    }
                }
            }
            if !connection.is_retired() {
                break listening;
            }
            // One that needs pairing takes the link down, and the others with it. They start again without it.
            drop(connection);
            connection = self.open().await?;
            if *connection.table() != table || planned.iter().all(|(_, found)| found.is_err()) {
                planned.iter_mut().filter(|(_, found)| found.is_ok()).for_each(|it| it.1 = Err(Error::Lost.into()));
                break Listening::new(&connection);
            }
        };

        let subscriptions = planned.into_iter().map(|(selector, found)| (selector.into(), found.map(drop))).collect();
        let observation =
            Observation { totals: (&table).into(), is_auto: selectors.is_empty(), selected, subscriptions };
        Ok((self.finished(observation), listening))
    }

    /// Subscribes, and only then writes, so that no reply is missed.
    pub async fn start_exchange(&self, write: &Write, notify: &Selector) -> Result<Started<Exchange>, Problem> {
        self.check_grant()?;
        let mut connection = self.open().await?;
        let (to, from) = (writable(&connection, write)?, subscribable(connection.table(), notify)?);
        let mut listening = Listening::new(&connection);
        self.add(&mut listening, &mut connection, &from).await?;
        let written = self.send(&mut connection, &to, write).await?;
        listening.turn = Some(connection);
        Ok((self.finished(Exchange { written, notify_characteristic: from.uuid }), listening))
    }

    async fn add(&self, to: &mut Listening, connection: &mut Connection, of: &Characteristic) -> Result<(), Error> {
        let meaning = self.meaning(connection, of).await?;
        connection.subscribe(&mut to.subscription, of.handle).await?;
        let label = connection.table().selector(of).into();
        to.channels.insert(of.handle, Channel { label, meaning });
        Ok(())
    }
}

impl Listening {
    fn new(connection: &Connection) -> Self {
        Self { subscription: connection.subscription(), channels: HashMap::new(), turn: None }
    }

    /// Fails once the link is lost. Safe to cancel.
    pub async fn next(&mut self) -> Result<Notification, Error> {
        let notification = self.subscription.next().await?;
        Ok(self.decode(notification))
    }

    /// Listens for the span, or until the link is lost, and returns the whole result.
    pub async fn collect<T>(mut self, mut start: Finished<T>, span: Span) -> Collected<T> {
        let began = Instant::now();
        let mut notifications = Vec::new();
        let cut_short = self.run(span, |notification| notifications.push(notification)).await.err();
        let ending = self.stop(cut_short).await;
        start.took += began.elapsed();
        Collected { start, duration: span.duration, notifications, ending }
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

    /// Hands over each notification of the span as it comes. Safe to cancel.
    pub(super) async fn run(&mut self, span: Span, mut take: impl FnMut(Notification)) -> Result<(), Error> {
        let end = Instant::now() + span.duration;
        let _turn = self.turn.take().map(|turn| {
            AbortOnDropHandle::new(tokio::spawn(async move {
                sleep(TURN).await;
                drop(turn);
            }))
        });
        let most = if self.channels.is_empty() { 0 } else { span.count.unwrap_or(usize::MAX) };
        for _ in 0..most {
            // What is waiting at the end still counts, but a flood must not keep the end from coming.
            if Instant::now() > end + Duration::from_millis(100) {
                break;
            }
            let Ok(note) = timeout_at(end, self.next()).await else { break };
            take(note?);
        }
        Ok(())
    }

    fn decode(&self, notification: radio::Notification) -> Notification {
        let channel = &self.channels[&notification.handle];
        let data = Data { decoded: channel.meaning.decode(&notification.value), bytes: notification.value };
        Notification { at: Timestamp::now(), label: channel.label.clone(), data }
    }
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
