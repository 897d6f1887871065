//! Operations from a profile or from a GATT table, which may write.

use bmahs_device::{Context, Grants};
use bmahs_protocol::{Call, Fields, Outcome};

use super::{Peripheral, hello};
use crate::{
    central::{Connection, Sent},
    decode::Decoded,
    profile::{Command, Output, encode_argument},
    radio::Error,
    record::Sort,
};

impl Peripheral {
    pub(super) async fn command(&self, command: &Command, call: &Call, context: &Context, sent: &Sent) -> Outcome {
        let key = self.state.lock().settings.key.clone();
        let (writes, script) = (command.encode(call)?, command.invocation(call, key, &context.progress)?);
        if !command.operation.read_only {
            self.check_grant(context)?;
        }
        let run = async |connection: &mut Connection| match &script {
            Some(script) => script.run(connection).await,
            None => command.run(connection, &writes).await,
        };
        let mut connection = self.central.open(self.address).await?.reporting_to(sent);
        let output = match run(&mut connection).await {
            Err(error) => run(&mut connection.again_after(error).await?).await?,
            Ok(output) => output,
        };
        let Output { mut results, readings, confirmed } = output;
        results.extend(self.learn(Sort::Reading, Decoded { readings, events: Vec::new() }).fields);
        results.extend(confirmed.map(|confirmed| ("confirmed".into(), confirmed.into())));
        Ok(results)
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

        let attempt = async |connection: &mut Connection| {
            self.survey_link(connection).await?;
            // The bytes were made for the layout that the caller was shown.
            find().filter(|now| *now == point).ok_or_else(changed)?;
            let characteristic = connection.table().find(&point.selector)?.clone();
            connection.write(&characteristic, value.clone(), None).await
        };
        let mut connection = self.central.open(self.address).await?.reporting_to(sent);
        let confirmed = match attempt(&mut connection).await {
            Err(error) => attempt(&mut connection.again_after(error).await?).await?,
            Ok(confirmed) => confirmed,
        };
        Ok(Fields::from_iter([("confirmed".into(), confirmed.into())]))
    }

    /// The guard would refuse anyway, but only after a connection had been made for nothing.
    fn check_grant(&self, context: &Context) -> Result<(), Error> {
        match context.grants {
            Grants::Operator => self.central.guard().check_peripheral(self.address),
            Grants::Network => Err(Error::Denied("callers on the network may only read".into())),
        }
    }
}
