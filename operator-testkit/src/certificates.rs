//! A certificate authority that lasts as long as a test.

use std::time::{Duration, SystemTime};

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, date_time_ymd,
};

use crate::{Error, error::Doing};

pub(crate) struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    pub(crate) fn new() -> Result<Self, Error> {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let name = format!("operator-testkit-{:x}", fastrand::u32(..));
        params.distinguished_name.push(DnType::CommonName, name);
        let key = KeyPair::generate().doing("make a CA")?;
        CertifiedIssuer::self_signed(params, key).map(Self).doing("make a CA")
    }

    pub(crate) fn pem(&self) -> String {
        self.0.pem()
    }

    /// A certificate and its key, good for `user` and for serving on loopback.
    pub(crate) fn issue(&self, user: &str, life: Duration) -> Result<(String, String), Error> {
        let issue = || {
            let mut params =
                CertificateParams::new(["127.0.0.1".to_owned(), "localhost".to_owned()])?;
            params.distinguished_name.push(DnType::CommonName, user);
            params.not_after = date_time_ymd(1970, 1, 1)
                + SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
                + life;
            let key = KeyPair::generate()?;
            Ok::<_, rcgen::Error>((params.signed_by(&key, &self.0)?.pem(), key.serialize_pem()))
        };
        issue().doing("issue a certificate")
    }
}
