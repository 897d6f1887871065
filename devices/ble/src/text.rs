//! The error for a file that cannot be read as text.

use std::io;

/// Returns the error's own words, or the cure if the file is in another encoding.
pub fn unreadable(error: &io::Error) -> String {
    match error.kind() {
        io::ErrorKind::InvalidData => "it is not UTF-8 text. Save it as UTF-8, with Save As in Notepad or with \
                                       `Set-Content -Encoding utf8` in PowerShell"
            .to_owned(),
        _ => error.to_string(),
    }
}
