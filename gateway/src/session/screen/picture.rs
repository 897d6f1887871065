//! Fitting a frame into what a model's API takes.

use std::io::Cursor;

use image::{
    DynamicImage, ImageDecoder,
    codecs::jpeg::{JpegDecoder, JpegEncoder},
};

/// In base64 this stays under the 1 MB that some clients allow a result.
const MAX_BYTES: usize = 700_000;
/// Model APIs shrink a larger image without saying so, and then no tap would land where the model meant it.
const MAX_SIDE: f64 = 1568.0;
const MAX_AREA: f64 = 1_150_000.0;
const MAX_DECODED: f64 = 64_000_000.0;

/// A JPEG that a model can be shown.
pub struct Picture {
    pub jpeg: Vec<u8>,
    pub width: u32,
    pub height: u32,
}

/// The frame as it is if it fits, else scaled down.
pub(super) fn fit(jpeg: &[u8], max_width: Option<u64>) -> Result<Picture, &'static str> {
    let broken = |_| "it is not a valid JPEG";
    let decoder = JpegDecoder::new(Cursor::new(jpeg)).map_err(broken)?;
    let (width, height) = decoder.dimensions();
    let (across, down) = (f64::from(width), f64::from(height));
    let limits = [MAX_SIDE / across.max(down), (MAX_AREA / (across * down)).sqrt()];
    let mut scale = limits.into_iter().chain(max_width.map(|most| most as f64 / across)).fold(1.0, f64::min);
    if scale == 1.0 && jpeg.len() <= MAX_BYTES {
        return Ok(Picture { jpeg: jpeg.into(), width, height });
    }
    if across * down > MAX_DECODED {
        return Err("it has over 64 million pixels; ask for a smaller `max_width`");
    }
    let frame = DynamicImage::from_decoder(decoder).map_err(broken)?;
    loop {
        let [width, height] = [across, down].map(|side| ((side * scale).round() as u32).max(1));
        let (small, mut jpeg) = (frame.thumbnail_exact(width, height).into_rgb8(), Vec::new());
        JpegEncoder::new_with_quality(&mut jpeg, 80).encode_image(&small).map_err(broken)?;
        if jpeg.len() <= MAX_BYTES {
            return Ok(Picture { jpeg, width, height });
        }
        // Size goes with area.
        scale *= 0.95 * (MAX_BYTES as f64 / jpeg.len() as f64).sqrt();
    }
}
