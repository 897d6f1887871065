//! Named tokens, as `tokens.json` keeps them. That the file exists means that a token is required.

use bmahs_device::unix_time;
use serde::{Deserialize, Serialize};

use super::{Hash, generate_token, store::Stored};
use crate::{
    config::{Secret, Setting},
    policy::Rights,
};

const MAX_NAME: usize = 32;

#[derive(Default, Serialize, Deserialize)]
pub struct Tokens {
    pub tokens: Vec<Named>,
    /// For the console alone. They have a list of their own, so that nothing can take one for an agent's.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub operators: Vec<Operator>,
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

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Operator {
    pub name: String,
    #[serde(rename = "sha256")]
    pub hash: Hash,
    pub created: u64,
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
        let (secret, hash) = self.secret_for(name)?;
        let token = Named { name: name.into(), hash, created: unix_time(), read_only, allow, deny };
        token.rights()?;
        self.tokens.push(token);
        Ok(secret)
    }

    pub fn add_operator(&mut self, name: &str) -> Result<Secret, String> {
        let (secret, hash) = self.secret_for(name)?;
        self.operators.push(Operator { name: name.into(), hash, created: unix_time() });
        Ok(secret)
    }

    pub fn revoke(&mut self, name: &str) -> Result<(), String> {
        let revoked = self.tokens.extract_if(.., |token| token.name.eq_ignore_ascii_case(name)).count()
            + self.operators.extract_if(.., |token| token.name.eq_ignore_ascii_case(name)).count();
        if revoked == 0 { Err(format!("no token is named {name:?}; `token list` shows them")) } else { Ok(()) }
    }

    fn secret_for(&self, name: &str) -> Result<(Secret, Hash), String> {
        // It becomes part of an agent id, in which two hyphens separate the parts.
        let is_word = |word: &str| !word.is_empty() && word.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'_');
        if name.len() > MAX_NAME || !name.split('-').all(is_word) {
            return Err(format!("a token's name has up to {MAX_NAME} letters, digits, `_` and single inner hyphens"));
        }
        let mut names =
            self.tokens.iter().map(|token| &token.name).chain(self.operators.iter().map(|token| &token.name));
        if let Some(taken) = names.find(|taken| taken.eq_ignore_ascii_case(name)) {
            return Err(format!("there is a token named {taken} already; revoke it first"));
        }
        let secret = generate_token();
        let hash = Hash::of(secret.expose());
        Ok((secret, hash))
    }
}

impl Named {
    pub fn rights(&self) -> Result<Rights, String> {
        let globs = |patterns: &Vec<String>| Vec::from_items(patterns.clone());
        Ok(Rights { read_only: self.read_only, allow: globs(&self.allow)?, deny: globs(&self.deny)? })
    }
}
