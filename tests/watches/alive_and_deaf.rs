//! Field failure: the watches die, and the pod idles.

use k8s_openapi::api::core::v1::ConfigMap;
use operator_tests::*;

use crate::fixture_in;

/// After this many attempts the back-off of a watch has reached its cap. Without the cap, the next
/// wait would be longer than `RECOVERY`.
const ATTEMPTS_IN_AN_OUTAGE: usize = 8;
const RECOVERY: Duration = Duration::from_secs(15);

mod handlers {
    use super::*;

    #[on::create]
    #[on::update]
    #[on::delete(optional = true)]
    async fn note(widget: &Widget, attempt: Attempt, journal: Journal) {
        journal.note(format!("{:?} {} {}", attempt.cause(), widget.name_any(), widget.spec.size));
    }

    async fn created(harness: &Harness, name: &str) {
        harness.create(name, json!({})).await;
        harness.until_recorded(name, "note/create").await;
    }

    async fn lists(harness: &Harness) -> usize {
        let requests = harness.requests().await;
        requests
            .iter()
            .filter(|request| request.verb == "list" && request.resource == "widgets")
            .count()
    }

    #[tokio::test]
    async fn a_restart_and_a_spell_of_403_lose_nothing() {
        let plane = Arc::new(ControlPlane::start().await.unwrap());
        let harness = harness!(plane.clone());
        let running = harness.start_operator().await;
        created(&harness, "w").await;
        harness.user().allow(None, json!([])).await.unwrap();
        plane.start_api_server().await.unwrap();
        assert_says!(
            harness.until_health("/readyz", 503, "forbidden").await,
            "widgets.test.example.com",
            harness.user().name()
        );
        harness.until_health("/healthz", 200, "").await;
        harness.set_spec("w", json!({"size": 1})).await;
        until("a long spell of 403", async || {
            let requests = harness.requests().await;
            let refused = requests.iter().filter(|request| request.code == 403).count();
            (refused >= ATTEMPTS_IN_AN_OUTAGE).then_some(())
        })
        .await
        .unwrap();
        harness.user().allow_everything().await.unwrap();
        until_within(RECOVERY, "the change", async || {
            (harness.journal().count("Update w 1") == 1).then_some(())
        })
        .await
        .unwrap();
        harness.until_health("/readyz", 200, "live").await;
        assert!(
            running.is_running() && harness.complaints().len() < 8,
            "{:#?}",
            harness.complaints()
        );
    }

    #[tokio::test]
    async fn a_change_during_an_outage_is_handled_soon_after_it() {
        let harness = harness!();
        let _running = harness.run(harness.operator()).await;
        let began = Instant::now();
        let outage = harness.inject_checked(Fault::refuse());
        harness.until_health("/readyz", 503, "unavailable").await;
        harness.create("w", json!({})).await;
        until_within(Duration::from_secs(40), "a long outage", async || {
            (outage.hits() >= ATTEMPTS_IN_AN_OUTAGE).then_some(())
        })
        .await
        .unwrap();
        assert!(began.elapsed() > Duration::from_secs(11), "it does not back off");
        drop(outage);
        until_within(RECOVERY, "the change", async || {
            (harness.journal().count("Create") == 1).then_some(())
        })
        .await
        .unwrap();
    }

    #[tokio::test]
    async fn a_silent_connection_is_replaced_without_a_relist() {
        let harness = harness!();
        let proxy = FaultProxy::start(harness.plane()).await.unwrap();
        let _program = Program::start(
            fixture_in(&harness, "plain")
                .env("KUBECONFIG", proxy.kubeconfig(harness.user()).unwrap()),
        )
        .await;
        harness.create_many(8).await;
        harness.until_recorded("w7", "copy/create").await;
        harness.until_writes(16).await;
        proxy.freeze_connections();
        harness.create("w", json!({})).await;
        let is_handled = async || {
            harness.widgets().get("w").await.unwrap().filter(|widget| !record(widget).is_null())
        };
        until_within(Duration::from_secs(45), "the object", is_handled).await.unwrap();
        assert_eq!(lists(&harness).await, 1);
    }

