//! Recognises the addresses of this machine, which need neither TLS nor a proxy.

use std::net::IpAddr;

/// Whether `host`, perhaps with a port and a path after it, is this machine.
pub fn is_loopback(host: &str) -> bool {
    let host = match host.strip_prefix('[') {
        Some(bracketed) => bracketed.split(']').next(),
        None => host.split([':', '/']).next(),
    };
    host.is_some_and(|host| {
        host == "localhost" || host.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback())
    })
}
