//! What models do: calls by every route, good and bad, raced and cancelled.

use std::{sync::Arc, time::Duration};

use bmahs_device::{Code, Failure, LastCheck, Progress};
use bmahs_gateway::{
    Gateway,
    config::{Glob, Setting},
    policy::Rights,
    session::SessionOptions,
};
use bmahs_mcp::{config::ToolConfig, tools::Toolbox};
use futures_util::future::join_all;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use crate::{
    device::merged,
    judge,
    operator::Person,
    story::{CALL_TIMEOUT, HIDDEN, MAIN_CAST, NAMESAKES, UNSEEN},
    trouble::pause,
    world::{Call, Measure, chance, millis, now, pick, world},
};

pub struct Owner {
    pub toolbox: Arc<Toolbox>,
    pub agent: String,
    kind: Kind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Full,
    ReadOnly,
    /// Its token allows `*__set` alone.
    Narrow,
}

/// Owners come and go in one seat until the storm is over. Returns the last, who stays.
pub async fn seat(gateway: Arc<Gateway>, tools: ToolConfig, seat: usize) -> Owner {
    for turn in 0.. {
        let kind = pick(if chance(75) { &[Kind::Full] } else { &[Kind::ReadOnly, Kind::Narrow] });
        let owner = Owner::new(&gateway, &tools, format!("owner-{seat}-{turn}"), kind);
        let staying = async {
            let is_leaving = pause(millis(0..120_000)).await;
            if is_leaving {
                // A shared gateway takes a moment to notice that a token has been revoked.
                if chance(50) {
                    world().order(Measure::Revoke(owner.agent.clone()));
                    sleep(millis(0..2_000)).await;
                }
                owner.leave().await;
            }
            is_leaving
        };
        if let (false, ()) = tokio::join!(staying, owner.work()) {
            return owner;
        }
    }
    unreachable!()
}

impl Owner {
    pub fn new(gateway: &Arc<Gateway>, tools: &ToolConfig, agent: String, kind: Kind) -> Self {
        let allow = (kind == Kind::Narrow).then(|| Glob::from_text("*__set").unwrap());
        let rights = Rights { read_only: kind == Kind::ReadOnly, allow: Vec::from_iter(allow), ..Rights::default() };
        tell!("{agent} comes, with {kind:?} rights");
        let holder = agent.clone();
        let credential = LastCheck::new(move || {
            if world().is_revoked(&holder) {
                return Err(Failure::new(Code::from_name("gateway"), "Revoked.").with("reason", "revoked"));
            }
            Ok(())
        });
        let terms =
            SessionOptions { rights, credential, approver: Some(Arc::new(Person)), ..SessionOptions::default() };
        Self {
            toolbox: Toolbox::new(bmahs_gateway::owner::Owner::new(gateway, &agent, terms), tools.clone()),
            agent,
            kind,
        }
    }

    pub async fn leave(&self) {
        tell!("{} leaves", self.agent);
        world().departures.insert(self.agent.clone(), now());
        let closing = timeout(Duration::from_secs(2), self.toolbox.session().close());
        promise!(5, closing.await.is_ok(), "{} took over 2 s to leave", self.agent);
    }

    /// Calls a tool, and judges what any answer must satisfy. Says too whether the call was cancelled.
    pub async fn ask(&self, tool: &str, args: Value, cancel_after: Option<Duration>) -> (Value, bool) {
        self.ask_for(&[], tool, args, cancel_after).await
    }

    /// Does what [`ask`](Self::ask) does, for a tool call that stands for the calls of these `numbers`.
    async fn ask_for(
        &self,
        numbers: &[usize],
        tool: &str,
        args: Value,
        cancel_after: Option<Duration>,
    ) -> (Value, bool) {
        tell!("{} asks {tool} {args}, to cancel after {cancel_after:?}", self.agent);
        let context = self.toolbox.session().context(Progress::default());
        let cancelling = async {
            sleep(cancel_after.unwrap_or(30 * CALL_TIMEOUT)).await;
            context.cancel.cancel();
            for n in numbers {
                world().calls[*n].cancelled = Some(now());
            }
            assert!(cancel_after.is_some(), "{} has had no answer to {tool} {args}", self.agent);
            sleep(6 * CALL_TIMEOUT).await;
            panic!("{} has cancelled {tool} {args}, and it goes on", self.agent)
        };
        let answer = tokio::select! {
            biased;
            answer = self.toolbox.call(tool, args.as_object().unwrap(), &context) => answer,
            never = cancelling => never,
        };
        let answer = answer.map_or(json!({ "ok": false, "code": "no-tool" }), |answer| answer.fields.into());
        tell!("{} gets {} for {tool} {args}", self.agent, judge::code(&answer));
        self.read(&answer.to_string(), &format!("{tool} {args}"));
        (answer, context.cancel.is_cancelled())
    }

