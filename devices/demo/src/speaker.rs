use std::io;

use bmahs_device::{
    Arg, Call, Context, Device, Endpoint, Format, Hello, Input, Operation, Outcome, Stream, async_trait, fields,
};
use crc::{CRC_32_ISO_HDLC, Crc};
use parking_lot::Mutex;
use tokio::io::AsyncReadExt;

static CRC: Crc<u32> = Crc::<u32>::new(&CRC_32_ISO_HDLC);

/// A sink of audio. It makes no sound, but keeps the length and checksum of its latest stream.
#[derive(Default)]
pub struct Speaker(Mutex<Played>);

#[derive(Clone, Copy, Default)]
struct Played {
    bytes: u64,
    crc32: u32,
}

#[async_trait]
impl Device for Speaker {
    fn hello(&self) -> Hello {
        let sound = Endpoint::input("sound", "audio", "What the speaker plays. A new stream replaces the last.")
            .format(Format::pcm(crate::microphone::RATE, 1))
            .format(Format::pcm(44_100, 2))
            .format(Format::pcm(48_000, 2));
        Hello::new("demo-speaker", "speaker", "Kitchen speaker", "Plays a stream of sound.")
            .model("Demo A1")
            .endpoint(sound)
            .operations([Operation::new("status", "Says what the latest stream has brought.")
                .result("The length and checksum of the latest stream so far.")
                .returns(Arg::int("bytes", "How much has been played."))
                .returns(Arg::int("crc32", "The CRC-32 of those bytes."))
                .read_only()])
    }

    async fn call(&self, _: Call, _: Context) -> Outcome {
        let Played { bytes, crc32 } = *self.0.lock();
        Ok(fields! { "bytes": bytes, "crc32": crc32 })
    }

    async fn consume(&self, _: Stream, input: &mut Input<'_>) -> io::Result<()> {
        let mut buffer = vec![0; 16 << 10];
        let mut digest = CRC.digest();
        let mut bytes = 0;
        loop {
            *self.0.lock() = Played { bytes, crc32: digest.clone().finalize() };
            let read = input.read(&mut buffer).await?;
            if read == 0 {
                return Ok(());
            }
            digest.update(&buffer[..read]);
            bytes += read as u64;
        }
    }
}
