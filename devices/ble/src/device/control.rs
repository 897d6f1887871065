//! Operations from a profile or from a GATT table, which may write.

use std::time::Duration;

use bmahs_ble_decode::{
    Decoded, Reading, Type,
    profile::{Command, encode_argument},
};
use bmahs_device::{Context, Grants};
use bmahs_protocol::{Call, Failure, Fields, Outcome, fields};
use bmahs_source::{Access, ContextExt, Plan, Subject};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::{DEADLINE_MARGIN, Peripheral, PeripheralState, Update, hello, read};
use crate::{
    ADAPTER_ID,
    central::{Connection, LinkOptions, Right, Sent},
    characteristic::NamedCharacteristic,
    clock::Time,
    profile::{CommandOutput, PreparedCommand, ScriptInputs},
    radio::Error,
    record::ValueKind,
};

/// An operation that has an `on_abort` gets this long to finish its request and to stop the peripheral.
pub(super) const ABORT_TIMEOUT: Duration = Duration::from_secs(2);
/// An operation of this name ends those that have an `on_abort`.
const STOP: &str = "stop";

/// However a control ends, even by being cancelled, this notes that it may have changed the peripheral's state.
struct ControlGuard<'a> {
    peripheral: &'a Peripheral,
    /// For this long afterwards the peripheral may still advertise its earlier state.
    delay: Duration,
    /// The control ended well, and gave readings from after it.
    has_shown_effect: bool,
    sent: &'a Sent,
}

/// A motion is an operation that has an `on_abort`. This ends them, wherever they wait.
#[derive(Default)]
pub(super) struct Motions {
    /// This is cancelled and replaced at each stop.
    next_stop: CancellationToken,
    /// A motion that was asked for before this must not start. It may have waited in the gateway, as a rule's does.
    ended_before: Option<Instant>,
}

impl Motions {
    fn stop_token(&self, asked: Instant) -> CancellationToken {
        let token = self.next_stop.child_token();
        if self.ended_before.is_some_and(|limit| asked < limit) {
            token.cancel();
        }
        token
    }

    fn end_those_asked_before(&mut self, limit: Instant) {
        std::mem::take(&mut self.next_stop).cancel();
        self.ended_before = self.ended_before.max(Some(limit));
    }
}

impl Peripheral {
    /// Runs an operation of its profile.
    pub(super) async fn call_command(
        &self,
        command: &Command,
        is_draft: bool,
        call: &Call,
        context: &Context,
        sent: &Sent,
    ) -> Outcome {
        let stop = self.motions.lock().stop_token(context.asked);
        let prepared = PreparedCommand::new(command, call, || {
            let mut inputs = ScriptInputs { progress: context.progress.clone(), ..self.script_inputs() };
            if command.acts_on_abort() {
                inputs.cancel = context.cancel.clone();
                inputs.deadline = Some(context.deadline - DEADLINE_MARGIN - ABORT_TIMEOUT);
                inputs.stop = stop.clone();
            }
            inputs
        })?;
        let right = self.right_for_command(command, is_draft, context)?;
        // It would otherwise wait for its turn behind the very move that it is to end.
        if command.operation.name == STOP && !command.acts_on_abort() {
            self.motions.lock().end_those_asked_before(context.asked);
        }
        let attempt = async |connection: &mut Connection| {
            if command.acts_on_abort() {
                self.with_state(PeripheralState::note_motion);
            }
            let outcome = prepared.run(connection).await;
            // Whatever has cut this motion short, such as an obstacle, was unknown to the callers that wait behind it.
            if outcome.is_err() && command.acts_on_abort() && sent.is_set() && !stop.is_cancelled() {
                self.motions.lock().end_those_asked_before(Instant::now());
            }
            outcome
        };

        let delay = command.advertised_after.unwrap_or_default();
        let mut guard = ControlGuard { peripheral: self, delay, has_shown_effect: false, sent };
        let mut connection = self.central.open(self.address, LinkOptions::new(right, sent)).await?;
        let CommandOutput { mut results, readings, confirmed } = match attempt(&mut connection).await {
            Ok(output) => output,
            Err(error) => {
                let mut connection = connection.reconnect_after(error).await?;
                attempt(&mut connection).await?
            }
        };
        guard.has_shown_effect = !readings.is_empty();
        results.extend(self.learn_command_readings(readings).to_json());
        if let Some(confirmed) = confirmed
            && !command.is_query
        {
            results.insert("confirmed".into(), confirmed.into());
        }
        Ok(results)
    }

    /// Returns true if this action ends the peripheral's motions.
    pub(super) fn is_stop_of_motions(&self, action: &str) -> bool {
        action == STOP && self.actions().iter().any(|other| other != STOP && self.acts_on_abort(other))
    }

    /// Runs a query for `read`, and returns how many readings it gave.
    pub(super) async fn run_query(&self, query: &Command, connection: &mut Connection) -> Result<usize, Error> {
        let unfit = |failure: Failure| Error::Unfit(failure.message);
        self.check_query_grant(query)?;
        let call = query.operation.bind(&Fields::new()).map_err(unfit)?;
        let prepared = PreparedCommand::new(query, &call, || self.script_inputs()).map_err(unfit)?;
        let readings = prepared.run(connection).await?.readings;
        let count = readings.len();
        self.learn_command_readings(readings);
        Ok(count)
    }

