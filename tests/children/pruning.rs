//! `sync` prunes only on a complete view, and only what its own handler has made.

use k8s_openapi::api::core::v1::ConfigMap;
use operator_tests::*;

const MAPS: &str = "/api/v1/namespaces/NS/configmaps";
const SEEDS: &str = "/apis/test.example.com/v1/namespaces/NS/seeds";

#[derive(CustomResource, Clone, Debug, Serialize, Deserialize)]
#[kube(group = "test.example.com", version = "v1", kind = "Seed", namespaced, schema = "disabled")]
struct SeedSpec {
    size: u32,
}

fn map(name: &str) -> ConfigMap {
    serde_json::from_value(json!({"metadata": {"name": name}})).unwrap()
}

async fn sync(maps: Children<ConfigMap>, names: Vec<String>, journal: Journal) -> Result<()> {
    let synced = maps.sync(names.iter().map(|name| map(name))).await;
    journal.note(format!("synced {}", names.join(" ")));
    synced.map(drop)
}

/// The operator keeps a ConfigMap for each of the Seeds `a` and `b`. Then `a` gets this size, with
/// which the operator's read leaves it out.
async fn assert_a_left_out_seed_keeps_its_child(harness: &Harness, size: Value) {
    harness.install(crd("Seed", json!({}), json!({}))).await;
    let seeds = harness.at(SEEDS);
    let maps = harness.at(MAPS);
    let _running = harness.start_operator().await;
    harness.create("w", json!({})).await;
    if !harness.journal().is_set("seeds are children") {
        for name in ["a", "b"] {
            seeds.create(json!(Seed::new(name, SeedSpec { size: 1 }))).await.unwrap();
        }
    }
    harness.journal().until("synced a b").await;
    let before = maps.get("a").await.unwrap();
    let runs = harness.journal().count("synced b");
    seeds.patch("a", json!({"spec": {"size": size}})).await.unwrap();
    harness.journal().until_count("synced b", runs + 1).await;
    assert_eq!(maps.get("a").await.unwrap(), before);
    let name = format!("{}/a", harness.namespace());
    assert_says!(harness.until_event("PruneWithheld").await["message"], name);

    seeds.delete("a").await.unwrap();
    maps.until_gone("a").await.unwrap();
}

mod cache {
    use super::*;

    #[on::reconcile(watches(Seed))]
    async fn mirror(
        _widget: &Widget,
        seeds: Cache<Seed>,
        maps: Children<ConfigMap>,
        journal: Journal,
    ) -> Result<()> {
        sync(maps, seeds.list().iter().map(Seed::name_any).collect(), journal).await
    }

    #[tokio::test]
    async fn with_an_object_that_does_not_decode_prunes_nothing() {
        assert_a_left_out_seed_keeps_its_child(&harness!(), json!("many")).await;
    }
}

mod index {
    use super::*;

    #[on::index]
    async fn by_name(seed: &Seed) -> Result<(String, u32)> {
        ensure!(seed.spec.size > 0, "it is empty");
        Ok((seed.name_any(), seed.spec.size))
    }

    #[on::reconcile(watches(Seed))]
    async fn mirror(
        _widget: &Widget,
        seeds: Index<by_name>,
        maps: Children<ConfigMap>,
        journal: Journal,
    ) -> Result<()> {
        let mut names = seeds.keys();
        names.sort();
        sync(maps, names, journal).await
    }

    #[tokio::test]
    async fn that_failed_for_an_object_prunes_nothing() {
        assert_a_left_out_seed_keeps_its_child(&harness!(), json!("many")).await;
        assert_a_left_out_seed_keeps_its_child(&harness!(), json!(0)).await;
    }
}

mod list {
    use super::*;

    #[on::create]
    async fn sow(_widget: &Widget, seeds: Children<Seed>) -> Result<()> {
        seeds.sync(["a", "b"].map(|name| Seed::new(name, SeedSpec { size: 1 }))).await.map(drop)
    }

    #[on::reconcile]
    async fn mirror(
        _widget: &Widget,
        seeds: Children<Seed>,
        maps: Children<ConfigMap>,
        journal: Journal,
    ) -> Result<()> {
        sync(maps, seeds.list().iter().map(Seed::name_any).collect(), journal).await
    }

    #[tokio::test]
    async fn with_a_child_that_does_not_decode_prunes_nothing() {
        let harness = harness!();
        harness.journal().set("seeds are children");
        assert_a_left_out_seed_keeps_its_child(&harness, json!("many")).await;
    }
}

mod before_renaming {
    use super::*;

    #[on::reconcile]
    async fn old_name(_widget: &Widget, maps: Children<ConfigMap>, journal: Journal) -> Result<()> {
        sync(maps, vec!["a".into(), "b".into()], journal).await
    }
}

mod renamed {
    use super::*;

