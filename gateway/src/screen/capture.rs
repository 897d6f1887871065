//! Taking a screenshot for a model, and the current frame for a person who is watching.

use std::{io, path::PathBuf, sync::Arc, time::Duration};

use bmahs_device::Context;
use bmahs_protocol::{Codec, Failure, Fields, common, fields};

use super::{LastPicture, Picture, ReceivedFrame, ScreenState, Screens, no_frame, picture, saved, seen::SeenMark};
use crate::{
    directory::DeviceHandle,
    lease::Lease,
    names,
    session::{CallReport, Intent, approval_needed_meanwhile},
};

/// The audit trail and the report have a screenshot under this action.
const SCREENSHOT: &str = "screenshot";
/// A stream that brings no newer frame within this is started again, which always gives a true frame.
const FRESH_FRAME_TIMEOUT: Duration = Duration::from_millis(600);

impl Screens<'_> {
    /// Saves a frame that was drawn after this owner's last control. The lease is kept, as for any control.
    pub async fn screenshot(
        &self,
        device: &DeviceHandle,
        max_width: Option<u64>,
        context: &Context,
    ) -> (CallReport, Option<Picture>) {
        let lease = self.session.lease_on(device);
        let recorder = lease.recorder(SCREENSHOT, Fields::new());
        let report = |outcome| CallReport::without_secrets(device, SCREENSHOT, outcome, Vec::new());
        match self.take_screenshot(&lease, max_width, context).await {
            // This is in the audit trail already, as the start of its stream or as a look at one.
            Ok((result, picture)) => (report(Ok(result)), picture),
            Err(failure) => {
                let outcome = Err(failure);
                recorder.finish(&outcome);
                (report(outcome), None)
            }
        }
    }

    /// Returns the current frame as a JPEG, for a person who is watching. Only the start of its stream is a call, and
    /// nothing is saved.
    pub async fn glance(&self, device: &DeviceHandle, context: &Context) -> Result<Vec<u8>, CallReport> {
        let lease = self.session.lease_on(device);
        // Keeping the stream renews the lease, which a revoked token must not do.
        let context = self.session.with_owner_check(context.clone());
        let jpeg = self.take_live_frame(&lease, &context).await;
        jpeg.map_err(|failure| CallReport::without_secrets(device, "screen", Err(failure), Vec::new()))
    }

    async fn take_screenshot(
        &self,
        lease: &Arc<Lease>,
        max_width: Option<u64>,
        context: &Context,
    ) -> Result<(Fields, Option<Picture>), Failure> {
        let mut screen = self.table.lock(lease, context).await?;
        let frame = self.fresh_frame(lease, &mut screen, max_width, context).await?;
        let captures = self.session.config().captures();
        let stem = names::capture_stem(&lease.device.id);
        let saving = tokio::task::spawn_blocking(move || save_and_scale(&frame, max_width, captures, &stem));
        let (result, picture) = saving.await.map_err(|_| no_frame("it cannot be decoded"))?;
        if let Some(picture) = &picture {
            if screen.last_picture.is_none() {
                self.mark_as_seen(lease).await;
            }
            screen.last_picture = Some(LastPicture { size: picture.size, max_width });
        }
        Ok((result, picture))
    }

    async fn mark_as_seen(&self, lease: &Lease) {
        let Some(mark) = SeenMark::of(self.session, &lease.device.id) else { return };
        if let Ok(Err(error)) = tokio::task::spawn_blocking(move || mark.set()).await {
            tracing::warn!("a touch after a restart cannot be checked against this screenshot: {error}");
        }
    }

    async fn take_live_frame(&self, lease: &Arc<Lease>, context: &Context) -> Result<Vec<u8>, Failure> {
        let mut screen = self.table.lock(lease, context).await?;
        let may_keep_stream = lease.is_held() && self.session.policy.permits(&lease.device.id, common::UI_START);
        let frame = if may_keep_stream && let Some(frame) = screen.latest_frame() {
            self.keep_lease_alive(lease, context).await?;
            frame
        } else {
            self.start_stream(lease, &mut screen, None, Intent::Any, context).await?
        };
        if frame.header.codec != Codec::JPEG {
            return Err(no_frame("the device does not send JPEG").retryable(false));
        }
        screen.last_picture = Some(LastPicture { size: frame.size(), max_width: None });
        Ok(frame.payload.clone())
    }

    /// Returns a frame that was drawn after the owner's last control, from the open stream or else from a new one.
    async fn fresh_frame(
        &self,
        lease: &Arc<Lease>,
        screen: &mut ScreenState,
        max_width: Option<u64>,
        context: &Context,
    ) -> Result<Arc<ReceivedFrame>, Failure> {
        let last_control = self.session.last_control();
        let recorder = lease.recorder(SCREENSHOT, Fields::new());
        let look_context = self.with_start_check(&lease.device, context);
        // A look that would be refused or questioned must take the whole path of a call, which says why.
        if let Some(reader) = &mut screen.reader
            && reader.max_width == max_width
            && lease.is_held()
            && look_context.may_send().is_ok()
            && let Some(frame) = reader.drawn_after(last_control, FRESH_FRAME_TIMEOUT).await
            && look_context.may_send().is_ok()
        {
            self.keep_lease_alive(lease, &look_context).await?;
            recorder.finish(&Ok(Fields::new()));
            return Ok(frame);
        }
        self.start_stream(lease, screen, max_width, Intent::Any, context).await
    }

    /// Counts a look at an open stream as a control, so that its lease neither runs out nor is given back as idle.
    async fn keep_lease_alive(&self, lease: &Arc<Lease>, context: &Context) -> Result<(), Failure> {
        let guard = lease.clone().begin_control();
        self.session.ensure_token(&guard, Duration::ZERO, None, context).await?;
        Ok(())
    }

    /// Returns a context whose last check passes while a stream could be started without asking anyone.
    fn with_start_check(&self, device: &DeviceHandle, context: &Context) -> Context {
        let id = device.id.clone();
        let asked = context.asked;
        self.session.with_check(context.clone(), move |session| {
            session.check_permitted(&id, common::UI_START)?;
            if session.policy.needs_approval(&id, common::UI_START) {
                return Err(approval_needed_meanwhile());
            }
            session.check_pause(asked)
        })
    }
}

