//! How well each radio hears one peripheral.

use std::time::Duration;

use crate::{clock::Time, radio::RadioId};

/// A radio that has missed all that another has heard for this long no longer hears the peripheral best. Linux reports
/// an unchanging packet only every 10 s.
const OVERTAKEN_AFTER: Duration = Duration::from_secs(30);
/// A signal's strength jumps from packet to packet, so a rival must be this much stronger to count as the best.
const TAKEOVER_MARGIN_DB: f32 = 3.0;

/// There is a reception here for each radio that has reported the peripheral.
#[derive(Clone, Debug, Default)]
pub struct Receptions {
    all: Vec<Reception>,
    /// This is the position in `all` of the radio that hears it best.
    best: usize,
}

#[derive(Clone, Debug)]
pub struct Reception {
    pub radio: RadioId,
    /// This is the strength of the last packet.
    pub rssi: Option<i16>,
    /// This is an average of the last few strengths.
    pub smoothed_rssi: Option<f32>,
    /// The peripheral last showed at this time that the radio can reach it. It does so by advertising, or by having a
    /// link, during which it does not advertise. A failure to reach it clears this.
    pub reachable_at: Option<Time>,
    heard: Option<Time>,
    /// Since this time the radio has been down and another has been hearing the peripheral.
    replaced_at: Option<Time>,
}

impl Receptions {
    pub fn get(&self, radio: RadioId) -> Option<&Reception> {
        self.all.iter().find(|reception| reception.radio == radio)
    }

    /// Returns the reception of the radio that hears the peripheral best.
    pub fn best(&self) -> Option<&Reception> {
        self.all.get(self.best)
    }

    /// Returns true if a gap of that radio, at some time after `since`, may have lost a packet of this peripheral.
    pub fn has_relied_on(&self, radio: RadioId, since: Time) -> bool {
        self.get(radio).is_some_and(|reception| reception.replaced_at.is_none_or(|replaced| replaced > since))
    }

    /// Takes in a report. It has no time if the system only remembers the peripheral.
    pub fn hear(&mut self, radio: RadioId, rssi: Option<i16>, at: Option<Time>, now: Time) {
        // Even a peripheral that the system only remembers is worth one attempt to connect.
        let index = self.index_or_insert(radio, Some(now));
        let reception = &mut self.all[index];
        if at.is_some() {
            reception.reachable_at = at;
            reception.heard = at;
            reception.replaced_at = None;
        }
        if let Some(rssi) = rssi {
            let strength = f32::from(rssi);
            reception.rssi = Some(rssi);
            reception.smoothed_rssi = Some(reception.smoothed_rssi.map_or(strength, |old| old.midpoint(strength)));
        }
        if self.all[index].overtakes(&self.all[self.best]) {
            self.best = index;
        }
    }

    /// Notes that another radio is hearing the peripheral while this one is down.
    pub fn replace(&mut self, down: RadioId, now: Time) {
        if let Some(reception) = self.all.iter_mut().find(|reception| reception.radio == down) {
            reception.replaced_at.get_or_insert(now);
        }
    }

    pub fn set_reachable(&mut self, radio: RadioId, at: Option<Time>) {
        let index = self.index_or_insert(radio, at);
        self.all[index].reachable_at = at;
    }

    fn index_or_insert(&mut self, radio: RadioId, reachable_at: Option<Time>) -> usize {
        if let Some(index) = self.all.iter().position(|reception| reception.radio == radio) {
            return index;
        }
        // Most peripherals are heard by one radio.
        self.all.reserve_exact(1);
        self.all.push(Reception {
            radio,
            rssi: None,
            smoothed_rssi: None,
            reachable_at,
            heard: None,
            replaced_at: None,
        });
        self.all.len() - 1
    }
}

impl Reception {
    /// Returns true if this radio, which has just reported the peripheral, hears it better than the best so far.
    fn overtakes(&self, best: &Self) -> bool {
        let Some(heard) = self.heard else { return false };
        let has_fallen_silent = best.heard.is_none_or(|at| at < heard && at.age(heard) >= OVERTAKEN_AFTER);
        let is_stronger = self.smoothed_rssi > best.smoothed_rssi.map(|strength| strength + TAKEOVER_MARGIN_DB);
        best.replaced_at.is_some() || has_fallen_silent || is_stronger
    }
}
