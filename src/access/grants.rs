//! OAuth grants, as `grants.json` keeps them. A grant has no rights of its own: it borrows its approver's.

use bmahs_device::random_hex;
use bmahs_gateway::state::FileContent;
use bmahs_protocol::DeviceId;
use serde::{Deserialize, Serialize};

use super::{Credential, Sha256Hash, generate_token};
use crate::config::Secret;

pub const ACCESS_TOKEN_SECONDS: u64 = 3600;
const REFRESH_TOKEN_SECONDS: u64 = 30 * 24 * 3600;
/// A refresh token may be used again for this long. Hosted clients refresh once for each of several parallel calls.
const GRACE_SECONDS: u64 = 120;
/// Past this, a grant's oldest pair of tokens makes room.
const MAX_EARLIER_PAIRS: usize = 64;
/// Past this, an approver's longest unused grant makes room.
const MAX_PER_APPROVER: usize = 64;

#[derive(Default, Serialize, Deserialize)]
pub struct Grants {
    /// The most recently renewed comes last.
    pub grants: Vec<OAuthGrant>,
}

#[derive(Serialize, Deserialize)]
pub struct OAuthGrant {
    /// This is the hash of the token family, which is the prefix that all of its refresh tokens share.
    pub id: Sha256Hash,
    pub name: String,
    /// This is the id of the credential with which the operator approved it.
    pub approver: Sha256Hash,
    /// This is true if the approver is the shared token, which is in no file.
    pub by_shared: bool,
    pub client_id: String,
    pub audience: String,
    #[serde(flatten)]
    latest: TokenPair,
    /// These are the pairs before the latest of which a token still works, oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    earlier: Vec<TokenPair>,
}

/// Holds the hashes of an access token and of the refresh token that came with it.
#[derive(Serialize, Deserialize)]
struct TokenPair {
    issued: u64,
    access: Sha256Hash,
    refresh: Sha256Hash,
    /// This is when the refresh token was first used.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    spent: Option<u64>,
}

pub struct IssuedTokens {
    pub access: Secret,
    pub refresh: Secret,
}

impl FileContent for Grants {
    const FILE: &str = "grants.json";
}

impl Grants {
    pub fn issue(
        &mut self,
        approver: &Credential,
        client_id: &str,
        client: &str,
        audience: &str,
        now: u64,
    ) -> IssuedTokens {
        self.grants.retain(|grant| grant.is_current(now));
        let mut newest_first = self.grants.iter().enumerate().rev().filter(|(_, grant)| grant.approver == approver.id);
        if let Some((index, _)) = newest_first.nth(MAX_PER_APPROVER - 1) {
            self.grants.remove(index);
        }
        let family = format!("bmahs_refresh_{}", random_hex::<16>());
        let issued = IssuedTokens::new(&family);
        self.grants.push(OAuthGrant {
            id: Sha256Hash::of(family),
            name: generate_name(approver, client),
            approver: approver.id,
            by_shared: approver.name.is_none(),
            client_id: client_id.into(),
            audience: audience.into(),
            latest: TokenPair::new(&issued, now),
            earlier: Vec::new(),
        });
        issued
    }

    /// Returns the grant of an access token, or of any refresh token that the grant has ever had.
    pub fn find(&self, token: &str) -> Option<&OAuthGrant> {
        let hash = Sha256Hash::of(token);
        let family_id = Sha256Hash::of(family_of(token));
        let is_refresh_token = token.contains('.');
        let has_access = |grant: &OAuthGrant| grant.pairs().any(|pair| pair.access == hash);
        self.grants.iter().find(|grant| has_access(grant) || (is_refresh_token && grant.id == family_id))
    }

    /// Issues another pair, if `refresh` may still be used. No pair is voided, since we cannot tell which one the
    /// client will keep.
    pub fn renew(&mut self, refresh: &str, now: u64) -> Option<IssuedTokens> {
        let index = self.grants.iter().position(|grant| grant.is_renewed_by(refresh, now))?;
        let mut grant = self.grants.remove(index);
        let issued = IssuedTokens::new(family_of(refresh));
        let previous = std::mem::replace(&mut grant.latest, TokenPair::new(&issued, now));
        grant.earlier.push(previous);

        let used = Sha256Hash::of(refresh);
        if let Some(pair) = grant.earlier.iter_mut().find(|pair| pair.refresh == used) {
            pair.spent.get_or_insert(now);
        }
        grant.earlier.retain(|pair| now < pair.access_expiry() || pair.may_refresh(now));
        if grant.earlier.len() > MAX_EARLIER_PAIRS
            && let Some(oldest) = grant.earlier.iter().position(|pair| pair.refresh != used)
        {
            grant.earlier.remove(oldest);
        }
        self.grants.push(grant);
        Some(issued)
    }

