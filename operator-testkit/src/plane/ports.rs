//! Picks the loopback ports that a control plane and an operator's webhooks listen on.
//!
//! A test may stop a server and start it again at the same address. A port from binding to port 0
//! will not do for that: it is in the kernel's ephemeral range, so any outgoing connection could
//! take it while the server is down.

use std::{collections::VecDeque, net::TcpListener, ops::Range};

use parking_lot::Mutex;

use crate::Error;

/// These ports are below the ephemeral ranges of Linux and macOS.
const CANDIDATES: Range<u16> = 15_000..32_000;
const MAX_TRIES: usize = 1000;
const MAX_REMEMBERED: usize = 4000;

/// The ports that this process has picked, newest first. Such a port may look free although it has
/// an owner, since the owner has not bound it yet or is restarting.
static PICKED: Mutex<VecDeque<u16>> = Mutex::new(VecDeque::new());

/// The ports of one control plane.
pub(super) struct Ports {
    pub(super) api_server: u16,
    pub(super) etcd_clients: u16,
    pub(super) etcd_peers: u16,
}

impl Ports {
    pub(super) fn pick() -> Result<Self, Error> {
        Ok(Self { api_server: free_port()?, etcd_clients: free_port()?, etcd_peers: free_port()? })
    }
}

/// Picks a port that is free now, and that this process has not picked lately.
pub(crate) fn free_port() -> Result<u16, Error> {
    let mut picked = PICKED.lock();
    for _ in 0..MAX_TRIES {
        let port = fastrand::u16(CANDIDATES);
        if !picked.contains(&port) && TcpListener::bind(("127.0.0.1", port)).is_ok() {
            picked.push_front(port);
            picked.truncate(MAX_REMEMBERED);
            return Ok(port);
        }
    }
    Err(Error::Other("no loopback port is free".into()))
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn a_port_that_is_not_bound_yet_is_not_picked_again() {
        let ports: HashSet<_> = (0..1000).map(|_| free_port().unwrap()).collect();
        assert_eq!(ports.len(), 1000);
    }
}
