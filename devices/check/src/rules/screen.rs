//! The stream of the screen.

use std::{io::Cursor, net::SocketAddr};

use bmahs_protocol::{
    Arg, Codec, Fields, FrameHeader, Kind,
    common::{UI_START, UI_STOP},
};
use image::{ImageFormat, ImageReader};
use serde_json::Value;
use tokio::{io::AsyncReadExt, net::TcpStream, time::timeout};

use super::{methods::minimal_arguments, privacy, status};
use crate::{
    exchange::{Exchange, MADE_UP_TOKEN, RawRequest},
    json::{
        JsonType::{Text, Unsigned},
        ReadFields, all_strings,
    },
    monitor::StreamMonitor,
    point::{CheckResult, NotPassed, Point, TranscriptLine, ensure, points},
    probe::Probe,
};

points! {
    21 Must SCREEN_DECLARED "With a screen, be exclusive, put `ui` in `capabilities`, and list `ui.start`, `ui.stop` \
        and any `tap` or `swipe` that is there."
    21 Should SCREEN_EXTRAS "Put `width` and `height` in the hello, and `local-ui-stream` in `allow`."
    21 Must STARTS "Answer `ui.start` with the address `ui`, and `width`, `height`, `codec` and `fps`."
    21 Must HANDSHAKE "Read a length byte and a token from each viewer; answer the holder's with a zero byte."
    21 Must WRONG_TOKEN "Refuse a viewer with any other token."
    21 Must FRAMES "Send frames of a 10-byte header and a JPEG picture, with no flag but the lowest bit."
    21 Must TRUE_SIZE "Give a picture's real size in its header and in the result of `ui.start`."
    21 Must NO_PICTURE_IN_JSON "Send pictures only on the stream, never in a result."
    21 Must ONE_STREAM "On a second `ui.start`, end the first stream or answer `busy`."
    21 Must ENDS_ON_STOP "Close the stream on `ui.stop`."
    21 Must ENDS_ON_RELEASE "Close the stream on `release`."
    21 Must ENDS_ON_EXPIRY "Close the stream when the lease runs out."
}

const NO_SCREEN: &str = "The device has no screen.";
/// A longer string in a result is taken for a picture.
const MAX_METADATA_LEN: usize = 2000;
/// A JPEG or PNG picture in base64, or one in a data URL, begins with one of these.
const PICTURE_PREFIXES: [&str; 3] = ["/9j/", "iVBOR", "data:image"];

struct RawFrame {
    header_bytes: [u8; FrameHeader::LEN],
    header: FrameHeader,
    picture: Vec<u8>,
}

pub async fn examine(probe: &Probe) {
    let hello = &probe.raw_hello.fields;
    let transcript = &probe.raw_hello.transcript;
    if let Err(why) = has_screen(probe) {
        return probe.skip(POINTS, why);
    }
    probe.judge(SCREEN_DECLARED, transcript, || {
        ensure!(probe.hello.is_exclusive(), "It has a screen, but is last-wins.");
        ensure!(hello.lists("capabilities", "ui"), "`capabilities` lacks `ui`.");
        let touch = ["tap", "swipe"].into_iter().filter(|tag| hello.lists("capabilities", tag));
        for action in touch.chain([UI_START, UI_STOP]) {
            ensure!(probe.lists(action), "`{action}` is not listed.");
        }
        Ok(())
    });
    probe.judge(SCREEN_EXTRAS, transcript, || {
        ensure!(hello.at("security").lists("allow", "local-ui-stream"), "`allow` lacks `local-ui-stream`.");
        hello.expect("the hello", &[("width", Unsigned), ("height", Unsigned)])
    });
    let mut stream_points = [POINTS, &[privacy::STREAM_ADDRESSES]].concat();
    stream_points.retain(|point| ![SCREEN_DECLARED, SCREEN_EXTRAS, ENDS_ON_EXPIRY].contains(point));
    if let Err(why) = prepare(probe).await {
        return probe.skip(&stream_points, why);
    }
    match examine_stream(probe).await {
        Ok(()) => probe.skip_on_error(&[ONE_STREAM, ENDS_ON_STOP, ENDS_ON_RELEASE], examine_endings(probe).await),
        Err(why) => probe.skip(&stream_points, why),
    }
    probe.release_all().await;
}

/// Starts the stream of the screen, and connects to it.
pub(super) async fn open_viewer(probe: &Probe) -> CheckResult<StreamMonitor> {
    prepare(probe).await?;
    let started = start_stream(probe).await?;
    let address = probe.stream_address(started.result_or_skip()?, "ui")?;
    let viewer = StreamMonitor::new(handshake(probe, address).await?);
    ensure!(viewer.stays_open().await, "The stream closed by itself.");
    Ok(viewer)
}

pub(super) async fn expect_end(probe: &Probe, point: &'static Point, viewer: &StreamMonitor, cause: &str) {
    let has_closed = viewer.closes_within(probe.plan.timeout).await;
    probe.judge(point, &[], || {
        ensure!(has_closed, "The stream stayed open after {cause}.");
        Ok(())
    });
}

