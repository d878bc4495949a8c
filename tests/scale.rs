//! Thousands of objects. One test runs at a time, each on a control plane of its own.

use std::sync::atomic::{AtomicUsize, Ordering};

use operator_tests::*;

static ALONE: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
const LONG: Duration = Duration::from_secs(400);

async fn until_true(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    until_within(LONG, what, async || holds().await.then_some(())).await.unwrap();
}

#[tokio::test]
async fn kill_9_in_mid_backlog_loses_no_result_and_a_restart_writes_nothing() {
    let (_alone, plane) = (ALONE.lock().await, Arc::new(ControlPlane::start().await.unwrap()));
    let harness = harness!(plane.clone());
    harness.create_many(2000).await;
    let mut command = Program::command(env!("CARGO_BIN_EXE_fixture"));
    command.env("KUBECONFIG", harness.user().kubeconfig());
    let handled = |program: &Program| program.log().matches("handling").count();

    let mut first = Program::spawn(&mut command);
    until_true("a part of the backlog", async || handled(&first) >= 300).await;
    first.kill();
    assert!(handled(&first) < 2000);

    let mut second = Program::spawn(&mut command);
    let is_done = |widget: &Value| {
        widget["status"]["size"] == widget["spec"]["size"]
            && record(widget)["handlers"]["copy/create"]["done"] == true
    };
    until_true("the backlog", async || {
        handled(&first) + handled(&second) >= 2000
            && harness.widgets().list().await.unwrap().iter().all(is_done)
    })
    .await;
    second.stop().await;
    assert!(
        handled(&first) + handled(&second) <= 2000 + 32,
        "only the objects in flight are handled again"
    );

    let writes = harness.writes().await.len();
    harness.create("z-last", json!({})).await;
    let third = Program::spawn(command.args(["--concurrency", "1"]));
    harness.until_recorded("z-last", "copy/create").await;
    assert_eq!((handled(&third), harness.until_writes(writes + 2).await.len()), (1, writes + 2));
}

mod bad_apples {
    use super::*;

    #[on::create(backoff = "50ms")]
    async fn create(widget: &Widget, journal: Journal) -> Result<()> {
        match widget.spec.size {
            0 => panic!("boom"),
            1 => std::future::pending().await,
            10 => bail!("no"),
            _ => journal.note("done"),
        }
        Ok(())
    }

    #[tokio::test]
    async fn do_not_hold_up_the_other_objects() {
        let (_alone, plane) = (ALONE.lock().await, Arc::new(ControlPlane::start().await.unwrap()));
        let harness = harness!(plane.clone());
        harness.create_many(1000).await;
        // The hung handler never times out here, so the rest can only have finished beside it.
        let _running = harness
            .run(
                harness
                    .operator()
                    .concurrency(2)
                    .configure("create", |handler| handler.timeout(LONG * 2)),
            )
            .await;
        until_true("the other objects", async || harness.journal().count("done") == 997).await;
        assert_says!(harness.log(), "panicked: boom", "failed: no (attempt 2");
    }
}

mod timers {
    use super::*;

    const INTERVAL: Duration = Duration::from_secs(20);

    #[derive(Default)]
    struct Busy(bool);

    #[on::timer(interval = "20s", sharp)]
    async fn tick(_widget: &Widget, busy: Memo<Busy>, attempt: Attempt, journal: Journal) {
        let overlaps = std::mem::replace(&mut busy.lock().0, true);
        tokio::task::yield_now().await;
        busy.lock().0 = false;
        journal.note(if overlaps {
            "overlap".into()
        } else {
            format!(
                "tick {}",
                attempt.start().duration_since(std::time::UNIX_EPOCH).unwrap().as_secs()
            )
        });
    }

    #[tokio::test]
    async fn that_start_together_are_spread_over_their_interval() {
        let (_alone, plane) = (ALONE.lock().await, Arc::new(ControlPlane::start().await.unwrap()));
        let harness = harness!(plane.clone());
        harness.create_many(5000).await;
        let _running = harness.start_operator().await;
        until_true("a round and a half", async || harness.journal().count("tick") >= 7500).await;
        let mut seconds = harness.journal().lines();
        seconds.sort();
        let busiest = seconds.chunk_by(|one, other| one == other).map(<[_]>::len).max().unwrap();
        assert!(busiest < 4 * 5000 / INTERVAL.as_secs() as usize, "{busiest} ticks in one second");
        assert_eq!((harness.journal().count("overlap"), harness.writes().await.len()), (0, 0));
    }
}

mod churn {
    use super::*;

    const OBJECTS: usize = 10_000;
    static MEMOS: AtomicUsize = AtomicUsize::new(0);
    static DAEMONS: AtomicUsize = AtomicUsize::new(0);

