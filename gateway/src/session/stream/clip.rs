//! Recording a bounded part of a stream into the capture folder.

use std::{io::Cursor, time::Duration};

use bmahs_device::Context;
use bmahs_protocol::{Direction, Format, Outcome, Pcm, fields};
use serde_json::Value;
use tokio::time::{Instant, sleep};

use super::{super::screen::capture_name, Place, Streams, end::broken, feed::Tap};
use crate::{failures, state};

/// In seconds. Clients give up on a call after a minute, and opening the source takes some of that.
pub const LONGEST_CLIP: u32 = 45;
const MAX_BYTES: usize = 32 << 20;
/// Uncompressed audio is measured by its samples, which may be this late.
const LATE: Duration = Duration::from_secs(2);

impl Streams<'_> {
    pub async fn record(&self, from: &Place, media: Option<&str>, length: Duration, context: &Context) -> Outcome {
        let unsaved = |error| failures::own("capture", format!("The clip cannot be saved: {error}."));
        let end = self.end(from, Direction::Output, context).await?;
        let peer = end.peer().clone();
        let wanted = end.endpoint.agree(&[], media).map_err(|failure| self.about(&peer, failure))?;
        let dir = self
            .session
            .gateway
            .config
            .captures()
            .and_then(|dir| state::create_dir(&dir).map(|()| dir))
            .map_err(unsaved)?;

        let opening = self.table.turn(context).await?;
        self.table.verify().await;
        self.table.spare(&end)?;
        let context = &self.approve_stream(&end, &[], &wanted, false, context).await?;
        let (source, mut taps) = self.tap(end, &wanted, 1, context).await?;
        drop(opening);
        context.progress.report("Recording.");
        let (format, began) = (source.feed.format.clone(), Instant::now());
        let (bytes, cut) = collect(taps.remove(0), &format, length, context).await;
        let elapsed = began.elapsed();
        source.settled().await;

        let (mut result, stem) =
            (fields! { "from": peer.id, "format": Value::from(format.clone()) }, capture_name(&peer));
        let saving = tokio::task::spawn_blocking(move || {
            let Some(Clip { file, extension, seconds }) = Clip::new(bytes, &format, length)? else { return Ok(None) };
            state::save_new(&dir, &stem, extension, &file).map(|path| Some((path, file.len(), seconds)))
        });
        let saved = saving.await.unwrap_or_else(|error| Err(error.into())).map_err(unsaved)?;
        let nothing =
            || self.about(&peer, broken(format!("nothing came to record ({})", cut.unwrap_or("it was silent"))));
        let (path, size, seconds) = saved.ok_or_else(nothing)?;
        peer.secrets().hide(&mut result);
        let seconds = (seconds.unwrap_or(elapsed.as_secs_f64()) * 1000.0).round() / 1000.0;
        result.extend(fields! { "saved_to": path.to_string_lossy(), "bytes": size, "seconds": seconds });
        result.extend(cut.map(|why| ("note".to_owned(), format!("The clip ends early: {why}.").into())));
        Ok(result)
    }
}

/// The bytes, and why they stop early if they do.
async fn collect(
    mut tap: Tap,
    format: &Format,
    length: Duration,
    context: &Context,
) -> (Vec<u8>, Option<&'static str>) {
    let exact = format.as_pcm().filter(|_| !format.is_framed()).map(|pcm| bytes_in(pcm, length));
    let mut bytes = Vec::new();
    let taking = async {
        while exact.is_none_or(|exact| bytes.len() < exact) {
            match tap.next().await {
                Ok(chunk) if bytes.len() < MAX_BYTES => {
                    bytes.extend(&chunk[..chunk.len().min(MAX_BYTES - bytes.len())])
                }
                Ok(_) => return Some("it reached the limit of 32 MiB"),
                Err(reason) => return Some(reason),
            }
        }
        None
    };
    let cut = tokio::select! {
        cut = taking => cut,
        () = sleep(if exact.is_some() { length + LATE } else { length }) => exact.map(|_| "the source was slow"),
        () = context.cancel.cancelled() => Some("the call was cancelled"),
    };
    (bytes, cut)
}

struct Clip {
    file: Vec<u8>,
    extension: &'static str,
    /// Where the bytes themselves tell.
    seconds: Option<f64>,
}

