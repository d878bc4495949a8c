//! Each example under `explore`, and each that has a CRD under `vary`. Its source is included, since the harness runs it in this
//! process.
#![allow(dead_code, reason = "each example has a `main`")]

use operator_testkit::{ControlPlane, Harness};

/// Each exploration keeps the cores busy by itself.
static ALONE: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());

mod admission {
    include!("../../admission.rs");
    use super::*;

    fn operator() -> Operator {
        let operator = Operator::new("queues.example.com").module(module_path!());
        operator.crd::<Queue>().crd::<v1alpha1::Queue>()
    }

    /// It has only webhooks, whose answers a crash cannot change.
    #[tokio::test]
    async fn has_no_write_to_crash_at() {
        let _alone = ALONE.lock().await;
        let scenario = async |harness: &Harness| {
            harness
                .apply(
                    "{apiVersion: example.com/v1, kind: Queue, metadata: {name: a}, spec: \
                     {engine: nats}}",
                )
                .await?;
            assert_eq!(harness.get::<Queue>("a").await?.spec.engine, "nats");
            Ok(())
        };
        let error =
            Harness::builder().own_control_plane().explore(operator, scenario).await.unwrap_err();
        operator_tests::assert_says!(error, "the operator wrote nothing");
    }

    /// It makes nothing of its fields, so this shows that no value makes a webhook panic.
    #[tokio::test]
    async fn each_field_can_be_varied() -> Result<()> {
        let _alone = ALONE.lock().await;
        let yaml =
            "{apiVersion: example.com/v1, kind: Queue, metadata: {name: a}, spec: {engine: nats}}";
        let builder = Harness::builder()
            .own_control_plane()
            .ignore("spec")
            .values("spec.engine", ["kafka"])
            .values("spec.replicas", [5]);
        Ok(builder.vary(operator, yaml).await?)
    }
}

mod backup_watcher {
    include!("../../backup-watcher.rs");
    use super::*;

    operator_runtime::prelude::resource!(Backup, "velero.io/v1", "backups", namespaced);

    async fn scenario(harness: &Harness) -> Result<()> {
        harness
            .apply("{apiVersion: velero.io/v1, kind: Backup, metadata: {name: nightly}}")
            .await?;
        harness.settle().await?;
        harness
            .objects::<Backup>()
            .patch("nightly", json!({"status": {"phase": "Completed"}}))
            .await?;
        Ok(())
    }

    #[tokio::test]
    async fn survives_each_fault() -> Result<()> {
        let _alone = ALONE.lock().await;
        let crd = operator_tests::crd(
            "Backup",
            json!({"group": "velero.io"}),
            json!({"subresources": null}),
        );
        let operator = || Operator::new("backups.example.com").module(module_path!());
        Ok(Harness::builder().given(crd.to_string()).explore(operator, scenario).await?)
    }
}

mod database {
    include!("../../database.rs");
    use super::*;

    async fn scenario(harness: &Harness) -> Result<()> {
        harness.apply(include_str!("../../database.yaml")).await?;
        harness.settle().await?;
        harness
            .objects::<Database>()
            .patch("orders", json!({"spec": {"size": 20, "version": "17.6"}}))
            .await?;
        harness
            .until("orders", |db: &Database| {
                db.status.as_ref().is_some_and(|status| status.size == Some(20))
            })
            .await?;
        Ok(())
    }

    /// Three yearly backups, of which two are kept.
    async fn backups(harness: &Harness) -> Result<()> {
        let backup = "  backup: {schedule: 0 0 1 1 *, keep: 2}\n";
        harness.apply(&format!("{}{backup}", include_str!("../../database.yaml"))).await?;
        for _ in 0..3 {
            harness.advance(std::time::Duration::from_hours(366 * 24)).await?;
            harness.settle().await?;
        }
        let jobs = harness.objects::<Job>().list().await?;
        assert_eq!(jobs.len(), 3, "the migration and two backups");
        Ok(())
    }

    fn operator() -> Operator {
        let operator = Operator::new("db.example.com").module(module_path!());
        operator.crd::<Database>().optional::<ServiceMonitor>()
    }

    #[tokio::test]
    async fn survives_each_fault() -> Result<()> {
        let _alone = ALONE.lock().await;
        Ok(Harness::builder().run_workloads().explore(operator, scenario).await?)
    }

    #[tokio::test]
    async fn no_fault_repeats_or_loses_a_backup() -> Result<()> {
        let _alone = ALONE.lock().await;
        Ok(Harness::builder().run_workloads().explore(operator, backups).await?)
    }

