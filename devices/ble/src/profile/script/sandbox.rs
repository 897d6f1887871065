//! The Lua interpreter of one call. It computes until the script asks for something, and can do nothing itself.

use std::{
    sync::atomic::{AtomicU32, Ordering},
    time::Duration,
};

use bmahs_ble_decode::{
    Reading, Selector,
    profile::{Code, Script, check_name},
};
use bmahs_protocol::{Fields, fields};
use mlua::{
    BString, Function, HookTriggers, Lua, LuaOptions, MultiValue, StdLib, Table, Thread, VmState, chunk::ChunkMode,
};
use serde_json::Value;
use tokio_util::sync::CancellationToken;

use super::{
    helpers,
    mask::KeyMask,
    values::{ScriptArgument, to_json},
};
use crate::profile::shipped::FILES;

const MAX_MEMORY: usize = 16 << 20;
/// Work is counted and not timed, so that a script which runs on one machine runs on a slower one.
const MAX_INSTRUCTIONS: u32 = 50_000_000;
/// One instruction may copy megabytes, so a cancellation is looked for often.
const INSTRUCTIONS_BETWEEN_CHECKS: u32 = 200;
/// Both sizes are in bytes, roughly as JSON.
const MAX_RESULT_SIZE: usize = 64 * 1024;
const MAX_READING_SIZE: usize = 2048;
/// This limits a progress message, a refusal and a unit.
const MAX_TEXT_CHARS: usize = 200;
const MAX_ERROR_CHARS: usize = 300;
const DEFAULT_RECEIVE_SECONDS: f64 = 5.0;
/// The call's own deadline comes long before this.
const MAX_WAIT_SECONDS: f64 = 3600.0;
/// Lua's messages call the source by this name.
const CHUNK_NAME: &str = "script";

pub struct Sandbox {
    lua: Lua,
    thread: Thread,
    /// All text that leaves the script passes through this, if the script has a key.
    mask: Option<KeyMask>,
}

/// Why a script has stopped computing.
pub enum ScriptState {
    /// It goes on once the request has been carried out.
    Asking(ScriptRequest),
    /// It has found that the peripheral refused the command, for this reason.
    Refused(String),
    Done(Fields),
}

pub enum ScriptRequest {
    Write { to: Selector, value: Vec<u8>, response: Option<bool> },
    Read(Selector),
    Has(Selector),
    Receive { from: Selector, timeout: Duration, is_optional: bool },
    Discard,
    Sleep(Duration),
    Progress(String),
    Keep(Reading),
}

/// Fails if the code does not compile. The error has a line of the file.
pub fn check_syntax(code: &Code) -> Result<(), (u64, String)> {
    let try_compiling = || {
        let lua = new_lua()?;
        compile(code, &lua, &lua.create_table()?)?;
        Ok(())
    };
    try_compiling().map_err(|error| {
        let (line, message) = line_and_message(&error);
        (line.unwrap_or(code.line), message)
    })
}

/// Returns the line of the file, if Lua tells it, and what went wrong, without the traceback.
pub fn line_and_message(error: &mlua::Error) -> (Option<u64>, String) {
    let whole = whole_message(error);
    let message = format!("{:.MAX_ERROR_CHARS$}", whole.lines().next().unwrap_or_default());
    // Lua writes `script:12: what went wrong`.
    if let Some(rest) = message.strip_prefix(&format!("{CHUNK_NAME}:"))
        && let Some((line, what)) = rest.split_once(": ")
    {
        return (line.parse().ok(), what.to_owned());
    }
    (None, message)
}

impl Sandbox {
    pub fn new(
        script: &Script,
        args: &[(String, ScriptArgument)],
        readings: &[(String, Value)],
        key: Option<&[u8]>,
        stop: CancellationToken,
    ) -> mlua::Result<Self> {
        let lua = new_lua()?;
        let environment = lua.create_table()?;
        helpers::add(&lua, &environment)?;
        environment.set("args", lua.create_table_from(args.iter().cloned())?)?;
        let readings = readings.iter().map(|(name, value)| (name.as_str(), ScriptArgument::Json(value.clone())));
        environment.set("readings", lua.create_table_from(readings)?)?;
        environment.set("key", key.map(BString::from))?;
        let library = script.library.as_ref().map(|library| compile(library, &lua, &environment)).transpose()?;
        let main = compile(&script.code, &lua, &environment)?;
        let compile_module = lua.create_function(compile_module)?;
        let prelude = lua.load(include_str!("prelude.lua")).set_name("=built-in");
        let thread = lua.create_thread(prelude.call((environment, library, main, compile_module))?)?;

        let instructions = AtomicU32::new(0);
        thread.set_hook(HookTriggers::new().every_nth_instruction(INSTRUCTIONS_BETWEEN_CHECKS), move |_, _| {
            if stop.is_cancelled() {
                Err(mlua::Error::runtime("it was cancelled"))
            } else if instructions.fetch_add(INSTRUCTIONS_BETWEEN_CHECKS, Ordering::Relaxed) >= MAX_INSTRUCTIONS {
                Err(mlua::Error::runtime("it ran for more than 50 million instructions"))
            } else {
                Ok(VmState::Continue)
            }
        })?;
        Ok(Self { lua, thread, mask: key.map(KeyMask::new) })
    }

    /// Hands the script the answer to its last request, and runs it until the next. It blocks.
    pub fn resume(&self, answer: Option<Vec<u8>>) -> mlua::Result<ScriptState> {
        self.run(answer).map_err(|error| mlua::Error::runtime(self.hide_key(&whole_message(&error))))
    }

