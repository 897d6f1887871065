//! Selecting a device. Nothing is ever guessed: a near miss gets candidates.

use bmahs_device::Context;
use bmahs_protocol::Failure;

use super::Session;
use crate::{
    config::devices::Devices,
    directory::{DeviceHandle, QUICK_TIMEOUT},
    discovery::{ANSWERS_IN, FIRST_ROUND},
    failures,
    registry::{Entry, Found, Registry},
    text::{self, fold},
};

/// The refusal of an unknown device suggests this many others at most.
const MAX_CANDIDATES: usize = 8;

impl Session {
    /// Returns the device that has exactly this id or alias, or the only one that has this name.
    pub async fn resolve(&self, name: &str, context: &Context) -> Result<DeviceHandle, Failure> {
        match self.try_resolve(name, context).await? {
            Some(device) => Ok(device),
            None => Err(self.not_found(name)),
        }
    }

    /// Does what [`resolve`](Self::resolve) does, but finds no candidates, which cost a look at every device.
    pub(crate) async fn try_resolve(&self, name: &str, context: &Context) -> Result<Option<DeviceHandle>, Failure> {
        if let Some(device) = self.find_by_id(name) {
            return Ok(Some(device));
        }
        match context.cancel.run_until_cancelled(Box::pin(self.search(name, context))).await {
            Some(found) => found,
            None => Err(failures::cancelled()),
        }
    }

    /// Returns the device and the action of a device's tool, whether that is listed or not.
    pub async fn resolve_tool(&self, name: &str, context: &Context) -> Option<(DeviceHandle, String)> {
        if let Some(found) = self.find_tool(name) {
            return Some(found);
        }
        // The prefix only says where to look. What acts is still decided by the whole name.
        let (id, _) = name.split_once("__")?;
        tokio::select! {
            found = self.until(|| self.find_tool(name)) => Some(found),
            () = Box::pin(self.search_for_tools_of(id)) => self.find_tool(name),
            () = context.cancel.cancelled() => None,
        }
    }

    /// Waits for the first round of discovery, so that a list is not empty only because it is early.
    pub async fn settled(&self) {
        self.gateway.discovery.first_round(ANSWERS_IN).await;
    }

    /// Returns the refusal for a name that selects no device, or several.
    pub(crate) fn not_found(&self, name: &str) -> Failure {
        let registry = self.registry();
        let settings = self.policy.settings();
        let devices = &settings.devices;
        let shown = text::cut(name, 80);
        let total = self.visible(&registry).count();
        let mut candidates = Vec::new();
        let message = if let Found::Several(namesakes) = self.find(&registry, name) {
            candidates = namesakes;
            format!("{} devices are named {shown:?}. Give the id of the one you mean.", candidates.len())
        } else if total == 0 {
            format!("No device has the id or name {shown:?}: none has been found on this network.")
        } else {
            let all =
                self.visible(&registry).map(|entry| ([&**entry.id(), devices.shown_name(entry.identity())], entry));
            candidates = text::nearest(name, all, MAX_CANDIDATES);
            format!("No device has the id or name {shown:?}. Use a candidate only if it is the device you mean.")
        };
        let labels: Vec<_> =
            candidates.into_iter().take(MAX_CANDIDATES).map(|entry| candidate_label(devices, entry)).collect();
        Failure::bad_arg(message).with("candidates", labels).with("total", total)
    }

