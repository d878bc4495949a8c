//! The handlers that read an object through `Refs`: many at once, and one that holds up a deletion.

use k8s_openapi::api::core::v1::Secret;
use operator_tests::*;

const SECRETS: &str = "/api/v1/namespaces/NS/secrets";

mod many {
    use super::*;

    #[on::reconcile]
    async fn read(_widget: &Widget, secrets: Refs<Secret>, journal: Journal) -> Result<()> {
        journal.note("asks");
        let secret = secrets.require("s").await?;
        journal.note(format!("read {}", secret.labels()["round"]));
        Ok(())
    }

    #[tokio::test]
    async fn one_change_of_a_secret_with_300_readers_takes_one_get() {
        let harness = harness!();
        let journal = harness.journal();
        let secrets = harness.at(SECRETS);
        secrets.create(json!({"metadata": {"name": "s", "labels": {"round": "1"}}})).await.unwrap();
        let _running = harness.start_operator().await;
        harness.create_many(300).await;
        journal.until_count("read 1", 300).await;
        let gets_before = count_gets(&harness).await;

        // The reply is held back until several readers want it.
        let asked_before = journal.count("asks");
        let slow = harness
            .inject_checked(Fault::stall().on(|request| request.uri.ends_with("/secrets/s")));
        secrets.patch("s", json!({"metadata": {"labels": {"round": "2"}}})).await.unwrap();
        journal.until_count("asks", asked_before + 10).await;
        slow.until_fired().await;
        drop(slow);
        journal.until_count("read 2", 300).await;
        assert_eq!(count_gets(&harness).await - gets_before, 1);
    }

    async fn count_gets(harness: &Harness) -> usize {
        let mut requests = harness.requests().await;
        requests.retain(|request| request.verb == "get" && request.resource == "secrets");
        requests.len()
    }
}

mod deleting {
    use super::*;

    #[on::delete]
    async fn drop_user(_widget: &Widget, secrets: Refs<Secret>, journal: Journal) -> Result<()> {
        journal.note("tries");
        secrets.require("admin").await?;
        Ok(())
    }

    #[tokio::test]
    async fn a_deletion_that_waits_for_a_missing_secret_is_warned_of_once_with_the_ways_out() {
        let harness = harness!();
        let secrets = harness.at(SECRETS);
        let admin = json!({"metadata": {"name": "admin"}});
        secrets.create(admin.clone()).await.unwrap();
        let _running = harness.start_operator().await;
        harness.create("w", json!({})).await;
        harness.widgets().until("w", |widget| finalizers(widget) == [FINALIZER]).await.unwrap();

        // This is the order in which the namespace controller may delete them.
        secrets.delete("admin").await.unwrap();
        harness.widgets().delete("w").await.unwrap();
        let event = harness.until_event("DeletionBlocked").await;
        assert_eq!(event["type"], "Warning");
        until("another attempt", async || {
            harness.advance(Duration::from_secs(60)).await.unwrap();
            (harness.journal().count("tries") >= 3).then_some(())
        })
        .await
        .unwrap();
        let complaints = harness.complaints();
        assert_eq!(complaints.len(), 1, "{complaints:?}");
        assert_says!(complaints[0], "Secret", "admin", "uninstall widget/w", "`get`");

        secrets.create(admin).await.unwrap();
        harness.widgets().until_gone("w").await.unwrap();
    }
}