    struct Counted(&'static AtomicUsize);

    impl Counted {
        fn new(count: &'static AtomicUsize) -> Self {
            count.fetch_add(1, Ordering::SeqCst);
            Self(count)
        }
    }

    impl Drop for Counted {
        fn drop(&mut self) {
            self.0.fetch_sub(1, Ordering::SeqCst);
        }
    }

    #[on::timer(interval = "1h")]
    async fn tick(_widget: &Widget, memo: Memo<Option<Counted>>) {
        *memo.lock() = Some(Counted::new(&MEMOS));
    }

    #[on::daemon]
    async fn daemon(_widget: &Widget, stop: Stop) {
        let _counted = Counted::new(&DAEMONS);
        stop.wait().await;
    }

    #[on::index]
    async fn by_size(widget: &Widget) -> (u32, ()) {
        (widget.spec.size, ())
    }

    #[on::probe]
    async fn alive_tasks() -> usize {
        tokio::runtime::Handle::current().metrics().num_alive_tasks()
    }

    #[on::probe]
    async fn indexed(index: Index<by_size>) -> usize {
        index.len()
    }

    #[tokio::test]
    async fn leaves_no_task_and_no_entry_behind() {
        let (alone, plane) = (ALONE.lock().await, Arc::new(ControlPlane::start().await.unwrap()));
        let harness = harness!(plane.clone());
        let _running = harness.start_operator().await;
        // The handlers' lines push the health server's address out of the log.
        let log_at_start = harness.log();
        let health = async || -> Value {
            let report = until("the probes", async || {
                let (code, body) = ask_health(&log_at_start, "/healthz").await?;
                (code == 200 && body.contains("indexed")).then_some(body)
            });
            serde_json::from_str(&report.await.unwrap()).unwrap()
        };
        let tasks = async || health().await["probes"]["alive_tasks"].as_u64().unwrap() as usize;
        let counts = async || {
            let health = health().await;
            json!([
                health["objects"],
                health["probes"]["indexed"],
                MEMOS.load(Ordering::SeqCst),
                DAEMONS.load(Ordering::SeqCst)
            ])
        };
        let before = tasks().await;
        harness.create_many(OBJECTS).await;
        until_true("every object's belongings", async || {
            counts().await == json!([OBJECTS, OBJECTS, OBJECTS, OBJECTS])
        })
        .await;
        assert!(tasks().await > OBJECTS);

        let delete = async |n| harness.widgets().delete(&format!("w{n}")).await.unwrap();
        futures::StreamExt::for_each_concurrent(futures::stream::iter(0..OBJECTS), 16, delete)
            .await;
        until_true("nothing to be left", async || counts().await == json!([0, 0, 0, 0])).await;
        // Each pooled connection is a task until it has been idle for a minute. The next test can
        // run meanwhile.
        drop(alone);
        until_true("the tasks to end", async || tasks().await <= before).await;
    }
}

#[tokio::test]
async fn two_hundred_namespaces_with_six_kinds_need_only_roles_and_few_files() {
    let (_alone, plane) = (ALONE.lock().await, Arc::new(ControlPlane::start().await.unwrap()));
    let harness = harness!(plane.clone());
    harness.user().allow(None, json!([])).await.unwrap();
    let (names, fixture) =
        ((0..200).map(|n| format!("team-{n}")).collect::<Vec<_>>(), env!("CARGO_BIN_EXE_fixture"));
    let mut rbac = Program::command(fixture);
    let roles = documents(
        &rbac
            .env("FIXTURE", "six_kinds")
            .args(["rbac", "--leader-elect=false", "-n", &names.join(",")])
            .output()
            .unwrap()
            .stdout,
    );
    assert!(roles.iter().all(|object| object["kind"] != "ClusterRole"));
    let roles = roles.iter().filter(|object| object["kind"] == "Role");
    let in_namespace = |name: &str, path: &str| harness.at(&path.replace("NS", name));
    let prepare = async |role: &Value| {
        let name = role["metadata"]["namespace"].as_str().unwrap();
        harness.at("/api/v1/namespaces").create(json!({"metadata": {"name": name}})).await.unwrap();
        let widget = json!({
            "apiVersion": "test.example.com/v1",
            "kind": "Widget",
            "metadata": {"name": "w"},
            "spec": {},
        });
        in_namespace(name, WIDGETS).create(widget).await.unwrap();
        if name != "team-0" {
            harness.user().allow(Some(name), role["rules"].clone()).await.unwrap();
        }
    };
    futures::StreamExt::for_each_concurrent(futures::stream::iter(roles), 16, prepare).await;
    let mut command = Program::command("/bin/sh");
    command.args(["-c", "ulimit -n 1024 && exec \"$@\"", "sh", fixture, "-n", &names.join(",")]);
    let program = Program::spawn(
        command.env("FIXTURE", "six_kinds").env("KUBECONFIG", harness.user().kubeconfig()),
    );
    for name in &names[1..] {
        in_namespace(name, WIDGETS)
            .until("w", |widget| widget["status"]["hasSecret"] == false)
            .await
            .unwrap();
    }
    let only_it_is_down = async || {
        let report: Value =
            serde_json::from_str(&ask_health(&program.log(), "/readyz").await?.1).unwrap();
        let (live, down): (Vec<_>, Vec<_>) =
            report["watches"].as_object()?.iter().partition(|(_, state)| *state == "live");
        let is_named = |(watch, state): &(&String, &Value)| {
            watch.ends_with(" in team-0") && state.to_string().contains("forbidden")
        };
        (live.len() == 199 * 6 && down.len() == 6 && down.iter().all(is_named)).then_some(())
    };
    until("/readyz to name the forbidden namespace", only_it_is_down).await.unwrap();
    for name in &names[1..] {
        in_namespace(name, "/api/v1/namespaces/NS/secrets")
            .create(json!({"metadata": {"name": "s"}}))
            .await
            .unwrap();
    }
    for name in &names[1..] {
        in_namespace(name, WIDGETS)
            .until("w", |widget| widget["status"]["hasSecret"] == true)
            .await
            .unwrap();
    }
    assert!(
        program.complaints().iter().all(|line| line.contains("team-0:")),
        "{:#?}",
        program.complaints()
    );
}
