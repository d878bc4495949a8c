//! The settings for how the API server reaches the webhooks, from flags and builder methods.
//!
//! A deployed operator is called through a Service. An operator on a developer's machine is called
//! at a URL instead, which is a *local run*. [`Endpoint`] is either of the two, and gives the names
//! and the `clientConfig` that follow from the choice.
//!
//! clap shows the doc comments on the fields of [`Settings`] and on the variants of [`WebhookMode`]
//! in `--help`.

#![cfg_attr(not(feature = "webhooks"), allow(dead_code))]

use std::{net::SocketAddr, ops::RangeInclusive, path::PathBuf, time::Duration};

use http::Uri;
use operator_core::{
    json::digest::DigestKey,
    syntax::{schedule, selector::is_dns_label},
};
use serde_json::{Value, json};

use crate::{Error, net::socket_address};

/// The port on which the operator listens by default.
pub(crate) const WEBHOOK_PORT: u16 = 9443;
/// The port of the Service, and of a URL that names no port.
const HTTPS_PORT: u16 = 443;

/// The two resources that register admission webhooks.
pub(crate) const CONFIGURATIONS: [&str; 2] =
    ["mutatingwebhookconfigurations", "validatingwebhookconfigurations"];

/// How long a self-issued certificate lasts by default.
const DEFAULT_LIFETIME: Duration = Duration::from_secs(90 * 24 * 3600);
/// The allowed values of `--webhook-cert-lifetime`.
const LIFETIMES: RangeInclusive<Duration> =
    Duration::from_secs(20)..=Duration::from_secs(3650 * 24 * 3600);

// The same struct is the operator's settings and the parsed flags. It has no doc comment, because
// clap would show that as the description of the command.
#[derive(Clone, Default, clap::Args)]
#[group(id = "operator-runtime-webhooks")]
pub(crate) struct Settings {
    /// Serve webhooks here [default: port 9443, or that of --webhook-url]
    #[arg(
        long,
        env = "OPERATOR_WEBHOOK_ADDR",
        value_name = "HOST:PORT",
        value_parser = socket_address
    )]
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
    #[arg(
        long,
        env = "OPERATOR_WEBHOOK_CERT_LIFETIME",
        value_name = "DURATION",
        value_parser = schedule::duration
    )]
    pub(crate) webhook_cert_lifetime: Option<Duration>,
    /// The flag `--webhooks` is defined with the other flags of `run`, because that flag also
    /// exists without the `webhooks` feature.
    #[arg(skip)]
    pub(crate) mode: WebhookMode,
}

/// Who registers the webhooks with the API server.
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

/// The `--webhook-*` flags.
#[cfg(feature = "webhooks")]
pub(crate) type Flags = Settings;

// Without the `webhooks` feature, there are no such flags.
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
    /// A local run. `base` is the whole URL, without a slash at its end.
    Url { base: String, host: String, port: u16 },
    /// A deployed operator.
    Service { namespace: String, name: String, port: u16 },
}

impl Settings {
    /// Overrides `settings` with each of these flags that was given.
    pub(crate) fn apply(self, settings: &mut Self) {
        settings.webhook_addr = self.webhook_addr.or(settings.webhook_addr);
        settings.webhook_url = self.webhook_url.or(settings.webhook_url.take());
        settings.webhook_service = self.webhook_service.or(settings.webhook_service.take());
        settings.webhook_cert_dir = self.webhook_cert_dir.or(settings.webhook_cert_dir.take());
        settings.webhook_cert_lifetime =
            self.webhook_cert_lifetime.or(settings.webhook_cert_lifetime);
    }

    /// How long a self-issued certificate lasts.
    pub(crate) fn lifetime(&self) -> Result<Duration, Error> {
        let lifetime = self.webhook_cert_lifetime.unwrap_or(DEFAULT_LIFETIME);
        if !LIFETIMES.contains(&lifetime) {
            return Err(Error::setup(
                "--webhook-cert-lifetime must be from 20 seconds to 10 years",
            ));
        }
        Ok(lifetime)
    }

    /// The URL if one was given, and otherwise the Service. `operator` is the operator's name.
    pub(crate) fn endpoint(&self, operator: &str, own_namespace: &str) -> Result<Endpoint, Error> {
        let Some(url) = &self.webhook_url else { return self.service(operator, own_namespace) };
        parse_url(url).ok_or_else(|| {
            Error::setup(
                "--webhook-url must be https://, a host and a port, like https://127.0.0.1:9443",
            )
        })
    }

