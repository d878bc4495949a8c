//! The [`Stop`] extractor: tells a long-running handler when to end.

use tokio_util::sync::CancellationToken;

use super::{Context, Extract, Needs};

/// Says when a handler should end: the operator is shutting down, the object is being deleted, or
/// a daemon's object has stopped matching.
///
/// A create, update or delete handler that returns `Ok` is recorded as finished. If it stops before
/// its work is done, it must return an error, so that it runs again after a restart. An error
/// during a shutdown does not count against `retries`. A daemon starts again after a restart in any
/// case.
///
/// ```
/// # use operator_runtime::prelude::*;
/// # use k8s_openapi::api::core::v1::Pod;
/// # use std::time::Duration;
/// #[on::daemon]
/// async fn follow(pod: &Pod, stop: Stop) {
///     while stop.sleep(Duration::from_secs(5)).await {
///         tracing::info!("{} is still here", pod.name_any());
///     }
/// }
/// ```
#[derive(Clone, Debug, Default)]
pub struct Stop(CancellationToken);

impl Stop {
    /// Waits until it is time to stop.
    pub async fn wait(&self) {
        self.0.cancelled().await;
    }

    /// Sleeps for `duration`, and returns `true`. Returns `false` as soon as it is time to stop.
    pub async fn sleep(&self, duration: std::time::Duration) -> bool {
        self.0.run_until_cancelled(crate::clock::sleep(duration)).await.is_some()
    }

    /// Whether it is time to stop.
    pub fn is_set(&self) -> bool {
        self.0.is_cancelled()
    }

    /// For a unit test: a `Stop`, and the function that sets it.
    pub fn manual() -> (Self, impl Fn() + Send + Sync + 'static) {
        let token = CancellationToken::new();
        (Self(token.clone()), move || token.cancel())
    }
}

impl Extract for Stop {
    fn declare(needs: &mut Needs) {
        needs.stop = true;
    }

    fn extract(context: &Context) -> anyhow::Result<Self> {
        Ok(Self(context.call.stop.clone()))
    }
}
