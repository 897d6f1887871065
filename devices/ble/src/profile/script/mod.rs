//! An operation that is a Lua script. The script only asks; what it asks for is checked and done here.

mod helpers;
mod mask;
mod sandbox;
mod values;

use std::{sync::Arc, time::Duration};

use bmahs_ble_decode::{
    Key, MAX_VALUE, Reading, Selector, Type,
    profile::{Hex, Parameter, Script},
};
use bmahs_device::Progress;
use bmahs_protocol::{Call, Failure};
use serde_json::Value;
use tokio::{
    task::spawn_blocking,
    time::{Instant, sleep},
};
use tokio_util::sync::CancellationToken;

pub(super) use self::sandbox::check_syntax;
use self::{
    sandbox::{Sandbox, ScriptRequest, ScriptState, line_and_message},
    values::ScriptArgument,
};
use super::{CommandOutput, dialogue::Dialogue};
use crate::{
    central::Connection,
    radio::{Error, Handle},
};

const MAX_KEPT_READINGS: usize = 128;

/// A script, with what one call gives it.
pub struct ScriptCall<'a> {
    script: &'a Script,
    args: Vec<(String, ScriptArgument)>,
    key: Option<Key>,
    progress: &'a Progress,
}

/// Carries out a script's requests on a link.
struct ScriptRunner<'a> {
    dialogue: Dialogue<'a>,
    writable: Vec<Handle>,
    subscribed: Vec<Handle>,
    progress: &'a Progress,
    output: CommandOutput,
}

impl<'a> ScriptCall<'a> {
    /// Checks the arguments for a script. `key` is the one that the operator gave the peripheral.
    pub fn new(
        script: &'a Script,
        parameters: &[Parameter],
        call: &Call,
        key: Option<Key>,
        progress: &'a Progress,
    ) -> Result<Self, Failure> {
        let mut args = Vec::new();
        for parameter in parameters {
            let name = &*parameter.field.name;
            args.push((name.to_owned(), check_argument(parameter, call.args().get(name))?));
        }
        Ok(Self { script, args, key, progress })
    }

    /// Runs the script in one turn. Dropping the future stops it.
    pub async fn run(&self, connection: &mut Connection) -> Result<CommandOutput, Error> {
        let mut runner = ScriptRunner::open(self.script, connection, self.progress).await?;
        let stop = CancellationToken::new();
        let _stops_on_drop = stop.clone().drop_guard();
        let sandbox = Sandbox::new(self.script, &self.args, self.key.as_ref().map(Key::expose), stop);
        let sandbox = Arc::new(sandbox.map_err(lua_failure)?);

        let mut answer = None;
        loop {
            let has_written = runner.dialogue.connection.wrote();
            let outcome = match resume(sandbox.clone(), answer).await {
                Ok(ScriptState::Done(results)) => return Ok(CommandOutput { results, ..runner.output }),
                Ok(ScriptState::Refused(reason)) => return Err(Error::Refused(reason)),
                Ok(ScriptState::Asking(request)) => runner.serve(request).await,
                Err(error) => Err(lua_failure(error)),
            };
            answer = match outcome {
                Ok(answer) => answer,
                Err(error @ Error::OutcomeUnknown(_)) => return Err(error),
                Err(error) if has_written => return Err(Error::OutcomeUnknown(Box::new(error))),
                Err(error) => return Err(error),
            };
        }
    }
}

impl<'a> ScriptRunner<'a> {
    /// Checks that every write which the script declares is allowed, and subscribes to what it receives from.
    async fn open(script: &Script, connection: &'a mut Connection, progress: &'a Progress) -> Result<Self, Error> {
        let mut writable = Vec::new();
        for selector in &script.writes {
            let target = connection.table().find(selector)?;
            connection.may_write(target)?;
            writable.push(target.handle);
        }
        let mut subscribed = Vec::new();
        for selector in &script.receives {
            subscribed.push(connection.table().find(selector)?.handle);
        }
        let dialogue = Dialogue::open(connection, &subscribed).await?;
        Ok(Self { dialogue, writable, subscribed, progress, output: CommandOutput::default() })
    }

