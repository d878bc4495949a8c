//! `/metrics`, the alert rules, and traces.

use std::collections::BTreeSet;

use operator_tests::*;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::fixture_in;

const WIDGETS: &str = "resource=\"widgets.test.example.com\"";

fn names_in(text: &str) -> BTreeSet<&str> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_')
        .filter(|word| word.starts_with("operator_") || word.starts_with("process_"))
        .collect()
}

#[tokio::test]
async fn metrics_count_what_happens_name_no_object_and_are_those_of_the_manual_and_the_alerts() {
    let harness = harness!();
    for name in ["fine", "parks", "fails"] {
        harness.create(&format!("the-{name}"), json!({"spec": {"mode": name}})).await;
    }
    harness.create("the-garbled", json!({"spec": {"size": "large"}})).await;
    let program = Program::start(&mut fixture_in(&harness, "stubborn,asking")).await;
    let mut metrics = String::new();
    for series in [
        format!("operator_failing_objects{{{WIDGETS}}} 1"),
        format!("operator_parked_objects{{{WIDGETS}}} 1"),
        format!("operator_held_objects{{{WIDGETS}}} 1"),
        format!(
            "operator_handler_runs_total{{{WIDGETS},handler=\"provision/create\",outcome=\"\
             permanent\"}} 1"
        ),
        format!(
            "operator_handler_runs_total{{{WIDGETS},handler=\"resize/update/spec.size\",outcome=\"\
             error\"}} 0"
        ),
        format!(
            "operator_handler_duration_seconds_count{{{WIDGETS},handler=\"provision/create\"}} 3"
        ),
        format!(
            "operator_watch_up{{watch=\"widgets.test.example.com in {}\"}} 1",
            harness.namespace()
        ),
        "operator_api_requests_total{verb=\"patch\",class=\"ok\"}".into(),
        "operator_logins_total{outcome=\"success\"}".into(),
        "operator_client_requests_total{method=\"GET\",code=\"404\"} 1".into(),
    ] {
        metrics = program.until_health("/metrics", 200, &series).await;
    }
    assert!(!metrics.contains("the-"));
    let families = metrics
        .lines()
        .filter_map(|line| line.strip_prefix("# TYPE "))
        .map(|line| line.replace(" counter", "_total"));
    let mut served: BTreeSet<_> =
        families.map(|line| line.split(' ').next().unwrap().to_owned()).collect();
    // Only an operator with children has this family. children/teardown.rs checks its series.
    assert!(served.insert("operator_children_total".into()));
    // And only one with `Members` has this. The test of `database` checks its series.
    assert!(served.insert("operator_members_total".into()));
    // And only one whose children are workloads has these. workloads/pacing/commands.rs checks them.
    let paced = ["operator_restart_turns", "operator_restarts_pending", "operator_rollout_halted"];
    for family in paced {
        assert!(served.insert(family.into()));
    }
    let table: String = include_str!("../../docs/monitoring.md")
        .lines()
        .filter(|line| line.starts_with("| `operator_") || line.starts_with("| `process_"))
        .collect();
    assert_eq!(names_in(&table), served.iter().map(String::as_str).collect());
    assert!(
        names_in(include_str!("../../operator-runtime/src/commands/manifests/alerts.yaml"))
            .iter()
            .all(|name| served.contains(*name))
    );

    let dashboard: Value = serde_json::from_str(include_str!("../../docs/dashboard.json")).unwrap();
    let panels = dashboard["panels"].as_array().unwrap();
    for query in panels.iter().flat_map(|panel| panel["targets"].as_array().unwrap()) {
        let names = names_in(query["expr"].as_str().unwrap());
        let has_series = |name: &&str| {
            paced.contains(name)
                || metrics.lines().any(|line| line.split(['{', ' ']).next() == Some(name))
        };
        assert!(!names.is_empty() && names.iter().all(has_series), "{query}");
    }
}

