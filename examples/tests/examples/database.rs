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

/// The operator for the namespace of `harness`, as the user of `home`, with the Database `orders`
/// to handle.
async fn operator(home: &Harness, harness: &Harness) -> Command {
    let executable = env!("CARGO_BIN_EXE_database");
    harness.install(documents(&printed(executable, &["crds"])).remove(0)).await;
    harness.kubectl(&["apply", "-f", concat!(env!("CARGO_MANIFEST_DIR"), "/database.yaml")]);
    example(executable, home, &["-n", harness.namespace()]).await
}

fn workloads(harness: &Harness) -> Workloads {
    Workloads::new(harness.plane().client().unwrap(), harness.namespace())
}

fn is_ready(db: &Value) -> bool {
    let ready = condition(db, "Ready");
    ready["status"] == "True" && ready["observedGeneration"] == db["metadata"]["generation"]
}

async fn read(harness: &Harness, collection: &str, name: &str) -> Value {
    harness.at(collection).get(name).await.unwrap().unwrap()
}

async fn until_said(harness: &Harness, text: &str) {
    let says = |db: &Value| !is_ready(db) && db["status"]["conditions"].to_string().contains(text);
    harness.at(DATABASES).until("orders", says).await.unwrap();
}

#[tokio::test]
async fn is_ready_only_while_its_pod_is_and_migrates_each_version() {
    use k8s_openapi::api::{apps::v1::StatefulSet, batch::v1::Job};
    let harness = harness!(shared_plane().await);
    let _program = Program::start(&mut operator(&harness, &harness).await).await;
    let workloads = workloads(&harness);
    until_said(&harness, "StatefulSet orders is not ready").await;
    workloads.succeed::<StatefulSet>("orders").await.unwrap();
    until_said(&harness, "Job orders-migration is not ready").await;
    workloads.fail::<Job>("orders-migration", "the schema is locked").await.unwrap();
    until_said(&harness, "the schema is locked").await;

    let _running = workloads.run();
    harness.at(DATABASES).patch("orders", json!({"spec": {"version": "17.6"}})).await.unwrap();
    assert_eq!(
        harness.at(DATABASES).until("orders", is_ready).await.unwrap()["status"]["version"],
        "17.6"
    );
    workloads.fail::<StatefulSet>("orders", "the disk is full").await.unwrap();
    until_said(&harness, "orders-0 is not ready: its container postgres is in CrashLoopBackOff")
        .await;
}

#[tokio::test]
async fn waits_for_its_tls_secret_and_follows_the_certificate_alone() {
    let harness = harness!(shared_plane().await);
    let _program = Program::start(&mut operator(&harness, &harness).await).await;
    let _running = workloads(&harness).run();
    harness.at(DATABASES).patch("orders", json!({"spec": {"tlsSecret": "tls"}})).await.unwrap();
    until_said(&harness, &format!("Secret {}/tls does not exist", harness.namespace())).await;
    harness.at(SECRETS).create(json!({"metadata": {"name": "tls"}})).await.unwrap();
    until_said(&harness, "has no tls.crt").await;
    let mut before = Value::Null;
    for certificate in ["first", "second"] {
        harness
            .at(SECRETS)
            .patch("tls", json!({"stringData": {"tls.crt": certificate}}))
            .await
            .unwrap();
        let mark = |set: &Value| set["spec"]["template"]["metadata"]["annotations"].clone();
        before = mark(&harness.at(SETS).until("orders", |set| mark(set) != before).await.unwrap());
        harness.at(DATABASES).until("orders", is_ready).await.unwrap();
    }
}

