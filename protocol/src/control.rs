//! Requests, replies and notifications on the control channel, in both envelopes.

use serde::{Serialize, Serializer, ser::SerializeMap};
use serde_json::Value;

use crate::{
    Call, Code, Envelope, Failure, Fields, Malformed, Outcome, Token,
    json::{Lenient, parse_object},
};

/// The longest line that either side reads.
pub const MAX_LINE: usize = 1 << 20;
/// The longest agent id. A device repeats its holder in every hello, so a huge id would make that unreadable to all.
const MAX_AGENT: usize = 1024;

/// A request as a device receives it. Its arguments are not checked yet.
#[derive(Clone, Debug)]
pub struct Request {
    pub action: String,
    pub agent: Option<String>,
    pub token: Option<Token>,
    pub args: Fields,
}

/// What a reply must carry to answer one request.
#[derive(Clone, Debug, PartialEq)]
pub enum RequestId {
    JsonRpc(Value),
    /// A flat message has no id, so its reply repeats the action.
    Flat(String),
}

/// A device's answer, with any token lifted out of it.
#[derive(Clone, Debug, PartialEq)]
pub struct Reply {
    pub outcome: Outcome,
    pub token: Option<Token>,
}

/// Something that a device reports unasked.
#[derive(Clone, Debug, PartialEq)]
pub struct Event {
    pub name: String,
    pub fields: Fields,
}

/// A line from a device, after its hello.
#[derive(Debug, PartialEq)]
pub enum Incoming {
    /// An error in place of the reply means that the request was answered, but not in a way that can be read.
    Reply(ReplyTo, Result<Reply, Malformed>),
    Event(Event),
    /// An unknown notification, or anything else that answers no request.
    Other,
}

/// Which request a reply says that it answers.
#[derive(Debug, PartialEq)]
pub enum ReplyTo {
    Id(u64),
    Action(String),
    /// A flat refusal of a request that the device could not read.
    Unnamed,
}

impl Call {
    /// Checks that the envelope can carry this. In a flat message an argument named `action` would replace the method.
    pub fn fits(&self, envelope: Envelope) -> Result<(), Failure> {
        if envelope == Envelope::Flat && self.args().contains_key("action") {
            return Err(Failure::bad_arg("This device's dialect cannot carry an argument named `action`."));
        }
        Ok(())
    }

    /// Returns the request line, with its newline.
    pub fn to_line(&self, envelope: Envelope, id: u64, agent: &str, token: Option<&Token>) -> Result<Vec<u8>, Failure> {
        #[derive(Serialize)]
        struct JsonRpc<'a> {
            jsonrpc: &'a str,
            id: u64,
            method: &'a str,
            params: Params<'a>,
        }
        self.fits(envelope)?;
        let params = Params { call: self, envelope, agent, token };
        let serialised = match envelope {
            Envelope::Flat => serde_json::to_vec(&params),
            Envelope::JsonRpc => serde_json::to_vec(&JsonRpc { jsonrpc: "2.0", id, method: self.action(), params }),
        };
        let mut line = serialised.expect("JSON values serialise");
        line.push(b'\n');
        Ok(line)
    }
}

struct Params<'a> {
    call: &'a Call,
    envelope: Envelope,
    agent: &'a str,
    token: Option<&'a Token>,
}

impl Serialize for Params<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        if self.envelope == Envelope::Flat {
            map.serialize_entry("action", self.call.action())?;
        }
        map.serialize_entry("agent", self.agent)?;
        if let Some(token) = self.token {
            map.serialize_entry("token", token.expose())?;
        }
        for (name, value) in self.call.args() {
            map.serialize_entry(name, value)?;
        }
        map.end()
    }
}

impl Request {
    /// Reads a request line. Even a bad one has an id to be answered under.
    pub fn parse(envelope: Envelope, line: &[u8]) -> (RequestId, Result<Self, Failure>) {
        let failure = match (envelope, serde_json::from_slice(line)) {
            (Envelope::Flat, Ok(Value::Object(message))) => return Self::read_flat(message),
            (Envelope::Flat, _) => Failure::bad_arg("Send one JSON object a line."),
            (Envelope::JsonRpc, Ok(Value::Object(message))) => return Self::read_json_rpc(message),
            (Envelope::JsonRpc, Ok(_)) => Failure::new(Code::InvalidRequest, "Send one request object a line."),
            (Envelope::JsonRpc, Err(_)) => Failure::new(Code::ParseError, "The line is not JSON."),
        };
        (RequestId::unknown(envelope), Err(failure))
    }

