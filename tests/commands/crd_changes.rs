//! What protects stored objects when a release changes its CRD, or is uninstalled.

use std::{fs, process::Command};

use operator_tests::*;

use crate::{commands::generated_files::succeed, fixture, outcome, webhooks::versions::CRDS};

const BINARY: &str = env!("CARGO_BIN_EXE_fixture");
const BEAMS_CRD: &str = "beams.beams.example.com";

/// `release` as the harness's user, for all namespaces.
fn command(harness: &Harness, release: BeamRelease) -> Command {
    let mut command = release.command(BINARY);
    command.env("KUBECONFIG", harness.user().kubeconfig());
    command
}

fn beams(harness: &Harness, version: &str) -> Objects {
    harness.at(&format!("/apis/beams.example.com/{version}/namespaces/NS/beams"))
}

fn beam(spec: Value) -> Value {
    json!({
        "apiVersion": "beams.example.com/v1",
        "kind": "Beam",
        "metadata": {"name": "a"},
        "spec": spec,
    })
}

#[test]
fn a_crd_is_annotated_against_pruning() {
    let printed = succeed(BeamRelease::FIRST.command(BINARY).arg("crds"));
    let annotations = documents(printed.as_bytes())[0]["metadata"]["annotations"].take();
    assert_eq!(annotations["argocd.argoproj.io/sync-options"], "Prune=false,Delete=false");
    assert_eq!(annotations["kustomize.toolkit.fluxcd.io/prune"], "disabled");
}

#[test]
fn crds_refuses_a_change_that_would_cost_stored_data() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join(format!("{BEAMS_CRD}.yaml"));
    let crds = |release: BeamRelease, flags: &[&str]| {
        outcome(release.command(BINARY).args(["crds", "--dir"]).arg(folder.path()).args(flags))
    };
    assert_eq!(crds(BeamRelease::FIRST, &[]), (0, String::new()));
    assert_eq!(crds(BeamRelease::RENAMED, &[]), (0, String::new()));

    let committed = fs::read_to_string(&file).unwrap();
    for (release, named) in [
        (BeamRelease::FIRST, "v1: spec.size is dropped"),
        (BeamRelease::FIRST, "v1: spec.meters is newly required"),
        (BeamRelease::ONLY_V2, "v1 is dropped"),
    ] {
        for flags in [&[][..], &["--check"]] {
            let (code, said) = crds(release, flags);
            assert_says!(said, BEAMS_CRD, named, "--allow-breaking");
            assert_eq!(code, 3);
            assert_eq!(fs::read_to_string(&file).unwrap(), committed);
        }
    }

    let (code, said) = crds(BeamRelease::STORES_V2, &[]);
    assert_says!(said, "warning", "cannot be rolled back");
    assert_eq!(code, 0);
    let (code, said) = crds(BeamRelease::ONLY_V2, &[]);
    assert_says!(said, "warning", "v1 is dropped", "`migrate`");
    assert_eq!(code, 0);

    assert_eq!(crds(BeamRelease::FIRST, &["--allow-breaking"]).0, 0);
    assert_eq!(crds(BeamRelease::FIRST, &["--check"]).0, 0);

    let conflict = format!("{}<<<<<<< ours\n- [\n", fs::read_to_string(&file).unwrap());
    fs::write(&file, conflict).unwrap();
    assert_says!(crds(BeamRelease::FIRST, &[]).1, "cannot be compared", "--allow-breaking");
}

#[tokio::test]
async fn install_crds_drops_no_field_that_an_object_has() {
    let harness = harness!();
    // The operator watches another namespace than the object's, but a CRD is for all of them.
    let installing = |release| {
        let mut command = command(&harness, release);
        command.args(["--install-crds", "--webhooks=off", "--namespace=default"]);
        command
    };
    Program::start(&mut installing(BeamRelease::RENAMED)).await.stop().await;
    let beams = beams(&harness, "v1");
    beams.create(beam(json!({"size": 7}))).await.unwrap();

    let said = Program::failure(&mut installing(BeamRelease::FIRST)).await;
    assert_says!(said, "spec.size", format!("{}/a", harness.namespace()), "without --install-crds");
    let edited = beams.patch("a", json!({"spec": {"note": "edited"}})).await.unwrap();
    assert_eq!(edited["spec"]["size"], 7);

    beams.patch("a", json!({"spec": {"size": null, "meters": 7}})).await.unwrap();
    Program::start(&mut installing(BeamRelease::FIRST)).await.stop().await;
    let installed = harness.at(CRDS).get(BEAMS_CRD).await.unwrap().unwrap();
    assert!(!installed["spec"].to_string().contains("size"));
    harness.at(CRDS).delete(BEAMS_CRD).await.unwrap();
}