#[tokio::test]
async fn grows_its_claim_and_keeps_its_pod_with_kill_9_after_each_write() {
    let harness = harness!(shared_plane().await);
    let mut command = operator(&harness, &harness).await;
    let databases = harness.at(DATABASES);
    let proxy = operator_testkit::FaultProxy::start(harness.plane()).await.unwrap();
    command.env("KUBECONFIG", proxy.kubeconfig(harness.user()).unwrap());
    let mut program = Program::start(&mut command).await;
    let _running = workloads(&harness).run();
    databases.until("orders", is_ready).await.unwrap();
    let pod = read(&harness, PODS, "orders-0").await["metadata"]["uid"].take();
    for allowed in 0.. {
        let size = 11 + allowed;
        let old = read(&harness, SETS, "orders").await;
        let fault = proxy.inject(refuse_writes_after(allowed));
        databases.patch("orders", json!({"spec": {"size": size}})).await.unwrap();
        databases.until("orders", |db| fault.hits() > 0 || is_ready(db)).await.unwrap();
        program.kill();
        let was_interrupted = fault.hits() > 0;
        drop(fault);
        program = Program::start(&mut command).await;
        databases.until("orders", |db| is_ready(db) && db["status"]["size"] == size).await.unwrap();

        let set = read(&harness, SETS, "orders").await;
        let claim = read(&harness, CLAIMS, "data-orders-0").await;
        assert_ne!(set["metadata"]["uid"], old["metadata"]["uid"]);
        for claim in [&claim, &set["spec"]["volumeClaimTemplates"][0]] {
            assert_eq!(claim["spec"]["resources"]["requests"]["storage"], format!("{size}Gi"));
        }
        assert_eq!(read(&harness, PODS, "orders-0").await["metadata"]["uid"], pod);
        if !was_interrupted {
            // The claim's patch, the refused apply, the dry run, the deletion and the new set, at
            // least.
            assert!(allowed >= 5);
            break;
        }
    }

    let before = read(&harness, SETS, "orders").await;
    databases.patch("orders", json!({"spec": {"size": 100, "version": "no tag"}})).await.unwrap();
    until_said(&harness, "spec.template.labels").await;
    assert_eq!(read(&harness, SETS, "orders").await, before);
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
    let harness = harness!(shared_plane().await);
    let executable = env!("CARGO_BIN_EXE_database");
    operator(&harness, &harness).await;
    let history = History::of(&harness, DATABASES).await;
    let databases = harness.at(DATABASES);
    let flags = [
        "-n",
        harness.namespace(),
        "--leader-elect",
        "--own-namespace",
        harness.namespace(),
        "--lease-duration=5s",
    ];
    let mut command = example(executable, &harness, &flags).await;
    let mut leader = Program::start(&mut command).await;
    let workloads = workloads(&harness);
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
                until_said(&harness, "StatefulSet orders is not ready").await;
                before.stop().await;
            }
        }
        until_said(&harness, "StatefulSet orders is not ready").await;
        // The controller and the operator take turns: a new revision, a deleted pod, a new pod.
        let has_rolled = async || {
            workloads.succeed::<StatefulSet>("orders").await.unwrap();
            let conditions =
                read(&harness, DATABASES, "orders").await["status"]["conditions"].take();
            conditions.to_string().contains("Job orders-migration is not ready").then_some(())
        };
        until("the roll", has_rolled).await.unwrap();
        unready.push(read(&harness, DATABASES, "orders").await);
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
async fn delete_namespace(harness: &Harness) {
    for path in [DATABASES, SETS, JOBS, SECRETS, SERVICES, PODS, CLAIMS] {
        let collection = harness.at(path);
        harness.kubectl(&["delete", path.rsplit('/').next().unwrap(), "--all", "--wait=false"]);
        until("the namespace to empty", async || {
            collection.list().await.unwrap().is_empty().then_some(())
        })
        .await
        .unwrap();
    }
    let namespaces = harness.at("/api/v1/namespaces");
    namespaces.delete(harness.namespace()).await.unwrap();
    let file = harness.user().kubeconfig().with_extension("json");
    std::fs::write(
        &file,
        json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": harness.namespace()}})
            .to_string(),
    )
    .unwrap();
    harness.kubectl(&[
        "replace",
        "--raw",
        &format!("/api/v1/namespaces/{}/finalize", harness.namespace()),
        "-f",
        file.to_str().unwrap(),
    ]);
    namespaces.until_gone(harness.namespace()).await.unwrap();
}

#[tokio::test]
async fn is_ready_again_with_its_password_and_its_children_after_a_restore() {
    let home = harness!(shared_plane().await);
    let harness = harness!(shared_plane().await);
    let mut command = operator(&home, &harness).await;
    let mut program = Program::start(&mut command).await;
    let _running = workloads(&harness).run();
    harness.at(DATABASES).until("orders", is_ready).await.unwrap();
    let password = read(&harness, SECRETS, "orders").await["data"].take();
    for (is_stopped, is_parent_first) in [(false, false), (true, false), (true, true)] {
        let mut backup = Vec::new();
        for path in [CLAIMS, SECRETS, SERVICES, SETS, JOBS, DATABASES] {
            let mut object = exported(
                read(
                    &harness,
                    path,
                    harness.at(path).list().await.unwrap()[0]["metadata"]["name"].as_str().unwrap(),
                )
                .await,
            );
            // The server generates these from a Job's UID, and takes no others.
            if path == JOBS {
                (object["spec"]["selector"], object["spec"]["template"]["metadata"]) =
                    (Value::Null, Value::Null);
            }
            backup.push((harness.at(path), object));
        }
        backup.rotate_right(usize::from(is_parent_first));
        if is_stopped {
            program.stop().await;
        }
        delete_namespace(&harness).await;
        harness
            .at("/api/v1/namespaces")
            .create(json!({"metadata": {"name": harness.namespace()}}))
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
        let parent = harness.at(DATABASES).until("orders", is_ready).await.unwrap();
        for ((objects, _), restored) in backup.iter().zip(&restored) {
            let live = objects.list().await.unwrap().remove(0);
            assert_eq!(
                live["metadata"]["uid"], restored["metadata"]["uid"],
                "a {} was replaced",
                restored["kind"]
            );
        }
        assert_eq!(read(&harness, SECRETS, "orders").await["data"], password);
        assert_eq!(
            read(&harness, SETS, "orders").await["metadata"]["ownerReferences"][0]["uid"],
            parent["metadata"]["uid"]
        );
        assert_eq!(program.complaints(), [""; 0]);
    }
}

