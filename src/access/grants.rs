//! OAuth grants, as `grants.json` keeps them. A grant has no rights of its own: it borrows its approver's.

use bmahs_device::random_hex;
use bmahs_protocol::DeviceId;
use serde::{Deserialize, Serialize};

use super::{Credential, Hash, generate_token, store::Stored};
use crate::config::Secret;

pub const ACCESS_SECONDS: u64 = 3600;
const REFRESH_SECONDS: u64 = 30 * 24 * 3600;
/// How long a refresh token may be used again. Hosted clients refresh once for each of several parallel calls.
const GRACE_SECONDS: u64 = 120;
/// Past this, a grant's oldest pair of tokens makes room.
const MAX_EARLIER: usize = 64;
/// Past this, an approver's longest unused grant makes room.
const MAX_PER_APPROVER: usize = 64;

#[derive(Default, Serialize, Deserialize)]
pub struct Grants {
    /// The most recently renewed comes last.
    pub grants: Vec<Grant>,
}

#[derive(Serialize, Deserialize)]
pub struct Grant {
    /// The hash of the part that all of its refresh tokens share.
    pub id: Hash,
    pub name: String,
    /// The id of the credential with which the operator approved it.
    pub approver: Hash,
    /// Whether that is the shared token, which no file knows.
    pub by_shared: bool,
    pub client_id: String,
    pub audience: String,
    #[serde(flatten)]
    latest: Pair,
    /// The pairs before the latest of which a token still works, oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    earlier: Vec<Pair>,
}

/// An access token and the refresh token that came with it.
#[derive(Serialize, Deserialize)]
struct Pair {
    issued: u64,
    access: Hash,
    refresh: Hash,
    /// When the refresh token was first used.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    spent: Option<u64>,
}

pub struct Issued {
    pub access: Secret,
    pub refresh: Secret,
}

impl Stored for Grants {
    const FILE: &str = "grants.json";
}

impl Grants {
    pub fn issue(&mut self, approver: &Credential, client_id: &str, client: &str, audience: &str, now: u64) -> Issued {
        self.grants.retain(|grant| grant.is_current(now));
        let mut siblings = (0..self.grants.len()).rev().filter(|index| self.grants[*index].approver == approver.id);
        if let Some(oldest) = siblings.nth(MAX_PER_APPROVER - 1) {
            self.grants.remove(oldest);
        }
        let family = format!("bmahs_refresh_{}", random_hex::<16>());
        let issued = Issued::new(&family);
        let slug = format!("{:.24}", &*DeviceId::from_name(client));
        let words = slug.split('-').filter(|word| !word.is_empty()).fold(String::new(), |all, word| all + word + "-");
        self.grants.push(Grant {
            id: Hash::of(family),
            name: format!("{}.{words}{}", approver.name.as_deref().unwrap_or("shared"), random_hex::<3>()),
            approver: approver.id,
            by_shared: approver.name.is_none(),
            client_id: client_id.into(),
            audience: audience.into(),
            latest: Pair::new(&issued, now),
            earlier: Vec::new(),
        });
        issued
    }

    /// The grant that `token` belongs to: one of its access tokens, or any refresh token that it has ever had.
    pub fn find(&self, token: &str) -> Option<&Grant> {
        let (hash, id) = (Hash::of(token), Hash::of(family(token)));
        let has_access = |grant: &Grant| grant.pairs().any(|pair| pair.access == hash);
        self.grants.iter().find(|grant| has_access(grant) || (token.contains('.') && grant.id == id))
    }

    /// Issues another pair, if `refresh` may still be used. No pair is voided, since we cannot tell which one the client
    /// will keep.
    pub fn renew(&mut self, refresh: &str, now: u64) -> Option<Issued> {
        let index = self.grants.iter().position(|grant| grant.is_renewed_by(refresh, now))?;
        let mut grant = self.grants.remove(index);
        let issued = Issued::new(family(refresh));
        grant.earlier.push(std::mem::replace(&mut grant.latest, Pair::new(&issued, now)));

        let used = Hash::of(refresh);
        if let Some(pair) = grant.earlier.iter_mut().find(|pair| pair.refresh == used) {
            pair.spent.get_or_insert(now);
        }
        grant.earlier.retain(|pair| now < pair.access_end() || pair.may_refresh(now));
        if grant.earlier.len() > MAX_EARLIER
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

impl Grant {
    pub fn is_renewed_by(&self, refresh: &str, now: u64) -> bool {
        let refresh = Hash::of(refresh);
        self.pairs().any(|pair| pair.refresh == refresh && pair.may_refresh(now))
    }

    /// Returns each access token with the time at which it runs out.
    pub(super) fn access_tokens(&self) -> impl Iterator<Item = (Hash, u64)> {
        self.pairs().map(|pair| (pair.access, pair.access_end()))
    }

    /// Returns when it was made or last renewed.
    pub fn issued(&self) -> u64 {
        self.latest.issued
    }

    /// When it lapses, unless it is renewed before.
    pub fn end(&self) -> u64 {
        self.latest.issued + REFRESH_SECONDS
    }

    pub fn is_current(&self, now: u64) -> bool {
        now < self.end()
    }

    fn pairs(&self) -> impl Iterator<Item = &Pair> {
        self.earlier.iter().chain([&self.latest])
    }
}

impl Pair {
    fn new(tokens: &Issued, now: u64) -> Self {
        let access = Hash::of(tokens.access.expose());
        Self { issued: now, access, refresh: Hash::of(tokens.refresh.expose()), spent: None }
    }

    fn access_end(&self) -> u64 {
        self.issued + ACCESS_SECONDS
    }

    fn may_refresh(&self, now: u64) -> bool {
        match self.spent {
            Some(spent) => now < spent + GRACE_SECONDS,
            None => now < self.issued + REFRESH_SECONDS,
        }
    }
}

impl Issued {
    fn new(family: &str) -> Self {
        Self { access: generate_token(), refresh: Secret::new(format!("{family}.{}", random_hex::<32>())) }
    }
}

fn family(refresh: &str) -> &str {
    refresh.split_once('.').map_or(refresh, |(family, _)| family)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::access::unnamed;

    fn granted() -> (Grants, Issued) {
        let mut grants = Grants::default();
        let issued = grants.issue(&unnamed(Hash::of("shared")), "id", "App", "https://home.example/mcp", 0);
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
        for _ in 0..3 * MAX_EARLIER {
            assert!(grants.renew(first.refresh.expose(), 10).is_some());
        }
        assert_eq!(grants.grants[0].earlier.len(), MAX_EARLIER);
    }
}
