//! Calls the MCP tools of a gateway in another process, as a model would.

use std::{cell::Cell, pin::pin, sync::Arc, time::Duration};

use bmahs_device::{Context, Progress};
use bmahs_gateway::{failures, text};
use bmahs_protocol::{Code, Failure, Fields};
use bmahs_source::{Approver, ContextExt, Question, Verdict};
use futures_util::StreamExt;
use serde_json::{Value, json};
use tokio::time::{Instant, timeout};

use super::is_ok;
use crate::front::{
    cli::{AGENT, approval},
    http::MODERN,
    remote::{HttpRemote, RETRY_PERIOD, Remote, RemoteError, VERSION_KEY},
};

/// A gateway that sends nothing for this long is given up. It reports progress on a slow call far more often.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(30);

pub struct ToolClient {
    pub remote: Arc<dyn Remote>,
    /// This is true for the local socket, whose owner never outlives the command.
    is_local: bool,
    last_id: Cell<u64>,
}

impl ToolClient {
    pub fn shared(remote: HttpRemote) -> Self {
        Self { remote: Arc::new(remote), is_local: false, last_id: Cell::new(0) }
    }

    pub fn local(remote: Arc<dyn Remote>) -> Self {
        Self { remote, is_local: true, last_id: Cell::new(0) }
    }

    /// Returns the context for calls, in which the person at the terminal is asked for approval.
    pub fn context(progress: Progress) -> Context {
        Context { progress, ..Context::new(AGENT, SILENCE_TIMEOUT) }.with_approver(approval::at_terminal())
    }

    /// Calls a tool and returns its result, be that a success or a failure.
    ///
    /// The gateway's questions are put to the person at the terminal.
    pub async fn call(&self, tool: &str, args: Fields, context: &Context) -> Result<Fields, Failure> {
        let capabilities = if context.approver().is_some() { json!({ "elicitation": {} }) } else { json!({}) };
        let meta = json!({ VERSION_KEY: MODERN, "io.modelcontextprotocol/clientCapabilities": capabilities });
        let mut params = json!({ "name": tool, "arguments": args, "_meta": meta });
        loop {
            let result = self.request(&params, context).await?;
            if let Some(questions) = result["inputRequests"].as_object()
                && let Some(approver) = context.approver()
            {
                // The call is then made again, with the answers.
                params["requestState"] = result["requestState"].clone();
                for (key, question) in questions {
                    let answering = context.cancel.run_until_cancelled(answer(&**approver, question));
                    params["inputResponses"][key] = answering.await.ok_or_else(failures::cancelled)?;
                }
            } else {
                let text = result["content"][0]["text"].as_str().unwrap_or_default();
                return serde_json::from_str(text)
                    .map_err(|_| RemoteError::Unanswered("its reply is no result".into()).into());
            }
        }
    }

    /// Calls a tool that changes nothing, so that its outcome is never in doubt. A result that is not `ok` is an error.
    pub async fn read(&self, tool: &str, args: Fields, context: &Context) -> Result<Fields, Failure> {
        match self.call(tool, args, context).await {
            Ok(result) => into_outcome(result),
            Err(failure) if failure.code == Code::OutcomeUnknown => {
                Err(failures::unreachable("the gateway did not answer"))
            }
            Err(failure) => Err(failure),
        }
    }

    /// Reads every page of a result. It returns the first, with the lists under `list_keys` continued from the others.
    pub async fn read_all_pages(
        &self,
        tool: &str,
        mut args: Fields,
        list_keys: &[&str],
        context: &Context,
    ) -> Result<Fields, Failure> {
        let mut whole = self.read(tool, args.clone(), context).await?;
        let mut offset = None;
        let mut next_offset = take_next_offset(&mut whole);
        // An offset that does not advance ends the reading too.
        while next_offset > offset {
            offset = next_offset;
            args.insert("offset".into(), offset.into());
            let mut page = self.read(tool, args.clone(), context).await?;
            next_offset = take_next_offset(&mut page);
            for key in list_keys {
                if let Some(Value::Array(all)) = whole.get_mut(*key)
                    && let Some(Value::Array(more)) = page.get_mut(*key)
                {
                    all.append(more);
                }
            }
        }
        Ok(whole)
    }

    /// Sends one `tools/call`, and returns its result. It waits for the local gateway if that is restarting.
    async fn request(&self, params: &Value, context: &Context) -> Result<Value, Failure> {
        let deadline = Instant::now() + RETRY_PERIOD;
        loop {
            if context.cancel.is_cancelled() {
                return Err(failures::cancelled());
            }
            let mut exchange = pin!(self.exchange(params, context));
            let Some(outcome) = context.cancel.run_until_cancelled(&mut exchange).await else {
                if !self.is_local {
                    // Dropping the connection cancels the call.
                    return Err(RemoteError::Unanswered("the call was interrupted".into()).into());
                }
                // Leaving cancels the call too, and the gateway then says whether it had been sent.
                let remote = self.remote.clone();
                tokio::spawn(async move { remote.leave().await });
                return Ok(exchange.await?);
            };
            let is_away = self.is_local && matches!(outcome, Err(RemoteError::Unreachable(_)));
            if !is_away || !self.remote.wait_to_retry(deadline).await {
                return Ok(outcome?);
            }
        }
    }

    /// Makes one attempt at a `tools/call`, and passes its progress on.
    async fn exchange(&self, params: &Value, context: &Context) -> Result<Value, RemoteError> {
        let id = self.last_id.get() + 1;
        self.last_id.set(id);
        let mut request = json!({ "jsonrpc": "2.0", "id": id, "method": "tools/call", "params": params });
        request["params"]["_meta"]["progressToken"] = id.into();
        let gone_silent = |_| RemoteError::Unanswered("it has gone silent".into());
        let mut reply = timeout(SILENCE_TIMEOUT, self.remote.post(&request, None)).await.map_err(gone_silent)??;
        while let Some(mut message) = timeout(SILENCE_TIMEOUT, reply.messages.next()).await.map_err(gone_silent)? {
            if let Some(why) = message["error"]["message"].as_str() {
                return Err(RemoteError::Refused(text::brief(why, 300)));
            }
            if message["id"] == id {
                return Ok(message["result"].take());
            }
            if let Some(progress) = message["params"]["message"].as_str() {
                context.progress.report(progress);
            }
        }
        Err(RemoteError::broken())
    }
}

/// Puts one of the gateway's questions to `approver`, and returns the response to send.
async fn answer(approver: &dyn Approver, question: &Value) -> Value {
    let message = question["params"]["message"].as_str().unwrap_or_default();
    let lines: Vec<_> = message.lines().map(text::plain).collect();
    let verdict = approver.ask(&Question::from_text(lines.join("\n"))).await;
    json!({ "action": "accept", "content": { "approve": verdict == Verdict::Approved } })
}

/// Turns a result that is not `ok` back into the failure that the gateway made it from.
pub fn into_outcome(mut result: Fields) -> Result<Fields, Failure> {
    if is_ok(&result) {
        return Ok(result);
    }
    for key in ["ok", "action", "device"] {
        result.shift_remove(key);
    }
    let code = result.shift_remove("code").unwrap_or_default();
    let message = result.shift_remove("error").unwrap_or_default();
    let is_retryable = result.shift_remove("retryable") == Some(Value::Bool(true));
    let failure = failures::own(code.as_str().unwrap_or("gateway"), message.as_str().unwrap_or_default());
    Err(Failure { extra: Box::new(result), ..failure.retryable(is_retryable) })
}

fn take_next_offset(page: &mut Fields) -> Option<u64> {
    page.shift_remove("next_offset")?.as_u64()
}
