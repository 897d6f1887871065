//! One owner's hold on one device: taken when needed, renewed while in use, and always given back.

mod leases;
mod resend;
mod table;
mod watch;

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use bmahs_device::Context;
use bmahs_protocol::{Code, Failure, Fields, Holding, Outcome, Status, Token, common, fields};
pub use leases::Leases;
use parking_lot::Mutex;
pub use resend::{Refused, send_with_token};
pub use table::LeaseTable;
use tokio::{
    sync::Notify,
    time::{Instant, timeout},
};
use tokio_util::sync::CancellationToken;

use crate::{
    directory::{DeviceHandle, Recorder},
    failures,
};

/// In the audit trail, the argument that marks what the gateway did by itself. Its value says why.
pub const AUTOMATIC: &str = "automatic";
/// What a lease must have left for a call to arrive within it.
const MARGIN: Duration = Duration::from_secs(2);

pub struct Lease {
    pub peer: DeviceHandle,
    pub owner: Arc<str>,
    /// Orders `occupy` and `release`, since some devices issue a new token for each `occupy`.
    /// Other calls do not take it: a "stop" must not wait behind a long "move".
    turn: tokio::sync::Mutex<()>,
    state: Mutex<State>,
    /// Wakes the task that gives an idle lease back.
    changed: Notify,
    leases: Weak<Leases>,
}

struct State {
    held: Option<Held>,
    /// Calls in progress, and how many of them are controls. Reads extend a lease neither here nor at the device.
    running: usize,
    controls: usize,
    last_control: Instant,
    is_watched: bool,
}

#[derive(Clone)]
struct Held {
    /// An exclusive device may fail to issue one.
    token: Option<Token>,
    /// The seconds without a control after which it is given back.
    ttl: u32,
    /// What the device granted, and when that runs out by our clock. Not every device extends it on a control.
    granted: Duration,
    ends: Instant,
    /// False while only a read, or a call that may yet be cancelled, has needed it.
    is_wanted: bool,
}

/// A call in progress, and whether it is a control.
pub struct Use<'a>(&'a Arc<Lease>, bool);

