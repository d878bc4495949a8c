//! A local run beside replicas that are deployed.

use operator_tests::*;

use crate::fixture_in;

const WIDGETS: usize = 6;

async fn until_all_by(harness: &Harness, programs: &[&Program]) {
    let is_theirs =
        |widget: &Value| programs.iter().any(|program| widget["status"]["by"] == program.id());
    for number in 0..WIDGETS {
        harness.widgets().until(&format!("w{number}"), is_theirs).await.unwrap();
    }
}

/// The fixture's handler logs an error if another process is handling the same Widget.
#[track_caller]
fn assert_no_overlap(program: &Program) {
    assert_eq!(program.log().lines().find(|line| line.contains(" ERROR ")), None);
}

async fn the_work_moves_there_and_back(election: &str) {
    let (harness, locks) = (harness!(), tempfile::tempdir().unwrap());
    // Another name than that of the other tests' operators, so that a search of all namespaces
    // finds only this one.
    let command = |flags: &[&str]| {
        let mut command = fixture_in(&harness, "exclusive");
        command
            .env("LOCKS", locks.path())
            .env("NAME", format!("{}.example.com", harness.namespace()));
        command.args(flags).arg("--lease-duration=10s");
        command
    };
    assert_says!(
        Program::failure(&mut command(&["--take-over"])).await,
        "no Lease of this operator was found"
    );
    let deployed = || command(&[election, "--own-namespace", harness.namespace()]);
    let (first, second) =
        (Program::start(&mut deployed()).await, Program::start(&mut deployed()).await);
    let refusal = Program::failure(&mut command(&[])).await;
    assert_says!(refusal, "is running as", "--take-over", "--leader-elect=false");
    let mut unaware = Program::start(&mut command(&["--leader-elect=false"])).await;
    assert_says!(
        unaware.until_logged("is also running as").await,
        "WARN",
        harness.namespace(),
        "--take-over"
    );
    unaware.stop().await;
    harness.create_many(WIDGETS).await;
    until_all_by(&harness, &[&first, &second]).await;

    for is_killed in [false, true] {
        let mut laptop = Program::start(&mut command(&["--take-over"])).await;
        until_all_by(&harness, &[&laptop]).await;
        if is_killed {
            assert_says!(
                Program::failure(&mut command(&["--take-over"])).await,
                "has taken over already"
            );
            let doctor = crate::outcome(&mut command(&[
                "doctor",
                election,
                "--own-namespace",
                harness.namespace(),
            ]))
            .1;
            assert_says!(doctor, "which runs with --take-over");
            laptop.kill();
        } else {
            laptop.stop().await;
        }
        until_all_by(&harness, &[&first, &second]).await;
        assert_no_overlap(&laptop);
    }
    // A shard with no Widget can be the last to move back.
    let doctor = || {
        crate::outcome(&mut command(&["doctor", election, "--own-namespace", harness.namespace()]))
            .1
    };
    until("every Lease to move back", async || (!doctor().contains("--take-over")).then_some(()))
        .await
        .unwrap();
    for replica in [first, second] {
        assert_says!(replica.log(), "standing by for --take-over");
        assert_no_overlap(&replica);
    }
}

#[tokio::test]
async fn from_a_leader() {
    the_work_moves_there_and_back("--leader-elect").await;
}

#[tokio::test]
async fn from_shards() {
    the_work_moves_there_and_back("--shards=3").await;
}

#[tokio::test]
async fn it_refuses_and_writes_nothing_while_another_run_has_taken_over() {
    let harness = harness!();
    let leases = harness.at("/apis/coordination.k8s.io/v1/namespaces/NS/leases");
    let take_over = format!("{OPERATOR}-take-over");
    let scope = format!("--namespace={}", harness.namespace());
    for name in [OPERATOR, &take_over] {
        let lease = json!({
            "metadata": {
                "name": name,
                "labels": {"test.example.com/lease": "true"},
                "annotations": {"test.example.com/scope": scope},
            },
            "spec": {"holderIdentity": "other", "leaseDurationSeconds": 600},
        });
        leases.create(lease).await.unwrap();
    }
    let mut laptop = Program::spawn(fixture_in(&harness, "plain,gate").args([
        "--take-over",
        "--own-namespace",
        harness.namespace(),
    ]));
    let mut renewals = 0;
    let status = until("the refusal", async || {
        renewals += 1;
        leases.patch(&take_over, json!({"spec": {"leaseTransitions": renewals}})).await.unwrap();
        laptop.status()
    });
    assert_eq!(status.await.unwrap().code(), Some(1));
    assert_says!(laptop.log(), "other has taken over already");
    assert!(!laptop.log().contains("webhooks"));
    assert_eq!(leases.list().await.unwrap().len(), 2);
}

