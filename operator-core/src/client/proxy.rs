//! Picks a proxy by Go's rules, as kubectl does, and connects through it.
//!
//! The kubeconfig's `proxy-url` applies to any server. Otherwise `HTTPS_PROXY` applies, unless the
//! server speaks plain HTTP, is on this machine, or is listed in `NO_PROXY`. No error here shows
//! the proxy's password.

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

/// An HTTP, HTTPS or SOCKS5 proxy. It may have a password, so it has no `Debug`.
#[derive(Clone, PartialEq)]
pub(super) struct Proxy {
    /// The scheme, host and port, without the login.
    url: Uri,
    login: Option<Login>,
}

#[derive(Clone, PartialEq)]
struct Login {
    user: String,
    password: String,
}

impl Login {
    /// Reads the `user:password` part of a URL.
    fn parse(text: &str) -> Self {
        let (user, password) = text.split_once(':').unwrap_or((text, ""));
        Self {
            user: percent_decode_str(user).decode_utf8_lossy().into_owned(),
            password: percent_decode_str(password).decode_utf8_lossy().into_owned(),
        }
    }
}

impl Proxy {
    /// The proxy for `server`; `None` for a direct connection. `variable` reads the environment.
    pub(super) fn choose(
        server: &Uri,
        proxy_url: Option<&str>,
        variable: impl Fn(&str) -> Option<String>,
    ) -> Result<Option<Self>, AuthError> {
        if let Some(url) = proxy_url {
            return Self::from_setting("proxy-url", url).map(Some);
        }
        let Some(mut url) = in_either_case("HTTPS_PROXY", &variable) else { return Ok(None) };
        let host = server.host().unwrap_or_default().to_lowercase();
        let port = server.port_u16().unwrap_or(443);
        let no_proxy = in_either_case("NO_PROXY", &variable).unwrap_or_default().to_lowercase();
        if server.scheme_str() == Some("http")
            || is_loopback(&host)
            || no_proxy.split(',').any(|entry| entry_covers(entry.trim(), &host, port))
        {
            return Ok(None);
        }
        if !url.contains("://") {
            url.insert_str(0, "http://");
        }
        Self::from_setting("HTTPS_PROXY", &url).map(Some)
    }

    /// Parses the proxy's `url`. The error names the `setting`, and never quotes the URL, which may
    /// have a password.
    fn from_setting(setting: &str, url: &str) -> Result<Self, AuthError> {
        Self::parse(url).ok_or_else(|| {
            AuthError(format!(
                "{setting} must be a URL that begins with http://, https:// or socks5://, and \
                 whose port is at most 65535"
            ))
        })
    }

    fn parse(url: &str) -> Option<Self> {
        let (scheme, rest) = url.split_once("://")?;
        let (scheme, default_port) = match &*scheme.to_lowercase() {
            "http" => ("http", 80),
            "https" => ("https", 443),
            "socks5" | "socks5h" => ("socks5", 1080),
            _ => return None,
        };
        let (login, address) = match rest.rsplit_once('@') {
            Some((login, address)) => (Some(Login::parse(login)), address),
            None => (None, rest),
        };
        let address: Uri = format!("{scheme}://{address}").parse().ok()?;
        let host = address.host()?;
        // `Uri` accepts a port such as 70000, and then says that there is no port.
        let port: u16 = match address.authority()?.as_str().strip_prefix(host)? {
            "" | ":" => default_port,
            after_host => after_host.strip_prefix(':')?.parse().ok()?,
        };
        Some(Self { url: format!("{scheme}://{host}:{port}").parse().ok()?, login })
    }

