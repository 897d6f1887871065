//! Serving a device's screen as a stream of JPEG frames.

use std::{io, net::IpAddr, sync::Arc, time::Duration};

use bmahs_protocol::{Address, Arg, Call, Code, Codec, Failure, Fields, FrameHeader, Operation, Token, common, fields};
use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    time::{MissedTickBehavior, interval, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use crate::Device;

const DEFAULT_FPS: u32 = 5;
const MIN_WIDTH: u16 = 64;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_HANDSHAKES: usize = 16;

pub(crate) fn operations((width, _): (u16, u16)) -> [Operation; 2] {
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

/// Opens a port for the holder of `token`. Dropping the handle ends the stream.
pub(crate) fn start(
    device: Arc<dyn Device>,
    (width, _): (u16, u16),
    token: Token,
    call: &Call,
    ip: IpAddr,
) -> Result<(Fields, AbortOnDropHandle<()>), Failure> {
    let (fps, max_width) = (call.optional("fps")?.unwrap_or(DEFAULT_FPS), call.optional("max_width")?.unwrap_or(width));
    let first = device.frame(max_width).ok_or_else(|| Failure::new(Code::Busy, "The screen shows nothing now."))?;
    let listen = || {
        let listener = std::net::TcpListener::bind((ip, 0))?;
        listener.set_nonblocking(true)?;
        io::Result::Ok((Address::from(listener.local_addr()?), TcpListener::from_std(listener)?))
    };
    let (address, listener) = listen().map_err(|_| Failure::new(Code::Busy, "No port is free for the stream."))?;
    let result = fields! {
        "ui": address.to_string(), "width": first.width, "height": first.height, "codec": "jpeg", "fps": fps
    };
    let serving = async move {
        while let Some(viewer) = admit(&listener, &token).await {
            let _ = send_frames(viewer, &*device, max_width, fps).await;
        }
    };
    Ok((result, AbortOnDropHandle::new(tokio::spawn(serving))))
}

/// The next connection that shows the token. Handshakes overlap, so that a silent one keeps nobody out.
async fn admit(listener: &TcpListener, token: &Token) -> Option<TcpStream> {
    let expected = token.handshake().ok()?;
    let shake = async |mut stream: TcpStream| {
        let mut shown = vec![stream.read_u8().await.ok()?];
        shown.resize(usize::from(shown[0]) + 1, 0);
        stream.read_exact(&mut shown[1..]).await.ok()?;
        let accepted = shown == expected;
        stream.write_u8(if accepted { FrameHeader::ACCEPTED } else { 1 }).await.ok()?;
        accepted.then_some(stream)
    };
    let mut handshakes = FuturesUnordered::new();
    loop {
        tokio::select! {
            accepted = listener.accept(), if handshakes.len() < MAX_HANDSHAKES => {
                handshakes.push(timeout(HANDSHAKE_TIMEOUT, shake(accepted.ok()?.0)));
            }
            Some(shaken) = handshakes.next() => if let Ok(Some(viewer)) = shaken {
                return Some(viewer);
            },
        }
    }
}

async fn send_frames(mut viewer: TcpStream, device: &dyn Device, max_width: u16, fps: u32) -> io::Result<()> {
    viewer.set_nodelay(true)?;
    let mut ticks = interval(Duration::from_secs(1) / fps);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            _ = ticks.tick() => {}
            // A viewer sends nothing after the handshake, so this is its leaving.
            _ = viewer.read_u8() => return Ok(()),
        }
        let Some(frame) = device.frame(max_width) else { continue };
        let (length, width, height) = (frame.jpeg.len() as u32, frame.width, frame.height);
        let header = FrameHeader { length, width, height, codec: Codec::JPEG, key_frame: true };
        viewer.write_all(&[&header.to_bytes()[..], &frame.jpeg].concat()).await?;
    }
}
