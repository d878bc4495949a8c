//! The settings for how the API server reaches the webhooks, from flags and builder methods.

#![cfg_attr(not(feature = "webhooks"), allow(dead_code))]

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use http::Uri;
use operator_core::{
    json::digest::DigestKey,
    syntax::{schedule, selector::is_dns_label},
};
use serde_json::{Value, json};

use crate::{Error, net::socket_address};

pub(crate) const WEBHOOK_PORT: u16 = 9443;
const DEFAULT_LIFETIME: Duration = Duration::from_secs(90 * 24 * 3600);
const LIFETIMES: std::ops::RangeInclusive<Duration> =
    Duration::from_secs(20)..=Duration::from_secs(3650 * 24 * 3600);

#[derive(Clone, Default, clap::Args)]
#[group(id = "operator-runtime-webhooks")]
pub(crate) struct Settings {
    /// Serve webhooks here [default: port 9443, or that of --webhook-url]
    #[arg(long, env = "OPERATOR_WEBHOOK_ADDR", value_name = "HOST:PORT", value_parser = socket_address)]
    pub(crate) webhook_addr: Option<SocketAddr>,
    /// Run webhooks locally: the API server calls this URL instead of a Service
    #[arg(long, env = "OPERATOR_WEBHOOK_URL", value_name = "URL")]
    pub(crate) webhook_url: Option<String>,
    /// The Service that leads to the webhooks [default: the operator's name with dashes, in its
    /// namespace]
    #[arg(long, env = "OPERATOR_WEBHOOK_SERVICE", value_name = "[NAMESPACE/]NAME")]
    pub(crate) webhook_service: Option<String>,
    /// Read tls.crt, tls.key and ca.crt from this folder instead of issuing certificates
    #[arg(long, env = "OPERATOR_WEBHOOK_CERT_DIR", value_name = "DIR")]
    pub(crate) webhook_cert_dir: Option<PathBuf>,
    /// How long a self-issued certificate lasts [default: 90days]
    #[arg(long, env = "OPERATOR_WEBHOOK_CERT_LIFETIME", value_name = "DURATION", value_parser = schedule::duration)]
    pub(crate) webhook_cert_lifetime: Option<Duration>,
    /// Its flag is among those of `run`, since it also exists without the `webhooks` feature.
    #[arg(skip)]
    pub(crate) mode: WebhookMode,
}

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub(crate) enum WebhookMode {
    /// The operator writes their configurations
    #[default]
    Managed,
    /// The manifests have the configurations, and cert-manager the certificates
    Static,
    /// They are neither served nor registered
    Off,
}

#[cfg(feature = "webhooks")]
pub(crate) type Flags = Settings;

#[cfg(not(feature = "webhooks"))]
#[derive(clap::Args)]
#[group(id = "operator-runtime-webhooks")]
pub(crate) struct Flags {}

#[cfg(not(feature = "webhooks"))]
impl Flags {
    pub(crate) fn apply(self, _settings: &mut Settings) {}
}

/// Where the API server calls the webhooks.
#[derive(Clone)]
pub(crate) enum Endpoint {
    Url { base: String, host: String, port: u16 },
    Service { namespace: String, name: String, port: u16 },
}

impl Settings {
    pub(crate) fn apply(self, settings: &mut Self) {
        settings.webhook_addr = self.webhook_addr.or(settings.webhook_addr);
        settings.webhook_url = self.webhook_url.or(settings.webhook_url.take());
        settings.webhook_service = self.webhook_service.or(settings.webhook_service.take());
        settings.webhook_cert_dir = self.webhook_cert_dir.or(settings.webhook_cert_dir.take());
        settings.webhook_cert_lifetime =
            self.webhook_cert_lifetime.or(settings.webhook_cert_lifetime);
    }

    pub(crate) fn lifetime(&self) -> Result<Duration, Error> {
        let lifetime = Some(self.webhook_cert_lifetime.unwrap_or(DEFAULT_LIFETIME))
            .filter(|lifetime| LIFETIMES.contains(lifetime));
        lifetime.ok_or_else(|| {
            Error::setup("--webhook-cert-lifetime must be from 20 seconds to 10 years")
        })
    }

