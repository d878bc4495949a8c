//! What is known about Kubernetes' own resources without asking a cluster.
//!
//! An operator prints its RBAC with no cluster at hand, so discovery cannot be used. It must still
//! know whether a resource needs a ClusterRole, and whether to grant access to its status.

/// Kubernetes' own API groups that end in `.k8s.io`, without that ending. Other groups with that
/// ending, such as `gateway.networking.k8s.io`, are defined by CRDs.
const GROUPS: &[&str] = &[
    "admissionregistration",
    "apiextensions",
    "apiregistration",
    "authentication",
    "authorization",
    "certificates",
    "coordination",
    "discovery",
    "events",
    "flowcontrol.apiserver",
    "networking",
    "node",
    "rbac.authorization",
    "resource",
    "scheduling",
    "storage",
];

/// The built-in resources whose objects do not live in namespaces.
const CLUSTER_SCOPED: &[&str] = &[
    "apiservices",
    "certificatesigningrequests",
    "clusterrolebindings",
    "clusterroles",
    "clustertrustbundles",
    "componentstatuses",
    "csidrivers",
    "csinodes",
    "customresourcedefinitions",
    "deviceclasses",
    "flowschemas",
    "ingressclasses",
    "ipaddresses",
    "mutatingadmissionpolicies",
    "mutatingadmissionpolicybindings",
    "mutatingwebhookconfigurations",
    "namespaces",
    "nodes",
    "persistentvolumes",
    "priorityclasses",
    "prioritylevelconfigurations",
    "resourceslices",
    "runtimeclasses",
    "selfsubjectaccessreviews",
    "selfsubjectreviews",
    "selfsubjectrulesreviews",
    "servicecidrs",
    "storageclasses",
    "subjectaccessreviews",
    "tokenreviews",
    "validatingadmissionpolicies",
    "validatingadmissionpolicybindings",
    "validatingwebhookconfigurations",
    "volumeattachments",
    "volumeattributesclasses",
];

/// The built-in resources that are known to have no status subresource.
const WITHOUT_STATUS: &[&str] = &[
    "clusterrolebindings",
    "clusterroles",
    "configmaps",
    "controllerrevisions",
    "endpoints",
    "endpointslices",
    "events",
    "ingressclasses",
    "leases",
    "limitranges",
    "networkpolicies",
    "podtemplates",
    "priorityclasses",
    "rolebindings",
    "roles",
    "runtimeclasses",
    "secrets",
    "serviceaccounts",
    "storageclasses",
];

/// What is known about one built-in resource.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BuiltIn {
    /// Whether its objects live in namespaces.
    pub namespaced: bool,
    /// Whether it may have a status subresource. This is `false` only if it is known to have none.
    pub may_have_status: bool,
}

impl BuiltIn {
    /// Looks up a built-in resource. `None` for a resource outside Kubernetes' own groups.
    pub fn of(group: &str, plural: &str) -> Option<Self> {
        if !is_built_in(group) {
            return None;
        }
        Some(Self {
            namespaced: !CLUSTER_SCOPED.contains(&plural),
            may_have_status: !WITHOUT_STATUS.contains(&plural),
        })
    }
}

fn is_built_in(group: &str) -> bool {
    match group.strip_suffix(".k8s.io") {
        Some(stem) => GROUPS.contains(&stem),
        // A CRD's group must contain a dot, so a group such as `apps` is built in.
        None => !group.contains('.'),
    }
}
