//! Sets up TLS so that a kubeconfig is accepted or refused exactly when kubectl would.
//!
//! rustls is stricter than Go in places: it refuses a client certificate of X.509 version 1, and a
//! server whose own certificate is given as the CA. Elsewhere it is laxer: it trusts a root that
//! has expired or is no CA. This file follows Go in each case.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use kube::{Config, client::ConfigExt};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor, verify_server_name,
    },
    crypto::{
        CryptoProvider, WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature,
    },
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
    server::ParsedCertificate,
    sign::{CertifiedKey, SingleCertAndKey},
};
use x509_cert::{
    Certificate, Version,
    der::{
        Decode, Encode,
        oid::{ObjectIdentifier, db::rfc5280},
    },
    ext::pkix::{BasicConstraints, ExtendedKeyUsage, KeyUsage},
};

use super::auth::AuthError;

/// The cryptography library that rustls uses, both for the client and for the webhook server.
#[allow(
    deprecated,
    reason = "ring is what kube is built with here, and it needs no more than a C compiler"
)]
pub fn tls_provider() -> CryptoProvider {
    rustls::crypto::ring::default_provider()
}

/// The TLS settings of a kubeconfig. They contain a private key, so they have no `Debug`.
#[derive(PartialEq)]
pub(super) struct TlsSettings {
    /// The CA bundle as PEM; `None` means the system's roots.
    pub(super) authority: Option<Vec<u8>>,
    pub(super) client_certificate: Option<ClientCertificate>,
    /// `insecure-skip-tls-verify`.
    pub(super) is_insecure: bool,
}

/// A certificate chain and its private key, both as PEM.
#[derive(PartialEq)]
pub(super) struct ClientCertificate {
    pub(super) chain: Vec<u8>,
    pub(super) key: String,
}

impl TlsSettings {
    /// The rustls configuration for connections to `server`. It starts from kube's, and replaces
    /// the checks of the server's certificate and of the client certificate.
    pub(super) fn client_config(&self, server: &http::Uri) -> Result<ClientConfig, AuthError> {
        // If two cryptography providers are compiled in, rustls panics unless one is installed as
        // the default. If the program has installed a provider already, this call fails and that
        // provider stays.
        let _ = tls_provider().install_default();
        let mut base = Config::new(server.clone());
        base.accept_invalid_certs = self.is_insecure;
        // The system's roots are not needed in these cases, and an empty list stops kube from
        // loading them. Loading would fail in an image without root certificates, even for plain
        // HTTP to `kubectl proxy`.
        if self.authority.is_some() || self.is_insecure || server.scheme_str() == Some("http") {
            base.root_cert = Some(Vec::new());
        }
        let mut config =
            base.rustls_client_config().map_err(|error| AuthError(error.to_string()))?;

        let provider = config.crypto_provider().clone();
        if !self.is_insecure
            && let Some(pem) = &self.authority
        {
            let trusted: Vec<_> = CertificateDer::pem_slice_iter(pem).flatten().collect();
            if trusted.is_empty() {
                return Err(AuthError("certificate-authority holds no certificate".into()));
            }
            let algorithms = provider.signature_verification_algorithms;
            config.dangerous().set_certificate_verifier(Arc::new(Verifier { trusted, algorithms }));
        }
        if let Some(certificate) = &self.client_certificate {
            let certified_key = certificate.load(&provider)?;
            config.client_auth_cert_resolver = Arc::new(SingleCertAndKey::from(certified_key));
        }
        Ok(config)
    }
}

impl ClientCertificate {
    /// Parses the chain and the key, and checks that the key belongs to the certificate. rustls's
    /// own check is not used, because it refuses a certificate of X.509 version 1. No error here
    /// quotes the key.
    fn load(&self, provider: &CryptoProvider) -> Result<CertifiedKey, AuthError> {
        const SUPPORTED_KEYS: &str =
            "client-key must be RSA of 2048 to 4096 bits, ECDSA on P-256 or P-384, or Ed25519";

        let chain: Vec<_> = CertificateDer::pem_slice_iter(&self.chain).flatten().collect();
        let key = PrivateKeyDer::from_pem_slice(self.key.as_bytes());
        let (Some(leaf), Ok(key)) = (chain.first(), key) else {
            return Err(AuthError("client-certificate or client-key is not valid PEM".into()));
        };
        let key = provider
            .key_provider
            .load_private_key(key)
            .map_err(|_| AuthError(SUPPORTED_KEYS.into()))?;
        // If either public key cannot be read, the server is left to judge the pair.
        if let Ok(leaf) = Certificate::from_der(leaf)
            && let Ok(certified_public_key) = leaf.tbs_certificate.subject_public_key_info.to_der()
            && let Some(public_key) = key.public_key()
            && *public_key != *certified_public_key
        {
            return Err(AuthError("client-key is not the key of client-certificate".into()));
        }
        Ok(CertifiedKey::new(chain, key))
    }
}

