//! Writes the man pages and the shell completions. Run it as `cargo run --example manual FOLDER`.
//!
//! They are made here so that the program itself does not carry the code for them.

use std::{error::Error, fs, path::PathBuf};

use clap_complete::Shell;

fn main() -> Result<(), Box<dyn Error>> {
    let folder = PathBuf::from(std::env::args_os().nth(1).ok_or("name the folder to write to")?);
    let man = folder.join("man");
    let completions = folder.join("completions");
    fs::create_dir_all(&man)?;
    fs::create_dir_all(&completions)?;
    clap_mangen::generate_to(bmahs_mcp::front::cli::command(), man)?;
    for shell in [Shell::Bash, Shell::Fish, Shell::PowerShell, Shell::Zsh] {
        clap_complete::generate_to(shell, &mut bmahs_mcp::front::cli::command(), "bmahs-mcp", &completions)?;
    }
    // For bash, clap_complete 4.6 spells the hyphen in our name in two ways, so that no subcommand would match.
    let bash = completions.join("bmahs-mcp.bash");
    fs::write(&bash, fs::read_to_string(&bash)?.replace("bmahs__subcmd__mcp", "bmahs__mcp"))?;
    Ok(())
}
