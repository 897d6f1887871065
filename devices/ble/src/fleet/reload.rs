//! Follows the operator's settings and the profile files while running.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use bmahs_ble_decode::Address;

use super::{ABSENCE_TIMEOUT, Fleet};
use crate::{
    PeripheralSettings,
    device::Peripheral,
    profile::{ProfilePaths, Profiles},
    store::{Store, StoreError},
};

impl Fleet {
    pub fn profiles(&self) -> Arc<Profiles> {
        self.resources.profiles()
    }

    /// Takes the operator's settings as they are now.
    pub(crate) async fn reconfigure(
        &self,
        peripherals: HashMap<Address, PeripheralSettings>,
        paths: ProfilePaths,
    ) -> Result<(), StoreError> {
        let forgotten: Vec<_> = peripherals.keys().copied().filter(|address| self.is_forgotten(*address)).collect();
        *self.configured.lock() = peripherals;
        let undo_forget =
            move |store: &mut Store| if forgotten.is_empty() { Ok(()) } else { store.undo_forget(&forgotten) };
        let (lock, outcome) = self.resources.store.run_and_keep_lock(undo_forget).await;
        drop(lock);
        self.admit_configured();

        let _lock = self.profiles_lock.lock().await;
        let current = self.profiles();
        self.adopt_profiles(run_blocking(move || current.reread(paths)).await);
        outcome
    }

    /// Reads the profile files again, if any looks changed.
    pub async fn follow_profiles(&self) {
        if self.profiles().paths == ProfilePaths::default() {
            return;
        }
        let _lock = self.profiles_lock.lock().await;
        let current = self.profiles();
        let reread = move || if current.is_stale() { Some(current.reread(current.paths.clone())) } else { None };
        if let Some(profiles) = run_blocking(reread).await {
            self.adopt_profiles(profiles);
        }
    }

    /// Returns true if the operator's files have no mistake, and hold every profile that the settings name.
    pub(crate) fn has_sound_profiles(&self) -> bool {
        let profiles = self.profiles();
        let configured = self.configured.lock();
        let mut named = configured.values().filter_map(|settings| settings.profile.as_ref());
        profiles.operators_fault().is_none() && named.all(|name| profiles.installed(name).is_some())
    }

    /// Lets `work` change the profile files, and puts them in force.
    pub async fn change_profiles<T: Send + 'static>(&self, work: impl FnOnce(&Profiles) -> T + Send + 'static) -> T {
        let _lock = self.profiles_lock.lock().await;
        let current = self.profiles();
        let change = move || {
            let before = current.reread(current.paths.clone());
            let result = work(&before);
            (result, before.reread(before.paths.clone()))
        };
        let (result, profiles) = run_blocking(change).await;
        self.adopt_profiles(profiles);
        result
    }

    /// Puts profiles in force, and looks at every member and every stranger again. The caller holds `profiles_lock`.
    fn adopt_profiles(&self, profiles: Profiles) {
        let previous = self.profiles();
        for fault in &profiles.faults {
            if !previous.faults.contains(fault) {
                let fault = fault.to_string().replace(char::is_control, " ");
                tracing::error!("{fault}; its last good version, if any, stays in force");
            }
        }
        let profiles = Arc::new(profiles);
        *self.resources.profiles.lock() = profiles.clone();

        let mut decoding_differently = HashSet::new();
        for member in self.members() {
            if self.reconfigure_member(&member, &profiles) {
                decoding_differently.insert(member.address());
            }
        }
        self.reconsider_nearby(&decoding_differently);
        self.evict_unrecognised();
        self.update_listings();
    }

    /// Gives a member its present settings. Returns true if its packets now decode differently.
    fn reconfigure_member(&self, member: &Peripheral, profiles: &Profiles) -> bool {
        let settings = self.settings_of(member.address());
        if let Some(name) = &settings.profile
            && profiles.installed(name).is_none()
        {
            tracing::error!("the configuration gives {} the profile {name:?}, and there is none", member.address());
        }
        let has_new_interval = member.read_state(|state| state.settings().read_every != settings.read_every);
        let decodes_differently = member.with_state(|state| state.reconfigure(settings, profiles));
        if has_new_interval {
            self.restart_polling(member);
        }
        decodes_differently
    }

    /// Matches the profiles against the last advertisement of everything that was heard lately.
    fn reconsider_nearby(&self, decoding_differently: &HashSet<Address>) {
        let mut sightings = Vec::new();
        for neighbour in self.central.nearby().iter() {
            if neighbour.was_heard_within(ABSENCE_TIMEOUT) {
                sightings.push(neighbour.sighting.clone());
            }
        }
        for sighting in sightings {
            match self.member(sighting.address) {
                Some(member) => member.reconsider(&sighting, decoding_differently.contains(&sighting.address)),
                None => self.hear(&sighting),
            }
        }
    }
}

async fn run_blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    tokio::task::spawn_blocking(work).await.expect("loading does not panic")
}
