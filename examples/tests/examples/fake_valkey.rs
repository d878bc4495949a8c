//! Fakes of the servers in the `valkey` example's pods. Each has a loopback address of its own, holds
//! no data, and follows or leads at once when it is told to.

use std::{
    collections::BTreeMap,
    io::{self, BufRead, BufReader, Write},
    net::{Ipv4Addr, TcpListener, TcpStream},
    thread,
};

use k8s_openapi::api::core::v1::Pod;
use operator_testkit::PodBehavior;
use operator_tests::*;
use parking_lot::Mutex;

/// The host that each server follows, by the server's IP address. A primary has `None`.
static FOLLOWS: Mutex<BTreeMap<String, Option<String>>> = Mutex::new(BTreeMap::new());

/// For `HarnessBuilder::pods`: gives a new pod its address and its server.
pub fn run(pod: &Pod) -> PodBehavior {
    if pod.status.as_ref().is_none_or(|status| status.pod_ip.is_none()) {
        let listener = loop {
            let ip = Ipv4Addr::new(127, fastrand::u8(1..), fastrand::u8(..), fastrand::u8(1..255));
            if let Ok(listener) = TcpListener::bind((ip, 6379)) {
                break listener;
            }
        };
        let ip = listener.local_addr().unwrap().ip().to_string();
        let patch = json!({"status": {"podIP": ip, "podIPs": [{"ip": ip}]}}).to_string();
        FOLLOWS.lock().insert(ip, Some("nobody.invalid".into()));
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                thread::spawn(move || serve(stream));
            }
        });
        // The pod must have its address before it is ready, so this blocks. It may be gone already.
        let mut kubectl = ControlPlane::shared().unwrap().kubectl().unwrap();
        kubectl.args(["patch", "pod", &pod.name_any(), "-n", &pod.namespace().unwrap()]);
        kubectl.args(["--subresource=status", "--type=merge", "-p", &patch]).output().unwrap();
    }
    PodBehavior::Ready
}

fn serve(mut stream: TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let ip = stream.local_addr()?.ip().to_string();
    let mut lines = BufReader::new(stream.try_clone()?).lines();
    // A command is a line with the number of its words, and then a length and a text for each.
    while let Some(count) = lines.next() {
        let count: usize = count?[1..].parse().unwrap();
        let words: Vec<_> =
            lines.by_ref().take(2 * count).skip(1).step_by(2).collect::<Result<_, _>>()?;
        stream.write_all(answer(&ip, &words).as_bytes())?;
    }
    Ok(())
}

fn answer(ip: &str, words: &[String]) -> String {
    let mut follows = FOLLOWS.lock();
    match words.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["REPLICAOF", "NO", "ONE"] => _ = follows.insert(ip.into(), None),
        ["REPLICAOF", host, _] => _ = follows.insert(ip.into(), Some(host.into())),
        ["FAILOVER", "TO", successor, ..] => {
            follows.insert(successor.into(), None);
            follows.insert(ip.into(), Some(successor.into()));
        }
        ["INFO", ..] => {
            let role = match &follows[ip] {
                None => "role:master".into(),
                Some(host) => {
                    let link = if follows.contains_key(host) { "up" } else { "down" };
                    format!("role:slave\r\nmaster_host:{host}\r\nmaster_link_status:{link}")
                }
            };
            let info = format!("{role}\r\nmaster_failover_state:no-failover\r\nmaster_replid:1");
            return format!("${}\r\n{info}\r\n", info.len());
        }
        _ => {}
    }
    "+OK\r\n".into()
}
