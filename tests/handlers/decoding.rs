//! A status that a newer release wrote, and that this release's types cannot fully decode.

use operator_tests::*;

#[derive(Clone, Debug, Serialize, Deserialize)]
enum Phase {
    Running,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct DiskStatus {
    id: Option<String>,
    phase: Option<Phase>,
}

#[derive(CustomResource, Clone, Debug, Serialize, Deserialize)]
#[kube(
    group = "test.example.com",
    version = "v1",
    kind = "Disk",
    namespaced,
    status = "DiskStatus",
    schema = "disabled"
)]
struct DiskSpec {}

async fn disks(harness: &Harness) -> Objects {
    harness.install(crd("Disk", json!({}), json!({}))).await;
    harness.at("/apis/test.example.com/v1/namespaces/NS/disks")
}

async fn write_newer_status(disks: &Objects) {
    let status = json!({"status": {"id": "vol-1", "phase": "Migrating"}});
    disks.patch("d/status", status).await.unwrap();
}

fn id_of(disk: &Disk) -> String {
    disk.status.as_ref().and_then(|status| status.id.clone()).unwrap_or_default()
}

mod own_object {
    use super::*;

    #[on::reconcile]
    async fn serve(disk: &Disk, journal: Journal) {
        journal.note(format!("serves {}", id_of(disk)));
    }

    #[on::delete]
    async fn release(disk: &Disk, journal: Journal) {
        journal.note(format!("releases {}", id_of(disk)));
    }

    #[tokio::test]
    async fn after_a_rollback_the_handlers_get_the_status_members_that_still_decode() {
        let harness = harness!();
        let disks = disks(&harness).await;
        disks.create(json!(Disk::new("d", DiskSpec {}))).await.unwrap();
        write_newer_status(&disks).await;

        let _running = harness.start_operator().await;
        harness.journal().until("serves vol-1").await;
        let disk = disks.get("d").await.unwrap().unwrap();
        assert_eq!(disk["status"]["phase"], "Migrating");
        disks.delete("d").await.unwrap();
        disks.until_gone("d").await.unwrap();
        assert_eq!(harness.journal().count("releases vol-1"), 1);
        let complaints = harness.complaints();
        assert_eq!(complaints.len(), 1, "{complaints:?}");
        assert_says!(complaints[0], "status.phase");
    }
}

mod other_objects {
    use super::*;

    #[on::reconcile]
    async fn read(
        widget: &Widget,
        children: Children<Disk>,
        cache: Cache<Disk>,
        refs: Refs<Disk>,
        journal: Journal,
    ) -> Result<()> {
        if widget.spec.mode == "prune" {
            cache.list();
            let synced = children.sync([]).await;
            journal.note(format!("synced {}", synced.is_ok()));
            return Ok(());
        }
        let child = children.apply(Disk::new("d", DiskSpec {})).await?;
        let read = [Some(child), children.get("d"), cache.get("d"), refs.get("d").await?];
        let ids: Vec<_> = read.iter().flatten().map(id_of).collect();
        journal.note(ids.join(" "));
        Ok(())
    }

    #[tokio::test]
    async fn children_caches_and_references_give_the_rest_and_nothing_is_pruned_on_it() {
        let harness = harness!();
        let disks = disks(&harness).await;
        let _running = harness.start_operator().await;
        harness.create("w", json!({})).await;
        until("the child", async || disks.get("d").await.unwrap()).await.unwrap();
        write_newer_status(&disks).await;
        harness.journal().until("vol-1 vol-1 vol-1 vol-1").await;
        let complaints = harness.complaints();
        assert_eq!(complaints.len(), 1, "{complaints:?}");

        harness.set_spec("w", json!({"mode": "prune"})).await;
        harness.journal().until("synced false").await;
        assert!(disks.get("d").await.unwrap().is_some());
    }
}

mod admission {
    use super::*;

    #[on::validate]
    async fn check(_disk: &Disk, journal: Journal) {
        journal.note("judged");
    }

    #[tokio::test]
    async fn a_webhook_is_not_given_a_status_with_members_left_out() {
        let harness = harness!(ControlPlane::start().await.unwrap());
        let disks = disks(&harness).await;
        disks.create(json!(Disk::new("d", DiskSpec {}))).await.unwrap();
        write_newer_status(&disks).await;
        let url = format!("https://{}", free_address());
        let _running = harness.run(harness.operator().webhook_url(url)).await;

        let edit = json!({"metadata": {"labels": {"edited": "yes"}}});
        let refusal = until("a refusal", async || {
            let refusal = disks.patch("d?dryRun=All", edit.clone()).await.err()?.to_string();
            refusal.contains("does not decode").then_some(refusal)
        });
        assert_says!(refusal.await.unwrap(), "status.phase");
        assert_eq!(harness.journal().count("judged"), 0);
    }
}
