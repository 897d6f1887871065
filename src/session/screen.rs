//! One frame of a device's screen.

use std::{fmt::Display, io, time::Duration};

use bmahs_device::{Context, unix_time};
use bmahs_protocol::{Arg, Codec, Failure, Fields, FrameHeader, Hello, Kind, Outcome, Token, common, fields};
use serde_json::{Number, Value};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::timeout,
};

use super::{Args, Intent, Report, Session};
use crate::{failures, link::Peer, names, state};

const FRAME_TIMEOUT: Duration = Duration::from_secs(10);

/// A JPEG frame, as the device sent it.
pub struct Picture {
    pub jpeg: Vec<u8>,
}

type Frame = (FrameHeader, Vec<u8>);

impl Session {
    /// Starts the stream, saves its first frame and stops it. The lease is kept, as for any control.
    pub async fn screenshot(
        &self,
        peer: &Peer,
        max_width: Option<u64>,
        context: &Context,
    ) -> (Report, Option<Picture>) {
        let (outcome, picture) = match self.capture(peer, max_width, context).await {
            Ok(frame) => self.save(peer, frame).await,
            Err(failure) => (Err(failure), None),
        };
        (self.report(peer, "screenshot", outcome, Vec::new()), picture)
    }

    async fn capture(&self, peer: &Peer, max_width: Option<u64>, context: &Context) -> Result<Frame, Failure> {
        if !self.policy.permits(&peer.id, common::UI_START) {
            return Err(failures::forbidden(common::UI_START));
        }
        let args = start_args(&*peer.hello(&context.cancel).await?, max_width)?;
        let lease = self.lease(peer);
        let _screen = context.cancel.run_until_cancelled(lease.screen.lock()).await.ok_or_else(failures::cancelled)?;
        let started =
            self.perform(peer, common::UI_START, Args::Json(&args), Intent::Any, &mut Vec::new(), context).await?;
        let frame = self.first_frame(peer, &started, lease.token(), context).await;
        // Its own context: the stream must stop even if the call was cancelled.
        let (context, none) = (self.context(Default::default()), Fields::new());
        let _ = self.perform(peer, common::UI_STOP, Args::Json(&none), Intent::Any, &mut Vec::new(), &context).await;
        frame
    }

    async fn first_frame(
        &self,
        peer: &Peer,
        started: &Fields,
        token: Option<Token>,
        context: &Context,
    ) -> Result<Frame, Failure> {
        let address = started.get("ui").and_then(Value::as_str).and_then(|uri| uri.parse().ok());
        let address = address.ok_or_else(|| no_frame("the device named no stream"))?;
        let socket = peer.stream(&address, &context.cancel).await?;
        let socket = socket.ok_or_else(|| no_frame("the stream is not on the device's own host").retryable(false))?;
        let token = token.ok_or_else(|| no_frame("the device issued no token"))?;
        let reading = async {
            let mut stream = TcpStream::connect(socket).await?;
            stream.write_all(&token.handshake().map_err(io::Error::other)?).await?;
            if stream.read_u8().await.ok() != Some(FrameHeader::ACCEPTED) {
                return Err(io::Error::other("the device refused the stream"));
            }
            let mut header = [0; FrameHeader::LEN];
            stream.read_exact(&mut header).await?;
            let header = FrameHeader::parse(header).map_err(io::Error::other)?;
            let mut payload = vec![0; header.length as usize];
            stream.read_exact(&mut payload).await?;
            Ok((header, payload))
        };
        match context
            .cancel
            .run_until_cancelled(timeout(FRAME_TIMEOUT.min(self.gateway.config.call_timeout), reading))
            .await
        {
            Some(Ok(frame)) => frame.map_err(no_frame),
            Some(Err(_)) => Err(no_frame("none came in time")),
            None => Err(no_frame("the call was cancelled")),
        }
    }

    /// A frame that cannot be saved is still shown.
    async fn save(&self, peer: &Peer, (header, payload): Frame) -> (Outcome, Option<Picture>) {
        let is_jpeg = header.codec == Codec::JPEG;
        let (codec, extension) =
            if is_jpeg { ("jpeg".to_owned(), "jpg") } else { (format!("codec-{}", header.codec.0), "h264") };
        let mut result =
            fields! { "width": header.width, "height": header.height, "codec": codec, "bytes": payload.len() };
        let (dir, stem) =
            (self.gateway.config.captures(), format!("{:.100}_{}", names::portable(&peer.id), unix_time()));
        let saving = tokio::task::spawn_blocking(move || {
            (dir.and_then(|dir| state::save_new(&dir, &stem, extension, &payload)), payload)
        });
        let (saved, payload) = saving.await.unwrap_or_else(|error| (Err(error.into()), Vec::new()));
        match saved {
            Ok(path) => result.insert("saved_to".into(), path.to_string_lossy().into()),
            Err(error) => result.insert("not_saved".into(), error.to_string().into()),
        };
        (Ok(result), is_jpeg.then_some(Picture { jpeg: payload }))
    }
}

fn no_frame(why: impl Display) -> Failure {
    failures::own("ui-stream", format!("No frame was read: {why}.")).retryable(true)
}

/// Only what `ui.start` declares, in the form that it declares.
fn start_args(hello: &Hello, max_width: Option<u64>) -> Result<Fields, Failure> {
    let start = hello.operation(common::UI_START).ok_or_else(|| Failure::bad_arg("This device has no screen."))?;
    let value = |arg: &Arg| match (&*arg.name, max_width) {
        ("codec", _) if matches!(arg.kind, Kind::Int | Kind::Number) => Some(Codec::JPEG.0.into()),
        ("codec", _) => Some("jpeg".into()),
        ("max_width", Some(width)) => {
            let bound = |bound: &Option<Number>| bound.as_ref()?.as_f64().map(|bound| bound as u64);
            Some(width.max(bound(&arg.min).unwrap_or(0)).min(bound(&arg.max).unwrap_or(u64::MAX)).into())
        }
        _ if arg.required => arg.default.clone().or_else(|| arg.example.clone()),
        _ => None,
    };
    Ok(start.args.iter().filter_map(|arg| Some((arg.name.clone(), value(arg)?))).collect())
}
