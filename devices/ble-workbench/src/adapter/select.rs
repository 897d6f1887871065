//! Which peripheral is meant. Nothing is guessed: a name that two have selects neither.

use std::time::Duration;

use bmahs_ble::{
    central::Neighbour,
    radio::{Error, Sighting},
};
use bmahs_ble_decode::{Address, Advertisement};
use bmahs_source::{Access, ContextExt, Subject};

use super::{Request, Target};
use crate::{
    problem::{Problem, Reason},
    wanted::Wanted,
};

/// Controllers report a peripheral whose data does not change only every 10 s or so.
const RECENTLY: Duration = Duration::from_secs(30);

impl Request {
    /// The peripheral that the call names, as soon as it is heard.
    pub async fn target(&self) -> Result<Target, Problem> {
        let address = self.address().await?;
        let central = &self.fleet.central;
        let heard = || central.nearby().get(address).map(|neighbour| neighbour.sighting.clone());
        if heard().is_none() {
            central.ready().await?;
            // One that is connected does not advertise.
            if !central.is_connected(address).await {
                self.context.progress.report("Listening for the peripheral");
                let found = central.listen_until(self.search(), heard).await;
                found.map_err(|error| missing(error, &Wanted::Address(address)))?;
            }
        }
        let sighting = self.sighting(address);
        // Its name may have been heard only now.
        if !self.sees_sighting(&sighting) {
            return Err(missing(Error::NotHeard, &Wanted::Address(address)));
        }
        Ok(Target::new(self, sighting))
    }

    /// The address that the call names. Only a name has to be listened for.
    pub async fn address(&self) -> Result<Address, Problem> {
        let address = match self.context.scope().subject.as_ref().and_then(|id| id.parse().ok()) {
            // What has passed the policy, even if the name has gone to another since.
            Some(address) => address,
            None => self.select(&(self.wanted)(self)?.ok_or_else(|| Problem::config("Say which peripheral."))?).await?,
        };
        match self.call.optional::<String>("expect_address")? {
            Some(expected) if expected.parse().ok() != Some(Wanted::Address(address)) => {
                Err(Problem::denied(format!("The peripheral is {address}, not the one confirmed. Nothing was sent."))
                    .with("expected_device", address.to_string())
                    .with("received_confirmation", expected))
            }
            _ => Ok(address),
        }
    }

    pub(super) async fn subject(&self, access: Access) -> Result<Option<Subject>, Problem> {
        let Some(wanted) = (self.wanted)(self)? else { return Ok(None) };
        let sighting = self.sighting(self.select(&wanted).await?);
        // Its advertisement has the name that a rule may use, and shows which operations a raw write could stand in for.
        let sighting = match access {
            Access::Reads | Access::RawWrites if self.fleet.member(sighting.address).is_none() => {
                self.target().await?.sighting
            }
            _ => sighting,
        };
        let name = self.fleet.member(sighting.address).map_or_else(|| sighting.name().into(), |member| member.name());
        Ok(Some(Subject {
            id: sighting.address.device_id(),
            name,
            operations: self.fleet.actions_for(&sighting),
            access,
        }))
    }

    /// Whether the caller may know of the peripheral.
    pub(super) fn sees(&self, address: Address) -> bool {
        self.sees_sighting(&self.sighting(address))
    }

    pub(super) fn sees_sighting(&self, sighting: &Sighting) -> bool {
        let visibility = self.context.scope().visibility.as_ref();
        visibility.is_none_or(|visibility| visibility.sees(&sighting.address.device_id(), sighting.name()))
    }

    /// Whether the caller may learn the peripheral's values, which its advertisement may hold too.
    pub(super) fn may_read(&self, sighting: &Sighting) -> bool {
        let visibility = self.context.scope().visibility.as_ref();
        visibility.is_none_or(|visibility| visibility.may_read(&sighting.address.device_id(), sighting.name()))
    }

    /// What is advertising, or is quiet only because it is connected to us.
    pub(super) fn heard_lately(&self, fits: impl Fn(&Sighting) -> bool) -> Vec<Neighbour> {
        let linked = self.fleet.central.linked();
        let is_here = |it: &&Neighbour| it.was_heard_within(RECENTLY) || linked.contains(&it.sighting.address);
        let mut found: Vec<_> =
            self.fleet.central.nearby().iter().filter(is_here).filter(|it| fits(&it.sighting)).cloned().collect();
        found.retain(|neighbour| self.sees_sighting(&neighbour.sighting));
        found
    }

    /// What was last heard of the peripheral, which may be nothing.
    pub(super) fn sighting(&self, address: Address) -> Sighting {
        let heard = self.fleet.central.nearby().get(address).map(|neighbour| neighbour.sighting.clone());
        heard.unwrap_or_else(|| Sighting::new(address, Advertisement::default()))
    }

    pub(super) fn search(&self) -> Duration {
        self.seconds("scan_timeout").unwrap_or(self.timeout())
    }

    /// An alias is the operator's word, so it never falls back on a peripheral that only calls itself that.
    pub(super) fn unaliased(&self, wanted: Wanted) -> Wanted {
        let (Wanted::Name(name), Some(visibility)) = (&wanted, &self.context.scope().visibility) else { return wanted };
        visibility.aliased(name).and_then(|id| id.parse().ok()).map_or(wanted, Wanted::Address)
    }

    async fn select(&self, wanted: &Wanted) -> Result<Address, Problem> {
        match self.unaliased(wanted.clone()) {
            Wanted::Address(address) if self.sees(address) => Ok(address),
            Wanted::Address(_) => Err(missing(Error::NotHeard, wanted)),
            Wanted::Name(_) => self.named(wanted).await,
        }
    }

    async fn named(&self, wanted: &Wanted) -> Result<Address, Problem> {
        let central = &self.fleet.central;
        let candidates = || {
            let members = self.fleet.members().into_iter().filter(|it| wanted.fits(it.address(), &it.name()));
            let members = members.map(|member| member.address()).filter(|it| self.sees(*it));
            let heard = self.heard_lately(|it| wanted.fits(it.address, it.name())).into_iter();
            let mut found: Vec<_> = members.chain(heard.map(|neighbour| neighbour.sighting.address)).collect();
            found.sort();
            found.dedup();
            Some(found).filter(|found| !found.is_empty())
        };
        if candidates().is_none() {
            self.context.progress.report("Listening for the peripheral");
        }
        let first = central.listen_until(self.search(), candidates).await.map_err(|error| missing(error, wanted))?;
        central.namesakes_heard(self.search()).await;
        match &candidates().unwrap_or(first)[..] {
            [address] => Ok(*address),
            several => {
                let message = format!("{} peripherals have that name. Give the address of one.", several.len());
                Err(Problem::new(Reason::DeviceUnavailable, message)
                    .with("selector", wanted.to_string())
                    .with("candidates", several.iter().take(8).map(Address::to_string).collect::<Vec<_>>()))
            }
        }
    }
}

fn missing(error: Error, wanted: &Wanted) -> Problem {
    Problem::from(error).with("selector", wanted.to_string())
}
