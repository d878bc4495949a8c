//! An admission webhook that is not the operator's, as a policy engine or a sidecar injector is.

use std::{
    convert::Infallible,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use operator_testkit::{Harness, until};
use serde_json::{Value, json};
use tokio::{
    net::{TcpListener, TcpStream},
    task::JoinSet,
};
use tokio_rustls::TlsAcceptor;

use crate::{ClusterExt, acceptor};

const VALIDATING: &str = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations";
const MUTATING: &str = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations";

/// Gives the `response` of an AdmissionReview for an object, without its `uid`.
type Answer = Box<dyn Fn(&Value) -> Value + Send + Sync>;

/// An admission webhook for a harness's namespace. It denies any object that has the label `deny`,
/// with the label's value as the status code.
pub struct Webhook {
    configurations: &'static str,
    server: Arc<Server>,
    _accepting: JoinSet<()>,
}

struct Server {
    tls: TlsAcceptor,
    /// For the objects that are not denied.
    answer: Answer,
    is_reachable: AtomicBool,
}

impl Webhook {
    /// A validating webhook for Widgets, ConfigMaps and Secrets.
    pub async fn start(harness: &Harness) -> Self {
        let rule = rule(&["CREATE", "UPDATE"], &["widgets", "configmaps", "secrets"]);
        Self::register(harness, VALIDATING, rule, Box::new(|_| json!({"allowed": true}))).await
    }

    /// A mutating webhook for every resource. `operations` must have `CREATE`.
    pub async fn mutating(
        harness: &Harness,
        operations: &[&str],
        mutate: impl Fn(&mut Value) + Send + Sync + 'static,
    ) -> Self {
        let answer = Box::new(move |object: &Value| {
            let mut mutated = object.clone();
            mutate(&mut mutated);
            allow_as(object, &mutated)
        });
        Self::register(harness, MUTATING, rule(operations, &["*"]), answer).await
    }

    /// Starts the server, and returns once the API server calls it.
    async fn register(
        harness: &Harness,
        configurations: &'static str,
        rule: Value,
        answer: Answer,
    ) -> Self {
        let identity = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let namespace = harness.namespace();
        let webhook = json!({
            "name": "gate.example.com",
            "clientConfig": {
                "url": format!("https://{}", listener.local_addr().unwrap()),
                "caBundle": BASE64_STANDARD.encode(identity.cert.pem()),
            },
            "rules": [rule],
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
            "sideEffects": "None",
            "admissionReviewVersions": ["v1"],
        });

        let server = Arc::new(Server {
            tls: acceptor(&identity.cert, &identity.signing_key),
            answer,
            is_reachable: AtomicBool::new(true),
        });
        let mut accepting = JoinSet::new();
        accepting.spawn(server.clone().accept(listener));

        let configuration = json!({"metadata": {"name": namespace}, "webhooks": [webhook]});
        harness.at(configurations).create(configuration).await.unwrap();
        until_denying(harness).await;
        Self { configurations, server, _accepting: accepting }
    }

    pub fn set_reachable(&self, is_reachable: bool) {
        self.server.is_reachable.store(is_reachable, Ordering::SeqCst);
    }

    pub async fn remove(&self, harness: &Harness) {
        harness.at(self.configurations).delete(harness.namespace()).await.unwrap();
    }
}

impl Server {
    async fn accept(self: Arc<Self>, listener: TcpListener) {
        while let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(self.clone().serve(stream));
        }
    }

    /// Answers one request. The API server reports any failure here to the test.
    async fn serve(self: Arc<Self>, stream: TcpStream) {
        let Ok(stream) = self.tls.accept(stream).await else { return };
        if !self.is_reachable.load(Ordering::SeqCst) {
            return;
        }
        let service = service_fn(|request| self.review(request));
        let mut http = http1::Builder::new();
        let _ = http.keep_alive(false).serve_connection(TokioIo::new(stream), service).await;
    }

    async fn review(
        &self,
        request: http::Request<Incoming>,
    ) -> Result<http::Response<Full<Bytes>>, Infallible> {
        let body = request.into_body().collect().await.unwrap().to_bytes();
        let review: Value = serde_json::from_slice(&body).unwrap();
        let object = &review["request"]["object"];
        let mut response = match object["metadata"]["labels"]["deny"].as_str() {
            Some(code) => deny(object, code.parse().unwrap()),
            None => (self.answer)(object),
        };
        response["uid"] = review["request"]["uid"].clone();
        let answered = json!({
            "apiVersion": "admission.k8s.io/v1",
            "kind": "AdmissionReview",
            "response": response,
        });
        let reply = http::Response::builder().header("content-type", "application/json");
        Ok(reply.body(answered.to_string().into()).unwrap())
    }
}

fn rule(operations: &[&str], resources: &[&str]) -> Value {
    json!({
        "apiGroups": ["*"],
        "apiVersions": ["*"],
        "resources": resources,
        "operations": operations,
        "scope": "Namespaced",
    })
}

/// The message quotes the object's `data.key`, as a careless real webhook would quote a Secret.
fn deny(object: &Value, code: u16) -> Value {
    let message = match object["data"]["key"].as_str() {
        Some(value) => format!("no thanks: {value}"),
        None => "no thanks".into(),
    };
    json!({"allowed": false, "status": {"code": code, "message": message}})
}

/// Allows `object`, with a patch that sets each top-level field in which `mutated` differs.
fn allow_as(object: &Value, mutated: &Value) -> Value {
    let mut patch = Vec::new();
    for (key, value) in mutated.as_object().unwrap() {
        if object[key] != *value {
            patch.push(json!({"op": "add", "path": format!("/{key}"), "value": value}));
        }
    }
    let patch = BASE64_STANDARD.encode(json!(patch).to_string());
    json!({"allowed": true, "patchType": "JSONPatch", "patch": patch})
}

async fn until_denying(harness: &Harness) {
    let probe = json!({"metadata": {"generateName": "probe-", "labels": {"deny": "400"}}});
    let maps = harness.at("/api/v1/namespaces/NS/configmaps?dryRun=All");
    until("the API server to use the webhook", async || {
        let error = maps.create(probe.clone()).await.err()?;
        error.to_string().contains("denied").then_some(())
    })
    .await
    .unwrap();
}
