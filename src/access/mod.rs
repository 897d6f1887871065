//! Who may use a shared gateway: the shared token, named tokens, and the OAuth grants made with either.

mod grants;
mod tokens;

use std::{collections::HashMap, io, sync::Arc};

use bmahs_device::random_hex;
pub use bmahs_gateway::state::Store;
use bmahs_gateway::{policy::Rights, state::FileStamp};
use grants::OAuthGrant;
pub use grants::{ACCESS_TOKEN_SECONDS, Grants};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;
pub use tokens::{Named, Tokens, token_rights};

use crate::config::Secret;

/// Keeps the credentials of one running gateway in step with the files that other processes change.
pub struct CredentialStore {
    shared: Option<Sha256Hash>,
    tokens: Store<Tokens>,
    /// This is `None` while OAuth is off.
    grants: Option<GrantSource>,
    cache: Mutex<Cache>,
}

/// Says where a gateway finds its OAuth grants.
pub struct GrantSource {
    pub file: Store<Grants>,
    /// This is the gateway's public URL. A grant that was made for another does not count.
    pub audience: String,
}

struct Cache {
    /// These are the versions of the files from which `credentials` was read, if it has been.
    stamps: Option<FileStamps>,
    credentials: Arc<Credentials>,
}

#[derive(PartialEq)]
struct FileStamps {
    tokens: Option<FileStamp>,
    grants: Option<FileStamp>,
}

/// Holds all the credentials that are valid at one moment.
#[derive(Default)]
pub struct Credentials {
    /// A request without a token gets this one, until the first token is made.
    pub anonymous: Option<Arc<Credential>>,
    shared: Option<Arc<Credential>>,
    by_id: HashMap<Sha256Hash, Arc<Credential>>,
    /// This has each token that we generated, with the time at which it expires.
    by_token: HashMap<Sha256Hash, (Arc<Credential>, u64)>,
    /// This has the name of each operator's token. Those are no credentials: they open the console, and nothing else.
    operators: HashMap<Sha256Hash, String>,
}

/// A credential is the identity and the rights that a token proves.
#[derive(Debug, PartialEq)]
pub struct Credential {
    /// A token that is made again under an old name has a new id.
    pub id: Sha256Hash,
    /// This is `None` for the shared token, and for a request without a token.
    pub name: Option<String>,
    pub rights: Rights,
    pub is_grant: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CredentialKind {
    Shared,
    Named,
    Grant,
}

/// A SHA-256 hash is all that is kept of a token. Ours hold 256 random bits, so a slow hash would add nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Sha256Hash(#[serde(with = "hex")] [u8; 32]);

impl CredentialStore {
    pub fn new(shared: Option<&Secret>, tokens: Store<Tokens>, grants: Option<GrantSource>) -> Self {
        let shared = shared.map(|secret| Sha256Hash::of(secret.expose()));
        let anonymous = if shared.is_none() { Some(unnamed_credential(Sha256Hash::of(""))) } else { None };
        let credentials = Arc::new(Credentials { anonymous, ..Credentials::default() });
        Self { shared, tokens, grants, cache: Mutex::new(Cache { stamps: None, credentials }) }
    }

    /// Lets nobody in without a token, even before the first has been made.
    pub fn require_token(&mut self) {
        *self.cache.get_mut() = Cache { stamps: None, credentials: Arc::default() };
    }

    /// Returns the credentials. It looks at the files each time, so that a change holds from the next request.
    /// After an error the caller must let nobody in.
    pub fn current(&self) -> io::Result<Arc<Credentials>> {
        let grants = match &self.grants {
            Some(source) => source.file.stamp()?,
            None => None,
        };
        let stamps = Some(FileStamps { tokens: self.tokens.stamp()?, grants });
        let mut cache = self.cache.lock();
        if cache.stamps != stamps {
            cache.credentials = Arc::new(self.read(&cache.credentials)?);
            cache.stamps = stamps;
        }
        Ok(cache.credentials.clone())
    }

    fn read(&self, previous: &Credentials) -> io::Result<Credentials> {
        let stored = self.tokens.read()?;
        let mut credentials = Credentials { shared: self.shared.map(unnamed_credential), ..Credentials::default() };
        // Once a token has been required, one stays required, even if the file is deleted.
        if stored.is_none() {
            credentials.anonymous = previous.anonymous.clone();
        }
        for credential in credentials.anonymous.iter().chain(&credentials.shared) {
            credentials.by_id.insert(credential.id, credential.clone());
        }

        let Tokens { tokens, operators } = stored.unwrap_or_default();
        for token in operators {
            credentials.operators.insert(token.hash, token.name);
        }
        for token in tokens {
            let rights = token.rights().map_err(|problem| self.tokens.damaged(problem))?;
            let credential = Credential { id: token.hash, name: Some(token.name), rights, is_grant: false };
            credentials.add(credential, [(token.hash, u64::MAX)]);
        }
        if let Some(source) = &self.grants {
            for grant in source.file.read()?.unwrap_or_default().grants {
                if grant.audience == source.audience {
                    credentials.add_grant(&grant);
                }
            }
        }
        Ok(credentials)
    }
}

impl Credentials {
    /// Returns the credential behind a token that we generated. The time that this takes depends on the hash alone.
    pub fn by_token(&self, token: &Sha256Hash, now: u64) -> Option<Arc<Credential>> {
        let (credential, expires_at) = self.by_token.get(token)?;
        if now < *expires_at { Some(credential.clone()) } else { None }
    }

    /// Returns the shared credential, if this is its token. A person chose that token, so it might be guessed.
    pub fn by_shared_token(&self, token: &Sha256Hash) -> Option<Arc<Credential>> {
        let shared = self.shared.as_ref()?;
        let is_match = bool::from(shared.id.0.ct_eq(&token.0));
        if is_match { Some(shared.clone()) } else { None }
    }

