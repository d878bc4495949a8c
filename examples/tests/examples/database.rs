//! The `database` example through a restore, a growing volume and kill -9.

use operator_testkit::Workloads;

use super::*;

const DATABASES: &str = "/apis/example.com/v1/namespaces/NS/databases";
const SETS: &str = "/apis/apps/v1/namespaces/NS/statefulsets";
const JOBS: &str = "/apis/batch/v1/namespaces/NS/jobs";
const SECRETS: &str = "/api/v1/namespaces/NS/secrets";
const SERVICES: &str = "/api/v1/namespaces/NS/services";
const CLAIMS: &str = "/api/v1/namespaces/NS/persistentvolumeclaims";
const PODS: &str = "/api/v1/namespaces/NS/pods";

/// The operator for the namespace of `scene`, as the user of `home`, with the Database `orders` to
/// handle.
async fn operator(home: &Scene<'_>, scene: &Scene<'_>) -> Command {
    let executable = env!("CARGO_BIN_EXE_database");
    scene.install(documents(&printed(executable, &["crds"])).remove(0)).await;
    scene.kubectl(&["apply", "-f", concat!(env!("CARGO_MANIFEST_DIR"), "/database.yaml")]);
    example(executable, home, &["-n", &scene.namespace]).await
}

fn workloads(scene: &Scene) -> Workloads {
    Workloads::new(scene.plane.client().unwrap(), &scene.namespace)
}

fn is_ready(db: &Value) -> bool {
    let ready = condition(db, "Ready");
    ready["status"] == "True" && ready["observedGeneration"] == db["metadata"]["generation"]
}

async fn read(scene: &Scene<'_>, collection: &str, name: &str) -> Value {
    scene.at(collection).get(name).await.unwrap().unwrap()
}

async fn until_said(scene: &Scene<'_>, text: &str) {
    let says = |db: &Value| !is_ready(db) && db["status"]["conditions"].to_string().contains(text);
    scene.at(DATABASES).until("orders", says).await.unwrap();
}

#[tokio::test]
async fn is_ready_only_while_its_pod_is_and_migrates_each_version() {
    use k8s_openapi::api::{apps::v1::StatefulSet, batch::v1::Job};
    let scene = scene!(shared_plane().await);
    let (_program, workloads) =
        (Program::start(&mut operator(&scene, &scene).await).await, workloads(&scene));
    until_said(&scene, "StatefulSet orders is not ready").await;
    workloads.succeed::<StatefulSet>("orders").await.unwrap();
    until_said(&scene, "Job orders-migration is not ready").await;
    workloads.fail::<Job>("orders-migration", "the schema is locked").await.unwrap();
    until_said(&scene, "the schema is locked").await;

    let _running = workloads.run();
    scene.at(DATABASES).patch("orders", json!({"spec": {"version": "17.6"}})).await.unwrap();
    assert_eq!(
        scene.at(DATABASES).until("orders", is_ready).await.unwrap()["status"]["version"],
        "17.6"
    );
    workloads.fail::<StatefulSet>("orders", "the disk is full").await.unwrap();
    until_said(&scene, "0 of 1 pods are ready").await;
}

#[tokio::test]
async fn waits_for_its_tls_secret_and_follows_the_certificate_alone() {
    let scene = scene!(shared_plane().await);
    let (_program, _running) =
        (Program::start(&mut operator(&scene, &scene).await).await, workloads(&scene).run());
    scene.at(DATABASES).patch("orders", json!({"spec": {"tlsSecret": "tls"}})).await.unwrap();
    until_said(&scene, &format!("Secret {}/tls does not exist", scene.namespace)).await;
    scene.at(SECRETS).create(json!({"metadata": {"name": "tls"}})).await.unwrap();
    until_said(&scene, "has no tls.crt").await;
    let mut before = Value::Null;
    for certificate in ["first", "second"] {
        scene
            .at(SECRETS)
            .patch("tls", json!({"stringData": {"tls.crt": certificate}}))
            .await
            .unwrap();
        let mark = |set: &Value| set["spec"]["template"]["metadata"]["annotations"].clone();
        before = mark(&scene.at(SETS).until("orders", |set| mark(set) != before).await.unwrap());
        scene.at(DATABASES).until("orders", is_ready).await.unwrap();
    }
}

