//! `plan`: it changes nothing, and what it shows is what the release then does.

use std::collections::{BTreeMap, BTreeSet};

use operator_tests::*;

use crate::fixture_in;

const MAPS: &str = "/api/v1/namespaces/NS/configmaps";
const PODS: &str = "/api/v1/namespaces/NS/pods";
const KINDS: [(&str, &str); 7] = [
    ("configmaps", MAPS),
    ("deployments.apps", "/apis/apps/v1/namespaces/NS/deployments"),
    ("events", "/api/v1/namespaces/NS/events"),
    ("pods", PODS),
    ("secrets", "/api/v1/namespaces/NS/secrets"),
    ("statefulsets.apps", "/apis/apps/v1/namespaces/NS/statefulsets"),
    ("widgets.test.example.com", "/apis/test.example.com/v1/namespaces/NS/widgets"),
];

/// Each object by its resource and its name.
type Snapshot = BTreeMap<(String, String), Value>;

async fn snapshot(harness: &Harness) -> Snapshot {
    let mut all = BTreeMap::new();
    for (resource, path) in KINDS {
        for object in harness.at(path).list().await.unwrap() {
            all.insert(
                (resource.into(), object["metadata"]["name"].as_str().unwrap().into()),
                object,
            );
        }
    }
    all
}

/// Lets the operator's user do all that these tests need, except for `verbs` on one resource.
pub(super) async fn withhold(harness: &Harness, plural: &str, verbs: &[&str]) {
    let mut others = vec!["boxes", "customresourcedefinitions", "namespaces", "widgets/status"];
    others.extend(KINDS.map(|(resource, _)| resource.split('.').next().unwrap()));
    others.retain(|other| *other != plural);
    let mut allowed = vec!["get", "list", "watch", "create", "patch", "delete"];
    allowed.retain(|verb| !verbs.contains(verb));
    let rules = json!([
        {"apiGroups": ["*"], "resources": others, "verbs": ["*"]},
        {"apiGroups": ["*"], "resources": [plural], "verbs": allowed},
    ]);
    harness.user().allow(None, rules).await.unwrap();
}

/// The exit code and the output, of a plan that changed nothing.
pub(super) async fn plan(
    harness: &Harness,
    module: &str,
    release: &Value,
    arguments: &[&str],
) -> (i32, String) {
    let before = snapshot(harness).await;
    let mut command = fixture_in(harness, module);
    let output =
        command.env("RELEASE", release.to_string()).arg("plan").args(arguments).output().unwrap();
    assert_eq!(snapshot(harness).await, before);
    let code = output.status.code().unwrap();
    assert!([0, 3, 4].contains(&code), "{}", String::from_utf8_lossy(&output.stderr));
    (code, String::from_utf8(output.stdout).unwrap())
}

#[tokio::test]
async fn whatever_a_handler_does_is_shown_and_changes_nothing() {
    let harness = harness!();
    harness.create("prune", json!({"spec": {"mode": "prune"}})).await;
    let mut before = Program::start(&mut fixture_in(&harness, "releases::careful")).await;
    harness.widgets().until("prune", |widget| widget["status"]["done"] == true).await.unwrap();
    before.stop().await;
    let earlier = harness.requests().await.len();
    for name in ["old", "spare", "other"] {
        harness.at(MAPS).create(json!({"metadata": {"name": name}})).await.unwrap();
    }
    harness
        .at("/api/v1/namespaces/NS/serviceaccounts")
        .create(json!({"metadata": {"name": "default"}}))
        .await
        .ok();
    let pod = json!({
        "metadata": {"name": "old"},
        "spec": {"containers": [{"name": "main", "image": "none"}]},
    });
    harness.at(PODS).create(pod).await.unwrap();
    for mode in "create patch delete purge evict spawn exec secret random twice hang block panic \
                 wait"
        .split(' ')
    {
        harness.create(mode, json!({"spec": {"mode": mode}})).await;
    }
    let (code, said) = plan(&harness, "releases::reckless", &json!({}), &[]).await;
    let named = |text: &str| text.replace("NS", harness.namespace());
    assert_says!(
        said,
        "Plan for 15 objects",
        named("configmaps NS/other is written twice"),
        named("blocked its thread for 30s (NS/block)"),
        named("DELETE secrets (NS/child)"),
        named("Create configmaps (NS/new)"),
        "+ data.a: \"b\"",
        named("DELETE configmaps (3 objects: NS/old, NS/*, NS/spare)"),
        named("DELETE pods/eviction (NS/old) RESTARTS PODS"),
        "exec has no dry run",
        "+ data.key: [hidden]",
        named("some values of secrets NS/random"),
        format!("meddle/reconcile {PLAN_SAYS_FAILS}: timed out after 20s"),
        "boom",
        "after it has waited: for nothing"
    );
    assert_eq!(code, 3);
    assert!(!said.contains("hunter2") && !said.contains("aHVudGVyMi"), "{said}");
    let writes: Vec<_> = harness
        .requests()
        .await
        .into_iter()
        .skip(earlier)
        .filter(|request| request.is_write())
        .collect();
    assert!(writes.iter().any(|write| write.name == "spare"));
    assert!(writes.iter().all(|write| write.uri.contains("dryRun=All")), "{writes:?}");
}

