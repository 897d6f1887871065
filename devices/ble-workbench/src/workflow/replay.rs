//! A workflow on a recording.

use std::time::Duration;

use async_trait::async_trait;
use bmahs_device::Progress;
use tokio::time::sleep;

use super::{Backend, Condition, NamedSelector, Workflow, run};
use crate::{
    decode,
    evidence::Recording,
    payload::Write,
    problem::Problem,
    results::{Advertiser, Output, ReplayedNotification, WorkflowRun},
};

struct ReplayBackend<'a> {
    recording: &'a Recording,
    timeout: Duration,
}

impl Workflow {
    /// Runs the workflow on a recording, which refuses its writes.
    pub async fn replay<'a>(&self, recording: &'a Recording) -> Result<WorkflowRun<'a>, Problem> {
        recording.check_selector(&self.device)?;
        let mut backend = ReplayBackend { recording, timeout: self.timeout };
        run(self, &mut backend, "replay-session-1", &Progress::default()).await
    }
}

impl ReplayBackend<'_> {
    async fn sleep_until_due(&self, notification: Option<&ReplayedNotification<'_>>) {
        if let Some(notification) = notification
            && let Some(due) = self.recording.due(notification.recorded)
        {
            sleep(due).await;
        }
    }
}

#[async_trait]
impl<'a> Backend<'a> for ReplayBackend<'a> {
    fn device(&self) -> Advertiser {
        self.recording.capture.device.advertiser()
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

    async fn inspect(&mut self) -> Result<Output<'a>, Problem> {
        Ok(Output::Inspection(self.recording.replay_inspect(self.timeout)?))
    }

    async fn read(&mut self, from: &NamedSelector) -> Result<Output<'a>, Problem> {
        Ok(Output::Read(self.recording.replay_read(&from.text, self.timeout)?))
    }

    async fn subscribe(&mut self, to: &NamedSelector, duration: Duration) -> Result<Output<'a>, Problem> {
        let (start, notifications) = self.recording.replay_subscribe(&to.text, duration, self.timeout)?;
        self.sleep_until_due(notifications.last()).await;
        Ok(Output::ReplayedSubscription(start, notifications))
    }

    async fn write(&mut self, _: &Write) -> Result<Output<'a>, Problem> {
        Err(Recording::read_only())
    }

    async fn exchange(&mut self, _: &Write, _: &NamedSelector, _: Duration) -> Result<Output<'a>, Problem> {
        Err(Recording::read_only())
    }

    async fn notification(
        &mut self,
        of: &NamedSelector,
        limit: Duration,
        condition: Condition<'_>,
    ) -> Result<Option<Output<'a>>, Problem> {
        let (_, notifications) = self.recording.replay_subscribe(&of.text, limit, self.timeout)?;
        let passing = notifications.iter().find(|replayed| condition(&Output::ReplayedNotification(**replayed)));
        let found = passing.or(notifications.last());
        self.sleep_until_due(found).await;
        Ok(found.copied().map(Output::ReplayedNotification))
    }

    async fn advertisement(&mut self, _: Duration) -> Result<Option<Output<'a>>, Problem> {
        let decoded = decode::advertisement(&self.recording.capture.device.advertisement());
        Ok(Some(Output::Advertisement(self.device(), decoded)))
    }
}
