use std::sync::atomic::{AtomicUsize, Ordering};

use futures::{StreamExt, stream};
use operator_runtime::{Error, prelude::*};
use operator_testkit::{Audited, ControlPlane, Objects, User, until};
use serde_json::Value;
use tokio::{sync::oneshot, task::JoinHandle};

use crate::{Journal, OPERATOR, crd, logs, record};

/// One test's namespace, user and journal.
pub struct Scene<'a> {
    pub plane: &'a ControlPlane,
    pub namespace: String,
    pub user: User,
    pub journal: Journal,
    pub widgets: Objects,
    module: &'static str,
}

/// An operator inside the test's process.
pub struct Running {
    stop: oneshot::Sender<()>,
    task: JoinHandle<Result<(), Error>>,
}

impl<'a> Scene<'a> {
    pub async fn on(plane: &'a ControlPlane, module: &'static str) -> Self {
        static SCENES: AtomicUsize = AtomicUsize::new(0);
        logs::capture();
        let namespace = format!(
            "{}-{}",
            module.rsplit("::").next().unwrap().replace('_', "-"),
            SCENES.fetch_add(1, Ordering::SeqCst)
        );
        let widgets = Objects::new(
            plane.client().unwrap(),
            format!("/apis/test.example.com/v1/namespaces/{namespace}/widgets"),
        );
        let scene = Self {
            plane,
            user: plane.user(&namespace).await.unwrap(),
            namespace,
            journal: Journal::default(),
            widgets,
            module,
        };
        scene
            .at("/api/v1/namespaces")
            .create(json!({"metadata": {"name": scene.namespace}}))
            .await
            .unwrap();
        scene.install(crd("Widget", json!({}), json!({}))).await;
        scene
    }

    /// The collection at `path`, where `NS` stands for the scene's namespace.
    pub fn at(&self, path: &str) -> Objects {
        Objects::new(self.plane.client().unwrap(), path.replace("NS", &self.namespace))
    }

    pub async fn install(&self, crd: Value) {
        let crds = self.at("/apis/apiextensions.k8s.io/v1/customresourcedefinitions");
        crds.apply(crd.clone()).await.unwrap();
        let (group, plural) =
            (crd["spec"]["group"].as_str().unwrap(), &crd["spec"]["names"]["plural"]);
        let (discovery, objects) =
            (self.at("/apis"), self.at(&format!("/apis/{group}/v1/{}", plural.as_str().unwrap())));
        until("the CRD to be served", async || {
            let listed = discovery.get(&format!("{group}/v1")).await.ok()??;
            listed["resources"].as_array()?.iter().find(|resource| resource["name"] == *plural)?;
            objects.get("?limit=1").await.ok()?
        })
        .await
        .unwrap();
    }

    /// An operator with the module's handlers, for every namespace.
    pub fn cluster_operator(&self) -> Operator {
        Operator::new(OPERATOR)
            .module(self.module)
            .state(self.journal.clone())
            .health_addr(([127, 0, 0, 1], 0).into())
    }

    pub fn operator(&self) -> Operator {
        self.cluster_operator().namespace(&self.namespace)
    }

    /// Starts [`operator`](Self::operator), and waits until its watches are live.
    pub async fn start(&self) -> Running {
        self.run(self.operator()).await
    }

    pub async fn run(&self, operator: Operator) -> Running {
        self.run_with(operator, self.user.client().unwrap()).await
    }

    pub async fn run_with(&self, operator: Operator, client: Client) -> Running {
        let starts = || self.log().matches("address=").count();
        let before = starts();
        let running = self.spawn(operator, client);
        until("the operator to start", async || {
            (starts() > before || running.task.is_finished()).then_some(())
        })
        .await
        .unwrap();
        if running.task.is_finished() {
            panic!("{:?}", running.task.await);
        }
        self.until_health("/readyz", 200, "").await;
        running
    }

    pub fn spawn(&self, operator: Operator, client: Client) -> Running {
        let (stop, stopped) = oneshot::channel();
        Running {
            stop,
            task: tokio::spawn(operator.run(client, async { stopped.await.unwrap_or_default() })),
        }
    }

    /// Why `operator` does not start.
    pub async fn refusal(&self, operator: Operator) -> String {
        self.spawn(operator, self.user.client().unwrap()).ended().await.unwrap_err().to_string()
    }