    fn read_flat(mut message: Fields) -> (RequestId, Result<Self, Failure>) {
        let Some(Value::String(action)) = message.shift_remove("action") else {
            return (RequestId::unknown(Envelope::Flat), Err(Failure::new(Code::UnknownAction, "Name an `action`.")));
        };
        (RequestId::Flat(action.clone()), Self::new(action, message))
    }

    fn read_json_rpc(mut message: Fields) -> (RequestId, Result<Self, Failure>) {
        let invalid = |why| Err(Failure::new(Code::InvalidRequest, why));
        let id = message.remove("id").filter(|id| id.is_string() || id.is_i64() || id.is_u64());
        let method = message.remove("method");
        let params = message.remove("params").unwrap_or_else(|| Fields::new().into());
        let request = if message.text(&["jsonrpc"]) != Some("2.0") {
            invalid("`jsonrpc` must be \"2.0\".")
        } else if id.is_none() {
            invalid("`id` must be a string or an integer.")
        } else if let Some(Value::String(method)) = method
            && let Value::Object(params) = params
        {
            Self::new(method, params)
        } else {
            invalid("`method` must be a string, and `params` an object.")
        };
        (RequestId::JsonRpc(id.unwrap_or_default()), request)
    }

    fn new(action: String, mut args: Fields) -> Result<Self, Failure> {
        let agent = args.text(&["agent"]).map(str::to_owned);
        if agent.as_ref().is_some_and(|agent| agent.len() > MAX_AGENT) {
            return Err(Failure::bad_arg(format!("`agent` may have {MAX_AGENT} bytes at most.")));
        }
        args.shift_remove("agent");
        Ok(Self { action, agent, token: Token::take(&mut args), args })
    }
}

impl RequestId {
    /// Returns the id under which to answer a line whose own id could not be read.
    pub fn unknown(envelope: Envelope) -> Self {
        match envelope {
            Envelope::Flat => Self::Flat("?".into()),
            Envelope::JsonRpc => Self::JsonRpc(Value::Null),
        }
    }
}

impl Reply {
    /// Lifts any token out of `outcome`.
    pub fn new(mut outcome: Outcome) -> Self {
        let token = match &mut outcome {
            Ok(result) => Token::take(result),
            Err(failure) => Token::take(&mut failure.extra),
        };
        Self { outcome, token }
    }

    /// Returns the reply line, with its newline.
    pub fn to_line(self, id: &RequestId) -> String {
        let token = self.token.map(|token| ("token".to_owned(), token.expose().into()));
        // The envelope's own keys win over a device's fields of the same name.
        let merge = |mut head: Fields, rest: Fields| {
            for (key, value) in rest.into_iter().chain(token) {
                head.entry(key).or_insert(value);
            }
            head
        };
        let message = match (id, self.outcome) {
            (RequestId::Flat(action), Ok(result)) => merge(crate::fields! { "ok": true, "action": action }, result),
            (RequestId::Flat(action), Err(Failure { code, message, retryable, extra })) => {
                let head = crate::fields! {
                    "ok": false, "action": action, "code": code.name(), "error": message, "retryable": retryable
                };
                merge(head, *extra)
            }
            (RequestId::JsonRpc(id), Ok(result)) => {
                crate::fields! { "jsonrpc": "2.0", "id": id, "result": merge(Fields::new(), result) }
            }
            (RequestId::JsonRpc(id), Err(Failure { code, message, retryable, extra })) => {
                let data = merge(crate::fields! { "bmahs_code": code.name(), "retryable": retryable }, *extra);
                crate::fields! {
                    "jsonrpc": "2.0", "id": id, "error": { "code": code.number(), "message": message, "data": data }
                }
            }
        };
        format!("{}\n", Value::Object(message))
    }
}

