//! The limits and delays in which one kind of radio differs from another.

use std::time::Duration;

/// A radio tells its station with these how to drive it.
#[derive(Clone, Copy, Debug)]
pub struct RadioParameters {
    /// The radio can hold this many links at once.
    pub link_slots: usize,
    /// A peripheral that is in range accepts a link within this.
    pub accept_timeout: Duration,
    /// Connecting and reading the GATT table take no longer than this together.
    pub connect_timeout: Duration,
    /// The scan is paused for no longer than this while a link is made.
    pub max_scan_pause: Duration,
    /// A scan of this age may be hiding a packet, so it is restarted for a caller who waits for one. A radio that hides
    /// no repeats has no such age.
    pub scan_stale_after: Option<Duration>,
    /// A scan that has reported nothing for this long may have died, so it is restarted.
    pub silence_timeout: Duration,
    /// At exit, a request to disconnect is waited for no longer than this.
    pub exit_timeout: Duration,
    /// The radio loses nothing if its thread pauses for a moment between any two reports or replies.
    pub can_be_paced: bool,
}

impl RadioParameters {
    /// These suit an adapter in this machine. Where systems differ, each figure is the one that BlueZ needs.
    pub const LOCAL_ADAPTER: Self = Self {
        // Cheap controllers manage no more.
        link_slots: 5,
        // Another program's scan can hide the peripheral for 10 s.
        accept_timeout: Duration::from_secs(12),
        // A slow sensor takes over 10 s to give its table.
        connect_timeout: Duration::from_secs(20),
        // Some adapters cannot connect while they scan. And Linux waits for the peripheral's next advertisement, which
        // a running scan has already reported and now hides for up to 10 s. The pause is short, so that a peripheral
        // which does not answer keeps us from hearing no other.
        max_scan_pause: Duration::from_secs(3),
        // A controller reports an advertisement that does not change only once in each scan.
        scan_stale_after: Some(Duration::from_secs(3)),
        // Linux reports an unchanging packet every 10 s.
        silence_timeout: Duration::from_secs(15),
        // The request has only to reach the system. BlueZ takes 2 s to answer it.
        exit_timeout: Duration::from_millis(50),
        // btleplug drops events in silence once 16 are waiting. BlueZ takes ten requests in a row to restart its scan.
        can_be_paced: false,
    };
}
