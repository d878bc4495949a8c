//! The writes of `Members` in a running operator.
//!
//! Each is conditional on the state that it was worked out from: an apply on the set's generation, and
//! a deletion of a pod or a patch of a claim on that object's `resourceVersion`.

use std::time::Duration;

use anyhow::{Context as _, Result, bail};
use k8s_openapi::api::{
    apps::v1::StatefulSet,
    core::v1::{PersistentVolumeClaim, Pod},
};
use operator_core::{
    client::Verb,
    failure::Cause,
    object::Object,
    workloads::members::{
        Choice, Observed, Purpose, Roster,
        desired::{self, Before},
        ordinals, spec_of, volumes,
    },
};
use serde_json::{Value, json};

use super::{Applied, VolumeState};
use crate::{
    Permanent, Waiting,
    children::{ChildClient, is_outage},
    clock,
    extract::Events,
    handler::{Context, Extract},
    object_name::ObjectName,
};

/// How often the set to apply is worked out anew, because the live set had changed.
const TRIES: usize = 3;
/// How soon a handler runs again if the set has changed each time.
const RETRY: Duration = Duration::from_secs(1);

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

    pub(super) async fn apply(&self, desired: &Value) -> Result<Applied> {
        let (mut body, set) = self.apply_safe_part(desired).await?;
        let mut observed = self.observe(set).await?;
        let (volumes, resized_templates) = self.grow_claims(desired, &observed).await?;
        if !resized_templates.is_empty() {
            let mut resized = body.clone();
            volumes::take_sizes(&mut resized, desired, &resized_templates);
            let Some(set) = self.apply_over(&resized, Some(&observed.set)).await? else {
                return Err(keeps_changing(observed.set.name()));
            };
            body = resized;
            observed.set = set;
        }
        let replaced = self.replace_dead_pod(&observed).await?;
        Ok(Applied { body, observed, volumes, replaced })
    }

    /// Applies all of `desired` that needs no care. Returns what it has applied, and the set.
    async fn apply_safe_part(&self, desired: &Value) -> Result<(Value, Object)> {
        let name = self.name_of(desired)?;
        if let Some(live) = self.sets.remembered(&name)
            && let Ok(body) = desired::to_apply(desired, &Before::Live(live.value()))
            && let Some(set) = self.apply_over(&body, Some(&live)).await?
        {
            return Ok((body, set));
        }
        // A set is missing, or cannot be changed, only if the server says so.
        let cannot_apply = || format!("cannot apply {}", self.sets.describe(&name));
        for _ in 0..TRIES {
            let live = self.sets.read_unless_foreign(&name).await.with_context(cannot_apply)?;
            let body = match &live {
                Some(live) => desired::to_apply(desired, &Before::Live(live.value())),
                None => {
                    let carried = self.sets.carried_for(&name).unwrap_or_default();
                    let pods = self.selected_pods(name.namespace(), &desired["spec"]).await?;
                    desired::to_apply(desired, &Before::Missing { carried: &carried, pods: &pods })
                }
            };
            let body = body.map_err(|why| {
                Permanent::new(format!("{}: {why}", cannot_apply())).reason("UnsafeChange")
            })?;
            if let Some(set) = self.apply_over(&body, live.as_ref()).await? {
                return Ok((body, set));
            }
        }
        Err(keeps_changing(name.name()))
    }

    fn name_of(&self, desired: &Value) -> Result<ObjectName> {
        let Some(name) = desired["metadata"]["name"].as_str() else {
            bail!(Permanent::new("the StatefulSet for `Members` needs a metadata.name"));
        };
        let namespace = desired["metadata"]["namespace"].as_str().map(str::to_owned);
        self.sets.locate(ObjectName { namespace, name: name.into() })
    }

    async fn apply_over(&self, body: &Value, live: Option<&Object>) -> Result<Option<Object>> {
        self.sets.apply_if_unchanged(body, live, desired::carried(body)).await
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

    /// `fresh` comes from the server and allows `choice`, and `body` is what was last applied. Returns
    /// `false` if something has changed since, so that nothing was stopped.
    pub(super) async fn stop(
        &self,
        choice: &Choice,
        fresh: &Observed,
        body: &Value,
    ) -> Result<bool> {
        // The change may have been taken back while the handler drained the member.
        if self.sets.has_parent_spec_changed().await? {
            return Ok(false);
        }
        let name = &choice.name;
        if choice.purpose == Purpose::Restart {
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
        let mut smaller = body.clone();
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

fn keeps_changing(set: &str) -> anyhow::Error {
    Waiting::new(format!("StatefulSet {set} has changed meanwhile")).after(RETRY).into()
}