#[tokio::test]
async fn server_side_apply_drops_a_conversion_whoever_has_written_its_ca_bundle() {
    const CRD: &str = "rods.rods.example.com";
    const BOTH: &str = "rods::v2,rods::both";
    let harness = harness!();
    let file = tempfile::NamedTempFile::new().unwrap();
    let apply = async |modules: &str| {
        fs::write(&file, succeed(fixture(modules).arg("crds"))).unwrap();
        harness.kubectl(&["apply", "--server-side", "-f", file.path().to_str().unwrap()]);
        harness.at(CRDS).get(CRD).await.unwrap().unwrap()["spec"]["conversion"].take()
    };
    let release = || {
        let mut command = fixture(BOTH);
        command.env("KUBECONFIG", harness.user().kubeconfig());
        command
    };

    // The operator writes the bundle, and is rolled back with no `migrate`.
    apply(BOTH).await;
    let url = format!("https://{}", free_address());
    let mut program = Program::start(release().args(["--webhook-url", &url])).await;
    program.stop().await;
    let claimed = harness.at(CRDS).get(CRD).await.unwrap().unwrap()["spec"]["conversion"].take();
    let bundle = &claimed["webhook"]["clientConfig"]["caBundle"];
    assert!(bundle.is_string());
    assert_eq!(apply("rods::v2").await, json!({"strategy": "None"}));

    // With static webhooks, cert-manager writes the bundle.
    apply(BOTH).await;
    let injection = json!({"webhook": {"clientConfig": {"caBundle": bundle}}});
    let as_injector = format!("{CRD}?fieldManager=cainjector");
    harness.at(CRDS).patch(&as_injector, json!({"spec": {"conversion": injection}})).await.unwrap();
    succeed(release().arg("migrate"));
    assert_eq!(apply(BOTH).await["webhook"]["clientConfig"]["caBundle"], *bundle);
    assert_eq!(apply("rods::v2").await, json!({"strategy": "None"}));
    harness.at(CRDS).delete(CRD).await.unwrap();
}

#[tokio::test]
async fn uninstall_changes_nothing_until_a_crd_with_two_versions_is_migrated() {
    // `uninstall` deletes the webhooks of every operator with the tests' name.
    let harness = harness!(Arc::new(ControlPlane::start().await.unwrap()));
    let url = format!("https://{}", free_address());
    let start = async |release, namespace: &str| {
        let flags = ["--install-crds", "--webhook-url", &url, "--namespace", namespace];
        Program::start(command(&harness, release).args(flags)).await
    };
    let run =
        |arguments: &[&str]| outcome(command(&harness, BeamRelease::STORES_V2).args(arguments));
    let assert_refused = |arguments: &[&str]| {
        let (code, said) = run(arguments);
        assert_says!(said, BEAMS_CRD, "`migrate`");
        assert_eq!(code, 3, "{said}");
    };

    let mut first = start(BeamRelease::FIRST, harness.namespace()).await;
    beams(&harness, "v1").apply(beam(json!({"meters": 7}))).await.unwrap();
    beams(&harness, "v1").until("a", |beam| beam["status"].is_object()).await.unwrap();
    first.stop().await;

    // The object is still stored in v1, so the server cannot even read it in v2.
    start(BeamRelease::STORES_V2, "default").await.stop().await;
    assert_refused(&["uninstall"]);

    // It is now stored in v2, and its `managedFields` still name v1.
    let beams = beams(&harness, "v2");
    let mut second = start(BeamRelease::STORES_V2, harness.namespace()).await;
    beams.patch("a", json!({"spec": {"note": "edited"}})).await.unwrap();
    second.stop().await;
    let before = beams.get("a").await.unwrap().unwrap();
    assert_refused(&["uninstall"]);
    assert_refused(&["uninstall", "beam/a"]);
    assert_eq!(beams.get("a").await.unwrap().unwrap(), before);

    let mut second = start(BeamRelease::STORES_V2, harness.namespace()).await;
    succeed(command(&harness, BeamRelease::STORES_V2).arg("migrate"));
    second.stop().await;
    let (code, said) = run(&["uninstall"]);
    assert_eq!(code, 0, "{said}");
    let freed = beams.get("a").await.unwrap().unwrap();
    assert!(finalizers(&freed).is_empty());
    assert_says!(freed["metadata"]["managedFields"], "operator-testkit", "f:length");
}

