//! Looking at devices, which has those read whose values are stale.
//!
//! A look's read takes the path of any call, as the owner who looks. But it never occupies a device or asks a person,
//! and it is not in the audit trail. Once sent it is seen through, even if nobody waits for it any more, because giving
//! up on a request closes the connection that other calls share.

use std::{collections::HashMap, sync::Arc, time::Duration};

use bmahs_device::Progress;
use bmahs_protocol::{DeviceId, Fields, Operation, fields};
use bmahs_source::{ContextExt, clock::Time};
use futures_util::future::join_all;
use tokio::time::{Instant, sleep, timeout_at};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    agent::{self, OwnerKind},
    directory::DeviceHandle,
    failures,
    gateway::Gateway,
    owner::Owner,
    registry::Entry,
    session::{CallArgs, CallTarget, Intent, Session, SessionOptions},
    values::{DeviceValues, MAX_AGE, ReadGuard, RunningRead, read_needs_confirmation, read_operation},
};

/// A look waits this long for its reads, in all.
const LOOK_TIMEOUT: Duration = Duration::from_secs(1);
/// A device whose last read failed has probably not come back, so a look waits only this long for it.
const RETRY_TIMEOUT: Duration = Duration::from_millis(250);
/// A device that has to be woken needs longer. Only a look that names it waits for that.
const WAKING_TIMEOUT: Duration = Duration::from_secs(15);
/// After a read has failed, the device is left alone for this long, unless a caller wants newer values than that.
const RETRY_DELAY: Duration = Duration::from_secs(5);
/// A control may overtake the first read, and then a second is needed.
const MAX_READS_OF_A_DEVICE: usize = 2;

/// One owner's wish for values that are no older than `max_age`.
pub struct Look<'a> {
    session: &'a Session,
    max_age: Duration,
    began: Instant,
    /// The caller has named this device, so it is read even if that is costly.
    named: Option<DeviceId>,
}

/// A read that a look has started or joined.
struct AwaitedRead {
    read: RunningRead,
    deadline: Instant,
}

impl<'a> Look<'a> {
    pub fn new(session: &'a Session, max_age: Duration) -> Self {
        Self { session, max_age, began: Instant::now(), named: None }
    }

    /// Lets the look wake this device, if that is what reading it takes.
    pub fn naming(mut self, id: DeviceId) -> Self {
        self.named = Some(id);
        self
    }

    /// Has those of the devices read that are stale, all at once, and waits briefly for them.
    pub async fn refresh(&self, ids: &[DeviceId]) {
        join_all(ids.iter().map(|id| self.refresh_device(id))).await;
    }

    /// Has a device read if it is stale, and does not wait.
    pub fn refresh_in_background(&self, id: &str) {
        self.start_read(id, self.max_age);
    }

    async fn refresh_device(&self, id: &str) {
        let mut max_age = self.max_age;
        for _ in 0..MAX_READS_OF_A_DEVICE {
            let Some(AwaitedRead { read, deadline }) = self.start_read(id, max_age) else { return };
            if timeout_at(deadline, read.ended.cancelled()).await.is_err() {
                return;
            }
            // What that read has brought is new enough, however little `max_age` was.
            max_age = Duration::MAX;
        }
    }

    /// Starts a read of the device or joins one, unless none is needed or allowed.
    fn start_read(&self, id: &str, max_age: Duration) -> Option<AwaitedRead> {
        let session = self.session;
        let directory = &session.gateway.directory;
        let now = Time::now();
        let (is_due, has_failed) =
            directory.values.with(id, |values| (is_due(values, max_age, now), values.failure().is_some()));
        if !is_due {
            return None;
        }

        let registry = session.registry();
        let entry = registry.get(id)?;
        let operation = permitted_read(session, entry)?;
        let (timeout, args) = match ReadCost::of(entry, operation) {
            ReadCost::Cheap if has_failed || entry.fault.is_some() => (RETRY_TIMEOUT, Fields::new()),
            ReadCost::Cheap => (LOOK_TIMEOUT, Fields::new()),
            ReadCost::Wakes if self.named.as_deref() == Some(id) => (WAKING_TIMEOUT, fields! { MAX_AGE: 0 }),
            ReadCost::Wakes | ReadCost::Pointless => return None,
        };
        let (read, guard) = directory.running_reads.join(entry.id());
        if let Some(guard) = guard {
            let device = DeviceHandle::new(directory, entry);
            session.spawn(read_device(session.shared()?, device, operation.name.clone(), args, guard));
        }
        // A device that has kept an earlier look waiting does not hold up this one too.
        let deadline = read.began.min(self.began) + timeout;
        Some(AwaitedRead { read, deadline })
    }
}

