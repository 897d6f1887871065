//! Every profile in force, and the files that they come from. Whatever reads a file blocks.

use std::sync::{Arc, OnceLock};

use bmahs_ble_decode::{
    Address, Advertisement,
    profile::{Origin, Profile, ProfileError, RuleIndex},
    recognise,
};

use super::{
    load,
    paths::{ListedFile, ProfilePaths},
    shipped::{SHIPPED, ShippedProfile},
};

/// Profiles in order of precedence: the operator's, the shipped ones, the generic ones of both, and last the drafts.
#[derive(Clone, Debug, Default)]
pub struct Profiles {
    pub paths: ProfilePaths,
    /// This says what is wrong with the files. One that has gone wrong keeps its last good version in force.
    pub faults: Vec<ProfileError>,
    /// These files in the operator's folders look like profiles, but are not read because of their names.
    pub misnamed: Vec<ProfileError>,
    /// These have no file, and so are never read again.
    in_memory: Vec<Arc<Profile>>,
    files: Vec<ProfileFile>,
    in_force: OnceLock<InForce>,
}

#[derive(Clone, Debug)]
struct InForce {
    entries: Vec<Entry>,
    index: RuleIndex,
}

#[derive(Clone, Debug)]
enum Entry {
    Loaded(Arc<Profile>),
    Shipped(&'static ShippedProfile),
}

#[derive(Clone, Debug)]
struct ProfileFile {
    listed: ListedFile,
    /// This is its last good version, if it has had one.
    profile: Option<Arc<Profile>>,
}

impl Profiles {
    /// Reads the profiles, and fails at the first mistake in one of the operator's files. A bad draft is only left out.
    pub fn load(paths: ProfilePaths) -> Result<Self, ProfileError> {
        let loaded = Self::default().reread(paths);
        match loaded.operators_fault() {
            Some(fault) => Err(fault.clone()),
            None => Ok(loaded),
        }
    }

    /// Returns the first mistake that is not in a draft.
    pub(crate) fn operators_fault(&self) -> Option<&ProfileError> {
        let drafts = self.paths.drafts.as_ref();
        self.faults.iter().find(|fault| !drafts.is_some_and(|drafts| fault.file.starts_with(drafts)))
    }

    /// Returns true if a file has come, gone or changed. It reads none of them.
    pub fn is_stale(&self) -> bool {
        !self.paths.list_files().iter().eq(self.files.iter().map(|file| &file.listed))
    }

    /// Returns the profiles that are at those paths now. One whose text has not changed stays the same `Arc`.
    pub fn reread(&self, paths: ProfilePaths) -> Self {
        let listing = paths.list_files();
        let mut new = Self { paths, in_memory: self.in_memory.clone(), ..Self::default() };
        for listed in listing {
            if listed.is_misnamed {
                new.add_misnamed(listed, &self.misnamed);
            } else {
                let previous = self.profile_in(&listed);
                new.add_file(listed, previous);
            }
        }
        new
    }

    /// Returns those in force, which compiles them all. Of several with one name, that is the first.
    pub fn iter(&self) -> impl Iterator<Item = &Arc<Profile>> {
        self.in_force().entries.iter().map(Entry::profile)
    }

    pub fn named(&self, name: &str) -> Option<&Arc<Profile>> {
        self.in_force().entries.iter().find(|entry| entry.outline().is_called(name)).map(Entry::profile)
    }

    /// Returns the one that the operator means by a name, which is never a draft.
    pub fn installed(&self, name: &str) -> Option<&Arc<Profile>> {
        self.named(name).filter(|profile| !profile.is_draft())
    }

