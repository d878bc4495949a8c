//! Installing with Helm and kustomize, and the pod that they describe. Each test has a control
//! plane of its own.
#![cfg(target_os = "linux")]

use std::process::Command;

use base64::{Engine, prelude::BASE64_STANDARD};
use operator_tests::*;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

use crate::{
    commands::generated_files::{generate, helm, succeed},
    fixture, outcome,
    webhooks::local_run::VALIDATING,
};

const NAME: &str = "test-example-com";
const BINARY: &str = env!("CARGO_BIN_EXE_fixture");
const BOXES: &str = "/apis/ship.example.com/v1/namespaces/NS/boxes";
const CRDS: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";

/// Pods share the host's ports here.
fn addresses() -> ([String; 2], u16) {
    let (health, webhooks) = (free_address().port(), free_address().port());
    ([format!("--health-addr=:{health}"), format!("--webhook-addr=:{webhooks}")], webhooks)
}

async fn deployment(harness: &Harness) -> Value {
    harness.at("/apis/apps/v1/namespaces/NS/deployments").get(NAME).await.unwrap().unwrap()
}

async fn try_box(
    harness: &Harness,
    name: &str,
    size: u32,
) -> Result<Value, operator_testkit::Error> {
    let path = if name == "dry" { format!("{BOXES}?dryRun=All") } else { BOXES.into() };
    harness
        .at(&path)
        .create(json!({
            "apiVersion": "ship.example.com/v1",
            "kind": "Box",
            "metadata": {"name": name},
            "spec": {"size": size},
        }))
        .await
}

async fn until_refused(harness: &Harness, why: &str) {
    until(why, async || {
        try_box(harness, "dry", 101).await.err().filter(|error| error.to_string().contains(why))
    })
    .await
    .unwrap();
}

async fn it_handles(harness: &Harness, name: &str) {
    try_box(harness, name, 1).await.unwrap();
    harness.at(BOXES).until(name, |it| it["metadata"]["labels"]["packed"] == "yes").await.unwrap();
}

/// Nothing routes Services here, but their addresses are on loopback. So the Service gets the pod's
/// own port.
async fn route(harness: &Harness, port: u16) {
    let ports =
        json!({"spec": {"ports": [{"name": "webhooks", "port": port, "targetPort": "webhooks"}]}});
    harness.at("/api/v1/namespaces/NS/services").patch(NAME, ports).await.unwrap();
}

fn uninstall(harness: &Harness, modules: &str) {
    succeed(fixture(modules).env("KUBECONFIG", harness.plane().kubeconfig()).args([
        "uninstall",
        "--own-namespace",
        harness.namespace(),
    ]));
}

