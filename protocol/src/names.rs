//! The one rule for comparing names.

use std::borrow::Cow;

use icu_normalizer::ComposingNormalizerBorrowed;

/// The form in which names are compared.
pub fn fold(text: &str) -> String {
    unify(text.trim()).to_ascii_lowercase()
}

/// One spelling for what reads alike beyond ASCII: either case, an accent apart from its letter, a no-break space.
pub fn unify(text: &str) -> Cow<'_, str> {
    if text.is_ascii() {
        return text.into();
    }
    // Which sigma a capital becomes depends on what follows it, and in a pattern that is not known.
    let lower = text.to_lowercase().replace('ς', "σ").replace('\u{a0}', " ");
    ComposingNormalizerBorrowed::new_nfc().normalize(&lower).into_owned().into()
}
