//! The control plane cleans up after a process that could not.

use std::{net::TcpStream, path::Path, process::Command};

use operator_tests::*;

#[tokio::test]
async fn no_process_and_no_file_outlives_a_panic_ctrl_c_or_kill_9() {
    for end in ["PANIC", "INTERRUPT", "KILL"] {
        let mut owner = Program::spawn(
            Command::new(env!("CARGO_BIN_EXE_fixture")).env("FIXTURE", "plane").env(end, "1"),
        );
        let line = owner.until_logged("up https").await;
        let [_, url, kubeconfig] = line.splitn(3, ' ').collect::<Vec<_>>().try_into().unwrap();
        let folder = Path::new(kubeconfig).parent().unwrap();
        let etcd_log = std::fs::read_to_string(folder.join("etcd.log")).unwrap();
        let etcd_ports = etcd_log
            .split("127.0.0.1:")
            .skip(1)
            .filter_map(|rest| rest.get(..5)?.parse::<u16>().ok());
        let ports: Vec<_> = etcd_ports
            .filter(|port| *port < 32_000)
            .chain(url.rsplit(':').next().unwrap().parse())
            .collect();
        assert!(ports.len() > 1);
        // The panic waits for the signal too, so that the log above is still there to be read.
        if end == "KILL" {
            owner.kill()
        } else {
            owner.interrupt()
        }
        assert!(!owner.exited().await.unwrap().success());
        let is_clean = || {
            !folder.exists()
                && ports.iter().all(|port| TcpStream::connect(("127.0.0.1", *port)).is_err())
        };
        until("the plane to be gone", async || is_clean().then_some(())).await.unwrap();
    }
}