pub(super) fn has_screen(probe: &Probe) -> CheckResult {
    let has_screen = probe.raw_hello.fields.lists("capabilities", "ui") || probe.lists(UI_START);
    if has_screen { Ok(()) } else { Err(NotPassed::not_applicable(NO_SCREEN)) }
}

/// Makes sure that the check may start the stream of the screen, and holds the device.
async fn prepare(probe: &Probe) -> CheckResult {
    has_screen(probe)?;
    if !probe.plan.may_view {
        return Err(NotPassed::untested("Needs --allow-screen."));
    }
    ensure!(probe.hello.is_exclusive(), "A last-wins device has no token for the handshake.");
    probe.ensure_held(probe.hello.security.confirmation(UI_START).unwrap_or_default()).await
}

async fn start_stream(probe: &Probe) -> CheckResult<Exchange> {
    let operation = probe.hello.operation(UI_START).ok_or_else(|| NotPassed::fault("`ui.start` is not listed."))?;
    let mut args = Fields::new();
    if let Some(codec) = operation.args.iter().find(|arg| arg.name == "codec")
        && let Some(jpeg) = jpeg_value(codec)
    {
        args.insert("codec".into(), jpeg);
    }
    let args = minimal_arguments(operation, args)?;
    Ok(probe.send_as_holder(RawRequest { args, ..RawRequest::new(UI_START) }).await)
}

async fn stop_stream(probe: &Probe) {
    probe.send_as_holder(RawRequest::new(UI_STOP)).await;
}

/// Returns the value of the argument `codec` that asks for JPEG, if its declaration shows one.
fn jpeg_value(codec: &Arg) -> Option<Value> {
    if codec.kind == Kind::Int {
        return Some(Codec::JPEG.0.into());
    }
    codec.choices.iter().find(|choice| choice.as_str().is_some_and(|name| name.contains("jp"))).cloned()
}

async fn examine_stream(probe: &Probe) -> CheckResult {
    let started = start_stream(probe).await?;
    // A device may have good reasons for these refusals, so they are no fault.
    if started.is_refused_as(&["busy", "denied", "offline"]) {
        started.result_or_skip()?;
    }
    probe.judge(STARTS, &started.transcript, || {
        let result = started.result()?;
        result.expect("`ui.start`", &[("ui", Text), ("width", Unsigned), ("height", Unsigned)])?;
        ensure!(result.has("codec") && result.at("fps").is_number(), "In `ui.start`, `codec` or `fps` is missing.");
        probe.stream_address(result, "ui").map(drop)
    });
    judge_no_picture(probe, &started);
    let address = probe.stream_address(started.result_or_skip()?, "ui")?;
    let accepted = handshake(probe, address).await;
    probe.judge(HANDSHAKE, &started.transcript, || accepted.as_ref().map(drop).map_err(NotPassed::clone));
    let mut stream = accepted?;
    let frame = timeout(probe.plan.timeout, read_frame(&mut stream)).await;
    judge_frame(probe, &started, frame.unwrap_or_else(|_| Err(NotPassed::fault("No whole frame came."))));

    let _viewer = StreamMonitor::new(stream);
    status::expect_holder(probe, Some(&probe.agent)).await;
    privacy::pass_unless_leaked(probe, privacy::STREAM_ADDRESSES);
    if let Some(screenshot) = probe.hello.operation("screenshot")
        && let Ok(args) = minimal_arguments(screenshot, Fields::new())
    {
        let taken = probe.send_as_holder(RawRequest { args, ..RawRequest::new("screenshot") }).await;
        judge_no_picture(probe, &taken);
    }
    stop_stream(probe).await;

    probe.skip_on_error(&[WRONG_TOKEN], examine_wrong_token(probe).await);
    stop_stream(probe).await;
    Ok(())
}

/// Starts a stream of its own, because a device that serves one viewer would otherwise refuse for the wrong reason.
async fn examine_wrong_token(probe: &Probe) -> CheckResult {
    let started = start_stream(probe).await?;
    let address = probe.stream_address(started.result_or_skip()?, "ui")?;
    let stream = probe.dial_stream(address, Some(MADE_UP_TOKEN)).await;
    let mut stream = stream.ok_or_else(|| NotPassed::untested("The stream's port could not be reached."))?;
    match timeout(probe.plan.timeout, stream.read_u8()).await {
        Ok(Ok(FrameHeader::ACCEPTED)) => probe.fault(WRONG_TOKEN, &[], "A made-up token was accepted."),
        Ok(_) => probe.pass(WRONG_TOKEN, &[]),
        Err(_) => probe.fault(WRONG_TOKEN, &[], "A made-up token was neither refused nor hung up on."),
    }
    Ok(())
}

