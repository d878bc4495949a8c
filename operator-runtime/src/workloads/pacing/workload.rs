//! Applies one workload whose restarts are paced.
//!
//! Each call works out the workload's [`TemplateState`] anew, asks for a turn if a template waits,
//! and applies the desired object with the template that is allowed. That apply is conditional on
//! the live workload from which all this was worked out.

use std::time::Duration;

use anyhow::{Context as _, Result, bail};
use operator_core::{
    children::{LiveChild, bookkeeping},
    client::{DryRun, Verb, garbled},
    failure::{Failure, Policy},
    json::{self, patch},
    name::OperatorName,
    object::Object,
    plan::{PacedRestart, Target},
    resource::ResourceId,
    workloads::{
        members::{self, spec_of},
        pacing::{
            Observation, ParentVersion, PodCounts, TemplateDigest, TemplateState, Wait, template,
        },
    },
};
use serde_json::{Value, json};

use super::{
    Window,
    turn::{TurnClient, runs_once},
};
use crate::{
    Permanent, Waiting,
    children::{ChildClient, ChildPolicy, is_outage},
    object_name::ObjectName,
    plan_mode,
};

/// How often a handler that waits for a turn runs if nothing wakes it. The pacer does wake it.
const POLL: Duration = Duration::from_secs(3600);

/// Who restarts a workload's pods once the workload has a new template.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum RolledBy {
    /// The workload's own controller.
    Controller,
    /// The handler, through `Members`.
    Members,
}

/// One workload, during one call of `apply`.
pub(crate) struct PacedWorkload<'a> {
    children: &'a ChildClient,
    name: &'a ObjectName,
    rolled_by: RolledBy,
    turn: TurnClient<'a>,
    /// The state that the workload has been given; `None` before the apply.
    state: Option<TemplateState>,
    /// This call has taken the workload over from its maker, with the template that it had.
    has_taken_over: bool,
}

impl<'a> PacedWorkload<'a> {
    pub(crate) fn new(
        children: &'a ChildClient,
        name: &'a ObjectName,
        window: Option<&Window>,
        rolled_by: RolledBy,
    ) -> Self {
        let turn = TurnClient::new(children, name, window);
        Self { children, name, rolled_by, turn, state: None, has_taken_over: false }
    }

    /// Applies `desired` over `live`, with the pod template that is allowed now. Returns the body
    /// that was applied, and the workload. With `None`, the caller is to read the workload and call
    /// again.
    pub(crate) async fn apply(
        &mut self,
        desired: Value,
        live: Option<&LiveChild>,
        policy: &ChildPolicy,
    ) -> Result<Option<(Value, Object)>> {
        if !desired["spec"].is_object() {
            let name = self.children.describe(self.name);
            bail!(Permanent::new(format!("cannot apply {name}: it has no spec")));
        }
        let stored = self.stored_state(live);
        let seen = self.observation(&desired, live, stored.as_ref());
        let mut state = match (&stored, live) {
            (Some(stored), _) => stored.after(&seen),
            (None, Some(live)) if self.must_take_over_first(live) => {
                let mut body = desired.clone();
                template::replace(&mut body, &self.held_spec(live));
                self.has_taken_over = self.send(&body, Some(live), policy).await?.is_some();
                return Ok(None);
            }
            (None, Some(live)) => {
                TemplateState::first(&seen, self.changes_no_pod(&desired, live).await?)
            }
            (None, None) => TemplateState::first(&seen, true),
        };
        state.asked &= self.rolled_by == RolledBy::Members;

        let applied_before = state.applied;
        let mut target = self.allowed_template(&state, live).await;
        if plan_mode::is_on() {
            // A plan shows the whole change, and says that it would wait.
            target = seen.desired;
        }
        let revision = stored.as_ref().and_then(|stored| stored.revision.as_deref());
        let mut body = desired.clone();
        if target != seen.desired {
            match self.spec_to_hold(live, revision, &desired).await? {
                Some(spec) => template::replace(&mut body, &spec),
                // The old template is nowhere to be had, so the workload is made as a new one is.
                None => target = seen.desired,
            }
            if target.data != applied_before.data {
                template::copy_restart_on(&mut body, &desired);
            }
        }
        state.apply(target);
        patch::merge(&mut body, &state.to_patch(self.operator()));
        self.state = Some(state);

        let sent = self.send(&body, live, policy).await;
        if self.turn.has_turn && sent.as_ref().is_err_and(is_refusal) {
            self.turn.give_back_unused(applied_before).await;
        }
        Ok(sent?.map(|workload| (body, workload)))
    }