    pub async fn devices(&self) -> Vec<Value> {
        serde_json::from_value(self.ask("bmahs_devices", json!({ "detail": true }), None).await.0["devices"].take())
            .unwrap()
    }

    /// One call that nothing forbids, by the device's id.
    pub async fn plainly(&self, id: &str, action: &'static str) -> Value {
        let (n, args) = self.note(id, action, None);
        self.send(n, "bmahs_call", json!({ "device": id, "action": action, "args": args }), None).await
    }

    async fn work(&self) {
        // Most calls go to a few devices, so that they race.
        let ids: Vec<_> = world().units.iter().map(|unit| unit.id.clone()).collect();
        let favourites = [(); 3].map(|()| fastrand::usize(..MAIN_CAST));
        let target = || &*ids[if chance(80) { pick(&favourites) } else { fastrand::usize(..ids.len()) }];
        let working = async |longest_thought| {
            while pause(millis(0..if chance(4) { 40_000 } else { longest_thought })).await && !self.has_left() {
                let id = target();
                join_all((0..pick(&[1, 1, 2, 4])).map(|_| self.act(id, target()))).await;
            }
        };
        tokio::join!(working(4_000), working(12_000));
    }

    async fn act(&self, id: &str, other: &str) {
        sleep(millis(0..pick(&[1, 30]))).await;
        if self.has_left() {
            return;
        }
        let cancel_after = chance(15).then(|| millis(0..pick(&[4, 30, 300, 3_000])));
        match fastrand::u8(..100) {
            0..60 => self.operate(id, cancel_after).await,
            60..70 => {
                let (ttl, wait) = (pick(&[10, 25, 9999]), pick(&[0, 0, 3]));
                let (n, _) = self.note(id, "occupy", None);
                world().calls[n].wait = wait;
                self.send(n, "bmahs_occupy", json!({ "device": id, "ttl": ttl, "wait": wait }), cancel_after).await;
            }
            70..84 => {
                for _ in 0..2 {
                    let (n, _) = self.note(id, "release", None);
                    let answer = self.send(n, "bmahs_release", json!({ "device": id }), cancel_after).await;
                    if !matches!(judge::code(&answer), "unreachable" | "outcome-unknown" | "busy") || self.has_left() {
                        break;
                    }
                }
            }
            84..90 => self.batch([id, other], cancel_after).await,
            90..93 => drop(self.ask("bmahs_wait", json!({ "device": id, "seconds": 8 }), cancel_after).await),
            93..95 => drop(self.ask("bmahs_wait", json!({ "cursor": "0", "kinds": ["left"] }), cancel_after).await),
            95..97 => drop(self.ask("bmahs_describe", json!({ "device": id }), cancel_after).await),
            97 => drop(self.ask(pick(&["bmahs_refresh", "bmahs_devices"]), json!({}), cancel_after).await),
            _ => {
                let tools = self.toolbox.list().await;
                self.read(&tools.iter().map(|tool| &*tool.name).collect::<String>(), "");
                judge::tools(&tools, self.kind);
            }
        }
    }

