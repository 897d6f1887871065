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
use crate::{blea, evidence::Files, problem::Problem, wanted::Wanted};

/// BLEA's default for each search, connection and request.
pub const TIMEOUT: Duration = Duration::from_secs(10);
const FULL: &str = "full";

pub type Reply = Result<Fields, Problem>;
pub type FindWanted = fn(&Request) -> Result<Option<Wanted>, Problem>;

pub struct Op {
    pub(super) operation: Operation,
    pub(super) run: for<'a> fn(&'a Request) -> BoxFuture<'a, Reply>,
    pub(super) access: Access,
    pub(super) wanted: FindWanted,
    pub(super) lasts: fn(&Request) -> Duration,
}

/// One call of an operation.
pub struct Request {
    pub call: Call,
    pub context: Context,
    pub(crate) fleet: Arc<Fleet>,
    pub(crate) files: Arc<Files>,
    pub(super) owners: Arc<Owners>,
    pub(super) began: Instant,
    pub(super) sent: Sent,
    pub(super) wanted: FindWanted,
}

impl Op {
    /// If it has an argument `peripheral`, it passes the policy of the one named there as a read does.
    pub fn new(operation: Operation, run: for<'a> fn(&'a Request) -> BoxFuture<'a, Reply>) -> Self {
        let wanted: FindWanted = |it| it.call.optional::<String>("peripheral")?.map(|text| text.parse()).transpose();
        let lasts = |it: &Request| it.seconds("seconds").unwrap_or_default() + it.timeout() * 3;
        Self { operation, run, access: Access::Reads, wanted, lasts }
    }

    pub fn access(self, access: Access) -> Self {
        Self { access, ..self }
    }

    /// For an operation whose peripheral is named somewhere else, such as in a file.
    pub fn naming(self, wanted: FindWanted) -> Self {
        Self { wanted, ..self }
    }

    /// How much longer than a usual call it may take, if its `seconds` and `timeout` do not say.
    pub fn lasting(self, lasts: fn(&Request) -> Duration) -> Self {
        Self { lasts, ..self }
    }

    /// Adds the argument `timeout`.
    pub fn timed(mut self) -> Self {
        let timeout = Arg::number("timeout", "For each search, connection and request.").unit("s");
        self.operation.args.push(timeout.range(0.001..=600.0).optional());
        self
    }

    /// Its result is in BLEA's shape. That is long, so a caller gets [`blea::brief`] unless it asks for `full`.
    pub fn shaped(mut self) -> Self {
        self.operation.args.push(Arg::bool(FULL, "Give BLEA's long form of the result.").optional());
        self
    }

    /// A result that is not `ok` becomes a failure, which has it under `result`.
    pub(super) fn present(&self, request: &Request, reply: Reply) -> Outcome {
        let result = reply?;
        let problem = (result.get("ok") == Some(&Value::Bool(false))).then(|| Problem::within(&result));
        let is_shaped = self.operation.args.iter().any(|arg| arg.name == FULL);
        let result = if is_shaped && !request.flag(FULL) { blea::brief(result) } else { result };
        match problem {
            Some(problem) => Err(request.after_write(problem).with("result", result)),
            None => Ok(result),
        }
    }
}

impl Request {
    /// The argument that [`Request::target`] reads.
    pub fn peripheral_arg() -> Arg {
        Arg::string("peripheral", "Its address, id or exact name.").example("A4:C1:38:0A:1B:2C")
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

    /// An argument that is text in some form, such as a characteristic's.
    pub fn parsed<T: std::str::FromStr<Err = String>>(&self, name: &str) -> Result<T, Problem> {
        self.call.get::<String>(name)?.parse().map_err(Problem::mistake)
    }

    /// A call that has written must not be invited to run again.
    fn after_write(&self, problem: Problem) -> Failure {
        let failure = Failure::from(problem);
        let retryable = failure.retryable && !self.sent.is_set();
        failure.retryable(retryable)
    }
}
