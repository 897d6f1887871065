//! Keeping the fleet and the store in step.

use std::sync::Arc;

use bmahs_ble_decode::Address;

use super::Fleet;
use crate::{
    clock::{self, Time},
    device::{Peripheral, State, Unsaved},
    record::{Choice, Record},
    store::{Store, StoreError},
};

impl Fleet {
    /// Makes a user's choice take effect, once it is safe on disk.
    pub async fn choose(&self, peripheral: Arc<Peripheral>, choice: Choice) -> Result<(), StoreError> {
        let address = peripheral.address();
        let record = match choice {
            Choice::Forgotten => Record { choice: Choice::Forgotten, ..Record::new(address) },
            _ => Record { choice: choice.clone(), ..peripheral.with_state(|state| state.record.clone()) },
        };
        let (_store, saved) = self.shared.store.with(move |store| store.choose(&record)).await;
        saved?;
        if choice == Choice::Forgotten {
            self.forget(address);
        } else {
            self.inner.lock().forgotten.remove(&address);
            self.admit(peripheral).with_state(|state| (state.record.choice, state.redescribed) = (choice, true));
        }
        Ok(())
    }

    /// Forgets a peripheral and erases its history, once that is safe on disk.
    pub async fn erase(&self, address: Address) -> Result<(), StoreError> {
        let (_store, erased) = self.shared.store.with(move |store| store.erase(address)).await;
        erased?;
        self.forget(address);
        Ok(())
    }

    /// Takes in what is on disk, or what other processes have put there since the last call.
    pub async fn load(&self) -> Result<(), StoreError> {
        let configured: Vec<_> = self.configured.lock().keys().copied().collect();
        let changes = move |store: &mut Store| {
            let mut records = store.changes()?;
            let overruled =
                |record: &mut Record| record.choice == Choice::Forgotten && configured.contains(&record.address);
            if records.extract_if(.., overruled).count() > 0 {
                store.recall(&configured)?;
            }
            Ok((records, store.take_replaced()))
        };
        let (_store, changes) = self.shared.store.with(changes).await;
        let (mut records, was_replaced) = changes?;
        if was_replaced {
            for member in self.members() {
                member.with_state(|state| state.unsaved = Unsaved::News);
            }
        }
        records.sort_by_key(|record| std::cmp::Reverse((record.description.settled, record.heard)));
        for record in records {
            let address = record.address;
            if record.choice == Choice::Forgotten {
                self.forget(address);
            } else if let Some(member) = self.member(address) {
                member.with_state(|state| state.merge(record, &self.profiles(), Time::now()));
            } else {
                let peripheral = self.peripheral(record);
                let (chosen, known) = peripheral.with_state(|state| (self.is_chosen(state), state.is_recognised()));
                let mut inner = self.inner.lock();
                inner.forgotten.remove(&address);
                if chosen || (known && inner.unchosen < self.limit) {
                    inner.unchosen += usize::from(!chosen);
                    drop(inner);
                    self.admit(peripheral);
                }
            }
        }
        Ok(())
    }

    /// Saves every device that has at least that much unsaved.
    pub async fn save(&self, at_least: Unsaved) -> Result<(), StoreError> {
        let take = |state: &mut State| {
            let due = state.unsaved >= at_least && !self.is_transient(state);
            due.then(|| {
                state.unsaved = Unsaved::Nothing;
                state.record.description.configured = self.is_configured(state.record.address);
                state.record.clone()
            })
        };
        let (members, records): (Vec<_>, Vec<_>) = self
            .members()
            .into_iter()
            .filter_map(|member| member.with_state(take).map(|record| (member, record)))
            .unzip();
        // Taken even with nothing to save, so that a save under way has ended when this one returns.
        let (_store, saved) =
            self.shared.store.with(move |store| if records.is_empty() { Ok(()) } else { store.save(&records) }).await;
        saved.inspect_err(|_| {
            members
                .iter()
                .for_each(|member| member.with_state(|state| state.unsaved = state.unsaved.max(Unsaved::Numbers)));
        })
    }

    /// Saves the history of every device that is no passer-by. It stays in memory if that fails.
    pub async fn save_history(&self) -> Result<(), StoreError> {
        let belongs = |state: &mut State| {
            let stays = state.record.description.settled || state.is_sleepy() || self.is_chosen(state);
            stays && !self.is_transient(state) && !state.history.0.is_empty()
        };
        let members: Vec<_> = self.members().into_iter().filter(|member| member.with_state(belongs)).collect();
        // What is heard before the machine knows the date stays in memory, where it can still be given the right one.
        if members.is_empty() || !clock::is_set() {
            return Ok(());
        }
        let append = move |store: &mut Store| {
            let take = |state: &mut State| (state.record.address, std::mem::take(&mut state.history.0));
            let sensors: Vec<_> = members.iter().map(|member| member.with_state(take)).collect();
            store.append(&sensors).inspect_err(|_| {
                for (member, (_, tracks)) in members.iter().zip(sensors) {
                    member.with_state(|state| state.history.restore(tracks));
                }
            })
        };
        self.shared.store.with(append).await.1
    }
}
