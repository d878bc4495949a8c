//! A handler with `Members`, called as a plain function.

use k8s_openapi::api::apps::v1::StatefulSet;
use operator_tests::{
    workloads::{claim_template, with_image, workload},
    *,
};

fn set(image: &str, replicas: u8) -> StatefulSet {
    let mut spec = with_image(image);
    spec["replicas"] = replicas.into();
    serde_json::from_value(workload("StatefulSet", spec)).unwrap()
}

async fn serve(members: Members, desired: StatefulSet) -> Result<()> {
    members.apply(desired).await?.roll().await
}

#[tokio::test]
async fn each_call_stops_one_member() {
    serve(Members::default(), set("app:1", 3)).await.unwrap();

    let members = Members::running(set("app:1", 3));
    for waits_for in ["w-2 is being removed", "w-1 is restarting", "w-0 is restarting"] {
        let error = serve(members.clone(), set("app:2", 2)).await.unwrap_err();
        assert_says!(error.downcast::<Waiting>().unwrap(), waits_for);
    }
    serve(members.clone(), set("app:2", 2)).await.unwrap();
    assert_eq!(members.stopped(), ["w-2", "w-1", "w-0"]);
    assert_eq!(members.pods("w").await.unwrap().len(), 2);
}

#[tokio::test]
async fn with_no_turn_the_set_keeps_its_template_and_still_scales() {
    let members = Members::running(set("app:1", 2)).with_no_turn();
    serve(members.clone(), set("app:2", 3)).await.unwrap();
    assert_eq!(members.stopped(), [""; 0]);
    assert_says!(json!(members.pods("w").await.unwrap()[2]), "app:1");
}

#[tokio::test]
async fn an_unready_pod_holds_the_roll() {
    let members = Members::running(set("app:1", 2)).with_pod("w-0", |pod| pod.status = None);
    assert_says!(serve(members.clone(), set("app:2", 2)).await.unwrap_err(), "w-0 is not ready");
    assert_eq!(members.stopped(), [""; 0]);
}

#[tokio::test]
async fn a_set_stops_one_member_however_many_it_has_offered() {
    let members = Members::running(set("app:1", 2));
    let applied = members.apply(set("app:2", 2)).await.unwrap();
    let first = applied.next_to_stop(|_| false).await.unwrap().unwrap();
    let second = applied.next_to_stop(|pod| pod.name_any() == "w-1").await.unwrap().unwrap();
    first.stop().await.unwrap();
    assert!(second.stop().await.unwrap_err().is::<Waiting>());
    assert_eq!(members.stopped(), ["w-1"]);
}

#[tokio::test]
async fn a_volume_grows_and_does_not_shrink() {
    let sized = |size: &str| {
        let mut claim = claim_template(json!({}));
        claim["spec"]["resources"]["requests"]["storage"] = size.into();
        let spec = json!({"volumeClaimTemplates": [claim]});
        serde_json::from_value::<StatefulSet>(workload("StatefulSet", spec)).unwrap()
    };
    let members = Members::running(sized("1Gi"));
    serve(members.clone(), sized("2Gi")).await.unwrap();
    assert_says!(serve(members, sized("1Gi")).await.unwrap_err(), "cannot go from 2Gi to 1Gi");
}
