//! Permissions, and the fewest RBAC rules that grant exactly them.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use serde_json::{Value, json};

/// One verb on one resource.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Permission {
    /// `None` for the whole cluster.
    pub namespace: Option<String>,
    /// The API group; empty for the core group.
    pub group: String,
    /// The plural, perhaps with a subresource: `pods/exec`.
    pub resource: String,
    /// The one object that it is for, if it is not for all.
    pub name: Option<String>,
    /// The verb.
    pub verb: String,
}

impl Permission {
    /// Whether it grants all that `other` does.
    pub fn covers(&self, other: &Self) -> bool {
        (&self.group, &self.resource, &self.verb) == (&other.group, &other.resource, &other.verb)
            && (self.namespace.is_none() || self.namespace == other.namespace)
            && (self.name.is_none() || self.name == other.name)
    }

    /// The plural and the subresource.
    pub fn parts(&self) -> (&str, Option<&str>) {
        self.resource
            .split_once('/')
            .map_or((&self.resource, None), |(plural, sub)| (plural, Some(sub)))
    }
}

/// `patch databases.example.com/status in shop`
impl fmt::Display for Permission {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (plural, subresource) = self.parts();
        write!(out, "{} {plural}", self.verb)?;
        let group = Some(&*self.group).filter(|group| !group.is_empty());
        let (name, namespace) = (self.name.as_deref(), self.namespace.as_deref());
        for (before, part) in [(".", group), ("/", subresource), (" ", name), (" in ", namespace)] {
            if let Some(part) = part {
                write!(out, "{before}{part}")?;
            }
        }
        Ok(())
    }
}

/// Splits `deployments.apps/scale` into the group `apps` and the resource `deployments/scale`.
pub fn split_group(target: &str) -> (String, String) {
    let (whole, subresource) = target.split_at(target.find('/').unwrap_or(target.len()));
    let (plural, group) = whole.split_once('.').unwrap_or((whole, ""));
    (group.into(), format!("{plural}{subresource}"))
}

/// The rules of a ClusterRole (under `None`) and of a Role for each namespace.
pub fn rules<'a>(
    permissions: impl IntoIterator<Item = &'a Permission>,
) -> BTreeMap<Option<String>, Vec<Value>> {
    let mut verbs: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
    for Permission { namespace, group, resource, name, verb } in permissions {
        verbs.entry((namespace, group, resource, name)).or_default().insert(verb);
    }
    let mut roles: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for ((namespace, group, resource, name), verbs) in verbs {
        let mut rule = json!({"apiGroups": [group], "resources": [resource], "verbs": verbs});
        if let Some(name) = name {
            rule["resourceNames"] = json!([name]);
        }
        roles.entry(namespace.clone()).or_default().push(rule);
    }
    roles
}

/// What is known of a built-in resource without asking a cluster.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BuiltIn {
    /// Whether its objects live in namespaces.
    pub namespaced: bool,
    /// `false` if it is known to have no status subresource.
    pub may_have_status: bool,
}

const GROUPS: &str = "admissionregistration apiextensions apiregistration authentication \
                      authorization certificates coordination discovery events \
                      flowcontrol.apiserver networking node rbac.authorization resource \
                      scheduling storage";
const CLUSTER_SCOPED: &str = "apiservices certificatesigningrequests clusterrolebindings clusterroles clustertrustbundles \
     componentstatuses csidrivers csinodes customresourcedefinitions deviceclasses flowschemas \
     ingressclasses ipaddresses mutatingadmissionpolicies mutatingadmissionpolicybindings \
     mutatingwebhookconfigurations namespaces nodes persistentvolumes priorityclasses \
     prioritylevelconfigurations resourceslices runtimeclasses selfsubjectaccessreviews \
     selfsubjectreviews selfsubjectrulesreviews servicecidrs storageclasses subjectaccessreviews \
     tokenreviews validatingadmissionpolicies validatingadmissionpolicybindings \
     validatingwebhookconfigurations volumeattachments volumeattributesclasses";
const WITHOUT_STATUS: &str = "clusterrolebindings clusterroles configmaps controllerrevisions \
                              endpoints endpointslices events ingressclasses leases limitranges \
                              networkpolicies podtemplates priorityclasses rolebindings roles \
                              runtimeclasses secrets serviceaccounts storageclasses";

impl BuiltIn {
    /// `None` for a resource outside Kubernetes' own groups.
    pub fn of(group: &str, plural: &str) -> Option<Self> {
        let has = |list: &str, word: &str| list.split_whitespace().any(|known| known == word);
        let is_listed = group.strip_suffix(".k8s.io").is_some_and(|stem| has(GROUPS, stem));
        let known = Self {
            namespaced: !has(CLUSTER_SCOPED, plural),
            may_have_status: !has(WITHOUT_STATUS, plural),
        };
        (is_listed || !group.contains('.')).then_some(known)
    }
}
