//! One operator through all of its releases, with Helm, while a client edits its objects.
#![cfg(target_os = "linux")]

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    sync::atomic::{AtomicUsize, Ordering},
};

use operator_tests::*;
use parking_lot::Mutex;
use tempfile::TempDir;

const BINARY: &str = env!("CARGO_BIN_EXE_fixture");
const CRD_TEMPLATE: &str = "templates/customresourcedefinition-beams.beams.example.com.yaml";
const HOOK: &str = "test-example-com-check-crds";
/// The length of every Beam.
const LENGTH: u32 = 7;

#[track_caller]
fn succeed(command: &mut Command) {
    let output = command.output().unwrap();
    let said = [output.stdout, output.stderr].concat();
    assert!(output.status.success(), "{command:?}:\n{}", String::from_utf8_lossy(&said));
}

/// What the Job controller writes once the Job's only pod has ended.
fn final_job_status(has_succeeded: bool) -> Value {
    let time = "2027-01-01T00:00:00Z";
    let conditions = |types: [&str; 2]| types.map(|it| json!({"type": it, "status": "True"}));
    if has_succeeded {
        let conditions = conditions(["SuccessCriteriaMet", "Complete"]);
        json!({"startTime": time, "completionTime": time, "succeeded": 1, "conditions": conditions})
    } else {
        let conditions = conditions(["FailureTarget", "Failed"]);
        json!({"startTime": time, "failed": 1, "conditions": conditions})
    }
}

/// A Helm release, and the pod that its Deployment describes.
struct Installation {
    harness: Harness,
    /// The conda package of Helm.
    helm: &'static str,
    folder: TempDir,
    health_port: u16,
    webhook_port: u16,
    pod: Option<PodProcess>,
}

impl Installation {
    async fn new(helm: &'static str) -> Self {
        let plane = ControlPlane::builder().garbage_collection().start().await.unwrap();
        Self {
            harness: harness!(Arc::new(plane)),
            helm,
            folder: tempfile::tempdir().unwrap(),
            health_port: free_address().port(),
            webhook_port: free_address().port(),
            pod: None,
        }
    }

    fn helm(&self, arguments: &[&str]) {
        succeed(&mut self.helm_command(arguments));
    }

    fn helm_command(&self, arguments: &[&str]) -> Command {
        let mut helm = Command::new(tool(self.helm, "helm"));
        helm.env_clear().env("HOME", self.folder.path());
        helm.env("KUBECONFIG", self.harness.plane().kubeconfig());
        helm.args(arguments).args(["--namespace", self.harness.namespace()]);
        helm
    }

    /// Runs `helm rollback`, and the pod of its hook. Returns that pod's log if Helm has refused.
    async fn roll_back(&mut self, revision: &str) -> Result<(), String> {
        let jobs = self.harness.at("/apis/batch/v1/namespaces/NS/jobs");
        let mut helm = self.helm_command(&["rollback", "op", revision]).spawn().unwrap();
        let is_new = |job: &Value| job["status"]["startTime"].is_null();
        let job = jobs.until(HOOK, is_new).await.unwrap();
        let output = PodProcess::run_job(&self.harness, &job, BINARY);
        let status = json!({"status": final_job_status(output.status.success())});
        jobs.patch(&format!("{HOOK}/status"), status).await.unwrap();

        assert_eq!(helm.wait().unwrap().success(), output.status.success());
        if !output.status.success() {
            return Err(String::from_utf8([output.stdout, output.stderr].concat()).unwrap());
        }
        self.replace_pod().await;
        Ok(())
    }

    /// Runs a command of `release` as the cluster's administrator.
    fn run(&self, release: BeamRelease, command: &str) {
        let mut program = release.command(BINARY);
        program.env("KUBECONFIG", self.harness.plane().kubeconfig());
        succeed(program.args([command, "--own-namespace", self.harness.namespace()]));
    }

    /// Writes the chart of `release` into the folder `name`.
    fn chart(&self, release: BeamRelease, name: &str) -> PathBuf {
        let chart = self.folder.path().join(name);
        let mut command = release.command(BINARY);
        command.env_remove("OPERATOR_HEALTH_ADDR").args(["chart", "--image=op:1", "--dir"]);
        command.arg(&chart).arg(format!("--health-addr=:{}", self.health_port));
        succeed(command.arg(format!("--webhook-addr=:{}", self.webhook_port)));

        // Nothing routes Services here, but their addresses are on loopback. So the Service gets
        // the pod's own port.
        for entry in fs::read_dir(chart.join("templates")).unwrap() {
            let file = entry.unwrap().path();
            let text = fs::read_to_string(&file).unwrap();
            let routed = text.replace("port: 443\n", &format!("port: {}\n", self.webhook_port));
            fs::write(file, routed).unwrap();
        }
        chart
    }