mod own {
    use std::sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    };

    use operator_runtime::prometheus_client::{
        collector::Collector,
        encoding::{DescriptorEncoder, EncodeMetric},
        metrics::{counter::Counter, family::Family, gauge::ConstGauge},
        registry::{Registry, Unit},
    };

    use super::*;

    #[on::create]
    async fn count(_widget: &Widget, made: State<Counter>) {
        made.inc();
    }

    fn size(widget: &Widget) -> Option<f64> {
        match &*widget.spec.mode {
            "panics" => panic!("no size"),
            "none" => None,
            _ => Some(widget.spec.size.into()),
        }
    }

    #[tokio::test]
    async fn a_counter_is_served_and_a_gauge_follows_its_objects() {
        let harness = harness!();
        let (made, mut registry) = (Counter::<u64>::default(), Registry::default());
        registry.register("made", "Ours", made.clone());
        let operator = || harness.operator().state(made.clone());
        let _running =
            harness.run(operator().metrics(registry).gauge("widget_size", "Its size", size)).await;
        for mode in ["panics", "none", "plain"] {
            harness.create(mode, json!({"spec": {"mode": mode, "size": 3}})).await;
        }
        let series = |size| {
            format!("widget_size{{namespace=\"{}\",name=\"plain\"}} {size}", harness.namespace())
        };
        // A scrape is no snapshot: it may read the objects before the last is made, and the counter
        // after.
        harness.until_health("/metrics", 200, "made_total 3").await;
        let metrics = harness.until_health("/metrics", 200, &series(3)).await;
        for once in [
            "# TYPE process_cpu_seconds ",
            "# TYPE operator_shards ",
            "widget_size{",
            "# EOF",
            &series(3),
        ] {
            assert_eq!(metrics.matches(once).count(), 1, "{once}");
        }
        harness.set_spec("plain", json!({"size": 4})).await;
        harness.until_health("/metrics", 200, &series(4)).await;
        harness.widgets().delete("plain").await.unwrap();
        let is_gone = async || {
            (!harness.until_health("/metrics", 200, "").await.contains("widget_size{"))
                .then_some(())
        };
        until("the series to go", is_gone).await.unwrap();

        assert_says!(
            harness.refusal(operator().gauge("a b", "", size)).await,
            "not a metric's name"
        );
        assert_says!(
            harness.refusal(operator().gauge("a", "", size).gauge("a", "", size)).await,
            "twice"
        );
        let of_pods = |_: &k8s_openapi::api::core::v1::Pod| None;
        assert_says!(
            harness.refusal(operator().gauge("a", "", of_pods)).await,
            "pods v1, which no handler is for"
        );
    }

    /// Serves a gauge named `operator_leader` while the flag is set.
    #[derive(Debug)]
    struct Leader(Arc<AtomicBool>);

    impl Collector for Leader {
        fn encode(&self, mut encoder: DescriptorEncoder) -> std::fmt::Result {
            if !self.0.load(Ordering::SeqCst) {
                return Ok(());
            }
            let gauge = ConstGauge::new(7_i64);
            let kind = gauge.metric_type();
            gauge.encode(encoder.encode_descriptor("operator_leader", "Mine", None, kind)?)
        }
    }

    #[tokio::test]
    async fn a_metric_with_a_built_in_name_stops_the_start() {
        let harness = harness!();
        let operator = || harness.operator().state(Counter::<u64>::default());
        let no_series = Family::<Vec<(String, String)>, Counter>::default;
        let mut prefixed = Registry::with_prefix("operator");
        prefixed.register("shards", "", no_series());
        let mut with_unit = Registry::default();
        with_unit.register_with_unit("process_cpu", "", Unit::Seconds, no_series());
        let mut collected = Registry::default();
        collected.register_collector(Box::new(Leader(Arc::new(true.into()))));
        for (registry, name) in [
            (prefixed, "operator_shards"),
            (with_unit, "process_cpu_seconds"),
            (collected, "operator_leader"),
        ] {
            assert_says!(
                harness.refusal(operator().metrics(registry)).await,
                format!("your metric {name} clashes with the built-in metric {name}; rename")
            );
        }
        for (family, suffix) in [
            ("operator_wakes", "_total"),
            ("operator_handler_duration_seconds", "_bucket"),
            ("operator_handler_duration_seconds", "_sum"),
            ("operator_handler_duration_seconds", "_count"),
        ] {
            assert_says!(
                harness.refusal(operator().gauge(format!("{family}{suffix}"), "", size)).await,
                format!("{family}{suffix} clashes with the built-in metric {family};")
            );
        }
    }

    #[tokio::test]
    async fn a_collector_that_takes_a_built_in_name_later_does_not_replace_it() {
        let harness = harness!();
        let is_served = Arc::new(AtomicBool::new(false));
        let mut registry = Registry::default();
        registry.register_collector(Box::new(Leader(is_served.clone())));
        let operator = harness.operator().state(Counter::<u64>::default()).metrics(registry);
        let _running = harness.run(operator).await;
        is_served.store(true, Ordering::SeqCst);
        let metrics = harness.until_health("/metrics", 200, "operator_leader 1").await;
        assert_eq!(metrics.matches("# TYPE operator_leader ").count(), 1);
    }
}

