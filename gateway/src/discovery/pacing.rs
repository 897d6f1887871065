//! Waking for a datagram costs more than reading it, so a steady stream of them is read in batches.

use std::time::Duration;

use tokio::time::Instant;

use super::ANSWERS_IN;

/// Datagrams make a stream when they are closer together than this, for [`STREAM_READS`] reads in a row.
const STREAM_GAP: Duration = Duration::from_millis(4);
const STREAM_READS: u32 = 16;
/// A pause lasts until about this many datagrams wait. The receive buffer that Linux grants us by default, 416 KiB,
/// holds over twice as many.
const BATCH: u32 = 64;
/// The specification has a device wait at least this long before it answers a query. A pause that began before the
/// query is over by then.
const MAX_PAUSE: Duration = Duration::from_millis(20);

/// This decides how long datagrams may queue up between two reads.
pub(super) struct Pacing {
    last_read: Instant,
    /// This many of the latest reads were of a stream.
    stream_reads: u32,
}

impl Pacing {
    pub fn new(now: Instant) -> Self {
        Self { last_read: now, stream_reads: 0 }
    }

    /// Notes that all waiting datagrams have been read, `count` of them, and returns how long to pause before the next.
    pub fn pause_after(&mut self, count: u32, last_query: Instant, now: Instant) -> Option<Duration> {
        let gap = (now - self.last_read) / count.max(1);
        self.last_read = now;
        self.stream_reads = if gap < STREAM_GAP { self.stream_reads.saturating_add(1) } else { 0 };
        // Someone waits for the answers to a query, and a large house sends them all at once.
        let expects_answers = now < last_query + ANSWERS_IN;
        if self.stream_reads < STREAM_READS || expects_answers {
            return None;
        }
        Some(MAX_PAUSE.min(gap * BATCH))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Reads a second's datagrams, which come `gap` apart from a query on. Returns the time and the count of each read.
    fn reads_of_stream(gap: Duration) -> Vec<(Duration, u32)> {
        let queried = Instant::now();
        let mut pacing = Pacing::new(queried);
        let mut reads = Vec::new();
        let mut elapsed = Duration::ZERO;
        let mut count = 1;
        while elapsed < Duration::from_secs(1) {
            elapsed += gap * count;
            reads.push((elapsed, count));
            let pause = pacing.pause_after(count, queried, queried + elapsed).unwrap_or_default();
            count = (pause.as_micros() / gap.as_micros()).max(1) as u32;
        }
        reads
    }

    #[test]
    fn a_quiet_house_is_heard_at_once() {
        assert!(reads_of_stream(Duration::from_millis(5)).iter().all(|(_, count)| *count == 1));
    }

    #[test]
    fn a_batch_is_bounded_both_in_time_and_in_size() {
        for (gap_micros, batch) in [(2000, 10), (500, 40), (300, 64), (20, 64)] {
            let reads = reads_of_stream(Duration::from_micros(gap_micros));
            assert_eq!(reads.iter().map(|(_, count)| *count).max(), Some(batch), "{gap_micros} µs apart");
        }
    }

    #[test]
    fn the_answers_to_a_query_are_heard_at_once() {
        let reads = reads_of_stream(Duration::from_micros(100));
        let (first_batch_at, _) = reads.iter().find(|(_, count)| *count > 1).unwrap();
        assert!(*first_batch_at > ANSWERS_IN);
    }

    #[test]
    fn a_burst_shortens_the_pause_and_silence_ends_the_stream() {
        let queried = Instant::now();
        let mut now = queried + ANSWERS_IN;
        let mut pacing = Pacing::new(now);
        let mut read = |count, after_millis| {
            now += Duration::from_millis(after_millis);
            pacing.pause_after(count, queried, now)
        };
        for _ in 0..STREAM_READS {
            read(1, 1);
        }
        assert_eq!(read(20, 20), Some(MAX_PAUSE));
        assert_eq!(read(4 * BATCH, 20), Some(MAX_PAUSE / 4));
        assert_eq!(read(1, 500), None);
        assert_eq!(read(1, 1), None);
    }
}
