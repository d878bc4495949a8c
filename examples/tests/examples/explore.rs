//! Each example under `Harness::explore`. Its source is included, since the harness runs it in this
//! process.
#![allow(dead_code, reason = "each example has a `main`")]

use operator_testkit::Harness;

/// Each exploration keeps the cores busy by itself.
static ALONE: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());

mod admission {
    include!("../../admission.rs");
    use super::*;

    /// It has only webhooks, whose answers a crash cannot change.
    #[tokio::test]
    async fn has_no_write_to_crash_at() {
        let _alone = ALONE.lock().await;
        let operator = || {
            Operator::new("queues.example.com")
                .module(module_path!())
                .crd::<Queue>()
                .crd::<v1alpha1::Queue>()
        };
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
        let operator = || {
            Operator::new("replicator.example.com").module(module_path!()).crd::<SecretReplica>()
        };
        Ok(Harness::builder().own_control_plane().given(source).explore(operator, scenario).await?)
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

    #[tokio::test]
    async fn survives_each_fault() -> Result<()> {
        let _alone = ALONE.lock().await;
        let provider = FakeProvider::start().await;
        let [for_flags, for_scenario, for_invariant] = [(); 3].map(|()| provider.clone());
        let operator = move || {
            let flags = Flags {
                provider_url: for_flags.url.parse().unwrap(),
                provider_token_file: for_flags.token_file.path().into(),
            };
            Operator::new("uptime.example.com")
                .module(module_path!())
                .crd::<UptimeCheck>()
                .state(flags)
        };
        let builder = Harness::builder().invariant(async move |harness| {
            let checks = for_invariant.checks_in(harness.namespace());
            ensure!(checks == ["shop https://b.example.com"], "the provider has {checks:?}");
            Ok(())
        });
        builder
            .explore(operator, async move |harness| scenario(harness, &for_scenario).await)
            .await?;
        assert!(provider.repeats() > 0, "no fault made the operator repeat a create");
        Ok(())
    }
}
