use serde_json::{Value, json};

use super::bytes;
use crate::{DecodeError, Field, FieldError};

fn field(layout: Value) -> Field {
    serde_json::from_value(layout).unwrap()
}

#[test]
fn values_go_both_ways() {
    for (layout, data, value) in [
        (json!({"type": "i16", "scale": 0.01}), "ca09", json!(25.06)),
        (json!({"type": "i24", "endian": "big", "offset": 1}), "00fffffe", json!(-2)),
        (json!({"type": "u8", "scale": 0.5, "add": -40}), "7b", json!(21.5)),
        (json!({"type": "u8", "scale": -1, "add": 100}), "1e", json!(70)),
        (json!({"type": "i16", "mask": 0x0ff0}), "f00f", json!(-1)),
        (json!({"type": "u64"}), "feffffffffffffff", json!(u64::MAX - 1)),
        (json!({"type": "bool", "mask": 4}), "04", json!(true)),
        (json!({"type": "f32"}), "6666aa41", json!(21.3)),
        (json!({"type": "f64", "endian": "big"}), "3ff8000000000000", json!(1.5)),
        (json!({"type": "sfloat"}), "6ef1", json!(36.6)),
        (json!({"type": "medfloat32"}), "f1ffffff", json!(-1.5)),
        (json!({"type": "utf8", "length": 4}), "68690000", json!("hi")),
        (json!({"type": "hex", "offset": 1}), "00beef", json!("beef")),
    ] {
        let (field, mut written) = (field(layout), Vec::new());
        assert_eq!(field.decode(&bytes(data)), Ok(value.clone()), "{field:?}");
        field.encode(&value, &mut written).unwrap();
        assert_eq!(written, bytes(data), "{field:?}");
    }
}

#[test]
fn not_available_never_becomes_a_number() {
    for (layout, data) in [
        (json!({"type": "i16", "unavailable": 0x8000}), "0080"),
        (json!({"type": "i16", "unavailable": -32768}), "0080"),
        (json!({"type": "u8", "max": 100}), "65"),
        (json!({"type": "f32"}), "0000807f"),
        (json!({"type": "medfloat32", "scale": 10}), "00008000"),
    ] {
        assert_eq!(field(layout).decode(&bytes(data)), Ok(Value::Null));
    }
    for special in ["fe07", "ff07", "0008", "0108", "0208"] {
        assert_eq!(field(json!({"type": "sfloat"})).decode(&bytes(special)), Ok(Value::Null));
    }
    assert_eq!(field(json!({"type": "u16", "offset": 1})).decode(&[0, 0]), Err(DecodeError::Truncated));
}

#[test]
fn encoding_keeps_the_bits_around_the_mask() {
    let mut data = vec![0xff, 0xff];
    field(json!({"type": "u8", "mask": 0x3c})).encode(&json!(5), &mut data).unwrap();
    assert_eq!(data, [0b1101_0111, 0xff]);
}

#[test]
fn a_value_that_does_not_fit_is_refused_and_nothing_is_written() {
    for (layout, value, error) in [
        (json!({"type": "u8"}), json!(256), FieldError::OutOfRange),
        (json!({"type": "u8"}), json!(-1), FieldError::OutOfRange),
        (json!({"type": "i8"}), json!(128), FieldError::OutOfRange),
        (json!({"type": "u8", "max": 100}), json!(101), FieldError::OutOfRange),
        (json!({"type": "u8", "unavailable": 255}), json!(255), FieldError::OutOfRange),
        (json!({"type": "f32"}), json!(1e300), FieldError::OutOfRange),
        (json!({"type": "utf8", "length": 1}), json!("é"), FieldError::OutOfRange),
        (json!({"type": "hex", "length": 2}), json!("00"), FieldError::OutOfRange),
        (json!({"type": "u8", "scale": 0.5}), json!(21.3), FieldError::Inexact(json!(21.5))),
        (json!({"type": "sfloat"}), json!(1234.25), FieldError::Inexact(json!(1234.0))),
        (json!({"type": "u8"}), json!("1"), FieldError::Expected("a number")),
    ] {
        let mut data = vec![7];
        assert_eq!(field(layout).encode(&value, &mut data), Err(error));
        assert_eq!(data, [7]);
    }
}

#[test]
fn a_senseless_layout_is_refused() {
    assert!(serde_json::from_value::<Field>(json!({"type": "u8", "scal": 2})).is_err());
    for layout in [
        json!({"type": "u8", "scale": 0}),
        json!({"type": "u8", "mask": 256}),
        json!({"type": "u8", "length": 2}),
        json!({"type": "u8", "offset": u32::MAX}),
        json!({"type": "u8", "min": 2, "max": 1}),
        json!({"type": "f32", "mask": 1}),
    ] {
        assert!(matches!(field(layout).check(), Err(FieldError::Layout(_))));
    }
}
