//! A handle reaches one device, over at most one connection that all callers share, or inside this process.

use std::{
    net::{Ipv4Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use bmahs_device::{Context, Host};
use bmahs_protocol::{Address, Call, Code, DeviceId, Failure, Hello, Reply, Status, Token, common, secrets::Secrets};
use bmahs_source::ContextExt;
use tokio::{
    sync::Notify,
    time::{Instant, sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{Directory, Recorder};
use crate::{
    client::{CallError, Caller, Connection, Interruption},
    failures,
    link::Link,
    registry::Entry,
};

/// Connecting and the hello may take this long together.
pub const HELLO_TIMEOUT: Duration = Duration::from_secs(10);
/// This is for reads that nobody asked for, and for deciding that a device has left its old address.
pub const QUICK_TIMEOUT: Duration = Duration::from_secs(2);
/// A connection can close between our taking it and writing, and then nothing was sent.
const MAX_DIALS: usize = 5;
/// A device in this process knows of a deadline or a cancellation too, and gets this long to say how far it had got.
const LOCAL_REPLY_GRACE: Duration = Duration::from_millis(250);
/// A control that is unanswered for this long is recorded as sent. Quicker ones are spared a second record.
const SLOW_REPLY: Duration = Duration::from_millis(200);

/// This is a device that a caller has selected.
#[derive(Clone)]
pub struct DeviceHandle {
    pub id: DeviceId,
    pub link: Arc<Link>,
    pub(super) directory: Arc<Directory>,
}

/// A transport carries a call to a device.
pub(super) enum Transport {
    Tcp(Connection),
    Local(Arc<Host>),
}

impl DeviceHandle {
    pub fn new(directory: &Arc<Directory>, entry: &Entry) -> Self {
        Self { id: entry.id().clone(), link: entry.link.clone(), directory: directory.clone() }
    }

    pub fn directory(&self) -> &Arc<Directory> {
        &self.directory
    }

    /// Looks at its entry, unless it has gone. A device that has come back since needs a new handle.
    pub fn entry<T>(&self, look: impl FnOnce(&Entry) -> T) -> Result<T, Failure> {
        let registry = self.directory.registry();
        match registry.get(&self.id) {
            Some(entry) if Arc::ptr_eq(&entry.link, &self.link) => Ok(look(entry)),
            _ => Err(failures::unreachable("the device has left")),
        }
    }

    pub fn secrets(&self) -> Secrets {
        self.entry(Entry::secrets).unwrap_or_else(|_| self.link.secrets())
    }

    /// Records what a common method said of the device's state.
    pub fn set_status(&self, status: Status) {
        // Another device may have its id by the time that a slow reply comes.
        if !self.link.gone.is_cancelled() {
            self.directory.update(|registry| registry.set_status(&self.id, status));
        }
    }

    /// Returns where to dial a stream that the device offers at `address`, which must be on the device's own host.
    pub async fn stream(&self, address: &Address, cancel: &CancellationToken) -> Result<Option<SocketAddr>, Failure> {
        let host = match self.transport(cancel).await? {
            Transport::Tcp(connection) => connection.peer(),
            Transport::Local(_) => (Ipv4Addr::LOCALHOST, 0).into(),
        };
        Ok(match (address, self.entry(|entry| entry.address().cloned())?) {
            (Address::Name(name, port), Some(Address::Name(own, _))) if name.eq_ignore_ascii_case(&own) => {
                Address::Ip((Ipv4Addr::UNSPECIFIED, *port).into()).on_host(host)
            }
            _ => address.on_host(host),
        })
    }

    /// Returns where its control port answers, unless it is in this process or cannot be reached.
    pub async fn socket(&self) -> Option<SocketAddr> {
        match self.transport(&self.link.gone).await.ok()? {
            Transport::Tcp(connection) => Some(connection.peer()),
            Transport::Local(_) => None,
        }
    }

    /// Returns the hello of the connection that the next call will use.
    pub async fn hello(&self, cancel: &CancellationToken) -> Result<Arc<Hello>, Failure> {
        self.transport(cancel).await?;
        self.entry(|entry| entry.hello.clone())?.ok_or_else(|| failures::unreachable("the device gave no hello"))
    }

    /// Sends `call` at most once, if the last check of `context` passes just before the write.
    pub async fn call(
        &self,
        call: &Call,
        token: Option<&Token>,
        reply_timeout: Duration,
        context: &Context,
    ) -> Result<Reply, Failure> {
        self.exchange(call, token, reply_timeout, &Notify::new(), context).await
    }

    /// Does what [`call`](Self::call) does, and has `recorder` note a control whose reply is slow. The audit trail then
    /// has the control even if this process is killed before the reply comes.
    pub async fn control(
        &self,
        call: &Call,
        token: Option<&Token>,
        reply_timeout: Duration,
        recorder: &Recorder<'_>,
        context: &Context,
    ) -> Result<Reply, Failure> {
        let written = Notify::new();
        let slow = async {
            written.notified().await;
            sleep(SLOW_REPLY).await;
        };
        let mut exchange = std::pin::pin!(self.exchange(call, token, reply_timeout, &written, context));
        let quick = tokio::select! {
            biased;
            reply = &mut exchange => Some(reply),
            () = slow => None,
        };
        let Some(reply) = quick else {
            recorder.record_sent();
            return exchange.await;
        };
        // A call that was cancelled gives its lease back before its end is recorded, and that can be slow too.
        let was_sent = reply.as_ref().err().is_none_or(|failure| failure.code == Code::OutcomeUnknown);
        if was_sent && context.cancel.is_cancelled() {
            recorder.record_sent();
        }
        reply
    }

    async fn exchange(
        &self,
        call: &Call,
        token: Option<&Token>,
        reply_timeout: Duration,
        written: &Notify,
        context: &Context,
    ) -> Result<Reply, Failure> {
        let caller = Caller { agent: &context.owner, token, timeout: reply_timeout, cancel: &context.cancel };
        let last_check = || {
            context.last_check.check()?;
            written.notify_one();
            Ok(())
        };
        let mut dials = 0;
        let reply = loop {
            dials += 1;
            let sent = match self.transport(&context.cancel).await? {
                Transport::Local(host) => {
                    // The host makes the last check, and its device does so again after any wait of its own.
                    written.notify_one();
                    call_local(host, call, caller, context).await
                }
                Transport::Tcp(shared) if call.action() == common::RELEASE && !shared.is_idle() => {
                    // It must not wait behind a call that may take minutes.
                    let spare = Box::pin(self.second_connection(&shared)).await;
                    let sent = spare.as_ref().unwrap_or(&shared).call_if(call, caller, last_check).await;
                    if let Some(spare) = spare {
                        spare.close();
                    }
                    sent
                }
                Transport::Tcp(connection) => {
                    let sent = connection.call_if(call, caller, last_check).await;
                    if connection.is_spare() && self.directory.sockets.are_short() {
                        connection.close();
                    }
                    // A device that loses its power closes nothing, so an unanswered request is the only sign of that.
                    if let Err(CallError::Unanswered(Interruption::Timeout | Interruption::Broken(_))) = sent {
                        self.directory.values.record_lost_contact(&self.id);
                    }
                    sent
                }
            };
            match sent {
                Err(CallError::NotSent(Interruption::Broken(_))) if dials < MAX_DIALS => {}
                sent => break sent.map_err(failures::from_call)?,
            }
        };
        // A device may echo whatever it was sent, and a person may have typed any word for a token.
        if let Some(issued) = &reply.token
            && token != Some(issued)
        {
            self.link.remember(issued);
        }
        self.directory.registry().heard(&self.id, Instant::now());
        Ok(reply)
    }

    /// Returns another connection to where `first` leads, if the device takes one quickly.
    async fn second_connection(&self, first: &Connection) -> Option<Connection> {
        let dialling = self.directory.dial_for(&self.id, first.peer().into(), QUICK_TIMEOUT);
        let (connection, _) = timeout(QUICK_TIMEOUT, dialling).await.ok()?.ok()?;
        Some(connection)
    }
}

/// Calls a device in this process. It runs in a task of its own, so that a caller who gives up never stops it in
/// mid-step.
async fn call_local(host: Arc<Host>, call: &Call, caller: Caller<'_>, context: &Context) -> Result<Reply, CallError> {
    if caller.cancel.is_cancelled() {
        return Err(CallError::NotSent(Interruption::Cancelled));
    }
    // A call that reaches another device may be a workflow, whose failure tells only of its latest step.
    let has_subject = context.scope().subject.is_some();
    let cancel = caller.cancel.child_token();
    let given_up = cancel.clone().drop_guard();
    let context = Context { deadline: Instant::now() + caller.timeout, cancel, ..context.clone() };
    let call = call.clone();
    let token = caller.token.cloned();
    let mut running = tokio::spawn(async move { host.call(call.action(), call.args(), token.as_ref(), context).await });
    let answering = timeout(caller.timeout + LOCAL_REPLY_GRACE, &mut running);
    match caller.cancel.run_until_cancelled(answering).await {
        Some(Ok(Ok(reply))) if caller.cancel.is_cancelled() && !has_subject && is_unsent(&reply) => {
            Err(CallError::NotSent(Interruption::Cancelled))
        }
        Some(Ok(Ok(reply))) => {
            given_up.disarm();
            Ok(Reply { token: reply.token, ..Reply::new(reply.outcome) })
        }
        Some(Err(_)) => Err(CallError::Unanswered(Interruption::Timeout)),
        Some(Ok(Err(_))) => Err(CallError::Unanswered(Interruption::Cancelled)),
        None if has_subject => Err(CallError::Unanswered(Interruption::Cancelled)),
        // It may have been waiting for its turn or its link, and then it can say that it wrote nothing.
        None => match timeout(LOCAL_REPLY_GRACE, running).await {
            Ok(Ok(reply)) if is_unsent(&reply) => Err(CallError::NotSent(Interruption::Cancelled)),
            _ => Err(CallError::Unanswered(Interruption::Cancelled)),
        },
    }
}

/// Returns true if a device in this process says that it wrote nothing.
fn is_unsent(reply: &Reply) -> bool {
    reply.outcome.as_ref().is_err_and(|failure| failure.code == Code::Offline || failures::is_withheld(failure))
}
