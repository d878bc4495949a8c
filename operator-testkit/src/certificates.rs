//! A certificate authority (CA) that lasts as long as a test.
//!
//! A control plane has two: one signs the API server's certificate, and the other signs the
//! certificates that clients log in with.

use std::time::{Duration, SystemTime};

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, date_time_ymd,
};

use crate::{Error, error::Doing};

/// A self-signed CA. Its key is only ever in memory.
pub(crate) struct Authority(CertifiedIssuer<'static, KeyPair>);

/// A certificate and its private key, each as PEM.
pub(crate) struct IssuedCertificate {
    pub(crate) certificate: String,
    pub(crate) key: String,
}

impl Authority {
    pub(crate) fn new() -> Result<Self, Error> {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let name = format!("operator-testkit-{:x}", fastrand::u32(..));
        params.distinguished_name.push(DnType::CommonName, name);
        let key = KeyPair::generate().doing("make a CA")?;
        CertifiedIssuer::self_signed(params, key).map(Self).doing("make a CA")
    }

    /// The CA's own certificate.
    pub(crate) fn pem(&self) -> String {
        self.0.pem()
    }

    /// Issues a certificate that expires after `life`. A client can log in with it as `user`, and a
    /// server can serve with it on loopback.
    pub(crate) fn issue(&self, user: &str, life: Duration) -> Result<IssuedCertificate, Error> {
        let since_epoch = SystemTime::UNIX_EPOCH.elapsed().doing("read the clock")?;
        self.sign(user, since_epoch + life).doing("issue a certificate")
    }

    /// Makes a key, and signs a certificate for it. `expiry` is the time from the Unix epoch until
    /// the certificate expires.
    fn sign(&self, user: &str, expiry: Duration) -> Result<IssuedCertificate, rcgen::Error> {
        let mut params = CertificateParams::new(["127.0.0.1".to_owned(), "localhost".to_owned()])?;
        // Kubernetes takes the user's name from the common name.
        params.distinguished_name.push(DnType::CommonName, user);
        params.not_after = date_time_ymd(1970, 1, 1) + expiry;
        let key = KeyPair::generate()?;
        let certificate = params.signed_by(&key, &self.0)?;
        Ok(IssuedCertificate { certificate: certificate.pem(), key: key.serialize_pem() })
    }
}
