//! A workflow on a recording.

use std::time::Duration;

use async_trait::async_trait;
use bmahs_device::Progress;
use bmahs_protocol::{Fields, fields};
use tokio::time::sleep;

use super::{Named, Subject, Test, Workflow, run, run::Outcome};
use crate::{
    blea,
    evidence::{Answer, Query, Recording, Shown},
    meaning,
    payload::Write,
    problem::Problem,
};

struct Replayed<'a> {
    recording: &'a Recording,
    timeout: Duration,
}

impl Workflow {
    /// Its writes are refused.
    pub async fn replay<'a>(&self, recording: &'a Recording) -> Result<Answer<'a>, Problem> {
        recording.select(&self.device)?;
        run(self, &mut Replayed { recording, timeout: self.timeout }, "replay-session-1", &Progress::default()).await
    }
}

impl<'a> Replayed<'a> {
    async fn await_due(&self, shown: Option<&Shown<'_>>) {
        if let Some(due) = shown.and_then(|shown| self.recording.due(shown.note)) {
            sleep(due).await;
        }
    }
}

#[async_trait]
impl<'a> Subject<'a> for Replayed<'a> {
    fn device(&self) -> Fields {
        blea::device(&self.recording.capture.device.advertiser())
    }

    fn is_live(&self) -> bool {
        false
    }

    fn may_write(&self, _: &str) -> Result<(), Problem> {
        Err(Recording::read_only())
    }

    async fn connect(&mut self) -> Result<(), Problem> {
        Ok(())
    }

    async fn disconnect(&mut self) -> Result<(), Problem> {
        Ok(())
    }

    async fn sleep(&mut self, time: Duration) {
        if let Some(time) = self.recording.scaled(time) {
            sleep(time).await;
        }
    }

    async fn inspect(&mut self) -> Outcome<'a> {
        self.recording.answer(&Query::Inspect, self.timeout)
    }

    async fn read(&mut self, from: &Named) -> Outcome<'a> {
        self.recording.answer(&Query::Read(from.text.clone()), self.timeout)
    }

    async fn subscribe(&mut self, to: &Named, duration: Duration) -> Outcome<'a> {
        let answer = self.recording.answer(&Query::Subscribe(to.text.clone(), duration), self.timeout)?;
        self.await_due(answer.notifications.iter().flatten().last()).await;
        Ok(answer)
    }

    async fn write(&mut self, _: &Write, _: Option<(&Named, Duration)>) -> Outcome<'a> {
        Err(Recording::read_only())
    }

    async fn notification(&mut self, of: &Named, limit: Duration, test: Test<'_>) -> Result<Option<Fields>, Problem> {
        let answer = self.recording.answer(&Query::Subscribe(of.text.clone(), limit), self.timeout)?;
        let notes = answer.notifications.unwrap_or_default();
        let passes = |shown: &&Shown| test(&as_fields(shown).into());
        let found = notes.iter().find(passes).or(notes.last());
        self.await_due(found).await;
        Ok(found.map(as_fields))
    }

    async fn advertisement(&mut self, _: Duration) -> Result<Option<Fields>, Problem> {
        let decoded = meaning::of_advertisement(&self.recording.capture.device.advertisement());
        let mut heard = fields! { "device": self.device() };
        blea::put_decoded(&mut heard, decoded.as_ref());
        Ok(Some(heard))
    }
}

fn as_fields(shown: &Shown) -> Fields {
    serde_json::json!(shown).as_object().cloned().unwrap_or_default()
}
