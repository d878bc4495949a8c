//! The client that a `Harness` gives its operator, and the operators that run beside it.

use k8s_openapi::api::core::v1::ConfigMap;
use operator_tests::*;

const MAP: &str = "{apiVersion: v1, kind: ConfigMap, metadata: {name: a}}";

#[on::login]
async fn production() -> Result<Credentials> {
    bail!("a test must not ask for these credentials")
}

#[on::create(retries = 0)]
async fn read(map: &ConfigMap, client: Client) -> Result<()> {
    let maps = Api::<ConfigMap>::namespaced(client, &map.namespace().unwrap());
    maps.get_opt("absent").await?;
    Ok(())
}

fn operator() -> Operator {
    Operator::new("client.example.com").module(module_path!())
}

#[tokio::test]
async fn a_request_is_replayed_after_a_401_and_on_login_is_not_called() {
    let harness = Harness::start(operator).await.unwrap();
    let expired = Fault::reply(401, "Unauthorized").on(|request| request.uri.contains("/absent"));
    let _expired = harness.inject_checked(expired.times(1));
    harness.apply(MAP).await.unwrap();
    harness.settle().await.unwrap();

    let [call] = harness.calls().try_into().unwrap();
    assert_eq!((&*call.handler, call.error), ("read/create", None));
}

#[tokio::test]
async fn settle_waits_for_a_spawned_operator_and_fails_once_it_has_stopped() {
    let harness = Harness::builder().given(MAP).prepare(operator).await.unwrap();
    assert_says!(harness.settle().await.unwrap_err(), "not running");

    let running = harness.spawn(harness.build_operator().namespace(harness.namespace())).unwrap();
    harness.settle().await.unwrap();
    assert_eq!(harness.calls_of("read").len(), 1);

    running.stop().await.unwrap();
    assert_says!(harness.settle().await.unwrap_err(), "not running");
}

#[tokio::test]
async fn waiting_for_an_operator_that_cannot_start_gives_its_error() {
    let harness = Harness::builder().prepare(operator).await.unwrap();
    let running = harness.spawn(harness.build_operator().concurrency(0)).unwrap();
    assert_says!(running.ready().await.err().unwrap(), "the concurrency is 0");
}
