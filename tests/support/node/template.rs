//! The test of the template's operator, which runs both on an image that is made by hand and on the
//! image of the template's Dockerfile.

use std::path::Path;

use operator_testkit::{Error, Objects};
use serde_json::json;

use super::{EditStream, Release};
use crate::until_none_left;

/// How many rounds after its creation a Bucket is resized.
const RESIZE_AFTER: usize = 3;

/// Each Bucket gets one creation and one resize, so no later edit can make up for a lost one.
async fn edit(buckets: Objects, round: usize) -> Result<(), Error> {
    let bucket = json!({
        "apiVersion": "example.com/v1",
        "kind": "Bucket",
        "metadata": {"name": format!("b{round}")},
        "spec": {"size": 1},
    });
    buckets.create(bucket).await?;
    if let Some(earlier) = round.checked_sub(RESIZE_AFTER) {
        buckets.patch(&format!("b{earlier}"), json!({"spec": {"size": 2}})).await?;
    }
    Ok(())
}

/// Waits until at least `count` Buckets exist, and each has the status that its spec asks for.
async fn until_handled(buckets: &Objects, count: usize) {
    let unhandled = async || {
        let all = buckets.list().await.unwrap();
        let is_handled = |number: usize| {
            let bucket = all.iter().find(|it| it["metadata"]["name"] == format!("b{number}"));
            bucket.is_some_and(|bucket| {
                bucket["status"]["endpoint"].is_string()
                    && bucket["status"]["size"] == bucket["spec"]["size"]
            })
        };
        (0..count).filter(|number| !is_handled(*number)).count()
    };
    until_none_left("each Bucket's status", unhandled).await.unwrap();
}

/// `binary` writes the chart, and `image` has the same operator.
pub async fn the_templates_operator_loses_no_edit(binary: &Path, image: &str) {
    let release = Release::install(binary, image).await;
    let buckets = release.namespace.at("/apis/example.com/v1/namespaces/NS/buckets");
    let edited = buckets.clone();
    let edits = EditStream::start(move |round| edit(edited.clone(), round));
    until_handled(&buckets, edits.go_on_after("the installation").await).await;

    release.kill_leader().await;
    until_handled(&buckets, edits.go_on_after("a killed leader").await).await;
    release.upgrade_to_a_token_from_a_secret().await;
    until_handled(&buckets, edits.go_on_after("a rolling update").await).await;
    release.rotate_token().await;
    until_handled(&buckets, edits.go_on_after("a rotated token").await).await;
    assert_eq!(release.errors().await, [""; 0]);
    release.roll_back().await;

    let rounds = edits.stop().await;
    until_handled(&buckets, rounds).await;
    println!("{rounds} Buckets were created and resized");
    // Only the operator takes the finalizers off.
    buckets.delete_all().await.unwrap();
    until_none_left("the deletions", async || buckets.list().await.unwrap().len()).await.unwrap();
    release.uninstall().await;
}
