//! Turns a Deployment's `maxSurge` and `maxUnavailable` into numbers of pods.

use serde_json::Value;

use crate::workloads::object::{Object, count};

#[derive(Debug, PartialEq)]
pub(super) struct Limits {
    /// How many pods there may be beyond `replicas`.
    pub(super) surge: usize,
    /// How many pods must stay available.
    pub(super) min_available: usize,
}

impl Limits {
    pub(super) fn of(deployment: &Object) -> Self {
        let replicas = deployment.replicas();
        let rolling = &deployment["spec"]["strategy"]["rollingUpdate"];
        // The strategy `Recreate` has no `rollingUpdate`.
        if rolling.is_null() {
            return Self { surge: 0, min_available: replicas };
        }
        // As in Kubernetes, `maxSurge` is rounded up and `maxUnavailable` down.
        let surge = hundredths(&rolling["maxSurge"], replicas).div_ceil(100);
        let mut unavailable = hundredths(&rolling["maxUnavailable"], replicas) / 100;
        if surge == 0 && unavailable == 0 {
            // For example, 10% of 3 replicas is rounded down to 0. With no surge either, the
            // rollout could never begin, so one pod may be unavailable.
            unavailable = 1;
        }
        Self { surge, min_available: replicas.saturating_sub(unavailable) }
    }
}

/// A number of pods or a percentage of `replicas`, in hundredths of a pod.
fn hundredths(amount: &Value, replicas: usize) -> usize {
    let percent = amount.as_str().and_then(|text| text.strip_suffix('%')?.parse::<usize>().ok());
    match percent {
        Some(percent) => percent.saturating_mul(replicas),
        None => count(amount).saturating_mul(100),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::workloads::kind::Kind;

    #[test]
    fn a_surge_is_rounded_up_and_the_unavailable_pods_down() {
        for (replicas, max_surge, max_unavailable, surge, min_available) in [
            (1, json!("25%"), json!("25%"), 1, 1),
            (10, json!("25%"), json!("25%"), 3, 8),
            (3, json!(0), json!("10%"), 0, 2),
            (2, json!(4), json!(5), 4, 0),
        ] {
            let rolling = json!({"maxSurge": max_surge, "maxUnavailable": max_unavailable});
            let spec = json!({"replicas": replicas, "strategy": {"rollingUpdate": rolling}});
            let deployment = Object { kind: Kind::Deployment, json: json!({"spec": spec}) };
            assert_eq!(Limits::of(&deployment), Limits { surge, min_available }, "{spec}");
        }
    }
}
