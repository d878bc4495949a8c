//! Lets go of an object whose namespace has left the scope: daemons stop, `finally` functions run,
//! and the finalizer comes off. No delete handler runs, since another installation may take the
//! object over.

use std::time::Duration;

use super::{Agenda, Matcher, Planner, Reason, due::DueHandlers, write::OutboxWrite};

/// After this long the finalizer comes off, even if a `finally` function keeps failing.
const FOR_FINALLY: Duration = Duration::from_secs(30);
/// The permissions for a namespace may have gone with it, so the writes are not tried for ever.
const FOR_WRITES: Duration = Duration::from_secs(60);

impl Planner<'_> {
    /// Whether to forget an object that is out of scope although some write has not succeeded. The
    /// caller asks this first, since even a read of the object may fail for ever.
    pub fn gives_up_leaving(&mut self) -> bool {
        if !self.lifecycle.is_out_of_scope() || self.memory.has_daemons() {
            return false;
        }
        if self.now < self.memory.finalizer.out_of_scope_since(self.now) + FOR_WRITES {
            return false;
        }
        let namespace = self.object.namespace().unwrap_or_default();
        let message = format!(
            "its namespace has left the scope, and it cannot be written; free it with `uninstall \
             --from-namespace {namespace}`"
        );
        self.notify(Reason::FinalizerKept, None, message);
        true
    }

    pub(super) fn agenda_for_leaving_the_scope(&mut self, matcher: &mut dyn Matcher) -> Agenda {
        if let OutboxWrite::Now(write) = self.next_outbox_write(None, matcher) {
            return Agenda::writing(write);
        }
        // An agenda that names no daemon stops them all.
        if self.memory.has_daemons() {
            return Agenda::default();
        }
        // If the namespace comes back, reconcilers and timers start afresh.
        self.memory.handlers.forget_unrecorded();
        let since = self.memory.finalizer.out_of_scope_since(self.now);
        let due = if self.now < since + FOR_FINALLY && !self.is_paused() {
            self.evaluate_out_of_scope(matcher)
        } else {
            DueHandlers::default()
        };
        let owes_finally = !due.ready.is_empty() || due.wake.is_some();
        let must_release =
            !owes_finally && self.has_finalizer() && !self.keeps_finalizer_for_a_peer();

        let mut agenda = Agenda { ready: due.ready, wake: due.wake, ..Agenda::default() };
        if must_release {
            agenda.finalizer = Some(false);
        }
        if self.lifecycle.exists() && (must_release || self.memory.handlers.is_record_behind()) {
            self.add_record_write(&mut agenda);
        }
        let has_let_go = !self.lifecycle.exists() || (!must_release && self.memory.is_saved());
        agenda.is_last = !owes_finally && has_let_go;
        agenda.wake_at(self.next_outbox_retry());
        agenda.wake_at(Some(since + if owes_finally { FOR_FINALLY } else { FOR_WRITES }));
        agenda
    }
}
