//! Keeps a device's text from acting on whatever shows it.

use std::borrow::Cow;

/// Returns the text as one line with no control character, and none that reorders or hides what is around it.
pub fn plain(text: &str) -> Cow<'_, str> {
    if !text.contains(is_active) {
        return text.into();
    }
    let replace = |c: char| {
        if !is_active(c) {
            c
        } else if c.is_whitespace() {
            ' '
        } else {
            '\u{fffd}'
        }
    };
    text.chars().map(replace).collect()
}

/// Returns at most `bytes` of `text`, ending in an ellipsis if it was cut.
pub fn cut(text: &str, bytes: usize) -> Cow<'_, str> {
    if text.len() <= bytes {
        return text.into();
    }
    let end = text.floor_char_boundary(bytes.saturating_sub('…'.len_utf8()));
    format!("{}…", &text[..end]).into()
}

/// Makes the text [`plain`], and [`cut`]s it to `bytes`.
pub fn brief(text: &str, bytes: usize) -> String {
    // The first cut bounds the work. The second is needed because a replacement can be longer than what it replaces.
    let head = cut(text, bytes);
    cut(&plain(&head), bytes).into_owned()
}

/// Returns true for a character that could act on a terminal, or reorder or hide what is around it.
pub fn is_active(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}
