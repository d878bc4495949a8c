//! The writes of `Members` in a running operator.
//!
//! Each is conditional on the state that it was worked out from: an apply on the set's generation, and
//! a deletion of a pod or a patch of a claim on that object's `resourceVersion`.

use std::collections::BTreeMap;

use anyhow::{Context as _, Result};
use k8s_openapi::api::{
    apps::v1::StatefulSet,
    core::v1::{PersistentVolumeClaim, Pod},
};
use operator_core::{
    client::Verb,
    failure::Cause,
    object::Object,
    workloads::members::{
        Choice, Observed, Purpose, REVISION_LABEL, Roster,
        desired::{self, Before},
        ordinals, spec_of, volumes,
    },
    workloads::pacing::template,
};
use serde_json::{Value, json};

use super::{Applied, Restarts, VolumeState};
use crate::{
    Permanent,
    children::{ChildClient, ChildPolicy, is_outage},
    clock,
    extract::Events,
    handler::{Context, Extract},
    object_name::ObjectName,
    plan_mode,
    workloads::pacing::{
        PacedWorkload, RolledBy, TRIES, Window, carried, has_turn_on_server, keeps_changing,
    },
};

/// The members of one parent's sets, as one call of a handler sees them.
pub(super) struct InCluster {
    pub(super) sets: ChildClient,
    events: Events,
}

impl InCluster {
    pub(super) fn new(context: &Context) -> Result<Self> {
        Ok(Self {
            sets: ChildClient::of::<StatefulSet>(context)?,
            events: Events::extract(context)?,
        })
    }

    pub(super) async fn apply(&self, desired: &Value, window: Option<&Window>) -> Result<Applied> {
        let (name, desired) = &self.sets.check_desired(&serde_json::to_vec(desired)?)?;
        let mut workload = PacedWorkload::new(&self.sets, name, window, RolledBy::Members);
        let (mut body, set) = self.apply_safe_part(&mut workload, name, desired).await?;
        let mut observed = self.observe(set).await?;
        let restarts = self.restarts(&mut workload, desired, &observed).await;
        workload.conclude();
        let (volumes, resized_templates) = self.grow_claims(desired, &observed).await?;
        if !resized_templates.is_empty() {
            let mut resized = body.clone();
            volumes::take_sizes(&mut resized, desired, &resized_templates);
            let Some(set) = self.apply_over(&resized, Some(&observed.set)).await? else {
                return Err(keeps_changing(&self.sets, name));
            };
            body = resized;
            observed.set = set;
        }
        let replaced = self.replace_dead_pod(&observed).await?;
        workload.wait_if_handler_runs_once()?;
        Ok(Applied { body, observed, volumes, replaced, restarts })
    }

    /// Applies all of `desired` that needs no care. Returns what it has applied, and the set.
    async fn apply_safe_part(
        &self,
        workload: &mut PacedWorkload<'_>,
        name: &ObjectName,
        desired: &Value,
    ) -> Result<(Value, Object)> {
        let policy = ChildPolicy::recreating();
        if let Some(live) = self.sets.remembered(name)
            && let Ok(body) = desired::to_apply(desired, &Before::Live(live.object.value()))
            && let Some(applied) = workload.apply(body, Some(&live), &policy).await?
        {
            return Ok(applied);
        }
        // A set is missing, or cannot be changed, only if the server says so.
        let cannot_apply = || format!("cannot apply {}", self.sets.describe(name));
        for _ in 0..TRIES {
            let live =
                self.sets.read_unless_foreign(name, &policy).await.with_context(cannot_apply)?;
            let body = match &live {
                Some(live) => desired::to_apply(desired, &Before::Live(live.object.value())),
                None => {
                    let carried = self.sets.carried_for(name).unwrap_or_default();
                    let pods = self.selected_pods(name.namespace(), &desired["spec"]).await?;
                    desired::to_apply(desired, &Before::Missing { carried: &carried, pods: &pods })
                }
            };
            let body = body.map_err(|why| {
                Permanent::new(format!("{}: {why}", cannot_apply())).reason("UnsafeChange")
            })?;
            if let Some(applied) = workload.apply(body, live.as_ref(), &policy).await? {
                return Ok(applied);
            }
        }
        Err(keeps_changing(&self.sets, name))
    }

