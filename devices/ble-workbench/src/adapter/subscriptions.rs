//! The operations that collect notifications, and those that look after what an owner keeps.

use std::time::Duration;

use bmahs_ble_decode::Selector;
use bmahs_protocol::{Arg, Fields, Kind, Operation, fields};
use bmahs_source::{Access, ContextExt};
use serde_json::Value;
use tokio::time::Instant;

use super::{
    ListenLimit, Op, Reply, Request, Target,
    args::{characteristic_arg, on_peripheral, requested_write, with_payload},
    feed::Feed,
    listen::Started,
    owners::IDLE_TIMEOUT,
};
use crate::{
    blea::{self, Body},
    problem::Problem,
    selector::PeripheralSelector,
};

/// A call waits for at most this many seconds.
const MAX_WAIT_SECONDS: u32 = 50;
const MAX_LISTEN_SECONDS: u32 = 30 * 24 * 3600;
const DEFAULT_LISTEN: Duration = Duration::from_secs(10);
const DEFAULT_EXCHANGE: Duration = Duration::from_secs(5);
const DEFAULT_LIMIT: usize = 50;

pub fn ops() -> Vec<Op> {
    let subscribe = on_peripheral("subscribe", "Collects the notifications of one characteristic.")
        .arg(characteristic_arg("characteristic"));
    let subscribe = with_listening(subscribe, DEFAULT_LISTEN).read_only();
    let observe = on_peripheral("observe", "Collects the notifications of every characteristic that has any.")
        .arg(Arg::new("characteristics", Kind::Array, "Only these UUIDs.").optional());
    let observe = with_listening(observe, DEFAULT_LISTEN).read_only();
    let about = "Subscribes, writes raw bytes once, and collects the replies. It needs the operator's grant.";
    let exchange = on_peripheral("exchange", about)
        .arg(characteristic_arg("write_characteristic"))
        .arg(characteristic_arg("notify_characteristic"));
    let exchange = with_listening(with_payload(exchange), DEFAULT_EXCHANGE);
    let seconds = Arg::number("seconds", "How long to wait if there is nothing new.").unit("s");
    let notifications = Operation::new("notifications", "Gives what a subscription of yours has collected.")
        .arg(Arg::int("subscription", "Its number.").min(1))
        .arg(Arg::int("cursor", "The cursor of your last result; 0 for all that is kept.").min(0))
        .arg(seconds.range(0..=MAX_WAIT_SECONDS).defaults_to(0))
        .arg(Arg::bool("stop", "End the subscription first.").optional());
    let connections = Operation::new("connections", "Lists the links and subscriptions that you keep.")
        .result(format!("Each is closed after {} s without a call.", IDLE_TIMEOUT.as_secs()))
        .returns(Arg::new("connections", Kind::Array, "Each peripheral with its subscriptions."));
    let disconnect = on_peripheral("disconnect", "Gives up your link to a peripheral, and your subscriptions there.")
        .result("The link stays for as long as somebody else uses it.")
        .returns(Arg::bool("was_kept", "Whether you had one."));
    let extra_time = |request: &Request| Duration::from_secs(MAX_WAIT_SECONDS.into()) + request.timeout() * 3;
    let live = |op: Op| op.with_timeout_arg().with_full_arg().with_extra_time(extra_time);
    vec![
        live(Op::new(subscribe, |it| Box::pin(run_subscribe(it)))),
        live(Op::new(observe, |it| Box::pin(run_observe(it)))),
        live(Op::new(exchange, |it| Box::pin(run_exchange(it)))).access(Access::RawWrites),
        Op::new(with_paging(notifications).read_only(), |it| Box::pin(run_notifications(it)))
            .with_selector(|it| Ok(Some(PeripheralSelector::Address(requested_feed(it)?.address))))
            .access(Access::None)
            .with_full_arg(),
        Op::new(connections.read_only(), |it| Box::pin(run_connections(it))),
        Op::new(disconnect.read_only(), |it| Box::pin(run_disconnect(it))).access(Access::None),
    ]
}

/// Adds the arguments that say how long to listen, and those of [`with_paging`].
fn with_listening(operation: Operation, default: Duration) -> Operation {
    let seconds =
        format!("How long to collect: {} by default, and in the background until stopped.", default.as_secs());
    let operation = operation
        .arg(Arg::number("seconds", seconds).unit("s").range(0..=MAX_LISTEN_SECONDS).optional())
        .arg(Arg::int("count", "Stop as soon as this many have come.").min(1).optional())
        .arg(Arg::bool("background", "Return at once, and go on collecting for `notifications`.").optional());
    with_paging(operation)
}

/// Adds the argument `limit`, and describes a page of notifications.
fn with_paging(operation: Operation) -> Operation {
    operation
        .arg(Arg::int("limit", "The most to return.").range(1..=1000).defaults_to(DEFAULT_LIMIT))
        .result("Unless `ended`, call `notifications` with `subscription` and `cursor` for more.")
        .returns(Arg::new("notifications", Kind::Array, "Each with its time and `data`, and `decoded` where known."))
        .returns(Arg::int("dropped", "How many were lost because they were not fetched in time."))
}

