//! MiBeacon product ids, as collected by xiaomi-ble.

use crate::advert::{AIR, BUTTON, CONTACT, MOTION, THERMOMETER, TOOTHBRUSH, lookup};

/// Returns the model and its device type. Wristbands are left out, since they belong to people who walk past.
pub fn describe(product: u16) -> Option<(&'static str, &'static str)> {
    for &(kind, models) in KINDS {
        if let Some(&model) = lookup(models, product) {
            return Some((model, kind));
        }
    }
    None
}

#[rustfmt::skip]
const KINDS: &[(&str, &[(u16, &str)])] = &[
    (THERMOMETER, &[
        (0x00db, "MMC-T201-1"), (0x01aa, "LYWSDCGQ"), (0x0347, "CGG1"), (0x0387, "MHO-C401"),
        (0x0391, "MMC-W505"), (0x045b, "LYWSD02"), (0x055b, "LYWSD03MMC"), (0x0576, "CGD1"),
        (0x066f, "CGDK2"), (0x06d3, "MHO-C303"), (0x0b48, "CGG1"), (0x0c3c, "CGC1"),
        (0x1203, "XMWSDJ04MMC"), (0x16e4, "LYWSD02MMC"), (0x2542, "LYWSD02MMC"), (0x2832, "MJWSD05MMC"),
        (0x4c47, "MJWSD05MMC"), (0x4f59, "CGDK3"), (0x520b, "KS2BB"), (0x55b5, "MJWSD06MMC"),
        (0x5bea, "MJWSD06MMC"), (0x5db1, "MBS17"), (0x78db, "ESM787"),
    ]),
    (AIR, &[
        (0x02df, "JQJCY01YM"),
    ]),
    ("plant_sensor", &[
        (0x0098, "HHCCJCY01"), (0x015d, "HHCCPOT002"), (0x03bc, "GCLS002"),
    ]),
    (CONTACT, &[
        (0x03d6, "CGH1"), (0x098b, "MCCGQ02HL"), (0x1889, "MS1BB"), (0x78d1, "MC-COMM"),
    ]),
    (MOTION, &[
        (0x03dd, "MUE4094RT"), (0x07f6, "MJYD02YL"), (0x0a83, "CGPR1"), (0x0a8d, "RTCGQ02LM"),
        (0x2aeb, "HS1BB"), (0x3531, "XMPIRO2SXS"), (0x3f4c, "PS1BB"), (0x4683, "XMOSB01XS"),
        (0x4c60, "XMPIRO2GSXS"), (0x50fb, "ES3"), (0x6a0f, "ES5BB"),
    ]),
    ("leak_sensor", &[
        (0x0863, "SJWS01LM"), (0x3f0f, "RS1BB"), (0x6375, "SJWS02LM"), (0x7712, "SJ01"),
    ]),
    ("smoke_detector", &[
        (0x0997, "JTYJGD03MI"),
    ]),
    (BUTTON, &[
        (0x0153, "YLYK01YL"), (0x03b6, "YLKG07YL"), (0x03bf, "YLYB01YL-BHFRC"), (0x04e1, "XMMF01JQD"),
        (0x04e6, "YLYK01YL-VENFAN"), (0x068e, "YLYK01YL-FANCL"), (0x07bf, "YLAI003"), (0x0dfd, "K9B-3BTN"),
        (0x1568, "K9B-1BTN"), (0x1569, "K9B-2BTN"), (0x1949, "XMWXKG01YL"), (0x1c10, "K9BB-1BTN"),
        (0x2387, "XMWXKG01LM"), (0x38bb, "PTX-YK1"), (0x3a61, "KS1"), (0x3e17, "KS1BP"),
        (0x5968, "XMWS01XS"), (0x78a3, "AFWXKG220000"),
    ]),
    ("lock", &[
        (0x0380, "DSL-C08"), (0x04e9, "MJZNMSQ01YD"), (0x0599, "MJZNMS03LM"), (0x069e, "ZNMS16LM"),
        (0x069f, "ZNMS17LM"), (0x0784, "XMZNMS04LM"), (0x098c, "XMZNMST02YD"), (0x0e39, "XMZNMS08LM"),
        (0x09b0, "Safe Box"), (0x11c2, "Lockin-SV40"),
    ]),
    ("scale", &[
        (0x30d9, "MJTZC01YM"), (0x3bd5, "MJTZC01YM"), (0x45c9, "MJTZC02YM"), (0x48cf, "MJTZC01YM"),
        (0x4b05, "MJTZC03YM"), (0x4c04, "MJTZC02YM"), (0x4dcb, "MJTZC02YM"), (0x4fc2, "MJTZC01YM"),
    ]),
    (TOOTHBRUSH, &[
        (0x0489, "M1S-T500"), (0x0806, "T700"), (0x1790, "T700"),
    ]),
    ("appliance", &[
        (0x0083, "YM-K1501"), (0x0113, "YM-K1501EU"), (0x040a, "WX08ZM"), (0x045c, "V-SK152"),
        (0x0de7, "SU001-T"),
    ]),
];
