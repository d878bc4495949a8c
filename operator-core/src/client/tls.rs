//! TLS as Go does it, where rustls is stricter or laxer.

use std::{sync::Arc, time::SystemTime};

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
    der::{Decode, Encode, oid::db::rfc5280},
    ext::pkix::{BasicConstraints, ExtendedKeyUsage, KeyUsage},
};

use super::auth::AuthError;

/// The cryptography of every TLS connection, those of the webhook server too.
#[allow(
    deprecated,
    reason = "ring is what kube is built with here, and it needs no more than a C compiler"
)]
pub fn tls_provider() -> CryptoProvider {
    rustls::crypto::ring::default_provider()
}

/// Without an `authority`, the system's roots count. `identity` is a certificate and its key. All
/// are PEM.
pub(super) fn config(
    server: &http::Uri,
    authority: Option<&[u8]>,
    identity: Option<(&[u8], &[u8])>,
    is_insecure: bool,
) -> Result<ClientConfig, AuthError> {
    // With two providers compiled in, rustls panics unless one is installed. An earlier choice is
    // kept.
    let _ = tls_provider().install_default();
    let mut base = Config::new(server.clone());
    // An image without root certificates must still be able to use `kubectl proxy`.
    let needs_no_roots = authority.is_some() || is_insecure || server.scheme_str() == Some("http");
    (base.root_cert, base.accept_invalid_certs) = (needs_no_roots.then(Vec::new), is_insecure);
    let mut config = base.rustls_client_config().map_err(|error| AuthError(error.to_string()))?;
    let provider = config.crypto_provider().clone();
    if let Some(pem) = authority.filter(|_| !is_insecure) {
        let trusted: Vec<_> = CertificateDer::pem_slice_iter(pem).flatten().collect();
        if trusted.is_empty() {
            return Err(AuthError("certificate-authority holds no certificate".into()));
        }
        let algorithms = provider.signature_verification_algorithms;
        config.dangerous().set_certificate_verifier(Arc::new(Verifier { trusted, algorithms }));
    }
    if let Some((certificates, key)) = identity {
        config.client_auth_cert_resolver =
            Arc::new(SingleCertAndKey::from(certified(certificates, key, &provider)?));
    }
    Ok(config)
}

/// rustls's own check of the pair refuses a certificate of X.509 version 1. No error here quotes a
/// key.
fn certified(
    certificates: &[u8],
    key: &[u8],
    provider: &CryptoProvider,
) -> Result<CertifiedKey, AuthError> {
    let invalid = || AuthError("client-certificate or client-key is not valid PEM".into());
    let chain: Vec<_> = CertificateDer::pem_slice_iter(certificates).flatten().collect();
    let leaf = Certificate::from_der(chain.first().ok_or_else(invalid)?);
    let key = provider
        .key_provider
        .load_private_key(PrivateKeyDer::from_pem_slice(key).map_err(|_| invalid())?);
    let kinds = "client-key must be RSA of 2048 to 4096 bits, ECDSA on P-256 or P-384, or Ed25519";
    let key = key.map_err(|_| AuthError(kinds.into()))?;
    let certified =
        leaf.and_then(|leaf| leaf.tbs_certificate.subject_public_key_info.to_der()).ok();
    if key.public_key().zip(certified).is_some_and(|(public, certified)| *public != *certified) {
        return Err(AuthError("client-key is not the key of client-certificate".into()));
    }
    Ok(CertifiedKey::new(chain, key))
}

#[derive(Debug)]
struct Verifier {
    trusted: Vec<CertificateDer<'static>>,
    algorithms: WebPkiSupportedAlgorithms,
}

fn check_dates(certificate: &Certificate) -> Result<(), CertificateError> {
    let (validity, now) = (
        certificate.tbs_certificate.validity,
        SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(),
    );
    if now < validity.not_before.to_unix_duration() {
        return Err(CertificateError::NotValidYet);
    }
    if now > validity.not_after.to_unix_duration() {
        Err(CertificateError::Expired)
    } else {
        Ok(())
    }
}

/// rustls takes any root on trust. Go wants a CA that may sign, and limits the intermediates below
/// it to this many.
fn allowed_intermediates(root: &CertificateDer<'_>) -> Option<usize> {
    let fields = Certificate::from_der(root).ok()?.tbs_certificate;
    let constraints = fields.get::<BasicConstraints>().ok()?.map(|(_, it)| it);
    let is_ca = constraints.as_ref().map_or(fields.version != Version::V3, |it| it.ca);
    let may_sign = fields.get::<KeyUsage>().ok()?.is_none_or(|(_, usage)| usage.key_cert_sign());
    let most = constraints.and_then(|it| it.path_len_constraint).map_or(usize::MAX, usize::from);
    (is_ca && may_sign && check_trusted(root).is_ok()).then_some(most)
}

/// For a root, or a server whose own certificate is given as the CA.
fn check_trusted(leaf: &CertificateDer<'_>) -> Result<(), CertificateError> {
    let leaf = Certificate::from_der(leaf).map_err(|_| CertificateError::BadEncoding)?;
    let usage = leaf
        .tbs_certificate
        .get::<ExtendedKeyUsage>()
        .map_err(|_| CertificateError::BadEncoding)?;
    let serves =
        |purpose| [rfc5280::ID_KP_SERVER_AUTH, rfc5280::ANY_EXTENDED_KEY_USAGE].contains(purpose);
    if usage.as_ref().is_some_and(|(_, usage)| !usage.0.iter().any(serves)) {
        return Err(CertificateError::InvalidPurpose);
    }
    check_dates(&leaf)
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
            check_trusted(leaf)?;
        } else {
            let unknown = Err(CertificateError::UnknownIssuer.into());
            let mut outcome = unknown.clone();
            for (root, most) in
                self.trusted.iter().filter_map(|it| Some((it, allowed_intermediates(it)?)))
            {
                let mut roots = RootCertStore::empty();
                roots.add_parsable_certificates([root.clone()]);
                let (chain, all) =
                    (&intermediates[..most.min(intermediates.len())], self.algorithms.all);
                let verified =
                    verify_server_cert_signed_by_trust_anchor(&parsed, &roots, chain, now, all);
                if verified.is_ok() || outcome == unknown {
                    outcome = verified;
                }
            }
            outcome?;
        }
        verify_server_name(&parsed, name).map(|()| ServerCertVerified::assertion())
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
