//! `child_name`. The rule itself is in core, since it is a stored format.

use kube::Resource;
use operator_core::{resource::ResourceId, workloads::names};

/// A valid name for a child of the kind `K`, whatever its parent is called.
///
/// It is `parent-suffix` if the kind allows that: a StatefulSet's name has at most 52 characters and
/// no dot, and a Service's begins with a letter. Otherwise it is shortened, and has a hash in it. An
/// empty suffix adds no dash. The name never changes from one release of the SDK to the next.
///
/// ```
/// # use k8s_openapi::api::{apps::v1::StatefulSet, core::v1::{ConfigMap, Service}};
/// # use operator_runtime::workloads::child_name;
/// let mut parent = ConfigMap::default();
/// parent.metadata.name = Some("orders".into());
/// assert_eq!(child_name::<Service>(&parent, "primary"), "orders-primary");
/// assert_eq!(child_name::<StatefulSet>(&parent, ""), "orders");
/// ```
pub fn child_name<K: Resource<DynamicType = ()>>(parent: &impl Resource, suffix: &str) -> String {
    let parent_name = parent.meta().name.as_deref().unwrap_or_default();
    names::child_name(&ResourceId::of::<K>(), parent_name, suffix)
}