/// A Database and its four children, as the example of the release 586da0e left them. What the
/// server assigns is left out, and the password is replaced.
const RELEASED: &str = include_str!("../../../tests/fixtures/children-586da0e.json");

#[tokio::test]
async fn an_upgrade_replaces_no_child_and_restarts_no_pod() {
    let harness = harness!(shared_plane().await);
    let mut command = operator(&harness, &harness).await;
    let released: Vec<Value> = serde_json::from_str(RELEASED).unwrap();
    let old_uid = released[0]["metadata"]["uid"].as_str().unwrap();
    let parent = read(&harness, DATABASES, "orders").await;
    let text = RELEASED
        .replace(old_uid, parent["metadata"]["uid"].as_str().unwrap())
        .replace("\"home", &format!("\"{}", harness.namespace()));
    let children: Vec<Value> = serde_json::from_str(&text).unwrap();
    let mut before = Vec::new();
    for (collection, child) in [SECRETS, SERVICES, SETS, JOBS].into_iter().zip(&children[1..]) {
        let name = child["metadata"]["name"].as_str().unwrap();
        harness.at(collection).create(child.clone()).await.unwrap();
        let managers = json!({"metadata": {"managedFields": child["metadata"]["managedFields"]}});
        before.push((
            collection,
            name,
            harness.at(collection).patch(name, managers).await.unwrap(),
        ));
    }

    workloads(&harness).step().await.unwrap();
    before.push((PODS, "orders-0", read(&harness, PODS, "orders-0").await));

    let program = Program::start(&mut command).await;
    let _running = workloads(&harness).run();
    harness
        .at(SETS)
        .until("orders", |set| set["spec"]["updateStrategy"] == json!({"type": "OnDelete"}))
        .await
        .unwrap();
    harness.at(DATABASES).until("orders", is_ready).await.unwrap();
    assert_eq!(program.complaints(), [""; 0]);
    let essence = |child: &Value| json!([child["metadata"]["uid"], child["spec"], child["data"]]);
    for (collection, name, mut before) in before {
        if collection == SETS {
            before["spec"]["updateStrategy"] = json!({"type": "OnDelete"});
        }
        assert_eq!(essence(&read(&harness, collection, name).await), essence(&before));
    }
}

#[tokio::test]
async fn inspect_and_plan_show_the_next_member_and_the_metrics_count_it() {
    use k8s_openapi::api::apps::v1::StatefulSet;
    let harness = harness!(shared_plane().await);
    let mut command = operator(&harness, &harness).await;
    let mut program = Program::start(&mut command).await;
    let workloads = workloads(&harness);
    let running = workloads.run();
    harness.at(DATABASES).until("orders", is_ready).await.unwrap();
    let run = |arguments: &[&str]| {
        let mut command = Program::command(env!("CARGO_BIN_EXE_database"));
        command.env("KUBECONFIG", harness.plane().kubeconfig()).args(arguments);
        String::from_utf8(command.args(["-n", harness.namespace()]).output().unwrap().stdout)
            .unwrap()
    };

    // The member is down, and so gets time to recover before the new pod override restarts it.
    let unready = json!({"status": {"conditions": [{"type": "Ready", "status": "False"}]}});
    let pod = harness.at(PODS).patch("orders-0/status", unready).await.unwrap();
    let pod_override = json!({"spec": {"nodeSelector": {"disk": "ssd"}}});
    harness
        .at(DATABASES)
        .patch("orders", json!({"spec": {"podOverride": pod_override}}))
        .await
        .unwrap();
    until_said(&harness, "next to restart").await;
    assert_says!(
        run(&["inspect"]),
        "orders-0 is not ready, and gets 10m to recover; orders-0 is next to restart"
    );

    program.stop().await;
    drop(running);
    workloads.succeed::<StatefulSet>("orders").await.unwrap();
    assert_says!(run(&["plan"]), "DELETE pods", "orders-0) RESTARTS PODS");
    assert_eq!(read(&harness, PODS, "orders-0").await["metadata"]["uid"], pod["metadata"]["uid"]);

    let program = Program::start(&mut command).await;
    let _running = workloads.run();
    harness.at(DATABASES).until("orders", is_ready).await.unwrap();
    assert_eq!(read(&harness, PODS, "orders-0").await["spec"]["nodeSelector"]["disk"], "ssd");
    program.until_health("/metrics", 200, "operator_members_total{action=\"restarted\"} 1").await;
    harness.until_event("MemberRestarted").await;
}