    fn service(&self, operator: &str, own_namespace: &str) -> Result<Endpoint, Error> {
        let (namespace, name) = self.namespace_and_name_of_service(operator, own_namespace)?;
        Ok(Endpoint::Service { namespace, name, port: HTTPS_PORT })
    }

    /// The Service of a deployed operator, even if this run was given a URL.
    pub(crate) fn namespace_and_name_of_service(
        &self,
        operator: &str,
        own_namespace: &str,
    ) -> Result<(String, String), Error> {
        let given = self.webhook_service.clone().unwrap_or_else(|| service_name(operator));
        let (namespace, name) = given.split_once('/').unwrap_or((own_namespace, &given));
        if !is_dns_label(namespace) || !is_dns_label(name) {
            let advice = "write --webhook-service NAME or NAMESPACE/NAME";
            return Err(Error::Setup(format!("{given:?} does not name a Service; {advice}")));
        }
        Ok((namespace.into(), name.into()))
    }

    /// The `conversion` of a CRD that no running operator has filled in, such as a printed CRD. It
    /// names the Service but has no CA bundle. Until an operator adds the bundle, conversion fails,
    /// which is safer than the strategy `None`, under which the API server would drop fields.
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

/// Accepts `https://host` or `https://host:port`, with nothing after that but a slash.
fn parse_url(url: &str) -> Option<Endpoint> {
    let uri: Uri = url.parse().ok()?;
    if uri.scheme_str() != Some("https") || uri.path() != "/" || url.contains(['?', '#', '@']) {
        return None;
    }
    Some(Endpoint::Url {
        base: url.trim_end_matches('/').into(),
        // A URL has an IPv6 address in brackets, and a certificate has it without them.
        host: uri.host()?.trim_matches(['[', ']']).into(),
        port: uri.port_u16().unwrap_or(HTTPS_PORT),
    })
}

/// The default name of the Service: the operator's name with dashes for dots.
pub(crate) fn service_name(operator: &str) -> String {
    let dashed = operator.replace('.', "-");
    if !dashed.starts_with(|c: char| c.is_ascii_digit()) {
        return dashed;
    }
    // A Service's name begins with a letter, has at most 63 characters, and does not end in a dash.
    format!("op-{dashed:.60}").trim_end_matches('-').into()
}

impl Endpoint {
    /// The name of the webhook configurations. A local run has its own configurations, named after
    /// its URL, so that the next run at that URL replaces the configurations that a crash left
    /// behind.
    pub(crate) fn configuration(&self, operator: &str) -> String {
        match self {
            Self::Url { base, .. } => {
                let digest_of_url = DigestKey::default().salted(base).of(None).to_hex();
                format!("{operator}.local-{}", &digest_of_url[..8])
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

    /// The `clientConfig` of the webhook at `path`. `bundle` is the CA bundle, already in base64.
    pub(crate) fn client_config(&self, path: &str, bundle: Option<&str>) -> Value {
        let mut config = match self {
            Self::Url { base, .. } => json!({"url": format!("{base}{path}")}),
            Self::Service { namespace, name, port } => json!({
                "service": {"namespace": namespace, "name": name, "port": port, "path": path},
            }),
        };
        if let Some(bundle) = bundle {
            config["caBundle"] = bundle.into();
        }
        config
    }

    /// The `spec.conversion` of a CRD that this operator converts.
    pub(crate) fn conversion(&self, bundle: Option<&str>) -> Value {
        json!({
            "strategy": "Webhook",
            "webhook": {
                "conversionReviewVersions": ["v1"],
                "clientConfig": self.client_config("/convert", bundle),
            },
        })
    }
}

/// The name of the ClusterRole that lets an operator write its webhook configurations. That role is
/// also their owner, so deleting the role deletes the configurations.
pub(crate) fn role_name(operator: &str, own_namespace: &str) -> String {
    format!("{operator}:{own_namespace}:webhooks")
}

/// The name of the Secret through which the replicas behind a Service share their certificates.
pub(crate) fn secret_name(service: &str) -> String {
    format!("{service}-webhook-tls")
}
