//! Hearing what devices report unasked.

use std::{sync::Arc, time::Duration};

use bmahs_device::{Context, client::IDLE};
use bmahs_protocol::{Address, DeviceId, Event, Fields, Hello, Status, common, fields};
use serde_json::Value;
use tokio::time::{Instant, sleep};
use tokio_util::{sync::CancellationToken, task::task_tracker::TaskTrackerToken};

use super::{DeviceHandle, Directory};
use crate::{
    journal::{Audience, Happening, Lane},
    registry::{Entry, Route},
    text,
};

/// Of one event's JSON. Thousands are kept.
const MAX_EVENT: usize = 4096;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(8);

impl Directory {
    /// Takes an event from the connection at `address`, unless the device of that id is another by now.
    pub(super) fn notified(self: &Arc<Self>, id: &DeviceId, address: &Address, event: Event) {
        let there = |entry: &&Entry| entry.address() == Some(address);
        let Some(peer) = self.registry().get(id).filter(there).map(|entry| DeviceHandle::new(self, entry)) else {
            return;
        };
        // Any other event may use these names for something else.
        if event.fields.contains_key("holder") || event.name == common::RELEASE {
            peer.set_status(Status::read(&event.fields));
        }
        self.record(&peer, event);
    }

    /// Journals an event from `peer`. It changes no tool, so only those who wait for events are woken.
    pub fn record(&self, peer: &DeviceHandle, Event { mut name, mut fields }: Event) {
        let Ok(Some(hello)) = peer.entry(|entry| entry.hello.clone()) else { return };
        let has = |key| fields.contains_key(key);
        // These are journalled as changes of holder.
        if matches!(&*name, common::OCCUPY | common::RELEASE) && (has("holder") || has("state") || has("busy")) {
            return;
        }
        if name.contains("stream") {
            peer.link.streams_changed.send_replace(());
        }
        if name == Event::MISSED && has("gap") {
            return peer.went_unheard();
        }
        if name == Event::MISSED {
            let journal = &mut self.registry().journal;
            return [Lane::Reported, Lane::Readings].into_iter().for_each(|lane| journal.lose(lane, &peer.id));
        }
        let mut secrets = peer.secrets();
        secrets.hide(&mut fields);
        secrets.hide_in_text(&mut name);
        let is_whole = text::json_len(&fields) <= MAX_EVENT;
        let name = text::cut(&name, 100);
        let (event, fields) = match fields.get_mut(Event::READINGS).filter(|readings| readings.is_object()) {
            _ if !is_whole => (Happening::Reported, fields! { "name": name, "note": "Its data was over 4 KiB." }),
            Some(readings) if name == Event::READINGS => {
                (Happening::Readings, Fields::from_iter([(Event::READINGS.into(), Value::take(readings))]))
            }
            _ => (Happening::Reported, fields! { "name": name, "data": fields }),
        };
        self.registry().journal.push_for(audience(&hello), event, &peer.id, fields);
    }

    /// Listens to device `id` until `over`, through lost connections and its leaving and coming back.
    /// `first_try` is dropped once it is listening, or has failed to.
    pub async fn attend(self: Arc<Self>, id: DeviceId, first_try: TaskTrackerToken, over: CancellationToken) {
        let find = || self.registry().get(&id).map(|entry| (DeviceHandle::new(&self, entry), entry.route.clone()));
        let context = Context::new(&*self.config.agent_id, self.config.call_timeout);
        // The first try is made even if the wait is over, for the sake of the next.
        let mut found = find();
        let (mut first_try, mut pause) = (found.is_some().then_some(first_try), FIRST_PAUSE);
        while let Some((peer, route)) = match found.take() {
            None => over.run_until_cancelled(self.until(find)).await,
            known => known,
        } {
            if let Route::Local(host) = route {
                let _listener = host.listen();
                drop(first_try.take());
                // As long as a connection would stay, so that the next wait finds it still listening.
                let lingering = async {
                    over.cancelled().await;
                    sleep(IDLE).await;
                };
                peer.link.gone.run_until_cancelled(lingering).await;
                continue;
            }
            // Never cancelled: a request given up would close the connection that others share.
            let kept = peer.keep_open(&context).await;
            drop(first_try.take());
            let began = Instant::now();
            match kept {
                Ok(Some(kept)) => {
                    if over.run_until_cancelled(kept.closed()).await.is_some() {
                        peer.went_unheard();
                    }
                }
                Ok(None) => return,
                Err(_) => {}
            }
            pause = if began.elapsed() > IDLE { FIRST_PAUSE } else { (pause * 2).min(LONGEST_PAUSE) };
            over.run_until_cancelled(sleep(pause / 2)).await;
        }
    }
}

/// Events tell what reading the device would, so they go only to those who may read it.
fn audience(hello: &Hello) -> Audience {
    let reading = ["read", "status"].into_iter().find(|action| hello.operation(action).is_some());
    reading.map_or(Audience::Anyone, Audience::Allowed)
}
