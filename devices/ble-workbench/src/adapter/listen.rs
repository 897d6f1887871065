//! Notifications: `subscribe`, `observe` and `exchange`.

use std::{collections::HashMap, time::Duration};

use bmahs_ble::{
    central::{Connection, Subscription},
    radio::{Characteristic, Error, Handle, Notification, Table},
};
use bmahs_ble_decode::Selector;
use bmahs_protocol::{Fields, fields};
use jiff::Timestamp;
use serde_json::Value;
use tokio::time::{Instant, sleep, timeout_at};
use tokio_util::task::AbortOnDropHandle;

use super::{Reply, Target, write::writable};
use crate::{blea, meaning::Meaning, payload::Write, problem::Problem};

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
    /// The result so far, which lacks the notifications and the ending.
    pub head: Fields,
    subscription: Subscription,
    channels: HashMap<Handle, Channel>,
    /// An exchange keeps the peripheral's turn, so that the replies are to its write and to nobody else's.
    turn: Option<Connection>,
}

/// One notification, as a result shows it.
pub type Note = Fields;

struct Channel {
    /// The keys that say which characteristic it is.
    label: Fields,
    meaning: Meaning,
}

impl Target {
    pub async fn subscribe(&self, selector: &Selector, span: Span) -> Reply {
        Ok(self.start_subscribe(selector).await?.collect(span).await)
    }

    /// Subscribes, and only then writes, so that no reply is missed.
    pub async fn exchange(&self, write: &Write, notify: &Selector, span: Span) -> Reply {
        Ok(self.start_exchange(write, notify).await?.collect(span).await)
    }

    pub async fn start_subscribe(&self, selector: &Selector) -> Result<Listening, Problem> {
        let mut connection = self.open().await?;
        let characteristic = subscribable(connection.table(), selector)?;
        let mut listening = Listening::new(&connection);
        self.add(&mut listening, &mut connection, &characteristic).await?;
        listening.head = self.result("subscribe", fields! { "characteristic": characteristic.uuid });
        Ok(listening)
    }

    /// With no selectors, every characteristic that can notify. One that fails does not stop the rest.
    pub async fn start_observe(&self, selectors: &[Selector]) -> Result<Listening, Problem> {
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

        let mut listening = loop {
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

        let outcome = |(selector, found): &(Selector, Result<_, Problem>)| {
            let mut outcome = fields! { "characteristic": selector.uuid, "ok": found.is_ok() };
            outcome.extend(selector.instance.map(|_| ("selector".to_owned(), selector.to_string().into())));
            outcome.extend(found.as_ref().err().map(|problem| ("error".to_owned(), problem.to_fields().into())));
            outcome
        };
        let subscriptions: Vec<_> = planned.iter().map(outcome).collect();
        let body = blea::observation(&table, selectors.is_empty(), selected, subscriptions);
        listening.head = self.result("observe", body);
        Ok(listening)
    }

    pub async fn start_exchange(&self, write: &Write, notify: &Selector) -> Result<Listening, Problem> {
        self.check_grant()?;
        let mut connection = self.open().await?;
        let (to, from) = (writable(&connection, write)?, subscribable(connection.table(), notify)?);
        let mut listening = Listening::new(&connection);
        self.add(&mut listening, &mut connection, &from).await?;
        let mut body = fields! { "write_characteristic": to.uuid, "notify_characteristic": from.uuid };
        body.extend(self.send(&mut connection, &to, write).await?);
        (listening.head, listening.turn) = (self.result("exchange", body), Some(connection));
        Ok(listening)
    }

    async fn add(&self, to: &mut Listening, connection: &mut Connection, of: &Characteristic) -> Result<(), Error> {
        let meaning = self.meaning(connection, of).await?;
        connection.subscribe(&mut to.subscription, of.handle).await?;
        let mut label = fields! { "characteristic": of.uuid };
        label.extend(blea::instance(connection.table(), of));
        to.channels.insert(of.handle, Channel { label, meaning });
        Ok(())
    }
}

impl Listening {
    fn new(connection: &Connection) -> Self {
        Self { head: Fields::new(), subscription: connection.subscription(), channels: HashMap::new(), turn: None }
    }

    /// Fails once the link is lost. Safe to cancel.
    pub async fn next(&mut self) -> Result<Note, Error> {
        let notification = self.subscription.next().await?;
        Ok(self.note(&notification))
    }

    /// Listens for the span, or until the link is lost, and gives the whole result.
    pub async fn collect(mut self, span: Span) -> Fields {
        let (began, mut notes) = (Instant::now(), Vec::new());
        let cut_short = self.run(span, |note| notes.push(note.into())).await.err();
        let mut result = self.head_for(span);
        blea::put_notifications(&mut result, notes);
        blea::put_ending(&mut result, self.stop(cut_short).await);
        let before = result.get("duration_ms").and_then(Value::as_u64).unwrap_or_default();
        result.insert("duration_ms".into(), (before + blea::millis(began.elapsed())).into());
        result
    }

    /// Ends it, and gives the ending for [`blea::put_ending`].
    pub async fn stop(self, cut_short: Option<Error>) -> Fields {
        drop(self.turn);
        let (started, dropped) = (self.channels.len(), self.subscription.dropped());
        let errors = self.subscription.stop().await.into_iter().map(|(handle, error)| {
            Problem::from(error)
                .with("characteristic", self.channels[&handle].label["characteristic"].clone())
                .to_fields()
        });
        let errors: Vec<_> = errors.collect();
        let mut ending = fields! {
            "cleanup": {
                "ok": errors.is_empty(),
                "started_count": started,
                "stopped_count": started - errors.len(),
                "failure_count": errors.len(),
                "errors": errors,
            },
        };
        ending.extend((dropped > 0).then(|| ("dropped".to_owned(), dropped.into())));
        cut_short.into_iter().for_each(|error| Problem::from(error).fail(&mut ending));
        ending
    }

    pub(super) fn head_for(&self, span: Span) -> Fields {
        let mut head = self.head.clone();
        head.insert("sample_duration_seconds".into(), span.duration.as_secs_f64().into());
        head
    }

    /// Hands over each notification of the span as it comes. Safe to cancel.
    pub(super) async fn run(&mut self, span: Span, mut take: impl FnMut(Note)) -> Result<(), Error> {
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

    fn note(&self, Notification { handle, value, .. }: &Notification) -> Note {
        let channel = &self.channels[handle];
        let mut note = fields! { "timestamp": blea::timestamp(Timestamp::now()) };
        note.extend(channel.label.clone());
        note.insert("data".into(), blea::bytes(value));
        note.extend(channel.meaning.of(value));
        note
    }
}

fn subscribable(table: &Table, selector: &Selector) -> Result<Characteristic, Problem> {
    let unfit = |message| Problem::config(message).with("characteristic", selector.uuid.to_string());
    let found = table.find(selector).map_err(|error| unfit(bmahs_ble::text::sentence(error)))?;
    if !found.properties.subscribable() {
        let problem = unfit(format!("Characteristic {selector} neither notifies nor indicates."));
        return Err(problem.with("properties", blea::properties(found.properties)));
    }
    Ok(found.clone())
}
