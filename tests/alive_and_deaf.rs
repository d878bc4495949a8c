//! Field failure: the watches die, and the pod idles.

use k8s_openapi::api::core::v1::ConfigMap;
use operator_tests::*;

use crate::fixture_in;

const OUTAGE: Duration = Duration::from_secs(20);
const RECOVERY: Duration = Duration::from_secs(15);

mod handlers {
    use super::*;

    #[on::create]
    #[on::update]
    #[on::delete(optional = true)]
    async fn note(widget: &Widget, attempt: Attempt, journal: Journal) {
        journal.note(format!("{:?} {} {}", attempt.cause(), widget.name_any(), widget.spec.size));
    }

    async fn created(scene: &Scene<'_>, name: &str) {
        scene.create(name, json!({})).await;
        scene.until_recorded(name, "note/create").await;
    }

    async fn lists(scene: &Scene<'_>) -> usize {
        let requests = scene.requests().await;
        requests
            .iter()
            .filter(|request| request.verb == "list" && request.resource == "widgets")
            .count()
    }

    #[tokio::test]
    async fn a_restart_and_a_spell_of_403_lose_nothing() {
        let plane = ControlPlane::start().await.unwrap();
        let scene = scene!(&plane);
        let running = scene.start().await;
        created(&scene, "w").await;
        scene.user.allow(None, json!([])).await.unwrap();
        plane.start_api_server().await.unwrap();
        assert_says!(
            scene.until_health("/readyz", 503, "forbidden").await,
            "widgets.test.example.com",
            scene.user.name()
        );
        scene.until_health("/healthz", 200, "").await;
        scene.set_spec("w", json!({"size": 1})).await;
        tokio::time::sleep(OUTAGE).await;
        scene.user.allow_everything().await.unwrap();
        until_within(RECOVERY, "the change", async || {
            (scene.journal.count("Update w 1") == 1).then_some(())
        })
        .await
        .unwrap();
        scene.until_health("/readyz", 200, "live").await;
        assert!(running.is_running() && scene.complaints().len() < 8, "{:#?}", scene.complaints());
    }

    #[tokio::test]
    async fn a_change_during_an_outage_is_handled_soon_after_it() {
        let scene = scene!();
        let proxy = FaultProxy::start(scene.plane).await.unwrap();
        let _running = scene.run_with(scene.operator(), proxy.client(&scene.user).unwrap()).await;
        let outage = proxy.inject(Fault::refuse());
        scene.until_health("/readyz", 503, "unavailable").await;
        scene.create("w", json!({})).await;
        tokio::time::sleep(OUTAGE).await;
        assert!((4..15).contains(&outage.hits()), "{} attempts", outage.hits());
        drop(outage);
        until_within(RECOVERY, "the change", async || {
            (scene.journal.count("Create") == 1).then_some(())
        })
        .await
        .unwrap();
    }

    #[tokio::test]
    async fn a_silent_connection_is_replaced_without_a_relist() {
        let scene = scene!();
        let proxy = FaultProxy::start(scene.plane).await.unwrap();
        let _program = Program::start(
            fixture_in(&scene, "plain").env("KUBECONFIG", proxy.kubeconfig(&scene.user).unwrap()),
        )
        .await;
        scene.create_many(8).await;
        scene.until_recorded("w7", "copy/create").await;
        scene.until_writes(16).await;
        proxy.freeze_connections();
        scene.create("w", json!({})).await;
        let is_handled = async || {
            scene.widgets.get("w").await.unwrap().filter(|widget| !record(widget).is_null())
        };
        until_within(Duration::from_secs(45), "the object", is_handled).await.unwrap();
        assert_eq!(lists(&scene).await, 1);
    }

