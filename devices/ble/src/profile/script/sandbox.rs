//! The Lua machine of one call. It computes until the script asks for something, and can do nothing itself.

use std::{
    sync::atomic::{AtomicU32, Ordering},
    time::Duration,
};

use bmahs_ble_decode::{
    Reading, Selector,
    profile::{Code, word},
};
use bmahs_protocol::Fields;
use mlua::{
    BString, FromLuaMulti, Function, HookTriggers, IntoLua, Lua, LuaOptions, MultiValue, StdLib, Table, Thread,
    VmState, chunk::ChunkMode,
};
use serde_json::Value;
use tokio_util::sync::CancellationToken;

use super::{helpers, mask::KeyMask};

const MAX_MEMORY: usize = 16 << 20;
/// Counted and not timed, so that a script which works on one machine works on a slower one.
const MAX_INSTRUCTIONS: u32 = 50_000_000;
/// One instruction may copy megabytes, so a cancellation is looked for often.
const CHECK_EVERY: u32 = 200;
/// In bytes, roughly as JSON.
const MAX_RESULT: usize = 64 * 1024;
const MAX_DEPTH: usize = 8;
const RECEIVE_TIMEOUT: f64 = 5.0;
/// What Lua's messages call the source.
const CHUNK: &str = "script";

/// An argument of the operation.
#[derive(Clone)]
pub enum Input {
    Bytes(Vec<u8>),
    Plain(Value),
}

pub struct Machine {
    lua: Lua,
    thread: Thread,
    /// All text that leaves the script passes through this, if the script has a key.
    mask: Option<KeyMask>,
}

pub enum Request {
    Write(Selector, Vec<u8>, Option<bool>),
    Read(Selector),
    Receive { from: Selector, timeout: Duration, optional: bool },
    Discard,
    Sleep(Duration),
    Progress(String),
    Keep(Reading),
    Refused(String),
    Done(Fields),
}

/// Fails if the code does not compile. The error has a line of the file.
pub fn check_syntax(code: &Code) -> Result<(), (u64, String)> {
    let compiled = lua().and_then(|lua| compile(code, &lua, &lua.create_table()?).map(drop));
    compiled.map_err(|error| {
        let (line, message) = explain(&error);
        (line.unwrap_or(code.line), message)
    })
}

fn compile(code: &Code, lua: &Lua, environment: &Table) -> mlua::Result<Function> {
    // Blank lines come first, so that Lua's line numbers are the file's.
    let text = "\n".repeat(code.line.saturating_sub(1) as usize) + &code.text;
    let chunk = lua.load(text).set_name(format!("={CHUNK}")).set_mode(ChunkMode::Text);
    chunk.set_environment(environment.clone()).into_function()
}

impl Machine {
    pub fn new(
        library: Option<&Code>,
        code: &Code,
        args: &[(String, Input)],
        key: Option<&[u8]>,
        stop: CancellationToken,
    ) -> mlua::Result<Self> {
        let lua = lua()?;
        let environment = lua.create_table()?;
        helpers::add(&lua, &environment)?;
        environment.set("args", lua.create_table_from(args.iter().cloned())?)?;
        environment.set("key", key.map(BString::from))?;
        let library = library.map(|library| compile(library, &lua, &environment)).transpose()?;
        let script = compile(code, &lua, &environment)?;
        let prelude = lua.load(include_str!("prelude.lua")).set_name("=built-in");
        let thread = lua.create_thread(prelude.call((environment, library, script))?)?;

        let done = AtomicU32::new(0);
        thread.set_hook(HookTriggers::new().every_nth_instruction(CHECK_EVERY), move |_, _| {
            if stop.is_cancelled() {
                Err(mlua::Error::runtime("it was cancelled"))
            } else if done.fetch_add(CHECK_EVERY, Ordering::Relaxed) >= MAX_INSTRUCTIONS {
                Err(mlua::Error::runtime("it ran for more than 50 million instructions"))
            } else {
                Ok(VmState::Continue)
            }
        })?;
        Ok(Self { lua, thread, mask: key.map(KeyMask::new) })
    }

    /// Hands the script the answer to its last request, and runs it until the next. It blocks.
    pub fn resume(&self, answer: Option<Vec<u8>>) -> mlua::Result<Request> {
        self.run(answer).map_err(|error| mlua::Error::runtime(self.hide(&whole_message(&error))))
    }

    fn run(&self, answer: Option<Vec<u8>>) -> mlua::Result<Request> {
        let mut values: MultiValue = self.thread.resume(answer.map(BString::from))?;
        let first = values.pop_front().unwrap_or_default();
        if !self.thread.is_resumable() {
            return match self.export(&first, MAX_RESULT)? {
                Value::Object(fields) => Ok(Request::Done(fields)),
                value if value.is_null() || value == Value::Array(Vec::new()) => Ok(Request::Done(Fields::new())),
                value => Ok(Request::Done(Fields::from_iter([("value".into(), value)]))),
            };
        }
        let name = first.to_string()?;
        self.request(&name, values).map_err(|error| mlua::Error::runtime(format!("{name}: {}", whole_message(&error))))
    }

