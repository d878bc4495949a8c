//! `Harness::apply` reads a file as kubectl does.

use operator_tests::*;

const CONFIG_MAPS: &str = "/api/v1/namespaces/NS/configmaps";

/// Applies `yaml` with the harness and then with kubectl, and returns what each has stored.
async fn stored_by_both(harness: &Harness, collection: &str, yaml: &str) -> [Vec<Value>; 2] {
    let objects = harness.at(collection);
    let take_stored = async || {
        let mut stored = objects.list().await.unwrap();
        objects.delete_all().await.unwrap();
        for object in &mut stored {
            object["metadata"] = object["metadata"]["name"].take();
        }
        stored
    };
    harness.apply(yaml).await.unwrap();
    let ours = take_stored().await;
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, yaml).unwrap();
    harness.kubectl(&["apply", "--filename", file.path().to_str().unwrap()]);
    [ours, take_stored().await]
}

#[tokio::test]
async fn a_mode_with_a_leading_zero_is_octal() {
    let harness = harness!();
    let yaml = "
apiVersion: v1
kind: PodTemplate
metadata: {name: a}
template:
  spec:
    containers: [{name: a, image: a}]
    volumes: [{name: tls, secret: {secretName: tls, defaultMode: 0440}}]";
    let [ours, kubectls] =
        stored_by_both(&harness, "/api/v1/namespaces/NS/podtemplates", yaml).await;
    assert_eq!(ours[0]["template"]["spec"]["volumes"][0]["secret"]["defaultMode"], 288);
    assert_eq!(ours, kubectls);
}

#[tokio::test]
async fn a_character_that_is_special_in_yaml_stays_as_it_is() {
    let harness = harness!();
    let yaml = r#"
apiVersion: v1
kind: ConfigMap
metadata: {name: a}
data: {next-line: "a\u0085b", others: "\x7f \u2028 \ufeff \uffff é"}"#;
    let [ours, kubectls] = stored_by_both(&harness, CONFIG_MAPS, yaml).await;
    assert_eq!(ours[0]["data"]["next-line"], "a\u{85}b");
    assert_eq!(ours, kubectls);
}

#[tokio::test]
async fn the_items_of_a_list_are_applied() {
    let harness = harness!();
    let yaml = "\u{feff}# Saved on Windows.
---
apiVersion: v1
kind: List
metadata: {resourceVersion: ''}
items:
- {apiVersion: v1, kind: ConfigMap, metadata: {name: a}}
- {apiVersion: v1, kind: ConfigMap, metadata: {name: b}}
---
{apiVersion: v1, kind: List, items: []}
---
apiVersion: v1
kind: ConfigMapList
items:
- metadata: {name: c}
  data:
    text: |
      one
      two
---
";
    let [ours, kubectls] = stored_by_both(&harness, CONFIG_MAPS, &yaml.replace('\n', "\r\n")).await;
    assert_eq!(ours.len(), 3);
    assert_eq!(ours, kubectls);
}

#[tokio::test]
async fn plain_scalars_have_the_types_that_kubectl_gives_them() {
    let harness = harness!();
    let yaml = "
apiVersion: test.example.com/v1
kind: Widget
metadata: {name: a}
spec:
  numbers: [0, 00, 010, -010, 0o10, 0x10, 0b10, 08, 1_000, +1, 1.5, 1.0, 1e3, .5, 1., '010']
  truths: [true, True, yes, No, on, OFF, y, N, 'yes']
  texts: [1.2.3, 2027-01-02, 12:30, 1Gi, 100m, 0x, _1]
  base: &base {a: 1, b: 1}
  merged: {<<: *base, b: 2}
  numbered: {80: http}";
    let [ours, kubectls] = stored_by_both(&harness, WIDGETS, yaml).await;
    assert_eq!(ours[0]["spec"], kubectls[0]["spec"]);
}

#[tokio::test]
async fn an_object_that_was_saved_from_a_cluster_is_applied_and_a_mistake_is_named() {
    let harness = harness!();
    let map = |metadata: &str| format!("{{apiVersion: v1, kind: ConfigMap, metadata: {metadata}}}");
    let saved = "{name: a, namespace: '', uid: x, resourceVersion: '7', managedFields: [{}]}";
    harness.apply(&map(saved)).await.unwrap();
    for (yaml, says) in [
        (format!("{}\n---\n{}", map("{name: b}"), map("{name: 123}")), "object 2 of the YAML"),
        (map("{name: a/b}"), "\"a/b\" is not a valid name"),
        ("tests/map.yaml".into(), "and not its path"),
    ] {
        assert_says!(harness.apply(&yaml).await.unwrap_err(), says);
    }
    assert_eq!(harness.at(CONFIG_MAPS).list().await.unwrap().len(), 1);
}
