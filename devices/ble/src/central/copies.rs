//! Tells a packet from a late copy of one that another radio has already brought. It reads no clock.
//!
//! A proxy does not say when it heard a packet, and a bad network can hold its reports back for many seconds. Taken at
//! face value, such a copy would be a second press, a replayed counter, or an old reading shown as fresh. But each
//! radio reports in order, so it is enough to know how far each has come in the peripheral's latest packets.

use std::{collections::VecDeque, time::Duration};

use crate::{clock::Time, radio::RadioId};

/// A radio that reports all the time is taken to be no further behind the others than this.
const USUAL_MAX_DELAY: Duration = Duration::from_secs(10);
/// A radio that has been silent may be further behind, up to this.
const MAX_DELAY: Duration = Duration::from_secs(60);
/// A radio that reports nothing for this long may be held up, and it takes no longer to hand over its backlog.
const STALL_THRESHOLD: Duration = Duration::from_secs(1);
/// Equal packets with shorter pauses than this are one burst. The decoders tell two presses apart by the same pause.
const BURST_PAUSE: Duration = Duration::from_secs(2);
const MAX_BURSTS: usize = 32;

/// This works out how late the reports of one radio can be.
#[derive(Clone, Copy, Debug, Default)]
pub struct DelayEstimate {
    last_report: Option<Time>,
    /// The radio's last silence ended at this time, and had this length.
    silence: Option<(Time, Duration)>,
}

/// An arrival says which radio brought a packet, when, and how long before that it may have been sent.
#[derive(Clone, Copy)]
pub struct Arrival {
    pub radio: RadioId,
    pub at: Time,
    pub max_delay: Duration,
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
    last_accepted: Time,
}

/// A radio last brought a packet of this burst, at this time.
#[derive(Clone, Copy, Debug)]
struct Position {
    radio: RadioId,
    burst: u64,
    at: Time,
}

impl DelayEstimate {
    /// Notes a report that came `at`, and returns how late it can be.
    pub fn note_report(&mut self, at: Time) -> Duration {
        // Nothing is known of a radio before its first report, and it has no backlog.
        let silent_for = self.last_report.map_or(Duration::ZERO, |last| last.age(at));
        self.last_report = Some(at);
        if silent_for > STALL_THRESHOLD {
            self.silence = Some((at, silent_for));
        }
        match self.silence {
            Some((ended, length)) if ended.age(at) < STALL_THRESHOLD => MAX_DELAY.min(USUAL_MAX_DELAY + length),
            _ => USUAL_MAX_DELAY,
        }
    }
}

impl BurstLog {
    /// Takes in a packet. Returns false if it is a late copy, which must not be decoded.
    pub fn accept(&mut self, fingerprint: u64, arrival: Arrival) -> bool {
        let Some(number) = self.find_burst(fingerprint, arrival) else {
            self.begin_burst(fingerprint, arrival);
            return true;
        };
        self.set_position(number, arrival);
        // A copy that comes while the burst lasts is just one more repeat, which keeps the readings fresh.
        match self.bursts.back_mut() {
            Some(latest) if latest.fingerprint == fingerprint && latest.last_accepted.age(arrival.at) < BURST_PAUSE => {
                latest.last_accepted = arrival.at;
                true
            }
            _ => false,
        }
    }

    /// Returns the first burst that the packet can belong to: the one that its radio is in, or one that it still owes.
    fn find_burst(&self, fingerprint: u64, arrival: Arrival) -> Option<u64> {
        let first_possible = match self.positions.iter().find(|position| position.radio == arrival.radio) {
            Some(position) if position.at.age(arrival.at) < BURST_PAUSE => position.burst,
            Some(position) => position.burst + 1,
            None => 0,
        };
        let burst = self.bursts.iter().find(|burst| {
            burst.number >= first_possible
                && burst.fingerprint == fingerprint
                && burst.last_accepted.age(arrival.at) < arrival.max_delay
        })?;
        Some(burst.number)
    }

    fn begin_burst(&mut self, fingerprint: u64, arrival: Arrival) {
        while let Some(oldest) = self.bursts.front()
            && (self.bursts.len() == MAX_BURSTS || oldest.last_accepted.age(arrival.at) >= MAX_DELAY)
        {
            self.bursts.pop_front();
        }
        let number = self.next_number;
        self.next_number += 1;
        self.bursts.push_back(Burst { number, fingerprint, last_accepted: arrival.at });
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
    use super::*;

    fn arrival(radio: u16, millis: i64) -> Arrival {
        Arrival { radio: RadioId(radio), at: Time::from(millis), max_delay: USUAL_MAX_DELAY }
    }

    #[test]
    fn nothing_is_withheld_from_a_peripheral_that_only_one_radio_hears() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut log = BurstLog::default();
        let mut millis = 0;
        for _ in 0..10_000 {
            millis += random.i64(0..4000);
            assert!(log.accept(random.u64(0..3), arrival(0, millis)));
        }
        assert!(log.bursts.len() <= MAX_BURSTS);
    }

    #[test]
    fn a_radio_that_lags_by_any_time_within_the_limit_never_brings_back_an_earlier_packet() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let lag = random.i64(1..9000);
            let mut reports = Vec::new();
            let mut millis = 0;
            for _ in 0..50 {
                // Few values, so that the same bytes come again as news.
                let packet = random.u64(0..3);
                millis += random.i64(500..5000);
                reports.extend([(millis, 0, packet), (millis + lag, 1, packet)]);
            }
            reports.sort_unstable();
            let mut log = BurstLog::default();
            let mut current = None;
            for (millis, radio, packet) in reports {
                let is_accepted = log.accept(packet, arrival(radio, millis));
                if radio == 0 {
                    current = Some(packet);
                    assert!(is_accepted, "seed {seed}");
                } else if is_accepted {
                    assert_eq!(Some(packet), current, "seed {seed}");
                }
            }
        }
    }

    #[test]
    fn a_silence_allows_for_a_longer_delay_only_while_the_backlog_comes() {
        let mut estimate = DelayEstimate::default();
        let mut seconds_late = |millis| estimate.note_report(Time::from(millis)).as_secs();
        assert_eq!([0, 500, 30_500, 31_000, 31_600, 900_000].map(&mut seconds_late), [10, 10, 40, 40, 10, 60]);
    }
}
