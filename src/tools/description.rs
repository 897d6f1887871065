//! A device's operations as tools. A model pays for every byte on every turn, so each thing is said once.

use std::{collections::HashSet, sync::Arc};

use bmahs_gateway::{
    names::property_name,
    registry::Entry,
    session::Session,
    text::{brief, cut, json_len},
};
use bmahs_protocol::{Envelope, Hello, Operation};

use super::{Effect, Tool, detail::shows_conflict, schema};

/// Clients cut descriptions at 2 KB.
const MAX_DESCRIPTION_BYTES: usize = 2000;
const MAX_SCHEMA_BYTES: usize = 12_000;
/// Advice that has one of these words may tell the model to occupy. Most devices so far advise in Chinese.
const WORDS_FOR_OCCUPY: [&str; 2] = ["occupy", "占用"];

/// Writes the tools of one device, in the order in which they are listed.
pub(super) struct ToolWriter<'a> {
    session: &'a Session,
    entry: &'a Entry,
    hello: &'a Hello,
    is_first_tool: bool,
    /// Earlier tools have these lines about their results.
    result_lines: HashSet<String>,
}

impl<'a> ToolWriter<'a> {
    /// Returns `None` if the device has no hello yet.
    pub fn new(session: &'a Session, entry: &'a Entry) -> Option<Self> {
        let hello = entry.hello.as_ref()?;
        Some(Self { session, entry, hello, is_first_tool: true, result_lines: HashSet::new() })
    }

    pub fn write(&mut self, name: &str, operation: &Operation) -> Tool {
        let mut lines = vec![self.first_sentence(operation)];
        lines.extend(self.warnings(operation).into_iter().map(str::to_owned));

        let clean = |text: &str, max_bytes| self.clean(text, max_bytes);
        let is_flat = self.hello.dialect.envelope() == Envelope::Flat;
        let args = operation.args.iter().filter(|arg| !(is_flat && arg.name == "action"));
        let mut schema = schema::object(args, &clean);
        if json_len(&schema) > MAX_SCHEMA_BYTES {
            schema = schema::object(std::iter::empty(), &clean);
            lines.push("Its arguments are too many to show: see bmahs_describe.".to_owned());
        }
        let any_of: Vec<_> = operation.any_of.iter().map(|name| property_name(name)).collect();
        lines.extend(self.line("Give at least one of: ", &any_of.join(", "), 200));

        for line in self.describe_result(operation) {
            if self.result_lines.insert(line.clone()) {
                lines.push(line);
            }
        }
        if self.is_first_tool {
            self.is_first_tool = false;
            lines.extend(self.describe_device());
        }
        let is_read = self.session.policy.is_read_only(self.entry.id(), operation);
        Tool {
            name: name.to_owned(),
            description: cut(&lines.join("\n"), MAX_DESCRIPTION_BYTES).into(),
            schema: Arc::new(schema),
            // The protocol does not say which controls are harmless.
            effect: if is_read { Effect::ReadOnly } else { Effect::Destructive },
        }
    }

    /// Says what the tool does, and to which device. Some clients show no more than this, and an id may say nothing.
    fn first_sentence(&self, operation: &Operation) -> String {
        let settings = self.session.policy.settings();
        let name = self.clean(settings.devices.shown_name(&self.hello.identity), 100);
        if operation.description.is_empty() {
            format!("{name}: Runs {}", self.clean(&operation.name, 100))
        } else {
            format!("{name}: {}", self.clean(&operation.description, 600))
        }
    }

    fn warnings(&self, operation: &Operation) -> Vec<&'static str> {
        let mut warnings = Vec::new();
        if shows_conflict(self.session, self.entry) {
            warnings.push("Warning: a second device claims this id. Calls go to the first.");
        }
        if self.hello.security.confirmation(&operation.name).is_some() {
            warnings.push("A person must confirm at the device: tell the user first.");
        }
        if self.session.policy.needs_approval(self.entry.id(), &operation.name) {
            warnings.push("The user will be asked to approve.");
        }
        warnings
    }

    /// Returns the lines about the result. That shows the names of its fields itself, but not their units.
    fn describe_result(&self, operation: &Operation) -> Vec<String> {
        let with_units = operation.returns.iter().filter(|field| !field.unit.is_empty());
        let units: Vec<_> = with_units.map(|field| format!("{} ({})", field.name, field.unit)).collect();
        let mut lines = Vec::new();
        lines.extend(self.line("Result: ", &operation.result, 240));
        lines.extend(self.line("Units: ", &units.join(", "), 160));
        lines
    }

    /// Returns the lines that hold for all of the device's tools.
    fn describe_device(&self) -> Vec<String> {
        let mut lines = Vec::new();
        lines.extend(self.line("Device: ", &self.hello.identity.summary, 240));
        if let Some(table) = self.session.policy.settings().devices.get(self.entry.id()) {
            lines.extend(self.line("Also called: ", &table.alias.join(", "), 100));
        }
        lines.extend(self.line("Use: ", &self.hello.constraint, 240));
        if self.advises_needless_occupy() {
            lines.push("The gateway occupies it for you.".to_owned());
        }
        lines.extend(self.line("Limits: ", &self.hello.security.notes, 240));
        lines
    }

    /// Returns true if the device's advice, which must be passed on as it is, could cost the model a call.
    fn advises_needless_occupy(&self) -> bool {
        let advice = self.hello.constraint.to_lowercase();
        let mentions_occupy = WORDS_FOR_OCCUPY.iter().any(|word| advice.contains(word));
        mentions_occupy && self.hello.is_exclusive() && self.session.config().auto_occupy
    }

    /// Returns a line of the device's or the operator's words, unless there are none.
    fn line(&self, label: &str, text: &str, max_bytes: usize) -> Option<String> {
        if text.is_empty() { None } else { Some(format!("{label}{}", self.clean(text, max_bytes))) }
    }

    /// Makes a text fit to be shown. Secrets are hidden before the cut, which could leave the first half of one.
    fn clean(&self, text: &str, max_bytes: usize) -> String {
        let mut text = text.to_owned();
        self.entry.secrets().hide_in_text(&mut text);
        brief(&text, max_bytes)
    }
}