    pub fn revoke(&mut self, name: &str) -> Result<(), String> {
        let revoked = self.grants.extract_if(.., |grant| grant.name.eq_ignore_ascii_case(name)).count();
        if revoked == 0 { Err(format!("no grant is named {name:?}; `token list` shows them")) } else { Ok(()) }
    }
}

impl OAuthGrant {
    pub fn is_renewed_by(&self, refresh: &str, now: u64) -> bool {
        let refresh = Sha256Hash::of(refresh);
        self.pairs().any(|pair| pair.refresh == refresh && pair.may_refresh(now))
    }

    /// Returns each access token with the time at which it runs out.
    pub(super) fn access_tokens(&self) -> impl Iterator<Item = (Sha256Hash, u64)> {
        self.pairs().map(|pair| (pair.access, pair.access_expiry()))
    }

    /// Returns when it was made or last renewed.
    pub fn issued(&self) -> u64 {
        self.latest.issued
    }

    /// Returns when it lapses, unless it is renewed before.
    pub fn end(&self) -> u64 {
        self.latest.issued + REFRESH_TOKEN_SECONDS
    }

    pub fn is_current(&self, now: u64) -> bool {
        now < self.end()
    }

    fn pairs(&self) -> impl Iterator<Item = &TokenPair> {
        self.earlier.iter().chain([&self.latest])
    }
}

impl TokenPair {
    fn new(tokens: &IssuedTokens, now: u64) -> Self {
        let access = Sha256Hash::of(tokens.access.expose());
        Self { issued: now, access, refresh: Sha256Hash::of(tokens.refresh.expose()), spent: None }
    }

    fn access_expiry(&self) -> u64 {
        self.issued + ACCESS_TOKEN_SECONDS
    }

    fn may_refresh(&self, now: u64) -> bool {
        match self.spent {
            Some(spent) => now < spent + GRACE_SECONDS,
            None => now < self.issued + REFRESH_TOKEN_SECONDS,
        }
    }
}

impl IssuedTokens {
    fn new(family: &str) -> Self {
        Self { access: generate_token(), refresh: Secret::new(format!("{family}.{}", random_hex::<32>())) }
    }
}

/// Makes a name such as `kitchen.my-app-1a2b3c`. It becomes part of an agent id, so it never has two hyphens in a row.
fn generate_name(approver: &Credential, client: &str) -> String {
    let slug = format!("{:.24}", &*DeviceId::from_name(client));
    let suffix = random_hex::<3>();
    let mut words: Vec<_> = slug.split('-').filter(|word| !word.is_empty()).collect();
    words.push(&suffix);
    format!("{}.{}", approver.name.as_deref().unwrap_or("shared"), words.join("-"))
}

fn family_of(refresh: &str) -> &str {
    refresh.split_once('.').map_or(refresh, |(family, _)| family)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::access::unnamed_credential;

    fn granted() -> (Grants, IssuedTokens) {
        let mut grants = Grants::default();
        let issued =
            grants.issue(&unnamed_credential(Sha256Hash::of("shared")), "id", "App", "https://home.example/mcp", 0);
        (grants, issued)
    }

    #[test]
    fn a_refresh_may_be_repeated_for_two_minutes_from_its_first_use() {
        let (mut grants, first) = granted();
        let pairs = [1000, 1060, 1119].map(|now| grants.renew(first.refresh.expose(), now).unwrap());
        assert!(grants.renew(first.refresh.expose(), 1120).is_none());
        for (pair, now) in pairs.iter().zip([5000, 9000, 90_000]) {
            assert!(grants.renew(pair.refresh.expose(), now).is_some());
        }
    }

    #[test]
    fn an_access_token_runs_out_by_itself_and_is_then_forgotten() {
        let (mut grants, first) = granted();
        let second = grants.renew(first.refresh.expose(), 10).unwrap();
        let ends = |grants: &Grants| Vec::from_iter(grants.grants[0].access_tokens().map(|(_, end)| end));
        assert_eq!(ends(&grants), [3600, 3610]);
        grants.renew(second.refresh.expose(), 3605).unwrap();
        assert_eq!(ends(&grants), [3610, 7205]);
    }

    #[test]
    fn a_burst_of_refreshes_neither_grows_the_grant_without_bound_nor_ends_it() {
        let (mut grants, first) = granted();
        for _ in 0..3 * MAX_EARLIER_PAIRS {
            assert!(grants.renew(first.refresh.expose(), 10).is_some());
        }
        assert_eq!(grants.grants[0].earlier.len(), MAX_EARLIER_PAIRS);
    }
}
