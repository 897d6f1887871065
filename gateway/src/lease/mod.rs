//! One owner's hold on one device: taken when needed, renewed while in use, and always given back.
//!
//! This file takes and uses a lease. `release.rs` gives it back, and `table.rs` has the leases of all owners.

mod release;
mod table;

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use bmahs_device::Context;
use bmahs_protocol::{Code, Failure, Fields, Holding, Outcome, Reply, Status, Token, common, fields};
use bmahs_source::Actor;
use parking_lot::Mutex;
pub(crate) use release::ok_if_lease_ended;
pub use table::LeaseTable;
pub(crate) use table::OwnerLeases;
use tokio::{
    sync::Notify,
    time::{Instant, timeout},
};
use tokio_util::sync::CancellationToken;

use crate::{
    directory::{DeviceHandle, Recorder},
    failures,
};

/// In the audit trail, this argument marks what the gateway did by itself. Its value says why.
pub(crate) const AUTOMATIC: &str = "automatic";
/// A lease must have this much time left for a call to arrive within it.
const MARGIN: Duration = Duration::from_secs(2);

/// An owner has one of these for each device that it has called, whether it holds the device or not.
pub(crate) struct Lease {
    pub device: DeviceHandle,
    pub owner: Arc<str>,
    /// This is who last used the lease. Several clients can share one owner.
    actor: Mutex<Option<Arc<Actor>>>,
    /// This makes `occupy` and `release` take turns, since some devices issue a new token for each `occupy`.
    /// Other calls do not take it: a "stop" must not wait behind a long "move".
    turn: tokio::sync::Mutex<()>,
    state: Mutex<LeaseState>,
    /// This wakes the task that gives an idle lease back.
    changed: Notify,
    owner_leases: Weak<OwnerLeases>,
}

struct LeaseState {
    /// This is set while the owner holds the device.
    hold: Option<LeaseHold>,
    running_calls: usize,
    /// Controls are counted apart, since reads extend a lease neither here nor at the device.
    running_controls: usize,
    last_control: Instant,
    /// The owner has asked for a release this many times.
    releases_asked: u64,
    /// This is true while the task runs that gives an idle lease back.
    has_idle_task: bool,
}

#[derive(Clone)]
struct LeaseHold {
    /// An exclusive device may fail to issue one.
    token: Option<Token>,
    /// The device is given back after this many seconds without a control.
    ttl: u32,
    /// The device granted the lease for this long.
    granted: Duration,
    /// The grant runs out then, by our clock. Not every device extends it on a control.
    expires: Instant,
    /// This is false while only a read, or a call that may yet be cancelled, has needed the lease.
    is_kept: bool,
}

/// Counts a call as running on a lease, until it is finished or dropped.
pub(crate) struct CallGuard {
    lease: Arc<Lease>,
    is_control: bool,
    is_running: bool,
    /// The owner had asked for a release this many times when the call reached its lease step.
    releases_asked: u64,
}

/// The token that a device has just refused. An exclusive device may have issued none.
#[derive(Clone)]
pub(crate) struct RefusedToken(Option<Token>);

impl Lease {
    /// Counts a control as running. The lease is not idle until that ends.
    pub fn begin_control(self: Arc<Self>) -> CallGuard {
        CallGuard::new(self, true)
    }

    pub fn begin_read(self: Arc<Self>) -> CallGuard {
        CallGuard::new(self, false)
    }

    pub fn is_held(&self) -> bool {
        self.state.lock().hold.is_some()
    }

    /// Returns true once the device has left the list. If it comes back, it gets another lease.
    pub fn has_device_left(&self) -> bool {
        self.device.link.gone.is_cancelled()
    }

    pub fn token(&self) -> Option<Token> {
        self.state.lock().hold.as_ref()?.token.clone()
    }

    /// Takes on a token that we did not ask for.
    pub fn adopt(self: &Arc<Self>, token: Token, ttl: u32) {
        let earlier = self.state.lock().hold.clone();
        let hold = match earlier {
            Some(earlier) => LeaseHold { token: Some(token), ..earlier },
            None => {
                let granted = Duration::from_secs(ttl.into());
                LeaseHold { token: Some(token), ttl, granted, expires: Instant::now() + granted, is_kept: false }
            }
        };
        self.set_hold(hold);
    }

