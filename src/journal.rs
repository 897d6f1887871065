//! What has happened lately, for anyone who follows along with a cursor.

use std::collections::VecDeque;

use bmahs_protocol::{DeviceId, Fields};

const KEPT: usize = 16_384;

#[derive(Default)]
pub struct Journal {
    records: VecDeque<Record>,
    /// How many records there have ever been.
    end: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    pub event: Happening,
    pub device: DeviceId,
    pub fields: Fields,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Happening {
    /// Its first hello was read.
    Arrived,
    Left,
    Moved,
    Holder,
    /// Its hello differs from the last.
    Changed,
    /// A second device began or ceased to claim its id.
    Conflict,
}

impl Journal {
    pub fn push(&mut self, event: Happening, device: &DeviceId, fields: Fields) {
        tracing::debug!("{device:?}: {}", event.name());
        if self.records.len() == KEPT {
            self.records.pop_front();
        }
        self.records.push_back(Record { event, device: device.clone(), fields });
        self.end += 1;
    }

    /// The cursor that follows the latest record.
    pub fn end(&self) -> u64 {
        self.end
    }

    /// How many records after `cursor` are no longer kept, and those that are.
    pub fn after(&self, cursor: u64) -> (u64, impl Iterator<Item = &Record>) {
        let wanted = self.end.saturating_sub(cursor);
        let kept = wanted.min(self.records.len() as u64);
        (wanted - kept, self.records.range(self.records.len() - kept as usize..))
    }
}

impl Happening {
    pub fn name(self) -> &'static str {
        match self {
            Self::Arrived => "arrived",
            Self::Left => "left",
            Self::Moved => "moved",
            Self::Holder => "holder",
            Self::Changed => "changed",
            Self::Conflict => "conflict",
        }
    }
}