impl Lease {
    /// The lease is not idle until the control ends.
    pub fn begin(self: &Arc<Self>) -> Use<'_> {
        self.state.lock().controls += 1;
        let mut control = self.begin_read();
        control.1 = true;
        control
    }

    pub fn begin_read(self: &Arc<Self>) -> Use<'_> {
        self.state.lock().running += 1;
        Use(self, false)
    }

    pub fn is_held(&self) -> bool {
        self.state.lock().held.is_some()
    }

    /// Until it is given back as idle, if it is held.
    pub fn time_left(&self) -> Option<Duration> {
        Some(self.state.lock().due()?.saturating_duration_since(Instant::now()))
    }

    pub fn token(&self) -> Option<Token> {
        self.state.lock().held.as_ref()?.token.clone()
    }

    /// Takes on a token that we did not ask for.
    pub fn adopt(self: &Arc<Self>, token: Token, ttl: u32) {
        self.peer.link.remember(&token);
        let granted = Duration::from_secs(ttl.into());
        let fresh = Held { token: None, ttl, granted, ends: Instant::now() + granted, is_wanted: false };
        let held = self.state.lock().held.clone().unwrap_or(fresh);
        self.hold(Held { token: Some(token), ..held });
    }

    /// Keeps the lease, if there is one, beyond the calls now running.
    pub fn keep(&self) {
        self.state.lock().held.iter_mut().for_each(|held| held.is_wanted = true);
    }

    /// Forgets the lease without ending it.
    pub fn forget(&self) {
        self.state.lock().held = None;
    }

    /// Gives the device back, if it is held. Unless the device has said that the lease is over, the token is kept.
    pub async fn release(&self, patience: Duration, recorder: &Recorder<'_>) -> Option<Outcome> {
        self.release_if(patience, recorder, |_| true).await
    }

    /// Does what [`release`](Self::release) does where no call asked for it, and takes `patience` at most in all.
    pub async fn give_back(&self, why: &str, patience: Duration) {
        let recorder = self.recorder(common::RELEASE, fields! { AUTOMATIC: why });
        match timeout(patience, Box::pin(self.release(patience, &recorder))).await {
            Ok(Some(outcome)) => recorder.finish(&unless_ended(outcome)),
            Ok(None) => {}
            Err(_) if self.is_held() => recorder.give_up(),
            // It was waiting behind an unanswered `occupy`, so no release was sent.
            Err(_) => {}
        }
    }

    /// Returns the recorder for something that is done for the owner, but by no call of its own.
    pub fn recorder<'a>(&'a self, action: &'a str, args: Fields) -> Recorder<'a> {
        Recorder::new(&self.peer, &self.owner, action, args)
    }

    fn new(peer: DeviceHandle, owner: Arc<str>, leases: Weak<Leases>) -> Arc<Self> {
        let state =
            Mutex::new(State { held: None, running: 0, controls: 0, last_control: Instant::now(), is_watched: false });
        Arc::new(Self { peer, owner, turn: Default::default(), state, changed: Notify::new(), leases })
    }

    /// Returns true if a release was attempted.
    async fn give_back_if(&self, why: &str, patience: Duration, is_due: impl Fn(&State) -> bool) -> bool {
        let recorder = self.recorder(common::RELEASE, fields! { AUTOMATIC: why });
        let Some(outcome) = Box::pin(self.release_if(patience, &recorder, is_due)).await else { return false };
        recorder.finish(&unless_ended(outcome));
        true
    }

    async fn release_if(
        &self,
        patience: Duration,
        recorder: &Recorder<'_>,
        is_due: impl Fn(&State) -> bool,
    ) -> Option<Outcome> {
        let _turn = self.turn.lock().await;
        let token = Some(&*self.state.lock()).filter(|state| is_due(state))?.held.as_ref()?.token.clone();
        // Its own context, because the owner's has been cancelled by the time that it leaves.
        let context = Context::new(self.owner.clone(), patience);
        let reply = self.peer.control(&common::release(), token.as_ref(), patience, recorder, &context).await;
        let outcome = reply.and_then(|reply| reply.outcome);
        if outcome.as_ref().err().is_none_or(is_over) {
            self.forget();
            self.changed.notify_one();
        }
        if let Ok(result) = &outcome {
            self.peer.set_status(Status { holder: None, until: None, ..Status::read(result) });
        }
        Some(outcome)
    }

    async fn secure(
        self: Arc<Self>,
        ttl: u32,
        cover: Duration,
        refused: Option<Refused>,
        context: Context,
    ) -> Result<Option<Token>, Failure> {
        let _turn = self.turn(&context).await?;
        let ttl = {
            let mut state = self.state.lock();
            let ttl = state.held.as_ref().map_or(ttl, |held| held.ttl);
            // A call that raced with this one may have replaced it already.
            if let Some(Refused(token)) = refused {
                state.held.take_if(|held| held.token == token);
            }
            if let Some(held) = &state.held {
                // A renewal may void the token of a call in flight, so then it waits until it must happen.
                let early = if state.running == 1 { held.granted * 3 / 4 } else { Duration::ZERO };
                if held.ends.saturating_duration_since(Instant::now()) > early.max(cover + MARGIN) {
                    return Ok(held.token.clone());
                }
            }
            ttl
        };
        let is_renewal = self.is_held();
        let recorder = self.recorder(common::OCCUPY, fields! { "ttl": ttl, AUTOMATIC: "a call needs it" });
        let outcome = self.request(ttl, cover + MARGIN, &recorder, &context).await;
        // A refusal shows in the record of the call that needed the lease.
        if !is_renewal && outcome.as_ref().err().is_none_or(|lost| lost.code == Code::OutcomeUnknown) {
            recorder.finish(&outcome);
        } else {
            recorder.finish_if_begun(&outcome);
        }
        match outcome {
            Ok(_) => Ok(self.token()),
            Err(lost) if lost.code == Code::OutcomeUnknown => Err(unanswered_occupy()),
            Err(refusal) => Err(refusal),
        }
    }

    async fn turn(&self, context: &Context) -> Result<tokio::sync::MutexGuard<'_, ()>, Failure> {
        let waiting = tokio::time::timeout_at(context.deadline + MARGIN, self.turn.lock());
        match self.turn.try_lock() {
            Ok(turn) => Ok(turn),
            Err(_) => match context.cancel.run_until_cancelled(waiting).await {
                Some(turn) => turn.map_err(|_| unanswered_occupy()),
                None => Err(failures::cancelled()),
            },
        }
    }

    /// Occupies, or renews. The caller has the turn.
    async fn request(
        self: &Arc<Self>,
        ttl: u32,
        cover: Duration,
        recorder: &Recorder<'_>,
        context: &Context,
    ) -> Outcome {
        if context.cancel.is_cancelled() {
            return Err(failures::cancelled());
        }
        let config = &self.peer.directory().config;
        let seconds = ttl.max(cover.as_secs() as u32 + 1).min(config.max_lease);
        let confirmation = self.peer.hello(&context.cancel).await?.security.confirmation(common::OCCUPY);
        let patience = config.call_timeout + confirmation.unwrap_or_default();
        // Once sent it is seen through, or the device would be held with a token that nobody has. Until then
        // the last check still heeds the caller's cancellation.
        let context = &Context { cancel: CancellationToken::new(), ..context.clone() };
        let call = &common::occupy(seconds);
        let sent = Instant::now();
        let old = self.state.lock().held.clone();
        let token = old.as_ref().and_then(|held| held.token.clone());
        let is_renewal = token.is_some();
        let send = |token: Option<Token>| async move {
            self.peer.control(call, token.as_ref(), patience, recorder, context).await
        };
        let start_anew = |_| async {
            self.forget();
            Ok(None)
        };
        let (reply, shown) = send_with_token(token, is_renewal, send, start_anew).await?;
        match &reply.outcome {
            Ok(result) => {
                let granted = Duration::from_secs(Holding::granted(result).unwrap_or(seconds).min(seconds).into());
                let is_wanted = old.is_some_and(|held| held.is_wanted);
                self.hold(Held { token: reply.token.or(shown), ttl, granted, ends: sent + granted, is_wanted });
                self.peer.set_status(Status { holder: Some(self.owner.to_string()), ..Status::read(result) });
            }
            Err(refusal) if refusal.code == Code::Occupied => {
                self.forget();
                self.peer.set_status(Status { busy: true, state: String::new(), ..Status::read(&refusal.extra) });
            }
            Err(_) => reply.token.into_iter().for_each(|token| self.adopt(token, ttl)),
        }
        reply.outcome
    }

    fn hold(self: &Arc<Self>, held: Held) {
        let mut state = self.state.lock();
        if state.held.replace(held).is_none() {
            state.last_control = Instant::now();
        }
        if !std::mem::replace(&mut state.is_watched, true) {
            self.peer.directory().spawn(self.clone().watch());
        }
        self.changed.notify_one();
    }
}