    /// Keeps the device held, if it is, beyond the calls that are running now.
    pub fn keep(&self) {
        if let Some(hold) = &mut self.state.lock().hold {
            hold.is_kept = true;
        }
    }

    /// Returns true if the device is held, and stays so when the calls that are running now have ended.
    pub fn is_kept(&self) -> bool {
        self.state.lock().hold.as_ref().is_some_and(|hold| hold.is_kept)
    }

    /// Forgets that the device is held, without releasing it.
    pub fn forget(&self) {
        self.state.lock().hold = None;
    }

    /// Returns the recorder for something that is done for the owner, but by no call of its own.
    pub fn recorder<'a>(&'a self, action: &'a str, args: Fields) -> Recorder<'a> {
        Recorder::new(&self.device, &self.owner, self.actor.lock().clone(), action, args)
    }

    /// Notes who makes a call. A read can take the lease too, but does not displace a client that has used it before.
    pub fn note_caller(&self, caller: &Arc<Actor>, is_read: bool) {
        let mut actor = self.actor.lock();
        if !is_read || actor.is_none() {
            *actor = Some(caller.clone());
        }
    }

    fn new(device: DeviceHandle, owner: Arc<str>, owner_leases: Weak<OwnerLeases>) -> Arc<Self> {
        let state = LeaseState {
            hold: None,
            running_calls: 0,
            running_controls: 0,
            last_control: Instant::now(),
            releases_asked: 0,
            has_idle_task: false,
        };
        Arc::new(Self {
            device,
            owner,
            actor: Mutex::default(),
            turn: tokio::sync::Mutex::default(),
            state: Mutex::new(state),
            changed: Notify::new(),
            owner_leases,
        })
    }

    /// Returns true if the owner holds the device, or its `occupy` or `release` is under way.
    fn is_claimed(&self) -> bool {
        let is_running = self.state.lock().hold.as_ref().is_some_and(|hold| hold.expires > Instant::now());
        !self.has_device_left() && (is_running || self.turn.try_lock().is_err())
    }

    async fn give_back_if_unneeded(&self) {
        if self.state.lock().is_unneeded() {
            let timeout = self.device.directory().config.call_timeout;
            self.give_back_if("no call needs it", timeout, LeaseState::is_unneeded).await;
        }
    }

    /// Does the work of [`CallGuard::ensure_token`]. It owns its arguments, so that it can outlive a cancelled call.
    async fn occupy_if_needed(
        self: Arc<Self>,
        default_ttl: u32,
        valid_for: Duration,
        refused: Option<RefusedToken>,
        context: Context,
    ) -> Result<Option<Token>, Failure> {
        let _turn = self.wait_for_turn(&context).await?;
        let mut ttl = default_ttl;
        let hold = self.state.lock().hold.clone();
        if let Some(hold) = hold {
            ttl = hold.ttl;
            // A call that raced with this one may have replaced the refused token already.
            if refused.is_some_and(|refused| refused.0 == hold.token) {
                self.forget();
            } else if !self.needs_renewal(&hold, valid_for) {
                return Ok(hold.token);
            }
        }
        let is_renewal = self.is_held();
        let recorder = self.recorder(common::OCCUPY, fields! { "ttl": ttl, AUTOMATIC: "a call needs it" });
        let outcome = self.send_occupy(ttl, valid_for + MARGIN, &recorder, &context).await;
        let is_unanswered = outcome.as_ref().is_err_and(|failure| failure.code == Code::OutcomeUnknown);
        // A refusal shows in the record of the call that needed the lease.
        if !is_renewal && (outcome.is_ok() || is_unanswered) {
            recorder.finish(&outcome);
        } else {
            recorder.finish_if_begun(&outcome);
        }
        match outcome {
            Ok(_) => Ok(self.token()),
            Err(_) if is_unanswered => Err(failures::unreachable("the device did not answer `occupy`")),
            Err(refusal) => Err(refusal),
        }
    }

    /// Returns true if `hold` would not last for `valid_for`, or if it is a good moment to renew it early.
    fn needs_renewal(&self, hold: &LeaseHold, valid_for: Duration) -> bool {
        let time_left = hold.expires.saturating_duration_since(Instant::now());
        if time_left <= valid_for + MARGIN {
            return true;
        }
        if time_left > hold.granted * 3 / 4 {
            return false;
        }
        // A renewal may void the token of another call in flight, and nobody should be asked without need.
        let is_only_call = self.state.lock().running_calls == 1;
        is_only_call && self.occupy_confirmation().is_none()
    }