    /// Writes to a characteristic of a peripheral that was added.
    pub(super) async fn write_characteristic(&self, call: &Call, context: &Context, sent: &Sent) -> Outcome {
        let target = self.characteristic_for(call.action()).ok_or_else(table_changed)?;
        let field = hello::write_field(&target);
        let mut value = Vec::new();
        encode_argument(&field, &call.get(&field.name)?, &mut value)?;
        self.check_grant(context)?;
        // Bytes that no descriptor gives a meaning are the caller's own, whatever the operation is called.
        let right = if field.kind == Type::Hex {
            self.central.guard().check_raw_peripheral(self.address)?;
            Right::WriteRaw
        } else {
            Right::Write
        };

        let attempt = async |connection: &mut Connection| {
            self.learn_table(connection).await?;
            // The bytes were made for the layout that the caller was shown.
            if self.characteristic_for(call.action()).as_ref() != Some(&target) {
                return Err(table_changed());
            }
            let characteristic = connection.table().find(&target.selector)?.clone();
            connection.write(&characteristic, value.clone(), None).await
        };
        let _guard = ControlGuard { peripheral: self, delay: Duration::ZERO, has_shown_effect: false, sent };
        let mut connection = self.central.open(self.address, LinkOptions::new(right, sent)).await?;
        let confirmed = match attempt(&mut connection).await {
            Ok(confirmed) => confirmed,
            Err(error) => {
                let mut connection = connection.reconnect_after(error).await?;
                attempt(&mut connection).await?
            }
        };
        Ok(fields! { "confirmed": confirmed })
    }

    /// Returns how the policy is to judge an operation, if that is a draft's. A draft's steps are a caller's own, so
    /// its operations pass the policy as the adapter's raw ones do.
    pub(super) fn draft_plan(&self, action: &str) -> Option<Plan> {
        let profile = self.state.lock().profile().cloned()?;
        if !profile.is_draft() {
            return None;
        }
        let id = self.address.device_id();
        if profile.command(action)?.operation.read_only {
            return Some(Plan { equivalent_to: Some((id, read::NAME)), ..Plan::default() });
        }
        let mut operations = self.actions();
        operations.retain(|name| name != action);
        // It would have these operations without the draft.
        for characteristic in self.state.lock().characteristics() {
            if characteristic.properties.writable() {
                operations.push(hello::write_action(characteristic));
            }
        }
        let subject = Some(Subject { id, name: self.name(), operations, access: Access::RawWrites });
        Some(Plan { subject, equivalent_to: Some((ADAPTER_ID.into(), "write")), ..Plan::default() })
    }

    /// Returns the right that a command needs on its link, unless the caller may not have that.
    fn right_for_command(&self, command: &Command, is_draft: bool, context: &Context) -> Result<Right, Error> {
        if !command.writes() {
            Ok(Right::Read)
        } else if command.is_query {
            self.check_query_grant(command)?;
            Ok(Right::Query)
        } else if is_draft {
            self.check_draft(command, context)?;
            Ok(Right::WriteRaw)
        } else {
            self.check_grant(context)?;
            Ok(Right::Write)
        }
    }

    fn check_query_grant(&self, query: &Command) -> Result<(), Error> {
        if query.needs_grant { self.central.guard().check_peripheral(self.address) } else { Ok(()) }
    }

    fn script_inputs(&self) -> ScriptInputs {
        let state = self.state.lock();
        // A script may write a reading back, so it gets none that a control may have changed without saying so.
        let readings = state.values().of_kind(ValueKind::Reading).filter(|(_, reading)| !state.is_outdated(reading.at));
        ScriptInputs {
            key: state.settings().key.clone(),
            readings: readings.map(|(name, reading)| (name.to_owned(), reading.value.clone())).collect(),
            ..ScriptInputs::default()
        }
    }

    /// Returns true if the operation has something to send when it is ended early.
    pub(super) fn acts_on_abort(&self, action: &str) -> bool {
        let state = self.state.lock();
        state.profile().and_then(|profile| profile.command(action)).is_some_and(Command::acts_on_abort)
    }

    fn check_draft(&self, command: &Command, context: &Context) -> Result<(), Error> {
        if context.grants != Grants::Operator {
            return self.check_grant(context);
        }
        if command.script.is_some() {
            let reason =
                "a draft's script does not run. Only the operator can install it, with `bmahs-mcp ble profile install`";
            return Err(Error::Denied(reason.into()));
        }
        // Without a subject, the gateway let it through as an operation that did not write, or was no draft's.
        if context.scope().visibility.is_some() && context.scope().subject.is_none() {
            let reason = "its profile has just changed, and nothing was sent. Describe the device again";
            return Err(Error::Denied(reason.into()));
        }
        self.central.guard().check_raw_peripheral(self.address)
    }

    /// Refuses early what the guard would refuse anyway, but only after a connection had been made for nothing.
    fn check_grant(&self, context: &Context) -> Result<(), Error> {
        match context.grants {
            Grants::Operator => {
                let granted = self.central.guard().check_peripheral(self.address);
                // The operator may not see what a model is told, so the log has the remedy too.
                if let Err(refusal) = &granted {
                    tracing::info!("{}: {refusal}", self.address.device_id());
                }
                granted
            }
            Grants::Network => Err(Error::Denied("callers on the network may only read".into())),
        }
    }

    /// Returns the characteristic that an operation of this name writes to.
    fn characteristic_for(&self, action: &str) -> Option<NamedCharacteristic> {
        let state = self.state.lock();
        hello::writable_characteristics(&state).find(|writable| hello::write_action(writable) == action).cloned()
    }

    fn learn_command_readings(&self, readings: Vec<Reading>) -> Update {
        self.learn(ValueKind::Reading, Decoded { readings, events: Vec::new() }, Time::now())
    }
}

impl Drop for ControlGuard<'_> {
    fn drop(&mut self) {
        if self.sent.is_set() {
            self.peripheral.with_state(|state| state.note_control(self.delay, self.has_shown_effect));
        }
    }
}

fn table_changed() -> Error {
    Error::Unexpected("the peripheral's table has changed, and nothing was sent; describe it again".into())
}
