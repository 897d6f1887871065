//! Keeps one scan going, through whatever the adapter does.

use std::time::Duration;

use tokio::{
    sync::{MutexGuard, mpsc, watch},
    time::{Instant, sleep, timeout},
};

use super::{Central, REQUEST, SEARCH};
use crate::{
    clock::Time,
    radio::{Error, Report},
};

/// Most peripherals advertise within this.
const NAMESAKES: Duration = Duration::from_millis(1200);
/// The first and the longest pause between attempts to open an adapter.
const RETRY: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(30)];
/// The first and the longest silence after which the scan is restarted. A scan can die without a word, but the air
/// may really be empty, so each fruitless restart doubles the wait. Linux reports an unchanging packet every 10 s.
const SILENCE: [Duration; 2] = [Duration::from_secs(15), Duration::from_secs(120)];
/// While someone waits for a peripheral, a scan this old is restarted. A controller reports an advertisement that does
/// not change only once in each scan.
const STALE: Duration = Duration::from_secs(3);
/// A sensor has stopped repeating a packet within this.
const BURST: Duration = Duration::from_secs(3);
const BRIEFEST: Duration = Duration::from_millis(250);
/// A gap is reported this often while it lasts, so that each wait within it learns of it.
const TICK: Duration = Duration::from_secs(1);
const ADAPTER_CHECK_EVERY: Duration = Duration::from_secs(5);
/// Waiters look no more often than this, however busy the air is.
const LOOK_EVERY: Duration = Duration::from_millis(10);

#[derive(Clone, Debug, PartialEq)]
pub enum Status {
    Starting,
    /// Since the adapter came up; restarts of the scan do not count.
    Scanning(Instant),
    Down(Error),
}

/// Why a scan is stopped.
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

type Listener<'a> = &'a (dyn Fn(Report) + Sync);

impl Status {
    pub fn since(&self) -> Option<Instant> {
        match self {
            Self::Scanning(since) => Some(*since),
            _ => None,
        }
    }
}

impl Central {
    /// Scans until [`Central::close`]. `listener` gets each packet, put together from its parts, and each gap.
    pub async fn scan(&self, listener: impl Fn(Report) + Sync) {
        let report_gaps = async {
            loop {
                sleep(TICK).await;
                self.report_gap(&listener);
            }
        };
        tokio::select! {
            biased;
            () = self.closing.cancelled() => {}
            () = report_gaps => {}
            () = self.keep_scanning(&listener) => {}
        }
    }

    /// Returns the time to give a notification that has just arrived.
    pub fn heard_at(&self) -> Time {
        self.hearing.lock().heard_at(Time::now())
    }

    /// Notes that a packet has come whose very bytes may come again as news, which many controllers would hide.
    pub fn expect_repeat(&self) {
        *self.refresh_until.lock() = Instant::now() + BURST;
    }

    pub fn note_newcomer(&self) {
        *self.last_newcomer.lock() = Instant::now();
    }

    /// Returns true if advertisements may have been lost since then.
    pub fn has_gap_since(&self, since: Time) -> bool {
        self.hearing.lock().has_gap_since(since, Time::now())
    }

    pub fn status(&self) -> watch::Receiver<Status> {
        self.status.subscribe()
    }

    /// Waits for a scan to be running, and says since when. A missing adapter is looked for again at once.
    pub async fn ready(&self) -> Result<Instant, Error> {
        let mut status = self.status();
        let attempts = async {
            while status.borrow_and_update().since().is_none() {
                self.wanted.notify_one();
                _ = status.changed().await;
                match self.fault() {
                    // An adapter that is there but busy, as after a restart of bluetoothd, soon gets over it.
                    Some(Error::Failed(_)) => sleep(RETRY[0]).await,
                    _ => return,
                }
            }
        };
        _ = timeout(SEARCH, attempts).await;
        match &*status.borrow() {
            Status::Scanning(since) => Ok(*since),
            Status::Starting => Err(Error::TimedOut("opening the adapter")),
            Status::Down(error) => Err(error.clone()),
        }
    }

