//! What this project's tests add to the testkit's `Harness`.
//!
//! The harness owns the namespace, the user, the operators and the log. The traits here are
//! shorthands on top of it, which panic where the harness returns an error.
#![allow(async_fn_in_trait, reason = "no caller needs the futures to be `Send`")]

use std::{
    borrow::Borrow,
    sync::atomic::{AtomicUsize, Ordering},
};

use futures::{StreamExt, stream};
use operator_runtime::prelude::*;
use operator_testkit::{
    Audited, ControlPlane, Fault, Harness, Objects, RunningOperator, User, until,
};
use serde_json::Value;

use crate::{Journal, OPERATOR, WIDGETS, crd, logs, proxy::MustFire, record};

/// A `Harness` for the handlers of the calling module, with the Widget CRD installed and no
/// operator running yet. With no argument it uses the shared control plane, which has no garbage
/// collector.
#[macro_export]
macro_rules! harness {
    () => {
        $crate::harness!($crate::ControlPlane::shared().unwrap())
    };
    ($plane:expr) => {
        $crate::prepare_harness($plane, module_path!()).await
    };
}

/// The body of [`harness!`].
pub async fn prepare_harness(
    plane: impl Borrow<ControlPlane> + Send + Sync + 'static,
    module: &'static str,
) -> Harness {
    let builder = Harness::builder().control_plane(plane);
    let harness = builder.prepare(move || Operator::new(OPERATOR).module(module)).await.unwrap();
    harness.install(crd("Widget", json!({}), json!({}))).await;
    harness
}

/// Reads and changes the cluster as its administrator.
pub trait ClusterExt: Borrow<Harness> {
    fn plane(&self) -> &ControlPlane {
        self.borrow().control_plane().unwrap()
    }

    /// The ServiceAccount that the operators run as.
    fn user(&self) -> &User {
        self.borrow().operator_user().unwrap()
    }

    /// The collection at `path`, where `NS` stands for the test's namespace.
    fn at(&self, path: &str) -> Objects {
        let harness: &Harness = self.borrow();
        Objects::new(harness.client(), path.replace("NS", harness.namespace()))
    }

    /// Applies a CRD, and waits until its version `v1` is in discovery and can be listed.
    async fn install(&self, crd: Value) {
        let crds = self.at("/apis/apiextensions.k8s.io/v1/customresourcedefinitions");
        crds.apply(crd.clone()).await.unwrap();
        let group = crd["spec"]["group"].as_str().unwrap();
        let plural = crd["spec"]["names"]["plural"].as_str().unwrap();
        until("the CRD to be served", async || {
            let discovered = self.at("/apis").get(&format!("{group}/v1")).await.ok()??;
            let resources = discovered["resources"].as_array()?;
            resources.iter().find(|resource| resource["name"] == plural)?;
            self.at(&format!("/apis/{group}/v1/{plural}")).get("?limit=1").await.ok()?
        })
        .await
        .unwrap();
    }

    /// Runs kubectl in the test's namespace, and returns its output.
    fn kubectl(&self, arguments: &[&str]) -> String {
        let mut kubectl = self.plane().kubectl().unwrap();
        kubectl.args(["--namespace", self.borrow().namespace()]).args(arguments);
        let output = kubectl.output().unwrap();
        assert!(
            output.status.success(),
            "kubectl {arguments:?}: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        String::from_utf8(output.stdout).unwrap()
    }

    /// The Events in the test's namespace.
    async fn json_events(&self) -> Vec<Value> {
        self.at("/api/v1/namespaces/NS/events").list().await.unwrap()
    }

    async fn until_event(&self, reason: &str) -> Value {
        until(reason, async || {
            self.json_events().await.into_iter().find(|event| event["reason"] == reason)
        })
        .await
        .unwrap()
    }

    /// The operators' requests so far. The audit log lags, so this method makes a marked request
    /// and waits until the audit log has it.
    async fn requests(&self) -> Vec<Audited> {
        static MARKS: AtomicUsize = AtomicUsize::new(0);
        let mark = format!("version?mark={}", MARKS.fetch_add(1, Ordering::SeqCst));
        Objects::new(self.user().client().unwrap(), "").get(&mark).await.unwrap();
        until("the audit log", async || {
            let requests = self.plane().requests_by(&self.user().name());
            let has_mark = requests.iter().any(|request| request.uri.ends_with(&mark));
            has_mark.then_some(requests)
        })
        .await
        .unwrap()
    }

    /// The operators' writes other than Events, as `verb resource name`.
    async fn writes(&self) -> Vec<String> {
        let mut requests = self.requests().await;
        requests.retain(|request| request.is_write() && request.resource != "events");
        requests
            .iter()
            .map(|request| format!("{} {} {}", request.verb, request.resource, request.name))
            .collect()
    }

    /// The operators' writes, once there are `count`. A write shows in its object before the audit
    /// log has it.
    async fn until_writes(&self, count: usize) -> Vec<String> {
        until(&format!("{count} writes"), async || {
            let writes = self.writes().await;
            (writes.len() >= count).then_some(writes)
        })
        .await
        .unwrap()
    }
}

/// Makes and changes the Widgets of the test's namespace.
pub trait WidgetsExt: ClusterExt {
    fn widgets(&self) -> Objects {
        self.at(WIDGETS)
    }

