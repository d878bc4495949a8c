//! `outside`, and what `explore` says about a scenario that it cannot judge.

use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::Full;
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use operator_tests::*;

use super::planted::{Planted, TURNS, map, report, thing};

/// A cloud that gives each new volume an id. The same idempotency key gets the same id.
async fn start_cloud() -> String {
    static VOLUMES: AtomicUsize = AtomicUsize::new(0);
    let answer = async |call: Request<Incoming>| {
        let id = match call.headers().get("idempotency-key") {
            Some(key) => key.to_str().unwrap().to_owned(),
            None => format!("vol-{}", VOLUMES.fetch_add(1, Ordering::Relaxed)),
        };
        Ok::<_, String>(Response::new(Full::new(Bytes::from(json!({"id": id}).to_string()))))
    };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(
                http1::Builder::new().serve_connection(TokioIo::new(stream), service_fn(answer)),
            );
        }
    });
    url
}

mod made_twice {
    use super::*;
    thing!("Volume" as Volume { cloud: String });

    #[on::reconcile(backoff = "10ms")]
    async fn provide(thing: &Thing, planted: State<Planted>) -> Result<Status> {
        if let Some(status @ Status { note: Some(_) }) = &thing.status {
            return Ok(status.clone());
        }
        let mut call = Request::post("/volumes");
        if !planted.0 {
            call = call.header("idempotency-key", format!("vol-{}", &thing.uid().unwrap()[..8]));
        }
        let cloud = Client::try_from(kube::Config::new(thing.spec.cloud.parse()?))?;
        let volume: Value = cloud.request(call.body(Vec::new())?).await?;
        Ok(Status { note: volume["id"].as_str().map(Into::into) })
    }

    #[tokio::test]
    async fn with_its_id_in_the_status() {
        let url = start_cloud().await;
        let scenario = async |harness: &Harness| {
            Ok(harness.apply(&yaml(json!({"cloud": harness.outside(&url)?}))).await?)
        };
        assert_says!(
            report(async |is_planted| Harness::explore(operator(is_planted), &scenario).await)
                .await,
            "With a crash after create outside /volumes #1:",
            "it created 2 things outside, and a clean run 1"
        );
    }
}

mod slow {
    use super::*;
    thing!("Slow" as Slow { size: u32 });

    /// The second look finds the slow operation done.
    #[on::create]
    async fn provide(thing: &Thing, looks: State<AtomicUsize>) -> Result<Status> {
        let is_done = looks.fetch_add(1, Ordering::Relaxed) > 0;
        ensure!(
            is_done,
            Waiting::new("the volume is being made").after(Duration::from_millis(900))
        );
        Ok(Status { note: Some(thing.spec.size.to_string()) })
    }

    #[tokio::test]
    async fn the_report_names_the_handler_that_still_waits() {
        let _turn = TURNS.acquire().await;
        let starts = AtomicUsize::new(0);
        // The first operator is built only to be asked its name, and the second runs first.
        let operator = move || {
            operator(false)()
                .state(AtomicUsize::new(starts.fetch_add(1, Ordering::Relaxed).saturating_sub(1)))
        };
        let scenario =
            async |harness: &Harness| Ok(harness.apply(&yaml(json!({"size": 1}))).await?);
        assert_says!(
            Harness::explore(operator, scenario).await.unwrap_err(),
            "provide/create has not finished for a: the volume is being made; have the scenario wait with `until`",
            "one more restart changes"
        );
    }
}

mod braked {
    use super::*;
    thing!("Brake" as Brake { size: u32 });

    #[on::reconcile]
    async fn keep(thing: &Thing, maps: Children<ConfigMap>) -> Result<()> {
        maps.apply(map("a", thing.spec.size)?).await.map(drop)
    }

    #[tokio::test]
    async fn the_report_names_the_brake() {
        let _turn = TURNS.acquire().await;
        let scenario = async |harness: &Harness| {
            harness.apply(&yaml(json!({"size": 1}))).await?;
            for _ in 0..20 {
                harness.settle().await?;
                harness
                    .objects::<ConfigMap>()
                    .patch("a", json!({"data": {"key": "other"}}))
                    .await?;
            }
            Ok(())
        };
        let report = Harness::explore(operator(false), scenario).await.unwrap_err();
        assert_says!(
            report,
            "the SDK's brake was slowing a loop of writes",
            "one more restart changes"
        );
    }
}

mod rotating {
    use super::*;
    thing!("Rotor" as Rotor { size: u32 });

    #[on::create]
    async fn make(_thing: &Thing, secrets: Children<Secret>) -> Result<()> {
        for name in ["token", "password"] {
            let value = format!("{:x}", fastrand::u128(..));
            let secret = json!({"metadata": {"name": name}, "stringData": {"value": value}});
            secrets.apply(serde_json::from_value(secret)?).await?;
        }
        Ok(())
    }

    #[tokio::test]
    async fn ignore_can_name_one_object_and_a_mistyped_path_is_reported() {
        let _turn = TURNS.acquire().await;
        let scenario =
            async |harness: &Harness| Ok(harness.apply(&yaml(json!({"size": 1}))).await?);
        let builder = Harness::builder().ignore("secrets token: data.value").ignore("data.valeu");
        let report = builder.explore(operator(false), scenario).await.unwrap_err().to_string();
        assert_says!(
            report,
            "secrets password: data.value was made again",
            "is it mistyped?\n  data.valeu"
        );
        assert!(!report.contains("secrets token: "), "{report}");
    }
}

mod restarting {
    use super::*;
    thing!("Restart" as Restart { size: u32 });

    #[on::create]
    #[on::update]
    async fn size(thing: &Thing, maps: Children<ConfigMap>) -> Result<()> {
        maps.apply(map("a", thing.spec.size)?).await.map(drop)
    }

    #[tokio::test]
    async fn a_scenario_can_stop_and_restart_the_operator() {
        let _turn = TURNS.acquire().await;
        let scenario = async |harness: &Harness| {
            harness.apply(&yaml(json!({"size": 1}))).await?;
            harness.settle().await?;
            harness.stop().await?;
            harness.apply(&yaml(json!({"size": 2}))).await?;
            assert_eq!(harness.get::<ConfigMap>("a").await?.data.unwrap()["key"], "1");
            Ok(harness.restart().await?)
        };
        Harness::explore(operator(false), scenario).await.unwrap();
    }
}
