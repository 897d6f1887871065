//! Registered clients. Anyone may register, so an id proves nothing and can simply spell out the registration:
//! nothing is stored, a flood pushes out no one, and a client outlives a restart.

use std::borrow::Cow;

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use bmahs_device::{random_hex, unix_time};
use bmahs_gateway::text;
use oxide_auth::primitives::{
    registrar::{BoundClient, ClientUrl, PreGrant, RegisteredUrl, Registrar, RegistrarError},
    scope::Scope,
};
use serde::Deserialize;
use serde_json::{Value, json};
use url::Url;

use super::SCOPE;
use crate::config::http::is_loopback;

const MAX_ID: usize = 2048;
const MAX_NAME: usize = 80;
/// A browser handles these schemes itself, so none is an app's own.
const BROWSER_SCHEMES: [&str; 10] =
    ["http", "javascript", "vbscript", "data", "blob", "file", "about", "ftp", "ws", "wss"];

#[derive(Deserialize)]
pub(super) struct OAuthClient {
    #[serde(rename = "client_name")]
    name: Option<String>,
    redirect_uris: Vec<String>,
}

/// Lets oxide-auth look clients up. It holds nothing, since an id is its own registration.
pub(super) struct ClientRegistrar;

/// Says why a registration is refused, in the terms of RFC 7591.
pub(super) struct RegistrationError {
    pub code: &'static str,
    pub description: &'static str,
}

impl OAuthClient {
    /// Returns the answer to a registration.
    pub fn register(metadata: &[u8]) -> Result<Value, RegistrationError> {
        let Ok(client) = serde_json::from_slice::<Self>(metadata) else {
            let description = "Send a JSON object with `redirect_uris` and `client_name`.";
            return Err(RegistrationError { code: "invalid_client_metadata", description });
        };
        if !client.has_safe_redirects() {
            let description = "Use HTTPS, HTTP on loopback or an app's scheme, with no fragment.";
            return Err(RegistrationError { code: "invalid_redirect_uri", description });
        }
        let name = client.name();
        let id = BASE64_URL_SAFE_NO_PAD.encode(json!([name, client.redirect_uris, random_hex::<4>()]).to_string());
        if id.len() > MAX_ID {
            return Err(RegistrationError {
                code: "invalid_client_metadata",
                description: "The redirect URIs are too long.",
            });
        }
        Ok(json!({
            "client_id": id,
            "client_id_issued_at": unix_time(),
            "client_name": name,
            "redirect_uris": client.redirect_uris,
            "token_endpoint_auth_method": "none",
            "grant_types": ["authorization_code", "refresh_token"],
            "response_types": ["code"],
        }))
    }

    /// Reads a client from its id. That is checked as a registration is, since anyone can write one.
    pub fn from_id(id: &str) -> Option<Self> {
        if id.len() > MAX_ID {
            return None;
        }
        let json = BASE64_URL_SAFE_NO_PAD.decode(id).ok()?;
        let (name, redirect_uris, _nonce): (_, _, String) = serde_json::from_slice(&json).ok()?;
        let client = Self { name, redirect_uris };
        if client.has_safe_redirects() { Some(client) } else { None }
    }

    pub fn name(&self) -> String {
        let name = self.name.as_deref().unwrap_or_default().trim();
        text::brief(if name.is_empty() { "Unnamed client" } else { name }, MAX_NAME)
    }

    fn has_safe_redirects(&self) -> bool {
        !self.redirect_uris.is_empty() && self.redirect_uris.iter().all(|uri| is_safe_redirect(uri))
    }

    /// Returns true if `requested` is exactly as registered, except that an app on loopback takes whichever port is
    /// free (RFC 8252, 7.3).
    fn allows_redirect(&self, requested: &str) -> bool {
        if self.redirect_uris.iter().any(|registered| registered == requested) {
            return true;
        }
        let Some(requested) = loopback_without_port(requested) else { return false };
        self.redirect_uris.iter().any(|registered| loopback_without_port(registered).as_ref() == Some(&requested))
    }
}

fn is_safe_redirect(uri: &str) -> bool {
    let Ok(url) = Url::parse(uri) else { return false };
    let has_extras = url.fragment().is_some() || !url.username().is_empty() || url.password().is_some();
    !has_extras && (is_loopback(&url) || !BROWSER_SCHEMES.contains(&url.scheme()))
}

/// Returns `uri` without its port, if it is on loopback.
fn loopback_without_port(uri: &str) -> Option<Url> {
    let mut url = Url::parse(uri).ok()?;
    if !is_loopback(&url) {
        return None;
    }
    url.set_port(None).ok()?;
    Some(url)
}

impl Registrar for ClientRegistrar {
    fn bound_redirect<'a>(&self, requested: ClientUrl<'a>) -> Result<BoundClient<'a>, RegistrarError> {
        let client = OAuthClient::from_id(&requested.client_id).ok_or(RegistrarError::Unspecified)?;
        let uri = match (&requested.redirect_uri, &client.redirect_uris[..]) {
            (Some(uri), _) if client.allows_redirect(uri.as_str()) => uri.as_str(),
            (None, [only]) => only,
            _ => return Err(RegistrarError::Unspecified),
        };
        let uri = RegisteredUrl::Semantic(uri.parse().map_err(|_| RegistrarError::Unspecified)?);
        Ok(BoundClient { client_id: requested.client_id, redirect_uri: Cow::Owned(uri) })
    }

    fn negotiate(&self, client: BoundClient, _: Option<Scope>) -> Result<PreGrant, RegistrarError> {
        let scope = SCOPE.parse().map_err(|_| RegistrarError::PrimitiveError)?;
        Ok(PreGrant { client_id: client.client_id.into(), redirect_uri: client.redirect_uri.into_owned(), scope })
    }

    fn check(&self, client_id: &str, _: Option<&[u8]>) -> Result<(), RegistrarError> {
        match OAuthClient::from_id(client_id) {
            Some(_) => Ok(()),
            None => Err(RegistrarError::Unspecified),
        }
    }
}
