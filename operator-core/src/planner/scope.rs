//! Lets go of an object whose namespace has left the scope: daemons stop, `finally` functions run,
//! and the finalizer comes off. No delete handler runs, since another installation may take the
//! object over.

use std::time::Duration;

use super::{Matcher, Planner, Severity, Step, evaluation::Evaluation};
use crate::{object::Object, time::Time};

/// After this long the finalizer comes off, even if a `finally` function keeps failing.
const FOR_FINALLY: Duration = Duration::from_secs(30);
/// The permissions for a namespace may have gone with it, so the writes are not tried for ever.
const FOR_WRITES: Duration = Duration::from_secs(60);

impl Planner<'_> {
    /// Says whether the object's namespace is in the scope.
    pub fn set_in_scope(&mut self, is_in_scope: bool) {
        self.memory.is_out_of_scope = !is_in_scope;
        if let Some(in_flight) = self.memory.in_flight.as_mut().filter(|_| is_in_scope) {
            in_flight.leaving_since = None;
        }
    }

    /// Whether to forget an object that is out of scope although some write has not succeeded.
    pub fn gives_up_leaving(&mut self, object: &Object) -> bool {
        if !self.memory.is_out_of_scope
            || self.memory.has_daemons()
            || self.leaving_since() + FOR_WRITES > self.now
        {
            return false;
        }
        let namespace = object.namespace().unwrap_or_default();
        let message = format!(
            "its namespace has left the scope, and it cannot be written; free it with `uninstall \
             --from-namespace {namespace}`"
        );
        self.notify(Severity::Warning, "FinalizerKept", None, message);
        true
    }

    fn leaving_since(&mut self) -> Time {
        *self.memory.in_flight().leaving_since.get_or_insert(self.now)
    }

    pub(super) fn leave_scope(&mut self, object: &Object, matcher: &mut dyn Matcher) -> Step {
        if let Some(daemon) = self.memory.stop_daemon_except(&[]) {
            return Step::StopDaemon(daemon);
        }
        if self.memory.has_daemons() {
            return Step::Wait(None);
        }
        // If the namespace comes back, reconcilers and timers start afresh.
        self.memory.volatile = Default::default();
        let since = self.leaving_since();
        let runs_finally =
            self.now < since + FOR_FINALLY && !object.is_paused_for(&self.rules.operator);
        let mut evaluation = Evaluation { planner: self, object, matcher, due: Default::default() };
        if runs_finally {
            evaluation.set_all_aside();
        }
        let mut due = evaluation.due;
        let owes_finally = !due.ready.is_empty() || due.wake.is_some();
        let must_release = !owes_finally
            && self.rules.has_finalizer(object)
            && !self.keeps_finalizer_for_a_peer(object);
        let must_save = !self.memory.gone && (must_release || self.memory.unsaved);
        if must_save
            && self.can_save()
            && let Some(write) = self.save(object, must_release.then_some(false), None)
        {
            return Step::Write(write);
        }
        if let Some((index, cause)) = self.first_allowed(&due.ready, object, matcher, &mut due.wake)
        {
            return self.start(index, cause, object);
        }
        if !owes_finally && (self.memory.gone || (!must_release && self.memory.is_saved())) {
            return Step::Forget;
        }
        let limit = since + if owes_finally { FOR_FINALLY } else { FOR_WRITES };
        Step::Wait(Time::sooner(Time::sooner(due.wake, self.memory.rest()), Some(limit)))
    }
}
