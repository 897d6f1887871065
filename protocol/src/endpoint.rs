//! Media endpoints: what a device declares, and the requests that open and close a stream.

use serde_json::Value;

use crate::{
    Address, Failure, Fields, Format, Malformed, Operation, common,
    format::same_media,
    json::{Lenient, put},
};

/// What a device may call the argument or field that names one stream.
const STREAM_ID: [&str; 4] = ["stream_id", "session_id", "session", "id"];
/// Of one endpoint. Choosing a format compares each with each.
const MAX_FORMATS: usize = 64;

#[derive(Clone, Debug, PartialEq)]
pub struct Endpoint {
    pub id: String,
    pub description: String,
    pub direction: Direction,
    /// `audio`, `video`, `frame` or `byte`.
    pub kind: String,
    pub media: Vec<String>,
    /// The exact formats, best first, so that a client can choose before it opens anything. Our extension.
    pub formats: Vec<Format>,
    pub max_sessions: u32,
    /// Whether a new stream ends the oldest when the endpoint is full.
    pub preempt: bool,
    pub open: String,
    pub close: String,
    pub close_on_release: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// Of a source.
    Output,
    /// Of a sink.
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

    /// When full, it answers `busy` instead of ending its oldest stream.
    pub fn no_preempt(mut self) -> Self {
        self.preempt = false;
        self
    }

    /// Its streams end with the lease of an exclusive device.
    pub fn close_on_release(mut self) -> Self {
        self.close_on_release = true;
        self
    }

    /// Its own spelling of `media`, if it has that type.
    pub fn spelling(&self, media: &str) -> Option<&str> {
        self.media.iter().map(String::as_str).find(|own| same_media(own, media))
    }

    /// Whether `format` may work, as far as the declaration tells.
    pub fn admits(&self, format: &Format) -> bool {
        self.spelling(format.media()).is_some()
            && (self.formats.is_empty() || self.formats.iter().any(|own| own.conflict(format).is_none()))
    }

    /// The best format that this output shares with every one of `inputs`. It may name no more than the media type.
    pub fn agree(&self, inputs: &[&Self], media: Option<&str>) -> Result<Format, Failure> {
        if let Some(other) = inputs.iter().find(|input| !input.kind.eq_ignore_ascii_case(&self.kind)) {
            return Err(Failure::bad_arg(format!("The source gives {}, but a sink takes {}.", self.kind, other.kind)));
        }
        let offers = |endpoint: &Self| match &*endpoint.formats {
            [] => endpoint.media.iter().map(|media| Format::of(media)).collect(),
            formats => formats.to_vec(),
        };
        // A source that lists no formats may still be asked for one that a sink lists.
        let of_sinks = inputs.iter().filter(|_| self.formats.is_empty()).flat_map(|input| input.formats.clone());
        let fits = |format: &Format| {
            media.is_none_or(|media| same_media(media, format.media()))
                && inputs.iter().chain([&self]).all(|endpoint| endpoint.admits(format))
        };
        of_sinks.chain(offers(self)).find(fits).ok_or_else(|| {
            let list = |endpoint| offers(endpoint).into_iter().map(Value::from).collect::<Vec<_>>();
            Failure::bad_arg("The ends share no such media format, and nothing is converted.")
                .with("source_formats", list(self))
                .with("sink_formats", inputs.iter().map(|input| list(input)).collect::<Vec<_>>())
        })
    }

    /// The arguments of an open or join method. The protocol defines none, so only those declared are given.
    pub fn open_args(&self, operation: &Operation, format: &Format) -> Fields {
        let media = self.spelling(format.media()).unwrap_or(format.media());
        operation.fill(|arg| match &*arg.name {
            "endpoint" => Some(self.id.clone().into()),
            "media" => Some(media.into()),
            "format" if arg.kind == crate::Kind::Object => Some(format.clone().spelt(media).into()),
            name => format.property(name).cloned(),
        })
    }

    /// The arguments of its close method, and whether they single out the stream `id`.
    pub fn close_args(&self, operation: &Operation, id: Option<&Value>) -> (Fields, bool) {
        let args = operation.fill(|arg| match &*arg.name {
            "endpoint" => Some(self.id.clone().into()),
            name => id.filter(|_| STREAM_ID.contains(&name)).cloned(),
        });
        let is_exact = id.is_some() && STREAM_ID.iter().any(|name| args.contains_key(*name));
        (args, is_exact)
    }

    /// The ids of the streams on this endpoint that a result lists for `agent`, oldest first, if it has such a list.
    pub fn streams_of(&self, agent: &str, result: &Fields) -> Option<Vec<Value>> {
        let streams = result.get("streams")?.as_array()?.iter().filter_map(Value::as_object);
        let ours = streams.filter(|stream| {
            stream.text(&["agent", "holder"]) == Some(agent)
                && stream.text(&["endpoint"]).is_none_or(|id| id == self.id)
        });
        Some(ours.map(|stream| stream.any(&STREAM_ID).cloned().unwrap_or_default()).collect())
    }

    pub(crate) fn to_fields(&self) -> Fields {
        let (dir, access) = match self.direction {
            Direction::Output => ("output", "provide"),
            Direction::Input => ("input", "consume"),
        };
        let mut fields = crate::fields! {
            "id": self.id, "description": self.description, "dir": dir, "access": access, "kind": self.kind,
            "media": self.media, "max_sessions": self.max_sessions, "open": self.open, "close": self.close,
        };
        put(&mut fields, "preempt", (!self.preempt).then_some(false));
        put(&mut fields, "close_on_release", self.close_on_release.then_some(true));
        put(&mut fields, "formats", self.formats.iter().cloned().map(Value::from).collect::<Vec<_>>());
        fields
    }

    pub(crate) fn read(value: &Value) -> Option<Self> {
        let fields = value.as_object()?;
        let direction = match fields.text(&["dir", "access"])? {
            "output" | "provide" => Direction::Output,
            "input" | "consume" => Direction::Input,
            _ => return None,
        };
        let usual = Self::new(direction, fields.text(&["id"])?, fields.text(&["kind"])?, String::new());
        let formats = fields.get("formats").and_then(Value::as_array).into_iter().flatten();
        let mut media = fields.text(&["media"]).map_or_else(|| fields.strings(&["media"]), |one| vec![one.into()]);
        media.truncate(MAX_FORMATS);
        Some(Self {
            description: fields.string(&["description", "desc"]),
            media,
            formats: formats.filter_map(Format::read).take(MAX_FORMATS).collect(),
            max_sessions: fields.number(&["max_sessions"]).map_or(1, |most| most as u32).max(1),
            preempt: fields.get("preempt") != Some(&Value::Bool(false)),
            open: fields.text(&["open"]).map_or(usual.open.clone(), str::to_owned),
            close: fields.text(&["close"]).map_or(usual.close.clone(), str::to_owned),
            close_on_release: fields.flag("close_on_release"),
            ..usual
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

impl Opened {
    pub fn read(result: &Fields) -> Result<Self, Malformed> {
        let address = result.text(&["stream"]).and_then(|uri| uri.parse().ok());
        Ok(Self {
            address: address.ok_or_else(|| Malformed::new("it named no tcp:// stream"))?,
            format: result.get("format").and_then(Format::read).ok_or_else(|| Malformed::new("it stated no format"))?,
        })
    }

    /// The stream that a result or an event names.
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
