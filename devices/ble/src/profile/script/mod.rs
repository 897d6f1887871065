//! An operation that is a Lua script. The script only asks; what it asks for is checked and done here.

mod helpers;
mod mask;
mod sandbox;
mod values;

use std::{sync::Arc, time::Duration};

use bmahs_ble_decode::{
    Key, MAX_VALUE, Reading, Selector, Type,
    profile::{Alternatives, Hex, Parameter, Script},
};
use bmahs_device::Progress;
use bmahs_protocol::{Call, Failure, Fields};
use serde_json::Value;
use tokio::{
    task::spawn_blocking,
    time::{Instant, timeout_at},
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
    radio::{Characteristic, Error, Handle},
};

const MAX_KEPT_READINGS: usize = 128;

/// A script, with what one call gives it.
pub struct ScriptCall<'a> {
    script: &'a Script,
    args: Vec<(String, ScriptArgument)>,
    inputs: ScriptInputs,
}

/// What a script gets from its peripheral and its caller, beside the arguments.
#[derive(Default)]
pub struct ScriptInputs {
    /// The operator gave the peripheral this key.
    pub key: Option<Key>,
    /// These are the peripheral's latest readings.
    pub readings: Vec<(String, Value)>,
    pub progress: Progress,
    /// A script that has an `on_abort` is ended between two requests once this is cancelled, or the deadline has come.
    /// Dropping it in the middle of one would cost the link, which is needed for stopping.
    pub cancel: CancellationToken,
    pub deadline: Option<Instant>,
    /// This ends it in the same way, and is cancelled when the peripheral is stopped by another call.
    pub stop: CancellationToken,
}

/// Carries out a script's requests on a link.
struct ScriptRunner<'a> {
    script: &'a Script,
    inputs: &'a ScriptInputs,
    dialogue: Dialogue<'a>,
    writable: Vec<Handle>,
    subscribed: Vec<Handle>,
    output: CommandOutput,
}

impl<'a> ScriptCall<'a> {
    /// Checks the arguments for a script.
    pub fn new(
        script: &'a Script,
        parameters: &[Parameter],
        call: &Call,
        inputs: ScriptInputs,
    ) -> Result<Self, Failure> {
        let mut args = Vec::new();
        for parameter in parameters {
            let name = &*parameter.field.name;
            args.push((name.to_owned(), check_argument(parameter, call.args().get(name))?));
        }
        Ok(Self { script, args, inputs })
    }

    /// Runs the script in one turn. Dropping the future stops it.
    pub async fn run(&self, connection: &mut Connection) -> Result<CommandOutput, Error> {
        let mut runner = ScriptRunner::open(self.script, &self.inputs, connection).await?;
        match self.run_to_end(&mut runner).await {
            Ok(results) => Ok(CommandOutput { results, ..runner.output }),
            Err(error) => Err(runner.abort(error).await),
        }
    }

    async fn run_to_end(&self, runner: &mut ScriptRunner<'_>) -> Result<Fields, Error> {
        let stop = CancellationToken::new();
        let _stops_on_drop = stop.clone().drop_guard();
        let key = self.inputs.key.as_ref().map(Key::expose);
        let sandbox = Sandbox::new(self.script, &self.args, &self.inputs.readings, key, stop);
        let sandbox = Arc::new(sandbox.map_err(lua_failure)?);

        let mut answer = None;
        loop {
            let has_written = runner.dialogue.connection.wrote();
            let outcome = match resume(sandbox.clone(), answer).await {
                Ok(ScriptState::Done(results)) => return Ok(results),
                Ok(ScriptState::Refused(reason)) => return Err(Error::Refused(reason)),
                Ok(ScriptState::Asking(_)) if self.inputs.stop.is_cancelled() => {
                    Err(Error::Unexpected("`stop` was called, or the call ahead of this one was cut short".into()))
                }
                Ok(ScriptState::Asking(_)) if has_written && self.inputs.cancel.is_cancelled() => {
                    Err(Error::Interrupted)
                }
                Ok(ScriptState::Asking(_)) if self.inputs.is_interrupted() => {
                    Err(Error::TimedOut("finishing the operation"))
                }
                Ok(ScriptState::Asking(request)) => runner.serve(request).await,
                Err(error) => Err(lua_failure(error)),
            };
            answer = match outcome {
                Ok(answer) => answer,
                Err(error @ Error::OutcomeUnknown(_)) => return Err(error),
                // The refusal's own words would say that nothing was sent.
                Err(Error::Denied(_)) if has_written => {
                    return Err(Error::OutcomeUnknown(Box::new(Error::Interrupted)));
                }
                Err(error) if has_written => return Err(Error::OutcomeUnknown(Box::new(error))),
                Err(error) => return Err(error),
            };
        }
    }
}

impl ScriptInputs {
    fn is_interrupted(&self) -> bool {
        self.cancel.is_cancelled() || self.deadline.is_some_and(|deadline| deadline <= Instant::now())
    }

    /// Sleeps for that long, or until the script is interrupted.
    async fn sleep(&self, duration: Duration) {
        let end = Instant::now() + duration;
        let interrupted = self.stop.run_until_cancelled(self.cancel.cancelled());
        _ = timeout_at(self.deadline.map_or(end, |deadline| deadline.min(end)), interrupted).await;
    }
}

