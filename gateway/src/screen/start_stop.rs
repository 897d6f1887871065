//! Starting a screen's stream, and stopping it once it is no longer used.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use bmahs_device::{Context, dial_stream};
use bmahs_protocol::{Address, Arg, Call, Codec, Failure, Fields, Hello, Kind, common, fields};
use serde_json::{Number, Value};
use tokio::{
    sync::Mutex,
    time::{Instant, sleep_until},
};

use super::{FrameReader, ReceivedFrame, ScreenState, Screens, frames::ReaderWatch, no_frame};
use crate::{
    directory::QUICK_TIMEOUT,
    lease::{AUTOMATIC, Lease, ok_if_lease_ended},
    session::Intent,
};

const FIRST_FRAME_TIMEOUT: Duration = Duration::from_secs(10);
const FPS: u64 = 10;
/// An unused stream stays open for about one turn of a model.
const IDLE_TIMEOUT: Duration = Duration::from_secs(20);
/// It stays open for several turns where a person must allow each start at the device.
const CONFIRMED_IDLE_TIMEOUT: Duration = Duration::from_secs(120);

/// What the task needs that stops an unused stream. It keeps neither the lease nor the screen alive.
struct IdleStop {
    reader: ReaderWatch,
    lease: Weak<Lease>,
    screen: Weak<Mutex<ScreenState>>,
    stop_call: Option<Call>,
    idle_timeout: Duration,
}

impl Screens<'_> {
    /// Starts a stream in place of any other, and returns its first frame.
    pub(super) async fn start_stream(
        &self,
        lease: &Arc<Lease>,
        screen: &mut ScreenState,
        max_width: Option<u64>,
        intent: Intent,
        context: &Context,
    ) -> Result<Arc<ReceivedFrame>, Failure> {
        let device = &lease.device;
        self.session.check_permitted(&device.id, common::UI_START)?;
        let hello = device.hello(&context.cancel).await?;
        let args = start_args(&hello, max_width)?;
        let stop_call = stop_call(&hello);
        // A device may answer `busy` to a second start.
        if screen.reader.is_some() {
            screen.reader = None;
            stop_stream(lease, stop_call.as_ref(), "it is started anew").await;
        }
        let started = self.session.call_with_secrets(device, common::UI_START, &args, intent, context).await?;
        let connecting = context.cancel.run_until_cancelled(self.connect(lease, &started, max_width, context));
        let connected = connecting.await.unwrap_or_else(|| Err(no_frame("the call was cancelled")));
        let (reader, frame) = match connected {
            Ok(connected) => connected,
            Err(failure) => {
                stop_stream(lease, stop_call.as_ref(), "no frame came").await;
                return Err(failure);
            }
        };

        let needs_confirmation = hello.security.confirmation(common::UI_START).is_some();
        let idle_timeout = if needs_confirmation { CONFIRMED_IDLE_TIMEOUT } else { IDLE_TIMEOUT };
        let idle_stop = IdleStop {
            reader: reader.watch(),
            lease: Arc::downgrade(lease),
            screen: Arc::downgrade(&self.table.get_or_create(lease)),
            stop_call,
            idle_timeout,
        };
        self.session.spawn(idle_stop.run(reader.last_used + idle_timeout));
        screen.reader = Some(reader);
        Ok(frame)
    }

    /// Connects to the stream that the result of `ui.start` names, and waits for its first frame.
    async fn connect(
        &self,
        lease: &Lease,
        started: &Fields,
        max_width: Option<u64>,
        context: &Context,
    ) -> Result<(FrameReader, Arc<ReceivedFrame>), Failure> {
        let Some(Ok(address)) = started.get("ui").and_then(Value::as_str).map(str::parse::<Address>) else {
            return Err(no_frame("the device named no stream"));
        };
        let Some(socket_address) = lease.device.stream(&address, &context.cancel).await? else {
            return Err(no_frame("the stream is not on the device's own host").retryable(false));
        };
        let token = lease.token().ok_or_else(|| no_frame("the device issued no token"))?;
        let socket = dial_stream(socket_address, Some(&token)).await.map_err(no_frame)?;
        let mut reader = FrameReader::new(socket, max_width);
        let timeout = FIRST_FRAME_TIMEOUT.min(self.session.config().call_timeout);
        let frame = reader.first(timeout).await.map_err(no_frame)?;
        Ok((reader, frame))
    }
}

