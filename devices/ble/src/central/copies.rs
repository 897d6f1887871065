//! Tells a packet from a late copy of one that another radio has already brought. It reads no clock.
//!
//! A proxy does not say when it heard a packet, and a bad network can hold its reports back for many seconds. Taken at
//! face value, such a copy would be a second press, a replayed counter, or an old reading shown as fresh. But each
//! radio reports in order, and knows how late it can be. So we note how far each has come in the peripheral's latest
//! packets, and take for a copy only what can have been sent before the original ended.

use std::{collections::VecDeque, time::Duration};

use crate::{clock::Time, radio::RadioId};

/// Any radio may hold a packet back for this long without knowing it, as a proxy does to fill a batch.
const UNKNOWN_DELAY: Duration = Duration::from_secs(1);
/// A proxy on a good network can vouch for its reports to within a second. One that needs more than this is lagging.
const LAG_THRESHOLD: Duration = Duration::from_millis(1500);
/// No radio is further behind than this, since it is given up first.
const MAX_DELAY: Duration = Duration::from_secs(60);
/// Equal packets with shorter pauses than this are one burst. The decoders tell two presses apart by the same pause.
const BURST_PAUSE: Duration = Duration::from_secs(2);
/// One radio may go on hearing a burst for this much longer than the others. After that its packets count again, or
/// else a sensor that always says the same would seem silent.
const MAX_BURST_TAIL: Duration = Duration::from_secs(10);
const MAX_BURSTS: usize = 32;

/// An arrival says which radio brought a packet, and when that was heard.
#[derive(Clone, Copy)]
pub struct Arrival {
    pub radio: RadioId,
    /// The decoders are given this time.
    pub at: Time,
    /// As far as the radio knows, it was heard between this time and `now`.
    pub not_before: Time,
    pub now: Time,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    Accepted,
    /// It shows that a burst which another radio began has lasted until this time, which is all that is new in it.
    Prolongs(Time),
    /// Another radio has brought it already, so it must not be decoded again.
    Copy,
    /// Only a lagging radio has heard it, and it may be older than what the others have brought since. It cannot be
    /// decoded without the risk of undoing that, so it is lost.
    Overtaken,
}

/// This log has a peripheral's latest bursts of one kind of data, in the order in which they first came.
#[derive(Clone, Debug, Default)]
pub struct BurstLog {
    bursts: VecDeque<Burst>,
    next_number: u64,
    positions: Vec<Position>,
}

/// A burst is a packet with its repeats.
#[derive(Clone, Copy, Debug)]
struct Burst {
    number: u64,
    fingerprint: u64,
    /// This radio was the first to bring it.
    radio: RadioId,
    /// Its first packet came at this time, so the burst before it had ended by then.
    began: Time,
    last_accepted: Time,
}

/// A radio last brought a packet of this burst, at this time.
#[derive(Clone, Copy, Debug)]
struct Position {
    radio: RadioId,
    burst: u64,
    at: Time,
}

impl Arrival {
    /// Returns the earliest time at which the packet can have been sent.
    fn earliest(&self) -> Time {
        self.not_before.earlier_by(UNKNOWN_DELAY)
    }

    fn is_lagging(&self) -> bool {
        self.not_before.age(self.now) > LAG_THRESHOLD
    }
}

impl BurstLog {
    /// Takes in a packet, and says whether to decode it.
    pub fn judge(&mut self, fingerprint: u64, arrival: Arrival) -> Verdict {
        let Some(number) = self.find_burst(fingerprint, arrival) else {
            if self.may_be_overtaken(arrival) {
                return Verdict::Overtaken;
            }
            self.begin_burst(fingerprint, arrival);
            return Verdict::Accepted;
        };
        self.set_position(number, arrival);
        let Some(latest) = self.bursts.back_mut().filter(|latest| latest.fingerprint == fingerprint) else {
            return Verdict::Copy;
        };
        // A repeat keeps the readings fresh. But another radio's counts only from when it can have been sent, since a
        // late one would bridge the pause between two presses.
        let is_own = latest.radio == arrival.radio;
        let at = if is_own { arrival.at } else { arrival.earliest() };
        let is_later = at > latest.last_accepted || (is_own && at == latest.last_accepted);
        if !is_later || latest.last_accepted.age(at) >= BURST_PAUSE {
            return Verdict::Copy;
        }
        latest.last_accepted = at;
        if is_own { Verdict::Accepted } else { Verdict::Prolongs(at) }
    }

    /// Returns the first burst that the packet can belong to: the one that its radio is in, or one that it still owes.
    fn find_burst(&self, fingerprint: u64, arrival: Arrival) -> Option<u64> {
        let position = self.position_of(arrival.radio);
        let earliest = arrival.earliest();
        for (index, burst) in self.bursts.iter().enumerate() {
            let tail = match position {
                Some(position) if position.burst == burst.number && position.at.age(arrival.at) < BURST_PAUSE => {
                    MAX_BURST_TAIL
                }
                Some(position) if position.burst >= burst.number => continue,
                _ => BURST_PAUSE,
            };
            let was_followed = self.bursts.get(index + 1).is_some_and(|next| next.began <= earliest);
            let had_ended = was_followed || burst.last_accepted <= earliest.earlier_by(tail);
            if burst.fingerprint == fingerprint && !had_ended {
                return Some(burst.number);
            }
        }
        None
    }

    /// Returns true if the radio lags, and may have heard the packet before the latest burst. One that keeps up is
    /// believed, or else any two radios that take turns at hearing a sensor would lose half of its packets.
    fn may_be_overtaken(&self, arrival: Arrival) -> bool {
        let Some(latest) = self.bursts.back() else { return false };
        let has_brought_latest =
            self.position_of(arrival.radio).is_some_and(|position| position.burst == latest.number);
        arrival.is_lagging() && !has_brought_latest && arrival.earliest() < latest.began
    }

