//! Every profile in force, and the files that they come from. Whatever reads a file blocks.

use std::{
    fs, io,
    path::{Path, PathBuf},
    sync::{Arc, LazyLock, OnceLock},
    time::SystemTime,
};

use bmahs_ble_decode::{
    Address, Advertisement,
    profile::{Origin, Profile, ProfileError},
    recognise,
};

use super::{load, parse};

/// Parsed when first needed, which on a machine without Bluetooth is never.
static SHIPPED: LazyLock<[Arc<Profile>; 4]> = LazyLock::new(|| {
    let files = [
        ("switchbot-bot.md", include_str!("../../profiles/switchbot-bot.md")),
        ("switchbot-curtain.md", include_str!("../../profiles/switchbot-curtain.md")),
        ("mi-flora.md", include_str!("../../profiles/mi-flora.md")),
        // Last, because many products offer this service beside their own.
        ("nordic-uart.md", include_str!("../../profiles/nordic-uart.md")),
    ];
    files.map(|(file, text)| {
        let profile = parse(file.as_ref(), text).expect("a test parses every shipped profile");
        Arc::new(profile.with_origin(Origin::Shipped))
    })
});

/// Endings that an editor or its user may give a profile by mistake. Notepad saves `p.md` as `p.md.txt`.
const LIKELY_SLIPS: [&str; 5] = ["txt", "rtf", "markdown", "yaml", "yml"];

/// Where profiles are read from.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Places {
    /// Files and folders that the operator names. Earlier ones come first.
    pub named: Vec<PathBuf>,
    /// The folder in the configuration directory. It need not exist.
    pub usual: Option<PathBuf>,
    /// The folder of drafts. It need not exist.
    pub drafts: Option<PathBuf>,
}

/// Profiles in order of precedence: the operator's, the shipped ones, and last the drafts.
#[derive(Clone, Debug, Default)]
pub struct Profiles {
    pub places: Places,
    /// What is wrong with the files. One that has gone wrong keeps its last good version in force.
    pub faults: Vec<ProfileError>,
    /// Files in the operator's folders that look like profiles, but are not read because of their names.
    pub misnamed: Vec<ProfileError>,
    /// Made in memory, and so never read again.
    given: Vec<Arc<Profile>>,
    files: Vec<File>,
    order: OnceLock<Vec<Arc<Profile>>>,
}

#[derive(Clone, Debug)]
struct File {
    found: Found,
    profile: Option<Arc<Profile>>,
}

#[derive(Clone, Debug, PartialEq)]
struct Found {
    path: PathBuf,
    origin: Origin,
    is_misnamed: bool,
    /// Its size and time, if it can be looked at.
    stamp: Option<(u64, Option<SystemTime>)>,
}

impl Profiles {
    /// Fails at the first mistake in one of the operator's files. A bad draft is only left out.
    pub fn load(places: Places) -> Result<Self, ProfileError> {
        let mut loaded = Self::default().reread(places);
        let drafts = loaded.places.drafts.as_deref();
        match loaded.faults.iter().position(|fault| drafts.is_none_or(|drafts| !fault.file.starts_with(drafts))) {
            Some(index) => Err(loaded.faults.swap_remove(index)),
            None => Ok(loaded),
        }
    }

    /// Whether a file has come, gone or changed. It reads none.
    pub fn is_stale(&self) -> bool {
        !self.places.find().iter().eq(self.files.iter().map(|file| &file.found))
    }

    /// The profiles that are in those places now. One whose text is the same is the same value.
    pub fn reread(&self, places: Places) -> Self {
        let mut new = Self { given: self.given.clone(), ..Self::default() };
        for found in places.find() {
            if found.is_misnamed {
                let warning =
                    ProfileError::whole(&found.path, "not read as a profile, because its name does not end in .md");
                if !self.misnamed.contains(&warning) {
                    tracing::warn!("{}", warning.to_string().replace(char::is_control, " "));
                }
                new.misnamed.push(warning);
                new.files.push(File { found, profile: None });
                continue;
            }
            let before =
                self.files.iter().find(|file| file.found.path == found.path && file.found.origin == found.origin);
            let before = before.and_then(|file| file.profile.clone());
            let profile = match load(&found.path) {
                Ok(profile) if before.as_ref().is_some_and(|before| before.text() == profile.text()) => before,
                Ok(profile) => Some(Arc::new(profile.with_origin(found.origin))),
                Err(fault) => {
                    new.faults.push(fault);
                    before
                }
            };
            let installed = profile.as_ref().filter(|_| found.origin == Origin::Installed);
            let first = installed.and_then(|it| new.of(Origin::Installed).find(|other| other.is_called(&it.name)));
            let clash = first.map(|first| format!("{} already has the name {:?}", first.file.display(), first.name));
            new.faults.extend(clash.map(|clash| ProfileError::whole(&found.path, clash)));
            new.files.push(File { found, profile });
        }
        Self { places, ..new }
    }

