//! How a test says what each simulated pod does. The test gives `HarnessBuilder::pods` a function,
//! its *script*, and the simulated kubelet asks that function about each pod.

use std::{fmt, sync::Arc, time::Duration};

use k8s_openapi::api::core::v1::Pod;

/// What the scheduler and the kubelet do with a pod. See
/// [`HarnessBuilder::pods`](crate::HarnessBuilder::pods).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PodBehavior {
    /// It runs and is ready. A pod that is meant to end, such as a Job's, succeeds.
    Ready,
    /// It runs, but is ready only this long after its start. A pod that is meant to end runs for
    /// this long, and then succeeds. `Duration::MAX` means never.
    ReadyAfter(Duration),
    /// Its containers are in `CrashLoopBackOff`. With `restartPolicy: Never`, the pod fails.
    CrashLoop,
    /// No node takes it, so it stays `Pending`. A pod that has a node already goes on as it is.
    Unschedulable,
}

/// The test's function from a pod to its behavior.
#[derive(Clone)]
pub(crate) struct Script(pub(crate) Arc<dyn Fn(&Pod) -> PodBehavior + Send + Sync>);

impl fmt::Debug for Script {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("Script")
    }
}