    fn request(&self, name: &str, values: MultiValue) -> mlua::Result<Request> {
        let selector = |text: String| self.hide(&text).parse::<Selector>().map_err(mlua::Error::runtime);
        // The call's own deadline comes long before an hour.
        let duration =
            |seconds: f64| Duration::try_from_secs_f64(seconds.clamp(-1.0, 3600.0)).map_err(mlua::Error::runtime);
        let brief = |text: String| format!("{:.200}", self.hide(&text));
        Ok(match name {
            "write" => {
                let (to, bytes, response): (_, mlua::LuaString, _) = self.take(values)?;
                Request::Write(selector(to)?, bytes.as_bytes().to_vec(), response)
            }
            "read" => Request::Read(selector(self.take(values)?)?),
            "receive" | "try_receive" => {
                let (from, seconds): (_, Option<f64>) = self.take(values)?;
                let timeout = duration(seconds.unwrap_or(RECEIVE_TIMEOUT))?;
                Request::Receive { from: selector(from)?, timeout, optional: name == "try_receive" }
            }
            "discard" => Request::Discard,
            "sleep" => Request::Sleep(duration(self.take(values)?)?),
            "progress" => Request::Progress(brief(self.take(values)?)),
            "keep" => {
                let (name, value, unit): (String, mlua::Value, Option<String>) = self.take(values)?;
                let name = word(self.hide(&name)).map_err(mlua::Error::runtime)?.into();
                Request::Keep(Reading {
                    name,
                    value: self.export(&value, 2048)?,
                    unit: unit.map(|unit| brief(unit).into()),
                })
            }
            _ => Request::Refused(brief(self.take(values)?)),
        })
    }

    fn hide(&self, message: &str) -> String {
        self.mask.as_ref().map_or_else(|| message.to_owned(), |mask| mask.hide_in_message(message))
    }

    /// Copies a value of at most `room` bytes out of the script.
    fn export(&self, value: &mlua::Value, mut room: usize) -> mlua::Result<Value> {
        let value = json(value, 0, &mut room)?;
        Ok(match &self.mask {
            Some(mask) => mask.hide_in_value(value),
            None => value,
        })
    }

    fn take<T: FromLuaMulti>(&self, values: MultiValue) -> mlua::Result<T> {
        self.lua.unpack_multi(values)
    }
}

impl IntoLua for Input {
    fn into_lua(self, lua: &Lua) -> mlua::Result<mlua::Value> {
        match self {
            Self::Bytes(bytes) => BString::from(bytes).into_lua(lua),
            Self::Plain(Value::Bool(state)) => state.into_lua(lua),
            Self::Plain(Value::String(text)) => text.into_lua(lua),
            // Past the largest signed number the bits are kept, which is what string.pack wants.
            Self::Plain(number) => match number.as_i64().or(number.as_u64().map(u64::cast_signed)) {
                Some(whole) => whole.into_lua(lua),
                None => number.as_f64().into_lua(lua),
            },
        }
    }
}

/// The line of the file, if Lua tells it, and what went wrong, without the traceback.
pub fn explain(error: &mlua::Error) -> (Option<u64>, String) {
    let message = format!("{:.300}", whole_message(error).lines().next().unwrap_or_default());
    let placed = message.strip_prefix(CHUNK).and_then(|rest| rest.strip_prefix(':')?.split_once(": "));
    placed.map(|(line, what)| (line.parse().ok(), what.to_owned())).unwrap_or((None, message))
}

fn whole_message(error: &mlua::Error) -> String {
    match error {
        mlua::Error::CallbackError { cause, .. } => whole_message(cause),
        mlua::Error::MemoryError(_) => "it needed more than 16 MiB of memory".into(),
        mlua::Error::RuntimeError(message) | mlua::Error::SyntaxError { message, .. } => message.clone(),
        other => other.to_string(),
    }
}

fn lua() -> mlua::Result<Lua> {
    let lua = Lua::new_with(StdLib::STRING | StdLib::TABLE | StdLib::MATH | StdLib::COROUTINE, LuaOptions::new())?;
    lua.set_memory_limit(MAX_MEMORY)?;
    Ok(lua)
}

/// Tables may share parts or hold themselves, so what they would grow to is counted as they are copied.
fn json(value: &mlua::Value, depth: usize, room: &mut usize) -> mlua::Result<Value> {
    let size = value.as_string().map_or(4, |text| text.as_bytes().len() + 2);
    let left = room.checked_sub(size).filter(|_| depth <= MAX_DEPTH);
    *room = left.ok_or_else(|| mlua::Error::runtime("its result is too large, or nested too deeply"))?;
    Ok(match value {
        mlua::Value::Nil => Value::Null,
        mlua::Value::Boolean(state) => (*state).into(),
        mlua::Value::Integer(number) => (*number).into(),
        mlua::Value::Number(number) => (*number).into(),
        mlua::Value::String(text) => {
            (*text.to_str().map_err(|_| mlua::Error::runtime("its result has bytes that are not text; use hex()"))?)
                .into()
        }
        mlua::Value::Table(table) => {
            let mut entries = Vec::new();
            for pair in table.pairs::<mlua::Value, mlua::Value>() {
                let (key, value) = pair?;
                entries.push((json(&key, depth + 1, room)?, json(&value, depth + 1, room)?));
            }
            // Lua's own order changes from run to run.
            entries.sort_by_cached_key(|(key, _)| (key.as_i64(), key.to_string()));
            if entries.iter().zip(1..).all(|((key, _), index)| *key == index) {
                entries.into_iter().map(|(_, value)| value).collect()
            } else {
                let named =
                    |(key, value): (Value, _)| (key.as_str().map_or_else(|| key.to_string(), Into::into), value);
                entries.into_iter().map(named).collect::<Fields>().into()
            }
        }
        other => return Err(mlua::Error::runtime(format!("its result has a {}", other.type_name()))),
    })
}
