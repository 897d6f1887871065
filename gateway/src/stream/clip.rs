//! Recording a bounded part of a stream into the capture folder.

use std::{
    io::{self, Cursor},
    path::{Path, PathBuf},
    time::Duration,
};

use bmahs_device::Context;
use bmahs_protocol::{Direction, Failure, Format, Outcome, Pcm, fields};
use serde_json::Value;
use tokio::time::{Instant, sleep};

use super::{EndpointName, Streams, end::stream_failed, failure_at, fanout::FanoutReader};
use crate::{failures, names, state};

/// Clients give up on a call after a minute, and opening the source takes some of that.
pub const MAX_CLIP_SECONDS: u32 = 45;
const MAX_BYTES: usize = 32 << 20;
/// Uncompressed audio is measured by its samples, which may be this late.
const MAX_AUDIO_DELAY: Duration = Duration::from_secs(2);
/// Each message of a framed stream begins with its length, in this many bytes.
const LENGTH_BYTES: usize = 4;

/// What came from the source.
struct Collected {
    bytes: Vec<u8>,
    /// This says why the bytes stop early, if they do.
    cut_short: Option<&'static str>,
}

/// A recording in the form of its file.
struct Clip {
    file: Vec<u8>,
    extension: &'static str,
    /// This is set where the bytes themselves tell how long they play.
    seconds: Option<f64>,
}

impl Streams<'_> {
    /// Saves what a source sends for `length`.
    pub async fn record(
        &self,
        from: &EndpointName,
        media: Option<&str>,
        length: Duration,
        context: &Context,
    ) -> Outcome {
        let end = self.find_end(from, Direction::Output, context).await?;
        let device = end.device().clone();
        let wanted = end.endpoint.agree(&[], media).map_err(|failure| failure_at(&device, failure))?;
        let dir = self.session.config().captures().map_err(cannot_save)?;
        state::create_dir(&dir).map_err(cannot_save)?;

        let opening = self.table.lock_opening(context).await?;
        self.table.drop_ended_joins().await;
        self.table.check_source_capacity(&end)?;
        let context = &self.approve(&end, &[], &wanted, false, context).await?;
        let (source, mut readers) = self.read_source(end, &wanted, 1, context).await?;
        drop(opening);

        context.progress.report("Recording.");
        let format = source.fanout.format.clone();
        let began = Instant::now();
        let Collected { bytes, cut_short } = collect(readers.remove(0), &format, length, context).await;
        let elapsed = began.elapsed();
        source.wait_if_closing().await;

        let mut result = fields! { "from": device.id, "format": Value::from(format.clone()) };
        let stem = names::capture_stem(&device.id);
        let saving = tokio::task::spawn_blocking(move || save(bytes, &format, length, &dir, &stem));
        let saved = saving.await.map_err(|error| cannot_save(error.into()))?;
        let Some((path, clip)) = saved.map_err(cannot_save)? else {
            let why = cut_short.unwrap_or("it was silent");
            return Err(failure_at(&device, stream_failed(format!("nothing came to record ({why})"))));
        };
        device.secrets().hide(&mut result);
        let seconds = clip.seconds.unwrap_or(elapsed.as_secs_f64());
        let seconds = (seconds * 1000.0).round() / 1000.0;
        result.extend(fields! { "saved_to": path.to_string_lossy(), "bytes": clip.file.len(), "seconds": seconds });
        if let Some(why) = cut_short {
            result.insert("note".into(), format!("The clip ends early: {why}.").into());
        }
        Ok(result)
    }
}

/// Takes bytes for `length`. For plain audio that is a number of samples, and for anything else a time.
async fn collect(mut reader: FanoutReader, format: &Format, length: Duration, context: &Context) -> Collected {
    let exact_bytes = match format.as_pcm() {
        Some(pcm) if !format.is_framed() => Some(audio_bytes(pcm, length)),
        _ => None,
    };
    let time_limit = if exact_bytes.is_some() { length + MAX_AUDIO_DELAY } else { length };
    let mut bytes = Vec::new();
    let taking = async {
        while exact_bytes.is_none_or(|exact| bytes.len() < exact) {
            let chunk = match reader.next().await {
                Ok(chunk) => chunk,
                Err(reason) => return Some(reason.text()),
            };
            let room = MAX_BYTES - bytes.len();
            if room == 0 {
                return Some("it reached the limit of 32 MiB");
            }
            bytes.extend(&chunk[..chunk.len().min(room)]);
        }
        None
    };
    let cut_short = tokio::select! {
        cut_short = taking => cut_short,
        () = sleep(time_limit) => if exact_bytes.is_some() { Some("the source was slow") } else { None },
        () = context.cancel.cancelled() => Some("the call was cancelled"),
    };
    Collected { bytes, cut_short }
}