    #[tokio::test]
    async fn an_idle_watch_costs_no_relist_and_no_warning() {
        let scene = scene!();
        let _running = scene.start().await;
        let watches = async || {
            (scene.requests().await.iter().filter(|request| request.verb == "watch").count() >= 3)
                .then_some(())
        };
        until_within(Duration::from_secs(90), "two renewals", watches).await.unwrap();
        // A busy server may miss a bookmark, and the operator then asks it for its version.
        let checks = scene
            .requests()
            .await
            .iter()
            .filter(|request| request.uri.ends_with("?limit=1"))
            .count();
        assert!(checks <= 1, "{checks} checks of the version");
        assert_eq!((lists(&scene).await - checks, scene.complaints()), (1, vec![]));
    }

    #[tokio::test]
    async fn each_form_of_410_leads_to_a_relist_that_notices_deletions() {
        let scene = scene!();
        let proxy = FaultProxy::start(scene.plane).await.unwrap();
        scene.create_many(30).await;
        let expired = json!({"kind": "Status", "status": "Failure", "reason": "Expired", "code": 410, "message": "too old"});
        let on_continue = proxy.inject(
            Fault::reply(410, &expired).on(|request| request.uri.contains("continue=")).times(1),
        );
        let _running = scene.run_with(scene.operator(), proxy.client(&scene.user).unwrap()).await;
        scene.journal.until_count("Create", 30).await;
        assert_eq!(on_continue.hits(), 1);

        let in_stream = format!("{}\n", json!({"type": "ERROR", "object": expired}));
        for (name, fault) in
            [("w1", Fault::reply(410, &expired)), ("w2", Fault::reply(200, in_stream))]
        {
            scene.until_recorded(name, "note/create").await;
            scene.until_health("/readyz", 200, "").await;
            // A watch that is cut again before its first event is followed by a list, with no 410.
            created(&scene, &format!("before-{name}")).await;
            let gone = proxy.inject(fault.on(|request| request.is_watch()));
            // The deletion's event is swallowed, so only a list can reveal it.
            let swallow = proxy.inject(Fault::cut(0).on(|request| request.is_watch()));
            scene.widgets.delete(name).await.unwrap();
            scene.journal.until(&format!("Delete {name} ")).await;
            assert!(gone.hits() > 0 && swallow.hits() > 0);
        }
        assert_eq!(scene.journal.lines().len(), 34);
    }

    #[tokio::test]
    async fn an_etcd_restore_is_noticed() {
        let plane = ControlPlane::start().await.unwrap();
        let scene = scene!(&plane);
        let _running = scene.start().await;
        created(&scene, "kept").await;
        plane.back_up_etcd().await.unwrap();
        created(&scene, "lost").await;
        for size in 1..=200 {
            scene.set_spec("kept", json!({"size": size})).await;
        }
        scene.journal.until("Update kept 200").await;
        plane.restore_etcd().await.unwrap();
        scene.journal.until("Delete lost").await;
        scene.journal.until("Update kept 0").await;
        created(&scene, "later").await;
        assert_eq!(scene.journal.count("Create"), 3);
    }

    #[tokio::test]
    async fn a_watch_from_the_future_is_noticed_by_its_silence() {
        let scene = scene!();
        let proxy = FaultProxy::start(scene.plane).await.unwrap();
        let ahead = |body: &[u8]| {
            String::from_utf8_lossy(body)
                .replace("\"resourceVersion\":\"", "\"resourceVersion\":\"99999")
                .into_bytes()
        };
        let _once = proxy
            .inject(Fault::rewrite(ahead).on(|request| request.uri.contains("limit=")).times(1));
        let _running = scene.run_with(scene.operator(), proxy.client(&scene.user).unwrap()).await;
        created(&scene, "w").await;
    }

