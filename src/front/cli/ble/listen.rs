//! `ble subscribe` and `ble observe`.

use std::time::Duration;

use bmahs_ble_workbench::blea::{
    self,
    parsed::{Listening, Notification, NotificationPage, Written},
};
use bmahs_gateway::text;
use bmahs_protocol::{Fields, fields};
use serde::Deserialize;
use serde_json::Value;
use tokio::time::{Instant, sleep};

use super::{
    flags::{CharacteristicFlag, CharacteristicsFlag},
    front::{Adapter, Format, Front, PeripheralFlags},
    show,
};
use crate::front::cli::{Exit, output};

/// One call waits this many seconds for the next notification.
const WAIT_SECONDS: u32 = 20;
/// Notifications within this time share a call, and so a record in the audit trail.
const BATCH_DELAY: Duration = Duration::from_millis(50);
const PAGE_SIZE: u32 = 1000;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print the notifications of one characteristic
    Subscribe {
        #[command(flatten)]
        peripheral: PeripheralFlags,
        #[command(flatten)]
        which: CharacteristicFlag,
        #[command(flatten)]
        listen: ListenFlags,
    },
    /// Print the notifications of every characteristic that has any
    Observe {
        #[command(flatten)]
        peripheral: PeripheralFlags,
        #[command(flatten)]
        which: CharacteristicsFlag,
        #[command(flatten)]
        listen: ListenFlags,
    },
}

#[derive(clap::Args)]
pub struct ListenFlags {
    /// How long to listen [default: 10, and 5 for `exchange`]
    #[arg(long, value_name = "SECONDS", allow_negative_numbers = true)]
    duration: Option<f64>,
    /// Stop as soon as this many notifications have come
    #[arg(long)]
    count: Option<u64>,
}

impl Command {
    pub async fn run(self, front: Front) -> Exit {
        match self {
            Self::Subscribe { peripheral, which: CharacteristicFlag { characteristic }, listen } => {
                listen
                    .follow(front, "subscribe", peripheral.args(fields! { "characteristic": characteristic }), 10.0)
                    .await
            }
            Self::Observe { peripheral, which: CharacteristicsFlag { characteristics }, listen } => {
                listen
                    .follow(front, "observe", peripheral.args(fields! { "characteristics": characteristics }), 10.0)
                    .await
            }
        }
    }
}

impl ListenFlags {
    /// Starts a subscription in the background and prints what it collects, which works through a gateway too.
    pub async fn follow(&self, front: Front, action: &str, mut args: Fields, default_seconds: f64) -> Exit {
        let seconds = self.duration.unwrap_or(default_seconds);
        args.extend(fields! { "seconds": seconds, "count": self.count, "background": true, "limit": PAGE_SIZE });
        let format = front.format;
        front.work(async |adapter| collect(adapter, action, args, format).await, |result| show_ending(&result)).await
    }
}

/// Fetches and prints page after page, and returns the whole result.
async fn collect(adapter: &Adapter<'_>, action: &str, args: Fields, format: Format) -> Value {
    let began = Instant::now();
    let mut reply = adapter.call(action, args).await;
    let first = match &reply {
        Value::Object(first) if NotificationPage::deserialize(first).is_ok() => first.clone(),
        _ => return reply,
    };
    if format == Format::Text {
        show_start(&reply);
    }
    let mut notifications = Vec::new();
    let mut dropped = 0;
    let mut has_reader = true;
    // A reply that is no page is an error, which ends the result.
    while let Ok(page) = NotificationPage::deserialize(&reply) {
        for notification in &page.notifications {
            has_reader &= print_notification(notification, format);
        }
        notifications.extend(page.notifications);
        dropped += page.dropped;
        if page.ended {
            break;
        }
        if page.waiting == 0 {
            sleep(BATCH_DELAY).await;
        }
        let args = fields! {
            "subscription": page.subscription,
            "cursor": page.cursor,
            "stop": !has_reader,
            "seconds": WAIT_SECONDS,
            "limit": PAGE_SIZE,
            "full": true,
        };
        reply = adapter.call("notifications", args).await;
    }
    blea::join_pages(first, &reply, notifications, dropped, began.elapsed()).into()
}

/// Returns false if nobody reads any more.
fn print_notification(notification: &Value, format: Format) -> bool {
    match format {
        Format::Text => show::line(notification_line(notification)),
        Format::Json | Format::Lines => format.event("notification", notification),
    }
}

fn show_start(result: &Value) {
    // Only an exchange has written anything.
    if let Ok(written) = Written::deserialize(result) {
        super::write::show_written(written);
    }
    show::parsed(result, |start: Listening| {
        show_refused(&start);
        match start.subscriptions {
            Some(attempts) if attempts.iter().all(|attempt| attempt.error.is_some()) => {
                output::note("There is nothing to listen to.");
            }
            _ => output::note(format_args!("Listening for {} s", start.sample_duration_seconds)),
        }
    });
}

/// Says which subscriptions of an `observe` failed.
pub fn show_refused(result: &Listening) {
    for attempt in result.subscriptions.iter().flatten() {
        if let Some(error) = &attempt.error {
            let which = show::selector(&attempt.characteristic, attempt.selector.as_deref());
            output::note(text::plain(&format!("{which}: {}", show::or_dash(error.message.as_ref()))));
        }
    }
}

pub fn notification_line(json: &Value) -> String {
    let Ok(notification) = Notification::deserialize(json) else { return json.to_string() };
    let which = show::selector(&notification.characteristic, notification.selector.as_deref());
    let value = show::value(&notification.data, notification.decoded.as_ref());
    format!("{}  {which}  {value}", notification.timestamp)
}

pub fn show_ending(result: &Listening) {
    let dropped = result.dropped.map(|count| format!(", and {count} were lost")).unwrap_or_default();
    show::line(format!("Notifications: {}{dropped}", result.notification_count));
    if let Some(cleanup) = &result.cleanup {
        for error in &cleanup.errors {
            show::failure(error);
        }
    }
}
