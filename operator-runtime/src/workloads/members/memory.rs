//! Members for a unit test, with no cluster. A pod that is missing is made at once, and is ready.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::{Result, bail};
use k8s_openapi::api::core::v1::Pod;
use operator_core::{
    json::digest::DigestKey,
    object::Object,
    workloads::members::{
        Choice, Observed, Purpose, REVISION_LABEL, Roster,
        desired::{self, Before},
        ordinal_of, ordinals, pod_name, spec_of, volumes,
    },
    workloads::{names::LONGEST_STATEFUL_SET_NAME, pacing::template},
};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::{Applied, Restarts, VolumeState, decode};
use crate::{Permanent, clock};

#[derive(Clone, Default)]
pub(super) struct InMemory(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    /// By the set's name.
    sets: BTreeMap<String, Observed>,
    stopped: Vec<String>,
    /// A set keeps its pod template, as it does while it waits for a turn.
    has_no_turn: bool,
}

impl InMemory {
    pub(super) fn running(set: &Value) -> Self {
        let memory = Self::default();
        memory.apply(set).expect("a StatefulSet for a unit test must be valid");
        memory
    }

    pub(super) fn observe(&self, name: &str) -> Option<Observed> {
        self.0.lock().sets.get(name).cloned()
    }

    pub(super) fn stopped(&self) -> Vec<String> {
        self.0.lock().stopped.clone()
    }

    pub(super) fn deny_turns(&self) {
        self.0.lock().has_no_turn = true;
    }

    pub(super) fn apply(&self, desired: &Value) -> Result<Applied> {
        let name = desired["metadata"]["name"].as_str().unwrap_or_default();
        let earlier = self.observe(name);
        let before = match &earlier {
            Some(earlier) => Before::Live(earlier.set.value()),
            None => Before::Missing { carried: &Value::Null, pods: &[] },
        };
        let refuse = |why| Permanent::new(format!("cannot apply StatefulSet {name}: {why}"));
        if !(1..=LONGEST_STATEFUL_SET_NAME).contains(&name.len()) {
            bail!(refuse(format!(
                "its name must have 1 to {LONGEST_STATEFUL_SET_NAME} characters"
            )));
        }
        let mut body = desired::to_apply(desired, &before).map_err(refuse)?;
        let mut volumes = VolumeState::default();
        let has_no_turn = self.0.lock().has_no_turn;
        if let Some(earlier) = &earlier {
            if has_no_turn {
                template::replace(&mut body, spec_of(&earlier.set));
            }
            let resizing = volumes::plan(desired, earlier);
            volumes::take_sizes(&mut body, desired, &resizing.templates);
            volumes.cannot_shrink = resizing.refusal;
            if body["spec"]["replicas"].is_null() {
                body["spec"]["replicas"] = spec_of(&earlier.set)["replicas"].clone();
            }
        }
        let observed = run_controller(body.clone(), earlier.map(|it| it.pods).unwrap_or_default());
        self.0.lock().sets.insert(name.into(), observed.clone());

        let replaced = Roster::new(&observed, None, clock::wall()).next_dead_pod();
        if let Some(choice) = &replaced {
            self.stop(name, choice);
        }
        let restarts = if has_no_turn { Restarts::Wait } else { Restarts::AskedFor };
        Ok(Applied { body, observed, volumes, replaced, restarts })
    }

    pub(super) fn stop(&self, set_name: &str, choice: &Choice) {
        let mut state = self.0.lock();
        let Some(Observed { set, mut pods, .. }) = state.sets.remove(set_name) else { return };
        pods.retain(|pod| pod.name() != choice.name);
        let mut body = set.value().clone();
        if choice.purpose == Purpose::Leave {
            body["spec"]["replicas"] = ordinals(spec_of(&set)).count().saturating_sub(1).into();
        }
        state.sets.insert(set_name.into(), run_controller(body, pods));
        state.stopped.push(choice.name.clone());
    }

    pub(super) fn change_pod(&self, name: &str, change: impl FnOnce(&mut Pod)) {
        let mut state = self.0.lock();
        let mut pods = state.sets.values_mut().flat_map(|observed| &mut observed.pods);
        let stored = pods.find(|pod| pod.name() == name).expect("the set has no pod of that name");
        let mut pod = decode(stored).expect("the pod was made from a typed template");
        change(&mut pod);
        *stored = json!(pod).into();
    }
}

/// Gives the set its status, and a pod with bound claims for each ordinal.
fn run_controller(mut set: Value, mut pods: Vec<Object>) -> Observed {
    let template = set["spec"]["template"].clone();
    let revision = DigestKey::default().salted("").of(Some(&template)).to_hex();
    let ordinals = ordinals(&set["spec"]);
    set["metadata"]["generation"] = 1.into();
    set["status"] = json!({"observedGeneration": 1, "replicas": ordinals.clone().count(), "updateRevision": revision});
    let set = Object::from(set);
    for name in ordinals.map(|ordinal| pod_name(set.name(), ordinal)) {
        if pods.iter().all(|pod| pod.name() != name) {
            let mut pod = template.clone();
            pod["metadata"]["name"] = name.into();
            pod["metadata"]["namespace"] = set.namespace().into();
            pod["metadata"]["labels"][REVISION_LABEL] = revision.as_str().into();
            let ready = json!({"type": "Ready", "status": "True", "lastTransitionTime": "2000-01-01T00:00:00Z"});
            pod["status"] = json!({"phase": "Running", "conditions": [ready]});
            pods.push(pod.into());
        }
    }
    pods.sort_by_key(|pod| ordinal_of(&set, pod));
    let mut claims = Vec::new();
    for pod in &pods {
        let templates = spec_of(&set)["volumeClaimTemplates"].as_array().into_iter().flatten();
        for (name, template) in volumes::claim_names(&set, pod).into_iter().zip(templates) {
            let spec = &template["spec"];
            let status = json!({"capacity": spec["resources"]["requests"]});
            claims.push(json!({"metadata": {"name": name}, "spec": spec, "status": status}).into());
        }
    }
    Observed { set, pods, claims }
}
