//! An operation that is a Lua script. The script only asks; what it asks for is checked and done here.

mod helpers;
mod mask;
mod sandbox;

use std::sync::Arc;

use bmahs_device::Progress;
use bmahs_protocol::{Call, Failure};
use tokio::{
    task::spawn_blocking,
    time::{Instant, sleep},
};
use tokio_util::sync::CancellationToken;

pub(super) use sandbox::check_syntax;

use bmahs_ble_decode::{
    Key, MAX_VALUE, Type,
    profile::{Command, Hex, Script},
};

use super::{Output, dialogue::Dialogue};
use crate::{
    central::Connection,
    radio::{Error, Handle},
};
use sandbox::{Input, Machine, Request, explain};

const MAX_KEPT: usize = 128;

/// A script, with what one call gives it.
pub struct Invocation<'a> {
    script: &'a Script,
    args: Vec<(String, Input)>,
    key: Option<Key>,
    progress: &'a Progress,
}

struct Run<'a> {
    dialogue: Dialogue<'a>,
    writable: Vec<Handle>,
    subscribed: Vec<Handle>,
    output: Output,
}

impl<'a> Invocation<'a> {
    /// Checks the arguments for the command's script, if it has one. `key` is the one that the operator gave the peripheral.
    pub fn new(
        command: &'a Command,
        call: &Call,
        key: Option<Key>,
        progress: &'a Progress,
    ) -> Result<Option<Self>, Failure> {
        let Some(script) = &command.script else { return Ok(None) };
        let mut args = Vec::new();
        for parameter in &command.parameters {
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
        Ok(Some(Self { script, args, key, progress }))
    }

    /// Runs the script in one turn. Dropping this stops it.
    pub async fn run(&self, connection: &mut Connection) -> Result<Output, Error> {
        let (mut writable, mut subscribed) = (Vec::new(), Vec::new());
        for selector in &self.script.writes {
            let target = connection.table().find(selector)?;
            connection.may_write(target)?;
            writable.push(target.handle);
        }
        for selector in &self.script.receives {
            subscribed.push(connection.table().find(selector)?.handle);
        }
        let dialogue = Dialogue::open(connection, &subscribed).await?;
        let stop = CancellationToken::new();
        let _stopper = stop.clone().drop_guard();
        let Script { library, code, .. } = self.script;
        let machine = Machine::new(library.as_ref(), code, &self.args, self.key.as_ref().map(Key::expose), stop);
        let machine = Arc::new(machine.map_err(fault)?);

        let mut run = Run { dialogue, writable, subscribed, output: Output::default() };
        let mut answer = None;
        loop {
            let (machine, wrote_before) = (machine.clone(), run.dialogue.connection.wrote());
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
        let (connection, mut answer) = (&mut *self.dialogue.connection, None);
        match request {
            Request::Write(to, value, response) => {
                let target = connection.table().find(&to)?.clone();
                if !self.writable.contains(&target.handle) {
                    return Err(mistake(format!("{to} is not among the operation's `writes`")));
                } else if !(1..=MAX_VALUE).contains(&value.len()) {
                    return Err(mistake(format!("a write takes 1 to {MAX_VALUE} bytes, not {}", value.len())));
                }
                self.output.confirmed = Some(connection.write(&target, value, response).await?);
            }
            Request::Read(from) => answer = Some(connection.read(connection.table().find(&from)?.handle).await?),
            Request::Receive { from, timeout, optional } => {
                let handle = connection.table().find(&from)?.handle;
                if !self.subscribed.contains(&handle) {
                    return Err(mistake(format!("{from} is not among the operation's `receives`")));
                }
                answer = self.dialogue.next(handle, Instant::now() + timeout).await?;
                if answer.is_none() {
                    self.dialogue.go_without(optional)?;
                }
            }
            Request::Discard => self.dialogue.discard(),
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
