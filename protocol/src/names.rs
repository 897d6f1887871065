//! The one rule for comparing names.

use std::borrow::Cow;

use icu_normalizer::ComposingNormalizerBorrowed;

/// Returns the form in which names are compared.
pub fn fold(text: &str) -> String {
    unify(text).trim().to_ascii_lowercase()
}

/// Gives one spelling to texts that read alike.
///
/// They may differ in case, in whether an accent is apart from its letter, in their kind and number of spaces, or by
/// characters that do not show. ASCII text may keep its case, so compare the results without regard to that.
pub fn unify(text: &str) -> Cow<'_, str> {
    if text.is_ascii() && !text.contains("  ") {
        return text.into();
    }
    let mut shown = String::with_capacity(text.len());
    // Which sigma a capital becomes depends on what follows it, and in a pattern that is not known.
    for c in text.to_lowercase().replace('ς', "σ").chars() {
        if is_blank(c) {
            if !shown.ends_with(' ') {
                shown.push(' ');
            }
        } else if !is_invisible(c) {
            shown.push(c);
        }
    }
    ComposingNormalizerBorrowed::new_nfc().normalize(&shown).into_owned().into()
}

/// Returns true for a character that shows as a gap. Beside the spaces, the empty Braille cell and two Hangul fillers do.
fn is_blank(c: char) -> bool {
    c.is_whitespace() || matches!(c, '\u{2800}' | '\u{3164}' | '\u{ffa0}')
}

/// Returns true for what Unicode calls a default ignorable code point. Persian and emoji need some, so names may have them.
fn is_invisible(c: char) -> bool {
    matches!(
        c,
        '\u{ad}'
            | '\u{34f}'
            | '\u{61c}'
            | '\u{115f}'..='\u{1160}'
            | '\u{17b4}'..='\u{17b5}'
            | '\u{180b}'..='\u{180f}'
            | '\u{200b}'..='\u{200f}'
            | '\u{202a}'..='\u{202e}'
            | '\u{2060}'..='\u{206f}'
            | '\u{fe00}'..='\u{fe0f}'
            | '\u{feff}'
            | '\u{fff0}'..='\u{fff8}'
            | '\u{1bca0}'..='\u{1bca3}'
            | '\u{1d173}'..='\u{1d17a}'
            | '\u{e0000}'..='\u{e0fff}'
    )
}
