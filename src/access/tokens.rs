//! Named tokens, as `tokens.json` keeps them. That the file exists means that a token is required.

use std::{io, path::Path};

use bmahs_device::unix_time;
use bmahs_gateway::{
    config::Setting,
    policy::Rights,
    state::{FileContent, Store},
};
use serde::{Deserialize, Serialize};

use super::{Sha256Hash, generate_token};
use crate::config::Secret;

const MAX_NAME: usize = 32;

#[derive(Default, Serialize, Deserialize)]
pub struct Tokens {
    pub tokens: Vec<Named>,
    /// These open the console alone. They have a list of their own, so that nothing can take one for an agent's.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub operators: Vec<OperatorToken>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Named {
    pub name: String,
    #[serde(rename = "sha256")]
    pub hash: Sha256Hash,
    pub created: u64,
    pub read_only: bool,
    pub allow: Vec<String>,
    pub deny: Vec<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct OperatorToken {
    pub name: String,
    #[serde(rename = "sha256")]
    pub hash: Sha256Hash,
    pub created: u64,
}

impl FileContent for Tokens {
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
        self.check_new_name(name)?;
        let secret = generate_token();
        let hash = Sha256Hash::of(secret.expose());
        let token = Named { name: name.into(), hash, created: unix_time(), read_only, allow, deny };
        // A pattern that cannot be read would later lock everyone out.
        token.rights()?;
        self.tokens.push(token);
        Ok(secret)
    }

    pub fn add_operator(&mut self, name: &str) -> Result<Secret, String> {
        self.check_new_name(name)?;
        let secret = generate_token();
        let hash = Sha256Hash::of(secret.expose());
        self.operators.push(OperatorToken { name: name.into(), hash, created: unix_time() });
        Ok(secret)
    }

    pub fn revoke(&mut self, name: &str) -> Result<(), String> {
        if self.find_name(name).is_none() {
            return Err(format!("no token is named {name:?}; `token list` shows them"));
        }
        self.tokens.retain(|token| !token.name.eq_ignore_ascii_case(name));
        self.operators.retain(|token| !token.name.eq_ignore_ascii_case(name));
        Ok(())
    }

    /// Returns the name of a token of either kind that differs from `name` in letter case at most.
    fn find_name(&self, name: &str) -> Option<&String> {
        let agents = self.tokens.iter().map(|token| &token.name);
        let operators = self.operators.iter().map(|token| &token.name);
        agents.chain(operators).find(|taken| taken.eq_ignore_ascii_case(name))
    }

    fn check_new_name(&self, name: &str) -> Result<(), String> {
        // The name becomes part of an agent id, in which two hyphens separate the parts.
        let is_word = |word: &str| !word.is_empty() && word.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'_');
        if name.len() > MAX_NAME || !name.split('-').all(is_word) {
            return Err(format!("a token's name has up to {MAX_NAME} letters, digits, `_` and single inner hyphens"));
        }
        if let Some(taken) = self.find_name(name) {
            return Err(format!("there is a token named {taken} already; revoke it first"));
        }
        Ok(())
    }
}

/// Reads the name and the rights of each agent's token in the state folder `dir`.
pub fn token_rights(dir: &Path) -> io::Result<Vec<(String, Rights)>> {
    let store = Store::<Tokens>::new(dir);
    let mut all = Vec::new();
    for token in store.read()?.unwrap_or_default().tokens {
        let rights = token.rights().map_err(|problem| store.damaged(problem))?;
        all.push((token.name, rights));
    }
    Ok(all)
}

impl Named {
    pub fn rights(&self) -> Result<Rights, String> {
        let globs = |patterns: &Vec<String>| Vec::from_items(patterns.clone());
        Ok(Rights { read_only: self.read_only, allow: globs(&self.allow)?, deny: globs(&self.deny)? })
    }
}