async fn run_subscribe(request: &Request) -> Reply {
    let selector = request.parsed("characteristic")?;
    let target = target_with_room(request).await?;
    let started = target.start_subscribe(&selector).await?;
    collect(request, &target, started, DEFAULT_LISTEN).await
}

async fn run_observe(request: &Request) -> Reply {
    let mut selectors: Vec<Selector> = Vec::new();
    if let Some(Value::Array(items)) = request.call.args().get("characteristics") {
        for item in items {
            let text = item.as_str().ok_or_else(|| Problem::invalid("give each characteristic as a string"))?;
            selectors.push(text.parse().map_err(Problem::invalid)?);
        }
    }
    let target = target_with_room(request).await?;
    let started = target.start_observe(&selectors).await?;
    collect(request, &target, started, DEFAULT_LISTEN).await
}

async fn run_exchange(request: &Request) -> Reply {
    let write = requested_write(request, "write_characteristic")?;
    let notify = request.parsed("notify_characteristic")?;
    let target = target_with_room(request).await?;
    let started = target.start_exchange(&write, &notify).await?;
    collect(request, &target, started, DEFAULT_EXCHANGE).await
}

/// Returns the peripheral, if the caller has room for another subscription there.
async fn target_with_room(request: &Request) -> Result<Target, Problem> {
    let target = request.target().await?;
    request.owners.check_feed_limits(&request.context.owner, target.sighting.address)?;
    Ok(target)
}

/// Starts a feed, waits for it unless it is in the background, and returns its first page.
async fn collect(request: &Request, target: &Target, started: Started<impl Body>, default: Duration) -> Reply {
    let is_background = request.flag("background");
    let default = if is_background { Duration::from_secs(MAX_LISTEN_SECONDS.into()) } else { default };
    let duration = request.seconds("seconds").unwrap_or(default);
    let limit = ListenLimit { duration, count: request.call.optional("count")? };
    let (start, listening) = started;
    let mut result = blea::listening(&start, duration);
    let feed = request.owners.add_feed(&request.context.owner, target.sighting.address, listening, limit);
    if !is_background {
        request.context.progress.report("Collecting notifications");
        // A call that is given up leaves nothing running.
        let guard = feed.stop_unless_disarmed();
        feed.wait(u64::MAX, Instant::now() + Duration::from_secs(MAX_WAIT_SECONDS.into())).await;
        guard.disarm();
    }
    put_page(request, &feed, 0, &mut result)?;
    blea::put_duration(&mut result, request.began.elapsed());
    Ok(result)
}

async fn run_notifications(request: &Request) -> Reply {
    let feed = requested_feed(request)?;
    let cursor: u64 = request.call.get("cursor")?;
    if cursor > feed.received() {
        return Err(Problem::config("That cursor is not from this subscription."));
    }
    if request.flag("stop") {
        feed.stop().await;
    }
    // Reading may have been denied since the subscription began.
    // A subscription that needed approval got it when it began.
    let sighting = request.sighting(feed.address);
    let visibility = request.context.scope().visibility.as_ref();
    if visibility.is_some_and(|visibility| visibility.denies_reading(&feed.address.device_id(), sighting.name())) {
        return Err(Problem::denied("Reading this peripheral is no longer allowed."));
    }
    feed.wait(cursor + 1, Instant::now() + request.seconds("seconds").unwrap_or_default()).await;
    let mut result = Fields::new();
    put_page(request, &feed, cursor, &mut result)?;
    Ok(result)
}

fn put_page(request: &Request, feed: &Feed, cursor: u64, result: &mut Fields) -> Result<(), Problem> {
    let page = feed.page(cursor, request.call.optional("limit")?.unwrap_or(DEFAULT_LIMIT));
    blea::put_notifications(result, page.notifications);
    let has_ended = page.ending.is_some();
    let mut dropped = page.dropped;
    if let Some(mut ending) = page.ending {
        // Whether the radio or the buffer lost them, the caller gets one count.
        dropped += std::mem::take(&mut ending.dropped);
        blea::put_ending(result, &ending);
    }
    result.extend(fields! {
        "subscription": feed.id,
        "cursor": page.cursor,
        "waiting": page.waiting,
        "dropped": dropped,
        "ended": has_ended,
    });
    Ok(())
}

fn requested_feed(request: &Request) -> Result<std::sync::Arc<Feed>, Problem> {
    request.owners.feed(&request.context.owner, request.call.get("subscription")?)
}

async fn run_connections(request: &Request) -> Reply {
    let mut connections = request.owners.list(&request.context.owner);
    connections.retain(|connection| request.sees(connection.peripheral));
    Ok(fields! { "connections": connections })
}

async fn run_disconnect(request: &Request) -> Reply {
    let address = request.address().await?;
    let was_kept = request.owners.disconnect(&request.context.owner, address).await;
    Ok(fields! { "peripheral": address, "was_kept": was_kept })
}
