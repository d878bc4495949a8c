//! `Harness::explore` finds each planted bug, and passes its repair.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use operator_testkit::HarnessBuilder;
use operator_tests::*;
use parking_lot::Mutex;
use serde_json::from_value;

use super::planted::{Planted, TURNS};

/// The fake of an outside system: the volumes of each namespace.
static VOLUMES: Mutex<BTreeMap<String, Vec<String>>> = Mutex::new(BTreeMap::new());

fn with_volumes<T>(namespace: &str, change: impl FnOnce(&mut Vec<String>) -> T) -> T {
    change(VOLUMES.lock().entry(namespace.into()).or_default())
}

fn make_volume(widget: &Widget, key: String) {
    with_volumes(&widget.namespace().unwrap(), |all| {
        all.extend((!all.contains(&key)).then_some(key))
    });
}

fn volumes(expected: usize) -> HarnessBuilder {
    builder().invariant(async move |harness| {
        let found = with_volumes(harness.namespace(), |all| all.len());
        ensure!(found == expected, "there are {found} volumes");
        Ok(())
    })
}

fn builder() -> HarnessBuilder {
    Harness::builder().given(crd("Widget", json!({}), json!({})).to_string())
}

fn operator(module: &'static str, planted: bool) -> impl Fn() -> Operator + Send + Sync + 'static {
    move || {
        Operator::new(OPERATOR)
            .module(format!("{}::{module}", module_path!()))
            .state(Planted(planted))
    }
}

fn maps(widget: &Widget, client: Client) -> Api<ConfigMap> {
    Api::namespaced(client, &widget.namespace().unwrap())
}

fn random() -> String {
    format!("{:x}", fastrand::u128(..))
}

fn secret(name: &str, password: &str) -> Result<Secret> {
    Ok(from_value(json!({"metadata": {"name": name}, "stringData": {"password": password}}))?)
}

async fn create(harness: &Harness) -> Result<()> {
    harness
        .apply(
            "{apiVersion: test.example.com/v1, kind: Widget, metadata: {name: w}, spec: {size: 1}}",
        )
        .await?;
    Ok(harness.settle().await?)
}

async fn create_and_resize(harness: &Harness) -> Result<()> {
    create(harness).await?;
    harness.objects::<Widget>().patch("w", json!({"spec": {"size": 2}})).await?;
    Ok(harness.settle().await?)
}

async fn create_and_delete(harness: &Harness) -> Result<()> {
    create(harness).await?;
    harness.objects::<Widget>().delete("w").await?;
    Ok(harness.until_gone::<Widget>("w").await?)
}

/// The report for the bug, once the repair has passed.
async fn report(
    builder: HarnessBuilder,
    module: &'static str,
    scenario: impl AsyncFn(&Harness) -> Result<()>,
) -> String {
    let _turn = TURNS.acquire().await;
    builder.clone().explore(operator(module, false), &scenario).await.unwrap();
    builder.explore(operator(module, true), &scenario).await.unwrap_err().to_string()
}

mod generated_name {
    use super::*;

    #[on::create]
    async fn make(widget: &Widget, client: Client, planted: State<Planted>) -> Result<()> {
        let maps = maps(widget, client);
        if planted.0 || maps.list(&Default::default()).await?.items.is_empty() {
            maps.create(
                &Default::default(),
                &from_value(json!({"metadata": {"generateName": "w-"}}))?,
            )
            .await?;
        }
        Ok(())
    }

    #[tokio::test]
    async fn a_child_is_made_twice() {
        assert_says!(
            report(builder(), "generated_name", create).await,
            "With a crash after create configmaps * #1:\n  configmaps w-",
            "it created 2 configmaps, and a clean run 1"
        );
    }
}

mod generated_names {
    use super::*;

    #[on::create]
    async fn make(widget: &Widget, client: Client) -> Result<()> {
        let (maps, prefix) = (maps(widget, client), format!("{}-", widget.name_any()));
        if !maps
            .list(&Default::default())
            .await?
            .iter()
            .any(|map| map.name_any().starts_with(&prefix))
        {
            maps.create(
                &Default::default(),
                &from_value(json!({"metadata": {"generateName": prefix}}))?,
            )
            .await?;
        }
        Ok(())
    }

    /// It writes only after a restart, to a kind that the scenario does not touch.
    #[on::resume]
    async fn check(widget: &Widget, client: Client) -> Result<()> {
        let secrets = Api::<Secret>::namespaced(client, &widget.namespace().unwrap());
        secrets.patch("given", &Default::default(), &kube::api::Patch::Merge(json!({}))).await?;
        Ok(())
    }

    #[tokio::test]
    async fn neither_their_order_nor_a_write_that_changes_nothing_is_a_finding() {
        let _turn = TURNS.acquire().await;
        let runs = std::cell::Cell::new(0);
        let scenario = async |harness: &Harness| {
            for name in if runs.replace(runs.get() + 1) < 2 { ["a", "b"] } else { ["b", "a"] } {
                harness
                    .apply(&format!(
                        "{{apiVersion: test.example.com/v1, kind: Widget, metadata: {{name: \
                         {name}}}, spec: {{}}}}"
                    ))
                    .await?;
                harness.settle().await?;
            }
            Ok(())
        };
        let builder = builder()
            .given("{apiVersion: v1, kind: Secret, metadata: {name: given}}")
            .max_fault_points(4);
        builder.explore(operator("generated_names", false), scenario).await.unwrap();
    }
}

mod password {
    use super::*;

    #[on::create]
    async fn make(
        _widget: &Widget,
        secrets: Children<Secret>,
        planted: State<Planted>,
    ) -> Result<()> {
        match planted.0 {
            true => secrets.apply(secret("w", &random())?).await?,
            false => secrets.ensure("w", || secret("w", &random())).await?,
        };
        Ok(())
    }

    #[tokio::test]
    async fn it_is_made_twice() {
        let report = report(builder(), "password", create).await;
        let manual = include_str!("../../docs/explore.md").split("```text\n").nth(1).unwrap();
        assert_eq!(report.split(" cargo test").next(), manual.split(" cargo test").next());
    }

    /// It runs itself as another process, which has the variable.
    #[tokio::test]
    async fn a_replay_gives_the_same_failure_in_one_run() {
        const POINT: &str = "a lost reply to patch secrets w #1";
        if std::env::var_os("OPERATOR_TESTKIT_REPLAY").is_some() {
            return builder().explore(operator("password", true), create).await.unwrap();
        }
        let _turn = TURNS.acquire().await;
        let replay = |point: &str| {
            let mut command = std::process::Command::new(std::env::current_exe().unwrap());
            command.args(["--exact", std::thread::current().name().unwrap()]);
            crate::outcome(command.env("OPERATOR_TESTKIT_REPLAY", point)).1
        };
        assert_says!(
            replay(POINT),
            "trying 1 fault point",
            format!("With {POINT}:\n  secrets w: data.password was made again")
        );
        assert_says!(
            replay("a crash before delete pods none #1"),
            "no run came to its fault point"
        );
        assert_says!(replay("a flood"), "is no fault point");
    }
}

mod two_passwords {
    use super::*;

    #[on::create]
    async fn make(
        _widget: &Widget,
        secrets: Children<Secret>,
        planted: State<Planted>,
    ) -> Result<()> {
        let made = random();
        let stored =
            secrets.ensure("server", || secret("", &made)).await?.data.unwrap()["password"]
                .0
                .clone();
        let password = if planted.0 { made } else { String::from_utf8(stored)? };
        secrets.ensure("client", || secret("", &password)).await?;
        Ok(())
    }

    #[tokio::test]
    async fn they_differ() {
        let report = report(builder(), "two_passwords", create).await;
        assert_says!(
            report,
            "secrets server #1:",
            "data.password of secrets client differs from data.password of secrets server"
        );
    }
}

mod no_key {
    use super::*;

    #[on::create]
    async fn make(widget: &Widget, attempt: Attempt, planted: State<Planted>) -> Value {
        make_volume(widget, if planted.0 { random() } else { attempt.idempotency_key().into() });
        json!({"made": true})
    }

    #[tokio::test]
    async fn an_outside_call_is_made_twice() {
        let report = report(volumes(1), "no_key", create).await;
        assert_says!(
            report,
            "With a crash before patch widgets.test.example.com/status w #1:",
            "there are 2 volumes"
        );
    }
}

mod early_status {
    use super::*;

    #[on::reconcile]
    async fn make(
        widget: &Widget,
        client: Client,
        children: Children<ConfigMap>,
        planted: State<Planted>,
    ) -> Result<Value> {
        let done = json!({"done": true});
        if widget.status.as_ref() != Some(&done) {
            if planted.0 {
                let widgets = Api::<Widget>::namespaced(client, &widget.namespace().unwrap());
                widgets
                    .patch_status(
                        "w",
                        &Default::default(),
                        &kube::api::Patch::Merge(json!({"status": done})),
                    )
                    .await?;
            }
            children.apply(from_value(json!({"metadata": {"name": "work"}}))?).await?;
        }
        Ok(done)
    }

    #[tokio::test]
    async fn the_work_is_never_done() {
        let report = report(builder(), "early_status", create).await;
        assert_says!(
            report,
            "With a crash after patch widgets.test.example.com/status w #1:",
            "configmaps work is missing"
        );
    }
}

mod stale_cache {
    use super::*;

    /// The namespaces of the two runs with no fault.
    static CLEAN_RUNS: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

    /// Gives each Widget the next free port.
    #[on::create(concurrency = 1)]
    async fn assign(
        widget: &Widget,
        cache: Cache<ConfigMap>,
        widgets: Cache<Widget>,
        client: Client,
        planted: State<Planted>,
    ) -> Result<Value> {
        let maps = maps(widget, client);
        if maps.get_opt(&widget.name_any()).await?.is_none() {
            let mut taken = maps.list(&Default::default()).await?.items.len();
            if planted.0 {
                // The bug must not show in the clean runs, however slow their watch is.
                let is_clean_run = CLEAN_RUNS.lock().contains(&widget.namespace().unwrap());
                while is_clean_run && cache.list().len() < taken {
                    tokio::time::sleep(Duration::from_millis(10)).await;
                }
                taken = cache.list().len();
            }
            let map = json!({
                "metadata": {"name": widget.name_any()},
                "data": {"port": (8000 + taken).to_string()},
            });
            maps.create(&Default::default(), &from_value(map)?).await?;
        }
        // A watch is held back only while the operator is busy.
        while widgets.list().len() < 2 {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        Ok(json!({"done": true}))
    }

    async fn two(harness: &Harness) -> Result<()> {
        for name in ["a", "b"] {
            harness
                .apply(&format!(
                    "{{apiVersion: test.example.com/v1, kind: Widget, metadata: {{name: {name}}}, \
                     spec: {{}}}}"
                ))
                .await?;
            harness.until::<ConfigMap>(name, |_| true).await?;
        }
        for name in ["a", "b"] {
            harness.until::<Widget>(name, |widget| widget.status.is_some()).await?;
        }
        Ok(())
    }

    #[tokio::test]
    async fn a_port_is_given_out_twice() {
        let _turn = TURNS.acquire().await;
        builder().explore(operator("stale_cache", false), two).await.unwrap();

        // The clean runs come first. The late watch is the next, so no other run is reported.
        let scenario = async |harness: &Harness| {
            if CLEAN_RUNS.lock().len() < 2 {
                CLEAN_RUNS.lock().insert(harness.namespace().into());
            }
            two(harness).await
        };
        let report = builder().explore(operator("stale_cache", true), scenario).await.unwrap_err();
        assert_says!(
            report,
            "With a late watch of configmaps:",
            r#"configmaps b: data.port is "8000", and in a clean run "8001""#
        );
    }
}

mod delete_then_create {
    use super::*;

    /// Keeps each size that there has been.
    #[on::reconcile]
    async fn keep(widget: &Widget, client: Client, planted: State<Planted>) -> Result<()> {
        let (maps, size) = (maps(widget, client), widget.spec.size.to_string());
        let old = maps.get_opt("sizes").await?;
        let mut data = old.iter().flat_map(|old| old.data.clone()).next().unwrap_or_default();
        if data.insert(format!("size{size}"), size).is_some() {
            return Ok(());
        }
        let new = from_value(json!({"metadata": {"name": "sizes"}, "data": data}))?;
        match old {
            Some(_) if !planted.0 => {
                return Ok(maps.replace("sizes", &Default::default(), &new).await.map(drop)?);
            }
            Some(_) => drop(maps.delete("sizes", &Default::default()).await?),
            None => {}
        }
        maps.create(&Default::default(), &new).await?;
        Ok(())
    }

    #[tokio::test]
    async fn state_is_lost() {
        let report = report(builder(), "delete_then_create", create_and_resize).await;
        assert_says!(
            report,
            "With a crash after delete configmaps sizes #1:",
            "data.size1 is absent"
        );
    }
}

mod missed_event {
    use super::*;

    #[on::create]
    async fn make(widget: &Widget) {
        make_volume(widget, "one".into());
    }

    #[on::event]
    async fn notice(widget: &Widget, attempt: Attempt, planted: State<Planted>) {
        if planted.0 && format!("{:?}", attempt.cause()).contains("Deleted") {
            with_volumes(&widget.namespace().unwrap(), Vec::clear);
        }
    }

    #[tokio::test]
    async fn nothing_is_cleaned_up() {
        let _turn = TURNS.acquire().await;
        let repaired =
            || operator("missed_event", false)().module(format!("{}_repaired", module_path!()));
        volumes(0).explore(repaired, create_and_delete).await.unwrap();
        let report = volumes(0)
            .explore(operator("missed_event", true), create_and_delete)
            .await
            .unwrap_err();
        assert_says!(
            report,
            "With downtime during delete widgets.test.example.com w #1:",
            "there are 1 volumes"
        );
    }
}

mod missed_event_repaired {
    use super::*;

    #[on::delete]
    async fn clean_up(widget: &Widget) {
        with_volumes(&widget.namespace().unwrap(), Vec::clear);
    }
}

mod restless {
    use super::*;

    #[on::reconcile]
    async fn stamp(widget: &Widget, planted: State<Planted>) -> Value {
        let known = widget.status.as_ref().filter(|_| !planted.0).cloned();
        known.unwrap_or(json!({"since": std::time::UNIX_EPOCH.elapsed().unwrap().as_secs()}))
    }

    #[tokio::test]
    async fn each_restart_writes() {
        let report = report(builder(), "restless", create).await;
        assert_says!(
            report,
            "With no fault:\n  one more restart changes widgets.test.example.com w: status.since \
             from"
        );
        let _turn = TURNS.acquire().await;
        builder()
            .ignore("status.since")
            .max_fault_points(2)
            .explore(operator("restless", true), create)
            .await
            .unwrap();
    }
}

mod guarded {
    use super::*;

    #[on::mutate]
    async fn default_mode(_widget: &Widget, edit: Edit) {
        edit.merge(json!({"spec": {"mode": "safe"}}));
    }

    #[on::create]
    async fn copy(widget: &Widget) -> Value {
        json!({"mode": widget.spec.mode})
    }

    #[tokio::test]
    async fn an_edit_waits_for_the_webhook_of_an_operator_that_is_down() {
        let _turn = TURNS.acquire().await;
        let scenario = async |harness: &Harness| {
            let widget = json!({
                "apiVersion": "test.example.com/v1",
                "kind": "Widget",
                "metadata": {"name": "w"},
                "spec": {},
            });
            harness.objects::<Widget>().create(widget).await?;
            Ok(())
        };
        builder().explore(operator("guarded", false), scenario).await.unwrap();
    }
}

#[tokio::test]
async fn a_scenario_that_explores_nothing_says_why() {
    let _turn = TURNS.acquire().await;
    let sound = || operator("password", false);
    let said = |result: Result<(), operator_testkit::Error>| result.unwrap_err().to_string();
    assert_says!(
        said(builder().explore(sound(), async |_| bail!("no luck")).await),
        "With no fault:\n  the scenario fails: no luck"
    );
    assert_says!(
        said(builder().explore(sound(), async |_| panic!("boom")).await),
        "the scenario fails: boom"
    );
    let hasty = builder().patience(Duration::from_millis(400));
    assert_says!(
        said(hasty.explore(sound(), async |_| std::future::pending().await).await),
        "has not ended after 2s"
    );
    assert_says!(
        said(builder().explore(sound(), async |_| Ok(())).await),
        "the operator wrote nothing"
    );
    assert_says!(
        said(builder().ignore("a..b").explore(sound(), create).await),
        "is not a field path"
    );

    let runs = std::cell::Cell::new(0);
    let wavering = async |harness: &Harness| {
        if runs.replace(runs.get() + 1) == 1 {
            harness.apply("{apiVersion: v1, kind: ConfigMap, metadata: {name: extra}}").await?;
        }
        create(harness).await
    };
    assert_says!(
        said(builder().explore(sound(), wavering).await),
        "end differently:\n  configmaps extra exists"
    );
    let outside = async |harness: &Harness| {
        Ok(harness.apply("{apiVersion: v1, kind: Namespace, metadata: {name: outside}}").await?)
    };
    assert_says!(
        said(builder().explore(sound(), outside).await),
        "namespaces outside",
        "own_control_plane"
    );
}

mod clock {
    use super::*;

    #[on::timer(interval = "1h")]
    async fn tick(_widget: &Widget) {}

    #[on::create(backoff = "10m")]
    async fn fail_once(_widget: &Widget, attempt: Attempt) -> Result<()> {
        ensure!(attempt.last_error().is_some(), "not yet");
        Ok(())
    }

    #[on::reconcile]
    async fn poll(_widget: &Widget) -> Requeue {
        Requeue::after(Duration::from_secs(24 * 3600))
    }

    #[on::daemon]
    async fn nap(_widget: &Widget, stop: Stop) {
        stop.sleep(Duration::from_secs(48 * 3600)).await;
    }

    #[tokio::test]
    async fn advance_brings_on_a_back_off_a_timer_a_requeue_and_the_end_of_a_sleep() -> Result<()> {
        let harness = builder().start(operator("clock", false)).await?;
        harness
            .apply("{apiVersion: test.example.com/v1, kind: Widget, metadata: {name: w}, spec: {}}")
            .await?;
        let advance = async |harness: &Harness, minutes: u64| {
            harness.advance(Duration::from_secs(60 * minutes)).await.unwrap();
            ["fail_once", "tick", "poll"].map(|name| harness.calls_of(name).len())
        };
        assert_eq!(advance(&harness, 1).await[0], 1);
        assert_eq!(advance(&harness, 20).await, [2, 1, 1]);
        assert_eq!(advance(&harness, 61).await, [2, 2, 1]);
        assert_eq!(advance(&harness, 24 * 60).await, [2, 3, 2]);
        harness.restart().await?;
        let ended = harness.calls_of("nap").len();
        until("the daemon's sleep to end", async || {
            advance(&harness, 49 * 60).await;
            (harness.calls_of("nap").len() > ended).then_some(())
        })
        .await?;
        Ok(())
    }
}