impl State {
    fn due(&self) -> Option<Instant> {
        let idle_since = if self.controls > 0 { Instant::now() } else { self.last_control };
        Some(idle_since + Duration::from_secs(self.held.as_ref()?.ttl.into()))
    }
}

impl Use<'_> {
    /// Occupies because the owner asked to, for `ttl` seconds.
    pub async fn occupy(&self, ttl: u32, recorder: &Recorder<'_>, context: &Context) -> Outcome {
        let _turn = self.0.turn(context).await?;
        self.0.request(ttl, Duration::ZERO, recorder, context).await
    }

    /// Returns a token that will last for `cover`, and is not the `refused` one. It occupies or renews if need be.
    ///
    /// A call that is cancelled does not wait for a slow `occupy`. That is seen through without it, and undone.
    pub async fn secure(
        &self,
        ttl: u32,
        cover: Duration,
        refused: Option<&Refused>,
        context: &Context,
    ) -> Result<Option<Token>, Failure> {
        let lease = self.0.clone();
        let mut securing = Box::pin(lease.clone().secure(ttl, cover, refused.cloned(), context.clone()));
        tokio::select! {
            biased;
            secured = &mut securing => return secured,
            () = context.cancel.cancelled() => {}
        }
        self.0.peer.directory().spawn(async move {
            let _ = securing.await;
            lease.begin_read().finish(false).await;
        });
        Err(failures::cancelled())
    }

    /// Ends the call. A lease that no call has wanted to keep is given back at once.
    pub async fn finish(self, keep: bool) {
        let lease = self.0;
        if keep {
            lease.keep();
        }
        drop(self);
        let is_spare = |state: &State| state.running == 0 && state.held.as_ref().is_some_and(|held| !held.is_wanted);
        if is_spare(&lease.state.lock()) {
            lease.give_back_if("no call needs it", lease.peer.directory().config.call_timeout, is_spare).await;
        }
    }
}

impl Drop for Use<'_> {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.running -= 1;
        if self.1 {
            state.controls -= 1;
            state.last_control = Instant::now();
        }
    }
}

/// Turns the refusal of a clean-up into a success, where it only says that the lease had already ended. A device that
/// ends a lease on time often does so a moment before the gateway gives it back.
pub fn unless_ended(outcome: Outcome) -> Outcome {
    match outcome {
        Err(refusal) if matches!(refusal.code, Code::Unauthorized | Code::Occupied) => Ok(Fields::new()),
        outcome => outcome,
    }
}

fn unanswered_occupy() -> Failure {
    failures::unreachable("the device did not answer `occupy`")
}

/// Whether a refused `release` shows that the token is of no more use.
fn is_over(refusal: &Failure) -> bool {
    matches!(refusal.code, Code::Unauthorized | Code::Occupied | Code::UnknownAction)
}
