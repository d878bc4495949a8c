//! The webhook server's certificates. A new CA is published well before any replica serves a
//! certificate that it signed.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use base64::{Engine as _, prelude::BASE64_STANDARD};
use operator_core::{
    client::{Api, Verb, auth, tls_provider},
    failure::{Cause, Failure},
    time::Time,
};
use parking_lot::RwLock;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, date_time_ymd,
};
use rustls::{
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::{ClientHello, ResolvesServerCert},
    sign::CertifiedKey,
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::clock;

/// How many CAs from files stay in a bundle, since replicas see a new file at different times.
const REMEMBERED_AUTHORITIES: usize = 4;
const END_OF_CERTIFICATE: &str = "-----END CERTIFICATE-----";

/// An issued certificate and its own CA, whose key is discarded. The Secret holds a list of these.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Issued {
    authority: String,
    certificate: String,
    key: String,
    issued: Time,
    expires: Time,
}

/// What the server presents to a new connection.
#[derive(Debug, Default)]
pub(super) struct Presented(RwLock<Option<Arc<CertifiedKey>>>);

impl ResolvesServerCert for Presented {
    fn resolve(&self, _hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        self.0.read().clone()
    }
}

pub(super) enum Origin {
    Files(PathBuf),
    /// The Secret of this name in this collection.
    Shared {
        secrets: String,
        name: String,
    },
    Memory,
}

pub(super) struct Certificates {
    origin: Origin,
    host: String,
    pub(super) lifetime: Duration,
    certificates: Vec<Issued>,
    /// The newest CA that is in the `caBundle` of every configuration.
    published: String,
    pub(super) presented: Arc<Presented>,
}

impl Certificates {
    pub(super) fn new(origin: Origin, host: String, lifetime: Duration) -> Self {
        let (certificates, published, presented) = Default::default();
        Self { origin, host, lifetime, certificates, published, presented }
    }

    /// `Cause::Invalid` means that the files or the host are wrong, so retrying will not help.
    pub(super) async fn refresh(&mut self, api: &Api) -> Result<(), Failure> {
        let fetched = match &self.origin {
            Origin::Files(folder) => {
                let read = Issued::read(folder).map_err(|why| Failure::new(Cause::Invalid, why))?;
                // A certificate from a new CA is not served until that CA has been published.
                if self.certificates.is_empty() || self.published == read.authority {
                    *self.presented.0.write() = read.loaded();
                }
                self.certificates = vec![read];
                return Ok(());
            }
            Origin::Shared { secrets, name } => self.shared(api, secrets, name).await,
            Origin::Memory => self.rotated(self.certificates.clone()),
        };
        let result = fetched.map(|certificates| self.certificates = certificates);
        let now = clock::real();
        let valid = || self.certificates.iter().filter(|issued| issued.expires > now);
        let settled = valid().rfind(|issued| issued.at(0.25) <= now);
        if let Some(chosen) = settled.or_else(|| valid().next()) {
            *self.presented.0.write() = chosen.loaded();
        }
        result
    }

    pub(super) fn mark_published(&mut self) {
        self.published =
            self.certificates.last().map(|newest| newest.authority.clone()).unwrap_or_default();
    }

    /// Drops what has expired, and adds a certificate when the newest is half-way through its life.
    fn rotated(&self, mut certificates: Vec<Issued>) -> Result<Vec<Issued>, Failure> {
        let now = clock::real();
        certificates.retain(|issued| issued.expires > now && issued.loaded().is_some());
        if certificates.last().is_none_or(|newest| newest.at(0.5) <= now) {
            let issued = Issued::issue(&self.host, now, self.lifetime);
            certificates.push(issued.map_err(|error| {
                Failure::new(
                    Cause::Invalid,
                    format!("cannot issue a certificate for {}: {error}", self.host),
                )
            })?);
        }
        Ok(certificates)
    }