    fn position_of(&self, radio: RadioId) -> Option<&Position> {
        self.positions.iter().find(|position| position.radio == radio)
    }

    fn begin_burst(&mut self, fingerprint: u64, arrival: Arrival) {
        while let Some(oldest) = self.bursts.front()
            && (self.bursts.len() == MAX_BURSTS || oldest.last_accepted.age(arrival.at) >= MAX_DELAY)
        {
            self.bursts.pop_front();
        }
        let number = self.next_number;
        self.next_number += 1;
        self.bursts.push_back(Burst {
            number,
            fingerprint,
            radio: arrival.radio,
            began: arrival.now,
            last_accepted: arrival.at,
        });
        self.set_position(number, arrival);
    }

    fn set_position(&mut self, burst: u64, arrival: Arrival) {
        let position = Position { radio: arrival.radio, burst, at: arrival.at };
        match self.positions.iter_mut().find(|known| known.radio == arrival.radio) {
            Some(known) => *known = position,
            None => self.positions.push(position),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Verdict::*, *};

    /// Returns the arrival of a packet from a radio that may be `lag` milliseconds late.
    fn arrival(radio: u16, millis: i64, lag: i64) -> Arrival {
        let now = Time::from(millis);
        Arrival { radio: RadioId(radio), at: now, not_before: Time::from(millis - lag), now }
    }

    /// Judges packets, each of which is given with its radio, its time and its lag.
    fn judge<const N: usize>(packets: [(u64, u16, i64, i64); N]) -> [Verdict; N] {
        let mut log = BurstLog::default();
        packets.map(|(packet, radio, millis, lag)| log.judge(packet, arrival(radio, millis, lag)))
    }

    #[test]
    fn nothing_is_withheld_from_a_peripheral_that_only_one_radio_hears() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut log = BurstLog::default();
        let mut millis = 0;
        for _ in 0..10_000 {
            millis += random.i64(0..4000);
            assert_eq!(log.judge(random.u64(0..3), arrival(0, millis, random.i64(0..10_000))), Accepted);
        }
        assert!(log.bursts.len() <= MAX_BURSTS);
    }

    #[test]
    fn a_radio_that_lags_by_any_time_within_the_limit_never_brings_back_an_earlier_packet() {
        for seed in 0..400 {
            let mut random = fastrand::Rng::with_seed(seed);
            let lag = random.i64(1..15_000);
            // If the lag is known, it does no harm either that the prompt radio misses packets.
            let misses_packets = lag > 1500 && seed % 2 == 0;
            let mut reports = Vec::new();
            let mut millis = 0;
            for number in 0..50 {
                // Few values, so that the same bytes come again as news.
                let packet = if misses_packets { number } else { random.u64(0..3) };
                millis += random.i64(600..5000);
                reports.push((millis + lag, 1, packet));
                if !misses_packets || random.bool() {
                    reports.push((millis, 0, packet));
                }
            }
            reports.sort_unstable();
            let mut log = BurstLog::default();
            let mut current = None;
            for (millis, radio, packet) in reports {
                let verdict = log.judge(packet, arrival(radio, millis, lag * i64::from(radio)));
                assert!(radio == 1 || verdict == Accepted, "seed {seed}");
                if matches!(verdict, Accepted | Prolongs(_)) {
                    let is_in_order = if misses_packets { Some(packet) >= current } else { Some(packet) == current };
                    assert!(is_in_order || (radio == 0 && !misses_packets), "seed {seed}");
                    current = Some(packet);
                }
            }
        }
    }

    #[test]
    fn what_a_radio_that_keeps_up_alone_has_heard_is_news_even_if_its_bytes_are_not() {
        let [closed, open] = [0, 1];
        assert_eq!(judge([(closed, 0, 0, 1000), (open, 0, 3000, 1000), (closed, 1, 6000, 1000)]), [Accepted; 3]);
        assert_eq!(judge([(open, 0, 0, 1000), (open, 1, 4000, 1000)]), [Accepted; 2]);
    }

    #[test]
    fn a_copy_prolongs_a_burst_only_as_far_as_it_is_sure_to_have_lasted() {
        let packets = [(1, 0, 0, 0), (1, 1, 1500, 1500), (1, 1, 2500, 500)];
        assert_eq!(judge(packets), [Accepted, Copy, Prolongs(Time::from(1000))]);
    }

    #[test]
    fn a_state_that_was_taken_for_a_copy_counts_once_its_repeats_show_that_it_is_none() {
        let packets = [(0, 0, 0, 0), (1, 0, 500, 0), (0, 1, 1000, 0), (0, 1, 1500, 0)];
        assert_eq!(judge(packets), [Accepted, Accepted, Copy, Accepted]);
    }

    #[test]
    fn what_a_lagging_radio_alone_has_heard_does_not_undo_a_later_packet() {
        let packets = [(3, 0, 1000, 0), (2, 1, 3000, 3000), (3, 1, 4000, 3000), (4, 1, 4500, 3000)];
        assert_eq!(judge(packets), [Accepted, Overtaken, Copy, Accepted]);
    }

    #[test]
    fn a_backlog_that_is_dated_at_the_start_of_a_long_stall_is_still_made_of_copies() {
        let mut log = BurstLog::default();
        for (packet, millis) in [(1, 5000), (2, 12_000), (3, 20_000)] {
            assert_eq!(log.judge(packet, arrival(0, millis, 0)), Accepted);
        }
        let backdated = Arrival { at: Time::from(0), ..arrival(1, 22_000, 22_000) };
        assert_eq!([1, 2, 3].map(|packet| log.judge(packet, backdated)), [Copy; 3]);
    }
}
