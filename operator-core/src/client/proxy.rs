//! Picks a proxy by Go's rules, as kubectl does, and connects through it.

use std::{io, net::IpAddr};

use base64::{Engine, prelude::BASE64_STANDARD};
use http::{HeaderValue, Uri};
use hyper_rustls::HttpsConnector;
use hyper_util::{
    client::legacy::connect::{
        Connected, Connection, HttpConnector,
        proxy::{SocksV5, Tunnel},
    },
    rt::TokioIo,
};
use ipnet::IpNet;
use percent_encoding::percent_decode_str;
use tower::{BoxError, ServiceExt};

use super::auth::AuthError;
use crate::client::is_loopback;

/// A connection to a server, however it was made.
pub(super) trait Stream: hyper::rt::Read + hyper::rt::Write + Send + Unpin {}

impl<T: tokio::io::AsyncRead + tokio::io::AsyncWrite + Send + Unpin> Stream for TokioIo<T> {}
impl<T: hyper::rt::Read + hyper::rt::Write + Send + Unpin> Stream
    for hyper_rustls::MaybeHttpsStream<T>
{
}

impl Connection for Box<dyn Stream> {
    fn connected(&self) -> Connected {
        Connected::new()
    }
}

/// It holds a password, so it has no `Debug`.
#[derive(Clone, PartialEq)]
pub(super) struct Proxy {
    /// Without the user.
    url: Uri,
    login: Option<(String, String)>,
}

impl Proxy {
    /// `proxy-url` counts for any server. `variable` reads the environment.
    pub(super) fn choose(
        server: &Uri,
        proxy_url: Option<&str>,
        variable: impl Fn(&str) -> Option<String>,
    ) -> Result<Option<Self>, AuthError> {
        if let Some(url) = proxy_url {
            return Self::parse("proxy-url", url).map(Some);
        }
        let get = |name: &str| {
            [name, &name.to_lowercase()].into_iter().filter_map(&variable).find(|it| !it.is_empty())
        };
        let (name, host) = ("HTTPS_PROXY", server.host().unwrap_or_default().to_lowercase());
        let port = server.port_u16().unwrap_or(443);
        let exceptions = get("NO_PROXY").unwrap_or_default().to_lowercase();
        let is_direct = server.scheme_str() == Some("http")
            || is_loopback(&host)
            || exceptions.split(',').any(|entry| covers(entry.trim(), &host, port));
        let with_scheme =
            |url: String| if url.contains("://") { url } else { format!("http://{url}") };
        get(name).filter(|_| !is_direct).map(|url| Self::parse(name, &with_scheme(url))).transpose()
    }

    fn parse(source: &str, url: &str) -> Result<Self, AuthError> {
        let refuse = || {
            AuthError(format!(
                "{source} must be a URL that begins with http://, https:// or socks5://"
            ))
        };
        let (scheme, rest) = url.split_once("://").ok_or_else(refuse)?;
        let (scheme, usual_port) = match &*scheme.to_lowercase() {
            "http" => ("http", 80),
            "https" => ("https", 443),
            "socks5" | "socks5h" => ("socks5", 1080),
            _ => return Err(refuse()),
        };
        let (user, address) =
            rest.rsplit_once('@').map_or((None, rest), |(user, address)| (Some(user), address));
        let address: Uri = format!("{scheme}://{address}").parse().map_err(|_| refuse())?;
        let (host, port) =
            (address.host().ok_or_else(refuse)?, address.port_u16().unwrap_or(usual_port));
        let decoded = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let login = user.map(|user| user.split_once(':').unwrap_or((user, "")));
        Ok(Self {
            url: format!("{scheme}://{host}:{port}").parse().map_err(|_| refuse())?,
            login: login.map(|(name, password)| (decoded(name), decoded(password))),
        })
    }

    /// Like Go, it checks an HTTPS proxy with the server's TLS settings, which `tls` has.
    pub(super) async fn connect(
        self,
        server: Uri,
        tcp: HttpConnector,
        tls: HttpsConnector<HttpConnector>,
    ) -> Result<Box<dyn Stream>, BoxError> {
        let through = |error: BoxError| {
            let causes = std::iter::successors(Some(&*error as &dyn std::error::Error), |error| {
                error.source()
            });
            let causes: Vec<_> = causes.map(ToString::to_string).collect();
            io::Error::other(format!("through the proxy {}: {}", self.url, causes.join(": ")))
        };
        if self.url.scheme_str() == Some("socks5") {
            let mut socks = SocksV5::new(self.url.clone(), tcp);
            if let Some((name, password)) = self.login.clone() {
                socks = socks.with_auth(name, password);
            }
            return Ok(Box::new(
                socks.oneshot(server).await.map_err(|error| through(error.into()))?,
            ));
        }
        let mut tunnel = Tunnel::new(self.url.clone(), tls);
        if let Some((name, password)) = &self.login {
            let encoded = BASE64_STANDARD.encode(format!("{name}:{password}"));
            tunnel = tunnel.with_auth(HeaderValue::try_from(format!("Basic {encoded}"))?);
        }
        Ok(Box::new(tunnel.oneshot(server).await.map_err(|error| through(error.into()))?))
    }
}

/// Whether an entry of `NO_PROXY` covers this server. One that makes no sense covers nothing.
fn covers(entry: &str, host: &str, port: u16) -> bool {
    let address = |text: &str| text.trim_matches(['[', ']']).parse::<IpAddr>().ok();
    if let Ok(network) = entry.parse::<IpNet>() {
        return address(host).is_some_and(|host| network.contains(&host));
    }
    let (name, only_port) = match entry.rsplit_once(':').filter(|_| address(entry).is_none()) {
        Some((name, only_port)) => (name, only_port),
        None => (entry, ""),
    };
    let is_it = match (address(name), address(host)) {
        (Some(listed), host) => Some(listed) == host,
        (None, Some(_)) => false,
        (None, None) => match name.strip_prefix("*.").or(name.strip_prefix('.')) {
            Some(domain) => host.ends_with(&format!(".{domain}")),
            None => !name.is_empty() && (host == name || host.ends_with(&format!(".{name}"))),
        },
    };
    entry == "*" || (is_it && (only_port.is_empty() || only_port == port.to_string()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_proxied(server: &str, exceptions: &str) -> bool {
        let variable = |name: &str| match name {
            "https_proxy" => Some("proxy.example.com:3128".into()),
            "NO_PROXY" => Some(exceptions.into()),
            _ => None,
        };
        Proxy::choose(&server.parse().unwrap(), None, variable).unwrap().is_some()
    }

    #[test]
    fn no_proxy_follows_gos_rules() {
        for (server, direct, proxied) in [
            ("https://api.corp.io", " a, CORP.io ,", "orp.io,,10.0.0.0/8"),
            ("https://api.corp.io", "*.corp.io", ".api.corp.io"),
            ("https://api.corp.io:6443", ".corp.io:6443", "corp.io:443"),
            ("https://api.corp.io", "x,*", "*corp.io"),
            ("https://10.1.2.3", "10.0.0.0/8", "2.3,10.1.2.3:6443"),
            ("https://[fd00::1]:6443", "fd00::1", "fd00::2"),
            ("https://[fd00::1]:6443", "[fd00::1]:6443", "[fd00::1]:443"),
        ] {
            assert!(
                !is_proxied(server, direct) && is_proxied(server, proxied),
                "{server} {direct}"
            );
        }
        assert!(
            ["https://localhost", "https://127.0.0.2", "http://corp.io"]
                .iter()
                .all(|it| !is_proxied(it, ""))
        );
    }
}
