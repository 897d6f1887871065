//! A profile's operation: its steps, the bytes that a call makes, and the judging of replies.

use std::{collections::BTreeMap, time::Duration};

use bmahs_protocol::{Arg, Call, Failure, Fields, Kind, Operation};
use hashlink::LinkedHashMap;
use serde_json::{Number, Value};

use super::{
    Script,
    bytes::{Hex, Part, Template},
};
use crate::{Decoded, Endian, Field, MAX_VALUE, Selector, Type};

/// A command is an operation that a profile declares, with the steps or the script that carry it out.
#[derive(Debug)]
pub struct Command {
    pub operation: Operation,
    /// Its profile declares that it changes nothing, whatever it writes.
    pub is_query: bool,
    /// It is a query with a side effect, such as setting a clock, which only a peripheral's owner would accept.
    pub needs_grant: bool,
    /// The peripheral advertises the effect only this long after its link is closed.
    pub advertised_after: Option<Duration>,
    /// A command has either this or steps.
    pub script: Option<Script>,
    pub parameters: Vec<Parameter>,
    pub steps: Vec<Step>,
}

/// A parameter says how one argument becomes bytes.
#[derive(Debug)]
pub struct Parameter {
    pub field: Field,
    /// These are the words that a caller may give, and the value for each.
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
        options: ReceiveOptions,
        reply: Reply,
    },
    Wait(Duration),
}

/// These say which notifications are the reply of a step, and how long it waits for them.
#[derive(Debug)]
pub struct ReceiveOptions {
    pub timeout: Duration,
    /// Notifications that start otherwise are not the reply.
    pub when: Option<Hex>,
    /// Notifications are joined until there is a gap this long.
    pub gather: Option<Duration>,
    /// The step does not fail if no reply comes.
    pub optional: bool,
}

/// This says how to judge and decode what the peripheral answers.
#[derive(Debug)]
pub struct Reply {
    /// A success starts with one of these, unless there are none.
    pub expect: Vec<Hex>,
    /// An answer that starts with one of these is a refusal, which has that meaning.
    pub errors: BTreeMap<Hex, String>,
    pub fields: Vec<Field>,
    /// The fields become readings of the device.
    pub keep: bool,
}

/// This says why an answer is not the success that its step expects.
#[derive(Debug, PartialEq)]
pub enum ReplyError {
    /// The profile lists the answer among the step's `errors`.
    Refused(String),
    /// The profile does not explain the answer.
    Unexpected(String),
}

/// Returns the argument that a field takes, with the range that it can hold.
pub fn argument_for(field: &Field, description: &str) -> Arg {
    let is_whole = field.kind.is_integer() && field.scale.fract() == 0.0 && field.add.fract() == 0.0;
    let kind = match field.kind {
        Type::Bool => Kind::Bool,
        Type::Utf8 | Type::Hex => Kind::String,
        _ if is_whole => Kind::Int,
        _ => Kind::Number,
    };
    let extremes = extreme_values(field);
    let min = field.min.or(extremes.iter().copied().reduce(f64::min));
    let max = field.max.or(extremes.iter().copied().reduce(f64::max));
    let to_number = |bound: f64| {
        if is_whole && bound.fract() == 0.0 { Number::from_i128(bound as i128) } else { Number::from_f64(bound) }
    };
    let unit = field.unit.as_deref().unwrap_or_default();
    Arg {
        min: min.and_then(to_number),
        max: max.and_then(to_number),
        ..Arg::new(&*field.name, kind, description).unit(unit)
    }
}