    #[on::reconcile]
    async fn new_name(_widget: &Widget, maps: Children<ConfigMap>, journal: Journal) -> Result<()> {
        sync(maps, vec!["b".into()], journal).await
    }

    #[tokio::test]
    async fn handler_leaves_its_old_children_with_one_warning() {
        let harness = harness!();
        let old = Operator::new(OPERATOR)
            .module(module_path!().replace("::renamed", "::before_renaming"))
            .state(harness.journal())
            .namespace(harness.namespace());
        let running = harness.run(old).await;
        harness.create("w", json!({})).await;
        harness.journal().until("synced a b").await;
        running.stop().await.unwrap();

        let _running = harness.start_operator().await;
        harness.journal().until("synced b").await;
        harness.set_spec("w", json!({"size": 1})).await;
        harness.journal().until_count("synced b", 2).await;
        assert!(harness.at(MAPS).get("a").await.unwrap().is_some());
        assert_eq!(harness.complaints().len(), 1);
        assert_says!(harness.complaints()[0], "prunes them: a;", "id = \"old_name\"");
    }
}

mod far {
    use super::*;

    #[on::reconcile]
    async fn keep(widget: &Widget, maps: Children<ConfigMap>, journal: Journal) -> Result<()> {
        let mut far = map("c");
        far.metadata.namespace = Some(widget.spec.mode.clone());
        maps.sync((widget.spec.size > 0).then_some(far)).await?;
        journal.note(format!("synced {}", widget.spec.size));
        Ok(())
    }

    #[tokio::test]
    async fn namespace_whose_last_child_was_pruned_does_not_hold_the_parent_up_any_more() {
        let away = harness!();
        let harness = harness!();
        let operator = || harness.operator().namespace(away.namespace());
        let running = harness.run(operator()).await;
        harness.create("w", json!({"spec": {"size": 1, "mode": away.namespace()}})).await;
        harness.journal().until("synced 1").await;
        harness.set_spec("w", json!({"size": 0})).await;
        harness.journal().until("synced 0").await;
        running.stop().await.unwrap();
        let widget = harness.widgets().get("w").await.unwrap().unwrap();
        assert_eq!(record(&widget)["childNamespaces"], json!([]));

        let status = json!({"status": "Failure", "code": 403, "reason": "Forbidden"});
        let there = format!("/namespaces/{}/", away.namespace());
        let withdrawn =
            harness.inject_checked(Fault::reply(403, status).on(move |r| r.uri.contains(&there)));
        let _running = harness.spawn(operator()).unwrap();
        withdrawn.until_fired().await;
        harness.journal().until_count("synced 0", 2).await;
    }
}

mod adopted {
    use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Secret};

    use super::*;

    fn secret(name: &str) -> Secret {
        serde_json::from_value(json!({"metadata": {"name": name}})).unwrap()
    }

    #[on::reconcile]
    async fn serve(
        widget: &Widget,
        secrets: Children<Secret>,
        claims: Children<PersistentVolumeClaim>,
        journal: Journal,
    ) -> Result<()> {
        let wanted = if widget.spec.size == 0 { vec![secret("token")] } else { Vec::new() };
        secrets.sync(wanted).await?;
        claims.sync(Vec::<PersistentVolumeClaim>::new()).await?;
        journal.note(format!("synced {}", widget.spec.size));
        Ok(())
    }

    #[tokio::test]
    async fn secret_or_claim_is_pruned_only_by_a_sync_that_has_named_it() {
        let harness = harness!();
        let secrets = harness.at("/api/v1/namespaces/NS/secrets");
        let claims = harness.at("/api/v1/namespaces/NS/persistentvolumeclaims");
        let widget = harness.create("w", json!({})).await;
        let owner = json!({
            "apiVersion": widget["apiVersion"],
            "kind": "Widget",
            "name": "w",
            "uid": widget["metadata"]["uid"],
            "controller": true,
        });
        let metadata = |name: &str| json!({"name": name, "ownerReferences": [owner]});
        for name in ["password", "token"] {
            secrets.create(json!({"metadata": metadata(name)})).await.unwrap();
        }
        let spec = json!({
            "accessModes": ["ReadWriteOnce"],
            "resources": {"requests": {"storage": "1Gi"}},
        });
        claims.create(json!({"metadata": metadata("data"), "spec": spec})).await.unwrap();

        let _running = harness.run(harness.operator().adopt_children()).await;
        harness.journal().until("synced 0").await;
        harness.set_spec("w", json!({"size": 1})).await;
        harness.journal().until("synced 1").await;
        secrets.until_gone("token").await.unwrap();
        assert!(secrets.get("password").await.unwrap().is_some());
        let claim = claims.get("data").await.unwrap().unwrap();
        assert!(claim["metadata"]["deletionTimestamp"].is_null());
    }
}
