//! This bounds the memory that devices can make us keep.

use std::{
    collections::HashMap,
    hash::{BuildHasher, Hash, Hasher, RandomState},
    sync::{Arc, Weak},
};

use bmahs_protocol::{Endpoint, Hello, Identity, Operation, Security};
use serde_json::Value;

use crate::text::cut;

/// All hellos together may take this much.
const MAX_BYTES: usize = 256 << 20;
/// Hellos above this get only the first half of that, so that a few huge ones cannot shut out ordinary devices.
const LARGE: usize = 64 << 10;
/// A tool's name and its place in the index take about this much.
const TOOL_BYTES: usize = 200;
/// A text that is kept outside a hello may be this long. No more than this is ever shown.
const MAX_TEXT: usize = 1024;
const MAX_ANNOUNCED_TEXT: usize = 600;

#[derive(Default)]
pub(super) struct Memory {
    /// This has each list of operations by its hash, with its size. Like devices share one list, which counts once.
    lists: HashMap<u64, (Weak<[Operation]>, usize)>,
    hasher: RandomState,
    used: usize,
}

impl Memory {
    /// Returns true if `hello` can be kept, in place of the one that is `known` of its device.
    pub fn has_room(&self, hello: &Hello, known: Option<&Hello>) -> bool {
        let own = own_size(hello);
        let list = size(&hello.operations);
        if self.fits(own + list) {
            return true;
        }
        let is_shared = self.equal_list(self.hasher.hash_one(&hello.operations), &hello.operations).is_some();
        let mut freed = 0;
        if let Some(known) = known {
            freed += own_size(known);
            if Arc::strong_count(&known.operations) == 1 {
                freed += size(&known.operations);
            }
        }
        let needed = if is_shared { own } else { own + list };
        needed <= freed || self.fits(needed)
    }

    /// Returns an equal list that is already in memory, or else this one.
    pub fn share(&mut self, list: Arc<[Operation]>) -> Arc<[Operation]> {
        let hash = self.hasher.hash_one(&list);
        if let Some(known) = self.equal_list(hash, &list) {
            return known;
        }
        let bytes = size(&list);
        self.used += bytes;
        if let Some((_, replaced_bytes)) = self.lists.insert(hash, (Arc::downgrade(&list), bytes)) {
            self.used -= replaced_bytes;
        }
        list
    }

    pub fn replace(&mut self, old: Option<&Hello>, new: Option<&Hello>) {
        self.used += new.map_or(0, own_size);
        self.used -= old.map_or(0, own_size);
    }

    /// Stops counting the lists that no device has any more.
    pub fn sweep(&mut self) {
        let gone = self.lists.extract_if(|_, (list, _)| list.strong_count() == 0);
        self.used -= gone.map(|(_, (_, bytes))| bytes).sum::<usize>();
    }

    fn fits(&self, bytes: usize) -> bool {
        let limit = if bytes > LARGE { MAX_BYTES / 2 } else { MAX_BYTES };
        self.used + bytes <= limit
    }

    fn equal_list(&self, hash: u64, list: &Arc<[Operation]>) -> Option<Arc<[Operation]>> {
        let (known, _) = self.lists.get(&hash)?;
        known.upgrade().filter(|known| known == list)
    }
}

/// Returns what is kept of an announce until there is a hello, which is enough to show the device in a list.
pub(super) fn outline(announced: &Identity) -> Identity {
    let short = |text: &str| cut(text, MAX_ANNOUNCED_TEXT).into_owned();
    Identity {
        id: announced.id.clone(),
        protocol: short(&announced.protocol),
        kind: short(&announced.kind),
        service: short(&announced.service),
        name: short(&announced.name),
        summary: short(&announced.summary),
        model: short(&announced.model),
        occupancy: announced.occupancy,
        capabilities: Vec::new(),
    }
}

/// Returns `text` unless it is too long. Nothing of a long text is kept, since a cut could leave the first half of a secret.
pub(super) fn bounded(text: String) -> String {
    if text.len() <= MAX_TEXT { text } else { "…".into() }
}

/// Returns the size of everything in a hello but its list of operations.
fn own_size(hello: &Hello) -> usize {
    let Hello { identity, constraint, security, endpoints, control, instance, operations, .. } = hello;
    let Security { scope, auth, allow, deny, confirm, notes, .. } = security;
    // The index has a copy of the name.
    size(&(identity, &identity.name, constraint, control, instance))
        + endpoints.iter().map(endpoint_size).sum::<usize>()
        + size(&(scope, auth, allow, deny, confirm, notes))
        + operations.len() * TOOL_BYTES
}

fn endpoint_size(Endpoint { id, description, kind, media, formats, open, close, .. }: &Endpoint) -> usize {
    let formats: Vec<_> = formats.iter().cloned().map(Value::from).collect();
    size(&(id, description, kind, media, formats, open, close))
}

/// Returns about as many bytes as `value` takes. Hashing visits each of its parts, so no type needs code of its own
/// for this.
fn size(value: &impl Hash) -> usize {
    struct ByteCounter(usize);
    impl Hasher for ByteCounter {
        fn write(&mut self, part: &[u8]) {
            self.0 += size_of::<String>() + part.len();
        }

        fn finish(&self) -> u64 {
            self.0 as u64
        }
    }
    let mut counter = ByteCounter(0);
    value.hash(&mut counter);
    counter.0
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hello(description: String) -> Hello {
        Hello::new("lamp", "light", "Lamp", "").operations([Operation::new("on", description)])
    }

    #[test]
    fn promise_8_large_hellos_leave_room_for_ordinary_ones_and_for_those_that_are_known() {
        let (mut memory, mut known) = (Memory::default(), hello("k".repeat(LARGE)));
        known.operations = memory.share(known.operations);
        memory.used = MAX_BYTES / 2;
        assert!(!memory.has_room(&hello("x".repeat(LARGE)), None));
        assert!(memory.has_room(&hello("k".repeat(LARGE)), None));
        assert!(memory.has_room(&hello("Lights it.".into()), None));

        memory.used = MAX_BYTES;
        assert!(!memory.has_room(&hello("Lights it.".into()), None));
        assert!(memory.has_room(&hello("x".repeat(LARGE)), Some(&known)));
        assert!(!memory.has_room(&hello("x".repeat(LARGE + 1)), Some(&known)));
    }
}