    fn operator(&self) -> &OperatorName {
        &self.children.cluster.name
    }

    /// The state on the live workload. While a workload is being replaced, its state is in the
    /// parent's record.
    fn stored_state(&self, live: Option<&LiveChild>) -> Option<TemplateState> {
        match live {
            Some(live) => TemplateState::read(live.object.meta("annotations"), self.operator()),
            None => {
                let carried = self.children.carried_for(self.name)?;
                TemplateState::read(&carried["metadata"]["annotations"], self.operator())
            }
        }
    }

    fn observation<'o>(
        &self,
        desired: &Value,
        live: Option<&'o LiveChild>,
        stored: Option<&'o TemplateState>,
    ) -> Observation<'o> {
        let parents = self.children.parents();
        let parent = &self.children.scope.object;
        let has_reliable_generation = parents.rules.is_custom
            && parents.served().is_some_and(|served| served.status_subresource);
        let digester = parents.rules.key.salted(parent.uid());
        let restarted_at = match live {
            // If the handler sets kubectl's annotation itself, that is a change like any other.
            _ if self.rolled_by == RolledBy::Controller => None,
            _ if template::restarted_at(desired).is_some() => None,
            Some(live) => template::restarted_at(live.object.value()),
            None => stored.and_then(|stored| stored.restarted_at.as_deref()),
        };
        Observation {
            desired: TemplateDigest::of(desired),
            parent: ParentVersion::of(parent, has_reliable_generation, digester),
            restarted_at,
            is_rolled_out: pods_of(live).is_rolled_out(),
        }
    }

    /// An apply that adopts a workload also removes the fields that its maker has set, which a dry
    /// run does not show. So such a workload is first taken over with the template that it has.
    fn must_take_over_first(&self, live: &LiveChild) -> bool {
        self.children.takes_over_template(live) && !self.has_taken_over && !plan_mode::is_on()
    }

    /// Asks the server whether the desired template is the live one, once its defaults are filled in
    /// and admission has changed it.
    async fn changes_no_pod(&self, desired: &Value, live: &LiveChild) -> Result<bool> {
        let mut body = desired.clone();
        // Another change in the spec might be refused, such as one of a claim template.
        if live.managers.our_fields.is_some() {
            body["spec"] = template::own_spec(live);
            template::replace(&mut body, &desired["spec"]);
        }
        for member in ["apiVersion", "kind"] {
            body[member] = live.object.value()[member].clone();
        }
        patch::drop_nulls(&mut body);
        bookkeeping::carry(&mut body, live.object.value(), &|_| true);
        let path = self.children.path(self.name);
        match self.children.send(Verb::APPLY.dry_run(), &path, &body).await {
            Ok(reply) => {
                Ok(template::is_same(&json::parse(reply).ok_or_else(garbled)?, live.object.value()))
            }
            Err(failure) if is_outage(&failure) => Err(failure)
                .with_context(|| format!("cannot apply {}", self.children.describe(self.name))),
            // The live template would not have been refused.
            Err(_) => Ok(false),
        }
    }

    /// The template that may be applied now. For that it takes a turn, if a template waits for one.
    async fn allowed_template(
        &mut self,
        state: &TemplateState,
        live: Option<&LiveChild>,
    ) -> TemplateDigest {
        if live.is_some_and(|live| live.object.is_deleting()) {
            // The apply will wait until the workload is gone.
            return state.applied;
        }
        if state.waiting.is_none() {
            self.turn.follow(state.applied).await;
            return state.applied;
        }
        self.turn.request(state, pods_of(live)).await
    }

    /// The `spec` with the template that the workload's pods have. For a StatefulSet that is being
    /// replaced, that template is in the ControllerRevision `revision`.
    async fn spec_to_hold(
        &self,
        live: Option<&LiveChild>,
        revision: Option<&str>,
        desired: &Value,
    ) -> Result<Option<Value>> {
        if let Some(live) = live {
            return Ok(Some(self.held_spec(live)));
        }
        let Some(revision) = revision else { return Ok(None) };
        let spec = self.spec_in_revision(revision, &desired["spec"]["selector"]).await;
        let spec =
            spec.with_context(|| format!("cannot read the ControllerRevision {revision}"))?;
        Ok(spec.map(template::without_restarted_at))
    }

    fn held_spec(&self, live: &LiveChild) -> Value {
        if self.children.takes_over_template(live) {
            template::without_restarted_at(spec_of(&live.object).clone())
        } else {
            template::own_spec(live)
        }
    }

    /// A `spec` with the template of the StatefulSet's ControllerRevision of this name, if it exists.
    pub(crate) async fn spec_in_revision(
        &self,
        revision: &str,
        selector: &Value,
    ) -> Result<Option<Value>, Failure> {
        let revisions = ResourceId::new("apps", "v1", "controllerrevisions");
        let path = revisions.object_path(self.name.namespace(), revision);
        let revision = self.children.cluster.api.get_optional(&path).await?;
        Ok(revision.and_then(|revision| template::spec_in_revision(&revision, selector)))
    }

    async fn send(
        &self,
        body: &Value,
        live: Option<&LiveChild>,
        policy: &ChildPolicy,
    ) -> Result<Option<Object>> {
        let live = live.map(|live| &live.object);
        let carried = carried(body, live, self.rolled_by, self.operator());
        self.children.apply_if_unchanged(body, live, carried, policy).await
    }

    /// For `Members`, whose set has its template while some of its pods have not.
    pub(crate) async fn request_turn_for_outdated_pods(&mut self, set: &Object) {
        let pods = PodCounts::of(set);
        // If the set's status says that no pod is outdated, the watch of the pods is behind.
        if let Some(state) = &self.state
            && !state.asked
            && !self.turn.has_turn
            && self.turn.wait.is_none()
            && !pods.is_rolled_out()
        {
            self.turn.request(state, pods).await;
        }
    }

    /// Whether a person has asked for the restart that is under way.
    pub(crate) fn is_asked_for(&self) -> bool {
        self.state.as_ref().is_some_and(|state| state.asked)
    }

    pub(crate) fn has_turn(&self) -> bool {
        self.turn.has_turn
    }

    /// Shows on the parent, or in the plan, why the restart waits.
    pub(crate) fn conclude(&mut self) {
        self.turn.conclude();
        let waits = self.turn.wait.as_ref().map(Wait::reason);
        self.note_for_plan(|restart| restart.waits = waits);
    }

    pub(crate) fn note_for_plan(&self, update: impl FnOnce(&mut PacedRestart)) {
        if plan_mode::is_on()
            && let Some(target) = Target::parse(&self.children.path(self.name))
        {
            DryRun::note_restart(target, update);
        }
    }

    /// A create or update handler that went on would finish, and nothing would ever apply the
    /// waiting template. So such a handler waits, and the pacer wakes it.
    pub(crate) fn wait_if_handler_runs_once(&self) -> Result<()> {
        if let Some(wait) = &self.turn.wait
            && runs_once(self.children.context.call.run.cause)
            && !plan_mode::is_on()
        {
            let message = format!("{} {wait}", self.turn.workload);
            bail!(Waiting::new(message).reason(wait.reason()).after(POLL));
        }
        Ok(())
    }
}

fn pods_of(live: Option<&LiveChild>) -> PodCounts {
    live.map(|live| PodCounts::of(&live.object)).unwrap_or_default()
}

/// Whether an apply has surely changed nothing, and would fail again.
fn is_refusal(error: &anyhow::Error) -> bool {
    error.is::<Permanent>()
        || error.downcast_ref().is_some_and(|failure: &Failure| failure.policy() == Policy::GiveUp)
}

/// What the successor of `live` has to know, in case the apply of `body` replaces the workload and
/// the handler's run ends between the deletion and the creation. It waits in the parent's record.
pub(crate) fn carried(
    body: &Value,
    live: Option<&Object>,
    rolled_by: RolledBy,
    operator: &OperatorName,
) -> Value {
    let mut carried = match rolled_by {
        RolledBy::Members => members::desired::carried(body),
        RolledBy::Controller => json!({}),
    };
    if let Some(mut state) = TemplateState::read(&body["metadata"]["annotations"], operator) {
        let status = live.and_then(|live| live.part("status"));
        state.revision = status.and_then(|it| it["updateRevision"].as_str()).map(Into::into);
        patch::merge(&mut carried, &state.to_patch(operator));
    }
    carried
}
