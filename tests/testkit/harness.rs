//! The testkit's `Harness`, as a user's tests would use it.

use k8s_openapi::api::core::v1::ConfigMap;
use operator_tests::*;

#[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "harness.example.com",
    version = "v1",
    kind = "Site",
    namespaced,
    status = "SiteStatus"
)]
struct SiteSpec {
    mode: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
struct SiteStatus {
    up: bool,
}

#[on::create]
async fn publish(site: &Site, pages: Children<ConfigMap>, events: Events) -> Result<SiteStatus> {
    ensure!(site.spec.mode != "fails", "the CDN is down");
    pages.apply(serde_json::from_value(json!({"metadata": {"name": site.name_any()}}))?).await?;
    if site.spec.mode == "hangs" {
        std::future::pending::<()>().await;
    }
    events.normal("Published", site.name_any());
    Ok(SiteStatus { up: true })
}

#[on::validate]
async fn check(site: &Site) -> Result<()> {
    ensure!(site.spec.mode != "invalid", Permanent::new("that mode is invalid"));
    Ok(())
}

#[on::delete]
async fn withdraw(_site: &Site) {}

fn operator() -> Operator {
    Operator::new("sites.example.com").module(module_path!()).crd::<Site>()
}

fn site(name: &str, mode: &str) -> String {
    format!(
        "---\napiVersion: harness.example.com/v1\nkind: Site\nmetadata:\n  name: {name}\nspec:\n  \
         mode: {mode}\n"
    )
}

#[tokio::test]
async fn it_applies_settles_breaks_restarts_and_collects_garbage() {
    let harness = Harness::start(operator).await.unwrap();
    let refusals = harness
        .inject(Fault::reply(503, "busy").on(|request| request.uri.contains("/status")).times(2));
    harness.apply(&(site("a", "fine") + &site("b", "fine"))).await.unwrap();
    harness.settle().await.unwrap();
    assert!(harness.get::<Site>("a").await.unwrap().status.unwrap().up && refusals.hits() == 2);
    assert_eq!(
        harness
            .events()
            .await
            .unwrap()
            .iter()
            .filter(|event| event.reason.as_deref() == Some("Published"))
            .count(),
        2
    );

    harness.restart().await.unwrap();
    harness.settle().await.unwrap();
    assert_eq!(harness.calls_of("publish").len(), 2);
    harness.objects::<Site>().delete("a").await.unwrap();
    harness.until_gone::<Site>("a").await.unwrap();
    assert!(harness.control_plane().unwrap().collects_garbage());
    harness.until_gone::<ConfigMap>("a").await.unwrap();
    harness.finish().await.unwrap();
}

#[tokio::test]
async fn the_webhooks_are_in_effect_as_soon_as_it_has_started() {
    let harness = Harness::start(operator).await.unwrap();
    let invalid = json!({
        "apiVersion": "harness.example.com/v1",
        "kind": "Site",
        "metadata": {"name": "a"},
        "spec": {"mode": "invalid"},
    });
    for _ in 0..30 {
        let denial = harness.objects::<Site>().create(invalid.clone()).await.unwrap_err();
        assert_says!(denial, "that mode is invalid");
        // The next run has another certificate.
        harness.crash().await.unwrap();
        harness.restart().await.unwrap();
    }
}

#[tokio::test]
async fn a_crash_drops_the_running_handler_and_it_runs_again() {
    let harness = Harness::start(operator).await.unwrap();
    harness.apply(&site("a", "hangs")).await.unwrap();
    harness.until::<ConfigMap>("a", |_| true).await.unwrap();
    harness.crash().await.unwrap();
    assert_eq!(harness.calls_of("publish/create"), []);
    assert_says!(harness.settle().await.unwrap_err(), "not running");

    harness.restart().await.unwrap();
    harness.objects::<Site>().patch("a", json!({"spec": {"mode": "fine"}})).await.unwrap();
    harness.crash().await.unwrap();
    harness.restart().await.unwrap();
    harness.until::<Site>("a", |site| site.status.is_some()).await.unwrap();

    let webhooks = Objects::new(
        harness.client(),
        "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations",
    );
    let (namespace, all) = (harness.namespace().to_owned(), async || {
        json!(webhooks.list().await.unwrap()).to_string()
    });
    assert!(all().await.contains(&namespace));
    drop(harness);
    assert!(!all().await.contains(&namespace));
}

#[tokio::test]
async fn a_failed_wait_shows_the_object_its_record_and_the_log() {
    let builder = Harness::builder().own_control_plane().given(site("a", "fails"));
    // Neither an election nor another namespace counts in a test.
    let harness = builder
        .patience(Duration::from_secs(1))
        .start(|| operator().leader_elect().namespace("production"))
        .await
        .unwrap();
    assert_says!(harness.log(), harness.namespace());
    assert!(!harness.log().contains("production"));
    assert!(!harness.requests().await.iter().any(|request| request.resource == "leases"));
    let has_failed = async || {
        harness
            .objects::<Site>()
            .get("a")
            .await
            .unwrap()
            .filter(|site| site.to_string().contains("CDN"))
    };
    until("the failure", has_failed).await.unwrap();
    for error in [
        harness.settle().await.unwrap_err(),
        harness.until::<Site>("a", |_| false).await.unwrap_err(),
    ] {
        assert_says!(
            error,
            "mode: fails",
            "--- its record",
            "publish/create:",
            "error: the CDN is down",
            "WARN"
        );
    }
    assert_eq!(harness.calls_of("publish")[0].error.as_deref(), Some("the CDN is down"));
    assert_says!(harness.apply("kind: Site").await.unwrap_err(), "needs an apiVersion");
    assert_says!(
        Harness::start(|| Operator::new("Not a name")).await.err().unwrap(),
        "cannot name an operator"
    );
}

/// In a process of its own, since the kubeconfig is found through the environment.
#[tokio::test]
async fn a_users_own_cluster_is_used_only_on_request_and_is_left_clean() {
    if std::env::var_os("IN_A_USERS_CLUSTER").is_some() {
        let harness = Harness::start(operator).await.unwrap();
        harness.apply(&site("a", "fine")).await.unwrap();
        harness.settle().await.unwrap();
        return harness.finish().await.unwrap();
    }
    let theirs = ControlPlane::builder().garbage_collection().start().await.unwrap();
    let objects = |path: &str| Objects::new(theirs.client().unwrap(), path);
    for (context, crds) in [("", 0), ("testkit", 1)] {
        let mut command = std::process::Command::new(std::env::current_exe().unwrap());
        command
            .arg("a_users_own_cluster")
            .env("IN_A_USERS_CLUSTER", "1")
            .env("KUBECONFIG", theirs.kubeconfig());
        let (code, said) = crate::outcome(command.env("OPERATOR_TESTKIT_CONTEXT", context));
        assert!(code == 0 && said.contains("1 passed"), "{said}");
        assert_eq!(
            objects("/apis/apiextensions.k8s.io/v1/customresourcedefinitions")
                .list()
                .await
                .unwrap()
                .len(),
            crds
        );
    }
    assert!(
        !json!(objects("/api/v1/namespaces").list().await.unwrap()).to_string().contains("test-")
    );
}
