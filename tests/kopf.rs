//! Taking over from real kopf, and living beside it.

use std::path::Path;

use operator_runtime::Kopf;
use operator_tests::*;

use crate::{fixture_in, outcome};

const BASE: &str = "kopf.zalando.org/last-handled-configuration";
const KOPFS_FINALIZER: &str = "kopf.zalando.org/KopfFinalizerMarker";

fn start_kopf(scene: &Scene) -> Program {
    start_kopf_with(scene, "kopf_operator.py")
}

fn start_kopf_with(scene: &Scene, script: &str) -> Program {
    let kopf = Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name("python/bin/kopf");
    assert!(kopf.exists(), "kopf is not installed; `cargo xtask test` installs it");
    let mut command = Program::command(kopf);
    command.args([
        "run",
        "--standalone",
        "--namespace",
        &scene.namespace,
        &format!("{}/support/{script}", env!("CARGO_MANIFEST_DIR")),
    ]);
    command.env("KUBECTL", scene.plane.kubectl().unwrap().get_program());
    Program::spawn(
        command.env("KUBECONFIG", scene.user.kubeconfig()).env("PYTHONDONTWRITEBYTECODE", "1"),
    )
}

fn annotations(object: &Value) -> String {
    object["metadata"]["annotations"].to_string()
}

