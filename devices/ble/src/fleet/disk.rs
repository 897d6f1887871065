//! Keeps the fleet and the store in step.

use std::{cmp::Reverse, io, sync::Arc};

use bmahs_ble_decode::Address;

use super::Fleet;
use crate::{
    clock::Time,
    device::{Peripheral, PeripheralState, Unsaved},
    record::{Choice, PeripheralRecord},
    store::{Store, StoreError},
};

/// What other processes have done to the store since it was last read.
#[derive(Default)]
struct StoreChanges {
    records: Vec<PeripheralRecord>,
    was_replaced: bool,
}

impl Fleet {
    /// Makes a user's choice take effect, once it is safe on disk.
    pub async fn choose(&self, peripheral: Arc<Peripheral>, choice: Choice) -> Result<(), StoreError> {
        let address = peripheral.address();
        let record = if choice == Choice::Forgotten {
            PeripheralRecord::forgotten(address)
        } else {
            PeripheralRecord { choice: choice.clone(), ..peripheral.read_state(|state| state.record().clone()) }
        };
        let (_lock, saved) = self.resources.store.run_and_keep_lock(move |store| store.choose(&record)).await;
        saved?;
        if choice == Choice::Forgotten {
            self.forget(address);
        } else {
            self.membership.lock().forgotten.remove(&address);
            let member = self.admit(peripheral);
            member.with_state(|state| state.set_saved_choice(choice));
            self.update_listings();
        }
        Ok(())
    }

    /// Forgets a member once that is safe on disk, and keeps its history for the day when it is added again.
    pub async fn forget_keeping_history(&self, member: Arc<Peripheral>) -> Result<(), StoreError> {
        // The gateway would drop the history of a passer-by.
        member.with_state(PeripheralState::settle);
        self.choose(member, Choice::Forgotten).await
    }

    /// Forgets a peripheral and erases its history, once that is safe on disk.
    pub async fn erase(&self, address: Address) -> io::Result<()> {
        // This goes first, since a peripheral that is forgotten cannot be named for another try.
        self.erase_history(address).await?;
        let (lock, erased) = self.resources.store.run_and_keep_lock(move |store| store.erase(address)).await;
        erased.map_err(io::Error::other)?;
        self.forget(address);
        drop(lock);
        // It may have been heard meanwhile.
        self.erase_history(address).await
    }

    async fn erase_history(&self, address: Address) -> io::Result<()> {
        match &self.resources.history {
            Some(history) => history.erase(&address.device_id()).await,
            None => Ok(()),
        }
    }

    /// Takes in what is on disk, or what other processes have put there since the last call.
    pub async fn load(&self) -> Result<(), StoreError> {
        let configured = self.configured_addresses();
        let read = move |store: &mut Store| read_changes(store, &configured);
        let (_lock, changes) = self.resources.store.run_and_keep_lock(read).await;
        let StoreChanges { mut records, was_replaced } = changes?;
        if was_replaced {
            for member in self.members() {
                member.with_state(PeripheralState::note_store_replaced);
            }
        }
        // If there is not room for all, it goes to those that live here and were heard last.
        records.sort_by_key(|record| Reverse((record.description.is_settled, record.last_heard)));
        for record in records {
            if record.choice == Choice::Forgotten {
                self.forget(record.address);
            } else if let Some(member) = self.member(record.address) {
                member.with_state(|state| state.merge(record, &self.profiles(), Time::now()));
            } else {
                self.admit_stored(record);
            }
        }
        Ok(())
    }

    /// Saves every member that has at least that much unsaved, unless it is transient.
    pub(super) async fn save(&self, at_least: Unsaved) -> Result<(), StoreError> {
        let mut members = Vec::new();
        let mut records = Vec::new();
        for member in self.members() {
            if let Some(record) = member.with_state(|state| self.record_to_save(state, at_least)) {
                members.push(member);
                records.push(record);
            }
        }
        // The lock is taken even with nothing to save, so that a save under way has ended when this one returns.
        let save = move |store: &mut Store| if records.is_empty() { Ok(()) } else { store.save(&records) };
        let (_lock, saved) = self.resources.store.run_and_keep_lock(save).await;
        if saved.is_err() {
            for member in members {
                member.with_state(PeripheralState::note_save_failed);
            }
        }
        saved
    }

    fn record_to_save(&self, state: &mut PeripheralState, at_least: Unsaved) -> Option<PeripheralRecord> {
        if state.unsaved() < at_least || self.is_transient(state) {
            return None;
        }
        let is_configured = self.is_configured(state.record().address);
        Some(state.begin_save(is_configured))
    }
}

/// Reads what has changed. The configuration overrules a `forget`, so that is undone for the peripherals that it names.
fn read_changes(store: &mut Store, configured: &[Address]) -> Result<StoreChanges, StoreError> {
    let mut records = store.changes()?;
    let is_overruled =
        |record: &PeripheralRecord| record.choice == Choice::Forgotten && configured.contains(&record.address);
    if records.iter().any(is_overruled) {
        records.retain(|record| !is_overruled(record));
        store.undo_forget(configured)?;
    }
    Ok(StoreChanges { records, was_replaced: store.take_replaced() })
}
