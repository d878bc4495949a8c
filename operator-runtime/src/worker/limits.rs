//! Answers the planner's question whether a handler may start: what it reads must have been listed,
//! and its `concurrency` and `rate` must allow it.

use std::sync::Arc;

use operator_core::planner::{Handler, HandlerIndex, Matcher, Step};

use super::Pass;
use crate::{
    cluster::Resource,
    registry::ObjectMatcher,
    store::{Presence, StoreEntry, Ticket},
};

type Tickets = Vec<(HandlerIndex, Arc<Ticket>)>;

struct Limited<'m, 'a> {
    matcher: &'m mut ObjectMatcher<'a>,
    resource: &'a Resource,
    entry: &'a Arc<StoreEntry>,
    is_ready: bool,
    debounces: bool,
    /// The tickets from before this plan. Those that it does not ask for are given up.
    tickets: Tickets,
    granted: Option<(HandlerIndex, Arc<Ticket>)>,
    waiting: Tickets,
}

impl Matcher for Limited<'_, '_> {
    fn decodes(&mut self, handler: &Handler) -> Result<(), String> {
        self.matcher.decodes(handler)
    }

    fn accepts(&mut self, handler: &Handler) -> Result<bool, String> {
        self.matcher.accepts(handler)
    }

    fn debounces(&self) -> bool {
        self.debounces
    }

    fn permits(&mut self, handler: HandlerIndex) -> bool {
        if !self.is_ready {
            return false;
        }
        let Some(limiter) = &self.resource.limiters[handler.0 as usize] else { return true };
        let priority = self.entry.lock().served_as;
        let earlier = self.tickets.extract_if(.., |(known, _)| *known == handler).next();
        let ticket =
            earlier.map_or_else(|| limiter.ticket(self.entry, priority), |(_, ticket)| ticket);
        let is_granted = ticket.is_granted(self.entry, priority);
        if is_granted {
            self.granted = Some((handler, ticket));
        } else {
            self.waiting.push((handler, ticket));
        }
        is_granted
    }
}

impl<'a> Pass<'a> {
    /// Whether handlers would find all that they read. If not, the object is queued when they
    /// would.
    pub(super) fn is_ready(&mut self) -> bool {
        let (cluster, entry, since) = (self.cluster, self.entry, Some(self.lease.acquired));
        if !cluster.is_ready_for(entry, &self.lease) {
            return false;
        }
        if !cluster.is_in_scope(entry.namespace()) {
            // Any other is about to be evicted.
            return matches!(self.presence, Presence::OutOfScope | Presence::Gone);
        }
        if self.resource.child_kinds.is_empty() {
            return true;
        }
        let recorded = self.planner(|planner, object| planner.child_namespaces(object));
        let mut lists =
            self.resource.child_kinds.iter().map(|kind| &cluster.resources[*kind].lists);
        lists.all(|lists| match &recorded {
            None => lists.is_listed(None, since, entry),
            Some(names) => {
                let mut watched = names
                    .iter()
                    .map(|name| Some(&**name))
                    .filter(|name| cluster.is_in_scope(*name));
                watched.all(|namespace| lists.is_listed(namespace, since, entry))
            }
        })
    }

    /// The next step. If it leads to a call that needs a ticket, `self.ticket` has that.
    pub(super) fn plan(&mut self, matcher: &mut ObjectMatcher<'a>, is_ready: bool) -> Step {
        let kept = self.worker_state.between_passes();
        let mut tickets = kept.map(|kept| std::mem::take(&mut kept.tickets)).unwrap_or_default();
        tickets.extend(self.ticket.take());
        let (resource, entry) = (self.resource, self.entry);
        let mut limited = Limited {
            matcher,
            resource,
            entry,
            is_ready,
            debounces: self.prediction.is_none(),
            tickets,
            granted: None,
            waiting: Vec::new(),
        };
        let step = self.planner(|planner, object| planner.plan(object, &mut limited));
        let Limited { mut tickets, granted, mut waiting, .. } = limited;
        // Another step came first, which must not cost a handler its place.
        if !matches!(step, Step::Wait(_) | Step::Forget) {
            waiting.append(&mut tickets);
        }
        if let Step::Run(_) = step {
            waiting.iter().for_each(|(_, ticket)| ticket.set_busy());
        }
        self.ticket = granted;
        if !waiting.is_empty() {
            self.worker_state.keep_between_passes(|saved| saved.tickets = waiting);
        }
        step
    }

    /// For a pass that ends before the planner says to wait: a ticket that is granted would be left
    /// unused.
    pub(super) fn give_up_tickets(&mut self) {
        if let Some(saved) = self.worker_state.between_passes() {
            saved.tickets.clear();
        }
    }
}
