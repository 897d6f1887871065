//! Keeps one radio's scan going, through whatever the adapter does.

use std::{pin::pin, sync::atomic::Ordering, time::Duration};

use tokio::{
    sync::{MutexGuard, mpsc},
    time::{Instant, MissedTickBehavior, interval, sleep, timeout},
};

use super::{REQUEST_TIMEOUT, Station, Status};
use crate::{
    clock::Time,
    radio::{Error, Report, Sighting},
};

/// Opening the adapter and starting its scan may take this long.
const OPEN_TIMEOUT: Duration = Duration::from_secs(10);
/// The delay between attempts to open an adapter starts at this, and doubles after each failure.
const FIRST_RETRY_DELAY: Duration = Duration::from_secs(1);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(30);
/// A silent scan may have died, but there may really be nothing to hear. So each restart that does not help doubles
/// the radio's silence timeout, up to this.
const MAX_SILENCE_TIMEOUT: Duration = Duration::from_secs(120);
/// A sensor has stopped repeating a packet within this.
const BURST_LENGTH: Duration = Duration::from_secs(3);
/// Scans start at least this far apart, so that one which ends as soon as it starts does not spin.
const MIN_RESTART_INTERVAL: Duration = Duration::from_millis(250);
/// The scanner looks at its timers this often. It also repeats the report of a gap that lasts, so that each wait
/// within the gap learns of it.
const TICK: Duration = Duration::from_secs(1);
const ADAPTER_CHECK_INTERVAL: Duration = Duration::from_secs(5);
/// The scanner takes up to this many waiting reports before it looks at anything else. A proxy sends as many at once.
const MAX_BATCH: usize = 16;

type ScanListener<'a> = &'a (dyn Fn(Report) + Sync);

/// The scanner starts one scan after another, and passes on what each reports.
struct Scanner<'a> {
    station: &'a Station,
    listener: ScanListener<'a>,
    /// These are the reports of the latest scan, which may have been stopped.
    reports: mpsc::Receiver<Report>,
    silence_timeout: Duration,
    /// The running scan has reported a packet.
    has_heard: bool,
    /// The scan before this one was stopped because it had gone silent.
    follows_silence: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum StopReason {
    /// Nothing has been heard for a long time.
    Silent,
    /// The controller may be hiding a packet that is waited for.
    Stale,
    /// A link is to be made.
    Paused,
    Failed,
}

impl Station {
    /// Scans until it is dropped. `listener` gets each sighting, stamped with this radio, and each gap.
    pub async fn scan(&self, listener: ScanListener<'_>) {
        let report_gaps = async {
            loop {
                sleep(TICK).await;
                self.report_gap(listener);
            }
        };
        tokio::select! {
            biased;
            () = report_gaps => {}
            () = Scanner::new(self, listener).run() => {}
        }
    }

    /// Waits for the scan to be running, and returns since when it has. A missing adapter is looked for again at once.
    pub async fn ready(&self) -> Result<Instant, Error> {
        let mut status = self.status.subscribe();
        let attempts = async {
            while status.borrow_and_update().since().is_none() {
                self.request_scan();
                _ = status.changed().await;
                // An adapter that is there but busy, as after a restart of the system's service, soon gets over it.
                if !matches!(self.status(), Status::Down(Error::Failed(_))) {
                    return;
                }
                sleep(FIRST_RETRY_DELAY).await;
            }
        };
        _ = timeout(OPEN_TIMEOUT, attempts).await;
        match self.status() {
            Status::Scanning(since) => Ok(since),
            Status::Starting => Err(Error::TimedOut("opening the adapter")),
            Status::Down(error) => Err(error),
        }
    }

    /// Tells the scanner that a caller is waiting. It then tries a missing adapter at once, or restarts a stale scan.
    pub fn request_scan(&self) {
        self.scan_wanted.notify_one();
    }

    /// Restarts the scan often for a while, so that the controller does not hide a packet that repeats the last.
    pub fn expect_repeat(&self) {
        if self.parameters.scan_stale_after.is_some() {
            *self.refresh_until.lock() = Instant::now() + BURST_LENGTH;
        }
    }

    /// Returns the time to give something that `arrived` then, which is earlier if the process had been suspended.
    pub fn heard_at(&self, arrived: Time) -> Time {
        self.gaps.lock().heard_at(arrived)
    }

