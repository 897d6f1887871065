//! A profile's operation: its steps, the bytes that a call makes, and the judging of replies.

use std::{collections::BTreeMap, time::Duration};

use bmahs_protocol::{Arg, Call, Failure, Fields, Kind, Operation};
use hashlink::LinkedHashMap;
use serde_json::Value;

use super::{
    Script,
    bytes::{Hex, Part, Template},
};
use crate::{Decoded, Field, MAX_VALUE, Selector, Type};

#[derive(Debug)]
pub struct Command {
    pub operation: Operation,
    /// Its profile declares that it changes nothing, whatever it writes.
    pub is_query: bool,
    /// The peripheral advertises the effect only this long after its link is closed.
    pub advertised_after: Option<Duration>,
    /// In place of steps.
    pub script: Option<Script>,
    pub parameters: Vec<Parameter>,
    pub steps: Vec<Step>,
}

#[derive(Debug)]
pub struct Parameter {
    pub field: Field,
    /// The words that the caller uses, and the value for each.
    pub choices: LinkedHashMap<String, Value>,
    pub default: Option<Value>,
}

#[derive(Debug)]
pub enum Step {
    /// With `split`, the value goes in as many writes as the link needs.
    Write {
        characteristic: Selector,
        value: Template,
        response: Option<bool>,
        split: bool,
    },
    Read {
        characteristic: Selector,
        reply: Reply,
    },
    Receive {
        characteristic: Selector,
        patience: Patience,
        reply: Reply,
    },
    Wait(Duration),
}

#[derive(Debug)]
pub struct Patience {
    pub timeout: Duration,
    /// Notifications that start otherwise are not the reply.
    pub when: Option<Hex>,
    /// Notifications are joined until there is a gap this long.
    pub gather: Option<Duration>,
    pub optional: bool,
}

#[derive(Debug)]
pub struct Reply {
    pub expect: Vec<Hex>,
    pub errors: BTreeMap<Hex, String>,
    pub fields: Vec<Field>,
    pub keep: bool,
}

/// Why an answer is not the success that its step expects.
#[derive(Debug, PartialEq)]
pub enum ReplyError {
    /// The profile lists the answer among the step's `errors`.
    Refused(String),
    /// The profile does not explain the answer.
    Unexpected(String),
}

/// The argument that a field takes, with the range that it can hold.
pub fn argument_for(field: &Field, description: &str) -> Arg {
    let whole = field.kind.is_integer() && field.scale.fract() == 0.0 && field.add.fract() == 0.0;
    let kind = match field.kind {
        Type::Bool => Kind::Bool,
        Type::Utf8 | Type::Hex => Kind::String,
        _ if whole => Kind::Int,
        _ => Kind::Number,
    };
    // Decoding the extreme bit patterns gives the extreme values, whatever the sign, mask and scale.
    let unbounded =
        Field { offset: 0, min: None, max: None, unavailable: None, endian: Default::default(), ..field.clone() };
    let bits = field.mask.unwrap_or(u64::MAX >> (64 - 8 * field.kind.size().unwrap_or(8)));
    let top = 1 << bits.max(1).ilog2();
    let ends = [0, bits, top, bits ^ top].map(|raw| unbounded.decode(&raw.to_le_bytes()).ok()?.as_f64());
    let ends = ends.into_iter().flatten().filter(|_| field.kind.is_integer());
    let bound = |bound: Option<f64>| match bound {
        Some(bound) if whole && bound.fract() == 0.0 => serde_json::Number::from_i128(bound as i128),
        bound => bound.and_then(serde_json::Number::from_f64),
    };
    Arg {
        min: bound(field.min.or(ends.clone().reduce(f64::min))),
        max: bound(field.max.or(ends.reduce(f64::max))),
        ..Arg::new(&*field.name, kind, description).unit(field.unit.as_deref().unwrap_or_default())
    }
}

/// Writes an argument into `bytes`, or says why it does not fit.
pub fn encode_argument(field: &Field, value: &Value, bytes: &mut Vec<u8>) -> Result<(), Failure> {
    let misfit = |reason: String| Failure::bad_arg(format!("`{}`: {reason}.", field.name));
    let tidy = match value.as_str().filter(|_| field.kind == Type::Hex) {
        Some(text) => &hex::encode(text.parse::<Hex>().map_err(misfit)?.0).into(),
        None => value,
    };
    field.encode(tidy, bytes).map_err(|error| misfit(error.to_string()))
}

