//! `migrate`, between the releases that add and remove a CRD's version.

use std::{
    process::Command,
    sync::atomic::{AtomicUsize, Ordering},
};

use futures::{StreamExt, stream};
use operator_tests::*;

use crate::{
    fixture, outcome,
    webhooks::versions::{CRDS, apply},
};

const COUNT: usize = 500;
const CRD: &str = "rods.rods.example.com";
/// How long a release may take to become ready. After a change of the CRD, the API server converts
/// each stored object before it answers a list, and shows no progress meanwhile.
const START_LIMIT: Duration = Duration::from_secs(300);
/// The writes of the interrupted `migrate` that get a reply.
const ANSWERED_WRITES: usize = 150;

fn managed_in_v1(rods: &[Value]) -> usize {
    rods.iter()
        .filter(|rod| rod["metadata"]["managedFields"].to_string().contains("rods.example.com/v1"))
        .count()
}

/// Starts a release, and waits until its watch is live.
async fn start(release: &mut Command) -> Program {
    let program = Program::spawn(release);
    let is_ready = async || {
        let (code, _) = ask_health(&program.log(), "/readyz").await?;
        (code == 200).then_some(())
    };
    until_within(START_LIMIT, "the release to be ready", is_ready).await.unwrap();
    program
}

/// Waits until the release has all objects, and has no work left.
async fn until_idle(program: &Program) {
    let has_all = format!("operator_objects{{resource=\"{CRD}\"}} {COUNT}.0\n");
    program.until_health("/metrics", 200, &has_all).await;
    program.until_idle(CRD).await;
}