    /// Returns those that match, best first. `current` ones count as matching, since no packet says everything.
    pub fn matching<'a>(
        &'a self,
        address: Address,
        advertisement: &'a Advertisement,
        current: &'a [&'a Option<Arc<Profile>>],
    ) -> impl Iterator<Item = &'a Arc<Profile>> {
        let InForce { entries, index } = self.in_force();
        let mut positions = index.candidates(advertisement);
        positions.retain(|position| entries[*position].outline().matches(address, advertisement));
        for profile in current.iter().copied().flatten() {
            if !positions.iter().any(|position| entries[*position].is(profile)) {
                positions.extend(entries.iter().position(|entry| entry.is(profile)));
            }
        }
        positions.sort_unstable();
        positions.dedup();
        positions.retain(|position| {
            let gives_way = entries[*position].outline().yields_to_sensors()
                && recognise(advertisement).is_some_and(|identity| identity.is_sensor());
            !gives_way
        });
        positions.into_iter().map(|position| entries[position].profile())
    }

    /// Returns the profile of every readable file of that origin, in force or not.
    pub(super) fn with_origin(&self, origin: Origin) -> impl Iterator<Item = &Arc<Profile>> {
        self.files.iter().filter(move |file| file.listed.origin == origin).filter_map(|file| file.profile.as_ref())
    }

    fn in_force(&self) -> &InForce {
        self.in_force.get_or_init(|| {
            let mut entries = self.first_of_each_name();
            entries.sort_by_key(|entry| (entry.outline().is_draft(), entry.outline().is_generic));
            InForce { index: RuleIndex::new(entries.iter().map(Entry::outline)), entries }
        })
    }

    fn first_of_each_name(&self) -> Vec<Entry> {
        let operators = self.in_memory.iter().chain(self.with_origin(Origin::Installed)).cloned().map(Entry::Loaded);
        let drafts = self.with_origin(Origin::Draft).cloned().map(Entry::Loaded);
        let mut entries: Vec<Entry> = Vec::new();
        for entry in operators.chain(SHIPPED.iter().map(Entry::Shipped)).chain(drafts) {
            if !entries.iter().any(|earlier| earlier.outline().is_called(&entry.outline().name)) {
                entries.push(entry);
            }
        }
        entries
    }

    /// Returns the profile that was last read from that file.
    fn profile_in(&self, listed: &ListedFile) -> Option<Arc<Profile>> {
        let is_same = |file: &&ProfileFile| file.listed.path == listed.path && file.listed.origin == listed.origin;
        self.files.iter().find(is_same)?.profile.clone()
    }

    fn add_misnamed(&mut self, listed: ListedFile, already_logged: &[ProfileError]) {
        let warning = ProfileError::whole(&listed.path, "not read as a profile, because its name does not end in .md");
        if !already_logged.contains(&warning) {
            tracing::warn!("{}", warning.to_string().replace(char::is_control, " "));
        }
        self.misnamed.push(warning);
        self.files.push(ProfileFile { listed, profile: None });
    }

    /// Reads a file. `previous` is what it held before, which stays if the text is the same or has gone wrong.
    fn add_file(&mut self, listed: ListedFile, previous: Option<Arc<Profile>>) {
        let profile = match load(&listed.path) {
            Ok(profile) if previous.as_ref().is_some_and(|previous| previous.text() == profile.text()) => previous,
            Ok(profile) => Some(Arc::new(profile.with_origin(listed.origin))),
            Err(fault) => {
                self.faults.push(fault);
                previous
            }
        };
        if listed.origin == Origin::Installed
            && let Some(profile) = &profile
            && let Some(clash) = self.name_clash(profile)
        {
            self.faults.push(ProfileError::whole(&listed.path, clash));
        }
        self.files.push(ProfileFile { listed, profile });
    }

    /// Says which of the operator's files already has this profile's name, if one has.
    fn name_clash(&self, profile: &Profile) -> Option<String> {
        let first = self.with_origin(Origin::Installed).find(|other| other.is_called(&profile.name))?;
        Some(format!("{} already has the name {:?}", first.file.display(), first.name))
    }
}

impl Entry {
    /// Returns enough of the profile to choose it by, without compiling it.
    fn outline(&self) -> &Profile {
        match self {
            Self::Loaded(profile) => profile,
            Self::Shipped(shipped) => &shipped.outline,
        }
    }

    fn profile(&self) -> &Arc<Profile> {
        match self {
            Self::Loaded(profile) => profile,
            Self::Shipped(shipped) => shipped.compile(),
        }
    }

    fn is(&self, profile: &Arc<Profile>) -> bool {
        match self {
            Self::Loaded(own) => Arc::ptr_eq(own, profile),
            Self::Shipped(shipped) => shipped.compiled().is_some_and(|own| Arc::ptr_eq(own, profile)),
        }
    }
}

impl FromIterator<Profile> for Profiles {
    fn from_iter<T: IntoIterator<Item = Profile>>(profiles: T) -> Self {
        Self { in_memory: profiles.into_iter().map(Arc::new).collect(), ..Self::default() }
    }
}
