//! A daemon is a task of its own. It holds no worker, and reports through its object's inbox.

use std::sync::Arc;

use operator_core::{
    plan::{HandlerIndex, Notice, Outcome, Run, Severity},
    time::rounded,
};

use super::{Turn, attempt::attempt, report};
use crate::{
    clock,
    extract::Context,
    handler::{Call, PatchSink},
    registry::Judgement,
    store::{INBOX_LIMIT, Lane},
};

impl Turn<'_> {
    pub(super) fn start_daemon(&mut self, run: Run, judgement: &mut Judgement<'_>) {
        let index = run.handler;
        let Ok(decoded) = judgement.decoded(&self.watched.rules.handlers[index]) else { return };
        let stop = self.term.stopping.child_token();
        self.mind.belongings.get_or_insert_default().daemons.push((index, stop.clone()));
        let (call, mut visit) = self.call(run, self.object.clone(), decoded);
        let (cluster, slot, uid, term) =
            (self.cluster.clone(), self.slot.clone(), self.uid.clone(), self.term.clone());
        visit.edit = Arc::new(PatchSink::Sent(Box::new(move |patch| {
            if !term.is_held() {
                return;
            }
            slot.with_life(&uid, |life| {
                let edits = &mut life.inbox().daemon_edits;
                edits.drain(..(edits.len() + 1).saturating_sub(INBOX_LIMIT));
                edits.push_back((index, patch));
            });
            cluster.queue.wake(&slot, if term.stopping.is_cancelled() { Lane::Live } else { Lane::Timed });
        })));
        let context = Context::from(Call { stop: stop.clone(), visit: Some(visit), ..call });
        let (cluster, slot, seen) = (self.cluster.clone(), self.slot.clone(), self.object.clone());
        let registry = self.registry.clone();
        self.term.spawn_daemon(async move {
            let watched = &cluster.resources[slot.resource];
            let function = registry.by_resource[slot.resource].function(index);
            let grace = function.grace;
            let overdue = async {
                stop.cancelled().await;
                tokio::time::sleep(grace).await;
            };
            let outcome = tokio::select! {
                outcome = attempt(&cluster, watched, function, &context) => outcome,
                () = overdue => {
                    let message = format!("cancelled, {} after it was told to stop; have it wait on `Stop`", rounded(grace));
                    let handler = Some(context.0.key.clone());
                    report::tell(&cluster, watched, &seen, Notice { severity: Severity::Warning, reason: "DaemonCancelled", handler, message, detail: None });
                    Outcome { ended: clock::now(), ..Outcome::default() }
                }
            };
            slot.with_life(seen.uid(), |life| life.inbox().daemons_ended.push((context.0.run.clone(), seen.clone(), outcome)));
            cluster.queue.wake(&slot, Lane::Live);
        });
    }

    pub(super) fn stop_daemon(&self, index: HandlerIndex) {
        let daemons = self.mind.belongings.iter().flat_map(|belongings| &belongings.daemons);
        daemons.filter(|(running, _)| *running == index).for_each(|(_, stop)| stop.cancel());
    }
}
