//! Looking at a device's screen, and touching what was seen.

mod picture;
mod saved;
mod view;

use std::{
    fmt::Display,
    sync::{Arc, Weak},
    time::Duration,
};

use bmahs_device::{Context, dial_stream, unix_time};
use bmahs_protocol::{
    Arg, Call, Code, Codec, Failure, Fields, Hello, Kind, Operation, Outcome, common, fields, rescale,
};
use futures_util::future::BoxFuture;
pub use picture::Picture;
use serde_json::{Number, Value};
use tokio::sync::{Mutex, OwnedMutexGuard};
use view::{Frame, View, stop_stream};

use super::{Args, Intent, Report, Session, approval};
use crate::{directory::DeviceHandle, failures, lease::Lease, names};

const FRAME_TIMEOUT: Duration = Duration::from_secs(10);
/// A stream that brings nothing newer within this is started again, which always gives a true frame.
const FRESH_WITHIN: Duration = Duration::from_millis(600);
const FPS: u64 = 10;
/// How long an unused stream stays open: about a model's turn, or several where a person must allow each start.
const LINGER: Duration = Duration::from_secs(20);
const CONFIRMED_LINGER: Duration = Duration::from_secs(120);
/// How far two frames' proportions may differ by rounding alone.
const SAME_SHAPE: f64 = 0.03;

/// Takes one owner's screenshots and aims its touches, by calls through its session.
pub struct Screens<'a> {
    pub(super) session: &'a Session,
    pub(super) table: &'a ScreenTable,
}

/// The screens that one owner has used, each with the lease under which it did.
#[derive(Default)]
pub(super) struct ScreenTable(parking_lot::Mutex<Vec<(Weak<Lease>, SharedScreen)>>);

/// Callers take turns, because a device has one screen stream and a second would end the first.
type SharedScreen = Arc<Mutex<Screen>>;

/// One owner's use of one screen.
#[derive(Default)]
pub struct Screen {
    view: Option<View>,
    seen: Option<Seen>,
}

/// The last picture that the owner was given.
#[derive(Clone, Copy)]
struct Seen {
    width: u32,
    height: u32,
    max_width: Option<u64>,
}

impl ScreenTable {
    /// A device that has left and come back has another lease, and so starts with a blank screen.
    fn of(&self, lease: &Arc<Lease>) -> SharedScreen {
        let mut screens = self.0.lock();
        screens.retain(|(lease, _)| lease.strong_count() > 0);
        let lease = Arc::downgrade(lease);
        if let Some((_, screen)) = screens.iter().find(|(known, _)| known.ptr_eq(&lease)) {
            return screen.clone();
        }
        let screen = SharedScreen::default();
        screens.push((lease, screen.clone()));
        screen
    }

    async fn lock(&self, lease: &Arc<Lease>, context: &Context) -> Result<OwnedMutexGuard<Screen>, Failure> {
        context.cancel.run_until_cancelled(self.of(lease).lock_owned()).await.ok_or_else(failures::cancelled)
    }
}