#[tokio::test]
async fn an_edit_in_the_older_version_keeps_what_only_one_version_has() {
    let harness = harness!(Arc::new(ControlPlane::start().await.unwrap()));
    let url = format!("https://{}", free_address());
    let flags = ["--install-crds", "--webhook-url", &url];
    let _program = Program::start(command(&harness, BeamRelease::STORES_V2).args(flags)).await;
    let (v1, v2) = (beams(&harness, "v1"), beams(&harness, "v2"));
    until("a creation", async || v1.apply(beam(json!({"meters": 7}))).await.ok()).await.unwrap();
    v2.until("a", |beam| beam["status"].is_object()).await.unwrap();
    let coated = v2.patch("a/status", json!({"status": {"coating": "zinc"}})).await.unwrap();

    // The manifest still has the field's old name.
    let edited = v1.apply(beam(json!({"meters": 8}))).await.unwrap();
    assert_eq!(edited["spec"], json!({"meters": 8}));
    v1.patch("a", json!({"metadata": {"labels": {"a": "b"}}})).await.unwrap();
    let stored = v2.get("a").await.unwrap().unwrap();
    assert_eq!(stored["spec"], json!({"length": 8}));
    assert_eq!(stored["status"], coated["status"]);

    assert_eq!(v1.apply(beam(json!({"size": 9}))).await.unwrap()["spec"], json!({"size": 9}));
    assert_says!(v1.apply(beam(json!({"meters": 10}))).await.unwrap_err(), "must not validate");
    let stored = v2.get("a").await.unwrap().unwrap();
    assert_eq!((&stored["spec"], &stored["status"]), (&json!({"length": 9}), &coated["status"]));
}

#[tokio::test]
async fn a_field_that_only_v2_has_survives_the_way_back_to_storing_v1() {
    let harness = harness!(Arc::new(ControlPlane::start().await.unwrap()));
    let url = format!("https://{}", free_address());
    let flags = ["--install-crds", "--webhook-url", &url];
    let (v1, v2) = (beams(&harness, "v1"), beams(&harness, "v2"));
    let mut painted = beam(json!({"length": 3, "color": "red"}));
    painted["apiVersion"] = "beams.example.com/v2".into();
    let spec = async || v2.get("a").await.unwrap().unwrap()["spec"].take();

    let mut newer = Program::start(command(&harness, BeamRelease::STORES_V2).args(flags)).await;
    until("a creation", async || v2.apply(painted.clone()).await.ok()).await.unwrap();
    v2.until("a", |beam| beam["status"].is_object()).await.unwrap();
    newer.stop().await;

    let _older = Program::start(command(&harness, BeamRelease::SERVES_V2).args(flags)).await;
    succeed(command(&harness, BeamRelease::SERVES_V2).arg("migrate"));
    v1.patch("a", json!({"spec": {"note": "edited"}})).await.unwrap();
    assert_eq!(spec().await, json!({"length": 3, "color": "red", "note": "edited"}));

    let mut copy = v1.get("a").await.unwrap().unwrap();
    copy["metadata"] = json!({"name": "copy", "annotations": copy["metadata"]["annotations"]});
    v1.create(copy).await.unwrap();
    assert_eq!(v2.get("copy").await.unwrap().unwrap()["spec"]["color"], "red");

    painted["spec"] = json!({"length": 3, "color": "blue"});
    v2.patch("a", json!({"spec": {"color": "blue"}})).await.unwrap();
    v2.apply(painted.clone()).await.unwrap();
    assert_eq!(spec().await, json!({"length": 3, "color": "blue", "note": "edited"}));
    v2.patch("a", json!({"spec": {"color": null}})).await.unwrap();
    assert_eq!(spec().await, json!({"length": 3, "note": "edited"}));
}

#[tokio::test]
async fn plan_names_an_object_that_a_client_has_written_in_a_dropped_version() {
    let harness = harness!(Arc::new(ControlPlane::start().await.unwrap()));
    let url = format!("https://{}", free_address());
    let flags = ["--install-crds", "--webhook-url", &url];
    let _program = Program::start(command(&harness, BeamRelease::STORES_V2).args(flags)).await;
    let v1 = beams(&harness, "v1");
    until("a creation", async || v1.apply(beam(json!({"size": 7}))).await.ok()).await.unwrap();

    let plan = || outcome(command(&harness, BeamRelease::ONLY_V2).arg("plan")).1;
    let problem = "a client has written this object in v1";
    assert_says!(plan(), problem, "`migrate`");
    succeed(command(&harness, BeamRelease::STORES_V2).arg("migrate"));
    assert!(!plan().contains(problem));
}

