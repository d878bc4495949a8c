//! Addresses and listening sockets, for the health server and the webhook server, and whether the
//! process runs in a pod.
//!
//! A pod may have IPv4, IPv6 or both, so "all interfaces" must work in each case.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs},
};

/// Whether the process runs in a pod. The kubelet sets this variable in every container.
pub(crate) fn in_a_pod() -> bool {
    std::env::var_os("KUBERNETES_SERVICE_HOST").is_some()
}

/// Listens on all interfaces: dual-stack if IPv6 is available, and otherwise IPv4.
pub(crate) fn bind_everywhere(port: u16) -> io::Result<TcpListener> {
    let hosts: [IpAddr; 2] = [Ipv6Addr::UNSPECIFIED.into(), Ipv4Addr::UNSPECIFIED.into()];
    // `bind` takes the first address that works.
    TcpListener::bind(&hosts.map(|host| SocketAddr::new(host, port))[..])
}

/// Listens on `address`. `[::]` stands for all interfaces, also on a host without IPv6.
pub(crate) fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    if address.ip() == Ipv6Addr::UNSPECIFIED {
        bind_everywhere(address.port())
    } else {
        TcpListener::bind(address)
    }
}

/// Reads the value of a flag like `--health-addr`. `:8080` stands for all interfaces. A host name
/// is resolved, and its first address is taken.
pub(crate) fn socket_address(text: &str) -> Result<SocketAddr, &'static str> {
    let whole = if text.starts_with(':') { format!("[::]{text}") } else { text.into() };
    let first = whole.to_socket_addrs().ok().and_then(|mut addresses| addresses.next());
    first.ok_or("write a host and a port, like 127.0.0.1:8080 or :8080")
}