impl Screens<'_> {
    /// Saves a frame that was drawn after this owner's last control. The lease is kept, as for any control.
    pub async fn screenshot(
        &self,
        peer: &DeviceHandle,
        max_width: Option<u64>,
        context: &Context,
    ) -> (Report, Option<Picture>) {
        let lease = self.session.leases.of(peer);
        let taking = async {
            let mut screen = self.table.lock(&lease, context).await?;
            let frame = self.capture(&lease, &mut screen, max_width, context).await?;
            let (dir, stem) = (self.session.gateway.config.captures(), capture_name(peer));
            let developing = tokio::task::spawn_blocking(move || develop(&frame, max_width, dir, &stem));
            let (result, picture) = developing.await.map_err(|_| no_frame("it cannot be decoded"))?;
            if let Some(Picture { width, height, .. }) = picture {
                screen.seen = Some(Seen { width, height, max_width });
            }
            Ok((result, picture))
        };
        let recorder = lease.recorder("screenshot", Fields::new());
        let (outcome, picture) = match taking.await {
            Ok((result, picture)) => (Ok(result), picture),
            Err(failure) => (Err(failure), None),
        };
        // A picture that was taken is in the trail already, as the start of its stream or as a look at one.
        if outcome.is_err() {
            recorder.finish(&outcome);
        }
        (self.session.report(peer, "screenshot", outcome, Vec::new()), picture)
    }

    /// The current frame, for a person who is watching. Only the start of its stream is a call, and nothing is saved.
    pub async fn glance(&self, peer: &DeviceHandle, context: &Context) -> Result<Vec<u8>, Report> {
        let lease = self.session.leases.of(peer);
        // Keeping the stream renews the lease, which a revoked token must not do.
        let context = &self.session.with_owner_check(context.clone());
        let looking = async {
            let mut screen = self.table.lock(&lease, context).await?;
            let is_allowed = lease.is_held() && self.session.policy.permits(&peer.id, common::UI_START);
            let frame = match screen.view.as_mut().filter(|_| is_allowed).and_then(View::latest) {
                Some(frame) => {
                    self.session.secure(&lease.begin(), Duration::ZERO, None, context).await.map(|_| frame)?
                }
                None => self.start(&lease, &mut screen, None, context).await?,
            };
            if frame.header.codec != Codec::JPEG {
                return Err(no_frame("the device does not send JPEG").retryable(false));
            }
            let (width, height) = (frame.header.width.into(), frame.header.height.into());
            screen.seen = Some(Seen { width, height, max_width: None });
            Ok(frame.payload.clone())
        };
        looking.await.map_err(|failure| self.session.report(peer, "screen", Err(failure), Vec::new()))
    }

    /// Moves a touch from the pixels of the last picture to those of the current frame, starting a stream if need be.
    /// The guard keeps the stream as it is until the touch has been sent.
    pub(super) async fn aim(
        &self,
        lease: &Arc<Lease>,
        operation: &Operation,
        call: &Call,
        context: &Context,
    ) -> Result<(Call, OwnedMutexGuard<Screen>), Failure> {
        let mut screen = self.table.lock(lease, context).await?;
        // A stream ends with its lease, although its closing may not have reached us yet.
        let (seen, running) = (screen.seen, screen.view.as_mut().filter(|_| lease.is_held()).and_then(View::latest));
        let frame = match running {
            Some(frame) => frame,
            // Whoever gave the token may have a stream of their own, which ours would end.
            None if self.session.terms.is_given_tokens && lease.is_held() => return Ok((call.clone(), screen)),
            None => self.start(lease, &mut screen, seen.and_then(|seen| seen.max_width), context).await?,
        };
        let now = (u32::from(frame.header.width), u32::from(frame.header.height));
        let then = seen.map_or(now, |seen| (seen.width, seen.height));
        let stretch = f64::from(now.0) * f64::from(then.1) / (f64::from(now.1) * f64::from(then.0));
        if (stretch - 1.0).abs() > SAME_SHAPE {
            let message = "The screen has turned or changed shape since your last screenshot, so it was not touched. \
                Take another.";
            return Err(Failure::new(Code::BadState, message));
        }
        let mut args = call.args().clone();
        for [x, y] in common::POINTS {
            for (name, from, to) in [(x, then.0, now.0), (y, then.1, now.1)] {
                let Some(at) = args.get_mut(name) else { continue };
                // Old devices do not declare types, so a number may come as text.
                let pixel = at.as_f64().or_else(|| at.as_str()?.parse().ok()).filter(|pixel| *pixel >= 0.0);
                *at = pixel.and_then(|pixel| rescale(pixel as u64, from, to)).map(Value::from).ok_or_else(|| {
                    Failure::bad_arg(format!("`{name}` is outside the picture of {} by {} pixels.", then.0, then.1))
                })?;
            }
        }
        Ok((operation.bind(&args)?, screen))
    }

    async fn capture(
        &self,
        lease: &Arc<Lease>,
        screen: &mut Screen,
        max_width: Option<u64>,
        context: &Context,
    ) -> Result<Arc<Frame>, Failure> {
        let since = *self.session.last_control.lock();
        let recorder = lease.recorder("screenshot", Fields::new());
        let looking = self.looking_at(&lease.peer, context);
        // A look that would be refused or questioned must take the whole path of a call, which says why.
        if let Some(view) = &mut screen.view
            && view.max_width == max_width
            && lease.is_held()
            && looking.may_send().is_ok()
            && let Some(frame) = view.fresh(since, FRESH_WITHIN).await
            && looking.may_send().is_ok()
        {
            self.session.secure(&lease.begin(), Duration::ZERO, None, &looking).await?;
            recorder.finish(&Ok(Fields::new()));
            return Ok(frame);
        }
        self.start(lease, screen, max_width, context).await
    }

    /// Returns a context whose last check passes while a stream could be started without asking anyone.
    fn looking_at(&self, peer: &DeviceHandle, context: &Context) -> Context {
        let id = peer.id.clone();
        let asked = context.asked;
        self.session.guarded(context.clone(), move |session| {
            if !session.policy.permits(&id, common::UI_START) {
                Err(failures::forbidden(common::UI_START))
            } else if session.policy.needs_approval(&id, common::UI_START) {
                Err(approval::needed_meanwhile())
            } else {
                session.check_pause(asked)
            }
        })
    }

    /// Starts a stream in place of any other, and gives its first frame.
    async fn start(
        &self,
        lease: &Arc<Lease>,
        screen: &mut Screen,
        max_width: Option<u64>,
        context: &Context,
    ) -> Result<Arc<Frame>, Failure> {
        let peer = &lease.peer;
        if !self.session.policy.permits(&peer.id, common::UI_START) {
            return Err(failures::forbidden(common::UI_START));
        }
        let hello = peer.hello(&context.cancel).await?;
        let args = start_args(&hello, max_width)?;
        let stop = hello.operation(common::UI_STOP).and_then(|stop| stop.bind(&stop.fill(|_| None)).ok());
        // A device may answer `busy` to a second start.
        if screen.view.take().is_some() {
            stop_stream(lease, stop.clone(), "it is started anew").await;
        }
        let started = self.ask_to_start(peer, &args, context).await?;
        let connecting = context.cancel.run_until_cancelled(self.connect(lease, &started, max_width, context));
        match connecting.await.unwrap_or_else(|| Err(no_frame("the call was cancelled"))) {
            Ok((view, frame)) => {
                let is_confirmed = hello.security.confirmation(common::UI_START).is_some();
                let linger = if is_confirmed { CONFIRMED_LINGER } else { LINGER };
                let shared = Arc::downgrade(&self.table.of(lease));
                self.session.gateway.spawn(view.stop_when_idle(Arc::downgrade(lease), shared, stop, linger));
                screen.view = Some(view);
                Ok(frame)
            }
            Err(failure) => {
                stop_stream(lease, stop, "no frame came").await;
                Err(failure)
            }
        }
    }

    /// Boxed, because a touch comes here from within the call path.
    fn ask_to_start<'a>(
        &'a self,
        peer: &'a DeviceHandle,
        args: &'a Fields,
        context: &'a Context,
    ) -> BoxFuture<'a, Outcome> {
        Box::pin(async move {
            self.session.perform(peer, common::UI_START, Args::Json(args), Intent::Any, &mut Vec::new(), context).await
        })
    }

    async fn connect(
        &self,
        lease: &Lease,
        started: &Fields,
        max_width: Option<u64>,
        context: &Context,
    ) -> Result<(View, Arc<Frame>), Failure> {
        let address = started.get("ui").and_then(Value::as_str).and_then(|uri| uri.parse().ok());
        let address = address.ok_or_else(|| no_frame("the device named no stream"))?;
        let socket = lease.peer.stream(&address, &context.cancel).await?;
        let socket = socket.ok_or_else(|| no_frame("the stream is not on the device's own host").retryable(false))?;
        let token = lease.token().ok_or_else(|| no_frame("the device issued no token"))?;
        let mut view = View::new(dial_stream(socket, Some(&token)).await.map_err(no_frame)?, max_width);
        let frame = view.first(FRAME_TIMEOUT.min(self.session.gateway.config.call_timeout)).await.map_err(no_frame)?;
        Ok((view, frame))
    }
}

