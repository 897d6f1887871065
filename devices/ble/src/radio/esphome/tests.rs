//! The subscriber's conversations, with time as an argument. The interop suite has those with ESPHome's own code.

use bytes::{Bytes, BytesMut};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::{broadcast, mpsc, oneshot::error::TryRecvError},
};
use tokio_util::codec::{Decoder, FramedRead, FramedWrite};

use super::{
    codec::Codec,
    error::ProxyError,
    gatt::{PartialTable, request_error},
    links::{Expected, LinkId, ReplyReceiver},
    messages::*,
    node::{NodeInfo, Wire},
    outbox::Outbox,
    session::Session,
    subscriber::{Subscriber, TICK},
};
use crate::{
    clock::Time,
    radio::{Error, Report, Slots},
};

const ALL_FEATURES: u32 = 0x7f;
const LAMP: u64 = 0xF0B1_E000_0001;
const DISCONNECT: u32 = Action::Disconnect as u32;

fn node(features: u32) -> NodeInfo {
    NodeInfo::new(&DeviceInfo { mac: "98:35:69:AB:F6:79".into(), features, ..Default::default() }).unwrap()
}

struct Talk {
    subscriber: Subscriber,
    outgoing: mpsc::Receiver<Frame>,
    reports: mpsc::Receiver<Report>,
    millis: i64,
}

impl Talk {
    /// Subscribes, and has the proxy show that it has accepted that.
    fn begin(features: u32) -> Self {
        let (outbox, outgoing) = Outbox::new();
        let mut subscriber = Subscriber::new(node(features), false, outbox, Time::from(0));
        let reports = subscriber.listen().unwrap();
        let mut talk = Self { subscriber, outgoing, reports, millis: 0 };
        talk.hear(id::SCANNER_STATE, &ScannerState { state: 2, mode: 1 });
        talk.hear(id::PONG, &());
        talk.sent();
        talk
    }

    fn hear(&mut self, id: u16, body: &impl prost::Message) {
        self.subscriber.receive(Frame::new(id, body), Time::from(self.millis));
    }

    fn advertise(&mut self) {
        let advertisements = vec![RawAdvertisement { address: LAMP, ..Default::default() }];
        self.hear(id::RAW_ADVERTISEMENTS, &RawAdvertisements { advertisements });
    }

    fn tick(&mut self) {
        self.millis += TICK.as_millis() as i64;
        self.subscriber.tick(Time::from(self.millis));
        self.subscriber.measure_delay(Time::from(self.millis));
    }

    /// Lets a tick pass, and answers its ping. The probe is answered only for a subscriber.
    fn tick_and_answer(&mut self, is_subscriber: bool) {
        self.tick();
        for frame in self.sent() {
            match frame.id {
                id::READ if is_subscriber => self.hear(id::GATT_ERROR, &GattError { error: -1, ..Default::default() }),
                id::PING => self.hear(id::PONG, &()),
                _ => {}
            }
        }
    }

    fn answer_pings(&mut self) {
        let mut sent = self.sent();
        while let Some(frame) = sent.pop() {
            if frame.id == id::PING {
                self.hear(id::PONG, &());
                sent.extend(self.sent());
            }
        }
    }

    fn sent(&mut self) -> Vec<Frame> {
        std::iter::from_fn(|| self.outgoing.try_recv().ok()).collect()
    }

    fn actions(&mut self) -> Vec<(u64, u32)> {
        let frames = self.sent().into_iter().filter(|frame| frame.id == id::DEVICE_REQUEST);
        frames.map(|frame| frame.decode::<DeviceRequest>().unwrap()).map(|sent| (sent.address, sent.action)).collect()
    }

    fn dial(&mut self) -> LinkId {
        let Subscriber { links, outbox, .. } = &mut self.subscriber;
        links.connect(LAMP, 1, broadcast::Sender::new(1), Time::from(self.millis), outbox).unwrap().0
    }

