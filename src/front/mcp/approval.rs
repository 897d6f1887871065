//! Asking for approval by elicitation.
//!
//! MCP's revisions up to 2025 ask in the middle of a call. Later ones end the call, and have the client repeat it.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use bmahs_device::async_trait;
use bmahs_protocol::fields;
use bmahs_source::{Approver, Question, Verdict};
use parking_lot::Mutex;
use rmcp::{
    Peer, RoleServer,
    model::{
        CallToolRequestParams, ElicitRequest, ElicitRequestParams, InputRequest, InputRequiredResult, MetaObject,
        RequestId, RequestMetaObject,
    },
    service::RequestContext,
};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::wire::ASKER_KEY;
use crate::tools::{LABEL_TOOL, Toolbox};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(300);
/// A question and its answer go by this key among a call's input requests and responses.
const INPUT_KEY: &str = "approval";

/// Puts the questions of one call to the client's user.
#[derive(Debug)]
pub(super) enum Elicitor {
    /// The question is a request to the client, for whose answer the call waits.
    MidCall {
        peer: Peer<RoleServer>,
        request: RequestId,
        /// This is true once the call has acted. Calls that run side by side are asked about together, before the first.
        may_have_acted: AtomicBool,
    },
    /// The question is the call's result, and the client repeats the call with the answer.
    Repeating(Mutex<Round>),
}

/// A round is one attempt at a call that the client repeats.
#[derive(Debug, Default)]
pub(super) struct Round {
    /// This is what the client was asked in the previous round, and its answer.
    answered: Option<(Question, Verdict)>,
    /// This is when the previous round ended.
    asked_at: Option<Instant>,
    /// This is what the client has to be asked now.
    unanswered: Option<Question>,
    /// This is true once the call has acted, after which it must not be repeated.
    is_committed: bool,
}

impl Elicitor {
    /// Returns `None` unless the client can show a form. rmcp would send it one regardless.
    pub fn new(
        toolbox: &Toolbox,
        call: &CallToolRequestParams,
        request: &RequestContext<RoleServer>,
    ) -> Option<Arc<Self>> {
        if !toolbox.session().policy.may_ask() && call.name != LABEL_TOOL {
            return None;
        }
        let modes = request.client_capabilities()?.elicitation?;
        // A client that names no mode has forms.
        let has_forms = modes.form.is_some() || modes.url.is_none();
        if !has_forms {
            return None;
        }
        if request.protocol_version().is_none_or(|version| version.has_initialize()) {
            return Some(Arc::new(Self::MidCall {
                peer: request.peer.clone(),
                request: request.id.clone(),
                may_have_acted: AtomicBool::new(false),
            }));
        }

        let mut round = Round::default();
        if let Some(ticket) = &call.request_state
            && let Some((question, asked_at)) = toolbox.questions.lock().redeem(ticket, ANSWER_TIMEOUT)
        {
            round.asked_at = Some(asked_at);
            if let Some(answer) = call.input_responses.as_ref().and_then(|responses| responses.get(INPUT_KEY)) {
                round.answered = Some((question, verdict(answer)));
            }
        }
        Some(Arc::new(Self::Repeating(Mutex::new(round))))
    }

    /// Returns when the question was put, if this call is the repeat that brings its answer.
    pub fn asked_at(&self) -> Option<Instant> {
        match self {
            Self::MidCall { .. } => None,
            Self::Repeating(round) => round.lock().asked_at,
        }
    }

    /// Returns what to send in place of the result, if the call stopped at a question.
    pub fn input_required(&self, toolbox: &Toolbox) -> Option<InputRequiredResult> {
        let Self::Repeating(round) = self else { return None };
        let round = std::mem::take(&mut *round.lock());
        if round.is_committed {
            return None;
        }
        let question = round.unanswered?;
        let requests = [(INPUT_KEY.to_owned(), InputRequest::Elicitation(ElicitRequest::new(form(&question, None))))];
        let ticket = toolbox.questions.lock().issue(question);
        Some(InputRequiredResult::new(Some(requests.into()), Some(ticket)))
    }
}

#[async_trait]
impl Approver for Elicitor {
    async fn ask(&self, question: &Question) -> Verdict {
        match self {
            Self::MidCall { peer, request, may_have_acted } => {
                let meta =
                    fields! { ASKER_KEY: json!({ "request": request, "unsent": !may_have_acted.load(Relaxed) }) };
                let form = form(question, Some(RequestMetaObject(MetaObject(meta))));
                match peer.create_elicitation_with_timeout(form, Some(ANSWER_TIMEOUT)).await {
                    Ok(answer) => verdict(&json!(answer)),
                    Err(_) => Verdict::Unanswered,
                }
            }
            Self::Repeating(round) => {
                let mut round = round.lock();
                // An answer counts once, and only for exactly the calls that it was given for.
                if let Some((_, verdict)) = round.answered.take_if(|(asked, _)| asked.calls == question.calls) {
                    return verdict;
                }
                round.unanswered = Some(question.clone());
                Verdict::Unanswered
            }
        }
    }

    fn commit(&self) {
        match self {
            Self::MidCall { may_have_acted, .. } => may_have_acted.store(true, Relaxed),
            Self::Repeating(round) => round.lock().is_committed = true,
        }
    }
}

/// Returns the form for a question. It has a field to tick, so that a client which accepts empty forms by itself
/// approves nothing.
fn form(question: &Question, meta: Option<RequestMetaObject>) -> ElicitRequestParams {
    let schema = json!({
        "type": "object",
        "properties": { "approve": { "type": "boolean", "title": "Approve", "description": "Allow this." } },
        "required": ["approve"],
    });
    let requested_schema = serde_json::from_value(schema).expect("the schema is valid");
    ElicitRequestParams::FormElicitationParams { meta, message: question.text.clone(), requested_schema }
}

fn verdict(answer: &Value) -> Verdict {
    if answer["action"] == "accept" && answer["content"]["approve"] == true {
        Verdict::Approved
    } else {
        Verdict::Refused
    }
}
