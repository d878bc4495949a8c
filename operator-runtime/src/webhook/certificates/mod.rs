//! The certificate that the webhook server presents, and the CAs that the API server must trust.
//!
//! The API server trusts only the CAs in a webhook's `caBundle`. So a new CA is always *published*
//! there well before any replica serves a certificate that this CA has signed.
//!
//! Unless the user provides files, the operator issues its own certificates. Each has a CA of its
//! own, and goes through these stages:
//!
//! | Share of its lifetime | Stage |
//! |---|---|
//! | 0 to 1/4 | Its CA is published, while its predecessor is still served. |
//! | 1/4 to 3/4 | It is served. At 1/2 its successor is issued. |
//! | 3/4 to 1 | Its successor is served, while its own CA is still published. |
//!
//! The very first certificate has no predecessor, and is served at once.

mod issued;
mod pem;
mod secret;

use std::{path::PathBuf, sync::Arc, time::Duration};

use k8s_openapi::ByteString;
use operator_core::{
    client::Api,
    failure::{Cause, Failure},
};
use parking_lot::RwLock;
use rustls::{
    server::{ClientHello, ResolvesServerCert},
    sign::CertifiedKey,
};

use self::issued::Issued;
pub(super) use self::secret::SharedSecret;
use crate::clock;

/// The share of its lifetime after which a certificate is served.
const SERVED_FROM: f64 = 0.25;
/// The share of its lifetime after which a certificate's successor is issued.
const RENEWED_AT: f64 = 0.5;

/// The certificate that the server presents to a new connection. It can be replaced at any time.
#[derive(Debug, Default)]
pub(super) struct ServedCertificate(RwLock<Option<Arc<CertifiedKey>>>);

impl ServedCertificate {
    fn replace(&self, certificate: &Issued) {
        *self.0.write() = certificate.for_tls();
    }
}

impl ResolvesServerCert for ServedCertificate {
    fn resolve(&self, _hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        self.0.read().clone()
    }
}

/// Where the certificates come from.
pub(super) enum Origin {
    /// The files in `--webhook-cert-dir`, which somebody else renews.
    Files(PathBuf),
    /// The replicas behind a Service issue them, and share them through this Secret.
    Shared(SharedSecret),
    /// An operator that was started with `--webhook-url` issues them, and stores them nowhere.
    Memory,
}

/// The certificates of one replica.
pub(super) struct Certificates {
    origin: Origin,
    /// The host name that the API server expects in the certificate.
    host: String,
    /// How long a certificate that the operator issues is valid.
    pub(super) lifetime: Duration,
    /// The certificates whose CAs must be published, with the oldest first.
    current: Vec<Issued>,
    /// The newest CA that is known to be in every `caBundle`.
    published_authority: Option<String>,
    pub(super) served: Arc<ServedCertificate>,
}

impl Certificates {
    /// Starts with no certificate. The first [`refresh`](Self::refresh) reads or issues a
    /// certificate.
    pub(super) fn new(origin: Origin, host: String, lifetime: Duration) -> Self {
        Self {
            origin,
            host,
            lifetime,
            current: Vec::new(),
            published_authority: None,
            served: Arc::default(),
        }
    }

    /// Reads or renews the certificates, and chooses the certificate to serve.
    ///
    /// A failure with `Cause::Invalid` means that the files or the host name are wrong, so retrying
    /// will not help.
    pub(super) async fn refresh(&mut self, api: &Api) -> Result<(), Failure> {
        let renewed = match &self.origin {
            Origin::Files(folder) => {
                let read = Issued::read(folder).map_err(|why| Failure::new(Cause::Invalid, why))?;
                self.use_files(read);
                return Ok(());
            }
            Origin::Shared(secret) => self.renew_in_secret(api, secret).await,
            Origin::Memory => self.renew(self.current.clone()),
        };
        let result = match renewed {
            Ok(certificates) => {
                self.current = certificates;
                Ok(())
            }
            Err(failure) => Err(failure),
        };
        // Even if the Secret cannot be read, it may be time to serve a successor that is already in
        // memory.
        if let Some(certificate) = self.certificate_to_serve() {
            self.served.replace(certificate);
        }
        result
    }

    /// Takes the certificate that was just `read` from the files. A certificate from a new CA is
    /// not served until that CA has been published. The first certificate is served at once, since
    /// there is no other.
    fn use_files(&mut self, read: Issued) {
        let is_first = self.current.is_empty();
        if is_first || self.published_authority.as_ref() == Some(&read.authority) {
            self.served.replace(&read);
        }
        self.current = vec![read];
    }

    /// The newest valid certificate that has reached [`SERVED_FROM`], or else the oldest valid one.
    fn certificate_to_serve(&self) -> Option<&Issued> {
        let now = clock::real();
        let mut valid = self.current.iter().filter(|certificate| !certificate.has_expired(now));
        let newest_due = valid.clone().rfind(|certificate| certificate.has_lived(SERVED_FROM, now));
        newest_due.or(valid.next())
    }

    /// Notes that the result of [`ca_bundle`](Self::ca_bundle) has been written to every webhook
    /// configuration and CRD.
    pub(super) fn mark_published(&mut self) {
        self.published_authority = self.current.last().map(|newest| newest.authority.clone());
    }

    /// Removes the certificates that have expired or are damaged, and issues a successor if the
    /// newest certificate has reached [`RENEWED_AT`].
    fn renew(&self, mut certificates: Vec<Issued>) -> Result<Vec<Issued>, Failure> {
        let now = clock::real();
        certificates
            .retain(|certificate| !certificate.has_expired(now) && certificate.for_tls().is_some());
        if certificates.last().is_none_or(|newest| newest.has_lived(RENEWED_AT, now)) {
            let successor = Issued::issue(&self.host, now, self.lifetime).map_err(|error| {
                let why = format!("cannot issue a certificate for {}: {error}", self.host);
                Failure::new(Cause::Invalid, why)
            })?;
            certificates.push(successor);
        }
        Ok(certificates)
    }

    /// Renews the certificates in the replicas' Secret, and returns them.
    ///
    /// If two replicas renew at the same time, one write wins. The other replica gets a conflict,
    /// and reads the winner's certificate in its next refresh.
    async fn renew_in_secret(
        &self,
        api: &Api,
        secret: &SharedSecret,
    ) -> Result<Vec<Issued>, Failure> {
        let stored = secret.read(api).await?;
        // If the Secret was deleted or damaged, it is restored from memory, so that the
        // certificates which the replicas are serving stay trusted.
        let known = stored.certificates.as_ref().unwrap_or(&self.current);
        let renewed = self.renew(known.clone())?;
        if stored.certificates.as_ref() != Some(&renewed) {
            secret.write(api, &stored, &renewed).await?;
        }
        Ok(renewed)
    }

    /// The `caBundle` to write, as PEM. `stored` is the `caBundle` that the object has now.
    pub(super) fn ca_bundle(&self, stored: Option<&ByteString>) -> String {
        let own_authorities: String =
            self.current.iter().map(|issued| issued.authority.as_str()).collect();
        // Replicas see new files at different times, so another replica may still serve a
        // certificate from a CA that is no longer in this replica's files. The stored CAs therefore
        // stay in the bundle.
        if matches!(self.origin, Origin::Files(_))
            && let Some(ByteString(stored)) = stored
            && let Ok(stored) = str::from_utf8(stored)
        {
            return pem::add_to_bundle(stored, &own_authorities);
        }
        own_authorities
    }
}
