//! Mistakes in a profile's file, and how each gets its line.

use serde_saphyr::Spanned;

/// This says what is wrong with a profile's file.
pub struct FileError {
    /// A check may leave this out. [`check_item`] then fills in the line of the item that was checked.
    pub line: Option<u64>,
    pub message: String,
}

impl FileError {
    pub fn at(line: u64, message: impl Into<String>) -> Self {
        Self { line: Some(line), message: message.into() }
    }
}

impl From<String> for FileError {
    fn from(message: String) -> Self {
        Self { line: None, message }
    }
}

impl From<&str> for FileError {
    fn from(message: &str) -> Self {
        Self { line: None, message: message.into() }
    }
}

/// Checks an item. An error gets the item's line, unless it has a more exact one.
pub fn check_item<T, U>(item: Spanned<T>, check: impl FnOnce(T) -> Result<U, FileError>) -> Result<U, FileError> {
    let item_line = item.referenced.line();
    check(item.value).map_err(|error| FileError::at(error.line.unwrap_or(item_line), error.message))
}

/// Checks the items of a list in their order, and stops at the first error.
pub fn check_each<T, U>(
    list: Vec<Spanned<T>>,
    mut check: impl FnMut(T) -> Result<U, FileError>,
) -> Result<Vec<U>, FileError> {
    list.into_iter().map(|item| check_item(item, &mut check)).collect()
}

/// Fails at the line of `item` unless the condition holds.
pub fn require<T>(item: &Spanned<T>, condition: bool, message: &str) -> Result<(), FileError> {
    if condition { Ok(()) } else { Err(FileError::at(item.referenced.line(), message)) }
}