    #[tokio::test]
    async fn each_field_can_be_varied() -> Result<()> {
        let _alone = ALONE.lock().await;
        let secret = |name| json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": {"tls.crt": name}});
        let yaml = format!("{}\n---\n{}", secret("tls"), include_str!("../../database.yaml"));
        let builder = Harness::builder()
            .values("spec.version", ["17.6"])
            .values("spec.tlsSecret", ["tls", "missing"])
            .values("spec.podOverride", [json!({"spec": {"nodeSelector": {"disk": "ssd"}}})])
            .values("spec.window.start", ["0 22 * * 6", "0 22 * * 0"])
            .values("spec.window.duration", ["6h", "2h"])
            .values("spec.window.timeZone", ["Europe/Berlin"])
            .values("spec.backup.schedule", ["0 0 29 2 *", "0 1 29 2 *"])
            .values("spec.backup.timeZone", ["Europe/Berlin"]);
        // These matter only at a release or at a tick.
        Ok(builder.ignore("spec.window").ignore("spec.backup").vary(operator, &yaml).await?)
    }
}

mod minimal {
    include!("../../minimal.rs");
    use super::*;

    async fn scenario(harness: &Harness) -> Result<()> {
        Ok(harness
            .apply(
                "{apiVersion: v1, kind: ConfigMap, metadata: {name: world, labels: {greet: me}}}",
            )
            .await?)
    }

    #[tokio::test]
    async fn survives_each_fault() -> Result<()> {
        let _alone = ALONE.lock().await;
        Ok(Harness::explore(
            || Operator::new("greeter.example.com").module(module_path!()),
            scenario,
        )
        .await?)
    }
}

mod namespace_manager {
    include!("../../namespace-manager.rs");
    use super::*;

    async fn scenario(harness: &Harness) -> Result<()> {
        let labelled = json!({"metadata": {"labels": {"team": "a"}}});
        harness.objects::<Namespace>().patch(harness.namespace(), labelled).await?;
        harness.settle().await?;
        harness.objects::<ServiceAccount>().delete("deployer").await?;
        harness.until("deployer", |_: &ServiceAccount| true).await?;
        Ok(())
    }

    #[tokio::test]
    async fn survives_each_fault() -> Result<()> {
        let _alone = ALONE.lock().await;
        // The system's namespaces would only repeat the same writes.
        let operator = || {
            Operator::new("namespaces.example.com")
                .module(module_path!())
                .configure("provide", |options| options.labels("team"))
        };
        Ok(Harness::builder().own_control_plane().explore(operator, scenario).await?)
    }
}

mod secret_replicator {
    include!("../../secret-replicator.rs");
    use super::*;

    async fn scenario(harness: &Harness) -> Result<()> {
        let labels = json!({"kubernetes.io/metadata.name": "default"});
        let spec = json!({
            "sourceNamespace": harness.namespace(),
            "sourceName": "registry",
            "matchLabels": labels,
        });
        let replica = json!({
            "apiVersion": "example.com/v1",
            "kind": "SecretReplica",
            "metadata": {"name": "a"},
            "spec": spec,
        });
        harness.apply(&replica.to_string()).await?;
        harness.settle().await?;
        harness
            .objects::<Secret>()
            .patch("registry", json!({"stringData": {"key": "second"}}))
            .await?;
        Ok(())
    }

    #[tokio::test]
    async fn survives_each_fault() -> Result<()> {
        let _alone = ALONE.lock().await;
        let source =
            "{apiVersion: v1, kind: Secret, metadata: {name: registry}, stringData: {key: first}}";
        Ok(Harness::builder()
            .own_control_plane()
            .also_watch("default")
            .given(source)
            .explore(operator, scenario)
            .await?)
    }

    fn operator() -> Operator {
        let operator = Operator::new("replicator.example.com").module(module_path!());
        operator.crd::<SecretReplica>()
    }

    #[tokio::test]
    async fn each_field_can_be_varied() -> Result<()> {
        let _alone = ALONE.lock().await;
        let yaml = "
{apiVersion: v1, kind: Secret, metadata: {name: a}, stringData: {key: a}}
---
{apiVersion: v1, kind: Secret, metadata: {name: b}, stringData: {key: b}}
---
apiVersion: example.com/v1
kind: SecretReplica
metadata: {name: a}
spec:
  sourceNamespace: $(TEST_NAMESPACE)
  sourceName: a
  matchLabels: {kubernetes.io/metadata.name: default}
";
        let builder = Harness::builder()
            .own_control_plane()
            .also_watch("default")
            .also_watch("kube-public")
            .values("spec.sourceNamespace", ["default"])
            .values("spec.sourceName", ["b"])
            .values("spec.matchLabels", [json!({"kubernetes.io/metadata.name": "kube-public"})]);
        Ok(builder.vary(operator, yaml).await?)
    }
}

