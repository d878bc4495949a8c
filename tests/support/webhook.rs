use std::{convert::Infallible, sync::Arc};

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use operator_testkit::until;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{net::TcpListener, task::JoinSet};

use crate::{ClusterExt, Harness};

const CONFIGURATIONS: &str = "/apis/admissionregistration.k8s.io/v1";
const VALIDATING: &str = "validatingwebhookconfigurations";
const MUTATING: &str = "mutatingwebhookconfigurations";

/// Gives the `response` of an AdmissionReview for an object, without its `uid`.
type Answer = Arc<dyn Fn(&Value) -> Value + Send + Sync>;

/// An admission webhook for a harness's namespace. It denies what has the label `deny`, with that
/// code.
pub struct Webhook {
    collection: String,
    reachable: Arc<Mutex<bool>>,
    _server: JoinSet<()>,
}

impl Webhook {
    /// A validating webhook for Widgets, ConfigMaps and Secrets.
    pub async fn start(harness: &Harness) -> Self {
        let resources = ["widgets", "configmaps", "secrets"];
        let allow = Arc::new(|_: &Value| json!({"allowed": true}));
        Self::serve(harness, VALIDATING, &["CREATE", "UPDATE"], &resources, allow).await
    }

    /// A mutating webhook for every resource. `operations` must have `CREATE`.
    pub async fn mutating(
        harness: &Harness,
        operations: &[&str],
        mutate: impl Fn(&mut Value) + Send + Sync + 'static,
    ) -> Self {
        let answer = move |object: &Value| {
            let mut mutated = object.clone();
            mutate(&mut mutated);
            let changed = mutated.as_object().unwrap().iter();
            let patch: Vec<_> = changed
                .filter(|(key, value)| object[key] != **value)
                .map(|(key, value)| json!({"op": "add", "path": format!("/{key}"), "value": value}))
                .collect();
            let patch = BASE64_STANDARD.encode(json!(patch).to_string());
            json!({"allowed": true, "patchType": "JSONPatch", "patch": patch})
        };
        Self::serve(harness, MUTATING, operations, &["*"], Arc::new(answer)).await
    }

    async fn serve(
        harness: &Harness,
        plural: &str,
        operations: &[&str],
        resources: &[&str],
        answer: Answer,
    ) -> Self {
        let identity = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
        let key =
            rustls::pki_types::PrivateKeyDer::Pkcs8(identity.signing_key.serialize_der().into());
        #[allow(deprecated, reason = "ring is the only provider in this build")]
        let tls = rustls::ServerConfig::builder()
            .with_no_client_auth()
            .with_single_cert(vec![identity.cert.der().clone()], key)
            .unwrap();
        let (tls, listener) = (
            tokio_rustls::TlsAcceptor::from(Arc::new(tls)),
            TcpListener::bind("127.0.0.1:0").await.unwrap(),
        );
        let hook = json!({
            "name": "gate.example.com",
            "clientConfig": {"url": format!("https://{}", listener.local_addr().unwrap()), "caBundle": BASE64_STANDARD.encode(identity.cert.pem())},
            "rules": [{"apiGroups": ["*"], "apiVersions": ["*"], "resources": resources, "operations": operations, "scope": "Namespaced"}],
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": harness.namespace()}},
            "sideEffects": "None",
            "admissionReviewVersions": ["v1"],
        });
        let (reachable, mut server) = (Arc::new(Mutex::new(true)), JoinSet::new());
        let is_up = reachable.clone();
        server.spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let (tls, is_up) = (tls.clone(), *is_up.lock());
                let answer = answer.clone();
                let review = move |request| review(request, answer.clone());
                tokio::spawn(async move {
                    let stream = TokioIo::new(tls.accept(stream).await.ok().filter(|_| is_up)?);
                    http1::Builder::new()
                        .keep_alive(false)
                        .serve_connection(stream, service_fn(review))
                        .await
                        .ok()
                });
            }
        });
        let collection = format!("{CONFIGURATIONS}/{plural}");
        harness
            .at(&collection)
            .create(json!({"metadata": {"name": harness.namespace()}, "webhooks": [hook]}))
            .await
            .unwrap();
        let probe = json!({"metadata": {"generateName": "probe-", "labels": {"deny": "400"}}});
        let maps = harness.at("/api/v1/namespaces/NS/configmaps?dryRun=All");
        until("the webhook to count", async || {
            maps.create(probe.clone())
                .await
                .err()
                .filter(|error| error.to_string().contains("denied"))
        })
        .await
        .unwrap();
        Self { collection, reachable, _server: server }
    }

    pub fn set_reachable(&self, reachable: bool) {
        *self.reachable.lock() = reachable;
    }

    pub async fn remove(&self, harness: &Harness) {
        harness.at(&self.collection).delete(harness.namespace()).await.unwrap();
    }
}

async fn review(
    request: http::Request<Incoming>,
    answer: Answer,
) -> Result<http::Response<Full<Bytes>>, Infallible> {
    let review: Value =
        serde_json::from_slice(&request.into_body().collect().await.unwrap().to_bytes()).unwrap();
    let object = &review["request"]["object"];
    let code =
        object["metadata"]["labels"]["deny"].as_str().map(|code| code.parse::<u16>().unwrap());
    // Like a careless real one, it quotes what it denies.
    let status = json!({"code": code, "message": format!("no thanks{}", object["data"]["key"].as_str().map(|value| format!(": {value}")).unwrap_or_default())});
    let mut response = match code {
        Some(_) => json!({"allowed": false, "status": status}),
        None => answer(object),
    };
    response["uid"] = review["request"]["uid"].clone();
    let body = json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response});
    Ok(http::Response::builder()
        .header("content-type", "application/json")
        .body(body.to_string().into())
        .unwrap())
}