    fn set_link(&mut self, connected: bool) {
        self.hear(id::LINK_STATE, &LinkState { address: LAMP, connected, ..Default::default() });
    }

    fn connect(&mut self) -> LinkId {
        let link = self.dial();
        self.set_link(true);
        self.sent();
        link
    }

    fn write(&mut self, link: LinkId) -> Result<ReplyReceiver, Error> {
        let Subscriber { links, outbox, .. } = &mut self.subscriber;
        links.request(link, Frame::empty(id::WRITE), Expected(id::WRITTEN, 7), outbox)
    }

    fn disconnect(&mut self) -> tokio_util::sync::CancellationToken {
        self.subscriber.links.disconnect(LAMP, &mut self.subscriber.outbox).unwrap()
    }
}

#[test]
fn a_quiet_proxy_is_kept_and_reports_no_gap() {
    let mut talk = Talk::begin(ALL_FEATURES);
    for _ in 0..100 {
        talk.tick_and_answer(true);
    }
    assert_eq!(talk.subscriber.ended(), None);
    assert!(talk.reports.is_empty());
}

#[test]
fn a_subscription_that_was_taken_is_noticed_within_20_seconds_and_the_mode_is_left_alone() {
    let mut talk = Talk::begin(ALL_FEATURES);
    talk.hear(id::SCANNER_STATE, &ScannerState { state: 2, mode: 0 });
    talk.connect();
    for _ in 0..3 {
        talk.tick_and_answer(false);
    }
    assert_eq!(talk.reports.try_recv(), Ok(Report::Gap));
    talk.tick_and_answer(false);
    assert_eq!((talk.subscriber.ended(), talk.millis), (Some(&ProxyError::Taken), 20_000));
    assert_eq!(talk.sent(), [Frame::device_request(LAMP, Action::Disconnect, None), Frame::empty(id::GOODBYE_REQUEST)]);
}

#[test]
fn a_probe_whose_reply_is_dropped_now_and_then_loses_nothing() {
    let mut talk = Talk::begin(ALL_FEATURES);
    for tick in 0..100 {
        talk.tick_and_answer(tick % 3 == 0);
    }
    assert_eq!(talk.subscriber.ended(), None);
}

#[test]
fn a_proxy_that_cannot_be_probed_reports_a_long_silence_as_a_gap() {
    let mut talk = Talk::begin(feature::SCANNING | feature::SCANNER_STATE);
    while talk.reports.is_empty() && talk.millis <= 60_000 {
        talk.tick_and_answer(false);
    }
    assert_eq!((talk.reports.try_recv(), talk.millis), (Ok(Report::Gap), 50_000));
    assert_eq!(talk.subscriber.ended(), None);
}

#[test]
fn a_silent_proxy_is_unreachable_and_not_taken() {
    let mut talk = Talk::begin(ALL_FEATURES);
    for _ in 0..6 {
        talk.tick();
    }
    assert_eq!(talk.subscriber.ended(), Some(&ProxyError::silent()));
}

#[test]
fn what_waited_through_a_stall_is_as_old_as_that() {
    let mut talk = Talk::begin(ALL_FEATURES);
    for _ in 0..3 {
        talk.tick();
    }
    talk.advertise();
    talk.answer_pings();
    talk.advertise();
    let reports = std::iter::from_fn(|| talk.reports.try_recv().ok());
    let mut times: Vec<_> = reports
        .map(|report| match report {
            Report::Sighting(sighting) => sighting.at.map(Time::millis),
            Report::Gap => None,
        })
        .collect();
    times.dedup();
    assert_eq!(times, [None, Some(0), None, Some(15_000)]);
}

