//! Asking for approval by elicitation: in mid-call up to 2025, and by ending the call and having it repeated after.

use std::{sync::Arc, time::Duration};

use bmahs_device::async_trait;
use bmahs_source::{Approver, Question, Verdict};
use parking_lot::Mutex;
use rmcp::{
    Peer, RoleServer,
    model::{CallToolRequestParams, ElicitRequest, ElicitRequestParams, InputRequest, InputRequiredResult},
    service::RequestContext,
};
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::tools::Toolbox;

const PATIENCE: Duration = Duration::from_secs(300);
const KEY: &str = "approval";

#[derive(Debug)]
pub(super) enum Elicitor {
    MidCall(Peer<RoleServer>),
    Repeating(Mutex<Round>),
}

#[derive(Debug, Default)]
pub(super) struct Round {
    /// What the client was asked in the previous round, and its answer.
    answered: Option<(Question, Verdict)>,
    /// When the previous round ended.
    asked: Option<Instant>,
    /// What it has to be asked now.
    open: Option<Question>,
    is_committed: bool,
}

impl Elicitor {
    /// `None` unless the client can show a form. rmcp would send it one regardless.
    pub fn new(
        toolbox: &Toolbox,
        call: &CallToolRequestParams,
        request: &RequestContext<RoleServer>,
    ) -> Option<Arc<Self>> {
        if !toolbox.session.policy.may_ask() {
            return None;
        }
        request.client_capabilities()?.elicitation.filter(|modes| modes.form.is_some() || modes.url.is_none())?;
        if request.protocol_version().is_none_or(|version| version.has_initialize()) {
            return Some(Arc::new(Self::MidCall(request.peer.clone())));
        }
        let redeemed =
            call.request_state.as_deref().and_then(|ticket| toolbox.questions.lock().redeem(ticket, PATIENCE));
        let answer = call.input_responses.as_ref().and_then(|responses| responses.get(KEY)).map(verdict);
        let (question, asked) = redeemed.unzip();
        let round = Round { answered: question.zip(answer), asked, ..Round::default() };
        Some(Arc::new(Self::Repeating(Mutex::new(round))))
    }

    /// Returns when the question was put, if this call is the repeat that brings its answer.
    pub fn asked(&self) -> Option<Instant> {
        match self {
            Self::MidCall(_) => None,
            Self::Repeating(round) => round.lock().asked,
        }
    }

    /// What to return in place of the result, if the call stopped at a question.
    pub fn follow_up(&self, toolbox: &Toolbox) -> Option<InputRequiredResult> {
        let Self::Repeating(round) = self else { return None };
        let Round { open, is_committed, .. } = std::mem::take(&mut *round.lock());
        let question = open.filter(|_| !is_committed)?;
        let requests = [(KEY.to_owned(), InputRequest::Elicitation(ElicitRequest::new(form(&question))))];
        Some(InputRequiredResult::new(Some(requests.into()), Some(toolbox.questions.lock().issue(question))))
    }
}

#[async_trait]
impl Approver for Elicitor {
    async fn ask(&self, question: &Question) -> Verdict {
        match self {
            Self::MidCall(peer) => match peer.create_elicitation_with_timeout(form(question), Some(PATIENCE)).await {
                Ok(answer) => verdict(&json!(answer)),
                Err(_) => Verdict::Unanswered,
            },
            Self::Repeating(round) => {
                let mut round = round.lock();
                round.answered.take_if(|(asked, _)| asked.calls == question.calls).map_or_else(
                    || {
                        round.open = Some(question.clone());
                        Verdict::Unanswered
                    },
                    |(_, verdict)| verdict,
                )
            }
        }
    }

    fn commit(&self) {
        if let Self::Repeating(round) = self {
            round.lock().is_committed = true;
        }
    }
}

/// It has a field to tick, so that a client which accepts empty forms by itself approves nothing.
fn form(question: &Question) -> ElicitRequestParams {
    let schema = json!({
        "type": "object",
        "properties": { "approve": { "type": "boolean", "title": "Approve", "description": "Run this now." } },
        "required": ["approve"],
    });
    let requested_schema = serde_json::from_value(schema).expect("the schema is valid");
    ElicitRequestParams::FormElicitationParams { meta: None, message: question.text.clone(), requested_schema }
}

fn verdict(answer: &Value) -> Verdict {
    if answer["action"] == "accept" && answer["content"]["approve"] == true {
        Verdict::Approved
    } else {
        Verdict::Refused
    }
}
