//! `setup --apply`: puts our entry into a client's file, which is the user's and must lose nothing.

use std::{
    error::Error,
    fs::{self, File},
    io::{self, ErrorKind},
    path::{Path, PathBuf},
};

use bmahs_gateway::state;
use bmahs_protocol::Fields;
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::{
    McpClient, POLICY_DOES_NOT_TRAVEL, SERVER_NAME,
    entry::{Entry, TOKEN_FILE_FLAG},
    launch::{Launch, path_for_client},
    old_entry::OldEntry,
};
use crate::front::cli::CommandEnv;

/// This folder of the state folder has a file for each entry that has a token.
const TOKEN_FOLDER: &str = "client-tokens";
/// This folder of the state folder has the backups. A client's file often holds secrets, and beside it a copy could
/// slip into a repository that ignores only the file itself.
const BACKUP_FOLDER: &str = "client-backups";
const MAX_LINKS: usize = 40;

/// A client's file, as it was when we read it.
struct ClientFile {
    path: PathBuf,
    /// This is where `path` leads, since many people link these files into a folder of their own.
    target: PathBuf,
    /// This is `None` if there is no such file yet.
    text: Option<String>,
}

/// Sets the client up, in its usual file or in `file`. Returns a sentence that says what was done.
pub fn run(
    client: McpClient,
    file: Option<&Path>,
    launch: &Launch,
    env: &CommandEnv,
) -> Result<String, Box<dyn Error>> {
    let path = match file {
        Some(file) => std::path::absolute(file)?,
        None => client.file().ok_or("there is no home folder; name the file with --file")?,
    };
    let shown = path.display().to_string();
    let left_alone = |why: String| format!("{shown} was left as it is: {why}");
    let file = ClientFile::read(path).map_err(left_alone)?;

    // Others can often read a client's file, and it may be in a repository. So a token has a private file.
    let mut entry = launch.entry(client);
    let state_dir = env.real_state_dir()?;
    let mut new_token = None;
    if let (Some(url), Some(token)) = (&launch.gateway, &launch.token) {
        let token_file = token_file(&state_dir, client, &file.path, &url.to_string());
        entry.args.extend([TOKEN_FILE_FLAG.into(), path_for_client(&token_file)?]);
        new_token = Some((token_file, token));
    }
    let edited = edit(client, file.text.as_deref().unwrap_or_default(), &entry, launch).map_err(left_alone)?;
    let backup_folder = state_dir.join(BACKUP_FOLDER).join(client.to_string());
    let mut about_token = String::new();
    if let Some((token_file, token)) = &new_token {
        let replaced = save_token(token_file, token.expose(), &backup_folder);
        about_token = match replaced.map_err(|error| left_alone(error.to_string()))? {
            Some(old) => format!(" The token is saved, and the old one is in {}; restart the client.", old.display()),
            None => " The token is saved; restart the client.".into(),
        };
    }
    let Some(edited) = edited else {
        return Ok(format!("{shown} has the entry already.{about_token}"));
    };
    let backup = file.replace(&edited, &backup_folder);
    Ok(match backup.map_err(|error| left_alone(error.to_string()))? {
        Some(backup) => format!("changed {shown}, and kept the old file as {}. Restart the client.", backup.display()),
        None => format!("made {shown}. Restart the client."),
    })
}

/// Saves a token, and returns where the one that it replaces is kept. A token is shown only once, and the new may be mistyped.
fn save_token(file: &Path, token: &str, backup_folder: &Path) -> io::Result<Option<PathBuf>> {
    let backup = match read_if_present(file)? {
        Some(old) if old != token.as_bytes() => Some(state::save_new(backup_folder, "token", "bak", &old)?),
        _ => None,
    };
    state::save(file, token.as_bytes())?;
    Ok(backup)
}

/// Returns the text with our entry in it, or `None` if it has that entry already.
fn edit(client: McpClient, text: &str, entry: &Entry, launch: &Launch) -> Result<Option<String>, String> {
    let old = client.syntax().read(text)?;
    let mut new = old.clone();
    let servers = table_at(&mut new, client.servers_key())?;
    let ours = table_at(servers, SERVER_NAME)?;
    if launch.leaves_policy_behind && !ours.is_empty() && !OldEntry::read(ours, &entry.command)?.is_remote() {
        return Err(format!("{POLICY_DOES_NOT_TRAVEL}, and remove the entry"));
    }
    *ours = entry.replacing(ours, client.has_typed_entries())?;
    if new == old { Ok(None) } else { client.syntax().rewrite(text, &new).map(Some) }
}

fn table_at<'a>(fields: &'a mut Fields, key: &str) -> Result<&'a mut Fields, String> {
    match fields.entry(key).or_insert_with(|| Fields::new().into()) {
        Value::Object(table) => Ok(table),
        _ => Err(format!("its `{key}` does not hold keys and values")),
    }
}

/// Returns where the token of one entry is kept. The name depends on the URL, so that no other gateway gets it.
fn token_file(state_dir: &Path, client: McpClient, client_file: &Path, url: &str) -> PathBuf {
    let hash = Sha256::digest(format!("{}\n{url}", client_file.display()));
    state_dir.join(TOKEN_FOLDER).join(format!("{client}-{}", hex::encode(&hash[..16])))
}

impl ClientFile {
    fn read(path: PathBuf) -> Result<Self, String> {
        let text = match read_if_present(&path).map_err(|error| error.to_string())? {
            Some(bytes) if bytes.starts_with(b"\xff\xfe") || bytes.starts_with(b"\xfe\xff") => {
                return Err("it is in UTF-16; save it as UTF-8".into());
            }
            Some(bytes) => Some(String::from_utf8(bytes).map_err(|_| "it is not in UTF-8")?),
            None => None,
        };
        // A link to a file that does not exist yet is followed too, which `canonicalize` would not do.
        let mut target = path.clone();
        for _ in 0..MAX_LINKS {
            let Ok(next) = fs::read_link(&target) else { break };
            target = target.with_file_name("").join(next);
        }
        Ok(Self { path, target, text })
    }

    /// Replaces the file in one step, and returns the path of the backup if there was a file.
    fn replace(&self, text: &str, backup_folder: &Path) -> io::Result<Option<PathBuf>> {
        let staged = state::stage(&self.target, text.as_bytes())?;
        let Some(old_text) = &self.text else {
            staged.persist_noclobber(&self.target)?;
            return Ok(None);
        };
        let old = fs::metadata(&self.target)?;
        if old.permissions().readonly() {
            return Err(io::Error::other("it is read-only"));
        }
        #[cfg(unix)]
        {
            use std::os::unix::fs::{MetadataExt, fchown};
            fchown(staged.as_file(), Some(old.uid()), Some(old.gid()))?;
        }
        staged.as_file().set_permissions(old.permissions())?;
        let name = self.path.file_name().unwrap_or_default().to_string_lossy();
        let backup = state::save_new(backup_folder, &name, "bak", old_text.as_bytes())?;
        File::options().write(true).open(&backup)?.sync_all()?;
        state::sync_dir(backup_folder)?;
        // A client that is running may write its file at any time.
        if read_if_present(&self.target)?.as_deref() != Some(old_text.as_bytes()) {
            return Err(io::Error::other("another program changed it meanwhile; try again"));
        }
        staged.persist(&self.target)?;
        Ok(Some(backup))
    }
}

fn read_if_present(path: &Path) -> io::Result<Option<Vec<u8>>> {
    match fs::read(path) {
        Ok(bytes) => Ok(Some(bytes)),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error),
    }
}