#[test]
fn a_packet_was_heard_after_the_last_ping_that_was_answered_before_it() {
    let mut talk = Talk::begin(ALL_FEATURES);
    talk.tick_and_answer(true);
    talk.millis = 6000;
    talk.subscriber.measure_delay(Time::from(6000));
    talk.millis = 9000;
    talk.advertise();
    talk.answer_pings();
    talk.millis = 9500;
    talk.advertise();
    for (not_before, at) in [(5000, 9000), (9000, 9500)] {
        let Ok(Report::Sighting(sighting)) = talk.reports.try_recv() else { panic!("no sighting") };
        assert_eq!((sighting.not_before, sighting.at), (Some(Time::from(not_before)), Some(Time::from(at))));
    }
}

#[test]
fn a_scanner_that_fails_or_pauses_is_a_gap_and_one_that_merely_restarts_is_none() {
    let [running, failed, stopped] = [2, 3, 5];
    for (state, millis, is_gap, is_broken) in [
        (stopped, 200, false, false),
        (stopped, 3000, true, false),
        (failed, 0, true, true),
        (stopped, 60_000, true, true),
    ] {
        let mut talk = Talk::begin(ALL_FEATURES);
        talk.hear(id::SCANNER_STATE, &ScannerState { state, mode: 1 });
        talk.millis = millis;
        assert_eq!(talk.subscriber.is_scanner_broken(Time::from(millis)), is_broken);
        talk.hear(id::SCANNER_STATE, &ScannerState { state: running, mode: 1 });
        assert_eq!(!talk.reports.is_empty(), is_gap);
        assert!(!talk.subscriber.is_scanner_broken(Time::from(millis)));
    }
}

#[test]
fn a_proxy_that_advertises_but_never_catches_up_with_the_pings_is_given_up() {
    let mut talk = Talk::begin(ALL_FEATURES);
    for _ in 0..6 {
        talk.advertise();
        talk.tick();
    }
    assert_eq!(talk.subscriber.ended(), Some(&ProxyError::silent()));
}

#[test]
fn only_the_reply_of_the_right_kind_handle_and_peripheral_confirms_a_write() {
    let mut talk = Talk::begin(ALL_FEATURES);
    let link = talk.connect();
    let mut reply = talk.write(link).unwrap();
    talk.hear(id::VALUE, &Attribute { address: LAMP, handle: 7 });
    talk.hear(id::WRITTEN, &Attribute { address: LAMP, handle: 8 });
    talk.hear(id::WRITTEN, &Attribute { address: LAMP + 1, handle: 7 });
    talk.hear(id::GATT_ERROR, &GattError { address: LAMP, handle: 8, error: 3 });
    assert_eq!(reply.try_recv().unwrap_err(), TryRecvError::Empty);
    talk.hear(id::WRITTEN, &Attribute { address: LAMP, handle: 7 });
    assert!(reply.try_recv().unwrap().is_ok());
}

#[test]
fn a_link_with_an_unanswered_request_takes_no_other_and_nor_does_an_old_one() {
    let mut talk = Talk::begin(ALL_FEATURES);
    let old = talk.connect();
    drop(talk.write(old));
    assert_eq!(talk.write(old).unwrap_err(), Error::Lost);
    assert_eq!(talk.actions(), [(LAMP, DISCONNECT)]);
    talk.set_link(false);
    let new = talk.connect();
    assert_eq!(talk.write(old).unwrap_err(), Error::Lost);
    assert!(talk.write(new).is_ok());
}

#[test]
fn only_a_code_from_the_peripheral_shows_that_a_write_had_no_effect() {
    let refusals: Vec<_> = [-2, -1, 0, 1, 3, 5, 13, 132, 133, 143, 0xfd, 0x103].map(request_error).into();
    let refusals: Vec<_> = refusals.iter().map(Error::is_refusal).collect();
    assert_eq!(refusals, [false, false, false, true, true, true, true, false, false, false, true, false]);
    assert_eq!(request_error(5), Error::NeedsPairing);
    assert!(request_error(8).is_not_authorized());
}