    /// Creates a Widget; `rest` is merged into it.
    pub async fn create(&self, name: &str, rest: Value) -> Value {
        let mut widget = json!({"apiVersion": "test.example.com/v1", "kind": "Widget", "metadata": {"name": name}, "spec": {}});
        operator_core::json::patch::merge(&mut widget, &rest);
        self.widgets.create(widget).await.unwrap()
    }

    /// Creates `w0`, `w1` and so on, each with its number as its size.
    pub async fn create_many(&self, count: usize) {
        let create =
            async |n| drop(self.create(&format!("w{n}"), json!({"spec": {"size": n}})).await);
        stream::iter(0..count).for_each_concurrent(16, create).await;
    }

    pub async fn set_spec(&self, name: &str, spec: Value) {
        self.widgets.patch(name, json!({"spec": spec})).await.unwrap();
    }

    pub async fn set_labels(&self, name: &str, labels: Value) {
        self.widgets.patch(name, json!({"metadata": {"labels": labels}})).await.unwrap();
    }

    /// Waits until the Widget's record has an entry for `key` with nothing open.
    pub async fn until_recorded(&self, name: &str, key: &str) -> Value {
        let is_closed = |widget: &Value| {
            record(widget)["handlers"][key]
                .as_object()
                .is_some_and(|entry| !entry.contains_key("open"))
        };
        self.widgets.until(name, is_closed).await.unwrap()
    }

    /// The operator's requests, once the audit log has caught up with a request made now.
    pub async fn requests(&self) -> Vec<Audited> {
        static MARKS: AtomicUsize = AtomicUsize::new(0);
        let mark = format!("version?mark={}", MARKS.fetch_add(1, Ordering::SeqCst));
        Objects::new(self.user.client().unwrap(), "").get(&mark).await.unwrap();
        let caught_up = async || {
            Some(self.plane.requests_by(&self.user.name()))
                .filter(|all| all.iter().any(|request| request.uri.ends_with(&mark)))
        };
        until("the audit log", caught_up).await.unwrap()
    }

    /// Its writes other than Events, as `verb resource name`.
    pub async fn writes(&self) -> Vec<String> {
        let writes = self
            .requests()
            .await
            .into_iter()
            .filter(|request| request.is_write() && request.resource != "events");
        writes
            .map(|request| format!("{} {} {}", request.verb, request.resource, request.name))
            .collect()
    }

    /// Its writes, once there are `count`. A write can be seen in its object before the audit log
    /// has it.
    pub async fn until_writes(&self, count: usize) -> Vec<String> {
        let logged = async || Some(self.writes().await).filter(|writes| writes.len() >= count);
        until(&format!("{count} writes"), logged).await.unwrap()
    }

    pub async fn events(&self) -> Vec<Value> {
        self.at("/api/v1/namespaces/NS/events").list().await.unwrap()
    }

    pub async fn until_event(&self, reason: &str) -> Value {
        until(reason, async || {
            self.events().await.into_iter().find(|event| event["reason"] == reason)
        })
        .await
        .unwrap()
    }

    pub fn log(&self) -> String {
        logs::text()
    }

    /// The lines at WARN and ERROR.
    pub fn complaints(&self) -> Vec<String> {
        logs::complaints(&self.log())
    }

    pub async fn until_logged(&self, text: &str) -> String {
        until(text, async || self.log().lines().find(|line| line.contains(text)).map(str::to_owned))
            .await
            .unwrap()
    }

    pub async fn until_health(&self, path: &str, code: u16, text: &str) -> String {
        logs::until_health(logs::text, path, code, text).await
    }

    pub fn kubectl(&self, arguments: &[&str]) -> String {
        let output = self
            .plane
            .kubectl()
            .unwrap()
            .args(["--namespace", &self.namespace])
            .args(arguments)
            .output()
            .unwrap();
        assert!(
            output.status.success(),
            "kubectl {arguments:?}: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        String::from_utf8(output.stdout).unwrap()
    }
}

impl Drop for Scene<'_> {
    fn drop(&mut self) {
        logs::show_if_failed(&self.log());
    }
}

impl Running {
    pub async fn stop(self) {
        self.stop.send(()).unwrap();
        self.task.await.unwrap().unwrap();
    }

    pub async fn ended(self) -> Result<(), Error> {
        until("the operator to end", async || self.task.is_finished().then_some(())).await.unwrap();
        self.task.await.unwrap()
    }

    pub fn is_running(&self) -> bool {
        !self.task.is_finished()
    }
}