impl Command {
    /// Returns true if it may write to the peripheral.
    pub fn writes(&self) -> bool {
        self.script.is_some() || self.steps.iter().any(|step| matches!(step, Step::Write { .. }))
    }

    /// Returns true if the device's `read` runs it: it is a query that needs no arguments and keeps readings.
    /// Nothing shows whether a script keeps any, so only one called `status` counts.
    pub fn serves_read(&self) -> bool {
        let keeps = (self.script.is_some() && self.operation.name == "status") || self.kept_fields().next().is_some();
        self.is_query && keeps && self.parameters.iter().all(|parameter| parameter.default.is_some())
    }

    /// Returns the fields that its steps make into readings.
    pub fn kept_fields(&self) -> impl Iterator<Item = &Field> {
        self.steps.iter().flat_map(|step| match step {
            Step::Read { reply, .. } | Step::Receive { reply, .. } if reply.keep => &reply.fields[..],
            _ => &[],
        })
    }

    /// Takes back the claim to be a query, for a profile that no operator has vouched for.
    pub(super) fn distrust(&mut self) {
        self.is_query = false;
        self.operation.read_only = !self.writes();
    }

    /// The bytes of each write. They are made first, so that a bad argument stops the whole and not a part.
    pub fn encode(&self, call: &Call) -> Result<Vec<Vec<u8>>, Failure> {
        let templates = self.steps.iter().filter_map(|step| match step {
            Step::Write { value, .. } => Some(value),
            _ => None,
        });
        templates.map(|template| self.fill(template, call.args())).collect()
    }

    fn fill(&self, template: &Template, args: &Fields) -> Result<Vec<u8>, Failure> {
        let mut value = Vec::new();
        for part in &template.0 {
            match part {
                Part::Bytes(bytes) => value.extend(bytes),
                Part::Arguments(names) => {
                    let mut shared = Vec::new();
                    for parameter in self.parameters.iter().filter(|p| names.iter().any(|name| *name == p.field.name)) {
                        parameter.encode(args.get(&*parameter.field.name), &mut shared)?;
                    }
                    value.extend(shared);
                }
            }
        }
        match value.len() {
            1..=MAX_VALUE => Ok(value),
            length => Err(Failure::bad_arg(format!("That makes {length} bytes, and a write takes 1 to {MAX_VALUE}."))),
        }
    }
}

impl Parameter {
    pub fn encode(&self, given: Option<&Value>, bytes: &mut Vec<u8>) -> Result<(), Failure> {
        encode_argument(&self.field, self.value(given), bytes)
    }

    /// What was given or else the default, with a choice's value in place of its word.
    pub fn value<'a>(&'a self, given: Option<&'a Value>) -> &'a Value {
        let value = given.or(self.default.as_ref()).unwrap_or(&Value::Null);
        value.as_str().and_then(|word| self.choices.get(word)).unwrap_or(value)
    }
}

impl Step {
    pub fn characteristic(&self) -> Option<&Selector> {
        match self {
            Self::Write { characteristic, .. }
            | Self::Read { characteristic, .. }
            | Self::Receive { characteristic, .. } => Some(characteristic),
            Self::Wait(_) => None,
        }
    }
}

impl Reply {
    pub fn check(&self, value: &[u8]) -> Result<Decoded, ReplyError> {
        let shown = hex::encode(&value[..value.len().min(32)]);
        if let Some((_, meaning)) = self.errors.iter().rev().find(|(start, _)| value.starts_with(&start.0)) {
            return Err(ReplyError::Refused(format!("{meaning} (it answered {shown})")));
        }
        let misfit = |why: String| ReplyError::Unexpected(format!("the peripheral answered {shown}, {why}"));
        if !self.expect.is_empty() && !self.expect.iter().any(|start| value.starts_with(&start.0)) {
            return Err(misfit("which its profile does not count as a success".into()));
        }
        Decoded::from_fields(&self.fields, value).map_err(|error| misfit(format!("but {error}")))
    }
}