/// Decodes the extreme bit patterns of an integer field, and returns nothing for any other. The least and the greatest
/// value are among these, whatever the sign, mask and scale.
fn extreme_values(field: &Field) -> Vec<f64> {
    if !field.kind.is_integer() {
        return Vec::new();
    }
    let unbounded =
        Field { offset: 0, min: None, max: None, unavailable: None, endian: Endian::Little, ..field.clone() };
    let all_bits = field.mask.unwrap_or(field.kind.all_bits());
    let top_bit = 1 << all_bits.max(1).ilog2();
    let patterns = [0, all_bits, top_bit, all_bits ^ top_bit];
    patterns.iter().filter_map(|raw| unbounded.decode(&raw.to_le_bytes()).ok()?.as_f64()).collect()
}

/// Writes an argument into `bytes`, or says why it does not fit.
pub fn encode_argument(field: &Field, value: &Value, bytes: &mut Vec<u8>) -> Result<(), Failure> {
    let bad_argument = |reason: String| Failure::bad_arg(format!("`{}`: {reason}.", field.name));
    let outcome = match value.as_str() {
        // A field takes bare digits, and a caller may put separators between them.
        Some(text) if field.kind == Type::Hex => {
            let Hex(given) = text.parse().map_err(bad_argument)?;
            field.encode(&hex::encode(given).into(), bytes)
        }
        _ => field.encode(value, bytes),
    };
    outcome.map_err(|error| bad_argument(error.to_string()))
}

impl Command {
    /// Returns true if it may write to the peripheral.
    pub fn writes(&self) -> bool {
        self.script.is_some() || self.steps.iter().any(|step| matches!(step, Step::Write { .. }))
    }

    /// Returns true if it has something to send when it is ended early.
    pub fn acts_on_abort(&self) -> bool {
        self.script.as_ref().is_some_and(|script| !script.on_abort.is_empty())
    }

    /// Returns true if the device's `read` runs it: it is a query that needs no arguments and keeps readings.
    /// Nothing shows whether a script keeps any, so only one called `status` counts.
    pub(super) fn serves_read(&self) -> bool {
        let is_status_script = self.script.is_some() && self.operation.name == "status";
        let keeps_readings = is_status_script || self.kept_fields().next().is_some();
        self.is_query && keeps_readings && self.parameters.iter().all(|parameter| parameter.default.is_some())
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

    /// Returns the bytes of each write. They are made first, so that a bad argument stops the whole and not a part.
    pub fn encode(&self, call: &Call) -> Result<Vec<Vec<u8>>, Failure> {
        let mut writes = Vec::new();
        for step in &self.steps {
            if let Step::Write { value, .. } = step {
                writes.push(self.fill(value, call.args())?);
            }
        }
        Ok(writes)
    }

    fn fill(&self, template: &Template, args: &Fields) -> Result<Vec<u8>, Failure> {
        let mut value = Vec::new();
        for part in &template.0 {
            match part {
                Part::Bytes(bytes) => value.extend(bytes),
                Part::Arguments(names) => {
                    let mut shared = Vec::new();
                    for parameter in &self.parameters {
                        let name = &*parameter.field.name;
                        if names.iter().any(|wanted| wanted == name) {
                            parameter.encode(args.get(name), &mut shared)?;
                        }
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

    /// Returns what was given or else the default, with a choice's value in place of its word.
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
    /// Decodes an answer, unless it is a refusal or is not what the step expects.
    pub fn check(&self, value: &[u8]) -> Result<Decoded, ReplyError> {
        let shown = hex::encode(&value[..value.len().min(32)]);
        // Of several errors that fit, the longest sorts last.
        if let Some((_, meaning)) = self.errors.iter().rev().find(|(start, _)| value.starts_with(&start.0)) {
            return Err(ReplyError::Refused(format!("{meaning} (it answered {shown})")));
        }
        let unexpected = |why: String| ReplyError::Unexpected(format!("the peripheral answered {shown}, {why}"));
        if !self.expect.is_empty() && !self.expect.iter().any(|start| value.starts_with(&start.0)) {
            return Err(unexpected("which its profile does not count as a success".into()));
        }
        Decoded::from_fields(&self.fields, value).map_err(|error| unexpected(format!("but {error}")))
    }
}