#[tokio::test]
async fn a_secrets_value_is_hidden_wherever_a_handler_puts_it() {
    let harness = harness!();
    let data = json!({"a": "hunter2-hunter2", "ca.crt": "x".repeat(20_000)});
    harness
        .at("/api/v1/namespaces/NS/secrets")
        .create(json!({"metadata": {"name": "source"}, "stringData": data}))
        .await
        .unwrap();
    for mode in ["get", "list", "cache", "refs", "spawn"] {
        harness.create(mode, json!({"spec": {"mode": mode}})).await;
    }
    let (_, said) = plan(&harness, "releases::leaky", &json!({}), &[]).await;
    assert_says!(
        said,
        "5 creations",
        "(3 objects",
        "+ data.url: \"db://[hidden]@host\"",
        "+ data.url: [hidden]"
    );
    assert!(!said.contains("hunter2"), "{said}");
}

#[tokio::test]
async fn a_handler_in_a_back_off_and_a_rejected_result_are_not_taken_for_no_change() {
    let harness = harness!();
    harness.create("a", json!({})).await;
    assert_says!(
        plan(&harness, "releases::failing", &json!({}), &[]).await.1,
        "Problems:\n  make/create: its result is not a map"
    );
    let mut program = Program::start(&mut fixture_in(&harness, "releases::failing")).await;
    harness
        .widgets()
        .until("a", |widget| record(widget).to_string().contains("not in this release"))
        .await
        .unwrap();
    program.stop().await;
    let (code, said) = plan(&harness, "releases::failing", &json!({}), &[]).await;
    assert_says!(said, "make/create would run later");
    assert_eq!(code, 4);
}

#[tokio::test]
async fn ctrl_c_leaves_nothing_behind() {
    let harness = harness!();
    for mode in ["create", "hang"] {
        harness.create(mode, json!({"spec": {"mode": mode}})).await;
    }
    let before = snapshot(&harness).await;
    let mut program = Program::spawn(fixture_in(&harness, "releases::reckless").arg("plan"));
    let has_written = async || (!harness.writes().await.is_empty()).then_some(());
    until("a dry run", has_written).await.unwrap();
    program.interrupt();
    program.exited().await.unwrap();
    assert_eq!(snapshot(&harness).await, before);
}

/// Changes one part of the release, or none. Returns the resource that the change is about.
fn change_release(release: &mut Value, seed: u64, random: &mut fastrand::Rng) -> &'static str {
    let new = json!(format!("v{seed}"));
    match seed % 5 {
        0 => {
            release["team"] = new.clone();
            release["image"] = new;
            release["least"] = json!(random.u8(..3));
            release["renamed"] = json!(random.bool());
            "widgets/status"
        }
        1 => {
            release["member"] = new;
            "statefulsets"
        }
        2 => {
            release["tier"] = new;
            "deployments"
        }
        3 => {
            release["maps"] = json!([seed]);
            "configmaps"
        }
        _ => random.choice(["configmaps", "deployments", "widgets"]).unwrap(),
    }
}

fn module_of(release: &Value) -> &'static str {
    if release["renamed"] == true { "releases::renamed" } else { "releases::first" }
}

/// Whether each Widget that the release handles has the children and the status that it asks for.
fn is_rolled_out(objects: &Snapshot, release: &Value) -> bool {
    let find = |resource: &str, name: String| {
        objects.get(&(resource.into(), name)).unwrap_or(&Value::Null)
    };
    (release["least"].as_u64().unwrap()..3).all(|size| {
        let deployment = find("deployments.apps", format!("w{size}"));
        let template = &deployment["spec"]["template"];
        let member = &find("statefulsets.apps", format!("w{size}"))["spec"]["template"];
        find("widgets.test.example.com", format!("w{size}"))["status"]["image"] == release["image"]
            && deployment["metadata"]["labels"]["team"] == release["team"]
            && template["metadata"]["labels"]["tier"] == release["tier"]
            && template["spec"]["containers"][0]["image"] == release["image"]
            && member["spec"]["containers"][0]["image"] == release["member"]
            && find("configmaps", format!("w{size}-{}", release["maps"][0])).is_object()
    })
}

