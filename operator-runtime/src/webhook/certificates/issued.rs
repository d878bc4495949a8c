//! One serving certificate with its key and its CA: how it is issued, or read from files.

use std::{path::Path, sync::Arc, time::Duration};

use operator_core::{
    client::{auth, tls_provider},
    time::Time,
};
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, date_time_ymd,
};
use rustls::{
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    sign::CertifiedKey,
};
use serde::{Deserialize, Serialize};

use super::pem;

const UNIX_EPOCH: Time = Time(0);

/// A serving certificate. The replicas' Secret stores a list of these as JSON, so the names of the
/// fields must not change.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Issued {
    /// The certificate of the CA that has signed `certificate`, as PEM.
    pub(super) authority: String,
    /// The serving certificate, as PEM.
    certificate: String,
    /// The private key of `certificate`, as PEM.
    key: String,
    /// When the certificate was issued.
    issued: Time,
    expires: Time,
}

impl Issued {
    /// Creates a CA, and signs one certificate for `host` with it. The CA's key is then discarded,
    /// so that nobody can sign a second certificate that the API server would trust.
    pub(super) fn issue(host: &str, now: Time, lifetime: Duration) -> Result<Self, rcgen::Error> {
        let expires = now + lifetime;
        // This converts `expires` to the type of time that rcgen takes.
        let not_after = date_time_ymd(1970, 1, 1) + expires.since(UNIX_EPOCH);

        let mut authority = CertificateParams::default();
        // A `caBundle` holds several of the operator's CAs at once, so each CA needs a name of its
        // own.
        let name = format!("operator webhook CA {:016x}", fastrand::u64(..));
        authority.distinguished_name.push(DnType::CommonName, name);
        // With a path length of 0, the CA can sign a serving certificate but no further CA.
        authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        authority.not_after = not_after;
        let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;

        let mut serving = CertificateParams::new([host.to_owned()])?;
        serving.not_after = not_after;
        let key = KeyPair::generate()?;
        Ok(Self {
            certificate: serving.signed_by(&key, &authority)?.pem(),
            authority: authority.pem(),
            key: key.serialize_pem(),
            issued: now,
            expires,
        })
    }

    /// Reads `tls.crt`, `tls.key` and `ca.crt`. Without a `ca.crt`, the certificate is taken to be
    /// self-signed.
    pub(super) fn read(folder: &Path) -> Result<Self, String> {
        let certificate = read_file(folder, "tls.crt")?;
        let key = read_file(folder, "tls.key")?;
        let authority_file = if folder.join("ca.crt").exists() {
            read_file(folder, "ca.crt")?
        } else {
            certificate.clone()
        };
        let read = Self {
            // The CA is copied into each webhook's `caBundle`, which is not secret. So a private
            // key in the same file must be left out.
            authority: pem::only_certificates(&authority_file),
            certificate,
            key,
            // Whoever provides the files renews them, so these times are never used.
            issued: UNIX_EPOCH,
            expires: Time(u64::MAX),
        };
        if read.for_tls().is_none() || read.authority.is_empty() {
            return Err(format!(
                "{} must hold tls.crt, its tls.key and the ca.crt that signed it, as PEM",
                folder.display()
            ));
        }
        Ok(read)
    }

    pub(super) fn has_expired(&self, now: Time) -> bool {
        self.expires <= now
    }

    /// Whether this share of the certificate's lifetime, from 0 to 1, has passed.
    pub(super) fn has_lived(&self, share: f64, now: Time) -> bool {
        let lifetime = self.expires.since(self.issued);
        self.issued + lifetime.mul_f64(share) <= now
    }

    /// The certificate and its key as rustls needs them. `None` if either is malformed, or if the
    /// key does not belong to the certificate.
    pub(super) fn for_tls(&self) -> Option<Arc<CertifiedKey>> {
        let chain: Result<_, _> =
            CertificateDer::pem_slice_iter(self.certificate.as_bytes()).collect();
        let key = PrivateKeyDer::from_pem_slice(self.key.as_bytes()).ok()?;
        CertifiedKey::from_der(chain.ok()?, key, &tls_provider()).ok().map(Arc::new)
    }
}

fn read_file(folder: &Path, name: &str) -> Result<String, String> {
    auth::text(&folder.join(name)).map_err(|error| error.0)
}