#[tokio::test]
async fn the_queue_shows_its_depth_and_its_oldest_wait() {
    let harness = harness!();
    for name in ["a", "b", "c"] {
        harness.create(name, json!({"spec": {"mode": "hang"}})).await;
    }
    let program = Program::start(fixture_in(&harness, "plain").arg("--concurrency=1")).await;
    program.until_health("/metrics", 200, &format!("operator_queue_depth{{{WIDGETS}}} 2")).await;
    let waited = async || {
        let metrics = program.until_health("/metrics", 200, "").await;
        let line =
            metrics.lines().find(|line| line.starts_with("operator_queue_oldest_wait_seconds{"))?;
        line.rsplit(' ').next()?.parse::<f64>().ok().filter(|seconds| *seconds > 1.0)
    };
    until("the wait to grow", waited).await.unwrap();
}

#[tokio::test]
async fn each_handler_call_reaches_a_collector_as_a_span() {
    let harness = harness!();
    let collector = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (identity, authority) = (
        rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap(),
        tempfile::NamedTempFile::new().unwrap(),
    );
    std::fs::write(&authority, identity.cert.pem()).unwrap();
    let mut command = fixture_in(&harness, "plain");
    command
        .env("OTEL_EXPORTER_OTLP_ENDPOINT", format!("https://{}", collector.local_addr().unwrap()));
    command.env("OTEL_EXPORTER_OTLP_CERTIFICATE", authority.path());
    let mut program = Program::start(&mut command).await;
    let handle = async {
        harness.create("traced", json!({})).await;
        harness.until_recorded("traced", "copy/create").await;
        program.terminate();
    };
    let receive = async {
        let tls = acceptor(&identity.cert, &identity.signing_key);
        let (mut stream, mut request) =
            (tls.accept(collector.accept().await.unwrap().0).await.unwrap(), Vec::new());
        while !String::from_utf8_lossy(&request).contains("handling size 0") {
            assert!(stream.read_buf(&mut request).await.unwrap() > 0);
        }
        stream.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n").await.unwrap();
        String::from_utf8_lossy(&request).into_owned()
    };
    // A batch can leave before the shutdown, and would not wait for the collector.
    let ((), received) =
        tokio::join!(handle, tokio::time::timeout(Duration::from_secs(60), receive));
    assert_says!(received.unwrap(), "POST /v1/traces", "copy/create", "traced");
    assert!(program.exited().await.unwrap().success());

    let half = "OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE";
    let program = Program::start(command.env(half, authority.path())).await;
    assert_says!(program.complaints().concat(), "no traces are sent", "CLIENT_KEY");
    command.env_remove(half);

    let program =
        Program::start(command.env("OTEL_EXPORTER_OTLP_ENDPOINT", "localhost:4318")).await;
    assert_says!(program.complaints()[0], "no traces are sent", "must begin with http://");
    assert_eq!(
        Program::start(command.env("OTEL_SDK_DISABLED", "TRUE")).await.complaints(),
        [""; 0]
    );
}

#[tokio::test]
async fn a_slow_collector_gets_the_time_that_the_variable_gives_it() {
    let harness = harness!();
    let collector = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let mut command = fixture_in(&harness, "plain");
    command
        .env("OTEL_EXPORTER_OTLP_ENDPOINT", format!("http://{}", collector.local_addr().unwrap()))
        .env("OTEL_EXPORTER_OTLP_TIMEOUT", "120000");
    let mut program = Program::start(&mut command).await;
    harness.create("traced", json!({})).await;
    harness.until_recorded("traced", "copy/create").await;
    program.terminate();

    let accepted = tokio::time::timeout(Duration::from_secs(60), collector.accept()).await;
    let (mut stream, _) = accepted.unwrap().unwrap();
    // Without the variable, the operator would close the connection after three seconds.
    let mut request = Vec::new();
    let closed = tokio::time::timeout(Duration::from_secs(4), stream.read_to_end(&mut request));
    assert!(closed.await.is_err(), "the operator has given up on the collector");

    let program = Program::start(command.env("OTEL_EXPORTER_OTLP_TIMEOUT", "5s")).await;
    assert_says!(program.complaints()[0], "OTEL_EXPORTER_OTLP_TIMEOUT", "milliseconds");
}
