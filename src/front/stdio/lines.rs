//! Splitting the input into lines of a bounded length.

use std::{fmt, io, mem};

use serde::{
    Deserializer,
    de::{IgnoredAny, MapAccess, Visitor},
};
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, BufReader};

use super::Reader;
use crate::front::mcp::MAX_MESSAGE;

/// This much is kept of each end of a line that is too long. Clients write a request's id at one end or the other.
const END_BYTES: usize = 1024;

pub(super) struct LineReader {
    reader: BufReader<Reader>,
    line: Vec<u8>,
    is_too_long: bool,
}

pub(super) enum InputLine {
    Whole(Vec<u8>),
    /// The line was dropped. `id` is null unless it could be seen to be a request.
    TooLong {
        id: Value,
    },
}

impl LineReader {
    pub fn new(reader: Reader) -> Self {
        Self { reader: BufReader::new(reader), line: Vec::new(), is_too_long: false }
    }

    /// Returns `None` at the end of the input. Dropping the future loses nothing.
    pub async fn next(&mut self) -> io::Result<Option<InputLine>> {
        loop {
            let available = self.reader.fill_buf().await?;
            if available.is_empty() {
                if self.line.is_empty() {
                    return Ok(None);
                }
                return Ok(Some(self.take()));
            }
            let newline = memchr::memchr(b'\n', available);
            let length = newline.map_or(available.len(), |index| index + 1);
            self.line.extend_from_slice(&available[..length]);
            self.reader.consume(length);
            if self.line.len() > MAX_MESSAGE {
                self.is_too_long = true;
                self.line.drain(END_BYTES..self.line.len() - END_BYTES);
            }
            if newline.is_some() {
                return Ok(Some(self.take()));
            }
        }
    }

    fn take(&mut self) -> InputLine {
        let line = mem::take(&mut self.line);
        if !mem::take(&mut self.is_too_long) {
            return InputLine::Whole(line);
        }
        InputLine::TooLong { id: request_id(&line[..END_BYTES], &line[line.len() - END_BYTES..]) }
    }
}

/// Finds a request's id, given only the two ends of its JSON, or JSON that has an unreadable value.
pub(super) fn request_id(head: &[u8], tail: &[u8]) -> Value {
    let mut envelope = Envelope::default();
    // This fails where the head is cut off, and by then it has read the members before the cut.
    let _ = serde_json::Deserializer::from_slice(head).deserialize_map(&mut envelope);
    // What follows a comma makes a whole object only if that comma is at the top level.
    for comma in memchr::memchr_iter(b',', tail) {
        let rest = [b"{", &tail[comma + 1..]].concat();
        if serde_json::from_slice::<IgnoredAny>(&rest).is_ok() {
            let _ = serde_json::Deserializer::from_slice(&rest).deserialize_map(&mut envelope);
            break;
        }
    }
    if envelope.has_method { envelope.id } else { Value::Null }
}

/// Collects the members that make a message a request, and keeps them if the JSON then breaks off.
#[derive(Default)]
struct Envelope {
    id: Value,
    has_method: bool,
}

impl<'de> Visitor<'de> for &mut Envelope {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<(), A::Error> {
        let mut next = members.next_key::<String>()?;
        while let Some(key) = next {
            if key == "id" {
                let id = members.next_value()?;
                // A number may have been cut short, unless something follows it.
                next = members.next_key()?;
                self.id = id;
            } else {
                members.next_value::<IgnoredAny>()?;
                next = members.next_key()?;
                self.has_method |= key == "method";
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_requests_own_whole_id_is_taken_from_the_ends_of_a_line() {
        for (head, tail, id) in [
            (r#"{"id":7,"method":"m","params":{"a":"xx"#, r#"xx","id":8}}"#, json!(7)),
            (r#"{"method":"m","params":{"id":8,"a":"xx"#, r#"x,x","b":1},"id":"a,b","jsonrpc":"2.0"}"#, json!("a,b")),
            (r#"{"params":{"a":"xx"#, r#"xx"},"method":"m","id":7}"#, json!(7)),
            (r#"{"method":"m","id":12"#, r#"xx","id":8}}"#, Value::Null),
            (r#"{"id":7,"result":{"a":"xx"#, r#"xx"}}"#, Value::Null),
        ] {
            assert_eq!(request_id(head.as_bytes(), tail.as_bytes()), id, "{head} {tail}");
        }
    }
}
