//! Finding a device by its name or one of its tools, at a cost that does not grow with their number.

use std::{
    collections::{BTreeSet, HashMap},
    hash::{BuildHasher, RandomState},
    sync::{Arc, Weak},
};

use bmahs_protocol::{DeviceId, Operation, common};

use super::Entry;
use crate::names;

#[derive(Default)]
pub(super) struct Index {
    /// Folded ids and names. `None` sorts first, and so starts a search.
    labels: BTreeSet<(Box<str>, Option<DeviceId>)>,
    /// By canonical name.
    tools: HashMap<Box<str>, DeviceId>,
    /// Operation lists by their hash, so that like devices share one.
    lists: HashMap<u64, Weak<[Operation]>>,
    hasher: RandomState,
}

impl Index {
    pub fn named(&self, wanted: &str) -> impl Iterator<Item = &DeviceId> {
        let wanted = fold(wanted);
        let from = self.labels.range((wanted.clone(), None)..);
        from.take_while(move |(label, _)| *label == wanted).filter_map(|(_, id)| id.as_ref())
    }

    /// The device that has this tool, or one spelt almost like it.
    pub fn tool(&self, name: &str) -> Option<&DeviceId> {
        self.tools.get(&*names::canonical(name))
    }

    /// Also names the entry's tools.
    pub fn insert(&mut self, entry: &mut Entry) {
        self.labels.extend(labels(entry));
        let Some(hello) = &entry.hello else { return };
        let actions: Vec<_> = hello.operations.iter().map(|operation| &*operation.name).collect();
        let names = names::assign(hello.id(), &actions, |name| self.tools.contains_key(name));
        let claim = |(name, action): (String, &&str)| {
            let key = names::canonical(&name);
            if (common::contains(action) && *action != common::DESCRIBE) || self.tools.contains_key(&*key) {
                return Box::default();
            }
            self.tools.insert(key.into(), hello.id().clone());
            name.into()
        };
        entry.tool_names = names.into_iter().zip(&actions).map(claim).collect();
    }

    pub fn remove(&mut self, entry: &Entry) {
        for label in labels(entry) {
            self.labels.remove(&label);
        }
        for (name, _) in entry.tools() {
            self.tools.remove(&*names::canonical(name));
        }
    }

    /// An equal list that is already in memory, or else this one.
    pub fn share(&mut self, list: Arc<[Operation]>) -> Arc<[Operation]> {
        let hash = self.hasher.hash_one(&list);
        let known = self.lists.get(&hash).and_then(Weak::upgrade).filter(|known| *known == list);
        known.unwrap_or_else(|| {
            self.lists.insert(hash, Arc::downgrade(&list));
            list
        })
    }

    pub fn sweep(&mut self) {
        self.lists.retain(|_, list| list.strong_count() > 0);
    }
}

fn labels(entry: &Entry) -> impl Iterator<Item = (Box<str>, Option<DeviceId>)> {
    let texts = [&**entry.id(), &*entry.identity().name].map(fold);
    texts.into_iter().filter(|label| !label.is_empty()).map(|label| (label, Some(entry.id().clone())))
}

fn fold(text: &str) -> Box<str> {
    crate::text::fold(text).into()
}