impl<'a> ScriptRunner<'a> {
    /// Checks that every write which the script declares is allowed, and subscribes to what it receives from.
    async fn open(script: &'a Script, inputs: &'a ScriptInputs, connection: &'a mut Connection) -> Result<Self, Error> {
        let mut writable = Vec::new();
        for alternatives in &script.writes {
            let target = find_one_of(alternatives, connection)?;
            connection.may_write(target)?;
            writable.push(target.handle);
        }
        // What could not be stopped must not be started.
        for abort in &script.on_abort {
            connection.check_write(connection.table().find(&abort.write)?, &abort.value.0, None)?;
        }
        let mut subscribed = Vec::new();
        for alternatives in &script.receives {
            subscribed.push(find_one_of(alternatives, connection)?.handle);
        }
        let dialogue = Dialogue::open(connection, &subscribed).await?;
        Ok(Self { script, inputs, dialogue, writable, subscribed, output: CommandOutput::default() })
    }

    /// Sends the script's `on_abort` if anything was written, and returns the error with what became of that.
    async fn abort(&mut self, error: Error) -> Error {
        if self.script.on_abort.is_empty() || !self.dialogue.connection.wrote() {
            return error;
        }
        let stopping = match self.send_abort_writes().await {
            Ok(()) => "It was told to stop".to_owned(),
            Err(error) => format!("It could not be told to stop: {}", cause_of(error)),
        };
        Error::OutcomeUnknown(Box::new(Error::Unexpected(format!("{}. {stopping}", cause_of(error)))))
    }

    async fn send_abort_writes(&mut self) -> Result<(), Error> {
        let connection = &mut *self.dialogue.connection;
        // A pause, a cancellation or a lost grant is the very reason for these writes, so it must not hold them back.
        connection.begin_stopping();
        for abort in &self.script.on_abort {
            let target = connection.table().find(&abort.write)?.clone();
            connection.write(&target, abort.value.0.clone(), None).await?;
        }
        Ok(())
    }

    /// Finds the characteristic that the script means, which may be an alternative to the one that it names.
    fn find(&self, selector: Selector) -> Result<&Characteristic, Error> {
        let mut declared = self.script.writes.iter().chain(&self.script.receives);
        match declared.find(|alternatives| alternatives.name() == selector) {
            Some(alternatives) => find_one_of(alternatives, self.dialogue.connection),
            None => self.dialogue.connection.table().find(&selector),
        }
    }

    /// Carries out a request, and returns the peripheral's answer if there is one.
    async fn serve(&mut self, request: ScriptRequest) -> Result<Option<Vec<u8>>, Error> {
        let mut answer = None;
        match request {
            ScriptRequest::Write { to, value, response } => self.write(to, value, response).await?,
            ScriptRequest::Read(from) => {
                let handle = self.find(from)?.handle;
                answer = Some(self.dialogue.connection.read(handle).await?);
            }
            ScriptRequest::Receive { from, timeout, is_optional } => {
                answer = self.receive(from, timeout, is_optional).await?;
            }
            // The table is no answer from the peripheral, so it confirms nothing.
            ScriptRequest::Has(selector) => return Ok(self.find(selector).is_ok().then(Vec::new)),
            ScriptRequest::Discard => self.dialogue.discard(),
            ScriptRequest::Sleep(duration) => self.inputs.sleep(duration).await,
            ScriptRequest::Progress(message) => self.inputs.progress.report(message),
            ScriptRequest::Keep(reading) => self.keep(reading)?,
        }
        if answer.is_some() {
            self.output.note_answer();
        }
        Ok(answer)
    }

    async fn write(&mut self, to: Selector, value: Vec<u8>, response: Option<bool>) -> Result<(), Error> {
        let target = self.find(to)?.clone();
        if !self.writable.contains(&target.handle) {
            return Err(script_failure(format!("{to} is not among the operation's `writes`")));
        }
        if !(1..=MAX_VALUE).contains(&value.len()) {
            return Err(script_failure(format!("a write takes 1 to {MAX_VALUE} bytes, not {}", value.len())));
        }
        self.output.confirmed = Some(self.dialogue.connection.write(&target, value, response).await?);
        Ok(())
    }

    async fn receive(
        &mut self,
        from: Selector,
        timeout: Duration,
        is_optional: bool,
    ) -> Result<Option<Vec<u8>>, Error> {
        let handle = self.find(from)?.handle;
        if !self.subscribed.contains(&handle) {
            return Err(script_failure(format!("{from} is not among the operation's `receives`")));
        }
        let answer = self.dialogue.receive(handle, Instant::now() + timeout).await?;
        if answer.is_none() {
            self.dialogue.note_missing_reply(is_optional)?;
        }
        Ok(answer)
    }

    fn keep(&mut self, mut reading: Reading) -> Result<(), Error> {
        if let Some(declared) = self.script.keeps.iter().find(|field| field.name == reading.name) {
            reading.unit.clone_from(&declared.unit);
        }
        self.output.readings.retain(|earlier| earlier.name != reading.name);
        if self.output.readings.len() >= MAX_KEPT_READINGS {
            return Err(script_failure(format!("it may keep {MAX_KEPT_READINGS} readings at most")));
        }
        self.output.readings.push(reading);
        Ok(())
    }
}

fn find_one_of<'a>(alternatives: &Alternatives, connection: &'a Connection) -> Result<&'a Characteristic, Error> {
    let table = connection.table();
    table.find(&alternatives.choose(|selector| table.find(selector).is_ok()))
}

fn cause_of(error: Error) -> Error {
    match error {
        Error::OutcomeUnknown(cause) => *cause,
        error => error,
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