    /// Those in force. Of several with one name, that is the first.
    pub fn iter(&self) -> impl Iterator<Item = &Arc<Profile>> {
        let order = self.order.get_or_init(|| {
            let mut order: Vec<Arc<Profile>> = Vec::new();
            for profile in
                self.given.iter().chain(self.of(Origin::Installed)).chain(&*SHIPPED).chain(self.of(Origin::Draft))
            {
                if !order.iter().any(|earlier| earlier.is_called(&profile.name)) {
                    order.push(profile.clone());
                }
            }
            order
        });
        order.iter()
    }

    pub fn named(&self, name: &str) -> Option<&Arc<Profile>> {
        self.iter().find(|profile| profile.is_called(name))
    }

    /// The one that the operator means by a name, which is never a draft.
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
            let is_current = current.iter().copied().flatten().any(|it| Arc::ptr_eq(it, profile));
            let is_displaced =
                || profile.yields_to_sensors() && recognise(advertisement).is_some_and(|it| it.is_sensor());
            (is_current || profile.matches(address, advertisement)) && !is_displaced()
        })
    }

    /// Every readable file of that origin, in force or not.
    pub(super) fn of(&self, origin: Origin) -> impl Iterator<Item = &Arc<Profile>> {
        self.files.iter().filter(move |file| file.found.origin == origin).filter_map(|file| file.profile.as_ref())
    }
}

impl FromIterator<Profile> for Profiles {
    fn from_iter<T: IntoIterator<Item = Profile>>(profiles: T) -> Self {
        Self { given: profiles.into_iter().map(Arc::new).collect(), ..Self::default() }
    }
}

impl Places {
    fn find(&self) -> Vec<Found> {
        let mut found: Vec<Found> = Vec::new();
        let mut add = |path: PathBuf, origin, is_misnamed| {
            if !found.iter().any(|earlier| earlier.path == path) {
                let stamp = path.metadata().ok().map(|metadata| (metadata.len(), metadata.modified().ok()));
                found.push(Found { path, origin, is_misnamed, stamp });
            }
        };
        let usual = self.usual.iter().filter(|folder| folder.is_dir());
        for place in self.named.iter().chain(usual) {
            // A place that cannot be listed is taken for a file, and reading that tells what is wrong.
            let Ok(paths) = visible_files(place) else {
                add(place.clone(), Origin::Installed, false);
                continue;
            };
            for path in paths {
                if has_extension(&path, "md") {
                    add(path, Origin::Installed, false);
                } else if LIKELY_SLIPS.iter().any(|slip| has_extension(&path, slip)) && !self.named.contains(&path) {
                    add(path, Origin::Installed, true);
                }
            }
        }
        if let Some(folder) = &self.drafts {
            for path in files(folder).unwrap_or_default().into_iter().rev() {
                add(path, Origin::Draft, false);
            }
        }
        found
    }
}

/// Returns the `.md` files of a folder, in the order of their names.
pub(super) fn files(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut files = visible_files(folder)?;
    files.retain(|file| has_extension(file, "md"));
    Ok(files)
}

fn visible_files(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut files = fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    // Editors and macOS leave hidden files beside the real ones.
    files.retain(|file| {
        let stem = file.file_stem().unwrap_or_default().to_string_lossy().to_lowercase();
        !stem.starts_with('.') && stem != "readme"
    });
    files.sort();
    Ok(files)
}

fn has_extension(file: &Path, wanted: &str) -> bool {
    file.extension().is_some_and(|extension| extension.eq_ignore_ascii_case(wanted))
}