    /// Applies a variant of a body that `apply_safe_part` has applied.
    async fn apply_over(&self, body: &Value, live: Option<&Object>) -> Result<Option<Object>> {
        let carried = carried(body, live, RolledBy::Members, &self.sets.cluster.name);
        self.sets.apply_if_unchanged(body, live, carried, &ChildPolicy::recreating()).await
    }

    /// Whether the members with an old template may be restarted. The set may have its template and
    /// still lack a turn, as when it has given its turn back, so this asks for one if need be.
    async fn restarts(
        &self,
        workload: &mut PacedWorkload<'_>,
        desired: &Value,
        observed: &Observed,
    ) -> Restarts {
        let wanted = desired["spec"]["replicas"].as_u64();
        if Roster::new(observed, wanted, clock::wall()).has_old_template() {
            workload.request_turn_for_outdated_pods(&observed.set).await;
        }
        if plan_mode::is_on() {
            self.count_outdated_for_plan(workload, wanted, observed).await;
            Restarts::AskedFor
        } else if workload.is_asked_for() {
            Restarts::AskedFor
        } else if workload.has_turn() {
            Restarts::InTurn
        } else {
            Restarts::Wait
        }
    }

    /// Under `plan` no controller has seen the set's new template, so the template is compared with
    /// that of each pod's revision. If a revision cannot be read, its pods count as outdated.
    async fn count_outdated_for_plan(
        &self,
        workload: &PacedWorkload<'_>,
        wanted: Option<u64>,
        Observed { set, pods, .. }: &Observed,
    ) {
        let mut pods_by_revision = BTreeMap::new();
        let staying = wanted.map_or(usize::MAX, |count| count as usize);
        for pod in pods.iter().take(staying) {
            let revision = pod.label(REVISION_LABEL).unwrap_or_default();
            *pods_by_revision.entry(revision).or_insert(0) += 1;
        }
        let mut outdated = 0;
        for (revision, pods) in pods_by_revision {
            let spec = workload.spec_in_revision(revision, &spec_of(set)["selector"]).await;
            let spec = spec.ok().flatten();
            if !template::is_same(&json!({"spec": spec}), set.value()) {
                outdated += pods;
            }
        }
        // Without pods, as in a cluster with no controllers, the plan goes by `replicas`.
        if !pods.is_empty() {
            workload.note_for_plan(|restart| restart.outdated = Some(outdated));
        }
    }

    /// Also returns the claim templates whose claims all ask for the desired size now.
    async fn grow_claims(
        &self,
        desired: &Value,
        observed: &Observed,
    ) -> Result<(VolumeState, Vec<String>)> {
        let mut resizing = volumes::plan(desired, observed);
        let mut cannot_grow = None;
        for growth in &resizing.growths {
            let Some(claim) = observed.claim(&growth.claim) else { continue };
            let patch = json!({
                "metadata": {"resourceVersion": claim.resource_version()},
                "spec": {"resources": {"requests": {"storage": growth.size}}},
            });
            let path = self
                .watch_of::<PersistentVolumeClaim>()?
                .id
                .object_path(claim.namespace(), claim.name());
            match self.sets.send(Verb::AMEND, &path, &patch).await {
                Ok(_) => {
                    self.sets.cluster.metrics.count_member("grown");
                    self.events.normal(
                        "VolumeGrowing",
                        format!("{} grows to {}", growth.claim, growth.size),
                    );
                    continue;
                }
                // The claim's change is on its way through the watch, and wakes the handler.
                Err(failure) if matches!(failure.cause(), Cause::Conflict | Cause::Gone) => {}
                // `require_ready` waits for the claim, so this is tried again soon.
                Err(failure) if is_outage(&failure) => {}
                Err(failure) => {
                    let message = format!(
                        "the claim {} cannot grow to {}: {failure}",
                        growth.claim, growth.size
                    );
                    cannot_grow.get_or_insert(message);
                }
            }
            resizing.templates.retain(|template| *template != growth.template);
        }
        // A handler that does not call `require_ready` would show neither.
        for (reason, message) in
            [("VolumeCannotGrow", &cannot_grow), ("VolumeCannotShrink", &resizing.refusal)]
        {
            if let Some(message) = message {
                self.sets.warn_once(reason, message);
            }
        }
        let state =
            VolumeState { cannot_shrink: resizing.refusal, cannot_grow, wait: resizing.wait };
        Ok((state, resizing.templates))
    }

