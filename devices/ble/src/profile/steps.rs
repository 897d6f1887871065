//! Runs the steps of a profile's operation on a link.

use std::{slice::Chunks, time::Duration};

use bmahs_ble_decode::{
    MAX_VALUE,
    profile::{Command, ReceiveOptions, Reply, ReplyError, Step},
};
use tokio::time::{Instant, sleep};

use super::{CommandOutput, dialogue::Dialogue};
use crate::{
    central::Connection,
    radio::{Characteristic, Error, Handle},
};

/// A reply that is gathered from several notifications stops growing at this many bytes.
const MAX_REPLY_SIZE: usize = 16 * 1024;
/// Every link carries this many bytes in one write.
const MIN_WRITE_SIZE: usize = 20;

/// A step, with its characteristic found in the link's table and its bytes made.
enum ResolvedStep<'a> {
    Write { target: Characteristic, value: &'a [u8], response: Option<bool>, split: bool },
    Read { handle: Handle, reply: &'a Reply },
    Receive { handle: Handle, options: &'a ReceiveOptions, reply: &'a Reply },
    Wait(Duration),
}

struct StepRunner<'a> {
    dialogue: Dialogue<'a>,
    output: CommandOutput,
}

/// Why a step failed.
enum StepError {
    Link(Error),
    /// The peripheral answered, but not with the success that the step expects.
    Reply(ReplyError),
}

/// Runs the steps in one turn. `writes` is from [`Command::encode`].
pub async fn run_steps(
    command: &Command,
    connection: &mut Connection,
    writes: &[Vec<u8>],
) -> Result<CommandOutput, Error> {
    let steps = resolve(command, connection, writes)?;
    let mut reply_handles = Vec::new();
    for step in &steps {
        if let ResolvedStep::Receive { handle, .. } = step {
            reply_handles.push(*handle);
        }
    }
    let dialogue = Dialogue::open(connection, &reply_handles).await?;
    let mut runner = StepRunner { dialogue, output: CommandOutput::default() };
    let mut writes_done = 0;
    for (index, step) in steps.iter().enumerate() {
        if let Err(error) = runner.run(step).await {
            return Err(failure_of_command(error, command, index, writes_done));
        }
        if let ResolvedStep::Write { .. } = step {
            writes_done += 1;
        }
    }
    Ok(runner.output)
}

/// Finds each step's characteristic. Whatever can be refused without touching the peripheral is refused here, before
/// the first write.
fn resolve<'a>(
    command: &'a Command,
    connection: &Connection,
    writes: &'a [Vec<u8>],
) -> Result<Vec<ResolvedStep<'a>>, Error> {
    let table = connection.table();
    let mut values = writes.iter();
    let mut steps = Vec::new();
    for step in &command.steps {
        steps.push(match step {
            Step::Write { characteristic, response, split, .. } => {
                let target = table.find(characteristic)?;
                let value = values.next().expect("one value for each write");
                for piece in pieces(value, *split, connection) {
                    connection.check_write(target, piece, *response)?;
                }
                ResolvedStep::Write { target: target.clone(), value, response: *response, split: *split }
            }
            Step::Read { characteristic, reply } => {
                ResolvedStep::Read { handle: table.find(characteristic)?.handle, reply }
            }
            Step::Receive { characteristic, options, reply } => {
                ResolvedStep::Receive { handle: table.find(characteristic)?.handle, options, reply }
            }
            Step::Wait(duration) => ResolvedStep::Wait(*duration),
        });
    }
    Ok(steps)
}

/// Returns what the failure of a step means for the whole command. After a write, it may have had its effect or not.
fn failure_of_command(error: StepError, command: &Command, step_index: usize, writes_done: usize) -> Error {
    let error = match error {
        // The peripheral's verdict on the only write so far leaves no doubt.
        StepError::Reply(ReplyError::Refused(reason)) if writes_done == 1 => return Error::Refused(reason),
        StepError::Reply(error) => error.into(),
        StepError::Link(error) => error,
    };
    if writes_done == 0 || command.is_query || matches!(error, Error::OutcomeUnknown(_)) {
        return error;
    }
    let cause = format!("step {} of {} failed after a write: {error}", step_index + 1, command.steps.len());
    Error::OutcomeUnknown(Box::new(Error::Unexpected(cause)))
}

