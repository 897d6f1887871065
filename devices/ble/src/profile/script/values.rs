//! Values on their way into a script and out of it.

use bmahs_protocol::Fields;
use mlua::{BString, IntoLua, Lua, Table};
use serde_json::Value;

const MAX_DEPTH: usize = 8;
/// Any value but a string counts as this many bytes, not counting what it holds.
const PLAIN_VALUE_SIZE: usize = 4;
const QUOTES_SIZE: usize = 2;

/// An argument of the operation.
#[derive(Clone)]
pub enum ScriptArgument {
    Bytes(Vec<u8>),
    Json(Value),
}

/// Copies Lua values to JSON. Tables may share parts or hold themselves, so it counts what they grow to as it goes.
struct JsonCopier {
    bytes_left: usize,
}

impl IntoLua for ScriptArgument {
    fn into_lua(self, lua: &Lua) -> mlua::Result<mlua::Value> {
        match self {
            Self::Bytes(bytes) => BString::from(bytes).into_lua(lua),
            Self::Json(Value::Bool(state)) => state.into_lua(lua),
            Self::Json(Value::String(text)) => text.into_lua(lua),
            // Past the largest signed number the bits are kept, which is what string.pack wants.
            Self::Json(number) => match number.as_i64().or(number.as_u64().map(u64::cast_signed)) {
                Some(whole) => whole.into_lua(lua),
                None => number.as_f64().into_lua(lua),
            },
        }
    }
}

/// Copies a value out of a script, unless it would take more than about `max_size` bytes as JSON.
pub fn to_json(value: &mlua::Value, max_size: usize) -> mlua::Result<Value> {
    JsonCopier { bytes_left: max_size }.copy(value, 0)
}

impl JsonCopier {
    fn copy(&mut self, value: &mlua::Value, depth: usize) -> mlua::Result<Value> {
        let size = value.as_string().map_or(PLAIN_VALUE_SIZE, |text| text.as_bytes().len() + QUOTES_SIZE);
        if size > self.bytes_left || depth > MAX_DEPTH {
            return Err(mlua::Error::runtime("its result is too large, or nested too deeply"));
        }
        self.bytes_left -= size;
        match value {
            mlua::Value::Nil => Ok(Value::Null),
            mlua::Value::Boolean(state) => Ok((*state).into()),
            mlua::Value::Integer(number) => Ok((*number).into()),
            mlua::Value::Number(number) => Ok((*number).into()),
            mlua::Value::String(bytes) => match bytes.to_str() {
                Ok(text) => Ok(Value::from(&*text)),
                Err(_) => Err(mlua::Error::runtime("its result has bytes that are not text; use hex()")),
            },
            mlua::Value::Table(table) => self.copy_table(table, depth),
            other => Err(mlua::Error::runtime(format!("its result has a {}", other.type_name()))),
        }
    }

    /// Makes an array of a table whose keys are 1, 2, 3 and so on, and an object of any other.
    fn copy_table(&mut self, table: &Table, depth: usize) -> mlua::Result<Value> {
        let mut entries = Vec::new();
        for pair in table.pairs::<mlua::Value, mlua::Value>() {
            let (key, value) = pair?;
            entries.push((self.copy(&key, depth + 1)?, self.copy(&value, depth + 1)?));
        }
        // Lua's own order changes from run to run.
        entries.sort_by_cached_key(|(key, _)| (key.as_i64(), key.to_string()));
        let is_list = entries.iter().zip(1..).all(|((key, _), index)| *key == index);
        if is_list {
            return Ok(entries.into_iter().map(|(_, value)| value).collect());
        }
        let mut object = Fields::new();
        for (key, value) in entries {
            let name = match key {
                Value::String(name) => name,
                other => other.to_string(),
            };
            object.insert(name, value);
        }
        Ok(object.into())
    }
}
