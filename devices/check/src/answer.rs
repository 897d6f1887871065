//! A request, and what came of it.

use std::time::Duration;

use bmahs_protocol::{Code, Dialect, Envelope, Fields, fields};
use serde_json::Value;

use crate::{
    point::{Judged, Miss, Said, ensure},
    shape::Read,
};

/// A request that nothing has checked, since many are wrong on purpose.
#[derive(Clone, Default, PartialEq)]
pub struct Ask {
    pub action: String,
    pub agent: Option<String>,
    pub token: Option<String>,
    pub args: Fields,
}

#[derive(Clone)]
pub struct Answer {
    pub ask: Ask,
    /// What the reply has to be labelled with: an id, or in the flat dialects the action.
    pub label: Option<Value>,
    pub said: Vec<Said>,
    /// Unseen if the request was never sent.
    pub message: Judged<Fields>,
    /// What was wrong with the bytes of a line that came meanwhile.
    pub flaw: Option<&'static str>,
    pub envelope: Envelope,
    pub took: Duration,
}

impl Ask {
    pub fn new(action: &str) -> Self {
        Self { action: action.into(), ..Self::default() }
    }

    pub fn by(self, agent: &str) -> Self {
        Self { agent: Some(agent.into()), ..self }
    }

    pub fn token(self, token: Option<&str>) -> Self {
        Self { token: token.map(String::from), ..self }
    }

    pub fn with(mut self, name: &str, value: impl Into<Value>) -> Self {
        self.args.insert(name.into(), value.into());
        self
    }

    /// The line, and the label that its reply has to carry.
    pub fn to_line(&self, dialect: Dialect, id: Value) -> (String, Value) {
        let mut params = Fields::new();
        params.extend(self.agent.iter().map(|agent| ("agent".into(), agent.clone().into())));
        params.extend(self.token.iter().map(|token| ("token".into(), token.clone().into())));
        params.extend(self.args.clone());
        let (message, label) = match dialect.envelope() {
            Envelope::JsonRpc => (fields! { "jsonrpc": "2.0", "id": id, "method": self.action, "params": params }, id),
            Envelope::Flat => {
                let head = fields! { "action": self.action };
                (head.into_iter().chain(params).collect(), self.action.clone().into())
            }
        };
        (Value::from(message).to_string(), label)
    }
}

impl Answer {
    /// Of a request that has no reply, for this reason.
    pub fn without(ask: Ask, envelope: Envelope, why: Miss) -> Self {
        Self { ask, label: None, said: Vec::new(), message: Err(why), flaw: None, envelope, took: Duration::ZERO }
    }

    /// The result, where anything else is the device's fault.
    pub fn result(&self) -> Judged<&Fields> {
        let (message, name) = (self.message.as_ref().map_err(Miss::clone)?, self.name());
        if let Some(code) = self.code() {
            return Err(Miss::Broken(format!("{name} was refused as `{code}`.")));
        }
        let result = if self.envelope == Envelope::Flat { Some(message) } else { message.at("result").as_object() };
        result.ok_or_else(|| Miss::Broken(format!("The reply to {name} has no result object.")))
    }

    /// The result, for a point that needs it but is about something else.
    pub fn granted(&self) -> Judged<&Fields> {
        self.result().map_err(Miss::excused)
    }

    /// Holds if the request was refused with one of `codes`. `what` says which request it was.
    pub fn expect_refusal(&self, what: &str, codes: &[&str]) -> Judged {
        self.message.as_ref().map_err(Miss::clone)?;
        let code = self.code().ok_or_else(|| Miss::Broken(format!("{what} was accepted.")))?;
        let field = match self.envelope {
            Envelope::Flat => "`code`",
            Envelope::JsonRpc => "`bmahs_code` in the error's `data`",
        };
        ensure!(codes.contains(&&*code), "{what} was refused as `{code}`, not `{}`. That goes by {field}.", codes[0]);
        Ok(())
    }

    /// Why the request was refused, if it was.
    pub fn code(&self) -> Option<String> {
        let (message, details) = (self.message.as_ref().ok()?, self.details());
        match self.envelope {
            Envelope::Flat => (message.at("ok") == false).then(|| message.text("code").to_owned()),
            Envelope::JsonRpc if !message.has("error") => None,
            Envelope::JsonRpc => Some(match details.map(|details| details.text("bmahs_code")) {
                None | Some("") => Code::from_number(message.at("error")["code"].as_i64().unwrap_or(0)).to_string(),
                Some(code) => code.to_owned(),
            }),
        }
    }

    /// Where a refusal keeps `retryable` and its extras.
    pub fn details(&self) -> Option<&Fields> {
        let message = self.message.as_ref().ok()?;
        if self.envelope == Envelope::Flat { Some(message) } else { message.at("error")["data"].as_object() }
    }

    /// A token that the device issued or echoed, even with a refusal.
    pub fn token(&self) -> Option<&str> {
        self.result().ok().or(self.details()).map(|fields| fields.text("token")).filter(|token| !token.is_empty())
    }

    /// Whether the reply says that it belongs to this request.
    pub fn is_labelled(&self) -> bool {
        let key = if self.envelope == Envelope::Flat { "action" } else { "id" };
        self.message.as_ref().is_ok_and(|message| self.label.as_ref().is_none_or(|label| message.at(key) == label))
    }

    /// What to call the request in a sentence.
    pub fn name(&self) -> String {
        if self.ask.action.is_empty() { "a malformed request".into() } else { format!("`{}`", self.ask.action) }
    }
}