/// Returns the bytes of each write that carries a value.
fn pieces<'a>(value: &'a [u8], split: bool, connection: &Connection) -> Chunks<'a, u8> {
    let size = if split { connection.longest_command().unwrap_or(MIN_WRITE_SIZE) } else { MAX_VALUE };
    value.chunks(size.max(MIN_WRITE_SIZE))
}

impl StepRunner<'_> {
    async fn run(&mut self, step: &ResolvedStep<'_>) -> Result<(), StepError> {
        match step {
            ResolvedStep::Write { target, value, response, split } => {
                self.write(target, value, *response, *split).await?;
            }
            ResolvedStep::Read { handle, reply } => {
                let value = self.dialogue.connection.read(*handle).await?;
                self.take_reply(reply, &value)?;
            }
            ResolvedStep::Receive { handle, options, reply } => match self.receive(*handle, options).await? {
                Some(value) => self.take_reply(reply, &value)?,
                None => self.dialogue.note_missing_reply(options.optional)?,
            },
            ResolvedStep::Wait(duration) => sleep(*duration).await,
        }
        Ok(())
    }

    async fn write(
        &mut self,
        target: &Characteristic,
        value: &[u8],
        response: Option<bool>,
        split: bool,
    ) -> Result<(), Error> {
        self.dialogue.discard();
        let connection = &mut *self.dialogue.connection;
        for (index, piece) in pieces(value, split, connection).enumerate() {
            match connection.write(target, piece.to_vec(), response).await {
                Ok(confirmed) => self.output.confirmed = Some(confirmed),
                Err(error @ Error::OutcomeUnknown(_)) => return Err(error),
                Err(error) if index == 0 => return Err(error),
                Err(error) => {
                    let cause = Error::Unexpected(format!("only the start of the value was taken: {error}"));
                    return Err(Error::OutcomeUnknown(Box::new(cause)));
                }
            }
        }
        Ok(())
    }

    /// Returns the reply, which may be gathered from several notifications, unless none has come in time.
    async fn receive(&mut self, handle: Handle, options: &ReceiveOptions) -> Result<Option<Vec<u8>>, Error> {
        let deadline = Instant::now() + options.timeout;
        let mut reply = loop {
            let Some(value) = self.dialogue.receive(handle, deadline).await? else { return Ok(None) };
            if options.when.as_ref().is_none_or(|start| value.starts_with(&start.0)) {
                break value;
            }
        };
        if let Some(gap) = options.gather {
            while reply.len() < MAX_REPLY_SIZE
                && let Some(more) = self.dialogue.receive(handle, deadline.min(Instant::now() + gap)).await?
            {
                reply.extend(more);
            }
        }
        Ok(Some(reply))
    }

    /// Checks what the peripheral answered, and adds its fields to the output.
    fn take_reply(&mut self, reply: &Reply, value: &[u8]) -> Result<(), StepError> {
        let readings = reply.check(value).map_err(StepError::Reply)?.readings;
        self.output.note_answer();
        if reply.keep {
            self.output.readings.extend(readings);
        } else {
            self.output.results.extend(readings.into_iter().map(|reading| (reading.name.into(), reading.value)));
        }
        Ok(())
    }
}

impl From<Error> for StepError {
    fn from(error: Error) -> Self {
        Self::Link(error)
    }
}

impl From<ReplyError> for Error {
    fn from(error: ReplyError) -> Self {
        match error {
            ReplyError::Refused(reason) => Self::Refused(reason),
            ReplyError::Unexpected(reason) => Self::Unexpected(reason),
        }
    }
}
