//! What an operation of the adapter is made of.

use std::{sync::Arc, time::Duration};

use bmahs_ble::{central::Sent, fleet::Fleet};
use bmahs_device::Context;
use bmahs_protocol::{Arg, Call, Failure, Fields, Operation, Outcome};
use bmahs_source::Access;
use futures_util::future::BoxFuture;
use serde_json::Value;
use tokio::time::Instant;

use super::Owners;
use crate::{blea, evidence::Files, problem::Problem, selector::PeripheralSelector};

/// This is BLEA's default timeout for each search, connection and request.
pub const TIMEOUT: Duration = Duration::from_secs(10);
const FULL: &str = "full";

pub type Reply = Result<Fields, Problem>;
/// This finds which peripheral a request names, if it names one.
pub type FindSelector = fn(&Request) -> Result<Option<PeripheralSelector>, Problem>;

/// An op is an operation together with the code that runs it.
pub struct Op {
    pub(super) operation: Operation,
    pub(super) run: for<'a> fn(&'a Request) -> BoxFuture<'a, Reply>,
    pub(super) access: Access,
    pub(super) find_selector: FindSelector,
    pub(super) extra_time: fn(&Request) -> Duration,
}

/// A request is one call of an operation.
pub struct Request {
    pub call: Call,
    pub context: Context,
    pub(super) fleet: Arc<Fleet>,
    pub(super) files: Arc<Files>,
    /// This is the file of the workflow that the call names.
    pub(super) workflow: Option<Result<crate::workflow::WorkflowText, Problem>>,
    pub(super) owners: Arc<Owners>,
    pub(super) began: Instant,
    pub(super) sent: Sent,
    pub(super) find_selector: FindSelector,
}

impl Op {
    /// Makes an op. If it has an argument `peripheral`, it passes the policy of the one named there as a read does.
    pub fn new(operation: Operation, run: for<'a> fn(&'a Request) -> BoxFuture<'a, Reply>) -> Self {
        Self {
            operation,
            run,
            access: Access::Reads,
            find_selector: Request::peripheral_selector,
            extra_time: |request| request.seconds("seconds").unwrap_or_default() + request.timeout() * 3,
        }
    }

    /// Sets which of the peripheral's rules apply to it.
    pub fn access(self, access: Access) -> Self {
        Self { access, ..self }
    }

    /// Sets how to find a peripheral that is named somewhere else, such as in a file.
    pub fn with_selector(self, find_selector: FindSelector) -> Self {
        Self { find_selector, ..self }
    }

    /// Sets how much longer than a usual call it may take, where its `seconds` and `timeout` do not say.
    pub fn with_extra_time(self, extra_time: fn(&Request) -> Duration) -> Self {
        Self { extra_time, ..self }
    }

    /// Adds the argument `timeout`.
    pub fn with_timeout_arg(mut self) -> Self {
        let timeout = Arg::number("timeout", "For each search, connection and request.").unit("s");
        self.operation.args.push(timeout.range(0.001..=600.0).optional());
        self
    }

    /// Adds the argument `full`. A result in BLEA's shape is long, so a caller gets [`blea::brief`] without it.
    pub fn with_full_arg(mut self) -> Self {
        self.operation.args.push(Arg::bool(FULL, "Give BLEA's long form.").optional());
        self
    }

    /// A result that is not `ok` becomes a failure, which has it under `result`.
    pub(super) fn present(&self, request: &Request, reply: Reply) -> Outcome {
        let mut result = reply?;
        let problem = blea::failure_in(&result);
        let has_full_arg = self.operation.args.iter().any(|arg| arg.name == FULL);
        if has_full_arg && !request.wants_full() {
            result = blea::brief(result);
        }
        match problem {
            Some(problem) => Err(request.to_failure(problem).with("result", result)),
            None => Ok(result),
        }
    }
}

impl Request {
    /// Declares the argument that [`Request::target`] reads.
    pub fn peripheral_arg() -> Arg {
        Arg::string("peripheral", "Its address, id or exact name.").example("A4:C1:38:0A:1B:2C")
    }

    /// Returns the selector in the argument `peripheral`, if that is given.
    fn peripheral_selector(&self) -> Result<Option<PeripheralSelector>, Problem> {
        self.call.optional::<String>("peripheral")?.map(|text| text.parse()).transpose()
    }

    /// Returns true if the caller asks for BLEA's long form of the result.
    pub fn wants_full(&self) -> bool {
        self.flag(FULL)
    }

    pub fn flag(&self, name: &str) -> bool {
        self.call.args().get(name) == Some(&Value::Bool(true))
    }

    pub fn seconds(&self, name: &str) -> Option<Duration> {
        Duration::try_from_secs_f64(self.call.args().get(name)?.as_f64()?).ok()
    }

    pub fn timeout(&self) -> Duration {
        self.seconds("timeout").unwrap_or(TIMEOUT)
    }

    /// Parses an argument that is text in some form, such as a characteristic's selector.
    pub fn parsed<T: std::str::FromStr<Err = String>>(&self, name: &str) -> Result<T, Problem> {
        self.call.get::<String>(name)?.parse().map_err(Problem::invalid)
    }

    /// A call that has written must not be invited to run again.
    fn to_failure(&self, problem: Problem) -> Failure {
        let failure = Failure::from(problem);
        let retryable = failure.retryable && !self.sent.is_set();
        failure.retryable(retryable)
    }
}
