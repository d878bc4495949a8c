//! A daemon is a task of its own. It holds no worker, and reports through its object's inbox.

use operator_core::{
    plan::{Notice, Outcome, Run, Severity},
    time::rounded,
};

use super::{Turn, attempt::attempt, report};
use crate::{
    clock,
    extract::{Context, Edit, Stop},
    handler::Call,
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
        let (engine, slot, uid, term) =
            (self.engine.clone(), self.slot.clone(), self.uid.clone(), self.term.clone());
        visit.edit = Edit::sent_to(move |patch| {
            if !term.is_held() {
                return;
            }
            slot.with_life(&uid, |life| {
                let edits = &mut life.inbox().daemon_edits;
                edits.drain(..(edits.len() + 1).saturating_sub(INBOX_LIMIT));
                edits.push_back((index, patch));
            });
            engine.queue.wake(&slot, if term.stopping.is_cancelled() { Lane::Live } else { Lane::Timed });
        });
        let context = Context::from(Call { stop: Stop::from(stop.clone()), visit: Some(visit), ..call });
        let (engine, slot, seen) = (self.engine.clone(), self.slot.clone(), self.object.clone());
        self.term.spawn_daemon(async move {
            let watched = &engine.blueprint.resources[slot.resource];
            let grace = watched.function(index).grace;
            let overdue = async {
                stop.cancelled().await;
                tokio::time::sleep(grace).await;
            };
            let outcome = tokio::select! {
                outcome = attempt(&engine, watched, &context) => outcome,
                () = overdue => {
                    let message = format!("cancelled, {} after it was told to stop; have it wait on `Stop`", rounded(grace));
                    let handler = Some(context.0.key.clone());
                    report::tell(&engine, watched, &seen, Notice { severity: Severity::Warning, reason: "DaemonCancelled", handler, message, detail: None });
                    Outcome { ended: clock::now(), ..Outcome::default() }
                }
            };
            slot.with_life(seen.uid(), |life| life.inbox().daemons_ended.push((context.0.run.clone(), seen.clone(), outcome)));
            engine.queue.wake(&slot, Lane::Live);
        });
    }

    pub(super) fn stop_daemon(&self, index: usize) {
        let daemons = self.mind.belongings.iter().flat_map(|belongings| &belongings.daemons);
        daemons.filter(|(running, _)| *running == index).for_each(|(_, stop)| stop.cancel());
    }
}
