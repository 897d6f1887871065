//! Which patterns and tables of the config file fit a device.

use std::cell::OnceCell;

use super::OwnNames;
use crate::{
    config::{
        Glob,
        devices::{Device, Devices},
        stored::StoredDevice,
    },
    names,
};

/// Says what a rule does to whatever it fits.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Effect {
    /// It goes only by the id, the address and what the operator calls the device.
    Grants,
    /// It also goes by what the device calls itself and what agents have called it, since no device gains by a restriction.
    Restricts,
}

/// A device, under every name that a rule can give it. The names are worked out only if some rule needs them.
pub(super) struct NamedDevice<'a> {
    id: &'a str,
    devices: &'a Devices,
    own_names: &'a OwnNames,
    /// The registry may not have this name, which is from a hello or an advertisement that the caller holds.
    heard_name: Option<&'a str>,
    trusted: OnceCell<Vec<String>>,
    claimed: OnceCell<Vec<String>>,
    tables: OnceCell<Vec<&'a Device>>,
}

/// One action of a [`NamedDevice`].
pub(super) struct Action<'s, 'a> {
    device: &'s NamedDevice<'a>,
    name: &'s str,
    spellings: OnceCell<[String; 5]>,
}

impl<'a> NamedDevice<'a> {
    pub fn new(devices: &'a Devices, own_names: &'a OwnNames, id: &'a str, heard_name: Option<&'a str>) -> Self {
        Self {
            id,
            devices,
            own_names,
            heard_name,
            trusted: OnceCell::new(),
            claimed: OnceCell::new(),
            tables: OnceCell::new(),
        }
    }

    pub fn action<'s>(&'s self, name: &'s str) -> Action<'s, 'a> {
        Action { device: self, name, spellings: OnceCell::new() }
    }

    /// Returns the table under its id or address, which alone can grant it anything.
    pub fn table(&self) -> Option<&'a Device> {
        self.devices.get(self.id)
    }

    /// Returns the tables under any of its names. The restrictions of all of them hold.
    pub fn tables(&self) -> &[&'a Device] {
        if self.devices.is_empty() {
            return &[];
        }
        self.tables.get_or_init(|| {
            let names = self.trusted_names().iter().chain(self.claimed_names());
            let named = names.filter_map(|name| self.devices.under(name));
            self.table().into_iter().chain(named).collect()
        })
    }

    pub fn is_hidden(&self) -> bool {
        self.stored().is_some_and(|stored| stored.hidden) || self.tables().iter().any(|table| table.hidden)
    }

    fn stored(&self) -> Option<&'a StoredDevice> {
        self.devices.stored(self.id)
    }

    /// Returns its address and the operator's names for it.
    fn trusted_names(&self) -> &[String] {
        self.trusted.get_or_init(|| {
            let mut names = self.devices.peripheral_ids().address_spellings(self.id);
            if let Some(table) = self.table() {
                names.extend(table.alias.iter().chain(&table.name).cloned());
            }
            if let Some(table) = self.devices.radio_table(self.id) {
                names.extend(table.name.clone());
            }
            if let Some(stored) = self.stored()
                && self.devices.name_in_file(self.id).is_none()
            {
                names.extend(stored.name.granting_text().map(str::to_owned));
            }
            names
        })
    }

    /// Returns the names that only the device or an agent vouches for.
    fn claimed_names(&self) -> &[String] {
        self.claimed.get_or_init(|| {
            let mut names = self.own_names.of(self.id, self.devices.peripheral_ids());
            names.extend(self.heard_name.map(|name| name.trim().to_owned()));
            if let Some(stored) = self.stored() {
                names.extend(stored.name.restricting_texts().map(str::to_owned));
            }
            names.retain(|name| !name.is_empty());
            // A bridge publishes a peripheral under an id that begins with the peripheral's own.
            if let Some((peripheral, _)) = self.id.split_once("-via-") {
                names.extend(self.devices.peripheral_ids().address_spellings(peripheral));
            }
            names
        })
    }
}

