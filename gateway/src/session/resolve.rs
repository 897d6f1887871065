//! Selecting a device. Nothing is ever guessed: a near miss gets candidates.

use bmahs_device::Context;
use bmahs_protocol::Failure;

use super::Session;
use crate::{
    directory::{DeviceHandle, QUICK_TIMEOUT},
    discovery::{ANSWERS_IN, FIRST_ROUND},
    failures,
    registry::{Entry, Found, Registry},
    text::{self, fold},
};

const CANDIDATES: usize = 8;

impl Session {
    /// The device with exactly this id, or the only one with this name.
    pub async fn resolve(&self, wanted: &str, context: &Context) -> Result<DeviceHandle, Failure> {
        self.locate(wanted, context).await?.ok_or_else(|| self.not_found(wanted))
    }

    /// As [`resolve`](Self::resolve), without the look at every device that candidates cost.
    pub async fn locate(&self, wanted: &str, context: &Context) -> Result<Option<DeviceHandle>, Failure> {
        if let Some(peer) = self.by_id(wanted) {
            return Ok(Some(peer));
        }
        let searching = Box::pin(self.search(wanted, context));
        context.cancel.run_until_cancelled(searching).await.unwrap_or_else(|| Err(failures::cancelled()))
    }

    /// The device and action of a device tool, listed or not.
    pub async fn resolve_tool(&self, name: &str, context: &Context) -> Option<(DeviceHandle, String)> {
        let gateway = &self.gateway;
        let lookup = || {
            let registry = gateway.registry();
            let (entry, action) = registry.tool(name).filter(|(entry, _)| self.sees(entry))?;
            Some((DeviceHandle::new(&gateway.directory, entry), action.to_owned()))
        };
        if let Some(found) = lookup() {
            return Some(found);
        }
        // The prefix only says where to look. What acts is still decided by the whole name.
        let (id, _) = name.split_once("__")?;
        let looking = async {
            gateway.discovery.first_round(FIRST_ROUND).await;
            match self.by_id(id) {
                Some(peer) => {
                    _ = peer.reread(QUICK_TIMEOUT).await;
                    _ = gateway.directory.identify(&peer.id).await;
                }
                None => gateway.discovery.look_for(id, self.terms.search).await,
            }
        };
        tokio::select! {
            found = gateway.directory.until(lookup) => Some(found),
            () = Box::pin(looking) => lookup(),
            () = context.cancel.cancelled() => None,
        }
    }

    /// Waits for the first round of discovery, so that a list is not empty only because it is early.
    pub async fn settled(&self) {
        self.gateway.discovery.first_round(ANSWERS_IN).await;
    }

    /// The devices that this owner may know of, in no order.
    pub fn visible<'a>(&self, registry: &'a Registry) -> impl Iterator<Item = &'a Entry> {
        registry.visible().filter(|entry| self.sees(entry))
    }

    /// An alias is the operator's word, so it never falls back on a device that only calls itself that.
    fn find<'a>(&self, registry: &'a Registry, wanted: &str) -> Found<'a> {
        let all = |found| match found {
            Found::ById(entry) | Found::ByName(entry) => vec![entry],
            Found::Several(entries) => entries,
            Found::Nothing => Vec::new(),
        };
        let (found, settings) = (registry.find(wanted), self.policy.settings());
        let alias = settings.devices.aliased(wanted);
        let mut entries = match (alias, found) {
            (None, Found::ById(entry)) if self.sees(entry) => return Found::ById(entry),
            // The id of a device that is out of sight must not select another by its name.
            (None, Found::ById(_)) => return Found::Nothing,
            (None, found) => all(found),
            (Some(id), found) => {
                let mut meant = all(registry.find(id));
                meant.retain(|entry| fold(entry.id()) == fold(id) && self.sees(entry));
                // If it is also another's id, the caller could mean either.
                if let (Found::ById(other), [_, ..]) = (found, &meant[..])
                    && fold(other.id()) != fold(id)
                {
                    meant.push(other);
                }
                meant
            }
        };
        entries.retain(|entry| self.sees(entry));
        match entries[..] {
            [] => Found::Nothing,
            [entry] if alias.is_some() => Found::ById(entry),
            [entry] => Found::ByName(entry),
            _ => Found::Several(entries),
        }
    }

    fn by_id(&self, wanted: &str) -> Option<DeviceHandle> {
        match self.find(&self.gateway.registry(), wanted) {
            Found::ById(entry) => Some(DeviceHandle::new(&self.gateway.directory, entry)),
            _ => None,
        }
    }

    async fn search(&self, wanted: &str, context: &Context) -> Result<Option<DeviceHandle>, Failure> {
        let gateway = &self.gateway;
        // A name is not known to be unique until every device has had its chance to answer.
        tokio::select! {
            peer = gateway.directory.until(|| self.by_id(wanted)) => return Ok(Some(peer)),
            () = gateway.discovery.first_round(FIRST_ROUND) => {}
        }
        let settings = self.policy.settings();
        let sought = settings.devices.aliased(wanted).unwrap_or(wanted.trim());
        let is_known = || (!matches!(self.find(&gateway.registry(), wanted), Found::Nothing)).then_some(());
        if is_known().is_none() {
            tokio::select! { () = gateway.directory.until(is_known) => {} () = gateway.discovery.look_for(sought, self.terms.search) => {} }
            // A namesake that heard the same query may be about to answer.
            if matches!(self.find(&gateway.registry(), wanted), Found::ByName(entry) if entry.address().is_some()) {
                tokio::time::sleep(ANSWERS_IN).await;
            }
        }
        // A radio hears one peripheral after another, so the first of a name need not be the only one.
        if matches!(self.find(&gateway.registry(), wanted), Found::ByName(entry) if entry.address().is_none()) {
            gateway.discovery.namesakes_heard().await;
        }
        let select = || match self.find(&gateway.registry(), wanted) {
            Found::ById(entry) | Found::ByName(entry) => {
                Some((DeviceHandle::new(&gateway.directory, entry), entry.hello.is_some()))
            }
            _ => None,
        };
        if let Some((peer, false)) = select() {
            // So far only an announce has given that name.
            peer.hello(&context.cancel).await?;
        }
        Ok(select().map(|(peer, _)| peer))
    }

    pub(crate) fn not_found(&self, wanted: &str) -> Failure {
        let registry = self.gateway.registry();
        let shown = text::cut(wanted, 80);
        let (message, candidates) = match self.find(&registry, wanted) {
            Found::Several(named) => {
                (format!("{} devices are named {shown:?}. Give the id of the one you mean.", named.len()), named)
            }
            _ if self.visible(&registry).next().is_none() => {
                (format!("No device has the id or name {shown:?}: none has been found on this network."), Vec::new())
            }
            _ => {
                let all = self.visible(&registry).map(|entry| ([&**entry.id(), &*entry.identity().name], entry));
                let message = format!(
                    "No device has the id or name {shown:?}. Use a candidate only if it is the device you mean."
                );
                (message, text::nearest(wanted, all, CANDIDATES))
            }
        };
        let label = |entry: &&Entry| {
            let mut label = format!("{} ({})", entry.id(), entry.identity().name);
            entry.secrets().hide_in_text(&mut label);
            text::brief(&label, 400)
        };
        let candidates: Vec<_> = candidates.iter().take(CANDIDATES).map(label).collect();
        Failure::bad_arg(message).with("candidates", candidates).with("total", self.visible(&registry).count())
    }
}