    /// Listens only until `found` gives something, and for `limit` at most.
    pub async fn listen_until<T>(&self, limit: Duration, mut found: impl FnMut() -> Option<T>) -> Result<T, Error> {
        let mut heard = self.heard.subscribe();
        if let Some(thing) = found() {
            return Ok(thing);
        }
        self.ready().await?;
        let search = async {
            loop {
                self.wanted.notify_one();
                _ = timeout(RETRY[0], heard.changed()).await;
                if let Some(thing) = found() {
                    return Ok(thing);
                }
                if self.fault().is_some() {
                    self.ready().await?;
                }
                sleep(LOOK_EVERY).await;
            }
        };
        timeout(limit, search).await.unwrap_or(Err(Error::NotHeard))
    }

    /// Waits until the scan has run for long enough to take a name for unique, or for `at_most`.
    pub async fn namesakes_heard(&self, at_most: Duration) {
        if let Ok(since) = self.ready().await {
            // Early in a scan, a namesake may be as slow to be heard as the device that has just come.
            let newcomer = *self.last_newcomer.lock();
            let from = if since.elapsed() < SEARCH { since.max(newcomer) } else { since };
            tokio::time::sleep_until(from + NAMESAKES.min(at_most)).await;
        }
    }

    /// Why there is no adapter, if there is none.
    pub fn fault(&self) -> Option<Error> {
        match &*self.status.borrow() {
            Status::Down(error) => Some(error.clone()),
            _ => None,
        }
    }