/// Returns the operation of `action`, if that touches a screen which `screenshot` can show.
pub(super) fn touch<'a>(hello: &'a Hello, action: &str) -> Option<&'a Operation> {
    let is_touch = matches!(action, common::TAP | common::SWIPE) && hello.operation(common::UI_START).is_some();
    if is_touch { hello.operation(action) } else { None }
}

/// The name, less its extension, of a file that holds what a device showed or sent.
pub(super) fn capture_name(peer: &DeviceHandle) -> String {
    format!("{:.100}_{:010}", names::portable(&peer.id), unix_time())
}

/// Saves the frame as it came, and makes a picture of it. Neither needs the other to succeed.
fn develop(
    Frame { header, payload, .. }: &Frame,
    max_width: Option<u64>,
    dir: std::io::Result<std::path::PathBuf>,
    stem: &str,
) -> (Fields, Option<Picture>) {
    let (extension, picture) = match header.codec {
        Codec::JPEG => ("jpg", picture::fit(payload, max_width)),
        Codec::H264 => (
            "h264",
            Err("the device sends H.264 although JPEG was asked for, and only JPEG is decoded. \
            Trying again will not help; a person can open the saved file in a video player"),
        ),
        _ => ("bin", Err("it is in a codec that the protocol does not define")),
    };
    let codec = if header.codec == Codec::JPEG { "jpeg".to_owned() } else { format!("codec-{}", header.codec.0) };
    let mut result = fields! { "width": header.width, "height": header.height, "codec": codec, "bytes": payload.len() };
    result.extend(match dir.and_then(|dir| saved::save(&dir, stem, extension, payload)) {
        Ok(path) => fields! { "saved_to": path.to_string_lossy() },
        Err(error) => fields! { "not_saved": error.to_string() },
    });
    result.extend(match &picture {
        Ok(Picture { width, height, .. }) if (*width, *height) != (header.width.into(), header.height.into()) => {
            fields! { "scaled_to": [width, height], "note": "Give taps and swipes in the pixels of the scaled picture." }
        }
        Ok(_) => Fields::new(),
        Err(why) => fields! { "note": format!("The frame is not shown: {why}.") },
    });
    (result, picture.ok())
}

