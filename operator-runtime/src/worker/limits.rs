//! Answers the planner's question whether a handler that is due may start now.
//!
//! Two things can keep the handler waiting. What the handler reads must have been listed, or it
//! would take an empty cache for the truth. And its `concurrency` and `rate` must allow a call, for
//! which the object takes a [`Ticket`]. In both cases the object is queued again when the wait is
//! over.

use std::sync::Arc;

use operator_core::planner::{HandlerIndex, Permits, Step};

use super::Pass;
use crate::{
    cluster::Resource,
    registry::ObjectMatcher,
    store::{Presence, StoreEntry, Ticket},
};

type Tickets = Vec<(HandlerIndex, Arc<Ticket>)>;

/// The [`Permits`] for one call of the planner. The object's tickets start in `unasked`. When the
/// planner asks whether a handler may start, that handler's ticket moves to `granted` or `waiting`.
struct Limits<'a> {
    resource: &'a Resource,
    entry: &'a Arc<StoreEntry>,
    /// See [`Pass::is_ready`].
    is_ready: bool,
    /// `false` for the command `plan`, which does not wait for a handler's `debounce`.
    debounces: bool,
    /// Tickets from earlier steps that the planner has not asked for this time.
    unasked: Tickets,
    /// The ticket that the planner asked for and got.
    granted: Option<(HandlerIndex, Arc<Ticket>)>,
    /// Tickets that the planner asked for and did not get.
    waiting: Tickets,
}

impl Permits for Limits<'_> {
    fn debounces(&self) -> bool {
        self.debounces
    }

    fn permits(&mut self, handler: HandlerIndex) -> bool {
        if !self.is_ready {
            return false;
        }
        let Some(limiter) = &self.resource.limiters[handler.0 as usize] else { return true };
        let priority = self.entry.lock().served_as;
        let (_, ticket) = match self.unasked.iter().position(|(owner, _)| *owner == handler) {
            Some(position) => self.unasked.remove(position),
            None => (handler, limiter.ticket(self.entry, priority)),
        };
        let is_granted = ticket.ask(self.entry, priority);
        if is_granted {
            self.granted = Some((handler, ticket));
        } else {
            self.waiting.push((handler, ticket));
        }
        is_granted
    }
}

impl<'a> Pass<'a> {
    /// Whether all that the object's handlers read has been listed. If not, the object is queued
    /// when it has been.
    pub(super) fn is_ready(&mut self) -> bool {
        if !self.cluster.is_ready_for(self.entry, &self.lease) {
            return false;
        }
        if !self.cluster.is_in_scope(self.entry.namespace()) {
            // The namespace has left the scope. The last pass can begin once the store has marked
            // the object as `OutOfScope` or `Gone`. Until then the object waits, and the store's
            // eviction will queue it again.
            return matches!(self.presence, Presence::OutOfScope | Presence::Gone);
        }
        self.resource.child_kinds.is_empty() || self.are_children_elsewhere_listed()
    }

    /// Whether the kinds of the object's children have been listed, since the present Lease was
    /// acquired, in each other namespace where the object has children. The operator's annotation
    /// on the object names those namespaces.
    fn are_children_elsewhere_listed(&mut self) -> bool {
        let recorded = self.planner(|planner| planner.child_namespaces());
        let since = Some(self.lease.acquired);
        self.resource.child_kinds.iter().all(|kind| {
            let lists = &self.cluster.resources[*kind].lists;
            let Some(namespaces) = &recorded else {
                // The children could be in any namespace.
                return lists.is_listed(None, since, self.entry);
            };
            namespaces.iter().all(|name| {
                let namespace = Some(name.as_str());
                !self.cluster.is_in_scope(namespace)
                    || lists.is_listed(namespace, since, self.entry)
            })
        })
    }

    /// Asks the planner for the next step. `is_ready` is the answer of [`Self::is_ready`]. If the
    /// step leads to a call that needs a ticket, that ticket is in `self.ticket` afterwards.
    pub(super) fn plan(&mut self, matcher: &mut ObjectMatcher<'a>, is_ready: bool) -> Step {
        let mut limits = Limits {
            resource: self.resource,
            entry: self.entry,
            is_ready,
            debounces: self.prediction.is_none(),
            unasked: self.take_tickets(),
            granted: None,
            waiting: Vec::new(),
        };
        let step = self.planner(|planner| {
            let agenda = planner.observe(matcher);
            planner.plan(agenda, &mut limits)
        });
        let Limits { mut unasked, granted, mut waiting, .. } = limits;

        // If the planner has nothing to do, it has looked at every handler, and the unasked tickets
        // are no longer needed. Otherwise it may have stopped early, so they keep their places.
        if !matches!(step, Step::Wait(_) | Step::Limited(_) | Step::Forget) {
            waiting.append(&mut unasked);
        }
        if let Step::Run(_) = step {
            for (_, ticket) in &waiting {
                ticket.set_busy();
            }
        }
        self.ticket = granted;
        if !waiting.is_empty() {
            self.worker_state.subscriptions().tickets = waiting;
        }
        step
    }

    /// Takes all of the object's tickets, whether they wait or are granted.
    fn take_tickets(&mut self) -> Tickets {
        let mut tickets = match self.worker_state.existing_subscriptions() {
            Some(subscriptions) => std::mem::take(&mut subscriptions.tickets),
            None => Vec::new(),
        };
        if let Some(granted) = self.ticket.take() {
            tickets.push(granted);
        }
        tickets
    }

    /// Drops the object's waiting tickets, when a pass ends early, as after a failed request.
    /// Otherwise a ticket could be granted while the object cannot use it, and that would keep
    /// other objects waiting.
    pub(super) fn give_up_tickets(&mut self) {
        if let Some(subscriptions) = self.worker_state.existing_subscriptions() {
            subscriptions.tickets.clear();
        }
    }
}
