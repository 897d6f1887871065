//! Writes commands for a shell, in which each word must stay text.

/// Joins the words of a command for this system's shell, which on Windows is PowerShell.
pub fn join(words: &[impl AsRef<str>]) -> String {
    let quoted: Vec<_> = words.iter().map(|word| quote(word.as_ref())).collect();
    quoted.join(" ")
}

/// Returns what has to come before a command so that it runs with this variable.
pub fn assignment(name: &str, value: &str) -> String {
    if cfg!(windows) {
        format!("$env:{name} = {}; ", powershell_string(value))
    } else {
        format!("{name}={} ", quote(value))
    }
}

/// Quotes one word if it needs that.
pub fn quote(word: &str) -> String {
    if cfg!(windows) {
        return powershell_word(word);
    }
    // Only a text with a NUL cannot be quoted, and no path, variable or id has one.
    shlex::try_quote(word).unwrap_or_default().into_owned()
}

/// Returns `text` as a string of PowerShell, which takes typographic quotes for plain ones.
pub fn powershell_string(text: &str) -> String {
    const QUOTES: [char; 5] = ['\'', '\u{2018}', '\u{2019}', '\u{201a}', '\u{201b}'];
    let mut escaped = String::new();
    for character in text.chars() {
        if QUOTES.contains(&character) {
            escaped.push(character);
        }
        escaped.push(character);
    }
    format!("'{escaped}'")
}

/// Quotes one word for PowerShell if it needs that. A bare `--` would be dropped, as would an empty word.
fn powershell_word(word: &str) -> String {
    let is_plain = !matches!(word, "" | "--") && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
    if is_plain { word.into() } else { powershell_string(word) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn powershell_takes_each_word_as_it_is() {
        let words = ["--scope", "--", "", r"C:\O'Neil’s $HOME\a.exe"].map(powershell_word);
        assert_eq!(words, ["--scope", "'--'", "''", r"'C:\O''Neil’’s $HOME\a.exe'"]);
    }
}