    async fn upgrade(&mut self, release: BeamRelease) {
        let chart = self.chart(release, "chart");
        self.upgrade_from(&chart, release).await;
    }

    async fn upgrade_from(&mut self, chart: &Path, release: BeamRelease) {
        let variables =
            release.variables().map(|(name, value)| json!({"name": name, "value": value}));
        let values = format!("extraEnv={}", json!(variables));
        self.helm(&["upgrade", "--install", "op", chart.to_str().unwrap(), "--set-json", &values]);
        self.replace_pod().await;
    }

    /// As in a cluster, the old pod still runs when Helm has applied the new objects.
    async fn replace_pod(&mut self) {
        self.stop_pod().await;
        let deployments = self.harness.at("/apis/apps/v1/namespaces/NS/deployments");
        let deployment = deployments.get("test-example-com").await.unwrap().unwrap();
        let pod = PodProcess::start(&self.harness, &deployment, BINARY, &[]).await;
        pod.program.until_logged("took the Lease").await;
        self.pod = Some(pod);
    }

    async fn stop_pod(&mut self) {
        if let Some(pod) = self.pod.take() {
            pod.terminate().await;
        }
    }

    fn beams(&self, version: &str) -> Objects {
        self.harness.at(&format!("/apis/beams.example.com/{version}/namespaces/NS/beams"))
    }

    /// Creates a Beam in v1, with its length in `field`, and returns it once it has a status.
    async fn create(&self, name: &str, field: &str) -> Value {
        let beams = self.beams("v1");
        let beam = json!({
            "apiVersion": "beams.example.com/v1",
            "kind": "Beam",
            "metadata": {"name": name},
            "spec": {field: LENGTH},
        });
        until("a creation", async || beams.create(beam.clone()).await.ok()).await.unwrap();
        let is_done = |beam: &Value| record(beam)["handlers"]["cut/create"]["done"] == true;
        beams.until(name, is_done).await.unwrap()
    }

    /// Waits until the webhook is, or is not, asked about a Beam of `version`.
    async fn until_webhook_denies(&self, version: &str, field: &str, denies: bool) {
        let too_long = json!({"spec": {field: 101}});
        let beams = self.beams(version);
        let has_effect = async || match beams.patch("old?dryRun=All", too_long.clone()).await {
            Ok(_) => (!denies).then_some(()),
            Err(error) => (denies && error.to_string().contains("too long")).then_some(()),
        };
        until("the webhook's configuration to take effect", has_effect).await.unwrap();
    }
}

/// Edits each Beam in turn, and checks each reply.
struct Editor {
    state: Mutex<EditorState>,
    /// How often all Beams have been edited with no refusal in between.
    rounds: AtomicUsize,
}

struct EditorState {
    /// The Beams in the version that the client uses.
    api: Objects,
    /// Each Beam as it was when its create handler had run.
    originals: Vec<Value>,
    last_refusal: String,
    losses: Vec<Value>,
}

impl Editor {
    fn new(api: Objects, original: Value) -> Self {
        let state = EditorState {
            api,
            originals: vec![original],
            last_refusal: String::new(),
            losses: Vec::new(),
        };
        Self { state: Mutex::new(state), rounds: AtomicUsize::new(0) }
    }