/// What it takes to read a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReadCost {
    Cheap,
    /// The device has to be woken, which takes seconds and drains its battery.
    Wakes,
    /// The device is in this process and reports by itself, so a read tells nothing that the store lacks.
    Pointless,
}

impl ReadCost {
    pub fn of(entry: &Entry, read: &Operation) -> Self {
        if read.args.iter().any(|arg| arg.name == MAX_AGE) {
            Self::Wakes
        } else if entry.device.is_some() {
            Self::Pointless
        } else {
            Self::Cheap
        }
    }
}

/// Returns true if the owner may be shown the device's values.
pub fn may_see_values(session: &Session, entry: &Entry) -> bool {
    let Some(hello) = &entry.hello else { return false };
    session.sees(entry)
        && session.policy.may_read(entry.id(), hello.operations.iter().map(|operation| &*operation.name))
        && !read_needs_confirmation(hello)
        && read_operation(hello).is_none_or(|read| session.policy.offers(hello, &read.name))
}

/// Returns the operation by which a look of this owner would read the device, if it may.
pub fn permitted_read<'a>(session: &Session, entry: &'a Entry) -> Option<&'a Operation> {
    let read = read_operation(entry.hello.as_ref()?)?;
    let is_permitted = may_see_values(session, entry) && session.policy.is_read_only(entry.id(), read);
    is_permitted.then_some(read)
}

/// Keeps the values of a device from getting much older than `interval`, for as long as this runs. It wakes no device.
pub async fn poll(session: &Session, id: &str, interval: Duration) {
    // The first read must not have to wait a whole interval only because the device has yet to be found.
    let is_described = || session.registry().get(id).is_some_and(|entry| entry.hello.is_some()).then_some(());
    loop {
        session.until(is_described).await;
        // A read that someone else has just made will do.
        Look::new(session, interval / 2).refresh_in_background(id);
        sleep(interval).await;
    }
}

/// Polls the devices for which the operator has set `read_every`, for as long as this runs.
pub async fn poll_configured(gateway: Arc<Gateway>) {
    let agent_id = OwnerKind::Viewer.agent_id(&gateway.config.agent_id);
    let session = Owner::new(&gateway, &agent_id, SessionOptions::default()).session;
    let mut settings = gateway.settings();
    let mut polls: HashMap<(DeviceId, Duration), AbortOnDropHandle<()>> = HashMap::new();
    let mut last_serial = 0;
    loop {
        let config = settings.borrow().clone();
        let devices = &config.devices;
        polls.retain(|(id, interval), _| devices.read_every(id) == Some(*interval));
        for entry in gateway.registry().described_after(last_serial) {
            last_serial = entry.serial;
            let Some(interval) = devices.read_every(entry.id()) else { continue };
            polls.entry((entry.id().clone(), interval)).or_insert_with(|| {
                let session = session.clone();
                let id = entry.id().clone();
                AbortOnDropHandle::new(tokio::spawn(async move { poll(&session, &id, interval).await }))
            });
        }
        let serial = last_serial;
        let arrival = session.until(|| gateway.registry().described_after(serial).next().map(drop));
        tokio::select! {
            () = arrival => {}
            _ = settings.changed() => last_serial = 0,
        }
    }
}

fn is_due(values: &DeviceValues, max_age: Duration, now: Time) -> bool {
    match values.failure() {
        Some(failure) => failure.at.age(now) >= RETRY_DELAY.min(max_age),
        None => values.is_stale(max_age, now),
    }
}

/// Reads a device. The call path puts the result in the store.
async fn read_device(session: Arc<Session>, device: DeviceHandle, action: String, args: Fields, _guard: ReadGuard) {
    let mut context = session.context(Progress::default()).with_approver(None);
    // Some last-wins devices make whoever reads them their holder. A batch of another owner goes on after a viewer.
    let is_last_wins =
        |entry: &Entry| entry.address().is_some() && entry.hello.as_ref().is_some_and(|it| !it.is_exclusive());
    if session.registry().get(&device.id).is_some_and(is_last_wins) && !agent::is_viewer(&session.owner) {
        context.owner = OwnerKind::Viewer.agent_id(&session.gateway.config.agent_id).into();
    }
    let target = CallTarget::Resolved(&device);
    let report = session.call(target, &action, CallArgs::Json(&args), Intent::Look, &context).await;
    // A read that was withheld says something of this owner, and nothing of the device.
    if let Err(failure) = report.outcome
        && !failures::is_withheld(&failure)
        && !device.link.gone.is_cancelled()
    {
        device.directory().values.record_failed_read(&device.id, &failure, Time::now());
    }
}
