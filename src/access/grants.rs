//! OAuth grants, as `grants.json` keeps them. A grant has no rights of its own: it borrows its approver's.

use bmahs_device::random_hex;
use bmahs_protocol::DeviceId;
use serde::{Deserialize, Serialize};

use super::{Credential, Hash, Secret, store::Stored};

pub const ACCESS_SECONDS: u64 = 3600;
const REFRESH_SECONDS: u64 = 30 * 24 * 3600;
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
    /// When the current pair of tokens was made.
    pub issued: u64,
    pub(super) access: Hash,
    refresh: Hash,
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
            issued: now,
            access: Hash::of(issued.access.expose()),
            refresh: Hash::of(issued.refresh.expose()),
        });
        issued
    }

    /// The grant that `token` belongs to: its access token, or any refresh token that it has ever had.
    pub fn find(&self, token: &str) -> Option<&Grant> {
        let (hash, id) = (Hash::of(token), Hash::of(family(token)));
        self.grants.iter().find(|grant| grant.access == hash || (token.contains('.') && grant.id == id))
    }

    /// Replaces both tokens, if `refresh` is the latest.
    pub fn renew(&mut self, refresh: &str, now: u64) -> Option<Issued> {
        let mut grant = self.grants.extract_if(.., |grant| grant.is_renewed_by(refresh)).next()?;
        let issued = Issued::new(family(refresh));
        (grant.access, grant.refresh) = (Hash::of(issued.access.expose()), Hash::of(issued.refresh.expose()));
        grant.issued = now;
        self.grants.push(grant);
        Some(issued)
    }

    pub fn revoke(&mut self, name: &str) -> Result<(), String> {
        let revoked = self.grants.extract_if(.., |grant| grant.name.eq_ignore_ascii_case(name)).count();
        if revoked == 0 { Err(format!("no grant is named {name:?}; `token list` shows them")) } else { Ok(()) }
    }
}

impl Grant {
    pub fn is_renewed_by(&self, refresh: &str) -> bool {
        self.refresh == Hash::of(refresh)
    }

    /// When it lapses, unless it is renewed before.
    pub fn end(&self) -> u64 {
        self.issued + REFRESH_SECONDS
    }

    pub fn is_current(&self, now: u64) -> bool {
        now < self.end()
    }
}

impl Issued {
    fn new(family: &str) -> Self {
        Self { access: Secret::generate(), refresh: Secret(format!("{family}.{}", random_hex::<32>())) }
    }
}

fn family(refresh: &str) -> &str {
    refresh.split_once('.').map_or(refresh, |(family, _)| family)
}
