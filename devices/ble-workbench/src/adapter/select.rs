//! Finds which peripheral is meant. Nothing is guessed: a name that two have selects neither.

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
    selector::PeripheralSelector,
};

/// Controllers report a peripheral whose data does not change only every 10 s or so.
const RECENTLY: Duration = Duration::from_secs(30);

impl Request {
    /// Returns the peripheral that the call names, as soon as it is heard.
    pub async fn target(&self) -> Result<Target, Problem> {
        let address = self.address().await?;
        let central = &self.fleet.central;
        let heard = || central.nearby().get(address).map(|neighbour| neighbour.sighting.clone());
        if heard().is_none() {
            central.ready().await?;
            // One that is connected does not advertise.
            if !central.is_connected(address).await {
                self.context.progress.report("Listening for the peripheral");
                let found = central.listen_until(self.search_timeout(), heard).await;
                found.map_err(|error| not_found(error, &PeripheralSelector::Address(address)))?;
            }
        }
        let sighting = self.sighting(address);
        // Its name may have been heard only now.
        if !self.sees_sighting(&sighting) {
            return Err(not_found(Error::NotHeard, &PeripheralSelector::Address(address)));
        }
        Ok(Target::new(self, sighting))
    }

    /// Returns the address that the call names. Only a name has to be listened for.
    pub async fn address(&self) -> Result<Address, Problem> {
        let address = match self.context.scope().subject.as_ref().and_then(|id| id.parse().ok()) {
            // This one has passed the policy, even if the name has gone to another since.
            Some(address) => address,
            None => {
                let selector = (self.find_selector)(self)?.ok_or_else(|| Problem::config("Say which peripheral."))?;
                self.select(&selector).await?
            }
        };
        if let Some(expected) = self.call.optional::<String>("expect_address")?
            && expected.parse().ok() != Some(PeripheralSelector::Address(address))
        {
            let message = format!("The peripheral is {address}, not the one confirmed. Nothing was sent.");
            return Err(Problem::denied(message)
                .with("expected_device", address.to_string())
                .with("received_confirmation", expected));
        }
        Ok(address)
    }

    /// Returns the peripheral whose policy applies to the call, if it names one.
    pub(super) async fn subject(&self, access: Access) -> Result<Option<Subject>, Problem> {
        let Some(selector) = (self.find_selector)(self)? else { return Ok(None) };
        let mut sighting = self.sighting(self.select(&selector).await?);
        if matches!(access, Access::Reads | Access::RawWrites) && self.fleet.member(sighting.address).is_none() {
            // Its advertisement has the name that a rule may use, and shows which operations a raw write could replace.
            sighting = self.target().await?.sighting;
        }
        let name = match self.fleet.member(sighting.address) {
            Some(member) => member.name(),
            None => sighting.name().into(),
        };
        Ok(Some(Subject {
            id: sighting.address.device_id(),
            name,
            operations: self.fleet.actions_for(&sighting),
            access,
        }))
    }

    /// Returns true if the caller may know of the peripheral.
    pub(super) fn sees(&self, address: Address) -> bool {
        self.sees_sighting(&self.sighting(address))
    }

    pub(super) fn sees_sighting(&self, sighting: &Sighting) -> bool {
        let visibility = self.context.scope().visibility.as_ref();
        visibility.is_none_or(|visibility| visibility.sees(&sighting.address.device_id(), sighting.name()))
    }

    /// Returns true if the caller may learn the peripheral's values, which its advertisement may hold too.
    pub(super) fn may_read(&self, sighting: &Sighting) -> bool {
        let visibility = self.context.scope().visibility.as_ref();
        visibility.is_none_or(|visibility| visibility.may_read(&sighting.address.device_id(), sighting.name()))
    }

