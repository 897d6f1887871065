//! Commands on a shared gateway, through the tools that a model has.
//!
//! Each run is an owner of its own, so two of them exclude each other as they do without a gateway. A device's token
//! never leaves the gateway: what a run prints when it keeps a lease is its owner's name, which a later run takes on.

use std::{
    cell::{Cell, OnceCell},
    error::Error,
    time::Duration,
};

use bmahs_device::{Context, Progress, async_trait, random_hex};
use bmahs_protocol::{Code, Failure, Fields, Hello, common, fields};
use bmahs_source::{ContextExt, Question, Verdict};
use futures_util::StreamExt;
use serde_json::{Value, json};
use tokio::time::{Instant, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::{Caller, Hold, is_ok};
use crate::{
    config::FrontConfig,
    failures,
    front::{
        cli::{AGENT, approval},
        http::MODERN,
        remote::{GatewayUrl, Remote, RemoteError, VERSION_KEY},
    },
    session::{Args, Report},
    text,
};

const OWNER_PREFIX: &str = "cli-";
/// The longest that one tool waits.
const MAX_WAIT: u64 = 50;
/// A gateway reports progress on a slow call far more often than this.
const SILENCE: Duration = Duration::from_secs(30);

pub(super) struct Shared {
    remote: Remote,
    owner: String,
    hold: Hold,
    /// Whether the owner outlives this run.
    is_kept: Cell<bool>,
    /// It has the gateway give our lease back if this process is killed.
    tether: OnceCell<AbortOnDropHandle<()>>,
}

impl Shared {
    pub fn new(url: GatewayUrl, config: &FrontConfig, hold: Hold) -> Result<Self, Box<dyn Error>> {
        let owner = match hold.token.as_ref().map(|token| token.expose()) {
            Some(owner) if owner.starts_with(OWNER_PREFIX) => owner.to_owned(),
            Some(_) => return Err("that token was not printed by a `ctl` with --gateway".into()),
            None => format!("{OWNER_PREFIX}{}", random_hex::<8>()),
        };
        let (remote, is_kept) = (Remote::new(url, config, &owner)?, Cell::new(hold.token.is_some()));
        Ok(Self { remote, owner, hold, is_kept, tether: OnceCell::new() })
    }

    /// A tool's result, be it a success or a failure. The gateway's questions are put to the person at the terminal.
    async fn tool(&self, name: &str, args: Fields, context: &Context) -> Result<Fields, Failure> {
        let can = if context.approver().is_some() { json!({ "elicitation": {} }) } else { json!({}) };
        let meta =
            json!({ VERSION_KEY: MODERN, "io.modelcontextprotocol/clientCapabilities": can, "progressToken": 1 });
        let mut params = json!({ "name": name, "arguments": args, "_meta": meta });
        loop {
            if context.cancel.is_cancelled() {
                return Err(failures::cancelled());
            }
            // Dropping the connection cancels the call.
            let result = context.cancel.run_until_cancelled(self.exchange(&params, context)).await;
            let result = result.ok_or_else(|| RemoteError::Unanswered("the call was interrupted".into()))??;
            let (Some(questions), Some(approver)) = (result["inputRequests"].as_object(), context.approver()) else {
                let fields = serde_json::from_str(result["content"][0]["text"].as_str().unwrap_or_default());
                return Ok(fields.map_err(|_| RemoteError::Unanswered("its reply is no result".into()))?);
            };
            params["requestState"] = result["requestState"].clone();
            for (key, question) in questions {
                let lines: Vec<_> =
                    question["params"]["message"].as_str().unwrap_or_default().lines().map(text::plain).collect();
                let verdict = approver.ask(&Question::from_text(lines.join("\n"))).await;
                params["inputResponses"][key] =
                    json!({ "action": "accept", "content": { "approve": verdict == Verdict::Approved } });
            }
        }
    }

    async fn exchange(&self, params: &Value, context: &Context) -> Result<Value, RemoteError> {
        let request = json!({ "jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params });
        let silent = |_| RemoteError::Unanswered("it has gone silent".into());
        let mut messages = timeout(SILENCE, self.remote.post(&request, None)).await.map_err(silent)??.messages;
        loop {
            let mut message =
                timeout(SILENCE, messages.next()).await.map_err(silent)?.ok_or_else(RemoteError::broken)?;
            if let Some(why) = message["error"]["message"].as_str() {
                return Err(RemoteError::Refused(text::brief(why, 300)));
            } else if message["id"] == 1 {
                return Ok(message["result"].take());
            }
            message["params"]["message"].as_str().inspect(|progress| context.progress.report(*progress));
        }
    }

    /// A tool that changes nothing, so that its outcome is never in doubt.
    async fn ask(&self, name: &str, args: Fields, context: &Context) -> Result<Fields, Failure> {
        let mut result = self.tool(name, args, context).await.map_err(|failure| match failure.code {
            Code::OutcomeUnknown => failures::unreachable("the gateway did not answer"),
            _ => failure,
        })?;
        if is_ok(&result) {
            return Ok(result);
        }
        let mut take = |key| result.shift_remove(key).unwrap_or_default();
        let [_, _, _, code, error, retryable] = ["ok", "action", "device", "code", "error", "retryable"].map(&mut take);
        let failure = failures::own(code.as_str().unwrap_or("gateway"), error.as_str().unwrap_or_default());
        Err(Failure { extra: Box::new(result), ..failure.retryable(retryable == true) })
    }

    /// The first page of a tool's result, with the list under one of `keys` continued from all the other pages.
    async fn pages(&self, name: &str, mut args: Fields, keys: &[&str], context: &Context) -> Result<Fields, Failure> {
        let mut whole = self.ask(name, args.clone(), context).await?;
        let mut next = whole.shift_remove("next_offset");
        while let Some(offset) = next.filter(|offset| offset.as_u64() > args.get("offset").and_then(Value::as_u64)) {
            args.insert("offset".into(), offset);
            let mut page = self.ask(name, args.clone(), context).await?;
            next = page.shift_remove("next_offset");
            for key in keys {
                if let (Some(Value::Array(all)), Some(Value::Array(more))) = (whole.get_mut(*key), page.get_mut(*key)) {
                    all.append(more);
                }
            }
        }
        Ok(whole)
    }

    /// What the gateway's list says of a device.
    async fn entry(&self, id: &str, context: &Context) -> Result<Value, Failure> {
        let list = self.pages("bmahs_devices", fields! { "query": id, "limit": 1000 }, &["devices"], context).await?;
        let mut devices = list.get("devices").and_then(Value::as_array).into_iter().flatten();
        Ok(devices.find(|device| device["id"] == id).cloned().unwrap_or_default())
    }

    async fn holds(&self, id: &str, context: &Context) -> bool {
        self.entry(id, context).await.is_ok_and(|entry| entry["occupied_by_gateway"] == true)
    }

    async fn occupy(&self, id: &str, given: Fields, context: &Context) -> Result<Fields, Failure> {
        let end = Instant::now() + Duration::from_secs(self.hold.wait.into());
        loop {
            let wait = end.saturating_duration_since(Instant::now()).as_secs_f64();
            let mut args = fields! { "wait": wait.min(MAX_WAIT as f64) };
            args.extend(self.hold.ttl.map(|ttl| ("ttl".to_owned(), ttl.into())));
            args.extend(given.clone());
            let result = self.send(id, common::OCCUPY, args, context).await?;
            if wait <= MAX_WAIT as f64 || is_ok(&result) || result.get("code") != Some(&"occupied".into()) {
                return Ok(result);
            }
        }
    }

    async fn send(&self, id: &str, action: &str, args: Fields, context: &Context) -> Result<Fields, Failure> {
        let calling = self.tool("bmahs_call", fields! { "device": id, "action": action, "args": args }, context);
        let limit = self.hold.timeout.filter(|_| action != common::OCCUPY).unwrap_or(Duration::MAX);
        timeout(limit, calling).await.map_err(|_| RemoteError::Unanswered("--timeout has passed".into()))?
    }

    async fn act(&self, hello: &Hello, action: &str, args: Args<'_>, context: &Context) -> Result<Fields, Failure> {
        let (id, operation) = (&**hello.id(), hello.operation(action));
        let args = match (args, operation) {
            (Args::Json(args) | Args::Tool(args), _) => args.clone(),
            (Args::Text(args), _) if action == common::OCCUPY => crate::session::occupy_operation().typed(args),
            (Args::Text(args), Some(operation)) => operation.typed(args),
            // The gateway says what is wrong with the action.
            (Args::Text(args), None) => args.iter().map(|(name, text)| (name.clone(), (&**text).into())).collect(),
        };
        if action == common::OCCUPY {
            return self.occupy(id, args, context).await;
        }
        let is_control = operation.is_some_and(|operation| !operation.read_only) && !common::contains(action);
        // Left to itself, the gateway occupies for its own time and does not wait.
        if is_control && (self.hold.ttl.is_some() || self.hold.wait > 0) {
            let mut occupied = self.occupy(id, Fields::new(), context).await?;
            if !is_ok(&occupied) {
                occupied.insert("action".into(), action.into());
                return Ok(occupied);
            }
        }
        self.send(id, action, args, context).await
    }

    async fn call_and_keep(
        &self,
        device: &str,
        action: &str,
        args: Args<'_>,
        context: &Context,
    ) -> Result<Fields, Failure> {
        let hello = self.menu(device, context).await?;
        let (id, is_brought) = (&**hello.id(), self.hold.token.is_some());
        let is_to_keep = self.hold.keep || action == common::OCCUPY;
        if !is_to_keep && !is_brought {
            self.tether.get_or_init(|| AbortOnDropHandle::new(tokio::spawn(self.remote.clone().tether())));
        }
        let was_held = is_brought && self.holds(id, context).await;
        let mut result = self.act(&hello, action, args, context).await.unwrap_or_else(|failure| {
            Report { device: Some(hello.id().clone()), ..Report::new(action, Err(failure)) }.into_fields()
        });
        if is_to_keep && self.holds(id, context).await {
            self.is_kept.set(true);
            result.insert("token".into(), self.owner.clone().into());
        } else if is_brought && !was_held {
            // A lease that the user brought stays theirs. One that replaced it, because it had ended, does not.
            let _ = self.send(id, common::RELEASE, Fields::new(), &self.context(Progress::default())).await;
        }
        Ok(result)
    }
}

#[async_trait(?Send)]
impl Caller for Shared {
    fn context(&self, progress: Progress) -> Context {
        Context { progress, ..Context::new(AGENT, SILENCE) }.with_approver(approval::terms().approver)
    }

    async fn call(&self, device: &str, action: &str, args: Args<'_>, context: &Context) -> Fields {
        let called = self.call_and_keep(device, action, args, context).await;
        called.unwrap_or_else(|failure| Report::new(action, Err(failure)).into_fields())
    }

    async fn menu(&self, device: &str, context: &Context) -> Result<Hello, Failure> {
        let mut described =
            self.pages("bmahs_describe", fields! { "device": device }, &["operations", "ops"], context).await?;
        // The gateway's word on the id, since that is what the next call will name.
        let id = described.get("device").cloned().unwrap_or_default();
        described.extend(fields! { "action": "hello", "id": id });
        Hello::parse(Value::from(described).to_string().as_bytes()).map_err(failures::unreachable)
    }

    /// The gateway has been listening all along.
    async fn listen(&self) {}

    async fn devices(&self, kinds: &str) -> Result<Vec<Fields>, Failure> {
        let (args, context) = (fields! { "type": kinds, "limit": 1000 }, self.context(Progress::default()));
        Ok(objects(self.pages("bmahs_devices", args, &["devices"], &context).await?.shift_remove("devices")))
    }

    async fn events(&self, kinds: &str, devices: &[String], cursor: &str) -> Result<(Vec<Fields>, String), Failure> {
        let args = fields! { "type": kinds, "devices": devices, "cursor": cursor };
        let mut page = self.ask("bmahs_wait", args, &self.context(Progress::default())).await?;
        let events = objects(page.shift_remove("events"));
        Ok((events, page.get("cursor").and_then(Value::as_str).unwrap_or_default().into()))
    }

    async fn close(&self) {
        if !self.is_kept.get() {
            self.remote.leave().await;
        }
    }
}

fn objects(list: Option<Value>) -> Vec<Fields> {
    list.and_then(|list| serde_json::from_value(list).ok()).unwrap_or_default()
}
