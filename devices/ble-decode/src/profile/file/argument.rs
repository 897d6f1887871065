//! The keys of one argument of an operation, and the checks that turn them into a [`Parameter`].

use bmahs_protocol::Arg;
use hashlink::LinkedHashMap;
use serde::Deserialize;
use serde_json::Value;

use super::{FileError, check_name};
use crate::{
    Endian, Field, Type,
    profile::{Parameter, argument_for},
};

/// Requests already use these keys.
const RESERVED_ARGUMENTS: [&str; 3] = ["agent", "token", "action"];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ArgumentKeys {
    pub name: String,
    description: String,
    #[serde(rename = "type")]
    kind: Type,
    #[serde(default)]
    endian: Endian,
    mask: Option<u64>,
    scale: Option<f64>,
    add: Option<f64>,
    unit: Option<String>,
    min: Option<f64>,
    max: Option<f64>,
    length: Option<usize>,
    #[serde(default)]
    choices: LinkedHashMap<String, Value>,
    default: Option<Value>,
}

impl ArgumentKeys {
    /// Returns the argument as the hello declares it, and the parameter that encodes it.
    pub fn check(self) -> Result<(Arg, Parameter), FileError> {
        if RESERVED_ARGUMENTS.contains(&&*self.name) {
            return Err(format!("an argument cannot be called `{}`", self.name).into());
        }
        let field = Field {
            name: check_name(self.name)?.into(),
            endian: self.endian,
            mask: self.mask,
            scale: self.scale.unwrap_or(1.0),
            add: self.add.unwrap_or(0.0),
            unit: self.unit.map(Into::into),
            min: self.min,
            max: self.max,
            length: self.length,
            ..Field::new("", 0, self.kind, "")
        };
        field.check().map_err(|error| error.to_string())?;
        let mut arg = if self.choices.is_empty() {
            argument_for(&field, self.description.trim())
        } else {
            Arg::string(&*field.name, self.description.trim()).choices(self.choices.keys().cloned())
        };
        let parameter = Parameter { field, choices: self.choices, default: self.default };
        if let Some(default) = &parameter.default {
            if !arg.choices.is_empty() && !arg.choices.contains(default) {
                return Err("`default` must be one of the `choices`".into());
            }
            arg = arg.defaults_to(default.clone());
        }
        for value in arg.choices.iter().chain(&parameter.default) {
            parameter
                .encode(Some(value), &mut Vec::new())
                .map_err(|failure| format!("{value} as {}", failure.message))?;
        }
        Ok((arg, parameter))
    }
}
