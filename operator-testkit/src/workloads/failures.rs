//! The failures that a test has asked for with `Workloads::fail`, and the pods that each covers.
//!
//! A *revision* is one version of a workload's pod template. The failure of a Deployment, a
//! StatefulSet or a DaemonSet *covers* the revisions whose pods crash, and *spares* the revisions
//! whose pods go on running.

use std::collections::{BTreeSet, HashMap};

use super::{kind::Kind, object::Object, revision, snapshot::Snapshot};

/// The failures in force, by the workload's kind and name.
#[derive(Default)]
pub(super) struct Failures(HashMap<(Kind, String), Failure>);

struct Failure {
    message: String,
    covers: Covers,
}

/// What a failure applies to.
enum Covers {
    /// No snapshot has had the workload since `fail` was called. If the call replaced an earlier
    /// failure of the workload, the set has the revisions which the earlier failure spared.
    NotKnownYet(Option<BTreeSet<String>>),
    /// The Job or the Pod with this UID. A later object of the same name does not fail.
    Object(String),
    /// Every revision except these, which were the workload's older revisions when `fail` was
    /// called. So the workload's old pods go on running, and a rollback heals the workload.
    RevisionsBesides(BTreeSet<String>),
}

impl Failures {
    pub(super) fn add(&mut self, kind: Kind, name: &str, message: &str) {
        let spared = match self.0.remove(&(kind, name.into())).map(|earlier| earlier.covers) {
            Some(Covers::RevisionsBesides(spared)) => Some(spared),
            _ => None,
        };
        let failure = Failure { message: message.into(), covers: Covers::NotKnownYet(spared) };
        self.0.insert((kind, name.into()), failure);
    }

    pub(super) fn remove(&mut self, kind: Kind, name: &str) {
        self.0.remove(&(kind, name.into()));
    }

    /// Decides what each new failure covers, if its workload exists by now.
    pub(super) fn resolve(&mut self, snapshot: &Snapshot) {
        for ((kind, name), failure) in &mut self.0 {
            if let Covers::NotKnownYet(spared) = &mut failure.covers
                && let Some(workload) = snapshot.get(*kind, name)
            {
                failure.covers = match kind {
                    Kind::Job | Kind::Pod => Covers::Object(workload.uid().into()),
                    _ => {
                        let mut spared =
                            spared.take().unwrap_or_else(|| revisions(snapshot, workload));
                        spared.remove(&revision::latest(workload));
                        Covers::RevisionsBesides(spared)
                    }
                };
            }
        }
    }

    /// The message with which the workload's present template is to fail.
    pub(super) fn of_workload(&self, workload: &Object) -> Option<&str> {
        self.of_revision(workload, &revision::latest(workload))
    }

    /// The message with which the pod is to fail, by itself or as part of its workload.
    pub(super) fn of_pod(&self, snapshot: &Snapshot, pod: &Object) -> Option<&str> {
        let revision = revision::of(pod);
        self.of_revision(pod, revision).or(self.of_revision(snapshot.workload_of(pod), revision))
    }

    /// The message of the workload's failure, if it has a failure that covers `revision`.
    fn of_revision(&self, workload: &Object, revision: &str) -> Option<&str> {
        let failure = self.0.get(&(workload.kind, workload.name().into()))?;
        let is_covered = match &failure.covers {
            Covers::NotKnownYet(_) => false,
            Covers::Object(uid) => uid == workload.uid(),
            Covers::RevisionsBesides(spared) => !spared.contains(revision),
        };
        is_covered.then_some(&failure.message)
    }
}

/// Every revision that the workload has a ReplicaSet or a ControllerRevision for.
fn revisions(snapshot: &Snapshot, workload: &Object) -> BTreeSet<String> {
    let kind = revision::history_kind(workload);
    let mut history = snapshot.controlled_by(workload, kind);
    // If the workload was just deleted with `--cascade=orphan` and created again, it has yet to
    // adopt the history that its predecessor left behind.
    history.extend(snapshot.adoptable_by(workload, kind));
    history.iter().map(|stored| revision::of(stored).to_owned()).collect()
}
