//! SwitchBot's devices. The service data names the model, and most models put their state in the manufacturer data.
//! The Bot and the Curtain, which take commands, are profiles.

mod layouts;
mod models;

use std::borrow::Cow;

use super::{Advertisement, Frame};
use crate::uuid16;

pub fn find(data: &[u8]) -> Option<Frame<'_>> {
    let (_, (model, kind, decoder)) = identify(data)?;
    Some(Frame::periodic("switchbot", format!("SwitchBot {model}"), kind, data, decoder))
}

/// Does what [`find`] does for the older UUID. That is assigned to nobody, so only the first models count under it.
pub fn find_old(data: &[u8]) -> Option<Frame<'_>> {
    // These letters stand for the Remote, the Meter Plus and the Meter.
    let is_old_model = matches!((data.first()? & 0x7f) | 0x20, b'b' | b'i' | b't');
    if is_old_model && data.len() <= 6 { find(data) } else { None }
}

/// Returns the advertisement with both of its parts. They come in separate packets, and some systems report them
/// separately. So this keeps the bytes that name the model, and adds them to manufacturer data that comes alone.
pub fn complete<'a>(advertisement: &'a Advertisement, model_bytes: &mut Vec<u8>) -> Cow<'a, Advertisement> {
    let mut whole = Cow::Borrowed(advertisement);
    match service_data(advertisement) {
        Some(data) => {
            // No more is kept than is needed, so that an old battery level cannot pass for a new one.
            if let Some((code, _)) = identify(data) {
                *model_bytes = code.to_vec();
            }
        }
        None if !model_bytes.is_empty() && advertisement.manufacturer_data.contains_key(&COMPANY) => {
            whole.to_mut().service_data.insert(uuid16(SERVICES[0]), model_bytes.clone());
        }
        None => {}
    }
    whole
}

/// Returns SwitchBot's service data. Newer firmware uses the first UUID, and data under the second may then linger from
/// before the update.
fn service_data(advertisement: &Advertisement) -> Option<&[u8]> {
    SERVICES.iter().find_map(|&short| advertisement.service_data.get(&uuid16(short))).map(Vec::as_slice)
}

const SERVICES: [u16; 2] = [0xfd3d, 0x0d00];
const COMPANY: u16 = 0x0969;

/// Returns the bytes of the service data that name the model, and that model.
fn identify(data: &[u8]) -> Option<(&[u8], models::Model)> {
    // Bit 5 changes while the device waits to be paired.
    if let Some(model) = models::by_letter((data.first()? & 0x7f) | 0x20) {
        return Some((&data[..1], model));
    }
    // Newer models have a code of four bytes, which follows the battery level unless `complete` has kept it alone.
    let code = if data.len() == 4 { data } else { data.get(3..7)? };
    let &[0 | 1, high, middle, low] = code else { return None };
    Some((code, models::by_number(u32::from_be_bytes([0, high, middle, low]))?))
}
