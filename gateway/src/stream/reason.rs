//! Why a stream has ended.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum EndReason {
    /// The owner asked for the end. It is the only reason that the audit trail does not mark as automatic.
    Stopped,
    OwnerLeft,
    OwnerLeftOrGaveUp,
    /// Policy or the pause has come to forbid one of its ends.
    Forbidden,
    DeviceLeft,
    /// One end was opened, and the stream then failed at another.
    NeverBegan,
    SourceClosed,
    SourceBroke,
    /// A relayed source has lost its last sink or recording.
    NoReaders,
    SinkClosed,
    SinkFellBehind,
    SinkStalled,
    /// The sink of a joined stream no longer lists it.
    GoneFromSink,
}

impl EndReason {
    /// Returns the words that results, events and the audit trail have for it.
    pub fn text(self) -> &'static str {
        match self {
            Self::Stopped => "stopped",
            Self::OwnerLeft => "its owner left",
            Self::OwnerLeftOrGaveUp => "its owner left or gave up",
            Self::Forbidden => "policy no longer allows it",
            Self::DeviceLeft => "a device has left",
            Self::NeverBegan => "the stream could not begin",
            Self::SourceClosed => "the source closed",
            Self::SourceBroke => "the source's connection broke",
            Self::NoReaders => "nothing reads it any more",
            Self::SinkClosed => "the sink closed",
            Self::SinkFellBehind => "the sink fell 8 MiB behind the others",
            Self::SinkStalled => "the source closed, and the sink did not take the rest",
            Self::GoneFromSink => "the sink no longer has it",
        }
    }
}