async fn a_release_goes_through_its_life(package: &str) {
    let plane = Arc::new(ControlPlane::builder().garbage_collection().start().await.unwrap());
    let folder = tempfile::tempdir().unwrap();
    let (harness, chart, (flags, port)) =
        (harness!(plane.clone()), folder.path().join("chart"), addresses());
    let flags = [&*flags[0], &flags[1]];
    let helm = |arguments: &[&str]| {
        succeed(
            helm(package, folder.path())
                .env("KUBECONFIG", plane.kubeconfig())
                .args(arguments)
                .args(["-n", harness.namespace()]),
        )
    };
    let state = async || {
        let crd =
            harness.at(CRDS).get("boxes.ship.example.com").await.unwrap().unwrap().to_string();
        (crd.contains("colour"), deployment(&harness).await["spec"]["replicas"].clone())
    };
    succeed(&mut generate("shipped", "chart", &chart, &flags));
    // It watches its own namespace, where it then has two roles.
    let values = format!(
        "extraEnv[0].name=FIXTURE,extraEnv[0].value=shipped,watchNamespaces={{{}}}",
        harness.namespace()
    );
    helm(&["install", "op", chart.to_str().unwrap(), "--set", &values]);
    assert_eq!(state().await, (false, json!(2)));

    let pod = PodProcess::start(&harness, &deployment(&harness).await, BINARY, &[]).await;
    pod.program.until_logged("took the Lease").await;
    succeed(generate("shipped", "chart", &chart, &flags).env("NEXT", "1"));
    helm(&["upgrade", "op", chart.to_str().unwrap(), "--set", &values, "--set", "replicaCount=3"]);
    assert_eq!(state().await, (true, json!(3)));
    // No pod runs here. `tests/life_cycle.rs` runs that of the hook.
    helm(&["rollback", "op", "1", "--no-hooks"]);
    assert_eq!(state().await, (false, json!(2)));

    // It reads the Service's port when it starts.
    pod.terminate().await;
    route(&harness, port).await;
    let pod = PodProcess::start(&harness, &deployment(&harness).await, BINARY, &[]).await;
    until_refused(&harness, "too large").await;
    it_handles(&harness, "before").await;
    assert_eq!(pod.program.complaints(), [""; 0]);
    it_handles(&harness, "after").await;
    pod.until_probes_pass().await;
    // Its roles go while it still runs.
    helm(&["uninstall", "op"]);
    pod.terminate().await;
    assert_eq!(
        harness
            .at(BOXES)
            .list()
            .await
            .unwrap()
            .iter()
            .filter(|it| finalizers(it) == [FINALIZER])
            .count(),
        2
    );
    until("an edit", async || {
        harness.at(BOXES).patch("before", json!({"spec": {"size": 2}})).await.ok()
    })
    .await
    .unwrap();
    uninstall(&harness, "shipped");
    harness.at(BOXES).delete("before").await.unwrap();
    harness.at(BOXES).until_gone("before").await.unwrap();
}

#[tokio::test]
async fn with_helm_3() {
    a_release_goes_through_its_life(HELMS[0]).await;
}

#[tokio::test]
async fn with_helm_4() {
    a_release_goes_through_its_life(HELMS[1]).await;
}

#[tokio::test]
async fn a_second_apply_finds_no_difference_and_the_manuals_steps_free_a_converted_crd() {
    const RODS: &str = "rods::v2,rods::both";
    let (plane, folder) =
        (Arc::new(ControlPlane::start().await.unwrap()), tempfile::tempdir().unwrap());
    let (harness, (flags, _)) = (harness!(plane.clone()), addresses());
    succeed(&mut generate(
        RODS,
        "manifests",
        folder.path(),
        &[&flags[0], &flags[1], "--own-namespace", harness.namespace()],
    ));
    let kubectl = |command: &[&str]| {
        succeed(plane.kubectl().unwrap().args(command).arg("-k").arg(folder.path()))
    };
    kubectl(&["apply"]);
    let rods = harness.at("/apis/rods.example.com/v2/namespaces/NS/rods");
    let rod = json!({
        "apiVersion": "rods.example.com/v2",
        "kind": "Rod",
        "metadata": {"name": "a"},
        "spec": {"length": 1},
    });
    until("the CRD", async || rods.create(rod.clone()).await.ok()).await.unwrap();
    for role in ["viewer", "editor"] {
        harness.kubectl(&[
            "create",
            "rolebinding",
            role,
            &format!("--clusterrole={OPERATOR}.{role}"),
            "--user",
            role,
        ]);
    }
    let may = |role: &str, verb: &str| {
        let question = [
            "auth",
            "can-i",
            verb,
            "rods.rods.example.com",
            "--as",
            role,
            "-n",
            harness.namespace(),
        ];
        outcome(plane.kubectl().unwrap().args(question)).0 == 0
    };
    until("the bindings", async || (may("viewer", "list") && may("editor", "patch")).then_some(()))
        .await
        .unwrap();
    assert!(!may("viewer", "patch"));

    let mut deployment = deployment(&harness).await;
    deployment["spec"]["template"]["spec"]["containers"][0]["env"] =
        json!([{"name": "FIXTURE", "value": RODS}]);
    let pod = PodProcess::start(&harness, &deployment, BINARY, &[]).await;
    let has_bundle =
        |crd: &Value| crd["spec"]["conversion"]["webhook"]["clientConfig"]["caBundle"].is_string();
    harness.at(CRDS).until("rods.rods.example.com", has_bundle).await.unwrap();
    pod.terminate().await;
    assert_eq!(kubectl(&["diff"]), "");
    let applied = kubectl(&["apply"]);
    assert_eq!(kubectl(&["diff"]), "", "{applied}");
    assert!(has_bundle(&harness.at(CRDS).get("rods.rods.example.com").await.unwrap().unwrap()));

    uninstall(&harness, RODS);

    let manual = include_str!("../../docs/helm.md");
    let patch = manual.split("--type=json -p '").nth(1).unwrap().split('\'').next().unwrap();
    harness.kubectl(&["patch", "crd", "rods.rods.example.com", "--type=json", "-p", patch]);
    let old = harness.at("/apis/rods.example.com/v1/namespaces/NS/rods");

    until("v1 to go", async || old.get("a").await.is_ok_and(|rod| rod.is_none()).then_some(()))
        .await
        .unwrap();
    until("an edit", async || rods.patch("a", json!({"spec": {"length": 2}})).await.ok())
        .await
        .unwrap();
    rods.delete("a").await.unwrap();
    rods.until_gone("a").await.unwrap();
}