    /// Returns how much longer the process may still be reading what came while it was suspended.
    pub fn catch_up_time_left(&self) -> Duration {
        self.gaps.lock().catch_up_time_left(Time::now())
    }

    /// Returns true if this radio may have lost advertisements since then.
    pub fn has_gap_since(&self, since: Time) -> bool {
        self.gaps.lock().has_gap_since(since, Time::now())
    }

    /// Stops the scan until the guard is dropped. Returns `None` if the scanner does not give way in time.
    pub(super) async fn pause_scan(&self) -> Option<MutexGuard<'_, ()>> {
        if let Ok(scan_guard) = self.scan_lock.try_lock() {
            return Some(scan_guard);
        }
        self.pause_requested.notify_one();
        timeout(REQUEST_TIMEOUT, self.scan_lock.lock()).await.ok()
    }

    async fn start_scan(&self) -> Result<mpsc::Receiver<Report>, Error> {
        let radio = self.radio.clone();
        self.call(OPEN_TIMEOUT, "opening the adapter", async move { radio.start_scan().await }).await
    }

    async fn stop_scan(&self) {
        let radio = self.radio.clone();
        _ = self.call(REQUEST_TIMEOUT, "stopping the scan", async move { radio.stop_scan().await }).await;
    }

    /// Returns when the adapter has gone, has been switched off or no longer answers.
    async fn adapter_gone(&self) {
        loop {
            sleep(ADAPTER_CHECK_INTERVAL).await;
            if let Err(error) = self.check(REQUEST_TIMEOUT).await {
                // Opening a hung radio again takes long, and meanwhile calls should go through the others.
                self.set_status(Status::Down(error));
                return;
            }
        }
    }

    /// Tells the listener if there is a gap now, or has been one since it was last told.
    fn report_gap(&self, listener: ScanListener<'_>) {
        let has_gap = self.gaps.lock().take_gap(Time::now());
        if has_gap {
            listener(Report::Gap);
        }
    }

    /// Wakes those who wait for the outcome of an attempt even if the status is the same, but logs only a change.
    pub(super) fn set_status(&self, status: Status) {
        let previous = self.status.send_replace(status.clone());
        self.status_updates.send_replace(());
        if previous == status {
            return;
        }
        let label = self.label();
        match status {
            Status::Down(error) if !label.is_optional && !self.closing.is_cancelled() => {
                tracing::warn!("the radio {:?} is down: {}", label.name, error.cause());
            }
            Status::Down(error) => tracing::debug!("{error}"),
            _ if !label.is_optional && previous != Status::Starting => {
                tracing::info!("the radio {:?} is scanning", label.name);
            }
            _ => tracing::debug!("scanning for Bluetooth LE peripherals"),
        }
    }
}

impl<'a> Scanner<'a> {
    fn new(station: &'a Station, listener: ScanListener<'a>) -> Self {
        let (_, no_reports) = mpsc::channel(1);
        Self {
            station,
            listener,
            reports: no_reports,
            silence_timeout: station.parameters.silence_timeout,
            has_heard: false,
            follows_silence: false,
        }
    }

    async fn run(mut self) {
        let station = self.station;
        let mut retry_delay = FIRST_RETRY_DELAY;
        let mut scan_guard = station.scan_lock.lock().await;
        loop {
            match self.listen_during(station.start_scan()).await {
                Ok(reports) => {
                    retry_delay = FIRST_RETRY_DELAY;
                    let began = self.begin_scan(reports);
                    let reason = self.listen().await;
                    self.end_scan(reason);
                    let make_way = async {
                        station.stop_scan().await;
                        drop(scan_guard);
                        sleep(MIN_RESTART_INTERVAL.saturating_sub(began.elapsed())).await;
                        station.scan_lock.lock().await
                    };
                    scan_guard = self.listen_during(make_way).await;
                }
                Err(error) => {
                    station.gaps.lock().note_stop();
                    station.set_status(Status::Down(error));
                    // The system may have started the scan after all, and would refuse the next as "in progress".
                    station.stop_scan().await;
                    drop(scan_guard);
                    _ = timeout(retry_delay, station.scan_wanted.notified()).await;
                    retry_delay = MAX_RETRY_DELAY.min(retry_delay * 2);
                    scan_guard = station.scan_lock.lock().await;
                }
            }
        }
    }

