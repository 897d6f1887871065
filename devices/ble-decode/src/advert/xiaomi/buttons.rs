//! The MiBeacon objects of buttons, remotes and dials, whose meaning depends on the product.

use crate::{Decoded, advert::detail};

pub fn decode(product: u16, id: u16, value: &[u8], out: &mut Decoded) {
    match (id, value) {
        (0x1001, &[button, amount, gesture]) if product == 0x03b6 => dimmer(button, amount, gesture, out),
        (0x1001, &[way @ 0..=1, _, _]) if product == 0x04e1 => {
            out.add_event("cube", if way == 0 { "rotate_right" } else { "rotate_left" });
        }
        (0x1001, &[button, _, gesture]) => remote(product, button.into(), gesture.into(), out),
        (0x4a13, [1]) => out.add_event("button", "press"),
        // Each gesture has an id of its own.
        (0x4a0c..=0x4a0e | 0x4e0c..=0x4e0e | 0x560c..=0x560e, _) => {
            switch(product, value.first().copied(), GESTURES[usize::from(id & 0xff) - 0x0c], out);
        }
        _ => {}
    }
}

const GESTURES: [&str; 3] = ["press", "double_press", "long_press"];

fn switch(product: u16, which: Option<u8>, gesture: &'static str, out: &mut Decoded) {
    let (buttons, gesture): (&[&str], _) = match (product, which) {
        (0x5968, Some(0)) | (0x1949 | 0x3a61 | 0x3e17, Some(1)) => (&["left"], gesture),
        (0x5968, Some(1)) | (0x1949, Some(2)) | (0x3a61 | 0x3e17, Some(4)) => (&["right"], gesture),
        (0x1949, Some(3)) => (&["left", "right"], gesture),
        (0x3a61 | 0x3e17, Some(2)) => (&["mid_left"], gesture),
        (0x3a61 | 0x3e17, Some(3)) => (&["mid_right"], gesture),
        (0x64c5, Some(number @ 1..=4)) => (&[["1", "2", "3", "4"][usize::from(number - 1)]], gesture),
        (0x1c10, Some(8)) => (&[""], "long_press"),
        (0x1c10, Some(15)) => (&[""], "double_press"),
        _ => (&[""], gesture),
    };
    press(buttons, gesture, out);
}

fn remote(product: u16, button: usize, gesture: usize, out: &mut Decoded) {
    // The keys are listed by their numbers. A `+` joins those that are pressed together.
    let keys: &[&str] = match product {
        0x0153 => &["on", "off", "brightness", "plus", "m", "min"],
        0x068e => &["fan", "light", "wind_speed", "color_temperature", "wind_mode", "brightness"],
        0x04e6 => {
            &["swing", "power", "timer_60_minutes", "increase_wind_speed", "timer_30_minutes", "decrease_wind_speed"]
        }
        0x03bf => &["stop", "air_exchange", "fan", "increase_speed", "decrease_speed", "dry", "light", "swing", "heat"],
        0x1569 => &["left", "right", "left+right"],
        0x0dfd => &["left", "middle", "right", "left+middle", "middle+right", "left+right", "left+middle+right"],
        _ => &[""],
    };
    let gesture = match gesture {
        // The K9B wall switches have these two the other way round.
        1 | 2 if matches!(product, 0x1568 | 0x1569 | 0x0dfd) => GESTURES[3 - gesture],
        0..=2 => GESTURES[gesture],
        5 => "press",
        6 => "long_press",
        _ => return,
    };
    if let Some(keys) = keys.get(button) {
        press(&keys.split('+').collect::<Vec<_>>(), gesture, out);
    }
}

fn dimmer(first: u8, second: u8, gesture: u8, out: &mut Decoded) {
    let (event, amount_name, amount) = match (gesture, first.cast_signed(), second.cast_signed()) {
        (3, 0, _) => ("press", "number_of_presses", second),
        (3, 1, _) => ("long_press", "duration", second),
        (4, 0, steps @ 0..) => ("rotate_right", "steps", steps.unsigned_abs()),
        (4, 0, steps) => ("rotate_left", "steps", steps.unsigned_abs()),
        (4, steps @ 1.., _) => ("rotate_right_pressed", "steps", steps.unsigned_abs()),
        (4, steps, _) => ("rotate_left_pressed", "steps", steps.unsigned_abs()),
        _ => return,
    };
    out.add_event_with("dimmer", event, detail(amount_name, amount));
}

fn press(buttons: &[&str], gesture: &'static str, out: &mut Decoded) {
    for button in buttons {
        let name = if button.is_empty() { "button".into() } else { format!("button_{button}") };
        out.add_event(name, gesture);
    }
}
