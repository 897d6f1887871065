//! How the bytes of a media stream are to be read.

use serde_json::Value;

use crate::{Fields, json::Lenient};

/// What both ends must agree on, beside the media type. A device may add others, which are passed on.
const PROPERTIES: [&str; 6] = ["mode", "sample_rate", "channels", "bits", "signed", "endian"];

/// A media type with its properties. A property that is left out is not known, and so conflicts with nothing.
#[derive(Clone, Debug, PartialEq)]
pub struct Format(Fields);

/// The layout of uncompressed audio.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pcm {
    pub sample_rate: u32,
    pub channels: u16,
    pub bits: u16,
    pub signed: bool,
    pub big_endian: bool,
}

impl Format {
    /// Describes an unbroken run of bytes.
    pub fn raw(media: &str) -> Self {
        Self::of(media).with("mode", "raw")
    }

    /// Describes a run of messages, each after its length in four big-endian bytes.
    pub fn framed(media: &str) -> Self {
        Self::of(media).with("mode", "framed")
    }

    /// Describes signed 16-bit little-endian audio.
    pub fn pcm(sample_rate: u32, channels: u16) -> Self {
        let audio = Self::raw("audio/L16").with("sample_rate", sample_rate).with("channels", channels);
        audio.with("bits", 16).with("signed", true).with("endian", "le")
    }

    pub fn with(mut self, property: &str, value: impl Into<Value>) -> Self {
        self.0.insert(property.into(), value.into());
        self
    }

    pub fn read(value: &Value) -> Option<Self> {
        let fields = value.as_object()?;
        let has_media = fields.text(&["media"]).is_some();
        has_media.then(|| Self(fields.clone()))
    }

    pub fn media(&self) -> &str {
        self.0.text(&["media"]).unwrap_or_default()
    }

    pub fn is_framed(&self) -> bool {
        self.0.text(&["mode"]).is_some_and(|mode| mode.eq_ignore_ascii_case("framed"))
    }

    /// Returns the layout, if this is uncompressed audio that states enough of one.
    pub fn as_pcm(&self) -> Option<Pcm> {
        let media = self.media().to_ascii_lowercase();
        let bits_in_name = match without_parameters(&media).strip_prefix("audio/")? {
            "pcm" => None,
            name => Some(name.strip_prefix('l')?.parse::<u64>().ok()?),
        };
        let positive = |key| self.0.number(&[key]).map(|number| number as u64).filter(|number| *number > 0);
        let bits = positive("bits").or(bits_in_name)?;
        let sample_rate = positive("sample_rate")?;
        let channels = positive("channels")?;
        if !matches!(bits, 8 | 16 | 24 | 32) || sample_rate > 768_000 || channels > 64 {
            return None;
        }
        let big_endian = match self.0.text(&["endian"]) {
            Some(order) => order.eq_ignore_ascii_case("be"),
            // IANA's linear types, such as `audio/L16`, are big-endian.
            None => bits_in_name.is_some(),
        };
        Some(Pcm {
            sample_rate: sample_rate as u32,
            channels: channels as u16,
            bits: bits as u16,
            signed: self.0.get("signed").and_then(Value::as_bool).unwrap_or(bits > 8),
            big_endian,
        })
    }

    /// Returns the first property on which the two differ.
    pub fn conflict(&self, other: &Self) -> Option<&'static str> {
        if !same_media(self.media(), other.media()) {
            return Some("media");
        }
        PROPERTIES.into_iter().find(|name| match (self.property(name), other.property(name)) {
            (Some(Value::String(a)), Some(Value::String(b))) => !a.eq_ignore_ascii_case(b),
            (Some(Value::Number(a)), Some(Value::Number(b))) => a.as_f64() != b.as_f64(),
            (Some(a), Some(b)) => a != b,
            _ => false,
        })
    }

    /// Describes a format of which only the media type is known.
    pub fn of(media: &str) -> Self {
        Self(crate::fields! { "media": media })
    }

    /// Returns a property on which both ends must agree, if the format states it.
    pub(crate) fn property(&self, name: &str) -> Option<&Value> {
        if PROPERTIES.contains(&name) { self.0.any(&[name]) } else { None }
    }
}

impl Pcm {
    /// Returns the size of one sample of every channel.
    pub fn frame_bytes(self) -> usize {
        usize::from(self.channels) * usize::from(self.bits / 8)
    }
}

impl From<Format> for Value {
    fn from(format: Format) -> Self {
        format.0.into()
    }
}

/// Compares two media types without regard to case. Their parameters count only if both have some.
pub(crate) fn same_media(a: &str, b: &str) -> bool {
    // `audio/pcm` is an informal name for `audio/L16`.
    let normalise = |media: &str| media.to_ascii_lowercase().replace(' ', "").replace("audio/pcm", "audio/l16");
    let a = normalise(a);
    let b = normalise(b);
    if a.contains(';') && b.contains(';') { a == b } else { without_parameters(&a) == without_parameters(&b) }
}

fn without_parameters(media: &str) -> &str {
    media.split(';').next().unwrap_or(media).trim()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_conflict_names_its_property() {
        let pcm = Format::pcm(16_000, 1);
        assert_eq!(pcm.conflict(&pcm.clone().with("media", "audio/pcm").with("sample_rate", 16_000.0)), None);
        assert_eq!(pcm.conflict(&Format::of("audio/l16;rate=16000")), None);
        assert_eq!(pcm.conflict(&pcm.clone().with("endian", "be")), Some("endian"));
        assert_eq!(pcm.conflict(&Format::framed("audio/L16")), Some("mode"));
        assert_eq!(pcm.conflict(&Format::raw("audio/opus")), Some("media"));
        // G.711, not linear audio.
        assert_eq!(pcm.conflict(&Format::raw("audio/PCMU")), Some("media"));
    }

    #[test]
    fn linear_audio_is_big_endian_unless_it_says_otherwise() {
        let bare = Format::raw("audio/L24").with("sample_rate", 8000).with("channels", 2);
        assert_eq!(
            bare.as_pcm(),
            Some(Pcm { sample_rate: 8000, channels: 2, bits: 24, signed: true, big_endian: true })
        );
        assert_eq!(Format::pcm(8000, 1).as_pcm().map(|pcm| pcm.big_endian), Some(false));
        assert_eq!(Format::raw("audio/L16").as_pcm(), None);
    }
}