    /// Returns how long the owner waits for the reply to an `occupy`, which a person at the device may have to confirm.
    fn occupy_timeout(&self) -> Duration {
        let call_timeout = match self.owner_leases.upgrade() {
            Some(leases) => leases.call_timeout,
            None => self.device.directory().config.call_timeout,
        };
        call_timeout + self.occupy_confirmation().unwrap_or_default()
    }

    /// Returns how long a person at the device may take to confirm an `occupy`, if one has to.
    fn occupy_confirmation(&self) -> Option<Duration> {
        self.device.entry(|entry| entry.hello.as_ref()?.security.confirmation(common::OCCUPY)).ok()?
    }

    /// Waits for an `occupy` or `release` that is under way. The time counts from now, since the call may have spent
    /// any time before, on its approval or on waiting for another holder.
    async fn wait_for_turn(&self, context: &Context) -> Result<tokio::sync::MutexGuard<'_, ()>, Failure> {
        if let Ok(turn) = self.turn.try_lock() {
            return Ok(turn);
        }
        let waiting = timeout(self.occupy_timeout() + MARGIN, self.turn.lock());
        match context.cancel.run_until_cancelled(waiting).await {
            Some(Ok(turn)) => Ok(turn),
            Some(Err(_)) => Err(failures::unreachable("the device has not answered an earlier `occupy` or `release`")),
            None => Err(failures::cancelled()),
        }
    }

    /// Occupies the device, or renews the lease. The caller must have the turn.
    async fn send_occupy(
        self: &Arc<Self>,
        ttl: u32,
        valid_for: Duration,
        recorder: &Recorder<'_>,
        context: &Context,
    ) -> Outcome {
        if context.cancel.is_cancelled() {
            return Err(failures::cancelled());
        }
        // The device knows owners only by their agent ids, and might give this one the lease of its namesake.
        if !self.is_held() && self.owner_leases.upgrade().is_some_and(|leases| leases.has_namesake_on(&self.device.id))
        {
            let refusal = Failure::new(Code::Occupied, "Another owner with your agent id holds the device.");
            return Err(refusal.with("holder", &*self.owner).retryable(true));
        }
        let config = &self.device.directory().config;
        let asked_seconds = ttl.max(valid_for.as_secs() as u32 + 1).min(config.max_lease);
        // The time limit depends on the hello of the connection that will carry the request.
        self.device.hello(&context.cancel).await?;
        let timeout = self.occupy_timeout();
        // Once sent it is seen through, or the device would be held with a token that nobody has. Until then
        // the last check still heeds the caller's cancellation.
        let context = &Context { cancel: CancellationToken::new(), ..context.clone() };
        let call = &common::occupy(asked_seconds);
        let sent_at = Instant::now();
        let earlier = self.state.lock().hold.clone();
        let token = earlier.as_ref().and_then(|hold| hold.token.clone());
        let is_renewal = token.is_some();
        let send_once = |token: Option<Token>| async move {
            self.device.control(call, token.as_ref(), timeout, recorder, context).await
        };
        let drop_token = |_| async {
            self.forget();
            Ok(None)
        };
        let (reply, sent_token) = send_with_token(token, is_renewal, send_once, drop_token).await?;
        match &reply.outcome {
            Ok(result) => {
                let granted_seconds = Holding::granted(result).unwrap_or(asked_seconds).min(asked_seconds);
                let granted = Duration::from_secs(granted_seconds.into());
                let is_kept = earlier.is_some_and(|hold| hold.is_kept);
                let token = reply.token.or(sent_token);
                self.set_hold(LeaseHold { token, ttl, granted, expires: sent_at + granted, is_kept });
                self.device.set_status(Status { holder: Some(self.owner.to_string()), ..Status::read(result) });
            }
            Err(refusal) if refusal.code == Code::Occupied => {
                self.forget();
                self.device.set_status(Status { busy: true, state: String::new(), ..Status::read(&refusal.extra) });
            }
            Err(_) => {
                if let Some(token) = reply.token {
                    self.adopt(token, ttl);
                }
            }
        }
        reply.outcome
    }

    fn set_hold(self: &Arc<Self>, hold: LeaseHold) {
        let mut state = self.state.lock();
        if state.hold.is_none() {
            state.last_control = Instant::now();
        }
        state.hold = Some(hold);
        if !state.has_idle_task {
            state.has_idle_task = true;
            self.device.directory().spawn(self.clone().give_back_when_idle());
        }
        self.changed.notify_one();
    }
}

