//! The code of docs/recipes.md does what the page says.

use operator_testkit::Harness;
use operator_tests::Value;

fn object(kind: &str, spec: Value) -> String {
    serde_json::json!({
        "apiVersion": "example.com/v1",
        "kind": kind,
        "metadata": {"name": "a"},
        "spec": spec,
    })
    .to_string()
}

#[test]
fn the_page_has_this_code() {
    let blocks = include_str!("../docs/recipes.md").split("```rust\n").skip(1);
    let shown: Vec<_> = blocks.map(|block| block.split("```").next().unwrap()).collect();
    let tested = [
        include_str!("recipes/outside.rs"),
        include_str!("recipes/provider_id.rs"),
        include_str!("recipes/password.rs"),
        include_str!("recipes/restart.rs"),
        include_str!("recipes/job.rs"),
        include_str!("recipes/version.rs"),
        include_str!("recipes/kopium.rs"),
    ];
    assert_eq!(shown, tested);
}

mod outside {
    include!("recipes/outside.rs");
    use super::*;

    #[tokio::test]
    async fn the_folder_follows_its_object() -> Result<()> {
        let root = tempfile::tempdir()?;
        let path = root.path().to_owned();
        let harness =
            Harness::start(move || operator().state(Root(path.clone())).module(module_path!()))
                .await?;
        for description in ["first", "second"] {
            harness.apply(&object("Share", json!({"description": description}))).await?;
            harness.settle().await?;
            let folder = folder(&harness.get("a").await?, &Root(root.path().into()))?;
            assert_eq!(std::fs::read_to_string(folder.join("README"))?, description);
        }
        harness.objects::<Share>().delete("a").await?;
        harness.until_gone::<Share>("a").await?;
        assert_eq!(std::fs::read_dir(&root)?.count(), 0);
        Ok(())
    }
}

mod provider_id {
    include!("recipes/provider_id.rs");
    use std::time::Duration;

    use operator_testkit::{Fault, until};
    use operator_tests::Journal;
    use parking_lot::Mutex;

    use super::*;

    /// The test steers it with the journal's flags. It notes each call in the journal.
    #[derive(Default)]
    struct FakeProvider {
        journal: Journal,
        /// The id and the tag of each disk.
        disks: Mutex<Vec<(String, String)>>,
    }

    #[async_trait::async_trait]
    impl Provider for FakeProvider {
        async fn create(&self, _gib: u32, tag: &str) -> Result<String> {
            self.journal.note("create");
            ensure!(!self.journal.is_set("lose the request"), "no answer");
            let id = format!("disk-{}", self.journal.count("create"));
            self.disks.lock().push((id.clone(), tag.into()));
            if self.journal.is_set("hang") {
                std::future::pending::<()>().await;
            }
            ensure!(!self.journal.is_set("lose the reply"), "no answer");
            Ok(id)
        }

        async fn find(&self, tag: &str) -> Result<Option<String>> {
            self.journal.note("find");
            let disks = self.disks.lock();
            let found = disks.iter().find(|(_, own)| own == tag && !self.journal.is_set("lag"));
            Ok(found.map(|(id, _)| id.clone()))
        }

        async fn delete(&self, id: &str) -> Result<()> {
            self.disks.lock().retain(|(own, _)| own != id);
            Ok(())
        }
    }

    async fn start(flags: &[&str]) -> Result<(Harness, Arc<FakeProvider>)> {
        let provider = Arc::<FakeProvider>::default();
        for flag in flags {
            provider.journal.set(flag);
        }
        let shared = provider.clone();
        let harness =
            Harness::start(move || operator(shared.clone()).module(module_path!())).await?;
        Ok((harness, provider))
    }

    fn disk() -> String {
        object("Disk", json!({"gib": 1}))
    }

    async fn until_stored(harness: &Harness) -> Result<String> {
        let id = until("the id", async || {
            harness.advance(Duration::from_secs(20)).await.ok()?;
            harness.get::<Disk>("a").await.ok()?.status?.id
        });
        Ok(id.await?)
    }

