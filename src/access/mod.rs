//! Who may use a shared gateway: the shared token, named tokens, and the OAuth grants made with either.

mod grants;
mod store;
mod tokens;

use std::{collections::HashMap, io, sync::Arc};

use bmahs_device::random_hex;
pub use grants::{ACCESS_SECONDS, Grant, Grants, Issued};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use store::Stamp;
pub use store::Store;
use subtle::ConstantTimeEq;
pub use tokens::{Named, Tokens};

use crate::{config::Secret, policy::Rights};

/// The credentials of one running gateway, kept in step with the files that other processes change.
pub struct Access {
    shared: Option<Hash>,
    tokens: Store<Tokens>,
    /// With the public URL, to which a grant is bound. `None` while OAuth is off.
    grants: Option<(Store<Grants>, String)>,
    current: Mutex<(Option<Stamps>, Arc<Keys>)>,
}

type Stamps = [Option<Stamp>; 2];

/// The credentials at one moment.
#[derive(Default)]
pub struct Keys {
    /// What a request without a token gets, until the first token is made.
    pub anonymous: Option<Arc<Credential>>,
    shared: Option<Arc<Credential>>,
    by_id: HashMap<Hash, Arc<Credential>>,
    /// Each token that we made, with the time at which it ends.
    by_token: HashMap<Hash, (Arc<Credential>, u64)>,
    /// The name of each operator's token. These are no credentials: they open the console, and nothing else.
    operators: HashMap<Hash, String>,
}

/// What a token proves.
#[derive(Debug, PartialEq)]
pub struct Credential {
    /// A token that is made again under an old name has a new one.
    pub id: Hash,
    /// `None` for the shared token, and for none.
    pub name: Option<String>,
    pub rights: Rights,
    pub is_grant: bool,
}

/// All that is kept of a token. Ours hold 256 random bits, so a slow hash would add nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Hash(#[serde(with = "hex")] [u8; 32]);

impl Access {
    pub fn new(shared: Option<&Secret>, tokens: Store<Tokens>, grants: Option<(Store<Grants>, String)>) -> Self {
        let shared = shared.map(|secret| Hash::of(secret.expose()));
        let anonymous = shared.is_none().then(|| unnamed(Hash::of("")));
        let keys = Keys { anonymous, ..Keys::default() };
        Self { shared, tokens, grants, current: Mutex::new((None, Arc::new(keys))) }
    }

    /// Looks at the files each time, so that a change holds from the next request. An error lets nobody in.
    pub fn keys(&self) -> io::Result<Arc<Keys>> {
        let grants = self.grants.as_ref().map(|(store, _)| store.stamp()).transpose()?;
        let stamps = Some([self.tokens.stamp()?, grants.flatten()]);
        let mut current = self.current.lock();
        if current.0 != stamps {
            *current = (stamps, Arc::new(self.read(current.1.anonymous.clone())?));
        }
        Ok(current.1.clone())
    }

    fn read(&self, anonymous: Option<Arc<Credential>>) -> io::Result<Keys> {
        let tokens = self.tokens.read()?;
        // Once closed it stays closed, even if the file is deleted.
        let anonymous = anonymous.filter(|_| tokens.is_none());
        let shared = self.shared.map(unnamed);
        let by_id = anonymous.iter().chain(&shared).map(|credential| (credential.id, credential.clone())).collect();
        let Tokens { tokens, operators } = tokens.unwrap_or_default();
        let operators = operators.into_iter().map(|token| (token.hash, token.name)).collect();
        let mut keys = Keys { anonymous, shared, by_id, by_token: HashMap::new(), operators };
        for token in tokens {
            let rights = token.rights().map_err(|problem| self.tokens.damaged(problem))?;
            let credential = Credential { id: token.hash, name: Some(token.name), rights, is_grant: false };
            keys.add(credential, [(token.hash, u64::MAX)]);
        }
        let Some((store, audience)) = &self.grants else { return Ok(keys) };
        for grant in store.read()?.unwrap_or_default().grants.into_iter().filter(|grant| grant.audience == *audience) {
            if let Some(rights) = keys.by_id.get(&grant.approver).map(|approver| approver.rights.clone()) {
                let credential = Credential { id: grant.id, name: Some(grant.name.clone()), rights, is_grant: true };
                keys.add(credential, grant.access_tokens());
            }
        }
        Ok(keys)
    }
}

