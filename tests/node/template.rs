//! The operator that `cargo xtask new` makes, as pods.

use operator_tests::{
    crates::{new_operator, run, target},
    node::{images, the_templates_operator_loses_no_edit},
};

use crate::BUILDING;

const IMAGE: &str = "local.test/my-operator:1";

#[tokio::test]
async fn loses_no_edit_through_a_killed_leader_rolling_updates_and_a_rotated_token() {
    let folder = tempfile::tempdir().unwrap();
    let binary = folder.path().join("operator");
    {
        let _building = BUILDING.write().await;
        let made = new_operator(folder.path(), &[]);
        // With the example, the features are those of the packaging tests, whose build is reused.
        run(&made, env!("CARGO"), &["build", "--bins", "--example", "xtask"]);
        std::fs::copy(target().join("debug/my-operator"), &binary).unwrap();
        images::operator(IMAGE, &binary).unwrap();
    }
    the_templates_operator_loses_no_edit(&binary, IMAGE).await;
}
