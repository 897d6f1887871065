//! Fitting a frame into what a model's API takes.

use std::io::Cursor;

use image::{
    DynamicImage, ImageDecoder,
    codecs::jpeg::{JpegDecoder, JpegEncoder},
};

use super::PixelSize;

/// In base64 this stays under the 1 MB that some clients allow a result.
const MAX_BYTES: usize = 700_000;
/// Model APIs shrink a larger image without saying so, and then no tap would land where the model meant it.
const MAX_SIDE: f64 = 1568.0;
const MAX_AREA: f64 = 1_150_000.0;
const MAX_DECODED_PIXELS: f64 = 64_000_000.0;
const JPEG_QUALITY: u8 = 80;

/// A JPEG that a model can be shown.
pub struct Picture {
    pub jpeg: Vec<u8>,
    pub(super) size: PixelSize,
}

/// Returns the frame as it is if it fits, and otherwise scaled down. The error says why it cannot be shown.
pub(super) fn fit(jpeg: &[u8], max_width: Option<u64>) -> Result<Picture, &'static str> {
    let invalid = |_| "it is not a valid JPEG";
    let decoder = JpegDecoder::new(Cursor::new(jpeg)).map_err(invalid)?;
    let (width, height) = decoder.dimensions();
    let area = f64::from(width) * f64::from(height);
    let mut scale = f64::min(1.0, MAX_SIDE / f64::from(width.max(height)));
    scale = scale.min((MAX_AREA / area).sqrt());
    if let Some(max_width) = max_width {
        scale = scale.min(max_width as f64 / f64::from(width));
    }
    if scale == 1.0 && jpeg.len() <= MAX_BYTES {
        return Ok(Picture { jpeg: jpeg.into(), size: PixelSize { width, height } });
    }
    if area > MAX_DECODED_PIXELS {
        return Err("it has over 64 million pixels; ask for a smaller `max_width`");
    }

    let frame = DynamicImage::from_decoder(decoder).map_err(invalid)?;
    loop {
        let size = PixelSize { width: scale_side(width, scale), height: scale_side(height, scale) };
        let scaled = frame.thumbnail_exact(size.width, size.height).into_rgb8();
        let mut jpeg = Vec::new();
        JpegEncoder::new_with_quality(&mut jpeg, JPEG_QUALITY).encode_image(&scaled).map_err(invalid)?;
        if jpeg.len() <= MAX_BYTES {
            return Ok(Picture { jpeg, size });
        }
        // The number of bytes goes with the area.
        scale *= 0.95 * (MAX_BYTES as f64 / jpeg.len() as f64).sqrt();
    }
}

fn scale_side(pixels: u32, scale: f64) -> u32 {
    let scaled = (f64::from(pixels) * scale).round() as u32;
    scaled.max(1)
}
