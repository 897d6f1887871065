//! The operations that collect notifications, and those that look after what an owner keeps.

use std::time::Duration;

use bmahs_ble_decode::Selector;
use bmahs_protocol::{Arg, Fields, Kind, Operation, fields};
use bmahs_source::{Access, ContextExt};
use serde_json::Value;
use tokio::time::Instant;

use super::{
    Op, Reply, Request, Span, Target,
    feed::Feed,
    gatt::{characteristic, on_peripheral, with_payload, write_of},
    listen::Started,
    owners::IDLE,
};
use crate::{
    blea::{self, Body},
    problem::Problem,
    wanted::Wanted,
};

/// The longest that a call waits.
const WAIT: u32 = 50;
const LISTEN: Duration = Duration::from_secs(10);
const REPLIES: Duration = Duration::from_secs(5);
const LONGEST: u32 = 30 * 24 * 3600;
const PAGE: usize = 50;

pub fn ops() -> Vec<Op> {
    let subscribe = on_peripheral("subscribe", "Collects the notifications of one characteristic.");
    let subscribe = listening(subscribe.arg(characteristic("characteristic")), LISTEN).read_only();
    let observe = on_peripheral("observe", "Collects the notifications of every characteristic that has any.")
        .arg(Arg::new("characteristics", Kind::Array, "Only these UUIDs.").optional());
    let exchange = "Subscribes, writes raw bytes once, and collects the replies. It needs the operator's grant.";
    let exchange = on_peripheral("exchange", exchange)
        .arg(characteristic("write_characteristic"))
        .arg(characteristic("notify_characteristic"));
    let notifications = Operation::new("notifications", "Gives what a subscription of yours has collected.")
        .arg(Arg::int("subscription", "Its number.").min(1))
        .arg(Arg::int("cursor", "The cursor of your last result; 0 for all that is kept.").min(0))
        .arg(
            Arg::number("seconds", "How long to wait if there is nothing new.")
                .unit("s")
                .range(0..=WAIT)
                .defaults_to(0),
        )
        .arg(Arg::bool("stop", "End the subscription first.").optional());
    let connections = Operation::new("connections", "Lists the links and subscriptions that you keep.")
        .result(format!("Each is closed after {} s without a call.", IDLE.as_secs()))
        .returns(Arg::new("connections", Kind::Array, "Each peripheral with its subscriptions."));
    let disconnect = on_peripheral("disconnect", "Gives up your link to a peripheral, and your subscriptions there.")
        .result("The link stays for as long as somebody else uses it.")
        .returns(Arg::bool("was_kept", "Whether you had one."));
    let lasts = |it: &Request| Duration::from_secs(WAIT.into()) + it.timeout() * 3;
    let live = |op: Op| op.timed().shaped().lasting(lasts);
    vec![
        live(Op::new(subscribe, |it| Box::pin(run_subscribe(it)))),
        live(Op::new(listening(observe, LISTEN).read_only(), |it| Box::pin(run_observe(it)))),
        live(Op::new(listening(with_payload(exchange), REPLIES), |it| Box::pin(run_exchange(it))))
            .access(Access::RawWrites),
        Op::new(paged(notifications).read_only(), |it| Box::pin(run_notifications(it)))
            .naming(|it| Ok(Some(Wanted::Address(feed_of(it)?.address))))
            .access(Access::None)
            .shaped(),
        Op::new(connections.read_only(), |it| Box::pin(async { Ok(list(it)) })),
        Op::new(disconnect.read_only(), |it| Box::pin(run_disconnect(it))).access(Access::None),
    ]
}

fn listening(operation: Operation, usual: Duration) -> Operation {
    let seconds = format!("How long to collect: {} by default, and in the background until stopped.", usual.as_secs());
    let operation = operation
        .arg(Arg::number("seconds", seconds).unit("s").range(0..=LONGEST).optional())
        .arg(Arg::int("count", "Stop as soon as this many have come.").min(1).optional())
        .arg(Arg::bool("background", "Return at once, and go on collecting for `notifications`.").optional());
    paged(operation)
}

