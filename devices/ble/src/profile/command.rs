//! One call of a profile's operation, whether that is steps or a script.

use bmahs_ble_decode::profile::Command;
use bmahs_protocol::{Call, Failure};

use super::{
    CommandOutput,
    script::{ScriptCall, ScriptInputs},
    steps::run_steps,
};
use crate::{central::Connection, radio::Error};

/// A command with the arguments of one call, which are known to fit it.
pub struct PreparedCommand<'a> {
    command: &'a Command,
    body: CommandBody<'a>,
}

enum CommandBody<'a> {
    Steps { writes: Vec<Vec<u8>> },
    Script(ScriptCall<'a>),
}

impl<'a> PreparedCommand<'a> {
    /// Checks the arguments, before any link is made.
    pub fn new(command: &'a Command, call: &Call, inputs: impl FnOnce() -> ScriptInputs) -> Result<Self, Failure> {
        let body = match &command.script {
            Some(script) => CommandBody::Script(ScriptCall::new(script, &command.parameters, call, inputs())?),
            None => CommandBody::Steps { writes: command.encode(call)? },
        };
        Ok(Self { command, body })
    }

    /// Runs the command in one turn on a link.
    pub async fn run(&self, connection: &mut Connection) -> Result<CommandOutput, Error> {
        // Such a peripheral shows the effect only once its link has ended, so the link ends however the command does.
        let _closes_link =
            if self.command.advertised_after.is_some() { Some(connection.retire_unless_disarmed()) } else { None };
        let outcome = match &self.body {
            CommandBody::Steps { writes } => run_steps(self.command, connection, writes).await,
            CommandBody::Script(script) => script.run(connection).await,
        };
        match outcome {
            // A query changes nothing, so it does not matter whether its write arrived.
            Err(Error::OutcomeUnknown(cause)) if self.command.is_query => Err(*cause),
            outcome => outcome,
        }
    }
}
