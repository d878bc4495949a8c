//! `once`, `history`, and `apply` of a Job with a TTL.

use k8s_openapi::api::batch::v1::Job;
use operator_tests::*;

const JOBS: &str = "/apis/batch/v1/namespaces/NS/jobs";

fn job(name: &str, image: &str, ttl: Option<u32>) -> Job {
    let pod = json!({"restartPolicy": "Never", "containers": [{"name": "c", "image": image}]});
    let spec = json!({"ttlSecondsAfterFinished": ttl, "template": {"spec": pod}});
    serde_json::from_value(json!({"metadata": {"name": name}, "spec": spec})).unwrap()
}

#[on::timer(interval = "24h", labels = "nightly")]
async fn nightly(_widget: &Widget, jobs: Children<Job>) -> Result<()> {
    jobs.apply(job("nightly", "a", Some(0))).await.map(drop)
}

#[on::reconcile(condition = "Ready", labels = "!nightly")]
async fn run(widget: &Widget, jobs: Children<Job>) -> Result<()> {
    let has = |label| widget.labels().contains_key(label);
    let key = &widget.spec.mode;
    let job = job(&widget.name_any(), key, has("ttl").then_some(0));
    if has("apply") {
        require_ready(&jobs.apply(job).await?)
    } else if has("history") {
        jobs.history(2).once(key, job).await
    } else {
        jobs.once(key, job).await
    }
}

async fn create(harness: &Harness, labels: Value) {
    harness.create("w", json!({"metadata": {"labels": labels}, "spec": {"mode": "a"}})).await;
}

async fn set_key(harness: &Harness, key: &str) {
    harness.set_spec("w", json!({"mode": key})).await;
    harness.settle().await.unwrap();
}

async fn ready(harness: &Harness) -> Value {
    harness.settle().await.unwrap();
    condition(&harness.widgets().get("w").await.unwrap().unwrap(), "Ready").clone()
}

/// The image of each Job, in order. It is the Job's key.
async fn keys(harness: &Harness) -> Vec<String> {
    harness.settle().await.unwrap();
    let jobs = harness.at(JOBS).list().await.unwrap();
    let image = |job: &Value| job["spec"]["template"]["spec"]["containers"][0]["image"].clone();
    let mut keys: Vec<_> = jobs.iter().map(|job| image(job).as_str().unwrap().into()).collect();
    keys.sort();
    keys
}

async fn clean_up(harness: &Harness) {
    harness.settle().await.unwrap();
    harness.kubectl(&["delete", "jobs", "--all", "--cascade=background"]);
}

#[tokio::test]
async fn a_job_gets_its_ttl_only_after_its_outcome_is_stored_and_does_not_run_again() {
    for labels in [json!({"ttl": ""}), json!({"ttl": "", "apply": ""})] {
        let harness = harness!();
        let running = harness.start_operator().await;
        create(&harness, labels).await;
        assert_says!(ready(&harness).await["message"], "Job w is not ready");
        let has_ttl = |job: &Value| job["spec"]["ttlSecondsAfterFinished"] == 0;
        assert!(!has_ttl(&harness.at(JOBS).get("w").await.unwrap().unwrap()));

        harness.workloads().succeed::<Job>("w").await.unwrap();
        harness.settle().await.unwrap();
        // `Workloads` cleans up a Job whose TTL is over.
        harness.workloads().step().await.unwrap();
        harness.at(JOBS).until_gone("w").await.unwrap();
        let widget = harness.widgets().get("w").await.unwrap().unwrap();
        assert!(record(&widget)["children"]["jobs"][0]["completed"].is_string());
        assert_eq!(keys(&harness).await, [""; 0]);
        running.stop().await.unwrap();
        let _running = harness.start_operator().await;
        assert_eq!(keys(&harness).await, [""; 0]);
        assert_eq!(ready(&harness).await["status"], "True");

        set_key(&harness, "b").await;
        assert_eq!(keys(&harness).await, ["b"]);
    }
}

#[tokio::test]
async fn a_new_key_waits_for_the_running_job() {
    let harness = harness!();
    let _running = harness.start_operator().await;
    create(&harness, json!({})).await;
    assert_eq!(keys(&harness).await, ["a"]);
    set_key(&harness, "b").await;
    assert_says!(ready(&harness).await["message"], "still running for an earlier key");
    assert_eq!(keys(&harness).await, ["a"]);
    harness.workloads().succeed::<Job>("w").await.unwrap();
    assert_eq!(keys(&harness).await, ["b"]);
}

#[tokio::test]
async fn a_failed_key_does_not_run_again_when_its_job_is_gone() {
    for labels in [json!({"ttl": ""}), json!({"ttl": "", "apply": ""})] {
        let harness = harness!();
        let _running = harness.start_operator().await;
        create(&harness, labels).await;
        harness.workloads().fail::<Job>("w", "the schema is locked").await.unwrap();
        clean_up(&harness).await;
        assert_eq!(keys(&harness).await, [""; 0]);
        assert_says!(ready(&harness).await["message"], "the schema is locked");
        set_key(&harness, "b").await;
        assert_eq!(keys(&harness).await, ["b"]);
    }
}

#[tokio::test]
async fn a_job_that_is_deleted_while_it_runs_is_made_again() {
    let harness = harness!();
    let _running = harness.start_operator().await;
    create(&harness, json!({})).await;
    clean_up(&harness).await;
    assert_eq!(keys(&harness).await, ["a"]);
}