    async fn replace_dead_pod(&self, observed: &Observed) -> Result<Option<Choice>> {
        let dead_pod =
            |observed: &Observed| Roster::new(observed, None, clock::wall()).next_dead_pod();
        if dead_pod(observed).is_none() {
            return Ok(None);
        }
        let Some(fresh) = self.observe_on_server(&observed.set).await? else { return Ok(None) };
        let Some(choice) = dead_pod(&fresh) else { return Ok(None) };
        if !self.delete_pod(&choice, &fresh).await? {
            return Ok(None);
        }
        self.report(
            "replaced",
            "MemberReplaced",
            format!("{} is outdated and cannot start", choice.name),
        );
        Ok(Some(choice))
    }

    /// `fresh` comes from the server and allows `choice`, and `applied` is from the last `apply`. Returns
    /// `false` if something has changed since, so that nothing was stopped.
    pub(super) async fn stop(
        &self,
        choice: &Choice,
        fresh: &Observed,
        applied: &Applied,
    ) -> Result<bool> {
        // The change may have been taken back while the handler drained the member.
        if self.sets.has_parent_spec_changed().await? {
            return Ok(false);
        }
        let name = &choice.name;
        if choice.purpose == Purpose::Restart {
            // The turn may have timed out while the handler drained the member.
            if applied.restarts == Restarts::InTurn
                && !has_turn_on_server(&self.sets, &fresh.set).await
            {
                return Ok(false);
            }
            if !self.delete_pod(choice, fresh).await? {
                return Ok(false);
            }
            self.report(
                "restarted",
                "MemberRestarted",
                format!("{name} is outdated, and restarts"),
            );
            return Ok(true);
        }
        let ordinals = ordinals(spec_of(&fresh.set));
        let mut smaller = applied.body.clone();
        smaller["spec"]["replicas"] = (ordinals.end - ordinals.start).saturating_sub(1).into();
        if self.apply_over(&smaller, Some(&fresh.set)).await?.is_none() {
            return Ok(false);
        }
        self.report("removed", "MemberRemoved", format!("{name} leaves the set"));
        Ok(true)
    }

    /// Returns `false` if the pod has changed since `fresh` was read.
    async fn delete_pod(&self, choice: &Choice, fresh: &Observed) -> Result<bool> {
        let Some(pod) = fresh.pods.iter().find(|pod| pod.name() == choice.name) else {
            return Ok(false);
        };
        let preconditions = json!({"uid": pod.uid(), "resourceVersion": pod.resource_version()});
        let path = self.watch_of::<Pod>()?.id.object_path(pod.namespace(), pod.name());
        match self.sets.send(Verb::DELETE, &path, &json!({"preconditions": preconditions})).await {
            Ok(_) => Ok(true),
            Err(failure) if matches!(failure.cause(), Cause::Conflict | Cause::Gone) => Ok(false),
            Err(failure) => Err(failure).context(format!("cannot delete the pod {}", pod.name())),
        }
    }

    fn report(&self, action: &'static str, reason: &'static str, message: String) {
        tracing::info!("{message}");
        self.sets.cluster.metrics.count_member(action);
        self.events.normal(reason, message);
    }

    pub(super) fn set_wait_note(&self, note: Option<String>) {
        if let Some(slot) = &self.sets.scope.wait_note {
            *slot.lock() = note;
        }
    }
}
