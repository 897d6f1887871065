//! The stream of the screen.

use std::{io::Cursor, net::SocketAddr};

use bmahs_protocol::{
    Codec, Fields, FrameHeader, Kind,
    common::{UI_START, UI_STOP},
};
use image::{ImageFormat, ImageReader};
use tokio::{io::AsyncReadExt, net::TcpStream, time::timeout};

use super::{methods::least_arguments, privacy, status};
use crate::{
    answer::{Answer, Ask},
    point::{Judged, Miss, Point, Said, ensure, points},
    probe::Probe,
    shape::{Read, Shape::*, leaves},
    tap::Tap,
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
/// No metadata is longer, and no picture shorter.
const PICTURE: usize = 2000;

pub async fn examine(probe: &Probe) {
    let (hello, said) = (&probe.greeting.fields, &probe.greeting.said);
    let Some(()) = probe.given(POINTS, has_screen(probe)) else { return };
    probe.judge(SCREEN_DECLARED, said, || {
        ensure!(probe.hello.is_exclusive(), "It has a screen, but is last-wins.");
        ensure!(hello.lists("capabilities", "ui"), "`capabilities` lacks `ui`.");
        let touch = ["tap", "swipe"].into_iter().filter(|tag| hello.lists("capabilities", tag));
        for action in touch.chain([UI_START, UI_STOP]) {
            ensure!(probe.lists(action), "`{action}` is not listed.");
        }
        Ok(())
    });
    probe.judge(SCREEN_EXTRAS, said, || {
        ensure!(hello.at("security").lists("allow", "local-ui-stream"), "`allow` lacks `local-ui-stream`.");
        hello.expect("the hello", &[("width", Whole), ("height", Whole)])
    });
    let live = [&POINTS[2..POINTS.len() - 1], &[privacy::STREAM_ADDRESSES]].concat();
    let Some(()) = probe.given(&live, ready(probe).await) else { return };
    let viewed = view(probe).await;
    if probe.given(&live, viewed).is_some() {
        let ended = endings(probe).await;
        probe.given(&[ONE_STREAM, ENDS_ON_STOP, ENDS_ON_RELEASE], ended);
    }
    probe.let_go().await;
}

/// A viewer whose stream the end of the lease has to close.
pub(super) async fn watch_for_expiry(probe: &Probe) -> Option<Tap> {
    probe.given(&[ENDS_ON_EXPIRY], watch(probe).await)
}

pub(super) async fn watch(probe: &Probe) -> Judged<Tap> {
    ready(probe).await?;
    let address = probe.stream_address(start(probe).await?.granted()?, "ui")?;
    let tap = Tap::new(shake(probe, address, probe.token().as_deref()).await?);
    ensure!(tap.stays_open().await, "The stream closed by itself.");
    Ok(tap)
}

pub(super) async fn expect_end(probe: &Probe, point: &'static Point, viewer: &Tap, cause: &str) {
    let has_closed = viewer.closes(probe.plan.patience).await;
    probe.judge(point, &[], || {
        ensure!(has_closed, "The stream stayed open after {cause}.");
        Ok(())
    });
}

pub(super) fn has_screen(probe: &Probe) -> Judged {
    let has_screen = probe.greeting.fields.lists("capabilities", "ui") || probe.lists(UI_START);
    if has_screen { Ok(()) } else { Err(Miss::exempt(NO_SCREEN)) }
}

async fn ready(probe: &Probe) -> Judged {
    has_screen(probe)?;
    if !probe.plan.may_view {
        return Err(Miss::unseen("Needs --allow-screen."));
    }
    ensure!(probe.hello.is_exclusive(), "A last-wins device has no token for the handshake.");
    probe.hold(probe.hello.security.confirmation(UI_START).unwrap_or_default()).await
}

async fn start(probe: &Probe) -> Judged<Answer> {
    let operation = probe.hello.operation(UI_START).ok_or_else(|| Miss::broken("`ui.start` is not listed."))?;
    let jpeg = operation.args.iter().find(|arg| arg.name == "codec").and_then(|codec| match codec.kind {
        Kind::Int => Some(Codec::JPEG.0.into()),
        _ => codec.choices.iter().find(|choice| choice.as_str().is_some_and(|name| name.contains("jp"))).cloned(),
    });
    let args = least_arguments(operation, Fields::from_iter(jpeg.map(|jpeg| ("codec".into(), jpeg))))?;
    Ok(probe.ask(probe.as_holder(Ask { args, ..Ask::new(UI_START) })).await)
}

async fn view(probe: &Probe) -> Judged {
    let started = start(probe).await?;
    if started.code().is_some_and(|code| matches!(&*code, "busy" | "denied" | "offline")) {
        started.granted()?;
    }
    probe.judge(STARTS, &started.said, || {
        let result = started.result()?;
        result.expect("`ui.start`", &[("ui", Text), ("width", Whole), ("height", Whole)])?;
        ensure!(result.has("codec") && result.at("fps").is_number(), "In `ui.start`, `codec` or `fps` is missing.");
        probe.stream_address(result, "ui").map(drop)
    });
    no_picture(probe, &started);
    let address = probe.stream_address(started.granted()?, "ui")?;
    let shaken = shake(probe, address, probe.token().as_deref()).await;
    probe.judge(HANDSHAKE, &started.said, || shaken.as_ref().map(drop).map_err(Miss::clone));
    let mut stream = shaken?;
    let frame = timeout(probe.plan.patience, read_frame(&mut stream)).await;
    judge_frame(probe, &started, frame.unwrap_or_else(|_| Err(Miss::broken("No whole frame came."))));

    let _viewer = Tap::new(stream);
    status::expect_holder(probe, Some(&probe.agents[0])).await;
    privacy::note_shown(probe, privacy::STREAM_ADDRESSES);
    if let Some(Ok(args)) = probe.hello.operation("screenshot").map(|shot| least_arguments(shot, Fields::new())) {
        no_picture(probe, &probe.ask(probe.as_holder(Ask { args, ..Ask::new("screenshot") })).await);
    }
    probe.ask(probe.as_holder(Ask::new(UI_STOP))).await;

    // On a stream of its own, or a device that serves one viewer would refuse for the wrong reason.
    let intruding = async {
        let address = probe.stream_address(start(probe).await?.granted()?, "ui")?;
        let stream = probe.dial_stream(address, Some("0123456789abcdef")).await;
        let mut stream = stream.ok_or_else(|| Miss::unseen("The stream's port could not be reached."))?;
        Ok(timeout(probe.plan.patience, stream.read_u8()).await)
    };
    if let Some(reply) = probe.given(&[WRONG_TOKEN], intruding.await) {
        probe.judge(WRONG_TOKEN, &[], || {
            ensure!(!matches!(reply, Ok(Ok(FrameHeader::ACCEPTED))), "A made-up token was accepted.");
            ensure!(reply.is_ok(), "A made-up token was neither refused nor hung up on.");
            Ok(())
        });
    }
    probe.ask(probe.as_holder(Ask::new(UI_STOP))).await;
    Ok(())
}

async fn endings(probe: &Probe) -> Judged {
    let first = watch(probe).await?;
    let second = start(probe).await?;
    match second.code() {
        Some(_) => {
            _ = probe.judge(ONE_STREAM, &second.said, || second.expect_refusal("A second `ui.start`", &["busy"]))
        }
        None => {
            // The first may be kept until its successor has a viewer.
            let address = probe.stream_address(second.granted()?, "ui")?;
            let _successor = shake(probe, address, probe.token().as_deref()).await.map(Tap::new);
            expect_end(probe, ONE_STREAM, &first, "a second `ui.start`").await;
        }
    }
    probe.ask(probe.as_holder(Ask::new(UI_STOP))).await;

    let viewer = watch(probe).await?;
    probe.ask(probe.as_holder(Ask::new(UI_STOP))).await;
    expect_end(probe, ENDS_ON_STOP, &viewer, "`ui.stop`").await;
    drop(viewer);

    let viewer = watch(probe).await?;
    probe.let_go().await;
    expect_end(probe, ENDS_ON_RELEASE, &viewer, "`release`").await;
    Ok(())
}

/// Connects with the token, and reads the byte that accepts it. Media streams of 1.0 begin in the same way.
pub(super) async fn shake(probe: &Probe, address: SocketAddr, token: Option<&str>) -> Judged<TcpStream> {
    let stream = probe.dial_stream(address, token).await;
    let mut stream = stream.ok_or_else(|| Miss::broken("Nothing accepts connections at the stream's address."))?;
    match timeout(probe.plan.patience, stream.read_u8()).await {
        Ok(Ok(FrameHeader::ACCEPTED)) => Ok(stream),
        Ok(Ok(byte)) => Err(Miss::Broken(format!("The holder's token was answered with the byte {byte}."))),
        _ => Err(Miss::broken("The holder's token got no answer.")),
    }
}

async fn read_frame(stream: &mut TcpStream) -> Judged<([u8; FrameHeader::LEN], FrameHeader, Vec<u8>)> {
    let (mut raw, cut) = ([0; FrameHeader::LEN], |_| Miss::broken("The stream closed before a whole frame."));
    stream.read_exact(&mut raw).await.map_err(cut)?;
    let header = FrameHeader::parse(raw).map_err(|why| Miss::Broken(format!("The header is wrong: {why}.")))?;
    let mut picture = vec![0; header.length as usize];
    stream.read_exact(&mut picture).await.map_err(cut)?;
    Ok((raw, header, picture))
}

fn judge_frame(probe: &Probe, started: &Answer, frame: Judged<([u8; FrameHeader::LEN], FrameHeader, Vec<u8>)>) {
    let mut said = started.said.clone();
    let sizes = frame.and_then(|(raw, header, picture)| {
        said.push(Said::received(&format!("frame header {}, then {} bytes", hex::encode(raw), picture.len())));
        ensure!(raw[9] <= 1, "The flags are {:#04x}.", raw[9]);
        if header.codec == Codec::H264 && started.granted()?.at("codec") != "jpeg" {
            return Err(Miss::unseen("It chose H.264, which is not decoded, and declares no way to ask for JPEG."));
        }
        ensure!(header.codec == Codec::JPEG, "The codec is {}, not 1.", header.codec.0);
        let decoded = ImageReader::with_format(Cursor::new(picture), ImageFormat::Jpeg).decode();
        let decoded = decoded.map_err(|_| Miss::broken("The first frame is not a JPEG picture."))?;
        Ok((header, (decoded.width(), decoded.height())))
    });
    probe.judge(FRAMES, &said, || sizes.as_ref().map(drop).map_err(Miss::clone));
    probe.judge(TRUE_SIZE, &said, || {
        let ((header, (width, height)), result) = (sizes.map_err(Miss::excused)?, started.granted()?);
        let is_true = (width, height) == (header.width.into(), header.height.into());
        ensure!(is_true, "A picture of {width}x{height} has a header of {}x{}.", header.width, header.height);
        let (said_width, said_height) = (result.at("width"), result.at("height"));
        let is_promised = said_width == width && said_height == height;
        ensure!(is_promised, "`ui.start` said {said_width}x{said_height}, but the first picture is {width}x{height}.");
        Ok(())
    });
}

fn no_picture(probe: &Probe, answer: &Answer) {
    let Ok(result) = answer.result() else { return };
    probe.judge(NO_PICTURE_IN_JSON, &answer.said, || {
        for (key, text) in leaves(result).into_iter().filter_map(|(key, value)| Some((key, value.as_str()?))) {
            let is_picture =
                text.len() > PICTURE || ["/9j/", "iVBOR", "data:image"].iter().any(|m| text.starts_with(m));
            ensure!(!is_picture, "`{key}` in the result of {} holds a picture.", answer.name());
        }
        Ok(())
    });
}
