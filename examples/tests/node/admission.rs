//! The `admission` example, whose webhooks are in the path of every edit.

use std::path::Path;

use operator_testkit::Error;
use operator_tests::{
    node::{EditStream, PATIENCE, Release, images},
    *,
};

const IMAGE: &str = "local.test/admission:1";

#[derive(Clone)]
struct Queues {
    v1alpha1: Objects,
    v1: Objects,
}

fn old_queue(name: &str, copies: Option<u32>) -> Value {
    json!({
        "apiVersion": "example.com/v1alpha1",
        "kind": "Queue",
        "metadata": {"name": name},
        "spec": {"backend": "disk", "copies": copies},
    })
}

impl Queues {
    /// Needs the conversion, the default and the validation.
    async fn edit(self, round: usize) -> Result<(), Error> {
        let name = format!("q{round}");
        let created = self.v1alpha1.create(old_queue(&name, None)).await?;
        assert_eq!(created["spec"]["copies"], 3);
        self.v1.patch(&name, json!({"spec": {"replicas": 5}})).await?;
        let even = self.v1.patch(&name, json!({"spec": {"replicas": 2}})).await;
        assert_says!(even.unwrap_err(), "must be odd");
        Ok(())
    }

    /// The pods register their webhooks when they start, and the server takes those up a moment later.
    async fn until_webhooks_answer(&self, dry_run: &Objects) {
        let answer = async || {
            let defaulted = dry_run.create(old_queue("trial", None)).await.ok()?;
            let denial = dry_run.create(old_queue("trial", Some(2))).await.err()?;
            let is_denied = denial.to_string().contains("must be odd");
            (defaulted["spec"]["copies"] == 3 && is_denied).then_some(())
        };
        until_within(PATIENCE, "the webhooks", answer).await.unwrap();
    }
}

#[tokio::test]
async fn refuses_no_edit_through_rolling_updates_a_deleted_leader_and_a_rotated_token() {
    let binary = Path::new(env!("CARGO_BIN_EXE_admission"));
    images::operator(IMAGE, binary).unwrap();
    let release = Release::install(binary, IMAGE).await;
    let at = |version: &str, query: &str| {
        release.namespace.at(&format!("/apis/example.com/{version}/namespaces/NS/queues{query}"))
    };
    let queues = Queues { v1alpha1: at("v1alpha1", ""), v1: at("v1", "") };
    queues.until_webhooks_answer(&at("v1alpha1", "?dryRun=All")).await;
    let edited = queues.clone();
    let edits = EditStream::start(move |round| edited.clone().edit(round));
    edits.go_on_after("the installation").await;

    // Not kill -9: the server tries no webhook twice, so it refuses an edit that a dead pod was to
    // answer.
    release.delete_leader().await;
    edits.go_on_after("a deleted leader").await;
    release.upgrade_to_a_token_from_a_secret().await;
    edits.go_on_after("a rolling update").await;
    release.rotate_token().await;
    edits.go_on_after("a rotated token").await;
    assert_eq!(release.errors().await, [""; 0]);
    release.roll_back().await;
    edits.go_on_after("a rollback").await;

    let rounds = edits.stop().await;
    println!("{rounds} Queues were created and edited");
    let stored = queues.v1alpha1.list().await.unwrap();
    assert_eq!(stored.len(), rounds);
    for queue in stored {
        assert_eq!(queue["spec"], json!({"backend": "disk", "copies": 5}));
    }
    queues.v1.delete_all().await.unwrap();
    release.uninstall().await;
}