    #[tokio::test]
    async fn a_crash_after_the_request_makes_no_second_disk_while_the_first_does_not_show()
    -> Result<()> {
        let (harness, provider) = start(&["hang", "lag"]).await?;
        harness.apply(&disk()).await?;
        provider.journal.until("create").await;
        harness.crash().await?;
        harness.restart().await?;
        provider.journal.until("find").await;
        harness.advance(Duration::from_secs(60)).await?;
        provider.journal.clear("lag");
        assert_eq!(until_stored(&harness).await?, "disk-1");
        assert_eq!(provider.journal.count("create"), 1);
        Ok(())
    }

    #[tokio::test]
    async fn a_request_that_never_arrived_is_sent_again_once_its_disk_would_have_shown()
    -> Result<()> {
        let (harness, provider) = start(&["lose the request"]).await?;
        harness.apply(&disk()).await?;
        provider.journal.until("find").await;
        provider.journal.clear("lose the request");
        assert_eq!(until_stored(&harness).await?, "disk-2");
        assert_eq!(provider.disks.lock().len(), 1);
        Ok(())
    }

    #[tokio::test]
    async fn a_deletion_waits_for_a_disk_whose_id_never_came() -> Result<()> {
        let (harness, provider) = start(&["lose the reply", "lag"]).await?;
        harness.apply(&disk()).await?;
        provider.journal.until("create").await;
        harness.objects::<Disk>().delete("a").await?;
        harness.advance(Duration::from_secs(60)).await?;
        assert!(harness.get::<Disk>("a").await.is_ok());
        provider.journal.clear("lag");
        harness.advance(Duration::from_secs(20)).await?;
        harness.until_gone::<Disk>("a").await?;
        assert_eq!((provider.disks.lock().len(), provider.journal.count("create")), (0, 1));
        Ok(())
    }

    #[tokio::test]
    async fn no_disk_is_requested_until_the_intent_is_stored() -> Result<()> {
        let (harness, provider) = start(&[]).await?;
        let outage =
            harness.inject(Fault::reply(503, "busy").on(|request| request.uri.contains("/status")));
        harness.apply(&disk()).await?;
        until("a second refused commit", async || (outage.hits() > 1).then_some(())).await?;
        assert_eq!(provider.journal.count("create"), 0);
        drop(outage);
        assert_eq!(until_stored(&harness).await?, "disk-1");
        Ok(())
    }

    #[tokio::test]
    async fn a_failed_commit_causes_no_wait_for_a_disk_that_was_never_requested() -> Result<()> {
        let (harness, provider) = start(&[]).await?;
        let outage = Fault::reply(503, "busy").on(|request| request.uri.contains("/status"));
        let outage = harness.inject(outage.times(1));
        harness.apply(&disk()).await?;
        assert_eq!(until_stored(&harness).await?, "disk-1");
        assert_eq!(outage.hits(), 1);
        assert_eq!(provider.journal.lines(), ["create"]);
        Ok(())
    }
}

mod password {
    include!("recipes/password.rs");
    use super::*;

    #[tokio::test]
    async fn it_outlasts_a_restart() -> Result<()> {
        let harness = Harness::start(|| operator().module(module_path!())).await?;
        harness.apply(&object("Account", json!({"user": "app"}))).await?;
        let first = harness.until("a", |_: &Secret| true).await?.data.unwrap();
        harness.restart().await?;
        harness.settle().await?;
        assert_eq!(
            (first["password"].0.len(), harness.get::<Secret>("a").await?.data),
            (32, Some(first))
        );
        Ok(())
    }
}

mod restart {
    include!("recipes/restart.rs");
    use super::*;

    #[tokio::test]
    async fn new_data_changes_the_pod_template_and_a_new_label_does_not() -> Result<()> {
        let harness = Harness::start(|| operator().module(module_path!())).await?;
        harness.apply(&object("Frontend", json!({"image": "web", "secret": "s"}))).await?;
        harness
            .apply("{apiVersion: v1, kind: Secret, metadata: {name: s}, stringData: {key: one}}")
            .await?;
        harness.settle().await?;
        for (patch, generation) in [
            (json!({"metadata": {"labels": {"a": "b"}}}), 1),
            (json!({"stringData": {"key": "two"}}), 2),
        ] {
            harness.objects::<Secret>().patch("s", patch).await?;
            harness.settle().await?;
            assert_eq!(harness.get::<Deployment>("a").await?.metadata.generation, Some(generation));
        }
        Ok(())
    }
}