#[tokio::test]
async fn plan_and_doctor_name_the_webhooks_that_a_release_has_dropped() {
    // The configuration has the name that the operators of all tests have.
    let harness = harness!(Arc::new(ControlPlane::start().await.unwrap()));
    let run = |name| {
        let flags = [name, "--own-namespace=ops", "--namespace", harness.namespace()];
        outcome(command(&harness, BeamRelease::FIRST).args(flags))
    };
    Program::start(command(&harness, BeamRelease::FIRST).arg("--install-crds")).await.stop().await;
    assert_eq!(run("plan").0, 0);

    let webhook = json!({
        "name": "measure.example.com",
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "clientConfig": {"service": {"namespace": "ops", "name": "operator"}},
    });
    let configuration = json!({"metadata": {"name": OPERATOR}, "webhooks": [webhook]});
    let configurations = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations";
    harness.at(configurations).create(configuration).await.unwrap();
    let (code, said) = run("plan");
    assert_says!(said, "DELETE validatingwebhookconfigurations");
    assert_eq!(code, 3);
    assert_says!(run("doctor").1, "validatingwebhookconfigurations", "no admission webhook");
}

mod names_that_miss_an_alias {
    use super::*;

    #[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
    #[kube(group = "aliases.example.com", version = "v1", kind = "Pool", namespaced)]
    #[kube(scale(spec_replicas_path = ".spec.size", status_replicas_path = ".status.size"))]
    #[kube(status = "PoolStatus")]
    pub struct PoolSpec {
        #[serde(alias = "workers")]
        size: u32,
    }

    #[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
    pub struct PoolStatus {
        size: u32,
    }

    #[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
    #[kube(group = "aliases.example.com", version = "v1", kind = "Vault", namespaced)]
    pub struct VaultSpec {
        login: Login,
    }

    #[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
    enum Login {
        #[serde(alias = "Key")]
        Token { text: String },
    }

    #[on::create(sensitive = "spec.login.Token")]
    async fn open(_vault: &Vault) {}

    #[tokio::test]
    async fn stop_the_start() {
        let harness = harness!();
        let refusal = async |operator: Operator| {
            let running = operator
                .install_crds()
                .run(harness.client().clone(), tokio::time::sleep(Duration::from_secs(30)));
            running.await.unwrap_err().to_string()
        };
        assert_says!(refusal(harness.operator().crd::<Pool>()).await, "spec.workers", "scaled");
        assert_says!(
            refusal(harness.operator().crd::<Vault>()).await,
            "spec.login.Key",
            "list both"
        );
    }
}

mod before_the_rename {
    use super::*;

    #[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
    #[kube(group = "aliases.example.com", version = "v1", kind = "Tank", namespaced)]
    #[kube(status = "TankStatus")]
    pub struct TankSpec {
        liters: u32,
        #[serde(default)]
        spare: u32,
        pipes: Vec<Pipe>,
    }

    #[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
    struct Pipe {
        bore: Option<u32>,
        metal: Metal,
    }

    #[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
    enum Metal {
        Iron,
    }

    #[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
    pub struct TankStatus {
        id: String,
    }
}

mod after_the_rename {
    use kube::CustomResourceExt;

    use super::*;

    #[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
    #[kube(group = "aliases.example.com", version = "v1", kind = "Tank", namespaced)]
    #[kube(status = "TankStatus")]
    pub struct TankSpec {
        #[serde(alias = "liters")]
        volume: u32,
        #[serde(default, alias = "spare")]
        reserve: u32,
        pipes: Vec<Pipe>,
    }

    #[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
    struct Pipe {
        #[serde(alias = "bore")]
        width: Option<u32>,
        metal: Metal,
    }

    #[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
    enum Metal {
        #[serde(alias = "Iron")]
        Steel,
    }

    #[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
    pub struct TankStatus {
        #[serde(alias = "id")]
        serial: String,
    }

    #[on::create]
    async fn fill(tank: &Tank, journal: Journal) -> Option<TankStatus> {
        let TankSpec { volume, reserve, pipes } = &tank.spec;
        journal.note(format!("{volume} {reserve} {pipes:?}"));
        let serial = &tank.status.as_ref()?.serial;
        Some(TankStatus { serial: format!("{serial}2") })
    }