/// Saves the frame as it came, and makes a picture of it. Neither needs the other to succeed.
fn save_and_scale(
    frame: &ReceivedFrame,
    max_width: Option<u64>,
    captures: io::Result<PathBuf>,
    stem: &str,
) -> (Fields, Option<Picture>) {
    let ReceivedFrame { header, payload, .. } = frame;
    let picture = match header.codec {
        Codec::JPEG => picture::fit(payload, max_width),
        Codec::H264 => Err("the device sends H.264 although JPEG was asked for, and only JPEG is decoded. \
            Trying again will not help; a person can open the saved file in a video player"),
        _ => Err("it is in a codec that the protocol does not define"),
    };
    let extension = match header.codec {
        Codec::JPEG => "jpg",
        Codec::H264 => "h264",
        _ => "bin",
    };
    let codec = if header.codec == Codec::JPEG { "jpeg".to_owned() } else { format!("codec-{}", header.codec.0) };

    let mut result = fields! { "width": header.width, "height": header.height, "codec": codec, "bytes": payload.len() };
    match captures.and_then(|captures| saved::save(&captures, stem, extension, payload)) {
        Ok(path) => result.extend(fields! { "saved_to": path.to_string_lossy() }),
        Err(error) => result.extend(fields! { "not_saved": error.to_string() }),
    }
    match &picture {
        Ok(picture) if picture.size == frame.size() => {}
        Ok(picture) => result.extend(fields! {
            "scaled_to": [picture.size.width, picture.size.height],
            "note": "Give taps and swipes in the pixels of the scaled picture.",
        }),
        Err(why) => result.extend(fields! { "note": format!("The frame is not shown: {why}.") }),
    }
    (result, picture.ok())
}