    #[tokio::test]
    async fn an_embedded_operator_leaves_a_silent_connection_in_each_of_five_namespaces() {
        let harness = harness!();
        let names: Vec<_> =
            (0..5).map(|number| format!("{}-{number}", harness.namespace())).collect();
        for name in &names {
            let namespace = json!({"metadata": {"name": name}});
            harness.at("/api/v1/namespaces").create(namespace).await.unwrap();
        }
        let handle_one_in_each = async |name: &str| {
            let widgets = |namespace: &str| {
                harness.at(&format!("/apis/test.example.com/v1/namespaces/{namespace}/widgets"))
            };
            let widget = json!({
                "apiVersion": "test.example.com/v1",
                "kind": "Widget",
                "metadata": {"name": name},
                "spec": {},
            });
            for namespace in &names {
                widgets(namespace).create(widget.clone()).await.unwrap();
            }
            let are_handled = async || {
                for namespace in &names {
                    let widget = widgets(namespace).get(name).await.unwrap()?;
                    record(&widget).as_object()?;
                }
                Some(())
            };
            until_within(Duration::from_secs(45), "the objects", are_handled).await.unwrap();
        };
        let proxy = FaultProxy::start(harness.plane()).await.unwrap();
        let _program = Program::spawn(
            crate::fixture("plain")
                .env("EMBEDDED_IN", names.join(","))
                .env("KUBECONFIG", proxy.kubeconfig(harness.user()).unwrap()),
        );
        handle_one_in_each("before").await;
        harness.until_writes(10).await;
        proxy.freeze_connections();
        handle_one_in_each("after").await;
    }

    #[tokio::test]
    async fn an_idle_watch_costs_no_relist_and_no_warning() {
        let harness = harness!();
        let _running = harness.start_operator().await;
        let watches = async || {
            (harness.requests().await.iter().filter(|request| request.verb == "watch").count() >= 3)
                .then_some(())
        };
        until_within(Duration::from_secs(90), "two renewals", watches).await.unwrap();
        // A busy server may miss a bookmark, and the operator then asks it for its version.
        let checks = harness
            .requests()
            .await
            .iter()
            .filter(|request| request.uri.ends_with("?limit=1"))
            .count();
        assert!(checks <= 1, "{checks} checks of the version");
        assert_eq!((lists(&harness).await - checks, harness.complaints()), (1, vec![]));
    }

    #[tokio::test]
    async fn each_form_of_410_leads_to_a_relist_that_notices_deletions() {
        let harness = harness!();
        harness.create_many(30).await;
        let expired = json!({
            "kind": "Status",
            "status": "Failure",
            "reason": "Expired",
            "code": 410,
            "message": "too old",
        });
        let on_continue = harness.inject_checked(
            Fault::reply(410, &expired).on(|request| request.uri.contains("continue=")).times(1),
        );
        let _running = harness.run(harness.operator()).await;
        harness.journal().until_count("Create", 30).await;
        assert_eq!(on_continue.hits(), 1);

        let in_stream = format!("{}\n", json!({"type": "ERROR", "object": expired}));
        for (name, fault) in
            [("w1", Fault::reply(410, &expired)), ("w2", Fault::reply(200, in_stream))]
        {
            harness.until_recorded(name, "note/create").await;
            harness.until_health("/readyz", 200, "").await;
            // A watch that is cut again before its first event is followed by a list, with no 410.
            created(&harness, &format!("before-{name}")).await;
            let gone = harness.inject_checked(fault.on(|request| request.is_watch()));
            // The deletion's event is swallowed, so only a list can reveal it.
            let swallow = harness.inject_checked(Fault::cut(0).on(|request| request.is_watch()));
            harness.widgets().delete(name).await.unwrap();
            harness.journal().until(&format!("Delete {name} ")).await;
            assert!(gone.hits() > 0 && swallow.hits() > 0);
        }
        assert_eq!(harness.journal().lines().len(), 34);
    }