#[tokio::test]
async fn a_run_for_other_namespaces_than_the_replicas_is_refused_or_warned_of() {
    let harness = harness!();
    let command = |namespaces: &str, flag: &str| {
        let mut command = fixture_in(&harness, "plain");
        command.args([flag, "-n", namespaces, "--own-namespace", harness.namespace()]);
        command
    };
    let both = format!("{0},{0}-other", harness.namespace());
    let deployed = Program::start(&mut command(&both, "--leader-elect")).await;
    deployed.until_logged("took the Lease").await;

    let said = Program::failure(&mut command(harness.namespace(), "--take-over")).await;
    assert_says!(said, "cannot take over", format!("--namespace={both}"));
    assert!(!deployed.log().contains("standing by"));

    let second = Program::start(&mut command(harness.namespace(), "--leader-elect")).await;
    assert_says!(second.until_logged("WARN").await, both, "--own-namespace");
}

/// Acts as a deployed replica of an earlier release, and never returns. The Lease has the scope of
/// a later release, which was rolled back.
async fn renew_as_an_earlier_release(harness: &Harness, name: &str) {
    let leases = harness.at("/apis/coordination.k8s.io/v1/namespaces/NS/leases");
    let annotations = json!({
        format!("{name}/yields"): "earlier",
        format!("{name}/scope"): "--namespace=stale",
        format!("{name}/scope-of"): "later",
    });
    let labels = json!({format!("{name}/lease"): "true"});
    let metadata = json!({"name": name, "labels": labels, "annotations": annotations});
    let spec = json!({"holderIdentity": "earlier", "leaseDurationSeconds": 15});
    leases.create(json!({"metadata": metadata, "spec": spec})).await.unwrap();
    for renewals in 1.. {
        leases.patch(name, json!({"spec": {"leaseTransitions": renewals}})).await.unwrap();
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
}

#[tokio::test]
async fn a_replica_that_does_not_say_what_it_watches_is_not_taken_to_watch_nothing() {
    let harness = harness!();
    let name = format!("{}.example.com", harness.namespace());
    let command = |flags: &[&str]| {
        let mut command = crate::fixture("plain");
        command.env("KUBECONFIG", harness.user().kubeconfig()).env("NAME", &name).args(flags);
        command
    };
    let local_runs = async {
        let leases = harness.at("/apis/coordination.k8s.io/v1/namespaces/NS/leases");
        leases.until(&name, |_| true).await.unwrap();
        let said = Program::failure(&mut command(&["--all-namespaces"])).await;
        assert_says!(said, "is running as earlier", "--take-over");

        let laptop = Program::spawn(&mut command(&["--take-over", "-n", harness.namespace()]));
        assert_says!(laptop.until_logged("earlier release").await, "WARN", "-n");
        laptop.until_logged("joining the election").await;
    };
    tokio::select! {
        () = renew_as_an_earlier_release(&harness, &name) => {}
        () = local_runs => {}
    }
}

#[tokio::test]
async fn a_local_run_with_an_election_in_another_namespace_is_refused() {
    let harness = harness!();
    let command = |flags: &[&str]| {
        let mut command = fixture_in(&harness, "plain");
        command.env("NAME", format!("{}.example.com", harness.namespace())).args(flags);
        command.arg("--lease-duration=5s");
        command
    };
    let flags = ["--leader-elect", "--own-namespace", harness.namespace()];
    let deployed = Program::start(&mut command(&flags)).await;
    deployed.until_logged("took the Lease").await;
    for election in ["--leader-elect", "--shards=2"] {
        let said = Program::failure(&mut command(&[election])).await;
        assert_says!(said, "is running as", "--take-over", "--own-namespace");
    }
}
