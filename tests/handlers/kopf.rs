//! Taking over from real kopf, and living beside it.

use std::path::Path;

use operator_runtime::Kopf;
use operator_tests::*;

use crate::{fixture_in, outcome};

const BASE: &str = "kopf.zalando.org/last-handled-configuration";
const KOPFS_FINALIZER: &str = "kopf.zalando.org/KopfFinalizerMarker";

fn start_kopf(harness: &Harness) -> Program {
    start_kopf_with(harness, "kopf_operator.py")
}

fn start_kopf_with(harness: &Harness, script: &str) -> Program {
    let kopf = Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name("python/bin/kopf");
    assert!(kopf.exists(), "kopf is not installed; `cargo xtask test` installs it");
    let mut command = Program::command(kopf);
    command.args([
        "run",
        "--standalone",
        "--namespace",
        harness.namespace(),
        &format!("{}/support/{script}", env!("CARGO_MANIFEST_DIR")),
    ]);
    command.env("KUBECTL", harness.plane().kubectl().unwrap().get_program());
    Program::spawn(
        command.env("KUBECONFIG", harness.user().kubeconfig()).env("PYTHONDONTWRITEBYTECODE", "1"),
    )
}

fn annotations(object: &Value) -> String {
    object["metadata"]["annotations"].to_string()
}

async fn until_handled_by_kopf(harness: &Harness, name: &str, size: u32) {
    let is_handled = |widget: &Value| {
        widget["metadata"]["annotations"][BASE]
            .as_str()
            .is_some_and(|base| base.contains(&format!("\"size\":{size}")))
            && !annotations(widget).contains("started")
    };
    harness.widgets().until(name, is_handled).await.unwrap();
}

mod adopting {
    use super::*;

    #[on::create]
    async fn reserve(widget: &Widget, journal: Journal) {
        journal.note(format!("reserve {}", widget.name_any()));
    }

    #[on::create]
    async fn provision(widget: &Widget, steps: Steps, journal: Journal) -> Result<()> {
        let step = async |id: &str| {
            journal.note(format!("{id} {}", widget.name_any()));
            Ok(format!("new {id}"))
        };
        let disk = steps.run("disk", step("disk")).await?;
        steps.run("server", step(&format!("server on {disk} for"))).await.map(drop)
    }

    #[on::update(field = "spec.size")]
    async fn resize(widget: &Widget, diff: Diff, journal: Journal) {
        journal.note(format!("resize {} {:?}", widget.name_any(), diff.iter().collect::<Vec<_>>()));
    }

    #[on::update]
    async fn audit(widget: &Widget, journal: Journal) {
        journal.note(format!("audit {}", widget.name_any()));
    }

    #[on::delete]
    async fn deprovision(widget: &Widget, journal: Journal) {
        journal.note(format!("deprovision {}", widget.name_any()));
    }