    /// Creates a Widget; `rest` is merged into it.
    async fn create(&self, name: &str, rest: Value) -> Value {
        let mut widget = json!({
            "apiVersion": "test.example.com/v1",
            "kind": "Widget",
            "metadata": {"name": name},
            "spec": {},
        });
        operator_core::json::patch::merge(&mut widget, &rest);
        self.widgets().create(widget).await.unwrap()
    }

    /// Creates `w0`, `w1` and so on, each with its number as its size.
    async fn create_many(&self, count: usize) {
        let creations = stream::iter(0..count).for_each_concurrent(16, async |number| {
            self.create(&format!("w{number}"), json!({"spec": {"size": number}})).await;
        });
        creations.await;
    }

    async fn set_spec(&self, name: &str, spec: Value) {
        self.widgets().patch(name, json!({"spec": spec})).await.unwrap();
    }

    async fn set_labels(&self, name: &str, labels: Value) {
        self.widgets().patch(name, json!({"metadata": {"labels": labels}})).await.unwrap();
    }

    /// Waits until the Widget's record has an entry for the handler `key`, with no open change.
    async fn until_recorded(&self, name: &str, key: &str) -> Value {
        let widgets = self.widgets();
        let recorded = widgets.until(name, |widget| {
            let entry = &record(widget)["handlers"][key];
            entry.is_object() && entry.get("open").is_none()
        });
        recorded.await.unwrap()
    }
}

/// Starts operators in the test's process, and reads what they report.
pub trait OperatorExt: Borrow<Harness> {
    fn journal(&self) -> Journal {
        Journal::of(self.borrow().namespace())
    }

    /// An operator for every namespace, with the test's journal and a health server.
    fn cluster_operator(&self) -> Operator {
        let any_port = ([127, 0, 0, 1], 0).into();
        self.borrow().build_operator().state(self.journal()).health_addr(any_port)
    }

    /// The same operator for the test's namespace.
    fn operator(&self) -> Operator {
        self.cluster_operator().namespace(self.borrow().namespace())
    }

    /// Starts [`operator`](Self::operator), and waits until its watches are live.
    async fn start_operator(&self) -> RunningOperator {
        self.run(self.operator()).await
    }

    /// Starts `operator`, and waits until its watches are live.
    async fn run(&self, operator: Operator) -> RunningOperator {
        self.borrow().spawn(operator).unwrap().ready().await.unwrap()
    }

    /// The error that `operator` ends with by itself.
    async fn refusal(&self, operator: Operator) -> String {
        self.borrow().spawn(operator).unwrap().ended().await.unwrap_err().to_string()
    }

    /// Like `Harness::inject`, but the test fails if the fault never fires.
    #[track_caller]
    fn inject_checked(&self, fault: Fault) -> MustFire {
        MustFire::new(self.borrow().inject(fault))
    }

    /// The log's lines at WARN and ERROR.
    fn complaints(&self) -> Vec<String> {
        logs::complaints(&self.borrow().log())
    }

    /// Waits for the first line of the log that holds `text`.
    async fn until_logged(&self, text: &str) -> String {
        logs::until_logged(|| self.borrow().log(), text).await
    }

    /// Waits until the health server of the operator that started last answers `path` with `code`
    /// and a body that holds `text`.
    async fn until_health(&self, path: &str, code: u16, text: &str) -> String {
        logs::until_health(|| self.borrow().log(), path, code, text).await
    }
}

impl ClusterExt for Harness {}
impl WidgetsExt for Harness {}
impl OperatorExt for Harness {}
