//! Children and a record that the release c282dcd wrote, under today's operator.

use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{ConfigMap, Secret},
};
use operator_tests::*;
use serde_json::from_value;

const FIXTURE: &str = include_str!("../fixtures/children-c282dcd.json");
const COLLECTIONS: [&str; 3] = [
    "/apis/apps/v1/namespaces/NS/deployments",
    "/api/v1/namespaces/NS/secrets",
    "/api/v1/namespaces/NS/configmaps",
];

#[on::create]
async fn provision(_widget: &Widget, journal: Journal) {
    journal.note("provisioned");
}

/// The handler that made the fixture. The Widget's `mode` is another namespace.
#[on::reconcile]
async fn keep(
    widget: &Widget,
    deployments: Children<Deployment>,
    secrets: Children<Secret>,
    maps: Children<ConfigMap>,
    journal: Journal,
) -> Result<()> {
    journal.note(format!(
        "listed {} {} {}",
        deployments.list().len(),
        secrets.list().len(),
        maps.list().len()
    ));
    let container = json!({"name": "main", "image": format!("app:{}", widget.spec.size)});
    let template = json!({
        "metadata": {"labels": {"a": "b"}, "annotations": widget.annotations()},
        "spec": {"containers": [container]},
    });
    let spec = json!({"selector": {"matchLabels": {"a": "b"}}, "template": template});
    deployments.sync([from_value(json!({"metadata": {"name": "c"}, "spec": spec}))?]).await?;
    secrets
        .sync([from_value(json!({"metadata": {"name": "c"}, "stringData": {"key": "value"}}))?])
        .await?;
    maps.sync([from_value(json!({"metadata": {"name": "c", "namespace": widget.spec.mode}}))?])
        .await?;
    journal.note(format!("kept {}", widget.spec.size));
    Ok(())
}

#[tokio::test]
async fn none_is_replaced_and_a_pod_template_keeps_its_bookkeeping_until_it_changes() {
    let (away, harness) = (harness!(), harness!());
    let text = FIXTURE.replace("HOME", harness.namespace()).replace("AWAY", away.namespace());
    // The server assigns the parent's UID, so it takes the place of the fixture's.
    let widget = harness.create("w", json!({})).await;
    let fixture: Vec<Value> =
        serde_json::from_str(&text.replace("PARENT", widget["metadata"]["uid"].as_str().unwrap()))
            .unwrap();
    harness.widgets().patch("w", fixture[0].clone()).await.unwrap();
    let collections =
        [harness.at(COLLECTIONS[0]), harness.at(COLLECTIONS[1]), away.at(COLLECTIONS[2])];
    let mut before = Vec::new();
    for (objects, child) in collections.iter().zip(&fixture[1..]) {
        objects.create(child.clone()).await.unwrap();
        let managers = json!({"metadata": {"managedFields": child["metadata"]["managedFields"]}});
        before.push(objects.patch("c", managers).await.unwrap());
    }
    assert!(before[0]["spec"]["template"]["metadata"]["annotations"][RECORD].is_string());

    let _running = harness.run(harness.operator().namespace(away.namespace())).await;
    harness.journal().until("kept 0").await;
    assert_eq!(harness.journal().lines()[..2], ["listed 1 1 1", "kept 0"]);
    harness.set_labels("w", json!({"edited": ""})).await;
    harness.journal().until_count("kept 0", 2).await;
    for (objects, before) in collections.iter().zip(&before) {
        let after = objects.get("c").await.unwrap().unwrap();
        let essence =
            |child: &Value| json!([child["metadata"]["uid"], child["spec"], child["data"]]);
        assert_eq!(essence(&after), essence(before));
    }
    assert_eq!(
        record(&harness.widgets().get("w").await.unwrap().unwrap())["childNamespaces"],
        json!([away.namespace()])
    );

    harness.set_spec("w", json!({"size": 1})).await;
    harness.journal().until("kept 1").await;
    let template = collections[0].get("c").await.unwrap().unwrap()["spec"]["template"].take();
    assert_eq!(template["metadata"]["annotations"], json!({"note": "a user's"}));
    assert_eq!((harness.journal().count("provisioned"), harness.complaints()), (0, vec![]));
}

/// Digests are salted with the parent's UID, which only the server can assign. So a test on a
/// server cannot show that an upgrade finds a child right, and this one does.
#[test]
fn a_child_that_586da0e_wrote_is_right_as_it_is() {
    use operator_core::{
        children::{Action, Desired, LiveChild, Parent, Situation, decide},
        json::digest::DigestKey,
        name::OperatorName,
        resource::ResourceId,
    };

    let released = include_str!("../fixtures/children-586da0e.json");
    let released: Vec<Value> = serde_json::from_str(released).unwrap();
    let operator = OperatorName::new("db.example.com").unwrap();
    let parent = Parent {
        object: &released[0].clone().into(),
        resource: "databases.example.com",
        key: "home/orders",
        record: &Default::default(),
        operator: &operator,
    };
    let labels = json!({"db.example.com/name": "orders"});
    let ports = json!([{"name": "postgres", "port": 5432}, {"name": "metrics", "port": 9187}]);
    let service = json!({
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"name": "orders", "namespace": "home", "labels": labels},
        "spec": {"selector": labels, "ports": ports},
    });
    let resource = ResourceId::new("", "v1", "services");
    let json = Desired::serialize(&service).unwrap();
    let desired = Desired::parse(&json, &resource).unwrap();
    let key = DigestKey::default();
    let mut mark = parent.mark("serve", "home/orders".into());
    mark.applied = desired.digest(key.salted(parent.object.uid()));
    let managed_fields = released[2]["metadata"]["managedFields"].to_string();
    let live = LiveChild::fresh(released[2].clone().into(), Some(&managed_fields), &operator);
    let situation = Situation {
        desired: &desired,
        mark: &mark,
        policy: Default::default(),
        parent,
        key: &key,
        resource: &resource,
        is_custom_resource: false,
        has_managed_fields: true,
        live: Some(&live),
        refusal: None,
    };
    assert_eq!(decide(&situation), Action::Nothing);
}
