//! Operations from a profile or from a GATT table, which may write.

use std::time::Duration;

use bmahs_ble_decode::{
    Decoded, Type,
    profile::{Command, encode_argument},
};
use bmahs_device::{Context, Grants, Progress};
use bmahs_protocol::{Call, Failure, Fields, Outcome};
use bmahs_source::{Access, ContextExt, Plan, Subject};

use super::{Peripheral, hello};
use crate::{
    ADAPTER_ID,
    central::{Connection, LinkOptions, Right, Sent},
    profile::{Invocation, Output, run_steps},
    radio::Error,
    record::Sort,
};

/// However a control ends, even by being cancelled, this notes that it may have changed the peripheral's state.
struct ControlGuard<'a> {
    peripheral: &'a Peripheral,
    delay: Duration,
    sent: &'a Sent,
}

impl Peripheral {
    pub(super) async fn command(
        &self,
        command: &Command,
        is_draft: bool,
        call: &Call,
        context: &Context,
        sent: &Sent,
    ) -> Outcome {
        let key = self.state.lock().settings.key.clone();
        let writes = command.encode(call)?;
        let script = Invocation::new(command, call, key, &context.progress)?;
        let terms = if !command.writes() {
            LinkOptions::new(Right::Read, sent)
        } else if command.is_query {
            LinkOptions::new(Right::Query, sent)
        } else if is_draft {
            self.check_draft(command, context)?;
            LinkOptions::new(Right::WriteRaw, sent)
        } else {
            self.check_grant(context)?;
            LinkOptions::new(Right::Write, sent)
        };
        let _control = ControlGuard { peripheral: self, delay: command.advertised_after.unwrap_or_default(), sent };
        let mut connection = self.central.open(self.address, terms).await?;
        let output = match run(command, script.as_ref(), &writes, &mut connection).await {
            Err(error) => run(command, script.as_ref(), &writes, &mut connection.again_after(error).await?).await?,
            Ok(output) => output,
        };
        let Output { mut results, readings, confirmed } = output;
        results.extend(self.learn(Sort::Reading, Decoded { readings, events: Vec::new() }).fields);
        if let Some(confirmed) = confirmed
            && !command.is_query
        {
            results.insert("confirmed".into(), confirmed.into());
        }
        Ok(results)
    }

    /// Runs a query for `read`, and returns how many readings it gave.
    pub(super) async fn ask(&self, query: &Command, connection: &mut Connection) -> Result<usize, Error> {
        let unfit = |failure: Failure| Error::Unfit(failure.message);
        let key = self.state.lock().settings.key.clone();
        let progress = Progress::default();
        let call = query.operation.bind(&Fields::new()).map_err(unfit)?;
        let writes = query.encode(&call).map_err(unfit)?;
        let script = Invocation::new(query, &call, key, &progress).map_err(unfit)?;
        let readings = run(query, script.as_ref(), &writes, connection).await?.readings;
        let count = readings.len();
        self.learn(Sort::Reading, Decoded { readings, events: Vec::new() });
        Ok(count)
    }

    /// Writes to a characteristic of a peripheral that was added.
    pub(super) async fn write_point(&self, call: &Call, context: &Context, sent: &Sent) -> Outcome {
        let find =
            || hello::writable(&self.state.lock()).find(|point| hello::write_action(point) == call.action()).cloned();
        let changed =
            || Error::Unexpected("the peripheral's table has changed, and nothing was sent; describe it again".into());
        let point = find().ok_or_else(changed)?;
        let (field, mut value) = (hello::write_field(&point), Vec::new());
        encode_argument(&field, &call.get(&field.name)?, &mut value)?;
        self.check_grant(context)?;
        // Bytes that no descriptor gives a meaning are the caller's own, whatever the operation is called.
        let right = match field.kind {
            Type::Hex => self.central.guard().check_raw_peripheral(self.address).map(|()| Right::WriteRaw)?,
            _ => Right::Write,
        };

        let attempt = async |connection: &mut Connection| {
            self.survey_link(connection).await?;
            // The bytes were made for the layout that the caller was shown.
            find().filter(|now| *now == point).ok_or_else(changed)?;
            let characteristic = connection.table().find(&point.selector)?.clone();
            connection.write(&characteristic, value.clone(), None).await
        };
        let _control = ControlGuard { peripheral: self, delay: Duration::ZERO, sent };
        let mut connection = self.central.open(self.address, LinkOptions::new(right, sent)).await?;
        let confirmed = match attempt(&mut connection).await {
            Err(error) => attempt(&mut connection.again_after(error).await?).await?,
            Ok(confirmed) => confirmed,
        };
        Ok(Fields::from_iter([("confirmed".into(), confirmed.into())]))
    }

    /// A draft's steps are a caller's own, so its operations pass the policy as the adapter's raw ones do.
    pub(super) fn draft_plan(&self, action: &str) -> Option<Plan> {
        let draft = self.state.lock().profile.clone().filter(|profile| profile.is_draft())?;
        let id = self.address.device_id();
        if draft.command(action)?.operation.read_only {
            return Some(Plan { equivalent_to: Some((id, hello::READ)), ..Plan::default() });
        }
        let mut operations = self.actions();
        operations.retain(|name| name != action);
        // It would have these without the draft.
        let points = self.state.lock().record.description.points.clone();
        operations.extend(points.iter().flatten().filter(|point| point.properties.writable()).map(hello::write_action));
        let subject = Some(Subject { id, name: self.name(), operations, access: Access::RawWrites });
        Some(Plan { subject, equivalent_to: Some((ADAPTER_ID.into(), "write")), ..Plan::default() })
    }

    fn check_draft(&self, command: &Command, context: &Context) -> Result<(), Error> {
        let refusal = if context.grants != Grants::Operator {
            return self.check_grant(context);
        } else if command.script.is_some() {
            "a draft's script does not run. Only the operator can install it, with `bmahs-mcp ble profile install`"
        } else if context.scope().visibility.is_some() && context.scope().subject.is_none() {
            // The gateway let it through as an operation that did not write, or was no draft's.
            "its profile has just changed, and nothing was sent. Describe the device again"
        } else {
            return self.central.guard().check_raw_peripheral(self.address);
        };
        Err(Error::Denied(refusal.into()))
    }

    /// The guard would refuse anyway, but only after a connection had been made for nothing.
    fn check_grant(&self, context: &Context) -> Result<(), Error> {
        match context.grants {
            Grants::Operator => self.central.guard().check_peripheral(self.address),
            Grants::Network => Err(Error::Denied("callers on the network may only read".into())),
        }
    }
}

impl Drop for ControlGuard<'_> {
    fn drop(&mut self) {
        if self.sent.is_set() {
            self.peripheral.state.lock().note_control(self.delay);
        }
    }
}

async fn run(
    command: &Command,
    script: Option<&Invocation<'_>>,
    writes: &[Vec<u8>],
    connection: &mut Connection,
) -> Result<Output, Error> {
    // Such a peripheral shows the effect only once its link has ended, so the link ends however the command does.
    let _closes_link =
        if command.advertised_after.is_some() { Some(connection.retire_unless_disarmed()) } else { None };
    let outcome = match script {
        Some(script) => script.run(connection).await,
        None => run_steps(command, connection, writes).await,
    };
    match outcome {
        Err(Error::OutcomeUnknown(cause)) if command.is_query => Err(*cause),
        outcome => outcome,
    }
}
