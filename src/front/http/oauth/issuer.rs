//! Our stored grants, as oxide-auth's flows want them.

use std::{
    cell::Cell,
    io,
    time::{Duration, UNIX_EPOCH},
};

use bmahs_device::unix_time;
use oxide_auth::primitives::{
    grant::{Extensions, Grant},
    issuer::{self, IssuedToken, RefreshedToken, TokenType},
};

use super::{AuthorizationServer, SCOPE, client::OAuthClient};
use crate::access::{ACCESS_TOKEN_SECONDS, Sha256Hash};

pub(super) struct Issuer<'a> {
    pub server: &'a AuthorizationServer,
    /// This is the client that the request claims to come from.
    pub client_id: String,
    /// This is set when nothing is issued because of a revocation. oxide-auth would report that as our own failure.
    pub is_revoked: &'a Cell<bool>,
}

/// Returns a credential's id in the form in which a code carries it.
pub(super) fn owner_id(approver: &Sha256Hash) -> String {
    serde_json::to_string(approver).unwrap_or_default()
}

impl issuer::Issuer for Issuer<'_> {
    fn issue(&mut self, grant: Grant) -> Result<IssuedToken, ()> {
        let AuthorizationServer { urls, auth, grants, .. } = self.server;
        let credentials = auth.credentials().map_err(drop)?;
        let approver_id = serde_json::from_str(&grant.owner_id).map_err(drop)?;
        let Some(approver) = credentials.by_id(&approver_id) else {
            self.is_revoked.set(true);
            return Err(());
        };
        let name = OAuthClient::from_id(&grant.client_id).ok_or(())?.name();
        let now = unix_time();
        // A grant's name is ASCII, so nothing would be left of a name in another script.
        let label = match grant.redirect_uri.host_str() {
            Some(host) if !name.contains(|c: char| c.is_ascii_alphanumeric()) => host,
            _ => &name,
        };
        let issued = grants.update(|grants| Ok(grants.issue(approver, &grant.client_id, label, &urls.resource, now)));
        let issued = issued.map_err(log_error)?;
        tracing::info!("{name:?} was approved with the token {}", approver.name.as_deref().unwrap_or("that is shared"));
        Ok(IssuedToken {
            token: issued.access.expose().into(),
            refresh: Some(issued.refresh.expose().into()),
            until: (UNIX_EPOCH + Duration::from_secs(now + ACCESS_TOKEN_SECONDS)).into(),
            token_type: TokenType::Bearer,
        })
    }

    fn refresh(&mut self, refresh: &str, _: Grant) -> Result<RefreshedToken, ()> {
        let now = unix_time();
        let Some(issued) = self.server.grants.update(|grants| Ok(grants.renew(refresh, now))).map_err(log_error)?
        else {
            self.is_revoked.set(true);
            return Err(());
        };
        Ok(RefreshedToken {
            token: issued.access.expose().into(),
            refresh: Some(issued.refresh.expose().into()),
            until: (UNIX_EPOCH + Duration::from_secs(now + ACCESS_TOKEN_SECONDS)).into(),
            token_type: TokenType::Bearer,
        })
    }

    /// No flow asks this, since the authenticator checks access tokens.
    fn recover_token(&self, _: &str) -> Result<Option<Grant>, ()> {
        Ok(None)
    }

    fn recover_refresh(&self, refresh: &str) -> Result<Option<Grant>, ()> {
        let AuthorizationServer { auth, grants: store, .. } = self.server;
        let credentials = auth.credentials().map_err(drop)?;
        let grants = store.read().map_err(log_error)?.unwrap_or_default();
        let Some(grant) = grants.find(refresh) else { return Ok(None) };
        let now = unix_time();
        let is_revoked = credentials.by_id(&grant.id).is_none();
        if grant.client_id != self.client_id || is_revoked || !grant.is_current(now) {
            return Ok(None);
        }
        if !grant.is_renewed_by(refresh, now) {
            // Two parties have this grant, and we cannot tell which is the thief (OAuth 2.1, 4.3.1).
            tracing::warn!("the grant {} is revoked, as a spent refresh token of it was used", grant.name);
            store.update(|grants| grants.revoke(&grant.name)).map_err(log_error)?;
            return Ok(None);
        }
        Ok(Some(Grant {
            owner_id: owner_id(&grant.approver),
            client_id: grant.client_id.clone(),
            scope: SCOPE.parse().map_err(drop)?,
            // A refresh redirects nowhere.
            redirect_uri: grant.audience.parse().map_err(drop)?,
            until: (UNIX_EPOCH + Duration::from_secs(grant.end())).into(),
            extensions: Extensions::new(),
        }))
    }
}

fn log_error(error: io::Error) {
    tracing::error!("{error}");
}