    async fn operate(&self, id: &str, cancel_after: Option<Duration>) {
        let action = pick(&["set", "set", "set", "set", "move", "move", "status", "status", "blink", "unlock"]);
        let (n, mut args) = self.note(id, action, None);
        let bar = |promise| world().calls[n].barred_by = Some(promise);
        if action == "set" && chance(15) {
            let wrong = [
                json!({ "level": 101 }),
                json!({ "level": 1.5 }),
                json!({ "level": "high" }),
                json!({ "colour": "red" }),
                json!({ "agent": "someone" }),
                json!({ "token": "stolen" }),
                json!({ "action": "unlock" }),
            ];
            args = merged(args, fastrand::choice(wrong).unwrap());
            bar(4);
        } else if action == "set" && chance(15) {
            args["level"] = args["level"].to_string().into();
            world().calls[n].is_repaired = true;
        }
        let (device, spelt) = match fastrand::u8(..20) {
            0 => (id[1..].to_owned(), action.to_owned()),
            1 => (id.to_owned(), format!("{action}s")),
            2..5 => (format!(" THE {id} "), action.to_owned()),
            5 => (NAMESAKES.to_owned(), action.to_owned()),
            _ => (id.to_owned(), action.to_owned()),
        };
        let is_named = || world().original(id).unwrap().name.eq_ignore_ascii_case(device.trim()) && device != NAMESAKES;
        if spelt != action || (device != id && !is_named()) {
            bar(1);
        }
        if device == id && chance(40) {
            self.send(n, &format!("{id}__{spelt}"), args, cancel_after).await;
        } else {
            let tool = if chance(if action == "status" { 50 } else { 3 }) { "bmahs_read" } else { "bmahs_call" };
            if tool == "bmahs_read" && action != "status" {
                bar(7);
            }
            self.send(n, tool, json!({ "device": device, "action": spelt, "args": args }), cancel_after).await;
        }
    }

    async fn batch(&self, ids: [&str; 2], cancel_after: Option<Duration>) {
        let (mut numbers, mut steps) = (Vec::<usize>::new(), Vec::new());
        for _ in 0..fastrand::u8(2..6) {
            let (id, action) = (pick(&ids), pick(&["set", "set", "move", "status"]));
            let after = numbers.iter().copied().rfind(|earlier| world().calls[*earlier].id == id);
            let (n, args) = self.note(id, action, after);
            numbers.push(n);
            steps.push(json!({ "device": id, "action": action, "args": args }));
        }
        let (answer, was_cancelled) =
            self.ask_for(&numbers, "bmahs_batch", json!({ "calls": steps }), cancel_after).await;
        for (step, n) in numbers.into_iter().enumerate() {
            judge::answer(&mut world(), n, answer["results"].get(step).unwrap_or(&answer), was_cancelled);
        }
    }

    async fn send(&self, n: usize, tool: &str, args: Value, cancel_after: Option<Duration>) -> Value {
        let (answer, was_cancelled) = self.ask_for(&[n], tool, args, cancel_after).await;
        judge::answer(&mut world(), n, &answer, was_cancelled);
        answer
    }

    /// Records a call that is about to be made, and gives its number and arguments.
    fn note(&self, id: &str, action: &'static str, after: Option<usize>) -> (usize, Value) {
        let calls = &mut world().calls;
        let n = calls.len();
        let args = if action == "set" { json!({ "n": n, "level": fastrand::u8(..=100) }) } else { json!({ "n": n }) };
        let is_allowed = match self.kind {
            Kind::Full => action != "unlock",
            Kind::ReadOnly => matches!(action, "status" | "release"),
            Kind::Narrow => matches!(action, "set" | "occupy" | "release") && id != UNSEEN,
        };
        let (barred_by, owner) = ((!is_allowed || id == HIDDEN).then_some(7), self.agent.clone());
        let call = Call { owner, id: id.into(), action, args: args.clone(), barred_by, after, ..Call::default() };
        calls.push(Call { began: now(), may_occupy: self.kind != Kind::ReadOnly, ..call });
        (n, args)
    }

    /// Judges any text that the model is shown in answer to `asked`.
    fn read(&self, shown: &str, asked: &str) {
        judge::no_secret(shown, &self.agent);
        for id in [HIDDEN].into_iter().chain((self.kind == Kind::Narrow).then_some(UNSEEN)) {
            // An answer may repeat what was asked, and the candidates for a near miss must not complete it.
            let is_shown = shown.contains(&format!("{id} (")) || (shown.contains(id) && !asked.contains(id));
            promise!(7, !is_shown, "{} was told of {id}: {shown}", self.agent);
        }
    }

    fn has_left(&self) -> bool {
        world().departures.contains_key(&self.agent)
    }
}
