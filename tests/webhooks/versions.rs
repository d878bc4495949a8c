//! A CRD's second version: server-side apply, and handlers that move to it.

use kube::api::{ApiResource, GroupVersionKind, Patch, PatchParams};
use operator_tests::*;

pub const CRDS: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";

/// Applies a Rod without force.
pub async fn apply(
    harness: &Harness,
    api_version: &str,
    manager: &str,
    name: &str,
    spec: Value,
) -> kube::Result<Value> {
    let (group, version) = api_version.split_once('/').unwrap();
    let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, "Rod"));
    let rods =
        Api::<DynamicObject>::namespaced_with(harness.client(), harness.namespace(), &resource);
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

mod dropped_from {
    use super::*;

    pub const MODULE: &str = module_path!();

    #[on::update]
    async fn cut(_rod: &dropped::v1::Rod) {}
}

mod dropped {
    use super::*;

    rod!(v1, "dropped.example.com", "v1", meters);
    rod!(v2, "dropped.example.com", "v2", meters);

    #[on::update]
    async fn cut(rod: &v2::Rod, journal: Journal) {
        journal.note(format!("{} {}", rod.name_any(), rod.spec.meters));
    }

    #[tokio::test]
    async fn an_edit_is_handled_although_the_version_of_its_record_is_no_longer_served() {
        let harness = harness!();
        let mut definition = crd("Rod", json!({"group": "dropped.example.com"}), json!({}));
        harness.install(definition.clone()).await;
        let before =
            Operator::new(OPERATOR).module(dropped_from::MODULE).namespace(harness.namespace());
        let running = harness.run(before.health_addr(([127, 0, 0, 1], 0).into())).await;
        let old = harness.at("/apis/dropped.example.com/v1/namespaces/NS/rods");
        for name in ["untouched", "edited"] {
            let spec = json!({"meters": 1});
            apply(&harness, "dropped.example.com/v1", "a", name, spec).await.unwrap();
            old.until(name, |rod| !record(rod).is_null()).await.unwrap();
        }
        running.stop().await.unwrap();
        old.patch("edited", json!({"spec": {"meters": 2}})).await.unwrap();

        let versions = &mut definition["spec"]["versions"];
        let mut second = versions[0].clone();
        second["name"] = "v2".into();
        versions[0]["served"] = false.into();
        versions[0]["storage"] = false.into();
        versions.as_array_mut().unwrap().push(second);
        harness.at(CRDS).apply(definition).await.unwrap();
        until("v1 to go", async || old.list().await.err()).await.unwrap();

        let _running = harness.start_operator().await;
        let rods = harness.at("/apis/dropped.example.com/v2/namespaces/NS/rods");
        for name in ["untouched", "edited"] {
            rods.until(name, |rod| record(rod)["version"] == "v2").await.unwrap();
        }
        harness.settle().await.unwrap();
        assert_eq!(harness.journal().lines(), ["edited 2"]);
        let [warning] = harness.complaints().try_into().unwrap();
        assert_says!(warning, "edited", "no longer served");
        harness.at(CRDS).delete("rods.dropped.example.com").await.unwrap();
    }
}
