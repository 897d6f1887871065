//! An operation that is a Lua script. The script only asks; what it asks for is checked and done here.

mod helpers;
mod sandbox;

use std::{collections::VecDeque, sync::Arc, time::Duration};

use bmahs_device::Progress;
use bmahs_protocol::{Call, Failure};
use tokio::{
    task::spawn_blocking,
    time::{Instant, sleep, timeout_at},
};
use tokio_util::sync::{CancellationToken, DropGuard};

pub(super) use sandbox::Code;

use super::{Command, Output, bytes::Hex, command::MAX_VALUE};
use crate::{
    central::{Connection, Subscription},
    decode::{Key, Type},
    radio::{Error, Handle, Notification, Selector},
};
use sandbox::{Input, Machine, Request, explain};

/// Notifications that wait while the script listens to another characteristic.
const MAX_BACKLOG: usize = 1024;
const MAX_KEPT: usize = 128;

#[derive(Debug)]
pub struct Script {
    pub(super) library: Option<Code>,
    pub(super) code: Code,
    /// All that it may write to, so that every grant is checked before the first write.
    pub writes: Vec<Selector>,
    /// Subscribed before it starts.
    pub receives: Vec<Selector>,
}

/// A script, with what one call gives it.
pub struct Invocation<'a> {
    script: &'a Script,
    args: Vec<(String, Input)>,
    key: Option<Key>,
    progress: &'a Progress,
}

struct Run<'a> {
    connection: &'a mut Connection,
    writable: Vec<Handle>,
    subscribed: Vec<Handle>,
    replies: Subscription,
    backlog: VecDeque<Notification>,
    /// Held once a reply has not come in time.
    overdue: Option<DropGuard>,
    output: Output,
}

impl Command {
    /// Checks the arguments for its script, if it has one. `key` is the one that the operator gave the peripheral.
    pub fn invocation<'a>(
        &'a self,
        call: &Call,
        key: Option<Key>,
        progress: &'a Progress,
    ) -> Result<Option<Invocation<'a>>, Failure> {
        let Some(script) = &self.script else { return Ok(None) };
        let mut args = Vec::new();
        for parameter in &self.parameters {
            let (field, given) = (&parameter.field, call.args().get(&*parameter.field.name));
            let value = parameter.value(given);
            // Text and bytes need not fit one write, since a script can cut them up.
            if field.size().is_some() {
                parameter.encode(given, &mut Vec::new())?;
            }
            let input = match value.as_str().filter(|_| field.kind == Type::Hex).map(str::parse::<Hex>) {
                Some(Ok(bytes)) => Input::Bytes(bytes.0),
                Some(Err(_)) => return Err(Failure::bad_arg(format!("`{}`: give two hex digits a byte.", field.name))),
                None => Input::Plain(value.clone()),
            };
            args.push((field.name.to_string(), input));
        }
        Ok(Some(Invocation { script, args, key, progress }))
    }
}

impl Invocation<'_> {
    /// Runs the script in one turn. Dropping this stops it.
    pub async fn run(&self, connection: &mut Connection) -> Result<Output, Error> {
        let (mut writable, mut subscribed, mut replies) = (Vec::new(), Vec::new(), connection.subscription());
        for selector in &self.script.writes {
            let target = connection.table().find(selector)?;
            connection.may_write(target)?;
            writable.push(target.handle);
        }
        for selector in &self.script.receives {
            let handle = connection.table().find(selector)?.handle;
            connection.subscribe(&mut replies, handle).await?;
            subscribed.push(handle);
        }
        let stop = CancellationToken::new();
        let _stopper = stop.clone().drop_guard();
        let Script { library, code, .. } = self.script;
        let machine = Machine::new(library.as_ref(), code, &self.args, self.key.as_ref().map(Key::expose), stop);
        let machine = Arc::new(machine.map_err(fault)?);

        let mut run = Run {
            connection,
            writable,
            subscribed,
            replies,
            backlog: VecDeque::new(),
            overdue: None,
            output: Output::default(),
        };
        let mut answer = None;
        loop {
            let (machine, wrote_before) = (machine.clone(), run.connection.wrote());
            let request = spawn_blocking(move || machine.resume(answer)).await;
            let outcome = match request.map_err(mlua::Error::runtime).flatten() {
                Ok(Request::Done(results)) => return Ok(Output { results, ..run.output }),
                Ok(Request::Refused(reason)) => return Err(Error::Refused(reason)),
                Ok(request) => run.serve(request, self.progress).await,
                Err(error) => Err(fault(error)),
            };
            answer = outcome.map_err(|error| match error {
                Error::OutcomeUnknown(_) => error,
                _ if wrote_before => Error::OutcomeUnknown(Box::new(error)),
                _ => error,
            })?;
        }
    }
}