    /// Stops the scan until the guard is dropped. Some adapters cannot connect while they scan; and Linux waits for the
    /// peripheral's next advertisement, which a running scan has already reported and now hides for up to 10 s.
    pub(super) async fn hush(&self) -> Option<MutexGuard<'_, ()>> {
        if let Ok(air) = self.air.try_lock() {
            return Some(air);
        }
        self.hushed.notify_one();
        timeout(REQUEST, self.air.lock()).await.ok()
    }

    async fn keep_scanning(&self, listener: Listener<'_>) {
        let mut retry = RETRY[0];
        let mut silence = SILENCE[0];
        let mut was_silent = false;
        let mut air = self.air.lock().await;
        let (_, mut reports) = mpsc::channel(1);
        loop {
            let radio = self.radio.clone();
            let starting = self.bounded(SEARCH, "opening the adapter", async move { radio.start_scan().await });
            reports = match self.listening_meanwhile(starting, &mut reports, listener).await {
                Ok(reports) => reports,
                Err(error) => {
                    self.hearing.lock().stop();
                    self.set_status(Status::Down(error));
                    // The system may have started it after all, and would refuse the next as "in progress".
                    self.stop_scan().await;
                    drop(air);
                    _ = timeout(retry, self.wanted.notified()).await;
                    retry = RETRY[1].min(retry * 2);
                    air = self.air.lock().await;
                    continue;
                }
            };
            retry = RETRY[0];
            self.hearing.lock().resume(Time::now());
            self.report_gap(listener);
            // What is there at once belongs in the first list of devices, but does not show that the scan works.
            for _ in 0..reports.len() {
                if let Ok(report) = reports.try_recv() {
                    self.hear(report, listener);
                }
            }
            let began = Instant::now();
            let since = self.status.borrow().since();
            self.set_status(Status::Scanning(since.unwrap_or(began)));

            let mut has_heard = false;
            let ending = self.listen(&mut reports, silence, was_silent, &mut has_heard, listener).await;
            was_silent = ending == StopReason::Silent;
            silence = if has_heard { SILENCE[0] } else { SILENCE[1].min(silence * 2) };
            match ending {
                StopReason::Silent | StopReason::Stale => self.hearing.lock().restart(Time::now()),
                StopReason::Paused | StopReason::Failed => self.hearing.lock().stop(),
            }
            self.report_gap(listener);
            let make_way = async {
                self.stop_scan().await;
                drop(air);
                // A scan that ends as soon as it starts must not spin.
                sleep(BRIEFEST.saturating_sub(began.elapsed())).await;
                self.air.lock().await
            };
            air = self.listening_meanwhile(make_way, &mut reports, listener).await;
        }
    }

    /// Returns when the scan has to stop. `was_silent` says that the one before it heard nothing in the end.
    async fn listen(
        &self,
        reports: &mut mpsc::Receiver<Report>,
        silence: Duration,
        mut was_silent: bool,
        has_heard: &mut bool,
        listener: Listener<'_>,
    ) -> StopReason {
        let began = Instant::now();
        let mut last_heard = began;
        let mut gone = std::pin::pin!(self.adapter_gone());
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            // If a restart ends a silence at once, it was the scan that had died, and not the air.
            if was_silent && *has_heard {
                was_silent = false;
                if began.elapsed() < STALE {
                    self.hear(Report::Gap, listener);
                }
            }
            tokio::select! {
                report = reports.recv() => {
                    let Some(report) = report else { return StopReason::Failed };
                    if self.hear(report, listener) {
                        last_heard = Instant::now();
                        *has_heard = true;
                    }
                }
                _ = ticks.tick() => {
                    if last_heard.elapsed() >= silence {
                        return StopReason::Silent;
                    }
                    if began.elapsed() >= TICK && *self.refresh_until.lock() > Instant::now() {
                        return StopReason::Stale;
                    }
                }
                () = self.wanted.notified() => if began.elapsed() >= STALE { return StopReason::Stale },
                () = self.hushed.notified() => return StopReason::Paused,
                () = &mut gone => return StopReason::Failed,
            }
        }
    }

    /// A stopped scan still has a backlog, and goes on hearing if another program scans. Its last packets
    /// may not be reported again, so it is listened to until the next scan runs.
    async fn listening_meanwhile<T>(
        &self,
        work: impl Future<Output = T>,
        reports: &mut mpsc::Receiver<Report>,
        listener: Listener<'_>,
    ) -> T {
        let mut work = std::pin::pin!(work);
        loop {
            tokio::select! {
                Some(report) = reports.recv() => {
                    self.hear(report, listener);
                }
                done = &mut work => return done,
            }
        }
    }

    /// Returns true if the report is of a packet.
    fn hear(&self, report: Report, listener: Listener<'_>) -> bool {
        let Report::Sighting(mut sighting) = report else {
            self.hearing.lock().note_gap();
            self.report_gap(listener);
            return false;
        };
        let arrived = sighting.at;
        sighting.at = arrived.map(|at| self.hearing.lock().heard_at(at));
        if sighting.at != arrived {
            self.report_gap(listener);
        }
        let packet = self.nearby.lock().hear(sighting, Time::now());
        listener(Report::Sighting(packet));
        self.heard.send_replace(());
        arrived.is_some()
    }

    fn report_gap(&self, listener: Listener<'_>) {
        let has_gap = self.hearing.lock().take_gap(Time::now());
        if has_gap {
            listener(Report::Gap);
        }
    }

    async fn adapter_gone(&self) {
        loop {
            sleep(ADAPTER_CHECK_EVERY).await;
            let radio = self.radio.clone();
            if self.bounded(REQUEST, "checking the adapter", async move { radio.check().await }).await.is_err() {
                return;
            }
        }
    }

    async fn stop_scan(&self) {
        let radio = self.radio.clone();
        _ = self.bounded(REQUEST, "stopping the scan", async move { radio.stop_scan().await }).await;
    }

    /// Wakes those who wait for an attempt's outcome, but logs only a change.
    fn set_status(&self, status: Status) {
        if self.status.send_replace(status.clone()) != status {
            match status {
                Status::Down(error) => tracing::debug!("{error}"),
                _ => tracing::debug!("scanning for Bluetooth LE peripherals"),
            }
        }
    }
}
