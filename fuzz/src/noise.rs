//! The encrypted frames of an ESPHome proxy: whatever the node puts in them, and whatever happens to them on the way.

use std::sync::LazyLock;

use bmahs_ble::radio::esphome::fuzzing::NoiseNode;

/// A handshake is slow, and one serves every input.
static NODE: LazyLock<NoiseNode> = LazyLock::new(NoiseNode::default);

/// The first four bytes say how the frames arrive. Each content after them is preceded by its length.
pub fn run(input: &[u8]) -> bool {
    let [piece_size, high, low, bit, ref contents @ ..] = *input else { return false };
    let piece_size = usize::from(piece_size) + 1;
    assert_eq!(NODE.frames(contents, piece_size), [], "these bytes were not sealed with the key");

    let contents = split(contents);
    let frames: Vec<_> = (0..).zip(&contents).map(|(number, content)| NODE.seal(number, content)).collect();
    // A content that has no room for an id and a length ends the connection.
    let sound = contents.iter().take_while(|content| content.len() >= 4);
    let messages: Vec<_> =
        sound.map(|content| (u16::from_be_bytes([content[0], content[1]]), content[4..].to_vec())).collect();
    assert_eq!(NODE.frames(&frames.concat(), piece_size), messages);
    if messages.is_empty() {
        return false;
    }

    // Nothing is read from the first frame on that is altered, left out or sent again.
    let position = usize::from(u16::from_be_bytes([high, low]));
    let index = position % messages.len();
    let mut altered = frames.clone();
    altered[index][position / messages.len() % frames[index].len()] ^= 1 << (bit % 8);
    assert_eq!(NODE.frames(&altered.concat(), piece_size), messages[..index]);
    let shortened = [&frames[..index], &frames[index + 1..]].concat();
    assert_eq!(NODE.frames(&shortened.concat(), piece_size), messages[..index]);
    let repeated = [&frames[..=index], &frames[index..]].concat();
    assert_eq!(NODE.frames(&repeated.concat(), piece_size), messages[..=index]);
    true
}

fn split(mut bytes: &[u8]) -> Vec<&[u8]> {
    let mut contents = Vec::new();
    while let Some((&length, rest)) = bytes.split_first() {
        let (content, rest) = rest.split_at(rest.len().min(length.into()));
        contents.push(content);
        bytes = rest;
    }
    contents
}

/// These are a ping, and a scanner's state followed by a pong.
pub fn seeds() -> Vec<Vec<u8>> {
    let seeds = ["00000000 04 00070000", "07001203 06 007e00020802 04 00080000"];
    seeds.map(|seed| hex::decode(seed.replace(' ', "")).unwrap()).into()
}

#[test]
fn random_contents_come_through_whole_and_no_damage_does() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut accepted = 0;
    for _ in 0..300 {
        let mut input: Vec<u8> = (0..4).map(|_| random.u8(..)).collect();
        for _ in 0..random.usize(..5) {
            let length = random.u8(..24);
            input.push(length);
            input.extend((0..length).map(|_| random.u8(..)));
        }
        accepted += usize::from(run(&input));
    }
    assert!(accepted > 100);
}

#[test]
fn a_frame_that_is_shorter_than_its_tag_is_refused() {
    for length in 0..=16 {
        assert_eq!(NODE.frames(&[&[1, 0, length], &[0; 16][..length.into()]].concat(), 1), []);
    }
}
