//! kstatus is on by default for an own kind that has a handler with the condition `Ready`.

use operator_tests::*;

use crate::commands::generated_files::helm;

mod under_helm {
    use super::*;

    #[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
    #[kube(group = "readiness.example.com", version = "v1", kind = "Valve", namespaced)]
    struct ValveSpec {
        bore: u32,
    }

    #[on::create(condition = "Ready")]
    async fn fit(_valve: &Valve, journal: Journal) -> Result<()> {
        journal.note("began");
        journal.until_set("fail").await;
        bail!(Permanent::new("it does not fit"))
    }

    #[tokio::test]
    async fn helm_waits_for_a_slow_handler_and_fails_with_it() {
        let harness = harness!();
        let _running = harness.run(harness.operator().crd::<Valve>().install_crds()).await;
        let folder = tempfile::tempdir().unwrap();
        let chart = folder.path().join("chart");
        std::fs::create_dir_all(chart.join("templates")).unwrap();
        let description = "apiVersion: v2\nname: valve\nversion: 1.0.0\n";
        std::fs::write(chart.join("Chart.yaml"), description).unwrap();
        let valve = json!(Valve::new("v", ValveSpec { bore: 1 }));
        std::fs::write(chart.join("templates/valve.yaml"), valve.to_string()).unwrap();

        let mut install = helm(HELMS[1], folder.path());
        install.env("KUBECONFIG", harness.plane().kubeconfig());
        install.args(["install", "valve"]).arg(&chart);
        install.args(["--wait", "--timeout=6s", "--namespace", harness.namespace()]);
        let mut install = Program::spawn(&mut install);
        harness.journal().until("began").await;
        harness.journal().set("fail");
        assert!(!install.exited().await.unwrap().success(), "{}", install.log());
        assert_says!(install.log(), "Valve", "not ready");

        let valves = harness.at("/apis/readiness.example.com/v1/namespaces/NS/valves");
        valves.until("v", |valve| condition(valve, "Stalled")["status"] == "True").await.unwrap();
    }
}

mod generated_crds {
    use std::collections::BTreeMap;

    use super::*;

    macro_rules! kind {
        ($spec:ident, $kind:literal, $version:literal, $status:literal) => {
            #[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
            #[kube(group = "readiness.example.com", version = $version, kind = $kind)]
            #[kube(status = $status)]
            pub struct $spec {}
        };
    }

    #[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
    #[serde(rename_all = "camelCase")]
    pub struct Counted {
        observed_generation: u32,
    }

    type Map = BTreeMap<String, String>;

    kind!(TapSpec, "Tap", "v1", "Counted");
    kind!(PipeSpec, "Pipe", "v1", "Counted");
    kind!(TankSpec, "Tank", "v1", "Map");

    mod v2 {
        use super::*;

        kind!(TapSpec, "Tap", "v2", "Counted");
    }

    #[on::reconcile(condition = "Ready")]
    async fn open(_tap: &v2::Tap) {}

    #[on::reconcile(condition = "Laid")]
    async fn lay(_pipe: &Pipe) {}

    #[on::reconcile(condition = "Ready")]
    async fn fill(_tank: &Tank) {}

    /// The default of `status` in each version of the operator's one CRD.
    fn status_defaults(operator: Operator) -> Vec<Value> {
        let crds = operator_runtime::__private::Observer::crds(&operator).unwrap();
        let versions = crds[0]["spec"]["versions"].as_array().unwrap().iter();
        let schemas = versions.map(|version| &version["schema"]["openAPIV3Schema"]);
        schemas.map(|schema| schema["properties"]["status"]["default"].clone()).collect()
    }

    fn operator() -> Operator {
        Operator::new(OPERATOR).module(module_path!())
    }

    #[test]
    fn every_version_gets_the_default_that_fits_its_own_field() {
        let default = json!({"observedGeneration": 0});
        let defaults = status_defaults(operator().crd::<Tap>().crd::<v2::Tap>());
        assert_eq!(defaults, [default.clone(), default]);
    }

    #[test]
    fn a_kind_with_another_condition_or_with_no_room_in_its_status_stays_as_it_is() {
        assert_eq!(status_defaults(operator().crd::<Pipe>()), [Value::Null]);
        assert_eq!(status_defaults(operator().crd::<Tank>()), [Value::Null]);
    }
}
