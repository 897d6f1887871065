//! Named tokens, as `tokens.json` keeps them. That the file exists means that a token is required.

use bmahs_device::unix_time;
use serde::{Deserialize, Serialize};

use super::{Hash, Secret, store::Stored};
use crate::{config::Setting, policy::Rights};

const MAX_NAME: usize = 32;

#[derive(Default, Serialize, Deserialize)]
pub struct Tokens {
    pub tokens: Vec<Named>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Named {
    pub name: String,
    #[serde(rename = "sha256")]
    pub hash: Hash,
    pub created: u64,
    pub read_only: bool,
    pub allow: Vec<String>,
    pub deny: Vec<String>,
}

impl Stored for Tokens {
    const FILE: &str = "tokens.json";
}

impl Tokens {
    pub fn add(
        &mut self,
        name: &str,
        read_only: bool,
        allow: Vec<String>,
        deny: Vec<String>,
    ) -> Result<Secret, String> {
        // It becomes part of an agent id, in which two hyphens separate the parts.
        let is_word = |word: &str| !word.is_empty() && word.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'_');
        if name.len() > MAX_NAME || !name.split('-').all(is_word) {
            return Err(format!("a token's name has up to {MAX_NAME} letters, digits, `_` and single inner hyphens"));
        }
        if let Some(taken) = self.tokens.iter().find(|token| token.name.eq_ignore_ascii_case(name)) {
            return Err(format!("there is a token named {} already; revoke it first", taken.name));
        }
        let secret = Secret::generate();
        let hash = Hash::of(secret.expose());
        let token = Named { name: name.into(), hash, created: unix_time(), read_only, allow, deny };
        token.rights()?;
        self.tokens.push(token);
        Ok(secret)
    }

    pub fn revoke(&mut self, name: &str) -> Result<(), String> {
        let revoked = self.tokens.extract_if(.., |token| token.name.eq_ignore_ascii_case(name)).count();
        if revoked == 0 { Err(format!("no token is named {name:?}; `token list` shows them")) } else { Ok(()) }
    }
}

impl Named {
    pub(super) fn rights(&self) -> Result<Rights, String> {
        let globs = |patterns: &Vec<String>| Vec::from_items(patterns.clone());
        Ok(Rights { read_only: self.read_only, allow: globs(&self.allow)?, deny: globs(&self.deny)? })
    }
}
