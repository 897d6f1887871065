//! Aiming a touch. The owner gives it in the pixels of its last picture, and the device takes those of its own frames.

use std::sync::Arc;

use bmahs_device::Context;
use bmahs_protocol::{Call, Code, Failure, Fields, Operation, common, rescale};
use serde_json::Value;

use super::{PixelSize, Screens, seen::SeenMark};
use crate::{
    lease::Lease,
    session::{AimedTouch, Intent},
};

/// The proportions of two frames may differ by this fraction through rounding alone.
const SHAPE_TOLERANCE: f64 = 0.03;

impl Screens<'_> {
    /// Moves a touch from the pixels of the last picture to those of the current frame, starting a stream if need be.
    pub(crate) async fn aim(
        &self,
        lease: &Arc<Lease>,
        operation: &Operation,
        call: &Call,
        intent: Intent,
        context: &Context,
    ) -> Result<AimedTouch, Failure> {
        let mut screen = self.table.lock(lease, context).await?;
        let last_picture = screen.last_picture;
        if last_picture.is_none() && SeenMark::of(self.session, &lease.device.id).is_some_and(|mark| mark.is_set()) {
            let message =
                "The gateway no longer knows your last screenshot, so the screen was not touched. Take another.";
            return Err(Failure::new(Code::BadState, message));
        }
        // A stream ends with its lease, although its closing may not have reached us yet.
        let latest = if lease.is_held() { screen.latest_frame() } else { None };
        let frame = match latest {
            Some(frame) => frame,
            // Whoever gave the token may have a stream of their own, which ours would end.
            None if self.session.is_given_tokens() && lease.is_held() => {
                return Ok(AimedTouch { call: call.clone(), screen_lock: Box::new(screen) });
            }
            None => {
                let max_width = last_picture.and_then(|picture| picture.max_width);
                self.start_stream(lease, &mut screen, max_width, intent, context).await?
            }
        };
        let current = frame.size();
        let pictured = last_picture.map_or(current, |picture| picture.size);
        if has_changed_shape(pictured, current) {
            let message = "The screen has turned or changed shape since your last screenshot, so it was not touched. \
                Take another.";
            return Err(Failure::new(Code::BadState, message));
        }
        let args = rescale_points(call.args(), pictured, current)?;
        Ok(AimedTouch { call: operation.bind(&args)?, screen_lock: Box::new(screen) })
    }
}

fn has_changed_shape(before: PixelSize, now: PixelSize) -> bool {
    let stretch = f64::from(now.width) * f64::from(before.height) / (f64::from(now.height) * f64::from(before.width));
    (stretch - 1.0).abs() > SHAPE_TOLERANCE
}

/// Returns `args` with each coordinate moved from a picture of the size `from` to one of the size `to`.
fn rescale_points(args: &Fields, from: PixelSize, to: PixelSize) -> Result<Fields, Failure> {
    let mut args = args.clone();
    for [x, y] in common::POINTS {
        for (name, from_length, to_length) in [(x, from.width, to.width), (y, from.height, to.height)] {
            let Some(coordinate) = args.get_mut(name) else { continue };
            let Some(moved) = as_pixel(coordinate).and_then(|pixel| rescale(pixel, from_length, to_length)) else {
                let message = format!("`{name}` is outside the picture of {} by {} pixels.", from.width, from.height);
                return Err(Failure::bad_arg(message));
            };
            *coordinate = moved.into();
        }
    }
    Ok(args)
}

fn as_pixel(coordinate: &Value) -> Option<u64> {
    let number = match coordinate {
        // Old devices do not declare types, so a number may come as text.
        Value::String(text) => text.parse().ok()?,
        other => other.as_f64()?,
    };
    if number >= 0.0 { Some(number as u64) } else { None }
}
