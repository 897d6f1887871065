//! Lists the files in `profiles/`, so that shipping a profile takes nothing but its file.

use std::{env, fmt::Write, fs, path::Path};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=profiles");
    let mut names = Vec::new();
    for entry in fs::read_dir("profiles")? {
        let name = entry?.file_name().to_string_lossy().into_owned();
        // Editors and file managers leave files of their own.
        if !name.starts_with('.') && (name.ends_with(".md") || name.ends_with(".lua")) {
            names.push(name);
        }
    }
    names.sort();
    let mut list = String::new();
    for name in names {
        writeln!(list, r#"({name:?}, include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/profiles/", {name:?}))),"#)?;
    }
    fs::write(Path::new(&env::var("OUT_DIR")?).join("shipped.rs"), format!("&[{list}]"))?;
    Ok(())
}
