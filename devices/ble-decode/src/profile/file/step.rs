//! The keys of one step of an operation, and the checks that turn them into a [`Step`].

use std::{collections::BTreeMap, mem, time::Duration};

use serde::Deserialize;

use super::{FileError, List, check_fields};
use crate::{
    Field, Selector,
    profile::{Hex, ReceiveOptions, Reply, Step, Template},
};

/// An operation may wait this long in all. With connecting, that keeps it within the 30 s that clients wait.
pub const MAX_WAIT_SECONDS: f64 = 20.0;
const DEFAULT_RECEIVE_SECONDS: f64 = 5.0;

#[derive(Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct StepKeys {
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

impl StepKeys {
    /// Takes the keys that its kind of step has. Any that are left were given in error.
    pub fn check(mut self) -> Result<Step, FileError> {
        let step = if let Some(characteristic) = self.write.take() {
            let value = self.value.take().ok_or("a `write` needs a `value`")?;
            Step::Write {
                characteristic,
                value,
                response: self.response.take(),
                split: self.split.take().unwrap_or(false),
            }
        } else if let Some(characteristic) = self.read.take() {
            Step::Read { characteristic, reply: self.take_reply()? }
        } else if let Some(characteristic) = self.receive.take() {
            let options = ReceiveOptions {
                timeout: check_duration(self.timeout.take().unwrap_or(DEFAULT_RECEIVE_SECONDS))?,
                when: self.when.take(),
                gather: self.gather.take().map(check_duration).transpose()?,
                optional: self.optional.take().unwrap_or(false),
            };
            Step::Receive { characteristic, options, reply: self.take_reply()? }
        } else {
            let wait = self.wait.take().ok_or("a step needs `write`, `read`, `receive` or `wait`")?;
            Step::Wait(check_duration(wait)?)
        };
        if self != Self::default() {
            return Err("this step has a key that belongs to another kind of step; start each step with `- `".into());
        }
        Ok(step)
    }

    fn take_reply(&mut self) -> Result<Reply, FileError> {
        Ok(Reply {
            expect: mem::take(&mut self.expect),
            errors: mem::take(&mut self.errors),
            fields: check_fields(mem::take(&mut self.fields))?,
            keep: self.keep.take().unwrap_or(false),
        })
    }
}

pub fn check_duration(seconds: f64) -> Result<Duration, &'static str> {
    if seconds > 0.0 && seconds <= MAX_WAIT_SECONDS {
        Ok(Duration::from_secs_f64(seconds))
    } else {
        Err("a time must be above 0 and at most 20 seconds")
    }
}
