//! Webhooks behind a Service, with two replicas.

use std::{collections::HashSet, net::SocketAddr, sync::Arc};

use operator_tests::*;
use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};

use crate::{
    fixture_in,
    webhooks::local_run::{VALIDATING, try_widget, until_denying},
};

/// Nothing routes Services on the test plane, so this does: each connection to the next ready
/// replica.
async fn route(listener: TcpListener, ready: Arc<Mutex<Vec<SocketAddr>>>) {
    while let Ok((mut client, _)) = listener.accept().await {
        let next = ready.lock().pop();
        let Some(next) = next else { continue };
        ready.lock().insert(0, next);
        tokio::spawn(async move {
            tokio::io::copy_bidirectional(&mut client, &mut TcpStream::connect(next).await?).await
        });
    }
}

#[tokio::test]
async fn writes_see_no_failure_across_rotations_and_the_restart_of_a_replica() {
    let harness = harness!();
    let port = free_address().port();
    let service = json!({"metadata": {"name": "gate"}, "spec": {"ports": [{"port": port}]}});
    let service = harness.at("/api/v1/namespaces/NS/services").create(service).await.unwrap();
    let ready = Arc::new(Mutex::new(Vec::new()));
    tokio::spawn(route(
        TcpListener::bind((service["spec"]["clusterIP"].as_str().unwrap(), port)).await.unwrap(),
        ready.clone(),
    ));
    let replica = async |address: SocketAddr| {
        let mut command = fixture_in(&harness, "gate");
        command.args([
            "--webhook-service",
            &format!("{}/gate", harness.namespace()),
            "--webhook-cert-lifetime",
            "40s",
        ]);
        let program = Program::spawn(command.args(["--webhook-addr", &address.to_string()]));
        program.until_health("/readyz/webhooks", 200, "").await;
        ready.lock().push(address);
        program
    };
    let addresses = [free_address(), free_address()];
    let (mut first, mut second) = tokio::join!(replica(addresses[0]), replica(addresses[1]));
    until_denying(&harness).await;
    let configuration = async || harness.at(VALIDATING).get(OPERATOR).await.unwrap().unwrap();
    let exclusion = json!({
        "key": "kubernetes.io/metadata.name",
        "operator": "NotIn",
        "values": ["kube-system", harness.namespace()],
    });
    assert_eq!(
        configuration().await["webhooks"][1]["namespaceSelector"]["matchExpressions"][1],
        exclusion
    );
    harness.create("leaving", json!({"metadata": {"finalizers": ["other.example.com/x"]}})).await;

    let stream = async {
        for n in 0.. {
            harness.set_spec("leaving", json!({"size": n % 100})).await;
            assert_says!(
                try_widget(&harness, json!({"size": 101})).await.unwrap_err(),
                "denied the request: too large"
            );
            harness.journal().note("write");
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    };
    let upheaval = async {
        let mut bundles = HashSet::new();
        let mut until_bundles = async |count: usize| {
            let changed = async || {
                bundles.insert(
                    configuration().await["webhooks"][0]["clientConfig"]["caBundle"].to_string(),
                );
                (bundles.len() >= count).then_some(())
            };
            until("a rotation", changed).await.unwrap();
        };
        until_bundles(2).await;
        for (program, address) in [(&mut first, addresses[0]), (&mut second, addresses[1])] {
            program.terminate();
            program.until_health("/readyz/webhooks", 503, "").await;
            ready.lock().retain(|known| *known != address);
            assert!(program.exited().await.unwrap().success());
            assert_eq!(program.complaints(), [""; 0]);
            *program = replica(address).await;
        }
        // By the third, the first certificate has expired.
        until_bundles(3).await;
        harness.journal().until_count("write", harness.journal().count("write") + 20).await;
    };
    tokio::select! { () = stream => unreachable!(), () = upheaval => {} }

    // What a replica of an earlier release left, and a second installation, both come late.
    let mutating = harness.at(&VALIDATING.replace("validating", "mutating"));
    let leftover = json!({
        "name": "gone.example.com",
        "clientConfig": {"url": "https://127.0.0.1:1"},
        "sideEffects": "None",
        "admissionReviewVersions": ["v1"],
    });
    mutating.create(json!({"metadata": {"name": OPERATOR}, "webhooks": [leftover]})).await.unwrap();
    mutating.until_gone(OPERATOR).await.unwrap();
    let mut rival = fixture_in(&harness, "gate");
    let mut rival = Program::spawn(rival.args([
        "--webhook-service",
        "default/kubernetes",
        "--webhook-addr",
        "127.0.0.1:0",
    ]));
    rival.until_health("/readyz", 503, "belongs to an installation behind the Service").await;
    rival.kill();
    until_denying(&harness).await;

    first.kill();
    second.kill();
    assert_says!(try_widget(&harness, json!({})).await.unwrap_err(), "failed calling webhook");
    harness.widgets().delete("leaving").await.unwrap();
    harness.widgets().patch("leaving", json!({"metadata": {"finalizers": null}})).await.unwrap();
    harness.widgets().until_gone("leaving").await.unwrap();
}
