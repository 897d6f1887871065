//! A 16-bit UUID, the seven bytes of a Presentation Format, and a value.

use bmahs_ble_decode::{
    gatt::{self, PresentationFormat},
    profile::argument_for,
    uuid16,
};

use crate::advertisement;

pub fn run(input: &[u8]) -> bool {
    let [high, low, rest @ ..] = input else { return false };
    let Some((descriptor, value)) = rest.split_at_checked(7) else { return false };
    let uuid = uuid16(u16::from_be_bytes([*high, *low]));
    let format = PresentationFormat::parse(descriptor).ok();
    let Ok(decoded) = gatt::decode(uuid, value, format.as_ref()) else { return false };
    advertisement::check(&decoded);
    if let Some(known) = gatt::characteristic(uuid) {
        let declared = known.readings();
        assert!(decoded.readings.iter().all(|reading| declared.iter().any(|(name, _)| *name == reading.name)));
    } else if let Some(format) = format {
        // What is written is what the caller asked for, or nothing is.
        let field = format.field();
        let mut written = Vec::new();
        let read = &field.decode(value).unwrap();
        if field.encode(read, &mut written).is_ok() {
            // A scaled 64-bit integer has more digits than a float.
            let back = field.decode(&written).unwrap();
            let is_near = |(back, read): (f64, f64)| (back - read).abs() <= read.abs() * 1e-12;
            assert!(back == *read || (read.is_f64() && back.as_f64().zip(read.as_f64()).is_some_and(is_near)));
        }
        let arg = argument_for(field, "");
        assert!(arg.min.zip(arg.max).is_none_or(|(min, max)| min.as_f64() <= max.as_f64()));
    }
    true
}

pub fn seeds() -> Vec<Vec<u8>> {
    let uuids = gatt::characteristics().map(|known| known.uuid).chain([0xfff1]);
    uuids.map(|uuid| [&uuid.to_be_bytes()[..], &[0x0e, 0xfe, 0x2f, 0x27, 1, 0, 0], &[0; 24]].concat()).collect()
}
