//! Oral-B toothbrushes, with the layout that oralb-ble has found.

use super::{Field, Frame, Input, Outcome, Packet, TOOTHBRUSH, Type::*, bit, bytes_at, lookup, word};

pub fn find(data: &[u8]) -> Option<Frame<'_>> {
    if !matches!(data.len(), 9 | 11) {
        return None;
    }
    // A brush falls silent without saying that it has stopped, so its readings must not outlast its packets.
    Some(Frame::periodic("oralb", describe(data[1]).0, TOOTHBRUSH, data, decode))
}

const SMART_MODES: &[&str] =
    &["off", "daily_clean", "sensitive", "massage", "whitening", "deep_clean", "tongue_cleaning", "turbo"];
#[rustfmt::skip]
const IO_MODES: &[&str] = &[
    "daily_clean", "sensitive", "gum_care", "whitening", "intense", "super_sensitive", "tongue_cleaning", "",
    "settings", "off", "", "smart_adapt",
];
#[rustfmt::skip]
const STATES: &[(u8, &str)] = &[
    (1, "initializing"), (2, "idle"), (3, "running"), (4, "charging"), (5, "setup"), (6, "flight_menu"),
    (8, "selection_menu"), (9, "off"), (10, "post_brushing_statistics"), (115, "sleeping"), (116, "transport"),
];
const RUNNING: u8 = 3;

/// Returns the name of a model, and its modes by their numbers.
fn describe(model: u8) -> (&'static str, &'static [&'static str]) {
    match model {
        0..=2 => ("Oral-B Triumph D36", SMART_MODES),
        32..=34 => ("Oral-B Genius D701", SMART_MODES),
        39..=41 => ("Oral-B Smart D700", SMART_MODES),
        48..=50 | 54 => ("Oral-B iO", IO_MODES),
        52 => ("Oral-B iO 4", IO_MODES),
        53 => ("Oral-B iO 5", IO_MODES),
        64..=70 => ("Oral-B Smart D21", SMART_MODES),
        80..=87 => ("Oral-B Pro D601", SMART_MODES),
        112..=114 | 117..=119 => ("Oral-B Genius X D706", SMART_MODES),
        _ => ("Oral-B toothbrush", &[]),
    }
}

fn decode(input: &Input, packet: &mut Packet) -> Outcome {
    let [_, model, _, state, _, minutes, seconds, mode, sector] = bytes_at(input.data, 0)?;
    let decoded = &mut packet.decoded;
    decoded.set("brushing", state == RUNNING, "");
    decoded.set("brushing_time", u32::from(minutes) * 60 + u32::from(seconds), "s");
    decoded.set("state", lookup(STATES, state).copied(), "");
    let (_, modes) = describe(model);
    if !modes.is_empty() {
        decoded.set("mode", word(modes, mode), "");
    }
    decoded.put_fields(&[bit("high_pressure", 4, 0x80), bit("button_pressed", 4, 0x0c)], input.data)?;
    // Seven stands for the last sector, and a brush that does not say how many it has has four.
    let sector = match (sector & 0x07, input.data.get(10).map(|count| count & 0x07)) {
        (7, None | Some(0)) => 4,
        (7, Some(count)) => count,
        (number, _) => number,
    };
    decoded.set("sector", (state == RUNNING && sector != 0).then_some(sector), "");
    if input.data.len() == 11 {
        decoded
            .put_fields(&[Field::new("sector_timer", 9, U8, ""), Field::new("sector_count", 10, U8, "")], input.data)?;
    }
    Ok(())
}
