//! A frame's header; and a hello with endpoints, with on the next line the result of opening one.

use bmahs_protocol::{Direction, Fields, Format, FrameHeader, Hello, MAX_FRAME, Opened, Operation, rescale};
use serde_json::{Value, json};

use crate::samples;

pub fn run(input: &[u8]) -> bool {
    let is_frame = input.first_chunk().is_some_and(|header| frame(*header));
    let is_media = media(input).is_some();
    is_frame || is_media
}

fn frame(bytes: [u8; FrameHeader::LEN]) -> bool {
    let Ok(header) = FrameHeader::parse(bytes) else { return false };
    assert!(header.length <= MAX_FRAME);
    assert_eq!(FrameHeader::parse(header.to_bytes()), Ok(header));
    let at = header.length & 0xffff;
    let from = u32::from(header.width);
    let to = u32::from(header.height).max(1);
    assert_eq!(rescale(at.into(), from, to).map(|pixel| pixel < to.into()), (at < from).then_some(true));
    true
}

fn media(input: &[u8]) -> Option<()> {
    let mut lines = input.split(|byte| *byte == b'\n');
    let hello = Hello::parse(lines.next()?).ok()?;
    let result: Fields = serde_json::from_slice(lines.next()?).ok()?;
    let inputs: Vec<_> = hello.endpoints.iter().filter(|endpoint| endpoint.direction == Direction::Input).collect();
    if let Ok(output) = hello.find_endpoint(Direction::Output, None) {
        let open = hello.operation(&output.open).cloned().unwrap_or(Operation::new("open", ""));
        if let Ok(format) = output.agree(&inputs, None) {
            assert!(output.admits(&format) && inputs.iter().all(|input| input.admits(&format)));
            assert!(output.open_args(&open, &format).len() <= open.args.len());
        }
        output.close_args(&open, Opened::id(&result).as_ref());
        output.streams_of("hub", &result);
    }
    let Opened { address, format } = Opened::read(&result).ok()?;
    let control = "192.0.2.7:9527".parse().unwrap();
    assert!(address.on_host(control).is_none_or(|at| at.ip() == control.ip() && at.port() != 0));
    assert_eq!(format.conflict(&format), None);
    for other in hello.endpoints.iter().flat_map(|endpoint| &endpoint.formats) {
        assert_eq!(format.conflict(other), other.conflict(&format));
    }
    assert!(format.as_pcm().is_none_or(|pcm| (1..=256).contains(&pcm.frame_bytes()) && pcm.sample_rate > 0));
    Some(())
}

pub fn seeds() -> Vec<Vec<u8>> {
    let mut hello = Hello::new("intercom", "intercom", "", "");
    hello.endpoints = samples::hellos().into_iter().rev().take(2).flat_map(|hello| hello.endpoints).collect();
    let result = json!({
        "stream": "tcp://192.0.2.7:40000", "stream_id": "s-1", "format": Value::from(Format::pcm(16_000, 1)),
        "streams": [{ "id": "s-1", "agent": "hub", "endpoint": "sound" }],
    });
    vec![format!("{}{result}", hello.to_line(Fields::new())).into(), vec![0, 0, 0, 99, 1, 0xe0, 0, 0xf0, 1, 1]]
}
