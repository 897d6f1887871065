//! Media endpoints: what a device declares, and the requests that open and close a stream.

use serde_json::Value;

use crate::{
    Address, Failure, Fields, Format, Malformed, Operation, common,
    format::same_media,
    json::{Lenient, put},
};

/// What a device may call the argument or field that names one stream.
const STREAM_ID: [&str; 4] = ["stream_id", "session_id", "session", "id"];
/// The most formats that are read for one endpoint. Choosing a format compares each with each.
const MAX_FORMATS: usize = 64;

#[derive(Clone, Debug, PartialEq)]
pub struct Endpoint {
    pub id: String,
    pub description: String,
    pub direction: Direction,
    /// This is `audio`, `video`, `frame` or `byte`.
    pub kind: String,
    pub media: Vec<String>,
    /// The exact formats, best first, so that a client can choose before it opens anything. It is our extension.
    pub formats: Vec<Format>,
    pub max_sessions: u32,
    /// If this is true, a new stream ends the oldest when the endpoint is full.
    pub preempt: bool,
    pub open: String,
    pub close: String,
    pub close_on_release: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// The device is a source, and sends the stream.
    Output,
    /// The device is a sink, and receives the stream.
    Input,
}

/// The result of opening an endpoint. It has no `Debug`, as the address is all that guards the stream.
pub struct Opened {
    pub address: Address,
    pub format: Format,
}

impl Endpoint {
    pub fn output(id: &str, kind: &str, description: impl Into<String>) -> Self {
        Self::new(Direction::Output, id, kind, description.into())
    }

    pub fn input(id: &str, kind: &str, description: impl Into<String>) -> Self {
        Self::new(Direction::Input, id, kind, description.into())
    }

    /// Adds a format. The first is the default.
    pub fn format(mut self, format: Format) -> Self {
        if !self.media.iter().any(|media| media == format.media()) {
            self.media.push(format.media().into());
        }
        self.formats.push(format);
        self
    }

    pub fn max_sessions(mut self, sessions: u32) -> Self {
        self.max_sessions = sessions.max(1);
        self
    }

    /// Makes a full endpoint answer `busy` instead of ending its oldest stream.
    pub fn no_preempt(mut self) -> Self {
        self.preempt = false;
        self
    }

    /// Makes the endpoint's streams end with the lease of an exclusive device.
    pub fn close_on_release(mut self) -> Self {
        self.close_on_release = true;
        self
    }

    /// Returns the endpoint's own spelling of `media`, if it has that type.
    pub fn spelling(&self, media: &str) -> Option<&str> {
        self.media.iter().map(String::as_str).find(|own| same_media(own, media))
    }

    /// Returns true if `format` may work, as far as the declaration tells.
    pub fn admits(&self, format: &Format) -> bool {
        self.spelling(format.media()).is_some()
            && (self.formats.is_empty() || self.formats.iter().any(|own| own.conflict(format).is_none()))
    }

    /// Returns the best format that this output shares with all `inputs`. That may name no more than the media type.
    pub fn agree(&self, inputs: &[&Self], media: Option<&str>) -> Result<Format, Failure> {
        if let Some(other) = inputs.iter().find(|input| !input.kind.eq_ignore_ascii_case(&self.kind)) {
            return Err(Failure::bad_arg(format!("The source gives {}, but a sink takes {}.", self.kind, other.kind)));
        }
        let mut candidates = Vec::new();
        // A source that lists no formats may still be asked for one that a sink lists.
        if self.formats.is_empty() {
            for input in inputs {
                candidates.extend_from_slice(&input.formats);
            }
        }
        candidates.extend(self.offered_formats());
        for format in candidates {
            let is_wanted = media.is_none_or(|media| same_media(media, format.media()));
            if is_wanted && self.admits(&format) && inputs.iter().all(|input| input.admits(&format)) {
                return Ok(format);
            }
        }
        let sink_formats: Vec<_> = inputs.iter().map(|input| input.offered_formats()).collect();
        Err(Failure::bad_arg("The ends share no such media format, and nothing is converted.")
            .with("source_formats", self.offered_formats())
            .with("sink_formats", sink_formats))
    }

    /// Returns the exact formats, or the bare media types if it lists none.
    fn offered_formats(&self) -> Vec<Format> {
        if self.formats.is_empty() {
            return self.media.iter().map(|media| Format::of(media)).collect();
        }
        self.formats.clone()
    }

    /// Returns the arguments of an open or join method. The protocol defines none, so only those declared are given.
    pub fn open_args(&self, operation: &Operation, format: &Format) -> Fields {
        let media = self.spelling(format.media()).unwrap_or(format.media());
        operation.fill(|arg| match &*arg.name {
            "endpoint" => Some(self.id.clone().into()),
            "media" => Some(media.into()),
            "format" if arg.kind == crate::Kind::Object => Some(format.clone().with("media", media).into()),
            name => format.property(name).cloned(),
        })
    }

    /// Returns the arguments of its close method, and whether they single out the stream `id`.
    pub fn close_args(&self, operation: &Operation, id: Option<&Value>) -> (Fields, bool) {
        let args = operation.fill(|arg| match &*arg.name {
            "endpoint" => Some(self.id.clone().into()),
            name if STREAM_ID.contains(&name) => id.cloned(),
            _ => None,
        });
        let is_exact = id.is_some() && STREAM_ID.iter().any(|name| args.contains_key(*name));
        (args, is_exact)
    }

