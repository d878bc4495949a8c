//! Recognises the addresses of this machine, which need neither TLS nor a proxy.

use std::net::IpAddr;

use http::Uri;

/// Whether `host`, perhaps with a port and a path after it, is this machine.
///
/// The text is parsed as a URL, just as the connection parses it. A check of the prefix would be
/// fooled by `localhost:secret@other.host`, where all before the `@` is a login, and the host is
/// `other.host`.
pub fn is_loopback(host: &str) -> bool {
    let Ok(url) = format!("http://{host}").parse::<Uri>() else { return false };
    let Some(host) = url.host() else { return false };
    let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
    host == "localhost" || address.is_ok_and(|address| address.is_loopback())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_login_that_looks_like_this_machine_is_not_the_host() {
        for remote in ["localhost:pw@other.host", "127.0.0.1:1@other.host/a", "localhost.io", ""] {
            assert!(!is_loopback(remote), "{remote}");
        }
        for local in ["localhost", "localhost:8001/a", "127.0.0.2", "[::1]:80", "me:pw@localhost"] {
            assert!(is_loopback(local), "{local}");
        }
    }
}