    /// Carries out a request, and returns the peripheral's answer if there is one.
    async fn serve(&mut self, request: ScriptRequest) -> Result<Option<Vec<u8>>, Error> {
        let mut answer = None;
        match request {
            ScriptRequest::Write { to, value, response } => self.write(to, value, response).await?,
            ScriptRequest::Read(from) => {
                let handle = self.dialogue.connection.table().find(&from)?.handle;
                answer = Some(self.dialogue.connection.read(handle).await?);
            }
            ScriptRequest::Receive { from, timeout, is_optional } => {
                answer = self.receive(from, timeout, is_optional).await?;
            }
            ScriptRequest::Discard => self.dialogue.discard(),
            ScriptRequest::Sleep(duration) => sleep(duration).await,
            ScriptRequest::Progress(message) => self.progress.report(message),
            ScriptRequest::Keep(reading) => self.keep(reading)?,
        }
        if answer.is_some() {
            self.output.note_answer();
        }
        Ok(answer)
    }

    async fn write(&mut self, to: Selector, value: Vec<u8>, response: Option<bool>) -> Result<(), Error> {
        let connection = &mut *self.dialogue.connection;
        let target = connection.table().find(&to)?.clone();
        if !self.writable.contains(&target.handle) {
            return Err(script_failure(format!("{to} is not among the operation's `writes`")));
        }
        if !(1..=MAX_VALUE).contains(&value.len()) {
            return Err(script_failure(format!("a write takes 1 to {MAX_VALUE} bytes, not {}", value.len())));
        }
        self.output.confirmed = Some(connection.write(&target, value, response).await?);
        Ok(())
    }

    async fn receive(
        &mut self,
        from: Selector,
        timeout: Duration,
        is_optional: bool,
    ) -> Result<Option<Vec<u8>>, Error> {
        let handle = self.dialogue.connection.table().find(&from)?.handle;
        if !self.subscribed.contains(&handle) {
            return Err(script_failure(format!("{from} is not among the operation's `receives`")));
        }
        let answer = self.dialogue.receive(handle, Instant::now() + timeout).await?;
        if answer.is_none() {
            self.dialogue.note_missing_reply(is_optional)?;
        }
        Ok(answer)
    }

    fn keep(&mut self, reading: Reading) -> Result<(), Error> {
        self.output.readings.retain(|earlier| earlier.name != reading.name);
        if self.output.readings.len() >= MAX_KEPT_READINGS {
            return Err(script_failure(format!("it may keep {MAX_KEPT_READINGS} readings at most")));
        }
        self.output.readings.push(reading);
        Ok(())
    }
}

fn check_argument(parameter: &Parameter, given: Option<&Value>) -> Result<ScriptArgument, Failure> {
    let field = &parameter.field;
    // Text and bytes need not fit one write, since a script can cut them up.
    if field.size().is_some() {
        parameter.encode(given, &mut Vec::new())?;
    }
    match parameter.value(given) {
        Value::String(text) if field.kind == Type::Hex => match text.parse::<Hex>() {
            Ok(Hex(bytes)) => Ok(ScriptArgument::Bytes(bytes)),
            Err(_) => Err(Failure::bad_arg(format!("`{}`: give two hex digits a byte.", field.name))),
        },
        value => Ok(ScriptArgument::Json(value.clone())),
    }
}

/// Lets the script compute on another thread until it asks for something or ends.
async fn resume(sandbox: Arc<Sandbox>, answer: Option<Vec<u8>>) -> mlua::Result<ScriptState> {
    spawn_blocking(move || sandbox.resume(answer)).await.map_err(mlua::Error::runtime)?
}

fn lua_failure(error: mlua::Error) -> Error {
    match line_and_message(&error) {
        (Some(line), message) => Error::Unexpected(format!("the profile's script failed at line {line}: {message}")),
        (None, message) => script_failure(message),
    }
}

fn script_failure(message: String) -> Error {
    Error::Unexpected(format!("the profile's script failed: {message}"))
}
