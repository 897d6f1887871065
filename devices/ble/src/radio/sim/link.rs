//! A link to a simulated peripheral.

use std::{future::pending, time::Duration};

use async_trait::async_trait;
use bmahs_ble_decode::Address;

use super::{Fault, Peripheral, Sim};
use crate::radio::{Error, Handle, Link, Table};

const MTU: u16 = 247;
/// A link that another program made is doubted for as long as BlueZ would make us doubt it.
const SETTLE_TIME: Duration = Duration::from_millis(3500);

pub struct SimLink {
    sim: Sim,
    address: Address,
    /// The peripheral numbers its links, so that an old one stays lost when there is a new one.
    number: usize,
    table: Table,
}

impl SimLink {
    pub async fn new(sim: Sim, address: Address, number: usize, table: Table) -> Result<Self, Error> {
        let link = Self { sim, address, number, table };
        // Reading the table is the first request.
        link.request(|_| Some(Ok(()))).await?;
        Ok(link)
    }

    /// Hands the request to the peripheral, which gives `None` if it never answers.
    async fn request<T>(&self, request: impl FnOnce(&mut Peripheral) -> Option<Result<T, Error>>) -> Result<T, Error> {
        self.sim.check_powered().await?;
        let answer = self.sim.with(self.address, |peripheral| {
            if !peripheral.has_link(self.number) {
                return Some(Err(Error::Lost));
            }
            match peripheral.fault {
                Some(Fault::Mute) => None,
                Some(Fault::DropNextRequest) => {
                    peripheral.fault = None;
                    peripheral.drop_link();
                    Some(Err(Error::Lost))
                }
                _ => request(peripheral),
            }
        });
        match answer {
            Some(answer) => answer,
            None => pending().await,
        }
    }
}

#[async_trait]
impl Link for SimLink {
    fn table(&self) -> &Table {
        &self.table
    }

    fn mtu(&self) -> Option<u16> {
        Some(MTU)
    }

    fn settle_time(&self) -> Duration {
        let is_borrowed = self.sim.with(self.address, |peripheral| peripheral.is_borrowed);
        if is_borrowed { SETTLE_TIME } else { Duration::ZERO }
    }

    async fn is_up(&self) -> Result<bool, Error> {
        self.sim.check_powered().await?;
        Ok(self.sim.with(self.address, |peripheral| peripheral.has_link(self.number)))
    }

    async fn read(&self, handle: Handle) -> Result<Vec<u8>, Error> {
        self.request(|peripheral| peripheral.read(handle)).await
    }

    async fn write(&self, handle: Handle, value: &[u8], _with_response: bool) -> Result<(), Error> {
        self.request(|peripheral| Some(peripheral.write(handle, value))).await
    }

    async fn subscribe(&self, handle: Handle) -> Result<(), Error> {
        self.request(|peripheral| Some(peripheral.set_notifying(handle, true))).await
    }

    async fn unsubscribe(&self, handle: Handle) -> Result<(), Error> {
        self.request(|peripheral| Some(peripheral.set_notifying(handle, false))).await
    }
}
