//! The one rule for comparing names.

use std::borrow::Cow;

use icu_normalizer::ComposingNormalizerBorrowed;

/// Returns the form in which names are compared.
pub fn fold(text: &str) -> String {
    unify(text.trim()).to_ascii_lowercase()
}

/// Gives one spelling to texts beyond ASCII that read alike.
///
/// They may differ in case, in whether an accent is apart from its letter, or by a no-break space. ASCII text is
/// returned as it is, so compare the results without regard to ASCII case.
pub fn unify(text: &str) -> Cow<'_, str> {
    if text.is_ascii() {
        return text.into();
    }
    // Which sigma a capital becomes depends on what follows it, and in a pattern that is not known.
    let lower = text.to_lowercase().replace('ς', "σ").replace('\u{a0}', " ");
    ComposingNormalizerBorrowed::new_nfc().normalize(&lower).into_owned().into()
}
