//! `ble subscribe` and `ble observe`.

use std::time::Duration;

use bmahs_ble_workbench::blea;
use bmahs_protocol::{Fields, fields};
use serde_json::Value;
use tokio::time::{Instant, sleep};

use super::{
    flags::{Several, Which},
    front::{Adapter, Format, Front, On},
    show::{self, cell, items},
};
use crate::{
    front::cli::{Exit, output},
    text,
};

/// Seconds that one call waits for the next notification.
const WAIT: u32 = 20;
/// Notifications within this time share a call, and so a record in the audit trail.
const GATHER: Duration = Duration::from_millis(50);
const PAGE: u32 = 1000;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print the notifications of one characteristic
    Subscribe {
        #[command(flatten)]
        on: On,
        #[command(flatten)]
        which: Which,
        #[command(flatten)]
        span: Span,
    },
    /// Print the notifications of every characteristic that has any
    Observe {
        #[command(flatten)]
        on: On,
        #[command(flatten)]
        which: Several,
        #[command(flatten)]
        span: Span,
    },
}

#[derive(clap::Args)]
pub struct Span {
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
            Self::Subscribe { on, which: Which { characteristic }, span } => {
                span.follow(front, "subscribe", on.args(fields! { "characteristic": characteristic }), 10.0).await
            }
            Self::Observe { on, which: Several { characteristics }, span } => {
                span.follow(front, "observe", on.args(fields! { "characteristics": characteristics }), 10.0).await
            }
        }
    }
}

impl Span {
    /// Starts a subscription in the background and prints what it collects, which works through a gateway too.
    pub async fn follow(&self, front: Front, action: &str, mut args: Fields, usual: f64) -> Exit {
        let seconds = self.duration.unwrap_or(usual);
        args.extend(fields! { "seconds": seconds, "count": self.count, "background": true, "limit": PAGE });
        let format = front.format;
        front.work(async |adapter| collect(adapter, action, args, format).await, show_ending).await
    }
}

async fn collect(adapter: &Adapter<'_>, action: &str, args: Fields, format: Format) -> Value {
    let began = Instant::now();
    let mut page = adapter.call(action, args).await;
    let Some(mut result) = page.as_object().filter(|page| page.contains_key("cursor")).cloned() else { return page };
    if format == Format::Text {
        show_start(&page);
    }
    let (mut notifications, mut dropped, mut is_read) = (Vec::new(), 0, true);
    loop {
        for notification in items(&page["notifications"]) {
            is_read &= if format == Format::Text {
                show::line(one_line(notification))
            } else {
                format.event("notification", notification)
            };
            notifications.push(notification.clone());
        }
        dropped += page["dropped"].as_u64().unwrap_or_default();
        if page["ended"] != false {
            break;
        }
        if page["waiting"] == 0 {
            sleep(GATHER).await;
        }
        let place = fields! { "subscription": page["subscription"], "cursor": page["cursor"], "stop": !is_read };
        let args = fields! { "seconds": WAIT, "limit": PAGE, "full": true };
        page = adapter.call("notifications", place.into_iter().chain(args).collect()).await;
    }
    let mut ending = fields! { "cleanup": page["cleanup"], "dropped": (dropped > 0).then_some(dropped) };
    if page["ok"] == false {
        ending.extend(
            fields! { "ok": false, "error": page.get("error").unwrap_or(&page), "exit_code": page["exit_code"] },
        );
    }
    ending.retain(|_, value| !value.is_null());
    result.retain(|key, _| !["subscription", "cursor", "waiting", "dropped", "ended"].contains(&&**key));
    blea::put_notifications(&mut result, notifications);
    blea::put_ending(&mut result, ending);
    result.insert("duration_ms".into(), blea::millis(began.elapsed()).into());
    result.into()
}

fn show_start(result: &Value) {
    if result.get("written").is_some() {
        super::write::show_written(result);
    }
    show_refused(result);
    match result["subscription_summary"]["success_count"].as_u64() {
        Some(0) => output::note("There is nothing to listen to."),
        _ => output::note(format_args!(
            "Listening for {} s",
            result["sample_duration_seconds"].as_f64().unwrap_or_default()
        )),
    }
}

pub fn show_refused(result: &Value) {
    for failed in items(&result["subscriptions"]).iter().filter(|subscription| subscription["ok"] == false) {
        let (which, why) = (show::selector(failed, "characteristic"), cell(&failed["error"]["message"]));
        output::note(text::plain(&format!("{which}: {why}")));
    }
}

pub fn one_line(notification: &Value) -> String {
    let (time, which) = (cell(&notification["timestamp"]), show::selector(notification, "characteristic"));
    format!("{time}  {which}  {}", show::value(notification, "data"))
}

pub fn show_ending(result: &Value) {
    let dropped = result.get("dropped").map(|count| format!(", and {count} were lost")).unwrap_or_default();
    show::line(format!("Notifications: {}{dropped}", result["notification_count"]));
    items(&result["cleanup"]["errors"]).iter().for_each(show::failure);
}
