//! Recognises the addresses of this machine, which need neither TLS nor a proxy.

use std::net::IpAddr;

/// Whether `host`, perhaps with a port and a path after it, is this machine.
pub fn is_loopback(host: &str) -> bool {
    let (host, _rest) = match host.strip_prefix('[') {
        Some(ipv6) => ipv6.split_once(']').unwrap_or((ipv6, "")),
        None => host.split_once([':', '/']).unwrap_or((host, "")),
    };
    host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}
