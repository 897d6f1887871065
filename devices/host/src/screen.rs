//! Serving a device's screen as a stream of JPEG frames, and taking touches in those frames' pixels.

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use bmahs_protocol::{Arg, Call, Code, Codec, Failure, Fields, FrameHeader, Operation, Token, common, fields, rescale};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::{MissedTickBehavior, interval},
};
use tokio_util::task::AbortOnDropHandle;

use crate::{Device, Frame, port};

const DEFAULT_FPS: u32 = 5;
const MIN_WIDTH: u16 = 64;

/// A running stream. Dropping it ends the stream.
pub(crate) struct ScreenStream {
    /// The width and the height of the latest frame.
    size: Arc<Mutex<(u16, u16)>>,
    _serving: AbortOnDropHandle<()>,
}

/// Returns the methods that a screen of this width needs.
pub(crate) fn operations(width: u16) -> [Operation; 2] {
    let max_width = Arg::int("max_width", "The widest frame wanted.").range(MIN_WIDTH.min(width)..=width).unit("px");
    [
        Operation::new(common::UI_START, "Starts a stream of the screen, in place of any earlier one.")
            .arg(Arg::string("codec", "How frames are encoded.").choices(["jpeg"]).defaults_to("jpeg"))
            .arg(Arg::int("fps", "Frames a second.").range(1..=15).defaults_to(DEFAULT_FPS))
            .arg(max_width.defaults_to(width))
            .result("Where the stream is, and the size of its frames.")
            .returns(Arg::string("ui", "The stream's address."))
            .returns(Arg::int("width", "The width of a frame."))
            .returns(Arg::int("height", "The height of a frame.")),
        Operation::new(common::UI_STOP, "Ends the stream of the screen.").result("The stream has ended."),
    ]
}

impl ScreenStream {
    /// Opens a port for the holder of `token`.
    pub fn start(
        device: Arc<dyn Device>,
        token: Token,
        call: &Call,
        at: SocketAddr,
    ) -> Result<(Fields, Self), Failure> {
        let fps = call.optional("fps")?.unwrap_or(DEFAULT_FPS);
        let max_width = call.optional("max_width")?.unwrap_or(u16::MAX);
        let first = device.frame(max_width).ok_or_else(|| Failure::new(Code::Busy, "The screen shows nothing now."))?;
        let (address, listener) = port::open(at)?;
        let result = fields! {
            "ui": address.to_string(), "width": first.width, "height": first.height, "codec": "jpeg", "fps": fps
        };
        let size = Arc::new(Mutex::new((first.width, first.height)));
        let latest_size = size.clone();
        let serving = async move {
            while let Some(viewer) = port::accept_with_token(&listener, &token).await {
                let _ = send_frames(viewer, &*device, max_width, fps, &latest_size).await;
            }
        };
        Ok((result, Self { size, _serving: AbortOnDropHandle::new(tokio::spawn(serving)) }))
    }

    /// Returns the arguments of a touch, converted from the current frame's pixels to those of the whole screen.
    pub fn rescale_touch(&self, call: &Call, (screen_width, screen_height): (u16, u16)) -> Result<Fields, Failure> {
        let (frame_width, frame_height) = *self.size.lock();
        let mut args = call.args().clone();
        for [x, y] in common::POINTS {
            for (name, from, to) in [(x, frame_width, screen_width), (y, frame_height, screen_height)] {
                let Some(at) = call.optional(name)? else { continue };
                let Some(rescaled) = rescale(at, from.into(), to.into()) else {
                    let message = format!("The point is outside the frame of {frame_width} by {frame_height}.");
                    return Err(Failure::bad_arg(message));
                };
                args[name] = rescaled.into();
            }
        }
        Ok(args)
    }
}

async fn send_frames(
    mut viewer: TcpStream,
    device: &dyn Device,
    max_width: u16,
    fps: u32,
    size: &Mutex<(u16, u16)>,
) -> io::Result<()> {
    port::tune(&viewer)?;
    let mut ticks = interval(Duration::from_secs(1) / fps);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            _ = ticks.tick() => {}
            // A viewer sends nothing after the handshake, so this means that it has left.
            _ = viewer.read_u8() => return Ok(()),
        }
        let Some(Frame { width, height, jpeg }) = device.frame(max_width) else { continue };
        *size.lock() = (width, height);
        let header = FrameHeader { length: jpeg.len() as u32, width, height, codec: Codec::JPEG, key_frame: true };
        viewer.write_all(&[&header.to_bytes()[..], &jpeg].concat()).await?;
    }
}
