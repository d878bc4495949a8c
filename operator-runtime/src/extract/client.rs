//! The `Client` that a handler takes.
//!
//! Each call gets a kube `Client` of its own, which wraps the operator's client. The wrapper counts
//! the requests for the metrics. It also notes the secret values in requests and replies, so that
//! they can be removed from the call's errors and Events. That includes the requests of a task that
//! the handler has spawned.

use std::sync::{Arc, Weak};

use http::{Request, Response};
use http_body_util::BodyExt;
use kube::{Client, client::Body};
use operator_core::{
    client::{OBJECT_LIMIT, ReplyBody},
    json::raw::Lines,
    plan::Target,
    redact::{Secrecy, SecretKinds},
};

use super::{Context, Extract, Needs};
use crate::{
    handler::{Readable, Secrets},
    metrics::Metrics,
};

/// The subresources whose bodies are streams, and not objects. Such a reply may never end.
const STREAMS: [&str; 5] = ["attach", "exec", "log", "portforward", "proxy"];

/// The service behind one call's `Client`.
#[derive(Clone)]
struct CallClient {
    /// The operator's client, which sends the requests.
    client: Client,
    metrics: Arc<Metrics>,
    readable: Arc<Readable>,
    /// Where secret values are noted. The pointer is weak: a client that is stored in a `State`
    /// outlives its call, and must not go on collecting Secrets.
    secrets: Weak<Secrets>,
}

impl Extract for Client {
    fn declare(needs: &mut Needs) {
        needs.client = true;
    }

    fn extract(context: &Context) -> anyhow::Result<Self> {
        let cluster = context.cluster()?;
        let api = &cluster.api;
        let client = CallClient {
            client: api.client().clone(),
            metrics: cluster.metrics.clone(),
            readable: context.call.readable.clone(),
            secrets: Arc::downgrade(context.secrets()),
        };
        let service = tower::service_fn(move |request| client.clone().send(request));
        Ok(Self::new(service, api.client().default_namespace()))
    }
}

impl CallClient {
    /// Sends a handler's request, and notes the secret values in the request and in its reply.
    async fn send(self, request: Request<Body>) -> kube::Result<Response<ReplyBody>> {
        let secrecy = secrecy_at(request.uri().path(), &self.readable.secret_kinds);
        if secrecy.is_empty() {
            return Ok(self.send_counted(request).await?.map(BodyExt::boxed_unsync));
        }
        if let Some(body) = request.body().try_clone() {
            self.note(&secrecy, &body.collect_bytes().await?);
        }
        let is_watch = is_watch(&request);
        let (head, body) = self.send_counted(request).await?.into_parts();
        if is_watch {
            return Ok(Response::from_parts(head, self.noting_events(secrecy, body)));
        }
        // The reply is read whole, so that its values are known before the handler has any of them.
        let reply = body.collect_bytes().await?;
        self.note(&secrecy, &reply);
        Ok(Response::from_parts(head, Body::from(reply).boxed_unsync()))
    }

    /// Sends the request, and counts it in the metrics.
    async fn send_counted(&self, request: Request<Body>) -> kube::Result<Response<Body>> {
        let method = request.method().clone();
        let reply = self.client.send(request).await;
        self.metrics.client_requested(&method, reply.as_ref().ok().map(Response::status));
        reply
    }

    /// Wraps the body of a watch. Each event's secret values are noted before the handler gets the
    /// last chunk of that event.
    fn noting_events(self, secrecy: Secrecy, body: Body) -> ReplyBody {
        let mut lines = Lines::default();
        body.map_frame(move |frame| {
            if let Some(chunk) = frame.data_ref() {
                for line in lines.split(chunk) {
                    self.note(&secrecy, &line);
                }
            }
            // A watch sends one event on each line. A line that is longer than any object can be is
            // no event, so stop buffering it.
            if lines.pending() > OBJECT_LIMIT {
                lines = Lines::default();
            }
            frame
        })
        .boxed_unsync()
    }

    fn note(&self, secrecy: &Secrecy, json: &[u8]) {
        if let Some(secrets) = self.secrets.upgrade() {
            secrets.note(secrecy, json);
        }
    }
}

/// The secret fields of the objects that are sent to `path`, or read from it.
fn secrecy_at(path: &str, kinds: &SecretKinds) -> Secrecy {
    let Some(target) = Target::parse(path) else { return Secrecy::default() };
    if target.subresource.as_deref().is_some_and(|name| STREAMS.contains(&name)) {
        return Secrecy::default();
    }
    kinds.of(&target.id)
}

fn is_watch(request: &Request<Body>) -> bool {
    let query = request.uri().query().unwrap_or_default();
    query.split('&').any(|pair| ["watch=true", "watch=1"].contains(&pair))
}

#[cfg(test)]
mod tests {
    use operator_core::resource::ResourceId;

    use super::*;

    #[test]
    fn the_log_of_a_pod_with_a_sensitive_field_is_not_read_as_an_object() {
        let pods = ResourceId::new("", "v1", "pods");
        let secrecy = Secrecy::new(&pods, ["spec.containers.env".parse().unwrap()]);
        let kinds = SecretKinds::new([(pods, secrecy)]);
        assert!(!secrecy_at("/api/v1/namespaces/a/pods/web/status", &kinds).is_empty());
        assert!(secrecy_at("/api/v1/namespaces/a/pods/web/log", &kinds).is_empty());
    }
}