async fn examine_endings(probe: &Probe) -> CheckResult {
    let first = open_viewer(probe).await?;
    let second = start_stream(probe).await?;
    if second.code().is_some() {
        probe.judge(ONE_STREAM, &second.transcript, || second.expect_refusal("A second `ui.start`", &["busy"]));
    } else {
        // The device may keep the first stream until its successor has a viewer.
        let address = probe.stream_address(second.result_or_skip()?, "ui")?;
        let _successor = handshake(probe, address).await.map(StreamMonitor::new);
        expect_end(probe, ONE_STREAM, &first, "a second `ui.start`").await;
    }
    stop_stream(probe).await;

    let viewer = open_viewer(probe).await?;
    stop_stream(probe).await;
    expect_end(probe, ENDS_ON_STOP, &viewer, "`ui.stop`").await;
    drop(viewer);

    let viewer = open_viewer(probe).await?;
    probe.release_all().await;
    expect_end(probe, ENDS_ON_RELEASE, &viewer, "`release`").await;
    Ok(())
}

/// Connects with the holder's token, and reads the byte that accepts it. Media streams of 1.0 begin in the same way.
pub(super) async fn handshake(probe: &Probe, address: SocketAddr) -> CheckResult<TcpStream> {
    let stream = probe.dial_stream(address, probe.token().as_deref()).await;
    let mut stream = stream.ok_or_else(|| NotPassed::fault("Nothing accepts connections at the stream's address."))?;
    match timeout(probe.plan.timeout, stream.read_u8()).await {
        Ok(Ok(FrameHeader::ACCEPTED)) => Ok(stream),
        Ok(Ok(byte)) => Err(NotPassed::Fault(format!("The holder's token was answered with the byte {byte}."))),
        _ => Err(NotPassed::fault("The holder's token got no answer.")),
    }
}

async fn read_frame(stream: &mut TcpStream) -> CheckResult<RawFrame> {
    let cut_short = |_| NotPassed::fault("The stream closed before a whole frame.");
    let mut header_bytes = [0; FrameHeader::LEN];
    stream.read_exact(&mut header_bytes).await.map_err(cut_short)?;
    let header =
        FrameHeader::parse(header_bytes).map_err(|why| NotPassed::Fault(format!("The header is wrong: {why}.")))?;
    let mut picture = vec![0; header.length as usize];
    stream.read_exact(&mut picture).await.map_err(cut_short)?;
    Ok(RawFrame { header_bytes, header, picture })
}

fn judge_frame(probe: &Probe, started: &Exchange, frame: CheckResult<RawFrame>) {
    let mut transcript = started.transcript.clone();
    if let Ok(frame) = &frame {
        let note = format!("frame header {}, then {} bytes", hex::encode(frame.header_bytes), frame.picture.len());
        transcript.push(TranscriptLine::received(&note));
    }
    let size = match &frame {
        Ok(frame) => picture_size(started, frame),
        Err(why) => Err(why.clone()),
    };
    probe.judge(FRAMES, &transcript, || size.clone().map(drop));
    probe.judge(TRUE_SIZE, &transcript, || {
        let (width, height) = size.map_err(NotPassed::into_skip)?;
        let header = frame?.header;
        let result = started.result_or_skip()?;
        let fits_header = width == u32::from(header.width) && height == u32::from(header.height);
        ensure!(fits_header, "A picture of {width}x{height} has a header of {}x{}.", header.width, header.height);
        let said_width = result.at("width");
        let said_height = result.at("height");
        let fits_result = said_width == width && said_height == height;
        ensure!(fits_result, "`ui.start` said {said_width}x{said_height}, but the first picture is {width}x{height}.");
        Ok(())
    });
}

/// Decodes a frame, and returns the real width and height of its picture.
fn picture_size(started: &Exchange, frame: &RawFrame) -> CheckResult<(u32, u32)> {
    let flags = frame.header_bytes[9];
    ensure!(flags <= 1, "The flags are {flags:#04x}.");
    let codec = frame.header.codec;
    if codec == Codec::H264 && started.result_or_skip()?.at("codec") != "jpeg" {
        return Err(NotPassed::untested("It chose H.264, which is not decoded, and declares no way to ask for JPEG."));
    }
    ensure!(codec == Codec::JPEG, "The codec is {}, not 1.", codec.0);
    let decoded = ImageReader::with_format(Cursor::new(&frame.picture), ImageFormat::Jpeg).decode();
    let decoded = decoded.map_err(|_| NotPassed::fault("The first frame is not a JPEG picture."))?;
    Ok((decoded.width(), decoded.height()))
}

fn judge_no_picture(probe: &Probe, exchange: &Exchange) {
    let Ok(result) = exchange.result() else { return };
    probe.judge(NO_PICTURE_IN_JSON, &exchange.transcript, || {
        for (key, text) in all_strings(result) {
            let is_picture =
                text.len() > MAX_METADATA_LEN || PICTURE_PREFIXES.iter().any(|prefix| text.starts_with(prefix));
            ensure!(!is_picture, "`{key}` in the result of {} holds a picture.", exchange.name());
        }
        Ok(())
    });
}