#[tokio::test]
async fn five_hundred_objects_go_from_v1_to_v2_with_kill_9_on_the_way() {
    // Its load would starve the tests that share a control plane.
    let plane = Arc::new(ControlPlane::start().await.unwrap());
    let harnesses = [harness!(plane.clone()), harness!(plane.clone())];
    let harness = &harnesses[0];
    let release = |modules: &str, arguments: &[&str]| -> Command {
        let mut command = fixture(modules);
        command.env("KUBECONFIG", harness.user().kubeconfig()).args(arguments);
        command
    };
    let stored_versions = async || {
        harness.at(CRDS).get(CRD).await.unwrap().unwrap()["status"]["storedVersions"].take()
    };
    let all = async |version: &str| {
        harness.at(&format!("/apis/rods.example.com/{version}/rods")).list().await.unwrap()
    };
    let apply_nth = async |version: &str, manager: &str, n: usize, spec| {
        apply(
            &harnesses[n % 2],
            &format!("rods.example.com/{version}"),
            manager,
            &format!("r{n}"),
            spec,
        )
        .await
    };

    let mut first = start(&mut release("rods::v1", &["--install-crds"])).await;
    let create = async |n| {
        apply_nth("v1", "cutter", n, json!({"meters": n})).await.unwrap();
        apply_nth("v1", "painter", n, json!({"color": format!("c{n}")})).await.unwrap();
    };
    stream::iter(0..COUNT).for_each_concurrent(8, create).await;
    let unfinished = async || {
        let is_done = |rod: &Value| {
            let handlers = record(rod)["handlers"].take();
            handlers["weigh/field/spec.meters"]["digest"].is_string()
                && !handlers.to_string().contains("open")
        };
        all("v1").await.iter().filter(|rod| !is_done(rod)).count()
    };
    until_none_left("the first release's work", unfinished).await.unwrap();
    until_idle(&first).await;
    first.stop().await;

    const BOTH: &str = "rods::v2,rods::both";
    let url = format!("https://{}", free_address());
    let mut second = start(&mut release(BOTH, &["--install-crds", "--webhook-url", &url])).await;
    until_idle(&second).await;
    assert_says!(outcome(&mut release(BOTH, &["doctor"])).1, format!("migrate {CRD}"), "run `");
    assert_says!(
        Program::failure(&mut release("rods::v2", &["--install-crds"])).await,
        "run `migrate` first"
    );
    let (code, said) = outcome(&mut release(BOTH, &["migrate", "--dry-run"]));
    assert_eq!((code, managed_in_v1(&all("v2").await)), (0, COUNT), "{said}");
    assert_says!(said, "would write 500 of 500");

    let proxy = operator_testkit::FaultProxy::start(&plane).await.unwrap();
    let migrate = || {
        let mut command = release(BOTH, &["migrate", "rods", "-n", harness.namespace()]);
        command.env("KUBECONFIG", proxy.kubeconfig(harness.user()).unwrap());
        command
    };
    let writes = Arc::new(AtomicUsize::new(0));
    let counted = writes.clone();
    let stall = proxy.inject(Fault::stall().on(move |request| {
        request.method == "PATCH" && counted.fetch_add(1, Ordering::SeqCst) >= ANSWERED_WRITES
    }));
    let mut interrupted = Program::spawn(&mut migrate());
    let writes_left = async || ANSWERED_WRITES.saturating_sub(writes.load(Ordering::SeqCst));
    until_none_left("the writes that get a reply", writes_left).await.unwrap();
    interrupted.until_logged("100 of 500").await;
    until("a write to hang", async || (stall.hits() > 0).then_some(())).await.unwrap();
    interrupted.kill();
    drop(stall);
    assert!((1..COUNT).contains(&managed_in_v1(&all("v2").await)));

    let denied = json!({
        "apiVersion": "v1",
        "kind": "Status",
        "status": "Failure",
        "code": 400,
        "message": "admission webhook \"x\" denied the request: no",
    });
    let denial = Fault::reply(400, denied)
        .on(|request| request.method == "PATCH" && request.uri.contains("/r499?"));
    let denial = proxy.inject(denial);
    let (code, said) = outcome_beside_the_proxy(migrate()).await;
    assert_eq!(
        (code, denial.hits(), stored_versions().await),
        (3, 1, json!(["v1", "v2"])),
        "{said}"
    );
    assert_says!(said, "wrote 499 of 500", "/r499: ");

    let (code, said) = outcome(&mut release(BOTH, &["migrate"]));
    assert_eq!((code, stored_versions().await), (0, json!(["v2"])), "{said}");
    assert!(!outcome(&mut release(BOTH, &["doctor"])).1.contains("run `"));
    until_idle(&second).await;
    second.stop().await;

    let third = start(&mut release("rods::v2", &["--install-crds"])).await;
    until_idle(&third).await;
    assert_eq!(
        harness.at(CRDS).get(CRD).await.unwrap().unwrap()["spec"]["conversion"],
        json!({"strategy": "None"})
    );
    let rods = all("v2").await;
    assert_eq!((rods.len(), managed_in_v1(&rods)), (COUNT, 0));
    for rod in rods {
        let n: usize = rod["metadata"]["name"].as_str().unwrap()[1..].parse().unwrap();
        assert_eq!(
            (&rod["spec"], &rod["status"]),
            (&json!({"length": n, "color": format!("c{n}")}), &json!({"cut": n}))
        );
    }
    for program in [&second, &third] {
        assert_eq!(program.log().lines().find(|line| line.contains(" ran ")), None);
    }
    assert_says!(
        apply_nth("v2", "painter", 7, json!({"length": 0})).await.unwrap_err(),
        "conflict",
        "cutter"
    );
    let longer = apply_nth("v2", "cutter", 7, json!({"length": 70})).await.unwrap();
    assert_eq!(longer["spec"], json!({"length": 70, "color": "c7"}));
    third.until_logged(" ran weigh for r7").await;
}

/// The proxy runs on this thread, so the command must not block it.
async fn outcome_beside_the_proxy(mut command: Command) -> (i32, String) {
    tokio::task::spawn_blocking(move || outcome(&mut command)).await.unwrap()
}