impl Keys {
    /// The credential behind a token that we made. The time that this takes depends on the hash alone.
    pub fn made(&self, token: &Hash, now: u64) -> Option<Arc<Credential>> {
        self.by_token.get(token).filter(|(_, end)| now < *end).map(|(credential, _)| credential.clone())
    }

    /// The shared credential, if this is its token. A person chose that one, so it might be guessed.
    pub fn shared(&self, token: &Hash) -> Option<Arc<Credential>> {
        self.shared.clone().filter(|shared| shared.id.0.ct_eq(&token.0).into())
    }

    /// The name of the operator whose token this is.
    pub fn operator(&self, token: &Hash) -> Option<&str> {
        self.operators.get(token).map(String::as_str)
    }

    /// The credential with this id, unless it has been revoked.
    pub fn standing(&self, id: &Hash) -> Option<&Credential> {
        self.by_id.get(id).map(|credential| &**credential)
    }

    fn add(&mut self, credential: Credential, tokens: impl IntoIterator<Item = (Hash, u64)>) {
        let credential = Arc::new(credential);
        self.by_id.insert(credential.id, credential.clone());
        for (token, end) in tokens {
            self.by_token.insert(token, (credential.clone(), end));
        }
    }
}

impl Hash {
    pub fn of(token: impl AsRef<[u8]>) -> Self {
        Self(Sha256::digest(token).into())
    }
}

/// Makes a token. Its prefix lets a scanner, or a person, recognise one that has leaked.
fn generate_token() -> Secret {
    Secret::new(format!("bmahs_{}", random_hex::<32>()))
}

fn unnamed(id: Hash) -> Arc<Credential> {
    Arc::new(Credential { id, name: None, rights: Rights::default(), is_grant: false })
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    const URL: &str = "https://gateway.example/mcp";

    fn access(dir: &Path, url: &str) -> Access {
        Access::new(None, Store::new(dir), Some((Store::new(dir), url.into())))
    }

    fn add(dir: &Path, name: &str) -> Hash {
        let adding = |tokens: &mut Tokens| tokens.add(name, true, Vec::new(), Vec::new());
        Hash::of(Store::new(dir).update(adding).unwrap().expose())
    }

    #[test]
    fn the_first_token_closes_the_gateway_for_good() {
        let dir = tempfile::tempdir().unwrap();
        let access = access(dir.path(), URL);
        assert!(access.keys().unwrap().anonymous.is_some());
        let token = add(dir.path(), "kitchen");
        assert!(access.keys().unwrap().made(&token, 0).unwrap().rights.read_only);
        std::fs::remove_file(dir.path().join("tokens.json")).unwrap();
        let keys = access.keys().unwrap();
        assert!(keys.anonymous.is_none() && keys.made(&token, 0).is_none());
    }

    #[test]
    fn a_file_without_operators_keeps_its_tokens_when_one_is_added() {
        let dir = tempfile::tempdir().unwrap();
        let hash = Hash::of("bmahs_old");
        let token = serde_json::json!({
            "name": "kids", "sha256": hash, "created": 1, "read_only": true, "allow": ["room:a"], "deny": [],
        });
        std::fs::write(dir.path().join("tokens.json"), format!(r#"{{"version":1,"tokens":[{token}]}}"#)).unwrap();
        Store::new(dir.path()).update(|tokens: &mut Tokens| tokens.add_operator("ann")).unwrap();
        let keys = access(dir.path(), URL).keys().unwrap();
        assert_eq!(keys.made(&hash, 0).unwrap().rights.allow[0].as_str(), "room:a");
        assert_eq!(keys.operator(&hash), None);
    }

    #[test]
    fn a_grant_has_its_tokens_rights_for_an_hour_at_one_url() {
        let dir = tempfile::tempdir().unwrap();
        let (here, token) = (access(dir.path(), URL), add(dir.path(), "kitchen"));
        let keys = here.keys().unwrap();
        let issuing = |grants: &mut Grants| Ok(grants.issue(keys.standing(&token).unwrap(), "id", "My App", URL, 100));
        let granted = Hash::of(Store::new(dir.path()).update(issuing).unwrap().access.expose());

        let credential = here.keys().unwrap().made(&granted, 3699).unwrap();
        assert!(credential.rights.read_only && credential.name.as_ref().unwrap().starts_with("kitchen.my-app-"));
        assert!(here.keys().unwrap().made(&granted, 3700).is_none());
        assert!(access(dir.path(), "https://other.example/mcp").keys().unwrap().made(&granted, 100).is_none());
    }
}
