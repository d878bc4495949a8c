//! A CRD's second version: server-side apply, handlers that move to it, and `migrate`.

use std::process::Command;

use futures::{StreamExt, stream};
use kube::api::{ApiResource, GroupVersionKind, Patch, PatchParams};
use operator_tests::*;

use crate::{fixture, outcome};

const CRDS: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";

/// Applies a Rod without force.
async fn apply(
    harness: &Harness,
    api_version: &str,
    manager: &str,
    name: &str,
    spec: Value,
) -> kube::Result<Value> {
    let (group, version) = api_version.split_once('/').unwrap();
    let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, "Rod"));
    let rods = Api::<DynamicObject>::namespaced_with(
        harness.plane().client().unwrap(),
        harness.namespace(),
        &resource,
    );
    let rod =
        json!({"apiVersion": api_version, "kind": "Rod", "metadata": {"name": name}, "spec": spec});
    Ok(json!(rods.patch(name, &PatchParams::apply(manager), &Patch::Apply(rod)).await?))
}

macro_rules! rod {
    ($module:ident, $group:literal, $version:literal, $field:ident) => {
        pub mod $module {
            use super::*;

            #[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
            #[kube(group = $group, version = $version, kind = "Rod", namespaced)]
            pub struct RodSpec {
                pub $field: u32,
                pub color: Option<String>,
            }
        }
    };
}

macro_rules! two_versions {
    ($group:literal) => {
        rod!(v1, $group, "v1", meters);
        rod!(v2, $group, "v2", length);

        #[on::convert]
        fn up(rod: &v1::Rod) -> v2::Rod {
            v2::Rod::new(
                &rod.name_any(),
                v2::RodSpec { length: rod.spec.meters, color: rod.spec.color.clone() },
            )
        }

        #[on::convert]
        fn down(rod: &v2::Rod) -> v1::Rod {
            v1::Rod::new(
                &rod.name_any(),
                v1::RodSpec { meters: rod.spec.length, color: rod.spec.color.clone() },
            )
        }

        fn operator(harness: &Harness, address: std::net::SocketAddr) -> Operator {
            harness
                .operator()
                .webhook_url(format!("https://{address}"))
                .crd::<v2::Rod>()
                .crd::<v1::Rod>()
                .install_crds()
        }
    };
}

mod applied {
    use super::*;

    two_versions!("applied.example.com");

    #[tokio::test]
    async fn a_manager_can_move_between_versions_and_give_up_a_field() {
        let harness = harness!();
        let _running = harness.run(operator(&harness, free_address())).await;
        let spec_after = async |version: &str, manager, spec| {
            apply(&harness, &format!("applied.example.com/{version}"), manager, "r", spec)
                .await
                .unwrap()["spec"]
                .take()
        };
        spec_after("v1", "a", json!({"meters": 1, "color": "red"})).await;
        assert_eq!(spec_after("v2", "a", json!({"length": 2})).await, json!({"length": 2}));
        assert_eq!(
            spec_after("v1", "b", json!({"color": "blue"})).await,
            json!({"meters": 2, "color": "blue"})
        );
        assert_eq!(
            spec_after("v1", "a", json!({"meters": 3})).await,
            json!({"meters": 3, "color": "blue"})
        );
        assert_eq!(spec_after("v2", "b", json!({})).await, json!({"length": 3}));
        assert_eq!(harness.complaints(), [""; 0]);
        harness.at(CRDS).delete("rods.applied.example.com").await.unwrap();
    }
}

mod moved_from {
    use super::*;

    pub const MODULE: &str = module_path!();

    #[on::update]
    #[on::update(field = "spec.meters")]
    async fn cut(_rod: &moved::v1::Rod) {}
}

mod moved {
    use super::*;

    two_versions!("moved.example.com");

    #[on::update]
    #[on::update(field = "spec.length")]
    async fn cut(rod: &v2::Rod, journal: Journal) {
        journal.note(format!("{} {}", rod.name_any(), rod.spec.length));
    }