async fn until_handled_by_kopf(scene: &Scene<'_>, name: &str, size: u32) {
    let is_handled = |widget: &Value| {
        widget["metadata"]["annotations"][BASE]
            .as_str()
            .is_some_and(|base| base.contains(&format!("\"size\":{size}")))
            && !annotations(widget).contains("started")
    };
    scene.widgets.until(name, is_handled).await.unwrap();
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
        let scene = scene!();
        let mut kopf = start_kopf(&scene);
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
            scene.create(name, json!({"metadata": {"annotations": {"note": "a user's"}}, "spec": {"size": 1, "mode": name}})).await;
        }
        for name in &names[..6] {
            until_handled_by_kopf(&scene, name, 1).await;
        }
        scene.set_spec("stuck-in-update", json!({"size": 500})).await;
        scene.set_spec("reverted", json!({"size": 500})).await;
        scene.widgets.delete("stuck-in-delete").await.unwrap();
        for name in ["stuck-in-update", "reverted", "stuck-in-delete", "stuck-in-create"] {
            scene
                .widgets
                .until(name, |widget| {
                    ["no capacity", "still draining"]
                        .iter()
                        .any(|error| annotations(widget).contains(error))
                })
                .await
                .unwrap();
        }
        scene
            .widgets
            .until("stuck-in-create", |widget| widget["status"]["provision/disk"] == "disk-1")
            .await
            .unwrap();
        scene
            .widgets
            .until("reverted", |widget| annotations(widget).contains("stopped"))
            .await
            .unwrap();
        kopf.kill();
        scene.set_spec("edited", json!({"size": 2})).await;
        scene.set_spec("reverted", json!({"size": 1})).await;
        scene.widgets.delete("deleted-since").await.unwrap();
        scene.create("new", json!({})).await;

        let before = scene.widgets.list().await.unwrap();
        let (_, preview) =
            outcome(fixture_in(&scene, "stubborn").args(["inspect", "--adopt-kopf"]));
        assert_says!(
            preview,
            "it counts as created; ours is the finalizer",
            "its creation is unfinished",
            "resize/update/spec.size"
        );
        assert_eq!(scene.widgets.list().await.unwrap(), before);

        let operator = scene.run(scene.operator().adopt_kopf(Kopf::default())).await;
        for name in ["stuck-in-delete", "deleted-since"] {
            scene.widgets.until_gone(name).await.unwrap();
        }
        for name in ["handled", "edited", "stuck-in-update", "reverted", "stuck-in-create", "new"] {
            scene
                .widgets
                .until(name, |widget| {
                    record(widget)["handlers"]["provision/create"]["done"] == true
                })
                .await
                .unwrap();
            scene.until_recorded(name, "resize/update/spec.size").await;
            let widget = scene.until_recorded(name, "audit/update").await;
            assert!(
                finalizers(&widget) == [FINALIZER] && !annotations(&widget).contains("kopf"),
                "{widget}"
            );
        }
        operator.stop().await;
        let mut runs = scene.journal.lines();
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
        let _operator = scene.start().await;
        scene.widgets.delete_all().await.unwrap();
        until("all to be gone", async || {
            scene.widgets.list().await.unwrap().is_empty().then_some(())
        })
        .await
        .unwrap();
        assert_eq!(
            (scene.journal.lines().len(), scene.complaints()),
            (wanted.len() + 6, Vec::new())
        );
    }

    #[tokio::test]
    async fn a_state_that_cannot_be_read_holds_the_object_and_never_creates_it() {
        let scene = scene!();
        let states = [
            json!({BASE: "{\"spec\": {\"password\": \"hunter2"}),
            json!({"db.example.com/kopf-managed": "yes", "db.example.com/last": "{\"spec\":{}}\n"}),
            json!({"kopf.zalando.org/resize": "{\"started\":\"now\",\"purpose\":\"update\"}"}),
        ];
        for (n, state) in states.iter().enumerate() {
            scene
                .create(
                    &format!("w{n}"),
                    json!({"metadata": {"annotations": state, "finalizers": [KOPFS_FINALIZER]}}),
                )
                .await;
        }
        let _operator = scene.run(scene.operator().adopt_kopf(Kopf::default())).await;
        until("a warning for each", async || (scene.complaints().len() == 3).then_some(()))
            .await
            .unwrap();
        assert_says!(
            scene.log(),
            "is not a JSON object",
            "`Kopf::other_operator`",
            "past its creation"
        );
        assert!(scene.writes().await.is_empty() && !scene.log().contains("hunter2"));

        scene
            .widgets
            .patch("w0", json!({"metadata": {"annotations": {BASE: "{\"spec\":{}}"}}}))
            .await
            .unwrap();
        scene.until_recorded("w0", "provision/create").await;
        scene.widgets.delete("w1").await.unwrap();
        scene.widgets.until_gone("w1").await.unwrap();
        assert_eq!(scene.journal.lines(), ["deprovision w1"]);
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
    async fn an_invalid_object_is_adopted_an_unneeded_finalizer_dropped_and_another_operators_object_left()
     {
        let scene = scene!();
        let metadata = |labels| json!({"labels": labels, "annotations": {BASE: "{}"}, "finalizers": ["a.example.com/first", KOPFS_FINALIZER]});
        let theirs = scene.create("theirs", json!({"metadata": metadata(json!({}))})).await;
        scene
            .create(
                "invalid",
                json!({"metadata": metadata(json!({"ours": ""})), "spec": {"size": 101}}),
            )
            .await;
        // Held back until the webhook is in force.
        let proxy = FaultProxy::start(scene.plane).await.unwrap();
        let unseen = proxy.inject(Fault::refuse().on(|request| request.uri.contains("/widgets")));
        let operator = scene
            .operator()
            .adopt_kopf(Kopf::default())
            .webhook_url(format!("https://{}", free_address()));
        let operator = scene.spawn(operator, proxy.client(&scene.user).unwrap());
        until("a denial", async || {
            scene.widgets.patch("invalid?dryRun=All", json!({"spec": {"size": 102}})).await.err()
        })
        .await
        .unwrap();
        unseen.until_fired().await;
        drop(unseen);
        assert_eq!(
            finalizers(&scene.until_recorded("invalid", "provision/create").await),
            ["a.example.com/first"]
        );
        operator.stop().await;
        assert_eq!(
            (scene.widgets.get("theirs").await.unwrap(), scene.journal.count("")),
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
        let scene = scene!();
        let kopf = start_kopf(&scene);
        for name in ["a", "b"] {
            scene.create(name, json!({"spec": {"size": 1}})).await;
            until_handled_by_kopf(&scene, name, 1).await;
        }
        let _operator = scene.start().await;
        scene.until_recorded("a", "note/create").await;
        for size in [2, 3] {
            scene.set_spec("a", json!({"size": size})).await;
            scene.journal.until(&format!("Update a {size}")).await;
            scene.until_recorded("a", "note/update").await;
            until_handled_by_kopf(&scene, "a", size).await;
        }
        let shared = scene.until_recorded("b", "note/create").await;
        assert_eq!(
            (
                finalizers(&shared),
                &shared["metadata"]["annotations"]["test.example.com/kopf-managed"]
            ),
            (vec![KOPFS_FINALIZER], &json!("yes"))
        );
        assert_eq!(
            (kopf.log().matches("audited").count(), scene.journal.count("Update")),
            (2, 2),
            "{}",
            kopf.log()
        );
        assert!(matches!(&scene.complaints()[..], [warning] if warning.contains("--adopt-kopf")));

        drop(kopf);
        scene.create("ours-alone", json!({})).await;
        assert!(
            !annotations(&scene.until_recorded("ours-alone", "note/create").await).contains("kopf")
        );
    }
}

#[tokio::test]
async fn kopfs_three_workers_are_still_three_and_scale_to_five_and_to_one() {
    let scene = scene!();
    let mut kopf = start_kopf_with(&scene, "kopf_workers.py");
    scene.create("w", json!({"spec": {"size": 3}})).await;
    until_handled_by_kopf(&scene, "w", 3).await;
    kopf.stop().await;
    let workers = async || {
        let all = scene.at("/api/v1/namespaces/NS/configmaps").list().await.unwrap();
        all.into_iter().map(|mut worker| worker["metadata"]["uid"].take()).collect::<Vec<_>>()
    };
    let kopfs = workers().await;
    let (_, preview) = outcome(fixture_in(&scene, "workers").args([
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
        Program::start(fixture_in(&scene, "workers").args(["--adopt-kopf", "--adopt-children"]))
            .await;
    for size in [3, 5, 1] {
        scene.set_spec("w", json!({"size": size})).await;
        scene.widgets.until("w", |widget| widget["status"]["workers"] == size).await.unwrap();
        let now = workers().await;
        assert_eq!(now.len(), size);
        assert!(size == 1 || kopfs.iter().all(|worker| now.contains(worker)));
    }
    assert_eq!(program.complaints(), [""; 0]);
}
