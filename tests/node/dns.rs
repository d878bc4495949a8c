//! The members of a StatefulSet reach each other by their names, as those of a database do.

use operator_tests::{
    node::{PATIENCE, TestNamespace, images},
    workloads::{with_image, workload},
    *,
};

use crate::BUILDING;

#[tokio::test]
async fn a_valkey_replica_finds_its_primary_by_name() {
    let _no_build = BUILDING.read().await;
    images::valkey("local.test/valkey:1").unwrap();
    let namespace = TestNamespace::new().await;
    let headless = json!({"clusterIP": "None", "selector": {"app": "w"}});
    let service = json!({"metadata": {"name": "members"}, "spec": headless});
    namespace.at("/api/v1/namespaces/NS/services").create(service).await.unwrap();
    let mut set = workload("StatefulSet", with_image("local.test/valkey:1"));
    set["spec"]["replicas"] = 2.into();
    set["spec"]["template"]["spec"]["containers"][0]["args"] =
        json!(["--protected-mode", "no", "--dir", "/tmp", "--repl-diskless-sync-delay", "0"]);
    namespace.at("/apis/apps/v1/namespaces/NS/statefulsets").create(set).await.unwrap();

    let until_reply = async |pod: &str, command: &str, reply: &str| {
        let mut arguments = vec!["exec", pod, "--", "valkey-cli"];
        arguments.extend(command.split(' '));
        let replies =
            async || namespace.try_kubectl(&arguments).await.ok().filter(|it| it.trim() == reply);
        until_within(PATIENCE, command, replies).await.unwrap();
    };
    until_reply("w-0", "set greeting hello", "OK").await;
    until_reply("w-1", "replicaof w-0.members 6379", "OK").await;
    until_reply("w-1", "get greeting", "hello").await;
}
