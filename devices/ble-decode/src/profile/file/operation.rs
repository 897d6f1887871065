//! The keys of one of a profile's operations, and the checks that turn them into a [`Command`].

use std::{
    collections::{BTreeMap, HashSet},
    time::Duration,
};

use bmahs_protocol::{Arg, Kind, Operation};
use hashlink::LinkedHashMap;
use serde::Deserialize;
use serde_json::Value;
use serde_saphyr::Spanned;

use super::{Complaint, Fault, List, code, each, fields, word};
use crate::{
    Endian, Field, Selector, Type,
    profile::{Code, Command, Compile, Hex, Parameter, Patience, Reply, Script, Step, Template, argument_for},
};

/// Keys that requests and results already use.
const RESERVED_ARGUMENTS: [&str; 3] = ["agent", "token", "action"];
const RESERVED_RESULTS: [&str; 3] = ["readings", "confirmed", "token"];
/// With connecting, this keeps an operation within the 30 s that clients wait.
const MAX_WAITING: f64 = 20.0;
const RECEIVE_TIMEOUT: f64 = 5.0;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct OperationKeys {
    pub name: String,
    description: String,
    #[serde(default)]
    args: List<ArgumentKeys>,
    result: Option<String>,
    #[serde(default)]
    read_only: bool,
    advertised_after: Option<f64>,
    #[serde(default)]
    steps: List<StepKeys>,
    script: Option<Spanned<String>>,
    #[serde(default)]
    writes: Vec<Selector>,
    #[serde(default)]
    receives: Vec<Selector>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ArgumentKeys {
    name: String,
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

#[derive(Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct StepKeys {
    write: Option<Selector>,
    read: Option<Selector>,
    receive: Option<Selector>,
    wait: Option<f64>,
    value: Option<Template>,
    response: Option<bool>,
    split: Option<bool>,
    timeout: Option<f64>,
    when: Option<Hex>,
    gather: Option<f64>,
    optional: Option<bool>,
    expect: Vec<Hex>,
    errors: BTreeMap<Hex, String>,
    fields: List<Field>,
    keep: Option<bool>,
}

impl OperationKeys {
    pub(super) fn check(self, library: Option<&Code>, compile: Compile) -> Result<Command, Complaint> {
        let mut operation = Operation::new(word(self.name)?, self.description.trim());
        let declared: Vec<_> = self.args.iter().map(|arg| arg.value.name.clone()).collect();
        let (mut used, mut results, mut waiting) = (HashSet::new(), HashSet::new(), Duration::ZERO);
        let steps = each(self.steps, |keys| {
            let step = keys.check()?;
            match &step {
                Step::Write { value, .. } => used.extend(value.arguments().cloned()),
                Step::Wait(duration) | Step::Receive { patience: Patience { timeout: duration, .. }, .. } => {
                    waiting += *duration
                }
                Step::Read { .. } => {}
            }
            if let Step::Read { reply, .. } | Step::Receive { reply, .. } = &step {
                for field in &reply.fields {
                    if RESERVED_RESULTS.contains(&&*field.name) || !results.insert(field.name.clone()) {
                        return Err(format!("the result already has a field called `{}`", field.name).into());
                    }
                    let declaration =
                        argument_for(field, &format!("The peripheral's {}.", field.name.replace('_', " ")));
                    operation.returns.extend((!reply.keep).then_some(Arg { min: None, max: None, ..declaration }));
                }
            }
            match used.iter().find(|name| !declared.contains(name)) {
                Some(name) => Err(format!("`{name}` is not among the operation's `args`").into()),
                None if waiting.as_secs_f64() > MAX_WAITING => Err("an operation may wait 20 s in all".into()),
                None => Ok(step),
            }
        })?;
        let script = match self.script {
            Some(_) if !steps.is_empty() => return Err("give `steps` or a `script`, not both".into()),
            Some(text) => {
                used.extend(declared);
                Some(Script {
                    library: library.cloned(),
                    code: code(text, compile)?,
                    writes: self.writes,
                    receives: self.receives,
                })
            }
            None if self.writes.len() + self.receives.len() > 0 => {
                return Err("`writes` and `receives` belong to a `script`".into());
            }
            None => None,
        };
        let parameters = each(self.args, |keys| {
            if !used.remove(&keys.name) {
                return Err(format!("`{}` is declared twice, or no step uses it", keys.name).into());
            }
            let (arg, parameter) = keys.check()?;
            operation.args.push(arg);
            Ok(parameter)
        })?;
        if steps.is_empty() && script.is_none() {
            return Err("an operation needs at least one step, or a `script`".into());
        }
        let keeps = |step: &Step| matches!(step, Step::Read { reply, .. } | Step::Receive { reply, .. } if reply.keep);
        if steps.iter().any(keeps) {
            operation.returns.push(Arg::new("readings", Kind::Object, "Each name, with its `value` and `unit`."));
        }
        let writes = script.is_some() || steps.iter().any(|step| matches!(step, Step::Write { .. }));
        operation.read_only = self.read_only || !writes;
        if operation.name == "status" && !operation.read_only {
            return Err(
                "gateways take `status` for read-only; if this operation changes nothing, say `read_only: true`, \
                        and otherwise give it another name"
                    .into(),
            );
        }
        // No operator could vouch for bytes that the caller makes up.
        if self.read_only
            && parameters.iter().any(|it| matches!(it.field.kind, Type::Hex | Type::Utf8) && it.choices.is_empty())
        {
            return Err("a `read_only` operation cannot take free `hex` or `utf8` arguments".into());
        }
        if operation.read_only && self.advertised_after.is_some() {
            return Err("`advertised_after` belongs to an operation that changes something".into());
        }
        let advertised_after = self.advertised_after.map(seconds).transpose()?;
        let usual = if operation.read_only { "What the peripheral gave." } else { "It was sent once." };
        operation.result = self.result.as_deref().unwrap_or(usual).trim().into();
        if !operation.read_only {
            operation.returns.push(Arg::bool("confirmed", "Whether the peripheral acknowledged it."));
        }
        Ok(Command { operation, is_query: self.read_only, advertised_after, parameters, steps, script })
    }
}

impl ArgumentKeys {
    fn check(self) -> Result<(Arg, Parameter), Complaint> {
        if RESERVED_ARGUMENTS.contains(&&*self.name) {
            return Err(format!("an argument cannot be called `{}`", self.name).into());
        }
        let field = Field {
            name: word(self.name)?.into(),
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
        let mut arg = match self.choices.is_empty() {
            true => argument_for(&field, self.description.trim()),
            false => Arg::string(&*field.name, self.description.trim()).choices(self.choices.keys().cloned()),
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

impl StepKeys {
    /// Takes the keys that its kind of step has. Any that are left were given in error.
    fn check(mut self) -> Result<Step, Complaint> {
        let step = if let Some(characteristic) = self.write.take() {
            let value = self.value.take().ok_or("a `write` needs a `value`")?;
            Step::Write {
                characteristic,
                value,
                response: self.response.take(),
                split: self.split.take().unwrap_or(false),
            }
        } else if let Some(characteristic) = self.read.take() {
            Step::Read { characteristic, reply: self.reply()? }
        } else if let Some(characteristic) = self.receive.take() {
            let patience = Patience {
                timeout: seconds(self.timeout.take().unwrap_or(RECEIVE_TIMEOUT))?,
                when: self.when.take(),
                gather: self.gather.take().map(seconds).transpose()?,
                optional: self.optional.take().unwrap_or(false),
            };
            Step::Receive { characteristic, patience, reply: self.reply()? }
        } else {
            Step::Wait(seconds(self.wait.take().ok_or("a step needs `write`, `read`, `receive` or `wait`")?)?)
        };
        if self != Self::default() {
            return Err("this step has a key that belongs to another kind of step; start each step with `- `".into());
        }
        Ok(step)
    }

    fn reply(&mut self) -> Result<Reply, Fault> {
        use std::mem::take;
        let (expect, errors, keep) = (take(&mut self.expect), take(&mut self.errors), self.keep.take());
        Ok(Reply { expect, errors, fields: fields(take(&mut self.fields))?, keep: keep.unwrap_or(false) })
    }
}

fn seconds(seconds: f64) -> Result<Duration, &'static str> {
    let fits = seconds > 0.0 && seconds <= MAX_WAITING;
    fits.then(|| Duration::from_secs_f64(seconds)).ok_or("a time must be above 0 and at most 20 seconds")
}
