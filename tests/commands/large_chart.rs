//! A chart whose CRDs are too large for the Secret in which Helm stores a release.

use operator_tests::*;

use super::generated_files::{generate, helm};
use crate::{fixture, outcome};

#[tokio::test]
async fn chart_says_that_helm_cannot_store_it_and_offers_crds_without_descriptions() {
    let plane = ControlPlane::start().await.unwrap();
    let folder = tempfile::tempdir().unwrap();
    let chart = folder.path().join("chart");
    let install = || {
        let mut command = helm(HELMS[0], folder.path());
        outcome(command.env("KUBECONFIG", plane.kubeconfig()).args(["install", "op"]).arg(&chart))
    };

    let (code, said) = outcome(&mut generate("bulky", "chart", &chart, &[]));
    assert_says!(install().1, "Too long");
    assert_says!(said, "1024 KiB", "--no-descriptions");
    assert_eq!(code, 0);

    let (code, said) = outcome(&mut generate("bulky", "chart", &chart, &["--no-descriptions"]));
    assert_eq!((code, &*said), (0, ""));
    let (code, said) = install();
    assert_eq!(code, 0, "{said}");
    let crds = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";
    let crd = Objects::new(plane.client().unwrap(), crds).get("anvils.bulky.example.com").await;
    let schema = &crd.unwrap().unwrap()["spec"]["versions"][0]["schema"]["openAPIV3Schema"];
    let fields = &schema["properties"]["spec"]["properties"]["bulk"]["properties"];
    assert_eq!(fields["field0"], json!({"type": "string"}));
    assert_eq!(fields["description"], json!({"type": "string"}));

    let (code, said) = outcome(fixture("bulky").env("KUBECONFIG", plane.kubeconfig()).arg("plan"));
    assert_eq!(code, 0, "{said}");
}