#[test]
fn a_slot_is_asked_for_until_it_is_free_and_a_late_link_is_ended() {
    let mut talk = Talk::begin(ALL_FEATURES);
    talk.dial();
    talk.sent();
    let freed = talk.disconnect();
    talk.disconnect();
    talk.tick();
    assert_eq!(talk.actions(), [(LAMP, DISCONNECT); 2]);
    assert!(!freed.is_cancelled());
    talk.set_link(false);
    assert!(freed.is_cancelled());
    talk.set_link(true);
    assert_eq!(talk.actions(), [(LAMP, DISCONNECT)]);
}

#[test]
fn inherited_links_are_ended_and_a_link_that_leaves_the_list_is_down() {
    let mut talk = Talk::begin(ALL_FEATURES);
    talk.hear(id::SLOTS, &SlotState { free: 2, limit: 3, addresses: vec![0, 5, 0] });
    assert_eq!(talk.actions(), [(5, DISCONNECT)]);
    let link = talk.connect();
    // Older firmware lists no addresses.
    talk.hear(id::SLOTS, &SlotState { free: 1, limit: 3, addresses: vec![] });
    assert!(talk.subscriber.links.is_up(link));
    talk.hear(id::SLOTS, &SlotState { free: 3, limit: 3, addresses: vec![] });
    assert!(!talk.subscriber.links.is_up(link));
    assert_eq!(talk.subscriber.links.slots(), Some(Slots { free: 3, limit: 3 }));
}

#[test]
fn a_cached_table_is_cleared_for_the_first_link_and_after_an_invalid_handle() {
    let mut talk = Talk::begin(ALL_FEATURES);
    let mut clears = Vec::new();
    for error in [3, 1, 3] {
        talk.dial();
        clears.push(talk.actions().contains(&(LAMP, Action::ClearCache as u32)));
        talk.set_link(true);
        talk.hear(id::GATT_ERROR, &GattError { address: LAMP, handle: 7, error });
        talk.set_link(false);
    }
    assert_eq!(clears, [true, false, true]);
}

#[test]
fn a_proxy_can_fill_no_buffer() {
    for header in
        [&[0, 0x81, 0x80, 0x02, 93][..], &[0xff; 11], &[0, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff]]
    {
        assert!(matches!(Codec::Plaintext.decode(&mut BytesMut::from(header)), Err(ProxyError::Protocol(_))));
    }

    let mut table = PartialTable::default();
    assert!((0..3000).any(|_| table.add(vec![GattService::default()]).is_none()));

    let mut talk = Talk::begin(ALL_FEATURES);
    for address in 1..1000 {
        talk.hear(id::LINK_STATE, &LinkState { address, connected: true, ..Default::default() });
    }
    assert_eq!(talk.actions().len(), 36);
    for _ in 0..1000 {
        talk.hear(id::PING, &());
    }
    assert!(talk.outgoing.is_closed());

    talk.hear(id::NOTIFICATION, &Value { address: LAMP, handle: 7, data: Bytes::from(vec![0; 2000]) });
    assert!(matches!(talk.subscriber.ended(), Some(ProxyError::Protocol(_))));
}

#[tokio::test(start_paused = true)]
async fn a_proxy_that_hangs_is_not_taken_for_busy_and_what_it_has_not_received_is_discarded() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (reader, writer) = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap().into_split();
    let (proxy, _) = listener.accept().await.unwrap();
    let wire =
        Wire { reader: FramedRead::new(reader, Codec::Plaintext), writer: FramedWrite::new(writer, Codec::Plaintext) };
    let session = Session::start(wire, node(ALL_FEATURES), false);
    assert_eq!(session.listen().await.unwrap_err(), ProxyError::silent());
    session.finished().await;

    // A socket that discards is reset, where any other is merely closed.
    tokio::time::resume();
    let reset = async {
        while proxy.take_error().unwrap().is_none() {
            tokio::task::yield_now().await;
        }
    };
    tokio::time::timeout(TICK, reset).await.unwrap();
}
