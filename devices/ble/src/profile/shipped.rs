//! The profiles that are a part of this program. Each is compiled when it is first needed.

use std::sync::{Arc, LazyLock, OnceLock};

use bmahs_ble_decode::profile::{Origin, Profile};

use super::parse;

/// This has the name and the text of each file in `profiles/`. The build script writes the list.
pub const FILES: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/shipped.rs"));

/// On a machine without Bluetooth, not even the outlines are ever read.
pub static SHIPPED: LazyLock<Vec<ShippedProfile>> = LazyLock::new(|| {
    let profiles = FILES.iter().filter(|(file, _)| file.ends_with(".md"));
    profiles.map(|(file, text)| ShippedProfile::new(file, text)).collect()
});

#[derive(Debug)]
pub struct ShippedProfile {
    /// This has its name and its rules, and no readings or operations.
    pub outline: Profile,
    text: &'static str,
    compiled: OnceLock<Arc<Profile>>,
}

impl ShippedProfile {
    fn new(file: &str, text: &'static str) -> Self {
        let outline = Profile::parse_outline(file.as_ref(), text).expect("a test parses every shipped profile");
        Self { outline: outline.with_origin(Origin::Shipped), text, compiled: OnceLock::new() }
    }

    pub fn compile(&self) -> &Arc<Profile> {
        self.compiled.get_or_init(|| {
            let profile = parse(&self.outline.file, self.text).expect("a test parses every shipped profile");
            Arc::new(profile.with_origin(Origin::Shipped))
        })
    }

    /// Returns the whole profile, if something has needed it already.
    pub fn compiled(&self) -> Option<&Arc<Profile>> {
        self.compiled.get()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_outline_chooses_as_its_profile_does() {
        for shipped in &*SHIPPED {
            let choosing = |it: &Profile| format!("{} {} {:?}", it.name, it.is_generic, it.rules);
            assert!(shipped.outline.commands.is_empty() && !shipped.outline.rules.is_empty());
            assert_eq!(choosing(&shipped.outline), choosing(shipped.compile()));
        }
    }
}
