//! Starts and stops daemons: handlers that run for as long as their object exists.
//!
//! A daemon is a task of its own, and occupies no worker. It never writes its object. It puts its
//! edits and its outcome into the object's inbox and queues the object, and the next worker that
//! takes the object writes them.

use std::sync::Arc;

use operator_core::{
    object::Object,
    planner::{HandlerIndex, Outcome, Reason, Run},
    time::rounded,
};

use super::{Pass, attempt::attempt, report};
use crate::{
    clock,
    cluster::Cluster,
    extract::Context,
    handler::{Call, PatchSink, Secrets},
    registry::{ObjectMatcher, Registry},
    store::{EndedDaemon, Priority, StoreEntry},
};

impl Pass<'_> {
    /// Spawns the daemon's task, and keeps its `Stop` for `stop_daemon`.
    pub(super) fn start_daemon(&mut self, run: Run, matcher: &mut ObjectMatcher<'_>) {
        let seen = self.object.clone();
        if self.predicts_without_calling(&run, &seen) {
            return;
        }
        let index = run.handler;
        // The planner has already reported a state that does not decode.
        let Ok(decoded) = matcher.decoded(&self.resource.rules.handlers[index]) else { return };
        let stop = self.lease.stopping.child_token();
        self.worker_state.resources().daemons.push((index, stop.clone()));

        // The sink behind the daemon's `Edit` scrubs secret values, which `call.secrets()` reads
        // from the call's scope. But the sink is itself part of the scope. So the call first gets a
        // copy of the scope without the sink.
        let (mut call, mut scope) = self.call(run, seen.clone(), decoded);
        scope.is_partial = matcher.is_partial();
        call.scope = Some(scope.clone());
        scope.edit = Arc::new(self.sink_to_inbox(index, call.secrets().clone()));
        let daemon = Daemon {
            cluster: self.cluster.clone(),
            registry: self.registry.clone(),
            entry: self.entry.clone(),
            seen,
            context: Context::from(Call { stop, scope: Some(scope), ..call }),
        };
        self.lease.spawn_daemon(daemon.run());
    }

    /// Sets the daemon's `Stop`. The daemon reports through the inbox when it has ended.
    pub(super) fn stop_daemon(&self, daemon: HandlerIndex) {
        let Some(resources) = &self.worker_state.handler_resources else { return };
        for (running, stop) in &resources.daemons {
            if *running == daemon {
                stop.cancel();
            }
        }
    }

    /// Makes the sink behind a daemon's `Edit`. It puts each patch into the object's inbox at once,
    /// and queues the object.
    fn sink_to_inbox(&self, daemon: HandlerIndex, secrets: Arc<Secrets>) -> PatchSink {
        let cluster = self.cluster.clone();
        let entry = self.entry.clone();
        let uid = self.uid.clone();
        let lease = self.lease.clone();
        PatchSink::Sent(Box::new(move |mut patch| {
            secrets.scrub_condition(&mut patch);
            if !lease.is_held() {
                return;
            }
            entry.with_tracked(&uid, |tracked| {
                tracked.inbox().push_daemon_edit(daemon, patch);
                tracked.signal();
            });
            // A daemon may edit often, and must not delay the objects that have changed. But once
            // this replica is giving up the Lease, little time is left to write the edits.
            let priority =
                if lease.stopping.is_cancelled() { Priority::Live } else { Priority::Timed };
            cluster.queue.wake(&entry, priority);
        }))
    }
}

/// What a daemon's task owns.
struct Daemon {
    cluster: Arc<Cluster>,
    registry: Arc<Registry>,
    entry: Arc<StoreEntry>,
    /// The state of the object that the daemon was started with.
    seen: Arc<Object>,
    context: Context,
}

impl Daemon {
    /// Runs the daemon until it returns, or until it has ignored its `Stop` for its grace period.
    async fn run(self) {
        let Self { cluster, registry, entry, seen, context } = &self;
        let call = &context.call;
        let resource = &cluster.resources[entry.resource];
        let function = registry.by_resource[entry.resource].function(call.run.handler);
        let grace_is_over = async {
            call.stop.cancelled().await;
            tokio::time::sleep(function.grace).await;
        };
        let outcome = tokio::select! {
            outcome = attempt(cluster, resource, function, context) => outcome,
            () = grace_is_over => {
                let message = format!(
                    "cancelled, {} after it was told to stop; have it wait on `Stop`",
                    rounded(function.grace)
                );
                let notice = report::about(&call.key, Reason::DaemonCancelled, message);
                report::publish(cluster, resource, seen, notice);
                Outcome { ended: clock::now(), ..Outcome::default() }
            }
        };
        let ended = EndedDaemon { run: call.run.clone(), seen: seen.clone(), outcome };
        entry.with_tracked(seen.uid(), |tracked| tracked.inbox().daemons_ended.push(ended));
        cluster.queue.wake(entry, Priority::Live);
    }
}