mod uptime {
    include!("../../uptime.rs");
    use super::*;
    use crate::fake_provider::FakeProvider;

    async fn scenario(harness: &Harness, provider: &FakeProvider) -> Result<()> {
        let checks = harness.objects::<UptimeCheck>();
        for name in ["shop", "old"] {
            let spec = json!({"url": "https://a.example.com"});
            let check = json!({
                "apiVersion": "example.com/v1",
                "kind": "UptimeCheck",
                "metadata": {"name": name},
                "spec": spec,
            });
            harness.apply(&check.to_string()).await?;
            harness.settle().await?;
        }
        checks.delete("old").await?;
        harness.settle().await?;

        let id_of = |check: &UptimeCheck| check.status.clone().and_then(|status| status.id);
        let lost = id_of(&harness.get("shop").await?);
        provider.remove(&format!("{}/shop", harness.namespace()));
        harness.until("shop", |check| id_of(check) != lost).await?;
        harness.settle().await?;
        checks.patch("shop", json!({"spec": {"url": "https://b.example.com"}})).await?;
        Ok(())
    }

    fn operator() -> Operator {
        Operator::new("uptime.example.com").module(module_path!()).crd::<UptimeCheck>()
    }

    fn with_provider(provider: &FakeProvider) -> operator_testkit::HarnessBuilder {
        let token_file = provider.token_file.clone();
        Harness::builder().outside(&provider.url, move |operator, url| {
            let provider_token_file = token_file.path().into();
            operator.state(Flags { provider_url: url.parse().unwrap(), provider_token_file })
        })
    }

    #[tokio::test]
    async fn survives_each_fault() -> Result<()> {
        let _alone = ALONE.lock().await;
        let provider = FakeProvider::start().await;
        let for_invariant = provider.clone();
        let builder = with_provider(&provider).invariant(async move |harness| {
            let checks = for_invariant.checks_in(harness.namespace());
            ensure!(checks == ["shop https://b.example.com"], "the provider has {checks:?}");
            Ok(())
        });
        builder.explore(operator, async |harness| scenario(harness, &provider).await).await?;
        assert!(provider.repeats() > 0, "no fault made the operator repeat a create");
        Ok(())
    }

    #[tokio::test]
    async fn each_field_can_be_varied() -> Result<()> {
        let _alone = ALONE.lock().await;
        let yaml = "{apiVersion: example.com/v1, kind: UptimeCheck, metadata: {name: shop}, spec: {url: 'https://a.example.com'}}";
        let builder = with_provider(&FakeProvider::start().await);
        Ok(builder
            .values("spec.url", ["https://b.example.com", "ftp://c"])
            .vary(operator, yaml)
            .await?)
    }
}

mod valkey {
    include!("../../valkey.rs");
    use super::*;

    /// Pods that are new come up side by side, so only those that are going count.
    fn at_most_one_goes(pods: &[Pod]) -> bool {
        pods.iter().filter(|pod| pod.metadata.deletion_timestamp.is_some()).count() <= 1
    }

    #[tokio::test]
    async fn each_field_can_be_varied_with_one_member_down_at_most() -> Result<()> {
        let _alone = ALONE.lock().await;
        let operator =
            || Operator::new("valkey.example.com").module(module_path!()).crd::<Valkey>();
        let builder = Harness::builder()
            .control_plane(ControlPlane::shared()?)
            .pods(crate::fake_valkey::run)
            .always("one member down at most", at_most_one_goes)
            .values("spec.image", ["valkey/valkey:9.1"])
            .values("spec.config", [json!({"maxmemory": "1gb"})])
            .values("spec.podOverride", [json!({"spec": {"nodeSelector": {"disk": "ssd"}}})])
            .values("spec.size", [2])
            .values("spec.window.start", ["0 22 * * 6", "0 22 * * 0"])
            .values("spec.window.duration", ["6h", "2h"])
            .values("spec.window.timeZone", ["Europe/Berlin"])
            .ignore("spec.window")
            // A roll ends with another primary than a new object has.
            .ignore("status.primary")
            .ignore("services cache: spec.selector");
        Ok(builder.vary(operator, include_str!("../../valkey.yaml")).await?)
    }
}