/// Makes a clip of `bytes` and saves it in `dir`. Returns `None` if they hold nothing to save.
fn save(
    bytes: Vec<u8>,
    format: &Format,
    length: Duration,
    dir: &Path,
    stem: &str,
) -> io::Result<Option<(PathBuf, Clip)>> {
    let Some(clip) = Clip::new(bytes, format, length)? else { return Ok(None) };
    let path = state::save_new(dir, stem, clip.extension, &clip.file)?;
    Ok(Some((path, clip)))
}

impl Clip {
    /// Returns `None` if the bytes hold not one whole sample or message.
    fn new(mut bytes: Vec<u8>, format: &Format, length: Duration) -> io::Result<Option<Self>> {
        if let Some(pcm) = format.as_pcm() {
            if format.is_framed() {
                bytes = whole_messages(&bytes).flatten().copied().collect();
            }
            let frames = bytes.len().min(audio_bytes(pcm, length)) / pcm.frame_bytes();
            let file = to_wav(&bytes[..frames * pcm.frame_bytes()], pcm).map_err(io::Error::other)?;
            if frames == 0 {
                return Ok(None);
            }
            let seconds = frames as f64 / f64::from(pcm.sample_rate);
            return Ok(Some(Self { file, extension: "wav", seconds: Some(seconds) }));
        }
        if format.is_framed() {
            let whole_length = whole_messages(&bytes).map(|message| LENGTH_BYTES + message.len()).sum();
            bytes.truncate(whole_length);
        }
        if bytes.is_empty() {
            return Ok(None);
        }
        Ok(Some(Self { file: bytes, extension: file_extension(format), seconds: None }))
    }
}

fn file_extension(format: &Format) -> &'static str {
    if format.is_framed() {
        return "frames";
    }
    match &*format.media().to_ascii_lowercase() {
        "audio/mpeg" => "mp3",
        "audio/aac" => "aac",
        "audio/ogg" => "ogg",
        "video/h264" => "h264",
        "video/mp2t" => "ts",
        "text/plain" => "txt",
        _ => "bin",
    }
}

/// Returns the number of bytes in `length` of audio.
fn audio_bytes(pcm: Pcm, length: Duration) -> usize {
    let frames = (length.as_secs_f64() * f64::from(pcm.sample_rate)).round() as usize;
    frames * pcm.frame_bytes()
}

/// Returns the bodies of the messages of a framed stream, less a last one that is incomplete.
fn whole_messages(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let (length, rest) = bytes.split_first_chunk::<LENGTH_BYTES>()?;
        let (message, rest) = rest.split_at_checked(u32::from_be_bytes(*length) as usize)?;
        bytes = rest;
        Some(message)
    })
}

fn to_wav(samples: &[u8], pcm: Pcm) -> hound::Result<Vec<u8>> {
    let spec = hound::WavSpec {
        channels: pcm.channels,
        sample_rate: pcm.sample_rate,
        bits_per_sample: pcm.bits,
        sample_format: hound::SampleFormat::Int,
    };
    let mut file = Cursor::new(Vec::with_capacity(samples.len() + 80));
    let mut writer = hound::WavWriter::new(&mut file, spec)?;
    for sample in samples.chunks_exact(usize::from(pcm.bits / 8)) {
        writer.write_sample(signed_value(sample, pcm))?;
    }
    writer.finalize()?;
    Ok(file.into_inner())
}

fn signed_value(sample: &[u8], pcm: Pcm) -> i32 {
    let append = |value: u32, byte: &u8| (value << 8) | u32::from(*byte);
    let value = if pcm.big_endian { sample.iter().fold(0, append) } else { sample.iter().rfold(0, append) };
    // Once the sample is at the top of the word, its first bit is the sign. For unsigned samples it is the opposite.
    let unused_bits = 32 - pcm.bits;
    let mut at_top = value << unused_bits;
    if !pcm.signed {
        at_top ^= 1 << 31;
    }
    at_top.cast_signed() >> unused_bits
}

fn cannot_save(error: io::Error) -> Failure {
    failures::own("capture", format!("The clip cannot be saved: {error}."))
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
