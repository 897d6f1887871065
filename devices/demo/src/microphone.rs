use std::{f64::consts::TAU, io, time::Duration};

use bmahs_device::{Call, Context, Device, Endpoint, Format, Hello, Outcome, Output, Stream, async_trait, fields};
use tokio::io::AsyncWriteExt;

pub const RATE: u32 = 16_000;
const CHUNKS_PER_SECOND: u32 = 50;
/// The frequencies of the chime's notes, in hertz. The four take one second.
const NOTES: [f64; 4] = [659.26, 523.25, 587.33, 392.0];
/// How long the virtual resident takes to allow a stream.
const CONFIRM_DELAY: Duration = Duration::from_millis(500);

/// A source of audio. Every stream carries the same chime from its start, so that a copy can be checked.
pub struct Microphone;

#[async_trait]
impl Device for Microphone {
    fn hello(&self) -> Hello {
        let sound = Endpoint::output("sound", "audio", "What the microphone hears, which is always a chime.");
        Hello::new("demo-microphone", "microphone", "Porch microphone", "Streams the sound at the front door.")
            .model("Demo M1")
            .constraint("Each stream must be allowed at the device; in this demo a virtual resident does so.")
            .endpoint(sound.format(Format::pcm(RATE, 1)).max_sessions(4))
            .confirm("stream.start")
            .confirm_timeout(10)
    }

    async fn confirm(&self, _: &Call, _: &Context) -> bool {
        tokio::time::sleep(CONFIRM_DELAY).await;
        true
    }

    /// This is never called, since the microphone has no operations of its own.
    async fn call(&self, _: Call, _: Context) -> Outcome {
        Ok(fields! {})
    }

    async fn provide(&self, _: Stream, output: &mut Output<'_>) -> io::Result<()> {
        let mut ticks = tokio::time::interval(Duration::from_secs(1) / CHUNKS_PER_SECOND);
        let mut bytes = (0..RATE).cycle().flat_map(|index| sample(index).to_le_bytes());
        loop {
            ticks.tick().await;
            let chunk: Vec<_> = bytes.by_ref().take((2 * RATE / CHUNKS_PER_SECOND) as usize).collect();
            output.write_all(&chunk).await?;
        }
    }
}

/// Returns a sample of the chime. Each note is a sine wave that fades.
fn sample(index: u32) -> i16 {
    let samples_per_note = RATE / 4;
    let frequency = NOTES[(index / samples_per_note) as usize];
    let seconds = f64::from(index % samples_per_note) / f64::from(RATE);
    let wave = (TAU * frequency * seconds).sin();
    let fade = (-12.0 * seconds).exp();
    (wave * fade * 12_000.0) as i16
}
