//! Datagrams, and TXT records with a line for each `key=value`.

use std::net::SocketAddr;

use bmahs_protocol::{Announce, Datagram, Hello, MAX_DATAGRAM, Query, Transition};

use crate::samples;

const CONTROL: &str = "192.0.2.7:9527";

pub fn datagram(input: &[u8]) -> bool {
    match Datagram::parse(input) {
        Some(Datagram::Announce(announce)) => check(*announce),
        Some(Datagram::Query(query)) => {
            assert!(query.wants("fan") || !query.want.split(',').any(|want| want == "fan"));
            assert_eq!(Datagram::parse(&query.to_bytes(0)), Some(Datagram::Query(query)));
        }
        Some(Datagram::Goodbye(goodbye)) => assert_ne!(goodbye.port, Some(0)),
        None => return false,
    }
    true
}

pub fn txt(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    let pairs = text.lines().map(|line| line.split_once('=').unwrap_or((line, "")));
    let Some(announce) = Announce::from_txt(pairs) else { return false };
    assert_eq!(announce.control, None);
    check(announce);
    true
}

/// Checks that whatever a device says of itself, its announce, goodbye and record fit, and still name it.
pub fn check_published(hello: &Hello) {
    let control: SocketAddr = CONTROL.parse().unwrap();
    let announce = hello.to_announce(Transition::Online, control, None, 0);
    let goodbye = hello.to_goodbye(control, 0);
    assert!(announce.len() <= MAX_DATAGRAM && goodbye.len() <= MAX_DATAGRAM);
    let Some(Datagram::Announce(heard)) = Datagram::parse(&announce) else { panic!("the announce is unreadable") };
    assert_eq!((&heard.identity.id, heard.control), (hello.id(), Some(control.into())));
    assert!(matches!(Datagram::parse(&goodbye), Some(Datagram::Goodbye(gone)) if gone.id == *hello.id()));
    let record = hello.to_txt(Transition::Online, None, None);
    assert!(record.iter().all(|(key, text)| key.len() + 1 + text.len() <= 255));
    let heard = Announce::from_txt(record.iter().map(|(key, text)| (*key, &**text))).unwrap();
    assert_eq!(heard.identity.id, *hello.id());
}

fn check(announce: Announce) {
    assert!((60..=1800).contains(&announce.lifetime().as_secs()) && announce.heartbeat >= Announce::HEARTBEAT);
    assert!(!announce.identity.id.contains(char::is_control));
    let Announce { identity, status, .. } = announce;
    let mut hello = Hello::new(&identity.id, &identity.kind, identity.name, identity.summary).model(identity.model);
    hello.identity.capabilities = identity.capabilities;
    hello.status = status;
    check_published(&hello);
}

pub fn datagram_seeds() -> Vec<Vec<u8>> {
    let control = CONTROL.parse().unwrap();
    let datagrams =
        |hello: Hello| [hello.to_announce(Transition::Online, control, None, 1), hello.to_goodbye(control, 1)];
    let query = Query { sender: "hub".into(), want: "fan, light".into() };
    samples::hellos().into_iter().flat_map(datagrams).chain([query.to_bytes(1)]).collect()
}

pub fn txt_seeds() -> Vec<Vec<u8>> {
    let line = |(key, text)| format!("{key}={text}\n").into_bytes();
    let record = |hello: Hello| hello.to_txt(Transition::Online, None, None).into_iter().flat_map(line).collect();
    samples::hellos().into_iter().map(record).collect()
}