fn paged(operation: Operation) -> Operation {
    operation
        .arg(Arg::int("limit", "The most to return.").range(1..=1000).defaults_to(PAGE))
        .result("Unless `ended`, call `notifications` with `subscription` and `cursor` for more.")
        .returns(Arg::new("notifications", Kind::Array, "Each with its time and `data`, and `decoded` where known."))
        .returns(Arg::int("dropped", "How many were lost because they were not fetched in time."))
}

async fn run_subscribe(request: &Request) -> Reply {
    let selector = request.parsed("characteristic")?;
    let target = listener(request).await?;
    follow(request, &target, target.start_subscribe(&selector).await?, LISTEN).await
}

async fn run_observe(request: &Request) -> Reply {
    let wanted = request.call.args().get("characteristics").and_then(Value::as_array).into_iter().flatten();
    let selectors = wanted.map(|it| it.as_str().ok_or("give each characteristic as a string")?.parse());
    let selectors: Result<Vec<Selector>, String> = selectors.collect();
    let selectors = selectors.map_err(Problem::mistake)?;
    let target = listener(request).await?;
    follow(request, &target, target.start_observe(&selectors).await?, LISTEN).await
}

async fn run_exchange(request: &Request) -> Reply {
    let (write, notify) = (write_of(request, "write_characteristic")?, request.parsed("notify_characteristic")?);
    let target = listener(request).await?;
    follow(request, &target, target.start_exchange(&write, &notify).await?, REPLIES).await
}

async fn listener(request: &Request) -> Result<Target, Problem> {
    let target = request.target().await?;
    request.owners.check_feed(&request.context.owner, target.sighting.address)?;
    Ok(target)
}

async fn follow(request: &Request, target: &Target, started: Started<impl Body>, usual: Duration) -> Reply {
    let is_background = request.flag("background");
    let usual = if is_background { Duration::from_secs(LONGEST.into()) } else { usual };
    let span = Span { duration: request.seconds("seconds").unwrap_or(usual), count: request.call.optional("count")? };
    let (start, listening) = started;
    let mut result = blea::listening(&start, span.duration);
    let feed = request.owners.add_feed(&request.context.owner, target.sighting.address, listening, span);
    if !is_background {
        request.context.progress.report("Collecting notifications");
        // A call that is given up leaves nothing running.
        let given_up = feed.stop_unless_disarmed();
        feed.wait(u64::MAX, Instant::now() + Duration::from_secs(WAIT.into())).await;
        given_up.disarm();
    }
    put_page(request, &feed, 0, &mut result)?;
    result.insert("duration_ms".into(), blea::millis(request.began.elapsed()).into());
    Ok(result)
}

async fn run_notifications(request: &Request) -> Reply {
    let (feed, cursor) = (feed_of(request)?, request.call.get::<u64>("cursor")?);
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
    let page = feed.page(cursor, request.call.optional("limit")?.unwrap_or(PAGE));
    blea::put_notifications(result, page.notifications);
    let has_ended = page.ending.is_some();
    let mut dropped = page.dropped;
    if let Some(mut ending) = page.ending {
        // Whether the radio or the buffer lost them, the caller gets one count.
        dropped += std::mem::take(&mut ending.dropped);
        blea::put_ending(result, blea::ending(&ending));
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

fn feed_of(request: &Request) -> Result<std::sync::Arc<Feed>, Problem> {
    request.owners.feed(&request.context.owner, request.call.get("subscription")?)
}

fn list(request: &Request) -> Fields {
    let kept = request.owners.list(&request.context.owner).into_iter();
    let shown = kept.filter(|(address, _)| request.sees(*address)).map(|(_, shown)| shown);
    fields! { "connections": shown.collect::<Vec<_>>() }
}

async fn run_disconnect(request: &Request) -> Reply {
    let address = request.address().await?;
    Ok(fields! { "peripheral": address, "was_kept": request.owners.disconnect(&request.context.owner, address).await })
}