    async fn run(self: Arc<Self>) {
        for number in 0_u64.. {
            let api = self.state.lock().api.clone();
            let originals = self.state.lock().originals.clone();
            let mut edited = 0;
            for original in &originals {
                // The server refuses edits while no pod answers for a webhook.
                match Self::edit(&api, original, number).await {
                    Ok(beam) if is_intact(&beam, original) => edited += 1,
                    Ok(beam) => self.state.lock().losses.push(beam),
                    Err(refusal) => self.state.lock().last_refusal = refusal.to_string(),
                }
            }
            if edited == originals.len() {
                self.rounds.fetch_add(1, Ordering::SeqCst);
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }

    /// It is a server-side apply, which fails if `managedFields` names a version that is gone.
    async fn edit(
        api: &Objects,
        original: &Value,
        number: u64,
    ) -> Result<Value, operator_testkit::Error> {
        let name = original["metadata"]["name"].as_str().unwrap();
        let api_version = api.get(name).await?.unwrap_or_default()["apiVersion"].take();
        // Like a manifest in Git, the client keeps the field's name for as long as it uses v1.
        let mut spec = original["spec"].clone();
        if api_version == "beams.example.com/v2" {
            spec = json!({"length": LENGTH});
        }
        spec["note"] = number.to_string().into();
        let beam = json!({
            "apiVersion": api_version,
            "kind": "Beam",
            "metadata": {"name": name},
            "spec": spec,
        });
        api.apply(beam).await
    }

    /// Waits for a whole round of edits that began after `step`, and checks that nothing is lost.
    async fn check(&self, step: &str) {
        let wanted = self.rounds.load(Ordering::SeqCst) + 2;
        let is_settled = async || {
            let has_edited = self.rounds.load(Ordering::SeqCst) >= wanted;
            (has_edited || !self.state.lock().losses.is_empty()).then_some(())
        };
        let waited = until("a round of edits", is_settled).await;
        let state = self.state.lock();
        assert_eq!(state.losses.first(), None, "something is lost at: {step}");
        assert!(waited.is_ok(), "no edit passes after: {step}: {}", state.last_refusal);
    }
}

fn is_intact(beam: &Value, original: &Value) -> bool {
    let has_length = ["meters", "size", "length"].iter().any(|name| beam["spec"][name] == LENGTH);
    has_length && beam["status"] == original["status"]
}

async fn an_operator_goes_through_its_releases(helm: &'static str) {
    let mut installation = Installation::new(helm).await;
    installation.upgrade(BeamRelease::FIRST).await;
    let old = installation.create("old", "meters").await;
    assert!(old["status"]["serial"].is_string());
    let editor = Arc::new(Editor::new(installation.beams("v1"), old));
    let editing = tokio::spawn(editor.clone().run());
    editor.check("install").await;

    installation.upgrade(BeamRelease::WITH_WEBHOOK).await;
    installation.until_webhook_denies("v1", "meters", true).await;
    editor.check("add a webhook").await;

    installation.upgrade(BeamRelease::RENAMED).await;
    let new = installation.create("new", "size").await;
    editor.state.lock().originals.push(new);
    editor.check("rename a field").await;

    installation.upgrade(BeamRelease::SERVES_V2).await;
    installation.beams("v2").until("old", |beam| beam["spec"]["length"] == LENGTH).await.unwrap();
    editor.check("add a version").await;

    installation.roll_back("3").await.unwrap();
    editor.check("roll back").await;

    // The release before that one lacks `size`, which an object has.
    let refusal = installation.roll_back("2").await.unwrap_err();
    assert!(refusal.contains("it would erase spec.size from"), "{refusal}");
    editor.check("a refused rollback").await;
    installation.roll_back("5").await.unwrap();

    // The manual's way back to such a release is its chart with the present CRD.
    let present = installation.chart(BeamRelease::RENAMED, "present");
    let earlier = installation.chart(BeamRelease::WITH_WEBHOOK, "earlier");
    fs::copy(present.join(CRD_TEMPLATE), earlier.join(CRD_TEMPLATE)).unwrap();
    installation.upgrade_from(&earlier, BeamRelease::WITH_WEBHOOK).await;
    let new = installation.beams("v1").get("new").await.unwrap().unwrap();
    assert_eq!(new["spec"]["size"], LENGTH);

    installation.upgrade(BeamRelease::STORES_V2).await;
    editor.check("go forward").await;
    editor.state.lock().api = installation.beams("v2");
    editor.check("move the client to v2").await;

    installation.run(BeamRelease::STORES_V2, "migrate");
    editor.check("migrate").await;

    installation.upgrade(BeamRelease::ONLY_V2).await;
    installation.until_webhook_denies("v2", "length", true).await;
    editor.check("drop the old version").await;

    installation.upgrade(BeamRelease::WITHOUT_WEBHOOK).await;
    installation.until_webhook_denies("v2", "length", false).await;
    editor.check("drop the webhook").await;

    installation.stop_pod().await;
    installation.helm(&["uninstall", "op"]);
    installation.run(BeamRelease::WITHOUT_WEBHOOK, "uninstall");
    editor.check("uninstall").await;

    editing.abort();
    installation.beams("v2").delete("old").await.unwrap();
    installation.beams("v2").until_gone("old").await.unwrap();
}

// The client has a thread of its own, so that it goes on while Helm runs.
#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn with_helm_3() {
    an_operator_goes_through_its_releases(HELMS[0]).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn with_helm_4() {
    an_operator_goes_through_its_releases(HELMS[1]).await;
}