    #[tokio::test]
    async fn an_etcd_restore_is_noticed() {
        let plane = Arc::new(ControlPlane::start().await.unwrap());
        let harness = harness!(plane.clone());
        let _running = harness.start_operator().await;
        created(&harness, "kept").await;
        plane.back_up_etcd().await.unwrap();
        created(&harness, "lost").await;
        for size in 1..=200 {
            harness.set_spec("kept", json!({"size": size})).await;
        }
        harness.journal().until("Update kept 200").await;
        plane.restore_etcd().await.unwrap();
        harness.journal().until("Delete lost").await;
        harness.journal().until("Update kept 0").await;
        created(&harness, "later").await;
        assert_eq!(harness.journal().count("Create"), 3);
    }

    #[tokio::test]
    async fn a_watch_from_the_future_is_noticed_by_its_silence() {
        let harness = harness!();
        let ahead = |body: &[u8]| {
            String::from_utf8_lossy(body)
                .replace("\"resourceVersion\":\"", "\"resourceVersion\":\"99999")
                .into_bytes()
        };
        let _once = harness.inject_checked(
            Fault::rewrite(ahead).on(|request| request.uri.contains("limit=")).times(1),
        );
        let _running = harness.run(harness.operator()).await;
        created(&harness, "w").await;
    }

    #[tokio::test]
    async fn throttling_errors_and_cut_bodies_are_waited_out() {
        let harness = harness!();
        let faults = || {
            let page = "<html><body>Bad Gateway</body></html>";
            [
                Fault::reply(429, "slow down").header("Retry-After", "2"),
                Fault::reply(500, "{}"),
                Fault::reply(503, ""),
                Fault::reply(502, page),
                Fault::cut(40),
            ]
        };
        let mut injected = Vec::new();
        for marker in ["watch=true", "/w?"] {
            injected.extend(faults().map(|fault| {
                harness
                    .inject_checked(fault.on(move |request| request.uri.contains(marker)).times(1))
            }));
        }
        injected.push(
            harness.inject_checked(
                Fault::reply(200, "{\"metadata\":{}}")
                    .on(|request| request.uri.contains("limit="))
                    .times(1),
            ),
        );
        let started = Instant::now();
        let _running = harness.run(harness.operator()).await;
        assert!(started.elapsed() > Duration::from_secs(2));
        created(&harness, "w").await;
        until("every fault", async || injected.iter().all(|fault| fault.hits() == 1).then_some(()))
            .await
            .unwrap();
        created(&harness, "x").await;
        assert_eq!(harness.journal().lines(), ["Create w 0", "Create x 0"]);
        assert!(!harness.log().contains("<html>"));
    }

    #[tokio::test]
    async fn throttling_is_a_warning_only_once_it_lasts() {
        let (live, harness) = (harness!(), harness!());
        let path = format!("/{}/", harness.namespace());
        // As the server answers while the cache of a new CRD fills.
        let busy = harness.inject_checked(
            Fault::reply(429, "busy")
                .on(move |request| request.is_watch() && request.uri.contains(&path)),
        );
        let operator = harness.operator().namespace(live.namespace());
        let _running = harness.spawn(operator).unwrap();
        assert_says!(harness.until_logged("throttled").await, " INFO ");
        let warning = until("a warning", async || harness.complaints().pop()).await.unwrap();
        assert_says!(warning, "cannot watch", "throttled");
        drop(busy);
        created(&harness, "w").await;
    }

