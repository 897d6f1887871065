//! Every profile in force, and the files that they come from. Whatever reads a file blocks.

use std::sync::{Arc, LazyLock, OnceLock};

use bmahs_ble_decode::{
    Address, Advertisement,
    profile::{Origin, Profile, ProfileError},
    recognise,
};

use super::{
    load, parse,
    paths::{ListedFile, ProfilePaths},
};

/// The shipped profiles are parsed when first needed, which on a machine without Bluetooth is never.
static SHIPPED: LazyLock<[Arc<Profile>; 4]> = LazyLock::new(|| {
    let files = [
        ("switchbot-bot.md", include_str!("../../profiles/switchbot-bot.md")),
        ("switchbot-curtain.md", include_str!("../../profiles/switchbot-curtain.md")),
        ("mi-flora.md", include_str!("../../profiles/mi-flora.md")),
        // This is last, because many products offer its service beside their own.
        ("nordic-uart.md", include_str!("../../profiles/nordic-uart.md")),
    ];
    files.map(|(file, text)| {
        let profile = parse(file.as_ref(), text).expect("a test parses every shipped profile");
        Arc::new(profile.with_origin(Origin::Shipped))
    })
});

/// Profiles in order of precedence: the operator's, the shipped ones, and last the drafts.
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
    in_force: OnceLock<Vec<Arc<Profile>>>,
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

    /// Returns those in force. Of several with one name, that is the first.
    pub fn iter(&self) -> impl Iterator<Item = &Arc<Profile>> {
        self.in_force.get_or_init(|| self.first_of_each_name()).iter()
    }

    pub fn named(&self, name: &str) -> Option<&Arc<Profile>> {
        self.iter().find(|profile| profile.is_called(name))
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
        self.iter().filter(move |profile| {
            let is_current = current.iter().copied().flatten().any(|current| Arc::ptr_eq(current, profile));
            if !is_current && !profile.matches(address, advertisement) {
                return false;
            }
            let gives_way =
                profile.yields_to_sensors() && recognise(advertisement).is_some_and(|identity| identity.is_sensor());
            !gives_way
        })
    }

    /// Returns the profile of every readable file of that origin, in force or not.
    pub(super) fn with_origin(&self, origin: Origin) -> impl Iterator<Item = &Arc<Profile>> {
        self.files.iter().filter(move |file| file.listed.origin == origin).filter_map(|file| file.profile.as_ref())
    }

    fn first_of_each_name(&self) -> Vec<Arc<Profile>> {
        let operators = self.in_memory.iter().chain(self.with_origin(Origin::Installed));
        let mut in_force: Vec<Arc<Profile>> = Vec::new();
        for profile in operators.chain(&*SHIPPED).chain(self.with_origin(Origin::Draft)) {
            if !in_force.iter().any(|earlier| earlier.is_called(&profile.name)) {
                in_force.push(profile.clone());
            }
        }
        in_force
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

impl FromIterator<Profile> for Profiles {
    fn from_iter<T: IntoIterator<Item = Profile>>(profiles: T) -> Self {
        Self { in_memory: profiles.into_iter().map(Arc::new).collect(), ..Self::default() }
    }
}
