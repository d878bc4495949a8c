//! One call of `apply` or `ensure`: the desired object, where it goes, and the mark that it gets.

use std::sync::atomic::Ordering;

use anyhow::{Result, bail};
use operator_core::{
    children::{self, Action, Desired, LiveChild, Refusal, Situation, refusal},
    json::{digest::Digester, patch},
    planner::HandlerKind,
    resource::ResourceId,
    stored::mark::{BodyDigest, Mark},
    workloads::{names::LONGEST_STATEFUL_SET_NAME, restart_on::has_unsalted_digest},
};
use serde_json::Value;

use super::{ChildPolicy, client::ChildClient};
use crate::{Permanent, object_name::ObjectName};

/// What a handler asks for, checked and filled in.
pub(super) struct Request<'a> {
    pub(super) desired: Desired<'a>,
    /// For a generated name, the prefix and a `*`.
    pub(super) name: ObjectName,
    /// For a new child. It lacks the digest of the body, which only a write needs.
    pub(super) mark: Mark,
    pub(super) policy: &'a ChildPolicy,
}

impl Request<'_> {
    /// Whether the desired object may be applied over this state of the child.
    pub(super) fn is_meant_for(&self, live: Option<&LiveChild>) -> bool {
        let live = live.map(|live| &live.object);
        self.policy.precondition.as_ref().is_none_or(|precondition| precondition.holds_for(live))
    }
}

/// Refuses a workload that the server would take, but that would do harm.
pub(super) fn check_workload(
    desired: &Desired<'_>,
    json: &[u8],
    resource: &ResourceId,
) -> Result<(), Permanent> {
    let name = desired.meta("name").unwrap_or_default();
    if resource.group == "apps"
        && resource.plural == "statefulsets"
        && name.len() > LONGEST_STATEFUL_SET_NAME
    {
        return Err(Permanent::new(format!(
            "the StatefulSet {name} would get no pods, since its name has more than \
             {LONGEST_STATEFUL_SET_NAME} characters; name it with `child_name`"
        )));
    }
    if !resource.holds_data() && has_unsalted_digest(json) {
        return Err(Permanent::new(format!(
            "cannot apply {name}: `restart_on` was given a Secret that has no UID, so a password \
             could be guessed from the pod; give it the Secret that `apply`, `ensure` or `Refs` returns"
        )));
    }
    Ok(())
}

pub(super) fn parse<'a>(json: &'a [u8], resource: &ResourceId) -> Result<Desired<'a>, Permanent> {
    Desired::parse(json, resource)
        .ok_or_else(|| Permanent::new("a child must be a map that nests at most 127 levels deep"))
}

impl ChildClient {
    /// `rust_kind` is the kind that the handler's type claims. For a type from `resource!` that is
    /// only the type's name.
    pub(super) fn request<'a>(
        &self,
        mut desired: Desired<'a>,
        rust_kind: &str,
        policy: &'a ChildPolicy,
    ) -> Result<Request<'a>> {
        let name = match (desired.meta("name"), desired.meta("generateName")) {
            (Some(name), _) => name.into_owned(),
            (None, Some(prefix)) => format!("{prefix}*"),
            (None, None) => {
                bail!(Permanent::new("a child needs a metadata.name or a metadata.generateName"))
            }
        };
        let namespace = desired.meta("namespace").map(Into::into);
        let name = self.locate(ObjectName { namespace, name })?;
        desired.set_meta("namespace", name.namespace());
        if let Some(served) = self.kind().served() {
            // The members of a Secret, say, must not be stored in a ConfigMap.
            let is_other_kind = desired
                .text("kind")
                .is_some_and(|kind| kind != served.kind && kind != rust_kind && !kind.is_empty());
            if is_other_kind {
                bail!(Permanent::new(format!(
                    "cannot apply {}: its document has the kind {}; decode it as that kind",
                    self.describe(&name),
                    desired.text("kind").unwrap_or_default()
                )));
            }
            desired.set_text("apiVersion", &served.api_version);
            desired.set_text("kind", &served.kind);
        }
        let mut mark = self.new_mark(self.handler(), &name);
        mark.applied = desired.digest(self.digester());
        mark.keep = policy.keep;
        mark.swept = !policy.keep && self.parent(|parent| parent.must_sweep_new_children());
        Ok(Request { desired, name, mark, policy })
    }

    fn digester(&self) -> Digester<'_> {
        self.parents().rules.key.salted(self.scope.object.uid())
    }

    /// The mark that the child is to have, given the one that it has.
    pub(super) fn mark_over(&self, request: &Request<'_>, live: Option<&LiveChild>) -> Mark {
        let mark = request.mark.clone();
        match live.and_then(|live| live.mark.as_ref()) {
            Some(known) => mark.replacing(known, |name| self.has_handler(name, runs_repeatedly)),
            None => mark,
        }
    }

    /// Asks core what to do next.
    pub(super) fn decide(
        &self,
        request: &Request<'_>,
        live: Option<&LiveChild>,
        refusal: Option<&Refusal>,
    ) -> Action {
        let kind = self.kind();
        let policy = children::Policy {
            adopts: live.is_some_and(|live| self.adopts(live, request.policy)),
            replaces: request.policy.recreate,
        };
        self.parent(|parent| {
            children::decide(&Situation {
                desired: &request.desired,
                mark: &self.mark_over(request, live),
                policy,
                parent,
                key: &self.parents().rules.key,
                resource: &kind.id,
                is_custom_resource: kind.rules.is_custom,
                has_managed_fields: !kind.children.lacks_managed_fields.load(Ordering::Relaxed),
                live,
                refusal,
            })
        })
    }

    /// The body of a write: the desired object with its marks. It has an owner reference only if
    /// `owned`.
    pub(super) fn body(&self, request: &Request<'_>, mark: &Mark, owned: bool) -> Value {
        let mut body = request.desired.to_value();
        let digest = request.desired.body_digest(self.digester());
        let salt = self.digester().of(None);
        let mark = Mark { body: Some(BodyDigest { digest, salt }), ..mark.clone() };
        self.parent(|parent| parent.add_marking(&mut body, &mark, owned));
        body
    }

    /// The body that creates the child, with what it takes over from a predecessor.
    pub(super) fn new_body(&self, request: &Request<'_>) -> Value {
        let owned =
            self.parent(|parent| parent.should_own(&request.mark, request.name.namespace()));
        let body = self.body(request, &request.mark, owned);
        let Some(mut carried) = self.carried_for(&request.name) else { return body };
        patch::merge(&mut carried, &body);
        carried
    }

    /// Adds what the handler tried to an error. A child that can never be valid is not retried.
    pub(super) fn explain(&self, error: anyhow::Error, what: String) -> anyhow::Error {
        let is_custom = self.kind().rules.is_custom;
        if error.downcast_ref().is_some_and(|failure| refusal::is_lasting(failure, is_custom)) {
            error.context(Permanent::new(what))
        } else {
            error.context(what)
        }
    }
}

fn runs_repeatedly(kind: &HandlerKind) -> bool {
    matches!(
        kind,
        HandlerKind::Reconcile
            | HandlerKind::Timer(_)
            | HandlerKind::Daemon { .. }
            | HandlerKind::Event
    )
}
