//! Fitting a frame into what a model's API takes.

use std::io::Cursor;

use image::{
    DynamicImage, ImageDecoder,
    codecs::jpeg::{JpegDecoder, JpegEncoder},
};

/// In base64 this stays under the 1 MB that some clients allow a result.
const MAX_BYTES: usize = 700_000;
/// Model APIs refuse a larger image, and then every later turn of that conversation.
const MAX_SIDE: u32 = 8000;
const MAX_PIXELS: u64 = 64_000_000;

pub(super) struct Fitted {
    pub jpeg: Vec<u8>,
    /// Its width and height, if they are not the frame's.
    pub scaled_to: Option<[u32; 2]>,
}

pub(super) fn fit(jpeg: Vec<u8>) -> Result<Fitted, String> {
    let broken = |_| "it is not a valid JPEG".to_owned();
    let decoder = JpegDecoder::new(Cursor::new(&jpeg)).map_err(broken)?;
    let (width, height) = decoder.dimensions();
    let side = width.max(height);
    if jpeg.len() <= MAX_BYTES && side <= MAX_SIDE {
        return Ok(Fitted { jpeg, scaled_to: None });
    }
    if u64::from(width) * u64::from(height) > MAX_PIXELS {
        return Err("it has over 64 million pixels; ask for a smaller `max_width`".into());
    }
    let frame = DynamicImage::from_decoder(decoder).map_err(broken)?;
    let mut side = side.min(2000);
    loop {
        let (small, mut jpeg) = (frame.thumbnail(side, side).into_rgb8(), Vec::new());
        JpegEncoder::new_with_quality(&mut jpeg, 80).encode_image(&small).map_err(broken)?;
        if jpeg.len() <= MAX_BYTES {
            return Ok(Fitted { jpeg, scaled_to: Some(small.dimensions().into()) });
        }
        // Size goes with area.
        side = (f64::from(side) * 0.95 * (MAX_BYTES as f64 / jpeg.len() as f64).sqrt()) as u32;
    }
}
