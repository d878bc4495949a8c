//! The failures that a test has asked for with `Workloads::fail`, and the pods that each covers.

use std::collections::{BTreeSet, HashMap};

use super::{kind::Kind, object::Object, revision, snapshot::Snapshot};

/// By the workload's kind and name.
#[derive(Default)]
pub(super) struct Failures(HashMap<(Kind, String), Failure>);

struct Failure {
    message: String,
    covers: Covers,
}

enum Covers {
    /// The workload has not been seen since the call. If an earlier failure of it still lasts, this
    /// has the revisions which that one spares.
    NotKnownYet(Option<BTreeSet<String>>),
    /// The Job or the Pod with this UID. A successor of the same name starts afresh.
    Object(String),
    /// Each revision other than these, which the workload had left behind before the call. So its
    /// old pods go on running, and a rollback heals it.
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

fn revisions(snapshot: &Snapshot, workload: &Object) -> BTreeSet<String> {
    let kind = revision::history_kind(workload);
    let mut history = snapshot.controlled_by(workload, kind);
    // A workload that has just been replaced has yet to adopt its predecessor's history.
    history.extend(snapshot.adoptable_by(workload, kind));
    history.iter().map(|it| revision::of(it).to_owned()).collect()
}