    /// Opens a tunnel to `server`. As in Go, an HTTPS proxy's certificate is checked with the
    /// server's TLS settings, which `tls` has.
    pub(super) async fn connect(
        self,
        server: Uri,
        tcp: HttpConnector,
        tls: HttpsConnector<HttpConnector>,
    ) -> Result<Box<dyn Stream>, BoxError> {
        if self.url.scheme_str() == Some("socks5") {
            let mut socks = SocksV5::new(self.url.clone(), tcp);
            if let Some(Login { user, password }) = self.login.clone() {
                socks = socks.with_auth(user, password);
            }
            let stream = socks.oneshot(server).await.map_err(|error| self.failed(error.into()))?;
            return Ok(Box::new(stream));
        }
        let mut tunnel = Tunnel::new(self.url.clone(), tls);
        if let Some(Login { user, password }) = &self.login {
            let encoded = BASE64_STANDARD.encode(format!("{user}:{password}"));
            tunnel = tunnel.with_auth(HeaderValue::try_from(format!("Basic {encoded}"))?);
        }
        let stream = tunnel.oneshot(server).await.map_err(|error| self.failed(error.into()))?;
        Ok(Box::new(stream))
    }

    /// The error for a failed connection through the proxy. It names the proxy, and has the causes
    /// only as text. Otherwise `transport.rs` would find a TLS error among the causes, and mistake
    /// a failed handshake with the proxy for a failed handshake with the server.
    fn failed(&self, error: BoxError) -> io::Error {
        let outermost: &dyn std::error::Error = &*error;
        let causes = std::iter::successors(Some(outermost), |error| error.source());
        let causes: Vec<_> = causes.map(ToString::to_string).collect();
        io::Error::other(format!("through the proxy {}: {}", self.url, causes.join(": ")))
    }
}

/// Reads the variable `name`, or if that is unset or empty, its lower-case twin.
fn in_either_case(name: &str, variable: impl Fn(&str) -> Option<String>) -> Option<String> {
    [name, &name.to_lowercase()].into_iter().filter_map(variable).find(|value| !value.is_empty())
}

/// Whether an entry of `NO_PROXY` covers this server. An entry that makes no sense covers nothing.
fn entry_covers(entry: &str, host: &str, port: u16) -> bool {
    if entry == "*" {
        return true;
    }
    if let Ok(network) = entry.parse::<IpNet>() {
        return ip_address(host).is_some_and(|address| network.contains(&address));
    }
    // An entry may end in `:port`. In a bare IPv6 address such as `::1`, what follows the last
    // colon is not a port.
    let (listed_host, listed_port) = match entry.rsplit_once(':') {
        Some(host_and_port) if ip_address(entry).is_none() => host_and_port,
        _ => (entry, ""),
    };
    host_matches(listed_host, host) && (listed_port.is_empty() || listed_port == port.to_string())
}

/// Whether a host that is `listed` in `NO_PROXY` matches `host`. `corp.io` matches itself and its
/// subdomains. `.corp.io` and `*.corp.io` match only subdomains.
fn host_matches(listed: &str, host: &str) -> bool {
    match (ip_address(listed), ip_address(host)) {
        (Some(listed), Some(host)) => listed == host,
        (Some(_), None) | (None, Some(_)) => false,
        (None, None) => match listed.strip_prefix("*.").or(listed.strip_prefix('.')) {
            Some(domain) => is_subdomain(host, domain),
            None => !listed.is_empty() && (host == listed || is_subdomain(host, listed)),
        },
    }
}

fn is_subdomain(host: &str, domain: &str) -> bool {
    host.ends_with(&format!(".{domain}"))
}

fn ip_address(host: &str) -> Option<IpAddr> {
    host.trim_matches(['[', ']']).parse().ok()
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
    fn a_port_out_of_range_is_refused() {
        let url_of = |setting| Proxy::parse(setting).map(|proxy| proxy.url.to_string());
        assert_eq!(url_of("http://proxy:70000"), None);
        assert_eq!(url_of("http://me:pw@[::1]:65536/"), None);
        assert_eq!(url_of("http://proxy").as_deref(), Some("http://proxy:80/"));
        assert_eq!(url_of("socks5://me:pw@[::1]:65535").as_deref(), Some("socks5://[::1]:65535/"));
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
                .all(|server| !is_proxied(server, ""))
        );
    }
}