#[tokio::test]
async fn grows_its_claim_and_keeps_its_pod_with_kill_9_after_each_write() {
    let scene = scene!(shared_plane().await);
    let (mut command, databases) = (operator(&scene, &scene).await, scene.at(DATABASES));
    let proxy = operator_testkit::FaultProxy::start(scene.plane).await.unwrap();
    command.env("KUBECONFIG", proxy.kubeconfig(&scene.user).unwrap());
    let (mut program, _running) = (Program::start(&mut command).await, workloads(&scene).run());
    databases.until("orders", is_ready).await.unwrap();
    let pod = read(&scene, PODS, "orders-0").await["metadata"]["uid"].take();
    for allowed in 0.. {
        let (size, old) = (11 + allowed, read(&scene, SETS, "orders").await);
        let fault = proxy.inject(refuse_writes_after(allowed));
        databases.patch("orders", json!({"spec": {"size": size}})).await.unwrap();
        databases.until("orders", |db| fault.hits() > 0 || is_ready(db)).await.unwrap();
        program.kill();
        let was_interrupted = fault.hits() > 0;
        drop(fault);
        program = Program::start(&mut command).await;
        databases.until("orders", |db| is_ready(db) && db["status"]["size"] == size).await.unwrap();

        let (set, claim) =
            (read(&scene, SETS, "orders").await, read(&scene, CLAIMS, "data-orders-0").await);
        assert_ne!(set["metadata"]["uid"], old["metadata"]["uid"]);
        for claim in [&claim, &set["spec"]["volumeClaimTemplates"][0]] {
            assert_eq!(claim["spec"]["resources"]["requests"]["storage"], format!("{size}Gi"));
        }
        assert_eq!(read(&scene, PODS, "orders-0").await["metadata"]["uid"], pod);
        if !was_interrupted {
            // The claim's patch, the refused apply, the dry run, the deletion and the new set, at
            // least.
            assert!(allowed >= 5);
            break;
        }
    }

    let before = read(&scene, SETS, "orders").await;
    databases.patch("orders", json!({"spec": {"size": 100, "version": "no tag"}})).await.unwrap();
    until_said(&scene, "spec.template.labels").await;
    assert_eq!(read(&scene, SETS, "orders").await, before);
}

/// Whether kstatus, and so Flux, Helm and kpt, would call a custom resource `Current`.
fn is_current(db: &Value) -> bool {
    let observed = &db["status"]["observedGeneration"];
    let has = |kind, status: &str| condition(db, kind)["status"] == status;
    db["metadata"]["deletionTimestamp"].is_null()
        && (observed.is_null() || *observed == db["metadata"]["generation"])
        && !(has("Reconciling", "True")
            || has("Stalled", "True")
            || has("Ready", "False")
            || has("Ready", "Unknown"))
}

#[tokio::test]
async fn kstatus_never_calls_it_ready_early() {
    use k8s_openapi::api::{apps::v1::StatefulSet, batch::v1::Job};
    let (scene, executable) = (scene!(shared_plane().await), env!("CARGO_BIN_EXE_database"));
    operator(&scene, &scene).await;
    let (history, databases) = (History::of(&scene, DATABASES).await, scene.at(DATABASES));
    let flags = [
        "-n",
        &scene.namespace,
        "--leader-elect",
        "--own-namespace",
        &scene.namespace,
        "--lease-duration=5s",
    ];
    let mut command = example(executable, &scene, &flags).await;
    let (mut leader, workloads) = (Program::start(&mut command).await, workloads(&scene));
    // For each generation, its last state before the test lets it become ready.
    let mut unready = Vec::new();
    for (round, upset) in ["none", "kill", "handover", "downtime"].into_iter().enumerate() {
        let version = format!("17.{}", 5 + round);
        if upset == "downtime" {
            leader.stop().await;
        }
        databases.patch("orders", json!({"spec": {"version": version}})).await.unwrap();
        if upset == "kill" {
            leader.kill();
        }
        if upset != "none" {
            let mut before = std::mem::replace(&mut leader, Program::start(&mut command).await);
            if upset == "handover" {
                until_said(&scene, "StatefulSet orders is not ready").await;
                before.stop().await;
            }
        }
        until_said(&scene, "StatefulSet orders is not ready").await;
        workloads.succeed::<StatefulSet>("orders").await.unwrap();
        until_said(&scene, "Job orders-migration is not ready").await;
        unready.push(read(&scene, DATABASES, "orders").await);
        workloads.succeed::<Job>("orders-migration").await.unwrap();
        assert_eq!(
            databases.until("orders", is_current).await.unwrap()["status"]["version"],
            version
        );
    }
    databases
        .patch("orders", json!({"metadata": {"finalizers": ["example.com/hold"]}}))
        .await
        .unwrap();
    databases.delete("orders").await.unwrap();
    let last = databases
        .until("orders", |db| condition(db, "Ready")["reason"] == "Deleting")
        .await
        .unwrap();

    let states = history.up_to(&last).await;
    for (index, state) in states.iter().enumerate().filter(|(_, state)| is_current(state)) {
        let gate = unready
            .iter()
            .find(|gate| gate["metadata"]["generation"] == state["metadata"]["generation"]);
        assert!(
            states[..index].contains(gate.unwrap()) && is_ready(state),
            "ready early: {state:#}"
        );
        assert_eq!(state["status"]["version"], state["spec"]["version"]);
    }
}