async fn run(harness: &Harness, release: &Value) {
    let mut command = fixture_in(harness, module_of(release));
    let mut program = Program::start(command.env("RELEASE", release.to_string())).await;
    // A release that changes nothing looks rolled out and idle before any handler has run.
    for size in release["least"].as_u64().unwrap()..3 {
        program.until_logged(&format!("deployed w{size}")).await;
    }
    let is_done = async || is_rolled_out(&snapshot(harness).await, release).then_some(());
    until(&format!("the work of {release}"), is_done).await.unwrap();
    program.until_idle("widgets.test.example.com").await;
    program.stop().await;
}

/// How many objects there are for each action and resource.
type Counts = BTreeMap<(String, String), u64>;

/// During a replacement the parent's record has a note. What remains of the note is an empty record
/// with a new `seq`, and a plan shows the replacement in its place.
fn content(object: &Value) -> Value {
    let mut object = object.clone();
    object["metadata"]["resourceVersion"] = Value::Null;
    object["metadata"]["managedFields"] = Value::Null;
    let record = record(&object);
    let is_empty = record["children"] == json!({}) && record["handlers"] == json!({});
    if record.is_null() || is_empty {
        object["metadata"]["annotations"][format!("{OPERATOR}/record")] = Value::Null;
    }
    object
}

fn what_happened(before: &Snapshot, after: &Snapshot) -> Counts {
    let mut happened = Counts::new();
    for key in before.keys().chain(after.keys()).collect::<BTreeSet<_>>() {
        let action = match (before.get(key), after.get(key)) {
            _ if key.0 == "events" => continue,
            (None, _) => "create",
            (_, None) => "delete",
            (Some(old), Some(new)) if old["metadata"]["uid"] != new["metadata"]["uid"] => "replace",
            (Some(old), Some(new)) if content(old) != content(new) => "change",
            _ => continue,
        };
        *happened.entry((action.to_owned(), key.0.clone())).or_default() += 1;
    }
    happened
}

/// Also checks that the old and the new values in the plan's JSON are those of the real run.
fn what_was_shown(plan: &Value, before: &Snapshot, after: &Snapshot) -> Counts {
    let mut shown = Counts::new();
    for group in plan["changes"]["listed"].as_array().unwrap() {
        let [action, resource] =
            ["action", "resource"].map(|key| group[key].as_str().unwrap().to_owned());
        let example = group["examples"][0].as_str().unwrap().split(' ').next().unwrap();
        let key = (resource.clone(), example.rsplit('/').next().unwrap().to_owned());
        for field in group["fields"].as_array().unwrap() {
            let path = field["path"].as_str().unwrap();
            if path.contains('"') {
                continue;
            }
            let pointer = format!("/{}", path.replace(['.', '['], "/").replace(']', ""));
            for (objects, side) in [(before, "old"), (after, "new")] {
                let real = objects.get(&key).and_then(|state| state.pointer(&pointer));
                assert_eq!(json!(real.map(Value::to_string)), field[side], "{field}");
            }
        }
        *shown.entry((action, resource)).or_default() += group["objects"].as_u64().unwrap();
    }
    shown
}

async fn set_paused(harness: &Harness, value: Value) {
    let annotations = json!({"test.example.com/paused": value});
    harness.widgets().patch("w2", json!({"metadata": {"annotations": annotations}})).await.unwrap();
}