    /// Returns the matching peripherals that are advertising, or are quiet only because they are connected to us.
    pub(super) fn heard_lately(&self, matches: impl Fn(&Sighting) -> bool) -> Vec<Neighbour> {
        let linked = self.fleet.central.linked();
        let mut found = Vec::new();
        for neighbour in self.fleet.central.nearby().iter() {
            let is_here = neighbour.was_heard_within(RECENTLY) || linked.contains(&neighbour.sighting.address);
            if is_here && matches(&neighbour.sighting) {
                found.push(neighbour.clone());
            }
        }
        found.retain(|neighbour| self.sees_sighting(&neighbour.sighting));
        found
    }

    /// Returns what was last heard of the peripheral, which may be nothing.
    pub(super) fn sighting(&self, address: Address) -> Sighting {
        let heard = self.fleet.central.nearby().get(address).map(|neighbour| neighbour.sighting.clone());
        heard.unwrap_or_else(|| Sighting::new(address, Advertisement::default()))
    }

    pub(super) fn search_timeout(&self) -> Duration {
        self.seconds("scan_timeout").unwrap_or(self.timeout())
    }

    /// An alias is the operator's word, so it never falls back on a peripheral that only calls itself that.
    pub(super) fn resolve_alias(&self, selector: PeripheralSelector) -> PeripheralSelector {
        if let PeripheralSelector::Name(name) = &selector
            && let Some(visibility) = &self.context.scope().visibility
            && let Some(id) = visibility.aliased(name)
            && let Ok(address) = id.parse()
        {
            return PeripheralSelector::Address(address);
        }
        selector
    }

    /// Returns the name that the operator or an agent has given the peripheral.
    pub(super) fn given_name(&self, address: Address) -> Option<String> {
        self.context.scope().visibility.as_ref()?.given_name(&address.device_id())
    }

    /// Returns the peripherals that were given the selector's name, whether or not they are here.
    pub(super) fn named(&self, selector: &PeripheralSelector) -> Vec<Address> {
        match (selector, &self.context.scope().visibility) {
            (PeripheralSelector::Name(name), Some(visibility)) => {
                visibility.named(name).iter().filter_map(|id| id.parse().ok()).collect()
            }
            _ => Vec::new(),
        }
    }

    async fn select(&self, selector: &PeripheralSelector) -> Result<Address, Problem> {
        match self.resolve_alias(selector.clone()) {
            PeripheralSelector::Address(address) if self.sees(address) => Ok(address),
            PeripheralSelector::Address(_) => Err(not_found(Error::NotHeard, selector)),
            PeripheralSelector::Name(_) => self.select_by_name(selector).await,
        }
    }

    async fn select_by_name(&self, selector: &PeripheralSelector) -> Result<Address, Problem> {
        let central = &self.fleet.central;
        let candidates = || self.candidates(selector);
        if candidates().is_none() {
            self.context.progress.report("Listening for the peripheral");
        }
        let first = central.listen_until(self.search_timeout(), candidates).await;
        let first = first.map_err(|error| not_found(error, selector))?;
        central.namesakes_heard(self.search_timeout()).await;
        match &candidates().unwrap_or(first)[..] {
            [address] => Ok(*address),
            several => {
                let message = format!("{} peripherals have that name. Give the address of one.", several.len());
                Err(Problem::new(Reason::DeviceUnavailable, message)
                    .with("selector", selector.to_string())
                    .with("candidates", several.iter().take(8).map(Address::to_string).collect::<Vec<_>>()))
            }
        }
    }

    /// Returns the devices and the strangers that the selector matches, if there are any.
    fn candidates(&self, selector: &PeripheralSelector) -> Option<Vec<Address>> {
        let mut found = self.named(selector);
        found.retain(|address| self.sees(*address));
        for member in self.fleet.members() {
            if selector.matches(member.address(), &member.name()) && self.sees(member.address()) {
                found.push(member.address());
            }
        }
        for neighbour in self.heard_lately(|sighting| selector.matches(sighting.address, sighting.name())) {
            found.push(neighbour.sighting.address);
        }
        found.sort();
        found.dedup();
        if found.is_empty() { None } else { Some(found) }
    }
}

fn not_found(error: Error, selector: &PeripheralSelector) -> Problem {
    Problem::from(error).with("selector", selector.to_string())
}