#[tokio::test]
async fn a_release_without_webhooks_removes_their_configuration_though_nothing_is_pruned() {
    let harness = harness!(Arc::new(ControlPlane::start().await.unwrap()));
    let file = tempfile::NamedTempFile::new().unwrap();
    let deploy = async |release: BeamRelease| {
        let mut manifests = release.command(BINARY);
        manifests.env_remove("OPERATOR_HEALTH_ADDR").args(["manifests", "--image=op:1"]);
        manifests.args(["--own-namespace", harness.namespace()]).args(addresses().0);
        std::fs::write(&file, succeed(&mut manifests)).unwrap();
        harness.kubectl(&["apply", "--server-side", "-f", file.path().to_str().unwrap()]);
        let mut deployment = deployment(&harness).await;
        deployment["spec"]["template"]["spec"]["containers"][0]["env"] =
            json!(release.variables().map(|(name, value)| json!({"name": name, "value": value})));
        PodProcess::start(&harness, &deployment, BINARY, &[]).await
    };
    let old = deploy(BeamRelease::WITH_WEBHOOK).await;
    harness.at(VALIDATING).until(OPERATOR, Value::is_object).await.unwrap();
    old.terminate().await;

    let new = deploy(BeamRelease::FIRST).await;
    harness.at(VALIDATING).until_gone(OPERATOR).await.unwrap();
    assert_eq!(new.program.complaints(), [""; 0]);
}