#[tokio::test]
async fn however_many_keys_pass_a_history_and_the_record_stay_small() {
    let harness = harness!();
    let _running = harness.start_operator().await;
    let _workloads = harness.workloads().run();
    create(&harness, json!({"history": ""})).await;
    let mut sizes = Vec::new();
    for number in 10..50 {
        let edit = json!({"spec": {"mode": format!("k{number}")}});
        let generation =
            harness.widgets().patch("w", edit).await.unwrap()["metadata"]["generation"].take();
        let is_done = |widget: &Value| {
            let ready = condition(widget, "Ready");
            ready["status"] == "True" && ready["observedGeneration"] == generation
        };
        let widget = harness.widgets().until("w", is_done).await.unwrap();
        sizes.push(record(&widget)["children"].to_string().len());
    }
    assert_eq!(keys(&harness).await, ["k48", "k49"]);
    assert!(sizes.iter().all(|size| *size == sizes[0]), "{sizes:?}");
}

#[tokio::test]
async fn a_job_that_apply_has_made_is_the_run_of_the_first_key() {
    let harness = harness!();
    let _running = harness.start_operator().await;
    create(&harness, json!({"apply": ""})).await;
    harness.workloads().succeed::<Job>("w").await.unwrap();
    let uid = async || harness.at(JOBS).get("w").await.unwrap().unwrap()["metadata"]["uid"].take();
    let before = uid().await;
    harness.set_labels("w", json!({"apply": null})).await;
    assert_eq!(ready(&harness).await["status"], "True");
    assert_eq!(uid().await, before);
    set_key(&harness, "b").await;
    assert_eq!(keys(&harness).await, ["b"]);
}

#[tokio::test]
async fn in_a_unit_test_once_waits_for_the_job_and_refuses_what_cannot_work() {
    let jobs = Children::<Job>::default();
    assert!(jobs.once("a", job("w", "a", None)).await.unwrap_err().is::<Waiting>());
    let mut completed = json!(job("w", "a", None));
    completed["status"] = json!({"conditions": [{"type": "Complete", "status": "True"}]});
    let jobs: Children<Job> = [serde_json::from_value(completed).unwrap()].into_iter().collect();
    jobs.once("a", job("w", "a", None)).await.unwrap();
    for (jobs, name, why) in [
        (jobs.clone(), "", "needs a metadata.name"),
        (jobs.history(0), "w", "at least one"),
        (jobs.keeping(), "w", "leave out `keeping()`"),
    ] {
        assert_says!(jobs.once("a", job(name, "a", None)).await.unwrap_err(), why);
    }
}

#[tokio::test]
async fn a_timer_that_applies_a_job_with_a_ttl_runs_it_at_each_tick() {
    let harness = harness!();
    let _running = harness.start_operator().await;
    create(&harness, json!({"nightly": ""})).await;
    for _ in 0..2 {
        harness.settle().await.unwrap();
        let job = harness.at(JOBS).get("nightly").await.unwrap().unwrap();
        assert_eq!(job["spec"]["ttlSecondsAfterFinished"], 0);
        clean_up(&harness).await;
        harness.advance(Duration::from_hours(25)).await.unwrap();
    }
}

#[tokio::test]
async fn a_job_that_apply_has_run_and_its_ttl_has_removed_is_the_run_of_the_first_key() {
    let harness = harness!();
    let _running = harness.start_operator().await;
    create(&harness, json!({"apply": "", "ttl": ""})).await;
    harness.workloads().succeed::<Job>("w").await.unwrap();
    clean_up(&harness).await;
    harness.set_labels("w", json!({"apply": null})).await;
    assert_eq!(ready(&harness).await["status"], "True");
    assert_eq!(keys(&harness).await, [""; 0]);
}

#[tokio::test]
async fn a_job_gets_no_ttl_while_its_outcome_cannot_be_stored() {
    let harness = harness!();
    let _running = harness.start_operator().await;
    create(&harness, json!({"ttl": ""})).await;
    harness.settle().await.unwrap();
    let is_record =
        |it: &operator_testkit::Proxied| it.method == "PATCH" && it.uri.contains("widgets/w?");
    let fault = harness.inject(Fault::reply(500, "etcd is full").on(is_record));
    harness.workloads().succeed::<Job>("w").await.unwrap();
    let calls = harness.calls().len();
    until("more attempts", async || (harness.calls().len() > calls + 2).then_some(()))
        .await
        .unwrap();
    assert!(fault.hits() > 0);
    let job = harness.at(JOBS).get("w").await.unwrap().unwrap();
    assert_eq!(job["spec"]["ttlSecondsAfterFinished"], Value::Null);
}

#[tokio::test]
async fn a_key_that_comes_back_while_a_later_one_runs_waits_and_runs_again() {
    let harness = harness!();
    let _running = harness.start_operator().await;
    create(&harness, json!({})).await;
    harness.workloads().succeed::<Job>("w").await.unwrap();
    set_key(&harness, "b").await;
    set_key(&harness, "a").await;
    assert_eq!(ready(&harness).await["status"], "False");
    assert_eq!(keys(&harness).await, ["b"]);
    harness.workloads().succeed::<Job>("w").await.unwrap();
    assert_eq!(keys(&harness).await, ["a"]);
}
