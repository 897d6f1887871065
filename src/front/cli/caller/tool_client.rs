//! Calls the MCP tools of a shared gateway, as a model would.

use std::time::Duration;

use bmahs_device::Context;
use bmahs_gateway::{failures, text};
use bmahs_protocol::{Code, Failure, Fields};
use bmahs_source::{Approver, ContextExt, Question, Verdict};
use futures_util::StreamExt;
use serde_json::{Value, json};
use tokio::time::timeout;

use super::is_ok;
use crate::front::{
    http::MODERN,
    remote::{Remote, RemoteError, VERSION_KEY},
};

/// A gateway that sends nothing for this long is given up. It reports progress on a slow call far more often.
pub const SILENCE_TIMEOUT: Duration = Duration::from_secs(30);
/// Each reply comes in the HTTP response to its own request, so all requests can have one id.
const REQUEST_ID: u64 = 1;

pub struct ToolClient {
    pub remote: Remote,
}

impl ToolClient {
    /// Calls a tool and returns its result, be that a success or a failure.
    ///
    /// The gateway's questions are put to the person at the terminal.
    pub async fn call(&self, tool: &str, args: Fields, context: &Context) -> Result<Fields, Failure> {
        let capabilities = if context.approver().is_some() { json!({ "elicitation": {} }) } else { json!({}) };
        let meta = json!({
            VERSION_KEY: MODERN,
            "io.modelcontextprotocol/clientCapabilities": capabilities,
            "progressToken": 1,
        });
        let mut params = json!({ "name": tool, "arguments": args, "_meta": meta });
        loop {
            if context.cancel.is_cancelled() {
                return Err(failures::cancelled());
            }
            // Dropping the connection cancels the call.
            let result = match context.cancel.run_until_cancelled(self.request(&params, context)).await {
                Some(result) => result?,
                None => return Err(RemoteError::Unanswered("the call was interrupted".into()).into()),
            };
            if let Some(questions) = result["inputRequests"].as_object()
                && let Some(approver) = context.approver()
            {
                // The call is then made again, with the answers.
                params["requestState"] = result["requestState"].clone();
                for (key, question) in questions {
                    params["inputResponses"][key] = answer(&**approver, question).await;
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
            Ok(result) if is_ok(&result) => Ok(result),
            Ok(result) => Err(failure_in(result)),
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

    /// Sends one `tools/call`, passes its progress on, and returns its result.
    async fn request(&self, params: &Value, context: &Context) -> Result<Value, RemoteError> {
        let request = json!({ "jsonrpc": "2.0", "id": REQUEST_ID, "method": "tools/call", "params": params });
        let gone_silent = |_| RemoteError::Unanswered("it has gone silent".into());
        let mut reply = timeout(SILENCE_TIMEOUT, self.remote.post(&request, None)).await.map_err(gone_silent)??;
        while let Some(mut message) = timeout(SILENCE_TIMEOUT, reply.messages.next()).await.map_err(gone_silent)? {
            if let Some(why) = message["error"]["message"].as_str() {
                return Err(RemoteError::Refused(text::brief(why, 300)));
            }
            if message["id"] == REQUEST_ID {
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
fn failure_in(mut result: Fields) -> Failure {
    for key in ["ok", "action", "device"] {
        result.shift_remove(key);
    }
    let code = result.shift_remove("code").unwrap_or_default();
    let message = result.shift_remove("error").unwrap_or_default();
    let is_retryable = result.shift_remove("retryable") == Some(Value::Bool(true));
    let failure = failures::own(code.as_str().unwrap_or("gateway"), message.as_str().unwrap_or_default());
    Failure { extra: Box::new(result), ..failure.retryable(is_retryable) }
}

fn take_next_offset(page: &mut Fields) -> Option<u64> {
    page.shift_remove("next_offset")?.as_u64()
}
