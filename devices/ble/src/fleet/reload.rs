//! Following the operator's settings and the profile files while running.

use std::{collections::HashMap, sync::Arc};

use bmahs_ble_decode::Address;

use super::{Fleet, GONE, Member};
use crate::{
    PeripheralSettings,
    profile::{Places, Profiles},
    store::{Store, StoreError},
};

impl Fleet {
    pub fn profiles(&self) -> Arc<Profiles> {
        self.shared.profiles()
    }

    /// Takes the operator's settings as they are now.
    pub async fn reconfigure(
        &self,
        peripherals: HashMap<Address, PeripheralSettings>,
        places: Places,
    ) -> Result<(), StoreError> {
        let recalled: Vec<_> = peripherals.keys().copied().filter(|address| self.is_forgotten(*address)).collect();
        *self.configured.lock() = peripherals;
        let recall = move |store: &mut Store| if recalled.is_empty() { Ok(()) } else { store.recall(&recalled) };
        let outcome = self.shared.store.with(recall).await.1;
        self.admit_configured();
        self.with_profiles(move |profiles| ((), Some(profiles.reread(places)))).await;
        outcome
    }

    /// Reads the profile files again, if any looks changed.
    pub async fn follow_profiles(&self) {
        if self.profiles().places != Places::default() {
            self.with_profiles(|profiles| ((), profiles.is_stale().then(|| profiles.reread(profiles.places.clone()))))
                .await;
        }
    }

    /// Lets `work` change the profile files, and puts them in force.
    pub async fn change_profiles<T: Send + 'static>(&self, work: impl FnOnce(&Profiles) -> T + Send + 'static) -> T {
        self.with_profiles(|profiles| {
            let before = profiles.reread(profiles.places.clone());
            (work(&before), Some(before.reread(before.places.clone())))
        })
        .await
    }

    /// Does blocking work, which may give the next profiles.
    async fn with_profiles<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Profiles) -> (T, Option<Profiles>) + Send + 'static,
    ) -> T {
        let _turn = self.reloading.lock().await;
        let before = self.profiles();
        let (result, next) = tokio::task::spawn_blocking(move || work(&before)).await.expect("loading does not panic");
        if let Some(next) = next {
            let known = self.profiles();
            for fault in next.faults.iter().filter(|fault| !known.faults.contains(fault)) {
                let fault = fault.to_string().replace(char::is_control, " ");
                tracing::error!("{fault}; its last good version, if any, stays in force");
            }
            *self.shared.profiles.lock() = Arc::new(next);
            self.review();
        }
        result
    }

    /// Looks at every device and every stranger again.
    fn review(&self) {
        let (profiles, mut changed) = (self.profiles(), Vec::new());
        for member in self.members() {
            let settings = self.settings_of(member.address());
            if let Some(name) = settings.profile.as_ref().filter(|name| profiles.installed(name).is_none()) {
                tracing::error!("the configuration gives {} the profile {name:?}, and there is none", member.address());
            }
            let rescheduled = member.with_state(|state| state.settings.read_every != settings.read_every);
            changed.extend(member.with_state(|state| state.reconfigure(settings, &profiles)).then(|| member.address()));
            if rescheduled {
                self.inner.lock().members.entry(member.address()).and_modify(|entry| *entry = Member::new(member));
            }
        }
        let nearby: Vec<_> = self.central.nearby().iter().filter(|it| it.was_heard_within(GONE)).cloned().collect();
        for neighbour in nearby {
            let address = neighbour.sighting.address;
            match self.member(address) {
                Some(member) => member.reconsider(&neighbour.sighting, changed.contains(&address)),
                None => self.hear(&neighbour.sighting),
            }
        }
        for member in self.members() {
            if !member.with_state(|state| state.is_recognised() || self.is_chosen(state)) {
                self.remove(member.address());
            }
        }
    }
}