fn no_frame(why: impl Display) -> Failure {
    failures::own("ui-stream", format!("No frame was read: {why}.")).retryable(true)
}

/// Only what `ui.start` declares, in the form that it declares.
fn start_args(hello: &Hello, max_width: Option<u64>) -> Result<Fields, Failure> {
    let start = hello.operation(common::UI_START).ok_or_else(|| Failure::bad_arg("This device has no screen."))?;
    let within = |arg: &Arg, value: u64| {
        let bound = |bound: &Option<Number>| bound.as_ref()?.as_f64().map(|bound| bound as u64);
        let value = value.max(bound(&arg.min).unwrap_or(0)).min(bound(&arg.max).unwrap_or(u64::MAX));
        (arg.choices.is_empty() && arg.kind != Kind::String).then(|| value.into())
    };
    Ok(start.fill(|arg| match &*arg.name {
        "codec" if matches!(arg.kind, Kind::Int | Kind::Number) => Some(Codec::JPEG.0.into()),
        "codec" if arg.choices.is_empty() => Some("jpeg".into()),
        "codec" => {
            arg.choices.iter().find(|name| name.as_str().is_some_and(|name| name.eq_ignore_ascii_case("jpeg"))).cloned()
        }
        "max_width" => within(arg, max_width?),
        "fps" => within(arg, FPS),
        _ => None,
    }))
}
