//! The index finds a device by its name or one of its tools, at a cost that does not grow with the number of devices.

use std::{
    collections::{BTreeSet, HashMap},
    hash::{BuildHasher, RandomState},
};

use bmahs_protocol::{DeviceId, common};

use super::Entry;
use crate::names;

#[derive(Default)]
pub(super) struct Index {
    /// These are the folded ids and names, each with its device. `None` sorts first, and so starts a search.
    labels: BTreeSet<(Box<str>, Option<DeviceId>)>,
    /// The key is a hash of the tool's canonical name, which spares a copy of each name. A caller must therefore
    /// compare the name with the entry's own.
    tools: HashMap<u64, DeviceId>,
    hasher: RandomState,
}

impl Index {
    pub fn named(&self, wanted: &str) -> impl Iterator<Item = &DeviceId> {
        let wanted = fold(wanted);
        let from = self.labels.range((wanted.clone(), None)..);
        from.take_while(move |(label, _)| *label == wanted).filter_map(|(_, id)| id.as_ref())
    }

    /// Returns the device that has this tool, or one spelt almost like it.
    pub fn tool(&self, name: &str) -> Option<&DeviceId> {
        self.tools.get(&self.key(name))
    }

    /// Adds the entry, and gives its tools their names.
    pub fn insert(&mut self, entry: &mut Entry) {
        self.labels.extend(labels(entry));
        let Some(hello) = &entry.hello else { return };
        let actions: Vec<_> = hello.operations.iter().map(|operation| &*operation.name).collect();
        let names = names::assign(hello.id(), &actions, |name| self.tool(name).is_some());
        let mut tool_names = Vec::with_capacity(names.len());
        for (name, action) in names.into_iter().zip(actions) {
            let key = self.key(&name);
            let has_fixed_tool = common::contains(action) && action != common::DESCRIBE;
            if has_fixed_tool || self.tools.contains_key(&key) {
                tool_names.push(Box::default());
            } else {
                self.tools.insert(key, hello.id().clone());
                tool_names.push(name.into());
            }
        }
        entry.tool_names = tool_names;
    }

    pub fn remove(&mut self, entry: &Entry) {
        for label in labels(entry) {
            self.labels.remove(&label);
        }
        for (name, _) in entry.tools() {
            self.tools.remove(&self.key(name));
        }
    }

    fn key(&self, tool: &str) -> u64 {
        self.hasher.hash_one(names::canonical(tool))
    }
}

fn labels(entry: &Entry) -> impl Iterator<Item = (Box<str>, Option<DeviceId>)> {
    let texts = [&**entry.id(), &*entry.identity().name].map(fold);
    texts.into_iter().filter(|label| !label.is_empty()).map(|label| (label, Some(entry.id().clone())))
}

fn fold(text: &str) -> Box<str> {
    crate::text::fold(text).into()
}
