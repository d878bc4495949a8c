//! One operator, built against the last release and against the working tree. The two builds
//! overlap in a rolling update, and again in its rollback.
//!
//! The operator is the fixture's module `rolling`, so only the released build is compiled here.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
    sync::OnceLock,
    time::SystemTime,
};

use operator_tests::*;

use super::{ALONE, command, profiles, run, target};

const RELEASED_COMMIT: &str = "586da0e8087b6d390f26032162db833cbfe0748c";
const WORKING_TREE: &str = env!("CARGO_BIN_EXE_fixture");
/// Writes have come to rest if there has been none for this long.
const REST: Duration = Duration::from_secs(3);

const MAIN: &str = r#"mod rolling;

#[tokio::main]
async fn main() -> std::process::ExitCode {
    operator_runtime::Operator::new("test.example.com").cli().await
}
"#;

/// Builds the operator against the released commit, and returns its executable.
fn build_released() -> PathBuf {
    let lookup = command(root(), "git").args(["cat-file", "-e", RELEASED_COMMIT]).output().unwrap();
    assert!(
        lookup.status.success(),
        "this clone lacks the released commit {RELEASED_COMMIT}; if the clone is shallow, run \
         `git fetch --unshallow`"
    );
    // The dependencies, their features and their versions are those of the other outside crates,
    // so only the three crates of the released SDK are compiled anew, and with no optimisation.
    let profiles = profiles().replace("operator-core.opt-level = 1", "operator-core.opt-level = 0");
    let repository = root().display();
    let manifest = format!(
        r#"[package]
name = "released"
edition = "2024"

[workspace]

[dependencies]
k8s-openapi = {{ version = "0.29", features = ["earliest", "schemars"] }}
operator-runtime = {{ git = "file://{repository}", rev = "{RELEASED_COMMIT}" }}
serde = {{ version = "1", features = ["derive"] }}
tokio = {{ version = "1", features = ["macros", "rt-multi-thread"] }}

{profiles}"#
    );
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("released");
    fs::create_dir_all(folder.join("src")).unwrap();
    fs::write(folder.join("Cargo.toml"), manifest).unwrap();
    fs::copy(root().join("Cargo.lock"), folder.join("Cargo.lock")).unwrap();
    fs::write(folder.join("src/main.rs"), MAIN).unwrap();
    fs::write(folder.join("src/rolling.rs"), include_str!("../support/fixture/rolling.rs"))
        .unwrap();
    run(&folder, env!("CARGO"), &["build"]);
    target().join("debug/released")
}

/// The calls of create, update and delete handlers that a process has printed.
fn calls_of(program: &Program) -> Vec<String> {
    let log = program.log();
    log.lines().filter_map(|line| line.strip_prefix("call: ")).map(str::to_owned).collect()
}

struct Rollout {
    harness: Harness,
    /// The flags of each process.
    flags: Vec<String>,
    /// The call that each change so far must have led to.
    changes: BTreeSet<String>,
    rounds: u32,
}

impl Rollout {
    /// Starts a process, and does not wait for it.
    fn spawn(&self, executable: impl AsRef<Path>) -> Program {
        let mut command = Program::command(executable);
        command
            .args(&self.flags)
            .env("FIXTURE", "rolling")
            .env("KUBECONFIG", self.harness.user().kubeconfig())
            .env("OPERATOR_NAMESPACE", self.harness.namespace());
        Program::spawn(&mut command)
    }

    /// Creates the Widgets that the rounds begin with. `untouched` never changes again.
    async fn begin(&mut self) {
        for name in ["untouched", "edited", "w0"] {
            self.harness.create(name, json!({})).await;
            self.changes.insert(format!("create {name}"));
            self.until_handled(name, None).await;
        }
    }

    /// Creates a Widget, edits another, and deletes the Widget of the round before. Returns when
    /// all three changes have been handled.
    async fn round(&mut self) {
        let deleted = format!("w{}", self.rounds);
        self.rounds += 1;
        let size = self.rounds;
        let created = format!("w{size}");
        self.harness.create(&created, json!({})).await;
        self.harness.set_spec("edited", json!({"size": size})).await;
        self.harness.widgets().delete(&deleted).await.unwrap();
        self.changes.extend([
            format!("create {created}"),
            format!("update edited {size}"),
            format!("delete {deleted} id-{deleted}"),
        ]);

        self.until_handled(&created, None).await;
        self.until_handled("edited", Some(size)).await;
        self.harness.widgets().until_gone(&deleted).await.unwrap();
    }