/// What cert-manager would put into the Secret.
fn certificate(host: &str) -> [(&'static str, String); 3] {
    let mut authority = CertificateParams::default();
    authority.distinguished_name.push(DnType::CommonName, format!("CA {}", fastrand::u64(..)));
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let (authority, key) = (
        CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap(),
        KeyPair::generate().unwrap(),
    );
    let leaf =
        CertificateParams::new([host.to_owned()]).unwrap().signed_by(&key, &authority).unwrap();
    [("ca.crt", authority.pem()), ("tls.crt", leaf.pem()), ("tls.key", key.serialize_pem())]
}

#[tokio::test]
async fn static_webhooks_need_no_permission_and_follow_a_renewed_certificate() {
    let (plane, folder) =
        (Arc::new(ControlPlane::start().await.unwrap()), tempfile::tempdir().unwrap());
    let (harness, (flags, port)) = (harness!(plane.clone()), addresses());
    for kind in ["Issuer", "Certificate"] {
        harness.install(crd(kind, json!({"group": "cert-manager.io"}), json!({}))).await;
    }
    let mode = ["--webhooks=static", "--own-namespace", harness.namespace()];
    succeed(generate("shipped", "manifests", folder.path(), &[&flags[0], &flags[1]]).args(mode));
    let doctor = || {
        outcome(fixture("shipped").env("KUBECONFIG", plane.kubeconfig()).arg("doctor").args(mode)).1
    };
    assert_says!(doctor(), "apply this release's manifests");
    let kubectl = |command: &[&str]| {
        succeed(
            plane.kubectl().unwrap().args(command).args(["--server-side", "-k"]).arg(folder.path()),
        )
    };
    kubectl(&["apply"]);
    assert_says!(doctor(), "has no caBundle");

    // From here on, the test plays cert-manager.
    let mut configuration = harness.at(VALIDATING).get(OPERATOR).await.unwrap().unwrap();
    let source = configuration["metadata"]["annotations"]["cert-manager.io/inject-ca-from"]
        .as_str()
        .unwrap();
    let wanted = harness
        .at("/apis/cert-manager.io/v1/namespaces")
        .get(&source.replace('/', "/certificates/"))
        .await
        .unwrap()
        .unwrap();
    let (host, mut deployment) =
        (wanted["spec"]["dnsNames"][0].as_str().unwrap(), deployment(&harness).await);
    assert_eq!(
        deployment["spec"]["template"]["spec"]["volumes"][0]["secret"]["secretName"],
        wanted["spec"]["secretName"]
    );
    let mut inject = async |authority: &str, port: u16| {
        let client = &mut configuration["webhooks"][0]["clientConfig"];
        (client["caBundle"], client["service"]["port"]) =
            (json!(BASE64_STANDARD.encode(authority)), json!(port));
        harness
            .at(VALIDATING)
            .patch(OPERATOR, json!({"webhooks": configuration["webhooks"]}))
            .await
            .unwrap();
    };
    let (first, second) = (certificate(host), certificate(host));
    inject(&first[0].1, 443).await;
    deployment["spec"]["template"]["spec"]["containers"][0]["env"] =
        json!([{"name": "FIXTURE", "value": "shipped"}]);
    let pod = PodProcess::start(&harness, &deployment, BINARY, &first).await;
    pod.program.until_logged("took the Lease").await;
    pod.program.until_logged("serving webhooks").await;
    assert_eq!(kubectl(&["diff"]), "");
    route(&harness, port).await;
    inject(&first[0].1, port).await;
    until_refused(&harness, "too large").await;
    it_handles(&harness, "before").await;
    assert_eq!(pod.program.complaints(), [""; 0]);

    // Under another CA, so that the old certificate cannot pass for the new.
    inject(&second[0].1, port).await;
    until_refused(&harness, "unknown authority").await;
    pod.update_volume("webhook-cert", &second);
    until_refused(&harness, "too large").await;
    it_handles(&harness, "after").await;
    pod.terminate().await;

    let account = format!("system:serviceaccount:{}:{NAME}", harness.namespace());
    let asked: Vec<_> =
        plane.requests_by(&account).into_iter().map(|request| request.resource).collect();
    assert!(
        asked.contains(&"boxes".into())
            && !asked.iter().any(|it| it.contains("webhook") || it == "secrets")
    );
    assert_eq!(
        outcome(plane.kubectl().unwrap().args([
            "auth",
            "can-i",
            "get",
            &format!("validatingwebhookconfigurations/{OPERATOR}"),
            "--as",
            &account
        ]))
        .0,
        1
    );

    // A local run serves nothing, and leaves the configuration as it is.
    let before = harness.at(VALIDATING).list().await.unwrap();
    let local = |mode: &str| -> Command {
        let mut command = fixture("shipped");
        command.env("KUBECONFIG", plane.kubeconfig()).arg(mode);
        command
    };
    let mut laptop = Program::start(&mut local("--webhooks=off")).await;
    laptop.stop().await;
    assert!(
        !laptop.log().contains("serving webhooks")
            && harness.at(VALIDATING).list().await.unwrap() == before
    );
    assert_says!(
        Program::failure(&mut local("--webhooks=static")).await,
        "give --webhook-cert-dir"
    );
}
