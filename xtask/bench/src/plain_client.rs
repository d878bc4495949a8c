//! The tasks of bench/kube-rs/plain.rs, a client that makes and checks many objects quickly.
//!
//! The benchmark uses that client to set up its objects, which are mostly of its own custom
//! resource, Thing. A *contender* is an operator that is being measured.

/// What the plain client does for each of a number of objects. The objects are in the namespace
/// `default`, and are named `t0`, `t1` and so on.
#[derive(Clone, Copy, Debug)]
pub enum Task {
    CreateThings {
        payload_bytes: usize,
    },
    /// Creates Secrets that have the same names as the Things.
    CreateSecrets {
        bytes: usize,
    },
    /// Creates Secrets with other names, which no contender needs.
    CreateUnrelatedSecrets {
        bytes: usize,
    },
    /// Creates running Pods, and numbers them from `first` on.
    CreatePods {
        first: usize,
    },
    /// Sets the restart count in each Pod's status, as a kubelet would.
    RestartPods {
        restarts: usize,
    },
    /// Sets the ready replicas in each Deployment's status, as its controller would.
    RollOut {
        ready_replicas: usize,
    },
    /// Succeeds if enough Things have a `status.size` that is their `spec.size` plus `surplus`.
    Check {
        surplus: usize,
    },
}

impl Task {
    /// The plain client's arguments, to do this for `count` objects.
    pub fn arguments(self, count: usize) -> [String; 3] {
        let (name, number) = match self {
            Self::CreateThings { payload_bytes } => ("create", payload_bytes),
            Self::CreateSecrets { bytes } => ("secrets", bytes),
            Self::CreateUnrelatedSecrets { bytes } => ("unrelated", bytes),
            Self::CreatePods { first } => ("pods", first),
            Self::RestartPods { restarts } => ("restart", restarts),
            Self::RollOut { ready_replicas } => ("rollout", ready_replicas),
            Self::Check { surplus } => ("check", surplus),
        };
        [name.to_owned(), count.to_string(), number.to_string()]
    }
}