    #[tokio::test]
    async fn after_real_kopf_no_create_runs_again_nothing_is_missed_and_all_can_be_deleted() {
        let harness = harness!();
        let mut kopf = start_kopf(&harness);
        let names = [
            "handled",
            "edited",
            "stuck-in-update",
            "reverted",
            "stuck-in-delete",
            "deleted-since",
            "stuck-in-create",
        ];
        for name in names {
            harness
                .create(
                    name,
                    json!({
                        "metadata": {"annotations": {"note": "a user's"}},
                        "spec": {"size": 1, "mode": name},
                    }),
                )
                .await;
        }
        for name in &names[..6] {
            until_handled_by_kopf(&harness, name, 1).await;
        }
        harness.set_spec("stuck-in-update", json!({"size": 500})).await;
        harness.set_spec("reverted", json!({"size": 500})).await;
        harness.widgets().delete("stuck-in-delete").await.unwrap();
        for name in ["stuck-in-update", "reverted", "stuck-in-delete", "stuck-in-create"] {
            harness
                .widgets()
                .until(name, |widget| {
                    ["no capacity", "still draining"]
                        .iter()
                        .any(|error| annotations(widget).contains(error))
                })
                .await
                .unwrap();
        }
        harness
            .widgets()
            .until("stuck-in-create", |widget| widget["status"]["provision/disk"] == "disk-1")
            .await
            .unwrap();
        harness
            .widgets()
            .until("reverted", |widget| annotations(widget).contains("stopped"))
            .await
            .unwrap();
        kopf.kill();
        harness.set_spec("edited", json!({"size": 2})).await;
        harness.set_spec("reverted", json!({"size": 1})).await;
        harness.widgets().delete("deleted-since").await.unwrap();
        harness.create("new", json!({})).await;

        let before = harness.widgets().list().await.unwrap();
        let (_, preview) =
            outcome(fixture_in(&harness, "stubborn").args(["inspect", "--adopt-kopf"]));
        assert_says!(
            preview,
            "it counts as created; ours is the finalizer",
            "its creation is unfinished",
            "resize/update/spec.size"
        );
        assert_eq!(harness.widgets().list().await.unwrap(), before);

        let operator = harness.run(harness.operator().adopt_kopf(Kopf::default())).await;
        for name in ["stuck-in-delete", "deleted-since"] {
            harness.widgets().until_gone(name).await.unwrap();
        }
        for name in ["handled", "edited", "stuck-in-update", "reverted", "stuck-in-create", "new"] {
            harness
                .widgets()
                .until(name, |widget| {
                    record(widget)["handlers"]["provision/create"]["done"] == true
                })
                .await
                .unwrap();
            harness.until_recorded(name, "resize/update/spec.size").await;
            let widget = harness.until_recorded(name, "audit/update").await;
            assert!(
                finalizers(&widget) == [FINALIZER] && !annotations(&widget).contains("kopf"),
                "{widget}"
            );
        }
        operator.stop().await.unwrap();
        let mut runs = harness.journal().lines();
        runs.sort();
        let wanted = [
            "audit edited",
            "audit reverted",
            "audit stuck-in-update",
            "deprovision deleted-since",
            "deprovision stuck-in-delete",
            "disk new",
            "reserve new",
            "resize edited [spec.size: 1 -> 2]",
            "resize reverted []",
            "resize stuck-in-update [spec.size: 1 -> 500]",
            "server on disk-1 for stuck-in-create",
            "server on new disk for new",
        ];
        assert_eq!(runs, wanted);

        // The flag can go once each object has been taken over.
        let _operator = harness.start_operator().await;
        harness.widgets().delete_all().await.unwrap();
        until("all to be gone", async || {
            harness.widgets().list().await.unwrap().is_empty().then_some(())
        })
        .await
        .unwrap();
        assert_eq!(
            (harness.journal().lines().len(), harness.complaints()),
            (wanted.len() + 6, Vec::new())
        );
    }

    #[tokio::test]
    async fn a_state_that_cannot_be_read_holds_the_object_and_never_creates_it() {
        let harness = harness!();
        let states = [
            json!({BASE: "{\"spec\": {\"password\": \"hunter2"}),
            json!({"db.example.com/kopf-managed": "yes", "db.example.com/last": "{\"spec\":{}}\n"}),
            json!({"kopf.zalando.org/resize": "{\"started\":\"now\",\"purpose\":\"update\"}"}),
        ];
        for (n, state) in states.iter().enumerate() {
            harness
                .create(
                    &format!("w{n}"),
                    json!({"metadata": {"annotations": state, "finalizers": [KOPFS_FINALIZER]}}),
                )
                .await;
        }
        let _operator = harness.run(harness.operator().adopt_kopf(Kopf::default())).await;
        until("a warning for each", async || (harness.complaints().len() == 3).then_some(()))
            .await
            .unwrap();
        assert_says!(
            harness.log(),
            "is not a JSON object",
            "`Kopf::other_operator`",
            "past its creation"
        );
        assert!(harness.writes().await.is_empty() && !harness.log().contains("hunter2"));

        harness
            .widgets()
            .patch("w0", json!({"metadata": {"annotations": {BASE: "{\"spec\":{}}"}}}))
            .await
            .unwrap();
        harness.until_recorded("w0", "provision/create").await;
        harness.widgets().delete("w1").await.unwrap();
        harness.widgets().until_gone("w1").await.unwrap();
        assert_eq!(harness.journal().lines(), ["deprovision w1"]);
    }
}

mod past_a_webhook {
    use super::*;

    #[on::validate]
    async fn check(widget: &Widget) -> Result<()> {
        ensure!(widget.spec.size <= 100, Permanent::new("too large"));
        Ok(())
    }

    #[on::create(labels = "ours")]
    async fn provision(_widget: &Widget, journal: Journal) {
        journal.note("created");
    }

