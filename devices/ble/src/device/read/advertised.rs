//! Waiting for advertisements: those that show what a peripheral is, and those that hold its readings.

use std::time::Duration;

use bmahs_ble_decode::DecodeError;
use bmahs_protocol::{Code, Failure};

use super::READING_TIMEOUT;
use crate::{
    central::SEARCH_TIMEOUT,
    device::{Peripheral, PeripheralState},
    radio::Error,
    record::ValueKind,
    text::sentence,
};

/// A peripheral that advertises at a usual rate is heard again within this time.
const NEXT_PACKET_TIMEOUT: Duration = Duration::from_millis(2500);
/// A sensor that is not sleepy, and has been silent for longer than this, is worth a note.
const NOTABLE_SILENCE: Duration = Duration::from_secs(600);

impl Peripheral {
    /// Waits until it has been heard. If only the configuration knows it, we cannot tell how to read it before that.
    pub(in crate::device) async fn await_first_sighting(&self) -> Result<(), Failure> {
        self.await_sighting_within(SEARCH_TIMEOUT).await
    }

    /// Waits for the packet that shows what it is, which may not be the first. That comes early in a scan, or not soon.
    pub(crate) async fn await_recognition(&self) -> Result<(), Failure> {
        let is_known = |state: &PeripheralState| state.is_recognised() || state.is_raw();
        if is_known(&self.state.lock()) {
            return Ok(());
        }
        let scanning_since = self.central.ready().await?;
        _ = self.listen_until(SEARCH_TIMEOUT.saturating_sub(scanning_since.elapsed()), is_known).await;
        self.await_sighting_within(Duration::ZERO).await
    }

    /// Waits briefly if it may be a sensor that so far has shown only the serial port that it also offers.
    pub(in crate::device) async fn await_sensor_data(&self) {
        let is_certain = |state: &PeripheralState| {
            let may_yield = state.profile().is_some_and(|profile| !profile.is_draft() && profile.is_generic);
            // One that has been linked to before had its time then.
            !may_yield || state.has_been_linked()
        };
        _ = self.listen_until(NEXT_PACKET_TIMEOUT.saturating_sub(self.created.elapsed()), is_certain).await;
    }

    /// Waits until memory has the best readings that there are, and returns a note if those are not good.
    pub(super) async fn read_advertised(&self) -> Result<Option<String>, Failure> {
        let shows_last_control = self.await_effect_of_control().await;
        let is_sleepy = self.state.lock().is_sleepy();
        self.await_readings(is_sleepy).await;

        let newest_age = self.newest_age();
        let problem = self.state.lock().problem().cloned();
        let radio_fault = self.central.fault_for(self.address);
        let Some(age) = newest_age else {
            if let Some(error) = radio_fault {
                return Err(error.into());
            }
            if let Some(problem) = problem {
                let advice = self.find_trouble().map_or_else(|| sentence(problem), |trouble| trouble.advice);
                return Err(Failure::new(Code::BadState, advice));
            }
            return Err(Failure::new(
                Code::Offline,
                "This sensor has not sent a reading yet. Some send only every few minutes, or when something happens.",
            ));
        };
        let state = self.state.lock();
        let mut is_outdated = !shows_last_control;
        let mut may_have_missed_change = false;
        for (_, reading) in state.values().of_kind(ValueKind::Reading).filter(|(name, _)| *name != "battery") {
            is_outdated |= state.is_outdated(reading.at);
            may_have_missed_change |= state.may_have_changed_since(reading.at);
        }
        drop(state);
        let note = if let Some(error) = radio_fault {
            format!("These are the last readings heard. {}", sentence(error))
        } else if let Some(problem) = problem {
            format!("Its latest packet was not used: {problem}.")
        } else if is_outdated {
            "These readings are from before the last control, and may no longer be true.".into()
        } else if may_have_missed_change {
            "It speaks only of changes, and may have done so while nobody was listening.".into()
        } else if age > NOTABLE_SILENCE && !is_sleepy {
            format!("It has been silent for {} minutes.", age.as_secs() / 60)
        } else {
            return Ok(None);
        };
        Ok(Some(note))
    }

    /// Waits for a packet with readings, unless waiting is unlikely to bring better ones than memory has.
    async fn await_readings(&self, is_sleepy: bool) {
        let known_for = self.created.elapsed();
        let timeout = match self.newest_age() {
            Some(age) if is_sleepy || age < READING_TIMEOUT || known_for > READING_TIMEOUT => return,
            Some(_) => READING_TIMEOUT,
            // While another program scans, a packet that does not change is reported only now and then.
            None => READING_TIMEOUT.max(SEARCH_TIMEOUT.saturating_sub(known_for)),
        };
        let is_decided = |state: &PeripheralState| {
            let is_refused = state.problem().is_some_and(|problem| *problem != DecodeError::UnprovenKey);
            state.has_advertised_readings() || is_refused
        };
        _ = self.listen_until(timeout, is_decided).await;
    }

    /// Waits for an advertisement that shows the effect of the last control. Returns false if none has come.
    async fn await_effect_of_control(&self) -> bool {
        let Some(control) = self.state.lock().unseen_control() else { return true };
        let timeout = (control.delay + NEXT_PACKET_TIMEOUT).saturating_sub(control.ended.elapsed());
        self.listen_until(timeout, |state| state.unseen_control().is_none()).await.is_ok()
    }

    async fn await_sighting_within(&self, timeout: Duration) -> Result<(), Failure> {
        let was_heard = |state: &PeripheralState| state.record().last_heard.is_some() || state.is_recognised();
        self.listen_until(timeout, was_heard).await.map_err(|error| match error {
            Error::NotHeard => {
                Failure::new(Code::Offline, "This peripheral has not been heard yet. It may be asleep or out of range.")
            }
            error => error.into(),
        })
    }

    /// Listens to the scan until its state meets a condition, and for `timeout` at most.
    async fn listen_until(&self, timeout: Duration, condition: impl Fn(&PeripheralState) -> bool) -> Result<(), Error> {
        self.central.listen_until(timeout, || condition(&self.state.lock()).then_some(())).await
    }
}
