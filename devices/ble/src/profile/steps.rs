//! Runs the steps of a profile's operation on a link.

use std::slice::Chunks;

use bmahs_ble_decode::{
    MAX_VALUE,
    profile::{Command, Patience, Reply, ReplyError, Step},
};
use tokio::time::{Instant, sleep};

use super::{Output, dialogue::Dialogue};
use crate::{
    central::Connection,
    radio::{Characteristic, Error, Handle},
};

/// A gathered reply stops growing here.
const MAX_REPLY: usize = 16 * 1024;
/// Every link carries this many bytes in one write.
const SMALLEST_ROOM: usize = 20;

/// Runs the steps in one turn. `writes` is from [`Command::encode`].
pub async fn run_steps(command: &Command, connection: &mut Connection, writes: &[Vec<u8>]) -> Result<Output, Error> {
    // Everything that can be refused without touching the peripheral is refused here, before the first write.
    let (mut targets, mut receives, mut values) = (Vec::new(), Vec::new(), writes.iter());
    for step in &command.steps {
        let target = step.characteristic().map(|selector| connection.table().find(selector)).transpose()?;
        match (step, target) {
            (Step::Write { response, split, .. }, Some(target)) => {
                for piece in pieces(values.next().expect("one value for each write"), *split, connection) {
                    connection.check_write(target, piece, *response)?;
                }
            }
            (Step::Receive { .. }, Some(target)) => receives.push(target.handle),
            _ => {}
        }
        targets.push(target.cloned());
    }
    let dialogue = Dialogue::open(connection, &receives).await?;
    let mut run = Run { dialogue, writes, written: 0, output: Output::default() };
    for (index, (step, target)) in command.steps.iter().zip(&targets).enumerate() {
        let written = run.written;
        let in_doubt = |error| match error {
            Error::OutcomeUnknown(_) => error,
            _ if written == 0 || command.is_query => error,
            _ => Error::OutcomeUnknown(Box::new(Error::Unexpected(format!(
                "step {} of {} failed after a write: {error}",
                index + 1,
                command.steps.len()
            )))),
        };
        if let Some((reply, value)) = run.step(step, target.as_ref()).await.map_err(in_doubt)? {
            run.take(reply, &value).map_err(|error| match error {
                // The peripheral's verdict on the only write so far leaves no doubt.
                Error::Refused(_) if written == 1 => error,
                _ => in_doubt(error),
            })?;
        }
    }
    Ok(run.output)
}

/// Returns the bytes of each write that carries a value.
fn pieces<'a>(value: &'a [u8], split: bool, connection: &Connection) -> Chunks<'a, u8> {
    let room = if split { connection.longest_command().unwrap_or(SMALLEST_ROOM) } else { MAX_VALUE };
    value.chunks(room.max(SMALLEST_ROOM))
}

struct Run<'a> {
    dialogue: Dialogue<'a>,
    writes: &'a [Vec<u8>],
    /// How many of them have been carried out.
    written: usize,
    output: Output,
}

impl Run<'_> {
    /// Gives the peripheral's answer, if the step got one, with what it is judged by.
    async fn step<'s>(
        &mut self,
        step: &'s Step,
        target: Option<&Characteristic>,
    ) -> Result<Option<(&'s Reply, Vec<u8>)>, Error> {
        match (step, target) {
            (Step::Write { response, split, .. }, Some(target)) => {
                self.dialogue.discard();
                let connection = &mut *self.dialogue.connection;
                for (index, piece) in pieces(&self.writes[self.written], *split, connection).enumerate() {
                    match connection.write(target, piece.to_vec(), *response).await {
                        Ok(confirmed) => self.output.confirmed = Some(confirmed),
                        Err(error @ Error::OutcomeUnknown(_)) => return Err(error),
                        Err(error) if index == 0 => return Err(error),
                        Err(error) => {
                            let cause = Error::Unexpected(format!("only the start of the value was taken: {error}"));
                            return Err(Error::OutcomeUnknown(Box::new(cause)));
                        }
                    }
                }
                self.written += 1;
            }
            (Step::Read { reply, .. }, Some(target)) => {
                return Ok(Some((reply, self.dialogue.connection.read(target.handle).await?)));
            }
            (Step::Receive { patience, reply, .. }, Some(target)) => match self.receive(target.handle, patience).await?
            {
                Some(value) => return Ok(Some((reply, value))),
                None => self.dialogue.go_without(patience.optional)?,
            },
            (Step::Wait(duration), _) => sleep(*duration).await,
            (_, None) => unreachable!("every other step has a characteristic"),
        }
        Ok(None)
    }

    async fn receive(&mut self, handle: Handle, patience: &Patience) -> Result<Option<Vec<u8>>, Error> {
        let end = Instant::now() + patience.timeout;
        let (mut reply, mut until) = (None::<Vec<u8>>, end);
        while let Some(value) = self.dialogue.next(handle, until).await? {
            if reply.is_none() && patience.when.as_ref().is_some_and(|start| !value.starts_with(&start.0)) {
                continue;
            }
            let so_far = reply.get_or_insert_default();
            so_far.extend(value);
            match patience.gather {
                Some(gap) if so_far.len() < MAX_REPLY => until = end.min(Instant::now() + gap),
                _ => break,
            }
        }
        Ok(reply)
    }

    fn take(&mut self, reply: &Reply, value: &[u8]) -> Result<(), Error> {
        let readings = reply.check(value)?.readings;
        self.output.confirmed = self.output.confirmed.map(|_| true);
        if reply.keep {
            self.output.readings.extend(readings);
        } else {
            self.output.results.extend(readings.into_iter().map(|reading| (reading.name.into(), reading.value)));
        }
        Ok(())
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