impl Run<'_> {
    async fn serve(&mut self, request: Request, progress: &Progress) -> Result<Option<Vec<u8>>, Error> {
        let mut answer = None;
        match request {
            Request::Write(to, value, response) => {
                let target = self.connection.table().find(&to)?.clone();
                if !self.writable.contains(&target.handle) {
                    return Err(mistake(format!("{to} is not among the operation's `writes`")));
                } else if !(1..=MAX_VALUE).contains(&value.len()) {
                    return Err(mistake(format!("a write takes 1 to {MAX_VALUE} bytes, not {}", value.len())));
                }
                self.output.confirmed = Some(self.connection.write(&target, value, response).await?);
            }
            Request::Read(from) => {
                answer = Some(self.connection.read(self.connection.table().find(&from)?.handle).await?)
            }
            Request::Receive { from, timeout, optional } => {
                answer = self.receive(from, timeout).await?;
                if answer.is_none() && !optional {
                    return Err(Error::TimedOut("waiting for the reply"));
                }
            }
            Request::Discard => {
                self.connection.settle().await?;
                self.replies.skip_waiting();
                self.backlog.clear();
            }
            Request::Sleep(duration) => sleep(duration).await,
            Request::Progress(message) => progress.report(message),
            Request::Keep(reading) => {
                self.output.readings.retain(|earlier| earlier.name != reading.name);
                if self.output.readings.len() >= MAX_KEPT {
                    return Err(mistake(format!("it may keep {MAX_KEPT} readings at most")));
                }
                self.output.readings.push(reading);
            }
            Request::Done(_) | Request::Refused(_) => unreachable!("these end the run"),
        }
        self.output.confirmed = self.output.confirmed.map(|confirmed| confirmed || answer.is_some());
        Ok(answer)
    }

    async fn receive(&mut self, from: Selector, timeout: Duration) -> Result<Option<Vec<u8>>, Error> {
        let handle = self.connection.table().find(&from)?.handle;
        if !self.subscribed.contains(&handle) {
            return Err(mistake(format!("{from} is not among the operation's `receives`")));
        }
        // If a reply may still be due when the turn ends, the link ends too, so that the next caller cannot get it.
        let (end, overdue) = (Instant::now() + timeout, self.connection.retire_unless_disarmed());
        let found = loop {
            if self.replies.dropped() > 0 || self.backlog.len() > MAX_BACKLOG {
                return Err(Error::Unexpected("notifications came faster than the script took them".into()));
            } else if let Some(index) = self.backlog.iter().position(|waiting| waiting.handle == handle) {
                break self.backlog.remove(index).map(|notification| notification.value);
            }
            let Ok(notification) = timeout_at(end, self.replies.next()).await else { break None };
            self.backlog.push_back(notification?);
        };
        overdue.disarm();
        if found.is_none() {
            self.overdue.get_or_insert_with(|| self.connection.retire_unless_disarmed());
        }
        Ok(found)
    }
}

fn fault(error: mlua::Error) -> Error {
    match explain(&error) {
        (Some(line), message) => Error::Unexpected(format!("the profile's script failed at line {line}: {message}")),
        (None, message) => mistake(message),
    }
}

fn mistake(message: String) -> Error {
    Error::Unexpected(format!("the profile's script failed: {message}"))
}
