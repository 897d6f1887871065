//! Registered clients. Anyone may register, so an id proves nothing and can simply spell out the registration:
//! nothing is stored, a flood pushes out no one, and a client outlives a restart.

use std::borrow::Cow;

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use bmahs_device::{random_hex, unix_time};
use oxide_auth::primitives::{
    registrar::{BoundClient, ClientUrl, PreGrant, RegisteredUrl, Registrar, RegistrarError},
    scope::Scope,
};
use serde::Deserialize;
use serde_json::{Value, json};
use url::Url;

use super::SCOPE;
use crate::{config::http::is_loopback, text};

const MAX_ID: usize = 2048;
const MAX_NAME: usize = 80;

#[derive(Deserialize)]
pub(super) struct Client {
    #[serde(rename = "client_name")]
    name: Option<String>,
    redirect_uris: Vec<String>,
}

pub(super) struct Clients;

impl Client {
    /// The answer to a registration, or an error's code and description.
    pub fn register(metadata: &[u8]) -> Result<Value, (&'static str, &'static str)> {
        let client: Self = serde_json::from_slice(metadata)
            .map_err(|_| ("invalid_client_metadata", "Send a JSON object with `redirect_uris` and `client_name`."))?;
        if !client.is_safe() {
            return Err(("invalid_redirect_uri", "Use HTTPS, HTTP on loopback or an app's scheme, with no fragment."));
        }
        let name = client.name();
        let id = BASE64_URL_SAFE_NO_PAD.encode(json!([name, client.redirect_uris, random_hex::<4>()]).to_string());
        if id.len() > MAX_ID {
            return Err(("invalid_client_metadata", "The redirect URIs are too long."));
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

    /// Checked as a registration is, since anyone can write one.
    pub fn from_id(id: &str) -> Option<Self> {
        let json = BASE64_URL_SAFE_NO_PAD.decode(Some(id).filter(|id| id.len() <= MAX_ID)?).ok()?;
        let (name, redirect_uris, _): (_, _, String) = serde_json::from_slice(&json).ok()?;
        Some(Self { name, redirect_uris }).filter(Self::is_safe)
    }

    pub fn name(&self) -> String {
        let name = self.name.as_deref().map(str::trim).filter(|name| !name.is_empty());
        text::brief(name.unwrap_or("Unnamed client"), MAX_NAME)
    }

    fn is_safe(&self) -> bool {
        let is_safe = |url: Url| {
            let is_browsers = ["http", "javascript", "vbscript", "data", "blob", "file", "about", "ftp", "ws", "wss"];
            let has_extras = url.fragment().is_some() || !url.username().is_empty() || url.password().is_some();
            !has_extras && (is_loopback(&url) || !is_browsers.contains(&url.scheme()))
        };
        !self.redirect_uris.is_empty() && self.redirect_uris.iter().all(|uri| Url::parse(uri).is_ok_and(is_safe))
    }

    /// Exactly as registered, except that an app on loopback takes whichever port is free (RFC 8252, 7.3).
    fn returns_to(&self, asked: &str) -> bool {
        let portless = |uri: &str| {
            let mut url = Url::parse(uri).ok().filter(is_loopback)?;
            url.set_port(None).ok().map(|()| url)
        };
        self.redirect_uris
            .iter()
            .any(|own| own == asked || portless(own).is_some_and(|own| Some(own) == portless(asked)))
    }
}

impl Registrar for Clients {
    fn bound_redirect<'a>(&self, asked: ClientUrl<'a>) -> Result<BoundClient<'a>, RegistrarError> {
        let client = Client::from_id(&asked.client_id).ok_or(RegistrarError::Unspecified)?;
        let uri = match (&asked.redirect_uri, &client.redirect_uris[..]) {
            (Some(uri), _) if client.returns_to(uri.as_str()) => uri.as_str(),
            (None, [only]) => only,
            _ => return Err(RegistrarError::Unspecified),
        };
        let uri = RegisteredUrl::Semantic(uri.parse().map_err(|_| RegistrarError::Unspecified)?);
        Ok(BoundClient { client_id: asked.client_id, redirect_uri: Cow::Owned(uri) })
    }

    fn negotiate(&self, client: BoundClient, _: Option<Scope>) -> Result<PreGrant, RegistrarError> {
        let scope = SCOPE.parse().map_err(|_| RegistrarError::PrimitiveError)?;
        Ok(PreGrant { client_id: client.client_id.into(), redirect_uri: client.redirect_uri.into_owned(), scope })
    }

    fn check(&self, client_id: &str, _: Option<&[u8]>) -> Result<(), RegistrarError> {
        Client::from_id(client_id).map(drop).ok_or(RegistrarError::Unspecified)
    }
}