    /// Looks `name` up among the devices that this owner may know of.
    fn find<'a>(&self, registry: &'a Registry, name: &str) -> Found<'a> {
        let found = registry.find(name);
        let settings = self.policy.settings();
        if let Some(id) = settings.devices.aliased(name) {
            return self.find_aliased(registry, id, found);
        }
        if let Found::ById(entry) = found {
            // The id of a device that is out of sight must not select another by its name.
            return if self.sees(entry) { Found::ById(entry) } else { Found::Nothing };
        }
        let entries = self.find_named(registry, &settings.devices, name, entries_of(found));
        match entries[..] {
            [] => Found::Nothing,
            [entry] => Found::ByName(entry),
            _ => Found::Several(entries),
        }
    }

    /// Returns the devices that a list shows under `name`. If there is none, a device that was given another name still
    /// answers to its own. The devices in `by_own_text` call themselves `name`.
    fn find_named<'a>(
        &self,
        registry: &'a Registry,
        devices: &Devices,
        name: &str,
        mut by_own_text: Vec<&'a Entry>,
    ) -> Vec<&'a Entry> {
        let mut listed = Vec::new();
        for id in devices.named(name) {
            match entries_of(registry.find(id)).into_iter().find(|entry| fold(entry.id()) == fold(id)) {
                Some(entry) => listed.push(entry),
                // While the device is away, its name must not fall to one that only calls itself that.
                None if self.policy.sees(id, []) => by_own_text.clear(),
                None => {}
            }
        }
        listed.retain(|entry| self.sees(entry));
        by_own_text.retain(|entry| self.sees(entry));
        listed.extend(by_own_text.iter().filter(|entry| devices.name(entry.id()).is_none()));
        if listed.is_empty() { by_own_text } else { listed }
    }

    /// Looks up an alias of the device `id`. The alias's own text selects `by_own_text`.
    ///
    /// An alias is the operator's word, so it never falls back on a device that only calls itself that.
    fn find_aliased<'a>(&self, registry: &'a Registry, id: &str, by_own_text: Found<'a>) -> Found<'a> {
        let mut entries = entries_of(registry.find(id));
        entries.retain(|entry| fold(entry.id()) == fold(id) && self.sees(entry));
        // If the alias is also another device's id, the caller could mean either.
        if let Found::ById(other) = by_own_text
            && !entries.is_empty()
            && fold(other.id()) != fold(id)
            && self.sees(other)
        {
            entries.push(other);
        }
        match entries[..] {
            [] => Found::Nothing,
            [entry] => Found::ById(entry),
            _ => Found::Several(entries),
        }
    }

    /// Returns the device that has this id or name now, without searching for one. Fails if several have the name.
    pub fn find_now(&self, name: &str) -> Result<Option<DeviceHandle>, Failure> {
        let is_ambiguous = matches!(self.find(&self.registry(), name), Found::Several(_));
        if is_ambiguous { Err(self.not_found(name)) } else { Ok(self.find_by_id_or_name(name)) }
    }

    fn find_by_id(&self, name: &str) -> Option<DeviceHandle> {
        match self.find(&self.registry(), name) {
            Found::ById(entry) => Some(self.handle_of(entry)),
            _ => None,
        }
    }

    fn find_by_id_or_name(&self, name: &str) -> Option<DeviceHandle> {
        match self.find(&self.registry(), name) {
            Found::ById(entry) | Found::ByName(entry) => Some(self.handle_of(entry)),
            _ => None,
        }
    }

    fn find_tool(&self, name: &str) -> Option<(DeviceHandle, String)> {
        let registry = self.registry();
        let (entry, action) = registry.tool(name)?;
        if self.sees(entry) { Some((self.handle_of(entry), action.to_owned())) } else { None }
    }

    /// Returns true if `name` is the name, and not the id, of exactly one device, and that device passes `test`.
    fn names_one(&self, name: &str, test: impl FnOnce(&Entry) -> bool) -> bool {
        matches!(self.find(&self.registry(), name), Found::ByName(entry) if test(entry))
    }

    fn handle_of(&self, entry: &Entry) -> DeviceHandle {
        DeviceHandle::new(&self.gateway.directory, entry)
    }

    /// Waits for a device that is not known by id yet, and for any others that have the same name.
    async fn search(&self, name: &str, context: &Context) -> Result<Option<DeviceHandle>, Failure> {
        let discovery = &self.gateway.discovery;
        // A name is not known to be unique until every device has had its chance to answer.
        tokio::select! {
            device = self.until(|| self.find_by_id(name)) => return Ok(Some(device)),
            () = discovery.first_round(FIRST_ROUND) => {}
        }
        let is_known = || !matches!(self.find(&self.registry(), name), Found::Nothing);
        if !is_known() {
            // Another process may have given the name a moment ago.
            self.gateway.reload_stored();
            let settings = self.policy.settings();
            let named = settings.devices.named(name).first().map(String::as_str);
            let sought = settings.devices.aliased(name).or(named).unwrap_or(name.trim());
            tokio::select! {
                () = self.until(|| is_known().then_some(())) => {}
                () = discovery.look_for(sought, self.options.search) => {}
            }
            // A namesake on the LAN that heard the same query may be about to answer.
            if self.names_one(name, |entry| entry.address().is_some()) {
                tokio::time::sleep(ANSWERS_IN).await;
            }
        }
        // A radio hears one peripheral after another, so the first of a name need not be the only one.
        if self.names_one(name, |entry| entry.address().is_none()) {
            discovery.namesakes_heard().await;
        }
        if let Some(device) = self.find_by_id_or_name(name)
            && matches!(device.entry(|entry| entry.hello.is_none()), Ok(true))
        {
            // So far only an announce has given that name, and the hello may give another.
            device.hello(&context.cancel).await?;
        }
        Ok(self.find_by_id_or_name(name))
    }

    /// Finishes when the device `id` has had its chance to turn up, or to show operations that it did not have before.
    async fn search_for_tools_of(&self, id: &str) {
        self.gateway.discovery.first_round(FIRST_ROUND).await;
        match self.find_by_id(id) {
            Some(device) => {
                let _ = device.reread(QUICK_TIMEOUT).await;
                let _ = self.gateway.directory.identify(&device.id).await;
            }
            None => self.gateway.discovery.look_for(id, self.options.search).await,
        }
    }
}

fn entries_of(found: Found<'_>) -> Vec<&Entry> {
    match found {
        Found::ById(entry) | Found::ByName(entry) => vec![entry],
        Found::Several(entries) => entries,
        Found::Nothing => Vec::new(),
    }
}

fn candidate_label(devices: &Devices, entry: &Entry) -> String {
    let mut label = format!("{} ({})", entry.id(), devices.shown_name(entry.identity()));
    entry.secrets().hide_in_text(&mut label);
    text::brief(&label, 400)
}