    #[tokio::test]
    async fn with_leave_to_list_but_not_to_watch_it_polls_and_says_what_is_missing() {
        let harness = harness!();
        harness
            .user()
            .allow(
                None,
                json!([
                    {"apiGroups": ["*"], "resources": ["*"], "verbs": ["get", "list", "patch"]},
                ]),
            )
            .await
            .unwrap();
        let _running = harness.spawn(harness.operator()).unwrap();
        assert_says!(
            harness.until_logged("forbidden").await,
            "cannot watch resource \"widgets\"",
            harness.namespace(),
            harness.user().name()
        );
        created(&harness, "w").await;
        harness.until_health("/readyz", 503, "cannot watch").await;
    }

    #[tokio::test]
    async fn a_forbidden_namespace_stays_reported_while_another_is_served() {
        let harness = harness!();
        harness.user().allow(None, json!([])).await.unwrap();
        harness
            .user()
            .allow(
                Some(harness.namespace()),
                json!([{"apiGroups": ["*"], "resources": ["*"], "verbs": ["*"]}]),
            )
            .await
            .unwrap();
        let operator =
            harness.operator().namespace("kube-public").give_up_after(Duration::from_secs(12));
        let running = harness.spawn(operator).unwrap();
        let refusals = async || {
            (harness.requests().await.iter().filter(|request| request.code == 403).count() > 6)
                .then_some(())
        };
        until("the limit to pass", refusals).await.unwrap();
        created(&harness, "w").await;
        assert_says!(
            harness.until_health("/readyz", 503, "forbidden").await,
            "in kube-public",
            "cannot list",
            "\"live\""
        );
        assert!(running.is_running());

        // The time that it was excused for does not count towards the next outage.
        let blip = harness.inject_checked(
            Fault::reply(429, "busy").on(|request| request.uri.contains("kube-public")).times(1),
        );
        harness.until_health("/readyz", 503, "throttled").await;
        assert_eq!(blip.hits(), 1);
        harness.until_health("/readyz", 503, "forbidden").await;
        assert!(running.is_running());
    }

    #[tokio::test]
    async fn a_refusal_from_a_server_that_has_just_come_back_is_not_fatal() {
        let harness = harness!();
        // The client replays a request once after a 401, so the refusal comes twice.
        let faults = [Fault::refuse().times(3), Fault::reply(401, "Unauthorized").times(2)];
        let _faults = faults.map(|fault| {
            harness.inject_checked(fault.on(|request| request.uri.contains("selfsubjectreviews")))
        });
        let _running = harness.run(harness.operator()).await;
        harness.until_logged("logged in").await;
    }

    #[tokio::test]
    async fn unbroken_failure_ends_the_operator_with_its_cause() {
        let harness = harness!();
        harness.user().allow(None, json!([])).await.unwrap();
        assert_says!(
            harness.refusal(harness.operator().give_up_after(Duration::from_secs(1))).await,
            "giving up",
            "widgets.test.example.com",
            "forbidden"
        );

        let proxy = FaultProxy::start(harness.plane()).await.unwrap();
        let _outage = proxy.inject(Fault::refuse());
        let mut command = fixture_in(&harness, "plain");
        command
            .env("KUBECONFIG", proxy.kubeconfig(harness.user()).unwrap())
            .args(["--give-up-after", "2s"]);
        assert_says!(
            Program::failure(&mut command).await,
            "giving up",
            "widgets.test.example.com",
            "unavailable"
        );
    }
}

mod late_crd {
    use super::*;

    #[on::create("test.example.com", "v1", "latecomers")]
    #[on::create("", "v1", "configmaps")]
    async fn create(object: &DynamicObject, _maps: Cache<ConfigMap>, journal: Journal) {
        journal.note(object.name_any());
    }

