//! The characteristics of a link that give readings, and subscribing to them.

use bmahs_ble_decode::{Decoded, Field, Selector};

use super::{Peripheral, Update};
use crate::{
    central::{Connection, LinkOptions, Subscription},
    characteristic::NamedCharacteristic,
    clock::Time,
    radio::{Error, Handle, Notification, Properties, Table},
    record::ValueKind,
};

/// A characteristic of the present link that gives readings.
pub(super) struct ReadingChannel {
    pub selector: Selector,
    pub handle: Handle,
    pub properties: Properties,
    decoding: Decoding,
}

/// What says how the value of a channel is laid out.
enum Decoding {
    ByProfile(Vec<Field>),
    ByCharacteristic(NamedCharacteristic),
}

/// A subscription to every channel of a link that sends notifications.
pub(super) struct SubscribedChannels {
    channels: Vec<ReadingChannel>,
    pub subscription: Subscription,
}

impl Peripheral {
    /// Returns the channels of a link, those of the profile first.
    pub(super) async fn channels(&self, connection: &mut Connection) -> Result<Vec<ReadingChannel>, Error> {
        self.learn_table(connection).await?;
        let table = connection.table();
        let state = self.state.lock();
        let mut channels = Vec::new();
        if let Some(profile) = state.profile() {
            for source in &profile.sources {
                let decoding = Decoding::ByProfile(source.fields.clone());
                channels.push(ReadingChannel::find(table, source.characteristic, decoding)?);
            }
        }
        for characteristic in state.reading_characteristics() {
            let decoding = Decoding::ByCharacteristic(characteristic.clone());
            channels.push(ReadingChannel::find(table, characteristic.selector, decoding)?);
        }
        Ok(channels)
    }

    /// Decodes a channel's value that was heard `at`, and takes in what it says.
    pub(super) fn learn_value(&self, channel: &ReadingChannel, value: &[u8], at: Time) -> Result<Update, Error> {
        let decoded = match &channel.decoding {
            Decoding::ByProfile(fields) => Decoded::from_fields(fields, value),
            Decoding::ByCharacteristic(characteristic) => characteristic.decode(value),
        };
        let decoded = decoded.map_err(|error| {
            Error::Unexpected(format!("{} gave a value that cannot be used: {error}", channel.selector))
        })?;
        Ok(self.learn(channel.kind(), decoded, at))
    }

    /// Takes in a notification that has just arrived. Returns `None` if it cannot be used.
    pub(super) fn learn_notification(&self, link: &SubscribedChannels, notification: &Notification) -> Option<Update> {
        let channel = link.channels.iter().find(|channel| channel.handle == notification.handle)?;
        self.learn_value(channel, &notification.value, self.central.heard_at()).ok()
    }

    /// Connects and subscribes, and then gives up the turn so that other calls can go on meanwhile.
    pub(super) async fn subscribe(&self) -> Result<SubscribedChannels, Error> {
        let mut connection = self.central.open(self.address, LinkOptions::reading()).await?;
        match self.subscribe_on(&mut connection).await {
            Ok(subscribed) => Ok(subscribed),
            Err(error) => {
                let mut connection = connection.reconnect_after(error).await?;
                self.subscribe_on(&mut connection).await
            }
        }
    }

    async fn subscribe_on(&self, connection: &mut Connection) -> Result<SubscribedChannels, Error> {
        let mut subscription = connection.subscription();
        let mut channels = Vec::new();
        let mut refusal = Error::Unexpected("this peripheral sends no notifications; use `read`".into());
        for channel in self.channels(connection).await? {
            if !channel.properties.subscribable() {
                continue;
            }
            match connection.subscribe(&mut subscription, channel.handle).await {
                Ok(()) => channels.push(channel),
                Err(error) if error.is_refusal() => refusal = error,
                Err(error) => return Err(error),
            }
        }
        if channels.is_empty() {
            return Err(refusal);
        }
        Ok(SubscribedChannels { channels, subscription })
    }
}

impl ReadingChannel {
    /// Returns what a message calls it, which is the name of its first reading.
    pub fn name(&self) -> String {
        let first = match &self.decoding {
            Decoding::ByProfile(fields) => fields.first().map(|field| field.name.to_string()),
            Decoding::ByCharacteristic(characteristic) => characteristic.main_reading().map(|(name, _)| name),
        };
        first.unwrap_or_else(|| self.selector.to_string())
    }

    pub fn kind(&self) -> ValueKind {
        match &self.decoding {
            Decoding::ByCharacteristic(characteristic) if characteristic.is_device_info => ValueKind::DeviceInfo,
            _ => ValueKind::Reading,
        }
    }

    /// Returns true if its value means something to us, and is not just bytes.
    pub fn is_understood(&self) -> bool {
        match &self.decoding {
            Decoding::ByProfile(_) => true,
            Decoding::ByCharacteristic(characteristic) => characteristic.is_understood(),
        }
    }

    fn find(table: &Table, selector: Selector, decoding: Decoding) -> Result<Self, Error> {
        let characteristic = table.find(&selector)?;
        Ok(Self { selector, handle: characteristic.handle, properties: characteristic.properties, decoding })
    }
}