impl LeaseState {
    /// Returns the time at which the device is given back as idle, if it is held.
    fn idle_deadline(&self) -> Option<Instant> {
        let hold = self.hold.as_ref()?;
        let idle_since = if self.running_controls > 0 { Instant::now() } else { self.last_control };
        Some(idle_since + Duration::from_secs(hold.ttl.into()))
    }

    /// Returns true if the device is held although no call is running and none has wanted to keep it.
    fn is_unneeded(&self) -> bool {
        self.running_calls == 0 && self.hold.as_ref().is_some_and(|hold| !hold.is_kept)
    }
}

impl CallGuard {
    fn new(lease: Arc<Lease>, is_control: bool) -> Self {
        let mut state = lease.state.lock();
        state.running_calls += 1;
        if is_control {
            state.running_controls += 1;
        }
        let releases_asked = state.releases_asked;
        drop(state);
        Self { lease, is_control, is_running: true, releases_asked }
    }

    pub fn lease(&self) -> &Arc<Lease> {
        &self.lease
    }

    /// Occupies the device for `ttl` seconds, because the owner asked for that.
    pub async fn occupy(&self, ttl: u32, recorder: &Recorder<'_>, context: &Context) -> Outcome {
        let _turn = self.lease.wait_for_turn(context).await?;
        self.lease.send_occupy(ttl, Duration::ZERO, recorder, context).await
    }

    /// Returns a token that stays valid for `valid_for`, and is not the `refused` one. It occupies or renews if need be.
    ///
    /// A call that is cancelled does not wait for a slow `occupy`. That is seen through without it, and then undone.
    pub async fn ensure_token(
        &self,
        ttl: u32,
        valid_for: Duration,
        refused: Option<&RefusedToken>,
        context: &Context,
    ) -> Result<Option<Token>, Failure> {
        let mut occupying =
            Box::pin(self.lease.clone().occupy_if_needed(ttl, valid_for, refused.cloned(), context.clone()));
        tokio::select! {
            biased;
            token = &mut occupying => return token,
            () = context.cancel.cancelled() => {}
        }
        let lease = self.lease.clone();
        self.lease.device.directory().spawn(async move {
            let _ = occupying.await;
            lease.give_back_if_unneeded().await;
        });
        Err(failures::cancelled())
    }

    /// Returns true if the owner has asked for a release since the call reached its lease step.
    pub fn is_overtaken(&self) -> bool {
        self.lease.state.lock().releases_asked != self.releases_asked
    }

    /// Ends the call. A lease that no call has wanted to keep is given back at once.
    pub async fn finish(mut self, keep_lease: bool) {
        if keep_lease {
            self.lease.keep();
        }
        self.stop_counting();
        self.lease.give_back_if_unneeded().await;
    }

    fn stop_counting(&mut self) {
        if !self.is_running {
            return;
        }
        self.is_running = false;
        let mut state = self.lease.state.lock();
        state.running_calls -= 1;
        if self.is_control {
            state.running_controls -= 1;
            state.last_control = Instant::now();
        }
    }
}

impl Drop for CallGuard {
    fn drop(&mut self) {
        self.stop_counting();
    }
}

/// Sends a call with `token`. If the device answers `unauthorized` and the caller `may_resend`, sends it once more
/// with the token that `replace` gives. Returns the last reply, and the token that it answers.
///
/// This is the only place that sends a call twice. `unauthorized` is the one refusal which proves that nothing was
/// carried out, and which another token can mend.
pub(crate) async fn send_with_token<S, R>(
    mut token: Option<Token>,
    may_resend: bool,
    send: impl Fn(Option<Token>) -> S,
    replace: impl FnOnce(RefusedToken) -> R,
) -> Result<(Reply, Option<Token>), Failure>
where
    S: Future<Output = Result<Reply, Failure>>,
    R: Future<Output = Result<Option<Token>, Failure>>,
{
    let mut reply = send(token.clone()).await?;
    if may_resend && reply.outcome.as_ref().is_err_and(|failure| failure.code == Code::Unauthorized) {
        token = replace(RefusedToken(token)).await?;
        reply = send(token.clone()).await?;
    }
    Ok((reply, token))
}