    #[tokio::test]
    async fn handlers_that_move_to_a_new_version_run_only_for_what_was_edited() {
        let harness = harness!();
        let before =
            Operator::new(OPERATOR).module(moved_from::MODULE).namespace(harness.namespace());
        let running = harness
            .run(before.health_addr(([127, 0, 0, 1], 0).into()).crd::<v1::Rod>().install_crds())
            .await;
        let rods = harness.at("/apis/moved.example.com/v1/namespaces/NS/rods");
        for name in ["untouched", "edited", "unstamped", "unstamped-edited"] {
            apply(&harness, "moved.example.com/v1", "a", name, json!({"meters": 1})).await.unwrap();
            rods.until(name, |rod| !record(rod).is_null()).await.unwrap();
        }
        running.stop().await.unwrap();
        // The first release did not name the version in its records.
        for name in ["unstamped", "unstamped-edited"] {
            let rod = rods.get(name).await.unwrap().unwrap();
            let text = rod["metadata"]["annotations"][RECORD]
                .as_str()
                .unwrap()
                .replace(r#""version":"v1","#, "");
            assert!(!text.contains("version"));
            rods.patch(name, json!({"metadata": {"annotations": {RECORD: text}}})).await.unwrap();
        }
        for name in ["edited", "unstamped-edited"] {
            rods.patch(name, json!({"spec": {"meters": 2}})).await.unwrap();
        }

        let _running = harness.run(operator(&harness, free_address()).concurrency(1)).await;
        harness.journal().until_count("", 4).await;
        harness
            .until_health(
                "/metrics",
                200,
                "operator_queue_depth{resource=\"rods.moved.example.com\"} 0",
            )
            .await;
        rods.patch("untouched", json!({"spec": {"meters": 3}})).await.unwrap();
        harness.journal().until_count("untouched 3", 2).await;
        let mut ran = harness.journal().lines();
        ran.sort();
        assert_eq!(
            ran,
            ["edited 2", "unstamped-edited 2", "untouched 3"].map(|line| [line; 2]).concat()
        );
        harness.at(CRDS).delete("rods.moved.example.com").await.unwrap();
    }
}

mod staying {
    use super::*;

    two_versions!("staying.example.com");

    #[on::update]
    async fn cut(_rod: &v1::Rod) {}

    #[tokio::test]
    async fn handlers_that_are_not_on_the_stored_version_name_theirs_in_an_older_record() {
        let harness = harness!();
        let _running = harness.run(operator(&harness, free_address())).await;
        apply(&harness, "staying.example.com/v1", "a", "r", json!({"meters": 1})).await.unwrap();
        let rods = harness.at("/apis/staying.example.com/v1/namespaces/NS/rods");
        let rod = rods.until("r", |rod| !record(rod).is_null()).await.unwrap();
        _running.stop().await.unwrap();
        // Another operator, with none of these objects, converts meanwhile.
        let elsewhere = harness!();
        let converting = elsewhere.run(operator(&elsewhere, free_address())).await;
        let text = rod["metadata"]["annotations"][RECORD]
            .as_str()
            .unwrap()
            .replace(r#""version":"v1","#, "");
        let unstamp = async || {
            rods.patch("r", json!({"metadata": {"annotations": {RECORD: text}}})).await.ok()
        };
        assert!(record(&until("the conversion", unstamp).await.unwrap())["version"].is_null());
        converting.stop().await.unwrap();
        let _running = harness.run(operator(&harness, free_address())).await;
        rods.until("r", |rod| record(rod)["version"] == "v1").await.unwrap();
        harness.at(CRDS).delete("rods.staying.example.com").await.unwrap();
    }
}

mod migrated {
    use super::*;

    const COUNT: usize = 500;
    const CRD: &str = "rods.rods.example.com";

    fn managed_in_v1(rods: &[Value]) -> usize {
        rods.iter()
            .filter(|rod| {
                rod["metadata"]["managedFields"].to_string().contains("rods.example.com/v1")
            })
            .count()
    }

    async fn until_idle(program: &Program) {
        for (metric, value) in [("objects", COUNT), ("queue_depth", 0), ("running_objects", 0)] {
            program
                .until_health(
                    "/metrics",
                    200,
                    &format!("operator_{metric}{{resource=\"{CRD}\"}} {value}.0\n"),
                )
                .await;
        }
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

        let mut first = Program::start(&mut release("rods::v1", &["--install-crds"])).await;
        let create = async |n| {
            apply_nth("v1", "cutter", n, json!({"meters": n})).await.unwrap();
            apply_nth("v1", "painter", n, json!({"color": format!("c{n}")})).await.unwrap();
        };
        stream::iter(0..COUNT).for_each_concurrent(8, create).await;
        let last = async || {
            let is_done = |rod: &Value| {
                let handlers = record(rod)["handlers"].take();
                handlers["weigh/field/spec.meters"]["digest"].is_string()
                    && !handlers.to_string().contains("open")
            };
            all("v1").await.iter().all(is_done).then_some(())
        };
        until("the first release's work", last).await.unwrap();
        until_idle(&first).await;
        first.stop().await;

        const BOTH: &str = "rods::v2,rods::both";
        let url = format!("https://{}", free_address());
        let mut second =
            Program::start(&mut release(BOTH, &["--install-crds", "--webhook-url", &url])).await;
        until_idle(&second).await;
        assert_says!(outcome(&mut release(BOTH, &["doctor"])).1, format!("migrate {CRD}"), "run `");
        assert_says!(
            Program::failure(&mut release("rods::v2", &["--install-crds"])).await,
            "run the command `migrate`"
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
        let writes = std::sync::atomic::AtomicUsize::new(0);
        let stall = proxy.inject(Fault::stall().on(move |request| {
            request.method == "PATCH"
                && writes.fetch_add(1, std::sync::atomic::Ordering::SeqCst) >= 150
        }));
        let mut interrupted = Program::spawn(&mut migrate());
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

        let third = Program::start(&mut release("rods::v2", &["--install-crds"])).await;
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
}