impl Event {
    /// This event's field `readings` maps each measurement to its `value` and `unit`. It is our extension.
    pub const READINGS: &str = "readings";
    /// This event says that a media stream has ended, with its `stream_id`, `endpoint` and `reason`. It is our extension.
    pub const STREAM_ENDED: &str = "stream-ended";
    /// This event says that a listener fell behind, by `count` events. It is our extension.
    pub const MISSED: &str = "missed";

    pub fn new(name: impl Into<String>, fields: Fields) -> Self {
        Self { name: name.into(), fields }
    }

    /// Returns the notification line, with its newline. Only JSON-RPC has one.
    pub fn to_line(&self) -> String {
        let mut params = crate::fields! { "event": self.name };
        for (key, value) in &self.fields {
            if key != "event" {
                params.insert(key.clone(), value.clone());
            }
        }
        format!("{}\n", Value::Object(crate::fields! { "jsonrpc": "2.0", "method": "event", "params": params }))
    }
}

impl Incoming {
    pub fn parse(envelope: Envelope, line: &[u8]) -> Result<Self, Malformed> {
        let message = parse_object(line)?;
        Ok(match envelope {
            Envelope::Flat => Self::read_flat(message),
            Envelope::JsonRpc => Self::read_json_rpc(message),
        })
    }

    fn read_flat(mut message: Fields) -> Self {
        let Some(Value::Bool(ok)) = message.shift_remove("ok") else { return Self::Other };
        let to = match message.shift_remove("action") {
            Some(Value::String(action)) if action != "?" => ReplyTo::Action(action),
            _ if ok => return Self::Other,
            _ => ReplyTo::Unnamed,
        };
        let outcome = if ok {
            Ok(message)
        } else {
            let code = match message.shift_remove("code") {
                Some(Value::String(name)) => Code::from_name(&name),
                _ => Code::unspecified(),
            };
            Err(read_failure(code, message.shift_remove("error"), message))
        };
        Self::Reply(to, Ok(Reply::new(outcome)))
    }

    fn read_json_rpc(mut message: Fields) -> Self {
        if let Some(method) = message.remove("method") {
            return Self::read_notification(&method, message.remove("params"));
        }
        let Some(id) = message.get("id").and_then(Value::as_u64) else { return Self::Other };
        let reply = if let Some(error) = message.remove("error")
            && !error.is_null()
        {
            Ok(Reply::new(Err(read_json_rpc_error(error))))
        } else if let Some(Value::Object(result)) = message.remove("result") {
            Ok(Reply::new(Ok(result)))
        } else {
            Err(Malformed::new("its reply holds neither a result object nor an error"))
        };
        Self::Reply(ReplyTo::Id(id), reply)
    }

    fn read_notification(method: &Value, params: Option<Value>) -> Self {
        match params {
            Some(Value::Object(mut fields)) if method == "event" => {
                let name = fields.text(&["event"]).unwrap_or("event").to_owned();
                fields.shift_remove("event");
                Self::Event(Event { name, fields })
            }
            _ => Self::Other,
        }
    }
}

impl ReplyTo {
    /// Returns true if the reply answers the request that was sent with this id and action.
    pub fn answers(&self, id: u64, action: &str) -> bool {
        match self {
            Self::Id(own) => *own == id,
            Self::Action(own) => own == action,
            Self::Unnamed => true,
        }
    }
}

fn read_json_rpc_error(error: Value) -> Failure {
    let Value::Object(mut error) = error else {
        return read_failure(Code::unspecified(), Some(error), Fields::new());
    };
    let mut data = match error.remove("data") {
        Some(Value::Object(data)) => data,
        _ => Fields::new(),
    };
    let code = match data.shift_remove("bmahs_code") {
        Some(Value::String(name)) => Code::from_name(&name),
        _ => Code::from_number(error.get("code").and_then(Value::as_i64).unwrap_or_default()),
    };
    read_failure(code, error.remove("message"), data)
}

fn read_failure(code: Code, message: Option<Value>, mut extra: Fields) -> Failure {
    let message = message.as_ref().and_then(Value::as_str).unwrap_or("The device gave no reason.");
    let mut failure = Failure::new(code, message);
    if let Some(Value::Bool(retryable)) = extra.shift_remove("retryable") {
        failure.retryable = retryable;
    }
    *failure.extra = extra;
    failure
}