    /// Returns the credential with this id, unless it has been revoked.
    pub fn by_id(&self, id: &Sha256Hash) -> Option<&Credential> {
        self.by_id.get(id).map(Arc::as_ref)
    }

    /// Returns true if `credential` has been neither revoked nor changed.
    pub fn contains(&self, credential: &Credential) -> bool {
        self.by_id(&credential.id) == Some(credential)
    }

    /// Returns the name of the operator whose token this is.
    pub fn operator_name(&self, token: &Sha256Hash) -> Option<&str> {
        self.operators.get(token).map(String::as_str)
    }

    /// Adds a grant with the rights of its approver. It is left out if that has been revoked.
    fn add_grant(&mut self, grant: &OAuthGrant) {
        let Some(approver) = self.by_id(&grant.approver) else { return };
        let rights = approver.rights.clone();
        let credential = Credential { id: grant.id, name: Some(grant.name.clone()), rights, is_grant: true };
        self.add(credential, grant.access_tokens());
    }

    fn add(&mut self, credential: Credential, tokens: impl IntoIterator<Item = (Sha256Hash, u64)>) {
        let credential = Arc::new(credential);
        self.by_id.insert(credential.id, credential.clone());
        for (token, expires_at) in tokens {
            self.by_token.insert(token, (credential.clone(), expires_at));
        }
    }
}

impl Credential {
    /// Returns the text by which a rule remembers this credential. A request without a token has nothing to revoke.
    pub fn stored_id(&self) -> Option<String> {
        let kind = match self.name {
            None if self.id == Sha256Hash::of("") => return None,
            None => CredentialKind::Shared,
            Some(_) if self.is_grant => CredentialKind::Grant,
            Some(_) => CredentialKind::Named,
        };
        Some(serde_json::json!([kind, self.id]).to_string())
    }
}

impl CredentialKind {
    /// Reads what [`Credential::stored_id`] has returned.
    pub fn parse_stored_id(text: &str) -> Option<(Self, Sha256Hash)> {
        serde_json::from_str(text).ok()
    }
}

impl Sha256Hash {
    pub fn of(token: impl AsRef<[u8]>) -> Self {
        Self(Sha256::digest(token).into())
    }
}

/// Makes a token. Its prefix lets a scanner, or a person, recognise one that has leaked.
fn generate_token() -> Secret {
    Secret::new(format!("bmahs_{}", random_hex::<32>()))
}

fn unnamed_credential(id: Sha256Hash) -> Arc<Credential> {
    Arc::new(Credential { id, name: None, rights: Rights::default(), is_grant: false })
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    const URL: &str = "https://gateway.example/mcp";

    fn store_at(dir: &Path, url: &str) -> CredentialStore {
        CredentialStore::new(None, Store::new(dir), Some(GrantSource { file: Store::new(dir), audience: url.into() }))
    }

    fn add(dir: &Path, name: &str) -> Sha256Hash {
        let adding = |tokens: &mut Tokens| tokens.add(name, true, Vec::new(), Vec::new());
        Sha256Hash::of(Store::new(dir).update(adding).unwrap().expose())
    }

    #[test]
    fn the_first_token_closes_the_gateway_for_good() {
        let dir = tempfile::tempdir().unwrap();
        let store = store_at(dir.path(), URL);
        assert!(store.current().unwrap().anonymous.is_some());
        let token = add(dir.path(), "kitchen");
        assert!(store.current().unwrap().by_token(&token, 0).unwrap().rights.read_only);
        std::fs::remove_file(dir.path().join("tokens.json")).unwrap();
        let credentials = store.current().unwrap();
        assert!(credentials.anonymous.is_none() && credentials.by_token(&token, 0).is_none());
    }

    #[test]
    fn a_file_without_operators_keeps_its_tokens_when_one_is_added() {
        let dir = tempfile::tempdir().unwrap();
        let hash = Sha256Hash::of("bmahs_old");
        let token = serde_json::json!({
            "name": "kids", "sha256": hash, "created": 1, "read_only": true, "allow": ["room:a"], "deny": [],
        });
        std::fs::write(dir.path().join("tokens.json"), format!(r#"{{"version":1,"tokens":[{token}]}}"#)).unwrap();
        Store::new(dir.path()).update(|tokens: &mut Tokens| tokens.add_operator("ann")).unwrap();
        let credentials = store_at(dir.path(), URL).current().unwrap();
        assert_eq!(credentials.by_token(&hash, 0).unwrap().rights.allow[0].as_str(), "room:a");
        assert_eq!(credentials.operator_name(&hash), None);
    }

    #[test]
    fn a_grant_has_its_tokens_rights_for_an_hour_at_one_url() {
        let dir = tempfile::tempdir().unwrap();
        let here = store_at(dir.path(), URL);
        let token = add(dir.path(), "kitchen");
        let credentials = here.current().unwrap();
        let issuing =
            |grants: &mut Grants| Ok(grants.issue(credentials.by_id(&token).unwrap(), "id", "My App", URL, 100));
        let granted = Sha256Hash::of(Store::new(dir.path()).update(issuing).unwrap().access.expose());

        let credential = here.current().unwrap().by_token(&granted, 3699).unwrap();
        assert!(credential.rights.read_only && credential.name.as_ref().unwrap().starts_with("kitchen.my-app-"));
        assert!(here.current().unwrap().by_token(&granted, 3700).is_none());
        assert!(store_at(dir.path(), "https://other.example/mcp").current().unwrap().by_token(&granted, 100).is_none());
    }
}