#[tokio::test]
async fn a_failed_backup_is_run_again_by_retry_and_stops_no_later_one() {
    use k8s_openapi::api::batch::v1::Job;
    let harness = harness!(shared_plane().await);
    let mut command = operator(&harness, &harness).await;
    let mut program = Program::start(&mut command).await;
    let workloads = workloads(&harness);
    let databases = harness.at(DATABASES);
    let run = |arguments: &[&str]| {
        let mut command = Program::command(env!("CARGO_BIN_EXE_database"));
        command.env("KUBECONFIG", harness.plane().kubeconfig()).args(arguments);
        String::from_utf8(command.args(["-n", harness.namespace()]).output().unwrap().stdout)
            .unwrap()
    };
    // The name of a Job whose UID is not among `seen`.
    let mut seen = Vec::new();
    let mut next_job = async || {
        let new = until("a new Job", async || {
            let jobs = harness.at(JOBS).list().await.unwrap();
            jobs.into_iter().find(|job| !seen.contains(&job["metadata"]["uid"]))
        });
        let metadata = new.await.unwrap()["metadata"].take();
        seen.push(metadata["uid"].clone());
        metadata["name"].as_str().unwrap().to_owned()
    };
    let until_backed_up = async |status: &str, text: &str| {
        let says = |db: &Value| {
            let condition = condition(db, "BackedUp");
            condition["status"] == status && condition.to_string().contains(text)
        };
        databases.until("orders", says).await.unwrap()
    };
    // Has the operator come back from downtime in which the tick of this New Year has fallen.
    let mut miss_new_year = async |years_ago: i16| {
        let db = databases.until("orders", |db| ticks(db).is_object()).await.unwrap();
        program.stop().await;
        let mut record = record_of(&db);
        let year = k8s_openapi::jiff::Timestamp::now().to_string()[..4].parse::<i16>().unwrap();
        let new_year: k8s_openapi::jiff::Timestamp =
            format!("{}-01-01T00:00:00Z", year - years_ago).parse().unwrap();
        record["ticks"]["back_up/timer"]["next"] = new_year.as_millisecond().into();
        let annotations = json!({RECORD: record.to_string()});
        databases.patch("orders", json!({"metadata": {"annotations": annotations}})).await.unwrap();
        program = Program::start(&mut command).await;
        format!("{year}-01-01T00:00:00Z")
    };

    let schedule = |text| json!({"spec": {"backup": {"schedule": text}}});
    databases.patch("orders", schedule("0 0 1 1 *")).await.unwrap();
    let tick = miss_new_year(2).await;
    let job = next_job().await;
    workloads.fail::<Job>(&job, "the disk is full").await.unwrap();
    until_backed_up("False", "the disk is full").await;
    assert_says!(run(&["inspect", "database/orders"]), "the disk is full", &tick);
    run(&["retry", "database/orders"]);
    assert_eq!(next_job().await, job);
    workloads.succeed::<Job>(&job).await.unwrap();
    assert_eq!(until_backed_up("True", "").await["status"]["lastBackup"], tick);

    databases.patch("orders", schedule("* * * * * *")).await.unwrap();
    workloads.fail::<Job>(&next_job().await, "the disk is full").await.unwrap();
    workloads.succeed::<Job>(&next_job().await).await.unwrap();
    databases.until("orders", |db| db["status"]["lastBackup"] != tick).await.unwrap();
}

const RECORD: &str = "db.example.com/record";

fn record_of(db: &Value) -> Value {
    serde_json::from_str(db["metadata"]["annotations"][RECORD].as_str().unwrap_or("null")).unwrap()
}

fn ticks(db: &Value) -> Value {
    record_of(db)["ticks"]["back_up/timer"].clone()
}