mod job {
    include!("recipes/job.rs");
    use super::*;

    #[tokio::test]
    async fn a_failed_one_parks_the_reconciler_and_deleting_it_tries_again() -> Result<()> {
        let harness = Harness::start(|| operator().module(module_path!())).await?;
        let has_reason = |reason: &'static str| {
            move |migration: &Migration| {
                operator_tests::condition(&json!(migration), "Ready")["reason"] == reason
            }
        };
        harness.apply(&object("Migration", json!({"image": "schema:1"}))).await?;
        harness.until("a", has_reason("Waiting")).await?;
        harness.workloads().fail::<Job>("a", "the schema is locked").await?;
        harness.until("a", has_reason("Failed")).await?;

        let jobs = Api::<Job>::namespaced(harness.client(), harness.namespace());
        jobs.delete("a", &kube::api::DeleteParams::background()).await?;
        harness.until("a", has_reason("Waiting")).await?;
        harness.workloads().succeed::<Job>("a").await?;
        let done = harness.until("a", has_reason("Succeeded")).await?;
        assert_eq!(done.status.unwrap().completed.unwrap(), "schema:1");

        let first = harness.get::<Job>("a").await?.uid();
        harness.apply(&object("Migration", json!({"image": "schema:2"}))).await?;
        harness.until("a", |job: &Job| job.uid() != first).await?;
        Ok(())
    }
}

mod version {
    include!("recipes/version.rs");
    use operator_tests::ClusterExt;

    use super::*;

    #[tokio::test]
    async fn an_object_can_be_read_and_edited_in_both_and_keeps_its_status() -> Result<()> {
        let builder = Harness::builder().own_control_plane();
        let harness = builder.start(|| operator().module(module_path!())).await?;
        harness.apply(&object("Rod", json!({"meters": 3}))).await?;
        assert_eq!(harness.get::<v2::Rod>("a").await?.spec.length, 3);
        assert_eq!(harness.get::<v1::Rod>("a").await?.spec.meters, 3);

        let status = json!({"serial": "s1"});
        let new = harness.at("/apis/example.com/v2/namespaces/NS/rods");
        new.patch("a/status", json!({"status": status})).await?;
        let old = harness.at("/apis/example.com/v1/namespaces/NS/rods");
        assert_eq!(old.patch("a", json!({"spec": {"meters": 4}})).await?["status"], status);
        assert_eq!(new.get("a").await?.unwrap()["status"], status);
        Ok(())
    }
}

mod kopium {
    include!("recipes/kopium.rs");
    use super::*;

    #[tokio::test]
    async fn the_reconciler_waits_for_the_other_operator() -> Result<()> {
        let builder =
            Harness::builder().given(include_str!("../examples/crds/databases.example.com.yaml"));
        let harness = builder.start(|| operator().module(module_path!())).await?;
        let account = "{apiVersion: v1, kind: ServiceAccount, metadata: {name: a, labels: \
                       {needs-database: ''}}}";
        harness.apply(account).await?;
        harness.settle().await?;
        let endpoint =
            |account: &ServiceAccount| account.annotations().get("example.com/database").cloned();
        assert_eq!(endpoint(&harness.get("a").await?), None);

        let ready = json!({
            "type": "Ready",
            "status": "True",
            "reason": "Up",
            "message": "",
            "observedGeneration": 1,
            "lastTransitionTime": "2026-01-01T00:00:00Z",
        });
        let status = json!({
            "status": {"endpoint": "a:5432", "observedGeneration": 1, "conditions": [ready]},
        });
        harness.objects::<Database>().patch("a/status", status).await?;
        harness.until("a", |account| endpoint(account).as_deref() == Some("a:5432")).await?;
        Ok(())
    }
}