/// Each kind of change meets each obstacle once. The obstacle is there only during the plan.
#[tokio::test]
async fn what_a_release_changes_is_what_its_plan_showed() {
    let harness = harness!();
    harness.create_many(3).await;
    let mut release = json!({"tier": "a", "member": "a", "maps": [0]});
    let mut seen = BTreeSet::new();
    for seed in 0..20 {
        let mut random = fastrand::Rng::with_seed(seed);
        let resource = change_release(&mut release, seed, &mut random);
        let is_paused = seed % 4 == 2;
        let is_withheld = seed % 4 == 3;
        if is_paused {
            set_paused(&harness, json!("true")).await;
        }
        if is_withheld {
            withhold(&harness, resource, &["create", "patch", "delete"]).await;
        }
        let (code, said) = plan(&harness, module_of(&release), &release, &["-o", "json"]).await;
        let said: Value = serde_json::from_str(&said).unwrap();
        let context = format!("seed {seed}: {said:#}");
        if is_paused {
            set_paused(&harness, Value::Null).await;
        }
        if is_withheld {
            harness.user().allow_everything().await.unwrap();
        }

        let before = snapshot(&harness).await;
        run(&harness, &release).await;
        let after = snapshot(&harness).await;
        let happened = what_happened(&before, &after);
        if code == 0 {
            assert_eq!(before, after, "{context}");
            seen.insert("nothing".to_owned());
        }
        if is_paused {
            assert!(code != 0 && said["unpredicted"].to_string().contains("paused"), "{context}");
        } else if is_withheld && !happened.is_empty() {
            assert!(code == 3 && said["problems"].to_string().contains("forbidden"), "{context}");
        } else {
            assert_eq!(what_was_shown(&said, &before, &after), happened, "{context}");
            assert_eq!(said["unpredicted"]["listed"], json!([]), "{context}");
            // The only problem is that a renamed handler leaves the children of its old name.
            for problem in said["problems"]["listed"].as_array().unwrap() {
                assert_says!(problem, "which this release lacks");
            }
            if resource == "statefulsets" {
                let sets = happened[&("change".into(), "statefulsets.apps".into())];
                assert_eq!(said["summary"]["outdatedPods"], 2 * sets, "{context}");
                seen.insert("outdated".to_owned());
            }
            seen.extend(happened.into_keys().map(|(action, _)| action));
        }
    }
    let wanted = ["change", "create", "delete", "nothing", "outdated", "replace"];
    assert_eq!(seen, wanted.map(String::from).into());
}

#[tokio::test]
async fn it_flags_what_would_go_wrong_and_calls_no_other_handler() {
    let harness = harness!();
    harness.create("old", json!({})).await;
    let mut program = Program::start(&mut fixture_in(&harness, "plain")).await;
    harness.until_recorded("old", "copy/create").await;
    program.stop().await;
    assert_eq!(plan(&harness, "plain", &json!({}), &[]).await.0, 0);

    harness
        .create("new", json!({"metadata": {"labels": {"a": "b"}}, "spec": {"mode": "block"}}))
        .await;
    let (code, said) = plan(&harness, "plain", &json!({}), &["widgets", "-l", "a=b"]).await;
    assert_says!(
        said,
        "Plan for 1 object:",
        "copy/create: 1 object on create",
        "copy/create is not `plannable`"
    );
    assert_eq!(code, 4);

    harness.create("odd", json!({"spec": {"size": "large"}})).await;
    let user = ["--as", "system:serviceaccount:default:nobody"];
    let (code, said) = plan(&harness, "releases::renamed_create", &json!({}), &user).await;
    assert_says!(
        said,
        "copy/create",
        "(widget/old in",
        "spec.size",
        "(widget/odd in",
        "nobody may not"
    );
    assert_eq!((code, said.matches("to fix that").count()), (3, 1));

    for (flag, says, wanted) in [
        ("--namespace=nowhere", "there is no namespace nowhere", 3),
        ("-lnone=such", "no object matches", 4),
    ] {
        let (code, said) = plan(&harness, "plain", &json!({}), &[flag]).await;
        assert_says!(said, says);
        assert_eq!(code, wanted);
    }
}

#[tokio::test]
async fn a_password_is_hidden_however_a_handler_came_by_it() {
    let harness = harness!();
    let secrets = harness.at("/api/v1/namespaces/NS/secrets");
    for way in ["task", "index", "startup", "binary", "name"] {
        let data = json!({"a": format!("hunter2-{way}")});
        secrets.create(json!({"metadata": {"name": way}, "stringData": data})).await.unwrap();
        harness.create(way, json!({"spec": {"mode": way}})).await;
    }
    harness.create("source", json!({"spec": {"password": "hunter2-field"}})).await;
    harness.create("field", json!({"spec": {"mode": "field"}})).await;
    harness.create("own", json!({"spec": {"mode": "own", "password": "hunter2-own"}})).await;
    let release = json!({"namespace": harness.namespace()});
    let (_, said) = plan(&harness, "releases::roundabout", &release, &[]).await;
    assert_says!(said, "7 creations", "+ data.url: \"db://[hidden]@host\"", "+ binaryData.url");
    // The second text is how base64 spells the middle of the password in the URL.
    assert!(!said.contains("hunter2") && !said.contains("dW50ZXIyLWJp"), "{said}");
}
