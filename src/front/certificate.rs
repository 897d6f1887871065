//! The certificate that a gateway makes for itself, and how a client recognises it.
//!
//! Nobody vouches for that certificate. A client is given its fingerprint in the gateway's URL, and accepts no other.

use std::{
    error::Error,
    fmt,
    io::ErrorKind,
    path::{Path, PathBuf},
    sync::Arc,
};

use bmahs_gateway::state;
use rcgen::{CertificateParams, DnType, ExtendedKeyUsagePurpose, KeyPair};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, SignatureScheme,
    client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature},
    pki_types::{CertificateDer, ServerName, UnixTime, pem::PemObject},
};
use sha2::{Digest, Sha256};

use super::http::crypto;

/// This file of the state folder holds the certificate and its key. In one file the two cannot get out of step.
const FILE_NAME: &str = "lan.pem";
/// Readers of PEM skip the text before the first block.
const HEADING: &str = "bmahs-mcp certificate, version 1. This file holds the private key too: give it to nobody.";
const FRAGMENT_PREFIX: &str = "sha256=";

/// The SHA-256 hash of a certificate. It is written as the fragment of a URL.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fingerprint([u8; 32]);

/// Accepts one certificate, whatever its names and dates, from a server that proves that it has the key.
///
/// So a gateway may change its address, and a small computer need not know the date.
#[derive(Debug)]
struct PinnedVerifier {
    fingerprint: Fingerprint,
    algorithms: WebPkiSupportedAlgorithms,
}

/// Returns the file of the gateway's own certificate, which may not exist yet.
pub fn own_file(state_dir: &Path) -> PathBuf {
    state_dir.join(FILE_NAME)
}

/// Makes the gateway's own certificate unless it has one, and returns its file.
///
/// A file that is there is never replaced, even if it is damaged, because clients have pinned it.
pub fn ensure_own(state_dir: &Path) -> Result<PathBuf, Box<dyn Error>> {
    let path = own_file(state_dir);
    if path.try_exists()? {
        return Ok(path);
    }
    let file = state::stage(&path, generate()?.as_bytes())?;
    match file.persist_noclobber(&path) {
        Ok(_) => state::sync_dir(state_dir)?,
        Err(taken) if taken.error.kind() == ErrorKind::AlreadyExists => {}
        Err(failed) => return Err(format!("{}: {}", path.display(), failed.error).into()),
    }
    Ok(path)
}

/// Returns this machine's name under `.local`, if it has a name that fits there.
pub fn mdns_name() -> Option<String> {
    let machine = gethostname::gethostname().into_string().ok()?.to_ascii_lowercase();
    let short = machine.split('.').next()?;
    let is_label = !short.is_empty() && short.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
    if is_label && short != "localhost" { Some(format!("{short}.local")) } else { None }
}

fn generate() -> Result<String, rcgen::Error> {
    let mut names = vec!["localhost".to_owned(), "127.0.0.1".to_owned()];
    names.extend(mdns_name());
    let mut params = CertificateParams::new(names)?;
    params.distinguished_name.push(DnType::CommonName, "bmahs-mcp");
    params.extended_key_usages.push(ExtendedKeyUsagePurpose::ServerAuth);
    let key = KeyPair::generate()?;
    let certificate = params.self_signed(&key)?;
    Ok(format!("{HEADING}\n{}{}", certificate.pem(), key.serialize_pem()))
}

impl Fingerprint {
    /// Returns the fingerprint of the first certificate in a PEM file.
    pub fn of_file(file: &Path) -> Result<Self, String> {
        match CertificateDer::from_pem_file(file) {
            Ok(certificate) => Ok(Self::of(&certificate)),
            Err(error) => Err(format!("{}: cannot read a PEM certificate: {error}", file.display())),
        }
    }

    /// Reads the fragment of a URL. It takes the colons that browsers and `openssl` put between the bytes.
    pub fn from_fragment(fragment: &str) -> Result<Self, String> {
        let digits = fragment.strip_prefix(FRAGMENT_PREFIX).unwrap_or_default().replace(':', "");
        let mut bytes = [0; 32];
        match hex::decode_to_slice(digits, &mut bytes) {
            Ok(()) => Ok(Self(bytes)),
            Err(_) => Err(format!("after `#` comes `{FRAGMENT_PREFIX}` and the 64 hex digits of a fingerprint")),
        }
    }

    /// Returns the settings of a TLS client that accepts only this certificate.
    pub fn client_config(self) -> Result<ClientConfig, rustls::Error> {
        let provider = crypto();
        let verifier = PinnedVerifier { fingerprint: self, algorithms: provider.signature_verification_algorithms };
        let builder = ClientConfig::builder_with_provider(provider.into()).with_safe_default_protocol_versions()?;
        Ok(builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier)).with_no_client_auth())
    }

    fn of(certificate: &CertificateDer<'_>) -> Self {
        Self(Sha256::digest(certificate).into())
    }
}

impl fmt::Display for Fingerprint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{FRAGMENT_PREFIX}{}", hex::encode(self.0))
    }
}

impl ServerCertVerifier for PinnedVerifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        _intermediates: &[CertificateDer<'_>],
        _name: &ServerName<'_>,
        _ocsp_response: &[u8],
        _now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if Fingerprint::of(certificate) == self.fingerprint {
            Ok(ServerCertVerified::assertion())
        } else {
            Err(CertificateError::ApplicationVerificationFailure.into())
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

#[cfg(test)]
mod tests {
    use rustls::{
        ServerConfig,
        pki_types::PrivateKeyDer,
        sign::{CertifiedKey, SingleCertAndKey},
        version::{TLS12, TLS13},
    };
    use tokio_rustls::{TlsAcceptor, TlsConnector};

    use super::*;

    #[tokio::test]
    async fn a_copy_of_the_pinned_certificate_is_of_no_use_without_its_key() {
        let own = generate().unwrap();
        let other = generate().unwrap();
        let certificate = CertificateDer::from_pem_slice(own.as_bytes()).unwrap();
        for version in [&TLS12, &TLS13] {
            for (key_file, is_accepted) in [(&own, true), (&other, false)] {
                let key = PrivateKeyDer::from_pem_slice(key_file.as_bytes()).unwrap();
                let key = crypto().key_provider.load_private_key(key).unwrap();
                let served = SingleCertAndKey::from(CertifiedKey::new(vec![certificate.clone()], key));
                let server = ServerConfig::builder_with_provider(crypto().into()).with_protocol_versions(&[version]);
                let server = server.unwrap().with_no_client_auth().with_cert_resolver(Arc::new(served));
                let client = Fingerprint::of(&certificate).client_config().unwrap();

                let (near, far) = tokio::io::duplex(1 << 16);
                let connecting = TlsConnector::from(Arc::new(client)).connect("any.name".try_into().unwrap(), near);
                let (connected, _) = tokio::join!(connecting, TlsAcceptor::from(Arc::new(server)).accept(far));
                assert_eq!(connected.is_ok(), is_accepted, "{version:?}");
            }
        }
    }
}
