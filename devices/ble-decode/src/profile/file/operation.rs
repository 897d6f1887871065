//! The keys of one of a profile's operations, and the checks that turn them into a [`Command`].

use std::{collections::HashSet, time::Duration};

use bmahs_protocol::{Arg, Kind, Operation};
use serde::Deserialize;
use serde_saphyr::Spanned;

use super::{
    FileError, List,
    argument::ArgumentKeys,
    check_code, check_each, check_name,
    step::{MAX_WAIT_SECONDS, StepKeys, check_duration},
};
use crate::{
    Field, Type,
    profile::{AbortWrite, Alternatives, Code, Command, Compile, Parameter, Reply, Script, Step, argument_for},
};

/// Results already use these keys.
const RESERVED_RESULTS: [&str; 3] = ["readings", "confirmed", "token"];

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
    #[serde(default)]
    needs_grant: bool,
    advertised_after: Option<f64>,
    #[serde(default)]
    steps: List<StepKeys>,
    script: Option<Spanned<String>>,
    writes: Option<Vec<Alternatives>>,
    receives: Option<Vec<Alternatives>>,
    #[serde(default)]
    on_abort: Vec<AbortWrite>,
}

/// A profile gives these to all of its scripts. An operation may have `writes` and `receives` of its own instead.
pub struct SharedByScripts {
    pub library: Option<Code>,
    pub writes: Vec<Alternatives>,
    pub receives: Vec<Alternatives>,
    pub keeps: Vec<Field>,
}

/// This adds up what the steps of an operation use and give, one step after another.
#[derive(Default)]
struct StepTotals {
    used_arguments: HashSet<String>,
    field_names: HashSet<String>,
    /// These declare the fields that go into the result, which are those that are not kept as readings.
    returns: Vec<Arg>,
    keeps_readings: bool,
    waiting: Duration,
}

impl OperationKeys {
    pub(super) fn check(self, shared: &SharedByScripts, compile: Compile) -> Result<Command, FileError> {
        let mut operation = Operation::new(check_name(self.name)?, self.description.trim());
        let declared_arguments: Vec<_> = self.args.iter().map(|arg| arg.value.name.clone()).collect();
        let mut totals = StepTotals::default();
        let steps = check_each(self.steps, |keys| {
            let step = keys.check()?;
            totals.add(&step, &declared_arguments)?;
            Ok(step)
        })?;

        let mut script = None;
        if let Some(text) = self.script {
            if !steps.is_empty() {
                return Err("give `steps` or a `script`, not both".into());
            }
            // Nothing shows which arguments a script uses.
            totals.used_arguments.extend(declared_arguments);
            totals.keeps_readings = !shared.keeps.is_empty();
            script = Some(Script {
                library: shared.library.clone(),
                code: check_code(text, compile)?,
                writes: self.writes.unwrap_or_else(|| shared.writes.clone()),
                receives: self.receives.unwrap_or_else(|| shared.receives.clone()),
                on_abort: self.on_abort,
                keeps: shared.keeps.clone(),
            });
        } else if self.writes.is_some_and(|list| !list.is_empty()) || self.receives.is_some_and(|list| !list.is_empty())
        {
            return Err("`writes` and `receives` belong to a `script`".into());
        } else if !self.on_abort.is_empty() {
            return Err("`on_abort` belongs to a `script`".into());
        }

        let parameters = check_each(self.args, |keys| {
            if !totals.used_arguments.remove(&keys.name) {
                return Err(format!("`{}` is declared twice, or no step uses it", keys.name).into());
            }
            let (arg, parameter) = keys.check()?;
            operation.args.push(arg);
            Ok(parameter)
        })?;
        if steps.is_empty() && script.is_none() {
            return Err("an operation needs at least one step, or a `script`".into());
        }

        let mut command = Command {
            operation,
            is_query: self.read_only,
            needs_grant: self.needs_grant,
            advertised_after: None,
            parameters,
            steps,
            script,
        };
        command.operation.read_only = command.is_query || !command.writes();
        check_read_only(&command)?;
        if let Some(seconds) = self.advertised_after {
            if command.operation.read_only {
                return Err("`advertised_after` belongs to an operation that changes something".into());
            }
            command.advertised_after = Some(check_duration(seconds)?);
        }
        declare_result(&mut command.operation, self.result.as_deref(), totals);
        Ok(command)
    }
}

impl StepTotals {
    fn add(&mut self, step: &Step, declared_arguments: &[String]) -> Result<(), FileError> {
        match step {
            Step::Write { value, .. } => {
                for name in value.arguments() {
                    if !declared_arguments.contains(name) {
                        return Err(format!("`{name}` is not among the operation's `args`").into());
                    }
                    self.used_arguments.insert(name.clone());
                }
            }
            Step::Read { reply, .. } => self.add_reply(reply)?,
            Step::Receive { options, reply, .. } => {
                self.waiting += options.timeout;
                self.add_reply(reply)?;
            }
            Step::Wait(duration) => self.waiting += *duration,
        }
        if self.waiting.as_secs_f64() > MAX_WAIT_SECONDS {
            return Err("an operation may wait 20 s in all".into());
        }
        Ok(())
    }

    fn add_reply(&mut self, reply: &Reply) -> Result<(), FileError> {
        self.keeps_readings |= reply.keep;
        for field in &reply.fields {
            if RESERVED_RESULTS.contains(&&*field.name) || !self.field_names.insert(field.name.to_string()) {
                return Err(format!("the result already has a field called `{}`", field.name).into());
            }
            if !reply.keep {
                let description = format!("The peripheral's {}.", field.name.replace('_', " "));
                self.returns.push(Arg { min: None, max: None, ..argument_for(field, &description) });
            }
        }
        Ok(())
    }
}

/// Refuses a command that would pass for read-only, though it may change something.
fn check_read_only(command: &Command) -> Result<(), FileError> {
    if command.operation.name == "status" && !command.operation.read_only {
        let message = "gateways take `status` for read-only; if this operation changes nothing, say `read_only: true`, \
                       and otherwise give it another name";
        return Err(message.into());
    }
    if command.needs_grant && !command.is_query {
        return Err("`needs_grant` belongs to a `read_only` operation; any other that writes needs it anyway".into());
    }
    if command.is_query && command.acts_on_abort() {
        return Err("`on_abort` belongs to an operation that changes something".into());
    }
    // No operator could vouch for bytes that the caller makes up.
    if command.is_query && command.parameters.iter().any(takes_any_bytes) {
        return Err("a `read_only` operation cannot take free `hex` or `utf8` arguments".into());
    }
    Ok(())
}

fn takes_any_bytes(parameter: &Parameter) -> bool {
    matches!(parameter.field.kind, Type::Hex | Type::Utf8) && parameter.choices.is_empty()
}

/// Says in the operation what it returns. `description` is the profile's own text for that.
fn declare_result(operation: &mut Operation, description: Option<&str>, totals: StepTotals) {
    let default_description = if operation.read_only { "What the peripheral gave." } else { "It was sent once." };
    operation.result = description.unwrap_or(default_description).trim().into();
    operation.returns.extend(totals.returns);
    if totals.keeps_readings {
        operation.returns.push(Arg::new("readings", Kind::Object, "Each name, with its `value` and `unit`."));
    }
    if !operation.read_only {
        operation.returns.push(Arg::bool("confirmed", "Whether the peripheral acknowledged it."));
    }
}
