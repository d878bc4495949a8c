//! A daemon is a task of its own. It holds no worker, and reports through its object's inbox.

use std::sync::Arc;

use operator_core::{
    planner::{HandlerIndex, Notice, Outcome, Run, Severity},
    time::rounded,
};

use super::{Pass, attempt::attempt, report};
use crate::{
    clock,
    extract::Context,
    handler::{Call, PatchSink},
    registry::ObjectMatcher,
    store::{INBOX_LIMIT, Priority},
};

impl Pass<'_> {
    pub(super) fn start_daemon(&mut self, run: Run, matcher: &mut ObjectMatcher<'_>) {
        if !self.note_run(&run, &self.object.clone()) {
            return;
        }
        let index = run.handler;
        let Ok(decoded) = matcher.decoded(&self.resource.rules.handlers[index]) else { return };
        let stop = self.lease.stopping.child_token();
        self.worker_state
            .handler_resources
            .get_or_insert_default()
            .daemons
            .push((index, stop.clone()));
        let (mut call, mut scope) = self.call(run, self.object.clone(), decoded);
        let (cluster, entry, uid, lease) =
            (self.cluster.clone(), self.entry.clone(), self.uid.clone(), self.lease.clone());
        call.scope = Some(scope.clone());
        let secrets = call.secrets().clone();
        scope.edit = Arc::new(PatchSink::Sent(Box::new(move |mut patch| {
            secrets.scrub_condition(&mut patch);
            if !lease.is_held() {
                return;
            }
            entry.with_tracked(&uid, |tracked| {
                let edits = &mut tracked.inbox().daemon_edits;
                edits.drain(..(edits.len() + 1).saturating_sub(INBOX_LIMIT));
                edits.push_back((index, patch));
                tracked.signal();
            });
            let priority =
                if lease.stopping.is_cancelled() { Priority::Live } else { Priority::Timed };
            cluster.queue.wake(&entry, priority);
        })));
        let context = Context::from(Call { stop: stop.clone(), scope: Some(scope), ..call });
        let (cluster, entry, seen) =
            (self.cluster.clone(), self.entry.clone(), self.object.clone());
        let registry = self.registry.clone();
        self.lease.spawn_daemon(async move {
            let resource = &cluster.resources[entry.resource];
            let function = registry.by_resource[entry.resource].function(index);
            let grace = function.grace;
            let overdue = async {
                stop.cancelled().await;
                tokio::time::sleep(grace).await;
            };
            let outcome = tokio::select! {
                outcome = attempt(&cluster, resource, function, &context) => outcome,
                () = overdue => {
                    let message = format!("cancelled, {} after it was told to stop; have it wait on `Stop`", rounded(grace));
                    let handler = Some(context.0.key.clone());
                    report::publish(&cluster, resource, &seen, Notice { severity: Severity::Warning, reason: "DaemonCancelled", handler, message, detail: None });
                    Outcome { ended: clock::now(), ..Outcome::default() }
                }
            };
            entry.with_tracked(seen.uid(), |tracked| tracked.inbox().daemons_ended.push((context.0.run.clone(), seen.clone(), outcome)));
            cluster.queue.wake(&entry, Priority::Live);
        });
    }

    pub(super) fn stop_daemon(&self, index: HandlerIndex) {
        let Some(resources) = &self.worker_state.handler_resources else { return };
        for (_, stop) in resources.daemons.iter().filter(|(running, _)| *running == index) {
            stop.cancel();
        }
    }
}