/// Nothing here finishes a namespace's deletion, so this does.
async fn delete_namespace(scene: &Scene<'_>) {
    for path in [DATABASES, SETS, JOBS, SECRETS, SERVICES, PODS, CLAIMS] {
        let collection = scene.at(path);
        scene.kubectl(&["delete", path.rsplit('/').next().unwrap(), "--all", "--wait=false"]);
        until("the namespace to empty", async || {
            collection.list().await.unwrap().is_empty().then_some(())
        })
        .await
        .unwrap();
    }
    let namespaces = scene.at("/api/v1/namespaces");
    namespaces.delete(&scene.namespace).await.unwrap();
    let file = scene.user.kubeconfig().with_extension("json");
    std::fs::write(
        &file,
        json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": scene.namespace}})
            .to_string(),
    )
    .unwrap();
    scene.kubectl(&[
        "replace",
        "--raw",
        &format!("/api/v1/namespaces/{}/finalize", scene.namespace),
        "-f",
        file.to_str().unwrap(),
    ]);
    namespaces.until_gone(&scene.namespace).await.unwrap();
}

#[tokio::test]
async fn is_ready_again_with_its_password_and_its_children_after_a_restore() {
    let (home, scene) = (scene!(shared_plane().await), scene!(shared_plane().await));
    let mut command = operator(&home, &scene).await;
    let (mut program, _running) = (Program::start(&mut command).await, workloads(&scene).run());
    scene.at(DATABASES).until("orders", is_ready).await.unwrap();
    let password = read(&scene, SECRETS, "orders").await["data"].take();
    for (is_stopped, is_parent_first) in [(false, false), (true, false), (true, true)] {
        let mut backup = Vec::new();
        for path in [CLAIMS, SECRETS, SERVICES, SETS, JOBS, DATABASES] {
            let mut object = exported(
                read(
                    &scene,
                    path,
                    scene.at(path).list().await.unwrap()[0]["metadata"]["name"].as_str().unwrap(),
                )
                .await,
            );
            // The server generates these from a Job's UID, and takes no others.
            if path == JOBS {
                (object["spec"]["selector"], object["spec"]["template"]["metadata"]) =
                    (Value::Null, Value::Null);
            }
            backup.push((scene.at(path), object));
        }
        backup.rotate_right(usize::from(is_parent_first));
        if is_stopped {
            program.stop().await;
        }
        delete_namespace(&scene).await;
        scene
            .at("/api/v1/namespaces")
            .create(json!({"metadata": {"name": scene.namespace}}))
            .await
            .unwrap();
        let mut restored = Vec::new();
        for (objects, object) in &backup {
            // Admission may still remember the namespace as terminating.
            restored.push(
                until("the restore", async || objects.create(object.clone()).await.ok())
                    .await
                    .unwrap(),
            );
        }
        if is_stopped {
            program = Program::start(&mut command).await;
        }
        let parent = scene.at(DATABASES).until("orders", is_ready).await.unwrap();
        for ((objects, _), restored) in backup.iter().zip(&restored) {
            let live = objects.list().await.unwrap().remove(0);
            assert_eq!(
                live["metadata"]["uid"], restored["metadata"]["uid"],
                "a {} was replaced",
                restored["kind"]
            );
        }
        assert_eq!(read(&scene, SECRETS, "orders").await["data"], password);
        assert_eq!(
            read(&scene, SETS, "orders").await["metadata"]["ownerReferences"][0]["uid"],
            parent["metadata"]["uid"]
        );
        assert_eq!(program.complaints(), [""; 0]);
    }
}