    #[tokio::test]
    async fn an_invalid_object_is_adopted_without_a_finalizer_and_another_operators_is_left() {
        let harness = harness!();
        let metadata = |labels| {
            json!({
                "labels": labels,
                "annotations": {BASE: "{}"},
                "finalizers": ["a.example.com/first", KOPFS_FINALIZER],
            })
        };
        let theirs = harness.create("theirs", json!({"metadata": metadata(json!({}))})).await;
        harness
            .create(
                "invalid",
                json!({"metadata": metadata(json!({"ours": ""})), "spec": {"size": 101}}),
            )
            .await;
        // Held back until the webhook is in force.
        let unseen =
            harness.inject_checked(Fault::refuse().on(|request| request.uri.contains("/widgets")));
        let operator = harness
            .operator()
            .adopt_kopf(Kopf::default())
            .webhook_url(format!("https://{}", free_address()));
        let operator = harness.spawn(operator).unwrap();
        until("a denial", async || {
            harness
                .widgets()
                .patch("invalid?dryRun=All", json!({"spec": {"size": 102}}))
                .await
                .err()
        })
        .await
        .unwrap();
        unseen.until_fired().await;
        drop(unseen);
        assert_eq!(
            finalizers(&harness.until_recorded("invalid", "provision/create").await),
            ["a.example.com/first"]
        );
        operator.stop().await.unwrap();
        assert_eq!(
            (harness.widgets().get("theirs").await.unwrap(), harness.journal().count("")),
            (Some(theirs), 0)
        );
    }
}

mod sharing {
    use super::*;

    #[on::create]
    #[on::update]
    async fn note(widget: &Widget, attempt: Attempt, journal: Journal) {
        journal.note(format!("{:?} {} {}", attempt.cause(), widget.name_any(), widget.spec.size));
    }

    #[tokio::test]
    async fn without_the_flag_both_operators_share_an_object_and_neither_wakes_the_other() {
        let harness = harness!();
        let kopf = start_kopf(&harness);
        for name in ["a", "b"] {
            harness.create(name, json!({"spec": {"size": 1}})).await;
            until_handled_by_kopf(&harness, name, 1).await;
        }
        let _operator = harness.start_operator().await;
        harness.until_recorded("a", "note/create").await;
        for size in [2, 3] {
            harness.set_spec("a", json!({"size": size})).await;
            harness.journal().until(&format!("Update a {size}")).await;
            harness.until_recorded("a", "note/update").await;
            until_handled_by_kopf(&harness, "a", size).await;
        }
        let shared = harness.until_recorded("b", "note/create").await;
        assert_eq!(
            (
                finalizers(&shared),
                &shared["metadata"]["annotations"]["test.example.com/kopf-managed"]
            ),
            (vec![KOPFS_FINALIZER], &json!("yes"))
        );
        assert_eq!(
            (kopf.log().matches("audited").count(), harness.journal().count("Update")),
            (2, 2),
            "{}",
            kopf.log()
        );
        assert!(matches!(&harness.complaints()[..], [warning] if warning.contains("--adopt-kopf")));

        drop(kopf);
        harness.create("ours-alone", json!({})).await;
        assert!(
            !annotations(&harness.until_recorded("ours-alone", "note/create").await)
                .contains("kopf")
        );
    }
}

#[tokio::test]
async fn kopfs_three_workers_are_still_three_and_scale_to_five_and_to_one() {
    let harness = harness!();
    let mut kopf = start_kopf_with(&harness, "kopf_workers.py");
    harness.create("w", json!({"spec": {"size": 3}})).await;
    until_handled_by_kopf(&harness, "w", 3).await;
    kopf.stop().await;
    let workers = async || {
        let all = harness.at("/api/v1/namespaces/NS/configmaps").list().await.unwrap();
        all.into_iter().map(|mut worker| worker["metadata"]["uid"].take()).collect::<Vec<_>>()
    };
    let kopfs = workers().await;
    let (_, preview) = outcome(fixture_in(&harness, "workers").args([
        "inspect",
        "--adopt-kopf",
        "--adopt-children",
    ]));
    assert_eq!(
        (kopfs.len(), preview.matches("`sync` in scale could then prune it").count()),
        (3, 3),
        "{preview}"
    );

    let program =
        Program::start(fixture_in(&harness, "workers").args(["--adopt-kopf", "--adopt-children"]))
            .await;
    for size in [3, 5, 1] {
        harness.set_spec("w", json!({"size": size})).await;
        harness.widgets().until("w", |widget| widget["status"]["workers"] == size).await.unwrap();
        let now = workers().await;
        assert_eq!(now.len(), size);
        assert!(size == 1 || kopfs.iter().all(|worker| now.contains(worker)));
    }
    assert_eq!(program.complaints(), [""; 0]);
}