    pub(crate) fn endpoint(&self, operator: &str, own_namespace: &str) -> Result<Endpoint, Error> {
        let Some(url) = &self.webhook_url else { return self.service(operator, own_namespace) };
        if let Ok(uri) = url.parse::<Uri>()
            && uri.scheme_str() == Some("https")
            && uri.path() == "/"
            && !url.contains(['?', '#', '@'])
            && let Some(host) = uri.host()
        {
            let (host, port) =
                (host.trim_matches(['[', ']']).into(), uri.port_u16().unwrap_or(443));
            return Ok(Endpoint::Url { base: url.trim_end_matches('/').into(), host, port });
        }
        Err(Error::setup(
            "--webhook-url must be https://, a host and a port, like https://127.0.0.1:9443",
        ))
    }

    pub(crate) fn service(&self, operator: &str, own_namespace: &str) -> Result<Endpoint, Error> {
        let given = self.webhook_service.clone().unwrap_or_else(|| service_name(operator));
        let (namespace, name) = given.split_once('/').unwrap_or((own_namespace, &given));
        if !is_dns_label(namespace) || !is_dns_label(name) {
            let advice = "write --webhook-service NAME or NAMESPACE/NAME";
            return Err(Error::Setup(format!("{given:?} does not name a Service; {advice}")));
        }
        Ok(Endpoint::Service { namespace: namespace.into(), name: name.into(), port: 443 })
    }

    /// The `conversion` of a printed CRD. It has no CA bundle, so until an operator adds one,
    /// conversion fails instead of dropping fields.
    pub(crate) fn unclaimed_conversion(
        &self,
        operator: &str,
        own_namespace: &str,
    ) -> Result<Value, Error> {
        if !cfg!(feature = "webhooks") {
            let why =
                "a CRD with several versions needs the `webhooks` feature of operator-runtime";
            return Err(Error::setup(why));
        }
        Ok(self.service(operator, own_namespace)?.conversion(None))
    }
}

/// A Service's name must begin with a letter.
pub(crate) fn service_name(operator: &str) -> String {
    let dashed = operator.replace('.', "-");
    if dashed.starts_with(|c: char| c.is_ascii_digit()) {
        format!("op-{dashed:.60}").trim_end_matches('-').into()
    } else {
        dashed
    }
}

impl Endpoint {
    /// The name of the webhook configurations. The same URL gives the same name, so that the next
    /// local run takes over what a crash left behind.
    pub(crate) fn configuration(&self, operator: &str) -> String {
        match self {
            Self::Url { base, .. } => {
                format!(
                    "{operator}.local-{}",
                    &DigestKey::default().salted(base).of(None).to_hex()[..8]
                )
            }
            Self::Service { .. } => operator.into(),
        }
    }

    /// The name that the certificate must be for.
    pub(crate) fn host(&self) -> String {
        match self {
            Self::Url { host, .. } => host.clone(),
            Self::Service { namespace, name, .. } => format!("{name}.{namespace}.svc"),
        }
    }

    pub(crate) fn client_config(&self, path: &str, bundle: Option<&str>) -> Value {
        let mut config = match self {
            Self::Url { base, .. } => json!({"url": format!("{base}{path}")}),
            Self::Service { namespace, name, port } => {
                json!({"service": {"namespace": namespace, "name": name, "port": port, "path": path}})
            }
        };
        if let Some(bundle) = bundle {
            config["caBundle"] = bundle.into();
        }
        config
    }

    pub(crate) fn conversion(&self, bundle: Option<&str>) -> Value {
        json!({"strategy": "Webhook", "webhook": {"conversionReviewVersions": ["v1"], "clientConfig": self.client_config("/convert", bundle)}})
    }
}

/// The Secret through which the replicas behind a Service share their certificates.
pub(crate) fn secret_name(service: &str) -> String {
    format!("{service}-webhook-tls")
}