impl Action<'_, '_> {
    pub fn is_in(&self, globs: &[Glob], effect: Effect) -> bool {
        globs.iter().any(|glob| self.fits(glob, effect))
    }

    /// Returns true if a list in one of the device's own tables has this action.
    pub fn is_in_table_list(&self, globs: &[Glob], effect: Effect) -> bool {
        globs.iter().any(|glob| {
            glob.matches(self.name)
                || glob.matches(&names::portable(self.name))
                || (glob.names_device() && self.fits(glob, effect))
        })
    }

    /// Returns true if the pattern fits this action, under any name of its device that a rule with `effect` goes by.
    pub fn fits(&self, glob: &Glob, effect: Effect) -> bool {
        let own_table = self.device.table();
        let tables = match effect {
            Effect::Grants => own_table.as_slice(),
            Effect::Restricts => self.device.tables(),
        };
        if glob.is_room() {
            return self.fits_by_room(glob, tables, effect);
        }
        self.fits_by_id(glob) || self.fits_by_alias(glob, tables) || self.fits_by_name(glob, effect)
    }

    fn fits_by_room(&self, glob: &Glob, tables: &[&Device], effect: Effect) -> bool {
        let mut rooms: Vec<&str> = tables.iter().filter_map(|table| table.room.as_deref()).collect();
        if let Some(stored) = self.device.stored() {
            match effect {
                Effect::Grants if rooms.is_empty() => rooms.extend(stored.room.granting_text()),
                // The room in the config file overrides the stored one.
                Effect::Grants => {}
                Effect::Restricts => rooms.extend(stored.room.restricting_texts()),
            }
        }
        let mut patterns = rooms.into_iter().map(Glob::room_name);
        patterns.any(|room| glob.matches(&room) || glob.spells(&room) || self.fits_under(glob, &room))
    }

    /// Returns true if the pattern fits the action alone or its tool's name, or is the device's id.
    ///
    /// A device alone is named only in full, or `*on` would take in every operation of the device `neon`.
    fn fits_by_id(&self, glob: &Glob) -> bool {
        let spellings = self.spellings.get_or_init(|| names::spellings(self.device.id, self.name));
        glob.spells(self.device.id) || spellings.iter().any(|spelling| glob.matches(spelling))
    }

    fn fits_by_alias(&self, glob: &Glob, tables: &[&Device]) -> bool {
        let mut aliases = tables.iter().flat_map(|table| &table.alias);
        aliases.any(|alias| glob.spells(alias) || self.fits_under(glob, alias))
    }

    fn fits_by_name(&self, glob: &Glob, effect: Effect) -> bool {
        let claimed_names = match effect {
            Effect::Grants => &[],
            Effect::Restricts => self.device.claimed_names(),
        };
        // A pattern such as `set*` may be meant for actions, so it grants nothing to a device called "Settee lamp".
        let is_meant_for_names = glob.names_device() || glob.as_str().contains([' ', ':']);
        let is_wide_restriction = effect == Effect::Restricts && glob.has_wildcard();
        // A wide one leaves addresses out, or `fa*` would take in any peripheral whose address begins with FA.
        let is_address = |name: &str| self.device.devices.peripheral_ids().id_for(name).is_some();
        self.device.trusted_names().iter().chain(claimed_names).any(|name| {
            if glob.spells(name) {
                true
            } else if is_meant_for_names {
                glob.matches(name) || self.fits_under(glob, name)
            } else {
                is_wide_restriction && self.fits_under(glob, name) && !is_address(name)
            }
        })
    }

    /// Returns true if the pattern fits `DEVICE__ACTION`.
    fn fits_under(&self, glob: &Glob, device: &str) -> bool {
        [self.name, &names::portable(self.name)].iter().any(|action| {
            let whole = format!("{device}__{action}");
            // A name may have brackets, which a pattern would take for a set.
            glob.matches(&whole) || glob.spells(&whole) || glob.matches_under_bracketed(device, action)
        })
    }
}
