//! The workloads, pods and claims of one namespace, listed at the start of a *round*. In a round,
//! each simulated controller works out its next writes from this same snapshot.

use std::collections::{BTreeMap, HashMap};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::{
    Client,
    core::{Selector, SelectorExt},
};
use serde::Deserialize;
use serde_json::Value;

use super::{
    clock::Now,
    kind::Kind,
    object::{Object, text},
};
use crate::{Error, Objects};

pub(super) const STORAGE_CLASSES: &str = "/apis/storage.k8s.io/v1/storageclasses";

pub(super) struct Snapshot {
    /// The listed objects, by kind and then by name.
    objects: HashMap<Kind, BTreeMap<String, Object>>,
    /// For each UID, the objects that have an owner reference to it.
    dependents: HashMap<String, Vec<(Kind, String)>>,
    /// The objects that have no controller, and so may be adopted.
    orphans: Vec<(Kind, String)>,
    /// The StorageClasses by name. They are listed only if a claim has yet to be bound or to grow.
    storage_classes: HashMap<String, Value>,
    pub(super) now: Now,
    pub(super) settings: Settings,
}

/// The settings of the simulation, which are the same in each round.
#[derive(Clone, Copy, Default)]
pub(super) struct Settings {
    /// Whether the test says what each pod does, through `HarnessBuilder::pods`. Only then does a
    /// pod take time to become available and to terminate.
    pub(super) is_scripted: bool,
    /// Whether the control plane runs the real garbage collector.
    pub(super) has_real_collector: bool,
}

impl Snapshot {
    pub(super) fn new(now: Now, settings: Settings) -> Self {
        Self {
            objects: HashMap::new(),
            dependents: HashMap::new(),
            orphans: Vec::new(),
            storage_classes: HashMap::new(),
            now,
            settings,
        }
    }

    /// Fills the snapshot with the objects of `namespace`.
    pub(super) async fn list(&mut self, client: &Client, namespace: &str) -> Result<(), Error> {
        for kind in Kind::ALL {
            for json in Objects::new(client.clone(), kind.path(namespace)).list().await? {
                self.add(Object { kind, json });
            }
        }
        if self.all(Kind::PersistentVolumeClaim).any(|claim| !claim.has_requested_capacity()) {
            for class in Objects::new(client.clone(), STORAGE_CLASSES).list().await? {
                self.storage_classes.insert(text(&class["metadata"]["name"]).into(), class);
            }
        }
        Ok(())
    }

    pub(super) fn add(&mut self, object: Object) {
        let key = (object.kind, object.name().to_owned());
        for owner in object.owners() {
            self.dependents.entry(text(&owner["uid"]).into()).or_default().push(key.clone());
        }
        if object.controller().is_none() {
            self.orphans.push(key.clone());
        }
        self.objects.entry(key.0).or_default().insert(key.1, object);
    }

    /// The objects of `kind`, in the order of their names.
    pub(super) fn all(&self, kind: Kind) -> impl Iterator<Item = &Object> {
        self.objects.get(&kind).into_iter().flat_map(BTreeMap::values)
    }

    pub(super) fn get(&self, kind: Kind, name: &str) -> Option<&Object> {
        self.objects.get(&kind)?.get(name)
    }

    /// The object that an owner reference names, if it is here and has that UID.
    pub(super) fn owner(&self, reference: &Value) -> Option<&Object> {
        let owner = self.get(Kind::of_reference(reference)?, text(&reference["name"]))?;
        (reference["uid"] == owner.uid()).then_some(owner)
    }

    /// The top of the object's chain of controllers: for a Deployment's pod, the Deployment.
    pub(super) fn workload_of<'a>(&'a self, object: &'a Object) -> &'a Object {
        let mut top = object;
        // The longest chain has two links: from a Pod to its ReplicaSet, and on to the Deployment.
        // The bound also prevents an endless loop if owner references form a cycle.
        for _ in 0..2 {
            if let Some(owner) = top.controller().and_then(|reference| self.owner(reference)) {
                top = owner;
            }
        }
        top
    }

    /// The objects that have an owner reference to `owner`.
    pub(super) fn dependents(&self, owner: &Object) -> impl Iterator<Item = &Object> {
        let keys = self.dependents.get(owner.uid()).into_iter().flatten();
        keys.filter_map(|(kind, name)| self.get(*kind, name))
    }

    /// The objects of `kind` whose controller is `owner`, in the order of their names.
    pub(super) fn controlled_by(&self, owner: &Object, kind: Kind) -> Vec<&Object> {
        let is_controlled = |object: &Object| {
            object.controller().is_some_and(|controller| controller["uid"] == owner.uid())
        };
        self.dependents(owner)
            .filter(|object| object.kind == kind && is_controlled(object))
            .collect()
    }

    /// The objects of `kind` that have no controller, and match the selector of `owner`.
    pub(super) fn adoptable_by(&self, owner: &Object, kind: Kind) -> Vec<&Object> {
        let keys = self.orphans.iter().filter(|(found, _)| *found == kind);
        let orphans = keys.filter_map(|(_, name)| self.get(kind, name));
        orphans.filter(|orphan| !orphan.is_deleting() && selects(owner, orphan)).collect()
    }

    /// The pods that have a volume with this claim.
    pub(super) fn pods_using<'a>(&'a self, claim: &'a Object) -> impl Iterator<Item = &'a Object> {
        self.all(Kind::Pod).filter(|pod| pod.claim_names().any(|name| name == claim.name()))
    }

    /// The claim's StorageClass. It is null if the class does not exist, and also if the classes
    /// were not listed because every claim has its capacity.
    pub(super) fn class_of(&self, claim: &Object) -> &Value {
        let class = self.storage_classes.get(text(&claim["spec"]["storageClassName"]));
        class.unwrap_or(&Value::Null)
    }

    /// Whether the pod has been ready for the `minReadySeconds` of its `workload`. Unless the test
    /// scripts the pods, a ready pod is available at once.
    pub(super) fn is_available(&self, pod: &Object, workload: &Object) -> bool {
        let seconds = &workload["spec"]["minReadySeconds"];
        let ready_since = &pod.condition("Ready")["lastTransitionTime"];
        let has_waited = !self.settings.is_scripted
            || seconds.is_null()
            || self.now.is_past_seconds(ready_since, seconds);
        pod.is_ready() && has_waited
    }
}

/// Whether the labels of `object` match the selector of `workload`.
pub(super) fn selects(workload: &Object, object: &Object) -> bool {
    // The server has validated the selector.
    let Ok(selector) = LabelSelector::deserialize(&workload["spec"]["selector"]) else {
        return false;
    };
    let labels = BTreeMap::deserialize(&object["metadata"]["labels"]).unwrap_or_default();
    Selector::try_from(selector).is_ok_and(|selector| selector.matches(&labels))
}
