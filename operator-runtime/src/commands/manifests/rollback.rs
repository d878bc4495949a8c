//! The Helm hook that stops a rollback which would lose stored data.
//!
//! `helm rollback` applies the CRDs of the earlier revision. If they lack a field that an object
//! has, the API server erases that field at the object's next write. A template cannot check for
//! that, because Helm renders no templates during a rollback. But Helm first runs the earlier
//! revision's `pre-rollback` hooks, and changes nothing if a hook fails. This hook is a Job that
//! runs the command `check-crds` of that revision's image.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::{
        batch::v1::{Job, JobSpec},
        core::v1::{PodTemplateSpec, ServiceAccount},
        rbac::v1::PolicyRule,
    },
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use operator_core::name::OperatorName;

use super::{
    Crd,
    deployment::{Rollout, command_pod},
    manifest::{Manifest, metadata_in},
    roles::OperatorRoles,
};
use crate::config::Config;

/// How long the Job may run. It is less than Helm's default timeout of five minutes, so that Helm
/// reports the Job's failure instead of a timeout.
const DEADLINE_SECONDS: i64 = 240;
/// How long a failed Job is kept, so that a person can read its log.
const KEPT_SECONDS: i32 = 3600;

/// The hook's objects: the Job, and a ServiceAccount with a ClusterRole and its binding. The Job
/// must list objects in all namespaces, which the operator's own ServiceAccount may not be allowed
/// to do.
pub(super) fn hook(
    config: &Config,
    operator: &OperatorName,
    rollout: &Rollout,
    crds: &[Crd],
) -> Vec<Manifest> {
    if crds.is_empty() {
        return Vec::new();
    }
    let namespace = config.printed_namespace();
    let name = job_name(operator);
    let metadata = metadata_in(operator, namespace, &name);
    let account = ServiceAccount { metadata: metadata.clone(), ..Default::default() };
    let roles = OperatorRoles::for_account(operator, namespace, &name, "check-crds");

    // The pod gets a label of its own. With the labels of the operator's pods, the webhooks'
    // Service would select this pod too.
    let labels = BTreeMap::from([("app.kubernetes.io/name".into(), name.clone())]);
    let template = PodTemplateSpec {
        metadata: Some(ObjectMeta { labels: Some(labels), ..Default::default() }),
        spec: Some(command_pod(rollout, "check-crds", &name)),
    };
    let spec = JobSpec {
        template,
        backoff_limit: Some(0),
        active_deadline_seconds: Some(DEADLINE_SECONDS),
        ttl_seconds_after_finished: Some(KEPT_SECONDS),
        ..Default::default()
    };

    // Helm creates hooks in the order of their weights.
    let mut manifests = vec![as_hook(Manifest::built_in(&account), "0")];
    manifests.extend(roles.cluster_wide(rules(crds)).map(|manifest| as_hook(manifest, "1")));
    let job = Job { metadata, spec: Some(spec), ..Default::default() };
    manifests.push(as_hook(Manifest::built_in(&job), "2"));
    manifests
}

/// The name of the Job and of its ServiceAccount. The name is also used as a label's value, so it
/// is cut to 63 characters.
fn job_name(operator: &OperatorName) -> String {
    const SUFFIX: &str = "-check-crds";
    let start: String = operator.dashed().chars().take(63 - SUFFIX.len()).collect();
    start + SUFFIX
}

/// What `check-crds` needs: to read each CRD, and to list that CRD's objects.
fn rules(crds: &[Crd]) -> Vec<PolicyRule> {
    let rule = |group: &str, resource: &str, verb: &str| PolicyRule {
        api_groups: Some(vec![group.into()]),
        resources: Some(vec![resource.into()]),
        verbs: vec![verb.into()],
        ..Default::default()
    };
    let mut rules = vec![PolicyRule {
        resource_names: Some(crds.iter().map(|crd| crd.name.clone()).collect()),
        ..rule("apiextensions.k8s.io", "customresourcedefinitions", "get")
    }];
    rules.extend(crds.iter().map(|crd| rule(&crd.id.group, &crd.id.plural, "list")));
    rules
}

fn as_hook(mut manifest: Manifest, weight: &str) -> Manifest {
    let annotations = &mut manifest.json["metadata"]["annotations"];
    annotations["helm.sh/hook"] = "pre-rollback".into();
    annotations["helm.sh/hook-weight"] = weight.into();
    annotations["helm.sh/hook-delete-policy"] = "before-hook-creation,hook-succeeded".into();
    if manifest.kind == "Job" {
        // Helm 3.18 and later then print why the check has failed.
        annotations["helm.sh/hook-output-log-policy"] = "hook-failed".into();
    }
    manifest
}