    #[tokio::test]
    async fn throttling_errors_and_cut_bodies_are_waited_out() {
        let scene = scene!();
        let proxy = FaultProxy::start(scene.plane).await.unwrap();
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
                proxy.inject(fault.on(move |request| request.uri.contains(marker)).times(1))
            }));
        }
        injected.push(
            proxy.inject(
                Fault::reply(200, "{\"metadata\":{}}")
                    .on(|request| request.uri.contains("limit="))
                    .times(1),
            ),
        );
        let started = Instant::now();
        let _running = scene.run_with(scene.operator(), proxy.client(&scene.user).unwrap()).await;
        assert!(started.elapsed() > Duration::from_secs(2));
        created(&scene, "w").await;
        until("every fault", async || injected.iter().all(|fault| fault.hits() == 1).then_some(()))
            .await
            .unwrap();
        created(&scene, "x").await;
        assert_eq!(scene.journal.lines(), ["Create w 0", "Create x 0"]);
        assert!(!scene.log().contains("<html>"));
    }

    #[tokio::test]
    async fn throttling_is_a_warning_only_once_it_lasts() {
        let (live, scene) = (scene!(), scene!());
        let (proxy, path) =
            (FaultProxy::start(scene.plane).await.unwrap(), format!("/{}/", scene.namespace));
        // As the server answers while the cache of a new CRD fills.
        let busy = proxy.inject(
            Fault::reply(429, "busy")
                .on(move |request| request.is_watch() && request.uri.contains(&path)),
        );
        let operator = scene.operator().namespace(&live.namespace);
        let _running = scene.spawn(operator, proxy.client(&scene.user).unwrap());
        assert_says!(scene.until_logged("throttled").await, " INFO ");
        let warning = until("a warning", async || scene.complaints().pop()).await.unwrap();
        assert_says!(warning, "cannot watch", "throttled");
        drop(busy);
        created(&scene, "w").await;
    }

    #[tokio::test]
    async fn with_leave_to_list_but_not_to_watch_it_polls_and_says_what_is_missing() {
        let scene = scene!();
        scene
            .user
            .allow(None, json!([{"apiGroups": ["*"], "resources": ["*"], "verbs": ["get", "list", "patch"]}]))
            .await
            .unwrap();
        let _running = scene.spawn(scene.operator(), scene.user.client().unwrap());
        assert_says!(
            scene.until_logged("forbidden").await,
            "cannot watch resource \"widgets\"",
            scene.namespace,
            scene.user.name()
        );
        created(&scene, "w").await;
        scene.until_health("/readyz", 503, "cannot watch").await;
    }

    #[tokio::test]
    async fn a_forbidden_namespace_stays_reported_while_another_is_served() {
        let scene = scene!();
        scene.user.allow(None, json!([])).await.unwrap();
        scene
            .user
            .allow(
                Some(&scene.namespace),
                json!([{"apiGroups": ["*"], "resources": ["*"], "verbs": ["*"]}]),
            )
            .await
            .unwrap();
        let proxy = FaultProxy::start(scene.plane).await.unwrap();
        let operator =
            scene.operator().namespace("kube-public").give_up_after(Duration::from_secs(12));
        let running = scene.spawn(operator, proxy.client(&scene.user).unwrap());
        let refusals = async || {
            (scene.requests().await.iter().filter(|request| request.code == 403).count() > 6)
                .then_some(())
        };
        until("the limit to pass", refusals).await.unwrap();
        created(&scene, "w").await;
        assert_says!(
            scene.until_health("/readyz", 503, "forbidden").await,
            "in kube-public",
            "cannot list",
            "\"live\""
        );
        assert!(running.is_running());

        // The time that it was excused for does not count towards the next outage.
        let blip = proxy.inject(
            Fault::reply(429, "busy").on(|request| request.uri.contains("kube-public")).times(1),
        );
        scene.until_health("/readyz", 503, "throttled").await;
        assert_eq!(blip.hits(), 1);
        scene.until_health("/readyz", 503, "forbidden").await;
        assert!(running.is_running());
    }

    #[tokio::test]
    async fn a_refusal_from_a_server_that_has_just_come_back_is_not_fatal() {
        let scene = scene!();
        let proxy = FaultProxy::start(scene.plane).await.unwrap();
        let faults = [Fault::refuse().times(3), Fault::reply(401, "Unauthorized").times(1)];
        let _faults = faults.map(|fault| {
            proxy.inject(fault.on(|request| request.uri.contains("selfsubjectreviews")))
        });
        let _running = scene.run_with(scene.operator(), proxy.client(&scene.user).unwrap()).await;
        scene.until_logged("logged in").await;
    }

    #[tokio::test]
    async fn unbroken_failure_ends_the_operator_with_its_cause() {
        let scene = scene!();
        scene.user.allow(None, json!([])).await.unwrap();
        assert_says!(
            scene.refusal(scene.operator().give_up_after(Duration::from_secs(1))).await,
            "giving up",
            "widgets.test.example.com",
            "forbidden"
        );

        let proxy = FaultProxy::start(scene.plane).await.unwrap();
        let _outage = proxy.inject(Fault::refuse());
        let mut command = fixture_in(&scene, "plain");
        command
            .env("KUBECONFIG", proxy.kubeconfig(&scene.user).unwrap())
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
        let scene = scene!();
        let running = scene.spawn(
            scene.operator().give_up_after(Duration::from_secs(10)),
            scene.user.client().unwrap(),
        );
        for name in ["first", "second"] {
            assert_says!(
                scene.until_health("/readyz", 503, "waiting for its CRD").await,
                "latecomers.test.example.com",
                "the nearest that it serves"
            );
            scene
                .at("/api/v1/namespaces/NS/configmaps")
                .create(json!({"metadata": {"name": format!("map-{name}")}}))
                .await
                .unwrap();
            scene.journal.until(&format!("map-{name}")).await;
            if name == "first" {
                let polls = async || {
                    (scene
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
            scene.install(crd("Latecomer", json!({}), json!({}))).await;
            let object = json!({"apiVersion": "test.example.com/v1", "kind": "Latecomer", "metadata": {"name": name}});
            scene
                .at("/apis/test.example.com/v1/namespaces/NS/latecomers")
                .create(object)
                .await
                .unwrap();
            scene.journal.until(name).await;
            scene.until_health("/readyz", 200, "").await;
            let crds = scene.at("/apis/apiextensions.k8s.io/v1/customresourcedefinitions");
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
        let scene = scene!();
        scene.install(crd("Relic", json!({}), json!({}))).await;
        let (_running, relics) =
            (scene.start().await, scene.at("/apis/test.example.com/v1/namespaces/NS/relics"));
        relics
            .create(json!({"apiVersion": "test.example.com/v1", "kind": "Relic", "metadata": {"name": "r"}}))
            .await
            .unwrap();
        relics
            .until("r", |relic| record(relic)["handlers"]["note/create"]["done"] == true)
            .await
            .unwrap();
        let crds = scene.at("/apis/apiextensions.k8s.io/v1/customresourcedefinitions");
        crds.apply(crd("Relic", json!({}), json!({"served": false}))).await.unwrap();
        scene.until_health("/readyz", 503, "waiting for its CRD").await;
        scene.install(crd("Relic", json!({}), json!({}))).await;
        relics.patch("r", json!({"spec": {"size": 1}})).await.unwrap();
        scene.journal.until("Update").await;
        assert_eq!(scene.journal.lines(), ["Create", "Update"]);
    }
}

#[tokio::test]
async fn healthz_fails_when_the_process_is_stuck() {
    let scene = scene!();
    let program = Program::start(&mut fixture_in(&scene, "plain")).await;
    program.until_health("/healthz", 200, "").await;
    scene.create("w", json!({"spec": {"mode": "block"}})).await;
    program.until_health("/healthz", 503, "blocked").await;
}

#[tokio::test]
async fn a_busy_default_port_is_worked_around_and_a_busy_given_one_is_an_error() {
    let scene = scene!();
    let _first =
        Program::start(fixture_in(&scene, "plain").env_remove("OPERATOR_HEALTH_ADDR")).await;
    let second =
        Program::start(fixture_in(&scene, "plain").env_remove("OPERATOR_HEALTH_ADDR")).await;
    assert_says!(second.log(), "port 8080 is not available");
    let taken = second.until_logged("address=").await.rsplit('=').next().unwrap().to_owned();
    assert_says!(
        Program::failure(fixture_in(&scene, "plain").args(["--health-addr", &taken])).await,
        taken,
        "--health-addr"
    );
}