    #[tokio::test]
    async fn is_waited_for_each_time_while_the_rest_is_served() {
        let harness = harness!();
        let running =
            harness.spawn(harness.operator().give_up_after(Duration::from_secs(10))).unwrap();
        for name in ["first", "second"] {
            assert_says!(
                harness.until_health("/readyz", 503, "waiting for its CRD").await,
                "latecomers.test.example.com",
                "the nearest that it serves"
            );
            harness
                .at("/api/v1/namespaces/NS/configmaps")
                .create(json!({"metadata": {"name": format!("map-{name}")}}))
                .await
                .unwrap();
            harness.journal().until(&format!("map-{name}")).await;
            if name == "first" {
                let polls = async || {
                    (harness
                        .requests()
                        .await
                        .iter()
                        .filter(|request| request.uri == "/apis/test.example.com/v1")
                        .count()
                        > 7)
                    .then_some(())
                };
                until("the limit to pass", polls).await.unwrap();
            }
            harness.install(crd("Latecomer", json!({}), json!({}))).await;
            let object = json!({
                "apiVersion": "test.example.com/v1",
                "kind": "Latecomer",
                "metadata": {"name": name},
            });
            harness
                .at("/apis/test.example.com/v1/namespaces/NS/latecomers")
                .create(object)
                .await
                .unwrap();
            harness.journal().until(name).await;
            harness.until_health("/readyz", 200, "").await;
            let crds = harness.at("/apis/apiextensions.k8s.io/v1/customresourcedefinitions");
            crds.delete("latecomers.test.example.com").await.unwrap();
            crds.until_gone("latecomers.test.example.com").await.unwrap();
        }
        assert!(running.is_running());
    }
}

mod unserved_version {
    use super::*;

    #[on::create("test.example.com", "v1", "relics")]
    #[on::update("test.example.com", "v1", "relics")]
    #[on::delete("test.example.com", "v1", "relics")]
    async fn note(_relic: &DynamicObject, attempt: Attempt, journal: Journal) {
        journal.note(format!("{:?}", attempt.cause()));
    }

    #[tokio::test]
    async fn is_not_taken_for_the_deletion_of_its_objects() {
        let harness = harness!();
        harness.install(crd("Relic", json!({}), json!({}))).await;
        let (_running, relics) = (
            harness.start_operator().await,
            harness.at("/apis/test.example.com/v1/namespaces/NS/relics"),
        );
        relics
            .create(json!({
                "apiVersion": "test.example.com/v1",
                "kind": "Relic",
                "metadata": {"name": "r"},
            }))
            .await
            .unwrap();
        relics
            .until("r", |relic| record(relic)["handlers"]["note/create"]["done"] == true)
            .await
            .unwrap();
        let crds = harness.at("/apis/apiextensions.k8s.io/v1/customresourcedefinitions");
        crds.apply(crd("Relic", json!({}), json!({"served": false}))).await.unwrap();
        harness.until_health("/readyz", 503, "waiting for its CRD").await;
        harness.install(crd("Relic", json!({}), json!({}))).await;
        relics.patch("r", json!({"spec": {"size": 1}})).await.unwrap();
        harness.journal().until("Update").await;
        assert_eq!(harness.journal().lines(), ["Create", "Update"]);
    }
}

#[tokio::test]
async fn healthz_fails_when_the_process_is_stuck() {
    let harness = harness!();
    let program = Program::start(&mut fixture_in(&harness, "plain")).await;
    program.until_health("/healthz", 200, "").await;
    harness.create("w", json!({"spec": {"mode": "block"}})).await;
    program.until_health("/healthz", 503, "blocked").await;
}

#[tokio::test]
async fn a_busy_default_port_is_worked_around_and_a_busy_given_one_is_an_error() {
    let harness = harness!();
    let _first =
        Program::start(fixture_in(&harness, "plain").env_remove("OPERATOR_HEALTH_ADDR")).await;
    let second =
        Program::start(fixture_in(&harness, "plain").env_remove("OPERATOR_HEALTH_ADDR")).await;
    assert_says!(second.log(), "port 8080 is not available");
    let taken = second.until_logged("address=").await.rsplit('=').next().unwrap().to_owned();
    assert_says!(
        Program::failure(fixture_in(&harness, "plain").args(["--health-addr", &taken])).await,
        taken,
        "--health-addr"
    );
}
