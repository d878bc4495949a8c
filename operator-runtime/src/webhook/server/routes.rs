//! Decides what answers a request, by the request's path.
//!
//! | Path | Answer |
//! |---|---|
//! | `/validate/NAME`, `/mutate/NAME` | The admission handler whose webhook has that name |
//! | `/convert` | The conversion functions |
//! | A path that ends in the name of one of the [`DroppedWebhooks`] | The request is allowed |
//! | Any other | 404 |
//!
//! The third case arises in a rolling update. The old release's webhooks are still registered, and
//! the Service may send their requests to a new replica that no longer has the handler.

use std::sync::Arc;

use axum::{
    Router,
    extract::Request,
    http::{StatusCode, header},
    response::{IntoResponse, Response},
    routing::post,
};
use serde_json::Value;

use super::body::BodyReader;
use crate::{
    commands::manifests::admission::admission_webhooks,
    handler::Env,
    registry::{Registry, registration::Attribute},
    webhook::{admit, convert, refusal::Refusal, registrar::DroppedWebhooks},
};

/// The size limit in bytes. The API server accepts objects of up to 3 MiB, and an AdmissionReview
/// holds both the old and the new object.
const LARGEST_ADMISSION_REVIEW: usize = 16 << 20;
/// The size limit in bytes. It is high because a ConversionReview can hold all objects of a list.
const LARGEST_CONVERSION_REVIEW: usize = 128 << 20;

/// What all requests share.
struct Routes {
    env: Env,
    registry: Arc<Registry>,
    dropped: Arc<DroppedWebhooks>,
    // Each reader has its own memory budget, so large conversions cannot crowd out admissions.
    admission_bodies: BodyReader,
    conversion_bodies: BodyReader,
}

pub(super) fn router(env: &Env, registry: &Arc<Registry>, dropped: Arc<DroppedWebhooks>) -> Router {
    let routes = Arc::new(Routes {
        env: env.clone(),
        registry: registry.clone(),
        dropped,
        admission_bodies: BodyReader::new(LARGEST_ADMISSION_REVIEW),
        conversion_bodies: BodyReader::new(LARGEST_CONVERSION_REVIEW),
    });

    let mut router = Router::new();
    for attribute in [Attribute::Validate, Attribute::Mutate] {
        // A webhook borrows from the registry, so a route keeps only the webhook's index.
        for (index, webhook) in admission_webhooks(registry, attribute).iter().enumerate() {
            let routes = routes.clone();
            router = router.route(
                &webhook.path(),
                post(move |request: Request| async move {
                    routes.respond(routes.admit(attribute, index, request).await)
                }),
            );
        }
    }
    let for_conversion = routes.clone();
    router
        .route(
            "/convert",
            post(move |request: Request| async move {
                for_conversion.respond(for_conversion.convert(request).await)
            }),
        )
        .fallback(move |request: Request| async move { routes.answer_unknown_path(request).await })
}

impl Routes {
    /// Answers for the admission handler at `index` among the handlers with this attribute.
    async fn admit(
        &self,
        attribute: Attribute,
        index: usize,
        request: Request,
    ) -> Result<Value, Refusal> {
        let body = self.admission_bodies.read(request).await?;
        let webhooks = admission_webhooks(&self.registry, attribute);
        admit::answer(&self.env, &self.registry, &webhooks[index], &body.bytes).await
    }

    async fn convert(&self, request: Request) -> Result<Value, Refusal> {
        let body = self.conversion_bodies.read(request).await?;
        convert::answer(&self.env, &self.registry, &body.bytes).await
    }

    async fn answer_unknown_path(&self, request: Request) -> Response {
        let is_dropped_webhook = match request.uri().path().rsplit_once('/') {
            Some((_, name)) => self.dropped.contains(name),
            None => false,
        };
        if !is_dropped_webhook {
            return StatusCode::NOT_FOUND.into_response();
        }
        let body = self.admission_bodies.read(request).await;
        self.respond(body.and_then(|body| admit::allow(&body.bytes)))
    }

    /// Turns a review, or the refusal to give one, into an HTTP response.
    fn respond(&self, answer: Result<Value, Refusal>) -> Response {
        // The connection is closed in two cases. After a refusal, part of the request's body may be
        // unread. And during shutdown, the API server must open a new connection, which the Service
        // then leads to another replica.
        let is_reusable = answer.is_ok() && !self.env.cluster.stopping.is_cancelled();
        let connection = [(header::CONNECTION, if is_reusable { "keep-alive" } else { "close" })];
        match answer {
            Ok(review) => {
                let content_type = [(header::CONTENT_TYPE, "application/json")];
                (connection, content_type, review.to_string()).into_response()
            }
            Err(Refusal { code, message }) => (code, connection, message).into_response(),
        }
    }
}