impl IdleStop {
    /// Stops the stream once it has ended or has gone unused for long enough, unless it has been replaced by then.
    async fn run(mut self, mut deadline: Instant) {
        loop {
            let has_ended = tokio::select! {
                () = sleep_until(deadline) => false,
                () = self.reader.ended() => true,
            };
            let Some(screen) = self.screen.upgrade() else { return };
            let mut screen = screen.lock().await;
            match &screen.reader {
                Some(reader) if self.reader.is_of(reader) => deadline = reader.last_used + self.idle_timeout,
                _ => return,
            }
            if has_ended || deadline <= Instant::now() {
                screen.reader = None;
                if let Some(lease) = self.lease.upgrade() {
                    let why = if has_ended { "the stream ended" } else { "it was idle" };
                    stop_stream(&lease, self.stop_call.as_ref(), why).await;
                }
                return;
            }
        }
    }
}

/// Tells the device to stop its stream. Like a release, this needs no permission.
async fn stop_stream(lease: &Lease, stop_call: Option<&Call>, why: &str) {
    let Some(call) = stop_call else { return };
    // Without a token the stream has ended already.
    let Some(token) = lease.token() else { return };
    let context = Context::new(lease.owner.clone(), QUICK_TIMEOUT);
    let recorder = lease.recorder(call.action(), fields! { AUTOMATIC: why });
    let reply = lease.device.control(call, Some(&token), QUICK_TIMEOUT, &recorder, &context).await;
    recorder.finish(&ok_if_lease_ended(reply.and_then(|reply| reply.outcome)));
}

fn stop_call(hello: &Hello) -> Option<Call> {
    let stop = hello.operation(common::UI_STOP)?;
    stop.bind(&stop.fill(|_| None)).ok()
}

/// Returns only the arguments that `ui.start` declares, each in the form that it declares.
fn start_args(hello: &Hello, max_width: Option<u64>) -> Result<Fields, Failure> {
    let start = hello.operation(common::UI_START).ok_or_else(|| Failure::bad_arg("This device has no screen."))?;
    Ok(start.fill(|arg| match &*arg.name {
        "codec" => jpeg_codec(arg),
        "max_width" => clamp_to(arg, max_width?),
        "fps" => clamp_to(arg, FPS),
        _ => None,
    }))
}

/// Returns the value of `arg` that asks for JPEG, if it has one.
fn jpeg_codec(arg: &Arg) -> Option<Value> {
    if matches!(arg.kind, Kind::Int | Kind::Number) {
        return Some(Codec::JPEG.0.into());
    }
    if arg.choices.is_empty() {
        return Some("jpeg".into());
    }
    arg.choices.iter().find(|choice| choice.as_str().is_some_and(|name| name.eq_ignore_ascii_case("jpeg"))).cloned()
}

/// Returns the number nearest to `wanted` that `arg` takes, unless it takes only text or a few choices.
fn clamp_to(arg: &Arg, wanted: u64) -> Option<Value> {
    if !arg.choices.is_empty() || arg.kind == Kind::String {
        return None;
    }
    let min = arg.min.as_ref().and_then(Number::as_f64).map_or(0, |min| min as u64);
    let max = arg.max.as_ref().and_then(Number::as_f64).map_or(u64::MAX, |max| max as u64);
    // A device may declare a minimum above its maximum, on which `clamp` would panic.
    Some(wanted.max(min).min(max).into())
}