    /// Returns the ids of the streams on this endpoint that a result lists for `agent`, oldest first.
    /// Returns `None` if the result has no list of streams.
    pub fn streams_of(&self, agent: &str, result: &Fields) -> Option<Vec<Value>> {
        let streams = result.get("streams")?.as_array()?;
        let mut ids = Vec::new();
        for stream in streams.iter().filter_map(Value::as_object) {
            let is_agents = stream.text(&["agent", "holder"]) == Some(agent);
            let is_on_this_endpoint = stream.text(&["endpoint"]).is_none_or(|id| id == self.id);
            if is_agents && is_on_this_endpoint {
                ids.push(stream.any(&STREAM_ID).cloned().unwrap_or_default());
            }
        }
        Some(ids)
    }

    pub(crate) fn to_fields(&self) -> Fields {
        let dir = self.direction.name();
        let access = match self.direction {
            Direction::Output => "provide",
            Direction::Input => "consume",
        };
        let mut fields = crate::fields! {
            "id": self.id, "description": self.description, "dir": dir, "access": access, "kind": self.kind,
            "media": self.media, "max_sessions": self.max_sessions, "open": self.open, "close": self.close,
        };
        if !self.preempt {
            put(&mut fields, "preempt", false);
        }
        if self.close_on_release {
            put(&mut fields, "close_on_release", true);
        }
        put(&mut fields, "formats", self.formats.clone());
        fields
    }

    pub(crate) fn read(value: &Value) -> Option<Self> {
        let fields = value.as_object()?;
        let direction = match fields.text(&["dir", "access"])? {
            "output" | "provide" => Direction::Output,
            "input" | "consume" => Direction::Input,
            _ => return None,
        };
        let defaults = Self::new(direction, fields.text(&["id"])?, fields.text(&["kind"])?, String::new());
        let mut media = match fields.text(&["media"]) {
            Some(only) => vec![only.to_owned()],
            None => fields.strings(&["media"]),
        };
        media.truncate(MAX_FORMATS);
        Some(Self {
            description: fields.string(&["description", "desc"]),
            media,
            formats: fields.array(&["formats"]).iter().filter_map(Format::read).take(MAX_FORMATS).collect(),
            max_sessions: fields.number(&["max_sessions"]).map_or(1, |count| count as u32).max(1),
            preempt: fields.get("preempt") != Some(&Value::Bool(false)),
            open: fields.text(&["open"]).unwrap_or(&defaults.open).to_owned(),
            close: fields.text(&["close"]).unwrap_or(&defaults.close).to_owned(),
            close_on_release: fields.flag("close_on_release"),
            ..defaults
        })
    }

    fn new(direction: Direction, id: &str, kind: &str, description: String) -> Self {
        let open = if direction == Direction::Output { common::STREAM_START } else { common::STREAM_ACCEPT };
        Self {
            id: id.into(),
            description,
            direction,
            kind: kind.into(),
            media: Vec::new(),
            formats: Vec::new(),
            max_sessions: 1,
            preempt: true,
            open: open.into(),
            close: common::STREAM_STOP.into(),
            close_on_release: false,
        }
    }
}

impl Direction {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Output => "output",
            Self::Input => "input",
        }
    }
}

impl Opened {
    pub fn read(result: &Fields) -> Result<Self, Malformed> {
        let Some(Ok(address)) = result.text(&["stream"]).map(str::parse) else {
            return Err(Malformed::new("it named no tcp:// stream"));
        };
        let Some(format) = result.get("format").and_then(Format::read) else {
            return Err(Malformed::new("it stated no format"));
        };
        Ok(Self { address, format })
    }

    /// Returns the id of the stream that a result or an event names. A plain `id` there is the device's own.
    pub fn id(result: &Fields) -> Option<Value> {
        result.any(&STREAM_ID[..3]).cloned()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{Arg, fields};

    fn declared(value: Value) -> Endpoint {
        Endpoint::read(&value).unwrap()
    }

    #[test]
    fn a_declaration_round_trips_and_a_bare_one_gets_the_defaults() {
        let full = Endpoint::input("in", "audio", "Plays.").format(Format::pcm(8000, 2)).max_sessions(3).no_preempt();
        assert_eq!(declared(full.to_fields().into()), full);
        let bare = declared(json!({ "id": "o", "dir": "output", "kind": "byte", "media": "text/plain" }));
        assert_eq!(
            (&*bare.open, &*bare.close, bare.max_sessions, bare.preempt),
            ("stream.start", "stream.stop", 1, true)
        );
        assert_eq!(Endpoint::read(&json!({ "id": "o", "dir": "sideways", "kind": "byte" })), None);
    }

    #[test]
    fn ends_agree_on_the_best_format_that_all_have() {
        let source = Endpoint::output("o", "audio", "").format(Format::pcm(48_000, 2)).format(Format::pcm(16_000, 1));
        let exact = Endpoint::input("i", "audio", "").format(Format::pcm(16_000, 1));
        let vague = declared(json!({ "id": "i", "dir": "input", "kind": "audio", "media": ["AUDIO/PCM"] }));
        assert_eq!(source.agree(&[&vague], None), Ok(Format::pcm(48_000, 2)));
        assert_eq!(source.agree(&[&vague, &exact], None), Ok(Format::pcm(16_000, 1)));
        assert!(source.agree(&[&exact], Some("audio/opus")).is_err());
        assert!(source.agree(&[&Endpoint { kind: "video".into(), ..exact }], None).is_err());
    }

    #[test]
    fn only_declared_arguments_are_given() {
        let sink = declared(json!({ "id": "i", "dir": "input", "kind": "audio", "media": ["audio/pcm"] }));
        let accept = Operation::new("stream.accept", "").arg(Arg::string("media", "")).arg(Arg::int("sample_rate", ""));
        assert_eq!(
            sink.open_args(&accept, &Format::pcm(8000, 1)),
            fields! { "media": "audio/pcm", "sample_rate": 8000 }
        );
        assert_eq!(sink.close_args(&Operation::new("stream.stop", ""), Some(&json!(7))), (Fields::new(), false));
    }
}
