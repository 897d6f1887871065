//! A request, and what came of it.

use std::time::Duration;

use bmahs_protocol::{Code, Dialect, Envelope, Fields, fields};
use serde_json::Value;

use crate::{
    json::ReadFields,
    point::{CheckResult, NotPassed, TranscriptLine, ensure},
};

/// A token of the right form that no device has issued.
pub const MADE_UP_TOKEN: &str = "0123456789abcdef";

/// A request that nothing has checked, since many are wrong on purpose.
#[derive(Clone, Default, PartialEq)]
pub struct RawRequest {
    pub action: String,
    pub agent: Option<String>,
    pub token: Option<String>,
    pub args: Fields,
}

/// A request with its reply, or with the reason why it has none.
#[derive(Clone)]
pub struct Exchange {
    pub request: RawRequest,
    /// The reply has to carry this label: the request's id, or in the flat dialects its action.
    pub label: Option<Value>,
    pub transcript: Vec<TranscriptLine>,
    /// The error is `Untested` if the request was never sent.
    pub reply: CheckResult<Fields>,
    /// This says what was wrong with the bytes of a line that came while the reply was awaited.
    pub flaw: Option<&'static str>,
    /// This is an `event` notification that came before the reply.
    pub event: Option<TranscriptLine>,
    pub envelope: Envelope,
    pub took: Duration,
}

impl RawRequest {
    pub fn new(action: &str) -> Self {
        Self { action: action.into(), ..Self::default() }
    }

    pub fn by(self, agent: &str) -> Self {
        Self { agent: Some(agent.into()), ..self }
    }

    pub fn with_token(self, token: Option<&str>) -> Self {
        Self { token: token.map(String::from), ..self }
    }

    pub fn with_arg(mut self, name: &str, value: impl Into<Value>) -> Self {
        self.args.insert(name.into(), value.into());
        self
    }

    /// Returns the line to send, and the label that its reply has to carry.
    pub fn to_line(&self, dialect: Dialect, id: Value) -> (String, Value) {
        let mut params = Fields::new();
        if let Some(agent) = &self.agent {
            params.insert("agent".into(), agent.clone().into());
        }
        if let Some(token) = &self.token {
            params.insert("token".into(), token.clone().into());
        }
        params.extend(self.args.clone());
        match dialect.envelope() {
            Envelope::JsonRpc => {
                let message = fields! { "jsonrpc": "2.0", "id": id, "method": self.action, "params": params };
                (Value::from(message).to_string(), id)
            }
            Envelope::Flat => {
                let mut message = fields! { "action": self.action };
                message.extend(params);
                (Value::from(message).to_string(), self.action.clone().into())
            }
        }
    }
}

impl Exchange {
    pub fn without_reply(request: RawRequest, envelope: Envelope, why: NotPassed) -> Self {
        Self {
            request,
            label: None,
            transcript: Vec::new(),
            reply: Err(why),
            flaw: None,
            event: None,
            envelope,
            took: Duration::ZERO,
        }
    }

    /// Returns the result. Anything else counts as the device's fault.
    pub fn result(&self) -> CheckResult<&Fields> {
        let reply = self.reply.as_ref()?;
        let name = self.name();
        if let Some(code) = self.code() {
            return Err(NotPassed::Fault(format!("{name} was refused as `{code}`.")));
        }
        let result = match self.envelope {
            Envelope::Flat => Some(reply),
            Envelope::JsonRpc => reply.at("result").as_object(),
        };
        result.ok_or_else(|| NotPassed::Fault(format!("The reply to {name} has no result object.")))
    }

    /// Returns the result for a point that needs it but is about something else, and so is skipped without one.
    pub fn result_or_skip(&self) -> CheckResult<&Fields> {
        self.result().map_err(NotPassed::into_skip)
    }

    /// Passes if the request was refused with one of `codes`. `what` says which request it was.
    pub fn expect_refusal(&self, what: &str, codes: &[&str]) -> CheckResult {
        self.reply.as_ref()?;
        let code = self.code().ok_or_else(|| NotPassed::Fault(format!("{what} was accepted.")))?;
        let field = match self.envelope {
            Envelope::Flat => "`code`",
            Envelope::JsonRpc => "`bmahs_code` in the error's `data`",
        };
        ensure!(codes.contains(&&*code), "{what} was refused as `{code}`, not `{}`. That goes by {field}.", codes[0]);
        Ok(())
    }

    pub fn is_refused_as(&self, codes: &[&str]) -> bool {
        self.code().is_some_and(|code| codes.contains(&code.as_str()))
    }

    /// Returns the code of the refusal, if the request was refused.
    pub fn code(&self) -> Option<String> {
        let reply = self.reply.as_ref().ok()?;
        match self.envelope {
            Envelope::Flat if reply.at("ok") == false => Some(reply.text("code").to_owned()),
            Envelope::JsonRpc if reply.has("error") => {
                let error = reply.at("error");
                match error.at("data").text("bmahs_code") {
                    "" => Some(Code::from_number(error.at("code").as_i64().unwrap_or(0)).to_string()),
                    code => Some(code.to_owned()),
                }
            }
            _ => None,
        }
    }

    /// Returns the object in which a refusal keeps `retryable` and its extra fields.
    pub fn details(&self) -> Option<&Fields> {
        let reply = self.reply.as_ref().ok()?;
        match self.envelope {
            Envelope::Flat => Some(reply),
            Envelope::JsonRpc => reply.at("error").at("data").as_object(),
        }
    }

    /// Returns a token that the device issued or echoed, even with a refusal.
    pub fn token(&self) -> Option<&str> {
        let fields = self.result().ok().or(self.details())?;
        let token = fields.text("token");
        if token.is_empty() { None } else { Some(token) }
    }

    /// Returns true if there is a reply, and it says that it belongs to this request.
    pub fn is_labelled(&self) -> bool {
        let Ok(reply) = &self.reply else { return false };
        let key = if self.envelope == Envelope::Flat { "action" } else { "id" };
        self.label.as_ref().is_none_or(|label| reply.at(key) == label)
    }

    /// Returns what to call the request in a sentence.
    pub fn name(&self) -> String {
        let action = &self.request.action;
        if action.is_empty() { "a malformed request".into() } else { format!("`{action}`") }
    }

    /// Returns the lines of this exchange, followed by those of `next`.
    pub fn transcript_with(&self, next: &Self) -> Vec<TranscriptLine> {
        [self.transcript.as_slice(), &next.transcript].concat()
    }
}