    /// Waits until the Widget has each handler's result, and its child has its size. `edited_to` is
    /// `None` for a Widget that was never edited.
    async fn until_handled(&self, name: &str, edited_to: Option<u32>) {
        let size = edited_to.unwrap_or(0);
        let is_handled = |widget: &Value| {
            let status = &widget["status"];
            let handlers = &record(widget)["handlers"];
            let ready = condition(widget, "Ready");
            status["id"] == format!("id-{name}")
                && status["size"] == json!(edited_to)
                && status["served"] == size
                && ready["status"] == "True"
                && ready["observedGeneration"] == widget["metadata"]["generation"]
                && handlers["provision/create"]["done"] == true
                && handlers["resize/update"]["open"].is_null()
        };
        self.harness.widgets().until(name, is_handled).await.unwrap();
        let maps = self.harness.at("/api/v1/namespaces/NS/configmaps");
        let size = size.to_string();
        maps.until(name, |map| map["data"]["size"] == size).await.unwrap();
    }

    /// Waits until nothing but Leases is written any more, and checks that the results are still
    /// there.
    async fn until_at_rest(&self) {
        until("the writes to come to rest", async || {
            let since = SystemTime::now() - REST;
            let mut requests = self.harness.requests().await;
            requests.retain(|request| request.is_write() && request.resource != "leases");
            requests.iter().all(|write| write.time < since).then_some(())
        })
        .await
        .unwrap();
        self.until_handled("untouched", None).await;
        self.until_handled("edited", Some(self.rounds)).await;
    }

    /// Replaces `old` as a Deployment does, with a round of changes in each phase. Returns the new
    /// process.
    async fn replace(&mut self, old: &mut Program, executable: impl AsRef<Path>) -> Program {
        let finished = self.changes.clone();
        let new = self.spawn(executable);
        self.round().await;
        new.until_health("/readyz", 200, "").await;
        self.round().await;
        self.until_at_rest().await;

        tokio::join!(old.stop(), self.round());
        self.round().await;
        self.until_at_rest().await;
        for call in calls_of(&new) {
            assert!(!finished.contains(&call), "{call} had finished, and ran again");
        }
        new
    }
}

#[derive(PartialEq)]
enum Election {
    Leader,
    /// While two processes overlap, each of them handles each change. One that finds the other's
    /// unfinished attempt in the record may even handle that change twice.
    Off,
}

async fn roll_out_and_back(election: Election) {
    static RELEASED: OnceLock<PathBuf> = OnceLock::new();
    let _alone = ALONE.lock().await;
    let released = RELEASED.get_or_init(build_released);
    let harness = harness!();
    let mut flags = vec![format!("--own-namespace={}", harness.namespace())];
    if election == Election::Leader {
        flags.push("--leader-elect".into());
    }
    let mut rollout = Rollout { harness, flags, changes: BTreeSet::new(), rounds: 0 };

    let mut first = rollout.spawn(released);
    rollout.begin().await;
    rollout.round().await;
    let mut next = rollout.replace(&mut first, WORKING_TREE).await;
    let rolled_back = rollout.replace(&mut next, released).await;

    let mut all_calls = Vec::new();
    for program in [&first, &next, &rolled_back] {
        let calls = calls_of(program);
        assert_says!(calls.join("\n"), "create", "update", "delete");
        all_calls.extend(calls);
    }
    all_calls.sort();
    if election == Election::Off {
        all_calls.dedup();
    }
    assert_eq!(all_calls, Vec::from_iter(rollout.changes));
}

#[tokio::test]
async fn with_an_election_each_change_is_handled_once_through_an_update_and_its_rollback() {
    roll_out_and_back(Election::Leader).await;
}

#[tokio::test]
async fn without_an_election_nothing_is_lost_and_nothing_finished_runs_again() {
    roll_out_and_back(Election::Off).await;
}