impl Clip {
    /// `None` if the bytes hold not one whole sample or message.
    fn new(mut bytes: Vec<u8>, format: &Format, length: Duration) -> std::io::Result<Option<Self>> {
        if let Some(pcm) = format.as_pcm() {
            if format.is_framed() {
                bytes = messages(&bytes).flatten().copied().collect();
            }
            let frames = bytes.len().min(bytes_in(pcm, length)) / pcm.frame_bytes();
            let file = wav(&bytes[..frames * pcm.frame_bytes()], pcm).map_err(std::io::Error::other)?;
            let seconds = Some(frames as f64 / f64::from(pcm.sample_rate));
            return Ok((frames > 0).then_some(Self { file, extension: "wav", seconds }));
        }
        if format.is_framed() {
            bytes.truncate(messages(&bytes).map(|message| 4 + message.len()).sum());
        }
        let extension = match &*format.media().to_ascii_lowercase() {
            _ if format.is_framed() => "frames",
            "audio/mpeg" => "mp3",
            "audio/aac" => "aac",
            "audio/ogg" => "ogg",
            "video/h264" => "h264",
            "video/mp2t" => "ts",
            "text/plain" => "txt",
            _ => "bin",
        };
        Ok((!bytes.is_empty()).then_some(Self { file: bytes, extension, seconds: None }))
    }
}

fn bytes_in(pcm: Pcm, length: Duration) -> usize {
    (length.as_secs_f64() * f64::from(pcm.sample_rate)).round() as usize * pcm.frame_bytes()
}

/// The whole messages of a framed stream.
fn messages(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let (length, rest) = bytes.split_first_chunk()?;
        let message;
        (message, bytes) = rest.split_at_checked(u32::from_be_bytes(*length) as usize)?;
        Some(message)
    })
}

fn wav(samples: &[u8], Pcm { sample_rate, channels, bits, signed, big_endian }: Pcm) -> hound::Result<Vec<u8>> {
    let spec = hound::WavSpec { channels, sample_rate, bits_per_sample: bits, sample_format: hound::SampleFormat::Int };
    let mut file = Cursor::new(Vec::with_capacity(samples.len() + 80));
    let mut writer = hound::WavWriter::new(&mut file, spec)?;
    for sample in samples.chunks_exact(usize::from(bits / 8)) {
        let append = |value: u32, byte: &u8| value << 8 | u32::from(*byte);
        let value = if big_endian { sample.iter().fold(0, append) } else { sample.iter().rfold(0, append) };
        // At the top of the word its first bit is the sign, or for unsigned samples the opposite.
        let top = (value << (32 - bits)) ^ if signed { 0 } else { 1 << 31 };
        writer.write_sample(top.cast_signed() >> (32 - bits))?;
    }
    writer.finalize()?;
    Ok(file.into_inner())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn samples(bytes: &[u8], format: &Format) -> Vec<i32> {
        let clip = Clip::new(bytes.into(), format, Duration::from_secs(1)).unwrap().unwrap();
        hound::WavReader::new(&clip.file[..]).unwrap().samples().map(Result::unwrap).collect()
    }

    #[test]
    fn every_layout_of_audio_becomes_the_same_wav() {
        let pcm = Format::pcm(8000, 1);
        assert_eq!(samples(&[1, 2, 0xfe, 0xff, 9], &pcm), [0x201, -2]);
        assert_eq!(samples(&[2, 1, 0xff, 0xfe], &pcm.clone().with("endian", "be")), [0x201, -2]);
        assert_eq!(samples(&[1, 0x82, 0xfe, 0x7f], &pcm.clone().with("signed", false)), [0x201, -2]);
        assert_eq!(samples(&[0x81, 0x7e], &pcm.clone().with("bits", 8).with("signed", false)), [1, -2]);
        assert_eq!(samples(&[1, 2, 3, 0xfe, 0xff, 0xff], &pcm.clone().with("bits", 24)), [0x30201, -2]);
        assert_eq!(samples(&[0, 0, 0, 2, 1, 2, 0, 0, 0, 2, 7], &pcm.with("mode", "framed")), [0x201]);
    }

    #[test]
    fn a_framed_clip_ends_with_a_whole_message() {
        let clip = |bytes: &[u8]| Clip::new(bytes.into(), &Format::framed("image/jpeg"), Duration::ZERO).unwrap();
        assert_eq!(clip(&[0, 0, 0, 1, 7, 0, 0, 0, 2, 7]).unwrap().file, [0, 0, 0, 1, 7]);
        assert!(clip(&[0xff, 0xff, 0xff, 0xff, 7]).is_none());
    }
}