    fn run(&self, answer: Option<Vec<u8>>) -> mlua::Result<ScriptState> {
        let mut values: MultiValue = self.thread.resume(answer.map(BString::from))?;
        let first = values.pop_front().unwrap_or_default();
        if !self.thread.is_resumable() {
            return Ok(ScriptState::Done(self.result_fields(&first)?));
        }
        // The prelude yields the name of the function that the script called, and then its arguments.
        let function = first.to_string()?;
        let state = self.parse_call(&function, values);
        state.map_err(|error| mlua::Error::runtime(format!("{function}: {}", whole_message(&error))))
    }

    /// Turns what the script returned into the fields of a result.
    fn result_fields(&self, returned: &mlua::Value) -> mlua::Result<Fields> {
        Ok(match self.export(returned, MAX_RESULT_SIZE)? {
            Value::Object(fields) => fields,
            Value::Null => Fields::new(),
            Value::Array(items) if items.is_empty() => Fields::new(),
            value => fields! { "value": value },
        })
    }

    fn parse_call(&self, function: &str, args: MultiValue) -> mlua::Result<ScriptState> {
        let lua = &self.lua;
        let request = match function {
            "write" => {
                let (to, value, response): (String, mlua::LuaString, Option<bool>) = lua.unpack_multi(args)?;
                ScriptRequest::Write { to: self.selector(to)?, value: value.as_bytes().to_vec(), response }
            }
            "read" => ScriptRequest::Read(self.selector(lua.unpack_multi(args)?)?),
            "has" => ScriptRequest::Has(self.selector(lua.unpack_multi(args)?)?),
            "receive" | "try_receive" => {
                let (from, seconds): (String, Option<f64>) = lua.unpack_multi(args)?;
                let timeout = duration(seconds.unwrap_or(DEFAULT_RECEIVE_SECONDS))?;
                ScriptRequest::Receive { from: self.selector(from)?, timeout, is_optional: function == "try_receive" }
            }
            "discard" => ScriptRequest::Discard,
            "sleep" => ScriptRequest::Sleep(duration(lua.unpack_multi(args)?)?),
            "progress" => ScriptRequest::Progress(self.short_text(lua.unpack_multi(args)?)),
            "keep" => {
                let (name, value, unit): (String, mlua::Value, Option<String>) = lua.unpack_multi(args)?;
                ScriptRequest::Keep(Reading {
                    name: check_name(self.hide_key(&name)).map_err(mlua::Error::runtime)?.into(),
                    value: self.export(&value, MAX_READING_SIZE)?,
                    unit: unit.map(|unit| self.short_text(unit).into()),
                })
            }
            // The only other function that yields is `refused`.
            _ => return Ok(ScriptState::Refused(self.short_text(lua.unpack_multi(args)?))),
        };
        Ok(ScriptState::Asking(request))
    }

    fn selector(&self, text: String) -> mlua::Result<Selector> {
        self.hide_key(&text).parse().map_err(mlua::Error::runtime)
    }

    fn short_text(&self, text: String) -> String {
        format!("{:.MAX_TEXT_CHARS$}", self.hide_key(&text))
    }

    fn hide_key(&self, message: &str) -> String {
        match &self.mask {
            Some(mask) => mask.hide_in_message(message),
            None => message.to_owned(),
        }
    }

    /// Copies a value of at most `max_size` bytes out of the script, without the key.
    fn export(&self, value: &mlua::Value, max_size: usize) -> mlua::Result<Value> {
        let value = to_json(value, max_size)?;
        Ok(match &self.mask {
            Some(mask) => mask.hide_in_value(value),
            None => value,
        })
    }
}

fn new_lua() -> mlua::Result<Lua> {
    let lua = Lua::new_with(StdLib::STRING | StdLib::TABLE | StdLib::MATH | StdLib::COROUTINE, LuaOptions::new())?;
    lua.set_memory_limit(MAX_MEMORY)?;
    Ok(lua)
}

fn compile(code: &Code, lua: &Lua, environment: &Table) -> mlua::Result<Function> {
    // Blank lines come first, so that Lua's line numbers are the file's.
    let text = "\n".repeat(code.line.saturating_sub(1) as usize) + &code.text;
    let chunk = lua.load(text).set_name(format!("={CHUNK_NAME}")).set_mode(ChunkMode::Text);
    chunk.set_environment(environment.clone()).into_function()
}

/// Compiles one of the modules that are shipped beside the profiles, for `require`.
fn compile_module(lua: &Lua, (name, environment): (String, Table)) -> mlua::Result<Function> {
    let Some((file, text)) = FILES.iter().find(|(file, _)| file.strip_suffix(".lua") == Some(&name)) else {
        return Err(mlua::Error::runtime("require: no shipped module has that name"));
    };
    lua.load(*text).set_name(format!("={file}")).set_environment(environment).into_function()
}

/// Turns a script's seconds into a duration. Too many are cut down, and a negative number stays one and is refused.
fn duration(seconds: f64) -> mlua::Result<Duration> {
    Duration::try_from_secs_f64(seconds.clamp(-1.0, MAX_WAIT_SECONDS)).map_err(mlua::Error::runtime)
}

fn whole_message(error: &mlua::Error) -> String {
    match error {
        mlua::Error::CallbackError { cause, .. } => whole_message(cause),
        mlua::Error::MemoryError(_) => "it needed more than 16 MiB of memory".into(),
        mlua::Error::RuntimeError(message) | mlua::Error::SyntaxError { message, .. } => message.clone(),
        other => other.to_string(),
    }
}