/// Checks the server's certificate against the kubeconfig's `certificate-authority`.
#[derive(Debug)]
struct Verifier {
    trusted: Vec<CertificateDer<'static>>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Verifier {
    /// Looks for a trusted root that has signed `leaf`. Each root is tried alone, since each has
    /// its own limit on intermediates. If no root fits, the result is the first error that says
    /// more than "unknown issuer", such as "expired".
    fn verify_chain(
        &self,
        leaf: &ParsedCertificate<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<(), rustls::Error> {
        let unknown_issuer = rustls::Error::from(CertificateError::UnknownIssuer);
        let mut best_error = unknown_issuer.clone();
        for root in &self.trusted {
            let Some(allowed) = allowed_intermediates(root) else { continue };
            let chain = &intermediates[..allowed.min(intermediates.len())];
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates([root.clone()]);
            let algorithms = self.algorithms.all;
            match verify_server_cert_signed_by_trust_anchor(leaf, &roots, chain, now, algorithms) {
                Ok(()) => return Ok(()),
                Err(error) if best_error == unknown_issuer => best_error = error,
                Err(_) => {}
            }
        }
        Err(best_error)
    }
}

/// How many intermediate certificates may be below `root`; `None` if Go would not use the root,
/// because it is no CA, may not sign certificates, or is not valid now.
fn allowed_intermediates(root: &CertificateDer<'_>) -> Option<usize> {
    let fields = Certificate::from_der(root).ok()?.tbs_certificate;
    let (is_ca, path_length) = match fields.get::<BasicConstraints>().ok()? {
        Some((_critical, constraints)) => (constraints.ca, constraints.path_len_constraint),
        // Before version 3, a certificate had no way to say that it is a CA.
        None => (fields.version != Version::V3, None),
    };
    let key_usage = fields.get::<KeyUsage>().ok()?;
    let may_sign = key_usage.is_none_or(|(_critical, usage)| usage.key_cert_sign());
    if !is_ca || !may_sign || check_purpose_and_dates(root).is_err() {
        return None;
    }
    Some(path_length.map_or(usize::MAX, usize::from))
}

/// Checks that the certificate may be used for a server, and is valid now. Go checks this even for
/// a certificate that the kubeconfig trusts.
fn check_purpose_and_dates(certificate: &CertificateDer<'_>) -> Result<(), CertificateError> {
    const SERVER_PURPOSES: [ObjectIdentifier; 2] =
        [rfc5280::ID_KP_SERVER_AUTH, rfc5280::ANY_EXTENDED_KEY_USAGE];

    let certificate =
        Certificate::from_der(certificate).map_err(|_| CertificateError::BadEncoding)?;
    let fields = certificate.tbs_certificate;
    let usage = fields.get::<ExtendedKeyUsage>().map_err(|_| CertificateError::BadEncoding)?;
    if let Some((_critical, ExtendedKeyUsage(purposes))) = usage
        && !purposes.iter().any(|purpose| SERVER_PURPOSES.contains(purpose))
    {
        return Err(CertificateError::InvalidPurpose);
    }
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or(Duration::ZERO);
    if now < fields.validity.not_before.to_unix_duration() {
        return Err(CertificateError::NotValidYet);
    }
    if now > fields.validity.not_after.to_unix_duration() {
        return Err(CertificateError::Expired);
    }
    Ok(())
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let parsed = ParsedCertificate::try_from(leaf)?;
        if self.trusted.contains(leaf) {
            // The kubeconfig gives the server's own certificate as the CA, so there is no chain.
            check_purpose_and_dates(leaf)?;
        } else {
            self.verify_chain(&parsed, intermediates, now)?;
        }
        verify_server_name(&parsed, name)?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signed, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