    #[tokio::test]
    async fn a_field_keeps_its_stored_value_under_its_alias() {
        let harness = harness!();
        harness.install(json!(before_the_rename::Tank::crd())).await;
        let tanks = harness.at("/apis/aliases.example.com/v1/namespaces/NS/tanks");
        let spec = json!({"liters": 7, "spare": 2, "pipes": [{"bore": 3, "metal": "Iron"}]});
        let tank = json!({
            "apiVersion": "aliases.example.com/v1",
            "kind": "Tank",
            "metadata": {"name": "a"},
            "spec": spec,
        });
        tanks.create(tank).await.unwrap();
        tanks.patch("a/status", json!({"status": {"id": "x"}})).await.unwrap();

        let _running = harness.run(harness.operator().crd::<Tank>().install_crds()).await;
        harness.journal().until("7 2 [Pipe { width: Some(3), metal: Steel }]").await;
        // The earlier release must still find the member after a rollback.
        let tank = tanks.until("a", |tank| tank["status"] == json!({"id": "x2"})).await.unwrap();
        assert_eq!(tank["spec"], spec);

        // The type decodes neither both names of a field, nor a spec without a required field.
        let edit = async |spec: Value| tanks.patch("a", json!({"spec": spec})).await;
        assert_says!(edit(json!({"volume": 8})).await.unwrap_err(), "must not validate");
        assert_says!(edit(json!({"liters": null})).await.unwrap_err(), "Required value");
        edit(json!({"liters": null, "volume": 8, "pipes": [{"metal": "Iron"}]})).await.unwrap();
        harness.at(CRDS).delete("tanks.aliases.example.com").await.unwrap();
    }
}

mod results_that_wait_under_an_alias {
    use k8s_openapi::api::core::v1::Secret;

    use super::*;
    use crate::status::unstored::refuse_status;

    #[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
    #[kube(group = "aliases.example.com", version = "v1", kind = "Pump", namespaced)]
    #[kube(status = "PumpStatus")]
    pub struct PumpSpec {
        serial: Option<String>,
        port: u32,
    }

    #[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
    pub struct PumpStatus {
        #[serde(alias = "id")]
        serial: String,
        #[schemars(range(max = 9))]
        port: Option<u32>,
    }

    #[on::update]
    async fn refit(pump: &Pump, secrets: Refs<Secret>) -> Result<PumpStatus> {
        let serial = match pump.spec.serial.clone() {
            Some(serial) => serial,
            None => {
                let secret = secrets.require("serial").await?;
                String::from_utf8(secret.data.clone().unwrap()["serial"].0.clone())?
            }
        };
        Ok(PumpStatus { serial, port: Some(pump.spec.port) })
    }

    #[tokio::test]
    async fn yield_to_newer_ones_and_keep_their_secrets() {
        let harness = harness!();
        let _running = harness.run(harness.operator().crd::<Pump>().install_crds()).await;
        let pumps = harness.at("/apis/aliases.example.com/v1/namespaces/NS/pumps");
        let pump = json!({
            "apiVersion": "aliases.example.com/v1",
            "kind": "Pump",
            "metadata": {"name": "a"},
            "spec": {"port": 0},
        });
        pumps.create(pump).await.unwrap();
        pumps.patch("a/status", json!({"status": {"id": "x"}})).await.unwrap();
        harness.settle().await.unwrap();
        let edit = async |spec: Value| {
            pumps.patch("a", json!({"spec": spec})).await.unwrap();
            harness.advance(Duration::from_secs(600)).await.unwrap();
            pumps.get("a").await.unwrap().unwrap()
        };

        assert_eq!(edit(json!({"serial": "a", "port": 10})).await["status"]["port"], Value::Null);
        let pump = edit(json!({"serial": "c", "port": 1})).await;
        assert_eq!(pump["status"], json!({"id": "c", "port": 1}));

        let secret = json!({"metadata": {"name": "serial"}, "stringData": {"serial": "hush-hush"}});
        harness.at("/api/v1/namespaces/NS/secrets").create(secret).await.unwrap();
        let _refusal = harness.inject_checked(refuse_status(503));
        pumps.patch("a", json!({"spec": {"serial": null, "port": 2}})).await.unwrap();
        let pump = pumps.until("a", |pump| record(pump)["results"].is_object()).await.unwrap();
        assert_eq!(record(&pump)["results"], json!({"refit/update": {"port": 2}}));
        harness.at(CRDS).delete("pumps.aliases.example.com").await.unwrap();
    }
}

mod with_one_name_of_two {
    use super::{after_the_rename::Tank, *};

    #[on::update(field = ["spec.volume", "spec.liters"], sensitive = "spec.pipes.width")]
    async fn resize(_tank: &Tank) {}

    #[tokio::test]
    async fn an_option_that_misses_an_alias_is_refused() {
        let harness = harness!();
        let refusal = harness.refusal(harness.operator().crd::<Tank>()).await;
        assert_says!(refusal, r#"sensitive = ["spec.pipes.width", "spec.pipes.bore"]"#);
    }
}
