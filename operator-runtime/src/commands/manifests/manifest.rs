//! One generated object, and the labels and metadata that generated objects have in common.

use std::collections::BTreeMap;

use k8s_openapi::{
    Metadata,
    apimachinery::pkg::apis::meta::v1::{LabelSelector, ObjectMeta},
};
use operator_core::name::OperatorName;
use serde::Serialize;
use serde_json::{Value, json};

use super::Crd;

pub(super) const CRD_KIND: &str = "CustomResourceDefinition";

/// An object of any kind that is ready to be printed.
///
/// Objects are built with the types of k8s-openapi, and become JSON here so that one list can hold
/// all kinds.
#[derive(Clone)]
pub(super) struct Manifest {
    pub(super) kind: &'static str,
    name: String,
    /// `None` for a cluster-scoped object.
    pub(super) namespace: Option<String>,
    /// The whole object.
    pub(super) json: Value,
}

impl Manifest {
    /// An object of one of Kubernetes' own kinds.
    pub(super) fn built_in<K: Metadata<Ty = ObjectMeta> + Serialize>(object: &K) -> Self {
        Self::new(K::KIND, object.metadata(), json!(object))
    }

    /// A custom resource of another project, such as cert-manager, for which we have no Rust type.
    pub(super) fn custom(
        api_version: &str,
        kind: &'static str,
        metadata: &ObjectMeta,
        spec: &Value,
    ) -> Self {
        let object =
            json!({"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec});
        Self::new(kind, metadata, object)
    }

    pub(super) fn crd(crd: Crd) -> Self {
        Self { kind: CRD_KIND, name: crd.name, namespace: None, json: crd.value }
    }

    fn new(kind: &'static str, metadata: &ObjectMeta, json: Value) -> Self {
        let name = metadata.name.clone().unwrap_or_default();
        Self { kind, name, namespace: metadata.namespace.clone(), json }
    }

    /// A file name that no other object of an installation has, and that any file system accepts.
    pub(super) fn file_name(&self) -> String {
        let distinct_part = match (self.kind, &self.namespace) {
            // The operator's Roles and RoleBindings have the same name in every namespace.
            ("Role" | "RoleBinding", Some(namespace)) => namespace,
            _ => &self.name,
        };
        format!("{}-{distinct_part}.yaml", self.kind).to_lowercase().replace(':', "_")
    }
}

/// The labels of the operator's pods, and of each generated object other than a CRD.
pub(super) fn labels(operator: &OperatorName) -> BTreeMap<String, String> {
    BTreeMap::from([("app.kubernetes.io/name".into(), operator.as_str().into())])
}

/// Selects the operator's pods.
pub(super) fn pod_selector(operator: &OperatorName) -> LabelSelector {
    LabelSelector { match_labels: Some(labels(operator)), ..Default::default() }
}

/// The metadata of a cluster-scoped object, with the operator's labels.
pub(super) fn cluster_metadata(operator: &OperatorName, name: &str) -> ObjectMeta {
    ObjectMeta { name: Some(name.into()), labels: Some(labels(operator)), ..Default::default() }
}

/// The metadata of a namespaced object, with the operator's labels.
pub(super) fn metadata_in(operator: &OperatorName, namespace: &str, name: &str) -> ObjectMeta {
    ObjectMeta { namespace: Some(namespace.into()), ..cluster_metadata(operator, name) }
}