    async fn shared(&self, api: &Api, secrets: &str, name: &str) -> Result<Vec<Issued>, Failure> {
        let path = format!("{secrets}/{name}");
        let secret: Option<Value> = api.get_optional(&path).await?;
        let data = secret.as_ref().and_then(|secret| secret["data"]["generations"].as_str());
        let encoded = data.and_then(|data| BASE64_STANDARD.decode(data).ok());
        let stored: Option<Vec<Issued>> =
            encoded.and_then(|json| serde_json::from_slice(&json).ok());
        // If the Secret was deleted, restore it from memory, so that the served certificates stay
        // trusted.
        let wanted = self.rotated(stored.clone().unwrap_or_else(|| self.certificates.clone()))?;
        if stored.as_ref() != Some(&wanted) {
            let data = json!({"generations": BASE64_STANDARD.encode(json!(wanted).to_string())});
            // If replicas race, one write wins, and the others read its certificate on their next
            // refresh.
            match secret {
                Some(secret) => api.write_at_once(Verb::MERGE, &path, &json!({"metadata": {"resourceVersion": secret["metadata"]["resourceVersion"]}, "data": data})).await?,
                None => api.write_at_once(Verb::CREATE, secrets, &json!({"metadata": {"name": name}, "data": data})).await?,
            };
        }
        Ok(wanted)
    }

    /// The new `caBundle` for an object whose current one is `present`.
    pub(super) fn bundle(&self, present: &Value) -> String {
        BASE64_STANDARD.encode(self.bundle_pem(present))
    }

    pub(super) fn bundle_pem(&self, present: &Value) -> String {
        let ours: String = self.certificates.iter().map(|issued| &*issued.authority).collect();
        let present = present
            .as_str()
            .and_then(|bundle| String::from_utf8(BASE64_STANDARD.decode(bundle).ok()?).ok());
        match present.filter(|_| matches!(self.origin, Origin::Files(_))) {
            Some(present) if blocks(&ours).all(|block| present.contains(block)) => present,
            Some(present) => {
                let others = blocks(&present)
                    .filter(|block| !ours.contains(block))
                    .take(REMEMBERED_AUTHORITIES - 1);
                blocks(&ours).chain(others).flat_map(|block| [block, "\n"]).collect()
            }
            None => ours,
        }
    }
}

fn blocks(pem: &str) -> impl Iterator<Item = &str> {
    pem.split_inclusive(END_OF_CERTIFICATE)
        .filter(|block| block.ends_with(END_OF_CERTIFICATE))
        .map(str::trim)
}

impl Issued {
    fn issue(host: &str, now: Time, lifetime: Duration) -> Result<Self, rcgen::Error> {
        let expires = now + lifetime;
        let not_after = date_time_ymd(1970, 1, 1) + expires.since(Time(0));
        let mut authority = CertificateParams::default();
        let name = format!("operator webhook CA {:016x}", fastrand::u64(..));
        authority.distinguished_name.push(DnType::CommonName, name);
        authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        authority.not_after = not_after;
        let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;
        let (mut leaf, key) = (CertificateParams::new([host.to_owned()])?, KeyPair::generate()?);
        leaf.not_after = not_after;
        let certificate = leaf.signed_by(&key, &authority)?.pem();
        Ok(Self {
            certificate,
            authority: authority.pem(),
            key: key.serialize_pem(),
            issued: now,
            expires,
        })
    }

    fn read(folder: &Path) -> Result<Self, String> {
        let text = |name: &str| auth::text(&folder.join(name)).map_err(|why| why.0);
        let (certificate, key) = (text("tls.crt")?, text("tls.key")?);
        let authority =
            if folder.join("ca.crt").exists() { text("ca.crt")? } else { certificate.clone() };
        // Only certificates are published, even if the file also holds a key.
        let authority: String = blocks(&authority)
            .filter_map(|block| block.get(block.rfind("-----BEGIN CERTIFICATE")?..))
            .flat_map(|block| [block, "\n"])
            .collect();
        let read = Self { authority, certificate, key, issued: Time(0), expires: Time(u64::MAX) };
        if read.loaded().is_some() && !read.authority.is_empty() {
            return Ok(read);
        }
        Err(format!(
            "{} must hold tls.crt, its tls.key and the ca.crt that signed it, as PEM",
            folder.display()
        ))
    }

    /// The time at which this fraction of its life has passed.
    fn at(&self, fraction: f64) -> Time {
        self.issued + self.expires.since(self.issued).mul_f64(fraction)
    }

    fn loaded(&self) -> Option<Arc<CertifiedKey>> {
        let chain: Result<_, _> =
            CertificateDer::pem_slice_iter(self.certificate.as_bytes()).collect();
        let key = PrivateKeyDer::from_pem_slice(self.key.as_bytes()).ok()?;
        CertifiedKey::from_der(chain.ok()?, key, &tls_provider()).ok().map(Arc::new)
    }
}