    /// Takes up a scan that has just started, and returns the moment from which it counts as running.
    fn begin_scan(&mut self, reports: mpsc::Receiver<Report>) -> Instant {
        // A proxy reports on the old channel up to the moment at which it gives a new one.
        while let Ok(report) = self.reports.try_recv() {
            self.pass_on(report);
        }
        self.reports = reports;
        self.station.has_ever_scanned.store(true, Ordering::Relaxed);
        self.has_heard = false;
        self.station.gaps.lock().note_resume(Time::now());
        self.station.report_gap(self.listener);
        // What is there at once belongs in the first list of devices, but does not show that the scan works.
        for _ in 0..self.reports.len() {
            if let Ok(report) = self.reports.try_recv() {
                self.pass_on(report);
            }
        }
        let began = Instant::now();
        let up_since = self.station.status().since().unwrap_or(began);
        self.station.set_status(Status::Scanning(up_since));
        began
    }

    /// Passes on the reports of the running scan, and returns when it has to stop.
    async fn listen(&mut self) -> StopReason {
        let station = self.station;
        let stale_after = station.parameters.scan_stale_after;
        let began = Instant::now();
        let mut last_heard = began;
        let mut batch = Vec::new();
        let mut adapter_gone = pin!(station.adapter_gone());
        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            if self.follows_silence && self.has_heard {
                self.follows_silence = false;
                // If a restart ends a silence at once, the scan had died, and packets were lost meanwhile.
                if stale_after.is_some_and(|age| began.elapsed() < age) {
                    self.pass_on(Report::Gap);
                }
            }
            tokio::select! {
                count = self.reports.recv_many(&mut batch, MAX_BATCH) => {
                    if count == 0 {
                        return StopReason::Failed;
                    }
                    if batch.iter().any(|report| matches!(report, Report::Sighting(Sighting { at: Some(_), .. }))) {
                        last_heard = Instant::now();
                        self.has_heard = true;
                    }
                    for report in batch.drain(..) {
                        self.pass_on(report);
                    }
                }
                _ = ticks.tick() => {
                    if last_heard.elapsed() >= self.silence_timeout {
                        return StopReason::Silent;
                    }
                    if began.elapsed() >= TICK && *station.refresh_until.lock() > Instant::now() {
                        return StopReason::Stale;
                    }
                }
                () = station.scan_wanted.notified() => {
                    if stale_after.is_some_and(|age| began.elapsed() >= age) {
                        return StopReason::Stale;
                    }
                }
                () = station.pause_requested.notified() => return StopReason::Paused,
                () = &mut adapter_gone => return StopReason::Failed,
            }
        }
    }

    /// Notes what the end of a scan means for the next one, and for the gaps.
    fn end_scan(&mut self, reason: StopReason) {
        self.follows_silence = reason == StopReason::Silent;
        let usual = self.station.parameters.silence_timeout;
        self.silence_timeout =
            if self.has_heard { usual } else { MAX_SILENCE_TIMEOUT.min(self.silence_timeout * 2).max(usual) };
        match reason {
            StopReason::Silent | StopReason::Stale => self.station.gaps.lock().note_restart(Time::now()),
            StopReason::Paused | StopReason::Failed => self.station.gaps.lock().note_stop(),
        }
        self.station.report_gap(self.listener);
    }

    /// Does `work` between two scans, and meanwhile passes on the reports of the stopped one. That still has a backlog,
    /// and goes on hearing if another program scans. Its last packets may not be reported again.
    async fn listen_during<T>(&mut self, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        loop {
            tokio::select! {
                Some(report) = self.reports.recv() => self.pass_on(report),
                outcome = &mut work => return outcome,
            }
        }
    }

    /// Gives one of the radio's reports to the listener.
    fn pass_on(&self, report: Report) {
        let station = self.station;
        let Report::Sighting(mut sighting) = report else {
            station.gaps.lock().note_gap();
            station.report_gap(self.listener);
            return;
        };
        sighting.radio = station.id;
        if let Some(arrived) = sighting.at {
            let heard = station.heard_at(arrived);
            sighting.at = Some(heard);
            // The packet waited through a suspension, and the listener learns of that first.
            if heard != arrived {
                station.report_gap(self.listener);
            }
        }
        (self.listener)(Report::Sighting(sighting));
    }
}
