//! Asks the person at the terminal, or reads what a pipe gives in their place.

use std::{
    error::Error,
    io::{self, IsTerminal, Read},
};

use super::output;

/// No more than this is read from a pipe, which is ample for a key in any encoding.
const MAX_KEY_INPUT: u64 = 1024;

/// Returns true if a person is there to answer. Input from a pipe is a program's.
pub fn is_at_terminal() -> bool {
    io::stdin().is_terminal() && io::stderr().is_terminal()
}

/// Asks a question at the terminal, and returns true if the answer is yes.
pub async fn yes_or_no(question: &str) -> bool {
    output::note(format_args!("{question} [y/N]"));
    match tokio::task::spawn_blocking(|| io::stdin().lines().next()).await {
        Ok(Some(Ok(line))) => ["y", "yes"].contains(&&*line.trim().to_lowercase()),
        _ => false,
    }
}

/// Asks for the key of `owner`, such as "sensor", without showing it, or reads it from standard input.
pub fn key(owner: &str) -> Result<String, Box<dyn Error>> {
    let text = if io::stdin().is_terminal() {
        rpassword::prompt_password(format!("The {owner}'s key (it is not shown): "))?
    } else {
        let mut bytes = Vec::new();
        io::stdin().take(MAX_KEY_INPUT).read_to_end(&mut bytes)?;
        // This follows a byte order mark, as PowerShell writes one.
        let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
        text.into_owned()
    };
    if text.trim().is_empty() {
        return Err("no key was given, so nothing has changed".into());
    }
    Ok(text)
}
