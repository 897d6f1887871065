//! Keeps the fleet and the store in step.

use std::{cmp::Reverse, sync::Arc};

use bmahs_ble_decode::Address;

use super::Fleet;
use crate::{
    clock::{self, Time},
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
        // Its history must be on disk before it leaves memory, even if it is still taken for a passer-by.
        member.with_state(PeripheralState::settle);
        self.save(Unsaved::Urgent).await?;
        self.save_history().await?;
        self.choose(member, Choice::Forgotten).await
    }

    /// Forgets a peripheral and erases its history, once that is safe on disk.
    pub async fn erase(&self, address: Address) -> Result<(), StoreError> {
        let (_lock, erased) = self.resources.store.run_and_keep_lock(move |store| store.erase(address)).await;
        erased?;
        self.forget(address);
        Ok(())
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

    /// Saves the history of every member that is no passer-by. It stays in memory if that fails.
    pub(super) async fn save_history(&self) -> Result<(), StoreError> {
        let mut members = self.members();
        members.retain(|member| member.read_state(|state| self.has_history_to_save(state)));
        // What is heard before the machine knows the date stays in memory, where it can still be given the right one.
        if members.is_empty() || !clock::is_set() {
            return Ok(());
        }
        self.resources.store.run(move |store| move_history_to_store(&members, store)).await
    }

    fn record_to_save(&self, state: &mut PeripheralState, at_least: Unsaved) -> Option<PeripheralRecord> {
        if state.unsaved() < at_least || self.is_transient(state) {
            return None;
        }
        let is_configured = self.is_configured(state.record().address);
        Some(state.begin_save(is_configured))
    }

    fn has_history_to_save(&self, state: &PeripheralState) -> bool {
        let is_kept = state.is_resident() || self.is_chosen(state);
        is_kept && !self.is_transient(state) && !state.unsaved_history().is_empty()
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

fn move_history_to_store(members: &[Arc<Peripheral>], store: &mut Store) -> Result<(), StoreError> {
    let histories: Vec<_> =
        members.iter().map(|member| (member.address(), member.with_state(PeripheralState::take_history))).collect();
    let saved = store.append_history(&histories);
    if saved.is_err() {
        for (member, (_, tracks)) in members.iter().zip(histories) {
            member.with_state(|state| state.restore_history(tracks));
        }
    }
    saved
}
